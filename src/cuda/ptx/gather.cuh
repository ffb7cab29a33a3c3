// The PTX with which Hopper's threads fill a stage by cp.async, beside the TMA.
#ifndef EF_CUDA_PTX_GATHER_CUH
#define EF_CUDA_PTX_GATHER_CUH

#include <stdint.h>

// As cp_async_or_clear, but it also brings the neighbouring line into L2, as a tensor map can.
__device__ __forceinline__ void cp_async_l2_256b_or_clear(uint32_t target, const void *source,
                                                          bool copies) {
    asm volatile("{ .reg .pred p; setp.eq.b32 p, %2, 0;"
                 "  cp.async.cg.shared.global.L2::256B [%0], [%1], 16, p; }" ::"r"(target),
                 "l"(source), "r"(int(copies))
                 : "memory");
}

// Makes one of the barrier's expected arrivals, once this thread's copies so far have landed.
__device__ __forceinline__ void cp_async_mbarrier_arrive(uint32_t barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

#endif
