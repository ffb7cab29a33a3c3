/* Attention on Hopper's tensor cores, for bf16 and f16 and head dimensions of up to 256. */
#ifndef EF_CUDA_ATTENTION_SM90_ATTENTION_H
#define EF_CUDA_ATTENTION_SM90_ATTENTION_H

#include "backend/attention.h"
#include "core/call.h"

/* As the entries of ef_backend, for a device of compute capability 9.0. */
bool ef_hopper_attention(ef_call *call, const ef_attention_problem *problem);
bool ef_hopper_attention_gradient(ef_call *call, const ef_attention_gradient *gradient);

#endif
