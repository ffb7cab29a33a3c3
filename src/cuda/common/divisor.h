/* Division by a number that the host knows, as a multiplication on the device. */
#ifndef EF_CUDA_COMMON_DIVISOR_H
#define EF_CUDA_COMMON_DIVISOR_H

#include <stdint.h>

/* x / value is (x + the upper half of x * multiplier) >> shift, for x under 2^63. */
typedef struct ef_divisor {
    int64_t value;
    uint64_t multiplier;
    int32_t shift;
} ef_divisor;

/* One instruction, for dividends whose product with the value is under 2^31. */
typedef struct ef_small_divisor {
    int32_t value;
    uint32_t reciprocal; /* 2^31 / value, rounded up */
} ef_small_divisor;

#ifndef __CUDACC__

ef_divisor ef_divisor_of(int64_t value);
ef_small_divisor ef_small_divisor_of(int64_t value);

#else

// Leaves the quotient in `index`.
__device__ __forceinline__ int64_t take_remainder(int64_t &index, const ef_divisor &divisor) {
    const int64_t whole = index;
    index = (__umul64hi(whole, divisor.multiplier) + whole) >> divisor.shift;
    return whole - index * divisor.value;
}

// The same in 32 bits, if both the index and the divisor are under 2^31.
__device__ __forceinline__ uint32_t take_remainder(uint32_t &index, const ef_divisor &divisor) {
    const uint32_t whole = index;
    index = (__umulhi(whole, uint32_t(divisor.multiplier >> 32) + 1) + whole) >> divisor.shift;
    return whole - index * uint32_t(divisor.value);
}

template <typename Index>
__device__ __forceinline__ Index operator/(Index index, ef_small_divisor divisor) {
    return __umulhi(2 * index, divisor.reciprocal);
}

#endif
#endif
