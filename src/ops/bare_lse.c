#include "ops/bare_lse.h"

#include "ops/gradients.h"

ef_heads ef_check_bare_heads(ef_call *call, ef_heads lse, ef_extents extents, int64_t parts,
                             int64_t part_stride) {
    if (extents.batch == 0 || extents.rows == 0 || extents.columns == 0) return (ef_heads){0};
    const ef_matrix stand_in =
        call->backend->is_synchronous ? (ef_matrix){0} : ef_take_matrix(call, extents, lse.dtype);
    const ef_matrix given = {lse.data, lse.batch_stride, lse.head_stride, lse.row_stride,
                             lse.dtype};
    call->backend->check_lse(call, &(ef_lse_check){extents, parts, part_stride, given, stand_in});
    return (ef_heads){.data = stand_in.data,
                      .batch_stride = extents.batch > 1 ? stand_in.batch_stride : 0,
                      .head_stride = extents.rows > 1 ? stand_in.row_stride : 0,
                      .row_stride = extents.columns > 1,
                      .dtype = stand_in.dtype};
}

typedef struct checked_plan {
    ef_plan *plan;
    const void *problem;
    ef_space *space;
    int lse;
} checked_plan;

enum { LSE, REMAINDER };

/* The check covers each element once, in a space that has only the lse's own axes. */
static void check_and_plan(ef_call *call, const void *untyped) {
    const checked_plan *inner = untyped;
    const ef_space *space = inner->space;
    const ef_view *lse = &space->views[inner->lse];
    ef_view *remainder = &inner->space->views[inner->lse + 1];
    if (!call->backend->is_synchronous) *remainder = ef_take_total(call, space, lse);

    ef_space own;
    own.rank = space->rank;
    own.view_count = 2;
    own.views[LSE] = *lse;
    own.views[REMAINDER] = *remainder;
    for (int axis = 0; axis < space->rank; axis++)
        own.extents[axis] = lse->strides[axis] ? space->extents[axis] : 1;
    ef_fold_by_strides(&own, LSE, true);
    for (ef_block block = ef_first_block(&own, ef_space_extents(&own)); block.valid;
         ef_next_block(call, &block))
        call->backend->check_lse(call, &(ef_lse_check){block.extents, .parts = 1,
                                                       .lse = ef_part(&block, LSE),
                                                       .remainder = ef_part(&block, REMAINDER)});
    if (call->status == EF_OK) inner->plan(call, inner->problem);
}

ef_status ef_run_with_lse(ef_call *call, ef_plan *plan, const void *problem, ef_space *space,
                          int lse) {
    if (!space->views[lse].dtype || space->views[lse + 1].dtype || ef_has_no_elements(space))
        return ef_run(call, plan, problem);
    return ef_run(call, check_and_plan, &(checked_plan){plan, problem, space, lse});
}
