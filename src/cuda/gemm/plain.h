/* The GEMM without tensor cores, for any GPU and dtype. Shared with device code. */
#ifndef EF_CUDA_GEMM_PLAIN_H
#define EF_CUDA_GEMM_PLAIN_H

#include "backend/gemm.h"

enum { EF_PLAIN_TILE = 64 }; /* a CTA's M and N */

/* y = scale * a * b^T. */
typedef struct ef_plain_gemm_params {
    ef_extents extents;
    int64_t k;
    ef_matrix a, b, y;
    double scale;
} ef_plain_gemm_params;

struct ef_call;

/* For an elementwise GEMM without ops. */
void ef_plain_gemm(struct ef_call *call, const ef_gemm *gemm);

#endif
