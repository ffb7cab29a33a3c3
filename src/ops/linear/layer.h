/* What the operators built on z = scale * x * weight^T + bias have in common. */
#ifndef EF_OPS_LINEAR_LAYER_H
#define EF_OPS_LINEAR_LAYER_H

#include "core/operands.h"
#include "ops/gemm.h"

/* The place of each tensor in a table of operands, and in the space. */
enum {
    EF_X,
    EF_WEIGHT,
    EF_BIAS,
    EF_D0,
    EF_D1,
    EF_Y,
    EF_PRODUCT,
    EF_PREACTIVATION,
    EF_LSE,
    EF_LSE_REMAINDER,
    EF_FORWARD_SLOTS,

    EF_DY = EF_FORWARD_SLOTS,
    EF_DLSE, /* upstream, or the gradient of an lse that was an input */
    EF_DX,
    EF_DWEIGHT,
    EF_DBIAS,
    EF_DD0,
    EF_DD1,
    EF_X_PREACTIVATION,
    EF_BACKWARD_SLOTS,
};

typedef struct ef_layer {
    ef_space space;
    double scale;
    const void *options; /* the operator's own */
} ef_layer;

static inline bool ef_has(const ef_layer *layer, int slot) {
    return layer->space.views[slot].dtype != 0;
}

/* Fills in the operands x, weight and bias; `flags` are added to those of the first two. */
void ef_layer_inputs(ef_operand *operands, const ef_tensor *x, const ef_tensor *weight,
                     const ef_tensor *bias, uint32_t flags);

/* Checks and binds the operands and the scale. The space is left to be folded. */
bool ef_bind_layer(ef_call *call, ef_layer *layer, const ef_operand *operands, int count,
                   ef_number scale);

/* The block's GEMM with the scale and nothing more: the caller adds the ops and y. */
void ef_start_gemm(const ef_layer *layer, const ef_block *block, ef_gemm *gemm);

/* The same with the bias, so that the ops that follow start from z. */
void ef_start_logits(const ef_layer *layer, const ef_block *block, ef_gemm *gemm);

/* Appends the ops that turn z into exp(z - lse - lse_remainder). */
void ef_add_exp_ops(ef_epilogue *epilogue, const ef_block *block);

/* The block's z, in the workspace and in the arithmetic's dtype. */
ef_matrix ef_recompute_logits(ef_call *call, const ef_layer *layer, const ef_block *block);

/* Runs a forward whose every block is the one GEMM that `describe` fills in. */
typedef void ef_describe_gemm(const ef_layer *layer, const ef_block *block, ef_gemm *gemm);
ef_status ef_run_forward(ef_call *call, ef_layer *layer, ef_describe_gemm *describe);

#endif
