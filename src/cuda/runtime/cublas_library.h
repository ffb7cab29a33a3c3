/* The functions of cuBLASLt that we call, and its handle for each device. */
#ifndef EF_CUDA_RUNTIME_CUBLAS_LIBRARY_H
#define EF_CUDA_RUNTIME_CUBLAS_LIBRARY_H

#include <cublasLt.h>

#include "core/call.h"

// clang-format off
#define EF_CUBLAS_FUNCTIONS(X) \
    X(cublasLtCreate) \
    X(cublasLtGetStatusString) \
    X(cublasLtGetVersion) \
    X(cublasLtMatmul) \
    X(cublasLtMatmulAlgoConfigGetAttribute) \
    X(cublasLtMatmulAlgoGetHeuristic) \
    X(cublasLtMatmulDescCreate) \
    X(cublasLtMatmulDescDestroy) \
    X(cublasLtMatmulDescSetAttribute) \
    X(cublasLtMatmulPreferenceCreate) \
    X(cublasLtMatmulPreferenceDestroy) \
    X(cublasLtMatmulPreferenceSetAttribute) \
    X(cublasLtMatrixLayoutCreate) \
    X(cublasLtMatrixLayoutDestroy) \
    X(cublasLtMatrixLayoutSetAttribute)
// clang-format on

typedef struct ef_cublas_library {
#define EF_FIELD(name) __typeof__(name) *(name);
    EF_CUBLAS_FUNCTIONS(EF_FIELD)
#undef EF_FIELD
} ef_cublas_library;

/* Valid once ef_cublas_handle has returned a handle. */
extern ef_cublas_library ef_cublas;

/* The handle of the call's context, which threads share. Null if there is no cuBLASLt, and after
 * ef_fail if there should be one but it does not work. */
cublasLtHandle_t ef_cublas_handle(ef_call *call);

/* Like ef_cuda_check. */
bool ef_cublas_check(ef_call *call, cublasStatus_t status, const char *what);

/* For people: which cuBLASLt is in use, or why none is. */
const char *ef_cublas_description(void);

#endif
