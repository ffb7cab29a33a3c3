// The product of a single warp, and the copies that feed it without the TMA.
#ifndef EF_CUDA_PTX_MMA_CUH
#define EF_CUDA_PTX_MMA_CUH

#include "cuda/ptx/wgmma.cuh"

// d[16 x 16] += a[16 x 16] b[16 x 16]^T, with d and a laid out as for a wgmma.
template <typename Element>
__device__ __forceinline__ void mma_sync(float *d, const uint32_t *a, const uint32_t *b) {
#pragma unroll
    for (int half = 0; half < 2; half++, d += 4, b += 2)
        asm("mma.sync.aligned.m16n8k16.row.col%10.f32"
            "  {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]),
              "C"(Spelling<Element>::types));
}

// 16 aligned bytes from global to shared memory. Zeros are filled in without reading the source.
__device__ __forceinline__ void cp_async_zfill(uint32_t target, const void *source, bool copies) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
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

#endif
