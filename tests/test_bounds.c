/* Tests of the bounds themselves, behind intermediates that are rounded to 16 bits. They must catch
 * one dropped term among thousands, and pass results that were rounded as the docs allow. */
#include "suites.h"
#include "support/notation.h"

#define TOKENS " M=2950 N=128 K=24"
#define GATE_GRADIENTS                                                                             \
    " activation=silu dgate_weight:f32 dvalue_weight:f32 dgate_bias:f32 dvalue_bias:f32"

/* Every output is a sum along one axis of the input, so zeroing a slice of that
 * drops one term. Gradients are f32, so that only the intermediates are rounded. */
static const struct long_sum {
    const char *description;
    role input;
    int axis;
} long_sums[] = {
    {"linear_backward bf16" TOKENS " activation=gelu dweight:f32 dbias:f32", DY, 0},
    {"linear_backward bf16 M=24 N=2950 K=48 activation=gelu dx:f32", DY, 1},
    {"linear_softmax_backward bf16" TOKENS " lse dy dweight:f32 dbias:f32", DY, 0},
    {"linear_softmax_backward bf16" TOKENS " x:*0.2 y dy dweight:f32 dbias:f32", DY, 0},
    {"linear_exp_backward bf16" TOKENS " x:*0.2 lse:*0 dweight:f32 dbias:f32", DY, 0},
    {"linear_glu_backward bf16" TOKENS GATE_GRADIENTS, DY, 0},
    {"gated_mlp bf16 M=48 N=2950 K=24 P=24 activation=silu", DOWN_WEIGHT, 1},
    {"gated_mlp_backward bf16" TOKENS " P=24 ddown_weight:f32" GATE_GRADIENTS, DY, 0},
    {"linear_cross_entropy bf16" TOKENS
     " x:*0.2 reduction=none dloss:+1:*0.5 dweight:f32 dbias:f32",
     DLOSS, 0},
    {"linear_cross_entropy_backward bf16" TOKENS
     " x:*0.2 reduction=none dloss:+1:*0.5 save dweight:f32 dbias:f32",
     DLOSS, 0},
    {"linear_cross_entropy_backward bf16 M=2950 N=16 K=24 x:*0.2 reduction=none dloss:+1:*0.5 "
     "dweight:f32",
     DLOSS, 0},
    {"norm_backward bf16 M=2950 N=48 dy norm.dweight:f32 norm.dbias:f32 dx_bias:f32", DY, 0},
    {"linear_backward bf16" TOKENS " R=8 dlora_a:f32 dlora_b:f32", DY, 0},
    {"mlp_block_backward bf16" TOKENS
     " activation=silu gated norm_before up.dweight:f32 down.dweight:f32",
     DY, 0},
    {"experts_backward bf16 M=2950 N=48 K=24 activation=silu halves weights:+1:*0.2 "
     "dgate_weight:f32 ddown_weight:f32",
     DY, 0},
    {"attention bf16 M=48 N=2950 D=16 q:*0.5", V, 2},
    {"attention_backward bf16 M=2950 N=48 D=16 q:*0.5 dk:f32 dv:f32 bias[N] dbias:f32", DY, 2},
};

/* Puts the values that the reference expects where the library's results would be. */
static void take_expected_as_results(trial *t) {
    for (role which = X; which < ROLES; which++) {
        const operand *output = &t->operands[which];
        for (int64_t i = 0; is_output(t, which) && i < element_count(output); i++) {
            const int64_t place = place_of(output, i);
            store_number(output->layout.dtype, output->after, place, output->expected[place].value);
        }
    }
}

/* The library must pass, and the exact results for an input with this slice zeroed must not. Those
 * come from the reference, so that no device's roundings decide whether the term is missed. */
static void drop_a_term(const struct long_sum *sum, int64_t slice) {
    trial *t = open_trial(sum->description);
    trial *damaged = open_trial(sum->description);
    const ef_tensor *layout = &t->operands[sum->input].layout;
    for (int64_t i = 0; i < element_count(&t->operands[sum->input]); i++)
        if (i / layout->strides[sum->axis] % layout->shape[sum->axis] == slice)
            set_element(damaged, sum->input, i, 0);

    if (run_trial(t) && run_trial(damaged)) {
        take_expected_as_results(damaged);
        for (role which = X; which < ROLES; which++) {
            if (!is_output(t, which)) continue;
            operand mixed = damaged->operands[which];
            mixed.expected = t->operands[which].expected;
            check(worst_error(&mixed) > 1, "%s without term %d is within %.2f of its bound",
                  mixed.name, (int)slice, worst_error(&mixed));
        }
    }
    close_trial(damaged);
    close_trial(t);
}

/* Lets a reference that rounds between its stages play the library. */
static void emulate(const char *description, double scale) {
    trial *t = open_trial(description);
    load_trial(t);
    fetch_trial(t);
    t->emulated_scale = scale;
    expect_outputs(t);
    t->emulated_scale = 0;
    take_expected_as_results(t);
    expect_outputs(t);
    for (role which = X; which < ROLES; which++) {
        if (!is_output(t, which)) continue;
        if (options.margin > 0)
            report_margin(facts_of(t, which)->name, worst_error(&t->operands[which]));
        check_elements(&t->operands[which], "emulated");
    }
    close_trial(t);
}

/* A kernel may hold an intermediate in units of its own, which moves every rounding. */
static void emulate_at_two_scales(const char *description) {
    emulate(description, 1);
    emulate(description, 1.37);
}

/* Sums whose roundings are independent, all alike, alike in groups, or nearly alike. The results
 * are f32, whose own rounding hides nothing. */
static const char *const rounded_cases[] = {
    "linear_backward {bf16,f16} M=2950 N=12 K=6 activation={gelu,sigmoid} dweight:f32 dbias:f32 "
    "{,x[mK],x:+1:*0.01,x:*30,x:common} {dy,dy[mN],dy:+1:*0.01}",
    "linear_{softmax,exp}_backward bf16 {M=2950 N=12,M=6 N=2950} K=6 lse dx:f32 dweight:f32 "
    "dbias:f32 {,x[mK],weight[nK],weight:common} {dy,dy[mn]}",
    "linear_softmax_backward bf16 M=2950 N=12 K=6 log lse dbias:f32 {,x:*0} {dy,dy[mn]}",
    "gated_mlp_backward bf16 M=2950 N=12 K=6 P=4 activation=silu dgate_weight:f32 dvalue_bias:f32 "
    "ddown_weight:f32 {,x[mK],x:+1:*0.01} {dy,dy[mP]}",
    "linear_cross_entropy {bf16,f16} {M=2950 N=3,M=6 N=2950} K=6 dx:f32 dweight:f32 dbias:f32 "
    "{,x[mK],x:+1:*0.01,weight[nK],x:*30 softcap=3} {reduction=sum,label_smoothing=0.1}",
    "attention bf16 M=6 N=2950 D=8 y:f32 {,q:*0,q:*0.01,q:*30 softcap=2} {v,v[BKnE],v:common}",
    "attention_backward bf16 {M=2950 N=6,M=6 N=2950} D=8 dq:f32 dk:f32 dv:f32 "
    "{,q[BHmD],q:*0,k:common} {dy,dy[BHmE]}",
};

void test_bounds(void) {
    for (int i = 0; i < COUNT(long_sums); i++) {
        start_group();
        const int64_t slices[] = {2949, 0, 1474};
        for (int j = 0; j < (options.quick ? 1 : COUNT(slices)); j++)
            if (start_variant("dropped term: %s", long_sums[i].description))
                drop_a_term(&long_sums[i], slices[j]);
    }
    /* These do not call the library, so one target is enough. */
    for (int i = 0; !target.cuda && target.general && i < COUNT(rounded_cases); i++)
        for_each_case("rounded", rounded_cases[i], emulate_at_two_scales);
}
