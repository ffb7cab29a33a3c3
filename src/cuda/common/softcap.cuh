// The tanh of a softcap, in f32. Its argument is y = 2 z / cap, and it gives scale * tanh(y / 2).
#ifndef EF_CUDA_COMMON_SOFTCAP_CUH
#define EF_CUDA_COMMON_SOFTCAP_CUH

#include "cuda/common/pointwise_math.cuh"

// For |y| <= 2, tanh(y / 2) / y is a line in y^2 plus the term of its nearest pole, to within
// 2.6 * 2^-24. A polynomial would take three more instructions.
struct TanhBelowCap {
    float scale = 1, pole = 9.89309597f;

    __device__ __forceinline__ float operator()(float y) const {
        const float distance = fmaf(y, y, pole);
        const float line = fmaf(distance, -0.000454639317f * scale, 0.0967897549f * scale);
        return rounded_product(fmaf(reciprocal(distance), 4.033494f * scale, line), y);
    }
};

// For any y, and with the same bits below the cap.
__device__ __forceinline__ float tanh_anywhere(float y, float scale = 1) {
    const float tail = reciprocal(power_of_two(y * log2_e) + 1);
    const float below = TanhBelowCap{scale}(y), above = fmaf(-2 * scale, tail, scale);
    return fabsf(y) < 2 ? below : above;
}

// The derivative, from the score. Saturating turns the NaN of inf * 0 into 0.
__device__ __forceinline__ float slope_of_cap(float score, float inverse_cap) {
    const float capped = __saturatef(fabsf(score) * inverse_cap);
    return fmaf(-capped, capped, 1);
}

// Whether some |y| is not under 2. The top bit of a float's exponent is set from there on, and one
// instruction gathers the bits of two values. A cast would copy a GEMM's accumulators.
template <int Count> __device__ __forceinline__ bool reaches_cap(const float (&y)[Count]) {
    uint32_t bits[4] = {};
#pragma unroll
    for (int i = 0; i < Count; i += 2)
        asm("lop3.b32 %0, %0, %1, %2, 0xfe;" : "+r"(bits[i / 2 % 4]) : "f"(y[i]), "f"(y[i + 1]));
    return (bits[0] | bits[1] | bits[2] | bits[3]) & 1 << 30;
}

#endif
