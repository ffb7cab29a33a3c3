#include "cuda/attention/frame.h"

#include <float.h>

#include "cuda/primitives.h"
#include "cuda/runtime/launch.h"

extern ef_cuda_image ef_image_attention_helpers;

#define HELPER(kernel)                                                                             \
    { .image = &ef_image_attention_helpers, .name = "attention_" #kernel }

static ef_cuda_kernel copy_kernel = HELPER(copy), merge_kernel = HELPER(merge),
                      prepare_kernel = HELPER(prepare), finish_kernel = HELPER(finish);

static void launch_helper(ef_call *call, ef_cuda_kernel *kernel, int64_t threads,
                          const void *parameters) {
    const int64_t blocks = ef_divide_up(threads, EF_ATTENTION_HELPER_THREADS);
    ef_cuda_launch(call, kernel, (ef_cuda_grid){blocks, EF_ATTENTION_HELPER_THREADS, .pdl = true},
                   parameters);
}

/* ---- What the main loops take ---------------------------------------------------------------- */

int ef_padded_head_dim(const ef_call *call, const ef_attention_problem *problem) {
    const ef_dtype dtype = problem->q.dtype;
    if (dtype == EF_F64 || problem->k.dtype != dtype || problem->v.dtype != dtype) return 0;
    /* Positions and work tiles are counted in 32 bits. */
    const int64_t longest = ef_max(problem->queries, problem->keys);
    const int64_t starts = problem->query_starts.dtype ? problem->sequences : 0;
    const int64_t matrices = ef_times(problem->batch, problem->heads);
    if (ef_times(matrices, longest + starts + 2) >= EF_ATTENTION_MAX_LENGTH) return 0;
    /* Nothing else has fitted max_workspace, so the general path gets the last try. */
    if (call->block_bytes == 0) return 0;

    for (int padded = 64; padded <= (dtype == EF_F32 ? 128 : 512); padded *= 2)
        if (padded >= ef_max(problem->head_dim, problem->value_head_dim)) return padded;
    return 0;
}

static bool is_ordinary(double scale) { return scale >= FLT_MIN && scale <= FLT_MAX / 2; }

bool ef_modifies_scores(const ef_attention_problem *problem) {
    return problem->bias.dtype || problem->softcap != 0 || !is_ordinary(problem->scale);
}

bool ef_needs_full_attention(const ef_attention_problem *problem) {
    return ef_modifies_scores(problem) || problem->mask.dtype || problem->dropout_state.dtype;
}

/* ---- Operands -------------------------------------------------------------------------------- */

static int64_t count_pieces(ef_heads_shape shape) {
    return ef_count_rows(shape) * ef_divide_up(shape.columns, 8);
}

static void copy(ef_call *call, ef_heads_shape shape, ef_heads source, ef_heads target) {
    launch_helper(call, &copy_kernel, count_pieces(shape),
                  &(ef_attention_copy){shape, source, target, 1, false});
}

/* Whether every row is dense, of this dtype, and starts on 16 bytes. */
static bool is_aligned(ef_heads tensor, int64_t columns, ef_dtype dtype) {
    const int64_t strides = tensor.batch_stride | tensor.head_stride | tensor.row_stride;
    return tensor.dtype == dtype && (tensor.column_stride == 1 || columns == 1) &&
           (uintptr_t)tensor.data % 16 == 0 && strides % (dtype == EF_BOOL ? 16 : 8) == 0;
}

/* For the TMA, its strides must also lie between 0 and 2^40 bytes. */
static bool is_addressable(ef_heads tensor, int64_t columns, ef_dtype dtype,
                           ef_attention_loader loader) {
    const bool ends_well = !loader.whole_pieces || columns % (dtype == EF_BOOL ? 16 : 8) == 0;
    return ends_well && is_aligned(tensor, columns, dtype) &&
           (uint64_t)(tensor.batch_stride | tensor.head_stride | tensor.row_stride) >> 39 == 0;
}

bool ef_is_addressable(ef_heads tensor, ef_dtype dtype) {
    return is_addressable(tensor, 8, dtype, (ef_attention_loader){0});
}

/* Whether it can be moved 16 bytes at a time, as store_row does. */
static bool takes_rows(ef_heads output, int64_t columns, ef_dtype dtype, bool add) {
    return !add && columns % 8 == 0 && is_aligned(output, columns, dtype);
}

/* The operand or, if the loader cannot address it, a copy with padded rows. */
static ef_heads addressable(ef_call *call, ef_heads operand, ef_heads_shape shape, ef_dtype dtype,
                            ef_attention_loader loader) {
    if (is_addressable(operand, shape.columns, dtype, loader)) return operand;
    const ef_heads packed = ef_take_heads(call, shape, dtype, dtype == EF_BOOL ? 16 : 8);
    copy(call, shape, operand, packed);
    return packed;
}

ef_attention_problem ef_with_aligned_operands(ef_call *call, ef_attention_problem problem,
                                              ef_attention_loader loader) {
    const ef_dtype dtype = problem.q.dtype;
    problem.q =
        addressable(call, problem.q, ef_query_shape(&problem, problem.head_dim), dtype, loader);
    problem.k =
        addressable(call, problem.k, ef_key_shape(&problem, problem.head_dim), dtype, loader);
    problem.v =
        addressable(call, problem.v, ef_key_shape(&problem, problem.value_head_dim), dtype, loader);
    return problem;
}

/* Whether to spend workspace on a copy that grows with the square of the length. */
static bool is_small(const ef_call *call, ef_heads_shape shape, ef_dtype dtype) {
    return ef_count_rows(shape) * shape.columns * ef_element_size(dtype) <= call->block_bytes;
}

/* Whether a bias or a mask has this dtype, and is addressable or could be replaced by such a copy.
 * Threads that read it for themselves take thrice as long. */
static bool stage(ef_call *call, const ef_attention_problem *problem, ef_heads *tensor,
                  ef_dtype dtype, ef_attention_loader loader) {
    ef_heads_shape shape = ef_bias_shape(problem, *tensor);
    shape.columns = problem->keys;
    if (tensor->dtype != dtype ||
        !(is_addressable(*tensor, shape.columns, dtype, loader) || is_small(call, shape, dtype)))
        return false;
    *tensor = addressable(call, *tensor, shape, dtype, loader);
    return true;
}

/* What both directions need. */
static void describe(ef_call *call, const ef_attention_problem *problem, ef_attention_loader loader,
                     ef_attention_parameters *parameters) {
    parameters->problem = ef_with_aligned_operands(call, *problem, loader);
    parameters->gqa_group = (int32_t)ef_group_size(problem);
    parameters->scoring.scale = (float)problem->scale;
    parameters->scoring.dropout_scale = (float)problem->dropout_scale;
    if (problem->softcap != 0) {
        parameters->scoring.softcap = (float)problem->softcap;
        parameters->scoring.scale_over_softcap = (float)(problem->scale / problem->softcap);
    }
    parameters->scoring.scale_is_positive =
        is_ordinary(problem->softcap != 0 ? problem->softcap : problem->scale);
    parameters->scoring.has_lengths = ef_has_lengths(problem);
    /* A staged tile must start on 16 bytes, which the keys of a packed sequence need not. */
    if (!loader.stages || problem->key_starts.dtype) return;
    if (stage(call, problem, &parameters->problem.bias, problem->q.dtype, loader))
        parameters->scoring.staged = EF_STAGED_BIAS;
    else if (stage(call, problem, &parameters->problem.mask, EF_BOOL, loader))
        parameters->scoring.staged = EF_STAGED_MASK;
}

/* ---- The forward ----------------------------------------------------------------------------- */

void ef_begin_attention(ef_call *call, const ef_attention_problem *problem,
                        ef_attention_loader loader, ef_attention_parameters *parameters) {
    describe(call, problem, loader, parameters);
    ef_attention_forward_parameters *const forward = &parameters->forward;
    forward->y = problem->y;
    /* The merge also writes any y that the main loop cannot. */
    if (parameters->schedule.splits == 1 &&
        takes_rows(problem->y, problem->value_head_dim, problem->q.dtype, false))
        return;
    ef_heads_shape splits = ef_query_shape(problem, problem->value_head_dim);
    splits.batch *= parameters->schedule.splits;
    forward->y = ef_take_heads(call, splits, EF_F32, 8);
    splits.columns = 2;
    forward->statistics = ef_take_heads(call, splits, EF_F32, 1);
}

void ef_end_attention(ef_call *call, const ef_attention_parameters *parameters) {
    const ef_attention_problem *problem = &parameters->problem;
    const int64_t warps = ef_count_rows(ef_query_shape(problem, 1))
                          << ef_attention_merge_shift(problem);
    if (parameters->forward.statistics.dtype)
        launch_helper(call, &merge_kernel, 32 * warps, parameters);
    if (ef_has_lengths(problem)) {
        const ef_sequence_check check = ef_forward_check(problem);
        ef_cuda_check_sequences(call, &check);
    }
}

/* ---- The backward ---------------------------------------------------------------------------- */

/* The main loop stores dk or dv in the copy's source: the gradient itself, or else f32
 * workspace. */
static ef_attention_copy key_copy(ef_call *call, ef_heads gradient, ef_heads_shape shape,
                                  ef_dtype dtype, int terms, bool add) {
    ef_attention_copy copy = {shape, gradient, gradient, terms, add};
    shape.heads *= terms;
    if (gradient.dtype && (terms > 1 || !takes_rows(gradient, shape.columns, dtype, add)))
        copy.source = ef_take_heads(call, shape, EF_F32, 8);
    return copy;
}

/* A 16-bit dbias is summed in an f32 copy, which has to be of bounded size. Turns order the sums
 * over batch entries and heads, but not those within one matrix. */
static bool can_sum_dbias(const ef_call *call, const ef_attention_gradient *gradient) {
    const ef_heads_shape shape = ef_bias_shape(&gradient->forward, gradient->dbias);
    if (gradient->dbias.dtype != EF_F32 && !is_small(call, shape, EF_F32)) return false;
    return !call->exec.deterministic ||
           (shape.rows == gradient->forward.queries && shape.columns == gradient->forward.keys);
}

bool ef_takes_attention_gradient(const ef_call *call, const ef_attention_gradient *gradient) {
    return gradient->dy.dtype == gradient->forward.q.dtype &&
           (!gradient->dbias.dtype || can_sum_dbias(call, gradient));
}

static void prepare_dbias(ef_call *call, const ef_attention_gradient *gradient,
                          ef_attention_parameters *parameters) {
    ef_attention_backward_parameters *const backward = &parameters->backward;
    const ef_heads_shape shape = ef_bias_shape(&gradient->forward, gradient->dbias);
    const bool in_place = gradient->dbias.dtype == EF_F32;
    backward->dbias = in_place ? gradient->dbias : ef_take_heads(call, shape, EF_F32, 8);
    if (!in_place || !gradient->add_dbias) copy(call, shape, (ef_heads){0}, backward->dbias);
    if (!call->exec.deterministic) return;

    ef_attention_schedule *const schedule = &parameters->schedule;
    const int64_t counters = (int64_t)schedule->batch_heads * schedule->tiles;
    backward->dbias_turns = ef_take(call, counters * (int64_t)sizeof(uint32_t));
    ef_cuda_fill(call, backward->dbias_turns, 0, counters);
    /* Turns go by batch-head, and work tiles that wait for each other should start apart. */
    schedule->batch_first = false;
    schedule->section = shape.heads > 1 ? schedule->head_blocks : 1;
    schedule->last_section = schedule->batch_heads - schedule->section;
}

static int64_t count_query_tiles(const ef_attention_parameters *parameters) {
    return parameters->problem.batch * parameters->problem.heads * parameters->backward.query_tiles;
}

/* The row terms, and the sums of dq with their turns. */
static void take_query_tiles(ef_call *call, int tile_queries, ef_attention_parameters *parameters) {
    const ef_attention_problem *problem = &parameters->problem;
    ef_attention_backward_parameters *const backward = &parameters->backward;
    backward->tile_queries = tile_queries;
    backward->dq_piece_rows = (int32_t)ef_divide_up(ef_min(problem->max_queries, tile_queries), 16);
    backward->dq_piece_columns = (int32_t)ef_divide_up(problem->head_dim, 8);
    backward->query_tiles =
        (int32_t)ef_count_attention_tiles(problem, problem->queries, tile_queries);
    const int64_t word_a_tile = count_query_tiles(parameters) * (int64_t)sizeof(float);
    backward->row_terms = ef_take(call, word_a_tile * EF_ATTENTION_ROW_TERMS(tile_queries));
    if (!backward->dq.dtype) return;
    backward->dq_sums =
        ef_take(call, word_a_tile * 16 * backward->dq_piece_rows * 8 * backward->dq_piece_columns);
    if (parameters->schedule.waits)
        backward->dq_turns = ef_take(call, word_a_tile * EF_ATTENTION_BACKWARD_WARPS);
}

void ef_begin_attention_gradient(ef_call *call, const ef_attention_gradient *gradient,
                                 const ef_backward_tiling *tiling, ef_attention_finish *finish) {
    const ef_attention_problem *problem = &gradient->forward;
    const ef_dtype dtype = problem->q.dtype;
    *finish = (ef_attention_finish){0};
    ef_attention_parameters *const parameters = &finish->parameters;
    describe(call, problem, tiling->loader, parameters);
    parameters->schedule = ef_schedule_attention_backward(call, problem, tiling);
    const int head_blocks_per_group = (int)(parameters->schedule.head_blocks / problem->key_heads);
    const int parts = parameters->schedule.splits / tiling->splits;
    parameters->schedule.counter = ef_take(call, sizeof(uint32_t));

    const ef_heads_shape dy = ef_query_shape(problem, problem->value_head_dim);
    ef_attention_backward_parameters *const backward = &parameters->backward;
    backward->dy = addressable(call, gradient->dy, dy, dtype, tiling->loader);
    backward->y_is_aligned =
        dtype != EF_F32 && takes_rows(problem->y, problem->value_head_dim, dtype, false);
    backward->dlse = gradient->dlse;
    backward->dq = gradient->dq;
    backward->dq_is_planar = tiling->dq_is_planar;
    backward->add_dq = gradient->add_dq;
    backward->dq_is_aligned = takes_rows(gradient->dq, problem->head_dim, dtype, gradient->add_dq);
    backward->finishes_dq = tiling->finishes_dq && backward->dq_is_aligned && parts == 1;
    backward->orders_dq = call->exec.deterministic;
    parameters->schedule.waits = backward->orders_dq || backward->finishes_dq;
    const ef_attention_copy dk =
        key_copy(call, gradient->dk, ef_key_shape(problem, problem->head_dim), dtype,
                 head_blocks_per_group * parts, gradient->add_dk);
    const ef_attention_copy dv =
        key_copy(call, gradient->dv, ef_key_shape(problem, problem->value_head_dim), dtype,
                 head_blocks_per_group * parts, gradient->add_dv);
    backward->dk = dk.source;
    backward->dv = dv.source;
    backward->query_parts = parts;
    backward->block_heads = parameters->gqa_group / head_blocks_per_group;
    if (gradient->dbias.dtype) prepare_dbias(call, gradient, parameters);
    finish->copies[0] = dk;
    finish->copies[1] = dv;
    finish->copies[2] =
        (ef_attention_copy){ef_bias_shape(problem, gradient->dbias), backward->dbias,
                            gradient->dbias, 1, gradient->add_dbias};

    take_query_tiles(call, tiling->tile_queries, parameters);
    launch_helper(call, &prepare_kernel,
                  count_query_tiles(parameters) * EF_ATTENTION_HELPER_THREADS, parameters);
}

/* Brings every gradient that is in the workspace to its place. */
void ef_end_attention_gradient(ef_call *call, ef_attention_finish *finish) {
    const ef_attention_backward_parameters *const backward = &finish->parameters.backward;
    int64_t blocks =
        backward->dq.dtype && !backward->finishes_dq ? count_query_tiles(&finish->parameters) : 0;
    for (int i = 0; i < 3; i++) {
        const ef_attention_copy *const copy = &finish->copies[i];
        finish->first_blocks[i] = (uint32_t)blocks;
        if (copy->source.data != copy->target.data || copy->source.dtype != copy->target.dtype)
            blocks += ef_divide_up(count_pieces(copy->shape), EF_ATTENTION_HELPER_THREADS);
    }
    if (blocks) launch_helper(call, &finish_kernel, blocks * EF_ATTENTION_HELPER_THREADS, finish);
}
