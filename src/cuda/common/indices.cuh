// Index arithmetic in 32 bits, for kernels that have few instructions to spare.
#ifndef EF_CUDA_COMMON_INDICES_CUH
#define EF_CUDA_COMMON_INDICES_CUH

#include "cuda/common/parameters.h"

// Leaves the quotient in `index`. Both it and the divisor are under 2^31.
__device__ __forceinline__ uint32_t take_remainder(uint32_t &index, const ef_divisor &divisor) {
    const uint32_t whole = index;
    index = (__umulhi(whole, uint32_t(divisor.multiplier >> 32) + 1) + whole) >> divisor.shift;
    return whole - index * uint32_t(divisor.value);
}

// index / divisor, for both under 2^15, given 2^31 / divisor rounded up.
__device__ __forceinline__ uint32_t small_quotient(uint32_t index, uint32_t reciprocal) {
    return __umulhi(2 * index, reciprocal);
}

// The same global address, but opaque, so that it is kept and not derived again at every use.
template <typename Element> __device__ __forceinline__ Element *kept(Element *address) {
    asm("" : "+l"(address));
    __builtin_assume(__isGlobal(address));
    return address;
}

// address + count * bytes, in one instruction.
template <typename Element>
__device__ __forceinline__ Element *advanced(Element *address, int count, int bytes) {
    asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(address) : "r"(count), "r"(bytes));
    __builtin_assume(__isGlobal(address));
    return address;
}

template <typename Element>
__device__ __forceinline__ Element *row_of(const ef_matrix &matrix, uint32_t batch, uint32_t row) {
    return reinterpret_cast<Element *>(matrix.data) + batch * matrix.batch_stride +
           row * matrix.row_stride;
}

#endif
