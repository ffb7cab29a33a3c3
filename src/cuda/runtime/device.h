/* What is known of a GPU without a context on it. */
#ifndef EF_CUDA_RUNTIME_DEVICE_H
#define EF_CUDA_RUNTIME_DEVICE_H

#include "cuda/runtime/driver.h"

enum { EF_CUDA_MAX_DEVICES = 64 }; /* the bits of ef_cuda_kernel.prepared_devices */

typedef struct ef_cuda_device {
    int ordinal;
    CUdevice handle;
    int major, minor;      /* the compute capability */
    bool is_hopper;        /* and this build has the kernels for it */
    bool has_machine_code; /* otherwise the driver compiles this build's PTX */
    bool is_imitated;      /* by a Hopper GPU; see EPIFUSE_CUDA_IMITATE */
    int shared_bytes;      /* of one multiprocessor */
    int64_t l2_bytes;

    /* A context may have only a share of the GPU, and its own copy of these two. */
    int multiprocessors;
    int largest_cluster; /* in blocks; 1 if there are no clusters, or no context to ask */
} ef_cuda_device;

/* The most that one block can have. The system keeps 1 KB for each. */
static inline int ef_block_shared_bytes(const ef_cuda_device *device) {
    return device->shared_bytes - 1024;
}

/* The call's device. Null after ef_fail, if it is missing or can run none of this build's code. */
const ef_cuda_device *ef_cuda_find_device(ef_call *call);

#endif
