#include "cuda/attention/sm90/forward.cuh"

#define EF_KERNELS(head_dim)                                                                       \
    EF_ATTENTION_KERNEL_PAIR(small_forward, Forward, head_dim, EF_PLAIN_FORM, true)
EF_ATTENTION_SMALL_HEAD_DIMS(EF_KERNELS)
