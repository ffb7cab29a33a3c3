// Copies into shared memory at the ragged end of a row.
#ifndef EF_CUDA_COMMON_RAGGED_COPY_CUH
#define EF_CUDA_COMMON_RAGGED_COPY_CUH

#include "cuda/ptx/sm80.cuh"

// Rare, and kept apart so that it takes no registers from a main loop.
static __device__ __noinline__ void copy_partial_chunk(uint32_t target, const char *source,
                                                       int bytes) {
#pragma unroll 1
    for (int first = 0; first < 16; first += 4) {
        uint32_t word = 0;
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (first + i < bytes) word |= uint32_t(uint8_t(source[first + i])) << 8 * i;
        *static_cast<uint32_t *>(__cvta_shared_to_generic(target + first)) = word;
    }
}

// Copies a chunk of 16 bytes, of a row that has so many `bytes` left, with zeros past its end. The
// chunk is ready when a cp.async of it would be. cp.async itself reads all 16 bytes even when it
// keeps fewer, perhaps past the end of an allocation, so a partial chunk goes through registers.
__device__ __forceinline__ void copy_ragged_chunk(uint32_t target, const char *source, int bytes) {
    if (unsigned(bytes - 1) >= 15) return cp_async_or_clear(target, source, bytes > 0);
    copy_partial_chunk(target, source, bytes);
}

#endif
