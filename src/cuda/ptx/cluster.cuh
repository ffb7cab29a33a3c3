// Thread block clusters, mbarriers and distributed shared memory, which every GPU from sm_90 on
// has. A portable kernel calls these under `#if __CUDA_ARCH__ >= 900`.
#ifndef EF_CUDA_PTX_CLUSTER_CUH
#define EF_CUDA_PTX_CLUSTER_CUH

#include "cuda/ptx/sm80.cuh"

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

// The two halves of barrier_cluster_sync, which threads may reach separately.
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

// ---- mbarriers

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

// Arrives at the barrier with this address in CTA `rank` of the cluster.
__device__ __forceinline__ void mbarrier_arrive_remote(uint32_t barrier, int rank) {
    asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
                 "  mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier),
                 "r"(rank)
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

// ---- Distributed shared memory

// Stores a word at this address in CTA `rank` of the cluster, and counts it at the barrier there.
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

#endif
