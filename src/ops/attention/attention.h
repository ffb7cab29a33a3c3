/* What ef_attention shares with the attention block. */
#ifndef EF_OPS_ATTENTION_ATTENTION_H
#define EF_OPS_ATTENTION_ATTENTION_H

#include "backend/backend.h"

typedef struct ef_attention_backward_problem {
    ef_attention_gradient gradient;
    ef_heads dsinks;
    bool add_dsinks;
} ef_attention_backward_problem;

/* Checks the shapes and the options, given tensors that have each passed. y may be null. */
void ef_read_attention(ef_call *call, const ef_attention_args *args, ef_attention_problem *problem);

/* A checked tensor whose last axis lies along axis `last` of [batch, heads, rows, columns]. */
ef_heads ef_heads_of(const ef_tensor *tensor, int64_t last);

/* Plans for an ef_attention_problem, and for an ef_attention_backward_problem. */
void ef_plan_attention(ef_call *call, const void *untyped);
void ef_plan_attention_gradient(ef_call *call, const void *untyped);

#endif
