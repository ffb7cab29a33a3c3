/* ef_merge_attention and its backward. */
#include "core/error.h"
#include "core/operands.h"
#include "core/tensor.h"
#include "ops/bare_lse.h"

enum {
    PART_Y,
    PART_LSE,
    PART_LSE_REMAINDER,
    Y,
    LSE,
    LSE_REMAINDER,
    DY,
    DLSE,
    DPART_Y,
    DPART_LSE,
    SLOTS
};

/* Which of part_y's outer axes each tensor has. */
static const struct {
    bool parts, columns;
} axes_of[SLOTS] = {
    [PART_Y] = {true, true},     [PART_LSE] = {true, false}, [PART_LSE_REMAINDER] = {true, false},
    [Y] = {false, true},         [DY] = {false, true},       [DPART_Y] = {true, true},
    [DPART_LSE] = {true, false},
};

/* The backend takes this many of the axes between the parts and the columns at once. */
enum { INNER_AXES = 3 };

typedef struct merge {
    ef_operand operands[SLOTS];
    bool add_dpart_y, add_dpart_lse;
    int axis_count;            /* at least INNER_AXES */
    int64_t axes[EF_MAX_RANK]; /* of part_y, from the inside out; 0 for a filler */
    int64_t extents[EF_MAX_RANK];
} merge;

static int64_t stride_of(const ef_tensor *tensor, int64_t axis) {
    return tensor->shape[axis] > 1 ? tensor->strides[axis] : 0;
}

/* The tensor at one index of the outer axes. */
static ef_parts view_of(const merge *whole, int slot, int64_t outer) {
    const ef_tensor *tensor = whole->operands[slot].tensor;
    if (!tensor) return (ef_parts){0};
    int64_t strides[EF_MAX_RANK] = {0}, offset = 0;
    for (int i = 0; i < whole->axis_count; i++) {
        if (whole->axes[i]) strides[i] = stride_of(tensor, whole->axes[i] - !axes_of[slot].parts);
        if (i < INNER_AXES) continue;
        offset += outer % whole->extents[i] * strides[i];
        outer /= whole->extents[i];
    }
    return (ef_parts){
        {.data = ef_data_of(tensor) + offset * ef_element_size(tensor->dtype),
         .batch_stride = strides[2],
         .head_stride = strides[1],
         .row_stride = strides[0],
         .column_stride = axes_of[slot].columns ? stride_of(tensor, tensor->rank - 1) : 0,
         .dtype = tensor->dtype},
        axes_of[slot].parts ? stride_of(tensor, 0) : 0};
}

static ef_merge_problem problem_at(const merge *whole, int64_t outer) {
    const ef_tensor *part_y = whole->operands[PART_Y].tensor;
    return (ef_merge_problem){.rows = whole->extents[0] * whole->extents[1] * whole->extents[2],
                              .parts = part_y->shape[0],
                              .heads = whole->extents[1],
                              .height = whole->extents[0],
                              .columns = part_y->shape[part_y->rank - 1],
                              .part_y = view_of(whole, PART_Y, outer),
                              .part_lse = view_of(whole, PART_LSE, outer),
                              .part_lse_remainder = view_of(whole, PART_LSE_REMAINDER, outer),
                              .y = view_of(whole, Y, outer).first,
                              .lse = view_of(whole, LSE, outer).first,
                              .lse_remainder = view_of(whole, LSE_REMAINDER, outer).first,
                              .dy = view_of(whole, DY, outer).first,
                              .dlse = view_of(whole, DLSE, outer).first,
                              .dpart_y = view_of(whole, DPART_Y, outer),
                              .dpart_lse = view_of(whole, DPART_LSE, outer),
                              .add_dpart_y = whole->add_dpart_y,
                              .add_dpart_lse = whole->add_dpart_lse};
}

/* All the parts of a row share one stand-in for their remainders. */
static ef_parts check_parts(ef_call *call, const merge *whole, int64_t outer) {
    const ef_parts lse = view_of(whole, PART_LSE, outer);
    const ef_extents extents = {whole->extents[2], whole->extents[1], whole->extents[0]};
    const int64_t parts = whole->operands[PART_LSE].tensor->shape[0];
    return (ef_parts){ef_check_bare_heads(call, lse.first, extents, parts, lse.stride), 0};
}

/* The indices of the outer axes; 0 if there is nothing to write. */
static int64_t count_problems(const merge *whole) {
    bool writes = false;
    for (const ef_operand *operand = whole->operands; operand < whole->operands + SLOTS; operand++)
        writes |= operand->flags & EF_OUTPUT && operand->tensor && !ef_is_empty(operand->tensor);
    int64_t count = writes;
    for (int i = INNER_AXES; i < whole->axis_count; i++) count *= whole->extents[i];
    return count;
}

static void plan_merge(ef_call *call, const void *untyped) {
    const merge *whole = untyped;
    const int64_t count = count_problems(whole), used = call->used;
    const bool is_bare = !whole->operands[PART_LSE_REMAINDER].tensor;
    /* A refusal must come before anything is written. */
    const bool checks_first = is_bare && call->backend->is_synchronous;
    for (int64_t outer = 0; checks_first && ef_running(call) && outer < count; outer++)
        check_parts(call, whole, outer);
    for (int64_t outer = 0; outer < count;
         outer = ef_next_start(call, outer, 1, count, EF_ALIGNMENT_PERIOD)) {
        ef_merge_problem problem = problem_at(whole, outer);
        if (is_bare && !checks_first) problem.part_lse_remainder = check_parts(call, whole, outer);
        call->backend->merge_attention(call, &problem);
        call->used = used;
    }
}

/* `whole` has its other operands already. */
static ef_status run_merge(ef_call *call, merge *whole, const ef_tensor *part_y,
                           const ef_tensor *part_lse, const ef_tensor *part_lse_remainder) {
    ef_operand *operands = whole->operands;
    operands[PART_Y] = (ef_operand){"part_y", part_y, .flags = EF_REQUIRED};
    operands[PART_LSE] = (ef_operand){"part_lse", part_lse, .flags = EF_REQUIRED | EF_STATISTIC};
    operands[PART_LSE_REMAINDER] =
        (ef_operand){"part_lse_remainder", part_lse_remainder, .flags = EF_STATISTIC};
    if (!ef_check_operands(call, operands, SLOTS)) return call->status;
    if (part_y->rank < 2) {
        ef_fail(call, EF_INVALID_ARGUMENT, "part_y has shape %s, but must be [P, ..., Dv]",
                ef_shape_of(part_y).text);
        return call->status;
    }
    for (int slot = 0; slot < SLOTS; slot++) {
        const int64_t first = !axes_of[slot].parts, end = part_y->rank - !axes_of[slot].columns;
        if (!ef_check_shape(call, &operands[slot], end - first, part_y->shape + first))
            return call->status;
    }

    for (int64_t axis = part_y->rank - 2; axis > 0; axis--) {
        if (part_y->shape[axis] == 1) continue;
        whole->axes[whole->axis_count] = axis;
        whole->extents[whole->axis_count++] = part_y->shape[axis];
    }
    while (whole->axis_count < INNER_AXES) whole->extents[whole->axis_count++] = 1;
    return ef_run(call, plan_merge, whole);
}

ef_status ef_merge_attention(const ef_merge_attention_args *given, const ef_exec *exec) {
    ef_call call;
    ef_merge_attention_args args;
    if (!ef_begin(&call, __func__, exec) || !ef_import(&call, "args", given, &args, sizeof args) ||
        !ef_check_remainder(&call, args.lse, args.lse_remainder))
        return call.status;
    merge whole = {.operands = {
                       [Y] = {"y", args.y, .flags = EF_OUTPUT | EF_REQUIRED},
                       [LSE] = {"lse", args.lse, .flags = EF_OUTPUT | EF_STATISTIC},
                       [LSE_REMAINDER] = {"lse_remainder", args.lse_remainder,
                                          .flags = EF_OUTPUT | EF_STATISTIC},
                   }};
    return run_merge(&call, &whole, args.part_y, args.part_lse, args.part_lse_remainder);
}

ef_status ef_merge_attention_backward(const ef_merge_attention_backward_args *given,
                                      const ef_exec *exec) {
    ef_call call;
    ef_merge_attention_backward_args args;
    if (!ef_begin(&call, __func__, exec) || !ef_import(&call, "args", given, &args, sizeof args) ||
        !ef_require(&call, args.dy || args.dlse, "dy and dlse are both null"))
        return call.status;
    merge whole = {.operands =
                       {
                           [DY] = {"dy", args.dy, .flags = 0},
                           [DLSE] = {"dlse", args.dlse, .flags = EF_STATISTIC},
                           [DPART_Y] = {"dpart_y", args.dpart_y.tensor, .flags = EF_OUTPUT},
                           [DPART_LSE] = {"dpart_lse", args.dpart_lse.tensor,
                                          .flags = EF_OUTPUT | EF_STATISTIC},
                       },
                   .add_dpart_y = args.dpart_y.add,
                   .add_dpart_lse = args.dpart_lse.add};
    return run_merge(&call, &whole, args.part_y, args.part_lse, args.part_lse_remainder);
}
