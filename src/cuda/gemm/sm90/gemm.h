/* Products of 16-bit operands on Hopper's tensor cores. */
#ifndef EF_CUDA_GEMM_SM90_GEMM_H
#define EF_CUDA_GEMM_SM90_GEMM_H

#include "backend/gemm.h"
#include "backend/loss.h"
#include "cuda/gemm/sm90/heuristics.h"

/* As in ef_backend, for a device of compute capability 9.0; but it may refuse anything. */
bool ef_hopper_gemm(ef_call *call, const ef_gemm *gemm);

/* As in ef_backend, for 16-bit operands. */
int64_t ef_hopper_loss_scratch(const ef_tokens *tokens, int64_t columns);

/* ef_hopper_gemm's part for EF_FUSE_LOSS. */
void ef_hopper_loss_gemm(ef_call *call, const ef_gemm *gemm);

/* Runs the main loop with an epilogue whose own parameters are filled in. */
void ef_hopper_launch(ef_call *call, const ef_gemm *gemm, ef_hopper_epilogue epilogue,
                      ef_hopper_parameters *parameters);

#endif
