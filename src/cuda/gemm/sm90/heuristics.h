/* Which Hopper kernel runs a product, and how its tiles are dealt out. */
#ifndef EF_CUDA_GEMM_SM90_HEURISTICS_H
#define EF_CUDA_GEMM_SM90_HEURISTICS_H

#include "cuda/gemm/sm90/parameters.h"
#include "cuda/runtime/launch.h"

typedef struct ef_hopper_plan {
    ef_cuda_kernel *kernel;
    int32_t tile_rows; /* the schedule has its width */
    int32_t blocks;
    int32_t ring_bytes;          /* for the stages of an elastic kernel */
    bool streams;                /* as in ef_hopper_operand, for B */
    ef_hopper_schedule schedule; /* if it splits K, the kernel is `ops`, for f32 partial sums */
    ef_hopper_softmax_mode mode; /* EF_HOPPER_REPLAY stands for both of its products */
} ef_hopper_plan;

/* Depends on the product's shape and strides, never on its addresses. */
ef_hopper_plan ef_plan_hopper(const ef_call *call, const ef_gemm *gemm,
                              ef_hopper_epilogue epilogue);

#endif
