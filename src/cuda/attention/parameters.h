/* What the host tells the parts of attention that are the same on every architecture. */
#ifndef EF_CUDA_ATTENTION_PARAMETERS_H
#define EF_CUDA_ATTENTION_PARAMETERS_H

#include "backend/attention.h"

enum { EF_ATTENTION_MAX_LENGTH = 1 << 29 }; /* so that sums of three positions fit in 32 bits */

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

#endif
