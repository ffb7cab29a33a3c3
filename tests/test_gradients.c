/* Each backward against finite differences of its own forward, in f64. This takes no derivative
 * from the reference, so a formula that is wrong in both is still caught. */
#include "suites.h"
#include "support/family.h"

/* The step balances truncation, about STEP^2, against rounding, about 1e-16 / STEP. */
static const double STEP = 1e-6;
static const double TOLERANCE = 1e-7;

static double direction(int64_t index) { return uniform((uint64_t)index); }

static bool is_upstream(const trial *t, role which) {
    return has(t, which) && facts_of(t, which)->kind == UPSTREAM;
}

static bool names_a_derivative(const trial *t, const char *word) {
    char name[TEXT_SIZE] = "";
    append(name, "%.*s", (int)strcspn(word, "[:"), word);
    const role which = role_named(t, name);
    return which != ROLES && facts_of(t, which)->kind != PLAIN;
}

/* The forward that has the same inputs, because random values depend on the role alone. */
static trial *open_forward(const char *description, const trial *backward) {
    char words[TEXT_SIZE] = "";
    char text[TEXT_SIZE] = "";
    append(words, "%s", strchr(description, ' ') + 1);
    append(text, "%.*s", (int)(strstr(description, "_backward") - description), description);
    for (role which = X; which < ROLES; which++) {
        const role_facts *facts = facts_of(backward, which);
        if (has(backward, which) && facts->kind != PLAIN)
            append(text, " %s", facts_of(backward, facts->of)->name);
    }
    for (char *rest = words; rest;) {
        const char *word = strsep(&rest, " ");
        if (!names_a_derivative(backward, word)) append(text, " %s", word);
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
    for (role which = X; which < ROLES; which++) {
        if (!is_upstream(backward, which)) continue;
        for (int64_t i = 0; i < element_count(&backward->operands[which]); i++)
            sum += input_element(backward, which, i) * result_element(t, facts_of(t, which)->of, i);
    }
    close_trial(t);
    return sum;
}

static void compare_with_differences(const char *description) {
    trial *t = open_trial(description);
    const bool ran = run_trial(t);
    for (role which = X; ran && which < ROLES; which++) {
        const operand *gradient = &t->operands[which];
        if (!gradient->present || !is_gradient(t, which)) continue;
        double slope = 0;
        double size = 1;
        for (int64_t i = 0; i < element_count(gradient); i++) {
            slope += result_element(t, which, i) * direction(i);
            size += fabs(result_element(t, which, i));
        }
        const double ahead = loss(description, t, facts_of(t, which)->of, STEP);
        const double behind = loss(description, t, facts_of(t, which)->of, -STEP);
        const double difference = (ahead - behind) / (2 * STEP);
        check(fabs(slope - difference) <= TOLERANCE * size,
              "%s gives a slope of %.12g, and differences %.12g", gradient->name, slope,
              difference);
    }
    close_trial(t);
}

void test_gradients(void) {
    for (int i = 0; families[i]; i++)
        for_each_listed("differences", families[i]->cases->gradients, compare_with_differences);
}
