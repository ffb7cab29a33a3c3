/* The CUDA driver, loaded on first use. */
#ifndef EF_CUDA_RUNTIME_DRIVER_H
#define EF_CUDA_RUNTIME_DRIVER_H

#include <cudaTypedefs.h>

#include "core/call.h"

/* The functions that we call, each with the version of its signature in CUDA 12.0. */
// clang-format off
#define EF_DRIVER_FUNCTIONS(X) \
    X(cuCtxGetCurrent, 4000) \
    X(cuCtxGetDevice, 2000) \
    X(cuCtxGetId, 12000) \
    X(cuCtxSetCurrent, 4000) \
    X(cuDeviceGet, 2000) \
    X(cuDeviceGetAttribute, 2000) \
    X(cuDeviceGetCount, 2000) \
    X(cuDeviceGetName, 2000) \
    X(cuDevicePrimaryCtxRetain, 7000) \
    X(cuDeviceTotalMem, 3020) \
    X(cuGetErrorString, 6000) \
    X(cuInit, 2000) \
    X(cuKernelGetAttribute, 12000) \
    X(cuKernelGetFunction, 12000) \
    X(cuKernelSetAttribute, 12000) \
    X(cuLaunchKernelEx, 11060) \
    X(cuLibraryGetKernel, 12000) \
    X(cuLibraryLoadData, 12000) \
    X(cuLibraryUnload, 12000) \
    X(cuMemAllocFromPoolAsync, 11020) \
    X(cuMemFreeAsync, 11020) \
    X(cuMemPoolCreate, 11020) \
    X(cuMemPoolSetAttribute, 11020) \
    X(cuOccupancyMaxPotentialClusterSize, 11070) \
    X(cuStreamGetCtx, 9020) \
    X(cuTensorMapEncodeTiled, 12000) \
    X(cuThreadExchangeStreamCaptureMode, 10010)
// clang-format on

/* Valid once ef_cuda_load_driver has succeeded. */
typedef struct ef_cuda_driver {
#define EF_FIELD(name, version) PFN_##name##_v##version name;
    EF_DRIVER_FUNCTIONS(EF_FIELD)
#undef EF_FIELD

    /* Null before CUDA 12.4, which has no green contexts either. */
    PFN_cuCtxGetDevResource_v12040 cuCtxGetDevResource;

    int version; /* 1000 * major + 10 * minor */
    int device_count;
} ef_cuda_driver;

extern ef_cuda_driver ef_driver;

/* Fails the call with EF_DEVICE_UNAVAILABLE and the reason, if there is no driver that works. */
bool ef_cuda_load_driver(ef_call *call);

/* Whether `result` is success. If not, the call fails with this status and "what: reason". */
bool ef_cuda_require(ef_call *call, ef_status status, CUresult result, const char *what);

static inline bool ef_cuda_check(ef_call *call, CUresult result, const char *what) {
    return result == CUDA_SUCCESS || ef_cuda_require(call, EF_DEVICE_FAILURE, result, what);
}

#endif
