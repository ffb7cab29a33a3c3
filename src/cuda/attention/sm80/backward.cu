#include "cuda/attention/sm80/backward.cuh"

#define EF_KERNELS(head_dim) EF_ATTENTION_KERNEL_PAIR(backward, Backward, head_dim, false)
EF_MMA_PLAIN_HEAD_DIMS(EF_KERNELS)
EF_ATTENTION_KERNEL_PAIR(full_backward, Backward, 64, true)
EF_ATTENTION_KERNEL_PAIR(full_backward, Backward, 128, true)
EF_ATTENTION_KERNEL_PAIR(full_backward, Backward, 256, true)
