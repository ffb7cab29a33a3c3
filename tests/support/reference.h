/* What the oracles in tests/operators are built from. Each is its operator's formula from the
 * header, in plain f64, on the same rounded inputs.
 *
 * estimate.h has the error bounds. On top of those, whatever an oracle marks as `staged` may be
 * rounded to the dtype of x or of the weight: probabilities, hidden activations and their
 * gradients, but never logits or sums. */
#ifndef TESTS_REFERENCE_H
#define TESTS_REFERENCE_H

#include "blend.h"
#include "trial.h"

static inline double roundoff(const trial *t) { return formats[t->arithmetic].roundoff; }
static inline double number_or(ef_number number, double absent) {
    return number.given ? number.value : absent;
}

static inline ef_number softcap_of(const trial *t) {
    return option(t, "softcap").value == INFINITY ? (ef_number){0} : option(t, "softcap");
}

static inline estimate staged(const trial *t, estimate a) {
    const double first = staging_error(t->staging[0], a);
    const double rounding =
        t->staging[1] == t->staging[0] ? first : fmax(first, staging_error(t->staging[1], a));
    if (t->emulated_scale != 0 && first != 0)
        a.value = round_to(t->staging[0], a.value * t->emulated_scale) / t->emulated_scale;
    a.error += rounding;
    a.rounding += rounding;
    a.deviation = sqrt(a.deviation * a.deviation + rounding * rounding);
    return a;
}

/* ---- Operands as broadcast matrices ---------------------------------------------------------- */

/* One row of an operand. That of an absent operand reads as zeros and ignores what it is given. */
typedef struct line {
    const operand *tensor;
    int64_t start, stride;
} line;

/* A tensor that is per row counts as constant along each row, and one per column likewise. */
line line_of(const trial *t, role which, int64_t batch, int64_t row);

static inline estimate get(line row, int64_t column) {
    if (!row.tensor) return exact(0);
    return exact(
        load_number(row.tensor->layout.dtype, row.tensor->before, row.start + column * row.stride));
}

/* Records a forward's result: as the expectation of an output, or as the input of a backward. */
static inline void put(line row, int64_t column, estimate result) {
    if (!row.tensor) return;
    const int64_t place = row.start + column * row.stride;
    if (row.tensor->output)
        row.tensor->expected[place] = result;
    else
        store_number(row.tensor->layout.dtype, row.tensor->before, place, result.value);
}

/* The first element, as the library wrote it if this is an output. */
double stored_value(line row);

/* ---- Dense matrices -------------------------------------------------------------------------- */

typedef struct matrix {
    estimate *elements; /* [t->batch, rows, columns]; to be freed */
    int64_t rows, columns;
} matrix;

matrix new_matrix(const trial *t, int64_t rows, int64_t columns);
matrix read_matrix(const trial *t, role which, int64_t rows, int64_t columns);
matrix transposed(const trial *t, matrix a);

/* `index` counts the rows of all batches together. */
static inline estimate *row_of(matrix a, int64_t index) { return a.elements + index * a.columns; }

/* scale * a * factor, for an operand [a.columns, columns]. The result is one of `parts` that will
 * be added up. */
matrix times(const trial *t, matrix a, role factor, int64_t columns, int64_t parts);
/* scale * a * factor^T, for an operand [rows, a.columns]. */
matrix times_transposed(const trial *t, matrix a, role factor, int64_t rows);
/* scale * x * weight^T, as [m, n]. */
matrix project(const trial *t, role weight);

/* Adds the terms to a gradient, if it is wanted, along the axes that its input was broadcast on. */
void expect_gradient(const trial *t, role gradient, matrix terms);
/* The same for something that was subtracted. */
void expect_negated_gradient(const trial *t, role gradient, matrix terms);
/* Given the gradient of project(t, weight) + bias, those of the weight and bias, and the terms of
 * dx if that is wanted. */
matrix expect_projection_gradients(const trial *t, matrix dz, role dweight, role dbias);

/* ---- Rows ------------------------------------------------------------------------------------ */

typedef struct row_view {
    const trial *t;
    double u;
    int64_t index;
    line lines[ROLES];
    estimate *z; /* this row of the matrix; a backward leaves its gradient here */
    const void *context;
} row_view;

/* On many threads. */
void for_each_row(const trial *t, matrix z, void (*formula)(const row_view *), const void *context);

typedef struct normalizer {
    double maximum;   /* if it is not finite, it is also the lse, and the rest means nothing */
    estimate log_sum; /* of exp(z - maximum) */
} normalizer;

normalizer normalizer_of(const row_view *row);
void put_lse(const row_view *row, normalizer sums);
/* y and the lse, from z. */
void softmax_row(const row_view *row);
/* y = exp(z - lse), or its logarithm. */
void exp_row(const row_view *row);
/* The gradients of z for those two, with probabilities that are read from y or else rebuilt. */
void softmax_backward_row(const row_view *row, bool reads_y);
void exp_backward_row(const row_view *row, bool reads_y);

#endif
