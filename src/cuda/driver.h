/* The CUDA driver, loaded on first use, and what we keep for each device. */
#ifndef EF_CUDA_DRIVER_H
#define EF_CUDA_DRIVER_H

#include <cudaTypedefs.h>

#include "cuda/launch.h"

enum { EF_CUDA_MAX_DEVICES = 64 }; /* the bits of ef_cuda_kernel.prepared_devices */

/* What call->device_state points to. It never changes once a call has seen it. */
typedef struct ef_cuda_device {
    int ordinal;
    int multiprocessors;
    int major, minor; /* the compute capability */
    int64_t l2_bytes;
    int shared_bytes; /* of one multiprocessor */
    CUdevice handle;
    CUcontext context; /* the primary one, shared with the CUDA runtime */
    CUmemoryPool pool; /* null if the device has no stream-ordered allocator */
} ef_cuda_device;

/* The driver's functions as of CUDA 12.0. Valid between ef_cuda_enter and ef_cuda_leave. */
typedef struct ef_cuda_driver {
    PFN_cuCtxGetCurrent_v4000 cuCtxGetCurrent;
    PFN_cuCtxSetCurrent_v4000 cuCtxSetCurrent;
    PFN_cuDeviceGet_v2000 cuDeviceGet;
    PFN_cuDeviceGetAttribute_v2000 cuDeviceGetAttribute;
    PFN_cuDeviceGetCount_v2000 cuDeviceGetCount;
    PFN_cuDeviceGetName_v2000 cuDeviceGetName;
    PFN_cuDevicePrimaryCtxRetain_v7000 cuDevicePrimaryCtxRetain;
    PFN_cuDeviceTotalMem_v3020 cuDeviceTotalMem;
    PFN_cuGetErrorString_v6000 cuGetErrorString;
    PFN_cuInit_v2000 cuInit;
    PFN_cuKernelSetAttribute_v12000 cuKernelSetAttribute;
    PFN_cuLaunchKernelEx_v11060 cuLaunchKernelEx;
    PFN_cuLibraryGetKernel_v12000 cuLibraryGetKernel;
    PFN_cuLibraryLoadData_v12000 cuLibraryLoadData;
    PFN_cuLibraryUnload_v12000 cuLibraryUnload;
    PFN_cuMemAllocFromPoolAsync_v11020 cuMemAllocFromPoolAsync;
    PFN_cuMemFreeAsync_v11020 cuMemFreeAsync;
    PFN_cuMemPoolCreate_v11020 cuMemPoolCreate;
    PFN_cuMemPoolSetAttribute_v11020 cuMemPoolSetAttribute;
    PFN_cuMemsetD8Async_v3020 cuMemsetD8Async;
    PFN_cuTensorMapEncodeTiled_v12000 cuTensorMapEncodeTiled;
    PFN_cuThreadExchangeStreamCaptureMode_v10010 cuThreadExchangeStreamCaptureMode;
} ef_cuda_driver;

extern ef_cuda_driver ef_driver;

static inline const ef_cuda_device *ef_cuda_device_of(const ef_call *call) {
    return call->device_state;
}

/* Whether `result` is success. If not, the call fails with EF_DEVICE_FAILURE and "what: reason". */
bool ef_cuda_check(ef_call *call, CUresult result, const char *what);

/* The entries of the same names in ef_backend. */
bool ef_cuda_enter(ef_call *call);
void ef_cuda_leave(ef_call *call);
void *ef_cuda_allocate(ef_call *call, size_t bytes);
void ef_cuda_release(ef_call *call, void *memory);

#endif
