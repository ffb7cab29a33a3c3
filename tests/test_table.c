#include "cases/cases.h"
#include "suites.h"
#include "support/notation.h"

static void run_patterns(const char *prefix, const char *const *patterns,
                         void (*test)(const char *description)) {
    for (; *patterns; patterns++) for_each_case(prefix, *patterns, test);
}

void test_table(void (*test)(const char *description)) {
    run_patterns("table", linear_cases, test);
    run_patterns("table", softmax_cases, test);
    run_patterns("table", gate_cases, test);
    run_patterns("table", loss_cases, test);
}

void test_large_table(void (*test)(const char *description)) {
    run_patterns("large", large_linear_cases, test);
    run_patterns("large", large_softmax_cases, test);
    run_patterns("large", large_gate_cases, test);
    run_patterns("large", large_loss_cases, test);
}
