/* Norms with their residual and dropout, forward and backward. Shared with device code.
 *
 * Matrices are [rows, columns] with no batch, and vectors are [1, columns]. All have a
 * column_stride of 1, but any row stride, alignment and floating dtype. Either all are f64 or none
 * is. */
#ifndef EF_BACKEND_NORM_H
#define EF_BACKEND_NORM_H

#include "backend/epilogue.h"
#include "math/dropout.h"

/* norm(s) = n * gain + bias, with n = (s - mean) * r and r = 1 / sqrt(mean((s - mean)^2) +
 * epsilon). */
typedef struct ef_norm_rule {
    ef_matrix weight, bias; /* optional vectors */
    double epsilon;
    bool centered;    /* otherwise the mean is taken to be 0 */
    bool unit_offset; /* the gain is 1 + weight; set only with a weight */
} ef_norm_rule;

/* The optional gradients of a rule's vectors. Each is an epilogue over [1, 1, columns] of the sums
 * over all rows, whose order depends on the shape and the device alone. */
typedef struct ef_norm_sums {
    const ef_epilogue *dweight, *dbias;
} ef_norm_sums;

/* See ef_norm_args. There is an x, and a sum or a y. Either may be the very same view as x or
 * residual, but with residual_after the sum is never the residual. Without a y, residual_after is
 * not set. */
typedef struct ef_norm_problem {
    int64_t rows, columns;
    ef_matrix x, x_bias, residual;
    ef_matrix sum, y;
    ef_norm_rule rule;
    ef_dropout dropout;
    double scale;
    bool residual_after;
} ef_norm_problem;

/* With e = dy, or with residual_after scale * dy, and t = e * gain:
 *     total   = dsum + r * (t - n * mean(n * t) - mean(t)), the last term only if centered
 *     dx      = scale * dropout(total),  dresidual = total
 *  or dx      = dropout(total),          dresidual = dy,     with residual_after
 *     dweight = sum(e * n),  dbias = sum(e),  dx_bias = sum(dx), before that is rounded or added
 * to.
 *
 * There is a dy, a dsum or both. Without a dy there is no sum, y, dweight, dbias or residual_after.
 * Every output is optional, and dx or dresidual may be the very same view as dy or dsum. */
typedef struct ef_norm_gradient {
    int64_t rows, columns;
    ef_matrix sum, dy, dsum;
    ef_matrix dx, dresidual;
    ef_matrix y; /* norm(sum) again, with no residual or scale; may be the very same view as dy */
    ef_norm_rule rule;
    ef_norm_sums sums;
    const ef_epilogue *dx_bias; /* like those */
    ef_dropout dropout;
    double scale;
    bool residual_after;
    bool add_dx, add_dresidual; /* to their contents */
} ef_norm_gradient;

#endif
