#include "cuda/attention/sm90/forward.cuh"

#define EF_KERNELS(width) EF_ATTENTION_KERNEL_PAIR(slim_forward, Forward, width, false, true)
EF_ATTENTION_SLIM_WIDTHS(EF_KERNELS)
