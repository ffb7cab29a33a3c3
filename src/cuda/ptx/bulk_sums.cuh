// PTX with which Hopper's CTAs sum in global memory by TMA, and pass the sums on to each other.
#ifndef EF_CUDA_PTX_BULK_SUMS_CUH
#define EF_CUDA_PTX_BULK_SUMS_CUH

#include "cuda/ptx/sm90.cuh"

// The reverse of cp_async_bulk.
__device__ __forceinline__ void cp_async_bulk_store(void *target, uint32_t source, int bytes) {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(target),
                 "r"(source), "r"(bytes)
                 : "memory");
}

// The same, but adds floats to those that are there.
__device__ __forceinline__ void cp_reduce_async_bulk_add(void *sums, uint32_t source, int bytes) {
    asm volatile(
        "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(sums),
        "r"(source), "r"(bytes)
        : "memory");
}

// Until this thread's stores have written global memory.
__device__ __forceinline__ void tma_store_wait() {
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

// Between the TMA's accesses to global memory and the ordinary ones that order them.
__device__ __forceinline__ void fence_proxy_async_global() {
    asm volatile("fence.proxy.async.global;" ::: "memory");
}

// Lets L2 forget an aligned line of 128 bytes, instead of writing it back.
__device__ __forceinline__ void discard_l2(const void *line) {
    asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

#endif
