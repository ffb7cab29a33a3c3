/* ef_attention_block and its backward. One GEMM gives q, k and v side by side, and every later step
 * works on views of that matrix. */
#include <inttypes.h>

#include "core/tensor.h"
#include "ops/attention/attention.h"
#include "ops/blocks/frame.h"
#include "ops/rows/rope.h"

enum { QUERIES, KEYS };

typedef struct attention_block {
    ef_frame frame;
    const ef_attention_block_args *args;
    const ef_attention_block_backward_args *backward; /* null in a forward */
    ef_listed_norm norms[2];
    ef_attention_problem problem; /* without q, y and the lse, or k and v unless they are a cache */
    int64_t rotated;
    ef_heads positions;
} attention_block;

/* ---- Plans ----------------------------------------------------------------------------------- */

/* Where a plan stands. */
typedef struct pass {
    ef_frame_pass frame;
    const attention_block *block;
    ef_matrix qkv, attended;
    ef_attention_problem problem;
} pass;

/* With head norms, the backward needs q and k both before and after them. */
static bool keeps_both(const attention_block *block) {
    return block->norms[QUERIES].present && (block->args->save || block->args->qkv);
}

static int64_t qkv_columns(const attention_block *block) {
    const ef_attention_problem *problem = &block->problem;
    return block->frame.first.outputs +
           (keeps_both(block) ? (problem->heads + problem->key_heads) * problem->head_dim : 0);
}

/* `count` heads from head `first` on, of a matrix with a row for each token. */
static ef_heads heads_in(const ef_attention_problem *problem, ef_matrix matrix, int64_t first,
                         int64_t count) {
    return (ef_heads){ef_matrix_at(matrix, 0, 0, first * problem->head_dim).data,
                      problem->batch > 1 ? problem->queries * matrix.row_stride : 0,
                      count > 1 ? problem->head_dim : 0,
                      problem->queries > 1 ? matrix.row_stride : 0,
                      problem->head_dim > 1,
                      matrix.dtype};
}

/* Lays out what both directions use. Returns false if there is no more to do. */
static bool start(pass *at, ef_call *call, const attention_block *block) {
    const ef_frame *frame = &block->frame;
    ef_attention_problem *problem = &at->problem;
    *problem = block->problem;
    const int64_t heads = problem->heads, key_heads = problem->key_heads;
    at->block = block;
    ef_start_frame(&at->frame, call, frame);
    at->qkv = block->args->qkv ? ef_flat_input(call, block->args->qkv)
                               : ef_keep(&at->frame, qkv_columns(block), frame->dtype);
    at->attended = ef_keep(&at->frame, heads * problem->head_dim, frame->dtype);
    for (int i = 0; frame->args.save && i < 2; i++) /* each as a dense [B, H, S] */
        *(i == 0 ? &problem->lse : &problem->lse_remainder) =
            (ef_heads){ef_keep(&at->frame, heads, frame->arithmetic).data,
                       problem->batch > 1 ? heads * problem->queries : 0,
                       heads > 1 ? problem->queries : 0,
                       problem->queries > 1,
                       0,
                       frame->arithmetic};

    const int64_t first = keeps_both(block) ? heads + 2 * key_heads : 0;
    problem->q = heads_in(problem, at->qkv, first, heads);
    problem->y = heads_in(problem, at->attended, 0, heads);
    if (!block->args->key_cache) {
        problem->k = heads_in(problem, at->qkv, first + heads, key_heads);
        problem->v = heads_in(problem, at->qkv, heads + key_heads, key_heads);
    }
    return ef_keep_frame(&at->frame);
}

static ef_heads table_of(const pass *at, const ef_tensor *table) {
    if (at->block->rotated == 0) return (ef_heads){0};
    const ef_tensor *x = at->block->args->x;
    ef_tensor whole;
    ef_broadcast(table, 3, (int64_t[]){x->shape[0], x->shape[1], at->block->rotated}, &whole);
    if (whole.strides[2] != 1)
        whole = ef_unflatten(ef_flat_input(at->frame.call, &whole), 3, whole.shape);
    return (ef_heads){ef_data_of(&whole), whole.strides[0], 0, whole.strides[1], 1, whole.dtype};
}

/* A rotation with no heads or norm yet. */
static ef_rotation start_rotation(const pass *at) {
    const ef_attention_block_args *args = at->block->args;
    ef_rotation rotation = {ef_query_shape(&at->problem, at->problem.head_dim), at->block->rotated,
                            .interleaved = args->interleaved,
                            .normalizes = at->block->norms[QUERIES].present};
    rotation.cos = table_of(at, args->cos);
    rotation.sin = table_of(at, args->sin);
    return rotation;
}

/* The queries and the keys are one run of heads, unless a norm or a cache tells them apart. */
static int count_runs(const attention_block *block) {
    if (block->norms[QUERIES].present || block->args->key_cache) return 2;
    return block->rotated > 0;
}

/* Aims the rotation at one of them, and gives its first head. */
static int64_t choose_run(const pass *at, int run, ef_rotation *rotation) {
    const int64_t heads = at->problem.heads, key_heads = at->problem.key_heads;
    rotation->shape.heads = count_runs(at->block) == 1 ? heads + key_heads
                            : run == QUERIES           ? heads
                                                       : key_heads;
    rotation->rule = ef_rule_of(at->frame.call, &at->block->norms[run]);
    return run == QUERIES ? 0 : heads;
}

static ef_rotated_heads rotate_both(const pass *at, ef_rotation rotation) {
    ef_rotated_heads heads = {.queries = rotation, .keys = rotation};
    heads.queries.rule = ef_rule_of(at->frame.call, &at->block->norms[QUERIES]);
    heads.keys.rule = ef_rule_of(at->frame.call, &at->block->norms[KEYS]);
    heads.keys.shape.heads = at->problem.key_heads;
    return heads;
}

/* Whether the GEMM has run, and has rotated its own result. */
static bool rotate_in_epilogue(const pass *at, ef_gemm gemm, ef_rotation rotation) {
    if (at->block->rotated == 0 || at->block->args->key_cache) return false;
    ef_rotated_heads heads = rotate_both(at, rotation);
    if (keeps_both(at->block)) heads.y = ef_matrix_at(at->qkv, 0, 0, gemm.extents.columns);
    return ef_try_rotating_gemm(at->frame.call, gemm, &heads);
}

static void rotate(const pass *at, ef_rotation rotation) {
    ef_call *call = at->frame.call;
    const ef_attention_problem *problem = &at->problem;
    const bool caches = at->block->args->key_cache;
    ef_rope_problem rope = {rotation, .positions = at->block->positions, .capacity = problem->keys,
                            .alarm = problem->alarm};
    for (int run = 0; run < count_runs(at->block); run++) {
        const int64_t first = choose_run(at, run, &rope.rotation);
        rope.x = heads_in(problem, at->qkv, first, rope.rotation.shape.heads);
        rope.y = count_runs(at->block) == 1 ? rope.x : run == QUERIES ? problem->q : problem->k;
        rope.scatters = caches && run == KEYS;
        call->backend->rope(call, &rope);
    }
    if (!caches) return;
    rope.rotation = (ef_rotation){.shape = rope.rotation.shape};
    rope.x = heads_in(problem, at->qkv, problem->heads + problem->key_heads, problem->key_heads);
    rope.y = problem->v;
    call->backend->rope(call, &rope);
}

/* Writes qkv. Returns whether it has been rotated on the way. */
static bool project(pass *at, ef_rotation rotation) {
    ef_call *call = at->frame.call;
    if (ef_try_few_rows(&at->frame, (ef_few_rows){.y = at->qkv})) return false;
    ef_gemm gemm = ef_describe_product(&at->frame.first, ef_enter_branch(&at->frame));
    ef_add_op(&gemm.epilogue, EF_OP_ADD, ef_join_biases(&at->frame.first));
    gemm.epilogue.y = at->qkv;
    if (rotate_in_epilogue(at, gemm, rotation)) return true;
    ef_run_gemm(call, &gemm);
    return false;
}

/* Rotates, and writes the caches. Returns whether the backend has done attention as well. */
static bool update_cache(const pass *at, ef_rotation rotation) {
    ef_call *call = at->frame.call;
    const ef_backend *backend = call->backend;
    const ef_attention_problem *problem = &at->problem;
    if (backend->update_cache && problem->keys > 0) {
        const ef_rotated_heads heads = rotate_both(at, rotation);
        const ef_cache_update update = {
            heads.queries,
            heads.keys,
            heads_in(problem, at->qkv, 0, problem->heads + 2 * problem->key_heads),
            problem->k,
            problem->v,
            at->block->positions,
            problem->keys,
            problem->alarm};
        if (backend->update_and_attend(call, &update, problem)) return true;
        if (backend->update_cache(call, &update)) return false;
    }
    rotate(at, rotation);
    return false;
}

static void plan_forward(ef_call *call, const void *untyped) {
    pass at;
    if (!start(&at, call, untyped)) return;
    const int64_t used = call->used;
    const ef_rotation rotation = start_rotation(&at);
    const bool is_rotated = project(&at, rotation);
    bool has_attended = false;
    if (at.block->args->key_cache)
        has_attended = update_cache(&at, rotation);
    else if (!is_rotated)
        rotate(&at, rotation);
    call->used = used;
    if (!has_attended) ef_plan_attention(call, &at.problem);
    ef_leave_branch(&at.frame, at.attended);
}

/* Starts the gradient of the keys or the values with what comes from elsewhere, if anything does.
 */
static bool start_with(ef_call *call, const ef_tensor *upstream, ef_heads gradient) {
    if (!upstream) return false;
    ef_tensor target = *upstream;
    target.data = gradient.data;
    target.dtype = gradient.dtype;
    const int64_t strides[] = {gradient.batch_stride, gradient.head_stride, gradient.row_stride,
                               gradient.column_stride};
    for (int axis = 0; axis < 4; axis++) target.strides[axis] = strides[axis];
    ef_copy_tensor(call, upstream, &target, false);
    return true;
}

/* Writes dbias, dsinks, and the optional gradients of the q, k and v that attention took. */
static void differentiate_attention(pass *at, ef_matrix dbranch, ef_matrix dz) {
    ef_call *call = at->frame.call;
    const ef_attention_block_backward_args *args = at->block->backward;
    const ef_attention_problem *problem = &at->problem;
    const int64_t heads = problem->heads, key_heads = problem->key_heads;
    const ef_matrix dattended = ef_take_rows(&at->frame, heads * problem->head_dim);
    const int64_t used = call->used;
    ef_gemm gemm = ef_describe_input_gradient(&at->frame.last, dbranch);
    gemm.epilogue.y = dattended;
    ef_run_gemm(call, &gemm);
    call->used = used;

    ef_attention_backward_problem whole = {
        .gradient = {.forward = *problem,
                     .dy = heads_in(problem, dattended, 0, heads),
                     .dbias = ef_heads_of(args->dbias.tensor, 3),
                     .add_dbias = args->dbias.add},
        .dsinks = ef_heads_of(args->dsinks.tensor, 1),
        .add_dsinks = args->dsinks.add};
    ef_attention_gradient *gradient = &whole.gradient;
    if (ef_present(dz)) {
        gradient->dq = heads_in(problem, dz, 0, heads);
        gradient->dk = heads_in(problem, dz, heads, key_heads);
        gradient->dv = heads_in(problem, dz, heads + key_heads, key_heads);
        gradient->add_dk = start_with(call, args->dkeys, gradient->dk);
        gradient->add_dv = start_with(call, args->dvalues, gradient->dv);
    }
    ef_plan_attention_gradient(call, &whole);
}

static void rotate_back(const pass *at, ef_matrix dz) {
    ef_rope_gradient rope = {.rotation = start_rotation(at)};
    for (int run = 0; run < count_runs(at->block); run++) {
        const int64_t first = choose_run(at, run, &rope.rotation),
                      count = rope.rotation.shape.heads;
        ef_epilogue room[2];
        if (rope.rotation.normalizes) rope.x = heads_in(&at->problem, at->qkv, first, count);
        rope.dy = rope.dx = heads_in(&at->problem, dz, first, count);
        rope.sums = ef_sums_of(&at->block->norms[run], room);
        at->frame.call->backend->rope_gradient(at->frame.call, &rope);
    }
}

static void plan_backward(ef_call *call, const void *untyped) {
    const attention_block *block = untyped;
    pass at;
    if (!start(&at, call, block)) return;
    const ef_matrix dbranch = ef_enter_branch_backward(&at.frame);
    ef_finish_gradients(&at.frame.last, at.attended, dbranch);

    const bool needs_dz = ef_needs_first_gradient(&block->frame) ||
                          ef_learns_norm(&block->norms[QUERIES]) ||
                          ef_learns_norm(&block->norms[KEYS]);
    if (!needs_dz && !block->backward->dbias.tensor && !block->backward->dsinks.tensor) return;
    const ef_matrix dz =
        needs_dz ? ef_take_rows(&at.frame, block->frame.first.outputs) : (ef_matrix){0};
    const int64_t used = call->used;
    differentiate_attention(&at, dbranch, dz);
    call->used = used;
    if (!needs_dz) return;
    rotate_back(&at, dz);
    ef_leave_branch_backward(&at.frame, dz);
}

/* ---- Checks ---------------------------------------------------------------------------------- */

static void list_projections(ef_call *call, attention_block *block) {
    static const ef_projection_names names[] = {
        EF_PROJECTION_NAMES("q", "."), EF_PROJECTION_NAMES("k", "."), EF_PROJECTION_NAMES("v", "."),
        EF_PROJECTION_NAMES("output", ".")};
    const ef_attention_block_args *args = block->args;
    const ef_projection *const given[] = {args->q, args->k, args->v};
    ef_frame *frame = &block->frame;
    for (uint32_t i = 0; i < (args->k || args->v ? 3 : 1); i++)
        ef_list_projection(call, &frame->table, &frame->first, &names[i], given[i], 1 + i,
                           frame->backward);
    ef_list_projection(call, &frame->table, &frame->last, &names[3], args->output, 4,
                       frame->backward);
}

/* Most shapes depend on the number of heads, so they are checked later. */
static void list_tensors(ef_call *call, attention_block *block) {
    const ef_attention_block_args *args = block->args;
    const ef_attention_block_backward_args *backward =
        block->backward ? block->backward : &(ef_attention_block_backward_args){0};
    const uint32_t cache =
        args->key_cache || args->value_cache || args->positions ? EF_REQUIRED : 0;
    ef_require(call, !cache || !(args->save || args->qkv),
               "key_cache cannot be given with save or qkv");
    ef_require(call, !args->q_norm == !args->k_norm, "give both q_norm and k_norm, or neither");
    const ef_operand operands[] = {
        {"qkv", args->qkv, NULL, block->backward ? 0 : EF_OUTPUT},
        {"key_cache", args->key_cache, NULL, cache | EF_OUTPUT},
        {"value_cache", args->value_cache, NULL, cache | EF_OUTPUT},
        {"positions", args->positions, NULL, cache | EF_INDICES},
        {"bias", args->bias, NULL, backward->dbias.tensor ? EF_REQUIRED : 0},
        {"mask", args->mask, NULL, EF_BOOLEAN},
        {"sinks", args->sinks, NULL, backward->dsinks.tensor ? EF_REQUIRED : 0},
        {"query_starts", args->query_starts, NULL, EF_INDICES},
        {"key_starts", args->key_starts, NULL, EF_INDICES},
        {"key_lengths", args->key_lengths, NULL, EF_INDICES},
        {"dkeys", backward->dkeys, NULL, 0},
        {"dvalues", backward->dvalues, NULL, 0},
        ef_gradient_operand("dbias", backward->dbias, NULL, 0),
        ef_gradient_operand("dsinks", backward->dsinks, NULL, 0),
    };
    ef_table *table = &block->frame.table;
    for (size_t i = 0; i < sizeof operands / sizeof *operands; i++) ef_list(table, operands[i]);
    ef_list_tables(table, args->cos, args->sin);
    block->norms[QUERIES] =
        ef_list_norm(call, table, EF_NORM_NAMES("q_norm"), args->q_norm, "D", block->backward);
    block->norms[KEYS] =
        ef_list_norm(call, table, EF_NORM_NAMES("k_norm"), args->k_norm, "D", block->backward);
}

/* The shapes of q and of the new keys. The output projection says how many of the heads are
 * queries. */
static bool find_heads(ef_call *call, attention_block *block, ef_heads_shape *q,
                       ef_heads_shape *k) {
    const ef_projections *first = &block->frame.first;
    const ef_tensor *x = block->args->x, *output = block->frame.last.parts[0].given.weight;
    const int64_t head_dim = block->args->head_dim;
    if (!ef_require(call, head_dim > 0, "head_dim must be above 0") ||
        !ef_require(call, output->rank == 2, "output.weight needs a rank of 2"))
        return false;
    const int64_t queries = first->count > 1 ? first->parts[0].outputs.count : output->shape[1];
    const int64_t keys =
        first->count > 1 ? first->parts[1].outputs.count : (first->outputs - queries) / 2;
    if (queries <= 0 || keys <= 0 || queries + 2 * keys != first->outputs || keys % head_dim != 0 ||
        queries % keys != 0)
        return ef_refuse(call,
                         "%s do not give whole heads of a head_dim of %" PRId64
                         ", as many for values as for keys, and a multiple of that for queries",
                         first->count > 1 ? "q.weight, k.weight and v.weight"
                                          : "q.weight and output.weight",
                         head_dim);
    *q = (ef_heads_shape){x->shape[0], queries / head_dim, x->shape[1], head_dim};
    *k = (ef_heads_shape){x->shape[0], keys / head_dim, x->shape[1], head_dim};
    ef_check_last(call, &block->frame, queries);
    return true;
}

static void read_attention(ef_call *call, attention_block *block, ef_heads_shape q,
                           ef_heads_shape k) {
    const ef_attention_block_args *args = block->args;
    const ef_tensor queries =
        EF_TENSOR(NULL, block->frame.dtype, call->device, q.batch, q.heads, q.rows, q.columns);
    const ef_tensor keys =
        EF_TENSOR(NULL, block->frame.dtype, call->device, k.batch, k.heads, k.rows, k.columns);
    block->positions = (ef_heads){0};
    if (args->key_cache) {
        k.rows = ef_check_cache(call, "key_cache", args->key_cache, k);
        ef_require(call, ef_check_cache(call, "value_cache", args->value_cache, k) == k.rows,
                   "key_cache and value_cache need the same shape");
        block->positions = ef_check_positions(call, args->positions, q.batch, q.rows, k.rows);
    }
    const ef_attention_args attention = {.q = &queries,
                                         .k = args->key_cache ? args->key_cache : &keys,
                                         .v = args->key_cache ? args->value_cache : &keys,
                                         .bias = args->bias,
                                         .mask = args->mask,
                                         .sinks = args->sinks,
                                         .query_starts = args->query_starts,
                                         .key_starts = args->key_starts,
                                         .key_lengths = args->key_lengths,
                                         .dropout_state = args->dropout_state,
                                         .scale = args->scale,
                                         .softcap = args->softcap,
                                         .causal_offset = args->causal_offset,
                                         .window = args->window,
                                         .dropout = args->dropout,
                                         .max_queries = args->max_queries,
                                         .max_keys = args->max_keys,
                                         .bottom_right = args->bottom_right};
    ef_read_attention(call, &attention, &block->problem);
    if (!block->backward) return;
    const ef_attention_block_backward_args *backward = block->backward;
    ef_check_shape(call, "dkeys", backward->dkeys, 4, keys.shape);
    ef_check_shape(call, "dvalues", backward->dvalues, 4, keys.shape);
    ef_check_shape(call, "dsinks", backward->dsinks.tensor, 1, &q.heads);
    if (args->bias)
        ef_check_shape(call, "dbias", backward->dbias.tensor, args->bias->rank, args->bias->shape);
}

static ef_status run(ef_call *call, const ef_attention_block_args *args,
                     const ef_attention_block_backward_args *backward) {
    attention_block block;
    block.args = args;
    block.backward = backward;
    ef_require(call, !args->x || args->x->rank == 3, "x needs a rank of 3");
    ef_list_frame(call, &block.frame, args, backward ? backward->dy : NULL,
                  backward ? &backward->dx : NULL);
    list_projections(call, &block);
    list_tensors(call, &block);
    ef_named_axes named;
    ef_heads_shape q = {0}, k = {0};
    if (!ef_bind_frame(call, &block.frame, &named) || !find_heads(call, &block, &q, &k))
        return call->status;
    if (named.sources['D'])
        ef_check_shape(call, named.sources['D']->name, named.sources['D']->tensor, 1, &q.columns);
    block.rotated = ef_check_tables(call, args->cos, args->sin, q.columns);
    read_attention(call, &block, q, k);
    if (args->qkv && call->status == EF_OK) {
        ef_check_shape(call, "qkv", args->qkv, 3,
                       (int64_t[]){q.batch, q.rows, qkv_columns(&block)});
        ef_require(call,
                   call->status != EF_OK || (args->qkv->dtype == block.frame.dtype &&
                                             ef_lies_flat(args->qkv, &(ef_matrix){0})),
                   "qkv must be dense, and have the block's dtype");
    }
    return ef_run(call, backward ? plan_backward : plan_forward, &block);
}

ef_status ef_attention_block(const ef_attention_block_args *given, const ef_exec *exec) {
    ef_call call;
    ef_attention_block_args args;
    ef_begin(&call, __func__, exec, given, &args, sizeof args);
    return run(&call, &args, NULL);
}

ef_status ef_attention_block_backward(const ef_attention_block_backward_args *given,
                                      const ef_exec *exec) {
    ef_call call;
    ef_attention_block_backward_args args;
    ef_attention_block_args block;
    ef_begin(&call, __func__, exec, given, &args, sizeof args);
    ef_import(&call, "block", call.status == EF_OK ? args.block : NULL, &block, sizeof block);
    return run(&call, &block, &args);
}
