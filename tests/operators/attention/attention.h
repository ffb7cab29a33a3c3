/* The cases of attention. In their notation, q is [BHMD], k [BKND], v [BKNE] and y [BHME].
 *
 *     G=4             query heads for each key head, which sets K
 *     value_size=40   sets E; D by default
 *     S=5             the starts of a packed batch; they and key_lengths are random
 *     promise         give the exact max_queries and max_keys
 *     chained         a backward gets y and lse from the library's forward, not from the reference
 *     sample=30       check about one row in 30
 *
 * A forward ignores the tensors that only a backward has. Whatever no result may depend on is NaN:
 * rows in no sequence, and the bias of keys that are hidden or masked. */
#ifndef TESTS_ATTENTION_H
#define TESTS_ATTENTION_H

#include "support/trial.h"

/* Calls for_each_case for the forward with this pattern, and for the backward with dq, dk and dv.
 */
void for_each_direction(const char *prefix, const char *pattern,
                        void (*test)(const char *description));

/* The reference: for the family's compute_saved_inputs and compute_expected. */
void save_attention(trial *t);
void expect_attention(trial *t);

/* ---- The header's rules, which share no code with the library's ------------------------------ */

/* An operand stretched to [B, H, rows, columns]. An absent one reads as zeros. */
typedef struct heads {
    const operand *tensor;
    int64_t strides[4];
} heads;

heads heads_of(const trial *t, role which);

static inline int64_t place_in(const heads *view, int64_t b, int64_t h, int64_t row,
                               int64_t column) {
    return view->tensor->origin + b * view->strides[0] + h * view->strides[1] +
           row * view->strides[2] + column * view->strides[3];
}

static inline double value_in(const heads *view, int64_t b, int64_t h, int64_t row,
                              int64_t column) {
    if (!view->tensor) return 0;
    return load_number(view->tensor->layout.dtype, view->tensor->before,
                       place_in(view, b, h, row, column));
}

/* Places along an axis of the tensors. */
typedef struct span {
    int64_t first, end;
} span;

typedef struct sequence {
    int64_t number, b;
    span queries, keys; /* the keys that are in use */
    ef_integer causal_offset, window;
    bool bottom_right;
    double dropout;
} sequence;

typedef struct attention_sizes {
    int64_t batch, heads, key_heads, queries, keys, depth, value_depth, sequences;
} attention_sizes;

attention_sizes sizes_of(const trial *t);
/* Starts and lengths beyond the tensors are clamped. */
sequence sequence_at(const trial *t, int64_t number);

/* Whether the causal rule and the window show a key to a query, both given by their places. */
bool is_in_sight(const sequence *s, int64_t query, int64_t key);

/* The factor by which dropout multiplies a probability. */
uint64_t dropout_stream(const trial *t, const sequence *s, int64_t h);
double dropout_factor(const sequence *s, uint64_t stream, int64_t query, int64_t key);

void poison_unused(trial *t);

#endif
