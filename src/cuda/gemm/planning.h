/* What the heuristics of every architecture ask of a GEMM. */
#ifndef EF_CUDA_GEMM_PLANNING_H
#define EF_CUDA_GEMM_PLANNING_H

#include "cuda/gemm/dispatch.h"

static inline bool ef_lies_like(ef_matrix matrix, ef_matrix first) {
    return !ef_present(matrix) || (ef_is_k_major(matrix) == ef_is_k_major(first) &&
                                   !matrix.batch_stride == !first.batch_stride);
}

/* Whether all terms and pieces have the GEMM's own layouts, so that one loop can multiply them. */
static inline bool ef_has_one_layout(const ef_gemm *gemm) {
    bool same = ef_lies_like(gemm->second_b, gemm->b);
    for (int i = 0; i < gemm->term_count; i++) {
        const ef_gemm_term *term = &gemm->terms[i];
        same &= ef_lies_like(term->a, gemm->a) && ef_lies_like(term->b, gemm->b) &&
                ef_lies_like(term->second_b, gemm->b);
    }
    for (int i = 0; i < gemm->piece_count; i++) same &= ef_lies_like(gemm->pieces[i].b, gemm->b);
    return same;
}

/* Whether each of the GEMM's pieces starts with a tile. */
static inline bool ef_fits_pieces(const ef_gemm *gemm, int tile_n) {
    for (int i = 0; i < gemm->piece_count; i++)
        if (gemm->pieces[i].first_column % tile_n != 0) return false;
    return true;
}

/* The K of all terms, if each starts with a K tile. */
static inline int64_t ef_joined_k(const ef_gemm *gemm, int tile_k) {
    int64_t k = gemm->k;
    for (int i = 0; i < gemm->term_count; i++) k = ef_round_up(k, tile_k) + gemm->terms[i].k;
    return k;
}

/* How many ranges of split-K the workspace has room for. */
static inline int64_t ef_most_partials(const ef_call *call, ef_extents extents) {
    if (extents.batch > 1) return 1;
    return call->block_bytes / (extents.rows * extents.columns * (int64_t)sizeof(float));
}

/* Fills in what the device alone knows, and the schedule's divisors from the value of its group_m.
 */
static inline void ef_finish_schedule(const ef_gemm *gemm, ef_gemm_plan *plan) {
    ef_gemm_schedule *schedule = &plan->schedule;
    schedule->live_rows = gemm->live_rows;
    schedule->live_k = gemm->live_k;
    if (gemm->groups) {
        schedule->groups = *gemm->groups;
        schedule->groups_k = gemm->groups_k;
        if (!gemm->groups_k) schedule->live_rows = gemm->groups->starts + gemm->groups->count;
    }
    schedule->group_m = ef_tile_divisor_of(schedule->group_m.value);
    schedule->per_group = ef_tile_divisor_of(schedule->group_m.value * (uint32_t)plan->n_tiles);
    schedule->per_matrix = ef_tile_divisor_of((uint32_t)(schedule->m_clusters * plan->n_tiles));
}

#endif
