/* Softmax, log-softmax and log-sum-exp of rows. */
#include "cpu/kernels/softmax.h"

#include "cpu/kernels/lookahead.h"
#include "cpu/vector/functions.h"

enum {
    RUN = 16 * EF_LANES, /* exponentials that are summed before they join the total */
    BUNDLE = 4,          /* rows that advance together, to hide each other's latency */
    GROUP = 16,          /* rows that finish a stage before any starts the next */
};

/* Rows on their way through the stages. */
typedef struct stages {
    ef_floats logits;
    ef_floats terms; /* padded, for exp(logit - maximum); null data if they are not wanted */
    int64_t rows, columns;
    ef_stream next_x, y; /* fetched behind the exponentials, which leave the memory idle */
    float maxima[GROUP], sums[GROUP];
} stages;

/* Ignores NaN, which the sums will show. */
EF_INLINE void find_maxima(int rows, stages *group, int64_t first) {
    const ef_floats x = ef_block_at(group->logits, first, 0);
    const int64_t columns = group->columns;
    ef_vector maxima[BUNDLE];
    EF_UNROLL for (int i = 0; i < BUNDLE; i++) maxima[i] = ef_splat(-INFINITY);
    int64_t j = 0;
    if (rows == 1) {
        while (j + (int64_t)BUNDLE * EF_LANES <= columns) {
            EF_UNROLL for (int i = 0; i < BUNDLE; i++, j += EF_LANES) {
                maxima[i] = ef_greater(ef_load(x.data + j, EF_F32), maxima[i]);
            }
        }
        EF_UNROLL for (int i = 1; i < BUNDLE; i++) maxima[0] = ef_greater(maxima[i], maxima[0]);
    }
    for (; j + EF_LANES <= columns; j += EF_LANES) {
        EF_UNROLL for (int i = 0; i < rows; i++) {
            maxima[i] = ef_greater(ef_load(ef_row_of(x, i) + j, EF_F32), maxima[i]);
        }
    }
    EF_UNROLL for (int i = 0; i < rows; i++) {
        if (j < columns) {
            const ef_vector rest = ef_load_part(ef_row_of(x, i) + j, EF_F32, (int)(columns - j));
            maxima[i] = ef_greater(ef_keep_up_to(rest, columns - j, -INFINITY), maxima[i]);
        }
        group->maxima[first + i] = ef_lane_maximum(maxima[i]);
    }
}

/* For finite maxima. */
EF_INLINE void sum_exponentials(int rows, stages *group, int64_t first) {
    const ef_floats x = group->logits, terms = group->terms;
    const ef_stream next_x = group->next_x, y = group->y;
    const int64_t columns = group->columns;
    ef_vector totals[BUNDLE];
    EF_UNROLL for (int i = 0; i < rows; i++) totals[i] = ef_zero();
    int64_t j = 0;
    while (j + EF_LANES <= columns) {
        ef_vector runs[BUNDLE];
        EF_UNROLL for (int i = 0; i < rows; i++) runs[i] = ef_zero();
        for (const int64_t end = ef_min(j + RUN, columns); j + EF_LANES <= end; j += EF_LANES) {
            EF_UNROLL for (int i = 0; i < rows; i++) {
                const int64_t row = first + i;
                ef_prefetch_at(next_x, row, j);
                ef_prefetch_at(y, row, j);
                const ef_vector term =
                    ef_exp_nonpositive(ef_load(ef_row_of(x, row) + j, EF_F32) - group->maxima[row]);
                if (terms.data) ef_store(ef_row_of(terms, row) + j, EF_F32, term);
                runs[i] += term;
            }
        }
        EF_UNROLL for (int i = 0; i < rows; i++) totals[i] += runs[i];
    }
    if (j < columns) {
        EF_UNROLL for (int i = 0; i < rows; i++) {
            const int64_t row = first + i;
            const ef_vector rest = ef_load_part(ef_row_of(x, row) + j, EF_F32, (int)(columns - j));
            const ef_vector term = ef_exp_nonpositive(
                ef_keep_up_to(rest - group->maxima[row], columns - j, -INFINITY));
            if (terms.data) ef_store(ef_row_of(terms, row) + j, EF_F32, term);
            totals[i] += term;
        }
    }
    EF_UNROLL for (int i = 0; i < rows; i++) group->sums[first + i] = ef_lane_sum(totals[i]);
}

/* Where the maximum is infinite: NaN if there is a NaN, or else exp(maximum). */
static float sum_degenerate(const float *x, int64_t count, float maximum) {
    int found = 0;
    for (int64_t j = 0; j < count; j++) found |= isnan(x[j]) != 0;
    if (found) return NAN;
    return maximum < 0 ? 0 : INFINITY;
}

/* Fills in the maxima, the sums and the terms. A row's bits do not depend on its neighbours. */
static void reduce(stages *group) {
    const int64_t rows = group->rows;
    int64_t i = 0;
    for (; i + BUNDLE <= rows; i += BUNDLE) find_maxima(BUNDLE, group, i);
    for (; i < rows; i++) find_maxima(1, group, i);

    int degenerate = 0;
    for (i = 0; i < rows; i++) degenerate |= isinf(group->maxima[i]) != 0;
    for (i = 0; !degenerate && i + BUNDLE <= rows; i += BUNDLE) sum_exponentials(BUNDLE, group, i);
    for (; i < rows; i++) {
        if (isinf(group->maxima[i]))
            group->sums[i] =
                sum_degenerate(ef_row_of(group->logits, i), group->columns, group->maxima[i]);
        else
            sum_exponentials(1, group, i);
    }
}

static ef_summary summary_of(const stages *group, int64_t row) {
    return (ef_summary){group->sums[row], group->maxima[row]};
}

void ef_summarize_block(const ef_region *region, ef_floats logits, ef_summary *summaries,
                        int64_t stride) {
    stages group = {
        .columns = region->columns, .next_x = ef_idle_stream(region), .y = ef_idle_stream(region)};
    for (int64_t first = 0; first < region->rows; first += GROUP) {
        group.logits = ef_block_at(logits, first, 0);
        group.rows = ef_min(GROUP, region->rows - first);
        reduce(&group);
        for (int64_t i = 0; i < group.rows; i++)
            summaries[(first + i) * stride] = summary_of(&group, i);
    }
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
    if (ef_present(options->lse)) *(float *)ef_element(&options->lse, batch, row, 0) = lse;
    if (ef_present(options->lse_remainder))
        *(float *)ef_element(&options->lse_remainder, batch, row, 0) =
            isfinite(lse) ? (float)(((double)summary.maximum - lse) + logarithm) : 0;
}

static void fill_degenerate(const ef_normalization *options, float sum, int64_t count, float *y) {
    float value = NAN;
    if (sum == 0 && options->zero_masked_rows) value = options->log ? -INFINITY : 0;
    for (int64_t j = 0; j < count; j += EF_LANES)
        ef_store_up_to(y + j, EF_F32, count - j, ef_splat(value));
}

/* How y comes from a row x: of logits, or for SCALED of their exp(logit - maximum). */
typedef enum form { SCALED, EXPONENTIATED, LOGARITHMIC } form;

EF_INLINE ef_vector normalized(form how, ef_vector x, float maximum, float constant) {
    if (how == LOGARITHMIC) return (x - maximum) - constant;
    return (how == SCALED ? x : ef_exp_nonpositive(x - maximum)) * constant;
}

EF_INLINE void write_row(form how, const ef_normalization *options, float maximum, float sum,
                         const float *x, int64_t count, float *y) {
    if (!(sum > 0 && sum < INFINITY)) {
        fill_degenerate(options, sum, count, y);
        return;
    }
    const float constant = how == LOGARITHMIC ? logf(sum) : 1 / sum;
    int64_t j = 0;
    for (; j + EF_LANES <= count; j += EF_LANES)
        ef_store(y + j, EF_F32, normalized(how, ef_load(x + j, EF_F32), maximum, constant));
    if (j < count)
        ef_store_part(
            y + j, EF_F32, (int)(count - j),
            normalized(how, ef_load_part(x + j, EF_F32, (int)(count - j)), maximum, constant));
}

void ef_normalize_block(const ef_softmax_problem *problem, const ef_region *region,
                        ef_floats logits, ef_floats spare) {
    const ef_normalization *options = &problem->normalization;
    const int64_t count = region->columns;
    const bool writes = ef_present(problem->y) && count > 0;
    const ef_floats y = ef_block_or(&problem->y, region, spare);
    stages group = {.columns = count};
    for (int64_t first = 0; first < region->rows; first += GROUP) {
        group.logits = ef_block_at(logits, first, 0);
        if (writes && !options->log) group.terms = ef_block_at(spare, first, 0);
        group.rows = ef_min(GROUP, region->rows - first);
        group.next_x = ef_stream_of(&problem->x, region, region->rows + first, 0);
        group.y = ef_stream_of(&problem->y, region, first, 0);
        reduce(&group);
        for (int64_t i = 0; writes && options->log && i < group.rows; i++)
            write_row(LOGARITHMIC, options, group.maxima[i], group.sums[i],
                      ef_row_of(group.logits, i), count, ef_row_of(y, first + i));
        for (int64_t i = 0; group.terms.data && i < group.rows; i++)
            write_row(SCALED, options, group.maxima[i], group.sums[i], ef_row_of(group.terms, i),
                      count, ef_row_of(y, first + i));
        for (int64_t i = 0; ef_present(options->lse) && i < group.rows; i++)
            write_lse(options, region->batch, region->row + first + i, summary_of(&group, i));
    }
    if (writes) ef_commit_block(&problem->y, region, y);
}

static void whole_rows(const void *context, const ef_region *rows, ef_buffer *buffers) {
    const ef_softmax_problem *problem = context;
    const ef_floats spare = ef_block_in(buffers, rows->columns);
    ef_floats logits = spare;
    if (rows->columns > 0)
        logits = ef_view_block(&problem->x, rows, ef_block_in(buffers + 1, rows->columns));
    ef_normalize_block(problem, rows, logits, spare);
}

static ef_summary summarize(const void *context, const ef_region *segment, ef_buffer *buffers) {
    const ef_softmax_problem *problem = context;
    const int64_t count = segment->columns;
    stages group = {.logits = ef_view_block(&problem->x, segment, ef_block_in(buffers, count)),
                    .rows = 1,
                    .columns = count,
                    .next_x = ef_stream_of(&problem->x, segment, 0, count),
                    .y = ef_idle_stream(segment)};
    reduce(&group);
    return summary_of(&group, 0);
}

static void rewrite(const void *context, const ef_region *segment, ef_summary row,
                    ef_buffer *buffers) {
    const ef_softmax_problem *problem = context;
    if (segment->column == 0 && ef_present(problem->normalization.lse))
        write_lse(&problem->normalization, segment->batch, segment->row, row);
    if (!ef_present(problem->y)) return;
    const ef_floats spare = ef_block_in(buffers, segment->columns);
    const ef_floats x = ef_view_block(&problem->x, segment, spare);
    const ef_floats y = ef_block_or(&problem->y, segment, spare);
    const ef_normalization *options = &problem->normalization;
    if (options->log)
        write_row(LOGARITHMIC, options, row.maximum, (float)row.sum, x.data, segment->columns,
                  y.data);
    else
        write_row(EXPONENTIATED, options, row.maximum, (float)row.sum, x.data, segment->columns,
                  y.data);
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
