#include "cases/cases.h"
#include "suites.h"
#include "support/notation.h"

static void run_patterns(const char *prefix, const char *const *patterns) {
    for (; *patterns; patterns++) for_each_case(prefix, *patterns, run_case);
}

void test_table(void) {
    run_patterns("table", linear_cases);
    run_patterns("table", softmax_cases);
    run_patterns("table", gate_cases);
    run_patterns("table", loss_cases);
}

void test_large_table(void) {
    run_patterns("large", large_linear_cases);
    run_patterns("large", large_softmax_cases);
    run_patterns("large", large_gate_cases);
    run_patterns("large", large_loss_cases);
}
