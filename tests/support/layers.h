/* The parts of a transformer layer that several families share: their tensors, their structs and
 * their references. Each reference is the header's formula, and its gradient follows it. */
#ifndef TESTS_LAYERS_H
#define TESTS_LAYERS_H

#include "family.h"
#include "noisy.h"

/* It is its own gradient. */
grid drop_out(reckoning *r, grid a, double rate, int site);

/* ---- Norms ----------------------------------------------------------------------------------- */

/* An ef_norm_layer is a run of roles among the family's first, and is known by the first of them.
 * The options "centered" and "unit_offset" hold for every norm of a case. The n-th norm has n times
 * "epsilon", so that a mix-up shows. */
enum { NORM_WEIGHT, NORM_BIAS, NORM_DWEIGHT, NORM_DBIAS, NORM_ROLES };

/* clang-format off */
#define NORM_FACTS(norm, prefix) \
    {.name = prefix ".weight", .any_values = true, .center = 0.75}, \
    {.name = prefix ".bias", .any_values = true}, \
    {.name = prefix ".dweight", .kind = GRADIENT, .of = (norm) + NORM_WEIGHT}, \
    {.name = prefix ".dbias", .kind = GRADIENT, .of = (norm) + NORM_BIAS}
#define NORM_OPTIONS {"epsilon", ANY_REAL}, {"centered", NEVER_DAMAGED}, {"unit_offset", NEVER_DAMAGED}
/* clang-format on */

/* Whether the case has any of so many roles. */
bool has_any(const trial *t, role first, int count);

void default_norm(trial *t, role norm, const char *axis);
const ef_norm_layer *norm_argument(const trial *t, arguments *args, role norm);
/* Appends "layer.name", and in a backward perhaps its gradient. */
void describe_parameter(generator *g, const char *layer, const char *name, bool backward);
/* Appends some of the tensors of the norm of this name, or the options of all norms. */
void describe_norm(generator *g, const char *name, bool backward);
void describe_norm_options(generator *g);

/* These take each run of `width` columns as a row. The gradient expects the norm's own. */
grid normalize(reckoning *r, role norm, grid x, int64_t width);
grid normalize_gradient(reckoning *r, role norm, grid x, int64_t width, grid dy);

/* ---- Rotary embeddings ----------------------------------------------------------------------- */

typedef struct rotation {
    grid cos, sin; /* a row for each row of x; absent if nothing turns */
    int64_t head_dim;
    bool interleaved;
} rotation;

grid rotate(reckoning *r, rotation how, grid x);
grid rotate_gradient(reckoning *r, rotation how, grid dy);

/* For `populate`: places in a cache that differ within a sequence, for positions [B or 1, S]. */
void choose_positions(trial *t, role positions, int64_t capacity);
int64_t position_of(const trial *t, role positions, int64_t batch, int64_t token);
/* Expects the whole of an output to stay as it is, until expect_at says otherwise. */
void expect_unchanged(const trial *t, role which);

/* ---- Adapters -------------------------------------------------------------------------------- */

/* Rounded to the product's dtype, t->staging[0], after a multiplication by `scale`. */
grid read_factor(reckoning *r, role which, double scale);

typedef struct adapter {
    role a, b, da, db;
    double scale, dropout;
    int site;
} adapter;

/* What the adapter adds to the product, and to dx. The second expects the adapter's gradients. */
grid adapt(reckoning *r, adapter lora, grid x);
grid adapt_gradient(reckoning *r, adapter lora, grid x, grid dy);

#endif
