/* What the host tells the parts of attention that are the same on every architecture. */
#ifndef EF_CUDA_ATTENTION_PARAMETERS_H
#define EF_CUDA_ATTENTION_PARAMETERS_H

#include "backend/attention.h"

enum {
    EF_ATTENTION_MAX_LENGTH = 1 << 29, /* so that sums of three positions fit in 32 bits */
    EF_ATTENTION_BACKWARD_WARPS = 8,   /* that multiply */
    EF_ATTENTION_DECODE_ROWS = 16,     /* the most queries of a group of heads */
    EF_ATTENTION_DECODE_WARPS = 8,     /* the most of a block */
    EF_ATTENTION_DECODE_BLOCKS = 8,    /* the most of a cluster */
    EF_ATTENTION_HELPER_THREADS = 256,
    EF_ATTENTION_MERGE_COLUMNS = 128, /* of a warp */
};

#define EF_ATTENTION_DECODE_HEAD_DIMS(X) X(64) X(128) X(256)

/* A decoding warp has 8 KiB of keys and values in flight, or 16 at head dimension 256. A block has
 * its queries, and for each warp room for those or for its partial result. */
#define EF_ATTENTION_DECODE_STEP_KEYS(head_dim) ((head_dim) == 64 ? 32 : 16)
#define EF_ATTENTION_DECODE_BYTES(head_dim, warps)                                                 \
    (32 * (head_dim) + (warps) * ((head_dim) == 64 ? 8192 : 64 * (head_dim) + 768))

/* The order of the work tiles. A work tile is one split of one tile of queries or of keys, for one
 * batch-head: a batch entry and a block of query heads that share a key head (GQA).
 *
 * Batch-heads go in sections whose streamed operands fit in L2. Within a section, the tiles with
 * the most work under a causal mask come first. */
typedef struct ef_attention_schedule {
    int32_t head_blocks;   /* of a batch entry */
    int32_t batch_heads;   /* in all */
    int32_t section;       /* the batch-heads of each */
    int32_t last_section;  /* the first batch-head of the last, which may be larger */
    int32_t tiles, splits; /* of each batch-head, and of each tile; see find_sequence_tile */
    int32_t count;
    bool batch_first; /* neighbours differ in the batch entry, and so share a bias */
    bool waits; /* work tiles wait for earlier ones, so none is reserved for a block yet to start */
    uint32_t *counter; /* of the work tiles handed out; if null, blocks take them in snake order */
} ef_attention_schedule;

/* Packed GQA. A tile's rows are `queries` queries of one head after another, so that the heads
 * share the loads of their keys. Row r belongs to head r >> query_shift. */
typedef struct ef_query_packing {
    int32_t queries, heads, query_shift;
} ef_query_packing;

/* The main loop can bring either a bias of the operands' dtype or a mask through shared memory, if
 * its rows are aligned. Threads read any other from global memory. */
typedef enum ef_attention_staged {
    EF_STAGED_NOTHING,
    EF_STAGED_BIAS,
    EF_STAGED_MASK,
} ef_attention_staged;

/* What happens to the scores between the two GEMMs. */
typedef struct ef_score_parameters {
    float scale, softcap, scale_over_softcap, dropout_scale;
    bool scale_is_positive; /* and of ordinary size, so that it can be applied after the maximum */
    bool has_lengths;       /* so the rows past a sequence's end may hold anything */
    ef_attention_staged staged;
} ef_score_parameters;

/* The backward's workspace goes by tiles of queries. Its first kernel leaves floats for each. */
#define EF_ATTENTION_TILE_QUERIES(head_dim) ((head_dim) <= 64 ? 128 : 64)
#define EF_ATTENTION_ROW_TERMS(queries) (3 * (queries) + 4)

typedef struct ef_attention_forward_parameters {
    int32_t warpgroups; /* the rows of a tile, in units of 64 */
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
    ef_heads dk, dv; /* optional; a head for each part of each head block, in aligned rows */
    ef_heads dbias;  /* optional; f32, added to */
    bool add_dq, dq_is_aligned, y_is_aligned;
    bool dq_is_planar;   /* see dq_slice */
    bool finishes_dq;    /* the main loop stores dq itself, and needs no cleared sums */
    bool orders_dq;      /* work tiles add to the sums in a fixed order */
    int32_t query_parts; /* see ef_schedule_attention_backward */
    int32_t block_heads, tile_queries, query_tiles;
    int32_t dq_piece_rows, dq_piece_columns; /* of a tile, in 16 queries by 8 columns */
    float *row_terms;
    float *dq_sums;     /* optional; see dq_slice */
    uint32_t *dq_turns; /* optional; a tile has a counter for each warp, to order its additions */
    /* Optional; for each key tile of each matrix of dbias, how many warps have finished with it. */
    uint32_t *dbias_turns;
} ef_attention_backward_parameters;

typedef struct ef_attention_parameters {
    ef_attention_problem problem; /* q, k, v and what is staged have aligned rows */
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

/* The merge gives a row 1, 2 or 4 warps. This is the logarithm. */
EF_SHARED_FUNCTION int ef_attention_merge_shift(const ef_attention_problem *problem) {
    return (problem->value_head_dim > EF_ATTENTION_MERGE_COLUMNS) +
           (problem->value_head_dim > INT64_C(2) * EF_ATTENTION_MERGE_COLUMNS);
}

#endif
