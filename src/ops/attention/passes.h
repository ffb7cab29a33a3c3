/* The general path does as much work for each sequence as for the longest that it may have. So it
 * takes the sequences in passes, each with maxima of its own. */
#ifndef EF_OPS_ATTENTION_PASSES_H
#define EF_OPS_ATTENTION_PASSES_H

#include "backend/backend.h"

/* Calls run(work) for each pass, having set the ranks in the stage's box and the maxima in its
 * problem. The workspace that a pass takes is given back. */
void ef_run_attention_passes(ef_call *call, ef_attention_stage *stage, void (*run)(void *work),
                             void *work);

#endif
