/* How attention on Hopper is cut into work tiles. Plans depend on shapes, never on addresses. */
#ifndef EF_CUDA_ATTENTION_SM90_HEURISTICS_H
#define EF_CUDA_ATTENTION_SM90_HEURISTICS_H

#include "cuda/attention/sm90/parameters.h"
#include "cuda/runtime/launch.h"

typedef struct ef_attention_forward_plan {
    bool small;
    int32_t warpgroups, step_keys; /* that the kernel is built for */
    int64_t blocks;                /* that the device holds at once */
    ef_attention_forward_parameters tile;
    ef_attention_schedule schedule;
    bool needs_counter;
} ef_attention_forward_plan;

ef_attention_forward_plan ef_plan_attention_forward(const ef_call *call,
                                                    const ef_attention_problem *problem,
                                                    int padded_dim, bool full);

typedef struct ef_attention_decode_plan {
    int32_t warps;  /* of a block; 0 if the other kernels suit the problem better */
    int32_t blocks; /* of a cluster */
} ef_attention_decode_plan;

ef_attention_decode_plan
ef_plan_attention_decode(const ef_call *call, const ef_attention_problem *problem, int padded_dim);

/* If there are more head blocks than key heads, each leaves a dk and a dv, to be summed. */
ef_attention_schedule ef_plan_attention_backward(const ef_call *call,
                                                 const ef_attention_problem *problem,
                                                 int padded_dim);

/* For tiles of `rows` of the queries or the keys. See find_sequence_tile. */
int64_t ef_count_attention_tiles(const ef_attention_problem *problem, int64_t extent, int64_t rows);

#endif
