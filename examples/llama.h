/* A decoder of Llama's shape, as Mistral and Qwen 2 and 3 are too. Each layer is two calls,
 * ef_attention_block and ef_mlp_block, on an f32 residual stream. */
#ifndef LLAMA_H
#define LLAMA_H

#include "checkpoint.h"

typedef struct llama llama;

/* With a cache for so many tokens. */
llama *open_llama(const checkpoint *files, int64_t capacity);

/* Appends tokens to the text so far, and gives the likeliest to follow them. */
int32_t read_tokens(llama *model, const int32_t *tokens, int64_t count);

/* Of the weights that each token reads. */
double weight_bytes(const llama *model);

#endif
