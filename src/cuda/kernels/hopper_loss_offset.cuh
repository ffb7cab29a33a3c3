// A tile that cannot keep its row's offset is stored relative to its own maximum. So is every tile
// in f16, which has too little range for anything else.
#ifndef EF_CUDA_KERNELS_HOPPER_LOSS_OFFSET_CUH
#define EF_CUDA_KERNELS_HOPPER_LOSS_OFFSET_CUH

#include "core/loss_offset.h"

__device__ __forceinline__ float tile_offset(float maximum, float offset) {
    return ef_keeps_offset(maximum, offset) ? offset : maximum;
}

// What exp(score - tile_offset) is multiplied by, to use the whole range of f16.
__device__ __forceinline__ float boost_for(bool is_f16) { return is_f16 ? 0x1p15f : 1; }

#endif
