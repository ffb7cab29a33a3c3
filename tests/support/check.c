#include "check.h"

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LINES_PER_GROUP = 3, LINES_IN_ALL = 100, RESTARTS = 12, RESTARTS_PER_HANG = 5 };

/* The counters that a restart hands on. */
enum { PASSED, FAILED, LINES, RESTARTS_USED, LAST_GROUP, COUNTERS };
static const char resume_variable[] = "EPIFUSE_TESTS_RESUME";

static const char usage[] =
    "usage: %s TARGET [FILTER] [--quick] [--large] [--verbose] [--most N] [--margin R]"
    " [--shard I/N] [--case TEXT]\n"
    "  TARGET     cpu, cpu-general, cuda or cuda-general\n"
    "  FILTER     run the tests whose names hold all of these words\n"
    "  --quick    a subset with no slack around tensors, for sanitizers\n"
    "  --large    on the CPU, also the cases that are sized for a GPU; on CUDA, fill its memory\n"
    "  --verbose  print each test's name as it starts\n"
    "  --most     skip the cases whose extents multiply to more than N\n"
    "  --margin   print each output whose worst error is above R times its bound\n"
    "  --shard    part I of N, counted from 0, so that N processes can share the work\n"
    "  --case     run one case, in the notation of tests/support/notation.h\n";

test_options options = {.shards = 1};

static char **command_line;
static long counters[COUNTERS];
static long group, group_lines;
static char test_name[TEXT_SIZE];
static int outcome = -1; /* of the test in progress: PASSED or FAILED */
static pid_t harness_process;

static void finish_test(void) {
    if (outcome >= 0) counters[outcome]++;
    outcome = -1;
    alarm(0);
}

int finish_harness(void) {
    finish_test();
    if (counters[FAILED] > counters[LINES])
        printf("(%ld failures not shown)\n", counters[FAILED] - counters[LINES]);
    printf("%ld passed, %ld failed, 0 skipped\n", counters[PASSED], counters[FAILED]);
    return counters[PASSED] && !counters[FAILED] ? EXIT_SUCCESS : EXIT_FAILURE;
}

int skip_target(const char *reason) {
    printf("SKIP %s | %s\n0 passed, 0 failed, 1 skipped\n", options.target, reason);
    return EXIT_SKIPPED;
}

void abandon(const char *format, ...) {
    if (!options.aborts && getpid() != harness_process) _exit(EXIT_FAILURE);
    char reason[TEXT_SIZE];
    va_list values;
    va_start(values, format);
    vsnprintf(reason, sizeof reason, format, values);
    va_end(values);
    printf("FAIL %s | %s; leaving this group\n", test_name, reason);
    if (options.aborts) abort();
    counters[LINES]++;
    outcome = FAILED;
    finish_test();

    if (++counters[RESTARTS_USED] <= RESTARTS) {
        char state[TEXT_SIZE] = "";
        counters[LAST_GROUP] = group;
        for (int i = 0; i < COUNTERS; i++) append(state, "%ld ", counters[i]);
        setenv(resume_variable, state, 1);
        execv("/proc/self/exe", command_line);
    }
    printf("giving up: the remaining tests have not run\n");
    _exit(finish_harness());
}

/* Not async-signal-safe, but the process is lost anyway and the report is worth the risk. */
static void on_signal(int number) {
    if (number == SIGALRM) counters[RESTARTS_USED] += RESTARTS_PER_HANG - 1;
    abandon("%s", number == SIGALRM ? "timed out" : strsignal(number));
}

static bool is_target(const char *name) {
    const char *const names[] = {"cpu", "cpu-general", "cuda", "cuda-general"};
    for (int i = 0; name && i < COUNT(names); i++)
        if (strcmp(name, names[i]) == 0) return true;
    return false;
}

static bool read_shard(char *text) {
    options.shard = strtol(text, &text, 10);
    options.shards = *text == '/' ? strtol(text + 1, NULL, 10) : 0;
    return options.shard >= 0 && options.shard < options.shards;
}

void start_harness(int count, char **words) {
    command_line = words;
    harness_process = getpid();
    setvbuf(stdout, NULL, _IOLBF, 0);
    bool understood = true;
    for (int i = 1; i < count; i++) {
        if (strcmp(words[i], "--quick") == 0)
            options.quick = true;
        else if (strcmp(words[i], "--large") == 0)
            options.large = true;
        else if (strcmp(words[i], "--verbose") == 0)
            options.verbose = true;
        else if (strcmp(words[i], "--case") == 0 && i + 1 < count)
            options.only = words[++i];
        else if (strcmp(words[i], "--most") == 0 && i + 1 < count)
            understood &= (options.most = strtod(words[++i], NULL)) > 0;
        else if (strcmp(words[i], "--margin") == 0 && i + 1 < count)
            understood &= (options.margin = strtod(words[++i], NULL)) > 0;
        else if (strcmp(words[i], "--shard") == 0 && i + 1 < count)
            understood &= read_shard(words[++i]);
        else if (words[i][0] == '-' || options.filter)
            understood = false;
        else if (options.target)
            options.filter = words[i];
        else
            options.target = words[i];
    }
    if (!understood || !is_target(options.target)) {
        fprintf(stderr, usage, words[0]);
        exit(EXIT_FAILURE);
    }

    char *state = getenv(resume_variable);
    for (int i = 0; state && i < COUNTERS; i++) counters[i] = strtol(state, &state, 10);

    /* Without SA_NODEFER the signal would stay blocked in the restarted program. */
    const struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_NODEFER};
    const int fatal[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGALRM};
    for (int i = 0; i < COUNT(fatal); i++) sigaction(fatal[i], &action, NULL);
}

/* A word that ends in a colon stays joined to the next, so ": softmax" is not linear_softmax. */
static bool passes_filter(const char *name) {
    for (const char *word = options.filter ? options.filter : ""; *word;) {
        size_t length = 1;
        while (word[length] && (word[length] != ' ' || word[length - 1] == ':')) length++;
        if (!memmem(name, strlen(name), word, length)) return false;
        word += length + (word[length] != '\0');
    }
    return true;
}

/* The product of the extents that a case's name gives, as in M=70. The last one for an axis counts.
 */
static double size_of_case(const char *name) {
    double extents['Z' + 1] = {0}, size = 1;
    for (const char *at = name; (at = strchr(at, ' ')); at++)
        if (at[1] >= 'A' && at[1] <= 'Z' && at[2] == '=')
            extents[(int)at[1]] = strtod(at + 3, NULL);
    for (int axis = 'A'; axis <= 'Z'; axis++) size *= extents[axis] > 0 ? extents[axis] : 1;
    return size;
}

void start_group(void) {
    finish_test();
    group++;
    group_lines = 0;
}

bool start_variant(const char *format, ...) {
    finish_test();
    va_list values;
    va_start(values, format);
    vsnprintf(test_name, sizeof test_name, format, values);
    va_end(values);
    if (group <= counters[LAST_GROUP] || group % options.shards != options.shard ||
        !passes_filter(test_name) || (options.most > 0 && size_of_case(test_name) > options.most))
        return false;
    if (options.verbose) printf("%s\n", test_name);
    outcome = PASSED;
    const bool slow = options.quick || strncmp(options.target, "cpu", 3) == 0;
    alarm(slow ? 90 : 25);
    return true;
}

bool start_test(const char *name) {
    start_group();
    return start_variant("%s", name);
}

void annotate(const char *format, ...) {
    const size_t length = strlen(test_name);
    va_list values;
    va_start(values, format);
    vsnprintf(test_name + length, sizeof test_name - length, format, values);
    va_end(values);
    if (options.verbose) printf("%s\n", test_name + length);
}

void report_margin(const char *output, double share) {
    if (share > options.margin) printf("MARGIN %.3f %s | %s\n", share, output, test_name);
}

bool check(bool condition, const char *format, ...) {
    if (condition || outcome == FAILED) return condition;
    outcome = FAILED;
    if (group_lines++ >= LINES_PER_GROUP || counters[LINES] >= LINES_IN_ALL) return false;
    counters[LINES]++;
    printf("FAIL %s | ", test_name);
    va_list values;
    va_start(values, format);
    vprintf(format, values);
    va_end(values);
    printf("\n");
    if (options.aborts) abort();
    return false;
}

void *allocate(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size);
    if (!memory) abandon("no memory for %zu times %zu bytes", count, size);
    return memory;
}

void append(char *text, const char *format, ...) {
    const size_t length = strlen(text);
    va_list values;
    va_start(values, format);
    vsnprintf(text + length, TEXT_SIZE - length, format, values);
    va_end(values);
}
