/* The host side of the row engine, which chooses and launches the kernels of engine.cuh. */
#ifndef EF_CUDA_ROWS_ENGINE_ENGINE_H
#define EF_CUDA_ROWS_ENGINE_ENGINE_H

#include "cuda/common/tiling.h"
#include "cuda/rows/engine/parameters.h"

/* The most dynamic shared memory of a block: a little under what every GPU from sm_80 on allows. */
enum { EF_ROW_SHARED_BYTES = 98 << 10 };

/* An operation's kernels. Most go by the dtype that they hold a row in. */
typedef struct ef_row_operation {
    int inputs;
    int sum_reals, terms_reals; /* the room for its Sum and its Terms */
    bool is_general_only;       /* it has no other kernels, and no `finish` */
    ef_cuda_kernel general[EF_F64 + 1], along[EF_F64 + 1], posting[EF_F64 + 1], across[EF_F64 + 1],
        staged[EF_F64 + 1];
    ef_cuda_kernel short_slices[EF_F64 + 1], long_slices[EF_F64 + 1]; /* the latter for one input */
    ef_cuda_kernel any_slices, mixed, mixed_short, merge;
} ef_row_operation;

#define EF_ROW_KERNEL(from, called, bytes)                                                         \
    { .image = &(from), .name = (called), .shared_bytes = (bytes), .wide_clusters = (bytes) > 0 }
#define EF_ROW_DTYPES(from, called, bytes)                                                         \
    [EF_F32] = EF_ROW_KERNEL(from, called "_f32", bytes),                                          \
    [EF_BF16] = EF_ROW_KERNEL(from, called "_bf16", bytes),                                        \
    [EF_F16] = EF_ROW_KERNEL(from, called "_f16", bytes)

/* The initialisers for what ROW_KERNELS and ROW_LONG_KERNELS define in an image. */
#define EF_ROW_KERNELS(from, called)                                                               \
    .general = {EF_ROW_DTYPES(from, called, EF_ROW_SHARED_BYTES)},                                 \
    .general[EF_F64] = EF_ROW_KERNEL(from, called "_f64", EF_ROW_SHARED_BYTES),                    \
    .along = {EF_ROW_DTYPES(from, called "_along", EF_ROW_SHARED_BYTES)},                          \
    .posting = {EF_ROW_DTYPES(from, called "_posting", EF_ROW_SHARED_BYTES)},                      \
    .across = {EF_ROW_DTYPES(from, called "_across", EF_ROW_SHARED_BYTES)},                        \
    .staged = {EF_ROW_DTYPES(from, called "_staged", EF_ROW_SHARED_BYTES)},                        \
    .short_slices = {EF_ROW_DTYPES(from, called "_rows", 0)},                                      \
    .any_slices = EF_ROW_KERNEL(from, called "_rows_any", 0),                                      \
    .mixed = EF_ROW_KERNEL(from, called "_mixed", EF_ROW_SHARED_BYTES),                            \
    .mixed_short = EF_ROW_KERNEL(from, called "_mixed_short", EF_ROW_SHARED_BYTES),                \
    .merge = EF_ROW_KERNEL(from, called "_merge", EF_ROW_SHARED_BYTES)
#define EF_ROW_LONG_KERNELS(from, called)                                                          \
    .long_slices = {EF_ROW_DTYPES(from, called "_rows_long", 0)}

/* Takes parameters that have their extents, scale, flags and operands, and are followed by the
 * operation's options. Fills in the rest. */
void ef_run_row_operation(ef_call *call, ef_row_operation *operation, ef_row_parameters *parameters,
                          const struct ef_space *space);

#endif
