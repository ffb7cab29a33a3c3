#include "noisy.h"

#include <stdlib.h>

#include "parallel.h"

noisy through(double u, estimate (*function)(double, ef_activation, estimate),
              ef_activation activation, noisy z) {
    const estimate middle = function(u, activation, exact(z.value));
    /* Both ends of z's bound, since there may be a kink between them. */
    const double below = function(u, activation, exact(z.value - bound_on(z))).value;
    const double above = function(u, activation, exact(z.value + bound_on(z))).value;
    return bounded(middle.value,
                   middle.error + fmax(fabs(below - middle.value), fabs(above - middle.value)));
}

reckoning start_reckoning(const trial *t) {
    return (reckoning){.t = t, .u = roundoff(t), .tokens = t->batch * t->m};
}

void end_reckoning(reckoning *r) {
    while (r->owned_count > 0) free(r->owned[--r->owned_count]);
}

grid zeros(reckoning *r, int64_t rows, int64_t columns) {
    if (r->owned_count == MAX_GRIDS) abandon("a reference has more than %d matrices", MAX_GRIDS);
    noisy *elements = allocate((size_t)(rows * columns), sizeof *elements);
    r->owned[r->owned_count++] = elements;
    return (grid){elements, rows, columns};
}

/* ---- Operands -------------------------------------------------------------------------------- */

static int64_t extent_from_end(const trial *t, role which, int64_t distance) {
    const ef_tensor *layout = &t->operands[which].layout;
    return layout->rank > distance ? layout->shape[layout->rank - 1 - distance] : 1;
}

/* Rows are counted over batches of `batch_rows`. */
static grid read_rows(reckoning *r, role which, int64_t rows, int64_t batch_rows) {
    if (!has(r->t, which)) return (grid){0};
    const grid result = zeros(r, rows, extent_from_end(r->t, which, 0));
    for (int64_t i = 0; i < rows; i++) {
        const line row = line_of(r->t, which, i / batch_rows, i % batch_rows);
        for (int64_t j = 0; j < result.columns; j++) *at(result, i, j) = certain(get(row, j).value);
    }
    return result;
}

grid read_tokens(reckoning *r, role which) { return read_rows(r, which, r->tokens, r->t->m); }

grid read_parameter(reckoning *r, role which) {
    return read_rows(r, which, extent_from_end(r->t, which, 1), INT64_MAX);
}

void expect_at(const reckoning *r, role which, int64_t place, noisy value) {
    const operand *tensor = &r->t->operands[which];
    const estimate result = within(value.value, bound_on(value));
    if (is_gradient(r->t, which))
        accumulate(&tensor->expected[place], result, r->u);
    else
        put((line){tensor, place, 0}, 0, result);
}

static void expect_rows(const reckoning *r, role which, grid values, int64_t batch_rows) {
    for (int64_t i = 0; has(r->t, which) && i < values.rows; i++) {
        const line row = line_of(r->t, which, i / batch_rows, i % batch_rows);
        for (int64_t j = 0; j < values.columns; j++)
            expect_at(r, which, row.start + j * row.stride, *at(values, i, j));
    }
}

void expect_tokens(const reckoning *r, role which, grid values) {
    expect_rows(r, which, values, r->t->m);
}

void expect_parameter(const reckoning *r, role which, grid values) {
    expect_rows(r, which, values, INT64_MAX);
}

/* ---- Arithmetic ------------------------------------------------------------------------------ */

noisy rounded(const reckoning *r, noisy a) {
    const estimate value = within(a.value, sqrt(a.variance));
    a.variance += square(
        fmax(staging_error(r->t->staging[0], value), staging_error(r->t->staging[1], value)));
    return a;
}

grid stage(reckoning *r, grid a) {
    const grid result = zeros(r, a.rows, a.columns);
    for (int64_t i = 0; i < a.rows * a.columns; i++) result.elements[i] = rounded(r, a.elements[i]);
    return result;
}

grid add_grids(reckoning *r, grid a, grid b) {
    if (!b.elements) return a;
    const grid result = zeros(r, a.rows, a.columns);
    for (int64_t i = 0; i < a.rows; i++)
        for (int64_t j = 0; j < a.columns; j++)
            *at(result, i, j) = plus(r->u, *at(a, i, j), *at(b, b.rows == 1 ? 0 : i, j));
    return result;
}

grid scale_grid(reckoning *r, grid a, double factor) {
    if (factor == 1) return a;
    const grid result = zeros(r, a.rows, a.columns);
    for (int64_t i = 0; i < a.rows * a.columns; i++)
        result.elements[i] = by(r->u, a.elements[i], constant(r->u, factor));
    return result;
}

grid transpose_grid(reckoning *r, grid a) {
    const grid result = zeros(r, a.columns, a.rows);
    for (int64_t i = 0; i < a.rows; i++)
        for (int64_t j = 0; j < a.columns; j++) *at(result, j, i) = *at(a, i, j);
    return result;
}

typedef struct dots {
    grid a, b, result;
    double u;
} dots;

static void dot_row(void *argument, int64_t i) {
    const dots *job = argument;
    for (int64_t j = 0; j < job->b.rows; j++) {
        tally total = {0};
        for (int64_t k = 0; k < job->a.columns; k++)
            count_in(&total, by(0, *at(job->a, i, k), *at(job->b, j, k)));
        *at(job->result, i, j) = total_of(job->u, total);
    }
}

grid dot_rows(reckoning *r, grid a, grid b) {
    dots job = {a, b, zeros(r, a.rows, b.rows), r->u};
    parallel(a.rows, 20 + 4 * b.rows * b.columns, dot_row, &job);
    return job.result;
}

grid column_sums(reckoning *r, grid a) {
    const grid result = zeros(r, 1, a.columns);
    for (int64_t j = 0; j < a.columns; j++) {
        tally total = {0};
        for (int64_t i = 0; i < a.rows; i++) count_in(&total, *at(a, i, j));
        result.elements[j] = total_of(r->u, total);
    }
    return result;
}

grid columns_of(reckoning *r, grid a, int64_t first, int64_t count) {
    const grid result = zeros(r, a.rows, count);
    for (int64_t i = 0; i < a.rows; i++)
        memcpy(at(result, i, 0), at(a, i, first), (size_t)count * sizeof(noisy));
    return result;
}

grid side_by_side(reckoning *r, grid a, grid b) {
    const grid result = zeros(r, a.rows, a.columns + b.columns);
    for (int64_t i = 0; i < a.rows; i++) {
        memcpy(at(result, i, 0), at(a, i, 0), (size_t)a.columns * sizeof(noisy));
        memcpy(at(result, i, a.columns), at(b, i, 0), (size_t)b.columns * sizeof(noisy));
    }
    return result;
}
