/* The parts of the softmax that a normalising product runs on its own sums. */
#ifndef EF_CPU_KERNELS_SOFTMAX_H
#define EF_CPU_KERNELS_SOFTMAX_H

#include "cpu/kernels/rows.h"

#define ef_normalize_block EF_ISA(ef_normalize_block)
#define ef_summarize_block EF_ISA(ef_summarize_block)
#define ef_softmax_job EF_ISA(ef_softmax_job)

/* Normalises whole rows into the problem's y and lse; its x is only prefetched. `spare` is a padded
 * block of the same size, and may be `logits`. */
void ef_normalize_block(const ef_softmax_problem *problem, const ef_region *region,
                        ef_floats logits, ef_floats spare);

/* For each row, `stride` apart: the maximum, and the sum of exp(logit - maximum). */
void ef_summarize_block(const ef_region *region, ef_floats logits, ef_summary *summaries,
                        int64_t stride);

ef_row_job ef_softmax_job(const ef_softmax_problem *problem);

#endif
