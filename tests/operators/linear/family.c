/* ef_linear, ef_linear_softmax, ef_linear_exp and their backwards. */
#include <stdlib.h>

#include "support/dropout.h"
#include "support/layers.h"

enum {
    LINEAR,
    LINEAR_BACKWARD,
    LINEAR_SOFTMAX,
    LINEAR_SOFTMAX_BACKWARD,
    LINEAR_EXP,
    LINEAR_EXP_BACKWARD
};

enum { LORA_A = OWN_ROLES, LORA_B, DLORA_A, DLORA_B };

static bool takes_lse(const trial *t) {
    return t->entry == LINEAR_EXP || t->entry == LINEAR_EXP_BACKWARD;
}

static void complete(trial *t) {
    operand *operands = t->operands;
    operands[X].present = operands[WEIGHT].present = true;
    operands[Y].present |= t->entry == LINEAR || t->entry == LINEAR_EXP;
    operands[DY].present |= t->entry == LINEAR_BACKWARD || t->entry == LINEAR_EXP_BACKWARD;
    operands[LSE].present |= takes_lse(t);
    operands[X_PREACTIVATION].present |= t->x_activation != EF_IDENTITY;

    operands[Y].output = operands[PRODUCT].output = operands[PREACTIVATION].output =
        !is_backward(t);
    operands[LSE].output = operands[LSE_REMAINDER].output = t->entry == LINEAR_SOFTMAX;
    if (t->lse_per_column) operands[LSE].form = PER_COLUMN;

    default_projection(t, WEIGHT, BIAS);
    default_axes(t, X_PREACTIVATION, operands[X].axes);

    operands[LORA_A].present = operands[LORA_B].present = has_any(t, LORA_A, 4);
    const bool takes_adapter = t->entry == LINEAR || t->entry == LINEAR_BACKWARD;
    imply_dropout_state(t, takes_adapter && option(t, "lora_dropout").value != 0);
    default_axes(t, LORA_A, "RK");
    default_axes(t, LORA_B, "NR");
    default_amplitude(t, LORA_A, 3 / sqrt((double)extent(t, 'K')));
    default_amplitude(t, LORA_B, 2 / sqrt((double)extent(t, 'R')));
}

#define ADAPTER_FIELDS                                                                             \
    .lora_a = view_of(t, LORA_A), .lora_b = view_of(t, LORA_B),                                    \
    .dropout_state = view_of(t, DROPOUT_STATE), .lora_scale = option(t, "lora_scale"),             \
    .lora_dropout = option(t, "lora_dropout").value

static void fill(const trial *t, arguments *args) {
    switch (t->entry) {
    case LINEAR:
        set_arguments(args, EF_ARGS(ef_linear_args, ADAPTER_FIELDS, .x = view_of(t, X),
                                    .weight = view_of(t, WEIGHT), .bias = view_of(t, BIAS),
                                    .d0 = view_of(t, D0), .d1 = view_of(t, D1), .y = view_of(t, Y),
                                    .product = view_of(t, PRODUCT),
                                    .preactivation = view_of(t, PREACTIVATION), .scale = t->scale,
                                    .activation = t->activation, .d0_combine = t->d0_combine,
                                    .d1_combine = t->d1_combine,
                                    .final_activation = t->final_activation));
        break;
    case LINEAR_SOFTMAX:
        set_arguments(args, EF_ARGS(ef_linear_softmax_args, .x = view_of(t, X),
                                    .weight = view_of(t, WEIGHT), .bias = view_of(t, BIAS),
                                    .y = view_of(t, Y), .lse = view_of(t, LSE),
                                    .lse_remainder = view_of(t, LSE_REMAINDER), .scale = t->scale,
                                    .log = t->log, .zero_masked_rows = t->zero_masked_rows));
        break;
    case LINEAR_EXP:
        set_arguments(args,
                      EF_ARGS(ef_linear_exp_args, .x = view_of(t, X), .weight = view_of(t, WEIGHT),
                              .bias = view_of(t, BIAS), .lse = view_of(t, LSE),
                              .lse_remainder = view_of(t, LSE_REMAINDER), .y = view_of(t, Y),
                              .scale = t->scale, .lse_per_column = t->lse_per_column));
        break;
    case LINEAR_BACKWARD:
        set_arguments(
            args,
            EF_ARGS(ef_linear_backward_args, ADAPTER_FIELDS, .dlora_a = gradient_of(t, DLORA_A),
                    .dlora_b = gradient_of(t, DLORA_B), .x = view_of(t, X),
                    .weight = view_of(t, WEIGHT), .bias = view_of(t, BIAS), .d0 = view_of(t, D0),
                    .d1 = view_of(t, D1), .preactivation = view_of(t, PREACTIVATION),
                    .dy = view_of(t, DY), .x_preactivation = view_of(t, X_PREACTIVATION),
                    .dx = gradient_of(t, DX), .dweight = gradient_of(t, DWEIGHT),
                    .dbias = gradient_of(t, DBIAS), .dd0 = gradient_of(t, DD0),
                    .dd1 = gradient_of(t, DD1), .scale = t->scale, .activation = t->activation,
                    .d0_combine = t->d0_combine, .d1_combine = t->d1_combine,
                    .final_activation = t->final_activation, .x_activation = t->x_activation));
        break;
    case LINEAR_SOFTMAX_BACKWARD:
        set_arguments(args,
                      EF_ARGS(ef_linear_softmax_backward_args, .x = view_of(t, X),
                              .weight = view_of(t, WEIGHT), .bias = view_of(t, BIAS),
                              .y = view_of(t, Y), .lse = view_of(t, LSE),
                              .lse_remainder = view_of(t, LSE_REMAINDER), .dy = view_of(t, DY),
                              .dlse = view_of(t, DLSE), .dx = gradient_of(t, DX),
                              .dweight = gradient_of(t, DWEIGHT), .dbias = gradient_of(t, DBIAS),
                              .scale = t->scale, .log = t->log));
        break;
    default:
        set_arguments(args,
                      EF_ARGS(ef_linear_exp_backward_args, .x = view_of(t, X),
                              .weight = view_of(t, WEIGHT), .bias = view_of(t, BIAS),
                              .lse = view_of(t, LSE), .lse_remainder = view_of(t, LSE_REMAINDER),
                              .y = view_of(t, Y), .dy = view_of(t, DY), .dx = gradient_of(t, DX),
                              .dweight = gradient_of(t, DWEIGHT), .dbias = gradient_of(t, DBIAS),
                              .dgiven_lse = gradient_of(t, DGIVEN_LSE), .scale = t->scale,
                              .lse_per_column = t->lse_per_column));
        break;
    }
}

static bool varies_along(const ef_tensor *tensor, int64_t axis) {
    return axis >= 0 && tensor->shape[axis] > 1 && tensor->strides[axis] != 0;
}

static bool hopper_fuses_softmax(const trial *t) {
    const ef_tensor *y = &t->operands[Y].view;
    if (has(t, Y) &&
        (y->dtype != t->operands[X].view.dtype || (t->n > 1 && y->strides[y->rank - 1] != 1)))
        return false;
    /* When M is 1, a batch axis may serve as the rows. */
    const ef_tensor *bias = &t->operands[BIAS].view;
    for (int64_t axis = t->m > 1 ? bias->rank - 2 : 0; axis < bias->rank - 1; axis++)
        if (varies_along(bias, axis)) return false;
    return true;
}

static ef_path promised_path(const trial *t) {
    if ((is_backward(t) && !has(t, DX) && !has(t, DWEIGHT)) || has(t, LORA_A)) return 0;
    const ef_path path = product_path(t, (role[]){X, WEIGHT, DY, ROLES});
    const bool may_compose = target.cuda && t->entry == LINEAR_SOFTMAX && !hopper_fuses_softmax(t);
    return path == EF_PATH_TUNED && may_compose ? 0 : path;
}

/* ---- Reference ------------------------------------------------------------------------------- */

static estimate combine(const row_view *row, role which, estimate value, int64_t column) {
    if (!has(row->t, which)) return value;
    const ef_combine how = which == D0 ? row->t->d0_combine : row->t->d1_combine;
    const estimate other = get(row->lines[which], column);
    return how == EF_COMBINE_MULTIPLY ? multiply(row->u, value, other) : add(row->u, value, other);
}

static void linear_row(const row_view *row) {
    const trial *t = row->t;
    for (int64_t j = 0; j < t->n; j++) {
        put(row->lines[PREACTIVATION], j, row->z[j]);
        const estimate activated = activate(row->u, t->activation, row->z[j]);
        const estimate combined = combine(row, D1, combine(row, D0, activated, j), j);
        put(row->lines[Y], j, activate(row->u, t->final_activation, combined));
    }
}

/* The terms of dd0 and dd1, where those are wanted. */
typedef struct factor_terms {
    matrix dd0, dd1;
} factor_terms;

static void linear_backward_row(const row_view *row) {
    const factor_terms *terms = row->context;
    const trial *t = row->t;
    const double u = row->u;
    const bool d0_multiplies = has(t, D0) && t->d0_combine == EF_COMBINE_MULTIPLY;
    const bool d1_multiplies = has(t, D1) && t->d1_combine == EF_COMBINE_MULTIPLY;
    for (int64_t j = 0; j < t->n; j++) {
        const estimate z = has(t, PREACTIVATION) ? get(row->lines[PREACTIVATION], j) : row->z[j];
        const estimate activated = activate(u, t->activation, z);
        const estimate with_d0 = combine(row, D0, activated, j);

        estimate gradient = get(row->lines[DY], j);
        if (t->final_activation)
            gradient =
                multiply(u, gradient, slope(u, t->final_activation, combine(row, D1, with_d0, j)));
        if (has(t, DD1))
            row_of(terms->dd1, row->index)[j] =
                staged(t, d1_multiplies ? multiply(u, gradient, with_d0) : gradient);
        if (d1_multiplies) gradient = combine(row, D1, gradient, j);
        if (has(t, DD0))
            row_of(terms->dd0, row->index)[j] =
                staged(t, d0_multiplies ? multiply(u, gradient, activated) : gradient);
        if (d0_multiplies) gradient = combine(row, D0, gradient, j);
        if (t->activation) gradient = multiply(u, gradient, slope(u, t->activation, z));
        row->z[j] = staged(t, gradient);
    }
}

static void add_bias(const row_view *row) {
    for (int64_t j = 0; j < row->t->n; j++) {
        put(row->lines[PRODUCT], j, row->z[j]);
        if (has(row->t, BIAS)) row->z[j] = add(row->u, row->z[j], get(row->lines[BIAS], j));
    }
}

static void forward_row(const row_view *row) {
    add_bias(row);
    if (row->t->entry <= LINEAR_BACKWARD)
        linear_row(row);
    else if (takes_lse(row->t))
        exp_row(row);
    else
        softmax_row(row);
}

static void backward_row(const row_view *row) {
    const trial *t = row->t;
    const bool is_coarse = t->log && is_16_bit(t->operands[Y].layout.dtype);
    const bool prefers_lse =
        !has(t, DY) && is_passed(t, LSE) && is_passed(t, X) && is_passed(t, WEIGHT);
    const bool reads_y = is_passed(t, Y) && !is_coarse && !prefers_lse;
    add_bias(row);
    if (t->entry == LINEAR_BACKWARD)
        linear_backward_row(row);
    else if (takes_lse(t))
        exp_backward_row(row, reads_y);
    else
        softmax_backward_row(row, reads_y);
}

static void through_x_activation(const row_view *row) {
    for (int64_t k = 0; k < row->t->k; k++)
        row->z[k] =
            multiply(row->u, row->z[k],
                     slope(row->u, row->t->x_activation, get(row->lines[X_PREACTIVATION], k)));
}

static adapter adapter_of(const trial *t) {
    return (adapter){LORA_A,
                     LORA_B,
                     DLORA_A,
                     DLORA_B,
                     number_or(option(t, "lora_scale"), 1),
                     option(t, "lora_dropout").value,
                     1};
}

static void add_terms(const reckoning *r, matrix sums, grid terms) {
    for (int64_t i = 0; sums.elements && i < terms.rows * terms.columns; i++)
        sums.elements[i] = add(r->u, sums.elements[i],
                               within(terms.elements[i].value, bound_on(terms.elements[i])));
}

static matrix project_with_adapter(const trial *t) {
    const matrix z = project(t, WEIGHT);
    if (!has(t, LORA_A)) return z;
    reckoning r = start_reckoning(t);
    add_terms(&r, z,
              scale_grid(&r, adapt(&r, adapter_of(t), read_tokens(&r, X)), number_or(t->scale, 1)));
    end_reckoning(&r);
    return z;
}

static void adapter_backward(const trial *t, matrix dz, matrix dx) {
    reckoning r = start_reckoning(t);
    const grid upstream = zeros(&r, r.tokens, t->n);
    for (int64_t i = 0; i < r.tokens * t->n; i++)
        upstream.elements[i] = (noisy){dz.elements[i].value, square(dz.elements[i].error)};
    add_terms(&r, dx,
              adapt_gradient(&r, adapter_of(t), read_tokens(&r, X),
                             scale_grid(&r, upstream, number_or(t->scale, 1))));
    end_reckoning(&r);
}

static void forward(const trial *t) {
    const matrix z = project_with_adapter(t);
    for_each_row(t, z, forward_row, NULL);
    free(z.elements);
}

static void backward(const trial *t) {
    const matrix dz = project_with_adapter(t);
    const factor_terms terms = {new_matrix(t, has(t, DD0) * t->m, t->n),
                                new_matrix(t, has(t, DD1) * t->m, t->n)};
    for_each_row(t, dz, backward_row, &terms);
    expect_gradient(t, DD0, terms.dd0);
    expect_gradient(t, DD1, terms.dd1);
    expect_negated_gradient(t, DGIVEN_LSE, dz);

    const matrix dx = expect_projection_gradients(t, dz, DWEIGHT, DBIAS);
    if (has(t, LORA_A)) adapter_backward(t, dz, dx);
    if (has(t, DX) && t->x_activation) for_each_row(t, dx, through_x_activation, NULL);
    expect_gradient(t, DX, dx);
    free(dx.elements);
    free(dz.elements);
    free(terms.dd0.elements);
    free(terms.dd1.elements);
}

static void compute_saved_inputs(trial *t) {
    if (t->entry == LINEAR_SOFTMAX_BACKWARD || has(t, Y) || has(t, PREACTIVATION)) forward(t);
}

static void compute_expected(trial *t) {
    if (is_backward(t))
        backward(t);
    else
        forward(t);
}

/* ---- Cases ----------------------------------------------------------------------------------- */

static void maybe_activation(generator *g, const char *field) {
    if (one_in(g, 3))
        append(g->text, " %s=%s", field, activation_names[1 + below(g, LAST_ACTIVATION)]);
}

static void adapter_options(generator *g, bool backward) {
    append(g->text, " R=%d", 1 + below(g, 40));
    tensor(g, "lora_a");
    tensor(g, "lora_b");
    choose(g, "| lora_scale=2| lora_scale=-0.3");
    choose(g, "|| lora_dropout=0.2");
    if (backward) maybe_gradients(g, "dlora_a dlora_b");
}

static void linear_options(generator *g, bool backward) {
    const bool adapts = !strstr(g->text, "NK]") && one_in(g, 3); /* a batch of weights takes none */
    if (adapts) adapter_options(g, backward);
    maybe_activation(g, "activation");
    maybe_activation(g, "final_activation");
    maybe_tensor(g, "preactivation");
    if (backward && !adapts) maybe_activation(g, "x_activation");
    if (!backward) maybe_tensor(g, "product");
    if (one_in(g, 2)) {
        tensor(g, "d0|d0[MN]|d0[N]|d0[M1]");
        choose(g, "| d0_combine=multiply");
        if (backward) maybe_gradients(g, "dd0");
    }
    if (one_in(g, 3)) {
        tensor(g, "d1|d1[mN]|d1[]");
        choose(g, "| d1_combine=multiply");
        if (backward) maybe_gradients(g, "dd1");
    }
    if (!backward) tensor(g, "y");
}

static void exp_options(generator *g, bool backward) {
    /* A larger lse keeps the sums of a backward within the range of f16. */
    choose(g, " lse:+6| lse:+6:step| lse:+6 lse_remainder");
    choose(g, "| lse_per_column");
    if (!backward || one_in(g, 2)) tensor(g, "y");
    if (backward) choose(g, "| dgiven_lse| dgiven_lse:add");
}

static void describe(generator *g, int entry, bool backward) {
    choose_rows(g, 0);
    /* The weight's leading axes must line up with those of x. */
    const bool has_a_last = one_in(g, 3);
    tensor(g, has_a_last ? "x[AMK]|x[aMK]" : "x|x|x|x[ABMK]|x[A1MK]");
    tensor(g, has_a_last ? "weight|weight[ANK]" : "weight|weight|weight|weight[BNK]");
    maybe_tensor(g, "bias|bias|bias[M1]|bias[MN]");
    choose(g, "|| scale=0.25| scale=-1");
    if (entry <= LINEAR_BACKWARD)
        linear_options(g, backward);
    else if (entry <= LINEAR_SOFTMAX_BACKWARD)
        softmax_options(g, backward);
    else
        exp_options(g, backward);
    if (backward) maybe_gradients(g, "dx dweight dbias");
    if (backward) tensor(g, "dy");
}

/* Nothing normalizes these, so the lse has to follow the logits. */
static const char trained_exp[] =
    " x:outliers:*0.25| x:common:*0.25| bias:+100 lse:+106| bias:peaked lse:+12";

extern const case_lists linear_cases;

const family linear_family = {
    .entry_points =
        {
            {.name = "linear", .trained_values = TRAINED_LOGITS},
            {.name = "linear_backward",
             .reserved = offsetof(ef_linear_backward_args, reserved),
             .trained_values = TRAINED_LOGITS},
            {.name = "linear_softmax", .trained_values = TRAINED_LOGITS},
            {.name = "linear_softmax_backward",
             .reserved = offsetof(ef_linear_softmax_backward_args, reserved),
             .trained_values = TRAINED_LOGITS},
            {.name = "linear_exp",
             .reserved = offsetof(ef_linear_exp_args, reserved),
             .trained_values = trained_exp},
            {.name = "linear_exp_backward",
             .reserved = offsetof(ef_linear_exp_backward_args, reserved),
             .trained_values = trained_exp},
        },
    .roles =
        {
            {.name = "lora_a", .any_values = true},
            {.name = "lora_b", .any_values = true},
            {.name = "dlora_a", .kind = GRADIENT, .of = LORA_A},
            {.name = "dlora_b", .kind = GRADIENT, .of = LORA_B},
        },
    .options = {{"lora_scale", ANY_REAL}, {"lora_dropout", ANY_REAL}},
    .takes_scale = true,
    .cases = &linear_cases,
    .describe = describe,
    .complete = complete,
    .fill = fill,
    .promised_path = promised_path,
    .compute_saved_inputs = compute_saved_inputs,
    .compute_expected = compute_expected,
};
