/* How attention is cut into work tiles. Plans depend on shapes, never on addresses. */
#ifndef EF_CUDA_ATTENTION_HEURISTICS_H
#define EF_CUDA_ATTENTION_HEURISTICS_H

#include "cuda/attention/parameters.h"

/* For tiles of `rows` of the queries or the keys. See find_sequence_tile. */
int64_t ef_count_attention_tiles(const ef_attention_problem *problem, int64_t extent, int64_t rows);

/* The most keys that a tile of queries sees, or the other way round. */
int64_t ef_longest_stream(const ef_attention_problem *problem, int64_t own, int64_t streamed);

/* Whether work tiles differ much in length. */
bool ef_is_uneven(const ef_attention_problem *problem);

/* The forward's tile, which has 64 rows or, if `most_rows` allows and they can be filled, 128. */
ef_attention_forward_parameters ef_pack_queries(const ef_attention_problem *problem, int most_rows);

/* The forward's, before split-KV. For a varlen batch, this is an estimate. */
int64_t ef_count_work_tiles(const ef_attention_problem *problem,
                            const ef_attention_forward_parameters *tile);

/* For a device that holds so many blocks at once. */
ef_attention_schedule ef_schedule_attention_forward(const ef_call *call,
                                                    const ef_attention_problem *problem,
                                                    const ef_attention_forward_parameters *tile,
                                                    int step_keys, int64_t blocks);

typedef struct ef_attention_decode_plan {
    int32_t warps;  /* of a block; 0 if the other kernels suit the problem better */
    int32_t blocks; /* of a cluster */
} ef_attention_decode_plan;

ef_attention_decode_plan
ef_plan_attention_decode(const ef_call *call, const ef_attention_problem *problem, int padded_dim);

/* How a main loop brings in its operands. */
typedef struct ef_attention_loader {
    bool stages;       /* it has room for a bias or a mask */
    bool whole_pieces; /* it reads 16 bytes at a time, so no row may end within those */
} ef_attention_loader;

/* What a backward's main loop is built for. */
typedef struct ef_backward_tiling {
    int32_t keys, splits; /* of a tile of keys, which is so many work tiles */
    int32_t step_queries;
    int32_t tile_queries; /* see EF_ATTENTION_TILE_QUERIES */
    ef_attention_loader loader;
    bool dq_is_planar;
    bool finishes_dq; /* it would rather store an aligned dq itself */
} ef_backward_tiling;

/* Few tiles of keys are shared out: among more head blocks than there are key heads, and then among
 * parts of the queries, which multiply the tiling's splits. Each leaves a dk and a dv, to be
 * summed.
 */
ef_attention_schedule ef_schedule_attention_backward(const ef_call *call,
                                                     const ef_attention_problem *problem,
                                                     const ef_backward_tiling *tiling);

#endif
