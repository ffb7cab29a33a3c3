#include "cuda/attention/sm80/backward.cuh"

EF_ATTENTION_KERNEL_PAIR(backward, Backward, 64, false)
EF_ATTENTION_KERNEL_PAIR(backward, Backward, 128, false)
EF_ATTENTION_KERNEL_PAIR(backward, Backward, 256, false)
EF_ATTENTION_KERNEL_PAIR(full_backward, Backward, 64, true)
EF_ATTENTION_KERNEL_PAIR(full_backward, Backward, 128, true)
EF_ATTENTION_KERNEL_PAIR(full_backward, Backward, 256, true)
