#include "reference.h"

#include <stdlib.h>

#include "parallel.h"

enum { COLUMN_BLOCK = 256, NANOSECONDS_PER_ELEMENT = 30 };

/* ---- Operands as broadcast matrices ---------------------------------------------------------- */

static int64_t stride_from_end(const ef_tensor *layout, int64_t distance) {
    const int64_t axis = layout->rank - 1 - distance;
    return axis >= 0 && layout->shape[axis] != 1 ? layout->strides[axis] : 0;
}

/* Along the space's other axes: 0 is m, and the batch axes follow, innermost first. */
static int64_t stride_across(const trial *t, const operand *tensor, int64_t other) {
    if (tensor->form == PER_COLUMN) return other ? stride_from_end(&tensor->layout, other) : 0;
    const bool skips_row_axis = tensor->form == PER_ELEMENT && other >= t->axis_from_end;
    return stride_from_end(&tensor->layout, other + skips_row_axis);
}

line line_of(const trial *t, role which, int64_t batch, int64_t row) {
    if (!has(t, which)) return (line){0};
    const operand *tensor = &t->operands[which];
    line result = {tensor, tensor->origin + row * stride_across(t, tensor, 0), 0};
    if (tensor->form != PER_ROW)
        result.stride =
            stride_from_end(&tensor->layout, tensor->form == PER_ELEMENT ? t->axis_from_end : 0);
    for (int64_t i = 1; batch > 0 && i <= t->batch_rank; i++) {
        result.start += batch % t->batch_shape[t->batch_rank - i] * stride_across(t, tensor, i);
        batch /= t->batch_shape[t->batch_rank - i];
    }
    return result;
}

double stored_value(line row) {
    const operand *tensor = row.tensor;
    return load_number(tensor->layout.dtype, tensor->output ? tensor->after : tensor->before,
                       row.start);
}

/* ---- Dense matrices -------------------------------------------------------------------------- */

matrix new_matrix(const trial *t, int64_t rows, int64_t columns) {
    return (matrix){allocate((size_t)(t->batch * rows * columns), sizeof(estimate)), rows, columns};
}

typedef struct copy {
    const trial *t;
    role which;
    matrix source, result;
} copy;

static void read_row(void *argument, int64_t index) {
    const copy *job = argument;
    const line source =
        line_of(job->t, job->which, index / job->result.rows, index % job->result.rows);
    estimate *row = row_of(job->result, index);
    for (int64_t column = 0; column < job->result.columns; column++)
        row[column] = get(source, column);
}

matrix read_matrix(const trial *t, role which, int64_t rows, int64_t columns) {
    copy job = {.t = t, .which = which, .result = new_matrix(t, rows, columns)};
    parallel(t->batch * rows, 20 + 3 * columns, read_row, &job);
    return job.result;
}

static void transpose_row(void *argument, int64_t index) {
    const copy *job = argument;
    const int64_t first = index / job->result.rows * job->source.rows;
    const estimate *column = row_of(job->source, first) + index % job->result.rows;
    estimate *row = row_of(job->result, index);
    for (int64_t j = 0; j < job->result.columns; j++) row[j] = column[j * job->source.columns];
}

matrix transposed(const trial *t, matrix a) {
    copy job = {.source = a, .result = new_matrix(t, a.columns, a.rows)};
    parallel(t->batch * a.columns, 20 + 2 * a.rows, transpose_row, &job);
    return job.result;
}

typedef struct multiplication {
    matrix a, result;
    double *b; /* [batch, a.columns, result.columns] */
    int64_t batch;
    double scale, tolerance;
} multiplication;

/* One row by a block of columns. Consecutive tasks share the block, so that it stays in cache. */
static void multiply_block(void *argument, int64_t task) {
    const multiplication *job = argument;
    const int64_t index = task % (job->batch * job->a.rows);
    const int64_t first = task / (job->batch * job->a.rows) * COLUMN_BLOCK;
    const int64_t columns = job->result.columns;
    const estimate *a = row_of(job->a, index);
    const double *b = job->b + index / job->a.rows * job->a.columns * columns + first;
    blend sum =
        new_blend(columns - first < COLUMN_BLOCK ? columns - first : COLUMN_BLOCK, job->tolerance);
    for (int64_t k = 0; k < job->a.columns; k++) blend_in(&sum, a[k], b + k * columns);
    for (int64_t j = 0; j < sum.size; j++) {
        const estimate element = blended(&sum, j);
        row_of(job->result, index)[first + j] =
            within(element.value * job->scale, element.error * fabs(job->scale));
    }
    free_blend(&sum);
}

/* Frees b, which is exact. */
static matrix scaled_product(const trial *t, matrix a, matrix b, int64_t parts) {
    const int64_t count = t->batch * b.rows * b.columns;
    double *values = allocate((size_t)count, sizeof *values);
    for (int64_t i = 0; i < count; i++) values[i] = b.elements[i].value;
    free(b.elements);
    multiplication job = {.a = a,
                          .b = values,
                          .result = new_matrix(t, a.rows, b.columns),
                          .batch = t->batch,
                          .scale = number_or(t->scale, 1),
                          .tolerance = sum_tolerance(roundoff(t), b.rows * parts)};
    /* TF32 may cut both factors down to 11 bits. */
    if (t->exec.allow_tf32 && target.cuda) job.tolerance += 2 * 0x1p-10;
    const int64_t blocks = (b.columns + COLUMN_BLOCK - 1) / COLUMN_BLOCK;
    if (blocks)
        parallel(blocks * t->batch * a.rows, 20 + b.rows * b.columns / blocks / 2, multiply_block,
                 &job);
    free(values);
    return job.result;
}

matrix times(const trial *t, matrix a, role factor, int64_t columns, int64_t parts) {
    return scaled_product(t, a, read_matrix(t, factor, a.columns, columns), parts);
}

matrix times_transposed(const trial *t, matrix a, role factor, int64_t rows) {
    const matrix stored = read_matrix(t, factor, rows, a.columns);
    const matrix b = transposed(t, stored);
    free(stored.elements);
    return scaled_product(t, a, b, 1);
}

matrix project(const trial *t, role weight) {
    const matrix x = read_matrix(t, X, t->m, t->k);
    const matrix product = times_transposed(t, x, weight, t->n);
    free(x.elements);
    return product;
}

/* How many of the terms fall on each element of the gradient. */
static int64_t terms_per_element(const trial *t, role gradient, int64_t rows, int64_t columns) {
    const int64_t count = element_count(&t->operands[gradient]);
    return count ? t->batch * rows * columns / count : 0;
}

static void add_terms(const trial *t, role gradient, matrix terms, bool negated) {
    if (!is_output(t, gradient)) return;
    const scatter sums = start_scatter(&t->operands[gradient], roundoff(t),
                                       terms_per_element(t, gradient, terms.rows, terms.columns));
    for (int64_t index = 0; index < t->batch * terms.rows; index++) {
        const line places = line_of(t, gradient, index / terms.rows, index % terms.rows);
        const estimate *row = row_of(terms, index);
        for (int64_t j = 0; j < terms.columns; j++)
            scatter_term(&sums, places.start + j * places.stride,
                         negated ? negate(row[j]) : row[j]);
    }
    finish_scatter(&sums);
}

void expect_gradient(const trial *t, role gradient, matrix terms) {
    add_terms(t, gradient, terms, false);
}

void expect_negated_gradient(const trial *t, role gradient, matrix terms) {
    add_terms(t, gradient, terms, true);
}

matrix expect_projection_gradients(const trial *t, matrix dz, role dweight, role dbias) {
    expect_gradient(t, dbias, dz);
    if (has(t, dweight)) {
        const matrix by_column = transposed(t, dz);
        const matrix terms =
            times(t, by_column, X, t->k, terms_per_element(t, dweight, t->n, t->k));
        expect_gradient(t, dweight, terms);
        free(terms.elements);
        free(by_column.elements);
    }
    if (!has(t, DX)) return (matrix){0};
    return times(t, dz, facts_of(t, dweight)->of, t->k, terms_per_element(t, DX, t->m, t->k));
}

/* ---- Rows ------------------------------------------------------------------------------------ */

typedef struct evaluation {
    const trial *t;
    matrix z;
    void (*formula)(const row_view *);
    const void *context;
} evaluation;

static void evaluate_row(void *argument, int64_t index) {
    const evaluation *job = argument;
    const trial *t = job->t;
    row_view row = {.t = t,
                    .u = roundoff(t),
                    .index = index,
                    .z = row_of(job->z, index),
                    .context = job->context};
    for (role which = X; which < ROLES; which++)
        if (has(t, which)) row.lines[which] = line_of(t, which, index / t->m, index % t->m);
    job->formula(&row);
}

void for_each_row(const trial *t, matrix z, void (*formula)(const row_view *),
                  const void *context) {
    parallel(t->batch * t->m, 200 + NANOSECONDS_PER_ELEMENT * z.columns, evaluate_row,
             &(evaluation){t, z, formula, context});
}

normalizer normalizer_of(const row_view *row) {
    const trial *t = row->t;
    double maximum = -INFINITY;
    for (int64_t j = 0; j < t->n; j++)
        if (row->z[j].value > maximum || isnan(row->z[j].value)) maximum = row->z[j].value;
    if (!isfinite(maximum)) return (normalizer){maximum, exact(0)};

    estimate sum = exact(0);
    const double tolerance = sum_tolerance(row->u, t->n);
    for (int64_t j = 0; j < t->n; j++)
        accumulate(&sum, exponential(t->arithmetic, subtract(row->u, row->z[j], maximum)),
                   tolerance);
    const double log_sum = log(sum.value);
    return (normalizer){maximum,
                        within(log_sum, sum.error / sum.value + 4 * row->u * (1 + log_sum))};
}

void put_lse(const row_view *row, normalizer sums) {
    if (!has(row->t, LSE)) return;
    put(row->lines[LSE], 0, within(sums.maximum + sums.log_sum.value, sums.log_sum.error));
    const double lost = isfinite(sums.maximum) ? sums.maximum - stored_value(row->lines[LSE]) : 0;
    put(row->lines[LSE_REMAINDER], 0, within(lost + sums.log_sum.value, sums.log_sum.error));
}

void softmax_row(const row_view *row) {
    const trial *t = row->t;
    const normalizer sums = normalizer_of(row);
    put_lse(row, sums);
    const bool is_zero = sums.maximum == -INFINITY && t->zero_masked_rows;
    for (int64_t j = 0; has(t, Y) && j < t->n; j++) {
        estimate y = exact(is_zero ? -INFINITY : NAN);
        if (isfinite(sums.maximum))
            y = add(row->u, subtract(row->u, row->z[j], sums.maximum), negate(sums.log_sum));
        put(row->lines[Y], j, t->log ? y : staged(t, exponential(t->arithmetic, y)));
    }
}

/* z - lse - remainder with the lse of the call, and -inf if that is infinite. */
static estimate shifted_by_lse(const row_view *row, int64_t column) {
    const double lse = get(row->lines[LSE], column).value;
    if (isinf(lse)) return exact(-INFINITY);
    const double remainder = get(row->lines[LSE_REMAINDER], column).value;
    return subtract(row->u, subtract(row->u, row->z[column], lse), remainder);
}

void exp_row(const row_view *row) {
    for (int64_t j = 0; j < row->t->n; j++) {
        const estimate shifted = shifted_by_lse(row, j);
        put(row->lines[Y], j, row->t->log ? shifted : exponential(row->t->arithmetic, shifted));
    }
}

static estimate probability(const row_view *row, int64_t column, bool reads_y) {
    if (reads_y && !row->t->log) return get(row->lines[Y], column);
    return exponential(row->t->arithmetic,
                       reads_y ? get(row->lines[Y], column) : shifted_by_lse(row, column));
}

void softmax_backward_row(const row_view *row, bool reads_y) {
    const trial *t = row->t;
    const double u = row->u;
    const double tolerance = sum_tolerance(u, t->n);
    /* A softmax has an lse of +inf only in a row that is NaN. */
    const bool overflowed = !reads_y && get(row->lines[LSE], 0).value == INFINITY;
    estimate sum = exact(0);
    accumulate(&sum, negate(get(row->lines[DLSE], 0)), tolerance);
    for (int64_t j = 0; j < t->n; j++) {
        const estimate dy = get(row->lines[DY], j);
        row->z[j] = overflowed ? exact(NAN) : staged(t, probability(row, j, reads_y));
        accumulate(&sum, t->log ? dy : multiply(u, row->z[j], dy), tolerance);
    }
    for (int64_t j = 0; j < t->n; j++) {
        const estimate dy = get(row->lines[DY], j);
        const estimate p = row->z[j];
        row->z[j] = staged(t, t->log ? add(u, dy, negate(multiply(u, p, sum)))
                                     : multiply(u, p, add(u, dy, negate(sum))));
    }
}

void exp_backward_row(const row_view *row, bool reads_y) {
    for (int64_t j = 0; j < row->t->n; j++) {
        const estimate dy = get(row->lines[DY], j);
        row->z[j] =
            row->t->log ? dy : staged(row->t, multiply(row->u, probability(row, j, reads_y), dy));
    }
}
