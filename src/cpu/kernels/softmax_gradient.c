/* The gradient of softmax, log-softmax and log-sum-exp; core/problem.h has the formulas. */
#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/rows.h"
#include "cpu/vector/functions.h"

enum { RUN = 16 * EF_LANES }; /* terms that are summed before they join the total */

/* 0 for an absent operand. */
static float row_value(const ef_matrix *matrix, const ef_region *region, int64_t row) {
    if (!ef_present(*matrix)) return 0;
    return *(const float *)ef_element(matrix, region->batch, region->row + row, 0);
}

static ef_floats view_probabilities(const ef_softmax_gradient *problem, const ef_region *region,
                                    ef_floats spare) {
    if (!ef_present(problem->lse) && !problem->log)
        return ef_view_block(&problem->source, region, spare);
    const int64_t count = region->columns;
    const ef_floats source = ef_block_or(&problem->source, region, spare);
    if (!ef_is_block(&problem->source)) ef_read_block(&problem->source, region, spare);
    for (int64_t i = 0; i < region->rows; i++) {
        const float lse = row_value(&problem->lse, region, i);
        const float remainder = row_value(&problem->lse_remainder, region, i);
        const float *x = ef_row_of(source, i);
        float *p = ef_row_of(spare, i);
        for (int64_t j = 0; j < count; j += EF_LANES)
            ef_store(p + j, EF_F32,
                     isinf(lse)
                         ? ef_splat(lse < 0 ? 0 : NAN)
                         : ef_exp((ef_load_up_to(x + j, EF_F32, count - j) - lse) - remainder));
    }
    return spare;
}

/* The sum of dy, times p unless that is null. */
EF_INLINE float sum_row(const float *p, const float *dy, int64_t count) {
    ef_vector total = ef_zero();
    for (int64_t j = 0; j < count;) {
        ef_vector run = ef_zero();
        for (const int64_t end = ef_min(j + RUN, count); j < end; j += EF_LANES) {
            const ef_vector term = ef_load_up_to(dy + j, EF_F32, count - j);
            run += p ? term * ef_load_up_to(p + j, EF_F32, count - j) : term;
        }
        total += run;
    }
    return ef_lane_sum(total);
}

EF_INLINE void write_row(bool log, const float *p, const float *dy, float shift, int64_t count,
                         float *dx) {
    for (int64_t j = 0; j < count; j += EF_LANES) {
        const ef_vector probability = ef_load_up_to(p + j, EF_F32, count - j);
        const ef_vector upstream = ef_load_up_to(dy + j, EF_F32, count - j);
        ef_store_up_to(dx + j, EF_F32, count - j,
                       log ? ef_fma(probability, ef_splat(-shift), upstream)
                           : probability * (upstream - shift));
    }
}

/* Writes dx for whole rows, or for a segment of a row whose sum is given. */
static void differentiate(const ef_softmax_gradient *problem, const ef_region *region,
                          const double *sum, ef_buffer *buffers) {
    const int64_t count = region->columns;
    const ef_floats first = ef_block_in(buffers, count), second = ef_block_in(buffers + 1, count);
    const ef_floats p = view_probabilities(problem, region, first);
    const ef_floats dy = ef_block_or(&problem->dy, region, second);
    if (!ef_is_block(&problem->dy)) ef_read_block(&problem->dy, region, second);
    const ef_floats dx = problem->add ? second : ef_block_or(&problem->dx, region, second);
    for (int64_t i = 0; i < region->rows; i++) {
        const float *p_row = ef_row_of(p, i), *dy_row = ef_row_of(dy, i);
        const double total = sum ? *sum : sum_row(problem->log ? NULL : p_row, dy_row, count);
        const float shift = (float)(total - row_value(&problem->dlse, region, i));
        write_row(problem->log, p_row, dy_row, shift, count, ef_row_of(dx, i));
    }
    if (!problem->add) {
        ef_commit_block(&problem->dx, region, dx);
        return;
    }
    const ef_epilogue addition = {.scale = 1,
                                  .y = problem->dx,
                                  .step_count = 1,
                                  .steps = {{.operand = problem->dx, .kind = EF_STEP_ADD}}};
    ef_finish_block(&addition, region, dx);
}

static void whole_rows(const void *problem, const ef_region *rows, ef_buffer *buffers) {
    differentiate(problem, rows, NULL, buffers);
}

static ef_summary summarize(const void *context, const ef_region *segment, ef_buffer *buffers) {
    const ef_softmax_gradient *problem = context;
    const int64_t count = segment->columns;
    const ef_floats dy = ef_view_block(&problem->dy, segment, ef_block_in(buffers + 1, count));
    const float *p = NULL;
    if (!problem->log) p = view_probabilities(problem, segment, ef_block_in(buffers, count)).data;
    return (ef_summary){.sum = sum_row(p, dy.data, count)};
}

static ef_summary combine(ef_summary left, ef_summary right) {
    return (ef_summary){.sum = left.sum + right.sum};
}

static void rewrite(const void *problem, const ef_region *segment, ef_summary row,
                    ef_buffer *buffers) {
    differentiate(problem, segment, &row.sum, buffers);
}

void ef_cpu_softmax_gradient(ef_call *call, const ef_softmax_gradient *problem) {
    static const ef_row_operator kernels = {whole_rows, summarize, combine, rewrite};
    ef_name_kernel(call, "softmax_gradient_" EF_ISA_NAME);
    ef_run_rows(call, &(ef_row_job){&kernels, problem, problem->extents, true});
}
