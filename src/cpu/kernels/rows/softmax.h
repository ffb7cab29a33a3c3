/* The parts of the softmax that a normalising GEMM runs on its own sums. They take the logits as
 * they are, and vectors run along the rows. */
#ifndef EF_CPU_KERNELS_ROWS_SOFTMAX_H
#define EF_CPU_KERNELS_ROWS_SOFTMAX_H

#include "cpu/kernels/rows/exponentials.h"

/* Normalises at most EF_BAND_ROWS whole rows into the problem's y and lse, without reading its x.
 * `spare` is a padded block of the same size, and may be `logits`. */
void ef_normalize_block(const ef_softmax_problem *problem, const ef_region *region,
                        ef_floats logits, ef_floats spare);

/* Writes a summary for each row, `stride` apart. */
void ef_summarize_block(const ef_region *region, ef_floats logits, ef_summary *summaries,
                        int64_t stride);

/* The rest of a softmax, given summaries [batch, rows, segments] of its x, which it consumes. */
void ef_finish_summaries(ef_call *call, const ef_softmax_problem *problem, ef_summary *summaries,
                         int64_t segments);

#endif
