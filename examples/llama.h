/* A decoder of Llama's shape, as Mistral and Qwen 2 and 3 are too. Each layer is two calls,
 * ef_attention_block and ef_mlp_block, on an f32 residual stream. */
#ifndef LLAMA_H
#define LLAMA_H

#include "checkpoint.h"
#include "device.h"

typedef struct llama llama;

/* How the next token is chosen. A temperature of 0 takes the likeliest. */
typedef struct sampling {
    double temperature;
    int64_t seed;
} sampling;

/* With a cache for so many tokens. It moves the checkpoint's tensors to the device. */
llama *open_llama(checkpoint *files, device on, int64_t capacity, sampling choice);

/* Appends tokens to the text so far, and gives one to follow them. */
int32_t read_tokens(llama *model, const int32_t *tokens, int64_t count);

/* Of the weights that each token reads. */
double weight_bytes(const llama *model);

#endif
