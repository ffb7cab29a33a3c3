// Waits, copies and barriers for every GPU. Shared memory is named by 32-bit addresses.
#ifndef EF_CUDA_PTX_SM80_CUH
#define EF_CUDA_PTX_SM80_CUH

#include <stdint.h>

__device__ __forceinline__ uint32_t shared_address(const void *pointer) {
    return uint32_t(__cvta_generic_to_shared(pointer));
}

// Volatile, so that what is derived from it is not hoisted out of a loop and kept in registers.
__device__ __forceinline__ int fresh_thread() {
    int thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    return thread;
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
__device__ __forceinline__ void griddepcontrol_launch_and_wait() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
}

// ---- Copies from global to shared memory, both aligned to 16 bytes

__device__ __forceinline__ void cp_async(uint32_t target, const void *source) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
}

// Those of this thread.
__device__ __forceinline__ void cp_async_wait_all() {
    asm volatile("cp.async.wait_all;" ::: "memory");
}

// ---- Counters in global memory

// Whoever acquires the count then sees what this thread wrote before.
__device__ __forceinline__ void red_release_increment(uint32_t *counter) {
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

__device__ __forceinline__ uint32_t ld_acquire(const uint32_t *counter) {
    uint32_t count;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
    return count;
}

// ---- Hints

__device__ __forceinline__ void prefetch_l2(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

#endif
