/* What is wrong in a tensor's contents. The CPU refuses it. A GPU gives NaN in the rows concerned,
 * leaves the others right, and says what it found. */
#include "suites.h"
#include "support/expect.h"
#include "support/patterns.h"

/* Makes a call whose tensors have changed since it ran and was checked, and fetches them. Returns
 * whether there are results to look at. `words` are of the CPU's message. */
static bool call_with_bad_data(trial *t, ef_bad_data kind, const char *words) {
    char *word = target_allocate(sizeof kind);
    target_fill(word, 0, sizeof kind);
    upload_trial(t);
    target_wait("uploading");
    t->exec.bad_data = (ef_bad_data *)(void *)word;
    const ef_status status = invoke(t, &t->exec);
    t->exec.bad_data = NULL;
    fetch_trial(t);
    ef_bad_data found;
    target_copy(&found, word, sizeof found);
    target_release(word, sizeof kind);

    const bool runs = target.cuda || !kind;
    check(runs ? status == EF_OK : status == EF_INVALID_ARGUMENT && strstr(ef_last_error(), words),
          "status %d: %s", status, status ? ef_last_error() : "");
    check(found == (target.cuda ? kind : 0), "%s | bad_data is %d", t->query.kernels, found);
    for (role which = X; which < ROLES; which++) {
        const operand *tensor = &t->operands[which];
        const operand *writers[] = {runs && tensor->output ? tensor : NULL, NULL};
        if (tensor->present) check_untouched(tensor, writers, "bad data");
    }
    return runs;
}

/* Good data must raise no alarm. */
static void run_with_good_data(trial *t) {
    run_trial(t);
    call_with_bad_data(t, 0, "");
}

/* Of an output whose row-major elements from `first` up to `end` are concerned. */
static void expect_nan_only_in(const trial *t, role which, int64_t first, int64_t end) {
    if (!is_output(t, which)) return;
    for (int64_t i = 0; i < element_count(&t->operands[which]); i++)
        if (!check(!isnan(result_element(t, which, i)) == (i < first || i >= end),
                   "%s | %s[%" PRId64 "] is %g", t->query.kernels, t->operands[which].name, i,
                   result_element(t, which, i)))
            return;
}

/* The same for the last of the output's `rows`. */
static void expect_nan_in_last_row(const trial *t, role which, int64_t rows) {
    const int64_t count = is_output(t, which) ? element_count(&t->operands[which]) : 0;
    expect_nan_only_in(t, which, count - count / rows, count);
}

static void label_out_of_range(const char *description) {
    trial *t = open_trial(description);
    const double classes = (double)(option(t, "class_offset").given ? extent(t, 'V') : t->n);
    const double labels[] = {classes, -1, 0x1p32 + 1, -0x1p62};
    run_with_good_data(t);
    for (int i = 0; i < COUNT(labels); i++) {
        set_element(t, TARGET, t->m - 1, labels[i]);
        if (!call_with_bad_data(t, EF_BAD_LABEL, "target")) continue;
        expect_nan_in_last_row(t, LOSS, t->reduction == EF_REDUCE_NONE ? t->m : 1);
        /* A backward reads the saved gradient of the labels that its forward had. */
        if (!has(t, SAVED)) expect_nan_in_last_row(t, has(t, LOGITS) ? DLOGITS : DX, t->m);
    }
    close_trial(t);
}

/* An lse that says nothing of the logits, but is as large as one under a mask of -1e9. */
static void lse_without_its_remainder(const char *description) {
    trial *t = open_trial(description);
    const double limit = t->arithmetic == EF_F64 ? 0x1p26 : 0x1p12;
    const double large[] = {limit, -1e9}, harmless[] = {limit - 1, -INFINITY};
    const int64_t rows = element_count(&t->operands[LSE]);
    run_with_good_data(t);
    for (int i = 0; i < COUNT(large); i++) {
        set_element(t, LSE, rows - 1, harmless[i]);
        call_with_bad_data(t, 0, "");
        set_element(t, LSE, rows - 1, large[i]);
        if (!call_with_bad_data(t, EF_BAD_LSE, "remainder")) continue;
        const role by_rows[] = {Y, DX, DLOGITS, DQ};
        for (int j = 0; j < COUNT(by_rows); j++) expect_nan_in_last_row(t, by_rows[j], rows);
    }
    close_trial(t);
}

/* A part far below the other has no weight, however it was rounded. */
static void parts_without_their_remainders(const char *description) {
    trial *t = open_trial(description);
    const role part_lse = role_named(t, "part_lse");
    const int64_t rows = element_count(&t->operands[part_lse]) / 2;
    set_element(t, part_lse, rows - 1, -1e9);
    run_with_good_data(t);
    set_element(t, part_lse, 2 * rows - 1, -1e9);
    if (call_with_bad_data(t, EF_BAD_LSE, "remainder")) {
        expect_nan_in_last_row(t, Y, rows);
        expect_nan_in_last_row(t, LSE, rows);
        if (is_backward(t)) expect(t, role_named(t, "dpart_lse"), rows - 1, NAN, 0);
    }
    close_trial(t);
}

static const role by_queries[] = {Y, LSE, DQ}, by_keys[] = {DK, DV};

static void set_starts(trial *t, role which, const double starts[4]) {
    for (int i = 0; i < 4; i++) set_element(t, which, i, starts[i]);
}

static void starts_out_of_order(const char *description) {
    static const double good[] = {0, 40, 100, 150};
    static const double bad[][4] = {
        {0, 100, 40, 150}, {-1, 40, 100, 150}, {0, 40, 100, 151}, {INT32_MAX, 0, INT32_MIN, 149}};
    trial *t = open_trial(description);
    for (int i = 0; i < 2 * COUNT(bad); i++) {
        set_starts(t, QUERY_STARTS, good);
        set_starts(t, KEY_STARTS, good);
        if (i == 0) run_with_good_data(t);
        set_starts(t, i % 2 ? KEY_STARTS : QUERY_STARTS, bad[i / 2]);
        if (!call_with_bad_data(t, EF_BAD_SEQUENCE, "starts")) continue;
        for (int j = 0; j < COUNT(by_queries); j++) expect_nan_in_last_row(t, by_queries[j], 1);
        for (int j = 0; j < COUNT(by_keys); j++) expect_nan_in_last_row(t, by_keys[j], 1);
    }
    close_trial(t);
}

/* The last sequence has one head, and the last of so many equal shares of the rows. */
static void expect_nan_in_last_sequence(const trial *t, int64_t shares) {
    for (int j = 0; j < COUNT(by_queries); j++) expect_nan_in_last_row(t, by_queries[j], shares);
    for (int j = 0; j < COUNT(by_keys); j++) expect_nan_in_last_row(t, by_keys[j], shares);
    expect_nan_in_last_row(t, DSINKS, 1);
}

static void broken_promise(const char *description) {
    trial *t = open_trial(description);
    set_starts(t, QUERY_STARTS, (double[]){0, 50, 100, 150});
    set_starts(t, KEY_STARTS, (double[]){0, 50, 100, 150});
    run_with_good_data(t);
    set_starts(t, QUERY_STARTS, (double[]){0, 50, 75, 150});
    set_starts(t, KEY_STARTS, (double[]){0, 50, 75, 150});
    if (call_with_bad_data(t, EF_BAD_SEQUENCE, "max_")) expect_nan_in_last_sequence(t, 2);
    close_trial(t);
}

static void length_out_of_range(const char *description) {
    trial *t = open_trial(description);
    const double lengths[] = {-1, (double)t->n + 1, INT32_MAX};
    set_all(t, KEY_LENGTHS, (double)t->n);
    run_with_good_data(t);
    for (int i = 0; i < COUNT(lengths); i++) {
        set_element(t, KEY_LENGTHS, 2, lengths[i]);
        if (call_with_bad_data(t, EF_BAD_SEQUENCE, "key_lengths"))
            expect_nan_in_last_sequence(t, 3);
    }
    close_trial(t);
}

#define ON_LOGITS "cross_entropy dlogits,cross_entropy_backward dloss dlogits"
/* On a GPU the last token is written nowhere, and a block gives it NaN. */
static void position_out_of_range(const char *description) {
    trial *t = open_trial(description);
    const role positions = role_named(t, "positions");
    const int64_t tokens = element_count(&t->operands[positions]);
    const double bad[] = {(double)extent(t, 'N'), -1, 0x1p32, -0x1p62};
    const role cache = is_entry(t, "rope") ? Y : role_named(t, "key_cache");
    const int64_t row = (int64_t)input_element(t, positions, tokens - 1);
    const int64_t skipped =
        element_count(&t->operands[cache]) - (extent(t, 'N') - row) * extent(t, 'D');
    run_with_good_data(t);
    for (int i = 0; i < COUNT(bad); i++) {
        set_element(t, positions, tokens - 1, bad[i]);
        if (!call_with_bad_data(t, EF_BAD_POSITION, "positions")) continue;
        expect(t, cache, skipped, input_element(t, cache, skipped), 0);
        expect_nan_only_in(t, cache, 0, 0);
        if (cache != Y) expect_nan_in_last_row(t, Y, tokens);
    }
    close_trial(t);
}

static void negative_expert(const char *description) {
    trial *t = open_trial(description);
    const role indices = role_named(t, "indices"), dweights = role_named(t, "dweights");
    const int64_t pairs = element_count(&t->operands[indices]);
    const double bad[] = {-1, -0x1p32, -0x1p62};
    run_with_good_data(t);
    for (int i = 0; i < COUNT(bad); i++) {
        set_element(t, indices, pairs - 1, bad[i]);
        if (!call_with_bad_data(t, EF_BAD_EXPERT, "indices")) continue;
        expect_nan_in_last_row(t, is_backward(t) ? DX : Y, t->m);
        expect_nan_in_last_row(t, dweights, pairs);
    }
    close_trial(t);
}

static void index_out_of_range(const char *description) {
    trial *t = open_trial(description);
    const role indices = role_named(t, "indices");
    const double bad[] = {(double)extent(t, 'V'), -1, 0x1p32 + 1, -0x1p62};
    run_with_good_data(t);
    for (int i = 0; i < COUNT(bad); i++) {
        set_element(t, indices, t->m - 1, bad[i]);
        if (call_with_bad_data(t, EF_BAD_LABEL, "indices")) expect_nan_in_last_row(t, Y, t->m);
    }
    close_trial(t);
}

#define HEAD_PLANS                                                                                 \
    "linear_cross_entropy loss,linear_cross_entropy loss dx dweight,"                              \
    "linear_cross_entropy loss shrink dx dweight,linear_cross_entropy_backward dloss dx dweight,"  \
    "linear_cross_entropy_backward save dloss dx dweight"
#define ATTENTION_BOTH_WAYS "{attention lse,attention_backward dq dk dv}"

static const rule rules[] = {
    {"bad label", label_out_of_range,
     "{" HEAD_PLANS ",linear_cross_entropy lse V=60000 class_offset=7," ON_LOGITS
     "} bf16 M=2 N=50257 K=2 reduction=none class_weights"},
    {"bad label", label_out_of_range,
     "{" ON_LOGITS "} {bf16,f32,f64} M={2,700} N={21,1001} {,reduction=none}"},
    {"bad label", label_out_of_range,
     "{" ON_LOGITS "} bf16 M=2 N=1001 reduction=none {softcap=3,logits:shift}"},
    {"bare lse", lse_without_its_remainder,
     "{linear_exp,linear_exp_backward dy dx,linear_softmax_backward lse dy dx,"
     "linear_softmax_backward lse dlse dx,"
     "softmax lse_is_given y,softmax_backward lse dy dx,cross_entropy_backward dloss dlogits,"
     "linear_cross_entropy_backward dloss dx} {bf16,f32,f64} M={1,70} N={24,300} K=16"},
    {"bare lse", lse_without_its_remainder,
     "{linear_exp K=8 x[ABMK],softmax lse_is_given y x[ABMN]} bf16 A=2 B=3 M=5 N=40 lse:~5"},
    {"bare lse", lse_without_its_remainder,
     "attention_backward {bf16,f32,f64} B=2 H=3 M={1,70} N=100 D=16 dq dk dv"},
    {"bare lse", parts_without_their_remainders,
     "{merge_attention lse,merge_attention_backward dy dpart_y dpart_lse} {bf16,f64}"
     " P=2 B=2 H=3 M=5 E=8"},
    {"bad starts", starts_out_of_order,
     ATTENTION_BOTH_WAYS " {bf16,f32} S=4 H=2 M=150 N=150 D=64" PACKED
                         " {causal_offset=0,deterministic,max_queries=60 max_keys=60}"},
    {"broken promise", broken_promise,
     ATTENTION_BOTH_WAYS " {bf16,f32} S=4 M=150 N=150 D=64" PACKED " {max_queries,max_keys}=50"},
    {"bad index", index_out_of_range, "embedding {bf16,f64} V=9 M={1,70} N={21,1024}"},
    {"bad expert", negative_expert,
     "{experts,experts_backward trained} {bf16,f32} M={1,70} C=2 E=3 N=16 K=24 halves"},
    {"bad position", position_out_of_range,
     "{rope,attention_block K=24} {bf16,f32} B=2 H=2 M={1,5} N=12 D={64,6} positions {cos,}"},
    {"bad length", length_out_of_range,
     "{attention lse,attention_backward dq dk dv,attention_backward sinks dsinks} {bf16,f32}"
     " B=3 M={1,70} N={40,3000} D=64 key_lengths{,:i64}"},
};

void test_bad_data(void) { run_rules(rules, COUNT(rules)); }
