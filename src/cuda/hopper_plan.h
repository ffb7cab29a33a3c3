/* Which Hopper kernel runs a product, and how its tiles are dealt out. */
#ifndef EF_CUDA_HOPPER_PLAN_H
#define EF_CUDA_HOPPER_PLAN_H

#include "cuda/kernels/hopper_parameters.h"
#include "cuda/launch.h"

typedef struct ef_hopper_plan {
    ef_cuda_kernel *kernel;
    int32_t tile_rows; /* the schedule has its width */
    int32_t blocks;
    int32_t ring_bytes;          /* for the stages of an elastic kernel */
    bool streams;                /* as in ef_hopper_operand, for B */
    ef_hopper_schedule schedule; /* if it splits K, the kernel is `steps`, for f32 partial sums */
    ef_hopper_softmax_mode mode; /* EF_HOPPER_REPLAY stands for both of its products */
} ef_hopper_plan;

/* Depends on the product's shape and strides, never on its addresses. */
ef_hopper_plan ef_plan_hopper(const ef_call *call, const ef_product *product,
                              ef_hopper_epilogue epilogue);

#endif
