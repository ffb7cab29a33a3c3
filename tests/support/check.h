/* The test harness: naming, filtering, counting and surviving failures.
 *
 * A test lasts until the next one starts. Tests come in groups, such as the variants of one row of
 * a table. After a crash, a hang or a lost device the program starts itself again at the next
 * group, so one run reports every kind of fault. */
#ifndef TESTS_CHECK_H
#define TESTS_CHECK_H

#include <stdbool.h>
#include <stddef.h>

#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define CHECK(condition) check((condition), "%s:%d: %s", __func__, __LINE__, #condition)
#define PRINTF_LIKE(index) __attribute__((format(printf, index, (index) + 1)))

enum { TEXT_SIZE = 2400, EXIT_SKIPPED = 77 };

typedef struct test_options {
    const char *target;
    const char *filter; /* run the tests whose names hold all of its words */
    const char *only;   /* run this case instead of the suite */
    long shard, shards; /* run the groups whose number leaves this remainder */
    double most;        /* if not 0, skip the cases that are larger */
    double margin;      /* if not 0, report the errors above this share of their bound */
    bool quick, large, verbose;
    bool aborts; /* at the first failure, which is how a fuzzer learns of it */
} test_options;

extern test_options options;

/* Reads the command line into `options`, or prints the usage and exits. */
void start_harness(int count, char **words);
/* Prints the totals and returns the exit status. */
int finish_harness(void);
/* The same, for a target that cannot run here. */
int skip_target(const char *reason);

void start_group(void);
/* Starts a test in the current group. Returns whether to run it. */
PRINTF_LIKE(1) bool start_variant(const char *format, ...);
/* Starts a test that is a group of its own. */
bool start_test(const char *name);

/* Adds to the name under which the test will be reported. */
PRINTF_LIKE(1) void annotate(const char *format, ...);

/* Prints an output's worst error over bound, if that is above options.margin. */
void report_margin(const char *output, double share);

/* Fails the test unless the condition holds, and returns the condition. */
PRINTF_LIKE(2) bool check(bool condition, const char *format, ...);
/* Fails the test, and goes on in a fresh process. */
PRINTF_LIKE(1) _Noreturn void abandon(const char *format, ...);

/* Zeroed memory. Never null. */
void *allocate(size_t count, size_t size);
/* Appends to a string of TEXT_SIZE bytes. */
PRINTF_LIKE(2) void append(char *text, const char *format, ...);

#endif
