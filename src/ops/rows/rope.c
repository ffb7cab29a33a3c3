/* ef_rope and its backward. */
#include "ops/rows/rope.h"

#include <inttypes.h>

#include "core/tensor.h"

void ef_list_tables(ef_table *table, const ef_tensor *cos, const ef_tensor *sin) {
    const uint32_t flags = EF_BROADCASTS | (cos || sin ? EF_REQUIRED : 0);
    ef_list(table, (ef_operand){"cos", cos, "MR", flags});
    ef_list(table, (ef_operand){"sin", sin, "MR", flags});
}

int64_t ef_check_tables(ef_call *call, const ef_tensor *cos, const ef_tensor *sin,
                        int64_t head_dim) {
    if (!cos) return 0;
    const int64_t rotated = cos->rank > 0 ? cos->shape[cos->rank - 1] : 1;
    if (rotated % 2 != 0 || rotated > head_dim)
        ef_refuse(call, "cos has shape %s, but its last extent must be even, and at most %" PRId64,
                  ef_shape_of(cos).text, head_dim);
    ef_check_same_shape(call, &(ef_operand){"cos", .tensor = cos},
                        &(ef_operand){"sin", .tensor = sin});
    return rotated;
}

ef_heads ef_check_positions(ef_call *call, const ef_tensor *positions, int64_t batch,
                            int64_t tokens, int64_t capacity) {
    ef_tensor all;
    if (call->status != EF_OK) return (ef_heads){0};
    if (ef_broadcast(positions, 2, (int64_t[]){batch, tokens}, &all) != EF_OK) {
        ef_refuse(call, "positions has shape %s, but must broadcast to [%" PRId64 ", %" PRId64 "]",
                  ef_shape_of(positions).text, batch, tokens);
        return (ef_heads){0};
    }
    const ef_heads heads = {ef_data_of(&all), all.strides[0], .row_stride = all.strides[1],
                            .dtype = all.dtype};
    /* Each is read once, however often it is broadcast. */
    if (!heads.batch_stride) batch = ef_min(batch, 1);
    if (!heads.row_stride) tokens = ef_min(tokens, 1);
    for (int64_t i = 0; ef_host_reads(call) && call->status == EF_OK && i < batch * tokens; i++) {
        const int64_t position = ef_integer_at((ef_integers){heads.data, 1, heads.dtype},
                                               ef_row_offset(&heads, i / tokens, 0, i % tokens));
        if (position < 0 || position >= capacity)
            ef_refuse(call, "positions has %" PRId64 ", but the cache's capacity is %" PRId64,
                      position, capacity);
    }
    return heads;
}

int64_t ef_check_cache(ef_call *call, const char *name, const ef_tensor *cache,
                       ef_heads_shape shape) {
    const int64_t capacity = cache->rank == 4 ? cache->shape[2] : shape.rows;
    ef_check_shape(call, name, cache, 4,
                   (int64_t[]){shape.batch, shape.heads, capacity, shape.columns});
    if (cache->rank == 4 && shape.columns > 1 && cache->strides[3] != 1 && !ef_is_empty(cache))
        ef_refuse(call, "%s is a cache, so its last axis must be contiguous", name);
    return capacity;
}

/* ---- Plans ----------------------------------------------------------------------------------- */

/* The source is x or dy, and the result y or dx. A backward's x is what it `kept`. */
enum { SOURCE, RESULT, KEPT, COS, SIN, TENSORS };

/* A checked call, in either direction. */
typedef struct rope {
    ef_table table;
    const ef_tensor *tensors[TENSORS];
    ef_listed_norm norm;
    ef_rope_problem problem; /* without its tensors or its shape */
    bool backward, add;
} rope;

/* A leading axis, or several that every tensor steps through evenly. */
typedef struct axis {
    int64_t extent, strides[TENSORS];
} axis;

enum { BATCH, HEADS, ROWS, AXES };

static axis axis_of(const ef_tensor *tensors, int64_t index) {
    axis own = {.extent = tensors[SOURCE].shape[index]};
    for (int i = 0; i < TENSORS; i++)
        if (tensors[i].dtype && tensors[i].shape[index] > 1)
            own.strides[i] = tensors[i].strides[index];
    return own;
}

/* Lists the leading axes that are longer than 1, by the source's strides from the least on. */
static int list_axes(const ef_tensor *tensors, axis *axes) {
    int count = 0;
    for (int64_t index = tensors[SOURCE].rank - 2; index >= 0; index--) {
        const axis next = axis_of(tensors, index);
        if (next.extent == 1) continue;
        int place = count++;
        for (; place > 0 &&
               ef_magnitude(axes[place - 1].strides[SOURCE]) > ef_magnitude(next.strides[SOURCE]);
             place--)
            axes[place] = axes[place - 1];
        axes[place] = next;
    }
    int kept = count > 0;
    for (int next = 1; next < count; next++) {
        axis *inner = &axes[kept - 1];
        bool joins = true;
        for (int i = 0; i < TENSORS; i++)
            joins &= axes[next].strides[i] == inner->extent * inner->strides[i];
        if (joins)
            inner->extent *= axes[next].extent;
        else
            axes[kept++] = axes[next];
    }
    return kept;
}

/* The heads are the innermost axis along which the tables stand still. Fails on over three axes. */
static bool choose_axes(const ef_tensor *tensors, axis chosen[AXES]) {
    axis axes[EF_MAX_RANK];
    const int count = list_axes(tensors, axes);
    if (count > AXES) return false;
    int heads = count == AXES ? 0 : -1;
    for (int i = count - 1; count > 1 && i >= 0; i--)
        if (axes[i].strides[COS] == 0 && axes[i].strides[SIN] == 0) heads = i;
    chosen[BATCH] = chosen[HEADS] = chosen[ROWS] = (axis){.extent = 1};
    for (int i = 0, others = 0; i < count; i++)
        chosen[i == heads ? HEADS : others++ == 0 ? ROWS : BATCH] = axes[i];
    return true;
}

/* Puts a dense tensor in the workspace in place of this one. */
static void stage(ef_call *call, ef_tensor *tensor, ef_dtype dtype, bool copies) {
    const ef_tensor dense = ef_unflatten(ef_take_matrix(call, ef_flat_extents(tensor), dtype),
                                         tensor->rank, tensor->shape);
    if (copies) ef_copy_tensor(call, tensor, &dense, false);
    *tensor = dense;
}

/* A table, with the source's leading axes. */
static ef_tensor stretch(const ef_tensor *table, const ef_tensor *source) {
    ef_tensor whole = *source;
    whole.shape[whole.rank - 1] = table->shape[table->rank - 1];
    ef_broadcast(table, whole.rank, whole.shape, &whole);
    return whole;
}

static bool is_strided(const ef_tensor *tensor) {
    return tensor->shape[tensor->rank - 1] > 1 && tensor->strides[tensor->rank - 1] != 1;
}

/* Gives the tensors and axes as the backend takes them. If one tensor will not do, all but a cache
 * go through the workspace, where they have a single axis. Says whether the result is there. */
static bool arrange(ef_call *call, const rope *whole, ef_tensor *tensors, axis axes[AXES]) {
    const bool scatters = whole->problem.scatters;
    bool suit = !whole->add;
    for (int i = 0; i < TENSORS; i++) {
        tensors[i].dtype = 0;
        if (!whole->tensors[i]) continue;
        tensors[i] = i < COS ? *whole->tensors[i] : stretch(whole->tensors[i], &tensors[SOURCE]);
        suit &= !is_strided(&tensors[i]);
    }
    if (suit && !scatters && choose_axes(tensors, axes)) return false;

    for (int i = 0; i < TENSORS; i++) {
        if (!tensors[i].dtype || (scatters && (i == RESULT || suit))) continue;
        const bool widens = i == RESULT && whole->add && tensors[i].dtype != EF_F64;
        stage(call, &tensors[i], widens ? EF_F32 : tensors[i].dtype, i != RESULT);
    }
    for (int i = 0; scatters && i < AXES; i++) axes[i] = axis_of(tensors, i);
    return !scatters && choose_axes(tensors, axes) && tensors[RESULT].dtype;
}

static ef_heads heads_of(const ef_tensor *tensors, const axis *axes, int which) {
    if (!tensors[which].dtype) return (ef_heads){0};
    return (ef_heads){ef_data_of(&tensors[which]),
                      axes[BATCH].strides[which],
                      axes[HEADS].strides[which],
                      axes[ROWS].strides[which],
                      1,
                      tensors[which].dtype};
}

static void plan(ef_call *call, const void *untyped) {
    const rope *whole = untyped;
    if (ef_is_empty(whole->tensors[SOURCE])) {
        if (whole->backward) ef_clear_gradients(call, whole->table.operands, whole->table.count);
        return;
    }
    ef_tensor tensors[TENSORS];
    axis axes[AXES];
    const bool is_staged = arrange(call, whole, tensors, axes);
    ef_rope_problem problem = whole->problem;
    ef_rotation *rotation = &problem.rotation;
    rotation->shape = (ef_heads_shape){axes[BATCH].extent, axes[HEADS].extent, axes[ROWS].extent,
                                       tensors[SOURCE].shape[tensors[SOURCE].rank - 1]};
    rotation->cos = heads_of(tensors, axes, COS);
    rotation->sin = heads_of(tensors, axes, SIN);
    rotation->rule = ef_rule_of(call, &whole->norm);
    problem.x = heads_of(tensors, axes, SOURCE);
    problem.y = heads_of(tensors, axes, RESULT);
    ef_epilogue room[2];
    if (!whole->backward)
        call->backend->rope(call, &problem);
    else if (problem.y.dtype || ef_learns_norm(&whole->norm))
        call->backend->rope_gradient(
            call, &(ef_rope_gradient){*rotation, heads_of(tensors, axes, KEPT), problem.x,
                                      problem.y, ef_sums_of(&whole->norm, room)});
    if (is_staged) ef_copy_tensor(call, &tensors[RESULT], whole->tensors[RESULT], whole->add);
}

/* The table has the tensors up to KEPT already. */
static bool bind(ef_call *call, rope *whole, const ef_tensor *cos, const ef_tensor *sin,
                 const ef_norm_layer *norm, bool interleaved) {
    ef_table *table = &whole->table;
    ef_named_axes named;
    ef_list_tables(table, cos, sin);
    whole->norm = ef_list_norm(call, table, EF_NORM_NAMES("norm"), norm, "D", whole->backward);
    if (!ef_bind_named(call, table->operands, table->count, &named)) return false;
    ef_check_unmixed_f64(call, table->operands, table->count);
    const int64_t rotated = ef_check_tables(call, cos, sin, named.extents['D']);
    whole->tensors[COS] = rotated > 0 ? cos : NULL;
    whole->tensors[SIN] = rotated > 0 ? sin : NULL;
    whole->problem = (ef_rope_problem){
        .rotation = {.rotated = rotated, .interleaved = interleaved, .normalizes = norm != NULL},
        .alarm = ef_alarm_of(call)};
    return true;
}

ef_status ef_rope(const ef_rope_args *given, const ef_exec *exec) {
    ef_call call;
    ef_rope_args args;
    ef_begin(&call, __func__, exec, given, &args, sizeof args);
    ef_check_reserved(&call, args.reserved);
    ef_require(&call, !args.positions || !args.x || args.x->rank == 4,
               "with positions, x needs a rank of 4");
    rope whole;
    whole.table.count = 0;
    whole.backward = whole.add = false;
    whole.tensors[SOURCE] = args.x;
    whole.tensors[RESULT] = args.y;
    whole.tensors[KEPT] = NULL;
    ef_list(&whole.table,
            (ef_operand){"x", args.x, "MD", EF_REQUIRED | (args.positions ? 0 : EF_IN_PLACE)});
    ef_list(&whole.table, (ef_operand){"y", args.y, args.positions ? NULL : "MD",
                                       EF_REQUIRED | EF_OUTPUT | EF_IN_PLACE});
    ef_list(&whole.table, (ef_operand){"positions", args.positions, NULL, EF_INDICES});
    if (!bind(&call, &whole, args.cos, args.sin, args.norm, args.interleaved)) return call.status;
    if (args.positions && args.x) {
        const ef_heads_shape shape = {args.x->shape[0], args.x->shape[1], args.x->shape[2],
                                      args.x->shape[3]};
        ef_rope_problem *problem = &whole.problem;
        problem->capacity = ef_check_cache(&call, "y", args.y, shape);
        problem->positions =
            ef_check_positions(&call, args.positions, shape.batch, shape.rows, problem->capacity);
        problem->scatters = true;
    }
    return ef_run(&call, plan, &whole);
}

ef_status ef_rope_backward(const ef_rope_backward_args *given, const ef_exec *exec) {
    ef_call call;
    ef_rope_backward_args args;
    ef_begin(&call, __func__, exec, given, &args, sizeof args);
    ef_check_reserved(&call, args.reserved);
    rope whole;
    whole.table.count = 0;
    whole.backward = true;
    whole.add = args.dx.tensor && args.dx.add;
    whole.tensors[SOURCE] = args.dy;
    whole.tensors[RESULT] = args.dx.tensor;
    whole.tensors[KEPT] = args.norm ? args.x : NULL;
    ef_list(&whole.table, (ef_operand){"x", args.x, "MD", args.norm ? EF_REQUIRED : 0});
    ef_list(&whole.table, (ef_operand){"dy", args.dy, "MD", EF_REQUIRED | EF_IN_PLACE});
    ef_list(&whole.table, ef_gradient_operand("dx", args.dx, "MD", EF_IN_PLACE));
    if (!bind(&call, &whole, args.cos, args.sin, args.norm, args.interleaved)) return call.status;
    return ef_run(&call, plan, &whole);
}
