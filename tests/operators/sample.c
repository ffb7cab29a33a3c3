/* ef_linear_sample. */
#include <stdlib.h>

#include "support/dropout.h"
#include "support/family.h"
#include "support/reference.h"

enum { STATE = OWN_ROLES, NEXT_STATE };

static void complete(trial *t) {
    t->operands[X].present = t->operands[WEIGHT].present = t->operands[PREDICTION].present = true;
    t->operands[PREDICTION].output = t->operands[NEXT_STATE].output = true;
    set_extent(t, 'T', 2);
    default_axes(t, STATE, "T");
    default_axes(t, NEXT_STATE, "T");
    default_projection(t, WEIGHT, BIAS);
}

/* Both need more than 32 bits, and fit a double. */
static void populate(trial *t) {
    for (int64_t i = 0; has(t, STATE) && i < element_count(&t->operands[STATE]); i++)
        set_element(t, STATE, i, (double)(scramble((uint64_t)i + 1) >> 12U));
}

static void fill(const trial *t, arguments *args) {
    set_arguments(
        args, EF_ARGS(ef_linear_sample_args, .x = view_of(t, X), .weight = view_of(t, WEIGHT),
                      .bias = view_of(t, BIAS), .state = view_of(t, STATE),
                      .prediction = view_of(t, PREDICTION), .next_state = view_of(t, NEXT_STATE),
                      .softcap = option(t, "softcap"), .temperature = option(t, "temperature")));
}

static ef_path promised_path(const trial *t) {
    return fused_product_path(t, (role[]){X, WEIGHT, ROLES});
}

/* ---- The reference --------------------------------------------------------------------------- */

static double noise_of(const row_view *row, uint64_t stream, int64_t column) {
    const uint64_t pair = (uint64_t)(row->index * ((row->t->n + 1) / 2) + column / 2);
    const uint64_t draw = philox(stream + pair, stream & UINT32_MAX);
    const double bits = (double)((column % 2 ? draw >> 32U : draw & UINT32_MAX) | 1U);
    return -log(-log1p(-round_to(EF_F32, round_to(EF_F32, bits) * (0x1p-32 - 0x1p-56))));
}

/* With its noise. Scores are f32 whatever the arithmetic. */
static estimate score_of(const row_view *row, int64_t column) {
    const double u = formats[EF_F32].roundoff;
    const ef_number softcap = softcap_of(row->t);
    estimate z = add(row->u, row->z[column], get(row->lines[BIAS], column));
    if (softcap.given) {
        z = isinf(z.value) ? exact(z.value) : multiply(u, z, exact(1 / softcap.value));
        z = multiply(u, activate(u, EF_TANH, z), exact(softcap.value));
    }
    z = multiply(u, z, exact(1 / number_or(option(row->t, "temperature"), 1)));
    const uint64_t *stream = row->context;
    return stream ? add(u, z, within(noise_of(row, *stream, column), 8 * u)) : z;
}

/* The first of the highest, unless the library chose a lower one that may be as high. */
static void choose_class(const row_view *row) {
    int64_t best = -1;
    estimate top = exact(-INFINITY);
    for (int64_t j = 0; j < row->t->n; j++) {
        row->z[j] = score_of(row, j);
        if (isnan(row->z[j].value)) row->z[j].value = INFINITY;
        if (row->z[j].value > top.value) top = row->z[best = j];
    }
    const int64_t got = (int64_t)stored_value(row->lines[PREDICTION]);
    if (!isfinite(top.value))
        best = -1;
    else if (got >= 0 && got < row->t->n && row->z[got].value != top.value &&
             row->z[got].value + row->z[got].error >= top.value - top.error)
        best = got;
    put(row->lines[PREDICTION], 0, exact((double)best));
}

static void compute_expected(trial *t) {
    const operand *next = &t->operands[NEXT_STATE];
    uint64_t stream = 0;
    if (has(t, STATE))
        stream = philox(philox((uint64_t)input_element(t, STATE, 0), 0xC0000000U) ^
                            (uint64_t)input_element(t, STATE, 1),
                        0);
    for (int64_t i = 0; next->present && i < 2; i++)
        next->expected[place_of(next, i)] = exact(input_element(t, STATE, i) + (double)i);
    const matrix z = project(t, WEIGHT);
    for_each_row(t, z, choose_class, has(t, STATE) ? &stream : NULL);
    free(z.elements);
}

/* ---- Cases ----------------------------------------------------------------------------------- */

#define EITHER_WAY " {,state temperature=0.7}"

static const char *const table[] = {
    "linear_sample" EVERY SIZES EITHER_WAY " {,bias,softcap=1.5 x:*4}",
    "linear_sample" TUNED " M={1,3,17,64,129} N={1,2,2501} K=24" EITHER_WAY,
    "linear_sample" BOTH SIZES " state bias{[MN],[MN]:t,[mN],:step,:f16,:mask,[MN]:mask}",
    "linear_sample" BOTH SIZES " state {x,weight}{:t,:odd,:shift,:flip,:f16}",
    "linear_sample" BOTH TINY_SIZE
    " {state:step prediction:i32,state next_state:mirror prediction:step,state next_state:@state}",
    "linear_sample" BOTH TINY_SIZE " {M=0,N=0,K=0,K=0 bias} {,state next_state}",
    "linear_sample" BOTH " M=70 N=300 K=16 state shrink",
    "linear_sample" BOTH " M=20 N=3000 K=8 weight[nK]" EITHER_WAY, /* all tie */
    "linear_sample" BOTH " M=20 N=300 K=8 bias:*0:-inf" EITHER_WAY,
    "linear_sample" BOTH " M=40 N=2 K=8 bias[MN]:mask" EITHER_WAY, /* some rows have no class */
    NULL,
};

static const char *const large[] = {"linear_sample" HALVES " {M=1 N=50257 K=512,M=40 N=40001 K=136,"
                                    "M=1000 N=8400 K=72}" EITHER_WAY,
                                    NULL};

static const char *const full_calls[] = {"linear_sample bias state next_state" REFUSED_SIZE, NULL};

static const bad_call bad_calls[] = {
    {"state", "linear_sample {temperature=2,next_state,state:i32,state[M],state[]}" REFUSED_SIZE},
    {"next_state", "linear_sample state next_state{:i32,[M]}" REFUSED_SIZE},
    {"temperature", "linear_sample state temperature={0,-1,nan,inf}" REFUSED_SIZE},
    {"softcap", "linear_sample softcap={0,nan}" REFUSED_SIZE},
    {"x", "linear_sample A=2 {x[AMK],x:f64}" REFUSED_SIZE},
    {0},
};

static const case_lists cases = {
    .table = table, .large = large, .full_calls = full_calls, .bad_calls = bad_calls};

static void describe(generator *g, int entry, bool backward) {
    (void)entry, (void)backward;
    choose_rows(g, 0);
    tensor(g, "x");
    tensor(g, "weight");
    maybe_tensor(g, "bias|bias[MN]|bias[mN]");
    choose(g, " prediction| prediction:i32");
    layout(g);
    choose(g, "| state| state temperature=0.3| state:step next_state temperature=2");
    choose(g, "|| softcap=2");
}

const family sample_family = {
    .entry_points = {{.name = "linear_sample",
                      .shaped_by = "x weight",
                      .trained_values = TRAINED_LOGITS}},
    .roles = {{.name = "state", .dtype = EF_I64}, {.name = "next_state", .dtype = EF_I64}},
    .options = {{"softcap", ANY_REAL}, {"temperature", ANY_REAL}},
    .cases = &cases,
    .describe = describe,
    .complete = complete,
    .populate = populate,
    .fill = fill,
    .promised_path = promised_path,
    .compute_expected = compute_expected,
};
