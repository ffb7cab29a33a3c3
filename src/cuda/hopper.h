/* Products of 16-bit operands on Hopper's tensor cores. */
#ifndef EF_CUDA_HOPPER_H
#define EF_CUDA_HOPPER_H

#include "core/call.h"

/* As in ef_backend, for a device of compute capability 9.0; but they may refuse anything. */
bool ef_hopper_product(ef_call *call, const ef_product *product);
bool ef_hopper_gated_product(ef_call *call, const ef_gated_product *product);

#endif
