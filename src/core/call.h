/* One call of an operator: its status, its workspace and its backend.
 *
 * A plan runs twice. The first pass only measures: it takes workspace and names kernels, but
 * touches no data, and its pointers may be stand-ins that have the right alignment and nothing
 * else. So a query, a refusal and the real run all come from the same code. Both passes must take
 * the same workspace.
 *
 * A call keeps its first failure. So checks simply follow one another, and whatever binds tensors
 * or runs a plan does nothing once one has failed. */
#ifndef EF_CORE_CALL_H
#define EF_CORE_CALL_H

#include "core/matrix.h"

typedef struct ef_call ef_call;
typedef struct ef_backend ef_backend; /* see backend/backend.h */

/* How calls get onto one kind of device, and get memory there. */
typedef struct ef_runtime {
    /* What serves every device of the kind. `enter` may give the call a tuned one in its place. */
    const ef_backend *backend;
    int64_t block_bytes; /* the default for ef_call.block_bytes */

    /* Takes nothing from the device, so it needs no `enter`. */
    void (*describe)(ef_call *call, ef_device_info *info);

    /* Bracket every call of an operator. If `enter` fails, nothing else is called. */
    bool (*enter)(ef_call *call);
    void (*leave)(ef_call *call);

    /* The library's own workspace, at any alignment. Returns null after ef_fail. */
    void *(*allocate)(ef_call *call, size_t bytes);
    void (*release)(ef_call *call, void *memory);
} ef_runtime;

extern const ef_runtime ef_cpu_runtime;
extern const ef_runtime ef_cuda_runtime; /* only if EF_WITH_CUDA */

/* Null if the library was built without it. */
const ef_runtime *ef_runtime_of(ef_device device);

struct ef_call {
    const char *name; /* the operator's */
    ef_exec exec;
    ef_status status; /* the first failure */
    ef_device device;
    const ef_runtime *runtime;
    const ef_backend *backend;
    void *device_state; /* the runtime's, set by `enter` */

    bool has_f64; /* whether an operand that has a say in the arithmetic is f64 */
    bool measuring;
    bool general; /* set by whoever falls back on EF_PATH_GENERAL */
    /* Plans and backends size their optional scratch by this. It starts at the runtime's default
     * and is halved, down to 0, until the plan fits max_workspace. */
    int64_t block_bytes;
    char *workspace;
    int64_t used; /* to give workspace back, restore an earlier value */
    int64_t peak;
    int64_t saved_bytes; /* set by a plan that uses a `saved` buffer; the limit covers them too */
    ef_query query;      /* last, and uninitialised unless exec.query is set */
};

/* Whether to touch data and launch kernels. */
static inline bool ef_running(const ef_call *call) {
    return !call->measuring && call->status == EF_OK;
}

/* The iterations of a loop differ only by their alignment, which repeats within so many, and by
 * being the last. */
enum { EF_ALIGNMENT_PERIOD = 64 };

/* The start of the next iteration, on the way from 0 to `end`. Measuring visits only the first
 * `measured` iterations and the last, so it takes no longer for a huge call than for a large one.
 */
static inline int64_t ef_next_start(const ef_call *call, int64_t start, int64_t step, int64_t end,
                                    int64_t measured) {
    const int64_t next = start + step;
    if (ef_running(call) || next >= end || next / measured < step) return next;
    return (end - 1) / step * step;
}

/* A pointer for the measuring pass, `misalignment` bytes past a well-aligned address. */
static inline char *ef_stand_in(int64_t misalignment) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return (char *)(uintptr_t)(2 * EF_MAX_BYTES + misalignment);
}

/* Records the call's first failure, as "operator: message". Returns false. */
__attribute__((format(printf, 3, 4), cold)) bool ef_fail(ef_call *call, ef_status status,
                                                         const char *format, ...);

/* The same for a bad argument. */
#define ef_refuse(call, ...) ef_fail(call, EF_INVALID_ARGUMENT, __VA_ARGS__)

/* Fails with the message unless the condition holds. */
static inline bool ef_require(ef_call *call, bool condition, const char *message) {
    return condition || ef_refuse(call, "%s", message);
}

/* Adds a kernel's name, which has no spaces, to the answer of a query. Free on other calls. */
void ef_name_kernel(ef_call *call, const char *name);

enum { EF_WORKSPACE_ALIGNMENT = 256 };

/* Uninitialised workspace, aligned to EF_WORKSPACE_ALIGNMENT. A run that takes more than was
 * measured fails the call, so test ef_running afterwards. */
void *ef_take(ef_call *call, int64_t bytes);

/* Long rows start on a cache line of either device; short ones would be mostly padding. */
static inline int64_t ef_padded_row(int64_t columns, ef_dtype dtype) {
    const int64_t size = ef_element_size(dtype);
    return ef_round_up(columns, (columns >= 1024 / size ? 128 : 16) / size);
}

/* An uninitialised row-major matrix in the workspace, with such rows. */
ef_matrix ef_take_matrix(ef_call *call, ef_extents extents, ef_dtype dtype);

/* Likewise, `count` rows of one element with nothing between them. */
static inline ef_matrix ef_take_vector(ef_call *call, int64_t count, ef_dtype dtype) {
    return (ef_matrix){ef_take(call, ef_times(count, ef_element_size(dtype))), 0, 1, 0, dtype};
}

/* Copies a size-prefixed struct of the caller's, with zeros for the fields that it lacks. */
void ef_import(ef_call *call, const char *name, const void *given, void *copy, size_t size);

/* Starts a call, and imports `given` into `args`. Null `exec` means the defaults. */
void ef_begin(ef_call *call, const char *name, const ef_exec *exec, const void *given, void *args,
              size_t size);

/* Measures the plan on call->device, then answers the query or runs it. */
typedef void ef_plan(ef_call *call, const void *problem);
ef_status ef_run(ef_call *call, ef_plan *plan, const void *problem);

#endif
