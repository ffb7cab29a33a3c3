/* The tiles of the attention kernels for any GPU. Each fits the 99 KB of shared memory that a block
 * can have on an RTX card. They go by the bytes of an element, the padded head dimension, and
 * whether the kernel is full; see ef_needs_full_attention. */
#ifndef EF_CUDA_ATTENTION_SM80_PARAMETERS_H
#define EF_CUDA_ATTENTION_SM80_PARAMETERS_H

#include "cuda/attention/parameters.h"

#ifdef __CUDACC__
#define EF_TILING_FUNCTION constexpr
#else
#define EF_TILING_FUNCTION static inline
#endif

enum {
    EF_MMA_SHARED_BYTES = 99 << 10,
    EF_MMA_FORWARD_WARPS = 4,
    EF_MMA_VALUE_COLUMNS = 256, /* the most of y that a block's registers hold */
};

typedef struct ef_forward_tiling {
    int32_t queries, step_keys;
    int32_t columns; /* of a chunk of q, k or v */
    int32_t blocks;  /* that a multiprocessor's registers hold */
} ef_forward_tiling;

/* A warp with 32 queries reads half as much of k and v for each as one with 16. A full kernel on
 * tensor cores needs those registers for other things. */
EF_TILING_FUNCTION ef_forward_tiling ef_mma_forward_tiling(int size, int head_dim, bool full) {
    const ef_forward_tiling of_f32 = {128, 32, 64, 2};
    const ef_forward_tiling of_16_bits = {full ? 64 : 128, 64, head_dim == 64 ? 64 : 128,
                                          head_dim == 64 || (head_dim == 128 && full) ? 3 : 2};
    return size == 4 ? of_f32 : of_16_bits;
}

/* A block has its work tile, two chunks of k or v, and `chunks` of q. After those comes room for
 * f32 probabilities, or for a staged bias or mask, if it `has_scores`. */
EF_TILING_FUNCTION int ef_mma_forward_bytes(int size, ef_forward_tiling tiling, int chunks,
                                            bool has_scores) {
    return 128 + size * (tiling.columns * (2 * tiling.step_keys + chunks * tiling.queries) +
                         (has_scores ? tiling.queries * tiling.step_keys : 0));
}

/* Whether there is room to stage a bias or a mask, in either direction. */
EF_TILING_FUNCTION bool ef_mma_stages(int size, int head_dim) {
    return size == 2 && head_dim < 512;
}

/* A tile has as many keys as the registers hold dk and dv for, or as f32 has room for. */
EF_TILING_FUNCTION ef_backward_tiling ef_mma_backward_tiling(int size, int head_dim, bool full) {
    ef_backward_tiling tiling = {16384 / head_dim,
                                 1,
                                 8192 / head_dim,
                                 EF_ATTENTION_TILE_QUERIES(head_dim),
                                 ef_mma_stages(size, head_dim),
                                 true};
    if (size == 4) {
        tiling.keys = 64;
        tiling.step_queries = head_dim == 64 ? 64 : 16;
    } else if (head_dim == 64) {
        tiling.keys = 128;
        tiling.step_queries = 64;
    } else if (head_dim == 128 && full) {
        tiling.step_queries = 32;
    }
    return tiling;
}

#endif
