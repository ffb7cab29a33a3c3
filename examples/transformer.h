/* A small causal transformer over bytes, in f32 on the CPU. Each layer is
 *
 *     stream += attention(norm(stream) * qkv^T) * mix^T      ef_linear, ef_attention, ef_linear
 *     stream += gated_mlp(norm(stream))                      ef_gated_mlp
 *
 * and the loss is the cross-entropy of norm(stream) * head^T, from ef_linear_cross_entropy. */
#ifndef TRANSFORMER_H
#define TRANSFORMER_H

#include "epifuse.h"

enum { BYTES = 256, CONTEXT = 64, LAYERS = 2, WIDTH = 128, HEADS = 4, HIDDEN = 256 };
enum { QKV_WIDTH = 3 * WIDTH };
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

/* Rows that were brought to a root mean square of 1, and the factors that did it. */
typedef struct normed {
    ef_tensor rows;    /* [tokens, WIDTH] */
    ef_tensor factors; /* [tokens, 1] */
} normed;

/* What a layer keeps for its backward. Attention's probabilities are not among it. */
typedef struct layer_activations {
    normed attention_input, mlp_input;
    ef_tensor qkv;         /* [tokens, QKV_WIDTH] */
    ef_tensor attended;    /* [tokens, WIDTH] */
    ef_tensor lse;         /* [sequences, HEADS, CONTEXT] */
    ef_tensor gate, value; /* [tokens, HIDDEN] */
} layer_activations;

/* The memory for some sequences of CONTEXT tokens each, which lie one after another. */
typedef struct batch {
    ef_tensor inputs, targets; /* i32 [tokens]: a byte, and the one after it */
    ef_tensor recency;         /* [HEADS, 1, CONTEXT] */
    layer_activations layers[LAYERS];
    normed features;
    ef_tensor stream, dstream, branch, dbranch; /* [tokens, WIDTH] */
    ef_tensor dqkv;                             /* [tokens, QKV_WIDTH] */
} batch;

_Noreturn void quit(const char *subject, const char *problem);

/* In [0, 1), from a generator with a fixed seed. */
double uniform(void);

weights zero_weights(void);
weights random_weights(void);
batch new_batch(int64_t sequences);

/* Runs the layers on b->inputs. */
void forward(const weights *w, const batch *b);

/* After forward: fills `scores` with the log-probabilities of the byte that follows a token. */
void predict(const weights *w, const batch *b, int64_t token, float scores[BYTES]);

/* After forward: returns the mean loss on b->targets, and overwrites dw with its gradients. */
float backward(const weights *w, const batch *b, const weights *dw);

#endif
