/* Each backward against finite differences of its own forward, in f64. This takes no derivative
 * from the reference, so a formula that is wrong in both is still caught. */
#include "suites.h"
#include "support/notation.h"

#define SHAPES " f64 A=2 B=3 M=3 N=5 K=4 scale=0.7"
#define LOSS_OPTIONS                                                                               \
    " {,reduction=none} {,ignore_index=2 class_weights label_smoothing=0.1 z_loss=0.01 softcap=3 " \
    "temperature=0.7}"
#define GRADIENTS " dx dweight dbias"

static const char *const patterns[] = {
    "linear_backward" SHAPES GRADIENTS " {activation,final_activation}="
    "{identity,sigmoid,tanh,relu,silu,hardswish,gelu,gelu_tanh}",
    "linear_backward" SHAPES GRADIENTS " activation=silu final_activation=tanh d0[M1] dd0 dd1"
    " d0_combine={add,multiply} d1_combine={add,multiply} {,preactivation x[A1MK] weight[BNK]}",
    "linear_softmax_backward" SHAPES GRADIENTS
    " {,log} {y dy,y dy dlse,lse dy,lse dlse,lse dy dlse} x[AMK]",
    "linear_exp_backward" SHAPES GRADIENTS
    " dgiven_lse {,y} {,lse_per_column} {,weight[ANK] lse[1]}",
    "softmax_backward f64 M=3 N=5 dx {,log} {y,lse} {dy,dlse,dy dlse}",
    "softmax_backward" SHAPES
    " x[AMN] axis={1,2} bias[N] {,mask zero_masked_rows} {y,lse} dy dx dbias",
    "softmax_backward" SHAPES " axis=0 lse_is_given {,log} dy dx dbias dgiven_lse",
    "glu_backward f64 M=3 N=5 {,gate[N]} dvalue dgate "
    "activation={sigmoid,silu,gelu,gelu_tanh,relu}",
    "{linear_glu_backward,gated_mlp_backward ddown_weight ddown_bias} f64 M=3 N=5 K=4 P=2 {,gate "
    "value}"
    " activation=silu dx dgate_weight dvalue_weight dgate_bias dvalue_bias",
    "cross_entropy_backward f64 M=6 N=5 dlogits {dloss,dlse}" LOSS_OPTIONS,
    "linear_cross_entropy_backward f64 M=6 N=5 K=4 {dloss,dloss save,dlse,dentropy}" GRADIENTS
        LOSS_OPTIONS,
    "attention_backward f64 B=2 H=4 G=2 M=5 N=7 D=3 value_size=2 dq dk dv {dy,dy dlse} "
    "{,softcap=1.5 dbias bias[HMN],"
    "mask sinks dsinks,key_lengths bottom_right window=3 sinks,dropout=0.4 scale=-0.7}",
    "merge_attention_backward f64 P=3 H=2 M=3 E=4 dpart_y dpart_lse {dy,dlse,dy dlse "
    "part_lse_remainder}",
};

/* The step balances truncation, about STEP^2, against rounding, about 1e-16 / STEP. */
static const double STEP = 1e-6;
static const double TOLERANCE = 1e-7;

static double direction(int64_t index) { return uniform((uint64_t)index); }

/* Each upstream gradient, and the output of the forward that it belongs to. */
static const role upstreams[][2] = {{DY, Y}, {DLSE, LSE}, {DLOSS, LOSS}, {DENTROPY, ENTROPY}};

static bool is_upstream(const trial *t, role which) {
    return has(t, which) && !is_output(t, which);
}

/* The forward that has the same inputs, because random values depend on the role alone. */
static trial *open_forward(const char *description, const trial *backward) {
    char words[TEXT_SIZE] = "";
    char text[TEXT_SIZE] = "";
    append(words, "%s", strchr(description, ' ') + 1);
    append(text, "%s", entry_points[backward->entry - 1].name);
    for (int i = 0; i < COUNT(upstreams); i++)
        if (is_upstream(backward, upstreams[i][0]))
            append(text, " %s", roles[upstreams[i][1]].name);
    for (role which = DX; which < ROLES; which++)
        if (has(backward, which)) append(text, " %s", roles[roles[which].input].name);
    for (char *rest = words; rest;) {
        const char *word = strsep(&rest, " ");
        const bool names_gradient = word[0] == 'd' && !strpbrk(word, "01=");
        if (!names_gradient) append(text, " %s", word);
    }
    return open_trial(text);
}

/* The outputs times their upstream gradients, with one input moved along the direction. */
static double loss(const char *description, const trial *backward, role input, double distance) {
    trial *t = open_forward(description, backward);
    for (int64_t i = 0; i < element_count(&t->operands[input]); i++)
        set_element(t, input, i, input_element(t, input, i) + distance * direction(i));
    load_trial(t);
    call_trial(t);
    fetch_trial(t);
    double sum = 0;
    for (int pair = 0; pair < COUNT(upstreams); pair++) {
        const role upstream = upstreams[pair][0];
        for (int64_t i = 0;
             is_upstream(backward, upstream) && i < element_count(&backward->operands[upstream]);
             i++)
            sum += input_element(backward, upstream, i) * result_element(t, upstreams[pair][1], i);
    }
    close_trial(t);
    return sum;
}

static void compare_with_differences(const char *description) {
    trial *t = open_trial(description);
    const bool ran = run_trial(t);
    for (role which = DX; ran && which < ROLES; which++) {
        const operand *gradient = &t->operands[which];
        if (!gradient->present || !gradient->output) continue;
        double slope = 0;
        double size = 1;
        for (int64_t i = 0; i < element_count(gradient); i++) {
            slope += result_element(t, which, i) * direction(i);
            size += fabs(result_element(t, which, i));
        }
        const double ahead = loss(description, t, roles[which].input, STEP);
        const double behind = loss(description, t, roles[which].input, -STEP);
        const double difference = (ahead - behind) / (2 * STEP);
        check(fabs(slope - difference) <= TOLERANCE * size,
              "%s gives a slope of %.12g, and differences %.12g", gradient->name, slope,
              difference);
    }
    close_trial(t);
}

void test_gradients(void) {
    for (int i = 0; i < COUNT(patterns); i++)
        for_each_case("differences", patterns[i], compare_with_differences);
}
