/* Seeded random cases. EPIFUSE_TESTS_SEED chooses other ones. */
#include <stdlib.h>

#include "suites.h"
#include "support/notation.h"

enum { CASES = 100, QUICK_CASES = 8 }; /* for each entry point */

typedef struct generator {
    uint64_t counter;
    char text[TEXT_SIZE];
    bool mixes_dtypes;
} generator;

static int below(generator *g, int limit) {
    return (int)(scramble(g->counter++) % (unsigned)limit);
}
static bool one_in(generator *g, int count) { return below(g, count) == 0; }

/* Appends one of the alternatives, which are separated by '|'. */
static void choose(generator *g, const char *alternatives) {
    int count = 1;
    for (const char *next = alternatives; *next; next++) count += *next == '|';
    for (int skipped = below(g, count); skipped > 0; skipped--)
        alternatives = strchr(alternatives, '|') + 1;
    append(g->text, "%.*s", (int)strcspn(alternatives, "|"), alternatives);
}

/* Mostly small, and often on or beside a multiple of 16. */
static int random_extent(generator *g) {
    if (one_in(g, 60)) return 0;
    if (one_in(g, 3)) return 16 * (1 + below(g, 9)) + below(g, 3) - 1;
    return 1 + below(g, one_in(g, 8) ? 300 : 24);
}

static void layout(generator *g) {
    if (one_in(g, 2)) return;
    choose(g, "||:t|:outer");
    choose(g, "||:pad|:odd|:gap|:step");
    choose(g, "|||:shift|:flip|:mirror|:reverse|:junk");
}

static void tensor(generator *g, const char *names) {
    append(g->text, " ");
    choose(g, names);
    layout(g);
    if (g->mixes_dtypes) choose(g, ":bf16|:f16|:f32");
}

static void maybe_tensor(generator *g, const char *names) {
    if (one_in(g, 2)) tensor(g, names);
}

static void maybe_gradient(generator *g, const char *name) {
    if (one_in(g, 3)) return;
    tensor(g, name);
    choose(g, "|:add");
}

static void maybe_activation(generator *g, const char *field) {
    if (one_in(g, 3))
        append(g->text, " %s=%s", field, activation_names[1 + below(g, EF_GELU_TANH)]);
}

static void linear_options(generator *g, bool backward) {
    maybe_activation(g, "activation");
    maybe_activation(g, "final_activation");
    maybe_tensor(g, "preactivation");
    if (backward)
        maybe_activation(g, "x_activation");
    else
        maybe_tensor(g, "product");
    if (one_in(g, 2)) {
        tensor(g, "d0|d0[MN]|d0[N]|d0[M1]");
        choose(g, "| d0_combine=multiply");
        if (backward) maybe_gradient(g, "dd0");
    }
    if (one_in(g, 3)) {
        tensor(g, "d1|d1[mN]|d1[]");
        choose(g, "| d1_combine=multiply");
        if (backward) maybe_gradient(g, "dd1");
    }
    if (!backward) tensor(g, "y");
}

static void softmax_options(generator *g, bool backward) {
    choose(g, "| log");
    choose(g, " lse| lse:step| lse lse_remainder");
    if (!one_in(g, 4)) tensor(g, "y");
    if (backward) choose(g, "| dlse| dlse:mirror");
}

static void exp_options(generator *g, bool backward) {
    /* A larger lse keeps the sums of a backward within the range of f16. */
    choose(g, " lse:+6| lse:+6:step| lse:+6 lse_remainder");
    choose(g, "| lse_per_column");
    if (!backward || one_in(g, 2)) tensor(g, "y");
    if (backward) choose(g, "| dlse| dlse:add");
}

static void describe(generator *g, entry_point entry) {
    const bool backward = entry % 2 == 1;
    const bool product = entry < SOFTMAX;
    const bool wide = one_in(g, 8);
    g->mixes_dtypes = !wide && one_in(g, 4);
    append(g->text, "%s ", entry_points[entry].name);
    choose(g, wide ? "f64" : "bf16|f16|f32");
    for (const char *letter = product ? "MNK" : "MN"; *letter; letter++)
        append(g->text, " %c=%d", *letter, random_extent(g));
    append(g->text, " A=%d B=2", 1 + below(g, 3));

    tensor(g, product ? "x|x|x|x[AMK]|x[ABMK]|x[A1MK]|x[aMK]" : "x|x[AMN]|x[ABMN]");
    if (product) {
        /* Its leading axes must line up with those of x. */
        const bool has_a_last = strstr(g->text, "[AMK]") || strstr(g->text, "[aMK]");
        tensor(g, has_a_last ? "weight|weight[ANK]" : "weight|weight|weight|weight[BNK]");
        maybe_tensor(g, "bias|bias|bias[M1]|bias[MN]");
        choose(g, "|| scale=0.25| scale=-1");
        choose(g, "||| shrink| own_workspace");
    }
    if (entry <= LINEAR_BACKWARD)
        linear_options(g, backward);
    else if (entry == LINEAR_EXP || entry == LINEAR_EXP_BACKWARD)
        exp_options(g, backward);
    else
        softmax_options(g, backward);

    if (!backward) return;
    tensor(g, "dy");
    maybe_gradient(g, "dx");
    if (product) maybe_gradient(g, "dweight");
    if (product) maybe_gradient(g, "dbias");
}

void test_random_cases(void) {
    const char *seed = getenv("EPIFUSE_TESTS_SEED");
    for (entry_point entry = LINEAR; entry <= SOFTMAX_BACKWARD; entry++) {
        generator g = {.counter = scramble(hash_text(seed ? seed : "") + entry)};
        start_group();
        for (int i = 0; i < (options.quick ? QUICK_CASES : CASES); i++) {
            g.text[0] = '\0';
            describe(&g, entry);
            if (start_variant("random: %s", g.text)) run_case(g.text);
        }
    }
}
