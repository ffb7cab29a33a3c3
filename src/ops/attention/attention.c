/* ef_attention and its backward: the checks, and the choice between tuned and general. */
#include "ops/attention/attention.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "core/tensor.h"
#include "ops/attention/general.h"
#include "ops/bare_lse.h"

enum { Q, K, V, BIAS, MASK, SINKS, QUERY_STARTS, KEY_STARTS, KEY_LENGTHS, DROPOUT_STATE };
enum { Y = DROPOUT_STATE + 1, LSE, LSE_REMAINDER, FORWARD_SLOTS };
enum { DY = FORWARD_SLOTS, DLSE, DQ, DK, DV, DBIAS, DSINKS, BACKWARD_SLOTS };
enum { RANK = 4 };

/* `results` has the flags of y and the lse. The axes are Q and K for Sq and Sk, G for Hk, and E for
 * Dv. */
static void list_operands(const ef_attention_args *args, uint32_t results, ef_operand *operands) {
    const ef_operand list[FORWARD_SLOTS] = {
        [Q] = {"q", args->q, "BHQD", EF_REQUIRED},
        [K] = {"k", args->k, "BGKD", EF_REQUIRED},
        [V] = {"v", args->v, "BGKE", EF_REQUIRED},
        [BIAS] = {"bias", args->bias, "BHQK", EF_BROADCASTS},
        [MASK] = {"mask", args->mask, "BHQK", EF_BROADCASTS | EF_BOOLEAN},
        [SINKS] = {"sinks", args->sinks, "H", 0},
        [QUERY_STARTS] = {"query_starts", args->query_starts, "S", EF_INDICES},
        [KEY_STARTS] = {"key_starts", args->key_starts, "S", EF_INDICES},
        [KEY_LENGTHS] = {"key_lengths", args->key_lengths, "L", EF_INDICES},
        [DROPOUT_STATE] = ef_dropout_operand(args->dropout_state),
        [Y] = {"y", args->y, "BHQE", results | EF_REQUIRED},
        [LSE] = {"lse", args->lse, "BHQ", results | EF_STATISTIC},
        [LSE_REMAINDER] = {"lse_remainder", args->lse_remainder, "BHQ",
                           (results & EF_OUTPUT) | EF_STATISTIC},
    };
    memcpy(operands, list, sizeof list);
}

/* ---- Options --------------------------------------------------------------------------------- */

/* Brings the offset and the window into a range that cannot overflow, hiding the same keys. */
static void set_causal_rule(ef_call *call, const ef_attention_args *args,
                            ef_attention_problem *problem) {
    const int64_t limit = EF_MAX_BYTES / 2;
    const int64_t offset = ef_read_integer(call, "causal_offset", args->causal_offset, 0);
    const int64_t window = ef_read_integer(call, "window", args->window, 0);
    problem->bottom_right = args->bottom_right;
    problem->causal = args->causal_offset.given || args->bottom_right;
    problem->causal_offset = ef_confine(offset, -limit, limit);
    if (args->window.given && ef_require(call, window > 0, "window must be above 0") &&
        ef_require(call, problem->causal,
                   "window needs a causal rule: causal_offset or bottom_right"))
        problem->window = ef_confine(window - (offset > limit ? offset - limit : 0), 1, 4 * limit);
}

static void set_options(ef_call *call, const ef_attention_args *args,
                        ef_attention_problem *problem) {
    const double usual_scale = 1 / sqrt((double)ef_max(problem->head_dim, 1));
    problem->scale = ef_read_number(call, "scale", args->scale, usual_scale);
    problem->softcap = ef_read_softcap(call, args->softcap);
    set_causal_rule(call, args, problem);

    ef_require(call, args->max_queries >= 0, "max_queries is negative");
    ef_require(call, args->max_keys >= 0, "max_keys is negative");
    problem->max_queries =
        args->max_queries ? ef_min(args->max_queries, problem->queries) : problem->queries;
    problem->max_keys = args->max_keys ? ef_min(args->max_keys, problem->keys) : problem->keys;

    const ef_dropout dropout =
        ef_read_dropout(call, "dropout", args->dropout, args->dropout_state, 0);
    problem->dropout_state = dropout.state;
    problem->dropout_threshold = dropout.threshold;
    problem->dropout_scale = dropout.scale;
}

/* ---- Tensors --------------------------------------------------------------------------------- */

/* What the letters of the table leave to check. */
static void check_extents(ef_call *call, const ef_attention_args *args,
                          const ef_attention_problem *problem) {
    if (problem->key_heads == 0 ? problem->heads != 0 : problem->heads % problem->key_heads != 0)
        ef_refuse(call, "k has shape %s, whose heads do not divide those of q's %s",
                  ef_shape_of(args->k).text, ef_shape_of(args->q).text);
    ef_require(call, !args->query_starts || problem->batch == 1,
               "with query_starts, q must have a batch of 1");
    ef_require(call, problem->sequences >= 0,
               "query_starts has shape [0], but must be [sequences + 1]");
    if (args->key_lengths && args->key_lengths->shape[0] != problem->sequences)
        ef_refuse(call, "key_lengths has shape %s, but must be [%" PRId64 "]",
                  ef_shape_of(args->key_lengths).text, problem->sequences);
    int64_t bytes = ef_times(ef_max(problem->keys, 1), sizeof(double));
    for (int axis = 0; axis < RANK - 1; axis++)
        bytes = ef_times(bytes, ef_max(args->q->shape[axis], 1));
    ef_require(call, bytes <= EF_MAX_BYTES,
               "q and k give the scores a shape whose byte count overflows");
    ef_require(call, problem->keys <= EF_MAX_REPEATS, "k has more than 2^38 keys");
}

ef_heads ef_heads_of(const ef_tensor *tensor, int64_t last) {
    if (!tensor) return (ef_heads){0};
    int64_t strides[RANK] = {0};
    for (int64_t axis = 0; axis < tensor->rank; axis++)
        if (tensor->shape[axis] > 1)
            strides[last + 1 - tensor->rank + axis] = tensor->strides[axis];
    return (ef_heads){ef_data_of(tensor), strides[0], strides[1],
                      strides[2],         strides[3], tensor->dtype};
}

static ef_attention_problem problem_of(const ef_call *call, const ef_attention_args *args,
                                       const int64_t *extents) {
    return (ef_attention_problem){.batch = extents['B'],
                                  .heads = extents['H'],
                                  .key_heads = extents['G'],
                                  .queries = extents['Q'],
                                  .keys = extents['K'],
                                  .head_dim = extents['D'],
                                  .value_head_dim = extents['E'],
                                  .sequences = args->query_starts ? extents['S'] - 1 : extents['B'],
                                  .q = ef_heads_of(args->q, 3),
                                  .k = ef_heads_of(args->k, 3),
                                  .v = ef_heads_of(args->v, 3),
                                  .bias = ef_heads_of(args->bias, 3),
                                  .mask = ef_heads_of(args->mask, 3),
                                  .sinks = ef_heads_of(args->sinks, 1),
                                  .y = ef_heads_of(args->y, 3),
                                  .lse = ef_heads_of(args->lse, 2),
                                  .lse_remainder = ef_heads_of(args->lse_remainder, 2),
                                  .query_starts = ef_integers_of(args->query_starts),
                                  .key_starts = ef_integers_of(args->key_starts),
                                  .key_lengths = ef_integers_of(args->key_lengths),
                                  .alarm = ef_alarm_of(call)};
}

/* ---- Lengths --------------------------------------------------------------------------------- */

static void check_integer(ef_call *call, const char *name, ef_integers vector, int64_t index,
                          int64_t lowest, int64_t highest) {
    const int64_t value = vector.dtype ? ef_integer_at(vector, index) : lowest;
    if (value < lowest || value > highest)
        ef_refuse(call, "%s[%" PRId64 "] is %" PRId64 ", but must be from %" PRId64 " to %" PRId64,
                  name, index, value, lowest, highest);
}

static void check_starts(ef_call *call, const char *name, ef_integers starts, int64_t sequences,
                         int64_t extent) {
    for (int64_t i = 0; starts.dtype && i <= sequences && call->status == EF_OK; i++)
        check_integer(call, name, starts, i, i ? ef_integer_at(starts, i - 1) : 0, extent);
}

static void check_promise(ef_call *call, const char *name, int64_t promised, int64_t found) {
    if (found > promised)
        ef_refuse(call, "%s is %" PRId64 ", but a sequence has %" PRId64, name, promised, found);
}

/* Lengths in tensors are checked here only if the host can read them without waiting. */
static void check_lengths(ef_call *call, const ef_attention_problem *problem) {
    const bool varies = ef_has_lengths(problem);
    const int64_t count = varies ? problem->sequences : ef_min(problem->sequences, 1);
    if (!problem->query_starts.dtype && count > 0)
        check_promise(call, "max_queries", problem->max_queries, problem->queries);
    if (varies && !ef_host_reads(call)) return;
    check_starts(call, "query_starts", problem->query_starts, count, problem->queries);
    check_starts(call, "key_starts", problem->key_starts, count, problem->keys);
    for (int64_t i = 0; i < count && call->status == EF_OK; i++) {
        const ef_sequence sequence = ef_sequence_at(problem, i);
        check_integer(call, "key_lengths", problem->key_lengths, i, 0, sequence.key_room);
        check_promise(call, "max_queries", problem->max_queries, sequence.queries);
        check_promise(call, "max_keys", problem->max_keys, sequence.keys);
    }
}

static void read_problem(ef_call *call, const ef_attention_args *args, const ef_named_axes *named,
                         ef_attention_problem *problem) {
    ef_require(call, !args->query_starts == !args->key_starts,
               "query_starts and key_starts need each other");
    *problem = problem_of(call, args, named->extents);
    check_extents(call, args, problem);
    set_options(call, args, problem);
    check_lengths(call, problem);
}

void ef_read_attention(ef_call *call, const ef_attention_args *args,
                       ef_attention_problem *problem) {
    ef_operand operands[FORWARD_SLOTS];
    ef_named_axes named;
    list_operands(args, 0, operands);
    if (call->status == EF_OK && ef_name_axes(call, operands, FORWARD_SLOTS, &named))
        read_problem(call, args, &named, problem);
}

static bool bind_problem(ef_call *call, const ef_attention_args *args, const ef_operand *operands,
                         int count, ef_attention_problem *problem) {
    ef_check_reserved(call, args->reserved);
    ef_check_remainder(call, args->lse, args->lse_remainder);
    ef_named_axes named;
    if (!ef_bind_named(call, operands, count, &named)) return false;
    ef_check_unmixed_f64(call, operands, count);
    read_problem(call, args, &named, problem);
    return true;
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

void ef_plan_attention(ef_call *call, const void *untyped) {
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
    ef_begin(&call, __func__, exec, given, &args, sizeof args);
    ef_operand operands[FORWARD_SLOTS];
    list_operands(&args, EF_OUTPUT, operands);
    ef_attention_problem problem;
    if (!bind_problem(&call, &args, operands, FORWARD_SLOTS, &problem)) return call.status;
    return ef_run(&call, ef_plan_attention, &problem);
}

/* For an absent dy: one row of zeros, broadcast. */
static ef_heads take_zeros(ef_call *call, int64_t columns, ef_dtype dtype) {
    const ef_matrix row = ef_copy_of(call, (ef_matrix){0}, (ef_extents){1, 1, columns}, dtype);
    return (ef_heads){.data = row.data, .column_stride = columns > 1, .dtype = dtype};
}

static ef_matrix by_rows(ef_heads lse) {
    return (ef_matrix){lse.data, lse.batch_stride, lse.head_stride, lse.row_stride, lse.dtype};
}

/* As ef_check_bare_lse. */
static ef_heads check_bare_lse(ef_call *call, const ef_attention_problem *problem) {
    const ef_heads lse = problem->lse;
    const ef_extents extents = {problem->batch, problem->heads, problem->queries};
    if (ef_has_none(extents)) return (ef_heads){0};
    const ef_heads remainder = call->backend->is_synchronous
                                   ? (ef_heads){0}
                                   : ef_take_heads(call, ef_query_shape(problem, 1), lse.dtype, 1);
    call->backend->check_lse(call,
                             &(ef_lse_check){extents, 1, 0, by_rows(lse), by_rows(remainder)});
    return remainder;
}

static void check_gradient_sequences(ef_call *call, const ef_attention_backward_problem *whole) {
    const ef_attention_gradient *gradient = &whole->gradient;
    const ef_attention_problem *problem = &gradient->forward;
    const ef_sequence_check check = {
        *problem,
        {{gradient->dq, ef_query_shape(problem, problem->head_dim), EF_OF_QUERIES},
         {gradient->dk, ef_key_shape(problem, problem->head_dim), EF_OF_KEYS},
         {gradient->dv, ef_key_shape(problem, problem->value_head_dim), EF_OF_KEYS},
         {gradient->dbias, ef_bias_shape(problem, gradient->dbias), EF_OF_ALL},
         {whole->dsinks, {1, problem->heads, 1, 1}, EF_OF_ALL}}};
    call->backend->check_sequences(call, &check);
}

void ef_plan_attention_gradient(ef_call *call, const void *untyped) {
    const ef_attention_backward_problem *whole = untyped;
    ef_attention_gradient gradient = whole->gradient;
    ef_attention_problem *problem = &gradient.forward;
    const bool has_gemms =
        gradient.dq.dtype || gradient.dk.dtype || gradient.dv.dtype || gradient.dbias.dtype;
    if (!has_gemms && !whole->dsinks.dtype) return;
    if (!problem->lse_remainder.dtype) problem->lse_remainder = check_bare_lse(call, problem);
    if (!gradient.dy.dtype)
        gradient.dy = take_zeros(call, problem->value_head_dim, problem->q.dtype);
    if (whole->dsinks.dtype)
        ef_compose_sink_gradient(call, &gradient, whole->dsinks, whole->add_dsinks);
    if (has_gemms && (!may_be_tuned(call, problem) || !call->backend->attention_gradient ||
                      !call->backend->attention_gradient(call, &gradient)))
        ef_compose_attention_gradient(call, &gradient);
    if (has_unchecked_lengths(call, problem)) check_gradient_sequences(call, whole);
}

/* The two structs start with the same tensors, and end with the same options. */
static ef_attention_args forward_args(const ef_attention_backward_args *args) {
    enum {
        TENSORS = offsetof(ef_attention_args, scale),
        OPTIONS = sizeof(ef_attention_args) - TENSORS
    };
    _Static_assert(OPTIONS == sizeof *args - offsetof(ef_attention_backward_args, scale),
                   "options");
    ef_attention_args forward;
    memcpy(&forward, args, TENSORS);
    memcpy((char *)&forward + TENSORS, (const char *)(args + 1) - OPTIONS, OPTIONS);
    return forward;
}

static ef_heads gradient_of(ef_gradient gradient, int64_t last) {
    return ef_heads_of(gradient.tensor && !ef_is_empty(gradient.tensor) ? gradient.tensor : NULL,
                       last);
}

ef_status ef_attention_backward(const ef_attention_backward_args *given, const ef_exec *exec) {
    ef_call call;
    ef_attention_backward_args args;
    ef_begin(&call, __func__, exec, given, &args, sizeof args);
    const ef_attention_args forward = forward_args(&args);
    ef_operand operands[BACKWARD_SLOTS] = {
        [DY] = {"dy", args.dy, "BHQE", 0},
        [DLSE] = {"dlse", args.dlse, "BHQ", EF_STATISTIC},
        [DQ] = {"dq", args.dq.tensor, "BHQD", EF_OUTPUT},
        [DK] = {"dk", args.dk.tensor, "BGKD", EF_OUTPUT},
        [DV] = {"dv", args.dv.tensor, "BGKE", EF_OUTPUT},
        [DBIAS] = {"dbias", args.dbias.tensor, "BHQK", EF_BROADCASTS | EF_OUTPUT},
        [DSINKS] = {"dsinks", args.dsinks.tensor, "H", EF_OUTPUT},
    };
    list_operands(&forward, EF_REQUIRED, operands);
    ef_attention_problem problem;
    ef_require(&call, args.dy || args.dlse, "dy and dlse are both null");
    ef_require(&call, args.bias || !args.dbias.tensor, "dbias needs bias");
    ef_require(&call, args.sinks || !args.dsinks.tensor, "dsinks needs sinks");
    if (!bind_problem(&call, &forward, operands, BACKWARD_SLOTS, &problem)) return call.status;
    ef_check_same_shape(&call, &operands[BIAS], &operands[DBIAS]);

    const ef_attention_backward_problem whole = {.gradient = {.forward = problem,
                                                              .dy = ef_heads_of(args.dy, 3),
                                                              .dlse = ef_heads_of(args.dlse, 2),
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
    return ef_run(&call, ef_plan_attention_gradient, &whole);
}
