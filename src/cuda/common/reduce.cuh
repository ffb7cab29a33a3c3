// Butterfly reductions over the lanes of a warp, or over a block. All its threads must call them,
// and every one that takes part gets the same bits.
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

// Aligned groups of lanes whose size is known only at run time.
struct Lanes {
    int count;

    // Gives each of them the same results. The whole warp must call it.
    template <typename Real, int Count, typename Combine>
    __device__ __forceinline__ void reduce(Real (&values)[Count], Combine combine) const {
#pragma unroll 1
        for (int distance = 1; distance < count; distance *= 2) {
#pragma unroll
            for (Real &value : values) value = combine(value, shuffle_xor(value, distance));
        }
    }

    template <typename Real, int Count>
    __device__ __forceinline__ void add(Real (&values)[Count]) const {
        reduce(values, [](Real a, Real b) { return a + b; });
    }

    template <typename Real, int Count>
    __device__ __forceinline__ void maximize(Real (&values)[Count]) const {
        reduce(values, [](Real a, Real b) { return maximum_or_nan(a, b); });
    }
};

// Over a block of whole warps. This also orders its earlier reads before its later writes.
template <typename Value, typename Combine>
__device__ __forceinline__ Value reduce_block(Value value, Value neutral, Combine combine) {
    __shared__ Value of_warp[warp_threads];
    value = reduce_lanes(value, combine);
    if (blockDim.x == warp_threads) return value;
    const unsigned lane = threadIdx.x % warp_threads;
    __syncthreads(); // the previous reduction has been read
    if (lane == 0) of_warp[threadIdx.x / warp_threads] = value;
    __syncthreads();
    return reduce_lanes(lane < blockDim.x / warp_threads ? of_warp[lane] : neutral, combine);
}

template <typename Value> __device__ __forceinline__ Value sum_block(Value value) {
    return reduce_block(value, Value{}, [](Value a, Value b) { return a + b; });
}

// It ignores NaN.
__device__ __forceinline__ float max_block(float value) {
    return reduce_block(value, -INFINITY, [](float a, float b) { return fmaxf(a, b); });
}

#endif
