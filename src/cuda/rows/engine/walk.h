/* The host side of walk.cuh. */
#ifndef EF_CUDA_ROWS_ENGINE_WALK_H
#define EF_CUDA_ROWS_ENGINE_WALK_H

#include <stdlib.h>

#include "cuda/common/tiling.h"
#include "cuda/rows/engine/walk_parameters.h"

/* An operation's kernels. The first takes any operands but f64, and that of EF_F64 any of f64. The
 * others need aligned rows of whole chunks, all of that dtype and with the usual options or, for
 * EF_F32, of any dtypes. */
typedef struct ef_walk_operation {
    ef_cuda_kernel kernels[EF_F64 + 1];
} ef_walk_operation;

#define EF_WALK_KERNEL(from, called)                                                               \
    { .image = &(from), .name = (called) }
#define EF_WALK_KERNELS(from, called)                                                              \
    {                                                                                              \
        {                                                                                          \
            EF_WALK_KERNEL(from, called "_any"),                                                   \
                [EF_F32] = EF_WALK_KERNEL(from, called "_aligned"),                                \
                [EF_BF16] = EF_WALK_KERNEL(from, called "_bf16"),                                  \
                [EF_F16] = EF_WALK_KERNEL(from, called "_f16"),                                    \
                [EF_F64] = EF_WALK_KERNEL(from, called "_f64")                                     \
        }                                                                                          \
    }

/* What is known of an operation's operands, for choosing its kernel. */
typedef struct ef_walk_survey {
    uint32_t dtypes;   /* a bit for each that occurs */
    uint64_t offsets;  /* the bitwise or of all addresses, and of all strides in bytes */
    bool is_irregular; /* some chunk is not whole, or a stride needs more than 32 bits */
    bool is_unusual;   /* in its options */
} ef_walk_survey;

static inline void ef_survey_stride(ef_walk_survey *survey, int64_t stride, ef_dtype dtype) {
    survey->offsets |= (uint64_t)(stride * ef_element_size(dtype));
    survey->is_irregular |= llabs(stride) > INT32_MAX / (int64_t)sizeof(float);
}

/* It may be absent. */
static inline void ef_survey_operand(ef_walk_survey *survey, const char *data, int64_t stride,
                                     ef_dtype dtype) {
    if (!dtype) return;
    survey->dtypes |= 1U << dtype;
    survey->offsets |= (uintptr_t)data;
    ef_survey_stride(survey, stride, dtype);
}

/* Takes a walk that has its rows, columns and epsilon, and is followed by the operation's options.
 * A row has so many `pieces`. Each of the `sums` that is not null gets the operation's column sums
 * of that index. */
void ef_run_walk(ef_call *call, ef_walk_operation *operation, ef_row_walk *walk, int64_t pieces,
                 ef_walk_survey survey, const ef_epilogue *const sums[EF_WALK_SUMS]);

#endif
