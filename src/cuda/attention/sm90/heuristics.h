/* Which of Hopper's forwards takes a problem, and with what tile. */
#ifndef EF_CUDA_ATTENTION_SM90_HEURISTICS_H
#define EF_CUDA_ATTENTION_SM90_HEURISTICS_H

#include "cuda/attention/heuristics.h"
#include "cuda/attention/sm90/parameters.h"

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

#endif
