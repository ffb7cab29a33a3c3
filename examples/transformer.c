/* The model of transformer.h. The library does every product; the embedding and the norm, which it
 * leaves to its callers, are plain loops. */
#include "transformer.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void quit(const char *subject, const char *problem) {
    (void)fprintf(stderr, "%s: %s\n", subject, problem);
    exit(EXIT_FAILURE);
}

static void require(ef_status status) {
    if (status != EF_OK) quit("epifuse", ef_last_error());
}

double uniform(void) {
    static uint64_t state = 1;
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (double)(state >> 11) * 0x1p-53;
}

/* ---- Memory ---------------------------------------------------------------------------------- */

/* Elements of four bytes, all zero. They live as long as the program. */
static void *allocate(int64_t count) {
    void *memory = calloc((size_t)count, sizeof(float));
    if (!memory) quit("the model", "does not fit in memory");
    return memory;
}

static ef_tensor zeros(int64_t rows, int64_t columns) {
    return EF_TENSOR(allocate(rows * columns), EF_F32, EF_CPU, rows, columns);
}

static float *row(const ef_tensor *matrix, int64_t index) {
    return (float *)matrix->data + index * matrix->strides[0];
}

static void clear(const ef_tensor *matrix) {
    memset(matrix->data, 0, (size_t)(matrix->shape[0] * matrix->shape[1]) * sizeof(float));
}

static ef_tensor take(float **rest, int64_t rows, int64_t columns) {
    const ef_tensor matrix = EF_TENSOR(*rest, EF_F32, EF_CPU, rows, columns);
    *rest += rows * columns;
    return matrix;
}

weights zero_weights(void) {
    weights w = {.all = allocate(WEIGHT_COUNT)};
    float *rest = w.all;
    w.embedding = take(&rest, BYTES, WIDTH);
    for (layer_weights *layer = w.layers; layer < w.layers + LAYERS; layer++) {
        layer->qkv = take(&rest, QKV_WIDTH, WIDTH);
        layer->mix = take(&rest, WIDTH, WIDTH);
        layer->gate = take(&rest, HIDDEN, WIDTH);
        layer->value = take(&rest, HIDDEN, WIDTH);
        layer->down = take(&rest, WIDTH, HIDDEN);
    }
    w.head = take(&rest, BYTES, WIDTH);
    return w;
}

weights random_weights(void) {
    const weights w = zero_weights();
    for (int64_t i = 0; i < WEIGHT_COUNT; i++) {
        /* The embedding comes first. It starts large, so that the layers do not drown it. */
        const double range = i < (int64_t)BYTES * WIDTH ? 1 : 1 / sqrt(WIDTH);
        w.all[i] = (float)(range * (2 * uniform() - 1));
    }
    return w;
}

/* The model's only sense of position (ALiBi): a score falls with the key's distance, steeply in the
 * first head and gently in the last. A softmax ignores whatever is added to a whole row, so
 * slope * key does for slope * (key - query), and one row serves every query. */
static ef_tensor recency_bias(void) {
    float(*bias)[CONTEXT] = allocate((int64_t)HEADS * CONTEXT);
    for (int head = 0; head < HEADS; head++)
        for (int key = 0; key < CONTEXT; key++) bias[head][key] = (float)(key * 2 / pow(3, head));
    return EF_TENSOR(bias, EF_F32, EF_CPU, HEADS, 1, CONTEXT);
}

batch new_batch(int64_t sequences) {
    const int64_t tokens = sequences * CONTEXT;
    batch b = {.inputs = EF_TENSOR(allocate(tokens), EF_I32, EF_CPU, tokens),
               .targets = EF_TENSOR(allocate(tokens), EF_I32, EF_CPU, tokens),
               .recency = recency_bias(),
               .features = {zeros(tokens, WIDTH), zeros(tokens, 1)},
               .stream = zeros(tokens, WIDTH),
               .dstream = zeros(tokens, WIDTH),
               .branch = zeros(tokens, WIDTH),
               .dbranch = zeros(tokens, WIDTH),
               .dqkv = zeros(tokens, QKV_WIDTH)};
    for (int layer = 0; layer < LAYERS; layer++)
        b.layers[layer] = (layer_activations){
            .attention_input = {zeros(tokens, WIDTH), zeros(tokens, 1)},
            .mlp_input = {zeros(tokens, WIDTH), zeros(tokens, 1)},
            .qkv = zeros(tokens, QKV_WIDTH),
            .attended = zeros(tokens, WIDTH),
            .lse = EF_TENSOR(allocate(tokens * HEADS), EF_F32, EF_CPU, sequences, HEADS, CONTEXT),
            .gate = zeros(tokens, HIDDEN),
            .value = zeros(tokens, HIDDEN)};
    return b;
}

/* ---- The norm -------------------------------------------------------------------------------- */

static float mean_product(const float *a, const float *b) {
    float sum = 0;
    for (int i = 0; i < WIDTH; i++) sum += a[i] * b[i];
    return sum / WIDTH;
}

static void add_row(float *sum, const float *term) {
    for (int i = 0; i < WIDTH; i++) sum[i] += term[i];
}

/* y = x / rms(x). It has no gain, because the product that follows can learn one. */
static void norm_forward(const ef_tensor *x, const normed *y) {
    for (int64_t token = 0; token < x->shape[0]; token++) {
        const float *in = row(x, token), factor = 1 / sqrtf(mean_product(in, in) + 1e-6F);
        float *out = row(&y->rows, token);
        for (int i = 0; i < WIDTH; i++) out[i] = factor * in[i];
        *row(&y->factors, token) = factor;
    }
}

/* dx += (dy, less its part along y) / rms(x). */
static void norm_backward(const normed *y, const ef_tensor *dy, const ef_tensor *dx) {
    for (int64_t token = 0; token < dx->shape[0]; token++) {
        const float *out = row(&y->rows, token), *dout = row(dy, token);
        const float along = mean_product(out, dout), factor = *row(&y->factors, token);
        float *din = row(dx, token);
        for (int i = 0; i < WIDTH; i++) din[i] += factor * (dout[i] - along * out[i]);
    }
}

/* ---- Attention ------------------------------------------------------------------------------- */

/* Views [tokens, n * WIDTH] as n tensors [sequences, HEADS, CONTEXT, WIDTH / HEADS]. The library
 * reads and writes through any strides, so no head is ever copied or permuted. */
static void split_heads(const ef_tensor *matrix, ef_tensor *parts) {
    const int64_t count = matrix->shape[1] / WIDTH;
    ef_tensor view;
    require(ef_reshape(matrix, 4, (int64_t[]){-1, CONTEXT, count * HEADS, WIDTH / HEADS}, &view));
    require(ef_transpose(&view, 1, 2, &view));
    require(ef_chunk(&view, /*axis=*/1, count, parts));
}

static void attention_forward(const layer_weights *w, const layer_activations *a, const batch *b) {
    ef_tensor qkv[3], attended;
    split_heads(&a->qkv, qkv);
    split_heads(&a->attended, &attended);

    norm_forward(&b->stream, &a->attention_input);
    require(ef_linear(
        EF_ARGS(ef_linear_args, .x = &a->attention_input.rows, .weight = &w->qkv, .y = &a->qkv),
        NULL));
    require(ef_attention(EF_ARGS(ef_attention_args, .q = &qkv[0], .k = &qkv[1], .v = &qkv[2],
                                 .bias = &b->recency, .causal_offset = EF_INTEGER(0),
                                 .y = &attended, .lse = &a->lse),
                         NULL));
    /* The residual is added in the product's epilogue, in place. */
    require(ef_linear(EF_ARGS(ef_linear_args, .x = &a->attended, .weight = &w->mix,
                              .d0 = &b->stream, .y = &b->stream),
                      NULL));
}

static void attention_backward(const layer_weights *w, const layer_activations *a, const batch *b,
                               const layer_weights *dw) {
    ef_tensor qkv[3], dqkv[3], attended, dattended;
    split_heads(&a->qkv, qkv);
    split_heads(&b->dqkv, dqkv);
    split_heads(&a->attended, &attended);
    split_heads(&b->dbranch, &dattended);

    require(ef_linear_backward(
        EF_ARGS(ef_linear_backward_args, .x = &a->attended, .weight = &w->mix, .dy = &b->dstream,
                .dx = EF_OVERWRITE(&b->dbranch), .dweight = EF_OVERWRITE(&dw->mix)),
        NULL));
    /* The probabilities are rebuilt from the lse, a tile at a time. */
    require(ef_attention_backward(
        EF_ARGS(ef_attention_backward_args, .q = &qkv[0], .k = &qkv[1], .v = &qkv[2],
                .bias = &b->recency, .causal_offset = EF_INTEGER(0), .y = &attended, .lse = &a->lse,
                .dy = &dattended, .dq = EF_OVERWRITE(&dqkv[0]), .dk = EF_OVERWRITE(&dqkv[1]),
                .dv = EF_OVERWRITE(&dqkv[2])),
        NULL));
    require(ef_linear_backward(
        EF_ARGS(ef_linear_backward_args, .x = &a->attention_input.rows, .weight = &w->qkv,
                .dy = &b->dqkv, .dx = EF_OVERWRITE(&b->dbranch), .dweight = EF_OVERWRITE(&dw->qkv)),
        NULL));
    norm_backward(&a->attention_input, &b->dbranch, &b->dstream);
}

/* ---- The gated MLP: (silu(x * gate^T) * (x * value^T)) * down^T ------------------------------ */

static void mlp_forward(const layer_weights *w, const layer_activations *a, const batch *b) {
    norm_forward(&b->stream, &a->mlp_input);
    require(ef_gated_mlp(EF_ARGS(ef_gated_mlp_args, .x = &a->mlp_input.rows,
                                 .gate_weight = &w->gate, .value_weight = &w->value,
                                 .down_weight = &w->down, .activation = EF_SILU, .y = &b->branch,
                                 .gate = &a->gate, .value = &a->value),
                         NULL));
    for (int64_t token = 0; token < b->stream.shape[0]; token++)
        add_row(row(&b->stream, token), row(&b->branch, token));
}

static void mlp_backward(const layer_weights *w, const layer_activations *a, const batch *b,
                         const layer_weights *dw) {
    require(ef_gated_mlp_backward(
        EF_ARGS(ef_gated_mlp_backward_args, .x = &a->mlp_input.rows, .gate_weight = &w->gate,
                .value_weight = &w->value, .down_weight = &w->down, .activation = EF_SILU,
                .gate = &a->gate, .value = &a->value, .dy = &b->dstream,
                .dx = EF_OVERWRITE(&b->dbranch), .dgate_weight = EF_OVERWRITE(&dw->gate),
                .dvalue_weight = EF_OVERWRITE(&dw->value), .ddown_weight = EF_OVERWRITE(&dw->down)),
        NULL));
    norm_backward(&a->mlp_input, &b->dbranch, &b->dstream);
}

/* ---- The whole model ------------------------------------------------------------------------- */

void forward(const weights *w, const batch *b) {
    const int32_t *inputs = b->inputs.data;
    for (int64_t token = 0; token < b->inputs.shape[0]; token++)
        memcpy(row(&b->stream, token), row(&w->embedding, inputs[token]), WIDTH * sizeof(float));
    for (int layer = 0; layer < LAYERS; layer++) {
        attention_forward(&w->layers[layer], &b->layers[layer], b);
        mlp_forward(&w->layers[layer], &b->layers[layer], b);
    }
    norm_forward(&b->stream, &b->features);
}

void predict(const weights *w, const batch *b, int64_t token, float scores[BYTES]) {
    const ef_tensor x = EF_TENSOR(row(&b->features.rows, token), EF_F32, EF_CPU, 1, WIDTH);
    const ef_tensor y = EF_TENSOR(scores, EF_F32, EF_CPU, 1, BYTES);
    require(ef_linear_softmax(
        EF_ARGS(ef_linear_softmax_args, .x = &x, .weight = &w->head, .log = 1, .y = &y), NULL));
}

float backward(const weights *w, const batch *b, const weights *dw) {
    /* One call gives the loss and the head's gradients, and the logits never come out of it. */
    float loss = 0;
    const ef_tensor scalar = ef_dense(&loss, EF_F32, EF_CPU, /*rank=*/0, NULL);
    require(ef_linear_cross_entropy(EF_ARGS(ef_linear_cross_entropy_args, .x = &b->features.rows,
                                            .weight = &w->head, .target = &b->targets,
                                            .loss = &scalar, .dx = EF_OVERWRITE(&b->dbranch),
                                            .dweight = EF_OVERWRITE(&dw->head)),
                                    NULL));

    /* The stream's gradient passes each residual as it is, and each branch adds to it. */
    clear(&b->dstream);
    norm_backward(&b->features, &b->dbranch, &b->dstream);
    for (int layer = LAYERS - 1; layer >= 0; layer--) {
        mlp_backward(&w->layers[layer], &b->layers[layer], b, &dw->layers[layer]);
        attention_backward(&w->layers[layer], &b->layers[layer], b, &dw->layers[layer]);
    }

    const int32_t *inputs = b->inputs.data;
    clear(&dw->embedding);
    for (int64_t token = 0; token < b->inputs.shape[0]; token++)
        add_row(row(&dw->embedding, inputs[token]), row(&b->dstream, token));
    return loss;
}
