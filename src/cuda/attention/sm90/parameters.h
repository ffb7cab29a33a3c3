/* What the host tells the Hopper attention kernels, and the shapes of their tiles. */
#ifndef EF_CUDA_ATTENTION_SM90_PARAMETERS_H
#define EF_CUDA_ATTENTION_SM90_PARAMETERS_H

#include <cuda.h>

#include "cuda/attention/parameters.h"
#include "cuda/ptx/sm90_limits.h"

/* The kernels are built for these head dimensions, to which the TMA pads D and Dv with zeros. Each
 * comes plain, with only the mask of ef_visible_keys and a positive scale, and full: with a bias, a
 * mask, a softcap, dropout and any scale. */
#define EF_ATTENTION_HEAD_DIMS(X) X(64) X(128) X(256)

enum {
    EF_ATTENTION_BACKWARD_KEYS = 128, /* of a work tile */
    EF_ATTENTION_BACKWARD_WARPS = 8,  /* that are consumers */
    EF_ATTENTION_SMALL_STEP_KEYS = 64,
    EF_ATTENTION_DECODE_ROWS = 16,  /* the most queries of a group of heads */
    EF_ATTENTION_DECODE_WARPS = 8,  /* the most of a block */
    EF_ATTENTION_DECODE_BLOCKS = 8, /* the most of a cluster */
    EF_ATTENTION_HELPER_THREADS = 256,
    EF_ATTENTION_MERGE_COLUMNS = 128, /* of a warp */
};

/* The forward's most consumer warpgroups, at 64 queries each, and the keys of its steps: what
 * registers and shared memory have room for. */
#define EF_ATTENTION_WARPGROUPS(head_dim, full) ((head_dim) == 64 && !(full) ? 3 : 2)
#define EF_ATTENTION_STEP_KEYS(head_dim, full) ((head_dim) < 256 ? 128 : (full) ? 64 : 80)

/* The small forward is a plain one with one consumer warpgroup and shorter steps, so that several
 * blocks fit on a multiprocessor and hide each other's latency. The system takes 1 KiB for each. */
#define EF_ATTENTION_SMALL_HEAD_DIMS(X) X(64) X(128)
#define EF_ATTENTION_SMALL_BLOCKS(head_dim) ((head_dim) == 64 ? 3 : 2)
#define EF_ATTENTION_SHARED_BYTES(blocks) ((EF_HOPPER_SHARED_BYTES + 1024) / (blocks)-1024)

/* A decoding warp has 8 KiB of keys and values in flight, or 16 at head dimension 256. A block has
 * its queries, and for each warp room for those or for its partial result. */
#define EF_ATTENTION_DECODE_STEP_KEYS(head_dim) ((head_dim) == 64 ? 32 : 16)
#define EF_ATTENTION_DECODE_BYTES(head_dim, warps)                                                 \
    (32 * (head_dim) + (warps) * ((head_dim) == 64 ? 8192 : 64 * (head_dim) + 768))

/* The queries of a backward step, and the work tiles that each tile of keys is split into. */
#define EF_ATTENTION_STEP_QUERIES(head_dim) ((head_dim) == 64 ? 128 : 64)
#define EF_ATTENTION_BACKWARD_SPLITS(head_dim) ((head_dim) == 256 ? 2 : 1)

/* The floats that the backward's first kernel leaves for each tile of queries. */
#define EF_ATTENTION_ROW_TERMS(queries) (3 * (queries) + 4)

typedef struct ef_attention_forward_parameters {
    int32_t warpgroups;
    ef_query_packing packing;
    /* Under split-KV, work tiles leave statistics and f32 sums as batch entry split * B + b. */
    ef_heads y, statistics;
} ef_attention_forward_parameters;

/* q, k and v have aligned rows of whole pieces of 8 columns. */
typedef struct ef_attention_decode {
    int32_t blocks, gqa_group;
    uint32_t inverse_queries; /* 2^16 / Sq, rounded up */
    float scale;
    ef_attention_problem problem;
} ef_attention_decode;

/* target = source, or their sum. Each head of the target takes `terms` of the source, in order. */
typedef struct ef_attention_copy {
    ef_heads_shape shape;
    ef_heads source, target;
    int32_t terms;
    bool add;
} ef_attention_copy;

/* The arrays go by [B, H, query_tiles]. */
typedef struct ef_attention_backward_parameters {
    ef_heads dy, dlse, dq;
    ef_heads dk, dv; /* optional; a head for each head block, in aligned rows of q's dtype or f32 */
    ef_heads dbias;  /* optional; f32, added to */
    bool add_dq, dq_is_aligned, y_is_aligned;
    int32_t block_heads, step_queries, query_tiles;
    int32_t dq_piece_rows, dq_piece_columns; /* of a tile, in 16 queries by 8 columns */
    float *row_terms;
    float *dq_sums;     /* optional; see dq_slice */
    uint32_t *dq_turns; /* optional; for each warp, how many work tiles have added */
    /* Optional; for each key tile of each matrix of dbias, how many warps have finished with it. */
    uint32_t *dbias_turns;
} ef_attention_backward_parameters;

typedef struct ef_attention_parameters {
    CUtensorMap q_map, k_map, v_map, dy_map, staged_map;
    ef_attention_problem problem;
    ef_attention_schedule schedule;
    int32_t gqa_group; /* query heads for each key head */
    ef_score_parameters scoring;
    ef_attention_forward_parameters forward;
    ef_attention_backward_parameters backward;
} ef_attention_parameters;

/* The backward's last kernel has blocks for dq, and then for each copy. */
typedef struct ef_attention_finish {
    ef_attention_parameters parameters;
    ef_attention_copy copies[3];
    uint32_t first_blocks[3];
} ef_attention_finish;

#endif
