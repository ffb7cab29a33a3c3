/* Gradients that are sums: of an input that was broadcast, or of the shares of several GEMMs. */
#ifndef EF_OPS_GRADIENTS_H
#define EF_OPS_GRADIENTS_H

#include "backend/backend.h"
#include "core/operands.h"

/* Writes the sum of nothing, unless the gradient is absent or adds. It has been bound. */
void ef_clear_gradient(ef_call *call, ef_gradient gradient);

/* The same for all the outputs of a backward. */
void ef_clear_gradients(ef_call *call, const ef_operand *operands, int count);

/* Sums `source`, whose summed axes fold into one, into `target`. Only the extents of `shape`
 * matter. */
void ef_sum_view(ef_call *call, const ef_space *shape, const ef_view *source, const ef_view *target,
                 bool add);

/* A dense view in the workspace and in the arithmetic's dtype, with the same axes as `view` and in
 * the same order in memory. */
ef_view ef_take_total(ef_call *call, const ef_space *space, const ef_view *view);

/* Whether the view is present and stands still along an axis longer than 1. */
bool ef_is_broadcast(const ef_space *space, const ef_view *view);

/* Computes a gradient's terms: overwrites the view in `slot`, which is broadcast nowhere. */
typedef void ef_terms(ef_call *call, const ef_space *space, int slot, const void *problem);

/* Computes the gradient in `slot` of a space that is not empty. Its terms go through the workspace,
 * in chunks of bounded size, which may have to be `whole_rows`. */
void ef_sum_gradient(ef_call *call, const ef_space *space, int slot, bool add, ef_terms *terms,
                     const void *problem, bool whole_rows);

/* The extents, or 1 where the matrix stands still. */
static inline ef_extents ef_own_extents(ef_matrix matrix, ef_extents all) {
    return (ef_extents){matrix.batch_stride ? all.batch : 1, matrix.row_stride ? all.rows : 1,
                        matrix.column_stride ? all.columns : 1};
}

/* Where a gradient goes. */
typedef struct ef_target {
    ef_matrix matrix; /* optional */
    bool add;
} ef_target;

/* For a gradient of rank 1 or 2. */
static inline ef_target ef_target_of(ef_gradient gradient) {
    return (ef_target){ef_matrix_of(gradient.tensor), gradient.add != 0};
}

/* Ends an epilogue there. */
static inline void ef_aim(ef_epilogue *epilogue, ef_target target) {
    if (target.add) ef_add_op(epilogue, EF_OP_ADD, target.matrix);
    epilogue->y = target.matrix;
}

/* Makes an epilogue that does no more, and gives it; or null if the gradient is not wanted. */
static inline const ef_epilogue *ef_aim_anew(ef_epilogue *epilogue, ef_target target) {
    epilogue->scale = 1;
    epilogue->op_count = 0;
    ef_aim(epilogue, target);
    return ef_present(target.matrix) ? epilogue : NULL;
}

typedef struct ef_share {
    ef_matrix target; /* the caller's */
    ef_matrix total;  /* the shares so far, in the arithmetic's dtype; if absent, in target */
    bool add;         /* to the target's contents */
    bool first, last;
} ef_share;

/* The epilogue that sends scale * share on its way. The last share meets the total of the others as
 * it goes to the target, so a 16-bit gradient is rounded once and nothing is ever cleared. `factor`
 * is an optional op that multiplies the whole gradient. */
static inline void ef_aim_share(const ef_share *share, double scale, const ef_epilogue_op *factor,
                                ef_epilogue *epilogue) {
    const bool has_total = ef_present(share->total);
    epilogue->scale = scale;
    epilogue->op_count = 0;
    epilogue->y = has_total && !share->last ? share->total : share->target;
    if (!share->first) ef_add_op(epilogue, EF_OP_ADD, share->total);
    if (has_total && !share->last) return;
    if (factor) epilogue->ops[epilogue->op_count++] = *factor;
    if (share->add || (!share->first && !has_total)) ef_add_op(epilogue, EF_OP_ADD, share->target);
}

#endif
