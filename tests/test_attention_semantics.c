/* Attention on inputs that are known to break kernels of its kind, and what no table can spell. */
#include "operators/attention/attention.h"
#include "suites.h"
#include "support/driver.h"
#include "support/expect.h"
#include "support/patterns.h"

/* Rows are counted over all batch entries and heads. */
static void set_rows(trial *t, role which, span rows, double value) {
    const int64_t size = t->operands[which].layout.shape[3];
    for (int64_t i = rows.first * size; i < rows.end * size; i++) set_element(t, which, i, value);
}

static void expect_rows(const trial *t, role which, span rows, double want, double tolerance) {
    const int64_t size = t->operands[which].layout.shape[3];
    for (int64_t i = rows.first * size; i < rows.end * size; i++)
        expect(t, which, i, want, tolerance);
}

/* `values` has one for each of the operand's elements, which the analyzer cannot know. */
static void set_list(trial *t, role which, const double *values) {
    for (int64_t i = 0; i < element_count(&t->operands[which]); i++)
        set_element(t, which, i, values[i]); // NOLINT(clang-analyzer-core.CallAndMessage)
}

/* ---- Values ---------------------------------------------------------------------------------- */

/* Most rows start with whole tiles in which nothing is visible. */
static void band_as_a_dense_mask(const char *description) {
    trial *t = open_trial(description);
    for (int64_t i = 0; i < t->m; i++)
        for (int64_t j = 0; j < t->n; j++) {
            const bool seen = j <= i && j > i - 10;
            if (has(t, MASK)) set_element(t, MASK, i * t->n + j, seen);
            if (has(t, BIAS)) set_element(t, BIAS, i * t->n + j, seen ? 0 : -INFINITY);
        }
    run_trial(t);
    close_trial(t);
}

/* Four equal scores: of 1e8, or of the lowest float if there is a bias. */
static void huge_equal_scores(const char *description) {
    trial *t = open_trial(description);
    set_all(t, Q, 0);
    set_all(t, K, 1e4);
    if (has(t, BIAS))
        set_all(t, BIAS, -formats[t->operands[BIAS].layout.dtype].largest);
    else
        set_element(t, Q, 0, 1e4);
    for (int j = 0; j < 4; j++) set_rows(t, V, (span){j, j + 1}, j + 1);
    if (is_backward(t)) set_all(t, DY, 1);
    run_trial(t);
    if (is_backward(t))
        expect_rows(t, DV, (span){0, 4}, 0.25, 1e-6);
    else
        expect_rows(t, Y, (span){0, 1}, 2.5, 1e-6);
    close_trial(t);
}

static void set_normal(trial *t, role which) {
    for (int64_t i = 0; i < element_count(&t->operands[which]); i++) {
        const uint64_t counter = scramble(which) + 2 * (uint64_t)i;
        const double radius = sqrt(-2 * log((1 - uniform(counter)) / 2));
        set_element(t, which, i, radius * cos(M_PI * uniform(counter + 1)));
    }
}

static void very_negative_equal_scores(const char *description) {
    trial *t = open_trial(description);
    set_all(t, Q, 4);
    set_all(t, K, -4);
    set_all(t, MASK, true);
    set_normal(t, V);
    set_normal(t, DY);
    run_trial(t);
    expect_rows(t, DQ, (span){0, t->m}, 0, 0.01);
    close_trial(t);
}

static void sum_beyond_f16(const char *description) {
    trial *t = open_trial(description);
    set_all(t, Q, 0);
    set_all(t, V, 2);
    run_trial(t);
    expect_rows(t, Y, (span){0, t->m}, 2, 0);
    close_trial(t);
}

static void keys_without_queries(const char *description) {
    trial *t = open_trial(description);
    set_list(t, QUERY_STARTS, (double[]){0, 0, 1208, 2048, 2048});
    set_list(t, KEY_STARTS, (double[]){0, 70, 100, 130, 200});
    run_trial(t);
    for (role which = DK; which <= DV; which++) {
        expect_rows(t, which, (span){0, 70}, 0, 0);
        expect_rows(t, which, (span){130, 200}, 0, 0);
    }
    close_trial(t);
}

static void zero_strides_on_single_elements(const char *description) {
    trial *t = open_trial(description);
    operand *bias = &t->operands[BIAS];
    for (int axis = 1; axis < 4; axis++) bias->layout.strides[axis] = bias->view.strides[axis] = 0;
    run_trial(t);
    close_trial(t);
}

/* Even the least normal weight on the masked values would show, yet their plain sum is finite. */
static void huge_mask_gives_exact_zeros(const char *description) {
    trial *t = open_trial(description);
    for (int64_t j = 0; j < t->n; j++) set_element(t, BIAS, j, j < 480 ? -1e30 : 0);
    set_rows(t, V, (span){0, 480}, is_backward(t) ? 1 : 1e35);
    run_trial(t);
    if (is_backward(t)) expect_rows(t, DV, (span){0, 480}, 0, 0);
    close_trial(t);
}

static void rows_that_are_not_finite(const char *description) {
    enum { ALL_MASKED, HAS_NAN, HAS_INFINITY, HAS_BOTH, NAN_QUERY, MASKED_NAN_QUERY, ORDINARY };
    trial *t = open_trial(description);
    set_all(t, MASK, true);
    for (int64_t j = 0; j < t->n; j++) {
        set_element(t, BIAS, ALL_MASKED * t->n + j, -INFINITY);
        set_element(t, BIAS, HAS_NAN * t->n + j, j == t->n / 2 ? NAN : -INFINITY);
        set_element(t, MASK, MASKED_NAN_QUERY * t->n + j, false);
    }
    set_element(t, BIAS, HAS_INFINITY * t->n + 1, INFINITY);
    set_element(t, BIAS, HAS_BOTH * t->n, NAN);
    set_element(t, BIAS, HAS_BOTH * t->n + t->n - 1, INFINITY);
    set_rows(t, Q, (span){NAN_QUERY, ORDINARY}, NAN);
    run_trial(t);
    const double lses[] = {-INFINITY, NAN, INFINITY, NAN, NAN, -INFINITY};
    for (int i = 0; i < COUNT(lses); i++) {
        expect(t, LSE, i, lses[i], 0);
        expect_rows(t, Y, (span){i, i + 1}, lses[i] == -INFINITY ? 0 : NAN, 0);
    }
    CHECK(isfinite(result_element(t, LSE, ORDINARY)));
    close_trial(t);
}

/* With neither a bias nor a mask, and long after the rows' maxima have settled. */
static void late_key_that_is_not_finite(const char *description) {
    const double values[] = {INFINITY, NAN};
    for (int i = 0; i < COUNT(values); i++) {
        trial *t = open_trial(description);
        set_all(t, Q, 1);
        set_rows(t, K, (span){t->n - 2, t->n - 1}, values[i]);
        run_trial(t);
        for (int64_t row = 0; row < t->m; row++) expect(t, LSE, row, values[i], 0);
        expect_rows(t, Y, (span){0, t->m}, NAN, 0);
        close_trial(t);
    }
}

static void merged_rows_that_are_not_finite(const char *description) {
    trial *t = open_trial(description);
    set_list(t, role_named(t, "part_lse"),
             (double[]){-INFINITY, NAN, INFINITY, 1e8, -INFINITY, -INFINITY, 0, 1e8});
    run_trial(t);
    const double lses[] = {-INFINITY, NAN, INFINITY, 1e8};
    for (int i = 0; i < COUNT(lses); i++) expect(t, LSE, i, lses[i], 1);
    expect(t, Y, 0, 0, 0);
    if (t->arithmetic == EF_F32) expect(t, LSE_REMAINDER, 3, M_LN2, 1e-6);
    close_trial(t);
}

/* With equal scores and an identity for v, y is the dropout mask. */
static void dropout_keeps_its_share(const char *description) {
    trial *t = open_trial(description);
    const int64_t count = element_count(&t->operands[Y]);
    const double kept = 1 - option(t, "dropout").value;
    set_all(t, Q, 0);
    for (int64_t i = 0; i < element_count(&t->operands[V]); i++)
        set_element(t, V, i, i / t->n % t->n == i % t->n);
    run_trial(t);
    /* Each element with itself, then with the others that one draw or one stream serves. */
    const int64_t distances[] = {0, 1, 8, 16, t->n, 8 * t->n, t->m * t->n, count / 2};
    for (int i = 0; i < COUNT(distances); i++) {
        const int64_t pairs = count - distances[i];
        double both = 0;
        for (int64_t j = 0; j < pairs; j++)
            both += result_element(t, Y, j) != 0 && result_element(t, Y, j + distances[i]) != 0;
        check(fabs(both / (double)pairs - (i ? kept * kept : kept)) < 3 / sqrt((double)pairs),
              "%.4f of the pairs %" PRId64 " apart are kept", both / (double)pairs, distances[i]);
    }
    close_trial(t);
}

/* ---- Layouts, repeatability and cost --------------------------------------------------------- */

/* `first` has W heads, of which it keeps H, and the two after it take the rest. */
static void share_heads(trial *t, role first) {
    operand *owner = &t->operands[first];
    int64_t start = owner->layout.shape[1] = owner->view.shape[1] = extent(t, 'H');
    for (operand *part = owner + 1; part <= owner + 2; part++, start += extent(t, 'K')) {
        destroy_operand(part);
        part->twin = owner;
        create_operand(part, false);
        part->layout.shape[1] = part->view.shape[1] = extent(t, 'K');
        part->origin += start * owner->layout.strides[1];
        part->view.data = (char *)owner->view.data +
                          (part->origin - owner->origin) * formats[part->view.dtype].size;
    }
}

static void one_packed_projection(const char *description) {
    trial *t = open_trial(description);
    share_heads(t, Q);
    if (is_backward(t)) share_heads(t, DQ);
    run_trial(t);
    close_trial(t);
}

static void bits_repeat(const char *description) {
    trial *model = open_trial(description);
    model->exec.threads = 1;
    const bool ran = run_trial(model);
    for (int threads = 2; ran && threads <= 7; threads += 5) {
        trial *t = open_trial(description);
        t->exec.threads = threads;
        load_trial(t);
        if (plan_trial(t) && call_trial(t)) check_same_bits(t, model);
        close_trial(t);
    }
    close_trial(model);
}

/* Tiles of keys that no query sees are never multiplied, so their NaN spoils nothing. */
static void hidden_tiles_are_skipped(const char *description) {
    trial *t = open_trial(description);
    for (role which = K; which <= V; which++) {
        set_rows(t, which, (span){0, 512}, NAN);
        set_rows(t, which, (span){t->n - 512, t->n}, NAN);
    }
    run_trial(t);
    close_trial(t);
}

static double workspace_at_length(trial *t, int64_t length) {
    for (role which = X; which < ROLES; which++) {
        if (!has(t, which)) continue;
        operand *tensor = &t->operands[which];
        for (int axis = 0; tensor->axes[axis]; axis++)
            if (strchr("MN", tensor->axes[axis])) tensor->view.shape[axis] = length;
        tensor->view = ef_dense(NULL, tensor->view.dtype, target.device, tensor->view.rank,
                                tensor->view.shape);
    }
    ef_exec exec = t->exec;
    t->query.size = sizeof t->query;
    exec.query = &t->query;
    check(invoke(t, &exec) == EF_OK, "%s", ef_last_error());
    return (double)t->query.workspace_size;
}

/* Beyond blocks of a bounded size, a token may cost a few copies of its vectors in f32. */
static void workspace_is_linear(const char *description) {
    trial *t = open_trial(description);
    const double per_token = 8.0 * sizeof(float) * (double)(extent(t, 'H') * extent(t, 'D'));
    const int64_t base = 1 << 17;
    const double at_base = workspace_at_length(t, base);
    const double growth = (workspace_at_length(t, 8 * base) - at_base) / (7.0 * (double)base);
    check(at_base <= 0x1p31 + per_token * (double)base && growth <= per_token,
          "%s | %.0f bytes for %" PRId64 " tokens, and %.0f for each further one", t->query.kernels,
          at_base, base, growth);
    close_trial(t);
}

/* ---- Lengths --------------------------------------------------------------------------------- */

/* Whole tiles for each head would take 64 times as much as an f32 dq. */
static void short_sequences_take_little_workspace(const char *description) {
    trial *t = open_trial(description);
    const int64_t dq_bytes = extent(t, 'B') * extent(t, 'H') * t->m * extent(t, 'D') * 4;
    if (plan_trial(t))
        check((int64_t)t->query.workspace_size <= 12 * dq_bytes, "%s | %zu bytes", t->query.kernels,
              t->query.workspace_size);
    close_trial(t);
}

static void bad_offsets_are_refused(const char *description) {
    const struct {
        role which;
        int64_t index;
        double value;
    } faults[] = {{QUERY_STARTS, 0, -1}, {QUERY_STARTS, 1, 7}, {QUERY_STARTS, 2, 9},
                  {KEY_STARTS, 0, -1},   {KEY_STARTS, 0, 4},   {KEY_STARTS, 2, INT32_MAX},
                  {KEY_LENGTHS, 0, -1},  {KEY_LENGTHS, 1, 4}};
    for (int i = 0; i < COUNT(faults); i++) {
        trial *t = open_trial(description);
        set_list(t, QUERY_STARTS, (double[]){0, 3, 6});
        set_list(t, KEY_STARTS, (double[]){0, 3, 6});
        set_all(t, KEY_LENGTHS, 0);
        set_element(t, faults[i].which, faults[i].index, faults[i].value);
        load_trial(t);
        const char *name = facts_of(t, faults[i].which)->name;
        check(invoke(t, &t->exec) == EF_INVALID_ARGUMENT && strstr(ef_last_error(), name),
              "%s[%" PRId64 "] = %.0f is not refused by name", name, faults[i].index,
              faults[i].value);
        fetch_trial(t);
        for (role which = X; which < ROLES; which++)
            if (has(t, which)) check_untouched(&t->operands[which], NULL, "a refused call");
        close_trial(t);
    }
}

/* A cache grows, and every step has new values and a new dropout mask. */
static void replay_with_growing_lengths(const char *description) {
    trial *t = open_trial(description);
    t->exec.stream = target.stream;
    plan_trial(t);
    begin_capture(target.stream);
    call_trial(t);
    void *executable = end_capture(target.stream);

    const double shares[] = {0, 0.001, 0.1, 0.13, 0.6, 1};
    for (int step = 0; step < COUNT(shares); step++) {
        for (role which = Q; which <= DY; which++)
            if (has(t, which) && (which <= V || which == DY))
                randomize(&t->operands[which], (uint64_t)(ROLES * (step + 1)) + which);
        const int64_t room = has(t, KEY_STARTS) ? t->n / 2 : t->n;
        const double length = ceil(shares[step] * (double)room);
        if (has(t, KEY_STARTS)) {
            set_list(t, QUERY_STARTS,
                     (double[]){0, ceil(shares[step] * (double)t->m), (double)t->m});
            set_list(t, KEY_STARTS, (double[]){0, length, (double)t->n});
        }
        set_list(t, KEY_LENGTHS, (double[]){length, ceil(length / 3)});
        if (has(t, DROPOUT_STATE)) set_element(t, DROPOUT_STATE, 1, step);
        load_trial(t);
        require(driver.launch_graph(executable, target.stream), "launching the graph");
        check_trial(t);
    }
    require(driver.destroy_executable(executable), "destroying the graph");
    close_trial(t);
}

/* The host cannot see how uneven the lengths are on a GPU, and need not be told on the CPU. */
static void one_long_sequence_among_many(const char *description) {
    trial *t = open_trial(description);
    const int64_t sequences = element_count(&t->operands[QUERY_STARTS]) - 1;
    for (int64_t i = 0, query = 0, key = 0; i <= sequences; i++) {
        set_element(t, QUERY_STARTS, i, (double)query);
        set_element(t, KEY_STARTS, i, (double)key);
        query += i == 17 ? 100 : i % 3;
        key += i == 17 ? 70 : i == 40 ? 60 : i % 4 / 2;
    }
    run_trial(t);
    close_trial(t);
}

static void count_loops(void *count, int64_t tasks, ef_task task, void *argument) {
    *(int64_t *)count += 1;
    for (int64_t i = 0; i < tasks; i++) task(argument, i);
}

/* One-token sequences are too small to be worth threads, unless each is taken for the whole batch.
 */
static void short_sequences_are_little_work(const char *description) {
    trial *t = open_trial(description);
    for (int64_t i = 0; i <= t->m; i++) {
        set_element(t, QUERY_STARTS, i, (double)i);
        set_element(t, KEY_STARTS, i, (double)i);
    }
    int64_t parallel_loops = 0;
    t->exec.parallel_for = count_loops;
    t->exec.parallel_context = &parallel_loops;
    t->exec.threads = 2;
    run_trial(t);
    check(parallel_loops < 20, "%" PRId64 " parallel loops", parallel_loops);
    close_trial(t);
}

static void test_lengths_on_the_cpu(void) {
    for_each_direction("bad offsets", "S=3 M=8 N=8 D=4 key_lengths{,:i64}" PACKED,
                       bad_offsets_are_refused);
    for_each_direction("no maxima", "f64 S=401 M=400 N=400 D=8" PACKED,
                       short_sequences_are_little_work);
}

static void test_lengths_on_cuda(void) {
    for_each_direction("graph",
                       "{bf16,f32} H=4 G=2 D=64 key_lengths bottom_right window=200 sample=5"
                       " {B=2 M=1 N=3000,B=2 M=70 N=600 dropout=0.2 own_workspace,"
                       "S=3 M=200 N=700" PACKED "}",
                       replay_with_growing_lengths);
    if (!options.quick)
        for_each_direction(
            "long", "bf16 M=131072 N=131072 D=64 causal_offset=0 chained sample=4096", run_case);
}

void test_attention_semantics(void) {
    for_each_direction("band", "{bf16,f32} M=600 N=600 D=8 {mask,bias}", band_as_a_dense_mask);
    for_each_direction("huge scores",
                       "{bf16,f16,f32} N=4 D={8,1} scale=1 {,bias:f32,bias:bf16}"
                       " lse_remainder chained",
                       huge_equal_scores);
    for_each_case("negative scores", "attention_backward bf16 M=192 N=192 D=64 mask dq chained",
                  very_negative_equal_scores);
    for_each_case("long sum", "attention f16 N=65536 D=8", sum_beyond_f16);
    for_each_case("no queries",
                  "attention_backward {bf16,f32} S=5 M=2048 N=200 D=8 dq dk dv" PACKED,
                  keys_without_queries);
    for_each_direction("uneven",
                       "{bf16,f32,f64} S=101 H=2 M=200 N=190 D=8" PACKED
                       " {,bottom_right window=9,bias[MN] dbias sinks dsinks,dropout=0.2 shrink}",
                       one_long_sequence_among_many);
    for_each_direction("bias strides", "{bf16,f32} B=2 H=16 M=5 N=43 D=8 bias[BH1N]", run_case);
    for_each_direction("bias strides", "{bf16,f32} B=8 H=8 M=5 N=9 D=8 bias[BH11]",
                       zero_strides_on_single_elements);
    for_each_direction("huge mask", "{bf16,f32} M=20 N=512 D=8 bias[N]",
                       huge_mask_gives_exact_zeros);
    for_each_case("not finite", "attention {bf16,f16,f32,f64} M=9 N={300,3,5000} D=8 bias mask lse",
                  rows_that_are_not_finite);
    for_each_case("not finite", "attention {bf16,f16} M={640,1} N=500 D={8,72} lse",
                  late_key_that_is_not_finite);
    for_each_case("not finite",
                  "merge_attention {bf16,f64} P=2 M=4 E=8 part_lse_remainder:*0 lse lse_remainder",
                  merged_rows_that_are_not_finite);
    for_each_case("dropout", "attention {bf16,f32} B=2 H=2 M=100 N=128 D=128 dropout={0.1,0.5}",
                  dropout_keeps_its_share);
    for_each_direction("projection",
                       "{bf16,f32} B=2 H=4 {W=12,G=2 W=8} M=70 N=70 D=32"
                       " q[BWMD]:tokens dq:tokens causal_offset=0",
                       one_packed_projection);
    for_each_direction(
        "same bits",
        "{bf16,f32} deterministic sample=9 {M=300 N=700 D=64,M=1000 N=1000 D=8 causal_offset=0,"
        "B=2 H=4 G=4 M=150 N=300 D=16 bias[MN] dbias sinks dsinks,M=1 N=5000 D=16,"
        "B=2 H=4 G=2 M=70 N=260 D={256,264} bias[MN] dbias,S=5 H=2 M=400 N=400 D=8 "
        "causal_offset=0" PACKED "}",
        bits_repeat);
    if (!target.general)
        for_each_direction("skipped",
                           "{bf16,f16} M={150,1} N=2304 D=16 causal_offset=1100 window=40",
                           hidden_tiles_are_skipped);
    for_each_direction("workspace",
                       "{bf16,f32} H=4 G=2 M=2 N=2 D=128 {causal_offset=0,deterministic,"
                       "deterministic bias[H1N] dbias sinks dsinks dropout=0.1,S=9" PACKED "}",
                       workspace_is_linear);
    if (target.cuda && !target.general)
        for_each_case("workspace", "attention_backward bf16 B=300 H=4 M=8 N=8 D=16 dq dk dv",
                      short_sequences_take_little_workspace);
    if (target.cuda)
        test_lengths_on_cuda();
    else
        test_lengths_on_the_cpu();
}
