#include "cuda/attention/sm80/forward.cuh"

EF_ATTENTION_KERNEL_PAIR(forward, Forward, 64, false)
EF_ATTENTION_KERNEL_PAIR(forward, Forward, 128, false)
EF_ATTENTION_KERNEL_PAIR(full_forward, Forward, 64, true)
EF_ATTENTION_KERNEL_PAIR(full_forward, Forward, 128, true)
