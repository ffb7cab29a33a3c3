/* Launches Hopper's attention kernels, and those before and after them. */
#include <float.h>

#include "cuda/attention/sm90/heuristics.h"
#include "cuda/primitives.h"
#include "cuda/runtime/context.h"
#include "cuda/runtime/tensor_map.h"

/* ---- Kernels --------------------------------------------------------------------------------- */

extern ef_cuda_image ef_image_attention_sm90_forward, ef_image_attention_sm90_full_forward,
    ef_image_attention_sm90_backward, ef_image_attention_sm90_full_backward,
    ef_image_attention_sm90_small_forward, ef_image_attention_sm90_decode,
    ef_image_attention_sm90_helpers;

typedef struct kernels {
    int32_t padded_dim;
    ef_cuda_kernel forward[2][2], backward[2][2]; /* [full][f16] */
    ef_cuda_kernel decode[2];
} kernels;

#define KERNEL(kind, padded_dim, suffix, blocks)                                                   \
    {                                                                                              \
        .image = &ef_image_attention_sm90_##kind,                                                  \
        .name = "wgmma_attention_" #kind "_" #padded_dim suffix,                                   \
        .shared_bytes = EF_ATTENTION_SHARED_BYTES(blocks)                                          \
    }
#define PAIR(kind, padded_dim, blocks)                                                             \
    { KERNEL(kind, padded_dim, "_bf16", blocks), KERNEL(kind, padded_dim, "_f16", blocks) }
#define DECODE(padded_dim, suffix)                                                                 \
    {                                                                                              \
        .image = &ef_image_attention_sm90_decode,                                                  \
        .name = "mma_attention_decode_" #padded_dim suffix,                                        \
        .shared_bytes = EF_ATTENTION_DECODE_BYTES(padded_dim, EF_ATTENTION_DECODE_WARPS)           \
    }
#define KERNELS(padded_dim)                                                                        \
    {padded_dim,                                                                                   \
     {PAIR(forward, padded_dim, 1), PAIR(full_forward, padded_dim, 1)},                            \
     {PAIR(backward, padded_dim, 1), PAIR(full_backward, padded_dim, 1)},                          \
     {DECODE(padded_dim, "_bf16"), DECODE(padded_dim, "_f16")}},
#define SMALL_KERNELS(padded_dim)                                                                  \
    PAIR(small_forward, padded_dim, EF_ATTENTION_SMALL_BLOCKS(padded_dim)),

static kernels by_head_dim[] = {EF_ATTENTION_HEAD_DIMS(KERNELS)};
static ef_cuda_kernel small_by_head_dim[][2] = {EF_ATTENTION_SMALL_HEAD_DIMS(SMALL_KERNELS)};

#define HELPER(kernel)                                                                             \
    { .image = &ef_image_attention_sm90_helpers, .name = "attention_" #kernel }

static ef_cuda_kernel copy_kernel = HELPER(copy), merge_kernel = HELPER(merge),
                      prepare_kernel = HELPER(prepare), finish_kernel = HELPER(finish);

/* The narrowest kernels that take the problem, or null. */
static kernels *kernels_for(const ef_call *call, const ef_attention_problem *problem) {
    const ef_dtype dtype = problem->q.dtype;
    if (ef_element_size(dtype) != 2 || problem->k.dtype != dtype || problem->v.dtype != dtype)
        return NULL;
    /* Positions and work tiles are counted in 32 bits. */
    const int64_t longest = ef_max(problem->queries, problem->keys);
    const int64_t starts = problem->query_starts.dtype ? problem->sequences : 0;
    const int64_t matrices = ef_times(problem->batch, problem->heads);
    if (ef_times(matrices, longest + starts + 2) >= EF_ATTENTION_MAX_LENGTH) return NULL;
    /* Nothing else has fitted max_workspace, so the general path gets the last try. */
    if (call->block_bytes == 0) return NULL;

    for (size_t i = 0; i < sizeof by_head_dim / sizeof *by_head_dim; i++)
        if (by_head_dim[i].padded_dim >= ef_max(problem->head_dim, problem->value_head_dim))
            return &by_head_dim[i];
    return NULL;
}

static bool is_ordinary(double scale) { return scale >= FLT_MIN && scale <= FLT_MAX / 2; }

static bool needs_full(const ef_attention_problem *problem) {
    return problem->bias.dtype || problem->mask.dtype || problem->dropout_state.dtype ||
           problem->softcap != 0 || !is_ordinary(problem->scale);
}

static void launch_main_loop(ef_call *call, ef_cuda_kernel *kernel, int warpgroups, int64_t blocks,
                             const ef_attention_parameters *parameters) {
    const ef_cuda_grid grid = {ef_min(parameters->schedule.count, blocks), 128 * (1 + warpgroups),
                               kernel->shared_bytes, .pdl = true};
    ef_cuda_launch(call, kernel, grid, parameters);
}

static void launch_helper(ef_call *call, ef_cuda_kernel *kernel, int64_t threads,
                          const void *parameters) {
    const int64_t blocks = ef_divide_up(threads, EF_ATTENTION_HELPER_THREADS);
    ef_cuda_launch(call, kernel, (ef_cuda_grid){blocks, EF_ATTENTION_HELPER_THREADS, .pdl = true},
                   parameters);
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

/* Its strides must lie between 0 and 2^40 bytes. */
static bool suits_tma(ef_heads tensor, int64_t columns, ef_dtype dtype) {
    return is_aligned(tensor, columns, dtype) &&
           (uint64_t)(tensor.batch_stride | tensor.head_stride | tensor.row_stride) >> 39 == 0;
}

/* Whether it can be moved 16 bytes at a time, as store_row does. */
static bool takes_rows(ef_heads output, int64_t columns, ef_dtype dtype, bool add) {
    return !add && columns % 8 == 0 && is_aligned(output, columns, dtype);
}

/* The operand, or a copy if the TMA cannot address it. */
static ef_heads addressable(ef_call *call, ef_heads operand, ef_heads_shape shape, ef_dtype dtype) {
    if (suits_tma(operand, shape.columns, dtype)) return operand;
    const ef_heads packed = ef_take_heads(call, shape, dtype, dtype == EF_BOOL ? 16 : 8);
    copy(call, shape, operand, packed);
    return packed;
}

static ef_attention_problem with_addressable_operands(ef_call *call, ef_attention_problem problem) {
    const ef_dtype dtype = problem.q.dtype;
    problem.q = addressable(call, problem.q, ef_query_shape(&problem, problem.head_dim), dtype);
    problem.k = addressable(call, problem.k, ef_key_shape(&problem, problem.head_dim), dtype);
    problem.v = addressable(call, problem.v, ef_key_shape(&problem, problem.value_head_dim), dtype);
    return problem;
}

/* TMA boxes are one swizzle atom wide. */
static void encode_map(ef_call *call, CUtensorMap *map, ef_heads operand, ef_heads_shape shape,
                       int box_rows, int box_heads) {
    const ef_mapped_tensor tensor = {.data = operand.data,
                                     .dtype = operand.dtype,
                                     .columns = shape.columns,
                                     .outer = {{shape.rows, operand.row_stride, box_rows},
                                               {shape.heads, operand.head_stride, box_heads},
                                               {shape.batch, operand.batch_stride, 1}}};
    ef_encode_tensor_map(call, map, &tensor);
}

/* Whether to spend workspace on a copy that grows with the square of the length. */
static bool is_small(const ef_call *call, ef_heads_shape shape, ef_dtype dtype) {
    return ef_count_rows(shape) * shape.columns * ef_element_size(dtype) <= call->block_bytes;
}

/* Maps a bias or a mask of this dtype, or an aligned copy: threads would take thrice as long. */
static bool stage(ef_call *call, const ef_attention_problem *problem, ef_heads tensor,
                  ef_dtype dtype, int box_rows, int box_heads, CUtensorMap *map) {
    ef_heads_shape shape = ef_bias_shape(problem, tensor);
    shape.columns = problem->keys;
    if (tensor.dtype != dtype ||
        !(suits_tma(tensor, shape.columns, dtype) || is_small(call, shape, dtype)))
        return false;
    encode_map(call, map, addressable(call, tensor, shape, dtype),
               ef_query_shape(problem, problem->keys), box_rows, box_heads);
    return true;
}

/* What both directions need, for boxes of the given sizes. */
static void describe(ef_call *call, const ef_attention_problem *problem, int queries, int heads,
                     int keys, ef_attention_parameters *parameters) {
    const ef_dtype dtype = problem->q.dtype;
    const ef_attention_problem usable = with_addressable_operands(call, *problem);
    encode_map(call, &parameters->q_map, usable.q, ef_query_shape(problem, problem->head_dim),
               queries, heads);
    encode_map(call, &parameters->k_map, usable.k, ef_key_shape(problem, problem->head_dim), keys,
               1);
    encode_map(call, &parameters->v_map, usable.v, ef_key_shape(problem, problem->value_head_dim),
               keys, 1);
    parameters->problem = *problem;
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
    /* A box must start on 16 bytes, which the keys of a packed sequence need not. */
    if (problem->key_starts.dtype) return;
    if (stage(call, problem, problem->bias, dtype, queries, heads, &parameters->staged_map))
        parameters->scoring.staged = EF_STAGED_BIAS;
    else if (stage(call, problem, problem->mask, EF_BOOL, queries, heads, &parameters->staged_map))
        parameters->scoring.staged = EF_STAGED_MASK;
}

/* ---- The forward ----------------------------------------------------------------------------- */

static void decode(ef_call *call, const ef_attention_problem *problem, kernels *choice,
                   ef_attention_decode_plan plan) {
    const ef_dtype dtype = problem->q.dtype;
    ef_attention_decode parameters = {plan.blocks, (int32_t)ef_group_size(problem),
                                      (uint32_t)ef_divide_up(1 << 16, problem->queries),
                                      (float)problem->scale,
                                      with_addressable_operands(call, *problem)};
    const ef_cuda_grid grid = {.blocks = problem->batch * problem->key_heads * plan.blocks,
                               .threads = 32 * plan.warps,
                               .shared_bytes =
                                   EF_ATTENTION_DECODE_BYTES(choice->padded_dim, plan.warps),
                               .cluster = plan.blocks,
                               .pdl = true};
    ef_cuda_launch(call, &choice->decode[dtype == EF_F16], grid, &parameters);
}

bool ef_hopper_attention(ef_call *call, const ef_attention_problem *problem) {
    kernels *const choice = kernels_for(call, problem);
    if (!choice) return false;
    const int64_t used = call->used;
    const bool full = needs_full(problem);
    const ef_attention_decode_plan few =
        ef_plan_attention_decode(call, problem, choice->padded_dim);
    if (!full && few.warps) {
        decode(call, problem, choice, few);
        call->used = used;
        return true;
    }
    const ef_dtype dtype = problem->q.dtype;

    const ef_attention_forward_plan plan =
        ef_plan_attention_forward(call, problem, choice->padded_dim, full);
    ef_attention_parameters parameters = {.schedule = plan.schedule, .forward = plan.tile};
    ef_attention_forward_parameters *const forward = &parameters.forward;
    describe(call, problem, forward->packing.queries, forward->packing.heads, plan.step_keys,
             &parameters);
    if (plan.needs_counter) {
        parameters.schedule.counter = ef_take(call, sizeof(uint32_t));
        ef_cuda_fill(call, parameters.schedule.counter, 0, 1);
    }

    /* The merge also writes any y that the main loop cannot. */
    const bool merges = parameters.schedule.splits > 1 ||
                        !takes_rows(problem->y, problem->value_head_dim, dtype, false);
    forward->y = problem->y;
    if (merges) {
        ef_heads_shape splits = ef_query_shape(problem, problem->value_head_dim);
        splits.batch *= parameters.schedule.splits;
        forward->y = ef_take_heads(call, splits, EF_F32, 8);
        splits.columns = 2;
        forward->statistics = ef_take_heads(call, splits, EF_F32, 1);
    }
    ef_cuda_kernel *const pair =
        plan.small ? small_by_head_dim[choice - by_head_dim] : choice->forward[full];
    launch_main_loop(call, &pair[dtype == EF_F16], plan.warpgroups, plan.blocks, &parameters);
    const int64_t warps = problem->batch * problem->heads * problem->queries *
                          ef_divide_up(problem->value_head_dim, EF_ATTENTION_MERGE_COLUMNS);
    if (merges) launch_helper(call, &merge_kernel, 32 * warps, &parameters);
    if (ef_has_lengths(problem)) {
        const ef_sequence_check check = ef_forward_check(problem);
        ef_cuda_check_sequences(call, &check);
    }
    call->used = used;
    return true;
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

/* Brings every gradient that is in the workspace to its place. */
static void launch_finish(ef_call *call, ef_attention_finish *finish, int64_t dq_tiles) {
    int64_t blocks = dq_tiles;
    for (int i = 0; i < 3; i++) {
        const ef_attention_copy *const copy = &finish->copies[i];
        finish->first_blocks[i] = (uint32_t)blocks;
        if (copy->source.data != copy->target.data || copy->source.dtype != copy->target.dtype)
            blocks += ef_divide_up(count_pieces(copy->shape), EF_ATTENTION_HELPER_THREADS);
    }
    if (blocks) launch_helper(call, &finish_kernel, blocks * EF_ATTENTION_HELPER_THREADS, finish);
}

bool ef_hopper_attention_gradient(ef_call *call, const ef_attention_gradient *gradient) {
    const ef_attention_problem *problem = &gradient->forward;
    kernels *const choice = kernels_for(call, problem);
    const ef_dtype dtype = problem->q.dtype;
    if (!choice || gradient->dy.dtype != dtype) return false;
    if (gradient->dbias.dtype && !can_sum_dbias(call, gradient)) return false;
    const int64_t used = call->used;
    const int step_queries = EF_ATTENTION_STEP_QUERIES(choice->padded_dim);

    ef_attention_parameters parameters = {0};
    describe(call, problem, step_queries, 1, EF_ATTENTION_BACKWARD_KEYS, &parameters);
    parameters.schedule = ef_plan_attention_backward(call, problem, choice->padded_dim);
    const int head_blocks_per_group = (int)(parameters.schedule.head_blocks / problem->key_heads);
    parameters.schedule.counter = ef_take(call, sizeof(uint32_t));
    parameters.schedule.waits = call->exec.deterministic;

    const ef_heads_shape dy = ef_query_shape(problem, problem->value_head_dim);
    ef_attention_backward_parameters *const backward = &parameters.backward;
    backward->dy = addressable(call, gradient->dy, dy, dtype);
    encode_map(call, &parameters.dy_map, backward->dy, dy, step_queries, 1);
    backward->y_is_aligned = takes_rows(problem->y, problem->value_head_dim, dtype, false);
    backward->dlse = gradient->dlse;
    backward->dq = gradient->dq;
    backward->add_dq = gradient->add_dq;
    backward->dq_is_aligned = takes_rows(gradient->dq, problem->head_dim, dtype, gradient->add_dq);
    const ef_attention_copy dk =
        key_copy(call, gradient->dk, ef_key_shape(problem, problem->head_dim), dtype,
                 head_blocks_per_group, gradient->add_dk);
    const ef_attention_copy dv =
        key_copy(call, gradient->dv, ef_key_shape(problem, problem->value_head_dim), dtype,
                 head_blocks_per_group, gradient->add_dv);
    backward->dk = dk.source;
    backward->dv = dv.source;
    backward->block_heads = parameters.gqa_group / head_blocks_per_group;
    if (gradient->dbias.dtype) prepare_dbias(call, gradient, &parameters);

    backward->step_queries = step_queries;
    backward->dq_piece_rows = (int32_t)ef_divide_up(ef_min(problem->max_queries, step_queries), 16);
    backward->dq_piece_columns = (int32_t)ef_divide_up(problem->head_dim, 8);
    backward->query_tiles =
        (int32_t)ef_count_attention_tiles(problem, problem->queries, step_queries);
    const int64_t tiles = problem->batch * problem->heads * backward->query_tiles;
    const int64_t word_a_tile = tiles * (int64_t)sizeof(float);
    backward->row_terms = ef_take(call, word_a_tile * EF_ATTENTION_ROW_TERMS(step_queries));
    if (gradient->dq.dtype) {
        backward->dq_sums = ef_take(call, word_a_tile * 16 * backward->dq_piece_rows * 8 *
                                              backward->dq_piece_columns);
        if (call->exec.deterministic)
            backward->dq_turns = ef_take(call, word_a_tile * EF_ATTENTION_BACKWARD_WARPS);
    }

    launch_helper(call, &prepare_kernel, tiles * EF_ATTENTION_HELPER_THREADS, &parameters);
    launch_main_loop(call, &choice->backward[needs_full(problem)][dtype == EF_F16],
                     EF_ATTENTION_BACKWARD_WARPS / 4, ef_cuda_device_of(call)->multiprocessors,
                     &parameters);
    const ef_attention_copy dbias = {ef_bias_shape(problem, gradient->dbias), backward->dbias,
                                     gradient->dbias, 1, gradient->add_dbias};
    launch_finish(call, &(ef_attention_finish){parameters, {dk, dv, dbias}, {0}},
                  gradient->dq.dtype ? tiles : 0);
    call->used = used;
    return true;
}
