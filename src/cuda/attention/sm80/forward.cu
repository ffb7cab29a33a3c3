#include "cuda/attention/sm80/forward.cuh"

#define EF_KERNELS(head_dim) EF_ATTENTION_KERNEL_PAIR(forward, Forward, head_dim, false)
EF_MMA_PLAIN_HEAD_DIMS(EF_KERNELS)
EF_ATTENTION_KERNEL_PAIR(full_forward, Forward, 64, true)
EF_ATTENTION_KERNEL_PAIR(full_forward, Forward, 128, true)
