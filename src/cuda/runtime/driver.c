#include "cuda/runtime/driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

ef_cuda_driver ef_driver;

/* The signatures in ef_cuda_driver are those of this version, whatever the driver's own is. */
enum { INTERFACE_VERSION = 12000, GREEN_CONTEXTS_VERSION = 12040 };

#define ENTRY(name, version) {#name, &ef_driver.name},
static const struct {
    const char *name;
    void *slot;
} entries[] = {EF_DRIVER_FUNCTIONS(ENTRY)};

static const char fork_message[] = "CUDA cannot be used in the forked child of a process that has "
                                   "used it; spawn the child instead";

static pthread_once_t driver_once = PTHREAD_ONCE_INIT;
static char driver_failure[256]; /* empty if the driver works */
static bool forked;

__attribute__((format(printf, 1, 2))) static bool give_up(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(driver_failure, sizeof driver_failure, format, arguments);
    va_end(arguments);
    return false;
}

static const char *reason(CUresult result) {
    const char *text = NULL;
    ef_driver.cuGetErrorString(result, &text);
    return text ? text : "unknown error";
}

bool ef_cuda_require(ef_call *call, ef_status status, CUresult result, const char *what) {
    return result == CUDA_SUCCESS ||
           ef_fail(call, status, "%s: %s (CUDA error %d)", what, reason(result), (int)result);
}

/* Fills in ef_driver, or else driver_failure. */
static bool find_entries(void *library) {
    PFN_cuDriverGetVersion_v2020 get_version;
    PFN_cuGetProcAddress_v12000 get_address;
    *(void **)&get_version = dlsym(library, "cuDriverGetVersion");
    *(void **)&get_address = dlsym(library, "cuGetProcAddress_v2");

    /* Machine code runs on any driver of its toolkit's major version or a later one. */
    int version = 0;
    if (get_version && get_version(&version) == CUDA_ERROR_STUB_LIBRARY)
        return give_up("no NVIDIA driver: the libcuda.so.1 that was found is the toolkit's stub");
    if (!get_address || version / 1000 < CUDA_VERSION / 1000)
        return give_up(
            "the NVIDIA driver is too old: it supports CUDA %d.%d, and this build needs %d.0",
            version / 1000, version % 1000 / 10, CUDA_VERSION / 1000);

    for (size_t i = 0; i < sizeof entries / sizeof *entries; i++) {
        void *address = NULL;
        get_address(entries[i].name, &address, INTERFACE_VERSION, CU_GET_PROC_ADDRESS_LEGACY_STREAM,
                    NULL);
        if (!address) return give_up("the NVIDIA driver lacks %s", entries[i].name);
        memcpy(entries[i].slot, &address, sizeof address);
    }
    if (version >= GREEN_CONTEXTS_VERSION)
        get_address("cuCtxGetDevResource", (void **)&ef_driver.cuCtxGetDevResource,
                    GREEN_CONTEXTS_VERSION, CU_GET_PROC_ADDRESS_LEGACY_STREAM, NULL);
    ef_driver.version = version;
    return true;
}

static void note_fork(void) { forked = true; }

static void load_driver(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library) give_up("no NVIDIA driver: %s", dlerror());
    if (!library || !find_entries(library)) return;

    pthread_atfork(NULL, NULL, note_fork);
    CUresult result = ef_driver.cuInit(0);
    if (result == CUDA_SUCCESS) result = ef_driver.cuDeviceGetCount(&ef_driver.device_count);

    /* This is how the driver answers when another library used it before a fork. */
    if (result == CUDA_ERROR_NOT_INITIALIZED)
        give_up("%s", fork_message);
    else if (result != CUDA_SUCCESS)
        give_up("the NVIDIA driver did not start: %s (CUDA error %d)", reason(result), (int)result);
}

bool ef_cuda_load_driver(ef_call *call) {
    pthread_once(&driver_once, load_driver);
    if (!driver_failure[0] && !forked) return true;
    return ef_fail(call, EF_DEVICE_UNAVAILABLE, "CUDA device %d is unavailable: %s",
                   call->device - EF_CUDA(0), forked ? fork_message : driver_failure);
}
