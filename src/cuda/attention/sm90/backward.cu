#include "cuda/attention/sm90/backward.cuh"

#define EF_KERNELS(width) EF_ATTENTION_KERNEL_PAIR(backward, Backward, width, false)
EF_ATTENTION_WIDTHS(EF_KERNELS)
