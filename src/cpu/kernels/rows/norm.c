/* The norms with their residual and dropout, forward and backward; see backend/norm.h. */
#include "cpu/kernels/rows/normalize.h"
#include "cpu/kernels/rows/scoring.h"

/* (x + vector) * scale + addend. */
typedef struct affine {
    ef_floats x;
    const ef_real *vector;
    ef_real scale;
    ef_floats addend;
    ef_stream fetched;
} affine;

static affine scaled(const ef_band *band, ef_floats x, ef_real scale) {
    return (affine){x, band->zeros.data, scale, band->zeros, ef_idle_stream(band)};
}

EF_INLINE ef_vector affine_at(const void *operands, ef_spot at) {
    const affine *in = operands;
    ef_fetch(in->fetched, at);
    return ef_fma(ef_vector_at(in->x, at) + ef_load(in->vector + at.j), ef_splat(in->scale),
                  ef_vector_at(in->addend, at));
}

static void write_affine(const ef_band *band, affine in, ef_target to) {
    EF_WITH_DTYPE(ef_store_rows, to.dtype, false, band->tile.region, affine_at, &in, to);
}

/* Zeroes what dropout does not keep. The mask is drawn into `spare`. */
static void drop(const ef_band *band, const ef_dropout *dropout, ef_floats values,
                 ef_floats spare) {
    enum { DRAW_COLUMNS = 4 };
    const ef_region *region = &band->tile.region;
    const uint64_t stream = ef_matrix_stream(dropout);
    const int64_t columns = region->columns, draws = ef_divide_up(columns, DRAW_COLUMNS);
    const uint32_t threshold = dropout->threshold;
    uint8_t *keeps = (uint8_t *)spare.data;
    /* A row's draws follow those of the row before. */
    for (int64_t i = 0, count = region->rows * draws, row = region->row; i < count; i++) {
        const uint64_t draw = ef_matrix_draw(stream, columns, row, DRAW_COLUMNS * i);
        EF_UNROLL for (int j = 0; j < DRAW_COLUMNS; j++) {
            keeps[DRAW_COLUMNS * i + j] = ef_matrix_keeps(draw, j, threshold);
        }
    }
    const ef_matrix mask = {(char *)keeps, 0, DRAW_COLUMNS * draws, 1, EF_BOOL};
    ef_mask_block(&mask, &(ef_region){.rows = region->rows, .columns = columns}, 0, values);
}

static ef_stream next_of(const ef_band *band, const ef_matrix *matrix) {
    return ef_stream_of(matrix, &band->tile.next);
}

/* `first` and `second` are the inputs that the matrix may replace. */
static ef_norm_output output_to(const ef_band *band, const ef_matrix *matrix, int64_t rows,
                                const ef_matrix *first, const ef_matrix *second) {
    const ef_region *region = &band->tile.region;
    ef_norm_output output = ef_plain_output(band, ef_matrix_target(matrix, region));
    output.uncached = ef_outgrows_caches(matrix, rows * region->columns, region) &&
                      matrix->data != first->data && matrix->data != second->data;
    return output;
}

/* ---- Forward --------------------------------------------------------------------------------- */

enum { SUM_BLOCK, RESIDUAL_BLOCK, MASK_BLOCK, FORWARD_BLOCKS };

/* Stores the sum if that is wanted, and returns its rounded values. */
static ef_floats form_sum(const ef_norm_problem *problem, const ef_band *band, ef_floats residual) {
    const ef_floats own = band->blocks[SUM_BLOCK];
    const ef_matrix *sum = &problem->sum;
    const double scale = problem->dropout.scale * (problem->residual_after ? 1 : problem->scale);
    affine terms = scaled(band, ef_view_band(band, &problem->x, SUM_BLOCK), (ef_real)scale);
    terms.vector = band->vectors[EF_NORM_X_BIAS];
    if (problem->dropout.state.dtype) {
        write_affine(band, terms, ef_block_target(own));
        drop(band, &problem->dropout, own, band->blocks[MASK_BLOCK]);
        terms = scaled(band, own, 1);
    }
    if (!problem->residual_after) terms.addend = residual;
    if (ef_present(*sum)) {
        terms.fetched = next_of(band, sum);
        write_affine(band, terms, ef_matrix_target(sum, &band->tile.region));
        return ef_present(problem->y) ? ef_view_band(band, sum, SUM_BLOCK) : own;
    }
    if (terms.vector == band->zeros.data && terms.scale == 1 &&
        terms.addend.data == band->zeros.data)
        return terms.x;
    write_affine(band, terms, ef_block_target(own));
    return own;
}

static void normalize(const void *context, const ef_band *band) {
    const ef_norm_problem *problem = context;
    const ef_floats residual = ef_view_band(band, &problem->residual, RESIDUAL_BLOCK);
    const ef_floats s = form_sum(problem, band, residual);
    if (!ef_present(problem->y)) return;
    ef_norm_output y = output_to(band, &problem->y, problem->rows, &problem->x, &problem->residual);
    y.fetched[0] = next_of(band, &problem->residual);
    if (!y.uncached) y.fetched[1] = next_of(band, &problem->y);
    if (problem->residual_after) {
        y.scale = (ef_real)problem->scale;
        y.addend = residual;
    }
    const ef_norm_input in = {&problem->rule, s,
                              .fetched = {next_of(band, &problem->x), ef_idle_stream(band)}};
    ef_norm_statistics rows;
    ef_find_statistics(band, &in, &rows);
    ef_write_norm(band, &in, &rows, &y);
}

void ef_cpu_norm(ef_call *call, const ef_norm_problem *problem) {
    ef_name_kernel(call, "norm_" EF_ISA_NAME);
    ef_band_job job = {normalize,
                       problem,
                       {1, problem->rows, problem->columns},
                       FORWARD_BLOCKS,
                       .vectors[EF_NORM_X_BIAS] = problem->x_bias};
    ef_add_norm_vectors(&job, &problem->rule);
    ef_run_whole_rows(call, &job);
}

/* ---- Backward -------------------------------------------------------------------------------- */

enum { DY_BLOCK = SUM_BLOCK + 1, TOTAL_BLOCK, SPARE_BLOCK };

static void deposit(const ef_band *band, const ef_matrix *gradient, bool add, ef_floats values,
                    ef_real scale) {
    if (!ef_present(*gradient)) return;
    affine terms = scaled(band, values, scale);
    if (add) terms.addend = ef_view_band(band, gradient, SPARE_BLOCK);
    terms.fetched = next_of(band, gradient);
    write_affine(band, terms, ef_matrix_target(gradient, &band->tile.region));
}

/* From the total, which is in its block, to dresidual, dx and the sums for dx_bias. */
static void share_total(const ef_norm_gradient *problem, const ef_band *band, ef_floats dy) {
    const ef_floats total = band->blocks[TOTAL_BLOCK];
    const ef_region *region = &band->tile.region;
    const ef_real scale =
        (ef_real)(problem->dropout.scale * (problem->residual_after ? 1 : problem->scale));
    deposit(band, &problem->dresidual, problem->add_dresidual, problem->residual_after ? dy : total,
            1);
    if (problem->dropout.state.dtype)
        drop(band, &problem->dropout, total, band->blocks[SPARE_BLOCK]);
    deposit(band, &problem->dx, problem->add_dx, total, scale);
    ef_real *sums = band->sums[EF_NORM_X_BIAS];
    for (int64_t i = 0; sums && i < region->rows; i++)
        for (int64_t j = 0; j < region->columns; j += EF_LANES)
            ef_store(sums + j,
                     ef_load(sums + j) +
                         ef_load_up_to(ef_row_of(total, i) + j, region->columns - j) * scale);
}

/* Whether the total is dx as it is, and nothing else. */
static bool is_all_dx(const ef_norm_gradient *problem) {
    return ef_present(problem->dx) && !problem->add_dx && !ef_present(problem->dresidual) &&
           !problem->dx_bias && !problem->dropout.state.dtype &&
           (problem->residual_after || problem->scale == 1);
}

static void differentiate(const void *context, const ef_band *band) {
    const ef_norm_gradient *problem = context;
    const ef_target own = ef_block_target(band->blocks[TOTAL_BLOCK]);
    const ef_floats dy = ef_view_band(band, &problem->dy, DY_BLOCK);
    const ef_floats dsum = ef_view_band(band, &problem->dsum, TOTAL_BLOCK);
    if (!ef_present(problem->dy)) {
        write_affine(band, scaled(band, dsum, 1), own);
        share_total(problem, band, dy);
        return;
    }

    const bool direct = is_all_dx(problem);
    ef_norm_output total =
        direct ? output_to(band, &problem->dx, problem->rows, &problem->dy, &problem->dsum)
               : ef_plain_output(band, own);
    total.addend = dsum;
    total.fetched[0] = next_of(band, &problem->sum);
    total.fetched[1] = next_of(band, &problem->dy);
    if (problem->residual_after) total.scale = (ef_real)problem->scale;
    const ef_stream lines =
        total.uncached ? ef_idle_stream(band) : ef_stream_of(&problem->dx, &band->tile.region);
    const ef_norm_input in = {&problem->rule,
                              ef_view_band(band, &problem->sum, SUM_BLOCK),
                              dy,
                              {next_of(band, &problem->dsum), lines}};
    ef_norm_statistics rows;
    ef_find_statistics(band, &in, &rows);
    ef_write_norm_gradient(band, &in, &rows, &total);
    if (!direct) share_total(problem, band, dy);
    if (!ef_present(problem->y)) return;
    ef_norm_output y = output_to(band, &problem->y, problem->rows, &problem->dy, &problem->dsum);
    if (!y.uncached) y.fetched[0] = next_of(band, &problem->y);
    ef_write_norm(band, &in, &rows, &y);
}

void ef_cpu_norm_gradient(ef_call *call, const ef_norm_gradient *problem) {
    ef_name_kernel(call, "norm_gradient_" EF_ISA_NAME);
    ef_band_job job = {differentiate,
                       problem,
                       {1, problem->rows, problem->columns},
                       EF_BAND_BLOCKS,
                       .sums = {problem->sums.dweight, problem->sums.dbias, problem->dx_bias}};
    ef_add_norm_vectors(&job, &problem->rule);
    ef_run_whole_rows(call, &job);
}
