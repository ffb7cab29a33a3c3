/* Embedded kernels, and how to launch them on the call's device and stream. */
#ifndef EF_CUDA_RUNTIME_LAUNCH_H
#define EF_CUDA_RUNTIME_LAUNCH_H

#include <stdatomic.h>

#include "core/call.h"

/* One fatbin, loaded when one of its kernels is first launched. The build embeds
 * src/cuda/FOLDER/NAME.cu as `ef_image_FOLDER_NAME`. */
typedef struct ef_cuda_image {
    const void *fatbin;
    _Atomic(void *) library;
} ef_cuda_image;

/* An extern "C" kernel that takes one struct by value. Define it statically, with the first
 * fields; the rest is filled in on first use. */
typedef struct ef_cuda_kernel {
    ef_cuda_image *image;
    const char *name;
    int32_t shared_bytes; /* the most dynamic shared memory that any launch asks for */
    bool wide_clusters;   /* some launch on sm_90 has clusters of more than 8 blocks */
    _Atomic(void *) handle;
    _Atomic(uint64_t) prepared_devices; /* a bit per ordinal */
} ef_cuda_kernel;

/* Other streams may hold any part of the GPU for any time, so only a cluster's blocks are sure to
 * run together. No block may depend on another that has not started. */
typedef struct ef_cuda_grid {
    int64_t blocks;
    int32_t threads;
    int32_t shared_bytes;
    int32_t cluster; /* blocks per cluster; 0 or 1 for none */
    bool pdl;        /* programmatic dependent launch: the kernel runs griddepcontrol.wait first */
} ef_cuda_grid;

/* Names the kernel for a query, and launches it if the call is running. */
void ef_cuda_launch(ef_call *call, ef_cuda_kernel *kernel, ef_cuda_grid grid,
                    const void *parameters);

/* Sets `count` words to `value`. Unlike a memset, it lets the next kernel start early. */
void ef_cuda_fill(ef_call *call, uint32_t *words, uint32_t value, int64_t count);

/* The most blocks of a cluster that the current context can run, even if each fills a
 * multiprocessor. For sm_90 and later. */
int ef_cuda_largest_cluster(ef_call *call);

#endif
