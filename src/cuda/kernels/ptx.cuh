// Waits, copies and barriers for every GPU. Shared memory is named by 32-bit addresses.
#ifndef EF_CUDA_KERNELS_PTX_CUH
#define EF_CUDA_KERNELS_PTX_CUH

#include <stdint.h>

__device__ __forceinline__ uint32_t shared_address(const void *pointer) {
    return uint32_t(__cvta_generic_to_shared(pointer));
}

// Repeats `attempt` until it succeeds. A development build faults after two seconds, so that a
// mistake costs an error and not a hung GPU. It does so by a store to address 0: a trap would join
// the paths of both roles, and ptxas would then hold them to one register limit.
template <typename Attempt> __device__ __forceinline__ void spin_until(Attempt attempt) {
#ifdef EF_DEVELOPMENT
    if (attempt()) return;
    for (const uint32_t start = uint32_t(clock64() >> 16); !attempt();)
        if (uint32_t(clock64() >> 16) - start > 60000)
            asm volatile("st.global.u32 [%0], 0;" ::"l"(0ull));
#else
    while (!attempt()) {
    }
#endif
}

// Lets the next kernel of the stream start its own set-up, and waits for the previous one to end.
// Before sm_90, no kernel starts early.
__device__ __forceinline__ void join_stream_order() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void prefetch_to_l2(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

#endif
