/* ef_glu, the layers that end in one or have one inside, and their backwards. */
#include <stdlib.h>

#include "support/notation.h"
#include "support/reference.h"

static bool has_products(const trial *t) { return t->entry >= LINEAR_GLU; }
static bool has_down(const trial *t) { return t->entry >= GATED_MLP; }

static void complete_glu(trial *t) {
    t->operands[VALUE].present = t->operands[GATE].present = true;
    default_axes(t, VALUE, "MN");
    default_axes(t, GATE, t->operands[VALUE].axes);
    widen_space(t, t->operands[VALUE].axes, 0);
    widen_space(t, t->operands[GATE].axes, 0);
}

static void complete_layer(trial *t) {
    operand *operands = t->operands;
    operands[X].present = operands[GATE_WEIGHT].present = operands[VALUE_WEIGHT].present = true;
    operands[GATE].output = operands[VALUE].output = !is_backward(t);
    default_projection(t, GATE_WEIGHT, GATE_BIAS);
    default_projection(t, VALUE_WEIGHT, VALUE_BIAS);
    if (!has_down(t)) return;

    char outputs[EF_MAX_RANK + 1];
    memcpy(outputs, t->space, sizeof outputs);
    outputs[strlen(outputs) - 1] = 'P';
    operands[DOWN_WEIGHT].present = true;
    default_axes(t, DOWN_WEIGHT, "PN");
    default_amplitude(t, DOWN_WEIGHT, 1 / sqrt((double)extent(t, 'N')));
    default_axes(t, DOWN_BIAS, "P");
    if (is_backward(t)) operands[DOWN_BIAS].flags |= OMITTED; /* it only gives ddown_bias a shape */
    default_axes(t, is_backward(t) ? DY : Y, outputs);
}

static void complete(trial *t) {
    t->operands[is_backward(t) ? DY : Y].present = true;
    t->operands[Y].output = true;
    if (has_products(t))
        complete_layer(t);
    else
        complete_glu(t);
}

#define LAYER_FIELDS                                                                               \
    .x = view_of(t, X), .gate_weight = view_of(t, GATE_WEIGHT),                                    \
    .value_weight = view_of(t, VALUE_WEIGHT), .gate_bias = view_of(t, GATE_BIAS),                  \
    .value_bias = view_of(t, VALUE_BIAS)
#define GLU_FIELDS .value = view_of(t, VALUE), .gate = view_of(t, GATE), .activation = t->activation
#define LAYER_GRADIENTS                                                                            \
    .dy = view_of(t, DY), .dx = gradient_of(t, DX), .dgate_weight = gradient_of(t, DGATE_WEIGHT),  \
    .dvalue_weight = gradient_of(t, DVALUE_WEIGHT), .dgate_bias = gradient_of(t, DGATE_BIAS),      \
    .dvalue_bias = gradient_of(t, DVALUE_BIAS)

static void fill(const trial *t, arguments *args) {
    switch (t->entry) {
    case GLU: set_arguments(args, EF_ARGS(ef_glu_args, GLU_FIELDS, .y = view_of(t, Y))); break;
    case GLU_BACKWARD:
        set_arguments(args,
                      EF_ARGS(ef_glu_backward_args, GLU_FIELDS, .dy = view_of(t, DY),
                              .dvalue = gradient_of(t, DVALUE), .dgate = gradient_of(t, DGATE)));
        break;
    case LINEAR_GLU:
        set_arguments(args,
                      EF_ARGS(ef_linear_glu_args, LAYER_FIELDS, GLU_FIELDS, .y = view_of(t, Y)));
        break;
    case LINEAR_GLU_BACKWARD:
        set_arguments(
            args, EF_ARGS(ef_linear_glu_backward_args, LAYER_FIELDS, GLU_FIELDS, LAYER_GRADIENTS));
        break;
    case GATED_MLP:
        set_arguments(args, EF_ARGS(ef_gated_mlp_args, LAYER_FIELDS, GLU_FIELDS, .y = view_of(t, Y),
                                    .down_weight = view_of(t, DOWN_WEIGHT),
                                    .down_bias = view_of(t, DOWN_BIAS)));
        break;
    default:
        set_arguments(args, EF_ARGS(ef_gated_mlp_backward_args, LAYER_FIELDS, GLU_FIELDS,
                                    LAYER_GRADIENTS, .down_weight = view_of(t, DOWN_WEIGHT),
                                    .ddown_weight = gradient_of(t, DDOWN_WEIGHT),
                                    .ddown_bias = gradient_of(t, DDOWN_BIAS)));
    }
}

static ef_path promised_path(const trial *t) {
    if (!has_products(t) || (has_down(t) && extent(t, 'P') == 0)) return 0;
    if (is_backward(t) && !has(t, DX) && !has(t, DGATE_WEIGHT) && !has(t, DVALUE_WEIGHT)) return 0;
    return product_path(t, (role[]){X, GATE_WEIGHT, VALUE_WEIGHT, DOWN_WEIGHT, DY, ROLES});
}

/* ---- Reference ------------------------------------------------------------------------------- */

/* A forward leaves activation(gate) * value in `hidden`. A backward does too, and replaces gate and
 * value with their gradients. */
typedef struct halves {
    matrix gate, value, hidden;
} halves;

static void add_biases(const row_view *row) {
    const halves *both = row->context;
    estimate *gate = row_of(both->gate, row->index);
    estimate *value = row_of(both->value, row->index);
    for (int64_t j = 0; j < row->t->n; j++) {
        gate[j] = add(row->u, gate[j], get(row->lines[GATE_BIAS], j));
        value[j] = add(row->u, value[j], get(row->lines[VALUE_BIAS], j));
        put(row->lines[GATE], j, gate[j]);
        put(row->lines[VALUE], j, value[j]);
    }
}

static halves start_halves(const trial *t, bool projects) {
    halves both = {projects ? project(t, GATE_WEIGHT) : read_matrix(t, GATE, t->m, t->n),
                   projects ? project(t, VALUE_WEIGHT) : read_matrix(t, VALUE, t->m, t->n),
                   new_matrix(t, t->m, t->n)};
    if (projects) for_each_row(t, both.hidden, add_biases, &both);
    return both;
}

static void free_halves(halves both) {
    free(both.gate.elements);
    free(both.value.elements);
    free(both.hidden.elements);
}

/* In a backward, the row is that of the gradient of `hidden`. */
static void gate_row(const row_view *row) {
    const trial *t = row->t;
    const double u = row->u;
    const halves *both = row->context;
    const bool backward = is_backward(t);
    estimate *gates = row_of(both->gate, row->index);
    estimate *values = row_of(both->value, row->index);
    for (int64_t j = 0; j < t->n; j++) {
        const estimate gate = staged(t, gates[j]);
        const estimate value = staged(t, values[j]);
        const estimate activated = activate(u, t->activation, gate);
        const estimate hidden = multiply(u, activated, value);
        row_of(both->hidden, row->index)[j] = has_down(t) ? staged(t, hidden) : hidden;
        if (!backward) continue;
        const estimate upstream = staged(t, row->z[j]);
        gates[j] =
            staged(t, multiply(u, multiply(u, upstream, value), slope(u, t->activation, gate)));
        values[j] = staged(t, multiply(u, upstream, activated));
    }
}

static void put_output(const row_view *row) {
    const bool has_bias = has(row->t, DOWN_BIAS);
    for (int64_t j = 0; j < (has_down(row->t) ? extent(row->t, 'P') : row->t->n); j++)
        put(row->lines[Y], j,
            has_bias ? add(row->u, row->z[j], get(row->lines[DOWN_BIAS], j)) : row->z[j]);
}

static void forward(const trial *t) {
    const halves both = start_halves(t, has_products(t));
    for_each_row(t, both.hidden, gate_row, &both);
    if (has_down(t)) {
        const matrix y = times_transposed(t, both.hidden, DOWN_WEIGHT, extent(t, 'P'));
        for_each_row(t, y, put_output, NULL);
        free(y.elements);
    } else {
        for_each_row(t, both.hidden, put_output, NULL);
    }
    free_halves(both);
}

/* dy^T * hidden, as the transpose of hidden^T * dy, since only the left factor may be inexact. */
static void expect_down_weight_gradient(const trial *t, matrix hidden) {
    const matrix by_column = transposed(t, hidden);
    const matrix product = times(t, by_column, DY, extent(t, 'P'), t->batch);
    const matrix terms = transposed(t, product);
    expect_gradient(t, DDOWN_WEIGHT, terms);
    free(by_column.elements);
    free(product.elements);
    free(terms.elements);
}

static void backward(const trial *t) {
    const halves both = start_halves(t, !has(t, GATE));
    matrix upstream = read_matrix(t, DY, t->m, has_down(t) ? extent(t, 'P') : t->n);
    if (has_down(t)) {
        const matrix dy = upstream;
        expect_gradient(t, DDOWN_BIAS, dy);
        upstream = times(t, dy, DOWN_WEIGHT, t->n, 1);
        free(dy.elements);
    }
    for_each_row(t, upstream, gate_row, &both);
    expect_gradient(t, DGATE, both.gate);
    expect_gradient(t, DVALUE, both.value);
    if (has(t, DDOWN_WEIGHT)) expect_down_weight_gradient(t, both.hidden);

    const matrix dx[] = {expect_projection_gradients(t, both.gate, DGATE_WEIGHT, DGATE_BIAS),
                         expect_projection_gradients(t, both.value, DVALUE_WEIGHT, DVALUE_BIAS)};
    for (int i = 0; i < COUNT(dx); i++) {
        expect_gradient(t, DX, dx[i]);
        free(dx[i].elements);
    }
    free(upstream.elements);
    free_halves(both);
}

static void compute_saved_inputs(trial *t) {
    if (has_products(t) && has(t, GATE)) free_halves(start_halves(t, true));
}

static void compute_expected(trial *t) {
    if (is_backward(t))
        backward(t);
    else
        forward(t);
}

const family glu_family = {.complete = complete,
                           .fill = fill,
                           .promised_path = promised_path,
                           .compute_saved_inputs = compute_saved_inputs,
                           .compute_expected = compute_expected};
