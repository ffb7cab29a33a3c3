/* ef_convert. */
#include <stdlib.h>

#include "support/family.h"
#include "support/reference.h"

static void complete(trial *t) {
    t->operands[X].present = t->operands[Y].present = t->operands[Y].output = true;
    default_axes(t, X, "MN");
    widen_space(t, t->operands[X].axes, 0);
}

static void fill(const trial *t, arguments *args) {
    set_arguments(args, EF_ARGS(ef_convert_args, .x = view_of(t, X), .y = view_of(t, Y)));
}

static void copy_row(const row_view *row) {
    for (int64_t j = 0; j < row->t->n; j++) put(row->lines[Y], j, get(row->lines[X], j));
}

static void compute_expected(trial *t) {
    const matrix unused = new_matrix(t, t->m, t->n);
    for_each_row(t, unused, copy_row, NULL);
    free(unused.elements);
}

/* ---- Cases ----------------------------------------------------------------------------------- */

static const char *const table[] = {
    "convert" EVERY SIZES " y:{bf16,f16,f32,f64}",
    "convert" BOTH SIZES " {x:f16,y:f16}" OUTPUT_LAYOUT,
    "convert" BOTH " A=2 B=3" TINY_SIZE " {x[ABMN]:gap,x[aBMN],x[AMn],x[N],x[]} y:f16",
    "convert" BOTH TINY_SIZE " {M=0,N=0,y:@x}",
    NULL,
};

static const char *const large[] = {"convert" BOTH " M=600 N={7168,7001} y:f16{,:t}", NULL};

static const char *const full_calls[] = {"convert" REFUSED_SIZE, NULL};

static const bad_call bad_calls[] = {
    {"y", "convert {y[N],y:i32}" REFUSED_SIZE},
    {0},
};

static const case_lists cases = {
    .table = table, .large = large, .full_calls = full_calls, .bad_calls = bad_calls};

static void describe(generator *g, int entry, bool backward) {
    (void)entry, (void)backward;
    choose_rows(g, 0);
    tensor(g, "x|x[AMN]|x[ABMN]|x[mN]");
    tensor(g, "y");
}

const family convert_family = {
    .entry_points = {{.name = "convert", .shaped_by = "x", .trained_values = " x:outliers"}},
    .cases = &cases,
    .describe = describe,
    .complete = complete,
    .fill = fill,
    .compute_expected = compute_expected,
};
