#include "cuda/attention/sm90/backward.cuh"

#define EF_KERNELS(head_dim)                                                                       \
    EF_ATTENTION_KERNEL_PAIR(full_backward, Backward, head_dim, EF_FULL_FORM)
EF_ATTENTION_HEAD_DIMS(EF_KERNELS)
