/* What the host tells the Hopper attention kernels, and the shapes of their tiles. */
#ifndef EF_CUDA_ATTENTION_SM90_PARAMETERS_H
#define EF_CUDA_ATTENTION_SM90_PARAMETERS_H

#include <cuda.h>

#include "backend/attention.h"
#include "cuda/ptx/sm90_limits.h"

/* The kernels are built for these widths, to which the TMA pads D and Dv with zeros. Each comes
 * plain, with only the rules of ef_visible_keys and a positive scale, and full. */
#define EF_ATTENTION_WIDTHS(X) X(64) X(128) X(256)

enum {
    EF_ATTENTION_JOB_KEYS = 128,       /* that a backward job owns */
    EF_ATTENTION_JOB_WARPS = 8,        /* that multiply in it */
    EF_ATTENTION_MAX_LENGTH = 1 << 29, /* so that sums of three places fit in 32 bits */
    EF_ATTENTION_SLIM_STEP_KEYS = 64,
    EF_ATTENTION_DECODE_ROWS = 16,  /* the most queries of a group of heads */
    EF_ATTENTION_DECODE_WARPS = 8,  /* the most of a block */
    EF_ATTENTION_DECODE_BLOCKS = 8, /* the most of a cluster */
    EF_ATTENTION_HELPER_THREADS = 256,
    EF_ATTENTION_MERGE_COLUMNS = 128, /* of a warp */
};

/* The most warpgroups of a forward job, at 64 queries each, and the keys of its steps: what
 * registers and shared memory have room for. */
#define EF_ATTENTION_WARPGROUPS(width, full) ((width) == 64 && !(full) ? 3 : 2)
#define EF_ATTENTION_STEP_KEYS(width, full) ((width) < 256 ? 128 : (full) ? 64 : 80)

/* A slim forward is a plain one with one warpgroup and shorter steps, so that several blocks share
 * a multiprocessor and hide each other's latency. The system takes 1 KiB for each. */
#define EF_ATTENTION_SLIM_WIDTHS(X) X(64) X(128)
#define EF_ATTENTION_SLIM_BLOCKS(width) ((width) == 64 ? 3 : 2)
#define EF_ATTENTION_SHARED_BYTES(blocks) ((EF_HOPPER_SHARED_BYTES + 1024) / (blocks)-1024)

/* A decoding warp has 8 KiB of keys and values in flight, or 16 at width 256. A block has its
 * queries, and for each warp room for those or for its part of the result. */
#define EF_ATTENTION_DECODE_STEP_KEYS(width) ((width) == 64 ? 32 : 16)
#define EF_ATTENTION_DECODE_BYTES(width, warps)                                                    \
    (32 * (width) + (warps) * ((width) == 64 ? 8192 : 64 * (width) + 768))

/* The queries of a backward step, and the jobs that share a tile of keys. */
#define EF_ATTENTION_STEP_QUERIES(width) ((width) == 64 ? 128 : 64)
#define EF_ATTENTION_BACKWARD_PARTS(width) ((width) == 256 ? 2 : 1)

/* The floats that the backward's first kernel leaves for each tile of queries. */
#define EF_ATTENTION_ROW_TERMS(queries) (3 * (queries) + 4)

/* A job is one part of one tile of one unit, and a unit is a key head of a batch entry, or some of
 * its query heads. Units go in sections whose streamed operands fit in L2. Within a section the
 * tiles with the most work under a causal rule come first. */
typedef struct ef_attention_schedule {
    int32_t head_units, units; /* of a batch entry, and of all */
    int32_t section,
        last_section;     /* the units of each, and the first of the last, which may be larger */
    int32_t slots, parts; /* see find_slot */
    int32_t count;
    bool batch_first; /* neighbouring units differ in the batch entry, and so share a bias */
    bool waits; /* jobs wait for earlier ones, so none may be set aside for a block yet to start */
    uint32_t *counter; /* of the jobs handed out; if null, blocks take them to and fro */
} ef_attention_schedule;

typedef struct ef_attention_forward_parameters {
    /* A tile's rows are `queries` queries of one head after another. Row r belongs to head
     * r >> query_shift. */
    int32_t warpgroups, queries, heads, query_shift;
    /* With statistics, jobs leave those and f32 sums as batch entry part * B + b, to be merged. */
    ef_heads y, statistics;
} ef_attention_forward_parameters;

/* q, k and v have aligned rows of whole pieces of 8 columns. */
typedef struct ef_attention_decode {
    int32_t blocks, group;
    uint32_t inverse_queries; /* 2^16 / Sq, rounded up */
    float scale;
    ef_attention_problem problem;
} ef_attention_decode;

typedef struct ef_attention_shape {
    int64_t batch, heads, rows, columns;
} ef_attention_shape;

/* target = source, or their sum. Each head of the target takes `terms` of the source, in order. */
typedef struct ef_attention_copy {
    ef_attention_shape shape;
    ef_heads source, target;
    int32_t terms;
    bool add;
} ef_attention_copy;

/* The arrays go by [B, H, query_slots]. */
typedef struct ef_attention_backward_parameters {
    ef_heads dy, dlse, dq;
    ef_heads dk, dv; /* optional; a head for each unit, with aligned rows of q's dtype or of f32 */
    ef_heads dbias;  /* optional; f32, added to */
    bool add_dq, dq_is_aligned, y_is_aligned;
    int32_t unit_heads, step_queries, query_slots;
    int32_t dq_bands, band_pieces; /* of 16 queries in a tile, and of 8 columns in each */
    float *row_terms;
    float *dq_sums;     /* optional; see dq_share */
    uint32_t *dq_turns; /* optional; for each warp, how many jobs have added to those */
    /* Optional; for each key slot of each matrix of dbias, how many warps have finished with it. */
    uint32_t *dbias_turns;
} ef_attention_backward_parameters;

/* The TMA can bring one of a bias of the operands' dtype and a mask, if its rows are aligned.
 * Threads read any other themselves. */
typedef enum ef_attention_staged {
    EF_STAGED_NOTHING,
    EF_STAGED_BIAS,
    EF_STAGED_MASK,
} ef_attention_staged;

typedef struct ef_attention_parameters {
    CUtensorMap q_map, k_map, v_map, dy_map, staged_map;
    ef_attention_problem problem;
    ef_attention_schedule schedule;
    int32_t group; /* query heads for each key head */
    float scale, softcap, scale_over_softcap, dropout_scale;
    bool scale_is_positive; /* and of ordinary size, so that it can be applied after the maximum */
    bool has_lengths;       /* so that what follows a sequence need not be the TMA's zeros */
    ef_attention_staged staged;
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
