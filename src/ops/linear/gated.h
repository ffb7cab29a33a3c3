/* What the forward and the backward of the gated layers share. ef_linear_glu is an ef_gated_mlp
 * without the down projection, whose y is the hidden layer. */
#ifndef EF_OPS_LINEAR_GATED_H
#define EF_OPS_LINEAR_GATED_H

#include "core/operands.h"
#include "ops/gemm.h"

/* The place of each tensor in the table of operands. Those that have rows come first. */
enum {
    EF_GATED_X,
    EF_GATED_DX,
    EF_GATED_GATE,
    EF_GATED_VALUE,
    EF_GATED_Y, /* or dy */
    EF_GATED_ROW_SLOTS,

    /* Three of each: the gate's, the value's and the down projection's. */
    EF_GATED_WEIGHTS = EF_GATED_ROW_SLOTS,
    EF_GATED_BIASES = EF_GATED_WEIGHTS + 3,
    EF_GATED_DWEIGHTS = EF_GATED_BIASES + 3,
    EF_GATED_DBIASES = EF_GATED_DWEIGHTS + 3,
    EF_GATED_SLOTS = EF_GATED_DBIASES + 3,
};
enum { EF_GATE, EF_VALUE, EF_DOWN };

typedef struct ef_gated {
    ef_operand operands[EF_GATED_SLOTS];
    ef_activation activation;

    /* Filled in by ef_bind_gated. */
    int64_t inputs, width, outputs; /* K, N, and the last extent of y */
    ef_space space;                 /* of the operands that have rows */
} ef_gated;

/* Checks the operands, the activation and the caller's reserved field, and folds the rows. */
bool ef_bind_gated(ef_call *call, ef_gated *layer, int32_t reserved);

static inline bool ef_gated_has(const ef_gated *layer, int slot) {
    return layer->operands[slot].tensor;
}

/* A weight as [1, N, K], or a bias as a row; absent if its tensor is. */
ef_matrix ef_gated_parameter(const ef_gated *layer, int slot);

/* The dtype in which the layer's own [M, N] matrices are kept between GEMMs. */
ef_dtype ef_gated_scratch_dtype(const ef_call *call, const ef_gated *layer);

/* The first of the blocks of rows that each need `bytes` for each element of the hidden layer. */
ef_block ef_first_gated_block(const ef_call *call, const ef_gated *layer, int64_t bytes);

/* Writes those of the block's gate, value and hidden that are present. */
void ef_gate_block(ef_call *call, const ef_gated *layer, const ef_block *block, ef_matrix gate,
                   ef_matrix value, ef_matrix hidden);

#endif
