/* The context that a call runs in: the caller's, which may be a green one with a share of the GPU.
 */
#ifndef EF_CUDA_RUNTIME_CONTEXT_H
#define EF_CUDA_RUNTIME_CONTEXT_H

#include "cuda/runtime/device.h"
#include "cuda/runtime/launch.h"

/* What call->device_state points to. It lasts as long as the process. */
typedef struct ef_cuda_context {
    ef_cuda_device device; /* as much of it as the context has */
    bool is_share;
    unsigned long long id; /* unlike its address, never given to another */
    _Atomic(void *) cublas_handle;
    struct ef_cuda_context *next;
} ef_cuda_context;

static inline ef_cuda_context *ef_cuda_context_of(const ef_call *call) {
    return call->device_state;
}

static inline const ef_cuda_device *ef_cuda_device_of(const ef_call *call) {
    return &ef_cuda_context_of(call)->device;
}

/* The entries of the same names in ef_runtime. */
bool ef_cuda_enter(ef_call *call);
void ef_cuda_leave(ef_call *call);
void *ef_cuda_allocate(ef_call *call, size_t bytes);
void ef_cuda_release(ef_call *call, void *memory);

#endif
