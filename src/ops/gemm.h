/* GEMMs on any device: fused where the backend can, composed where it cannot. */
#ifndef EF_OPS_GEMM_H
#define EF_OPS_GEMM_H

#include "backend/backend.h"

/* Any GEMM with any operands; extents and K may be 0. Uses up `gemm`. */
void ef_run_gemm(ef_call *call, ef_gemm *gemm);

/* Whether the backend's fused kernel did it. If not, no output has been written. */
bool ef_try_gated_gemm(ef_call *call, const ef_gemm *gemm);

/* Likewise, for a GEMM with a second_b. */
bool ef_try_joined_gemm(ef_call *call, const ef_gemm *gemm);

/* Whether the backend's GEMM can take these strides as they are. */
bool ef_has_usable_strides(const ef_call *call, ef_matrix operand, ef_extents extents);

/* Whether it can take this operand as it is, beside one of `dtype`. If so, the strides of any axes
 * of extent 1 are made to suit it. */
bool ef_is_usable(const ef_call *call, ef_matrix *operand, ef_extents extents, ef_dtype dtype);

/* The operand as the backend's GEMM needs it beside one of `dtype`: itself if it will do, and
 * otherwise a copy in the workspace. */
ef_matrix ef_usable_operand(ef_call *call, ef_matrix operand, ef_extents extents, ef_dtype dtype);

#endif
