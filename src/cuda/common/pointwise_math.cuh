// Conversions and functions of single values. `Real` is float or double.
#ifndef EF_CUDA_COMMON_POINTWISE_MATH_CUH
#define EF_CUDA_COMMON_POINTWISE_MATH_CUH

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <type_traits>

#include "backend/epilogue.h"

constexpr float log2_e = 1.44269504088896341f;

__device__ __forceinline__ int element_size(ef_dtype dtype) {
    return dtype == EF_F32 ? 4 : dtype == EF_F64 ? 8 : 2;
}

template <typename Real, typename Element> __device__ __forceinline__ Real widen(Element value) {
    if constexpr (sizeof(Element) == 2)
        return float(value);
    else
        return Real(value);
}

// Rounds once, to the nearest even.
template <typename Element, typename Real> __device__ __forceinline__ Element narrow(Real value) {
    return Element(value);
}

// Two 16-bit elements in one word.
template <typename Element> __device__ __forceinline__ uint32_t pack(float low, float high) {
    if constexpr (std::is_same_v<Element, __half>) {
        const __half2 pair = __floats2half2_rn(low, high);
        return reinterpret_cast<const uint32_t &>(pair);
    } else {
        const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
        return reinterpret_cast<const uint32_t &>(pair);
    }
}

template <typename Element> __device__ __forceinline__ float unpack(uint32_t word, bool high) {
    if constexpr (std::is_same_v<Element, __half>) {
        const __half2 pair = reinterpret_cast<const __half2 &>(word);
        return high ? __high2float(pair) : __low2float(pair);
    } else {
        return __uint_as_float(high ? word & 0xffff0000 : word << 16);
    }
}

// Element `index` of `data`, which is f64 only where Real is double.
template <typename Real>
__device__ __forceinline__ Real load_element(const char *data, ef_dtype dtype, int64_t index) {
    if (dtype == EF_BF16) return widen<Real>(reinterpret_cast<const __nv_bfloat16 *>(data)[index]);
    if (dtype == EF_F16) return widen<Real>(reinterpret_cast<const __half *>(data)[index]);
    if (sizeof(Real) == 4 || dtype == EF_F32) return reinterpret_cast<const float *>(data)[index];
    return reinterpret_cast<const Real *>(data)[index];
}

template <typename Real>
__device__ __forceinline__ void store_element(char *data, ef_dtype dtype, int64_t index,
                                              Real value) {
    if (dtype == EF_BF16)
        reinterpret_cast<__nv_bfloat16 *>(data)[index] = narrow<__nv_bfloat16>(value);
    else if (dtype == EF_F16)
        reinterpret_cast<__half *>(data)[index] = narrow<__half>(value);
    else if (sizeof(Real) == 4 || dtype == EF_F32)
        reinterpret_cast<float *>(data)[index] = float(value);
    else
        reinterpret_cast<Real *>(data)[index] = value;
}

// 2^x to 2 ulp; exactly 0 for -inf and below the normal range.
__device__ __forceinline__ float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// In f32 the relative error is about (2 + |x|) ulp, which is what one rounding of x would cost.
__device__ __forceinline__ float exponential(float x) { return power_of_two(x * log2_e); }
__device__ __forceinline__ double exponential(double x) {
    const double result = exp(x);
    return result < 0x1p-1022 ? 0 : result;
}

// To 1 ulp.
__device__ __forceinline__ float reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
__device__ __forceinline__ double reciprocal(double x) { return 1 / x; }

// Never fused into a sum.
__device__ __forceinline__ float rounded_product(float a, float b) { return __fmul_rn(a, b); }
__device__ __forceinline__ double rounded_product(double a, double b) { return __dmul_rn(a, b); }

// NaN if either is, unlike fmax.
__device__ __forceinline__ float maximum_or_nan(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
__device__ __forceinline__ double maximum_or_nan(double a, double b) {
    return a > b || isnan(a) ? a : b;
}

// a * b + c, and exactly 0 where that is below the normal range.
__device__ __forceinline__ float multiply_add_flushing(float a, float b, float c) {
    asm("fma.rn.ftz.f32 %0, %0, %1, %2;" : "+f"(a) : "f"(b), "f"(c));
    return a;
}
__device__ __forceinline__ double multiply_add_flushing(double a, double b, double c) {
    const double result = fma(a, b, c);
    return fabs(result) < 0x1p-1022 ? 0 : result;
}

template <typename Real> __device__ __forceinline__ Real subtract_lse(Real value, Real lse) {
    return isinf(lse) ? Real(-INFINITY) : value - lse;
}

template <typename Real> __device__ __forceinline__ Real sigmoid(Real z) {
    return reciprocal(1 + exponential(-z));
}

// The sigmoid and its derivative. Working from exp(-|z|) keeps both tails of the latter accurate.
template <typename Real> struct Logistic { Real value, slope; };
template <typename Real> __device__ __forceinline__ Logistic<Real> logistic(Real z) {
    const Real tail = exponential(-fabs(z)), upper = reciprocal(1 + tail), lower = tail * upper;
    return {z < 0 ? lower : upper, lower * upper};
}

template <typename Real> __device__ __forceinline__ Real silu_slope(Real z) {
    const Logistic<Real> gate = logistic(z);
    return gate.value + z * gate.slope;
}

template <typename Real> __device__ __forceinline__ Real hardswish(Real z) {
    return z * fmin(fmax(z + 3, Real(0)) * Real(1.0 / 6), Real(1));
}

template <typename Real> __device__ __forceinline__ Real hardswish_slope(Real z) {
    return z <= -3 ? 0 : z >= 3 ? 1 : z * Real(1.0 / 3) + Real(0.5);
}

__device__ __forceinline__ float bell(float z) { return power_of_two(z * z * (-0.5f * log2_e)); }
__device__ __forceinline__ double bell(double z) { return exponential(-0.5 * z * z); }

// Phi(z). In f32, Phi(-a) = bell(a) * t * P(t) with t = 1 / (1 + 0.3 a), where P is a minimax fit
// with a relative error under 3e-7 up to a = 13.5; the bell is 0 beyond that.
__device__ __forceinline__ float normal_distribution(float z) {
    constexpr float coefficients[] = {0.0359320007f, -0.15827699f, 0.208208129f, -0.0553950928f,
                                      0.129469782f,  0.099637337f, 0.120798379f, 0.119626388f};
    const float t = reciprocal(fmaf(0.3f, fabsf(z), 1));
    float polynomial = coefficients[0];
#pragma unroll
    for (int i = 1; i < 8; i++) polynomial = fmaf(polynomial, t, coefficients[i]);
    const float tail = bell(z) * t * polynomial;
    return z < 0 ? tail : 1 - tail;
}
__device__ __forceinline__ double normal_distribution(double z) { return normcdf(z); }

template <typename Real> __device__ __forceinline__ Real gelu_slope(Real z) {
    constexpr Real density_at_zero = 0.398942280401432678;
    return normal_distribution(z) + z * density_at_zero * bell(z);
}

// The tanh form of GELU is z * sigmoid(z * (a + b z^2)), since 1 + tanh(u) = 2 sigmoid(2u).
constexpr double gelu_tanh_a = 1.59576912160573071, gelu_tanh_b = 0.044715 * gelu_tanh_a;

template <typename Real> __device__ __forceinline__ Real gelu_tanh_argument(Real z) {
    return z * (Real(gelu_tanh_a) + Real(gelu_tanh_b) * (z * z));
}

// -log2(e) times that argument, from z and its square.
__device__ __forceinline__ float gelu_tanh_exponent(float z, float square) {
    return z * fmaf(square, float(gelu_tanh_b * -log2_e), float(gelu_tanh_a * -log2_e));
}

__device__ __forceinline__ float gelu_tanh(float z) {
    return z * reciprocal(1 + power_of_two(gelu_tanh_exponent(z, z * z)));
}
__device__ __forceinline__ double gelu_tanh(double z) { return z * sigmoid(gelu_tanh_argument(z)); }

template <typename Real> __device__ __forceinline__ Real gelu_tanh_slope(Real z) {
    const Logistic<Real> gate = logistic(gelu_tanh_argument(z));
    // The gate's slope is 0 long before this bound, which keeps 0 * inf away.
    const Real square = fmin(z * z, Real(1e4));
    return gate.value + z * gate.slope * (Real(gelu_tanh_a) + Real(3 * gelu_tanh_b) * square);
}

#endif
