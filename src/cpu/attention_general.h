/* The CPU's side of backend/attention_general.h, in scalar f64. */
#ifndef EF_CPU_ATTENTION_GENERAL_H
#define EF_CPU_ATTENTION_GENERAL_H

#include "backend/attention_general.h"
#include "core/call.h"

void ef_cpu_attention_stage(ef_call *call, const ef_attention_stage *stage);
void ef_cpu_merge_attention(ef_call *call, const ef_merge_problem *problem);

#endif
