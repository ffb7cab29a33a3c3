/* Softmax, log-softmax and log-sum-exp of rows. */
#include "cpu/kernels/softmax.h"

#include "cpu/vector/functions.h"

enum {
    RUN = 16 * EF_LANES, /* exponentials that are summed before they join the total */
    GROUP = 16,          /* rows that go through each stage together, to hide its latency */
};

/* Ignores NaN, which the sum will show. */
EF_INLINE float find_maximum(const float *x, int64_t count) {
    ef_vector maximum = ef_splat(-INFINITY);
    int64_t j = 0;
    if (count >= 4 * (int64_t)EF_LANES) {
        ef_vector maxima[4] = {maximum, maximum, maximum, maximum};
        while (j + 4 * (int64_t)EF_LANES <= count) {
            EF_UNROLL for (int i = 0; i < 4; i++, j += EF_LANES) {
                maxima[i] = ef_greater(ef_load(x + j, EF_F32), maxima[i]);
            }
        }
        maximum = ef_greater(ef_greater(maxima[0], maxima[1]), ef_greater(maxima[2], maxima[3]));
    }
    for (; j < count; j += EF_LANES) {
        const ef_vector part = ef_load_up_to(x + j, EF_F32, count - j);
        maximum = ef_greater(ef_keep_up_to(part, count - j, -INFINITY), maximum);
    }
    return ef_lane_maximum(maximum);
}

/* Where the maximum is infinite: NaN if there is a NaN, or else exp(maximum). */
static float sum_degenerate(const float *x, int64_t count, float maximum) {
    int found = 0;
    for (int64_t j = 0; j < count; j++) found |= isnan(x[j]) != 0;
    if (found) return NAN;
    return maximum < 0 ? 0 : INFINITY;
}

/* The sum of exp(x - maximum). With `keeps`, the terms go to the padded row `terms`. */
EF_INLINE float sum_exponentials(const float *x, int64_t count, float maximum, bool keeps,
                                 float *terms) {
    if (isinf(maximum)) return sum_degenerate(x, count, maximum);
    ef_vector total = ef_zero();
    int64_t j = 0;
    while (j + EF_LANES <= count) {
        ef_vector run = ef_zero();
        for (const int64_t end = ef_min(j + RUN, count); j + EF_LANES <= end; j += EF_LANES) {
            const ef_vector term = ef_exp_nonpositive(ef_load(x + j, EF_F32) - maximum);
            if (keeps) ef_store(terms + j, EF_F32, term);
            run += term;
        }
        total += run;
    }
    if (j < count) {
        const ef_vector shifted = ef_load_part(x + j, EF_F32, (int)(count - j)) - maximum;
        const ef_vector term = ef_exp_nonpositive(ef_keep_up_to(shifted, count - j, -INFINITY));
        if (keeps) ef_store(terms + j, EF_F32, term);
        total += term;
    }
    return ef_lane_sum(total);
}

ef_summary ef_summarize_logits(const float *logits, int64_t count) {
    const float maximum = find_maximum(logits, count);
    return (ef_summary){sum_exponentials(logits, count, maximum, false, NULL), maximum};
}

static ef_summary combine(ef_summary left, ef_summary right) {
    const ef_summary high = left.maximum < right.maximum ? right : left;
    const ef_summary low = left.maximum < right.maximum ? left : right;
    const double weight = isinf(high.maximum) ? 1 : exp((double)low.maximum - high.maximum);
    return (ef_summary){high.sum + low.sum * weight, high.maximum};
}

static void write_lse(const ef_normalization *options, int64_t batch, int64_t row,
                      ef_summary summary) {
    const double logarithm = log(summary.sum);
    const float lse = (float)(summary.maximum + logarithm);
    if (ef_present(options->lse))
        *(float *)(void *)ef_matrix_at(options->lse, batch, row, 0).data = lse;
    if (ef_present(options->lse_remainder))
        *(float *)(void *)ef_matrix_at(options->lse_remainder, batch, row, 0).data =
            isfinite(lse) ? (float)(((double)summary.maximum - lse) + logarithm) : 0;
}

static void fill_degenerate(const ef_normalization *options, ef_summary row, int64_t count,
                            float *y) {
    float value = NAN;
    if (row.sum == 0 && options->zero_masked_rows) value = options->log ? -INFINITY : 0;
    for (int64_t j = 0; j < count; j += EF_LANES)
        ef_store_up_to(y + j, EF_F32, count - j, ef_splat(value));
}

/* y from a row's logits, or, with `exponentiated`, from their exp(logit - maximum). */
EF_INLINE void write_row(const ef_normalization *options, ef_summary row, const float *x,
                         bool exponentiated, int64_t count, float *y) {
    if (!(row.sum > 0 && row.sum < INFINITY)) {
        fill_degenerate(options, row, count, y);
    } else if (options->log) {
        const float logarithm = logf((float)row.sum);
        for (int64_t j = 0; j < count; j += EF_LANES)
            ef_store_up_to(y + j, EF_F32, count - j,
                           (ef_load_up_to(x + j, EF_F32, count - j) - row.maximum) - logarithm);
    } else {
        const float reciprocal = 1 / (float)row.sum;
        for (int64_t j = 0; j < count; j += EF_LANES) {
            ef_vector term = ef_load_up_to(x + j, EF_F32, count - j);
            if (!exponentiated) term = ef_exp_nonpositive(term - row.maximum);
            ef_store_up_to(y + j, EF_F32, count - j, term * reciprocal);
        }
    }
}

void ef_normalize_block(const ef_softmax_problem *problem, const ef_region *region, ef_block logits,
                        ef_block spare) {
    const ef_normalization *options = &problem->normalization;
    const int64_t count = region->columns;
    const bool writes = ef_present(problem->y) && count > 0, keeps = writes && !options->log;
    const ef_block y = ef_block_or(&problem->y, region, spare);
    for (int64_t first = 0; first < region->rows; first += GROUP) {
        const int64_t rows = ef_min(GROUP, region->rows - first);
        ef_summary summaries[GROUP];
        for (int64_t i = 0; i < rows; i++)
            summaries[i].maximum = find_maximum(ef_row_of(logits, first + i), count);
        for (int64_t i = 0; i < rows; i++)
            summaries[i].sum =
                sum_exponentials(ef_row_of(logits, first + i), count, summaries[i].maximum, keeps,
                                 ef_row_of(spare, first + i));
        for (int64_t i = 0; writes && i < rows; i++)
            write_row(options, summaries[i], ef_row_of(keeps ? spare : logits, first + i), true,
                      count, ef_row_of(y, first + i));
        for (int64_t i = 0; ef_present(options->lse) && i < rows; i++)
            write_lse(options, region->batch, region->row + first + i, summaries[i]);
    }
    if (writes) ef_commit_block(&problem->y, region, y);
}

static void whole_rows(const void *context, const ef_region *rows, ef_buffer *buffers) {
    const ef_softmax_problem *problem = context;
    const ef_block spare = ef_block_in(buffers, rows->columns);
    ef_block logits = spare;
    if (rows->columns > 0)
        logits = ef_view_block(&problem->x, rows, ef_block_in(buffers + 1, rows->columns));
    ef_normalize_block(problem, rows, logits, spare);
}

static ef_summary summarize(const void *context, const ef_region *segment, ef_buffer *buffers) {
    const ef_softmax_problem *problem = context;
    const ef_block x = ef_view_block(&problem->x, segment, ef_block_in(buffers, segment->columns));
    return ef_summarize_logits(x.data, segment->columns);
}

static void rewrite(const void *context, const ef_region *segment, ef_summary row,
                    ef_buffer *buffers) {
    const ef_softmax_problem *problem = context;
    if (segment->column == 0 && ef_present(problem->normalization.lse))
        write_lse(&problem->normalization, segment->batch, segment->row, row);
    if (!ef_present(problem->y)) return;
    const ef_block spare = ef_block_in(buffers, segment->columns);
    const ef_block x = ef_view_block(&problem->x, segment, spare);
    const ef_block y = ef_block_or(&problem->y, segment, spare);
    write_row(&problem->normalization, row, x.data, false, segment->columns, y.data);
    ef_commit_block(&problem->y, segment, y);
}

ef_row_job ef_softmax_job(const ef_softmax_problem *problem) {
    static const ef_row_operator kernels = {whole_rows, summarize, combine, rewrite};
    return (ef_row_job){&kernels, problem, problem->extents, ef_present(problem->y)};
}

void ef_cpu_softmax(ef_call *call, const ef_softmax_problem *problem) {
    ef_name_kernel(call, "softmax_" EF_ISA_NAME);
    const ef_row_job job = ef_softmax_job(problem);
    ef_run_rows(call, &job);
}
