// PTX for the kernels that are built for Hopper alone. Its MMA is in wgmma.cuh.
#ifndef EF_CUDA_PTX_SM90_CUH
#define EF_CUDA_PTX_SM90_CUH

#include <cuda.h>

#include "cuda/ptx/cluster.cuh"

// ---- Warp specialisation

template <int Count> __device__ __forceinline__ void setmaxnreg_dec() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count> __device__ __forceinline__ void setmaxnreg_inc() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

// ---- The tensor memory accelerator (TMA). Coordinates are (contiguous axis, other axis, batch).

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

// To the same addresses in both CTAs of a cluster of two.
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

// The reverse of ldmatrix.
__device__ __forceinline__ void stmatrix(uint32_t row, const uint32_t *words) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
}

__device__ __forceinline__ void red_add_v4(float4 *sums, const float *terms) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sums), "f"(terms[0]),
                 "f"(terms[1]), "f"(terms[2]), "f"(terms[3])
                 : "memory");
}

#endif
