/* The epilogues that the GEMM kernels are built with, and the parameters of each. */
#ifndef EF_CUDA_GEMM_EPILOGUE_PARAMETERS_H
#define EF_CUDA_GEMM_EPILOGUE_PARAMETERS_H

#include "backend/gemm.h"
#include "cuda/common/divisor.h"
#include "cuda/gemm/epilogue/loss_parameters.h"

/* Spelled as in the names of the headers and the kernels. */
typedef enum ef_epilogue_kind {
    EF_EPILOGUE_bias,
    EF_EPILOGUE_exp,
    EF_EPILOGUE_softmax,
    EF_EPILOGUE_ops,
    EF_EPILOGUE_totals, /* never asked for: the heuristics put it in place of `ops` where it can be
                         */
    EF_EPILOGUE_gated,
    EF_EPILOGUE_gate_gradient,
    EF_EPILOGUE_loss,
    EF_EPILOGUE_loss_gradient,
    EF_EPILOGUE_rotation,
    EF_EPILOGUE_sampling,
    EF_EPILOGUE_swiglu, /* the usual case of `gated`, and of `gate_gradient` */
    EF_EPILOGUE_swiglu_gradient,
} ef_epilogue_kind;

/* An epilogue's unit of work along N: a subtile is this many columns of a warp's 16 rows. */
enum { EF_SUBTILE_N = 64 };

/* Vectors with an element for each column, and those with one for each row. */
enum { EF_COLUMN_BIAS, EF_COLUMN_LSE, EF_COLUMN_REMAINDER, EF_COLUMN_VECTORS };
enum { EF_COLUMN_CLASS_WEIGHT = EF_COLUMN_BIAS + 1 }; /* in a loss, which has no column lse */
enum { EF_COLUMN_GAIN = EF_COLUMN_BIAS + 1 };         /* in a rotation */
enum { EF_ROW_LSE, EF_ROW_REMAINDER, EF_ROW_FACTOR, EF_ROW_VECTORS };

/* Most epilogues start from the logits z = scale * a * b^T + bias. Any vector may be absent. */
typedef struct ef_logits {
    float scale;
    ef_matrix vectors[EF_COLUMN_VECTORS];
} ef_logits;

typedef struct ef_bias_params {
    ef_matrix factor; /* optional: one f32 on the device */
    ef_logits logits;
    ef_matrix addend; /* optional: y's dtype, contiguous rows, and strides and N that 8 divides */
} ef_bias_params;

typedef struct ef_exp_params {
    ef_logits logits;
    ef_matrix row_vectors[EF_ROW_VECTORS];
} ef_exp_params;

/* For `ops` and `totals`. */
typedef struct ef_ops_params {
    ef_logits logits;
    ef_activation activation; /* if that is the only op, and y is as for `bias`. The logits may then
                                 be stored too, in the same way. */
    ef_epilogue rest;         /* y, and otherwise the ops after the bias */
} ef_ops_params;

/* A tile knows the maximum and the sum of exponentials of its own columns only. These are the ways
 * in which it learns those of its whole rows.
 *
 * An exchange needs all the tiles of a row to run at once, which other streams can prevent. So a
 * tile waits only so long. It then sets `rows_to_redo`, which ends all waiting, and the launch does
 * no more than publish its statistics. A second launch, whose live rows those are, finds them all
 * there and gives the very same bits. Mostly it has no rows. */
typedef enum ef_softmax_mode {
    EF_SOFTMAX_ONE_TILE, /* the tile has all the columns */
    EF_SOFTMAX_EXCHANGE, /* it publishes its statistics, and waits for those of the other tiles */
    EF_SOFTMAX_DEFER,    /* it stores them, and any y relative to its maximum, for later kernels */
    EF_SOFTMAX_REPLAY,   /* a second GEMM, after the statistics of a first have been merged */
} ef_softmax_mode;

/* `statistics` has two floats for each row of the batch and each tile along N: first a maximum and
 * a sum, and after the merge the factor and the offset that finish that tile's values. */
typedef struct ef_softmax_tiles {
    ef_normalization normalization;
    void *statistics;
    int32_t row_stride, tile_stride; /* in such pairs; a deferral needs a tile_stride of 1 */
    ef_softmax_mode mode;
    int32_t patience;      /* of an exchange: how often a tile polls for the others' statistics */
    int32_t *rows_to_redo; /* starts negative */
} ef_softmax_tiles;

typedef struct ef_softmax_params {
    ef_logits logits;
    ef_softmax_tiles softmax;
} ef_softmax_params;

typedef struct ef_loss_params {
    ef_logits logits;
    ef_loss_tiles loss;
} ef_loss_params;

enum { EF_ROTATED_TILE_N = 128 }; /* one head or two */

/* Whole heads with half-split pairs. The tables have the operands' dtype, and are
 * [sequences, tokens, head_dim]. The heads go to the second store, if it has a y. */
typedef struct ef_rotation_params {
    ef_logits logits; /* if there is a gain, that of a query, each head is RMS-normalised first */
    ef_matrix key_gain, cos, sin;
    ef_divisor tokens;
    int32_t head_dim, first_key, first_value; /* the last two are columns that start a tile */
    float epsilon, gain_offset;
} ef_rotation_params;

typedef struct ef_sampling_params {
    ef_sampling sampling;
    ef_matrix bias; /* optional, with any strides */
} ef_sampling_params;

/* A kernel reads the member that is named after its epilogue. */
typedef union ef_epilogue_params {
    ef_ops_params ops, totals;
    ef_bias_params bias;
    ef_exp_params exp;
    ef_softmax_params softmax;
    ef_gating gated, gate_gradient, swiglu, swiglu_gradient;
    ef_loss_params loss, loss_gradient;
    ef_rotation_params rotation;
    ef_sampling_params sampling;
} ef_epilogue_params;

enum {
    EF_FINISH_THREADS = 256,
    EF_RESCALE_SPAN = 8192, /* elements of a row that one CTA rescales */
};

/* For the kernels that follow EF_SOFTMAX_DEFER. */
typedef struct ef_softmax_finish {
    ef_extents extents;
    int32_t tile_n, n_tiles;
    ef_softmax_tiles softmax;
    ef_matrix y;
} ef_softmax_finish;

#endif
