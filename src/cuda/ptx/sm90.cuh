// Hopper's barriers, bulk copies and fences. Shared memory is named by 32-bit addresses.
#ifndef EF_CUDA_PTX_SM90_CUH
#define EF_CUDA_PTX_SM90_CUH

#include <cuda.h>

#include "cuda/ptx/sm80.cuh"

// ---- Blocks, clusters and grids

__device__ __forceinline__ int cluster_ctarank() {
    int rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}

__device__ __forceinline__ int cluster_index() {
    int index;
    asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
    return index;
}

__device__ __forceinline__ int cluster_count() {
    int count;
    asm("mov.u32 %0, %%nclusterid.x;" : "=r"(count));
    return count;
}

// Volatile, so that what is derived from it is not hoisted out of a loop and kept in registers.
__device__ __forceinline__ int fresh_lane() {
    int lane;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    return lane & 31; // so that the compiler knows its range
}

// The two halves of synchronize_cluster, which threads may reach separately.
__device__ __forceinline__ void barrier_cluster_arrive() {
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

__device__ __forceinline__ void barrier_cluster_wait() {
    asm volatile("barrier.cluster.wait;" ::: "memory");
}

// Orders no memory access by itself.
__device__ __forceinline__ void barrier_cluster_sync() {
    asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
                     : "memory");
}

// True in one lane of a converged warp; the compiler then knows that the branch is uniform.
__device__ __forceinline__ bool elect_sync() {
    uint32_t elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
                 : "=r"(elected));
    return elected;
}

template <int Count> __device__ __forceinline__ void setmaxnreg_dec() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count> __device__ __forceinline__ void setmaxnreg_inc() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

__device__ __forceinline__ void bar_sync(int name, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

__device__ __forceinline__ void bar_arrive(int name, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// ---- Barriers in shared memory

__device__ __forceinline__ void mbarrier_init(uint32_t barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals)
                 : "memory");
}

__device__ __forceinline__ void fence_mbarrier_init() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ __forceinline__ void mbarrier_arrive(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ __forceinline__ void mbarrier_arrive_expect_tx(uint32_t barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

// Arrives at the barrier with this address in block `rank` of the cluster.
__device__ __forceinline__ void mbarrier_arrive_remote(uint32_t barrier, int rank) {
    asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
                 "  mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier),
                 "r"(rank)
                 : "memory");
}

// Stores a word at this address in block `rank` of the cluster, and counts it at the barrier there.
__device__ __forceinline__ void st_async_b32(uint32_t address, uint32_t word, uint32_t barrier,
                                             int rank) {
    asm volatile(
        "{ .reg .b32 to, done; mapa.shared::cluster.u32 to, %0, %3;"
        "  mapa.shared::cluster.u32 done, %2, %3;"
        "  st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %1, [done]; }" ::"r"(
            address),
        "r"(word), "r"(barrier), "r"(rank)
        : "memory");
}

// The same for two words.
__device__ __forceinline__ void st_async_b64(uint32_t address, uint64_t words, uint32_t barrier,
                                             int rank) {
    asm volatile(
        "{ .reg .b32 to, done; mapa.shared::cluster.u32 to, %0, %3;"
        "  mapa.shared::cluster.u32 done, %2, %3;"
        "  st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [to], %1, [done]; }" ::"r"(
            address),
        "l"(words), "r"(barrier), "r"(rank)
        : "memory");
}

// The same for four floats.
__device__ __forceinline__ void st_async_v4(uint32_t address, const float *values, uint32_t barrier,
                                            int rank) {
    asm volatile("{ .reg .b32 to, done; mapa.shared::cluster.u32 to, %0, %2;"
                 "  mapa.shared::cluster.u32 done, %1, %2;"
                 "  st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
                 "  [to], {%3, %4, %5, %6}, [done]; }" ::"r"(address),
                 "r"(barrier), "r"(rank), "f"(values[0]), "f"(values[1]), "f"(values[2]),
                 "f"(values[3])
                 : "memory");
}

// Waits for the end of the phase with this parity.
__device__ __forceinline__ void mbarrier_wait(uint32_t barrier, uint32_t parity) {
    spin_until([=] {
        uint32_t done;
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
                     "  selp.u32 %0, 1, 0, p; }"
                     : "=r"(done)
                     : "r"(barrier), "r"(parity)
                     : "memory");
        return done;
    });
}

// ---- The tensor memory accelerator (TMA). Coordinates are (dense axis, other axis, batch).

__device__ __forceinline__ void prefetch_tensormap(const CUtensorMap &map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ __forceinline__ void tma_load(uint32_t target, const CUtensorMap &map, int3 at,
                                         uint32_t barrier) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(target),
                 "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier)
                 : "memory");
}

// For data that is read once: it is the first to leave L2 again.
__device__ __forceinline__ void tma_load_evict_first(uint32_t target, const CUtensorMap &map,
                                                     int3 at, uint32_t barrier) {
    asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
                 "  cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], policy; }" ::"r"(target),
                 "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier)
                 : "memory");
}

// From a map of four axes.
__device__ __forceinline__ void tma_load_4d(uint32_t target, const CUtensorMap &map, int4 at,
                                            uint32_t barrier) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(target),
                 "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier)
                 : "memory");
}

// Without a map. Both addresses and the size are multiples of 16.
__device__ __forceinline__ void cp_async_bulk(uint32_t target, const void *source, int bytes,
                                              uint32_t barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1], %2, [%3];" ::"r"(target),
                 "l"(source), "r"(bytes), "r"(barrier)
                 : "memory");
}

// To the same addresses in both blocks of a cluster of two.
__device__ __forceinline__ void tma_load_multicast(uint32_t target, const CUtensorMap &map, int3 at,
                                                   uint32_t barrier) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(target),
                 "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier), "h"(uint16_t(3))
                 : "memory");
}

__device__ __forceinline__ void tma_store(const CUtensorMap &map, int3 at, uint32_t source) {
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(
            &map),
        "r"(at.x), "r"(at.y), "r"(at.z), "r"(source)
        : "memory");
}

__device__ __forceinline__ void tma_store_commit() {
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Until this thread's stores have read their shared memory.
__device__ __forceinline__ void tma_store_wait_read() {
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Between ordinary writes to shared memory and a TMA store or a wgmma that reads them.
__device__ __forceinline__ void fence_proxy_async() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// ---- Other accesses

// Four 8 x 8 matrices of 16-bit elements; lanes 8i to 8i + 7 give the rows of matrix i.
__device__ __forceinline__ void stmatrix(uint32_t row, const uint32_t *words) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
}

// The reverse, which can also transpose each matrix.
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

__device__ __forceinline__ void red_add_if(bool wanted, float *sum, float term) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p red.global.add.f32 [%1], %2; }" ::"r"(
                     int(wanted)),
                 "l"(sum), "f"(term));
}

__device__ __forceinline__ void red_add_v4(float4 *sums, const float *terms) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sums), "f"(terms[0]),
                 "f"(terms[1]), "f"(terms[2]), "f"(terms[3])
                 : "memory");
}

// Opaque, so that the compiler cannot merge stores of different registers into an indexed one.
__device__ __forceinline__ void st_shared_v2(uint32_t address, float first, float second) {
    asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(first), "f"(second)
                 : "memory");
}

// Both floats move as one word, so a block that sees either sees both.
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

#endif
