/* Each backward against finite differences of its own forward, in f64. This takes no derivative
 * from the reference, so a formula that is wrong in both is still caught. */
#include "suites.h"
#include "support/notation.h"

#define SHAPES " f64 A=2 B=3 M=3 N=5 K=4 scale=0.7"
#define GRADIENTS " dx dweight dbias"

static const char *const patterns[] = {
    "linear_backward" SHAPES GRADIENTS " {activation,final_activation}="
    "{identity,sigmoid,tanh,relu,silu,hardswish,gelu,gelu_tanh}",
    "linear_backward" SHAPES GRADIENTS " activation=silu final_activation=tanh d0[M1] dd0 dd1"
    " d0_combine={add,multiply} d1_combine={add,multiply} {,preactivation x[A1MK] weight[BNK]}",
    "linear_softmax_backward" SHAPES GRADIENTS " {,log} {y,lse} {dy,dlse,dy dlse} x[AMK]",
    "linear_exp_backward" SHAPES GRADIENTS " dlse {,y} {,lse_per_column} {,weight[ANK] lse[1]}",
    "softmax_backward f64 M=3 N=5 dx {,log} {y,lse} {dy,dlse,dy dlse}",
};

/* The step balances truncation, about STEP^2, against rounding, about 1e-16 / STEP. */
static const double STEP = 1e-6;
static const double TOLERANCE = 1e-7;

static double direction(int64_t index) { return uniform((uint64_t)index); }

/* The forward that has the same inputs, because random values depend on the role alone. */
static trial *open_forward(const char *description, const trial *backward) {
    char words[TEXT_SIZE] = "";
    char text[TEXT_SIZE] = "";
    append(words, "%s", strchr(description, ' ') + 1);
    append(text, "%s y", entry_points[backward->entry - 1].name);
    if (backward->entry != LINEAR_BACKWARD) append(text, " lse");
    for (role which = BIAS; which <= D1; which++)
        if (has(backward, which)) append(text, " %s", backward->operands[which].name);
    for (char *rest = words; rest;) {
        const char *word = strsep(&rest, " ");
        const bool names_gradient = word[0] == 'd' && word[1] != '0' && word[1] != '1';
        if (!names_gradient) append(text, " %s", word);
    }
    return open_trial(text);
}

/* sum(dy * y) + sum(dlse * lse), with one input moved along the direction. */
static double loss(const char *description, const trial *backward, role input, double distance) {
    trial *t = open_forward(description, backward);
    for (int64_t i = 0; i < element_count(&t->operands[input]); i++)
        set_element(t, input, i, input_element(t, input, i) + distance * direction(i));
    load_trial(t);
    call_trial(t);
    fetch_trial(t);
    double sum = 0;
    for (int64_t i = 0; has(backward, DY) && i < element_count(&t->operands[Y]); i++)
        sum += input_element(backward, DY, i) * result_element(t, Y, i);
    if (has(backward, DLSE) && !backward->operands[DLSE].output)
        for (int64_t i = 0; i < element_count(&t->operands[LSE]); i++)
            sum += input_element(backward, DLSE, i) * result_element(t, LSE, i);
    close_trial(t);
    return sum;
}

static void compare_with_differences(const char *description) {
    trial *t = open_trial(description);
    const bool ran = run_trial(t);
    for (role which = DLSE; ran && which < ROLES; which++) {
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
