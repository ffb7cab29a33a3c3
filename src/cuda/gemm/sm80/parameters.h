/* The list of the GEMM kernels on mma.sync, and what the host tells each of their parts. */
#ifndef EF_CUDA_GEMM_SM80_PARAMETERS_H
#define EF_CUDA_GEMM_SM80_PARAMETERS_H

#include "cuda/gemm/epilogue/parameters.h"
#include "cuda/gemm/parameters.h"

/* X(epilogue, tile M, tile N, tile K, stages) for each tile that an epilogue is built with. `ops`,
 * `gated` and `sampling` read the dtype at run time, and the others are built for bf16 and for f16.
 *
 * A multiprocessor with 100 KB holds two CTAs of the high tiles, and one multiplies while the other
 * runs its epilogue. The low tiles only stream B, so one CTA keeps twice as much in flight. */
#define EF_SM80_OPS_TILES(X) X(ops, 32, 128, 64, 4) X(ops, 128, 128, 32, 3)
#define EF_SM80_GATED_TILES(X) X(gated, 32, 128, 64, 4) X(gated, 128, 128, 32, 3)
#define EF_SM80_GATE_GRADIENT_TILES(X) X(gate_gradient, 128, 128, 32, 3)
#define EF_SM80_LOSS_TILES(X) X(loss, 128, 128, 32, 3)
#define EF_SM80_LOSS_GRADIENT_TILES(X) X(loss_gradient, 128, 128, 32, 3)
#define EF_SM80_SAMPLING_TILES(X) X(sampling, 32, 128, 64, 4) X(sampling, 128, 128, 32, 3)
#define EF_SM80_GROUPED_OPS_TILES(X) X(ops, 128, 128, 32, 3)
#define EF_SM80_GROUPED_GATED_TILES(X) X(gated, 128, 128, 32, 3)
#define EF_SM80_GROUPED_GATE_GRADIENT_TILES(X) X(gate_gradient, 128, 128, 32, 3)

enum {
    EF_SM80_THREADS = 128,
    EF_SM80_PANEL = 64, /* columns of a tile that come from one matrix, if B is several */
};

#define EF_SM80_SHARED_BYTES(m, n, k, stages) (((m) + (n)) * (k)*2 * (stages))

/* Only weight gradients have an A that is contiguous along M, so only one kernel has that loop. */
#define EF_SM80_TAKES_M_MAJOR_A(kind, tile_m) ((kind) == EF_EPILOGUE_ops && (tile_m) == 128)

/* The GEMM's own product is the first term. */
typedef struct ef_cp_async_loader {
    ef_gemm_term terms[1 + EF_MAX_GEMM_TERMS];
    ef_gemm_piece pieces[EF_MAX_GEMM_PIECES];
    int32_t term_count, piece_count;
    bool m_major_a, n_major_b;
    const int32_t *a_rows; /* as in ef_gemm, along M */
} ef_cp_async_loader;

typedef struct ef_staged_store {
    ef_matrix y;
    bool is_aligned; /* every row starts on 16 bytes */
} ef_staged_store;

/* The kernel's one argument. It hands each part its own member, and the shape. */
typedef struct ef_sm80_params {
    ef_staged_store stores[2];
    ef_cp_async_loader loader;
    ef_gemm_schedule schedule;
    ef_gemm_shape shape;
    ef_epilogue_params epilogue;
} ef_sm80_params;

#endif
