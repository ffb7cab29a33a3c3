/* A gradient that several GEMMs or sums each add a share to. */
#ifndef EF_OPS_SHARES_H
#define EF_OPS_SHARES_H

#include "backend/epilogue.h"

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
