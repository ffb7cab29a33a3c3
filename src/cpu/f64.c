/* Every primitive in scalar f64 arithmetic. Gradient checks need it to be right, not fast. */
#include "cpu/f64.h"

#include "cpu/parallel.h"
#include "cpu/primitives.h"
#include "math/lse.h"

enum { CYCLES_PER_TERM = 4, CYCLES_PER_ELEMENT = 32 };

static position position_of(ef_extents extents, int64_t index) {
    const int64_t row = index / extents.columns;
    return (position){row / extents.rows, row % extents.rows, index % extents.columns};
}

static position start_of_row(ef_extents extents, int64_t row) {
    return (position){row / extents.rows, row % extents.rows, 0};
}

static double clamp(double x, double low, double high) {
    if (x < low) return low;
    return x > high ? high : x;
}

static double sigmoid(double x) {
    const double e = exponential(-fabs(x));
    return (x < 0 ? e : 1) / (1 + e);
}

static double sigmoid_slope(double x) { return sigmoid(x) * sigmoid(-x); }

static double normal_cdf(double x) { return 0.5 * erfc(-x * M_SQRT1_2); }

/* gelu_tanh(x) = x * sigmoid(GELU_SCALE * (x + GELU_CUBIC * x^3)). */
#define GELU_SCALE (M_2_SQRTPI * M_SQRT2)
#define GELU_CUBIC 0.044715

static double gelu_tanh_argument(double x) { return GELU_SCALE * x * (1 + GELU_CUBIC * x * x); }

static double activate(ef_activation activation, double x) {
    switch (activation) {
    case EF_SIGMOID: return sigmoid(x);
    case EF_TANH: return tanh(x);
    case EF_RELU: return x < 0 ? 0 : x;
    case EF_SILU: return x * sigmoid(x);
    case EF_HARDSWISH: return x * (clamp(x + 3, 0, 6) / 6);
    case EF_GELU: return x * normal_cdf(x);
    case EF_GELU_TANH: return x * sigmoid(gelu_tanh_argument(x));
    case EF_IDENTITY: return x;
    default: __builtin_trap();
    }
}

static double slope(ef_activation activation, double x) {
    switch (activation) {
    case EF_SIGMOID: return sigmoid_slope(x);
    case EF_TANH: return 4 * sigmoid_slope(2 * x);
    case EF_RELU: return x <= 0 ? 0 : 1;
    case EF_SILU: return sigmoid(x) + x * sigmoid_slope(x);
    case EF_HARDSWISH:
        if (x <= -3) return 0;
        return x >= 3 ? 1 : (x + 1.5) / 3;
    case EF_GELU: return normal_cdf(x) + x * exponential(-0.5 * x * x) * (GELU_SCALE / 4);
    case EF_GELU_TANH: {
        const double z = clamp(x, -100, 100), u = gelu_tanh_argument(z); /* flat beyond */
        return sigmoid(u) + z * sigmoid_slope(u) * GELU_SCALE * (1 + 3 * GELU_CUBIC * z * z);
    }
    case EF_IDENTITY: return 1;
    default: __builtin_trap();
    }
}

static void finish(const ef_epilogue *epilogue, position at, double value) {
    value *= epilogue->scale;
    for (int i = 0; i < epilogue->op_count; i++) {
        const ef_epilogue_op *op = &epilogue->ops[i];
        const double operand = op->kind == EF_OP_STORE ? 0 : get(op->operand, at);
        switch (op->kind) {
        case EF_OP_ADD: value += operand; break;
        case EF_OP_SUBTRACT: value -= operand; break;
        case EF_OP_MULTIPLY: value *= operand; break;
        case EF_OP_SLOPE: value *= slope(op->activation, operand); break;
        case EF_OP_SUBTRACT_LSE: value = isinf(operand) ? -INFINITY : value - operand; break;
        case EF_OP_STORE: put(op->operand, at, value); break;
        case EF_OP_ACTIVATE: value = activate(op->activation, value); break;
        case EF_OP_EXP: value = exponential(value); break;
        }
    }
    put(epilogue->y, at, value);
}

static void gemm_work(const void *context, ef_worker *worker) {
    const ef_gemm *problem = context;
    while (ef_next_item(worker)) {
        const position at = position_of(problem->extents, worker->item);
        const double *a = ef_element(&problem->a, at.batch, at.row, 0);
        const double *b = ef_element(&problem->b, at.batch, at.column, 0);
        accumulator total = {0};
        for (int64_t k = 0; k < problem->k; k++)
            accumulate(&total, a[k * problem->a.column_stride] * b[k * problem->b.column_stride]);
        finish(&problem->epilogue, at, result_of(total));
    }
}

bool ef_cpu_gemm_f64(ef_call *call, const ef_gemm *problem) {
    if (problem->fusion != EF_FUSE_ELEMENTWISE) return false;
    const int64_t outputs = ef_count_elements(problem->extents);
    ef_name_kernel(call, "gemm_f64");
    ef_run_items(call, ef_times(ef_times(outputs, problem->k), CYCLES_PER_TERM), outputs, gemm_work,
                 problem);
    return true;
}

static int64_t cycles_for(ef_extents extents) {
    return ef_times(ef_count_elements(extents), CYCLES_PER_ELEMENT);
}

static void map_work(const void *context, ef_worker *worker) {
    const ef_map *problem = context;
    while (ef_next_item(worker)) {
        const position at = position_of(problem->extents, worker->item);
        finish(&problem->epilogue, at, get(problem->source, at));
    }
}

void ef_cpu_map_f64(ef_call *call, const ef_map *problem) {
    ef_name_kernel(call, "map_f64");
    ef_run_items(call, cycles_for(problem->extents), ef_count_elements(problem->extents), map_work,
                 problem);
}

/* The extents of the axes that are summed over, or of the others; 1 for the rest. */
static ef_extents axes_of(const ef_sum *problem, bool summed) {
    const ef_extents extents = problem->map.extents;
    return (ef_extents){problem->over_batch == summed ? extents.batch : 1,
                        problem->over_rows == summed ? extents.rows : 1,
                        problem->over_columns == summed ? extents.columns : 1};
}

static void sum_work(const void *context, ef_worker *worker) {
    const ef_sum *problem = context;
    const ef_extents terms = axes_of(problem, true);
    while (ef_next_item(worker)) {
        const position at = position_of(axes_of(problem, false), worker->item);
        const ef_matrix source = ef_matrix_at(problem->map.source, at.batch, at.row, at.column);
        accumulator total = {0};
        for (position term = {0}; term.batch < terms.batch; term.batch++)
            for (term.row = 0; term.row < terms.rows; term.row++)
                for (term.column = 0; term.column < terms.columns; term.column++)
                    accumulate(&total, get(source, term));
        finish(&problem->map.epilogue, at, result_of(total));
    }
}

void ef_cpu_sum_f64(ef_call *call, const ef_sum *problem) {
    ef_name_kernel(call, "sum_f64");
    ef_run_items(call, cycles_for(problem->map.extents), ef_count_elements(axes_of(problem, false)),
                 sum_work, problem);
}

static bool is_masked(const ef_scoring *scoring, position at) {
    return ef_present(scoring->mask) &&
           !*(const uint8_t *)ef_element(&scoring->mask, at.batch, at.row, at.column);
}

static double logit(ef_matrix x, const ef_scoring *scoring, position at) {
    return is_masked(scoring, at) ? -INFINITY
                                  : scoring->scale * get(x, at) + get(scoring->bias, at);
}

static double subtract_lse(double z, ef_matrix lses, ef_matrix remainders, position at) {
    at.column = 0;
    const double lse = get(lses, at);
    return (isinf(lse) ? -INFINITY : z - lse) - get(remainders, at);
}

static void apply_given_lse(const ef_softmax_problem *problem, position row) {
    const ef_normalization *given = &problem->normalization;
    for (position at = row; at.column < problem->extents.columns; at.column++) {
        const double y = subtract_lse(logit(problem->x, &problem->scoring, at), given->lse,
                                      given->lse_remainder, at);
        put(problem->y, at, given->log ? y : exponential(y));
    }
}

static void normalize_row(const ef_softmax_problem *problem, position row) {
    const ef_normalization *options = &problem->normalization;
    const int64_t columns = problem->extents.columns;
    double maximum = -INFINITY;
    for (position at = row; at.column < columns; at.column++)
        maximum = fmax(maximum, logit(problem->x, &problem->scoring, at));
    const double shift = isfinite(maximum) ? maximum : 0;
    accumulator total = {0};
    for (position at = row; at.column < columns; at.column++)
        accumulate(&total, exponential(logit(problem->x, &problem->scoring, at) - shift));

    const double divisor = result_of(total), logarithm = log(divisor), lse = shift + logarithm;
    put(options->lse, row, lse);
    put(options->lse_remainder, row, isfinite(lse) ? EF_LSE_REMAINDER(shift, logarithm, lse) : 0);
    if (!ef_present(problem->y)) return;
    for (position at = row; at.column < columns; at.column++) {
        const double shifted = logit(problem->x, &problem->scoring, at) - shift;
        double y = NAN;
        if (isfinite(lse))
            y = options->log ? shifted - logarithm : exponential(shifted) / divisor;
        else if (divisor == 0 && options->zero_masked_rows)
            y = options->log ? -INFINITY : 0;
        put(problem->y, at, y);
    }
}

static void softmax_work(const void *context, ef_worker *worker) {
    const ef_softmax_problem *problem = context;
    while (ef_next_item(worker)) {
        const position row = start_of_row(problem->extents, worker->item);
        if (problem->lse_is_given)
            apply_given_lse(problem, row);
        else
            normalize_row(problem, row);
    }
}

void ef_cpu_softmax_f64(ef_call *call, const ef_softmax_problem *problem) {
    ef_name_kernel(call, "softmax_f64");
    ef_run_items(call, cycles_for(problem->extents), problem->extents.batch * problem->extents.rows,
                 softmax_work, problem);
}

static double probability(const ef_softmax_gradient *problem, position at) {
    if (!ef_present(problem->lse)) {
        const double y = get(problem->source, at);
        return problem->log ? exponential(y) : y;
    }
    if (!problem->lse_is_given && get(problem->lse, (position){at.batch, at.row, 0}) == INFINITY)
        return NAN;
    return exponential(subtract_lse(logit(problem->source, &problem->scoring, at), problem->lse,
                                    problem->lse_remainder, at));
}

/* One of the terms of a row's sum, and all of dz if the lse was given. */
static double weighted_dy(const ef_softmax_gradient *problem, position at) {
    return get(problem->dy, at) * (problem->log ? 1 : probability(problem, at));
}

static void differentiate_row(const ef_softmax_gradient *problem, position row) {
    accumulator total = {0};
    for (position at = row; at.column < problem->extents.columns; at.column++)
        accumulate(&total, weighted_dy(problem, at));
    double shift = result_of(total);
    if (problem->lse_is_given)
        deposit(problem->dlse, problem->add_dlse, row, -shift);
    else
        shift -= get(problem->dlse, row);
    for (position at = row; at.column < problem->extents.columns; at.column++) {
        const double p = probability(problem, at), dy = get(problem->dy, at);
        double dz = problem->log ? dy - p * shift : p * (dy - shift);
        if (problem->lse_is_given) dz = weighted_dy(problem, at);
        deposit(problem->dx, problem->add, at,
                is_masked(&problem->scoring, at) ? 0 : problem->dx_scale * dz);
    }
}

static void softmax_gradient_work(const void *context, ef_worker *worker) {
    const ef_softmax_gradient *problem = context;
    while (ef_next_item(worker))
        differentiate_row(problem, start_of_row(problem->extents, worker->item));
}

void ef_cpu_softmax_gradient_f64(ef_call *call, const ef_softmax_gradient *problem) {
    ef_name_kernel(call, "softmax_gradient_f64");
    ef_run_items(call, cycles_for(problem->extents), problem->extents.batch * problem->extents.rows,
                 softmax_gradient_work, problem);
}

static void glu_work(const void *context, ef_worker *worker) {
    const ef_glu_problem *problem = context;
    while (ef_next_item(worker)) {
        const position at = position_of(problem->extents, worker->item);
        const double value = get(problem->value, at), gate = get(problem->gate, at);
        const double dy = get(problem->dy, at), activated = activate(problem->activation, gate);
        put(problem->y, at, activated * value);
        if (!ef_present(problem->dy)) continue;
        deposit(problem->dvalue, problem->add_dvalue, at, dy * activated);
        deposit(problem->dgate, problem->add_dgate, at,
                dy * (value * slope(problem->activation, gate)));
    }
}

void ef_cpu_glu_f64(ef_call *call, const ef_glu_problem *problem) {
    ef_name_kernel(call, "glu_f64");
    ef_run_items(call, cycles_for(problem->extents), ef_count_elements(problem->extents), glu_work,
                 problem);
}
