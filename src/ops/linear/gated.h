/* What the forward and the backward of the gated layers share. ef_linear_glu is an ef_gated_mlp
 * without the down projection, whose y is the hidden layer. */
#ifndef EF_OPS_LINEAR_GATED_H
#define EF_OPS_LINEAR_GATED_H

#include "ops/gemm.h"
#include "ops/options.h"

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

/* The rows of the table that all four entry points have. `stage` has the flags of gate and value.
 */
#define EF_GATED_OPERANDS(args, stage)                                                             \
    [EF_GATED_X] = {"x", (args).x, "MK", EF_REQUIRED | EF_DEFINES},                                \
    [EF_GATED_GATE] = {"gate", (args).gate, "MN", stage},                                          \
    [EF_GATED_VALUE] = {"value", (args).value, "MN", stage},                                       \
    [EF_GATED_WEIGHTS +                                                                            \
        EF_GATE] = {"gate_weight", (args).gate_weight, "NK", EF_REQUIRED | EF_DEFINES},            \
    [EF_GATED_WEIGHTS + EF_VALUE] = {"value_weight", (args).value_weight, "NK", EF_REQUIRED},      \
    [EF_GATED_BIASES + EF_GATE] = {"gate_bias", (args).gate_bias, "N", 0},                         \
    [EF_GATED_BIASES + EF_VALUE] = {"value_bias", (args).value_bias, "N", 0}

typedef struct ef_gated {
    const ef_operand *operands;
    ef_activation activation;
    int64_t inputs, width, outputs; /* K, N, and the last extent of y */
    ef_space space;                 /* of the operands that have rows */
} ef_gated;

/* Checks the operands and the activation, folds the rows, and runs a plan for an ef_gated. */
ef_status ef_run_gated(ef_call *call, const ef_operand *operands, ef_activation activation,
                       ef_plan *plan);

static inline bool ef_gated_has(const ef_gated *layer, int slot) {
    return layer->operands[slot].tensor;
}

/* A weight as [1, N, K], or a bias as a row; absent if its tensor is. */
static inline ef_matrix ef_gated_parameter(const ef_gated *layer, int slot) {
    return ef_matrix_of(layer->operands[slot].tensor);
}

/* The dtype in which the layer's own [M, N] matrices are kept between GEMMs. */
ef_dtype ef_gated_scratch_dtype(const ef_call *call, const ef_gated *layer);

/* The first of the blocks of rows that each need `bytes` for each element of the hidden layer. */
ef_block ef_first_gated_block(const ef_call *call, const ef_gated *layer, int64_t bytes);

/* Writes those of the block's gate, value and hidden that are present. */
void ef_gate_block(ef_call *call, const ef_gated *layer, const ef_block *block, ef_matrix gate,
                   ef_matrix value, ef_matrix hidden);

#endif
