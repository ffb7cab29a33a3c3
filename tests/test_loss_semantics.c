/* The rules for labels and means, and inputs known to break fused losses, under every plan. */
#include "suites.h"
#include "support/driver.h"
#include "support/expect.h"

#define ON_LOGITS "cross_entropy dlogits,cross_entropy_backward dloss dlogits"
#define LINEAR_PLANS                                                                               \
    "linear_cross_entropy loss dx dweight dbias,"                                                  \
    "linear_cross_entropy loss shrink dx dweight dbias,"                                           \
    "linear_cross_entropy_backward save dloss dx dweight dbias,"                                   \
    "linear_cross_entropy_backward dloss dx dweight dbias,"                                        \
    "linear_cross_entropy_backward shrink dloss dx dweight dbias"
#define EVERY_PLAN "{" LINEAR_PLANS "," ON_LOGITS "}"

/* The tensor that holds the logits of a case whose product, if any, is zero; and its gradient. */
static role logits(const trial *t) { return has(t, LOGITS) ? LOGITS : BIAS; }
static role dlogits(const trial *t) { return has(t, LOGITS) ? DLOGITS : DBIAS; }

static void zero_the_product(trial *t) {
    if (has(t, X)) set_all(t, X, 0);
}

static void expect_all(const trial *t, role which, double want, double tolerance) {
    for (int64_t i = 0; has(t, which) && i < element_count(&t->operands[which]); i++)
        expect(t, which, i, want, tolerance);
}

static void label_on_the_only_finite_logit(const char *description) {
    trial *t = open_trial(description);
    const int64_t places[] = {0, t->n / 2 + 1, t->n - 1};
    zero_the_product(t);
    for (int i = 0; i < COUNT(places); i++) {
        set_all(t, logits(t), -INFINITY);
        set_element(t, logits(t), places[i], 5);
        set_all(t, TARGET, (double)places[i]);
        run_trial(t);
        expect_all(t, LOSS, 0, 1e-6);
        expect(t, dlogits(t), places[i], 0, 1e-6);
        expect(t, dlogits(t), places[(i + 1) % 3], 0, 0);
    }
    close_trial(t);
}

/* exp(z - z[label]) would overflow, and exp(z[label] - maximum) underflows. */
static void label_far_below_the_rest(const char *description) {
    trial *t = open_trial(description);
    zero_the_product(t);
    set_all(t, logits(t), 0);
    set_element(t, logits(t), 3, -512);
    set_all(t, TARGET, 3);
    if (has(t, DLOSS)) set_all(t, DLOSS, 1);
    run_trial(t);
    expect_all(t, LOSS, 512 + log((double)t->n - 1), 1e-3);
    expect(t, dlogits(t), 3, -1, 0.01);
    close_trial(t);
}

/* The oracle's bound grows with the cap, and would pass anything here. */
static void huge_cap_changes_nothing(const char *description) {
    trial *t = open_trial(description);
    const double sum = exp(2) + (double)t->n - 1;
    zero_the_product(t);
    set_all(t, logits(t), 0);
    set_element(t, logits(t), 3, 2);
    set_all(t, TARGET, 3);
    if (has(t, DLOSS)) set_all(t, DLOSS, 1);
    run_trial(t);
    expect_all(t, LOSS, log(sum) - 2, 1e-5);
    expect(t, dlogits(t), 3, exp(2) / sum - 1, 0.005);
    close_trial(t);
}

/* Equal terms all round a sum the same way, and so does each step of a slowly rising maximum. */
static void long_rows_do_not_drift(const char *description) {
    trial *t = open_trial(description);
    const int64_t count = element_count(&t->operands[logits(t)]);
    zero_the_product(t);
    for (int rises = 0; rises < 2; rises++) {
        for (int64_t i = 0; i < count; i++)
            set_element(t, logits(t), i, rises ? (double)i / (double)count : i < t->m ? 1.3 : 0.3);
        run_trial(t);
        const double terms = (double)t->n;
        expect_all(t, LSE, rises ? log(terms * expm1(1)) : 0.3 + log(terms), 5e-6);
    }
    close_trial(t);
}

static void ignored_tokens_are_skipped_whole(const char *description) {
    trial *t = open_trial(description);
    const role input = has(t, LOGITS) ? LOGITS : X;
    const int64_t width = element_count(&t->operands[input]) / t->m;
    set_element(t, TARGET, 2, -100);
    for (int64_t j = 0; j < width; j++) set_element(t, input, 2 * width + j, NAN);
    if (has(t, DLOSS)) set_element(t, DLOSS, 2, NAN);
    load_trial(t);
    /* The oracle's products would spread the NaN, so it sees zeros there from here on. */
    if (plan_trial(t) && call_trial(t)) {
        for (int64_t j = 0; j < width; j++) set_element(t, input, 2 * width + j, 0);
        target_wait(t->query.kernels);
        upload(&t->operands[input]);
        check_trial(t);
        expect(t, has(t, LOGITS) ? DLOGITS : DX, 2 * width, 0, 0);
        if (has(t, LOSS)) expect(t, LOSS, 2, 0, 0);
    }
    close_trial(t);
}

static void mean_of_nothing_is_zero(const char *description) {
    trial *t = open_trial(description);
    run_trial(t);
    const role results[] = {LOSS, DLOGITS, DX, DWEIGHT, DBIAS};
    for (int i = 0; i < COUNT(results); i++) expect_all(t, results[i], 0, 0);
    close_trial(t);
}

static void weights_of_tokens_apply_inside_sums(const char *description) {
    const double weights[] = {0, 1, 2, 0.5, -1, 0, 3, 1};
    trial *t = open_trial(description);
    set_all(t, X, 1);
    set_all(t, BIAS, 0);
    for (int i = 0; i < COUNT(weights); i++) {
        set_element(t, DLOSS, i, weights[i]);
        set_element(t, TARGET, i, i);
    }
    run_trial(t);
    for (int i = 0; i < COUNT(weights); i++) {
        expect(t, DBIAS, i, 6.5 / (double)t->n - weights[i], 0.03);
        expect(t, DWEIGHT, i * t->k, 6.5 / (double)t->n - weights[i], 0.03);
    }
    close_trial(t);
}

/* Each token adds 1 to the gradient of the class that is certain and wrong. */
static void sums_of_1024_ones(const char *description) {
    trial *t = open_trial(description);
    set_all(t, X, 1);
    set_all(t, BIAS, -100);
    set_element(t, BIAS, 0, 0);
    set_all(t, TARGET, 1);
    if (has(t, DLOSS)) set_all(t, DLOSS, 1);
    run_trial(t);
    expect(t, DWEIGHT, 0, 1024, 0);
    expect(t, DBIAS, 1, -1024, 0);
    close_trial(t);
}

/* As one of 8,192 tokens under a mean: 2^-17 / 8192 is 0 in f16 unless the upstream comes first. */
static void scaled_upstream_survives_f16(const char *description) {
    trial *t = open_trial(description);
    zero_the_product(t);
    set_all(t, logits(t), 0);
    set_all(t, DLOSS, 65536);
    set_all(t, DIVISOR, 8192);
    run_trial(t);
    expect(t, dlogits(t), 77, 0x1p-14, 0x1p-20);
    close_trial(t);
}

static void first_of_equal_scores_is_predicted(const char *description) {
    trial *t = open_trial(description);
    const int64_t ties[] = {t->n - 1, t->n / 2 + 1, t->n / 2, 5};
    zero_the_product(t);
    for (int i = 0; i < COUNT(ties); i++) {
        set_element(t, BIAS, ties[i], 2);
        run_trial(t);
        expect_all(t, PREDICTION, (double)ties[i], 0);
    }
    close_trial(t);
}

/* Only queried. The logits would take 32 GiB, and the gradient of the weight 1 GiB. */
static void memory_is_bounded(const char *description) {
    trial *t = open_trial(description);
    for (role which = X; which < ROLES; which++) {
        ef_tensor *view = &t->operands[which].view;
        int64_t shape[EF_MAX_RANK] = {0};
        for (int axis = 0; axis < view->rank; axis++)
            shape[axis] = t->operands[which].axes[axis] == 'K' ? 2048 : 131072;
        if (has(t, which)) *view = ef_dense(NULL, view->dtype, view->device, view->rank, shape);
    }
    ef_query query = {.size = sizeof query};
    t->exec.query = &query;
    const size_t limit = t->exec.max_workspace ? t->exec.max_workspace : (size_t)6 << 30U;
    if (check(invoke(t, &t->exec) == EF_OK, "%s", ef_last_error()))
        check(query.workspace_size + query.saved_size <= limit, "%zu bytes, and %zu saved",
              query.workspace_size, query.saved_size);
    close_trial(t);
}

static void ignore_the_first(trial *t, int64_t count) {
    for (int64_t i = 0; i < t->m; i++) set_element(t, TARGET, i, i < count ? -100 : (double)i);
}

/* Captured with 2 of 8 labels ignored and replayed with 5, a mean of equal losses stays the same.
 */
static void replayed_mean_counts_again(const char *description) {
    trial *t = open_trial(description);
    t->exec.stream = target.stream;
    zero_the_product(t);
    set_all(t, logits(t), 0);
    ignore_the_first(t, 2);
    load_trial(t);
    plan_trial(t);

    begin_capture(target.stream);
    call_trial(t);
    void *graph = end_capture(target.stream);

    ignore_the_first(t, 5);
    load_trial(t);
    require(driver.launch_graph(graph, target.stream), "launching the graph");
    check_trial(t);
    expect_all(t, LOSS, log((double)t->n), 1e-5);
    require(driver.destroy_executable(graph), "destroying the graph");
    close_trial(t);
}

static const rule rules[] = {
    {"one finite logit", label_on_the_only_finite_logit, EVERY_PLAN " {bf16,f32} N=100000 K=2"},
    {"unlikely label", label_far_below_the_rest, EVERY_PLAN " {bf16,f16,f32} N=600 K=8"},
    {"ignored NaN", ignored_tokens_are_skipped_whole,
     EVERY_PLAN " {bf16,f32} M=9 N=300 K=16 ignore_index=-100 reduction=none dloss"},
    {"ignored NaN", ignored_tokens_are_skipped_whole,
     "{" ON_LOGITS
     "} {bf16,f32} M=9 N={21,1001,5000,40001} ignore_index=-100 reduction=none dloss"},
    {"mean of nothing", mean_of_nothing_is_zero,
     EVERY_PLAN " {bf16,f32} N=300 K=16 {M=9 ignore_index=-100 ignored=1,M=0}"},
    {"huge cap", huge_cap_changes_nothing, EVERY_PLAN " {bf16,f32} N=300 K=8 softcap=1e18"},
    {"token weights", weights_of_tokens_apply_inside_sums,
     "{" LINEAR_PLANS "} {bf16,f32} M=8 N=300 K=8 weight:*0 reduction=none dloss"},
    {"1024 ones", sums_of_1024_ones,
     "{" LINEAR_PLANS "} bf16 M=1024 N=40 K=8 weight:*0 reduction=sum"},
    {"scaled upstream", scaled_upstream_survives_f16, EVERY_PLAN " f16 N=131072 K=2 dloss divisor"},
    {"ties", first_of_equal_scores_is_predicted,
     "linear_cross_entropy {bf16,f32} M=3 N={40,5000} K=8 bias prediction"},
    {"bounded memory", memory_is_bounded,
     "{linear_cross_entropy loss save lse,linear_cross_entropy loss "
     "dx,linear_cross_entropy_backward dloss dx}"
     " bf16 {,max_workspace=200000000}"},
    {"bounded memory", memory_is_bounded,
     "{linear_cross_entropy loss,linear_cross_entropy_backward dloss} bf16 dx dweight "
     "{,max_workspace=536870912}"},
};

void test_loss_semantics(void) {
    run_rules(rules, COUNT(rules));
    if (!target.cuda && !target.general && !options.quick)
        for_each_case("long rows",
                      "{cross_entropy M=4 N=1000000 logits[NM] axis=0,cross_entropy N=4000000,"
                      "linear_cross_entropy N=4000000 K=1 bias entropy} f32 lse",
                      long_rows_do_not_drift);
    if (target.cuda)
        for_each_case("graph: labels", EVERY_PLAN " {bf16,f32} M=8 N=300 K=16 ignore_index=-100",
                      replayed_mean_counts_again);
}
