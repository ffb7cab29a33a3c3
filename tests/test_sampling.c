/* That ef_linear_sample draws from the softmax. Its family checks each draw against the header's
 * formula, and these check the formula. The state is fixed, so they repeat. */
#include "suites.h"
#include "support/expect.h"

enum { BINS = 8 };

/* Pearson's statistic for 7 degrees of freedom leaves this range once in about 5,000 times. */
static void expect_counts(const trial *t, const int64_t *counts, const double *weights) {
    double draws = 0, total = 0, statistic = 0;
    for (int bin = 0; bin < BINS; bin++) draws += (double)counts[bin], total += weights[bin];
    for (int bin = 0; bin < BINS; bin++) {
        const double expected = draws * weights[bin] / total;
        statistic += pow((double)counts[bin] - expected, 2) / expected;
    }
    check(statistic > 0.3 && statistic < 30, "%s | chi-squared is %g", t->query.kernels, statistic);
}

/* Each bin is a range of classes, with one logit. The odd classes are ruled out, unless there is
 * just one in each bin. */
static void weigh_bins(trial *t, double *weights) {
    for (int64_t j = 0; j < t->n; j++) {
        const int64_t bin = j * BINS / t->n;
        const double logit = t->n > BINS && j % 2 ? -INFINITY : 0.25 * (double)bin;
        set_element(t, BIAS, j, logit);
        weights[bin] += exp(logit / option(t, "temperature").value);
    }
}

static void count_draws(const trial *t, int64_t *counts) {
    for (int64_t i = 0; i < t->m; i++) {
        const int64_t drawn = (int64_t)result_element(t, PREDICTION, i);
        if (CHECK(drawn >= 0 && drawn < t->n && isfinite(input_element(t, BIAS, drawn))))
            counts[drawn * BINS / t->n]++;
    }
}

/* Over the rows of a call, and over calls that advance the state. */
static void draws_follow_the_softmax(const char *description) {
    enum { DRAWS = 4000 };
    trial *t = open_trial(description);
    double weights[BINS] = {0};
    int64_t counts[BINS] = {0};
    weigh_bins(t, weights);
    load_trial(t);
    if (plan_trial(t)) {
        for (int64_t drawn = 0; drawn < DRAWS && call_trial(t); drawn += t->m) {
            fetch_trial(t);
            count_draws(t, counts);
        }
        expect_counts(t, counts, weights);
    }
    close_trial(t);
}

static void bad_scores_give_no_class(const char *description) {
    const double bad[] = {NAN, -NAN, INFINITY};
    trial *t = open_trial(description);
    for (int64_t i = 0; i < COUNT(bad); i++) set_element(t, X, i * t->k, bad[i]);
    if (run_trial(t))
        for (int64_t i = 0; i < t->m; i++)
            CHECK((result_element(t, PREDICTION, i) == -1) == (i < COUNT(bad)));
    close_trial(t);
}

static void one_bad_score_is_enough(const char *description) {
    trial *t = open_trial(description);
    for (int64_t j = 0; j < t->n; j += 37) {
        set_element(t, BIAS, j, j % 2 ? NAN : INFINITY);
        if (run_trial(t)) expect(t, PREDICTION, 0, -1, 0);
        set_element(t, BIAS, j, 0);
    }
    close_trial(t);
}

static const rule rules[] = {
    {"distribution", draws_follow_the_softmax,
     "linear_sample bf16 K=8 x:*0 bias state next_state:@state"
     " {M=4000 N=8 temperature=0.5,M=20 N=400 temperature=2}"},
    {"bad score", one_bad_score_is_enough, "linear_sample {bf16,f32} N=300 K=8 bias {,state}"},
    {"bad scores", bad_scores_give_no_class, "linear_sample {bf16,f32} M=5 N=3000 K=8 {,state}"},
};

void test_sampling(void) { run_rules(rules, COUNT(rules)); }
