#include "cuda/attention/sm90/forward.cuh"

#define EF_KERNELS(width) EF_ATTENTION_KERNEL_PAIR(forward, Forward, width, false)
EF_ATTENTION_WIDTHS(EF_KERNELS)
