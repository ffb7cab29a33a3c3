/* Trains the transformer of transformer.c on the bytes of some text files, then lets it write. */
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "transformer.h"

enum { SEQUENCES = 8, TOKENS = SEQUENCES * CONTEXT };
enum { DEFAULT_STEPS = 1500, WARM_UP_STEPS = 20, MAX_SECONDS = 15, REPORTS = 10 };
enum { SAMPLE_BYTES = 600 };

static const char usage[] =
    "usage: byte_model [--steps COUNT] FILE...\n"
    "Trains a small transformer on the bytes of the files, and then lets it write.\n"
    "Without --steps, it stops after 15 seconds at the latest.\n";

static const double learning_rate = 0.005;
static const double temperature = 0.6;

typedef struct text {
    unsigned char *bytes;
    size_t length;
} text;

static double seconds(void) {
    struct timespec now;
    (void)timespec_get(&now, TIME_UTC);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static void read_file(const char *path, text *corpus) {
    enum { CHUNK = 1 << 20 };
    FILE *file = fopen(path, "rb");
    if (!file) quit(path, strerror(errno));
    for (size_t count = CHUNK; count == CHUNK; corpus->length += count) {
        unsigned char *grown = realloc(corpus->bytes, corpus->length + CHUNK);
        if (!grown) quit(path, "does not fit in memory");
        corpus->bytes = grown;
        count = fread(grown + corpus->length, 1, CHUNK, file);
    }
    if (ferror(file) || fclose(file) != 0) quit(path, strerror(errno));
}

/* ---- Training -------------------------------------------------------------------------------- */

/* Each sequence is a random stretch of the text, and its targets are the same a byte later. */
static void fill_batch(const batch *b, text corpus) {
    int32_t(*inputs)[CONTEXT] = b->inputs.data, (*targets)[CONTEXT] = b->targets.data;
    for (int sequence = 0; sequence < SEQUENCES; sequence++) {
        const size_t start = (size_t)(uniform() * (double)(corpus.length - CONTEXT));
        for (int i = 0; i < CONTEXT; i++) {
            inputs[sequence][i] = corpus.bytes[start + i];
            targets[sequence][i] = corpus.bytes[start + i + 1];
        }
    }
}

/* One step of Adam, which keeps running averages of each gradient and of its square. Steps count
 * from 1. */
static void update(float *values, const float *gradients, double rate, long step) {
    static float mean[WEIGHT_COUNT], variance[WEIGHT_COUNT];
    const float stride =
        (float)(rate * sqrt(1 - pow(0.99, (double)step)) / (1 - pow(0.9, (double)step)));
    for (int i = 0; i < WEIGHT_COUNT; i++) {
        /* The tiny terms keep idle averages from decaying into subnormals, which are slow. */
        mean[i] = 0.9F * mean[i] + 0.1F * gradients[i] + 1e-20F;
        variance[i] = 0.99F * variance[i] + 0.01F * gradients[i] * gradients[i] + 1e-20F;
        values[i] -= stride * mean[i] / sqrtf(variance[i]);
    }
}

/* Runs until the steps or the time are used up, as the learning rate falls to 0. */
static void train(const weights *w, text corpus, long steps, double max_seconds) {
    static weights dw;
    static batch b;
    dw = zero_weights();
    b = new_batch(w, SEQUENCES);

    printf("\n  done    step   loss, bits/byte   tokens/s\n");
    const double start = seconds();
    double progress = 0, loss_sum = 0;
    long reported_step = 0, reports = 0;
    for (long step = 1; progress < 1; step++) {
        fill_batch(&b, corpus);
        forward(w, &b);
        loss_sum += backward(w, &b, &dw);
        const double warmth = fmin(1, (double)step / WARM_UP_STEPS);
        update(w->all, dw.all, learning_rate * warmth * (1 - progress), step);

        const double elapsed = seconds() - start;
        progress = fmin(1, fmax((double)step / (double)steps, elapsed / max_seconds));
        if (progress * REPORTS < (double)reports) continue;
        printf("  %3.0f%%  %6ld   %15.3f   %8.0f\n", 100 * progress, step,
               loss_sum / (double)(step - reported_step) / log(2), (double)step * TOKENS / elapsed);
        (void)fflush(stdout);
        loss_sum = 0;
        reported_step = step;
        reports++;
    }
}

/* ---- Writing --------------------------------------------------------------------------------- */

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

static void print_sample(const weights *w, text corpus) {
    static batch b;
    b = new_batch(w, 1);
    int32_t *window = b.inputs.data;
    for (int i = 0; i < CONTEXT; i++) window[i] = corpus.bytes[i];

    printf("\nA sample, continuing the text's first %d bytes:\n\n", CONTEXT);
    for (int i = 0; i < SAMPLE_BYTES; i++) {
        /* Control bytes could upset a terminal. */
        putchar(window[0] >= ' ' || window[0] == '\n' ? window[0] : ' ');
        float scores[BYTES];
        forward(w, &b);
        predict(w, &b, CONTEXT - 1, scores);
        memmove(window, window + 1, (CONTEXT - 1) * sizeof *window);
        window[CONTEXT - 1] = draw(scores);
    }
    putchar('\n');
}

int main(int count, char **words) {
    for (int i = 1; i < count; i++)
        if (strcmp(words[i], "--help") == 0 || strcmp(words[i], "-h") == 0)
            return fputs(usage, stdout) < 0;

    const int has_steps = count > 2 && strcmp(words[1], "--steps") == 0;
    char *rest = "";
    const long steps = has_steps ? strtol(words[2], &rest, 10) : DEFAULT_STEPS;
    const int first_file = has_steps ? 3 : 1;
    if (steps < 1 || *rest || first_file >= count) {
        (void)fputs(usage, stderr);
        return EXIT_FAILURE;
    }

    static text corpus;
    for (int i = first_file; i < count; i++) read_file(words[i], &corpus);
    if (corpus.length <= CONTEXT) quit("the text", "is too short to learn from");

    ef_device_info cpu = {.size = sizeof cpu};
    if (ef_describe_device(EF_CPU, &cpu) != EF_OK) quit("epifuse", ef_last_error());
    printf("epifuse %s, %s, %d CPUs: a transformer of %d weights learns from %zu bytes\n",
           ef_version(), cpu.isa, cpu.processors, WEIGHT_COUNT, corpus.length);

    static weights w;
    w = random_weights();
    train(&w, corpus, steps, has_steps ? INFINITY : MAX_SECONDS);
    print_sample(&w, corpus);
    return EXIT_SUCCESS;
}
