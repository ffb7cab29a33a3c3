/* The CUDA driver, loaded on first use. */
#ifndef EF_CUDA_RUNTIME_DRIVER_H
#define EF_CUDA_RUNTIME_DRIVER_H

#include <cudaTypedefs.h>

#include "core/call.h"

/* Its functions as of CUDA 12.0. Valid once ef_cuda_load_driver has succeeded. */
typedef struct ef_cuda_driver {
    PFN_cuCtxGetCurrent_v4000 cuCtxGetCurrent;
    PFN_cuCtxGetDevice_v2000 cuCtxGetDevice;
    PFN_cuCtxGetId_v12000 cuCtxGetId;
    PFN_cuCtxSetCurrent_v4000 cuCtxSetCurrent;
    PFN_cuDeviceGet_v2000 cuDeviceGet;
    PFN_cuDeviceGetAttribute_v2000 cuDeviceGetAttribute;
    PFN_cuDeviceGetCount_v2000 cuDeviceGetCount;
    PFN_cuDeviceGetName_v2000 cuDeviceGetName;
    PFN_cuDevicePrimaryCtxRetain_v7000 cuDevicePrimaryCtxRetain;
    PFN_cuDeviceTotalMem_v3020 cuDeviceTotalMem;
    PFN_cuGetErrorString_v6000 cuGetErrorString;
    PFN_cuInit_v2000 cuInit;
    PFN_cuKernelGetFunction_v12000 cuKernelGetFunction;
    PFN_cuKernelSetAttribute_v12000 cuKernelSetAttribute;
    PFN_cuLaunchKernelEx_v11060 cuLaunchKernelEx;
    PFN_cuLibraryGetKernel_v12000 cuLibraryGetKernel;
    PFN_cuLibraryLoadData_v12000 cuLibraryLoadData;
    PFN_cuLibraryUnload_v12000 cuLibraryUnload;
    PFN_cuMemAllocFromPoolAsync_v11020 cuMemAllocFromPoolAsync;
    PFN_cuMemFreeAsync_v11020 cuMemFreeAsync;
    PFN_cuMemPoolCreate_v11020 cuMemPoolCreate;
    PFN_cuMemPoolSetAttribute_v11020 cuMemPoolSetAttribute;
    PFN_cuOccupancyMaxPotentialClusterSize_v11070 cuOccupancyMaxPotentialClusterSize;
    PFN_cuStreamGetCtx_v9020 cuStreamGetCtx;
    PFN_cuTensorMapEncodeTiled_v12000 cuTensorMapEncodeTiled;
    PFN_cuThreadExchangeStreamCaptureMode_v10010 cuThreadExchangeStreamCaptureMode;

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
