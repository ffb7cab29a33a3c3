/* ef_convert: a `map` with no ops. */
#include "backend/backend.h"
#include "core/operands.h"

enum { X, Y, SLOTS };

static void plan(ef_call *call, const void *untyped) {
    const ef_space *space = untyped;
    if (ef_has_no_elements(space)) return;
    for (ef_block block = ef_whole_block(space); block.valid; ef_next_block(call, &block))
        ef_copy(call, block.extents, ef_part(&block, X), ef_part(&block, Y));
}

ef_status ef_convert(const ef_convert_args *given, const ef_exec *exec) {
    ef_call call;
    ef_convert_args args;
    ef_begin(&call, __func__, exec, given, &args, sizeof args);
    const ef_operand operands[SLOTS] = {
        [X] = {"x", args.x, "MN", EF_REQUIRED | EF_DEFINES | EF_IN_PLACE},
        [Y] = {"y", args.y, "MN", EF_REQUIRED | EF_OUTPUT | EF_IN_PLACE},
    };
    ef_space space;
    if (!ef_bind(&call, operands, SLOTS, &space)) return call.status;
    ef_fold_by_strides(&space, Y, true);
    return ef_run(&call, plan, &space);
}
