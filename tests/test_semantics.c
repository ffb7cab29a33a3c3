/* Inputs at the edges of the formats, and inputs known to break kernels of this kind. Each runs
 * against the reference like any case, and the right value is also spelled out. */

#include <stdlib.h>

#include "suites.h"
#include "support/expect.h"

/* The tensor that holds the logits of a case whose product, if any, is zero. */
static role logits(const trial *t) { return has(t, WEIGHT) ? BIAS : X; }

static double output_roundoff(const trial *t, role which) {
    return formats[t->operands[which].layout.dtype].roundoff;
}

static void large_logits_keep_their_differences(const char *description) {
    trial *t = open_trial(description);
    for (int j = 0; j < 3; j++) set_element(t, logits(t), j, -1e7 + (j == 2));
    run_trial(t);
    for (int j = 0; j < 3; j++)
        expect(t, Y, j, j == 2 ? -0.5514447 : -1.5514447, 1e-6 + 2 * output_roundoff(t, Y));
    close_trial(t);
}

/* The product is K, which 16 bits cannot hold, and the bias 1 - K, which they can. */
static void bias_is_added_before_rounding(const char *description) {
    trial *t = open_trial(description);
    set_all(t, X, 1);
    set_all(t, WEIGHT, 1);
    set_all(t, BIAS, (double)(1 - t->k));
    run_trial(t);
    for (int64_t i = 0; i < t->m * t->n; i++) expect(t, Y, i, 1, 0);
    close_trial(t);
}

/* From 1 up, in quarters of y's spacing. The last three elements are special. */
static void conversion_rounds_to_even(const char *description) {
    trial *t = open_trial(description);
    const double spacing = 2 * output_roundoff(t, Y), special[] = {NAN, -INFINITY, 0x1p-14};
    const int64_t count = t->m * t->n - COUNT(special);
    for (int64_t i = 0; i < count; i++) set_element(t, X, i, 1 + (double)i / 4 * spacing);
    for (int i = 0; i < COUNT(special); i++) set_element(t, X, count + i, special[i]);
    run_trial(t);
    for (int64_t i = 0; i < count; i++) expect(t, Y, i, 1 + rint((double)i / 4) * spacing, 0);
    for (int i = 0; i < COUNT(special); i++) expect(t, Y, count + i, special[i], 0);
    close_trial(t);
}

/* A rotation by nothing, of quarters of bf16's spacing. One pair gets a NaN whose payload would
 * carry into its sign.
 */
static void ties_round_to_even(const char *description) {
    trial *t = open_trial(description);
    const int64_t count = t->m * extent(t, 'D'), spoiled = count / 2;
    for (int64_t i = 0; i < count; i++)
        set_element(t, X, i, (i % 3 ? 1 : -1) * (1 + (double)i / 512));
    set_element(t, X, spoiled, nan("0xfffffffffffff"));
    run_trial(t);
    for (int64_t i = 0; i < count; i++)
        expect(t, Y, i,
               i / 2 == spoiled / 2 ? NAN : (i % 3 ? 1 : -1) * (1 + rint((double)i / 4) / 128), 0);
    close_trial(t);
}

static void half_logits_near_minus_20000(const char *description) {
    trial *t = open_trial(description);
    for (int64_t i = 0; i < 2 * t->m; i++)
        set_element(t, X, i, (double)(-20000 - 160 * (i % t->m)) - (i < t->m ? 0 : 16));
    run_trial(t);
    for (int64_t i = 0; i < 2 * t->m; i++) expect(t, Y, i, i < t->m ? 0 : -16, 1e-6);
    close_trial(t);
}

static void lse_of_70000_zeros(const char *description) {
    trial *t = open_trial(description);
    if (is_backward(t)) set_all(t, DLSE, 1);
    run_trial(t);
    if (is_backward(t))
        expect(t, has(t, WEIGHT) ? DBIAS : DX, 69999, 1.0 / 70000, 0x1p-24);
    else
        expect(t, LSE, 0, 11.1562505, 1e-5);
    close_trial(t);
}

/* Rows of each width lie end to end, so that every alignment occurs too. */
static void zeros_at_every_width(const char *description) {
    enum { WIDEST = 4096 };
    trial *t = open_trial(description);
    load_trial(t);
    ef_tensor *y = &t->operands[Y].view;
    const int64_t size = formats[y->dtype].size;
    const int64_t step = options.quick ? 127 : 1;
    const int64_t bytes = WIDEST * (WIDEST + 1) / 2 * size;
    char *rows = target_allocate(bytes);
    target_fill(rows, POISON, bytes);
    target_wait("filling");
    for (int64_t width = 1; width <= WIDEST; width += step) {
        y->data = rows + width * (width - 1) / 2 * size;
        y->shape[1] = width;
        if (has(t, WEIGHT))
            t->operands[WEIGHT].view.shape[0] = width;
        else
            t->operands[X].view.shape[1] = width;
        if (!call_trial(t)) break;
    }
    target_wait("running");
    char *results = allocate((size_t)bytes, 1);
    target_copy(results, rows, bytes);
    for (int64_t width = 1; width <= WIDEST; width += step) {
        const double want = 1 / (double)width;
        int64_t bad = 0;
        for (int64_t j = 0; j < width; j++)
            bad += !is_near(load_number(y->dtype, results, width * (width - 1) / 2 + j), want,
                            2 * spacing(y->dtype, want));
        check(bad == 0, "%" PRId64 " bad at width %" PRId64, bad, width);
    }
    free(results);
    target_release(rows, bytes);
    close_trial(t);
}

static void one_finite_logit(const char *description) {
    trial *t = open_trial(description);
    const int64_t places[] = {0, t->n / 2 + 1, t->n - 1};
    set_all(t, logits(t), -INFINITY);
    for (int i = 0; i < COUNT(places); i++) {
        set_element(t, logits(t), places[i], 5);
        run_trial(t);
        expect(t, Y, places[i], t->log ? 0 : 1, 1e-6);
        expect(t, Y, places[(i + 1) % 3], t->log ? -INFINITY : 0, 0);
        expect(t, LSE, 0, 5, 1e-6);
        set_element(t, logits(t), places[i], -INFINITY);
    }
    close_trial(t);
}

/* One batch entry, of one row, for each kind of row. */
static void rows_that_are_not_finite(const char *description) {
    enum { ALL_MASKED, HAS_NAN, HAS_INFINITY, HAS_BOTH, MASKED_BUT_FOR_NAN, ORDINARY };
    trial *t = open_trial(description);
    const role z = logits(t);
    for (int64_t j = 0; j < t->n; j++) {
        set_element(t, z, ALL_MASKED * t->n + j, -INFINITY);
        set_element(t, z, MASKED_BUT_FOR_NAN * t->n + j, j == t->n / 2 ? NAN : -INFINITY);
    }
    set_element(t, z, HAS_NAN * t->n + t->n - 1, NAN);
    set_element(t, z, HAS_INFINITY * t->n + t->n / 2, INFINITY);
    set_element(t, z, HAS_BOTH * t->n, NAN);
    set_element(t, z, HAS_BOTH * t->n + t->n - 1, INFINITY);
    run_trial(t);
    if (is_backward(t)) {
        const role dz = has(t, WEIGHT) ? DBIAS : DX;
        expect(t, dz, ALL_MASKED * t->n, 0, 0);
        for (int row = HAS_NAN; row < ORDINARY; row++) expect(t, dz, row * t->n + 1, NAN, 0);
        CHECK(isfinite(result_element(t, dz, ORDINARY * t->n)));
    } else {
        const double lse[] = {-INFINITY, NAN, INFINITY, NAN, NAN};
        for (int row = 0; row < ORDINARY; row++) {
            const bool zero = row == ALL_MASKED && t->zero_masked_rows;
            expect(t, LSE, row, lse[row], 0);
            if (has(t, Y)) expect(t, Y, row * t->n + 1, zero ? 0 : NAN, 0);
        }
        CHECK(isfinite(result_element(t, LSE, ORDINARY)));
    }
    close_trial(t);
}

static void nan_in_x_stays_in_its_row(const char *description) {
    trial *t = open_trial(description);
    set_element(t, X, 3 * t->k + 1, NAN);
    run_trial(t);
    expect(t, Y, 3 * t->n, NAN, 0);
    CHECK(isfinite(result_element(t, Y, 4 * t->n)));
    close_trial(t);
}

/* Four equal logits, so large that log 4 is lost from the lse or that scaling them overflows. */
static void huge_logits_are_ordinary(const char *description) {
    const double values[] = {1e8, -1e30, -FLT_MAX, FLT_MAX};
    for (int i = 0; i < COUNT(values); i++) {
        trial *t = open_trial(description);
        set_all(t, logits(t), values[i]);
        if (is_entry(t, "linear_exp")) {
            set_all(t, LSE, values[i]);
            set_all(t, LSE_REMAINDER, log(4));
        }
        if (is_backward(t)) set_all(t, DLSE, 1);
        run_trial(t);
        const role dz = has(t, WEIGHT) ? DBIAS : DX;
        expect(t, is_backward(t) ? dz : Y, 3, 0.25, 1e-6);
        if (t->operands[LSE].output) {
            expect(t, LSE, 0, (float)values[i], 0);
            expect(t, LSE_REMAINDER, 0, log(4), 1e-6);
        }
        close_trial(t);
    }
}

static void huge_masks_give_exact_zeros(const char *description) {
    trial *t = open_trial(description);
    for (int j = 0; j < 480; j++) set_element(t, logits(t), j, -1e30);
    run_trial(t);
    for (int j = 0; j < 480; j++) expect(t, Y, j, 0, 0);
    close_trial(t);
}

static void exp_at_its_limits(const char *description) {
    trial *t = open_trial(description);
    const bool wide = t->arithmetic == EF_F64;
    const double z[] = {-INFINITY, wide ? -709 : -87.5, wide ? -740 : -100, NAN, 1000, 3};
    const double want[] = {0, 0, 0, NAN, INFINITY, exp(3)};
    const double lse[] = {0, -INFINITY, INFINITY};
    for (int j = 0; j < COUNT(z); j++) set_element(t, BIAS, j, z[j]);
    for (int i = 0; i < COUNT(lse); i++) set_element(t, LSE, i, lse[i]);
    run_trial(t);
    for (int j = 0; j < COUNT(z); j++) expect(t, Y, j, want[j], j == 5 ? 0.125 : 0);
    for (int64_t j = t->n; j < 3 * t->n; j++) expect(t, Y, j, 0, 0);
    close_trial(t);
}

static void activations_at_their_limits(const char *description) {
    const double z[] = {-FLT_MAX, -1e30, -1e13, -200, -88, -20,  -3,   -1e-30,  0,
                        1e-30,    3,     20,    88,   200, 1e13, 1e30, FLT_MAX, NAN};
    trial *t = open_trial(description);
    const role result = is_backward(t) ? DBIAS : Y;
    const int finite = COUNT(z) - 1;
    for (int j = 0; j < finite + !is_backward(t); j++) set_element(t, BIAS, j, z[j]);
    run_trial(t);
    for (int j = 0; j < finite; j++)
        check(isfinite(result_element(t, result, j)), "not finite at %g", z[j]);
    if (!is_backward(t)) expect(t, Y, finite, NAN, 0);
    close_trial(t);
}

static void sigmoid_of_minus_infinity(const char *description) {
    trial *t = open_trial(description);
    set_all(t, is_entry(t, "glu") ? GATE : BIAS, -INFINITY);
    set_element(t, is_entry(t, "glu") ? VALUE : D0, 1, INFINITY);
    run_trial(t);
    expect(t, Y, 0, 0, 0);
    expect(t, Y, 1, NAN, 0);
    close_trial(t);
}

static void false_mask_replaces_nan(const char *description) {
    trial *t = open_trial(description);
    set_all(t, MASK, 1);
    set_element(t, MASK, 1, 0);
    set_element(t, X, 1, NAN);
    set_element(t, BIAS, 1, INFINITY);
    run_trial(t);
    expect(t, is_backward(t) ? DX : Y, 1, 0, 0);
    close_trial(t);
}

static void infinite_given_lse_gives_zeros(const char *description) {
    trial *t = open_trial(description);
    for (int64_t i = 0; i < t->m; i++) set_element(t, LSE, i, i % 2 ? INFINITY : -INFINITY);
    run_trial(t);
    for (int64_t i = 0; i < t->m * t->n; i++) expect(t, Y, i, 0, 0);
    close_trial(t);
}

/* Softmax and ef_glu copy nothing, on whatever axis they work. */
static void no_copy_is_made(const char *description) {
    trial *t = open_trial(description);
    const size_t bytes = (size_t)(t->batch * t->m * t->n) * 2;
    if (plan_trial(t))
        check(t->query.workspace_size <= (has(t, GATE) ? 0 : bytes / 4),
              "%s | a workspace of %zu bytes", t->query.kernels, t->query.workspace_size);
    close_trial(t);
}

/* In bf16, a running sum of ones sticks at 256. */
static void sums_of_1024_ones(const char *description) {
    trial *t = open_trial(description);
    set_all(t, X, 1);
    set_all(t, DY, 1);
    if (has(t, D0)) set_all(t, D0, 1);
    run_trial(t);
    expect(t, DWEIGHT, 0, 1024, 0);
    expect(t, DBIAS, 0, 1024, 0);
    close_trial(t);
}

static void weights_of_rows_apply_inside_sums(const char *description) {
    const double weights[] = {0, 1, 2, 0.5, -1, 0, 3, 1};
    trial *t = open_trial(description);
    for (int i = 0; i < COUNT(weights); i++) set_element(t, DLSE, i, weights[i]);
    run_trial(t);
    double total = 0;
    for (int64_t j = 0; j < t->n; j++) total += result_element(t, DBIAS, j);
    CHECK(is_near(total, 6.5, 0.05));
    for (int64_t k = 0; k < t->k; k++) expect(t, DX, 5 * t->k + k, 0, 0);
    close_trial(t);
}

/* A probability of 2^-17 times a mean's 1/8192 is 0 in f16 unless the upstream comes first. */
static void scaled_upstream_survives_f16(const char *description) {
    trial *t = open_trial(description);
    set_all(t, DLSE, 65536.0 / 8192);
    run_trial(t);
    expect(t, DBIAS, 77, 0x1p-14, 0x1p-23);
    close_trial(t);
}

static void no_rows_give_zero_gradients(const char *description) {
    trial *t = open_trial(description);
    run_trial(t);
    expect(t, DWEIGHT, t->n * t->k - 1, 0, 0);
    expect(t, DBIAS, 0, 0, 0);
    close_trial(t);
}

static void no_depth_gives_the_bias(const char *description) {
    trial *t = open_trial(description);
    run_trial(t);
    for (int64_t i = 0; i < t->m * t->n; i++) expect(t, Y, i, input_element(t, BIAS, i % t->n), 0);
    close_trial(t);
}

static void lse_of_nothing(const char *description) {
    trial *t = open_trial(description);
    run_trial(t);
    expect(t, LSE, t->m - 1, -INFINITY, 0);
    close_trial(t);
}

static const rule rules[] = {
    {"large logits", large_logits_keep_their_differences,
     "{softmax,linear_softmax bf16 x:*0 bias:f32,linear_softmax x:*0 bias} N=3 y log"},
    {"bias before rounding", bias_is_added_before_rounding,
     "linear {bf16 K=577,bf16 K=4097,f16 K=4097} M={101,1,8} N={16,200} bias y"},
    {"ties", ties_round_to_even, "rope bf16 M=3 D=136 x[MD]:f32 y cos:*0:+1 sin:*0 interleaved"},
    {"f16 near -20000", half_logits_near_minus_20000,
     "softmax f16 M={9,4} N=2 x[1NM] axis=1 y log"},
    {"70000 zeros", lse_of_70000_zeros,
     "{softmax,linear_softmax,softmax_backward dlse dx,linear_softmax_backward dlse dbias bias:*0}"
     " f16 N=70000 x:*0 lse"},
    {"every width", zeros_at_every_width,
     "{softmax bf16,softmax f32,linear_softmax bf16 K=8} N=4096 x:*0 y"},
    {"one finite logit", one_finite_logit,
     "{linear_softmax bf16 x:*0 bias,softmax f32} N=100000 y lse {,log}"},
    {"rows not finite", rows_that_are_not_finite,
     "{linear_softmax x[AMK] bias[A1N] K=8,softmax x[AMN]} {bf16,f32,f64} A=6 N={1000,3,200,20000}"
     " lse lse_remainder {y,y zero_masked_rows,y log,}"},
    {"rows not finite", rows_that_are_not_finite,
     "{linear_softmax_backward x[AMK] bias[A1N] dbias,softmax_backward x[AMN] dx} {bf16,f32} A=6"
     " N={1000,3} lse lse_remainder {dlse,dy}"},
    {"rows not finite", rows_that_are_not_finite,
     "{softmax y:f16,softmax_backward dy dx:f16} x[AMN] f32 A=6 N={1000,200,20000} lse "
     "lse_remainder"},
    {"NaN in x", nan_in_x_stays_in_its_row,
     "{linear,linear activation=relu,linear_softmax,linear_exp} {bf16,f32} M=9 N={40,700} K=9 y"},
    {"huge logits", huge_logits_are_ordinary,
     "{linear_softmax y,linear_exp,linear_softmax_backward dlse dbias:f32} {bf16,f32} N=4 x:*0"
     " bias:f32 lse lse_remainder"},
    {"huge logits", huge_logits_are_ordinary,
     "{softmax y,softmax_backward dlse dx} N=4 lse lse_remainder"},
    {"huge masks", huge_masks_give_exact_zeros,
     "{linear_softmax bias K=8,softmax} {bf16,f32} N=512 y"},
    {"exp limits", exp_at_its_limits, "linear_exp {bf16,f32,f64} M=3 N=8 K=8 x:*0 bias"},
    {"activation limits", activations_at_their_limits,
     "{linear y:f32,linear_backward dbias:f32 dy:*0:+1} {bf16,f32} N=24 K=8 x:*0 bias:f32"
     " activation={gelu,sigmoid,tanh,relu,silu,hardswish,gelu_tanh}"},
    {"sigmoid(-inf)", sigmoid_of_minus_infinity,
     "linear {bf16,f32,f64} N=8 K=8 bias activation=sigmoid d0 d0_combine=multiply"},
    {"sigmoid(-inf)", sigmoid_of_minus_infinity, "glu {bf16,f32,f64} N=8 activation=sigmoid"},
    {"false mask", false_mask_replaces_nan,
     "{softmax y,softmax_backward lse dy dx} {bf16,f32} M=8 {N=40 axis=0,N=40,N=136,N=1031} mask "
     "bias"},
    {"given lse", infinite_given_lse_gives_zeros,
     "softmax {bf16,f32} M=8 N=8 axis={0,1} lse_is_given y"},
    {"no copy", no_copy_is_made,
     "{softmax x[ANM] axis=1 y,softmax x[ANM]:last axis=1 y,softmax_backward x[ANM] axis=1 y dy dx,"
     "glu value[ANM] gate:^1value,glu_backward value[ANM] gate:^1value dgate:^1dvalue} bf16 A=4 "
     "N=300 M=200"},
    {"ties", conversion_rounds_to_even,
     "convert {f32 y:bf16,f32 y:f16,f64 y:f32,f64 y:bf16} M=3 N={64,37}"},
    {"halves", run_case, "glu {bf16,f32} M=4 N=1152 gate:^value activation=sigmoid"},
    {"far rows", run_case,
     "{glu value:far y:far,softmax x:far y:far axis=0,cross_entropy logits:far dlogits:far,"
     "linear_cross_entropy x:far loss dx:far dweight,linear_glu x:far y:far} {bf16,f32} M=3 N=40 "
     "K=24"},
    {"far rows", run_case,
     "{experts,experts_backward dx dgate_weight:far} bf16 M=20 C=2 E=3 N=16 K=24 halves "
     "gate_weight:far down_weight:far"},
    {"1024 ones", sums_of_1024_ones,
     "linear_backward bf16 N=8 K=8 dweight dbias {M=1024,A=1024 x[AMK]:gap,A=32 B=32 x[ABMK]:gap}"
     " {,d0 d0_combine=multiply shrink}"},
    /* Sums of many blocks, which must be rounded to 16 bits only at the end. */
    {"many blocks", run_case,
     "{glu_backward gate[N] dgate,softmax_backward bias[N] lse dy dbias} bf16 M=4000 N=40 shrink"},
    {"many blocks", run_case,
     "{linear_backward dweight dbias x[ABMK]:gap,linear_backward dx weight[ABNK]:gap} bf16 A=200 "
     "B=2 M=3 N=8 K=8"},
    {"row weights", weights_of_rows_apply_inside_sums,
     "linear_softmax_backward {bf16,f32} M=8 N=300 K=16 lse dlse dx dweight dbias"},
    {"scaled upstream", scaled_upstream_survives_f16,
     "linear_softmax_backward f16 N=131072 K=8 x:*0 bias:*0 lse dlse dx dbias"},
    {"no rows", no_rows_give_zero_gradients,
     "linear_backward {bf16,f32} M=0 N=9 K=64 dweight dbias"},
    {"no depth", no_depth_gives_the_bias, "linear {bf16,f32} M=2 N=64 K=0 bias"},
    {"no columns", lse_of_nothing, "{softmax,linear_softmax} M=3 N=0 lse"},
    {"shifted", run_case, "linear f16 M=64 N=64 K=64 x:shift weight:shift bias:shift"},
    {"far rows", run_case,
     "{linear x:far y:far d0:far,linear_softmax x:far y:far lse,linear_exp y:far,softmax x:far "
     "y:far,"
     "linear_backward x:far dy:far dx:far dweight dbias,softmax_backward x:far lse dy:far dx:far}"
     " {bf16,f32} M=3 N=40 K=24"},
    {"far rows", run_case,
     "{linear,linear_backward dx dweight:far} {bf16,f32} M=40 N=3 K=24 weight:far"},
    {"odd bias strides", run_case,
     "linear_softmax bf16 A=2 H=16 M=5 N=43 K=8 x[AHMK] weight[AHNK] bias{[AH1N],[Ah11]} y"},
};

void test_semantics(void) { run_rules(rules, COUNT(rules)); }
