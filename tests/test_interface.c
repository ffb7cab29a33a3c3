/* What the header promises beyond results: struct sizes, queries, messages and repeatability. */
#include <pthread.h>

#include "suites.h"
#include "support/notation.h"

static const char plain_calls[] =
    "{linear,linear_backward dx,linear_softmax y,linear_softmax_backward y dy dx,linear_exp,"
    "linear_exp_backward dx,softmax y,softmax_backward y dy dx} M=4 N=6 K=8";

static void call_and_check(trial *t, const arguments *args, const ef_exec *exec) {
    load_trial(t);
    if (check(call_entry_point(t, args, exec) == EF_OK, "%s", ef_last_error())) check_trial(t);
}

/* An earlier caller's struct ends sooner, and whatever follows it in memory must be ignored. */
static void other_versions_of_structs(const char *description) {
    trial *t = open_trial(description);
    arguments args;
    fill_arguments(t, &args);
    call_and_check(t, &args, NULL);

    const size_t size = args.size;
    struct {
        ef_exec known;
        int64_t unknown;
    } later = {{.size = sizeof later}, 0};
    args.size = size + 64;
    call_and_check(t, &args, &later.known);

    args.size = size - 8;
    memset(args.bytes + args.size, POISON, sizeof args - args.size);
    memset(&later, POISON, sizeof later);
    later.known.size = sizeof later.known.size;
    call_and_check(t, &args, &later.known);
    close_trial(t);
}

static void queries_only_answer(const char *description) {
    trial *t = open_trial(description);
    load_trial(t);
    plan_trial(t);
    CHECK(t->query.path == EF_PATH_TUNED || t->query.path == EF_PATH_GENERAL);
    CHECK(t->query.size == sizeof t->query && t->query.kernels[0] != '\0');

    ef_query earlier = {.size = offsetof(ef_query, path), .path = -1};
    t->exec.query = &earlier;
    CHECK(invoke(t, &t->exec) == EF_OK);
    CHECK(earlier.workspace_size == t->query.workspace_size && earlier.path == -1);

    fetch_trial(t);
    for (role which = X; which < ROLES; which++)
        if (has(t, which)) check_untouched(&t->operands[which], NULL, "a query");
    close_trial(t);
}

static size_t workspace_of(const char *description) {
    trial *t = open_trial(description);
    plan_trial(t);
    const size_t bytes = t->query.workspace_size;
    close_trial(t);
    return bytes;
}

static void limits_shrink_the_workspace(void) {
    const size_t whole = workspace_of("linear_softmax_backward M=600 N=500 K=8 lse dy dx");
    const size_t least = workspace_of("linear_softmax_backward M=600 N=500 K=8 lse dy dx shrink");
    check(least < whole / 2, "%zu bytes at least, and %zu without a limit", least, whole);
}

/* The general path holds one block of them at a time. */
static void lse_alone_stores_no_logits(void) {
    const size_t logits = (size_t)65536 * 32768 * sizeof(float);
    const size_t bytes = workspace_of("linear_softmax bf16 M=65536 N=32768 K=8 lse");
    check(bytes <= logits / (target.tuned && !target.general ? 64 : 4), "%zu bytes", bytes);
}

/* A query that visited every block of this call would not end before the test's alarm. */
static void huge_calls_are_planned_at_once(const char *description) {
    trial *t = open_trial(description);
    for (role which = X; which < ROLES; which++) {
        t->operands[which].view.data = NULL;
        if (t->operands[which].axes[0] == 'M') t->operands[which].view.shape[0] = INT64_C(1) << 40U;
    }
    ef_query query = {.size = sizeof query};
    t->exec.query = &query;
    check(invoke(t, &t->exec) == EF_OK, "%s", ef_last_error());
    t->exec.max_workspace = 1;
    CHECK(invoke(t, &t->exec) == EF_WORKSPACE_TOO_SMALL);
    close_trial(t);
}

/* Its leading axes do not fold, and the backend takes only three at once. */
static void huge_merge_is_planned_at_once(void) {
    const int64_t shape[] = {2, INT64_C(1) << 40U, 2, 2, 2, 8};
    const ef_tensor part_y = ef_dense(NULL, EF_F32, target.device, 6, shape);
    const ef_tensor part_lse = ef_dense(NULL, EF_F32, target.device, 5, shape);
    const ef_tensor y = ef_dense(NULL, EF_F32, target.device, 5, shape + 1);
    ef_query query = {.size = sizeof query};
    CHECK(ef_merge_attention(
              EF_ARGS(ef_merge_attention_args, .part_y = &part_y, .part_lse = &part_lse, .y = &y),
              EF_ARGS(ef_exec, .query = &query)) == EF_OK);
}

static void same_bits_twice(const char *description) {
    trial *first = open_trial(description);
    trial *second = open_trial(description);
    if (run_trial(first)) {
        load_trial(second);
        if (plan_trial(second) && call_trial(second)) check_same_bits(second, first);
    }
    close_trial(first);
    close_trial(second);
}

static void *fail_elsewhere(void *fresh) {
    *(bool *)fresh = ef_last_error()[0] == '\0';
    ef_softmax(NULL, NULL);
    return NULL;
}

static void messages(void) {
    char whole[TEXT_SIZE] = "";
    char part[] = "untouched";
    ef_linear(EF_ARGS(ef_linear_args, .x = NULL), EF_ARGS(ef_exec, .error = part, .error_size = 5));
    CHECK(strcmp(part, "ef_l") == 0 && strcmp(part + 5, "ched") == 0);
    ef_linear(EF_ARGS(ef_linear_args, .x = NULL),
              EF_ARGS(ef_exec, .error = whole, .error_size = sizeof whole));
    CHECK(whole[0] != '\0' && strcmp(whole, ef_last_error()) == 0);

    pthread_t thread;
    bool fresh = false;
    if (CHECK(pthread_create(&thread, NULL, fail_elsewhere, &fresh) == 0))
        pthread_join(thread, NULL);
    CHECK(fresh && strcmp(whole, ef_last_error()) == 0);
}

static void descriptions(void) {
    char version[TEXT_SIZE] = "";
    append(version, "%d.%d.%d", EF_VERSION_MAJOR, EF_VERSION_MINOR, EF_VERSION_PATCH);
    CHECK(strcmp(ef_version(), version) == 0);

    const size_t sizes[] = {0, 4, 2, 2, 8, 1, 4, 8, 0};
    for (ef_dtype dtype = 0; dtype < COUNT(sizes); dtype++)
        CHECK(ef_dtype_size(dtype) == sizes[dtype]);
    CHECK(ef_dtype_size(-1) == 0);

    ef_device_info info = {.size = sizeof info};
    CHECK(ef_describe_device(target.device, &info) == EF_OK);
    CHECK(info.processors >= 1 && info.isa[0] != '\0');
    CHECK(info.path == (target.tuned ? EF_PATH_TUNED : EF_PATH_GENERAL));
    CHECK(ef_describe_device(EF_CUDA(999), &info) == EF_DEVICE_UNAVAILABLE);
    CHECK(ef_describe_device(EF_CPU, NULL) == EF_INVALID_ARGUMENT);

    ef_device_info earlier = {.size = offsetof(ef_device_info, isa), .isa = "mine"};
    CHECK(ef_describe_device(target.device, &earlier) == EF_OK);
    CHECK(earlier.processors == info.processors && strcmp(earlier.isa, "mine") == 0);
}

void test_interface(void) {
    for_each_case("struct sizes", plain_calls, other_versions_of_structs);
    for_each_case("query", plain_calls, queries_only_answer);
    for_each_case(
        "repeats",
        "{linear M=20 N=200 K=8000,linear_softmax M=200 N=2000 K=16 y lse,"
        "softmax N=4 M=50000 axis=0 y lse,cross_entropy M=9000 N=30 class_weights dlogits,"
        "linear_cross_entropy M=600 N=900 K=24 ignore_index=-1 loss dx dweight dbias,"
        "experts_backward M=400 C=3 E=7 N=16 K=24 halves biases skewed trained,"
        "linear_backward M=4000 N=72 K=40 dx dweight dbias} {bf16,f32} deterministic",
        same_bits_twice);
    for_each_case(
        "huge",
        "{linear_backward activation=gelu dx,linear_softmax_backward lse dy dx,gated_mlp P=8,"
        "glu_backward gate[N] dgate} M=4 N=8 K=8",
        huge_calls_are_planned_at_once);
    if (start_test("huge: merge_attention")) huge_merge_is_planned_at_once();
    if (start_test("max_workspace shrinks the plan")) limits_shrink_the_workspace();
    if (start_test("an lse alone stores no logits")) lse_alone_stores_no_logits();
    if (start_test("error messages")) messages();
    if (start_test("versions, dtypes and devices")) descriptions();
}
