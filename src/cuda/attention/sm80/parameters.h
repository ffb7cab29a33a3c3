/* The tiles of the attention kernels for any GPU. Each fits the 99 KB of shared memory that a block
 * can have on an RTX card. They go by the bytes of an element, the padded head dimension, and
 * whether the kernel is full; see ef_needs_full_attention. */
#ifndef EF_CUDA_ATTENTION_SM80_PARAMETERS_H
#define EF_CUDA_ATTENTION_SM80_PARAMETERS_H

#include "cuda/attention/parameters.h"

#ifdef __CUDACC__
#define EF_TILING_FUNCTION __host__ __device__ constexpr
#else
#define EF_TILING_FUNCTION static inline
#endif

enum {
    EF_MMA_SHARED_BYTES = 99 << 10,
    EF_MMA_VALUE_COLUMNS = 256, /* the most of y that a block's registers hold */
};

/* The head dimensions of the plain kernels. The full ones have powers of two from 64 on. */
#define EF_MMA_PLAIN_HEAD_DIMS(X) X(32) X(64) X(96) X(128) X(192) X(256)

/* Whether there is room to stage a bias or a mask, in either direction. */
EF_TILING_FUNCTION bool ef_mma_stages(int size, int head_dim) {
    return size == 2 && head_dim < 512;
}

/* ---- The forward ----------------------------------------------------------------------------- */

typedef struct ef_mma_forward {
    int32_t warps, blocks; /* of a block, and of a multiprocessor if it has the shared memory */
    int32_t queries, step_keys;
    int32_t columns; /* of a chunk of q, k or v */
} ef_mma_forward;

/* A warp with 32 queries reads half as much of k and v for each as one with 16. Wide heads and full
 * kernels need those registers for other things. */
EF_TILING_FUNCTION ef_mma_forward ef_tile_mma_forward(int size, int head_dim, bool full) {
    const ef_mma_forward of_f32 = {4, 2, 128, 32, 64};
    const ef_mma_forward of_full = {4, head_dim <= 128 ? 3 : 2, 64, 64, head_dim == 64 ? 64 : 128};
    const ef_mma_forward of_narrow = {4, head_dim == 32 ? 3 : 2, 128, head_dim == 64 ? 128 : 64,
                                      head_dim};
    const ef_mma_forward of_wide = {4, 2, 64, 64, head_dim == 256 ? 128 : head_dim};
    return size == 4 ? of_f32 : full ? of_full : head_dim <= 128 ? of_narrow : of_wide;
}

/* A block has its work tile, two chunks of k or v, and `chunks` of q. After those comes room for
 * f32 probabilities, or for a staged bias or mask, if it `has_scores`. */
EF_TILING_FUNCTION int ef_mma_forward_bytes(int size, ef_mma_forward tiling, int chunks,
                                            bool has_scores) {
    const int row_bytes = (size * tiling.columns + 127) / 128 * 128;
    return 128 + row_bytes * (2 * tiling.step_keys + chunks * tiling.queries) +
           (has_scores ? size * tiling.queries * tiling.step_keys : 0);
}

/* ---- The backward ---------------------------------------------------------------------------- */

typedef struct ef_mma_backward {
    int32_t warps, blocks;
    int32_t keys, step_queries;
    int32_t span;                /* the queries whose scores a warp holds at once */
    int32_t dq_rows, dq_columns; /* the same of dq */
} ef_mma_backward;

/* A tile has as many keys as the registers hold dk and dv for, or as f32 has room for. */
EF_TILING_FUNCTION ef_mma_backward ef_tile_mma_backward(int size, int head_dim, bool full) {
    const struct {
        int size, head_dim;
        bool full;
        ef_mma_backward tiling;
    } table[] = {
        /* Narrow heads have short steps, so two small blocks hide each other's barriers. */
        {2, 32, false, {4, 2, 128, 32, 32, 16, 16}},
        {2, 64, false, {4, 2, 128, 32, 32, 32, 16}},
        {2, 96, false, {8, 1, 128, 64, 32, 16, 48}},
        {2, 128, false, {8, 1, 128, 64, 32, 32, 32}},
        {2, 192, false, {8, 1, 64, 64, 32, 32, 16}},
        {2, 256, false, {8, 1, 64, 32, 16, 32, 16}},
        /* These leave room for what is staged. */
        {2, 64, true, {8, 1, 128, 64, 32, 32, 16}},
        {2, 128, true, {8, 1, 128, 32, 32, 32, 16}},
        {2, 256, true, {8, 1, 64, 32, 16, 32, 16}},
        /* These keep v in shared memory. */
        {2, 512, true, {8, 1, 32, 16, 16, 16, 64}},
        {4, 64, true, {8, 1, 64, 64, 32, 32, 16}},
        {4, 128, true, {8, 1, 64, 16, 16, 16, 16}},
    };
    int i = 0;
    while (table[i].size != size || table[i].head_dim != head_dim || table[i].full != full) i++;
    return table[i].tiling;
}

/* So that even an RTX card holds that many. The system takes 1 KB for each. */
EF_TILING_FUNCTION int ef_mma_backward_bytes(ef_mma_backward tiling) {
    return (EF_MMA_SHARED_BYTES + 1024) / tiling.blocks - 1024;
}

#endif
