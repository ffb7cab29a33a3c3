/* The plans of ef_linear_cross_entropy and its backward; docs/loss.md compares them. */
#ifndef EF_OPS_LOSS_HEAD_H
#define EF_OPS_LOSS_HEAD_H

#include "ops/loss/loss.h"

typedef struct ef_head_gradient {
    ef_matrix matrix; /* optional */
    bool add;
} ef_head_gradient;

/* A checked call. The bias and its gradient are [1, classes]. */
typedef struct ef_head {
    ef_loss loss;
    int64_t tokens, classes, k, first_class;
    ef_matrix x, weight, bias;
    ef_head_gradient dx, dweight, dbias;
    char *saved;
    int64_t saved_bytes; /* 0 if there is no buffer */
    bool save; /* the forward may fill the buffer, or the backward read it; never for a shard */
} ef_head;

static inline bool ef_head_has_gradients(const ef_head *head) {
    return ef_present(head->dx.matrix) || ef_present(head->dweight.matrix) ||
           ef_present(head->dbias.matrix);
}

/* These two also let a binding size `saved` by a formula of the shapes, where it cannot query. */

/* What the plans' matrices and `saved` may take together if there is no max_workspace. */
static inline int64_t ef_head_bound(ef_device device) {
    return (int64_t)(device == EF_CPU ? 2048 : 5632) << 20;
}

/* `saved` needs no more than this beside each row of D, and twice as much beside them all: a scale
 * and perhaps a residual, up to 16 bytes for smoothing's column, and the rest of a line. */
enum { EF_SAVED_LINE = 128, EF_SAVED_PADDING = sizeof(double) + 16 + EF_SAVED_LINE };

/* An ef_plan for an ef_head. */
void ef_plan_head(ef_call *call, const void *problem);

#endif
