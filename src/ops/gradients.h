/* Gradients of inputs that were broadcast, which are sums. */
#ifndef EF_OPS_GRADIENTS_H
#define EF_OPS_GRADIENTS_H

#include "backend/backend.h"
#include "core/operands.h"

/* Writes the sum of nothing, unless the operand is absent or adds. It has been bound. */
void ef_clear_gradient(ef_call *call, const ef_operand *gradient);

/* A dense view in the workspace and in the arithmetic's dtype, with the same axes as `view` and in
 * the same order in memory. */
ef_view ef_take_total(ef_call *call, const ef_space *space, const ef_view *view);

/* Whether the view is present and stands still along an axis longer than 1. */
bool ef_is_broadcast(const ef_space *space, const ef_view *view);

/* How an operator computes the terms of a gradient. */
typedef struct ef_terms {
    /* Overwrites the view in `slot`, which is broadcast nowhere, and no other. */
    void (*write)(ef_call *call, const ef_space *space, int slot, const void *options);
    const void *options;
    bool whole_rows; /* it must not be given a part of the columns */
} ef_terms;

/* Computes the gradient in `slot` of a space that is not empty. Its terms go through the workspace,
 * in chunks of bounded size. */
void ef_sum_gradient(ef_call *call, const ef_space *space, int slot, bool add, ef_terms terms);

#endif
