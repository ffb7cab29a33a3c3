/* The driver of operators that reduce each row and then rewrite it.
 *
 * Rows that fit a buffer are done whole, several at a time. A longer row is cut into segments,
 * whose summaries are combined from left to right. One worker does all of that if there are rows
 * enough; otherwise the segments are shared out, with the same bits as a result. */
#ifndef EF_CPU_KERNELS_ROWS_H
#define EF_CPU_KERNELS_ROWS_H

#include "cpu/kernels/block.h"

#define ef_run_rows EF_ISA(ef_run_rows)
#define ef_finish_segments EF_ISA(ef_finish_segments)

/* What an operator needs to know of a segment or a row. */
typedef struct ef_summary {
    double sum;
    float maximum;
} ef_summary;

/* `buffers` points to two. A segment is a region of one row. */
typedef struct ef_row_operator {
    void (*whole_rows)(const void *problem, const ef_region *rows, ef_buffer *buffers);
    ef_summary (*summarize)(const void *problem, const ef_region *segment, ef_buffer *buffers);
    ef_summary (*combine)(ef_summary left, ef_summary right);
    /* Called on every segment of a row, or only on the first if `writes_rows` is false. */
    void (*rewrite)(const void *problem, const ef_region *segment, ef_summary row,
                    ef_buffer *buffers);
} ef_row_operator;

typedef struct ef_row_job {
    const ef_row_operator *kernels;
    const void *problem;
    ef_extents extents;
    bool writes_rows;
} ef_row_job;

void ef_run_rows(ef_call *call, const ef_row_job *job);

/* The second half of a job, given summaries [batch, rows, segments], which it consumes. They may
 * come from segments of any length. */
void ef_finish_segments(ef_call *call, const ef_row_job *job, ef_summary *summaries,
                        int64_t segments);

#endif
