/* Loads embedded kernels on first use, and launches them. */
#include "cuda/runtime/context.h"
#include "cuda/runtime/fill_parameters.h"

/* Libraries and their kernels belong to no context, so one handle serves every device. Threads may
 * race to load an image: the first to finish wins. */
static CUlibrary library_of(ef_call *call, ef_cuda_image *image) {
    void *winner = atomic_load(&image->library);
    if (winner) return winner;

    CUlibrary library;
    const CUresult result =
        ef_driver.cuLibraryLoadData(&library, image->fatbin, NULL, NULL, 0, NULL, NULL, 0);
    if (!ef_cuda_check(call, result, "loading the kernels")) return NULL;
    if (atomic_compare_exchange_strong(&image->library, &winner, library)) return library;
    ef_driver.cuLibraryUnload(library);
    return winner;
}

/* What the driver of an imitated GPU would say to the kernel's static and dynamic shared memory. */
static CUresult fit_shared_memory(const ef_cuda_device *device, CUkernel kernel,
                                  int dynamic_bytes) {
    int static_bytes = 0;
    ef_driver.cuKernelGetAttribute(&static_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, kernel,
                                   device->handle);
    return static_bytes + dynamic_bytes <= ef_block_shared_bytes(device) ? CUDA_SUCCESS
                                                                         : CUDA_ERROR_INVALID_VALUE;
}

/* The kernel, loaded and allowed its shared memory on the call's device. Null after ef_fail. */
static CUfunction function_of(ef_call *call, ef_cuda_kernel *kernel) {
    const ef_cuda_device *device = ef_cuda_device_of(call);
    const uint64_t device_bit = UINT64_C(1) << device->ordinal;
    if (atomic_load(&kernel->prepared_devices) & device_bit) return atomic_load(&kernel->handle);

    CUlibrary library = library_of(call, kernel->image);
    if (!library) return NULL;
    CUkernel handle;
    CUresult result = ef_driver.cuLibraryGetKernel(&handle, library, kernel->name);
    const int shared_bytes = (int)ef_min(kernel->shared_bytes, ef_block_shared_bytes(device));
    if (result == CUDA_SUCCESS && device->is_imitated)
        result = fit_shared_memory(device, handle, shared_bytes);
    if (result == CUDA_SUCCESS && kernel->shared_bytes > 0)
        result = ef_driver.cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                                shared_bytes, handle, device->handle);
    if (result == CUDA_SUCCESS && kernel->wide_clusters && device->major == 9)
        result = ef_driver.cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED,
                                                1, handle, device->handle);
    if (!ef_cuda_check(call, result, kernel->name)) return NULL;

    atomic_store(&kernel->handle, handle);
    atomic_fetch_or(&kernel->prepared_devices, device_bit);
    return (CUfunction)handle;
}

static CUlaunchConfig configure(const ef_call *call, ef_cuda_grid grid,
                                CUlaunchAttribute *attributes) {
    unsigned count = 0;
    if (grid.cluster > 1)
        attributes[count++] = (CUlaunchAttribute){
            .id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
            .value.clusterDim = {.x = (unsigned)grid.cluster, .y = 1, .z = 1},
        };
    if (grid.pdl && ef_cuda_device_of(call)->major >= 9)
        attributes[count++] = (CUlaunchAttribute){
            .id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            .value.programmaticStreamSerializationAllowed = 1,
        };

    /* The driver refuses a grid that is too large, provided that it does not wrap around. */
    const unsigned blocks = (unsigned)ef_min(grid.blocks, UINT32_MAX);
    return (CUlaunchConfig){blocks,
                            1,
                            1,
                            (unsigned)grid.threads,
                            1,
                            1,
                            (unsigned)grid.shared_bytes,
                            call->exec.stream,
                            attributes,
                            count};
}

void ef_cuda_launch(ef_call *call, ef_cuda_kernel *kernel, ef_cuda_grid grid,
                    const void *parameters) {
    ef_name_kernel(call, kernel->name);
    if (!ef_running(call)) return;
    CUfunction function = function_of(call, kernel);
    if (!function) return;

    CUlaunchAttribute attributes[2];
    const CUlaunchConfig configuration = configure(call, grid, attributes);
    void *arguments[] = {(void *)parameters};
    ef_cuda_check(call, ef_driver.cuLaunchKernelEx(&configuration, function, arguments, NULL),
                  kernel->name);
}

extern ef_cuda_image ef_image_runtime_fill;
static ef_cuda_kernel fill = {
    .image = &ef_image_runtime_fill, .name = "ef_fill", .wide_clusters = true};

void ef_cuda_fill(ef_call *call, uint32_t *words, uint32_t value, int64_t count) {
    const ef_cuda_grid grid = {ef_divide_up(count, EF_FILL_BLOCK_WORDS), EF_FILL_THREADS,
                               .pdl = true};
    ef_cuda_launch(call, &fill, grid, &(ef_fill_parameters){words, count, value});
}

/* The driver answers only for a kernel, so it is asked about the one that is quickest to load, with
 * so much shared memory that no two blocks fit on a multiprocessor. */
int ef_cuda_largest_cluster(ef_call *call) {
    enum { WIDEST = 16 };
    const ef_cuda_device *device = ef_cuda_device_of(call);
    CUkernel kernel = (CUkernel)function_of(call, &fill);
    if (!kernel) return 1;
    const ef_cuda_grid grid = {WIDEST, EF_FILL_THREADS, .shared_bytes = device->shared_bytes / 2};
    CUlaunchConfig configuration = configure(call, grid, NULL);
    configuration.hStream = NULL;
    CUfunction function;
    int blocks = 0;
    CUresult result = ef_driver.cuKernelSetAttribute(
        CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, grid.shared_bytes, kernel, device->handle);
    if (result == CUDA_SUCCESS) result = ef_driver.cuKernelGetFunction(&function, kernel);
    if (result == CUDA_SUCCESS)
        result = ef_driver.cuOccupancyMaxPotentialClusterSize(&blocks, function, &configuration);
    ef_cuda_check(call, result, "asking for the largest cluster");
    return (int)ef_min(ef_max(blocks, 1), WIDEST);
}
