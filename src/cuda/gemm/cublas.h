/* GEMMs through cuBLASLt, which is loaded on first use and may be missing. */
#ifndef EF_CUDA_GEMM_CUBLAS_H
#define EF_CUDA_GEMM_CUBLAS_H

#include "backend/backend.h"

/* Returns false, having done nothing, if there is no cuBLASLt or it cannot do this GEMM with its
 * whole epilogue. It must be elementwise. */
bool ef_cublas_gemm(ef_call *call, const ef_gemm *gemm);

#endif
