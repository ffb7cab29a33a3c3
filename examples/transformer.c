/* The model of transformer.h. The library does all but the embedding, which is a plain loop. */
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

/* Of the embedding, or of the tokens of all sequences. */
static float *row(const ef_tensor *matrix, int64_t index) {
    return (float *)matrix->data + index * WIDTH;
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

/* ---- The blocks ------------------------------------------------------------------------------ */

/* The norms have no gain, because the product that follows can learn one. */
static const ef_norm_layer rms_norm = {.size = sizeof rms_norm};

/* One struct describes a block in both directions, and a forward does not look at its gradients. */
static ef_projection projection(const ef_tensor *weight, const ef_tensor *dweight) {
    return (ef_projection){sizeof(ef_projection), weight, .dweight = EF_OVERWRITE(dweight)};
}

typedef enum direction { FORWARD, BACKWARD } direction;

static void attend(const layer_weights *w, const layer_weights *dw, const batch *b,
                   const half_layer *own, direction way, const ef_exec *exec) {
    const ef_projection qkv = projection(&w->qkv, &dw->qkv), mix = projection(&w->mix, &dw->mix);
    const ef_attention_block_args block = {.size = sizeof block,
                                           .x = &own->x,
                                           .y = &own[1].x,
                                           .norm_before = &rms_norm,
                                           .saved = own->saved,
                                           .saved_size = own->saved_size,
                                           .save = 1,
                                           .q = &qkv,
                                           .output = &mix,
                                           .head_dim = HEAD_DIM,
                                           .cos = &b->cos,
                                           .sin = &b->sin,
                                           .causal_offset = EF_INTEGER(0)};
    if (way == FORWARD)
        require(ef_attention_block(&block, exec));
    else
        require(
            ef_attention_block_backward(EF_ARGS(ef_attention_block_backward_args, .block = &block,
                                                .dy = &b->dstream, .dx = EF_OVERWRITE(&b->dstream)),
                                        exec));
}

static void feed(const layer_weights *w, const layer_weights *dw, const batch *b,
                 const half_layer *own, direction way, const ef_exec *exec) {
    const ef_projection gate = projection(&w->gate, &dw->gate),
                        up = projection(&w->value, &dw->value),
                        down = projection(&w->down, &dw->down);
    const ef_mlp_block_args block = {.size = sizeof block,
                                     .x = &own->x,
                                     .y = &own[1].x,
                                     .norm_before = &rms_norm,
                                     .saved = own->saved,
                                     .saved_size = own->saved_size,
                                     .save = 1,
                                     .gate = &gate,
                                     .up = &up,
                                     .down = &down,
                                     .activation = EF_SILU};
    if (way == FORWARD)
        require(ef_mlp_block(&block, exec));
    else
        require(ef_mlp_block_backward(EF_ARGS(ef_mlp_block_backward_args, .block = &block,
                                              .dy = &b->dstream, .dx = EF_OVERWRITE(&b->dstream)),
                                      exec));
}

static void run_half(const weights *w, const weights *dw, const batch *b, int half, direction way,
                     const ef_exec *exec) {
    (half % 2 == 0 ? attend : feed)(&w->layers[half / 2], &dw->layers[half / 2], b,
                                    &b->halves[half], way, exec);
}

/* ---- Batches --------------------------------------------------------------------------------- */

/* The model's only sense of position: each pair of a head's columns turns at a rate of its own. */
static ef_tensor rotary_table(double (*function)(double)) {
    float(*table)[HEAD_DIM] = allocate((int64_t)CONTEXT * HEAD_DIM);
    for (int position = 0; position < CONTEXT; position++)
        for (int column = 0; column < HEAD_DIM; column++)
            table[position][column] = (float)function(
                position * pow(CONTEXT, -2.0 * (column % (HEAD_DIM / 2)) / HEAD_DIM));
    return EF_TENSOR(table, EF_F32, EF_CPU, CONTEXT, HEAD_DIM);
}

static ef_tensor new_stream(int64_t sequences) {
    return EF_TENSOR(allocate(sequences * CONTEXT * WIDTH), EF_F32, EF_CPU, sequences, CONTEXT,
                     WIDTH);
}

batch new_batch(const weights *w, int64_t sequences) {
    const int64_t tokens = sequences * CONTEXT;
    batch b = {.inputs = EF_TENSOR(allocate(tokens), EF_I32, EF_CPU, tokens),
               .targets = EF_TENSOR(allocate(tokens), EF_I32, EF_CPU, tokens),
               .cos = rotary_table(cos),
               .sin = rotary_table(sin),
               .dstream = new_stream(sequences),
               .features = zeros(tokens, WIDTH),
               .dfeatures = zeros(tokens, WIDTH)};
    for (int half = 0; half <= 2 * LAYERS; half++) b.halves[half].x = new_stream(sequences);
    /* A query runs nothing, and says how much each block will save. */
    for (int half = 0; half < 2 * LAYERS; half++) {
        ef_query query = {.size = sizeof query};
        run_half(w, w, &b, half, FORWARD, EF_ARGS(ef_exec, .query = &query));
        b.halves[half].saved = allocate((int64_t)(query.saved_size / sizeof(float)));
        b.halves[half].saved_size = query.saved_size;
    }
    return b;
}

/* ---- The whole model ------------------------------------------------------------------------- */

static ef_tensor by_tokens(const ef_tensor *stream) {
    ef_tensor view;
    require(ef_reshape(stream, 2, (int64_t[]){-1, WIDTH}, &view));
    return view;
}

static const ef_tensor *last_stream(const batch *b) { return &b->halves[(ptrdiff_t)2 * LAYERS].x; }

void forward(const weights *w, const batch *b) {
    const int32_t *inputs = b->inputs.data;
    for (int64_t token = 0; token < b->inputs.shape[0]; token++)
        memcpy(row(&b->halves[0].x, token), row(&w->embedding, inputs[token]),
               WIDTH * sizeof(float));
    for (int half = 0; half < 2 * LAYERS; half++) run_half(w, w, b, half, FORWARD, NULL);
    const ef_tensor stream = by_tokens(last_stream(b));
    require(ef_norm(EF_ARGS(ef_norm_args, .x = &stream, .y = &b->features), NULL));
}

void predict(const weights *w, const batch *b, int64_t token, float scores[BYTES]) {
    const ef_tensor x = EF_TENSOR(row(&b->features, token), EF_F32, EF_CPU, 1, WIDTH);
    const ef_tensor y = EF_TENSOR(scores, EF_F32, EF_CPU, 1, BYTES);
    require(ef_linear_softmax(
        EF_ARGS(ef_linear_softmax_args, .x = &x, .weight = &w->head, .log = 1, .y = &y), NULL));
}

float backward(const weights *w, const batch *b, const weights *dw) {
    /* One call gives the loss and the head's gradients, and the logits never come out of it. */
    float loss = 0;
    const ef_tensor scalar = ef_dense(&loss, EF_F32, EF_CPU, /*rank=*/0, NULL);
    require(ef_linear_cross_entropy(EF_ARGS(ef_linear_cross_entropy_args, .x = &b->features,
                                            .weight = &w->head, .target = &b->targets,
                                            .loss = &scalar, .dx = EF_OVERWRITE(&b->dfeatures),
                                            .dweight = EF_OVERWRITE(&dw->head)),
                                    NULL));

    /* Each block then turns the stream's gradient into that of its input, in place. */
    const ef_tensor stream = by_tokens(last_stream(b)), dstream = by_tokens(&b->dstream);
    require(ef_norm_backward(EF_ARGS(ef_norm_backward_args, .sum = &stream, .dy = &b->dfeatures,
                                     .dx = EF_OVERWRITE(&dstream)),
                             NULL));
    for (int half = 2 * LAYERS - 1; half >= 0; half--) run_half(w, dw, b, half, BACKWARD, NULL);

    const int32_t *inputs = b->inputs.data;
    memset(dw->embedding.data, 0, sizeof(float[BYTES][WIDTH]));
    for (int64_t token = 0; token < b->inputs.shape[0]; token++)
        for (int i = 0; i < WIDTH; i++)
            row(&dw->embedding, inputs[token])[i] += row(&dstream, token)[i];
    return loss;
}
