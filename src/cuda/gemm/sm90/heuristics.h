/* Which of Hopper's kernels runs a GEMM, and how its tiles are dealt out. */
#ifndef EF_CUDA_GEMM_SM90_HEURISTICS_H
#define EF_CUDA_GEMM_SM90_HEURISTICS_H

#include "cuda/gemm/planning.h"
#include "cuda/gemm/sm90/parameters.h"

/* As ef_gemm_architecture.plan. */
ef_gemm_plan ef_sm90_plan(const ef_call *call, const ef_gemm *gemm, ef_epilogue_kind kind);

static inline bool ef_sm90_has(ef_epilogue_kind kind, int feature) {
    return EF_SM90_FEATURES(kind) & feature;
}

#endif
