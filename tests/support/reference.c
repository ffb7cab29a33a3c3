#include "reference.h"

#include <stdlib.h>

#include "estimate.h"
#include "parallel.h"

enum { COLUMN_BLOCK = 256, NANOSECONDS_PER_ELEMENT = 30 };

/* ---- Operands as broadcast matrices ---------------------------------------------------------- */

/* One row of an operand. That of an absent operand reads as zeros and ignores what it is given. */
typedef struct line {
    const operand *tensor;
    int64_t start, stride;
} line;

static int64_t stride_from_end(const ef_tensor *layout, int64_t distance) {
    const int64_t axis = layout->rank - 1 - distance;
    return axis >= 0 && layout->shape[axis] != 1 ? layout->strides[axis] : 0;
}

/* An lse counts as a matrix that is constant along the axis it was taken over. */
static line line_of(const trial *t, role which, int64_t batch, int64_t row) {
    if (!has(t, which)) return (line){0};
    const operand *tensor = &t->operands[which];
    const int64_t own_axes = is_statistic(which) ? 1 : 2;
    line result = {tensor, tensor->origin, 0};
    if (own_axes == 2 || t->lse_per_column) result.stride = stride_from_end(&tensor->layout, 0);
    if (own_axes == 2 || !t->lse_per_column)
        result.start += row * stride_from_end(&tensor->layout, own_axes - 1);
    for (int64_t i = 0; i < t->batch_rank; i++) {
        const int64_t extent = t->batch_shape[t->batch_rank - 1 - i];
        result.start += batch % extent * stride_from_end(&tensor->layout, own_axes + i);
        batch /= extent;
    }
    return result;
}

static estimate get(line row, int64_t column) {
    if (!row.tensor) return exact(0);
    return exact(
        load_number(row.tensor->layout.dtype, row.tensor->before, row.start + column * row.stride));
}

/* Records a forward's result: as the expectation of an output, or as the input of a backward. */
static void put(line row, int64_t column, estimate result) {
    if (!row.tensor) return;
    const int64_t place = row.start + column * row.stride;
    if (row.tensor->output)
        row.tensor->expected[place] = result;
    else
        store_number(row.tensor->layout.dtype, row.tensor->before, place, result.value);
}

/* ---- Dense matrices -------------------------------------------------------------------------- */

typedef struct matrix {
    estimate *elements; /* [batch, rows, columns] */
    int64_t batch, rows, columns;
} matrix;

static matrix new_matrix(int64_t batch, int64_t rows, int64_t columns) {
    return (matrix){allocate((size_t)(batch * rows * columns), sizeof(estimate)), batch, rows,
                    columns};
}

static estimate *row_of(matrix a, int64_t batch, int64_t row) {
    return a.elements + (batch * a.rows + row) * a.columns;
}

typedef struct reading {
    const trial *t;
    role which;
    matrix result;
} reading;

static void read_row(void *argument, int64_t index) {
    const reading *job = argument;
    const line source =
        line_of(job->t, job->which, index / job->result.rows, index % job->result.rows);
    estimate *row = row_of(job->result, 0, index);
    for (int64_t column = 0; column < job->result.columns; column++)
        row[column] = get(source, column);
}

static matrix read_matrix(const trial *t, role which, int64_t rows, int64_t columns) {
    reading job = {t, which, new_matrix(t->batch, rows, columns)};
    parallel(t->batch * rows, 20 + 3 * columns, read_row, &job);
    return job.result;
}

typedef struct multiplication {
    matrix a, b, result;
    bool transpose_a;
    double scale, tolerance;
} multiplication;

/* One row by a block of columns. Consecutive tasks share the block, so that it stays in cache. */
static void multiply_block(void *argument, int64_t index) {
    const multiplication *job = argument;
    const matrix result = job->result;
    const int64_t depth = job->transpose_a ? job->a.rows : job->a.columns;
    const int64_t row = index % result.rows;
    const int64_t batch = index / result.rows % result.batch;
    const int64_t first = index / result.rows / result.batch * COLUMN_BLOCK;
    const int64_t end =
        first + COLUMN_BLOCK < result.columns ? first + COLUMN_BLOCK : result.columns;
    estimate *restrict sums = row_of(result, batch, row);
    for (int64_t k = 0; k < depth; k++) {
        const estimate a =
            job->transpose_a ? row_of(job->a, batch, k)[row] : row_of(job->a, batch, row)[k];
        const double slack = a.error + job->tolerance * fabs(a.value);
        const estimate *restrict b = row_of(job->b, batch, k);
        for (int64_t column = first; column < end; column++) {
            sums[column].value += a.value * b[column].value;
            sums[column].error += slack * b[column].error;
        }
    }
    for (int64_t column = first; column < end; column++) {
        sums[column].value *= job->scale;
        sums[column].error *= fabs(job->scale);
    }
}

/* The right-hand factor of a product: an operand's exact values, with their magnitudes in place of
 * errors. */
static matrix read_factor(const trial *t, role which, int64_t rows, bool transpose) {
    const matrix factor = new_matrix(t->batch, transpose ? t->k : rows, transpose ? rows : t->k);
    for (int64_t batch = 0; batch < t->batch; batch++)
        for (int64_t row = 0; row < rows; row++) {
            const line source = line_of(t, which, batch, row);
            for (int64_t k = 0; k < t->k; k++) {
                const double value = get(source, k).value;
                *(transpose ? row_of(factor, batch, k) + row : row_of(factor, batch, row) + k) =
                    (estimate){value, fabs(value)};
            }
        }
    return factor;
}

static double roundoff(const trial *t) { return formats[t->arithmetic].roundoff; }

/* scale * a * factor, as one of `parts` products that will be added up. Frees the factor. */
static matrix scaled_product(const trial *t, matrix a, bool transpose_a, matrix factor,
                             int64_t parts) {
    multiplication job = {
        .a = a,
        .b = factor,
        .result = new_matrix(t->batch, transpose_a ? a.columns : a.rows, factor.columns),
        .transpose_a = transpose_a,
        .scale = t->scale.given ? t->scale.value : 1,
        .tolerance = sum_tolerance(roundoff(t), factor.rows * parts),
    };
    /* TF32 may cut both factors down to 11 bits. */
    if (t->exec.allow_tf32 && target.cuda) job.tolerance += 2 * 0x1p-10;
    const int64_t blocks = (factor.columns + COLUMN_BLOCK - 1) / COLUMN_BLOCK;
    if (blocks)
        parallel(blocks * t->batch * job.result.rows,
                 20 + factor.rows * factor.columns / blocks / 2, multiply_block, &job);
    free(factor.elements);
    return job.result;
}

/* ---- One row of each operator ---------------------------------------------------------------- */

typedef struct row_view {
    const trial *t;
    double u;
    line lines[ROLES];
    estimate *z;         /* on entry; a backward leaves the gradient of z here */
    estimate *dd0, *dd1; /* the terms of those gradients, if wanted */
} row_view;

static estimate staged(const trial *t, estimate a) {
    if (!has_product(t)) return a;
    a.error += fmax(staging_error(t->operands[X].layout.dtype, a),
                    staging_error(t->operands[WEIGHT].layout.dtype, a));
    return a;
}

static estimate combine(const row_view *row, role which, estimate value, int64_t column) {
    if (!has(row->t, which)) return value;
    const ef_combine how = which == D0 ? row->t->d0_combine : row->t->d1_combine;
    const estimate other = get(row->lines[which], column);
    return how == EF_MULTIPLY ? multiply(row->u, value, other) : add(row->u, value, other);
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

static void linear_backward_row(const row_view *row) {
    const trial *t = row->t;
    const double u = row->u;
    const bool d0_multiplies = has(t, D0) && t->d0_combine == EF_MULTIPLY;
    const bool d1_multiplies = has(t, D1) && t->d1_combine == EF_MULTIPLY;
    for (int64_t j = 0; j < t->n; j++) {
        const estimate z = has(t, PREACTIVATION) ? get(row->lines[PREACTIVATION], j) : row->z[j];
        const estimate activated = activate(u, t->activation, z);
        const estimate with_d0 = combine(row, D0, activated, j);

        estimate gradient = get(row->lines[DY], j);
        if (t->final_activation)
            gradient =
                multiply(u, gradient, slope(u, t->final_activation, combine(row, D1, with_d0, j)));
        if (row->dd1)
            row->dd1[j] = staged(t, d1_multiplies ? multiply(u, gradient, with_d0) : gradient);
        if (d1_multiplies) gradient = combine(row, D1, gradient, j);
        if (row->dd0)
            row->dd0[j] = staged(t, d0_multiplies ? multiply(u, gradient, activated) : gradient);
        if (d0_multiplies) gradient = combine(row, D0, gradient, j);
        if (t->activation) gradient = multiply(u, gradient, slope(u, t->activation, z));
        row->z[j] = staged(t, gradient);
    }
}

/* A row whose maximum is NaN or infinite. */
static void degenerate_softmax_row(const row_view *row, double maximum) {
    const trial *t = row->t;
    const double zero = t->log ? -INFINITY : 0;
    for (int64_t j = 0; j < t->n; j++)
        put(row->lines[Y], j, exact(maximum == -INFINITY && t->zero_masked_rows ? zero : NAN));
    put(row->lines[LSE], 0, exact(maximum));
    put(row->lines[LSE_REMAINDER], 0, exact(0));
}

static void softmax_row(const row_view *row) {
    const trial *t = row->t;
    const double u = row->u;
    double maximum = -INFINITY;
    for (int64_t j = 0; j < t->n; j++)
        if (row->z[j].value > maximum || isnan(row->z[j].value)) maximum = row->z[j].value;
    if (!isfinite(maximum)) {
        degenerate_softmax_row(row, maximum);
        return;
    }

    estimate sum = exact(0);
    const double tolerance = sum_tolerance(u, t->n);
    for (int64_t j = 0; j < t->n; j++) {
        const estimate shifted = subtract(u, row->z[j], maximum);
        const estimate power = exponential(t->arithmetic, shifted);
        accumulate(&sum, power, tolerance);
        row->z[j] = t->log ? shifted : power;
    }
    const double relative = sum.error / sum.value;
    const estimate log_sum = {log(sum.value), relative + 4 * u * (1 + log(sum.value))};
    const estimate reciprocal = {1 / sum.value, (relative + 4 * u) / sum.value};
    for (int64_t j = 0; j < t->n; j++)
        put(row->lines[Y], j,
            t->log ? add(u, row->z[j], negate(log_sum))
                   : staged(t, multiply(u, row->z[j], reciprocal)));

    const line lse = row->lines[LSE];
    if (!lse.tensor) return;
    put(lse, 0, (estimate){maximum + log_sum.value, log_sum.error});
    const double rounded = load_number(
        t->arithmetic, lse.tensor->output ? lse.tensor->after : lse.tensor->before, lse.start);
    put(row->lines[LSE_REMAINDER], 0, (estimate){maximum - rounded + log_sum.value, log_sum.error});
}

/* exp(z - lse - remainder), and 0 for an infinite lse. */
static estimate rebuild(const row_view *row, int64_t column) {
    const double lse = get(row->lines[LSE], column).value;
    if (isinf(lse)) return exact(0);
    const double remainder = get(row->lines[LSE_REMAINDER], column).value;
    return exponential(row->t->arithmetic,
                       subtract(row->u, subtract(row->u, row->z[column], lse), remainder));
}

static bool reads_probabilities_from_y(const trial *t) {
    if (t->entry == SOFTMAX_BACKWARD) return !is_passed(t, X) || !is_passed(t, LSE);
    return is_passed(t, Y) && !(t->log && is_16_bit(t->operands[Y].layout.dtype));
}

static estimate probability(const row_view *row, int64_t column) {
    const trial *t = row->t;
    if (reads_probabilities_from_y(t)) {
        const estimate y = get(row->lines[Y], column);
        return t->log ? exponential(t->arithmetic, y) : y;
    }
    /* A softmax has an lse of +inf only in a row that is NaN. */
    if (t->entry != LINEAR_EXP_BACKWARD && get(row->lines[LSE], 0).value == INFINITY)
        return exact(NAN);
    return rebuild(row, column);
}

static void softmax_backward_row(const row_view *row) {
    const trial *t = row->t;
    const double u = row->u;
    const double tolerance = sum_tolerance(u, t->n);
    estimate sum = negate(get(row->lines[DLSE], 0));
    sum.error = tolerance * fabs(sum.value);
    for (int64_t j = 0; j < t->n; j++) {
        const estimate dy = get(row->lines[DY], j);
        row->z[j] = staged(t, probability(row, j));
        accumulate(&sum, t->log ? dy : multiply(u, row->z[j], dy), tolerance);
    }
    for (int64_t j = 0; j < t->n; j++) {
        const estimate dy = get(row->lines[DY], j);
        const estimate p = row->z[j];
        row->z[j] = staged(t, t->log ? add(u, dy, negate(multiply(u, p, sum)))
                                     : multiply(u, p, add(u, dy, negate(sum))));
    }
}

static void exp_row(const row_view *row) {
    for (int64_t j = 0; j < row->t->n; j++) put(row->lines[Y], j, rebuild(row, j));
}

static void exp_backward_row(const row_view *row) {
    for (int64_t j = 0; j < row->t->n; j++)
        row->z[j] = staged(row->t, multiply(row->u, probability(row, j), get(row->lines[DY], j)));
}

/* ---- Whole operators ------------------------------------------------------------------------- */

typedef struct evaluation {
    const trial *t;
    entry_point entry;
    matrix z, dd0, dd1;
} evaluation;

static void evaluate_row(void *argument, int64_t index) {
    static void (*const formulas[ENTRY_POINTS])(const row_view *) = {
        linear_row, linear_backward_row, softmax_row, softmax_backward_row,
        exp_row,    exp_backward_row,    softmax_row, softmax_backward_row,
    };
    const evaluation *job = argument;
    const trial *t = job->t;
    row_view row = {.t = t, .u = roundoff(t), .z = row_of(job->z, 0, index)};
    if (job->dd0.elements) row.dd0 = row_of(job->dd0, 0, index);
    if (job->dd1.elements) row.dd1 = row_of(job->dd1, 0, index);
    for (role which = X; which < ROLES; which++)
        row.lines[which] = line_of(t, which, index / t->m, index % t->m);
    for (int64_t j = 0; j < t->n; j++) {
        put(row.lines[PRODUCT], j, row.z[j]);
        if (has(t, BIAS)) row.z[j] = add(row.u, row.z[j], get(row.lines[BIAS], j));
    }
    formulas[job->entry](&row);
}

static void evaluate(evaluation *job) {
    const trial *t = job->t;
    if (has_product(t)) {
        const matrix x = read_matrix(t, X, t->m, t->k);
        job->z = scaled_product(t, x, false, read_factor(t, WEIGHT, t->n, true), 1);
        free(x.elements);
    } else {
        job->z = read_matrix(t, X, t->m, t->n);
    }
    parallel(t->batch * t->m, 200 + NANOSECONDS_PER_ELEMENT * t->n, evaluate_row, job);
}

/* How many of the terms fall on each element of the gradient. */
static int64_t terms_per_element(const trial *t, role gradient, int64_t rows, int64_t columns) {
    const int64_t count = element_count(&t->operands[gradient]);
    return count ? t->batch * rows * columns / count : 0;
}

/* Sums the terms over the axes along which the gradient's input was broadcast. */
static void expect_gradient(const trial *t, role which, matrix terms) {
    if (!has(t, which) || !t->operands[which].output) return;
    const operand *gradient = &t->operands[which];
    const double u = roundoff(t);
    const double tolerance =
        sum_tolerance(u, terms_per_element(t, which, terms.rows, terms.columns));
    for (int64_t place = 0; (gradient->flags & ADDED_TO) && place < gradient->length; place++)
        accumulate(&gradient->expected[place],
                   exact(load_number(gradient->layout.dtype, gradient->before, place)), tolerance);

    for (int64_t index = 0; index < t->batch * terms.rows; index++) {
        const line sums = line_of(t, which, index / terms.rows, index % terms.rows);
        const line earlier = line_of(t, X_PREACTIVATION, index / terms.rows, index % terms.rows);
        for (int64_t j = 0; j < terms.columns; j++) {
            estimate term = row_of(terms, 0, index)[j];
            if (which == DLSE) term = negate(term);
            if (which == DX && t->x_activation)
                term = multiply(u, term, slope(u, t->x_activation, get(earlier, j)));
            accumulate(&gradient->expected[sums.start + j * sums.stride], term, tolerance);
        }
    }
}

/* dx = scale * dz * weight, and dweight = scale * dz^T * x. */
static void expect_product_gradient(const trial *t, role which, matrix dz) {
    if (!has(t, which)) return;
    const bool of_x = which == DX;
    const matrix factor = read_factor(t, of_x ? WEIGHT : X, of_x ? t->n : t->m, false);
    const matrix terms =
        scaled_product(t, dz, !of_x, factor, terms_per_element(t, which, of_x ? t->m : t->n, t->k));
    expect_gradient(t, which, terms);
    free(terms.elements);
}

void compute_saved_inputs(trial *t) {
    const bool normalizes = t->entry == LINEAR_SOFTMAX_BACKWARD || t->entry == SOFTMAX_BACKWARD;
    if (!normalizes && !has(t, Y) && !has(t, PREACTIVATION)) return;
    evaluation forward = {.t = t, .entry = (entry_point)(t->entry - 1)};
    evaluate(&forward);
    free(forward.z.elements);
}

void compute_expected(trial *t) {
    for (role which = X; which < ROLES; which++) {
        operand *tensor = &t->operands[which];
        if (!tensor->present || !tensor->output) continue;
        free(tensor->expected);
        tensor->expected = allocate((size_t)tensor->length, sizeof(estimate));
    }
    evaluation job = {.t = t, .entry = t->entry};
    if (has(t, DD0)) job.dd0 = new_matrix(t->batch, t->m, t->n);
    if (has(t, DD1)) job.dd1 = new_matrix(t->batch, t->m, t->n);
    evaluate(&job);
    if (has_product(t)) {
        expect_product_gradient(t, DX, job.z);
        expect_product_gradient(t, DWEIGHT, job.z);
    } else {
        expect_gradient(t, DX, job.z);
    }
    expect_gradient(t, DBIAS, job.z);
    expect_gradient(t, DLSE, job.z);
    expect_gradient(t, DD0, job.dd0);
    expect_gradient(t, DD1, job.dd1);
    free(job.z.elements);
    free(job.dd0.elements);
    free(job.dd1.elements);
}
