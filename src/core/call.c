#include "core/call.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "core/tensor.h"

/* No struct will grow this large, so a larger `size` was never set. */
enum { MAX_STRUCT_SIZE = 4096 };

#define QUOTE(token) #token
#define VERSION_TEXT(major, minor, patch) QUOTE(major) "." QUOTE(minor) "." QUOTE(patch)

const char *ef_version(void) {
    return VERSION_TEXT(EF_VERSION_MAJOR, EF_VERSION_MINOR, EF_VERSION_PATCH);
}

void ef_name_kernel(ef_call *call, const char *name) {
    if (!call->exec.query) return;
    char *names = call->query.kernels;
    const size_t length = strlen(name), used = strlen(names);
    for (const char *at = strstr(names, name); at; at = strstr(at + 1, name))
        if ((at == names || at[-1] == ' ') && (at[length] == ' ' || at[length] == '\0')) return;
    const size_t room = sizeof call->query.kernels - used;
    if (length + 2 <= room) (void)snprintf(names + used, room, "%s%s", used ? " " : "", name);
}

void *ef_take(ef_call *call, int64_t bytes) {
    const int64_t start = call->used;
    if (bytes > EF_MAX_BYTES - start) {
        /* Only the measuring pass gets here, and it is the last. */
        call->peak = EF_MAX_BYTES;
        return call->workspace;
    }
    call->used += ef_round_up(bytes, EF_WORKSPACE_ALIGNMENT);
    if (call->used > call->peak && !call->measuring)
        ef_fail(call, EF_DEVICE_FAILURE, "a fault in epifuse: the plan outgrew its workspace");
    call->peak = ef_max(call->peak, call->used);
    return call->workspace + start;
}

ef_matrix ef_take_matrix(ef_call *call, ef_extents extents, ef_dtype dtype) {
    const int64_t size = ef_element_size(dtype), row_stride = ef_padded_row(extents.columns, dtype);
    const int64_t batch_stride = ef_min(ef_times(extents.rows, row_stride), EF_MAX_BYTES);
    return (ef_matrix){.data = ef_take(call, ef_times(extents.batch, ef_times(batch_stride, size))),
                       .batch_stride = batch_stride,
                       .row_stride = row_stride,
                       .column_stride = 1,
                       .dtype = dtype};
}

/* The `size` of a struct of the caller's, or 0 after ef_fail. */
static size_t stated_size(ef_call *call, const char *name, const void *given) {
    if (!given) return ef_refuse(call, "%s is null", name);
    const size_t size = *(const size_t *)given;
    if (size < sizeof(size_t) || size > MAX_STRUCT_SIZE || size % sizeof(size_t) != 0)
        return ef_refuse(call, "%s.size is %zu; set it to the struct's sizeof", name, size);
    return size;
}

void ef_import(ef_call *call, const char *name, const void *given, void *copy, size_t size) {
    const size_t stated = stated_size(call, name, given);
    if (given) memcpy(copy, given, stated < size ? stated : size);
    if (stated < size) memset((char *)copy + stated, 0, size - stated);
    for (size_t offset = size; given && offset < stated; offset++)
        if (((const char *)given)[offset] != 0)
            ef_refuse(call,
                      "%s has a size of %zu and sets byte %zu, which version %s does not know",
                      name, stated, offset, ef_version());
}

/* Fills in as much of the caller's struct as its `size` covers, with zeros where we know less. */
static void export(void *given, const void *answer, size_t size) {
    const size_t stated = *(size_t *)given;
    memset(given, 0, stated);
    memcpy(given, answer, stated < size ? stated : size);
    *(size_t *)given = stated;
}

static void import_exec(ef_call *call, const ef_exec *given) {
    ef_import(call, "exec", given, &call->exec, sizeof call->exec);
    const ef_exec *exec = &call->exec;
    ef_require(call, exec->threads >= 0, "exec.threads is negative");
    ef_require(call, exec->reserved == 0, "exec.reserved must be 0");
    ef_require(call, (uintptr_t)exec->bad_data % sizeof(ef_bad_data) == 0,
               "exec.bad_data is not aligned");
    ef_require(call, exec->workspace || !exec->workspace_size,
               "exec.workspace is null, but has a size");
    ef_require(call, exec->workspace_size <= (size_t)EF_MAX_BYTES,
               "exec.workspace_size is larger than any memory");
    if (exec->query && call->status == EF_OK) stated_size(call, "exec.query", exec->query);
}

void ef_begin(ef_call *call, const char *name, const ef_exec *exec, const void *given, void *args,
              size_t size) {
    /* The query is large, and most calls never look at it. */
    memset(call, 0, offsetof(ef_call, query));
    call->name = name;
    if (exec) import_exec(call, exec);
    ef_import(call, "args", call->status == EF_OK ? given : NULL, args, size);
}

const ef_runtime *ef_runtime_of(ef_device device) {
    if (device == EF_CPU) return &ef_cpu_runtime;
#ifdef EF_WITH_CUDA
    return &ef_cuda_runtime;
#else
    return NULL;
#endif
}

static bool find_runtime(ef_call *call) {
    call->runtime = ef_runtime_of(call->device);
#ifndef EF_WITH_CUDA
    if (!call->runtime)
        return ef_fail(call, EF_DEVICE_UNAVAILABLE,
                       "%s is unavailable: the library was built without CUDA, as %s",
                       ef_device_text(call->device).text, EF_WHY_NO_CUDA);
#endif
    call->backend = call->runtime->backend;
    return true;
}

/* The bytes that the plan needs at any alignment, in the largest blocks that fit the limit. */
static size_t measure(ef_call *call, ef_plan *plan, const void *problem) {
    const ef_exec *exec = &call->exec;
    /* A workspace sized by a query under the same limit must do, whatever has changed alignment. */
    const size_t limit = exec->max_workspace ? exec->max_workspace : SIZE_MAX;
    const size_t given = exec->max_workspace && exec->workspace ? exec->workspace_size : SIZE_MAX;

    call->measuring = true;
    call->workspace = ef_stand_in(0);
    for (call->block_bytes = call->runtime->block_bytes;; call->block_bytes /= 2) {
        call->used = call->peak = call->saved_bytes = 0;
        call->general = false;
        if (exec->query) call->query = (ef_query){0};
        plan(call, problem);
        const size_t needed = call->peak ? (size_t)call->peak + EF_WORKSPACE_ALIGNMENT - 1 : 0;
        const bool fits = needed <= given && needed + (size_t)call->saved_bytes <= limit;
        if (fits || call->block_bytes == 0 || call->status != EF_OK) return needed;
    }
}

static bool check_workspace(ef_call *call, size_t needed) {
    const ef_exec *exec = &call->exec;
    if (call->peak >= EF_MAX_BYTES) return ef_refuse(call, "the workspace's byte count overflows");
    const size_t together = needed + (size_t)call->saved_bytes;
    if (exec->max_workspace && together > exec->max_workspace)
        return ef_fail(call, EF_WORKSPACE_TOO_SMALL,
                       "exec.max_workspace is %zu bytes, but the smallest plan needs %zu",
                       exec->max_workspace, together);
    if (exec->workspace && !exec->query && needed > exec->workspace_size)
        return ef_fail(call, EF_WORKSPACE_TOO_SMALL,
                       "exec.workspace has %zu bytes, but the call needs %zu", exec->workspace_size,
                       needed);
    return call->status == EF_OK;
}

static void execute(ef_call *call, ef_plan *plan, const void *problem, size_t needed) {
    char *memory = call->exec.workspace;
    const bool own = !memory && needed > 0;
    if (own) memory = call->runtime->allocate(call, needed);
    if (own && !memory) return;

    call->measuring = false;
    call->used = call->saved_bytes = 0;
    if (needed > 0) call->workspace = memory + (-(uintptr_t)memory % EF_WORKSPACE_ALIGNMENT);
    plan(call, problem);
    if (own) call->runtime->release(call, memory);
}

ef_status ef_run(ef_call *call, ef_plan *plan, const void *problem) {
    if (call->status != EF_OK || !find_runtime(call) || !call->runtime->enter(call))
        return call->status;
    const size_t needed = measure(call, plan, problem);
    if (check_workspace(call, needed)) {
        if (call->exec.query) {
            call->query.workspace_size = needed;
            call->query.saved_size = (size_t)call->saved_bytes;
            call->query.path = call->general ? EF_PATH_GENERAL : EF_PATH_TUNED;
            export(call->exec.query, &call->query, sizeof call->query);
        } else {
            execute(call, plan, problem, needed);
        }
    }
    call->runtime->leave(call);
    return call->status;
}

ef_status ef_describe_device(ef_device device, ef_device_info *info) {
    ef_call call = {.name = __func__, .device = device};
    if (!ef_valid_device(device)) ef_refuse(&call, "device %" PRId32 " is invalid", device);
    if (call.status != EF_OK || stated_size(&call, "info", info) == 0 || !find_runtime(&call))
        return call.status;

    ef_device_info answer = {0};
    call.runtime->describe(&call, &answer);
    if (call.status == EF_OK) export(info, &answer, sizeof answer);
    return call.status;
}
