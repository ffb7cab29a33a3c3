#include "cuda/hopper_attention.h"

#include <float.h>

#include "cuda/driver.h"
#include "cuda/kernels/hopper_attention_parameters.h"
#include "cuda/tensor_map.h"

/* ---- Kernels --------------------------------------------------------------------------------- */

extern ef_cuda_image ef_image_hopper_attention_forward, ef_image_hopper_attention_full_forward,
    ef_image_hopper_attention_backward, ef_image_hopper_attention_full_backward,
    ef_image_hopper_attention_helpers;

typedef struct kernels {
    int32_t width;
    ef_cuda_kernel forward[2][2], backward[2][2]; /* [full][f16] */
} kernels;

#define KERNEL(kind, width, suffix)                                                                \
    {                                                                                              \
        .image = &ef_image_hopper_attention_##kind,                                                \
        .name = "wgmma_attention_" #kind "_" #width suffix, .shared_bytes = EF_HOPPER_SHARED_BYTES \
    }
#define PAIR(kind, width)                                                                          \
    { KERNEL(kind, width, "_bf16"), KERNEL(kind, width, "_f16") }
#define KERNELS(width)                                                                             \
    {width,                                                                                        \
     {PAIR(forward, width), PAIR(full_forward, width)},                                            \
     {PAIR(backward, width), PAIR(full_backward, width)}},

static kernels by_width[] = {EF_ATTENTION_WIDTHS(KERNELS)};

#define HELPER(kernel)                                                                             \
    { .image = &ef_image_hopper_attention_helpers, .name = "attention_" #kernel }

static ef_cuda_kernel reset_kernel = HELPER(reset), copy_kernel = HELPER(copy),
                      merge_kernel = HELPER(merge), prepare_kernel = HELPER(prepare),
                      finish_dq_kernel = HELPER(finish_dq);

/* The narrowest kernels that take the problem, or null. */
static kernels *kernels_for(const ef_call *call, const ef_attention_problem *problem) {
    const ef_dtype dtype = problem->q.dtype;
    if (ef_element_size(dtype) != 2 || problem->k.dtype != dtype || problem->v.dtype != dtype)
        return NULL;
    /* Places, slots and jobs are counted in 32 bits. */
    const int64_t longest = ef_max(problem->queries, problem->keys);
    const int64_t starts = problem->query_starts.dtype ? problem->sequences : 0;
    const int64_t matrices = ef_times(problem->batch, problem->heads);
    if (ef_times(matrices, longest + starts + 2) >= EF_ATTENTION_MAX_LENGTH) return NULL;
    /* Nothing else has fitted max_workspace, so the general path gets the last try. */
    if (call->block_bytes == 0) return NULL;

    for (size_t i = 0; i < sizeof by_width / sizeof *by_width; i++)
        if (by_width[i].width >= ef_max(problem->depth, problem->value_depth)) return &by_width[i];
    return NULL;
}

static bool is_ordinary(double scale) { return scale >= FLT_MIN && scale <= FLT_MAX / 2; }

static bool needs_full(const ef_attention_problem *problem) {
    return problem->bias.dtype || problem->mask.dtype || problem->dropout_state.dtype ||
           problem->softcap != 0 || !is_ordinary(problem->scale);
}

static int64_t processors(const ef_call *call) { return ef_cuda_device_of(call)->multiprocessors; }

static void launch_jobs(ef_call *call, ef_cuda_kernel *kernel, int warpgroups,
                        const ef_attention_parameters *parameters) {
    const ef_cuda_grid grid = {.blocks = ef_min(parameters->schedule.count, processors(call)),
                               .threads = 128 * (1 + warpgroups),
                               .shared_bytes = EF_HOPPER_SHARED_BYTES,
                               .early = true};
    ef_cuda_launch(call, kernel, grid, parameters);
}

static void launch_helper(ef_call *call, ef_cuda_kernel *kernel, int64_t threads,
                          const void *parameters) {
    const ef_cuda_grid grid = {.blocks = ef_divide_up(threads, EF_ATTENTION_HELPER_THREADS),
                               .threads = EF_ATTENTION_HELPER_THREADS,
                               .early = true};
    ef_cuda_launch(call, kernel, grid, parameters);
}

/* ---- Operands -------------------------------------------------------------------------------- */

static ef_attention_shape query_shape(const ef_attention_problem *problem, int64_t columns) {
    return (ef_attention_shape){problem->batch, problem->heads, problem->queries, columns};
}

static ef_attention_shape key_shape(const ef_attention_problem *problem, int64_t columns) {
    return (ef_attention_shape){problem->batch, problem->key_heads, problem->keys, columns};
}

/* A dense tensor in the workspace, with strides of 0 on its axes of extent 1. */
static ef_heads take_heads(ef_call *call, ef_attention_shape shape, ef_dtype dtype, int padding) {
    const int64_t row = ef_round_up(shape.columns, padding), head = ef_times(shape.rows, row);
    const int64_t entry = ef_times(shape.heads, head);
    return (ef_heads){ef_take(call, ef_times(ef_times(shape.batch, entry), ef_element_size(dtype))),
                      shape.batch > 1 ? entry : 0,
                      shape.heads > 1 ? head : 0,
                      shape.rows > 1 ? row : 0,
                      shape.columns > 1,
                      dtype};
}

static void copy(ef_call *call, ef_attention_shape shape, ef_heads source, ef_heads target,
                 bool add) {
    const int64_t pieces = shape.batch * shape.heads * shape.rows * ef_divide_up(shape.columns, 8);
    launch_helper(call, &copy_kernel, pieces, &(ef_attention_copy){shape, source, target, add});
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

/* Whether store_row can write it. */
static bool takes_rows(ef_heads output, int64_t columns, ef_dtype dtype, bool add) {
    return !add && columns % 8 == 0 && is_aligned(output, columns, dtype);
}

/* The operand, or a copy if the TMA cannot address it. */
static ef_heads addressable(ef_call *call, ef_heads operand, ef_attention_shape shape,
                            ef_dtype dtype) {
    if (suits_tma(operand, shape.columns, dtype)) return operand;
    const ef_heads packed = take_heads(call, shape, dtype, dtype == EF_BOOL ? 16 : 8);
    copy(call, shape, operand, packed, false);
    return packed;
}

/* Boxes are one slab wide. */
static void encode_map(ef_call *call, CUtensorMap *map, ef_heads operand, ef_attention_shape shape,
                       int box_rows, int box_heads) {
    const ef_mapped_tensor tensor = {.data = operand.data,
                                     .dtype = operand.dtype,
                                     .columns = shape.columns,
                                     .outer = {{shape.rows, operand.row_stride, box_rows},
                                               {shape.heads, operand.head_stride, box_heads},
                                               {shape.batch, operand.batch_stride, 1}}};
    ef_encode_tensor_map(call, map, &tensor);
}

/* The extents of a bias or a mask, which are 1 where it is broadcast. */
static ef_attention_shape own_shape(const ef_attention_problem *problem, ef_heads tensor) {
    return (ef_attention_shape){
        tensor.batch_stride ? problem->batch : 1, tensor.head_stride ? problem->heads : 1,
        tensor.row_stride ? problem->queries : 1, tensor.column_stride ? problem->keys : 1};
}

/* Whether to spend workspace on a copy that grows with the square of the length. */
static bool is_small(const ef_call *call, ef_attention_shape shape, ef_dtype dtype) {
    return shape.batch * shape.heads * shape.rows * shape.columns * ef_element_size(dtype) <=
           call->block_bytes;
}

/* Maps a bias or a mask of this dtype, or an aligned copy: threads would take thrice as long. */
static bool stage(ef_call *call, const ef_attention_problem *problem, ef_heads tensor,
                  ef_dtype dtype, int box_rows, int box_heads, CUtensorMap *map) {
    ef_attention_shape shape = own_shape(problem, tensor);
    shape.columns = problem->keys;
    if (tensor.dtype != dtype ||
        !(suits_tma(tensor, shape.columns, dtype) || is_small(call, shape, dtype)))
        return false;
    encode_map(call, map, addressable(call, tensor, shape, dtype),
               query_shape(problem, problem->keys), box_rows, box_heads);
    return true;
}

/* What both directions need, for boxes of the given sizes. */
static void describe(ef_call *call, const ef_attention_problem *problem, int queries, int heads,
                     int keys, ef_attention_parameters *parameters) {
    const ef_dtype dtype = problem->q.dtype;
    const ef_attention_shape q = query_shape(problem, problem->depth);
    const ef_attention_shape k = key_shape(problem, problem->depth);
    const ef_attention_shape v = key_shape(problem, problem->value_depth);
    encode_map(call, &parameters->q_map, addressable(call, problem->q, q, dtype), q, queries,
               heads);
    encode_map(call, &parameters->k_map, addressable(call, problem->k, k, dtype), k, keys, 1);
    encode_map(call, &parameters->v_map, addressable(call, problem->v, v, dtype), v, keys, 1);
    parameters->problem = *problem;
    parameters->group = (int32_t)ef_group_size(problem);
    parameters->scale = (float)problem->scale;
    parameters->dropout_scale = (float)problem->dropout_scale;
    if (problem->softcap != 0) {
        parameters->softcap = (float)problem->softcap;
        parameters->scale_over_softcap = (float)(problem->scale / problem->softcap);
    }
    parameters->scale_is_positive =
        is_ordinary(problem->softcap != 0 ? problem->softcap : problem->scale);
    /* A box must start on 16 bytes, which the keys of a packed sequence need not. */
    if (problem->key_starts.dtype) return;
    if (stage(call, problem, problem->bias, dtype, queries, heads, &parameters->staged_map))
        parameters->staged = EF_STAGED_BIAS;
    else if (stage(call, problem, problem->mask, EF_BOOL, queries, heads, &parameters->staged_map))
        parameters->staged = EF_STAGED_MASK;
}

/* ---- Schedules ------------------------------------------------------------------------------- */

/* See find_slot. */
static int64_t count_slots(const ef_attention_problem *problem, int64_t extent, int64_t rows) {
    return problem->query_starts.dtype ? extent / rows + problem->sequences + 2
                                       : ef_divide_up(extent, rows);
}

static bool is_shared_by_batch(ef_heads tensor) {
    return tensor.dtype && tensor.batch_stride == 0 && tensor.head_stride != 0;
}

/* For units that each stream `unit_bytes`. */
static ef_attention_schedule schedule_jobs(const ef_call *call, const ef_attention_problem *problem,
                                           int64_t head_units, int64_t unit_bytes, int64_t slots,
                                           int64_t parts) {
    const int64_t units = problem->batch * head_units;
    const int64_t room = ef_cuda_device_of(call)->l2_bytes / 2;
    const int64_t sections = ef_divide_up(units, ef_max(room / unit_bytes, 1));
    return (ef_attention_schedule){
        .head_units = (int32_t)head_units,
        .units = (int32_t)units,
        .section = (int32_t)ef_divide_up(units, sections),
        .slots = (int32_t)slots,
        .parts = (int32_t)parts,
        .count = (int32_t)(units * slots * parts),
        .batch_first = is_shared_by_batch(problem->bias) || is_shared_by_batch(problem->mask),
    };
}

/* ---- The forward ----------------------------------------------------------------------------- */

static ef_attention_forward_parameters shape_tile(const ef_attention_problem *problem,
                                                  int most_warpgroups) {
    /* A step of three warpgroups takes about a third longer than one of two. */
    const int64_t longest = problem->max_queries;
    if (most_warpgroups == 3 && 4 * ef_divide_up(longest, 192) <= 3 * ef_divide_up(longest, 128))
        return (ef_attention_forward_parameters){
            .warpgroups = 3, .queries = 192, .heads = 1, .query_shift = 8};

    /* Few queries leave room for other heads of their group, which then share the keys' loads. */
    const int64_t group = ef_group_size(problem);
    int shift = problem->dropout_state.dtype ? 4 : 0; /* a draw spans 16 queries */
    while (1 << shift < ef_min(longest, 128) || group << (shift + 1) <= 64) shift++;
    const int rows = group << shift > 64 ? 128 : 64;
    return (ef_attention_forward_parameters){.warpgroups = rows / 64,
                                             .queries = 1 << shift,
                                             .heads = rows >> shift,
                                             .query_shift = shift};
}

/* Into how many parts to split the keys, so that `jobs` of `steps` each fill the device. */
static int64_t count_parts(const ef_call *call, int64_t jobs, int64_t steps, int64_t part_bytes) {
    /* In steps: what a job costs beyond its own, and the merge. */
    enum { JOB_COST = 2, MERGE_COST = 3, MAX_WAVES = 8 };
    const int64_t blocks = processors(call);
    const int64_t most = ef_min(ef_min(steps, blocks), call->block_bytes / part_bytes);
    int64_t best = 1, best_cost = ef_divide_up(jobs, blocks) * (steps + JOB_COST);
    for (int64_t waves = 1; waves <= MAX_WAVES; waves++) {
        const int64_t parts = ef_min(waves * blocks / jobs, most);
        if (parts < 2) continue;
        const int64_t cost = waves * (ef_divide_up(steps, parts) + JOB_COST) + MERGE_COST;
        if (cost < best_cost) best = parts, best_cost = cost;
    }
    return best;
}

static ef_attention_schedule schedule_forward(const ef_call *call,
                                              const ef_attention_problem *problem, int queries,
                                              int heads, int step_keys) {
    const int64_t group_units = ef_divide_up(ef_group_size(problem), heads);
    const int64_t head_units = problem->key_heads * group_units;
    const int64_t tiles =
        ef_max(problem->batch * ef_divide_up(problem->queries, queries), problem->sequences);
    const int64_t keys =
        problem->window ? ef_min(problem->window + queries, problem->max_keys) : problem->max_keys;
    const int64_t rows = problem->batch * problem->heads * problem->queries;
    /* Many queries would spend more on their partial sums than a split can gain. */
    const int64_t parts = problem->max_queries > 512
                              ? 1
                              : count_parts(call, head_units * tiles, ef_divide_up(keys, step_keys),
                                            rows * problem->value_depth * (int64_t)sizeof(float));
    const int64_t key_bytes = 2 * problem->keys * (problem->depth + problem->value_depth);
    return schedule_jobs(call, problem, head_units, ef_divide_up(key_bytes, group_units),
                         count_slots(problem, problem->queries, queries), parts);
}

bool ef_hopper_attention(ef_call *call, const ef_attention_problem *problem) {
    kernels *const choice = kernels_for(call, problem);
    if (!choice) return false;
    const int64_t used = call->used;
    const bool full = needs_full(problem);
    const ef_dtype dtype = problem->q.dtype;

    const int warpgroups = EF_ATTENTION_WARPGROUPS(choice->width, full);
    ef_attention_parameters parameters = {.forward = shape_tile(problem, warpgroups)};
    ef_attention_forward_parameters *const forward = &parameters.forward;
    const int queries = forward->queries, heads = forward->heads;
    const int step_keys = EF_ATTENTION_STEP_KEYS(choice->width, full);
    describe(call, problem, queries, heads, step_keys, &parameters);
    parameters.schedule = schedule_forward(call, problem, queries, heads, step_keys);

    const bool uneven = (problem->causal && parameters.schedule.slots > 1) ||
                        problem->key_lengths.dtype || problem->key_starts.dtype;
    if (uneven && parameters.schedule.count > processors(call)) {
        parameters.schedule.counter = ef_take(call, sizeof(uint32_t));
        launch_helper(call, &reset_kernel, 1, &parameters.schedule.counter);
    }

    /* The merge also writes any y that the jobs cannot. */
    const bool merges = parameters.schedule.parts > 1 ||
                        !takes_rows(problem->y, problem->value_depth, dtype, false);
    forward->y = problem->y;
    if (merges) {
        ef_attention_shape parts = query_shape(problem, problem->value_depth);
        parts.batch *= parameters.schedule.parts;
        forward->y = take_heads(call, parts, EF_F32, 8);
        parts.columns = 2;
        forward->statistics = take_heads(call, parts, EF_F32, 1);
    }
    launch_jobs(call, &choice->forward[full][dtype == EF_F16], warpgroups, &parameters);
    if (merges)
        launch_helper(call, &merge_kernel, 32 * problem->batch * problem->heads * problem->queries,
                      &parameters);
    call->used = used;
    return true;
}

/* ---- The backward ---------------------------------------------------------------------------- */

/* Where the jobs store dk or dv: in place, or in f32 for a copy to follow. */
static ef_heads key_target(ef_call *call, ef_heads gradient, ef_attention_shape shape,
                           ef_dtype dtype, bool add) {
    return !gradient.dtype || takes_rows(gradient, shape.columns, dtype, add)
               ? gradient
               : take_heads(call, shape, EF_F32, 8);
}

/* A 16-bit dbias is summed in an f32 copy, which has to be of bounded size. Turns order the sums
 * over batch entries and heads, but not those within one matrix. */
static bool can_sum_dbias(const ef_call *call, const ef_attention_gradient *gradient) {
    const ef_attention_shape shape = own_shape(&gradient->forward, gradient->dbias);
    if (gradient->dbias.dtype != EF_F32 && !is_small(call, shape, EF_F32)) return false;
    return !call->exec.deterministic ||
           (shape.rows == gradient->forward.queries && shape.columns == gradient->forward.keys);
}

static void prepare_dbias(ef_call *call, const ef_attention_gradient *gradient,
                          ef_attention_parameters *parameters) {
    ef_attention_backward_parameters *const backward = &parameters->backward;
    const ef_attention_shape shape = own_shape(&gradient->forward, gradient->dbias);
    const bool in_place = gradient->dbias.dtype == EF_F32;
    backward->dbias = in_place ? gradient->dbias : take_heads(call, shape, EF_F32, 8);
    if (!in_place || !gradient->add_dbias) copy(call, shape, (ef_heads){0}, backward->dbias, false);
    if (!call->exec.deterministic) return;

    ef_attention_schedule *const schedule = &parameters->schedule;
    const int64_t bytes = (int64_t)schedule->units * schedule->slots * (int64_t)sizeof(uint32_t);
    backward->dbias_turns = ef_take(call, bytes);
    ef_cuda_fill(call, backward->dbias_turns, 0, bytes);
    /* Turns go in the order of the units, and jobs that wait for each other should start apart. */
    schedule->batch_first = false;
    schedule->section = shape.heads > 1 ? schedule->head_units : 1;
}

static void copy_unless_in_place(ef_call *call, ef_attention_shape shape, ef_heads sums,
                                 ef_heads gradient, bool add) {
    if (sums.data != gradient.data || sums.dtype != gradient.dtype)
        copy(call, shape, sums, gradient, add);
}

bool ef_hopper_attention_gradient(ef_call *call, const ef_attention_gradient *gradient) {
    const ef_attention_problem *problem = &gradient->forward;
    kernels *const choice = kernels_for(call, problem);
    const ef_dtype dtype = problem->q.dtype;
    if (!choice || gradient->dy.dtype != dtype) return false;
    if (gradient->dbias.dtype && !can_sum_dbias(call, gradient)) return false;
    const int64_t used = call->used;
    const int step_queries = EF_ATTENTION_STEP_QUERIES(choice->width);
    const int64_t parts = EF_ATTENTION_COLUMN_PARTS(choice->width);

    ef_attention_parameters parameters = {0};
    describe(call, problem, step_queries, 1, EF_ATTENTION_JOB_KEYS, &parameters);
    const int64_t query_bytes = 2 * (problem->depth + problem->value_depth) + 4 * problem->depth;
    parameters.schedule = schedule_jobs(
        call, problem, problem->key_heads, parameters.group * problem->queries * query_bytes,
        count_slots(problem, problem->keys, EF_ATTENTION_JOB_KEYS), parts);
    parameters.schedule.counter = ef_take(call, sizeof(uint32_t));
    parameters.schedule.waits = call->exec.deterministic;

    const ef_attention_shape dy = query_shape(problem, problem->value_depth);
    const ef_attention_shape dk = key_shape(problem, problem->depth);
    const ef_attention_shape dv = key_shape(problem, problem->value_depth);
    ef_attention_backward_parameters *const backward = &parameters.backward;
    backward->dy = addressable(call, gradient->dy, dy, dtype);
    encode_map(call, &parameters.dy_map, backward->dy, dy, step_queries, 1);
    backward->dlse = gradient->dlse;
    backward->dq = gradient->dq;
    backward->add_dq = gradient->add_dq;
    backward->dq_is_aligned = takes_rows(gradient->dq, problem->depth, dtype, gradient->add_dq);
    backward->dk = key_target(call, gradient->dk, dk, dtype, gradient->add_dk);
    backward->dv = key_target(call, gradient->dv, dv, dtype, gradient->add_dv);
    if (gradient->dbias.dtype) prepare_dbias(call, gradient, &parameters);

    backward->step_queries = step_queries;
    backward->query_slots = (int32_t)count_slots(problem, problem->queries, step_queries);
    const int64_t tiles = problem->batch * problem->heads * backward->query_slots;
    const int64_t word_a_tile = tiles * (int64_t)sizeof(float);
    backward->row_terms = ef_take(call, word_a_tile * EF_ATTENTION_ROW_TERMS(step_queries));
    if (gradient->dq.dtype) {
        backward->dq_sums = ef_take(call, word_a_tile * parts * EF_ATTENTION_DQ_FLOATS);
        if (call->exec.deterministic)
            backward->dq_turns = ef_take(call, word_a_tile * parts * EF_ATTENTION_JOB_WARPS);
    }

    launch_helper(call, &prepare_kernel, tiles * EF_ATTENTION_HELPER_THREADS, &parameters);
    launch_jobs(call, &choice->backward[needs_full(problem)][dtype == EF_F16],
                EF_ATTENTION_JOB_WARPS / 4, &parameters);
    if (gradient->dq.dtype)
        launch_helper(call, &finish_dq_kernel, tiles * EF_ATTENTION_HELPER_THREADS, &parameters);
    copy_unless_in_place(call, dk, backward->dk, gradient->dk, gradient->add_dk);
    copy_unless_in_place(call, dv, backward->dv, gradient->dv, gradient->add_dv);
    copy_unless_in_place(call, own_shape(problem, gradient->dbias), backward->dbias,
                         gradient->dbias, gradient->add_dbias);
    call->used = used;
    return true;
}
