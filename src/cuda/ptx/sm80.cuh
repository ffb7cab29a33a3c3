// PTX that every supported GPU has. Shared memory is named by 32-bit addresses.
#ifndef EF_CUDA_PTX_SM80_CUH
#define EF_CUDA_PTX_SM80_CUH

#include <cuda_bf16.h>
#include <cuda_fp16.h>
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

// Volatile, so that what is derived from it is not hoisted out of a loop and kept in registers.
__device__ __forceinline__ int fresh_lane() {
    int lane;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    return lane & 31; // so that the compiler knows its range
}

// True in one lane of a converged warp; the compiler then knows that the branch is uniform.
__device__ __forceinline__ bool elect_sync() {
#if __CUDA_ARCH__ >= 900
    uint32_t elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
                 : "=r"(elected));
    return elected;
#else
    return fresh_lane() == 0;
#endif
}

// ---- Waits and named barriers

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

__device__ __forceinline__ void bar_sync(int name, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

__device__ __forceinline__ void bar_arrive(int name, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// ---- Copies from global to shared memory, both aligned to 16 bytes

__device__ __forceinline__ void cp_async(uint32_t target, const void *source) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
}

// Keeps the bytes in L1 as well.
__device__ __forceinline__ void cp_async_ca(uint32_t target, const void *source) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
}

// Brings the whole 128-byte line into L2.
__device__ __forceinline__ void cp_async_l2_128b(uint32_t target, const void *source) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(target), "l"(source)
                 : "memory");
}

// Unless it `copies`, zeros are filled in without reading the source.
__device__ __forceinline__ void cp_async_zfill(uint32_t target, const void *source, bool copies) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
                 "r"(copies ? 16 : 0)
                 : "memory");
}

// The same by a predicate, which takes no arithmetic.
__device__ __forceinline__ void cp_async_or_clear(uint32_t target, const void *source,
                                                  bool copies) {
    asm volatile(
        "{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::
            "r"(target),
        "l"(source), "r"(int(copies))
        : "memory");
}

// Predicated, and from an offset that stays an immediate.
template <int Offset>
__device__ __forceinline__ void cp_async_l2_128b_if(bool wanted, uint32_t target,
                                                    const void *source) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0;"
                 "  @p cp.async.cg.shared.global.L2::128B [%0], [%1 + %3], 16; }" ::"r"(target),
                 "l"(source), "r"(int(wanted)), "n"(Offset)
                 : "memory");
}

// As cp_async_zfill, but through L1, for a sector that two copies share.
__device__ __forceinline__ void cp_async_ca_zfill(uint32_t target, const void *source,
                                                  bool copies) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
                 "r"(copies ? 16 : 0)
                 : "memory");
}

// Makes a group of the thread's copies since the last.
__device__ __forceinline__ void cp_async_commit() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int LastGroups> __device__ __forceinline__ void cp_async_wait_group() {
    asm volatile("cp.async.wait_group %0;" ::"n"(LastGroups) : "memory");
}

// Waits for all of this thread's copies.
__device__ __forceinline__ void cp_async_wait_all() {
    asm volatile("cp.async.wait_all;" ::: "memory");
}

// ---- A warp's tensor core instructions

// The type suffixes of mma.sync and wgmma.
template <typename Element> struct Spelling;
template <> struct Spelling<__nv_bfloat16> {
    static constexpr const char types[] = ".f32.bf16.bf16";
};
template <> struct Spelling<__half> { static constexpr const char types[] = ".f32.f16.f16"; };

// Loads four 8 x 8 matrices of 16-bit elements; lanes 8i to 8i + 7 give the rows of matrix i.
template <bool Transposed>
__device__ __forceinline__ void ldmatrix(uint32_t (&words)[4], uint32_t row) {
    if constexpr (Transposed)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                     : "r"(row)
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                     : "r"(row)
                     : "memory");
}

// d[16 x 8] += a[16 x 16] b[8 x 16]^T.
template <typename Element>
__device__ __forceinline__ void mma_sync_m16n8k16(float *d, const uint32_t *a, const uint32_t *b) {
    asm("mma.sync.aligned.m16n8k16.row.col%10.f32"
        "  {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]),
          "C"(Spelling<Element>::types));
}

// Two of those side by side, for a d of 16 x 16.
template <typename Element>
__device__ __forceinline__ void mma_sync(float *d, const uint32_t *a, const uint32_t *b) {
    mma_sync_m16n8k16<Element>(d, a, b);
    mma_sync_m16n8k16<Element>(d + 4, a, b + 2);
}

// ---- Global memory that other CTAs use too

// Whoever acquires the count then sees what this thread wrote before.
__device__ __forceinline__ void red_release_increment(uint32_t *counter) {
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

__device__ __forceinline__ uint32_t ld_acquire(const uint32_t *counter) {
    uint32_t count;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
    return count;
}

// Both floats move as one word, so a CTA that sees either sees both.
__device__ __forceinline__ void st_relaxed(float2 *address, float2 value) {
    asm volatile(
        "{ .reg .b64 word; mov.b64 word, {%1, %2}; st.relaxed.gpu.global.b64 [%0], word; }" ::"l"(
            address),
        "f"(value.x), "f"(value.y)
        : "memory");
}

__device__ __forceinline__ float2 ld_relaxed(const float2 *address) {
    float2 value;
    asm volatile("{ .reg .b64 word; ld.relaxed.gpu.global.b64 word, [%2]; mov.b64 {%0, %1}, word; }"
                 : "=f"(value.x), "=f"(value.y)
                 : "l"(address)
                 : "memory");
    return value;
}

__device__ __forceinline__ void red_add_if(bool wanted, float *sum, float term) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p red.global.add.f32 [%1], %2; }" ::"r"(
                     int(wanted)),
                 "l"(sum), "f"(term));
}

// One instruction from sm_90 on. `sums` is aligned to 8 bytes.
__device__ __forceinline__ void red_add_v2(float *sums, const float (&terms)[2]) {
#if __CUDA_ARCH__ >= 900
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(sums), "f"(terms[0]), "f"(terms[1])
                 : "memory");
#else
    atomicAdd(sums, terms[0]), atomicAdd(sums + 1, terms[1]);
#endif
}

// ---- Other accesses

// Opaque, so that the compiler cannot merge stores of different registers into an indexed one.
__device__ __forceinline__ void st_shared_v2(uint32_t address, float first, float second) {
    asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(first), "f"(second)
                 : "memory");
}

// Ordered with cp.async, which may be the writer.
__device__ __forceinline__ uint4 ld_shared_v4(uint32_t address) {
    uint4 vector;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(vector.x), "=r"(vector.y), "=r"(vector.z), "=r"(vector.w)
                 : "r"(address)
                 : "memory");
    return vector;
}

// Predicated, where the compiler would branch around the load and its address.
__device__ __forceinline__ void ld_global_if(bool wanted, uint4 &vector, const uint4 *address) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%4]; }"
        : "+r"(vector.x), "+r"(vector.y), "+r"(vector.z), "+r"(vector.w)
        : "l"(address), "r"(int(wanted))
        : "memory");
}

__device__ __forceinline__ void st_global_if(bool wanted, uint4 *address,
                                             const uint32_t (&words)[4]) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%4], {%0, %1, %2, %3}; }" ::"r"(
            words[0]),
        "r"(words[1]), "r"(words[2]), "r"(words[3]), "l"(address), "r"(int(wanted))
        : "memory");
}

__device__ __forceinline__ void prefetch_l2(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

#endif
