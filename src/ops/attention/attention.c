/* ef_attention and its backward: the checks, and the choice between tuned and general. */
#include <inttypes.h>
#include <math.h>

#include "core/error.h"
#include "core/operands.h"
#include "core/tensor.h"
#include "ops/attention/general.h"
#include "ops/bare_lse.h"

enum { Q, K, V, BIAS, MASK, SINKS, QUERY_STARTS, KEY_STARTS, KEY_LENGTHS, DROPOUT_STATE };
enum { Y = DROPOUT_STATE + 1, LSE, LSE_REMAINDER, FORWARD_SLOTS };
enum { DY = FORWARD_SLOTS, DLSE, DQ, DK, DV, DBIAS, DSINKS, BACKWARD_SLOTS };
enum { RANK = 4 };

/* `results` has the flags of y and the lse. */
static void list_operands(const ef_attention_args *args, uint32_t results, ef_operand *operands) {
    const ef_operand list[FORWARD_SLOTS] = {
        [Q] = {"q", args->q, .flags = EF_REQUIRED},
        [K] = {"k", args->k, .flags = EF_REQUIRED},
        [V] = {"v", args->v, .flags = EF_REQUIRED},
        [BIAS] = {"bias", args->bias, .flags = 0},
        [MASK] = {"mask", args->mask, .flags = EF_BOOLEAN},
        [SINKS] = {"sinks", args->sinks, .flags = 0},
        [QUERY_STARTS] = {"query_starts", args->query_starts, .flags = EF_INDICES},
        [KEY_STARTS] = {"key_starts", args->key_starts, .flags = EF_INDICES},
        [KEY_LENGTHS] = {"key_lengths", args->key_lengths, .flags = EF_INDICES},
        [DROPOUT_STATE] = {"dropout_state", args->dropout_state, .flags = EF_INDICES},
        [Y] = {"y", args->y, .flags = results | EF_REQUIRED},
        [LSE] = {"lse", args->lse, .flags = results | EF_STATISTIC},
        [LSE_REMAINDER] = {"lse_remainder", args->lse_remainder,
                           .flags = (results & EF_OUTPUT) | EF_STATISTIC},
    };
    for (int slot = 0; slot < FORWARD_SLOTS; slot++) operands[slot] = list[slot];
}

/* ---- Options --------------------------------------------------------------------------------- */

static bool check_options(ef_call *call, const ef_attention_args *args) {
    return ef_check_reserved(call, args->reserved) &&
           ef_check_given(call, "causal_offset", args->causal_offset.given,
                          args->causal_offset.value != 0) &&
           ef_check_given(call, "window", args->window.given, args->window.value != 0) &&
           ef_require(call, !args->window.given || args->window.value > 0,
                      "window must be above 0") &&
           ef_require(call, !args->window.given || args->causal_offset.given || args->bottom_right,
                      "window needs a causal rule: causal_offset or bottom_right") &&
           ef_require(call, args->dropout >= 0 && args->dropout <= 1,
                      "dropout must be from 0 to 1") &&
           ef_require(call, args->dropout == 0 || args->dropout_state,
                      "dropout needs dropout_state") &&
           ef_require(call, args->max_queries >= 0, "max_queries is negative") &&
           ef_require(call, args->max_keys >= 0, "max_keys is negative") &&
           ef_require(call, !args->query_starts == !args->key_starts,
                      "query_starts and key_starts need each other") &&
           ef_check_remainder(call, args->lse, args->lse_remainder);
}

/* Brings the offset and the window into a range that cannot overflow, hiding the same keys. */
static void set_causal_rule(const ef_attention_args *args, ef_attention_problem *problem) {
    const int64_t limit = EF_MAX_BYTES / 2, offset = args->causal_offset.value;
    problem->bottom_right = args->bottom_right;
    problem->causal = args->causal_offset.given || args->bottom_right;
    if (args->causal_offset.given) problem->causal_offset = ef_confine(offset, -limit, limit);
    if (!args->window.given) return;
    const int64_t excess = args->causal_offset.given && offset > limit ? offset - limit : 0;
    problem->window = ef_confine(args->window.value - excess, 1, 4 * limit);
}

static bool set_options(ef_call *call, const ef_attention_args *args,
                        ef_attention_problem *problem) {
    const double usual_scale = 1 / sqrt((double)ef_max(problem->head_dim, 1));
    if (!ef_read_number(call, "scale", args->scale, usual_scale, &problem->scale) ||
        !ef_read_softcap(call, args->softcap, &problem->softcap))
        return false;
    set_causal_rule(args, problem);

    problem->dropout_threshold = (uint32_t)(args->dropout * 65536 + 0.5);
    problem->dropout_scale = args->dropout < 1 ? 1 / (1 - args->dropout) : 0;
    problem->max_queries =
        args->max_queries ? ef_min(args->max_queries, problem->queries) : problem->queries;
    problem->max_keys = args->max_keys ? ef_min(args->max_keys, problem->keys) : problem->keys;
    return true;
}

/* ---- Tensors --------------------------------------------------------------------------------- */

static bool check_dtypes(ef_call *call, const ef_operand *operands, int count) {
    const ef_tensor *state = operands[DROPOUT_STATE].tensor;
    return ef_check_operands(call, operands, count) &&
           ef_check_unmixed_f64(call, operands, count) &&
           ef_require(call, !state || state->dtype == EF_I64,
                      "dropout_state has dtype i32; it must be i64");
}

static bool check_rank(ef_call *call, const ef_operand *operand, int64_t rank, const char *axes) {
    return operand->tensor->rank == rank ||
           ef_fail(call, EF_INVALID_ARGUMENT, "%s has shape %s, but must be %s", operand->name,
                   ef_shape_of(operand->tensor).text, axes);
}

static bool check_broadcast(ef_call *call, const ef_operand *operand, const int64_t *shape) {
    const ef_tensor *tensor = operand->tensor;
    if (!tensor) return true;
    bool fits = tensor->rank <= RANK;
    for (int64_t axis = 0; fits && axis < tensor->rank; axis++)
        fits = tensor->shape[axis] == 1 || tensor->shape[axis] == shape[RANK - tensor->rank + axis];
    return fits || ef_fail(call, EF_INVALID_ARGUMENT, "%s has shape %s, but must broadcast to %s",
                           operand->name, ef_shape_of(operand->tensor).text,
                           ef_shape_text(RANK, shape).text);
}

static bool set_extents(ef_call *call, const ef_operand *operands, ef_attention_problem *problem) {
    if (!check_rank(call, &operands[Q], RANK, "[B, H, Sq, D]") ||
        !check_rank(call, &operands[K], RANK, "[B, Hk, Sk, D]") ||
        !check_rank(call, &operands[V], RANK, "[B, Hk, Sk, Dv]"))
        return false;
    const int64_t *q = operands[Q].tensor->shape, *k = operands[K].tensor->shape;
    *problem = (ef_attention_problem){.batch = q[0],
                                      .heads = q[1],
                                      .key_heads = k[1],
                                      .queries = q[2],
                                      .keys = k[2],
                                      .head_dim = q[3],
                                      .value_head_dim = operands[V].tensor->shape[3],
                                      .sequences = q[0]};
    if (k[1] == 0 ? q[1] != 0 : q[1] % k[1] != 0)
        return ef_fail(call, EF_INVALID_ARGUMENT,
                       "k has shape %s, whose heads do not divide those of q's %s",
                       ef_shape_of(operands[K].tensor).text, ef_shape_of(operands[Q].tensor).text);

    const ef_operand *starts = &operands[QUERY_STARTS];
    if (!starts->tensor) return true;
    if (q[0] != 1)
        return ef_fail(call, EF_INVALID_ARGUMENT,
                       "q has shape %s, but with query_starts its batch must be 1",
                       ef_shape_of(operands[Q].tensor).text);
    if (!check_rank(call, starts, 1, "[sequences + 1]")) return false;
    problem->sequences = starts->tensor->shape[0] - 1;
    return ef_require(call, problem->sequences >= 0,
                      "query_starts has shape [0], but must be [sequences + 1]");
}

static bool check_shapes(ef_call *call, const ef_operand *operands,
                         const ef_attention_problem *problem) {
    const int64_t batch = problem->batch, heads = problem->heads, queries = problem->queries;
    const int64_t scores[] = {batch, heads, queries, problem->keys};
    const int64_t k[] = {batch, problem->key_heads, problem->keys, problem->head_dim};
    const int64_t v[] = {batch, problem->key_heads, problem->keys, problem->value_head_dim};
    const int64_t y[] = {batch, heads, queries, problem->value_head_dim};
    int64_t bytes = sizeof(double);
    for (int axis = 0; axis < RANK; axis++) bytes = ef_times(bytes, ef_max(scores[axis], 1));
    return ef_check_shape(call, &operands[K], RANK, k) &&
           ef_check_shape(call, &operands[V], RANK, v) &&
           ef_check_shape(call, &operands[Y], RANK, y) &&
           ef_check_shape(call, &operands[LSE], RANK - 1, y) &&
           ef_check_shape(call, &operands[LSE_REMAINDER], RANK - 1, y) &&
           check_broadcast(call, &operands[BIAS], scores) &&
           check_broadcast(call, &operands[MASK], scores) &&
           ef_check_shape(call, &operands[SINKS], 1, &heads) &&
           ef_check_same_shape(call, &operands[QUERY_STARTS], &operands[KEY_STARTS]) &&
           ef_check_shape(call, &operands[KEY_LENGTHS], 1, &problem->sequences) &&
           ef_check_shape(call, &operands[DROPOUT_STATE], 1, &(int64_t){2}) &&
           ef_require(call, bytes <= EF_MAX_BYTES,
                      "q and k give the scores a shape whose byte count overflows") &&
           ef_require(call, problem->keys <= EF_MAX_REPEATS, "k has more than 2^38 keys");
}

/* The tensor's last axis lies along axis `last` of [batch, heads, rows, columns]. */
static ef_heads heads_of(const ef_tensor *tensor, int64_t last) {
    if (!tensor) return (ef_heads){0};
    int64_t strides[RANK] = {0};
    for (int64_t axis = 0; axis < tensor->rank; axis++)
        if (tensor->shape[axis] > 1)
            strides[last + 1 - tensor->rank + axis] = tensor->strides[axis];
    return (ef_heads){ef_data_of(tensor), strides[0], strides[1],
                      strides[2],         strides[3], tensor->dtype};
}

static ef_integers integers_of(const ef_tensor *tensor) {
    if (!tensor) return (ef_integers){0};
    return (ef_integers){ef_data_of(tensor), tensor->shape[0] > 1 ? tensor->strides[0] : 0,
                         tensor->dtype};
}

static void set_views(const ef_attention_args *args, ef_attention_problem *problem) {
    problem->q = heads_of(args->q, 3);
    problem->k = heads_of(args->k, 3);
    problem->v = heads_of(args->v, 3);
    problem->bias = heads_of(args->bias, 3);
    problem->mask = heads_of(args->mask, 3);
    problem->sinks = heads_of(args->sinks, 1);
    problem->y = heads_of(args->y, 3);
    problem->lse = heads_of(args->lse, 2);
    problem->lse_remainder = heads_of(args->lse_remainder, 2);
    problem->query_starts = integers_of(args->query_starts);
    problem->key_starts = integers_of(args->key_starts);
    problem->key_lengths = integers_of(args->key_lengths);
    if (args->dropout > 0) problem->dropout_state = integers_of(args->dropout_state);
}

/* ---- Lengths --------------------------------------------------------------------------------- */

static bool check_integer(ef_call *call, const char *name, ef_integers vector, int64_t index,
                          int64_t lowest, int64_t highest) {
    const int64_t value = ef_integer_at(vector, index);
    return (value >= lowest && value <= highest) ||
           ef_fail(call, EF_INVALID_ARGUMENT,
                   "%s[%" PRId64 "] is %" PRId64 ", but must be from %" PRId64 " to %" PRId64, name,
                   index, value, lowest, highest);
}

static bool check_starts(ef_call *call, const char *name, ef_integers starts, int64_t sequences,
                         int64_t extent) {
    for (int64_t i = 0; starts.dtype && i <= sequences; i++)
        if (!check_integer(call, name, starts, i, i ? ef_integer_at(starts, i - 1) : 0, extent))
            return false;
    return true;
}

static bool check_promise(ef_call *call, const char *name, int64_t promised, int64_t found) {
    return found <= promised ||
           ef_fail(call, EF_INVALID_ARGUMENT, "%s is %" PRId64 ", but a sequence has %" PRId64,
                   name, promised, found);
}

/* Lengths in tensors are checked here only if the host can read them without waiting. */
static bool check_lengths(ef_call *call, const ef_attention_problem *problem) {
    const bool varies = ef_has_lengths(problem);
    if (!problem->query_starts.dtype && problem->sequences > 0 &&
        !check_promise(call, "max_queries", problem->max_queries, problem->queries))
        return false;
    const ef_runtime *runtime = ef_runtime_of(call->device);
    if (varies && (!runtime || !runtime->backend->is_synchronous || call->exec.query)) return true;
    if (!check_starts(call, "query_starts", problem->query_starts, problem->sequences,
                      problem->queries) ||
        !check_starts(call, "key_starts", problem->key_starts, problem->sequences, problem->keys))
        return false;
    for (int64_t i = 0; i < (varies ? problem->sequences : ef_min(problem->sequences, 1)); i++) {
        const ef_sequence sequence = ef_sequence_at(problem, i);
        if ((problem->key_lengths.dtype &&
             !check_integer(call, "key_lengths", problem->key_lengths, i, 0, sequence.key_room)) ||
            !check_promise(call, "max_queries", problem->max_queries, sequence.queries) ||
            !check_promise(call, "max_keys", problem->max_keys, sequence.keys))
            return false;
    }
    return true;
}

static bool bind_problem(ef_call *call, const ef_attention_args *args, const ef_operand *operands,
                         int count, ef_attention_problem *problem) {
    if (!check_options(call, args) || !check_dtypes(call, operands, count) ||
        !set_extents(call, operands, problem) || !check_shapes(call, operands, problem))
        return false;
    set_views(args, problem);
    problem->alarm = ef_alarm_of(call);
    return set_options(call, args, problem) && check_lengths(call, problem);
}

/* ---- Plans ----------------------------------------------------------------------------------- */

static bool may_be_tuned(const ef_call *call, const ef_attention_problem *problem) {
    return !call->exec.force_general && problem->sequences > 0 && problem->heads > 0 &&
           problem->queries > 0 && problem->keys > 0 && problem->head_dim > 0 &&
           problem->value_head_dim > 0;
}

/* Otherwise check_lengths has seen them. */
static bool has_unchecked_lengths(const ef_call *call, const ef_attention_problem *problem) {
    return !call->backend->is_synchronous && ef_has_lengths(problem);
}

static void plan_attention(ef_call *call, const void *untyped) {
    const ef_attention_problem *problem = untyped;
    if (may_be_tuned(call, problem) && call->backend->attention &&
        call->backend->attention(call, problem))
        return;
    if (problem->value_head_dim > 0 || problem->lse.dtype) ef_compose_attention(call, problem);
    if (has_unchecked_lengths(call, problem)) {
        const ef_sequence_check check = ef_forward_check(problem);
        call->backend->check_sequences(call, &check);
    }
}

ef_status ef_attention(const ef_attention_args *given, const ef_exec *exec) {
    ef_call call;
    ef_attention_args args;
    if (!ef_begin(&call, __func__, exec) || !ef_import(&call, "args", given, &args, sizeof args))
        return call.status;
    ef_operand operands[FORWARD_SLOTS];
    list_operands(&args, EF_OUTPUT, operands);
    ef_attention_problem problem;
    if (!bind_problem(&call, &args, operands, FORWARD_SLOTS, &problem)) return call.status;
    return ef_run(&call, plan_attention, &problem);
}

typedef struct backward {
    ef_attention_gradient gradient;
    ef_heads dsinks;
    bool add_dsinks;
} backward;

/* For an absent dy: one row of zeros, broadcast. */
static ef_heads take_zeros(ef_call *call, const ef_attention_problem *problem) {
    const ef_extents extents = {1, 1, problem->value_head_dim};
    const ef_map fill = {
        .extents = extents,
        .epilogue = {.scale = 1, .y = ef_take_matrix(call, extents, problem->q.dtype)}};
    if (extents.columns > 0) call->backend->map(call, &fill);
    return (ef_heads){.data = fill.epilogue.y.data,
                      .column_stride = extents.columns > 1,
                      .dtype = problem->q.dtype};
}

static void check_gradient_sequences(ef_call *call, const backward *whole) {
    const ef_attention_gradient *gradient = &whole->gradient;
    const ef_attention_problem *problem = &gradient->forward;
    const int64_t batch = problem->batch, heads = problem->heads, key_heads = problem->key_heads;
    const ef_heads dbias = gradient->dbias;
    const ef_sequence_check check = {
        *problem,
        {{gradient->dq, batch, heads, problem->queries, problem->head_dim, EF_OF_QUERIES},
         {gradient->dk, batch, key_heads, problem->keys, problem->head_dim, EF_OF_KEYS},
         {gradient->dv, batch, key_heads, problem->keys, problem->value_head_dim, EF_OF_KEYS},
         {dbias, dbias.batch_stride ? batch : 1, dbias.head_stride ? heads : 1,
          dbias.row_stride ? problem->queries : 1, dbias.column_stride ? problem->keys : 1,
          EF_OF_ALL},
         {whole->dsinks, 1, heads, 1, 1, EF_OF_ALL}}};
    call->backend->check_sequences(call, &check);
}

static void plan_gradient(ef_call *call, const void *untyped) {
    const backward *whole = untyped;
    ef_attention_gradient gradient = whole->gradient;
    ef_attention_problem *problem = &gradient.forward;
    const bool has_gemms =
        gradient.dq.dtype || gradient.dk.dtype || gradient.dv.dtype || gradient.dbias.dtype;
    if (!has_gemms && !whole->dsinks.dtype) return;
    if (!problem->lse_remainder.dtype)
        problem->lse_remainder = ef_check_bare_heads(
            call, problem->lse, (ef_extents){problem->batch, problem->heads, problem->queries}, 1,
            0);
    if (!gradient.dy.dtype) gradient.dy = take_zeros(call, problem);
    if (whole->dsinks.dtype)
        ef_compose_sink_gradient(call, &gradient, whole->dsinks, whole->add_dsinks);
    if (has_gemms && (!may_be_tuned(call, problem) || !call->backend->attention_gradient ||
                      !call->backend->attention_gradient(call, &gradient)))
        ef_compose_attention_gradient(call, &gradient);
    if (has_unchecked_lengths(call, problem)) check_gradient_sequences(call, whole);
}

static ef_attention_args forward_args(const ef_attention_backward_args *args) {
    return (ef_attention_args){.q = args->q,
                               .k = args->k,
                               .v = args->v,
                               .bias = args->bias,
                               .mask = args->mask,
                               .sinks = args->sinks,
                               .query_starts = args->query_starts,
                               .key_starts = args->key_starts,
                               .key_lengths = args->key_lengths,
                               .dropout_state = args->dropout_state,
                               .y = args->y,
                               .lse = args->lse,
                               .lse_remainder = args->lse_remainder,
                               .scale = args->scale,
                               .softcap = args->softcap,
                               .causal_offset = args->causal_offset,
                               .window = args->window,
                               .dropout = args->dropout,
                               .max_queries = args->max_queries,
                               .max_keys = args->max_keys,
                               .bottom_right = args->bottom_right,
                               .reserved = args->reserved};
}

static ef_heads gradient_of(ef_gradient gradient, int64_t last) {
    return heads_of(gradient.tensor && !ef_is_empty(gradient.tensor) ? gradient.tensor : NULL,
                    last);
}

ef_status ef_attention_backward(const ef_attention_backward_args *given, const ef_exec *exec) {
    ef_call call;
    ef_attention_backward_args args;
    if (!ef_begin(&call, __func__, exec) || !ef_import(&call, "args", given, &args, sizeof args))
        return call.status;

    const ef_attention_args forward = forward_args(&args);
    ef_operand operands[BACKWARD_SLOTS] = {
        [DY] = {"dy", args.dy, .flags = 0},
        [DLSE] = {"dlse", args.dlse, .flags = EF_STATISTIC},
        [DQ] = {"dq", args.dq.tensor, .flags = EF_OUTPUT},
        [DK] = {"dk", args.dk.tensor, .flags = EF_OUTPUT},
        [DV] = {"dv", args.dv.tensor, .flags = EF_OUTPUT},
        [DBIAS] = {"dbias", args.dbias.tensor, .flags = EF_OUTPUT},
        [DSINKS] = {"dsinks", args.dsinks.tensor, .flags = EF_OUTPUT},
    };
    list_operands(&forward, EF_REQUIRED, operands);
    ef_attention_problem problem;
    if (!ef_require(&call, args.dy || args.dlse, "dy and dlse are both null") ||
        !ef_require(&call, args.bias || !args.dbias.tensor, "dbias needs bias") ||
        !ef_require(&call, args.sinks || !args.dsinks.tensor, "dsinks needs sinks") ||
        !bind_problem(&call, &forward, operands, BACKWARD_SLOTS, &problem))
        return call.status;
    static const int shaped_like[] = {Y, LSE, Q, K, V, BIAS, SINKS};
    for (int slot = DY; slot < BACKWARD_SLOTS; slot++)
        if (!ef_check_same_shape(&call, &operands[shaped_like[slot - DY]], &operands[slot]))
            return call.status;

    const backward whole = {.gradient = {.forward = problem,
                                         .dy = heads_of(args.dy, 3),
                                         .dlse = heads_of(args.dlse, 2),
                                         .dq = gradient_of(args.dq, 3),
                                         .dk = gradient_of(args.dk, 3),
                                         .dv = gradient_of(args.dv, 3),
                                         .dbias = gradient_of(args.dbias, 3),
                                         .add_dq = args.dq.add,
                                         .add_dk = args.dk.add,
                                         .add_dv = args.dv.add,
                                         .add_dbias = args.dbias.add},
                            .dsinks = gradient_of(args.dsinks, 1),
                            .add_dsinks = args.dsinks.add};
    return ef_run(&call, plan_gradient, &whole);
}
