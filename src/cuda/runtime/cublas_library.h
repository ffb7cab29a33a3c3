/* The functions of cuBLASLt that we call, and its handle for each device. */
#ifndef EF_CUDA_RUNTIME_CUBLAS_LIBRARY_H
#define EF_CUDA_RUNTIME_CUBLAS_LIBRARY_H

#include <cublasLt.h>

#include "core/call.h"

typedef struct ef_cublas_library {
    __typeof__(cublasLtCreate) *cublasLtCreate;
    __typeof__(cublasLtGetStatusString) *cublasLtGetStatusString;
    __typeof__(cublasLtGetVersion) *cublasLtGetVersion;
    __typeof__(cublasLtMatmul) *cublasLtMatmul;
    __typeof__(cublasLtMatmulAlgoConfigGetAttribute) *cublasLtMatmulAlgoConfigGetAttribute;
    __typeof__(cublasLtMatmulAlgoGetHeuristic) *cublasLtMatmulAlgoGetHeuristic;
    __typeof__(cublasLtMatmulDescCreate) *cublasLtMatmulDescCreate;
    __typeof__(cublasLtMatmulDescDestroy) *cublasLtMatmulDescDestroy;
    __typeof__(cublasLtMatmulDescSetAttribute) *cublasLtMatmulDescSetAttribute;
    __typeof__(cublasLtMatmulPreferenceCreate) *cublasLtMatmulPreferenceCreate;
    __typeof__(cublasLtMatmulPreferenceDestroy) *cublasLtMatmulPreferenceDestroy;
    __typeof__(cublasLtMatmulPreferenceSetAttribute) *cublasLtMatmulPreferenceSetAttribute;
    __typeof__(cublasLtMatrixLayoutCreate) *cublasLtMatrixLayoutCreate;
    __typeof__(cublasLtMatrixLayoutDestroy) *cublasLtMatrixLayoutDestroy;
    __typeof__(cublasLtMatrixLayoutSetAttribute) *cublasLtMatrixLayoutSetAttribute;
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
