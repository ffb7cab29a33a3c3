/* What the host tells the Hopper kernels, and the list of those kernels. */
#ifndef EF_CUDA_GEMM_SM90_PARAMETERS_H
#define EF_CUDA_GEMM_SM90_PARAMETERS_H

#include <cuda.h>

#include "backend/gemm.h"
#include "cuda/gemm/sm90/loss_parameters.h"
#include "cuda/ptx/sm90_limits.h"

/* Named as in the kernels' names. */
typedef enum ef_hopper_epilogue {
    EF_EPILOGUE_bias,
    EF_EPILOGUE_exp,
    EF_EPILOGUE_softmax,
    EF_EPILOGUE_ops,
    EF_EPILOGUE_totals, /* never asked for: it stands in for `ops` where it can */
    EF_EPILOGUE_gated,
    EF_EPILOGUE_gate_gradient,
    EF_EPILOGUE_loss,
    EF_EPILOGUE_loss_gradient,
} ef_hopper_epilogue;

/* X(epilogue, rows, columns) for each tile that an epilogue is built with. Each is built for bf16
 * and for f16, except that `ops`, `totals` and `gated` read the dtype at run time. Epilogues that
 * interpret steps or gates have no registers to spare for the 192 accumulators of a 128 x 192 tile.
 */
#define EF_HOPPER_BIAS_TILES(X)                                                                    \
    X(bias, 64, 128) X(bias, 128, 128) X(bias, 128, 192) X(bias, 192, 128) X(bias, 128, 256)
#define EF_HOPPER_EXP_TILES(X) X(exp, 128, 128) X(exp, 128, 192)
#define EF_HOPPER_SOFTMAX_TILES(X)                                                                 \
    X(softmax, 64, 128) X(softmax, 128, 128) X(softmax, 128, 192) X(softmax, 192, 128)
#define EF_HOPPER_LOSS_TILES(X) X(loss, 128, 192)
#define EF_HOPPER_LOSS_GRADIENT_TILES(X) X(loss_gradient, 128, 192)
#define EF_HOPPER_OPS_TILES(X) X(ops, 64, 128) X(ops, 128, 128) X(ops, 128, 256)
#define EF_HOPPER_TOTALS_TILES(X) X(totals, 128, 192) X(totals, 128, 256)
#define EF_HOPPER_GATED_TILES(X) X(gated, 64, 128) X(gated, 128, 128)
#define EF_HOPPER_GATE_GRADIENT_TILES(X) X(gate_gradient, 128, 128)

enum {
    EF_HOPPER_THREADS = 384,   /* a warpgroup that loads, and two that multiply */
    EF_HOPPER_SLAB = 64,       /* 16-bit elements in one row of the 128-byte swizzle */
    EF_HOPPER_STORE_ROWS = 16, /* each warp stores its own rows */
    EF_HOPPER_WIDTH_STEP = 16, /* the widths of tiles are its multiples */
    EF_HOPPER_MOST_STAGES = 20,
    EF_HOPPER_FINISH_THREADS = 256,
    EF_HOPPER_RESCALE_SPAN = 8192, /* elements of a row that one block rescales */
};

/* An elastic kernel is built for all that a linear layer may ask: teams, split ranges of K, a
 * second B, the sums of A, and narrow tiles. */
#define EF_HOPPER_IS_ELASTIC(epilogue)                                                             \
    ((epilogue) == EF_EPILOGUE_bias || (epilogue) == EF_EPILOGUE_ops)

/* How narrow, where K is the dense axis of both operands. Below that another tile does better. */
#define EF_HOPPER_LEAST_WIDTH(rows, columns)                                                       \
    ((columns) == 192 ? 144 : (rows) == 64 ? 16 : (columns) == 256 ? 48 : 80)

/* What such a kernel has for its stages, beside the staging of its output and its barriers. */
#define EF_HOPPER_RING_BYTES(columns) ((columns) == 192 ? 176 << 10 : 192 << 10)

/* For quotients without a division: the inverse is UINT32_MAX / value. */
typedef struct ef_hopper_divisor {
    uint32_t value, inverse;
} ef_hopper_divisor;

/* The order of the tiles. A cluster takes `cluster` tiles above each other, which share their B.
 * Clusters walk bands of `band` such stacks, column by column, so that those that run together
 * cover a squarish patch and find each other's operands in L2. */
typedef struct ef_hopper_schedule {
    int32_t cluster;
    int32_t team;  /* above 1, a cluster is this many blocks that split the K of a single tile */
    int32_t width; /* of a tile */
    int32_t row_stacks, column_tiles;
    ef_hopper_divisor band, per_band, per_matrix; /* its height; and the stacks of either */
    int32_t count;                                /* stacks in the whole batch */
    int32_t steps;                                /* of EF_HOPPER_SLAB along K, for each tile */
    int32_t splits;      /* above 1, the batch index chooses one of this many ranges of K */
    int32_t total_steps; /* of all of them; those past it load zeros */
    const int32_t *live_rows, *live_k; /* as in ef_gemm */
} ef_hopper_schedule;

/* TMA fills a row with zeros more slowly than it loads one, so the box that would cross the end of
 * an operand comes from a second map with a lower box, and those beyond it are not loaded. Rows
 * that are left stale spoil only results that do not exist. */
typedef struct ef_hopper_operand {
    bool batched;    /* otherwise the whole batch shares one matrix */
    bool transposed; /* M or N is its dense axis, not K */
    bool streams;    /* each element is loaded once, so L2 need not keep it */
    int32_t bytes;   /* that one step brings: fewer than a stage holds if there are few rows */
    int32_t edge, edge_bytes; /* the first row of that box, or INT32_MAX; and what it brings */
} ef_hopper_operand;

/* The vectors of an epilogue that run along the columns, and those that run along the rows. */
enum { EF_HOPPER_BIAS, EF_HOPPER_LSE, EF_HOPPER_REMAINDER, EF_HOPPER_VECTORS };
enum { EF_HOPPER_ROW_LSE, EF_HOPPER_ROW_REMAINDER, EF_HOPPER_ROW_FACTOR, EF_HOPPER_ROW_VECTORS };

/* A softmax tile knows the maximum and the sum of its own columns only.
 *
 * An exchange needs all the tiles of a row to run at once, which other streams can prevent. So a
 * tile waits only so long. It then sets `rows_to_redo`, which ends all waiting, and the launch does
 * no more than publish its statistics. A second launch, whose live rows those are, finds them all
 * there and gives the very same bits. Mostly it has no rows. */
typedef enum ef_hopper_softmax_mode {
    EF_HOPPER_WHOLE,    /* those are all the columns */
    EF_HOPPER_EXCHANGE, /* it publishes them, and waits for those of the rest of its rows */
    EF_HOPPER_DEFER,    /* it stores them, and any y relative to its maximum, for later kernels */
    EF_HOPPER_REPLAY,   /* a second product, after the statistics of a first have been merged */
} ef_hopper_softmax_mode;

/* For each row of the batch and each column tile, two floats: first a maximum and a sum, and after
 * the merge the factor and the offset that finish that tile's values. */
typedef struct ef_hopper_softmax {
    ef_normalization normalization;
    void *statistics;
    int32_t row_stride, tile_stride; /* in such pairs; a deferral needs a tile_stride of 1 */
    ef_hopper_softmax_mode mode;
    int32_t patience;      /* of an exchange: how often a tile looks for the others' statistics */
    int32_t *rows_to_redo; /* starts negative */
} ef_hopper_softmax;

/* The sums of A along K, where both operands are transposed. The tiles of a row share out the
 * steps, so that none is much slower than the rest, and each leaves its own partial sums. */
typedef struct ef_hopper_sums {
    float *partials; /* [batch, column tile, row]; null if not wanted */
    int64_t stride;  /* from one column tile to the next */
    bool weighted;   /* by the vector in extra_map */
} ef_hopper_sums;

typedef struct ef_hopper_parameters {
    CUtensorMap a_map, b_map, y_map;
    CUtensorMap a_edge_map, b_edge_map;
    CUtensorMap y_tail_map; /* unswizzled, for the columns of a narrow tile that fill no slab */
    CUtensorMap extra_map;  /* a second weight, or the weights of the sums */
    ef_hopper_schedule schedule;
    ef_hopper_operand a, b;
    int32_t stages; /* of an elastic kernel, each of a.bytes + b.bytes */
    ef_dtype dtype; /* of a and b */
    int32_t rows, columns;
    int32_t b_depth; /* if not 0, the rest of B comes from extra_map */
    float scale;
    bool has_y_map;           /* otherwise y's rows are not aligned, and threads store it */
    ef_activation activation; /* of `ops`, if that is its only step and y is as for `bias` */
    ef_hopper_sums sums;
    ef_gating gating;
    ef_hopper_loss loss;
    ef_matrix vectors[EF_HOPPER_VECTORS], row_vectors[EF_HOPPER_ROW_VECTORS];
    ef_hopper_softmax softmax;
    ef_epilogue epilogue; /* y, and the steps after the bias that `ops` interprets */
} ef_hopper_parameters;

/* For the kernels that follow EF_HOPPER_DEFER. */
typedef struct ef_hopper_finish {
    ef_extents extents;
    int32_t tile_columns, column_tiles;
    ef_hopper_softmax softmax;
    ef_matrix y;
} ef_hopper_finish;

#endif
