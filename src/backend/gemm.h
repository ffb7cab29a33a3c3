/* The one GEMM problem that backends solve. Shared with device code. */
#ifndef EF_BACKEND_GEMM_H
#define EF_BACKEND_GEMM_H

#include "backend/epilogue.h"
#include "backend/groups.h"
#include "backend/rope.h"
#include "backend/sampling.h"
#include "backend/softmax.h"

/* What a GEMM does with its accumulators. Every tag but the first combines several columns of a
 * row, which elementwise ops cannot, and has its arguments in the union of ef_gemm. */
typedef enum ef_fusion {
    /* `epilogue` alone. */
    EF_FUSE_ELEMENTWISE,
    /* `epilogue`, which has at most one EF_OP_ADD, then `normalization`. y may be absent. */
    EF_FUSE_SOFTMAX,
    /* `gating`, with gate = a b^T + gate_bias and value = a second_b^T + value_bias. */
    EF_FUSE_GATE,
    /* `gating`, with a b^T as the gradient of hidden. */
    EF_FUSE_GATE_GRADIENT,
    /* `loss`, with a b^T as logits. */
    EF_FUSE_LOSS,
    /* `epilogue`, which has at most one EF_OP_ADD of a bias, then `heads`. */
    EF_FUSE_ROTATION,
    /* `epilogue`, which has a scale of 1, at most one EF_OP_ADD and no y, then `sampling`. The
     * batch is 1. */
    EF_FUSE_SAMPLING,
} ef_fusion;

/* The elementwise part of a gated layer, whose b and second_b have no batch. All are
 * [batch, M, N], and optional unless noted. hidden = activation(gate) * value is an output.
 *
 * Forward, gate and value are outputs too. Backward they are required inputs, and dgate and dvalue
 * are required outputs in the workspace, with hidden's strides and rows padded to 8 columns. But
 * value and dvalue may both be absent, and the value is then 1. */
typedef struct ef_gating {
    ef_matrix gate_bias, value_bias;
    ef_matrix gate, value, hidden;
    ef_matrix dgate, dvalue;
    ef_activation activation; /* may be EF_IDENTITY */

    /* Required in a grouped backward, whose N is a multiple of 8, and as for ef_expert_gate. But
     * `dots` has a column for every EF_DOT_COLUMNS of the result. Both are f32, and in the
     * workspace. */
    ef_matrix row_weights, dots;
} ef_gating;

enum { EF_DOT_COLUMNS = 64 };

/* The result has a row for each token, and its first columns are heads: the queries, and then the
 * keys. Each kind has a rotation, and the two differ only in their number of heads and their rule.
 */
typedef struct ef_rotated_heads {
    ef_rotation queries, keys;
    ef_matrix y; /* optional: takes the rotated heads, and the epilogue's y has them as they were */
} ef_rotated_heads;

/* One more product a b^T that a GEMM adds to its own before the epilogue, as further K. */
typedef struct ef_gemm_term {
    int64_t k;                /* at least 1 */
    ef_matrix a, b, second_b; /* [M, k], [N, k], and for EF_FUSE_GATE the value's [N, k] */
} ef_gemm_term;

/* From this column of the result on, b is another matrix, which starts at its row 0. */
typedef struct ef_gemm_piece {
    int64_t first_column;
    ef_matrix b;
} ef_gemm_piece;

enum { EF_MAX_GEMM_TERMS = 3, EF_MAX_GEMM_PIECES = 2 };

/* a b^T, with a [batch, M, K] and b [batch, N, K]. Either all operands are f64 or none is. */
typedef struct ef_gemm {
    ef_extents extents; /* batch, M and N */
    int64_t k;
    ef_matrix a, b;
    ef_epilogue epilogue; /* empty under the tags that do not mention it */
    ef_fusion fusion;
    union {
        ef_normalization normalization;
        const ef_gating *gating;
        const struct ef_fused_loss *loss;
        const ef_rotated_heads *heads;
        ef_sampling sampling;
    };

    /* Optional counts on the device, for the elementwise and loss tags. A backend may leave the
     * rows of y from *live_rows on unwritten, and may skip the terms from *live_k on. It need not,
     * and if it does it rounds the counts up, to a multiple of 256 at most. */
    const int32_t *live_rows, *live_k;

    /* Optional, for the elementwise tag: a second epilogue, over [batch, 1, M], of the sums of a
     * along K. The terms are weighted by a_sum_weights [batch, 1, K] if that is present. */
    const ef_epilogue *a_sums;
    ef_matrix a_sum_weights;

    ef_matrix second_b; /* EF_FUSE_GATE's second weight */

    /* Optional, for a batch of 1 with no a_sums or live counts. Their matrices are as usable as a
     * and b, and any backend may decline them. Both go with the elementwise tag and with a
     * rotation, and terms with the tags of gates too. A term's b covers all of N. Pieces rise
     * strictly, and lie inside N. */
    int32_t term_count, piece_count;
    const ef_gemm_term *terms;
    const ef_gemm_piece *pieces;

    /* Only for ef_backend.grouped_gemm, with no live counts, a_sums or pieces. The rows of a and y
     * are in groups, and the batch is 1. Each group has its own b, and its own part of the other
     * operands that have a batch stride. Padding rows are computed too.
     *
     * With `groups_k`, K is in groups instead, and each gives one matrix of the batch. In the
     * padding, one of a and b is 0 and the other finite. */
    const ef_groups *groups;
    bool groups_k;
    /* Optional with groups and no terms, and any backend may decline it. Sorted row i, which lies
     * along M or K as the groups do, is then a's row a_rows[i]. a's rows are contiguous, and of
     * whole 16 bytes. Indices never fall within a group, but for its padding's, which are -1.
     * Padding is read as zeros, or along M as any row of its group. */
    const int32_t *a_rows;
} ef_gemm;

/* How many matrices b has. */
static inline int64_t ef_batch_of_b(const ef_gemm *gemm) {
    return gemm->groups ? gemm->groups->count : gemm->extents.batch;
}

/* The rows of an elementwise, softmax or sampling GEMM from (batch, row) on: as many as `extents`
 * says, or as are left. */
#ifndef __CUDACC__
static inline ef_gemm ef_gemm_rows(const ef_gemm *gemm, int64_t batch, int64_t row,
                                   ef_extents extents) {
    ef_gemm part = *gemm;
    part.extents.batch = ef_min(extents.batch, gemm->extents.batch - batch);
    part.extents.rows = ef_min(extents.rows, gemm->extents.rows - row);
    part.a = ef_matrix_at(part.a, batch, row, 0);
    part.b = ef_matrix_at(part.b, batch, 0, 0);
    ef_shift_epilogue(&part.epilogue, batch, row, 0);
    if (gemm->fusion == EF_FUSE_SAMPLING) {
        part.sampling.first_row += row;
        part.sampling.leaders += row;
    }
    if (gemm->fusion != EF_FUSE_SOFTMAX) return part;
    ef_normalization *statistics = &part.normalization;
    statistics->lse = ef_matrix_at(statistics->lse, batch, row, 0);
    statistics->lse_remainder = ef_matrix_at(statistics->lse_remainder, batch, row, 0);
    return part;
}
#endif

#endif
