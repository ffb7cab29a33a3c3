/* The host side of our own GEMM kernels, as far as it is the same for every architecture: which
 * epilogue serves a problem, and the launches before and after the GEMM itself. */
#ifndef EF_CUDA_GEMM_DISPATCH_H
#define EF_CUDA_GEMM_DISPATCH_H

#include "cuda/gemm/epilogue/parameters.h"
#include "cuda/gemm/parameters.h"
#include "cuda/primitives.h"
#include "cuda/runtime/launch.h"

/* Which kernel runs a GEMM, and how its tiles are dealt out. */
typedef struct ef_gemm_plan {
    ef_cuda_kernel *kernel;
    int32_t tile_m, tile_n, n_tiles;
    int32_t ctas;
    int32_t pipeline_bytes;    /* for the stages of a kernel whose tile N is chosen at run time */
    bool streams_b;            /* each element of B is loaded once, so L2 need not keep it */
    ef_gemm_schedule schedule; /* with split_k, the kernel is `ops`, for f32 partial sums */
    ef_softmax_mode mode;      /* EF_SOFTMAX_REPLAY stands for both of its GEMMs */
} ef_gemm_plan;

/* All that one launch does with its accumulators. */
typedef struct ef_kernel_epilogue {
    ef_epilogue_kind kind;
    ef_epilogue_params params;
    ef_matrix y, second_y; /* for the architecture's stores; may be absent */
    ef_a_sums a_sums;
    /* Its warps vote on their arithmetic, so rows and columns past the matrix must accumulate
     * zeros, and not whatever shared memory held. */
    bool needs_zero_fill;
    const int32_t *rows_to_redo; /* if set, a second launch follows with these live rows */
} ef_kernel_epilogue;

/* What an architecture brings: a main loop, and the heuristics for it. */
typedef struct ef_gemm_architecture {
    /* Whether it has a kernel of this kind for the problem's layouts, a_sums, terms and pieces. */
    bool (*supports)(const ef_gemm *gemm, ef_epilogue_kind kind);
    /* Depends on the problem's shape and strides, never on its addresses. */
    ef_gemm_plan (*plan)(const ef_call *call, const ef_gemm *gemm, ef_epilogue_kind kind);
    void (*launch)(ef_call *call, const ef_gemm *gemm, const ef_gemm_plan *plan,
                   const ef_kernel_epilogue *epilogue);
    int32_t loss_tile_n; /* of the only tile that the losses are built with */
} ef_gemm_architecture;

extern const ef_gemm_architecture ef_sm80_gemm, ef_sm90_gemm;

/* As ef_backend.gemm or grouped_gemm, but it may decline anything except a loss. */
bool ef_dispatch_gemm(ef_call *call, const ef_gemm_architecture *architecture, const ef_gemm *gemm);

/* As ef_backend.gemm and grouped_gemm, without those kernels. */
bool ef_general_gemm(ef_call *call, const ef_gemm *gemm);
bool ef_general_grouped_gemm(ef_call *call, const ef_gemm *gemm);

/* Returns false, having done nothing, if there is no cuBLASLt or it cannot do this elementwise GEMM
 * with its whole epilogue. */
bool ef_cublas_gemm(ef_call *call, const ef_gemm *gemm, bool takes_workspace);

/* Whether there is a cuBLASLt, and the GEMM is of a form that it does whole if its addresses are
 * aligned. So a query without data gets the same answer. */
bool ef_suits_cublas(ef_call *call, const ef_gemm *gemm);

/* Whether, on Hopper, cuBLASLt would be faster for a GEMM that suits it. */
bool ef_sm90_prefers_cublas(const ef_call *call, const ef_gemm *gemm);

/* As ef_backend.loss_scratch. */
int64_t ef_fused_loss_scratch(const ef_gemm_architecture *architecture, const ef_tokens *tokens,
                              ef_dtype dtype, int64_t columns);

/* The parts of ef_dispatch_gemm that have files of their own. */
void ef_run_softmax_gemm(ef_call *call, const ef_gemm_architecture *architecture,
                         const ef_gemm *gemm, ef_kernel_epilogue *epilogue);
bool ef_run_rotating_gemm(ef_call *call, const ef_gemm_architecture *architecture,
                          const ef_gemm *gemm);
void ef_run_loss_gemm(ef_call *call, const ef_gemm_architecture *architecture, const ef_gemm *gemm);

/* Whether `totals` can do the work of `ops`: y has contiguous rows of f32, and the ops at most
 * multiply by one number and add more such rows. */
bool ef_suits_totals(const ef_gemm *gemm);

/* Their second y is a batch of two: the gates and the values, or the gradients of those. */
static inline bool ef_is_swiglu(ef_epilogue_kind kind) {
    return kind == EF_EPILOGUE_swiglu || kind == EF_EPILOGUE_swiglu_gradient;
}

static inline bool ef_is_k_major(ef_matrix operand) { return operand.column_stride == 1; }

#endif
