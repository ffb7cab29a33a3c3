/* The list of Hopper's GEMM kernels, and what the host tells each of their parts. */
#ifndef EF_CUDA_GEMM_SM90_PARAMETERS_H
#define EF_CUDA_GEMM_SM90_PARAMETERS_H

#include <cuda.h>

#include "backend/gemm.h"
#include "cuda/gemm/epilogue/parameters.h"
#include "cuda/gemm/parameters.h"
#include "cuda/ptx/sm90_limits.h"

/* What a kernel may be built to do beyond a plain GEMM. Each costs code and registers. */
enum {
    EF_SM90_RUNTIME_TILE_N = 1, /* the host narrows the tile, and packs more stages to suit */
    EF_SM90_SPLIT_K = 2,        /* both kinds; see ef_gemm_schedule */
    EF_SM90_TERMS = 4,          /* further operands continue A and B along K */
    EF_SM90_A_SUMS = 8,         /* the sums of A along K, which are a bias gradient */
    EF_SM90_PAIRED_B = 16,      /* a tile's B is half from a gate's weight, half from a value's */
    EF_SM90_WIDE_STAGING = 32,  /* of 256 columns, at the price of a stage */
    EF_SM90_GROUPS = 64,        /* always; see GroupedScheduler */
    EF_SM90_GROUPS_K = 128,     /* and those may be of K */
    EF_SM90_GATHERS = 256,      /* it may gather A's rows: along K with GROUPS_K, else along M */
};

/* The epilogues of linear layers meet all shapes, so they get all that helps an awkward one. */
#define EF_SM90_FEATURES(kind)                                                                     \
    ((kind) == EF_EPILOGUE_bias || (kind) == EF_EPILOGUE_ops                                       \
         ? EF_SM90_RUNTIME_TILE_N | EF_SM90_SPLIT_K | EF_SM90_TERMS | EF_SM90_A_SUMS               \
     : (kind) == EF_EPILOGUE_gated         ? EF_SM90_PAIRED_B | EF_SM90_TERMS                      \
     : (kind) == EF_EPILOGUE_rotation      ? EF_SM90_WIDE_STAGING | EF_SM90_TERMS                  \
     : (kind) == EF_EPILOGUE_gate_gradient ? EF_SM90_TERMS                                         \
                                           : 0)

#define EF_SM90_GROUPED_FEATURES(kind)                                                             \
    (EF_SM90_GROUPS |                                                                              \
     ((kind) == EF_EPILOGUE_bias              ? EF_SM90_GROUPS_K | EF_SM90_TERMS | EF_SM90_GATHERS \
      : (kind) == EF_EPILOGUE_ops             ? EF_SM90_GROUPS_K                                   \
      : (kind) == EF_EPILOGUE_gated           ? EF_SM90_PAIRED_B                                   \
      : (kind) == EF_EPILOGUE_swiglu          ? EF_SM90_PAIRED_B | EF_SM90_GATHERS                 \
      : (kind) == EF_EPILOGUE_swiglu_gradient ? EF_SM90_WIDE_STAGING | EF_SM90_GATHERS             \
                                              : 0))

/* X(epilogue, tile M, tile N) for each tile that an epilogue is built with. Each is built for bf16
 * and for f16, except that `ops`, `totals`, `gated` and `sampling` read the dtype at run time.
 * Epilogues that interpret ops or gates have no registers to spare for the 192 accumulators of a
 * 128 x 192 tile.
 */
#define EF_SM90_BIAS_TILES(X)                                                                      \
    X(bias, 64, 128)                                                                               \
    X(bias, 128, 128) X(bias, 128, 192) X(bias, 192, 128) X(bias, 128, 256)
#define EF_SM90_EXP_TILES(X) X(exp, 128, 128) X(exp, 128, 192)
#define EF_SM90_SOFTMAX_TILES(X)                                                                   \
    X(softmax, 64, 128) X(softmax, 128, 128) X(softmax, 128, 192) X(softmax, 192, 128)
#define EF_SM90_LOSS_TILES(X) X(loss, 128, 192)
#define EF_SM90_LOSS_GRADIENT_TILES(X) X(loss_gradient, 128, 192)
#define EF_SM90_OPS_TILES(X) X(ops, 64, 128) X(ops, 128, 128) X(ops, 128, 256)
#define EF_SM90_TOTALS_TILES(X) X(totals, 128, 192) X(totals, 128, 256)
#define EF_SM90_GATED_TILES(X) X(gated, 64, 128) X(gated, 128, 128)
#define EF_SM90_GATE_GRADIENT_TILES(X) X(gate_gradient, 64, 128) X(gate_gradient, 128, 128)
#define EF_SM90_ROTATION_TILES(X) X(rotation, 128, 128)
#define EF_SM90_SAMPLING_TILES(X) X(sampling, 64, 128) X(sampling, 128, 128)
#define EF_SM90_GROUPED_BIAS_TILES(X) X(bias, 128, 192) X(bias, 128, 256)
#define EF_SM90_GROUPED_OPS_TILES(X) X(ops, 128, 128)
#define EF_SM90_GROUPED_GATED_TILES(X) X(gated, 128, 128)
#define EF_SM90_GROUPED_GATE_GRADIENT_TILES(X) X(gate_gradient, 128, 128)
#define EF_SM90_GROUPED_SWIGLU_TILES(X) X(swiglu, 128, 192)
#define EF_SM90_GROUPED_SWIGLU_GRADIENT_TILES(X) X(swiglu_gradient, 128, 192)

enum {
    EF_SM90_THREADS = 384,   /* a producer warpgroup and two consumers */
    EF_SM90_ATOM = 64,       /* 16-bit elements in a row of the 128-byte swizzle atom */
    EF_SM90_TILE_K = 64,     /* one such row */
    EF_SM90_STORE_ROWS = 16, /* each warp stores its own rows */
    EF_SM90_TILE_N_UNIT = 16,
    EF_SM90_LEAST_STAGES = 4, /* fewer do not cover the latency of L2 */
    EF_SM90_MOST_STAGES = 20,
    EF_SM90_MAPS = 4, /* for each of A and B */
};

/* The two consumers share a tile this wide. Narrower ones they take in turns (ping-pong). */
#define EF_SM90_IS_COOPERATIVE(tile_n) ((tile_n) == 256)

/* With EF_SM90_RUNTIME_TILE_N: the narrowest tile, below which another kernel does better; and the
 * shared memory for the stages. Only a GEMM of two K-major operands is narrowed. */
#define EF_SM90_LEAST_TILE_N(tile_m, tile_n)                                                       \
    ((tile_n) == 192 ? 144 : (tile_m) == 64 ? 16 : (tile_n) == 256 ? 48 : 80)
#define EF_SM90_PIPELINE_BYTES(tile_n) ((tile_n) == 192 ? 176 << 10 : 192 << 10)

/* TMA fills a row with zeros more slowly than it loads one, so the box that would cross the end of
 * an operand comes from a second map with a lower box, and those beyond it are not loaded. Rows
 * that are left stale spoil only results that do not exist. */
typedef struct ef_tma_operand {
    bool batched;             /* otherwise the whole batch shares one matrix */
    bool mn_major;            /* M or N is its contiguous axis, not K */
    bool streams;             /* each element is loaded once, so L2 need not keep it */
    int32_t bytes;            /* of one K tile: fewer than a whole tile's if there are few rows */
    int32_t edge, edge_bytes; /* the first row of that box, or INT32_MAX; and what it brings */
} ef_tma_operand;

/* An A with ef_gemm.a_rows, as the matrix whose rows those choose. */
typedef struct ef_gathered_rows {
    const int32_t *indices; /* [rows]; null if A comes by TMA */
    const char *data;
    int32_t rows, columns, row_bytes;
} ef_gathered_rows;

/* The maps of further terms follow the GEMM's own, each with its edge map if A has one. B's are
 * counted from the other end for the pieces, and for the values of a gate. That leaves room for B's
 * edge map only in a plain GEMM, and for A's beside one further term. */
typedef struct ef_tma_loader {
    union {
        CUtensorMap a_maps[EF_SM90_MAPS];
        struct {
            CUtensorMap a_map, a_edge_map, sum_weights_map;
        };
    };
    union {
        CUtensorMap b_maps[EF_SM90_MAPS];
        struct {
            CUtensorMap b_map, b_edge_map;
        };
    };
    ef_tma_operand a, b;
    int32_t cluster_m; /* CTAs that each multicast a part of B: 1 or 2 */
    int32_t stages;    /* with EF_SM90_RUNTIME_TILE_N, each of a.bytes + b.bytes */
    /* Where each further term starts along K, all being padded to whole K tiles, and each further
     * piece along N. INT32_MAX for those that there are not. */
    int32_t term_starts[EF_MAX_GEMM_TERMS], piece_starts[EF_MAX_GEMM_PIECES];
    bool has_sum_weights; /* otherwise each term of A's sums has the weight 1 */
    ef_gathered_rows gathered;
} ef_tma_loader;

typedef struct ef_tma_store {
    CUtensorMap map;
    CUtensorMap tail_map; /* unswizzled, for the last columns of a tile that end within an atom */
    ef_matrix y;
    bool has_map; /* otherwise y's rows are not aligned, and threads store it */
} ef_tma_store;

typedef struct ef_wgmma_params {
    bool m_major_a, n_major_b;
    int32_t cluster_m; /* CTAs whose producers wait for each stage to be read */
    ef_a_sums a_sums;
} ef_wgmma_params;

/* The kernel's one argument. It hands each part its own member, and the shape. */
typedef struct ef_sm90_params {
    ef_tma_store stores[2];
    ef_tma_loader loader;
    ef_gemm_schedule schedule;
    ef_gemm_shape shape;
    ef_wgmma_params mma;
    ef_epilogue_params epilogue;
} ef_sm90_params;

#endif
