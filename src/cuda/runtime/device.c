#include "cuda/runtime/device.h"

#include <pthread.h>
#include <stdatomic.h>

#include "cuda/runtime/architectures.h"

static pthread_mutex_t device_lock = PTHREAD_MUTEX_INITIALIZER;
static ef_cuda_device devices[EF_CUDA_MAX_DEVICES];
static atomic_bool device_is_known[EF_CUDA_MAX_DEVICES];

static int attribute(const ef_cuda_device *device, CUdevice_attribute which) {
    int value = 0;
    ef_driver.cuDeviceGetAttribute(&value, which, device->handle);
    return value;
}

/* Machine code serves the later minor versions of its major one, except on a Tegra. */
static bool has_machine_code(const ef_cuda_device *device) {
    const int *built = ef_built_architectures()->machine_code;
    const bool is_tegra = attribute(device, CU_DEVICE_ATTRIBUTE_INTEGRATED) && device->major < 12;
    for (int i = 0; i < EF_MAX_ARCHITECTURES; i++)
        if (built[i] / 10 == device->major &&
            (is_tegra ? built[i] % 10 == device->minor : built[i] % 10 <= device->minor))
            return true;
    return false;
}

static bool has_ptx(const ef_cuda_device *device) {
    const int *built = ef_built_architectures()->ptx;
    for (int i = 0; i < EF_MAX_ARCHITECTURES; i++)
        if (built[i] > 0 && built[i] <= 10 * device->major + device->minor) return true;
    return false;
}

/* Otherwise every launch would fail, with a number for a reason. */
static bool check_architecture(ef_call *call, const ef_cuda_device *device) {
    const int ordinal = device->ordinal, capability = 10 * device->major + device->minor;
    if (device->major < 8)
        return ef_fail(call, EF_DEVICE_UNAVAILABLE,
                       "CUDA device %d is sm_%d, and the oldest that works is sm_80", ordinal,
                       capability);
    if (device->has_machine_code) return true;
    if (!has_ptx(device))
        return ef_fail(call, EF_DEVICE_UNAVAILABLE,
                       "CUDA device %d is sm_%d, and this build has only %s; build again with "
                       "EPIFUSE_CUDA_ARCHITECTURES=%d",
                       ordinal, capability, ef_built_architectures()->names, capability);
    /* A driver cannot compile the PTX of a toolkit that is newer than itself. */
    const int toolkit = ef_built_architectures()->toolkit_version;
    return ef_driver.version >= toolkit ||
           ef_fail(call, EF_DEVICE_UNAVAILABLE,
                   "CUDA device %d is sm_%d, for which this build has only PTX of CUDA %d.%d, and "
                   "the driver supports %d.%d; update the driver, or build again with "
                   "EPIFUSE_CUDA_ARCHITECTURES=%d",
                   ordinal, capability, toolkit / 1000, toolkit % 1000 / 10,
                   ef_driver.version / 1000, ef_driver.version % 1000 / 10, capability);
}

/* Makes a Hopper GPU pass for the one whose code this build has. */
static bool imitate(ef_call *call, ef_cuda_device *device, int capability) {
    if (device->major != 9)
        return ef_fail(
            call, EF_DEVICE_UNAVAILABLE,
            "CUDA device %d is sm_%d%d, and a build with EPIFUSE_CUDA_IMITATE needs sm_90",
            device->ordinal, device->major, device->minor);
    device->is_imitated = true;
    device->major = capability / 10;
    device->minor = capability % 10;
    if (capability == 80 || capability == 87)
        device->shared_bytes = 164 << 10;
    else if (device->major == 8 || device->major == 12)
        device->shared_bytes = 100 << 10;
    return true;
}

static bool examine(ef_call *call, ef_cuda_device *device, int ordinal) {
    device->ordinal = ordinal;
    if (!ef_cuda_require(call, EF_DEVICE_UNAVAILABLE,
                         ef_driver.cuDeviceGet(&device->handle, ordinal),
                         "finding the CUDA device"))
        return false;
    device->major = attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
    device->minor = attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    device->l2_bytes = attribute(device, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
    device->shared_bytes =
        attribute(device, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
    device->multiprocessors = attribute(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    device->largest_cluster = 1;

    const ef_architectures *built = ef_built_architectures();
    if (built->imitated && !imitate(call, device, built->imitated)) return false;
    device->is_hopper = device->major == 9 && device->minor == 0 && built->has_hopper_kernels;
    device->has_machine_code = has_machine_code(device);
    return check_architecture(call, device);
}

const ef_cuda_device *ef_cuda_find_device(ef_call *call) {
    if (!ef_cuda_load_driver(call)) return NULL;
    const int ordinal = call->device - EF_CUDA(0);
    const int usable = (int)ef_min(ef_driver.device_count, EF_CUDA_MAX_DEVICES);
    if (ordinal >= usable) {
        ef_fail(call, EF_DEVICE_UNAVAILABLE, "there is no CUDA device %d: %d %s visible", ordinal,
                usable, usable == 1 ? "is" : "are");
        return NULL;
    }
    if (atomic_load(&device_is_known[ordinal])) return &devices[ordinal];

    pthread_mutex_lock(&device_lock);
    const bool is_known =
        atomic_load(&device_is_known[ordinal]) || examine(call, &devices[ordinal], ordinal);
    atomic_store(&device_is_known[ordinal], is_known);
    pthread_mutex_unlock(&device_lock);
    return is_known ? &devices[ordinal] : NULL;
}
