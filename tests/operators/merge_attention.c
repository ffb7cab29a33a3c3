/* ef_merge_attention and its backward. In their notation, part_y is [PHME]. */
#include <ctype.h>
#include <stdlib.h>

#include "support/family.h"
#include "support/reference.h"

enum { PART_Y = OWN_ROLES, PART_LSE, PART_LSE_REMAINDER, DPART_Y, DPART_LSE };

static void complete(trial *t) {
    operand *operands = t->operands;
    operands[PART_Y].present = operands[PART_LSE].present = true;
    operands[Y].present = !is_backward(t);
    operands[Y].output = operands[LSE].output = operands[LSE_REMAINDER].output = true;
    default_axes(t, PART_Y, "PHME");
    char axes[EF_MAX_RANK + 1] = "";
    const size_t rank = strlen(operands[PART_Y].axes);
    for (size_t i = 0; i < rank; i++)
        axes[i] = (char)toupper((unsigned char)operands[PART_Y].axes[i]);
    widen_space(t, axes + 1, 0);
    axes[rank - 1] = '\0';
    default_axes(t, PART_LSE, axes);
    default_axes(t, PART_LSE_REMAINDER, axes);
}

static void fill(const trial *t, arguments *args) {
    const ef_tensor *y = view_of(t, PART_Y);
    const ef_tensor *lse = view_of(t, PART_LSE);
    const ef_tensor *remainder = view_of(t, PART_LSE_REMAINDER);
    if (!is_backward(t))
        set_arguments(args,
                      EF_ARGS(ef_merge_attention_args, .part_y = y, .part_lse = lse,
                              .part_lse_remainder = remainder, .y = view_of(t, Y),
                              .lse = view_of(t, LSE), .lse_remainder = view_of(t, LSE_REMAINDER)));
    else
        set_arguments(args, EF_ARGS(ef_merge_attention_backward_args, .part_y = y, .part_lse = lse,
                                    .part_lse_remainder = remainder, .dy = view_of(t, DY),
                                    .dlse = view_of(t, DLSE), .dpart_y = gradient_of(t, DPART_Y),
                                    .dpart_lse = gradient_of(t, DPART_LSE)));
}

/* A part that is skipped may hold anything. */
static void populate(trial *t) {
    for (int64_t i = 0; i < element_count(&t->operands[PART_LSE]); i++) {
        if (input_element(t, PART_LSE, i) != -INFINITY) continue;
        for (int64_t d = 0; d < t->n; d++) set_element(t, PART_Y, i * t->n + d, NAN);
    }
}

static estimate input_or_0(const trial *t, role which, int64_t index) {
    return exact(has(t, which) ? input_element(t, which, index) : 0);
}

static void expect_element(const trial *t, role which, int64_t index, estimate value) {
    const operand *tensor = &t->operands[which];
    if (tensor->present) accumulate(&tensor->expected[place_of(tensor, index)], value, 0);
}

/* `index` counts rows, of which there are `rows` in each part. Leaves each part's weight in z. */
static normalizer weigh_parts(const row_view *row, int64_t parts, int64_t rows) {
    const trial *t = row->t;
    normalizer sums = {.maximum = -INFINITY};
    for (int64_t p = 0; p < parts; p++) {
        const double lse = input_element(t, PART_LSE, p * rows + row->index);
        if (lse > sums.maximum || isnan(lse)) sums.maximum = lse;
        row->z[p] = exact(0);
    }
    if (!isfinite(sums.maximum)) return sums;
    estimate sum = exact(0);
    for (int64_t p = 0; p < parts; p++) {
        const estimate lse = input_or_0(t, PART_LSE, p * rows + row->index);
        if (lse.value == -INFINITY) continue;
        const estimate remainder = input_or_0(t, PART_LSE_REMAINDER, p * rows + row->index);
        row->z[p] =
            exponential(t->arithmetic, add(row->u, subtract(row->u, lse, sums.maximum), remainder));
        accumulate(&sum, row->z[p], sum_tolerance(row->u, parts));
    }
    const double relative = sum.error / sum.value + 4 * row->u;
    for (int64_t p = 0; p < parts; p++)
        row->z[p] = multiply(row->u, row->z[p], within(1 / sum.value, relative / sum.value));
    sums.log_sum = within(log(sum.value), relative + 4 * row->u * fabs(log(sum.value)));
    return sums;
}

static void merge_row(const row_view *row) {
    const trial *t = row->t;
    const double u = row->u;
    const int64_t parts = extent(t, 'P');
    const int64_t rows = t->batch * t->m;
    const normalizer sums = weigh_parts(row, parts, rows);
    put_lse(row, sums);

    /* dpart_lse = weight * (dy . part_y + shift), where shift = dlse - dy . y */
    estimate shift = get(row->lines[DLSE], 0);
    for (int64_t d = 0; d < t->n; d++) {
        estimate y = exact(sums.maximum < INFINITY ? 0 : NAN);
        for (int64_t p = 0; p < parts; p++) {
            if (row->z[p].error == 0) continue;
            const estimate value = input_or_0(t, PART_Y, (p * rows + row->index) * t->n + d);
            accumulate(&y, multiply(u, row->z[p], value), sum_tolerance(u, parts));
        }
        put(row->lines[Y], d, y);
        accumulate(&shift, multiply(u, negate(y), get(row->lines[DY], d)), sum_tolerance(u, t->n));
    }
    for (int64_t p = 0; p < parts; p++) {
        if (row->z[p].error == 0) continue;
        estimate sum = shift;
        for (int64_t d = 0; d < t->n; d++) {
            const int64_t index = (p * rows + row->index) * t->n + d;
            const estimate dy = get(row->lines[DY], d);
            expect_element(t, DPART_Y, index, multiply(u, row->z[p], dy));
            accumulate(&sum, multiply(u, dy, input_or_0(t, PART_Y, index)), sum_tolerance(u, t->n));
        }
        expect_element(t, DPART_LSE, p * rows + row->index, multiply(u, row->z[p], sum));
    }
}

static void compute_expected(trial *t) {
    const matrix weights = new_matrix(t, t->m, extent(t, 'P'));
    for_each_row(t, weights, merge_row, NULL);
    free(weights.elements);
}

/* ---- Cases ----------------------------------------------------------------------------------- */

static const char *const table[] = {
    "merge_attention" EVERY " P={3,1,40} H=2 M=9 E={64,19} {,lse,lse lse_remainder}",
    "merge_attention" BOTH " P=2 H=3 M=20 E=40 part_lse{:mask,:*100,:+1e6} part_lse_remainder lse"
    " lse_remainder",
    "merge_attention" BOTH " P=3 H=2 M=9 E=16 {part_y,y}{:t,:outer,:odd,:step,:shift,:mirror,:f16}",
    "merge_attention" BOTH " P=3 B=2 H=2 M=9 E=300 part_y{[PE],[PBHME]:gap} part_lse:step lse",
    "merge_attention" BOTH " P=2 M=3 E=4 {P=0,M=0,E=0} lse",
    "merge_attention_backward" EVERY
    " P={3,1} H=2 M=9 E={64,19} {dy,dlse,dy dlse} dpart_y dpart_lse",
    "merge_attention_backward" BOTH " P=2 H=3 M=20 E=40 part_lse{:mask,:+1e6} part_lse_remainder"
    " dy{,:t} dlse {dpart_y:odd,dpart_lse:step,dpart_y:add dpart_lse:add}",
    "merge_attention_backward" BOTH " P=2 M=3 E=4 {P=0,M=0,E=0} dy dlse dpart_y dpart_lse",
    NULL,
};

static const char *const gradients[] = {
    "merge_attention_backward f64 P=3 H=2 M=3 E=4 dpart_y dpart_lse"
    " {dy,dlse,dy dlse part_lse_remainder}",
    NULL,
};

static const char *const full_calls[] = {
    "{merge_attention lse lse_remainder,merge_attention_backward dy dlse dpart_y dpart_lse}"
    " P=2 H=2 M=3 E=4 part_lse_remainder",
    NULL,
};

static const bad_call bad_calls[] = {
    {"dy", "merge_attention_backward dpart_y M=3 N=5 D=8"},
    {"part_lse", "merge_attention P=2 M=3 E=4 part_lse{:omit,[HM]}"},
    {0},
};

static const case_lists cases = {
    .table = table, .gradients = gradients, .full_calls = full_calls, .bad_calls = bad_calls};

static void describe(generator *g, int entry, bool backward) {
    (void)entry;
    append(g->text, " P=%d H=%d", below(g, 6), 1 + below(g, 3));
    append(g->text, " M=%d", 1 + below(g, 9));
    append(g->text, " E=%d", random_extent(g));
    tensor(g, "part_y|part_y[PE]|part_y[PBHME]");
    choose(g, " part_lse| part_lse:mask| part_lse:+1e6 part_lse_remainder");
    layout(g);
    choose(g, "| part_lse_remainder");
    tensor(g, backward ? "dy" : "y");
    if (!backward) {
        choose(g, "| lse| lse:step lse_remainder");
        return;
    }
    choose(g, "| dlse");
    maybe_gradients(g, "dpart_y");
    choose(g, "| dpart_lse| dpart_lse:add");
}

static const char trained[] = " part_y:outliers| part_y:common part_lse:+100| part_lse:peaked";

const family merge_attention_family = {
    .entry_points =
        {
            {.name = "merge_attention", .shaped_by = "part_y", .trained_values = trained},
            {.name = "merge_attention_backward", .shaped_by = "part_y", .trained_values = trained},
        },
    .roles =
        {
            {.name = "part_y"},
            {.name = "part_lse", .statistic = true, .amplitude = 3},
            {.name = "part_lse_remainder", .statistic = true, .amplitude = 0.05},
            {.name = "dpart_y", .kind = GRADIENT, .of = PART_Y},
            {.name = "dpart_lse", .kind = GRADIENT, .of = PART_LSE, .statistic = true},
        },
    .cases = &cases,
    .describe = describe,
    .complete = complete,
    .populate = populate,
    .fill = fill,
    .compute_expected = compute_expected,
};
