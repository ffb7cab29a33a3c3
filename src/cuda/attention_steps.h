/* CUDA's side of core/attention_steps.h, for every GPU. */
#ifndef EF_CUDA_ATTENTION_STEPS_H
#define EF_CUDA_ATTENTION_STEPS_H

#include "core/attention_steps.h"
#include "core/call.h"

void ef_cuda_attention_step(ef_call *call, const ef_attention_step *step);
void ef_cuda_merge_attention(ef_call *call, const ef_merge_problem *problem);

#endif
