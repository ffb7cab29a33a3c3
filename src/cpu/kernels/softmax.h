/* The parts of the softmax that a normalising product runs on its own sums. */
#ifndef EF_CPU_KERNELS_SOFTMAX_H
#define EF_CPU_KERNELS_SOFTMAX_H

#include "cpu/kernels/rows.h"

#define ef_normalize_block EF_ISA(ef_normalize_block)
#define ef_summarize_logits EF_ISA(ef_summarize_logits)
#define ef_softmax_job EF_ISA(ef_softmax_job)

/* Normalises whole rows into the problem's y and lse; its x is not used. `spare` is a padded block
 * of the same size, and may be `logits`. */
void ef_normalize_block(const ef_softmax_problem *problem, const ef_region *region, ef_block logits,
                        ef_block spare);

/* The maximum of some logits and the sum of their exp(logit - maximum). */
ef_summary ef_summarize_logits(const float *logits, int64_t count);

ef_row_job ef_softmax_job(const ef_softmax_problem *problem);

#endif
