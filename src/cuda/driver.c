/* Loads the driver, opens devices, and brackets each call with the right context. */
#include "cuda/driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

ef_cuda_driver ef_driver;

/* The signatures in ef_cuda_driver are those of this version, whatever the driver's own is. */
enum { INTERFACE_VERSION = 12000 };

#define ENTRY(name)                                                                                \
    { #name, &ef_driver.name }
static const struct {
    const char *name;
    void *slot;
} entries[] = {
    ENTRY(cuCtxGetCurrent),
    ENTRY(cuCtxSetCurrent),
    ENTRY(cuDeviceGet),
    ENTRY(cuDeviceGetAttribute),
    ENTRY(cuDeviceGetCount),
    ENTRY(cuDeviceGetName),
    ENTRY(cuDevicePrimaryCtxRetain),
    ENTRY(cuDeviceTotalMem),
    ENTRY(cuGetErrorString),
    ENTRY(cuInit),
    ENTRY(cuKernelSetAttribute),
    ENTRY(cuLaunchKernelEx),
    ENTRY(cuLibraryGetKernel),
    ENTRY(cuLibraryLoadData),
    ENTRY(cuLibraryUnload),
    ENTRY(cuMemAllocFromPoolAsync),
    ENTRY(cuMemFreeAsync),
    ENTRY(cuMemPoolCreate),
    ENTRY(cuMemPoolSetAttribute),
    ENTRY(cuMemsetD8Async),
    ENTRY(cuTensorMapEncodeTiled),
    ENTRY(cuThreadExchangeStreamCaptureMode),
};

static const char fork_message[] = "CUDA cannot be used in the forked child of a process that has "
                                   "used it; spawn the child instead";

static pthread_once_t driver_once = PTHREAD_ONCE_INIT;
static char driver_failure[256]; /* empty if the driver works */
static int device_count;
static bool forked;

static pthread_mutex_t device_lock = PTHREAD_MUTEX_INITIALIZER;
static ef_cuda_device devices[EF_CUDA_MAX_DEVICES];
static atomic_bool device_is_open[EF_CUDA_MAX_DEVICES];

static _Thread_local CUstreamCaptureMode callers_capture_mode;

static const char *reason(CUresult result) {
    const char *text = NULL;
    ef_driver.cuGetErrorString(result, &text);
    return text ? text : "unknown error";
}

static bool check(ef_call *call, ef_status status, CUresult result, const char *what) {
    return result == CUDA_SUCCESS ||
           ef_fail(call, status, "%s: %s (CUDA error %d)", what, reason(result), (int)result);
}

bool ef_cuda_check(ef_call *call, CUresult result, const char *what) {
    return check(call, EF_DEVICE_FAILURE, result, what);
}

/* ---- The driver ------------------------------------------------------------------------------ */

/* Fills in ef_driver, or else driver_failure. */
static bool find_entries(void *library) {
    PFN_cuDriverGetVersion_v2020 get_version;
    PFN_cuGetProcAddress_v12000 get_address;
    *(void **)&get_version = dlsym(library, "cuDriverGetVersion");
    *(void **)&get_address = dlsym(library, "cuGetProcAddress_v2");

    /* Machine code runs on any driver of its toolkit's major version or a later one. */
    int version = 0;
    if (get_version && get_version(&version) == CUDA_ERROR_STUB_LIBRARY) {
        (void)snprintf(driver_failure, sizeof driver_failure,
                       "no NVIDIA driver: the libcuda.so.1 that was found is the toolkit's stub");
        return false;
    }
    if (!get_address || version / 1000 < CUDA_VERSION / 1000) {
        (void)snprintf(
            driver_failure, sizeof driver_failure,
            "the NVIDIA driver is too old: it supports CUDA %d.%d, and this build needs %d.0",
            version / 1000, version % 1000 / 10, CUDA_VERSION / 1000);
        return false;
    }

    for (size_t i = 0; i < sizeof entries / sizeof *entries; i++) {
        void *address = NULL;
        get_address(entries[i].name, &address, INTERFACE_VERSION, CU_GET_PROC_ADDRESS_LEGACY_STREAM,
                    NULL);
        if (!address) {
            (void)snprintf(driver_failure, sizeof driver_failure, "the NVIDIA driver lacks %s",
                           entries[i].name);
            return false;
        }
        memcpy(entries[i].slot, &address, sizeof address);
    }
    return true;
}

static void note_fork(void) { forked = true; }

static void load_driver(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        (void)snprintf(driver_failure, sizeof driver_failure, "no NVIDIA driver: %s", dlerror());
        return;
    }
    if (!find_entries(library)) return;

    pthread_atfork(NULL, NULL, note_fork);
    CUresult result = ef_driver.cuInit(0);
    if (result == CUDA_SUCCESS) result = ef_driver.cuDeviceGetCount(&device_count);

    /* This is how the driver answers when another library used it before a fork. */
    if (result == CUDA_ERROR_NOT_INITIALIZED)
        (void)snprintf(driver_failure, sizeof driver_failure, "%s", fork_message);
    else if (result != CUDA_SUCCESS)
        (void)snprintf(driver_failure, sizeof driver_failure,
                       "the NVIDIA driver did not start: %s (CUDA error %d)", reason(result),
                       (int)result);
}

/* ---- Devices --------------------------------------------------------------------------------- */

static int attribute(const ef_cuda_device *device, CUdevice_attribute which) {
    int value = 0;
    ef_driver.cuDeviceGetAttribute(&value, which, device->handle);
    return value;
}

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

static bool open_device(ef_call *call, ef_cuda_device *device, int ordinal) {
    device->ordinal = ordinal;
    if (!check(call, EF_DEVICE_UNAVAILABLE, ef_driver.cuDeviceGet(&device->handle, ordinal),
               "finding the CUDA device"))
        return false;

    device->major = attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
    device->minor = attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    device->multiprocessors = attribute(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    device->l2_bytes = attribute(device, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
    device->shared_bytes =
        attribute(device, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
    if (device->major < 8)
        return ef_fail(call, EF_DEVICE_UNAVAILABLE,
                       "CUDA device %d is sm_%d%d, and the oldest that works is sm_80", ordinal,
                       device->major, device->minor);

    if (!check(call, EF_DEVICE_UNAVAILABLE,
               ef_driver.cuDevicePrimaryCtxRetain(&device->context, device->handle),
               "opening the CUDA device"))
        return false;
    device->pool = create_pool(device);
    return true;
}

/* Sets call->device_state, opening the device if no call has yet. */
static bool find_device(ef_call *call) {
    const int ordinal = call->device - EF_CUDA(0);
    const int usable = (int)ef_min(device_count, EF_CUDA_MAX_DEVICES);
    if (ordinal >= usable)
        return ef_fail(call, EF_DEVICE_UNAVAILABLE, "there is no CUDA device %d: %d %s visible",
                       ordinal, usable, usable == 1 ? "is" : "are");

    call->device_state = &devices[ordinal];
    if (atomic_load(&device_is_open[ordinal])) return true;

    pthread_mutex_lock(&device_lock);
    const bool is_open =
        atomic_load(&device_is_open[ordinal]) || open_device(call, &devices[ordinal], ordinal);
    atomic_store(&device_is_open[ordinal], is_open);
    pthread_mutex_unlock(&device_lock);
    return is_open;
}

/* ---- Calls ----------------------------------------------------------------------------------- */

/* The thread may have no context, or another device's, as autograd's threads often do. */
static bool switch_context(ef_call *call) {
    CUcontext ours = ef_cuda_device_of(call)->context;
    CUcontext callers = NULL;
    CUresult result = ef_driver.cuCtxGetCurrent(&callers);
    if (result == CUDA_SUCCESS && callers != ours) result = ef_driver.cuCtxSetCurrent(ours);
    call->device_resume = callers;
    return check(call, EF_DEVICE_UNAVAILABLE, result, "switching to the CUDA device");
}

bool ef_cuda_enter(ef_call *call) {
    pthread_once(&driver_once, load_driver);
    if (driver_failure[0] || forked)
        return ef_fail(call, EF_DEVICE_UNAVAILABLE, "CUDA device %d is unavailable: %s",
                       call->device - EF_CUDA(0), forked ? fork_message : driver_failure);

    /* While any thread captures a graph, the driver refuses whatever a replay would not repeat.
     * All we do of that kind is one-time set-up, ours or cuBLASLt's, which needs no repeating. */
    callers_capture_mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    ef_driver.cuThreadExchangeStreamCaptureMode(&callers_capture_mode);
    if (find_device(call) && switch_context(call)) {
        call->multiprocessors = ef_cuda_device_of(call)->multiprocessors;
        return true;
    }
    ef_driver.cuThreadExchangeStreamCaptureMode(&callers_capture_mode);
    return false;
}

void ef_cuda_leave(ef_call *call) {
    ef_driver.cuThreadExchangeStreamCaptureMode(&callers_capture_mode);
    if (call->device_resume != ef_cuda_device_of(call)->context)
        ef_driver.cuCtxSetCurrent(call->device_resume);
}

void *ef_cuda_allocate(ef_call *call, size_t bytes) {
    CUmemoryPool pool = ef_cuda_device_of(call)->pool;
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
