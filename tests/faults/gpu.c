/* A driver for GPUs that do nothing. */
#include <cuda.h>
#include <dlfcn.h>
#include <string.h>

#include "cuda/runtime/architectures.h"
#include "faults.h"

static bool is_named(const char *name, const char *wanted) {
    return name && strcmp(name, wanted) == 0;
}

static CUresult succeed(void) { return CUDA_SUCCESS; }
static CUresult fail(void) { return (CUresult)machine.gpu.error; }

static CUresult get_version(int *version) {
    *version = machine.gpu.driver_version;
    return CUDA_SUCCESS;
}

static CUresult get_count(int *count) {
    *count = machine.gpu.count;
    return CUDA_SUCCESS;
}

/* Of a multiprocessor. */
static int shared_bytes(void) {
    const int major = machine.gpu.major;
    if (major == 8 && machine.gpu.minor == 0) return 164 << 10;
    return major == 8 || major == 12 ? 100 << 10 : 228 << 10;
}

/* Apart from the capability and the shared memory, those of an H100. */
static CUresult get_attribute(int *value, CUdevice_attribute which) {
    switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = machine.gpu.major; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = machine.gpu.minor; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 132; break;
    case CU_DEVICE_ATTRIBUTE_INTEGRATED: *value = machine.gpu.is_tegra; break;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: *value = 50 << 20; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: *value = shared_bytes(); break;
    default: return CUDA_ERROR_INVALID_VALUE;
    }
    return CUDA_SUCCESS;
}

static CUresult give_handle(void **handle) {
    *handle = &machine.gpu;
    return CUDA_SUCCESS;
}

static CUresult get_device(CUdevice *device, int ordinal) {
    *device = ordinal;
    return CUDA_SUCCESS;
}

static CUresult retain_primary(intptr_t *context, CUdevice device) {
    *context = FAKE_PRIMARY_CONTEXT + device;
    machine.gpu.retained |= 1U << (unsigned)device;
    return CUDA_SUCCESS;
}

static CUresult get_context(intptr_t *context) {
    *context = machine.gpu.context;
    return CUDA_SUCCESS;
}

static CUresult set_context(intptr_t context) {
    machine.gpu.context = context;
    return CUDA_SUCCESS;
}

static CUresult get_context_of_stream(intptr_t stream, intptr_t *context) {
    *context = stream;
    return CUDA_SUCCESS;
}

static CUresult get_context_id(intptr_t context, unsigned long long *id) {
    *id = (unsigned long long)context;
    return CUDA_SUCCESS;
}

static bool is_green(void) { return machine.gpu.context == FAKE_GREEN_CONTEXT; }

static CUresult get_current_device(CUdevice *device) {
    *device = is_green() ? 0 : (CUdevice)machine.gpu.context - FAKE_PRIMARY_CONTEXT;
    return machine.gpu.context ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

static CUresult get_share(intptr_t context, CUdevResource *resource) {
    resource->sm.smCount = context == FAKE_GREEN_CONTEXT ? (unsigned)machine.gpu.share : 132;
    return CUDA_SUCCESS;
}

static CUresult get_largest_cluster(int *blocks) {
    *blocks = machine.gpu.major < 9    ? 1
              : is_green()             ? machine.gpu.largest_cluster
              : machine.gpu.major == 9 ? 16
                                       : 8;
    return CUDA_SUCCESS;
}

static CUresult allocate(CUdeviceptr *address) {
    *address = (CUdeviceptr)1 << 40U;
    machine.gpu.live_allocations++;
    return CUDA_SUCCESS;
}

static CUresult release(void) {
    machine.gpu.live_allocations--;
    return CUDA_SUCCESS;
}

/* No launch may be cooperative, since that waits until the whole grid fits. */
static CUresult launch(const CUlaunchConfig *grid) {
    machine.gpu.launches++;
    machine.gpu.launched_in = machine.gpu.context;
    int largest_cluster;
    get_largest_cluster(&largest_cluster);
    for (const CUlaunchAttribute *each = grid->attrs; each < grid->attrs + grid->numAttrs; each++) {
        if (each->id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE)
            return CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE;
        if (each->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION &&
            each->value.clusterDim.x > (unsigned)largest_cluster)
            return CUDA_ERROR_INVALID_CLUSTER_SIZE;
    }
    const bool valid = grid->gridDimX >= 1 && grid->gridDimX <= INT32_MAX && grid->blockDimX >= 1 &&
                       grid->blockDimX <= 1024 &&
                       grid->sharedMemBytes <= (unsigned)shared_bytes() - 1024;
    return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

/* The documented limits of a tensor map. */
static CUresult encode_map(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *data,
                           const cuuint64_t *shape, const cuuint64_t *strides,
                           const cuuint32_t *box) {
    (void)type;
    bool valid = (uintptr_t)map % 64 == 0 && (uintptr_t)data % 16 == 0 && rank >= 1 && rank <= 5;
    for (cuuint32_t axis = 0; valid && axis < rank; axis++)
        valid = shape[axis] >= 1 && shape[axis] <= (cuuint64_t)1 << 32U && box[axis] >= 1 &&
                box[axis] <= 256 &&
                (axis == 0 || (strides[axis - 1] % 16 == 0 && strides[axis - 1] >> 40U == 0));
    return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static const fake_function driver_functions[] = {
    {"cuCtxGetCurrent", (stand_in)get_context},
    {"cuCtxGetDevResource", (stand_in)get_share},
    {"cuCtxGetDevice", (stand_in)get_current_device},
    {"cuCtxGetId", (stand_in)get_context_id},
    {"cuCtxSetCurrent", (stand_in)set_context},
    {"cuDeviceGet", (stand_in)get_device},
    {"cuDeviceGetAttribute", (stand_in)get_attribute},
    {"cuDeviceGetCount", (stand_in)get_count},
    {"cuDevicePrimaryCtxRetain", (stand_in)retain_primary},
    {"cuDriverGetVersion", (stand_in)get_version},
    {"cuLaunchKernelEx", (stand_in)launch},
    {"cuLibraryGetKernel", (stand_in)give_handle},
    {"cuLibraryLoadData", (stand_in)give_handle},
    {"cuMemAllocFromPoolAsync", (stand_in)allocate},
    {"cuMemFreeAsync", (stand_in)release},
    {"cuMemPoolCreate", (stand_in)give_handle},
    {"cuOccupancyMaxPotentialClusterSize", (stand_in)get_largest_cluster},
    {"cuStreamGetCtx", (stand_in)get_context_of_stream},
    {"cuTensorMapEncodeTiled", (stand_in)encode_map},
    {0},
};

static stand_in find_function(const fake_function *functions, const char *name) {
    if (is_named(machine.gpu.missing, name)) return NULL;
    if (is_named(machine.gpu.failing, name)) return (stand_in)fail;
    for (; functions->name; functions++)
        if (is_named(functions->name, name)) return functions->address;
    return (stand_in)succeed;
}

static CUresult get_address(const char *name, void **address) {
    const stand_in found = find_function(driver_functions, name);
    memcpy(address, &found, sizeof found);
    return CUDA_SUCCESS;
}

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
__typeof__(dlopen) __wrap_dlopen, __real_dlopen;
__typeof__(dlsym) __wrap_dlsym, __real_dlsym;
__typeof__(ef_built_architectures) __wrap_ef_built_architectures;

const ef_architectures *__wrap_ef_built_architectures(void) {
    static ef_architectures all = {{80, 90, 100, 120}, {80, 90}, 0, true, "all", 0};
    static const ef_architectures ampere = {{80}, {0}, 0, false, "sm_80", 0};
    all.toolkit_version = machine.gpu.toolkit_version;
    return machine.gpu.is_built_for_sm_80 ? &ampere : &all;
}

void *__wrap_dlopen(const char *name, int mode) {
    if (is_named(name, "libcuda.so.1") && machine.gpu.installed) return &machine.gpu;
    if (strstr(name, "libcublasLt") && machine.cublas.ranked[0].id) return &machine.cublas;
    const bool hidden = strstr(name, "libcuda") || strstr(name, "libcublasLt");
    return __real_dlopen(hidden ? "/absent/library.so" : name, mode);
}

void *__wrap_dlsym(void *library, const char *name) {
    if (library != &machine.gpu && library != &machine.cublas) return __real_dlsym(library, name);
    stand_in found =
        find_function(library == &machine.gpu ? driver_functions : cublas_functions, name);
    if (found && is_named(name, "cuGetProcAddress_v2")) found = (stand_in)get_address;
    void *address = NULL;
    memcpy(&address, &found, sizeof found);
    return address;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
