/* Weighted sums of exact vectors, whose weights may have been rounded to 16 bits between stages.
 *
 * If every such rounding counted in full, the bound of a sum of thousands would hide several of its
 * terms. With r how far a term's roundings can move the sum, they count as the lesser of their
 * worst case and
 *
 *     4 sqrt(sum r^2) + |sum r|
 *
 * The first part is for independent roundings. Each is uniform within its r, so together they
 * exceed it with a probability below 2 exp(-24), or 1e-10. The second, in which r has the sign of
 * its term, is for a relative error that all terms share, as when one factor of them all was
 * rounded. Equal weights are rounded alike, so a weight that its rounding could turn into the last
 * one of the same sign still counts in full. */
#ifndef TESTS_BLEND_H
#define TESTS_BLEND_H

#include "estimate.h"

typedef struct blend {
    int64_t size;
    double tolerance;       /* of the additions, from sum_tolerance */
    double last_weights[2]; /* positive and negative */
    /* Each [size]. `errors` includes the roundings' worst case. */
    double *values, *errors, *worst_cases;
    double *squares, *drifts; /* sum r^2 and sum r */
} blend;

blend new_blend(int64_t size, double tolerance);
void free_blend(const blend *sum);

/* sum += weight * vector */
void blend_in(blend *sum, estimate weight, const double *vector);
estimate blended(const blend *sum, int64_t index);

/* Adds terms to the elements of an output's expectation, in any order. */
typedef struct scatter {
    const operand *output;
    double tolerance;
    blend *sums; /* one for each element; null if the sums are too short to gain from it */
} scatter;

/* For sums of about this many terms. */
scatter start_scatter(const operand *output, double u, int64_t terms);
void scatter_term(const scatter *sums, int64_t place, estimate term);
void finish_scatter(const scatter *sums);

#endif
