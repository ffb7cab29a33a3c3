/* Matrices whose elements carry a variance, for references of many stages.
 *
 * Through a whole block, the worst cases of estimate.h would multiply until they hid any fault. So
 * here every error counts as independent, and they add in quadrature. An operation's own deviation
 * is a quarter of its bound in estimate.h, a rounding to 16 bits counts with its whole worst case,
 * and a result may be off by four deviations. Those are about nine standard deviations of the
 * roundings. As in blend.h, a sum also allows for a relative error that all its terms share.
 *
 * That does not cover a few values whose errors spread over many more, and are then summed again.
 * So cases in 16 bits have no very narrow stage. */
#ifndef TESTS_NOISY_H
#define TESTS_NOISY_H

#include "reference.h"

enum { DEVIATIONS = 4 };

typedef struct noisy {
    double value, variance;
} noisy;

static inline double square(double a) { return a * a; }
static inline noisy certain(double value) { return (noisy){value, 0}; }
static inline noisy opposite(noisy a) { return (noisy){-a.value, a.variance}; }
static inline noisy bounded(double value, double bound) {
    return (noisy){value, square(bound / DEVIATIONS)};
}
static inline double bound_on(noisy a) {
    return isnan(a.variance) ? INFINITY : DEVIATIONS * sqrt(a.variance);
}

static inline noisy plus(double u, noisy a, noisy b) {
    return (noisy){a.value + b.value,
                   a.variance + b.variance + square(u * (fabs(a.value) + fabs(b.value)))};
}

static inline noisy by(double u, noisy a, noisy b) {
    const double value = a.value * b.value;
    return (noisy){value, a.variance * (square(b.value) + b.variance) +
                              b.variance * square(a.value) + square(u * value / 2)};
}

/* A factor that the library may have rounded to its arithmetic. */
static inline noisy constant(double u, double value) { return bounded(value, u * value); }

/* A sum in the making. */
typedef struct tally {
    noisy sum;
    double size;  /* of the terms' magnitudes */
    double drift; /* the terms' deviations, each with its term's sign */
    int64_t count;
} tally;

static inline void count_in(tally *total, noisy term) {
    total->sum.value += term.value;
    total->sum.variance += term.variance;
    total->size += fabs(term.value);
    total->drift += copysign(sqrt(term.variance), term.value);
    total->count++;
}

static inline noisy total_of(double u, tally total) {
    const double additions = sum_tolerance(u, total.count) * total.size;
    total.sum.variance += square((additions + fabs(total.drift)) / DEVIATIONS);
    return total.sum;
}

/* An activation or its slope, as estimate.h has them. */
noisy through(double u, estimate (*function)(double, ef_activation, estimate),
              ef_activation activation, noisy z);

/* ---- Matrices -------------------------------------------------------------------------------- */

/* Row-major. That of an absent operand has no elements. */
typedef struct grid {
    noisy *elements;
    int64_t rows, columns;
} grid;

static inline noisy *at(grid a, int64_t row, int64_t column) {
    return a.elements + row * a.columns + column;
}

enum { MAX_GRIDS = 512 };

/* One run of a reference. It owns its matrices until end_reckoning. */
typedef struct reckoning {
    const trial *t;
    double u;
    int64_t tokens; /* the rows of the trial's space, over all batches */
    noisy *owned[MAX_GRIDS];
    int owned_count;
} reckoning;

reckoning start_reckoning(const trial *t);
void end_reckoning(reckoning *r);

grid zeros(reckoning *r, int64_t rows, int64_t columns);
/* An operand that broadcasts to the rows of the space. */
grid read_tokens(reckoning *r, role which);
/* A matrix, or a vector as one row. */
grid read_parameter(reckoning *r, role which);
/* Set an output's expectation, or add to that of a gradient. An input takes the values instead. */
void expect_tokens(const reckoning *r, role which, grid values);
void expect_parameter(const reckoning *r, role which, grid values);
void expect_at(const reckoning *r, role which, int64_t place, noisy value);

/* What may be rounded to either of t->staging. */
noisy rounded(const reckoning *r, noisy a);
grid stage(reckoning *r, grid a);

/* b may be absent, or one row for all. */
grid add_grids(reckoning *r, grid a, grid b);
grid scale_grid(reckoning *r, grid a, double factor);
grid transpose_grid(reckoning *r, grid a);
/* a * b^T */
grid dot_rows(reckoning *r, grid a, grid b);
grid column_sums(reckoning *r, grid a);
grid columns_of(reckoning *r, grid a, int64_t first, int64_t count);
grid side_by_side(reckoning *r, grid a, grid b);

#endif
