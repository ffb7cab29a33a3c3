/* ef_embedding. Its weight is [V, N]. */
#include <stdlib.h>

#include "support/family.h"
#include "support/reference.h"

enum { INDICES = OWN_ROLES };

static void complete(trial *t) {
    t->operands[INDICES].present = t->operands[WEIGHT].present = true;
    t->operands[Y].present = t->operands[Y].output = true;
    default_axes(t, INDICES, "M");
    default_axes(t, WEIGHT, "VN");
    char axes[TEXT_SIZE] = "";
    append(axes, "%sN", t->operands[INDICES].axes);
    widen_space(t, axes, 0);
}

/* Every other four are consecutive, which the CPU moves together. */
static void populate(trial *t) {
    for (int64_t i = 0; i < element_count(&t->operands[INDICES]); i++) {
        const uint64_t index = i / 4 % 2 ? (uint64_t)i : scramble((uint64_t)i + 1);
        set_element(t, INDICES, i, (double)(index % (uint64_t)extent(t, 'V')));
    }
}

static void fill(const trial *t, arguments *args) {
    set_arguments(args, EF_ARGS(ef_embedding_args, .indices = view_of(t, INDICES),
                                .weight = view_of(t, WEIGHT), .y = view_of(t, Y)));
}

static void compute_expected(trial *t) {
    const operand *y = &t->operands[Y];
    for (int64_t i = 0; i < element_count(y); i++) {
        const int64_t index = (int64_t)input_element(t, INDICES, i / t->n);
        y->expected[place_of(y, i)] = exact(input_element(t, WEIGHT, index * t->n + i % t->n));
    }
}

/* ---- Cases ----------------------------------------------------------------------------------- */

static const char *const table[] = {
    "embedding" EVERY " V=29 {M=72 N=136,M=37 N=51,M=1 N=4100} y:{bf16,f16,f32,f64}",
    "embedding" BOTH " V=29 M=37 N=72 {weight,y}" OUTPUT_LAYOUT,
    "embedding" BOTH " V=9 A=2 B=3" TINY_SIZE
    " indices{:i32,:step,:mirror,[ABM],[ABM]:gap,[AM]:t,[aBM],[m],[]}",
    "embedding" BOTH TINY_SIZE " {M=0,N=0,M=0 V=0}",
    NULL,
};

static const char *const large[] = {"embedding" BOTH " V=3000 M=5000 N={1024,1001}", NULL};

static const char *const full_calls[] = {"embedding V=9" REFUSED_SIZE, NULL};

static const bad_call bad_calls[] = {
    {"y", "embedding V=9 {y[N],y:i32}" REFUSED_SIZE},
    {"weight", "embedding V=9 A=2 weight{[N],[AVN]}" REFUSED_SIZE},
    {0},
};

static const case_lists cases = {
    .table = table, .large = large, .full_calls = full_calls, .bad_calls = bad_calls};

static void describe(generator *g, int entry, bool backward) {
    (void)entry, (void)backward;
    choose_rows(g, 0);
    append(g->text, " V=%d", 1 + below(g, 200));
    choose(g, " indices| indices:i32| indices[AM]| indices[ABM]:i32");
    layout(g);
    tensor(g, "weight");
    tensor(g, "y");
}

const family embedding_family = {
    .entry_points = {{.name = "embedding",
                      .shaped_by = "indices weight",
                      .trained_values = " weight:outliers"}},
    .roles = {{.name = "indices", .dtype = EF_I64}},
    .cases = &cases,
    .describe = describe,
    .complete = complete,
    .populate = populate,
    .fill = fill,
    .compute_expected = compute_expected,
};
