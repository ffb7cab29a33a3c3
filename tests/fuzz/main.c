/* The libFuzzer target. Its bytes make every choice of a random case and of the damage to it. */
#include <stdio.h>
#include <stdlib.h>

#include "hostile.h"
#include "support/family.h"

int LLVMFuzzerInitialize(int *count, char ***words);
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

int LLVMFuzzerInitialize(int *count, char ***words) { // NOLINT(readability-non-const-parameter)
    (void)count;
    (void)words;
    setvbuf(stdout, NULL, _IOLBF, 0);
    options.target = "cpu";
    options.quick = options.aborts = true;
    options.verbose = getenv("EPIFUSE_FUZZER_VERBOSE") != NULL;
    return open_target(options.target) != NULL;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    generator g = {.bytes = bytes, .end = bytes + size, .counter = scramble(size), .room = 40000};
    const int entry = below(&g, count_entry_points());
    target.general = one_in(&g, 4);
    describe_random_case(&g, entry);
    start_group();
    start_variant("%s: %s", target.general ? "cpu-general" : "cpu", g.text);
    if (one_in(&g, 8))
        run_case(g.text);
    else
        run_hostile_case(&g);
    return 0;
}
