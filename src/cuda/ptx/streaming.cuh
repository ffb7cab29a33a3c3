// PTX for reading memory that is needed once, and for starting on it before the previous kernel of
// the stream has ended. Before sm_90 no kernel starts early, and the parts for that do nothing.
#ifndef EF_CUDA_PTX_STREAMING_CUH
#define EF_CUDA_PTX_STREAMING_CUH

#include "cuda/ptx/sm80.cuh"

// The two halves of griddepcontrol_launch_and_wait. Either may be repeated.
__device__ __forceinline__ void griddepcontrol_launch() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

__device__ __forceinline__ void griddepcontrol_wait() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The same pointer, but computed here, and not after a wait that follows.
template <typename Pointee> __device__ __forceinline__ Pointee *settled(Pointee *pointer) {
    asm volatile("" : "+l"(pointer));
    return pointer;
}

// Both are multiples of 16. Every write passes through L2, so this is right even while an earlier
// kernel is writing those bytes.
__device__ __forceinline__ void prefetch_l2_bulk(const void *first, int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes) : "memory");
#endif
}

// Takes no room in L1, and brings the whole 128-byte line into L2, which it is the first to leave
// again.
__device__ __forceinline__ void ld_streaming_if(bool wanted, uint4 &vector, const void *address) {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0;"
                 "  @p ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.b32"
                 "  {%0, %1, %2, %3}, [%4], %6; }"
                 : "+r"(vector.x), "+r"(vector.y), "+r"(vector.z), "+r"(vector.w)
                 : "l"(address), "r"(int(wanted)), "l"(policy)
                 : "memory");
}

#endif
