/* GEMMs on any device: fused where the backend can, composed where it cannot. */
#ifndef EF_OPS_GEMM_H
#define EF_OPS_GEMM_H

#include "backend/backend.h"

/* Any GEMM but a loss or a rotation, with any operands; extents and K may be 0. Uses up `gemm`. */
void ef_run_gemm(ef_call *call, ef_gemm *gemm);

/* The same for one with rows, and no gate, terms or pieces. */
void ef_run_single_gemm(ef_call *call, ef_gemm *gemm);

/* Returns false, having written nothing, if the backend does not fuse this rotation. */
bool ef_try_rotating_gemm(ef_call *call, ef_gemm gemm, const ef_rotated_heads *heads);

/* A GEMM with groups, whose extents and K may be 0. It returns false, having written nothing, if
 * the backend does not fuse its gate or its terms, and otherwise always does it. */
bool ef_try_grouped_gemm(ef_call *call, const ef_gemm *given);

/* EF_FUSE_GATE_GRADIENT without the fused kernel. Its outputs need no padding, and its epilogue may
 * have ops, which apply to the gradient of hidden. */
void ef_compose_gate_gradient(ef_call *call, ef_gemm *gemm);

/* Writes hidden, if it is present, from the gate and any value. */
void ef_rebuild_hidden(ef_call *call, ef_extents extents, const ef_gating *gating);

/* The pass that gives a gate's outputs from dy, the optional gradient of hidden. */
static inline ef_glu_problem ef_glu_of(ef_extents extents, const ef_gating *gating, ef_matrix dy) {
    return (ef_glu_problem){
        extents,        gating->value,  gating->gate,  dy,
        gating->hidden, gating->dvalue, gating->dgate, .activation = gating->activation};
}

static inline ef_dtype ef_arithmetic_of(const ef_gemm *gemm) {
    return gemm->a.dtype == EF_F64 ? EF_F64 : EF_F32;
}

/* Whether consecutive rows, and not consecutive columns, are neighbours in memory. */
bool ef_is_column_major(ef_matrix matrix, ef_extents extents);

/* Whether the backend's GEMM can take these strides as they are. */
bool ef_has_usable_strides(const ef_call *call, ef_matrix operand, ef_extents extents);

/* Whether a plan should round a matrix that it makes to the dtype of its partner in a GEMM. */
static inline bool ef_rounds_beside(const ef_call *call, ef_dtype partner) {
    const ef_backend *backend = call->backend;
    return backend->multiplies_narrow || (backend->favors && backend->favors(partner));
}

/* Whether it can take this operand as it is, beside one of `dtype`. If so, the strides of any axes
 * of extent 1 are made to suit it. */
bool ef_is_usable(const ef_call *call, ef_matrix *operand, ef_extents extents, ef_dtype dtype);

/* The operand as the backend's GEMM needs it beside one of `dtype`: itself if it will do, and
 * otherwise a copy in the workspace. */
ef_matrix ef_usable_operand(ef_call *call, ef_matrix operand, ef_extents extents, ef_dtype dtype);

#endif
