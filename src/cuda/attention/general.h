/* CUDA's side of backend/attention_general.h, for every GPU. */
#ifndef EF_CUDA_ATTENTION_GENERAL_H
#define EF_CUDA_ATTENTION_GENERAL_H

#include "backend/attention_general.h"
#include "core/call.h"

void ef_cuda_attention_stage(ef_call *call, const ef_attention_stage *step);
void ef_cuda_merge_attention(ef_call *call, const ef_merge_problem *problem);

#endif
