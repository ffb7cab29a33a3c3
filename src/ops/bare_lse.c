#include "ops/bare_lse.h"

#include "ops/gradients.h"

/* The check covers each element once, in a space that has only the lse's own axes. */
ef_view ef_check_bare_lse(ef_call *call, const ef_space *space, const ef_view *lse, int64_t parts,
                          int64_t part_stride) {
    if (ef_has_no_rows(space)) return (ef_view){0};
    const ef_view remainder =
        call->backend->is_synchronous ? (ef_view){0} : ef_take_total(call, space, lse);
    ef_space own;
    ef_pair_views(&own, space, lse, &remainder);
    for (int axis = 0; axis < space->rank; axis++)
        if (lse->strides[axis] == 0) own.extents[axis] = 1;
    ef_fold_by_strides(&own, 0, true);
    for (ef_block block = ef_whole_block(&own); block.valid; ef_next_block(call, &block))
        call->backend->check_lse(call, &(ef_lse_check){block.extents, parts, part_stride,
                                                       ef_part(&block, 0), ef_part(&block, 1)});
    return remainder;
}

typedef struct checked_plan {
    ef_plan *plan;
    const void *problem;
    ef_space *space;
    int lse;
} checked_plan;

static void check_and_plan(ef_call *call, const void *untyped) {
    const checked_plan *inner = untyped;
    ef_view *lse = &inner->space->views[inner->lse];
    lse[1] = ef_check_bare_lse(call, inner->space, lse, 1, 0);
    if (call->status == EF_OK) inner->plan(call, inner->problem);
}

ef_status ef_run_with_lse(ef_call *call, ef_plan *plan, const void *problem, ef_space *space,
                          int lse) {
    if (!space->views[lse].dtype || space->views[lse + 1].dtype || ef_has_no_elements(space))
        return ef_run(call, plan, problem);
    return ef_run(call, check_and_plan, &(checked_plan){plan, problem, space, lse});
}
