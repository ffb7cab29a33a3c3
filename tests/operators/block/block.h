/* The cases of the blocks. A tensor of a nested struct is named as in "up.lora_a". An MLP has
 * x[MK] and N hidden columns. Attention has x[BMK], H heads of D columns, G of them for each key
 * head, and tables [MC], C being D unless the case gives it. A cache has N places. Adapters have
 * rank R, and the rest is as in attention/attention.h and rope.c.
 *
 *     norm_before, norm_branch, norm_after   that norm, even if none of its tensors is named
 *     head_norms         likewise q_norm and k_norm
 *     gated, joined      a gate of its own; or the first projections as one weight
 *     adjacent           those projections' tensors, and their gradients, as parts of one buffer
 *     biases, adapters   on every projection; the n-th has (1 + n / 4) times lora_scale
 *     gains              a weight for every norm, and if centered a bias
 *     trained            in a backward, every tensor's gradient
 *     as_bf16, as_f16    the block's dtype
 *
 * A backward first runs the library's forward, which fills `saved` and qkv. */
#ifndef TESTS_BLOCK_H
#define TESTS_BLOCK_H

#include "support/layers.h"

enum { MLP_BLOCK, MLP_BLOCK_BACKWARD, ATTENTION_BLOCK, ATTENTION_BLOCK_BACKWARD };

/* An ef_projection is a run of roles, and is known by the first. */
enum {
    OWN_WEIGHT,
    OWN_BIAS,
    LORA_A,
    LORA_B,
    OWN_DWEIGHT,
    OWN_DBIAS,
    DLORA_A,
    DLORA_B,
    PROJECTION_ROLES
};

enum {
    NORM_BEFORE = OWN_ROLES,
    NORM_BRANCH = NORM_BEFORE + NORM_ROLES,
    NORM_AFTER = NORM_BRANCH + NORM_ROLES,
    Q_NORM = NORM_AFTER + NORM_ROLES,
    K_NORM = Q_NORM + NORM_ROLES,
    TO_GATE = K_NORM + NORM_ROLES,
    TO_UP = TO_GATE + PROJECTION_ROLES,
    TO_DOWN = TO_UP + PROJECTION_ROLES,
    TO_Q = TO_DOWN + PROJECTION_ROLES,
    TO_K = TO_Q + PROJECTION_ROLES,
    TO_V = TO_K + PROJECTION_ROLES,
    TO_OUTPUT = TO_V + PROJECTION_ROLES,
    COS = TO_OUTPUT + PROJECTION_ROLES,
    SIN,
    QKV,
    KEY_CACHE,
    VALUE_CACHE,
    POSITIONS,
    DKEYS,
    DVALUES,
};

static inline bool attends(const trial *t) { return t->entry >= ATTENTION_BLOCK; }
static inline bool says(const trial *t, const char *word) { return option(t, word).given; }
static inline bool has_projection(const trial *t, role which) {
    return has_any(t, which, PROJECTION_ROLES);
}
/* Its place in its block's struct, from 0. */
static inline int place_in_block(role projection) {
    return (projection - (projection < TO_Q ? TO_GATE : TO_Q)) / PROJECTION_ROLES;
}

bool has_norm(const trial *t, role norm);
ef_number lora_scale_of(const trial *t, role projection);

void expect_block(trial *t);

/* Attention on rows of tokens, whose columns are the heads. k and v have a row for each key. */
typedef struct qkv {
    grid q, k, v;
} qkv;

grid attend(reckoning *r, qkv inputs);
/* Expects dbias and dsinks. */
qkv attend_gradient(reckoning *r, qkv inputs, grid y, grid dy);

extern const case_lists block_cases;
void describe_block(generator *g, int entry, bool backward);

#endif
