/* The canonical problems that operators hand to backends. Plain data, shared with device code.
 *
 * Backends never validate. Extents are at least 1 unless noted. Arithmetic is f64 if any operand
 * is f64, and otherwise f32. */
#ifndef EF_BACKEND_PROBLEM_H
#define EF_BACKEND_PROBLEM_H

#include <stdbool.h>

#include "core/shared_function.h"
#include "epifuse.h"

typedef struct ef_extents {
    int64_t batch, rows, columns;
} ef_extents;

/* A [batch, rows, columns] view whose extents are its problem's. Strides are in elements, may be 0
 * or negative for inputs, and mean nothing on an axis of extent 1. */
typedef struct ef_matrix {
    char *data;
    int64_t batch_stride, row_stride, column_stride;
    ef_dtype dtype; /* 0: this operand is absent */
} ef_matrix;

/* In elements. */
EF_SHARED_FUNCTION int64_t ef_offset_in(const ef_matrix *matrix, int64_t batch, int64_t row,
                                        int64_t column) {
    return batch * matrix->batch_stride + row * matrix->row_stride + column * matrix->column_stride;
}

/* What one step of an epilogue does to the running value v, given its operand's element d. */
typedef enum ef_epilogue_op_kind {
    EF_OP_ADD,          /* v + d */
    EF_OP_SUBTRACT,     /* v - d */
    EF_OP_MULTIPLY,     /* v * d */
    EF_OP_SLOPE,        /* v * activation'(d); at a kink, the slope PyTorch takes */
    EF_OP_SUBTRACT_LSE, /* -inf if d is -inf or +inf, whatever v is; otherwise v - d */
    EF_OP_STORE,        /* d = v */
    EF_OP_ACTIVATE,     /* activation(v); no operand */
    EF_OP_EXP,          /* exp(v), exactly 0 below the normal range; no operand */
} ef_epilogue_op_kind;

typedef struct ef_epilogue_op {
    ef_matrix operand;
    ef_epilogue_op_kind kind;
    ef_activation activation; /* never EF_IDENTITY where it is used */
} ef_epilogue_op;

enum { EF_MAX_EPILOGUE_OPS = 7 };

/* Per element: v = scale * source, then the steps in order, then y = v. y may be the very same view
 * as the operand of any step that reads, so it cannot hold partial results then. */
typedef struct ef_epilogue {
    double scale;
    ef_matrix y;
    int32_t op_count;
    ef_epilogue_op ops[EF_MAX_EPILOGUE_OPS];
} ef_epilogue;

/* Normalisation of each row. A row that holds NaN or +inf gives NaN throughout, and an lse of NaN
 * or else +inf. A row of all -inf, or of no columns, has an lse of -inf. */
typedef struct ef_normalization {
    ef_matrix lse;           /* optional output [batch, rows], in the arithmetic's dtype */
    ef_matrix lse_remainder; /* optional: (maximum - lse) + log(sum); 0 if lse is not finite */
    bool log;                /* write log-probabilities */
    bool zero_masked_rows;   /* a row of all -inf gives 0 (-inf with `log`), not NaN */
} ef_normalization;

/* The epilogue of a * b^T, with a [batch, rows, depth] and b [batch, columns, depth]. Either all
 * operands are f64 or none is.
 *
 * With `normalizes`, the epilogue has no step but perhaps one EF_OP_ADD, its result is
 * normalised before it goes to y, and y may be absent. */
typedef struct ef_gemm {
    ef_extents extents;
    int64_t k;
    ef_matrix a, b;
    ef_epilogue epilogue;
    ef_normalization normalization;
    bool normalizes;

    /* Optional counts on the device, for a product that does not normalise. A backend may leave
     * the rows of y from *live_rows on unwritten, and may skip the terms from *live_k on. It
     * need not, and if it does it rounds the counts up, to a multiple of 256 at most. */
    const int32_t *live_rows, *live_k;

    /* Optional: a second epilogue, over [batch, 1, rows], of the sums of a along its depth. The
     * terms are weighted by a_sum_weights [batch, 1, depth] if that is present. */
    const ef_epilogue *a_sums;
    ef_matrix a_sum_weights;

    /* Optional, and only for a backend that `takes_second_b`, which may decline it: b then
     * covers the first half of the depth, and this the second. */
    ef_matrix second_b;
} ef_gemm;

/* The elementwise part of a gated layer. All are [batch, rows, columns], and optional unless noted.
 *
 * Forward, gate = a * b^T + gate_bias and value = a * value_b^T + value_bias are outputs. Backward,
 * they are required inputs, a * b^T is the gradient of hidden, and dgate and dvalue are required
 * outputs in the workspace, with hidden's strides and rows padded to 8 columns. Either way hidden =
 * activation(gate) * value is an output. */
typedef struct ef_gating {
    ef_matrix gate_bias, value_bias;
    ef_matrix gate, value, hidden;
    ef_matrix dgate, dvalue;
    ef_activation activation; /* may be EF_IDENTITY */
} ef_gating;

typedef struct ef_gated_gemm {
    ef_extents extents;
    int64_t k;
    ef_matrix a, b, value_b; /* b and value_b have no batch; value_b is absent in a backward */
    ef_gating gating;
} ef_gated_gemm;

/* The epilogue of `source`, or of zeros if that is absent. y may be the very same view as it. */
typedef struct ef_map {
    ef_extents extents;
    ef_matrix source;
    ef_epilogue epilogue;
} ef_map;

/* The epilogue of `source` summed over the chosen axes: at least one, each longer than 1. The
 * extents are the source's; the epilogue's operands have extent 1 on those axes. The order of the
 * additions depends on the shape and layout alone. */
typedef struct ef_sum {
    ef_map map;
    bool over_batch, over_rows, over_columns;
} ef_sum;

/* The next three problems may have more than three axes, if the backend `takes_spaces`. Their
 * `space` is then set, each matrix is the first block of the view in its slot, and the backend
 * covers all the blocks. Any of the three axes may be the densest. */
struct ef_space;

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

enum { EF_GLU_VALUE, EF_GLU_GATE, EF_GLU_DY, EF_GLU_Y, EF_GLU_DVALUE, EF_GLU_DGATE, EF_GLU_SLOTS };

/* y = activation(gate) * value, dvalue = dy * activation(gate) and
 * dgate = dy * value * activation'(gate), in one pass. Each output is optional, and may be the very
 * same view as any input. There is a dy only if there is a gradient. */
typedef struct ef_glu_problem {
    ef_extents extents;
    ef_matrix value, gate, dy;
    ef_matrix y, dvalue, dgate;
    ef_activation activation;   /* may be EF_IDENTITY */
    bool add_dvalue, add_dgate; /* to their contents */
    const struct ef_space *space;
} ef_glu_problem;

#endif
