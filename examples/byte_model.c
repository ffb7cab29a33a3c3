/* Trains a small language model on the bytes of some text files, then lets it write.
 *
 *     byte_model [--steps COUNT] FILE...
 *
 * The model predicts a byte from the CONTEXT bytes before it:
 *
 *     features = their embeddings, side by side             [BATCH, FEATURES]
 *     hidden   = gelu(features * W1^T + b1)                 [BATCH, HIDDEN]     ef_linear
 *     scores   = log_softmax(hidden * W2^T + b2)            [BATCH, BYTES]      ef_linear_softmax
 *
 * Each of the last two lines is one call, and so is its backward. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "epifuse.h"

enum { BYTES = 256, CONTEXT = 12, EMBEDDING = 16, FEATURES = CONTEXT * EMBEDDING, HIDDEN = 384 };
enum { BATCH = 512, DEFAULT_STEPS = 2000, MAX_SECONDS = 15, REPORTS = 10, SAMPLE_BYTES = 400 };

static const double learning_rate = 0.01;
static const double temperature = 0.7;

typedef struct text {
    unsigned char *bytes;
    size_t length;
} text;

/* A trained matrix, with its gradient and Adam's running averages of that and of its square. */
typedef struct parameter {
    ef_tensor value, gradient, mean, variance;
} parameter;

typedef struct model {
    parameter embedding, hidden_weight, hidden_bias, output_weight, output_bias;
    ef_tensor features, preactivation, hidden, scores;
    ef_tensor dfeatures, dhidden, dscores;
} model;

/* ---- Small helpers --------------------------------------------------------------------------- */

static _Noreturn void quit(const char *subject, const char *problem) {
    (void)fprintf(stderr, "byte_model: %s: %s\n", subject, problem);
    exit(EXIT_FAILURE);
}

static void require(ef_status status) {
    if (status != EF_OK) quit("epifuse", ef_last_error());
}

static double seconds(void) {
    struct timespec now;
    (void)timespec_get(&now, TIME_UTC);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* In [0, 1), from a linear congruential generator with a fixed seed. */
static double uniform(void) {
    static uint64_t state = 1;
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (double)(state >> 11) * 0x1p-53;
}

static void read_file(const char *path, text *corpus) {
    enum { CHUNK = 1 << 20 };
    FILE *file = fopen(path, "rb");
    if (!file) quit(path, "cannot be opened");
    for (size_t count = CHUNK; count == CHUNK; corpus->length += count) {
        unsigned char *grown = realloc(corpus->bytes, corpus->length + CHUNK);
        if (!grown) quit(path, "does not fit in memory");
        corpus->bytes = grown;
        count = fread(grown + corpus->length, 1, CHUNK, file);
    }
    if (ferror(file) || fclose(file) != 0) quit(path, "cannot be read");
}

/* ---- The model ------------------------------------------------------------------------------- */

static ef_tensor zeros(int64_t rows, int64_t columns) {
    float *data = calloc((size_t)(rows * columns), sizeof *data);
    if (!data) quit("the model", "does not fit in memory");
    return EF_TENSOR(data, EF_F32, EF_CPU, rows, columns);
}

static float *row(const ef_tensor *matrix, int64_t index) {
    return (float *)matrix->data + index * matrix->strides[0];
}

static int64_t size(const ef_tensor *matrix) { return matrix->shape[0] * matrix->shape[1]; }

/* Its values start uniform in [-range, range). */
static parameter new_parameter(int64_t rows, int64_t columns, double range) {
    const parameter result = {zeros(rows, columns), zeros(rows, columns), zeros(rows, columns),
                              zeros(rows, columns)};
    float *values = result.value.data;
    for (int64_t i = 0; i < rows * columns; i++) values[i] = (float)(range * (2 * uniform() - 1));
    return result;
}

static void create_model(model *m) {
    m->embedding = new_parameter(BYTES, EMBEDDING, 1);
    m->hidden_weight = new_parameter(HIDDEN, FEATURES, 1 / sqrt(FEATURES));
    m->hidden_bias = new_parameter(1, HIDDEN, 0);
    m->output_weight = new_parameter(BYTES, HIDDEN, 1 / sqrt(HIDDEN));
    m->output_bias = new_parameter(1, BYTES, 0);
    m->features = zeros(BATCH, FEATURES);
    m->preactivation = zeros(BATCH, HIDDEN);
    m->hidden = zeros(BATCH, HIDDEN);
    m->scores = zeros(BATCH, BYTES);
    m->dfeatures = zeros(BATCH, FEATURES);
    m->dhidden = zeros(BATCH, HIDDEN);
    m->dscores = zeros(BATCH, BYTES);
}

/* A view: nothing is copied. */
static ef_tensor first_rows(const ef_tensor *matrix, int64_t count) {
    ef_tensor view;
    require(ef_slice(matrix, /*axis=*/0, /*start=*/0, count, /*step=*/1, &view));
    return view;
}

/* Row i of m->scores becomes the log-probabilities of the byte that follows windows[i]. */
static void forward(const model *m, const unsigned char *const *windows, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        for (int64_t place = 0; place < CONTEXT; place++)
            memcpy(row(&m->features, i) + place * EMBEDDING,
                   row(&m->embedding.value, windows[i][place]), EMBEDDING * sizeof(float));

    const ef_tensor features = first_rows(&m->features, count);
    const ef_tensor preactivation = first_rows(&m->preactivation, count);
    const ef_tensor hidden = first_rows(&m->hidden, count);
    const ef_tensor scores = first_rows(&m->scores, count);
    require(ef_linear(EF_ARGS(ef_linear_args, .x = &features, .weight = &m->hidden_weight.value,
                              .bias = &m->hidden_bias.value, .activation = EF_GELU, .y = &hidden,
                              .preactivation = &preactivation),
                      NULL));
    require(ef_linear_softmax(EF_ARGS(ef_linear_softmax_args, .x = &hidden,
                                      .weight = &m->output_weight.value,
                                      .bias = &m->output_bias.value, .log = 1, .y = &scores),
                              NULL));
}

/* Returns the loss, the mean of -scores[i][next byte] over a whole batch, and sets its gradients.
 */
static double backward(const model *m, const unsigned char *const *windows) {
    double loss = 0;
    memset(m->dscores.data, 0, (size_t)size(&m->dscores) * sizeof(float));
    for (int64_t i = 0; i < BATCH; i++) {
        loss -= row(&m->scores, i)[windows[i][CONTEXT]] / (double)BATCH;
        row(&m->dscores, i)[windows[i][CONTEXT]] = -1.0F / BATCH;
    }

    require(ef_linear_softmax_backward(
        EF_ARGS(ef_linear_softmax_backward_args, .x = &m->hidden, .weight = &m->output_weight.value,
                .log = 1, .y = &m->scores, .dy = &m->dscores, .dx = EF_OVERWRITE(&m->dhidden),
                .dweight = EF_OVERWRITE(&m->output_weight.gradient),
                .dbias = EF_OVERWRITE(&m->output_bias.gradient)),
        NULL));
    require(ef_linear_backward(EF_ARGS(ef_linear_backward_args, .x = &m->features,
                                       .weight = &m->hidden_weight.value, .activation = EF_GELU,
                                       .preactivation = &m->preactivation, .dy = &m->dhidden,
                                       .dx = EF_OVERWRITE(&m->dfeatures),
                                       .dweight = EF_OVERWRITE(&m->hidden_weight.gradient),
                                       .dbias = EF_OVERWRITE(&m->hidden_bias.gradient)),
                               NULL));

    const ef_tensor *dembedding = &m->embedding.gradient;
    memset(dembedding->data, 0, (size_t)size(dembedding) * sizeof(float));
    for (int64_t i = 0; i < BATCH; i++)
        for (int64_t place = 0; place < CONTEXT; place++) {
            float *sum = row(dembedding, windows[i][place]);
            const float *term = row(&m->dfeatures, i) + place * EMBEDDING;
            for (int64_t j = 0; j < EMBEDDING; j++) sum[j] += term[j];
        }
    return loss;
}

/* ---- Training and sampling ------------------------------------------------------------------- */

/* One step of Adam. Steps count from 1. */
static void update(const parameter *p, double rate, long step) {
    const float stride =
        (float)(rate * sqrt(1 - pow(0.99, (double)step)) / (1 - pow(0.9, (double)step)));
    const float *gradient = p->gradient.data;
    float *value = p->value.data, *mean = p->mean.data, *variance = p->variance.data;
    for (int64_t i = 0; i < size(&p->value); i++) {
        /* The tiny terms keep idle averages from decaying into subnormals, which are slow. */
        mean[i] = 0.9F * mean[i] + 0.1F * gradient[i] + 1e-20F;
        variance[i] = 0.99F * variance[i] + 0.01F * gradient[i] * gradient[i] + 1e-20F;
        value[i] -= stride * mean[i] / sqrtf(variance[i]);
    }
}

static double train_step(const model *m, text corpus, double rate, long step) {
    const unsigned char *windows[BATCH];
    for (int i = 0; i < BATCH; i++)
        windows[i] = corpus.bytes + (size_t)(uniform() * (double)(corpus.length - CONTEXT));
    forward(m, windows, BATCH);
    const double loss = backward(m, windows);
    update(&m->embedding, rate, step);
    update(&m->hidden_weight, rate, step);
    update(&m->hidden_bias, rate, step);
    update(&m->output_weight, rate, step);
    update(&m->output_bias, rate, step);
    return loss;
}

/* Runs until the steps or the time are used up, as the learning rate falls to 0. */
static void train(const model *m, text corpus, long steps) {
    printf("\n  done    step   loss, bits/byte   tokens/s\n");
    const double start = seconds();
    double progress = 0, loss_sum = 0;
    long reported_step = 0, reports = 0;
    for (long step = 1; progress < 1; step++) {
        loss_sum += train_step(m, corpus, learning_rate * (1 - progress), step);
        const double elapsed = seconds() - start;
        progress = fmin(1, fmax((double)step / (double)steps, elapsed / MAX_SECONDS));
        if (progress * REPORTS < (double)reports) continue;

        printf("  %3.0f%%  %6ld   %15.3f   %8.0f\n", 100 * progress, step,
               loss_sum / (double)(step - reported_step) / log(2), (double)step * BATCH / elapsed);
        (void)fflush(stdout);
        loss_sum = 0;
        reported_step = step;
        reports++;
    }
}

/* The largest score after adding Gumbel noise is a draw from the softmax. */
static unsigned char draw(const float *scores) {
    int best = 0;
    double best_score = -INFINITY;
    for (int byte = 0; byte < BYTES; byte++) {
        const double score = scores[byte] / temperature - log(-log(uniform()));
        if (score > best_score) {
            best = byte;
            best_score = score;
        }
    }
    return (unsigned char)best;
}

static void print_sample(const model *m, text corpus) {
    unsigned char sample[SAMPLE_BYTES];
    memcpy(sample, corpus.bytes, CONTEXT);
    for (int length = CONTEXT; length < SAMPLE_BYTES; length++) {
        const unsigned char *window = sample + length - CONTEXT;
        forward(m, &window, 1);
        sample[length] = draw(row(&m->scores, 0));
    }
    printf("\nA sample, continuing the text's first %d bytes:\n\n", CONTEXT);
    for (int i = 0; i < SAMPLE_BYTES; i++) /* control bytes could upset a terminal */
        putchar(sample[i] >= ' ' || sample[i] == '\n' ? sample[i] : ' ');
    putchar('\n');
}

int main(int count, char **words) {
    const int has_steps = count > 2 && strcmp(words[1], "--steps") == 0;
    const long steps = has_steps ? strtol(words[2], NULL, 10) : DEFAULT_STEPS;
    const int first_file = has_steps ? 3 : 1;
    if (steps < 1 || first_file >= count) quit("usage", "byte_model [--steps COUNT] FILE...");

    static text corpus;
    for (int i = first_file; i < count; i++) read_file(words[i], &corpus);
    if (corpus.length <= CONTEXT) quit("the text", "is too short to learn from");

    ef_device_info cpu = {.size = sizeof cpu};
    require(ef_describe_device(EF_CPU, &cpu));
    printf("epifuse %s, %s, %d CPUs: learning from %zu bytes of text\n", ef_version(), cpu.isa,
           cpu.processors, corpus.length);

    static model m;
    create_model(&m);
    train(&m, corpus, steps);
    print_sample(&m, corpus);
    return EXIT_SUCCESS;
}
