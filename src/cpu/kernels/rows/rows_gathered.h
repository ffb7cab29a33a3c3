/* The part of rows.h that gathers small matrices. */
#ifndef EF_CPU_KERNELS_ROWS_ROWS_GATHERED_H
#define EF_CPU_KERNELS_ROWS_ROWS_GATHERED_H

#include "cpu/kernels/rows/rows.h"

/* Sets the job's gathering from its extents and operands, and returns whether there is any. If so,
 * the operands are then to be transposed. */
bool ef_plan_gathering(ef_row_job *job);

void ef_run_gathered(const ef_call *call, const ef_row_job *job, int64_t cycles);

#endif
