/* The example's model: its gradients are the slopes of its loss, and it cannot see ahead. */
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#include "transformer.h"

enum { SEQUENCES = 2, TOKENS = SEQUENCES * CONTEXT, DIRECTIONS = 3 };

static weights w, dw, shifted, ignored;
static batch b;

static double loss_after_step(const float *direction, float length) {
    for (int i = 0; i < WEIGHT_COUNT; i++) shifted.all[i] = w.all[i] + length * direction[i];
    forward(&shifted, &b);
    return backward(&shifted, &b, &ignored);
}

/* Along random signs, a gradient's slope is of about its norm, and so is its error's. */
static bool has_right_gradient(const char *name, const ef_tensor *gradient) {
    static float direction[WEIGHT_COUNT];
    const int64_t first = (float *)gradient->data - dw.all;
    const int64_t end = first + gradient->shape[0] * gradient->shape[1];
    const float length = 2e-3F;
    memset(direction, 0, sizeof direction);
    for (int trial = 0; trial < DIRECTIONS; trial++) {
        double slope = 0, squares = 0;
        for (int64_t i = first; i < end; i++) {
            direction[i] = uniform() < 0.5 ? -1 : 1;
            slope += direction[i] * dw.all[i];
            squares += dw.all[i] * dw.all[i];
        }
        const double rise =
            loss_after_step(direction, length) - loss_after_step(direction, -length);
        const double measured = rise / (2 * length);
        if (fabs(measured - slope) < 0.01 * sqrt(squares)) continue;
        printf("%s: the gradient gives a slope of %g, and the loss %g\n", name, slope, measured);
        return false;
    }
    return true;
}

static bool depends_only_on_earlier_bytes(void) {
    enum { TOKEN = CONTEXT / 2 };
    int32_t *inputs = b.inputs.data;
    float before[BYTES], after[BYTES];
    forward(&w, &b);
    predict(&w, &b, TOKEN, before);
    for (int changed = TOKEN + 1; changed >= TOKEN - 1; changed -= 2) {
        inputs[changed] ^= 1;
        forward(&w, &b);
        predict(&w, &b, TOKEN, after);
        if ((before[0] == after[0]) == (changed > TOKEN)) continue;
        printf("token %d is wrong about whether it sees token %d\n", TOKEN, changed);
        return false;
    }
    return true;
}

int main(void) {
    w = random_weights();
    dw = zero_weights();
    shifted = zero_weights();
    ignored = zero_weights();
    b = new_batch(&w, SEQUENCES);
    for (int token = 0; token < TOKENS; token++) {
        ((int32_t *)b.inputs.data)[token] = (int32_t)(uniform() * BYTES);
        ((int32_t *)b.targets.data)[token] = (int32_t)(uniform() * BYTES);
    }
    /* Twice, so that whatever one step leaves behind would show in the next. */
    for (int step = 0; step < 2; step++) {
        forward(&w, &b);
        backward(&w, &b, &dw);
    }

    bool passed = has_right_gradient("embedding", &dw.embedding);
    passed &= has_right_gradient("head", &dw.head);
    for (const layer_weights *layer = dw.layers; layer < dw.layers + LAYERS; layer++) {
        passed &= has_right_gradient("qkv", &layer->qkv);
        passed &= has_right_gradient("mix", &layer->mix);
        passed &= has_right_gradient("gate", &layer->gate);
        passed &= has_right_gradient("value", &layer->value);
        passed &= has_right_gradient("down", &layer->down);
    }
    passed &= depends_only_on_earlier_bytes();
    return !passed;
}
