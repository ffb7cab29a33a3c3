/* For tests that choose their inputs and spell out the right result. */
#ifndef TESTS_EXPECT_H
#define TESTS_EXPECT_H

#include <inttypes.h>

#include "notation.h"

/* A test to run on each case of a pattern. */
typedef struct rule {
    const char *name;
    void (*test)(const char *description);
    const char *pattern;
} rule;

static inline void run_rules(const rule *rules, int count) {
    for (int i = 0; i < count; i++) for_each_case(rules[i].name, rules[i].pattern, rules[i].test);
}

static inline void set_all(trial *t, role which, double value) {
    for (int64_t i = 0; i < element_count(&t->operands[which]); i++)
        set_element(t, which, i, value);
}

static inline bool is_near(double got, double want, double tolerance) {
    return isnan(want) ? isnan(got) : got == want || fabs(got - want) <= tolerance;
}

static inline void expect(const trial *t, role which, int64_t index, double want,
                          double tolerance) {
    const double got = result_element(t, which, index);
    check(is_near(got, want, tolerance), "%s | %s[%" PRId64 "] is %.9g, want %.9g",
          t->query.kernels, t->operands[which].name, index, got, want);
}

#endif
