// Butterfly reductions over the lanes of a warp. The whole warp must call them, and every lane that
// takes part gets the same bits.
#ifndef EF_CUDA_COMMON_REDUCE_CUH
#define EF_CUDA_COMMON_REDUCE_CUH

#include "cuda/common/pointwise_math.cuh"

constexpr int warp_threads = 32;

// The value of the lane whose index differs in the bits of `distance`. Structs overload it.
template <typename Value> __device__ __forceinline__ Value shuffle_xor(Value value, int distance) {
    return __shfl_xor_sync(~0u, value, distance);
}

// Over each aligned group of `Lanes` lanes.
template <int Lanes = warp_threads, typename Value, typename Combine>
__device__ __forceinline__ Value reduce_lanes(Value value, Combine combine) {
#pragma unroll
    for (int distance = 1; distance < Lanes; distance *= 2)
        value = combine(value, shuffle_xor(value, distance));
    return value;
}

template <int Lanes = warp_threads, typename Value>
__device__ __forceinline__ Value sum_lanes(Value value) {
    return reduce_lanes<Lanes>(value, [](Value a, Value b) { return a + b; });
}

template <int Lanes = warp_threads, typename Value>
__device__ __forceinline__ Value max_lanes(Value value) {
    return reduce_lanes<Lanes>(value, [](Value a, Value b) { return maximum_or_nan(a, b); });
}

#endif
