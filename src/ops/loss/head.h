/* The plans of ef_linear_cross_entropy and its backward; docs/loss.md compares them. */
#ifndef EF_OPS_LOSS_HEAD_H
#define EF_OPS_LOSS_HEAD_H

#include "ops/gradients.h"
#include "ops/loss/loss.h"

/* A checked call. The bias and its gradient are [1, classes]. */
typedef struct ef_head {
    ef_loss loss;
    int64_t tokens, classes, k, first_class;
    ef_matrix x, weight, bias;
    ef_target dx, dweight, dbias;
    char *saved;
    int64_t saved_bytes; /* 0 if there is no buffer */
    bool save; /* the forward may fill the buffer, or the backward read it; never for a shard */
} ef_head;

static inline bool ef_head_has_gradients(const ef_head *head) {
    return ef_present(head->dx.matrix) || ef_present(head->dweight.matrix) ||
           ef_present(head->dbias.matrix);
}

/* For a binding whose shapes are symbolic, so that it cannot query. With T tokens, V classes and K,
 *     room = T * (V * class_bytes + token_bytes) + fixed_bytes
 * is more than any query's saved_size, and saving pays if the backward's total of dx fits beside
 * it: room + T * (K + 2) * total_bytes <= limit. */
typedef struct ef_saved_bound {
    int64_t class_bytes, token_bytes, fixed_bytes, total_bytes, limit;
} ef_saved_bound;

/* The dtypes must be valid. A max_workspace of 0 means none. */
ef_saved_bound ef_bound_saved(ef_device device, ef_dtype x, ef_dtype weight, int64_t max_workspace);

/* An ef_plan for an ef_head. */
void ef_plan_head(ef_call *call, const void *problem);

#endif
