#include "cuda/attention/sm90/backward.cuh"

#define EF_KERNELS(head_dim)                                                                       \
    EF_ATTENTION_KERNEL_PAIR(dropout_backward, Backward, head_dim, EF_DROPOUT_FORM)
EF_ATTENTION_DROPOUT_HEAD_DIMS(EF_KERNELS)
