/* What the library does on a machine that fails it. It remembers what it has found out, so each
 * test runs in a child of a process that has never called it. */
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "faults.h"
#include "support/family.h"

static void in_a_child(void (*test)(const void *), const void *facts) {
    const pid_t child = fork();
    if (child == 0) {
        options.aborts = true;
        (void)signal(SIGABRT, SIG_DFL);
        alarm(60);
        test(facts);
        _exit(EXIT_SUCCESS);
    }
    int status = -1;
    CHECK(child > 0 && waitpid(child, &status, 0) == child && status == 0);
}

static void expect_failure(ef_status got, ef_status want, const char *words) {
    check(got == want && strstr(ef_last_error(), words), "status %d, want %d and \"%s\": %s", got,
          want, words, got ? ef_last_error() : "");
}

/* Consecutive numbers take the entry points in turn. */
static trial *open_random_trial(int number) {
    generator g = {.counter = scramble((uint64_t)number)};
    describe_random_case(&g, number % count_entry_points());
    start_variant("%s", g.text);
    return open_trial(g.text);
}

/* ---- The CPU --------------------------------------------------------------------------------- */

static void without_memory(const void *unused) {
    (void)unused;
    int refusals = 0;
    for (int i = 0; i < 4 * count_entry_points(); i++) {
        trial *t = open_random_trial(i);
        t->shrink = t->own_workspace = false;
        load_trial(t);
        machine.malloc_fails = true;
        const ef_status status = invoke(t, &t->exec);
        if (status != EF_OK) {
            refusals++;
            expect_failure(status, EF_OUT_OF_MEMORY, "workspace");
            check_unwritten(t);
            /* Given its workspace, the call needs no memory; otherwise it returns what it takes. */
            machine.malloc_fails = i / count_entry_points() % 2;
            if (machine.malloc_fails) plan_trial(t);
            call_trial(t);
        }
        check_trial(t);
        CHECK(machine.live_allocations == 0);
        machine.malloc_fails = false;
        close_trial(t);
    }
    CHECK(refusals > count_entry_points() && machine.allocations > 0);
}

static const char threaded_call[] = "linear_softmax M=200 N=700 K=64 y lse";

static void with_few_threads(const void *count) {
    machine.processors = 8;
    machine.files = (fake_file[]){{0}};
    machine.threads_left = *(const int *)count;
    run_case(threaded_call);
    CHECK(machine.threads_started == *(const int *)count);
    machine.threads_left = -1;
    run_case(threaded_call);
    CHECK(machine.threads_started == 7);
}

/* A child would wait for threads that it does not have, so none may be started. */
static void without_fork_handlers(const void *unused) {
    (void)unused;
    machine.processors = 8;
    machine.atfork_fails = true;
    run_case(threaded_call);
    CHECK(machine.threads_started == 0);
}

#define GROUPS "/proc/self/cgroup"
#define ROOT "/sys/fs/cgroup"

/* Each on a machine whose affinity mask has 6 CPUs. */
static const struct quota {
    const char *name;
    int processors;
    fake_file files[5];
} quotas[] = {
    {"nothing to read", 6, {{0}}},
    {"no limit", 6, {{GROUPS, "0::/\n"}, {ROOT "/cpu.max", "max 100000\n"}}},
    {"one CPU", 1, {{GROUPS, "0::/\n"}, {ROOT "/cpu.max", "100000 100000\n"}}},
    {"half a CPU", 1, {{GROUPS, "0::/a\n"}, {ROOT "/a/cpu.max", "50000 100000\n"}}},
    {"a fraction more", 2, {{GROUPS, "0::/a\n"}, {ROOT "/a/cpu.max", "25000 10000\n"}}},
    {"more than the mask", 6, {{GROUPS, "0::/\n"}, {ROOT "/cpu.max", "6400000 100000\n"}}},
    {"on an ancestor",
     3,
     {{GROUPS, "0::/a/b\n"}, {ROOT "/a/b/cpu.max", "5 1\n"}, {ROOT "/a/cpu.max", "3 1\n"}}},
    {"version 1",
     4,
     {{GROUPS, "5:cpuset:/b\n4:cpu,cpuacct:/a\n"},
      {ROOT "/cpu/a/cpu.cfs_quota_us", "400000\n"},
      {ROOT "/cpu/a/cpu.cfs_period_us", "100000\n"}}},
    {"version 1 without a limit",
     6,
     {{GROUPS, "4:cpu:/\n"},
      {ROOT "/cpu/cpu.cfs_quota_us", "-1\n"},
      {ROOT "/cpu/cpu.cfs_period_us", "100000\n"}}},
    {"nonsense", 6, {{GROUPS, "nonsense\n0:\n0::/\n"}, {ROOT "/cpu.max", "5 0"}}},
};

static void under_a_quota(const void *facts) {
    const struct quota *quota = facts;
    machine.processors = 6;
    machine.files = quota->files;
    ef_device_info info = {.size = sizeof info};
    CHECK(ef_describe_device(EF_CPU, &info) == EF_OK && info.processors == quota->processors);
    run_case(threaded_call);
    CHECK(machine.threads_started == quota->processors - 1);
}

/* ---- The GPU --------------------------------------------------------------------------------- */

#define DRIVER .installed = true, .driver_version = 99000
#define HOPPER DRIVER, .count = 1, .major = 9

static const struct gpu_fault {
    const char *words; /* of the message */
    ef_status status;
    fake_gpu gpu;
    const char *cublaslt;
} gpu_faults[] = {
    {"no NVIDIA driver", EF_DEVICE_UNAVAILABLE, .gpu = {0}},
    {"stub", EF_DEVICE_UNAVAILABLE, .gpu = {HOPPER, .failing = "cuDriverGetVersion", .error = 34}},
    {"supports CUDA 11.8", EF_DEVICE_UNAVAILABLE,
     .gpu = {.installed = true, .driver_version = 11080}},
    {"too old", EF_DEVICE_UNAVAILABLE, .gpu = {HOPPER, .missing = "cuGetProcAddress_v2"}},
    {"lacks cuLaunchKernelEx", EF_DEVICE_UNAVAILABLE,
     .gpu = {HOPPER, .missing = "cuLaunchKernelEx"}},
    {"did not start", EF_DEVICE_UNAVAILABLE, .gpu = {HOPPER, .failing = "cuInit", .error = 803}},
    {"0 are visible", EF_DEVICE_UNAVAILABLE, .gpu = {DRIVER}},
    {"sm_75", EF_DEVICE_UNAVAILABLE, .gpu = {DRIVER, .count = 1, .major = 7, .minor = 5}},
    {"has only sm_80; build again with EPIFUSE_CUDA_ARCHITECTURES=120", EF_DEVICE_UNAVAILABLE,
     .gpu = {DRIVER, .count = 1, .major = 12, .is_built_for_sm_80 = true}},
    {"sm_87, and this build", EF_DEVICE_UNAVAILABLE,
     .gpu = {DRIVER, .count = 1, .major = 8, .minor = 7, .is_tegra = true,
             .is_built_for_sm_80 = true}},
    {"opening", EF_DEVICE_UNAVAILABLE,
     .gpu = {HOPPER, .failing = "cuDevicePrimaryCtxRetain", .error = 2}},
    {"give a workspace", EF_OUT_OF_MEMORY,
     .gpu = {HOPPER, .failing = "cuMemPoolCreate", .error = 801}},
    {"no room", EF_OUT_OF_MEMORY,
     .gpu = {HOPPER, .failing = "cuMemAllocFromPoolAsync", .error = 2}},
    {"loading the kernels", EF_DEVICE_FAILURE,
     .gpu = {HOPPER, .failing = "cuLibraryLoadData", .error = 2}},
    {"error 719", EF_DEVICE_FAILURE, .gpu = {HOPPER, .failing = "cuLaunchKernelEx", .error = 719}},
    {"cannot load EPIFUSE_CUBLASLT", EF_DEVICE_UNAVAILABLE, {HOPPER}, "/absent/library.so"},
    {"lacks cublasLtCreate", EF_DEVICE_UNAVAILABLE, {HOPPER}, "libm.so.6"},
};

/* The library never reads a GPU's memory, so the host's can stand in for it. */
static void move_to_the_gpu(trial *t) {
    for (role which = X; which < ROLES; which++) t->operands[which].view.device = EF_CUDA(0);
}

static void *stream_of(intptr_t context) {
    return (void *)context; /* NOLINT(performance-no-int-to-ptr) */
}

static void check_nothing_is_kept(void) {
    CHECK(machine.gpu.live_allocations == 0 && machine.live_allocations == 0);
    CHECK(machine.gpu.context == 0);
}

static void with_a_faulty_gpu(const void *facts) {
    const struct gpu_fault *fault = facts;
    machine.gpu = fault->gpu;
    setenv("EPIFUSE_CUBLASLT", fault->cublaslt ? fault->cublaslt : "", 1);
    trial *t = open_trial("linear_backward M=40 N=40 K=40 activation=gelu dx dweight");
    move_to_the_gpu(t);
    for (int repeat = 0; repeat < 2; repeat++)
        expect_failure(invoke(t, NULL), fault->status, fault->words);
    CHECK(machine.gpu.launches == 0);
    check_nothing_is_kept();
    run_case("linear M=8 N=8 K=8");
}

/* Also the only test of the GPU's plans on a machine that has none. */
static void without_cublaslt(const void *gpu) {
    machine.gpu = *(const fake_gpu *)gpu;
    unsetenv("EPIFUSE_CUBLASLT");
    ef_device_info info = {.size = sizeof info};
    CHECK(ef_describe_device(EF_CUDA(0), &info) == EF_OK && strstr(info.detail, "no cuBLASLt"));
    CHECK(info.path == (machine.gpu.major == 9 ? EF_PATH_TUNED : EF_PATH_GENERAL));
    const int plans = 40 * count_entry_points();
    for (int i = 0; i < plans; i++) {
        trial *t = open_random_trial(i);
        move_to_the_gpu(t);
        if (machine.gpu.share) t->exec.stream = stream_of(FAKE_GREEN_CONTEXT);
        call_trial(t);
        for (size_t limit = (size_t)(500 + i % 500); limit < 1U << 20U; limit += 2 * limit) {
            t->exec.max_workspace = limit;
            const ef_status status = invoke(t, &t->exec);
            check(status == EF_OK || status == EF_WORKSPACE_TOO_SMALL, "max_workspace=%zu: %s",
                  limit, ef_last_error());
        }
        check_nothing_is_kept();
        close_trial(t);
    }
    CHECK(machine.gpu.launches > plans);
}

/* Each wants large clusters, or has more blocks that share a row than any cluster. */
static const char *const wide_calls[] = {
    "softmax f32 M=64 N=151936 y",
    "softmax f32 M=2 N=2097152 y",
    "softmax_backward bf16 M=2 N=300000 y dy dx",
    "softmax bf16 M=4 N=200000 bias mask y",
    "softmax bf16 M=40 N=30000 x[NM] axis=0 y",
    "cross_entropy bf16 M=4 N=151936 dlogits",
    "linear bf16 M=16 N=128 K=16384",
    "linear_softmax bf16 M=512 N=4096 K=64 y",
    "attention bf16 M=1 N=2048 D=64",
};

static void on_a_share(const void *gpu) {
    machine.gpu = *(const fake_gpu *)gpu;
    for (int i = 0; i < COUNT(wide_calls); i++) {
        trial *t = parse_trial(wide_calls[i]);
        create_operands(t);
        move_to_the_gpu(t);
        t->exec.stream = stream_of(FAKE_GREEN_CONTEXT);
        check(invoke(t, &t->exec) == EF_OK, "%s | %s", wide_calls[i], ef_last_error());
        close_trial(t);
    }
    without_cublaslt(gpu);
}

/* The launches of the general path, which cannot see the lengths, would grow with their cube. */
static void with_many_packed_sequences(const void *unused) {
    (void)unused;
    machine.gpu = (fake_gpu){HOPPER};
    trial *t = open_trial("attention f32 S=4001 M=4000 N=4000 D=8 query_starts key_starts");
    move_to_the_gpu(t);
    CHECK(invoke(t, NULL) == EF_OK);
    check(machine.gpu.launches < 1000, "%d launches", machine.gpu.launches);
}

enum { PRIMARY = FAKE_PRIMARY_CONTEXT, GREEN = FAKE_GREEN_CONTEXT };

/* On a machine with 8 GPUs. A call that is refused runs in context 0. */
static const struct placement {
    const char *name;
    intptr_t current, stream, runs_in;
    int ordinal;
    unsigned retained;
} placements[] = {
    {"none", 0, 0, PRIMARY + 3, 3, 1U << 3U},
    {"another device's", PRIMARY, 0, PRIMARY + 3, 3, 1U << 3U},
    {"a green one", GREEN, 0, GREEN, 0, 0},
    {"a green one, and the per-thread stream", GREEN, 2, GREEN, 0, 0},
    {"a green stream", PRIMARY, GREEN, GREEN, 0, 0},
    {"a primary stream under a green one", GREEN, PRIMARY, PRIMARY, 0, 0},
    {"a stream of another device", 0, PRIMARY + 1, 0, 3, 0},
};

static void in_the_callers_context(const void *facts) {
    const struct placement *place = facts;
    machine.gpu = (fake_gpu){DRIVER, .count = 8, .major = 9, .share = 32, .largest_cluster = 8};
    machine.gpu.context = place->current;
    ef_device_info info = {.size = sizeof info};
    for (int ordinal = 0; ordinal < machine.gpu.count; ordinal++)
        CHECK(ef_describe_device(EF_CUDA(ordinal), &info) == EF_OK);
    CHECK(machine.gpu.retained == 0);

    trial *t = open_trial("softmax M=8 N=64 y");
    for (role which = X; which < ROLES; which++)
        t->operands[which].view.device = EF_CUDA(place->ordinal);
    t->exec.stream = stream_of(place->stream);
    const ef_status status = invoke(t, &t->exec);
    if (place->runs_in)
        CHECK(status == EF_OK);
    else
        expect_failure(status, EF_INVALID_ARGUMENT, "another device");
    CHECK(machine.gpu.launched_in == place->runs_in);
    CHECK(machine.gpu.context == place->current && machine.gpu.retained == place->retained);
}

/* A driver that is older than the toolkit runs its machine code, but cannot compile its PTX. */
static void with_an_older_driver(const void *unused) {
    (void)unused;
    machine.gpu = (fake_gpu){DRIVER, .count = 2, .major = 12};
    machine.gpu.toolkit_version = 99010;
    ef_device_info info = {.size = sizeof info};
    CHECK(ef_describe_device(EF_CUDA(0), &info) == EF_OK);
    machine.gpu.major = 13;
    expect_failure(ef_describe_device(EF_CUDA(1), &info), EF_DEVICE_UNAVAILABLE, "only PTX");
}

/* Algorithms are {id, splits, fails}. In two or four parts, 66 would leave out the last of 4,097
 * terms. */
static const struct proposal {
    const char *description;
    fake_cublas cublas;
    fake_algorithm used;
    bool adds_bias;
} proposals[] = {
    {"linear bf16 M=8 N=16 K=4097",
     {.ranked = {{66, 2, false}, {66, 4, false}, {66, 3, false}}},
     {66, 3, false},
     false},
    {"linear bf16 M=8 N=16 K=4097 x:t weight:t",
     {.ranked = {{66, 2, false}, {21, 4, false}}},
     {21, 4, false},
     false},
    {"linear f16 M=8 N=16 K=4097",
     {.ranked = {{66, 2, false}, {66, 4, false}}},
     {FAKE_UNSPLIT_ID, 1, false},
     false},
    {"linear bf16 M=8 N=16 K=4096",
     {.ranked = {{66, 2, false}, {66, 3, false}}},
     {66, 2, false},
     false},
    {"linear bf16 M=8 N=16 K=4096 bias",
     {.ranked = {{66, 2, false}, {66, 1, false}}},
     {66, 2, false},
     false},
    {"linear f16 M=8 N=16 K=4096 bias",
     {.ranked = {{66, 1, false}, {66, 2, false}}},
     {66, 1, false},
     true},
    {"linear f32 M=8 N=16 K=4096 bias", {.ranked = {{21, 2, false}}}, {21, 2, false}, true},
    {"linear bf16 M=8 N=16 K=64",
     {.ranked = {{66, 1, true}, {21, 1, true}, {6, 1, false}}},
     {6, 1, false},
     false},
    {"linear bf16 M=8 N=16 K=128", {.ranked = {{66, 1, true}}}, {FAKE_UNSPLIT_ID, 1, false}, false},
    {"linear f16 M=8 N=16 K=64 bias",
     {.ranked = {{66, 1, true}, {66, 2, false}, {6, 1, false}}},
     {6, 1, false},
     true},
};

static void with_a_proposal(const void *facts) {
    const struct proposal *wanted = facts;
    machine.gpu = (fake_gpu){DRIVER, .count = 1, .major = 10};
    machine.cublas = wanted->cublas;
    unsetenv("EPIFUSE_CUBLASLT");
    trial *t = open_trial(wanted->description);
    move_to_the_gpu(t);
    CHECK(invoke(t, NULL) == EF_OK);
    const fake_algorithm used = machine.cublas.used;
    check(used.id == wanted->used.id && used.splits == wanted->used.splits,
          "algorithm %d in %d parts", used.id, used.splits);
    CHECK(machine.cublas.added_bias == wanted->adds_bias);
    machine.cublas.attempts = 0;
    CHECK(invoke(t, NULL) == EF_OK && machine.cublas.attempts == 1);
    check_nothing_is_kept();
}

static void test_gpu_faults(void) {
    for (int i = 0; i < COUNT(proposals); i++)
        if (start_variant("cuBLASLt: %s", proposals[i].description))
            in_a_child(with_a_proposal, &proposals[i]);
    for (int i = 0; i < COUNT(gpu_faults); i++)
        if (start_variant("GPU: %s", gpu_faults[i].words))
            in_a_child(with_a_faulty_gpu, &gpu_faults[i]);
    for (int i = 0; i < COUNT(placements); i++)
        if (start_variant("context: %s", placements[i].name))
            in_a_child(in_the_callers_context, &placements[i]);
    const fake_gpu shares[] = {{HOPPER, .share = 16, .largest_cluster = 8},
                               {HOPPER, .share = 2, .largest_cluster = 2},
                               {HOPPER, .share = 1, .largest_cluster = 1}};
    for (int i = 0; i < COUNT(shares); i++)
        if (start_variant("a share of %d", shares[i].share)) in_a_child(on_a_share, &shares[i]);
    if (start_variant("many packed sequences")) in_a_child(with_many_packed_sequences, NULL);
    if (start_variant("an older driver")) in_a_child(with_an_older_driver, NULL);
    const int capabilities[] = {80, 86, 90, 100, 120};
    for (const int *each = capabilities; each < capabilities + COUNT(capabilities); each++)
        if (start_variant("no cuBLASLt on sm_%d", *each))
            in_a_child(without_cublaslt,
                       &(fake_gpu){DRIVER, .count = 1, .major = *each / 10, .minor = *each % 10});
}

int main(int count, char **words) {
    start_harness(count, words);
    target.tuned = true;
    if (start_test("no memory")) in_a_child(without_memory, NULL);
    for (int threads = 0; threads < 3; threads++)
        if (start_variant("room for %d threads", threads)) in_a_child(with_few_threads, &threads);
    if (start_variant("no fork handlers")) in_a_child(without_fork_handlers, NULL);
    for (int i = 0; i < COUNT(quotas); i++)
        if (start_variant("quota: %s", quotas[i].name)) in_a_child(under_a_quota, &quotas[i]);
    if (LIBRARY_HAS_CUDA) test_gpu_faults();
    return finish_harness();
}
