/* What the operators built on z = scale * x * weight^T + bias have in common.
 *
 * Their forward is one GEMM for each block. Backward, the operator derives a block's dz, from which
 * follow dx = scale * dz * weight, dweight = scale * dz^T * x and dbias = sum(dz). */
#ifndef EF_OPS_LINEAR_LAYER_H
#define EF_OPS_LINEAR_LAYER_H

#include "ops/bare_lse.h"
#include "ops/linear/projections.h"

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
    EF_ROW_INDEX, /* no operand: with an adapter, its offsets count the rows of x in order */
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

enum { EF_FACTOR = EF_DEFINES | EF_BATCH_BROADCASTS }; /* the flags of x, weight and their like */

/* The rows that every table has, and those that every backward's has too. */
#define EF_LAYER_INPUTS(args, flags)                                                               \
    [EF_X] = {"x", (args).x, "MK", EF_FACTOR | (flags)},                                           \
    [EF_WEIGHT] = {"weight", (args).weight, "NK", EF_FACTOR | (flags)},                            \
    [EF_BIAS] = {"bias", (args).bias, "MN", EF_BROADCASTS}
#define EF_LAYER_GRADIENTS(args)                                                                   \
    [EF_DX] = ef_gradient_operand("dx", (args).dx, "MK", EF_FACTOR),                               \
    [EF_DWEIGHT] = ef_gradient_operand("dweight", (args).dweight, "NK", EF_FACTOR),                \
    [EF_DBIAS] = ef_gradient_operand("dbias", (args).dbias, "MN", EF_BROADCASTS)

typedef struct ef_pass ef_pass;

/* What an operator tells the plans. */
typedef struct ef_layer {
    ef_operand *operands;
    ef_number scale;
    const void *options;           /* the operator's own */
    const ef_projections *adapter; /* optional: the weight again, with its adapter */
    bool normalizes;               /* each row, so no other axis may join the columns */

    /* Forward: adds the ops that follow the scale to the block's GEMM. */
    void (*describe)(const ef_pass *pass, ef_gemm *gemm);

    /* Backward: gives the block's dz. It may take workspace, and deposit further gradients. */
    ef_matrix (*derive)(ef_pass *pass);
    ef_activation x_activation; /* whose slope at EF_X_PREACTIVATION multiplies dx */
    bool recomputes;            /* z, and so reads any lse */
    bool dz_is_dy;
    int scratch_matrices; /* how many `derive` holds at once beside dz, in the arithmetic's dtype */
} ef_layer;

/* Where a plan stands. */
struct ef_pass {
    ef_call *call;
    const ef_layer *layer;
    const ef_space *space;
    double scale;
    ef_block block;
    ef_dtype dz_dtype; /* the one in which the GEMMs take dz without converting it */
    /* Sums so far, in the arithmetic's dtype, of 16-bit gradients that several blocks add to. */
    ef_view *totals;
    /* With an adapter: its term for all the rows, and room for the block's. */
    ef_gemm_term term, *block_term;
};

static inline bool ef_has(const ef_pass *pass, int slot) { return pass->space->views[slot].dtype; }

/* These check and bind the layer's operands, and run it. */
ef_status ef_run_forward(ef_call *call, const ef_layer *layer);
ef_status ef_run_backward(ef_call *call, const ef_layer *layer);

/* The part that they share. It gives the plan an ef_pass that has no block yet. */
ef_status ef_run_layer(ef_call *call, const ef_layer *layer, int slots, ef_plan *plan);

/* Computes the adapter's term, and gives the product for the rest of the plan. */
ef_product ef_start_adapter(ef_pass *pass, ef_matrix x, bool needs_term);

/* The block's rows of a matrix that has all those of x in order. */
ef_matrix ef_rows_in(const ef_pass *pass, ef_matrix flat);

/* The block's GEMM with the scale and nothing more: the caller adds the ops and y. */
void ef_start_gemm(const ef_pass *pass, ef_gemm *gemm);

/* For `derive`. These three give workspace: the block's z, in the arithmetic's dtype; dz =
 * exp(z - lse) * factor, with z never stored; and the result of a map. */
ef_matrix ef_recompute_logits(const ef_pass *pass);
ef_matrix ef_recompute_exp_times(const ef_pass *pass, ef_matrix factor);
ef_matrix ef_map_to_scratch(const ef_pass *pass, ef_map *map, ef_dtype dtype);

/* For `derive`: sends scale * source, summed where the slot is broadcast, to that gradient. */
void ef_deposit(const ef_pass *pass, int slot, ef_matrix source, double scale);

#endif
