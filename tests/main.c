#include <limits.h>
#include <malloc.h>

#include "suites.h"
#include "support/notation.h"

static void run_suites(void) {
    if (target.cuda) test_cold_capture();
    if (target.cuda && options.large) test_full_device();
    test_table(run_case);
    test_semantics();
    test_loss_semantics();
    test_sampling();
    test_random_cases();
    test_bounds();
    test_gradients();
    test_bad_data();
    test_refusals();
    test_attention_semantics();
    test_interface();
    test_views();
    if (target.cuda)
        test_cuda();
    else
        test_threads();
}

int main(int count, char **words) {
#ifdef M_TRIM_THRESHOLD
    /* Keep freed memory, or page faults take longer than the reference. */
    mallopt(M_MMAP_MAX, 0);
    mallopt(M_TRIM_THRESHOLD, INT_MAX);
#endif
    start_harness(count, words);
    const char *missing = open_target(options.target);
    if (missing) return skip_target(missing);
    if (options.only)
        for_each_case("case", options.only, run_case);
    else
        run_suites();
    return finish_harness();
}
