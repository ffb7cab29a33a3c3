/* The host side of walk.cuh. */
#ifndef EF_CUDA_ROWS_ENGINE_WALK_H
#define EF_CUDA_ROWS_ENGINE_WALK_H

#include <stdlib.h>

#include "cuda/common/tiling.h"
#include "cuda/rows/engine/walk_parameters.h"

typedef enum ef_walk_kernel {
    EF_WALK_ANY, /* any operands but f64 */
    EF_WALK_F64,
    /* The others need aligned rows of whole chunks. */
    EF_WALK_LONG, /* optional, for rows of several turns */
    EF_WALK_ALIGNED,
    EF_WALK_BF16, /* these two have one dtype, and the usual options */
    EF_WALK_F16,
    EF_WALK_KERNEL_COUNT
} ef_walk_kernel;

typedef struct ef_walk_operation {
    ef_cuda_kernel kernels[EF_WALK_KERNEL_COUNT];
    bool is_persistent; /* as it must be to have an InputQueue or column sums */
} ef_walk_operation;

#define EF_WALK_KERNEL(kind, from, called)                                                         \
    [EF_WALK_##kind] = {&(from), called, .shared_bytes = EF_WALK_THREADS * EF_WALK_SHARED_BYTES}
#define EF_WALK_KERNELS(from, general, typed)                                                      \
    EF_WALK_KERNEL(ANY, from, general "_any"), EF_WALK_KERNEL(F64, from, general "_f64"),          \
        EF_WALK_KERNEL(ALIGNED, from, general "_aligned"),                                         \
        EF_WALK_KERNEL(BF16, from, typed "_bf16"), EF_WALK_KERNEL(F16, from, typed "_f16")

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
