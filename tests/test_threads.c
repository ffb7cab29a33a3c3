/* On the CPU, no bit depends on who does the work. */
#include <fenv.h>
#include <sys/wait.h>
#include <unistd.h>

#include "suites.h"
#include "support/notation.h"
#include "support/parallel.h"

/* Large enough to be split, along each axis that can be. */
static const char splittable_calls[] =
    "{linear M=200 N=300 K=300 bias activation=gelu,linear M=2 N=1500 K=700,"
    "linear M=8 N=8 K=60000,linear_backward M=3000 N=40 K=40 activation=silu dx dweight dbias,"
    "linear_softmax M=200 N=700 K=64 y lse,linear_softmax M=2 N=50000 K=16 y lse,"
    "linear M=20 N=700 K=300 bias,linear M=300 N=200 K=300 bias,linear_softmax M=9 N=3000 K=64 y,"
    "linear_cross_entropy M=3000 N=10 K=64 loss dx dweight,"
    "linear_softmax_backward M=100 N=900 K=32 lse dy dx dweight dbias,"
    "linear_exp_backward bf16 A=6 M=90 N=200 K=32 x[AMK] dx dweight dgiven_lse,"
    "softmax M=20000 N=16 axis=0 y lse,glu_backward M=300 N=500 gate[N] activation=silu dvalue "
    "dgate,"
    "gated_mlp_backward M=200 N=300 K=64 P=64 activation=silu dx dgate_weight ddown_weight,"
    "cross_entropy M=3000 N=100 class_weights dlogits,cross_entropy M=1 N=200000 dlogits,"
    "linear_cross_entropy M=200 N=900 K=32 ignore_index=-1 loss entropy dx dweight dbias,"
    "linear_cross_entropy M=100 N=2500 K=16 softcap=5 loss prediction dx,"
    "linear_cross_entropy_backward M=100 N=2500 K=16 label_smoothing=0.1 dloss dx,"
    "norm_backward M=3000 N=100 centered dy dx dx_bias norm.dweight norm.dbias dropout=0.1,"
    "rope_backward H=4 M=900 D=64 cos dx norm.dweight,"
    "mlp_block_backward M=200 N=96 K=64 R=8 activation=silu gated norm_before gains adapters "
    "trained,"
    "experts_backward M=200 C=2 E=3 N=96 K=64 activation=silu gated biases trained,"
    "softmax M=1 N=200000 y lse,softmax_backward M=300 N=500 y dy dx} own_workspace";

static const char one_call[] = "linear_softmax M=200 N=700 K=64 y lse own_workspace";

static trial *run_model(const char *description) {
    trial *model = open_trial(description);
    model->exec.threads = 1;
    run_trial(model);
    return model;
}

static bool repeats(trial *t, const trial *model) {
    load_trial(t);
    return call_trial(t) && check_same_bits(t, model);
}

/* The tasks in reverse on the calling thread, where one that waited for another would hang. */
static void backwards(void *calls, int64_t count, ef_task task, void *argument) {
    ++*(int *)calls;
    while (count-- > 0) task(argument, count);
}

static void on_five_threads(void *calls, int64_t count, ef_task task, void *argument) {
    ++*(int *)calls;
    run_on_threads(5, count, task, argument);
}

static void any_threads_give_the_same_bits(const char *description) {
    trial *model = run_model(description);
    trial *t = open_trial(description);
    const int32_t counts[] = {0, 2, 3, 7, 64};
    for (int i = 0; i < COUNT(counts); i++) {
        t->exec.threads = counts[i];
        repeats(t, model);
    }
    int calls = 0;
    t->exec.parallel_context = &calls;
    t->exec.threads = 5;
    t->exec.parallel_for = backwards;
    repeats(t, model);
    t->exec.parallel_for = on_five_threads;
    repeats(t, model);
    if (t->m >= 200) CHECK(calls >= 2);
    close_trial(t);
    close_trial(model);
}

enum { CALLERS = 6 };

static void call_repeatedly(void *trials, int64_t index) {
    trial *t = ((trial **)trials)[index];
    for (int i = 0; i < 5; i++) invoke(t, &t->exec);
}

static void many_callers(const char *description) {
    trial *model = run_model(description);
    trial *trials[CALLERS];
    for (int i = 0; i < CALLERS; i++) {
        trials[i] = open_trial(description);
        load_trial(trials[i]);
    }
    run_on_threads(CALLERS, CALLERS, call_repeatedly, trials);
    for (int i = 0; i < CALLERS; i++) {
        check_same_bits(trials[i], model);
        close_trial(trials[i]);
    }
    close_trial(model);
}

static void after_fork(const char *description) {
    trial *model = run_model(description);
    trial *t = open_trial(description);
    t->exec.threads = 4;
    repeats(t, model);
    const pid_t child = fork();
    if (child == 0) {
        alarm(20);
        _exit(repeats(t, model) ? 0 : 1);
    }
    int status = -1;
    CHECK(child > 0 && waitpid(child, &status, 0) == child && status == 0);
    repeats(t, model);
    close_trial(t);
    close_trial(model);
}

static void floating_point_mode_is_ignored_and_kept(const char *description) {
    trial *model = run_model(description);
    trial *t = open_trial(description);
    load_trial(t);
    fesetround(FE_UPWARD);
    call_trial(t);
    volatile float smallest = FLT_MIN;
    volatile bool keeps_subnormals = smallest / 4 > 0;
    volatile bool rounds_upward = 1 + smallest > 1;
    fesetround(FE_TONEAREST);
    CHECK(keeps_subnormals && rounds_upward);
    check_same_bits(t, model);
    close_trial(t);
    close_trial(model);
}

void test_threads(void) {
    for_each_case("threads", splittable_calls, any_threads_give_the_same_bits);
    for_each_case("many callers", one_call, many_callers);
    for_each_case("fork", one_call, after_fork);
    for_each_case("floating-point mode", one_call, floating_point_mode_is_ignored_and_kept);
}
