/* The softmax of rows, and its gradient. Shared with device code. */
#ifndef EF_BACKEND_SOFTMAX_H
#define EF_BACKEND_SOFTMAX_H

#include "core/matrix.h"

/* Normalisation of each row. A row that holds NaN or +inf gives NaN throughout, and an lse of NaN
 * or else +inf. A row of all -inf, or of no columns, has an lse of -inf. */
typedef struct ef_normalization {
    ef_matrix lse;           /* optional output [batch, rows], in the arithmetic's dtype */
    ef_matrix lse_remainder; /* optional: (maximum - lse) + log(sum); 0 if lse is not finite */
    bool log;                /* write log-probabilities */
    bool zero_masked_rows;   /* a row of all -inf gives 0 (-inf with `log`), not NaN */
} ef_normalization;

/* The slots of the views in a `space`; see ef_backend.takes_spaces. */
enum {
    EF_SOFTMAX_X, /* or the gradient's source */
    EF_SOFTMAX_BIAS,
    EF_SOFTMAX_MASK,
    EF_SOFTMAX_RESULT, /* y, or dx */
    EF_SOFTMAX_LSE,
    EF_SOFTMAX_LSE_REMAINDER,
    EF_SOFTMAX_DY,
    EF_SOFTMAX_DLSE, /* or dgiven_lse */
    EF_SOFTMAX_SLOTS,
};

/* Logits from x: z = scale * x + bias, replaced by -inf where the mask is false. */
typedef struct ef_scoring {
    double scale;
    ef_matrix bias, mask; /* optional; the mask is bool, and any byte but 0 is true */
} ef_scoring;

/* y = the normalised rows of z. y may be absent, or the very same view as x. Columns may be 0.
 *
 * With `lse_is_given`, the lse and its optional remainder are inputs, and there is a y and a
 * column: y = exp((z - lse) - remainder), or that argument with `log`. It is -inf if the lse is
 * infinite. */
typedef struct ef_softmax_problem {
    ef_extents extents;
    ef_matrix x, y;
    ef_normalization normalization;
    ef_scoring scoring;
    bool lse_is_given;
    const struct ef_space *space;
} ef_softmax_problem;

/* With probabilities p, and 0 for an absent dy or dlse:
 *     dz = p * (dy - sum(p * dy) + dlse)      or, with `log`,      dz = dy - p * (sum(dy) - dlse),
 * and dx = dx_scale * dz, replaced by 0 where the mask is false. If there is an lse, `source` is x
 * and p = exp(z - lse - lse_remainder), which is 0 for an lse of -inf and NaN for one of +inf.
 * Otherwise it is the forward's y, the scale is 1 and there is no bias.
 *
 * With `lse_is_given`, p is 0 for an lse of +inf too, and dz = p * dy, or dy with `log`. There is a
 * dy, dx is optional, and dlse is an optional output: -sum(dz), masked places included.
 *
 * dx may be the very same view as source or dy. */
typedef struct ef_softmax_gradient {
    ef_extents extents;
    ef_matrix source, dy, dx;
    ef_matrix lse, lse_remainder, dlse; /* [batch, rows], in the arithmetic's dtype */
    ef_scoring scoring;
    double dx_scale;
    bool log, lse_is_given;
    bool add, add_dlse; /* to dx's contents, and to those of a dlse that is an output */
    const struct ef_space *space;
} ef_softmax_gradient;

#endif
