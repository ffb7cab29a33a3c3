/* A small causal transformer over bytes, in f32 on the CPU. Each layer is
 *
 *     stream += attention(rope(norm(stream) * qkv^T)) * mix^T      ef_attention_block
 *     stream += gated_mlp(norm(stream))                            ef_mlp_block
 *
 * and the loss is the cross-entropy of norm(stream) * head^T, from ef_linear_cross_entropy. */
#ifndef TRANSFORMER_H
#define TRANSFORMER_H

#include "epifuse.h"

enum { BYTES = 256, CONTEXT = 64, LAYERS = 2, WIDTH = 128, HEADS = 4, HIDDEN = 256 };
enum { QKV_WIDTH = 3 * WIDTH, HEAD_DIM = WIDTH / HEADS };
enum { WEIGHT_COUNT = (2 * BYTES + LAYERS * (4 * WIDTH + 3 * HIDDEN)) * WIDTH };

typedef struct layer_weights {
    ef_tensor qkv;         /* [QKV_WIDTH, WIDTH] */
    ef_tensor mix;         /* [WIDTH, WIDTH] */
    ef_tensor gate, value; /* [HIDDEN, WIDTH] */
    ef_tensor down;        /* [WIDTH, HIDDEN] */
} layer_weights;

/* The weights, or their gradients: views of one array, so that an optimiser is one loop. */
typedef struct weights {
    float *all;                /* [WEIGHT_COUNT] */
    ef_tensor embedding, head; /* [BYTES, WIDTH] */
    layer_weights layers[LAYERS];
} weights;

/* What a block keeps for its backward. */
typedef struct half_layer {
    ef_tensor x; /* [sequences, CONTEXT, WIDTH] */
    void *saved;
    size_t saved_size;
} half_layer;

/* The memory for some sequences of CONTEXT tokens each, which lie one after another. */
typedef struct batch {
    ef_tensor inputs, targets;         /* i32 [tokens]: a byte, and the one after it */
    ef_tensor cos, sin;                /* [CONTEXT, HEAD_DIM] */
    half_layer halves[2 * LAYERS + 1]; /* each one's result is the next one's x */
    ef_tensor dstream;                 /* like those */
    ef_tensor features, dfeatures;     /* [tokens, WIDTH] */
} batch;

_Noreturn void quit(const char *subject, const char *problem);

/* In [0, 1), from a generator with a fixed seed. */
double uniform(void);

weights zero_weights(void);
weights random_weights(void);
batch new_batch(const weights *w, int64_t sequences);

/* Runs the layers on b->inputs. */
void forward(const weights *w, const batch *b);

/* After forward: fills `scores` with the log-probabilities of the byte that follows a token. */
void predict(const weights *w, const batch *b, int64_t token, float scores[BYTES]);

/* After forward: returns the mean loss on b->targets, and overwrites dw with its gradients. */
float backward(const weights *w, const batch *b, const weights *dw);

#endif
