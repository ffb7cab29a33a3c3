/* Which of Hopper's kernels takes a problem, and how. */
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
                                                    int padded_dim, ef_attention_form form);

/* Whether the backward's main loop should store dq itself; see dq_stage.cuh. */
bool ef_prefers_to_finish_dq(const ef_call *call, const ef_attention_problem *problem,
                             int padded_dim);

#endif
