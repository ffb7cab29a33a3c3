/* ef_merge_attention and its backward. */
#include "core/tensor.h"
#include "ops/bare_lse.h"

enum { PART_Y, PART_LSE, PART_LSE_REMAINDER, DPART_Y, DPART_LSE };
enum { Y = DPART_LSE + 1, LSE, LSE_REMAINDER, DY, DLSE, SLOTS };

/* The backend takes this axis of the space too, beside a block's batch and rows. */
enum { OUTER_AXIS = EF_AXIS_BATCH + 1 };

#define PARTS(args)                                                                                \
    [PART_Y] = {"part_y", (args).part_y, "PMN", EF_REQUIRED},                                      \
    [PART_LSE] = {"part_lse", (args).part_lse, "PM", EF_REQUIRED | EF_STATISTIC},                  \
    [PART_LSE_REMAINDER] = {"part_lse_remainder", (args).part_lse_remainder, "PM", EF_STATISTIC}

typedef struct merge {
    const ef_operand *operands;
    int64_t parts;
    ef_space space; /* of the first part */
} merge;

static ef_heads heads_of(const ef_block *block, int slot) {
    const ef_matrix part = ef_part(block, slot);
    if (!ef_present(part)) return (ef_heads){0};
    const int64_t outer = block->space->views[slot].strides[OUTER_AXIS];
    return (ef_heads){part.data,          outer,     part.batch_stride, part.row_stride,
                      part.column_stride, part.dtype};
}

/* It is 0 for the stand-in of the remainders, which all the parts of a row share. */
static int64_t part_stride(const merge *whole, int slot) {
    return whole->operands[slot].tensor && whole->parts > 1
               ? whole->operands[slot].tensor->strides[0]
               : 0;
}

static ef_parts parts_of(const merge *whole, const ef_block *block, int slot) {
    return (ef_parts){heads_of(block, slot), part_stride(whole, slot)};
}

static void plan_merge(ef_call *call, const void *untyped) {
    const merge *whole = untyped;
    bool writes = false;
    for (const ef_operand *operand = whole->operands; operand < whole->operands + SLOTS; operand++)
        writes |= operand->flags & EF_OUTPUT && operand->tensor && !ef_is_empty(operand->tensor);
    if (!writes) return;

    ef_space space = whole->space;
    if (!space.views[PART_LSE_REMAINDER].dtype)
        space.views[PART_LSE_REMAINDER] = ef_check_bare_lse(
            call, &space, &space.views[PART_LSE], whole->parts, part_stride(whole, PART_LSE));
    const int64_t outer = space.extents[OUTER_AXIS];
    space.extents[OUTER_AXIS] = 1;
    for (ef_block block = ef_whole_block(&space); block.valid; ef_next_block(call, &block)) {
        const ef_merge_problem problem = {.rows = outer * block.extents.batch * block.extents.rows,
                                          .parts = whole->parts,
                                          .heads = block.extents.batch,
                                          .height = block.extents.rows,
                                          .columns = block.extents.columns,
                                          .part_y = parts_of(whole, &block, PART_Y),
                                          .part_lse = parts_of(whole, &block, PART_LSE),
                                          .part_lse_remainder =
                                              parts_of(whole, &block, PART_LSE_REMAINDER),
                                          .y = heads_of(&block, Y),
                                          .lse = heads_of(&block, LSE),
                                          .lse_remainder = heads_of(&block, LSE_REMAINDER),
                                          .dy = heads_of(&block, DY),
                                          .dlse = heads_of(&block, DLSE),
                                          .dpart_y = parts_of(whole, &block, DPART_Y),
                                          .dpart_lse = parts_of(whole, &block, DPART_LSE),
                                          .add_dpart_y = ef_adds(&whole->operands[DPART_Y]),
                                          .add_dpart_lse = ef_adds(&whole->operands[DPART_LSE])};
        call->backend->merge_attention(call, &problem);
    }
}

static ef_status run_merge(ef_call *call, const ef_operand *operands) {
    ef_named_axes named;
    merge whole;
    ef_space *space = &whole.space;
    if (!ef_bind_named(call, operands, SLOTS, &named) ||
        !ef_lay_out(call, operands, SLOTS, &named, named.extents['N'], space))
        return call->status;
    whole.operands = operands;
    whole.parts = named.extents['P'];
    ef_fold_by_strides(space, PART_Y, false);
    for (int axis = OUTER_AXIS + 1; axis < space->rank; axis++)
        if (space->extents[axis] > space->extents[OUTER_AXIS])
            ef_swap_axes(space, OUTER_AXIS, axis);
    return ef_run(call, plan_merge, &whole);
}

ef_status ef_merge_attention(const ef_merge_attention_args *given, const ef_exec *exec) {
    ef_call call;
    ef_merge_attention_args args;
    ef_begin(&call, __func__, exec, given, &args, sizeof args);
    ef_check_remainder(&call, args.lse, args.lse_remainder);
    const ef_operand operands[SLOTS] = {
        PARTS(args),
        [Y] = {"y", args.y, "MN", EF_OUTPUT | EF_REQUIRED},
        [LSE] = {"lse", args.lse, "M", EF_OUTPUT | EF_STATISTIC},
        [LSE_REMAINDER] = {"lse_remainder", args.lse_remainder, "M", EF_OUTPUT | EF_STATISTIC},
    };
    return run_merge(&call, operands);
}

ef_status ef_merge_attention_backward(const ef_merge_attention_backward_args *given,
                                      const ef_exec *exec) {
    ef_call call;
    ef_merge_attention_backward_args args;
    ef_begin(&call, __func__, exec, given, &args, sizeof args);
    ef_require(&call, args.dy || args.dlse, "dy and dlse are both null");
    const ef_operand operands[SLOTS] = {
        PARTS(args),
        [DY] = {"dy", args.dy, "MN", 0},
        [DLSE] = {"dlse", args.dlse, "M", EF_STATISTIC},
        [DPART_Y] = ef_gradient_operand("dpart_y", args.dpart_y, "PMN", 0),
        [DPART_LSE] = ef_gradient_operand("dpart_lse", args.dpart_lse, "PM", EF_STATISTIC),
    };
    return run_merge(&call, operands);
}
