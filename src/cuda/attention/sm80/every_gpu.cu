// The kernels that Hopper takes too: for the widest heads, and for f32.
#include "cuda/attention/sm80/backward.cuh"
#include "cuda/attention/sm80/forward.cuh"

EF_ATTENTION_KERNEL_PAIR(full_forward, Forward, 512, true)
EF_ATTENTION_KERNEL_PAIR(full_backward, Backward, 512, true)
EF_ATTENTION_KERNEL(ffma_attention_forward_128, Forward<float, 128, true>)
EF_ATTENTION_KERNEL(ffma_attention_backward_64, Backward<float, 64, true>)
EF_ATTENTION_KERNEL(ffma_attention_backward_128, Backward<float, 128, true>)
