/* Finds cuBLASLt. The variable EPIFUSE_CUBLASLT names the library to use, or is "none". */
#include "cuda/runtime/cublas_library.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/runtime/context.h"

ef_cublas_library ef_cublas;

#define ENTRY(name) {#name, &ef_cublas.name},
static const struct {
    const char *name;
    void *slot;
} entries[] = {EF_CUBLAS_FUNCTIONS(ENTRY)};

static pthread_once_t library_once = PTHREAD_ONCE_INIT;
typedef enum library_state { MISSING, BROKEN, LOADED } library_state;
static library_state state;
static char description[256];

#define DESCRIBE(outcome, ...)                                                                     \
    ((void)snprintf(description, sizeof description, __VA_ARGS__), outcome)

static pthread_mutex_t handle_lock = PTHREAD_MUTEX_INITIALIZER;

/* The library is half a gigabyte, so a copy that is already in the process comes first. Otherwise
 * our own toolkit's version does, which the driver is known to support. */
static void *search(void) {
    const bool newer = CUDA_VERSION >= 13000;
    const char *const names[] = {
        newer ? "libcublasLt.so.13" : "libcublasLt.so.12",
        newer ? "libcublasLt.so.12" : "libcublasLt.so.13",
        "/usr/local/cuda/lib64/libcublasLt.so.13",
        "/usr/local/cuda/lib64/libcublasLt.so.12",
    };
    const int modes[] = {RTLD_LAZY | RTLD_NOLOAD, RTLD_LAZY};
    for (size_t mode = 0; mode < sizeof modes / sizeof *modes; mode++) {
        for (size_t name = 0; name < sizeof names / sizeof *names; name++) {
            void *library = dlopen(names[name], modes[mode]);
            if (library) return library;
        }
    }
    return NULL;
}

static library_state find_entries(void) {
    const char *chosen = getenv("EPIFUSE_CUBLASLT");
    if (chosen && !chosen[0]) chosen = NULL;
    if (chosen && strcmp(chosen, "none") == 0)
        return DESCRIBE(MISSING, "a plain kernel, as EPIFUSE_CUBLASLT is none");
    void *library = chosen ? dlopen(chosen, RTLD_LAZY) : search();
    if (!library && chosen) return DESCRIBE(BROKEN, "cannot load EPIFUSE_CUBLASLT: %s", dlerror());
    if (!library)
        return DESCRIBE(
            MISSING,
            "a slow plain kernel, as no cuBLASLt 12 or 13 was found; see EPIFUSE_CUBLASLT");
    for (size_t i = 0; i < sizeof entries / sizeof *entries; i++) {
        void *address = dlsym(library, entries[i].name);
        if (!address)
            return DESCRIBE(BROKEN, "%s lacks %s",
                            chosen ? "the library in EPIFUSE_CUBLASLT" : "cuBLASLt",
                            entries[i].name);
        memcpy(entries[i].slot, &address, sizeof address);
    }
    const size_t version = ef_cublas.cublasLtGetVersion();
    return DESCRIBE(LOADED, "cuBLASLt %zu.%zu.%zu", version / 10000, version / 100 % 100,
                    version % 100);
}

static void load_library(void) { state = find_entries(); }

const char *ef_cublas_description(void) {
    pthread_once(&library_once, load_library);
    return description;
}

bool ef_cublas_check(ef_call *call, cublasStatus_t status, const char *what) {
    return status == CUBLAS_STATUS_SUCCESS ||
           ef_fail(call, EF_DEVICE_FAILURE, "%s: %s (%s, status %d)", what,
                   ef_cublas.cublasLtGetStatusString(status), description, (int)status);
}

cublasLtHandle_t ef_cublas_handle(ef_call *call) {
    _Atomic(void *) *slot = &ef_cuda_context_of(call)->cublas_handle;
    cublasLtHandle_t handle = atomic_load(slot);
    if (handle) return handle;

    pthread_once(&library_once, load_library);
    if (state == BROKEN) ef_fail(call, EF_DEVICE_UNAVAILABLE, "%s", description);
    if (state != LOADED) return NULL;

    pthread_mutex_lock(&handle_lock);
    if (!atomic_load(slot) &&
        ef_cublas_check(call, ef_cublas.cublasLtCreate(&handle), "cublasLtCreate"))
        atomic_store(slot, handle);
    pthread_mutex_unlock(&handle_lock);
    return atomic_load(slot);
}
