/* The norms with their residual and dropout, forward and backward; see backend/norm.h. */
#include "cpu/kernels/rows/normalize.h"
#include "cpu/kernels/rows/scoring.h"

enum { SUM_BLOCK, MASK_BLOCK }; /* backward, the sum's gradient is in its block */

static int count_blocks(const ef_dropout *dropout) { return dropout->state.dtype ? 2 : 1; }

static int64_t size_of(ef_matrix matrix) {
    return ef_present(matrix) ? ef_element_size(matrix.dtype) : 0;
}

static ef_rows rows_of(const ef_matrix *matrix) {
    if (!ef_present(*matrix)) return (ef_rows){0};
    return (ef_rows){matrix->data,
                     {.row = matrix->row_stride * ef_element_size(matrix->dtype)},
                     .dtype = matrix->dtype};
}

/* `first` and `second` are the inputs that the matrix may replace. */
static ef_rows target_of(const ef_band *band, const ef_matrix *matrix, int64_t rows,
                         const ef_matrix *first, const ef_matrix *second) {
    const ef_region row = {.columns = band->extents.columns};
    ef_rows target = rows_of(matrix);
    target.uncached = ef_outgrows_caches(matrix, rows * row.columns, &row) &&
                      matrix->data != first->data && matrix->data != second->data;
    return target;
}

/* A pass whose results are x + vector. It is skipped if it has no target. */
typedef struct affine {
    ef_rows x;
    const ef_real *vector; /* optional */
    ef_norm_output to;
} affine;

EF_INLINE void write_affine_stretch(void *operands, ef_stretch at) {
    const affine *pass = operands;
    ef_vector x[EF_BUNDLE];
    ef_read_stretch(&pass->x, at, x);
    if (pass->vector)
        EF_EACH_VECTOR (k, at) x[k] += ef_columns_at(pass->vector, at, k);
    ef_put_results(&pass->to, at, x);
}

static void write_affine(const ef_band *band, const affine *pass) {
    if (!pass->to.target.data) return;
    affine own = {ef_in_band(band, &pass->x), pass->vector, ef_output_in_band(band, &pass->to)};
    ef_walk_rows(write_affine_stretch, &own, band->extents, EF_BUNDLE,
                 ef_is_real_pass(&pass->x, &pass->to));
}

static ef_floats sum_block(const ef_band *band) {
    const ef_rows *block = &band->blocks[SUM_BLOCK];
    return ef_block_of_lines((ef_lines){block->data, block->strides.row});
}

/* Zeroes what dropout does not keep of the sum's block. */
static void drop(const ef_band *band, const ef_dropout *dropout) {
    enum { DRAW_COLUMNS = 4 };
    const ef_region region = {.rows = band->extents.rows, .columns = band->extents.columns};
    const uint64_t stream = ef_matrix_stream(dropout);
    const int64_t columns = region.columns, draws = ef_divide_up(columns, DRAW_COLUMNS);
    const uint32_t threshold = dropout->threshold;
    uint8_t *keeps = (uint8_t *)band->blocks[MASK_BLOCK].data;
    /* A row's draws follow those of the row before. */
    for (int64_t i = 0, count = region.rows * draws, row = band->corner.row; i < count; i++) {
        const uint64_t draw = ef_matrix_draw(stream, columns, row, DRAW_COLUMNS * i);
        EF_UNROLL for (int j = 0; j < DRAW_COLUMNS; j++) {
            keeps[DRAW_COLUMNS * i + j] = ef_matrix_keeps(draw, j, threshold);
        }
    }
    const ef_matrix mask = {(char *)keeps, 0, DRAW_COLUMNS * draws, 1, EF_BOOL};
    ef_mask_block(&mask, &region, 0, sum_block(band));
}

/* ---- Forward --------------------------------------------------------------------------------- */

/* The passes that form the sum: before dropout, after it, and to store it past the caches. */
typedef struct sum_passes {
    affine before, after, store;
} sum_passes;

/* Returns where the sum's rounded values will be. */
static ef_rows plan_sum(const ef_norm_problem *problem, const ef_band *band, sum_passes *passes) {
    const double scale = problem->dropout.scale * (problem->residual_after ? 1 : problem->scale);
    const ef_rows own = band->blocks[SUM_BLOCK], residual = rows_of(&problem->residual);
    const ef_rows sum =
        target_of(band, &problem->sum, problem->rows, &problem->x, &problem->residual);
    affine *after = &passes->after;
    *after = (affine){rows_of(&problem->x), band->vectors[EF_NORM_X_BIAS],
                      .to = {own, .scale = (ef_real)scale}};
    passes->store.to.target.data = NULL;
    if (problem->dropout.state.dtype) {
        passes->before = *after;
        *after = (affine){own, .to = {own, .scale = 1}};
    }
    ef_norm_output *to = &after->to;
    if (!problem->residual_after) to->addend = residual;
    if (sum.uncached) {
        to->ahead[0] = ef_half_ahead(band, residual, 0);
        passes->store = (affine){own, .to = {sum, 1, .ahead = {ef_half_ahead(band, residual, 1)}}};
        return own;
    }
    if (!sum.data && !after->vector && to->scale == 1 && !to->addend.data) {
        to->target.data = NULL;
        return after->x;
    }
    if (sum.data) to->target = sum;
    to->ahead[0] = ef_all_ahead(residual);
    to->ahead[1] = ef_all_ahead(sum);
    return to->target;
}

static void normalize(const void *context, ef_band *band) {
    const ef_norm_problem *problem = context;
    sum_passes sum;
    ef_norm_statistics rows;
    ef_norm_input in = ef_norm_input_of(band, &problem->rule, plan_sum(problem, band, &sum), &rows);
    ef_norm_output y = {
        target_of(band, &problem->y, problem->rows, &problem->x, &problem->residual), .scale = 1};
    if (problem->residual_after) {
        y.scale = (ef_real)problem->scale;
        y.addend = rows_of(&problem->residual);
    }
    ef_share_ahead(band, rows_of(&problem->x), 0, &in, &y);
    ef_share_ahead(band, y.target, 1, &in, &y);

    while (ef_next_band(band)) {
        if (problem->dropout.state.dtype) {
            write_affine(band, &sum.before);
            drop(band, &problem->dropout);
        }
        write_affine(band, &sum.after);
        write_affine(band, &sum.store);
        if (!y.target.data) continue;
        ef_find_statistics(band, &in);
        ef_write_norm(band, &in, &y);
    }
}

void ef_cpu_norm(ef_call *call, const ef_norm_problem *problem) {
    ef_name_kernel(call, "norm_" EF_ISA_NAME);
    ef_band_job job = {normalize,
                       problem,
                       1,
                       {1, problem->rows, problem->columns},
                       size_of(problem->x) + size_of(problem->residual) + size_of(problem->sum) +
                           size_of(problem->y),
                       count_blocks(&problem->dropout),
                       .vectors[EF_NORM_X_BIAS] = problem->x_bias};
    ef_add_norm_vectors(&job, &problem->rule);
    ef_run_whole_rows(call, &job);
}

/* ---- Backward -------------------------------------------------------------------------------- */

static affine deposit(const ef_matrix *gradient, bool add, ef_rows values, ef_real scale) {
    const ef_rows target = rows_of(gradient);
    return (affine){values,
                    .to = {target, scale, add ? target : (ef_rows){0}, {ef_all_ahead(target)}}};
}

/* That of dx over the total, where dropout keeps it. */
static double branch_scale(const ef_norm_gradient *problem) {
    return problem->dropout.scale * (problem->residual_after ? 1 : problem->scale);
}

/* The passes for a total that waits in the sum's block. */
typedef struct total_passes {
    affine only_dsum, dresidual, dx;
} total_passes;

static void plan_total(const ef_norm_gradient *problem, const ef_band *band, total_passes *passes) {
    const ef_rows own = band->blocks[SUM_BLOCK];
    passes->only_dsum = (affine){rows_of(&problem->dsum), .to = {own, .scale = 1}};
    passes->dresidual = deposit(&problem->dresidual, problem->add_dresidual,
                                problem->residual_after ? rows_of(&problem->dy) : own, 1);
    passes->dx = deposit(&problem->dx, problem->add_dx, own, (ef_real)branch_scale(problem));
}

/* From there to dresidual, dx and the sums for dx_bias. */
static void share_total(const ef_norm_gradient *problem, const ef_band *band,
                        const total_passes *passes) {
    const int64_t columns = band->extents.columns;
    write_affine(band, &passes->dresidual);
    if (problem->dropout.state.dtype) drop(band, &problem->dropout);
    write_affine(band, &passes->dx);
    ef_real *sums = band->sums[EF_NORM_X_BIAS];
    for (int64_t i = 0; sums && i < band->extents.rows; i++)
        for (int64_t j = 0; j < columns; j += EF_LANES)
            ef_store(sums + j, ef_load(sums + j) +
                                   ef_load_up_to(ef_row_of(sum_block(band), i) + j, columns - j));
}

/* Whether the total is dx as it is, and nothing else. */
static bool is_all_dx(const ef_norm_gradient *problem) {
    return ef_present(problem->dx) && !problem->add_dx && !ef_present(problem->dresidual) &&
           !problem->dx_bias && !problem->dropout.state.dtype &&
           (problem->residual_after || problem->scale == 1);
}

/* The second pass is the longer, and so prefetches more. But over rows that overflow the
 * first-level cache, it was measured to be faster if the two passes share evenly. */
static void deal_ahead(const ef_band *band, ef_norm_input *in, ef_norm_output *total) {
    const bool evenly = total->target.uncached && band->extents.columns >= EF_BUFFER_FLOATS;
    const ef_rows dsum = total->addend;
    in->ahead[0] = ef_all_ahead(in->s);
    total->ahead[0] = ef_all_ahead(in->dy);
    if (evenly && dsum.data) {
        ef_share_ahead(band, dsum, 1, in, total);
    } else if (evenly) {
        ef_share_ahead(band, in->s, 0, in, total);
        ef_share_ahead(band, in->dy, 1, in, total);
    } else {
        total->ahead[1] = ef_all_ahead(dsum.data ? dsum : total->target);
        if (dsum.data) in->ahead[1] = ef_all_ahead(total->target);
    }
}

static void differentiate(const void *context, ef_band *band) {
    const ef_norm_gradient *problem = context;
    const ef_rows own = band->blocks[SUM_BLOCK], dy = rows_of(&problem->dy),
                  dsum = rows_of(&problem->dsum);
    const bool direct = dy.data && is_all_dx(problem);
    ef_norm_output total = {
        direct ? target_of(band, &problem->dx, problem->rows, &problem->dy, &problem->dsum) : own,
        problem->residual_after ? (ef_real)problem->scale : 1, .addend = dsum};
    ef_norm_statistics rows;
    ef_norm_input in = ef_norm_input_of(band, &problem->rule, rows_of(&problem->sum), &rows);
    in.dy = dy;
    deal_ahead(band, &in, &total);
    total_passes rest;
    if (!direct) plan_total(problem, band, &rest);
    ef_norm_output y = {target_of(band, &problem->y, problem->rows, &problem->dy, &problem->dsum),
                        .scale = 1};
    y.ahead[0] = ef_all_ahead(y.target);

    while (ef_next_band(band)) {
        if (dy.data) {
            ef_find_statistics(band, &in);
            ef_write_norm_gradient(band, &in, &total);
        } else {
            write_affine(band, &rest.only_dsum);
        }
        if (!direct) share_total(problem, band, &rest);
        if (y.target.data) ef_write_norm(band, &in, &y);
    }
}

void ef_cpu_norm_gradient(ef_call *call, const ef_norm_gradient *problem) {
    ef_name_kernel(call, "norm_gradient_" EF_ISA_NAME);
    const double scale = problem->residual_after ? problem->scale : 1;
    /* A dx that goes past the caches leaves room for longer bands, which pays with narrow vectors
     * alone. Its alignment is ignored here, since the bands decide the order of the sums. */
    const bool leaves_room = EF_LANES <= 8 && ef_is_block(&problem->dx) &&
                             ef_times(problem->rows, problem->columns) >= EF_UNCACHED_ELEMENTS &&
                             problem->columns * sizeof(ef_real) % EF_CACHE_LINE == 0;
    ef_band_job job = {differentiate,
                       problem,
                       1,
                       {1, problem->rows, problem->columns},
                       size_of(problem->sum) + size_of(problem->dy) + size_of(problem->dsum) +
                           (leaves_room ? 0 : size_of(problem->dx)) + size_of(problem->dresidual) +
                           size_of(problem->y),
                       count_blocks(&problem->dropout),
                       .sums = {problem->sums.dweight, problem->sums.dbias, problem->dx_bias},
                       .sum_scales = {scale, scale, branch_scale(problem)}};
    ef_add_norm_vectors(&job, &problem->rule);
    ef_run_whole_rows(call, &job);
}
