#include "cuda/attention/sm90/forward.cuh"

#define EF_KERNELS(width) EF_ATTENTION_KERNEL_PAIR(full_forward, Forward, width, true)
EF_ATTENTION_WIDTHS(EF_KERNELS)
