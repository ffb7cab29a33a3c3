/* The backward pass of every linear operator. Block by block, the operator derives dz, the gradient
 * of z; from it follow dx = scale * dz * weight, dweight = scale * dz^T * x and dbias = sum(dz). */
#ifndef EF_OPS_LINEAR_BACKWARD_H
#define EF_OPS_LINEAR_BACKWARD_H

#include "ops/linear/layer.h"

typedef struct ef_backward ef_backward;

/* Where a running backward stands. */
typedef struct ef_pass {
    ef_call *call;
    const ef_backward *backward;
    ef_block block;
    ef_dtype dz_dtype; /* the one in which the GEMMs take dz without converting it */
    /* Sums so far, in the arithmetic's dtype, of 16-bit gradients that several blocks add to. */
    ef_view totals[EF_BACKWARD_SLOTS];
} ef_pass;

struct ef_backward {
    ef_layer layer;
    ef_operand operands[EF_BACKWARD_SLOTS];
    ef_activation x_activation; /* whose slope at EF_X_PREACTIVATION multiplies dx */
    /* The block's dz. It may take workspace, and deposit further gradients. */
    ef_matrix (*derive)(ef_pass *pass);
    bool recomputes;      /* z, and so reads any lse */
    bool stores_dz;       /* false if `derive` returns dy itself */
    int scratch_matrices; /* how many more it holds at once, in the arithmetic's dtype */
};

/* Starts the table of operands with what all have. `recomputes` says that z will be needed. */
void ef_start_backward(ef_backward *backward, const ef_tensor *x, const ef_tensor *weight,
                       const ef_tensor *bias, bool recomputes);

/* Adds a gradient to the table, with the form of the input that is already in slot `input`. */
void ef_add_gradient(ef_backward *backward, int slot, const char *name, ef_gradient gradient,
                     int input);

/* Adds the three that all have. */
void ef_add_gradients(ef_backward *backward, ef_gradient dx, ef_gradient dweight,
                      ef_gradient dbias);

/* Checks and binds the table. The space is left to be folded. */
bool ef_bind_backward(ef_call *call, ef_backward *backward, ef_number scale);

ef_status ef_run_backward(ef_call *call, ef_backward *backward);

/* For `derive`: applies the map to the block, into workspace of the given dtype. */
ef_matrix ef_map_to_scratch(ef_pass *pass, ef_map *map, ef_dtype dtype);

/* For `derive`: dz = exp(z - lse) * factor, with z recomputed and never stored. */
ef_matrix ef_recompute_exp_times(ef_pass *pass, ef_matrix factor);

/* For `derive`: sends scale * source, summed where the slot is broadcast, to that gradient. */
void ef_deposit(ef_pass *pass, int slot, ef_matrix source, double scale);

#endif
