// Address arithmetic for kernels that have few instructions to spare.
#ifndef EF_CUDA_COMMON_INDICES_CUH
#define EF_CUDA_COMMON_INDICES_CUH

#include "cuda/common/parameters.h"

// From an address in the shared window. The compiler then keeps that in a register, and does not
// derive it from the window's base again for every access.
template <typename Type> __device__ __forceinline__ Type *shared_pointer(int address) {
    return static_cast<Type *>(__cvta_shared_to_generic(address));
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
