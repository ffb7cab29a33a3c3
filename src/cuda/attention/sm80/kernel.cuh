// The entry points of the mma.sync attention kernels.
#ifndef EF_CUDA_ATTENTION_SM80_KERNEL_CUH
#define EF_CUDA_ATTENTION_SM80_KERNEL_CUH

#include "cuda/attention/sm80/parameters.h"
#include "cuda/ptx/sm80.cuh"

// `Kernel` is the contents of shared memory, with threads, blocks (of a multiprocessor) and run.
template <typename Kernel>
__device__ __forceinline__ void run_attention(const ef_attention_parameters &parameters) {
    static_assert(sizeof(Kernel) <= EF_MMA_SHARED_BYTES);
    extern __shared__ __align__(128) char dynamic_shared[];
    griddepcontrol_launch_and_wait();
    reinterpret_cast<Kernel *>(dynamic_shared)->run(parameters);
}

#define EF_ATTENTION_KERNEL(name, ...)                                                             \
    extern "C" __global__ void __launch_bounds__(__VA_ARGS__::threads, __VA_ARGS__::blocks)        \
        name(const __grid_constant__ ef_attention_parameters parameters) {                         \
        run_attention<__VA_ARGS__>(parameters);                                                    \
    }

// The host finds a kernel by the name mma_attention_KIND_HEADDIM, and then _bf16 or _f16.
#define EF_ATTENTION_KERNEL_PAIR(kind, Kernel, head_dim, full)                                     \
    EF_ATTENTION_KERNEL(mma_attention_##kind##_##head_dim##_bf16,                                  \
                        Kernel<__nv_bfloat16, head_dim, full>)                                     \
    EF_ATTENTION_KERNEL(mma_attention_##kind##_##head_dim##_f16, Kernel<__half, head_dim, full>)

#endif
