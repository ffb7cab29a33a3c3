// How a forward stores exponentials before it knows the lse.
//
// All the tiles of a row use one offset if they can, so that the row is its gradient but for a
// scale. That offset is the target's score: bf16 has room for what lies above it unless the loss is
// huge. f16 has not, so there each tile takes its own maximum and the row is rewritten later.
#ifndef EF_CUDA_KERNELS_HOPPER_LOSS_OFFSET_CUH
#define EF_CUDA_KERNELS_HOPPER_LOSS_OFFSET_CUH

// False for a row's offset of -inf. The margin leaves f32 room for sums and for small scales.
__device__ __forceinline__ bool keeps_offset(float maximum, float offset) {
    return maximum - offset <= 30;
}

__device__ __forceinline__ float tile_offset(float maximum, float offset) {
    return keeps_offset(maximum, offset) ? offset : maximum;
}

// What exp(score - tile_offset) is multiplied by, to use the whole range of f16.
__device__ __forceinline__ float boost_for(bool is_f16) { return is_f16 ? 0x1p15f : 1; }

#endif
