/* Attention on any device, box by box, from GEMMs and the stages of backend/attention_general.h.
 * Here every extent may be 0, but a gradient with no elements must be absent. */
#ifndef EF_OPS_ATTENTION_GENERAL_H
#define EF_OPS_ATTENTION_GENERAL_H

#include "backend/backend.h"

void ef_compose_attention(ef_call *call, const ef_attention_problem *problem);
void ef_compose_attention_gradient(ef_call *call, const ef_attention_gradient *gradient);

/* It needs no scores, so this serves the tuned kernels too. */
void ef_compose_sink_gradient(ef_call *call, const ef_attention_gradient *gradient, ef_heads dsinks,
                              bool add);

/* Calls run(work) for each pass, having set the ranks in the stage's box and the maxima in its
 * problem. The workspace that a pass takes is given back. */
void ef_run_attention_passes(ef_call *call, ef_attention_stage *stage, void (*run)(void *work),
                             void *work);

#endif
