/* The entries of ef_backend on a GPU, but for its GEMM. */
#ifndef EF_CUDA_PRIMITIVES_H
#define EF_CUDA_PRIMITIVES_H

#include "backend/backend.h"

#define EF_DECLARE(name, type) void ef_cuda_##name(ef_call *call, const type *);
EF_PRIMITIVES(EF_DECLARE)
#undef EF_DECLARE

void ef_cuda_check_sequences(ef_call *call, const ef_sequence_check *check);
bool ef_cuda_adapter_gradients(ef_call *call, const ef_adapter_gradient *gradients, int count);
void ef_cuda_few_experts(ef_call *call, const ef_few_experts *problem);
bool ef_cuda_update_cache(ef_call *call, const ef_cache_update *update);
bool ef_cuda_update_and_attend(ef_call *call, const ef_cache_update *update,
                               const ef_attention_problem *problem);
void ef_cuda_spread(ef_call *call, const ef_spreading *problem);
bool ef_cuda_copy_several(ef_call *call, const ef_copies *copies);
bool ef_cuda_reduced_cross_entropy(ef_call *call, const ef_loss_rows *rows, bool averages);

/* An RMS norm with no bias, which decoding and the rotation epilogue can fold in. */
static inline bool ef_is_plain_rms(const ef_norm_rule *rule) {
    return !rule->centered && !ef_present(rule->bias);
}

/* As ef_backend.few_rows, for at most 16 rows or, on an RTX card, 32. */
bool ef_stream_weights(ef_call *call, const ef_few_rows *problem, int most_rows);

/* On tensor cores, for bf16 and f16 and head dimensions of up to 512. */
bool ef_mma_attention(ef_call *call, const ef_attention_problem *problem);
bool ef_mma_attention_gradient(ef_call *call, const ef_attention_gradient *gradient);
bool ef_hopper_attention(ef_call *call, const ef_attention_problem *problem);
bool ef_hopper_attention_gradient(ef_call *call, const ef_attention_gradient *gradient);

#endif
