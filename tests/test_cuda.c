/* What only a GPU has: graphs, streams, contexts, and room for more than 2^31 elements. */
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "suites.h"
#include "support/driver.h"
#include "support/notation.h"
#include "support/parallel.h"

/* Between them, these reach the products, the softmaxes, the head and the library's own workspace.
 */
static const char *const varied_calls[] = {
    "linear bf16 M=200 N=264 K=72 bias activation=gelu",
    "linear f32 M=200 N=264 K=72 bias",
    "linear f16 M=16 N=130 K=8200 x:odd",
    "linear_softmax bf16 M=300 N=1000 K=40 bias y lse",
    "linear_softmax bf16 M=20 N=30522 K=16 y lse",
    "linear_backward bf16 M=900 N=136 K=72 activation=silu dx dweight dbias",
    "linear_softmax_backward f64 M=40 N=300 K=16 lse dy dx dweight",
    "softmax f16 M=30 N=5000 y lse",
    "softmax bf16 M=3000 N=40 axis=0 y lse",
    "softmax bf16 M=30 N=9000 bias mask y lse",
    "gated_mlp_backward bf16 M=200 N=136 K=72 P=72 activation=silu dx dgate_weight ddown_weight",
    "linear_cross_entropy bf16 M=200 N=700 K=40 ignore_index=-100 loss dx dweight",
    "norm_backward bf16 M=900 N=1024 dy dx norm.dweight",
    "rope bf16 B=2 H=4 M=100 D=128 cos norm.weight",
    "mlp_block bf16 M=200 N=136 K=72 R=8 activation=silu gated norm_before gains adapters",
    "experts bf16 M=200 C=2 E=5 N=136 K=72 activation=silu halves",
    "attention_block bf16 B=2 M=70 K=72 H=2 D=64 cos causal_offset=0 norm_before gains",
    "linear_sample bf16 M=3 N=5000 K=72 state next_state",
};

static void *new_stream(void) {
    void *stream = NULL;
    require(driver.create_stream(&stream, DRIVER_STREAM_NON_BLOCKING), "creating a stream");
    return stream;
}

/* Captures all the calls in one graph, and replays it on new inputs. */
static void capture_and_replay(bool own_workspace) {
    trial *trials[COUNT(varied_calls)];
    for (int i = 0; i < COUNT(trials); i++) {
        trials[i] = open_trial(varied_calls[i]);
        trials[i]->exec.stream = target.stream;
        if (!own_workspace) plan_trial(trials[i]);
    }
    begin_capture(target.stream);
    for (int i = 0; i < COUNT(trials); i++)
        check(invoke(trials[i], &trials[i]->exec) == EF_OK, "%s | %s", varied_calls[i],
              ef_last_error());
    void *executable = end_capture(target.stream);

    for (uint64_t replay = 0; replay < 3; replay++) {
        for (int i = 0; i < COUNT(trials); i++) {
            randomize(&trials[i]->operands[X], ROLES + replay);
            load_trial(trials[i]);
            /* No query may come first, so a report names the call instead of its kernels. */
            if (own_workspace)
                memcpy(trials[i]->query.kernels, varied_calls[i], strlen(varied_calls[i]) + 1);
        }
        require(driver.launch_graph(executable, target.stream), "launching the graph");
        for (int i = 0; i < COUNT(trials); i++) check_trial(trials[i]);
    }
    require(driver.destroy_executable(executable), "destroying the graph");

    for (int i = 0; i < COUNT(trials); i++) close_trial(trials[i]);
}

void test_cold_capture(void) {
    if (start_test("graph: the first calls of the process")) capture_and_replay(true);
}

void test_full_device(void) {
    if (!start_test("out of memory")) return;
    trial *t =
        open_trial("linear_backward bf16 M=4096 N=2048 K=8 activation=gelu dx own_workspace");
    load_trial(t);
    void *hoard[256];
    int count = 0;
    for (size_t bytes = (size_t)1 << 40U; bytes >= 1U << 20U; bytes /= 2)
        while (count < COUNT(hoard) && driver.allocate(&hoard[count], bytes) == 0) count++;
    const ef_status status = invoke(t, &t->exec);
    while (count > 0) require(driver.release(hoard[--count]), "freeing");
    check(status == EF_OUT_OF_MEMORY, "status %d: %s", status, ef_last_error());
    check_unwritten(t);
    run_trial(t);
    close_trial(t);
}

static void dawdle(void *unused) {
    (void)unused;
    nanosleep(&(struct timespec){.tv_nsec = 20000000}, NULL);
}

/* x is NaN until a copy, late on the call's stream, fills it. */
static void after_a_slow_producer(const char *description) {
    trial *t = open_trial(description);
    t->exec.stream = target.stream;
    if (run_trial(t)) { /* loading kernels may wait for the device, which would hide the race */
        const operand *x = &t->operands[X];
        const int64_t bytes = x->length * formats[x->layout.dtype].size;
        char *source = target_allocate(bytes);
        load_trial(t);
        target_copy(source, x->before, bytes);
        target_fill(x->memory, POISON, bytes);
        target_wait("filling");
        require(driver.call_on_stream(target.stream, dawdle, NULL), "delaying the stream");
        require(driver.copy_on_stream(x->memory, source, (size_t)bytes, target.stream), "copying");
        if (call_trial(t)) check_trial(t);
        target_release(source, bytes);
    }
    close_trial(t);
}

enum { CALLERS = 4 };

typedef struct caller {
    trial *t;
    int refusals;
    bool kept_context;
} caller;

/* New threads have no current context, and must still have none afterwards. */
static void call_repeatedly(void *callers, int64_t index) {
    caller *self = (caller *)callers + index;
    void *before = NULL;
    void *after = NULL;
    driver.get_context(&before);
    for (int i = 0; i < (options.quick ? 2 : 20); i++)
        self->refusals += invoke(self->t, &self->t->exec) != EF_OK;
    driver.get_context(&after);
    self->kept_context = before == after;
}

static void four_threads_with_four_streams(const char *description) {
    caller callers[CALLERS] = {0};
    for (int i = 0; i < CALLERS; i++) {
        trial *t = callers[i].t = open_trial(description);
        t->exec.stream = new_stream();
        t->own_workspace = i % 2;
        randomize(&t->operands[X], ROLES + (uint64_t)i);
        load_trial(t);
        plan_trial(t);
    }
    run_on_threads(CALLERS, CALLERS, call_repeatedly, callers);
    for (int i = 0; i < CALLERS; i++) {
        CHECK(callers[i].refusals == 0);
        CHECK(callers[i].kept_context);
        check_trial(callers[i].t);
        require(driver.destroy_stream(callers[i].t->exec.stream), "destroying a stream");
        close_trial(callers[i].t);
    }
}

static void forked_child_is_refused(const char *description) {
    trial *t = open_trial(description);
    run_trial(t);
    const pid_t child = fork();
    if (child == 0) {
        alarm(10);
        _exit(invoke(t, &t->exec) == EF_DEVICE_UNAVAILABLE && strstr(ef_last_error(), "fork") ? 0
                                                                                              : 1);
    }
    int status = -1;
    CHECK(child > 0 && waitpid(child, &status, 0) == child && status == 0);
    run_trial(t);
    close_trial(t);
}

static int64_t bytes_of(const operand *tensor) {
    return element_count(tensor) * formats[tensor->layout.dtype].size;
}

static bool has_rows(const trial *t, role which) {
    return has(t, which) && t->operands[which].axes[0] == 'M';
}

/* Stacks copies of a dense case's rows until they hold over 2^31 logits, and checks the first copy,
 * the last, and those in which a 32-bit count of bytes or of elements would wrap. */
static void over_2_to_the_31_elements(const char *description) {
    trial *t = open_trial(description);
    const int64_t wrap = ((int64_t)1 << 31U) / (t->m * t->n);
    const int64_t copies = wrap + 3;
    load_trial(t);
    trial tall = *t;
    for (role which = X; which < ROLES; which++) {
        if (!has_rows(t, which)) continue;
        const int64_t bytes = bytes_of(&t->operands[which]);
        char *memory = target_allocate(bytes * copies);
        target_copy(memory, t->operands[which].view.data, bytes);
        for (int64_t done = 1; done < copies; done *= 2)
            target_copy(memory + done * bytes, memory,
                        bytes * (2 * done < copies ? done : copies - done));
        tall.operands[which].view.data = memory;
        tall.operands[which].view.shape[0] *= copies;
    }
    target_wait("stacking");

    const bool ran = plan_trial(&tall) && call_trial(&tall);
    t->query = tall.query;
    target_wait(t->query.kernels);
    const int64_t checked[] = {0, wrap / 2, wrap, copies - 1};
    for (int i = 0; ran && i < COUNT(checked); i++) {
        for (role which = X; which < ROLES; which++) {
            if (!has_rows(t, which)) continue;
            const int64_t bytes = bytes_of(&t->operands[which]);
            target_copy(t->operands[which].view.data,
                        (char *)tall.operands[which].view.data + checked[i] * bytes, bytes);
        }
        check_trial(t);
    }
    for (role which = X; which < ROLES; which++)
        if (has_rows(t, which))
            target_release(tall.operands[which].view.data, bytes_of(&t->operands[which]) * copies);
    target_release(tall.scratch, tall.scratch_bytes);
    close_trial(t);
}

void test_cuda(void) {
    if (start_test("graph: with the caller's workspace")) capture_and_replay(false);
    for (int i = 0; i < COUNT(varied_calls); i++) {
        for_each_case("slow producer", varied_calls[i], after_a_slow_producer);
        for_each_case("four streams", varied_calls[i], four_threads_with_four_streams);
    }
    if (options.quick) return;
    /* Blocks that exchange statistics must make progress while other streams hold the GPU. */
    for_each_case("four streams", "linear_softmax bf16 M=2000 N=1500 K=16 y lse",
                  four_threads_with_four_streams);
    for_each_case("2^31 elements",
                  "{linear bias N=1001,linear_softmax y lse N=1000,softmax y lse N=1000,"
                  "softmax y lse mask[N] N=1000,"
                  "glu N=1000,cross_entropy reduction=none dlogits N=1000,linear_cross_entropy "
                  "reduction=none loss dx N=1000,"
                  "linear_backward dx N=1000} bf16 M=100 K=16",
                  over_2_to_the_31_elements);
    for_each_case("fork", "linear bf16 M=8 N=8 K=8", forked_child_is_refused);
}
