// What the kernels for plain rows share.
#ifndef EF_CUDA_ROWS_LOSS_PLAIN_CUH
#define EF_CUDA_ROWS_LOSS_PLAIN_CUH

#include "cuda/common/indices.cuh"
#include "cuda/common/operands.cuh"
#include "cuda/rows/loss/plain_parameters.h"
#include "cuda/rows/loss/scores.cuh"

// How many elements lie between the last boundary of a vector and this one.
template <typename Element> __device__ __forceinline__ int misalignment(const Element *address) {
    return uintptr_t(address) / sizeof(Element) % vector_width<Element>;
}

// To global memory in one instruction, which the compiler would split where it meets narrower
// stores.
template <typename Element, int Width>
__device__ __forceinline__ void store_whole(const Vector<Element, Width> &vector,
                                            Element *address) {
    using Words = std::conditional_t<sizeof vector == sizeof(uint4), uint4, uint2>;
    __stwb(reinterpret_cast<Words *>(address), reinterpret_cast<const Words &>(vector));
}

template <int Count>
__device__ __forceinline__ float sum_exponentials(const float (&values)[Count], float shift) {
    float sum = exponential(values[0] - shift);
#pragma unroll
    for (int j = 1; j < Count; j++) sum += exponential(values[j] - shift);
    return sum;
}

template <int Count>
__device__ __forceinline__ void absorb(const float (&values)[Count], ef_scores &scores) {
    float maximum = scores.maximum;
#pragma unroll
    for (int j = 0; j < Count; j++) maximum = fmaxf(maximum, values[j]);
    raise_maximum(scores, maximum);
    scores.sum += sum_exponentials(values, ef_shift_for(maximum));
}

// Gives the same result to all lanes whose indices differ only in the lowest bits.
__device__ __forceinline__ ef_scores merge_lanes(ef_scores own, int bits, bool sums_scores) {
    return reduce_scores(own, {false, sums_scores, false}, [bits](auto value, auto, auto combine) {
#pragma unroll
        for (int bit = 0; 1 << bit < warp_threads && bit < bits; bit++)
            value = combine(value, shuffle_xor(value, 1 << bit));
        return value;
    });
}

template <typename Element> __device__ __forceinline__ float score_of(Element logit, float scale) {
    return rounded_product(widen<float>(logit), scale);
}

// ef_gradient_of for a plain row, but for the target's term.
__device__ __forceinline__ float plain_gradient(const ef_coefficients &terms, float score) {
    const float exponent = fmaf(score - terms.lse, log2_e, terms.remainder * -log2_e);
    return power_of_two(exponent) * terms.probability - terms.uniform;
}

__device__ __forceinline__ ef_partial_loss operator+(ef_partial_loss a, ef_partial_loss b) {
    return {a.loss + b.loss, a.weight + b.weight};
}

__device__ __forceinline__ ef_partial_loss shuffle_xor(ef_partial_loss own, int distance) {
    return {shuffle_xor(own.loss, distance), shuffle_xor(own.weight, distance)};
}

// The whole block must call it, and only once. Its first thread gets the sum.
__device__ __forceinline__ ef_partial_loss add_over_block(ef_partial_loss own) {
    __shared__ ef_partial_loss of_warp[warp_threads];
    own = sum_lanes(own);
    if (threadIdx.x % warp_threads == 0) of_warp[threadIdx.x / warp_threads] = own;
    __syncthreads();
    if (threadIdx.x >= warp_threads) return own;
    return sum_lanes(threadIdx.x < blockDim.x / warp_threads ? of_warp[threadIdx.x]
                                                             : ef_partial_loss{});
}

__device__ __forceinline__ void write_result(const ef_loss_result &result, ef_partial_loss sum) {
    if (result.divides) sum.loss = sum.weight == 0 ? sum.loss * 0 : sum.loss / sum.weight;
    if (result.marks_empty && sum.weight == 0) sum.loss = NAN;
    store_element(result.loss, result.dtype, 0, sum.loss);
}

// Takes the partial sum of a whole block from its first thread.
__device__ __forceinline__ void record_partial(const ef_plain_rows &plain,
                                               ef_partial_loss partial) {
    if (threadIdx.x != 0) return;
    if (gridDim.x == 1)
        write_result(plain.result, partial);
    else
        plain.partials[blockIdx.x] = partial;
}

#endif
