/* Seeded random calls, on uniform values, on values like a trained model's, and damaged.
 * EPIFUSE_TESTS_SEED chooses others. */
#include <stdlib.h>

#include "fuzz/hostile.h"
#include "suites.h"
#include "support/family.h"

enum { CASES = 100, QUICK_CASES = 8 };

void test_random_cases(void) {
    const char *seed = getenv("EPIFUSE_TESTS_SEED");
    for (int entry = 0; entry < count_entry_points(); entry++) {
        const uint64_t first =
            scramble(hash_text(seed ? seed : "") + hash_text(entry_point_name(entry)));
        start_group();
        for (uint64_t i = 0; i < (options.quick ? QUICK_CASES : CASES); i++) {
            generator g = {.counter = scramble(first + i)};
            describe_random_case(&g, entry);
            if (start_variant("random: %s", g.text)) run_case(g.text);
            generator trained = g;
            describe_trained_values(&trained, entry);
            if (start_variant("trained: %s", trained.text)) run_case(trained.text);
            if (start_variant("hostile: %s", g.text)) run_hostile_case(&g);
        }
    }
}
