/* Products of 16-bit operands on Hopper's tensor cores. */
#ifndef EF_CUDA_HOPPER_H
#define EF_CUDA_HOPPER_H

#include "core/loss.h"
#include "cuda/hopper_plan.h"

/* As in ef_backend, for a device of compute capability 9.0; but they may refuse anything. */
bool ef_hopper_product(ef_call *call, const ef_product *product);
bool ef_hopper_gated_product(ef_call *call, const ef_gated_product *product);

/* As in ef_backend, for 16-bit operands. */
int64_t ef_hopper_loss_scratch(const ef_tokens *tokens, int64_t columns);
void ef_hopper_loss_product(ef_call *call, const ef_loss_product *product);

/* Runs the main loop with an epilogue whose own parameters are filled in. */
void ef_hopper_launch(ef_call *call, const ef_product *product, ef_hopper_epilogue epilogue,
                      ef_hopper_parameters *parameters);

#endif
