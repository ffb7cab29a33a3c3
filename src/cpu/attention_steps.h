/* The CPU's side of core/attention_steps.h, in scalar f64. */
#ifndef EF_CPU_ATTENTION_STEPS_H
#define EF_CPU_ATTENTION_STEPS_H

#include "core/attention_steps.h"
#include "core/call.h"

void ef_cpu_attention_step(ef_call *call, const ef_attention_step *step);
void ef_cpu_merge_attention(ef_call *call, const ef_merge_problem *problem);

#endif
