#include "cuda/runtime/context.h"

#include <pthread.h>
#include <stdlib.h>

/* What the contexts of one device share. */
static struct device_record {
    _Atomic(CUcontext) primary;          /* retained only once a call has needed it */
    _Atomic(ef_cuda_context *) contexts; /* those that calls have run in, the newest first */
    CUmemoryPool pool; /* made with the first; null if the device has no stream-ordered allocator */
} records[EF_CUDA_MAX_DEVICES];

static pthread_mutex_t record_lock = PTHREAD_MUTEX_INITIALIZER;

static _Thread_local CUstreamCaptureMode callers_capture_mode;
static _Thread_local CUcontext callers_context, current_context;

/* ---- Choosing the context -------------------------------------------------------------------- */

static bool make_current(ef_call *call, CUcontext context) {
    if (context == current_context) return true;
    current_context = context;
    return ef_cuda_require(call, EF_DEVICE_UNAVAILABLE, ef_driver.cuCtxSetCurrent(context),
                           "switching to the CUDA device");
}

static bool is_current(const ef_cuda_device *device) {
    CUdevice current;
    return current_context && ef_driver.cuCtxGetDevice(&current) == CUDA_SUCCESS &&
           current == device->handle;
}

/* Threads may race to retain it, which only adds references that are never given up. */
static bool switch_to_primary(ef_call *call, const ef_cuda_device *device) {
    _Atomic(CUcontext) *known = &records[device->ordinal].primary;
    CUcontext primary = atomic_load(known);
    if (!primary && !ef_cuda_require(call, EF_DEVICE_UNAVAILABLE,
                                     ef_driver.cuDevicePrimaryCtxRetain(&primary, device->handle),
                                     "opening the CUDA device"))
        return false;
    atomic_store(known, primary);
    return make_current(call, primary);
}

/* A stream belongs to a context, but each context has its own default streams. The caller means
 * those of the current one, unless the thread has none or another device's, as autograd's do. */
static bool switch_context(ef_call *call, const ef_cuda_device *device) {
    CUstream stream = call->exec.stream;
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    if (!stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD)
        return is_current(device) || switch_to_primary(call, device);

    CUcontext owner = NULL;
    if (!ef_cuda_require(call, EF_INVALID_ARGUMENT, ef_driver.cuStreamGetCtx(stream, &owner),
                         "finding the context of exec.stream") ||
        !make_current(call, owner))
        return false;
    return is_current(device) ||
           ef_refuse(call, "exec.stream is on another device than the tensors (cuda:%d)",
                     device->ordinal);
}

/* ---- What we know of it ---------------------------------------------------------------------- */

/* A pool of our own, because the default one returns all its memory at each synchronisation and its
 * threshold is the application's to set. Ours keeps up to 1/32 of the device's memory. */
static CUmemoryPool create_pool(const ef_cuda_device *device) {
    const CUmemPoolProps properties = {
        .allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
        .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device->ordinal},
    };
    CUmemoryPool pool;
    if (ef_driver.cuMemPoolCreate(&pool, &properties) != CUDA_SUCCESS) return NULL;

    size_t total_bytes = 0;
    ef_driver.cuDeviceTotalMem(&total_bytes, device->handle);
    cuuint64_t kept_bytes = total_bytes / 32;
    ef_driver.cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &kept_bytes);
    return pool;
}

/* Asks how much of its device the current context has. */
static bool measure_share(ef_call *call, ef_cuda_context *context) {
    ef_cuda_device *device = &context->device;
    CUdevResource resource = {0};
    if (ef_driver.cuCtxGetDevResource &&
        ef_driver.cuCtxGetDevResource(current_context, &resource, CU_DEV_RESOURCE_TYPE_SM) ==
            CUDA_SUCCESS) {
        const int count = (int)resource.sm.smCount;
        context->is_share = count > 0 && count < device->multiprocessors;
        if (context->is_share) device->multiprocessors = count;
    }
    call->device_state = context;
    if (device->major >= 9) device->largest_cluster = ef_cuda_largest_cluster(call);
    return call->status == EF_OK;
}

static ef_cuda_context *find_known(struct device_record *record, unsigned long long id) {
    ef_cuda_context *context = atomic_load(&record->contexts);
    while (context && context->id != id) context = context->next;
    return context;
}

static ef_cuda_context *add_context(ef_call *call, const ef_cuda_device *device,
                                    unsigned long long id) {
    struct device_record *record = &records[device->ordinal];
    ef_cuda_context found = {.device = *device, .id = id, .next = atomic_load(&record->contexts)};
    if (!measure_share(call, &found)) return NULL;
    ef_cuda_context *context = calloc(1, sizeof *context);
    if (!context) {
        ef_fail(call, EF_OUT_OF_MEMORY, "cannot allocate the record of a CUDA context");
        return NULL;
    }
    *context = found;
    if (!context->next) record->pool = create_pool(device);
    atomic_store(&record->contexts, context);
    return context;
}

/* Sets call->device_state to the record of the current context. */
static bool find_context(ef_call *call, const ef_cuda_device *device) {
    struct device_record *record = &records[device->ordinal];
    unsigned long long id = 0;
    if (!ef_cuda_require(call, EF_DEVICE_UNAVAILABLE, ef_driver.cuCtxGetId(current_context, &id),
                         "identifying the CUDA context"))
        return false;
    ef_cuda_context *context = find_known(record, id);
    if (!context) {
        pthread_mutex_lock(&record_lock);
        context = find_known(record, id);
        if (!context) context = add_context(call, device, id);
        pthread_mutex_unlock(&record_lock);
    }
    call->device_state = context;
    return context != NULL;
}

/* ---- Calls ----------------------------------------------------------------------------------- */

bool ef_cuda_enter(ef_call *call) {
    const ef_cuda_device *device = ef_cuda_find_device(call);
    if (!device) return false;

    /* While any thread captures a graph, the driver refuses whatever a replay would not repeat.
     * All we do of that kind is one-time set-up, ours or cuBLASLt's, which needs no repeating. */
    callers_capture_mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    ef_driver.cuThreadExchangeStreamCaptureMode(&callers_capture_mode);
    callers_context = NULL;
    ef_driver.cuCtxGetCurrent(&callers_context);
    current_context = callers_context;
    if (switch_context(call, device) && find_context(call, device)) return true;
    ef_cuda_leave(call);
    return false;
}

void ef_cuda_leave(ef_call *call) {
    (void)call;
    ef_driver.cuThreadExchangeStreamCaptureMode(&callers_capture_mode);
    if (current_context != callers_context) ef_driver.cuCtxSetCurrent(callers_context);
}

void *ef_cuda_allocate(ef_call *call, size_t bytes) {
    CUmemoryPool pool = records[ef_cuda_device_of(call)->ordinal].pool;
    if (!pool) {
        ef_fail(call, EF_OUT_OF_MEMORY,
                "this device has no stream-ordered allocator, so give a workspace of %zu bytes",
                bytes);
        return NULL;
    }

    CUdeviceptr address = 0;
    const CUresult result =
        ef_driver.cuMemAllocFromPoolAsync(&address, bytes, pool, call->exec.stream);
    if (result == CUDA_ERROR_OUT_OF_MEMORY)
        ef_fail(call, EF_OUT_OF_MEMORY, "the device has no room for a workspace of %zu bytes",
                bytes);
    else if (ef_cuda_check(call, result, "allocating the workspace"))
        return (void *)(uintptr_t)address; /* NOLINT(performance-no-int-to-ptr) */
    return NULL;
}

void ef_cuda_release(ef_call *call, void *memory) {
    ef_cuda_check(call, ef_driver.cuMemFreeAsync((uintptr_t)memory, call->exec.stream),
                  "freeing the workspace");
}
