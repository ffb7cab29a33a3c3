#include "cuda/attention/sm90/forward.cuh"

#define EF_KERNELS(head_dim)                                                                       \
    EF_ATTENTION_KERNEL_PAIR(dropout_forward, Forward, head_dim, EF_DROPOUT_FORM,                  \
                             EF_ATTENTION_DROPOUT_IS_SMALL(head_dim))
EF_ATTENTION_DROPOUT_HEAD_DIMS(EF_KERNELS)
