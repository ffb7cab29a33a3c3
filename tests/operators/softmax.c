/* ef_softmax and its backward. */
#include <stdlib.h>

#include "support/notation.h"
#include "support/reference.h"

static bool lse_is_given(const trial *t) { return option(t, "lse_is_given").given; }

static void complete(trial *t) {
    operand *operands = t->operands;
    operands[X].present = true;
    operands[LSE].present |= lse_is_given(t);
    operands[Y].output = !is_backward(t);
    operands[LSE].output = operands[LSE_REMAINDER].output = !is_backward(t) && !lse_is_given(t);
    default_axes(t, X, "MN");
    default_amplitude(t, X, 4);
    widen_space(t, operands[X].axes, 0);
    choose_row_axis(t);
}

static void fill(const trial *t, arguments *args) {
    if (t->entry == SOFTMAX)
        set_arguments(args,
                      EF_ARGS(ef_softmax_args, .x = view_of(t, X), .bias = view_of(t, BIAS),
                              .mask = view_of(t, MASK), .y = view_of(t, Y), .lse = view_of(t, LSE),
                              .lse_remainder = view_of(t, LSE_REMAINDER),
                              .axis = integer_option(t, "axis"), .scale = t->scale, .log = t->log,
                              .zero_masked_rows = t->zero_masked_rows,
                              .lse_is_given = lse_is_given(t)));
    else
        set_arguments(
            args, EF_ARGS(ef_softmax_backward_args, .x = view_of(t, X), .bias = view_of(t, BIAS),
                          .mask = view_of(t, MASK), .y = view_of(t, Y), .lse = view_of(t, LSE),
                          .lse_remainder = view_of(t, LSE_REMAINDER), .dy = view_of(t, DY),
                          .dlse = view_of(t, DLSE), .dx = gradient_of(t, DX),
                          .dbias = gradient_of(t, DBIAS), .dgiven_lse = gradient_of(t, DGIVEN_LSE),
                          .axis = integer_option(t, "axis"), .scale = t->scale, .log = t->log,
                          .lse_is_given = lse_is_given(t)));
}

static void scale_row(const row_view *row) {
    for (int64_t j = 0; row->t->scale.given && j < row->t->n; j++)
        row->z[j] = multiply(row->u, row->z[j], exact(row->t->scale.value));
}

static void replace_masked(const row_view *row, double value) {
    for (int64_t j = 0; has(row->t, MASK) && j < row->t->n; j++)
        if (get(row->lines[MASK], j).value == 0) row->z[j] = exact(value);
}

static void scores_row(const row_view *row) {
    scale_row(row);
    for (int64_t j = 0; has(row->t, BIAS) && j < row->t->n; j++)
        row->z[j] = add(row->u, row->z[j], get(row->lines[BIAS], j));
    replace_masked(row, -INFINITY);
}

static void forward_row(const row_view *row) {
    scores_row(row);
    if (lse_is_given(row->t))
        exp_row(row);
    else
        softmax_row(row);
}

static void backward_row(const row_view *row) {
    const bool reads_y = !is_passed(row->t, X) || !is_passed(row->t, LSE);
    scores_row(row);
    if (lse_is_given(row->t))
        exp_backward_row(row, reads_y);
    else
        softmax_backward_row(row, reads_y);
}

static void mask_gradient_row(const row_view *row) { replace_masked(row, 0); }

static void forward(trial *t) {
    const matrix z = read_matrix(t, X, t->m, t->n);
    for_each_row(t, z, forward_row, NULL);
    free(z.elements);
}

static void backward(const trial *t) {
    const matrix dz = read_matrix(t, X, t->m, t->n);
    for_each_row(t, dz, backward_row, NULL);
    /* The lse is subtracted after the mask, so a masked logarithm still passes it a gradient. */
    expect_negated_gradient(t, DGIVEN_LSE, dz);
    for_each_row(t, dz, mask_gradient_row, NULL);
    expect_gradient(t, DBIAS, dz);
    for_each_row(t, dz, scale_row, NULL);
    expect_gradient(t, DX, dz);
    free(dz.elements);
}

static void compute_expected(trial *t) {
    if (is_backward(t))
        backward(t);
    else
        forward(t);
}

const family softmax_family = {.options = {"axis", "lse_is_given"},
                               .complete = complete,
                               .fill = fill,
                               .compute_saved_inputs = forward,
                               .compute_expected = compute_expected};
