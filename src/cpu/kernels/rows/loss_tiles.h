/* The arithmetic of the losses, on a tile of the row engine or of a GEMM. Its rows are tokens. */
#ifndef EF_CPU_KERNELS_ROWS_LOSS_TILES_H
#define EF_CPU_KERNELS_ROWS_LOSS_TILES_H

#include "cpu/kernels/rows/exponentials.h"
#include "math/loss_formula.h"

/* Returns the logits if they are their own scores, and otherwise `spare`, which may be them too. */
ef_floats ef_form_scores(const ef_loss_rows *rows, const ef_row_tile *tile, ef_floats logits,
                         ef_floats spare);

/* The score of the tile's token i in a column of the whole row, or null if the tile lacks that. */
static inline ef_real *ef_score_in(const ef_row_tile *tile, ef_floats scores, int64_t i,
                                   int64_t column) {
    const ef_region region = ef_upright_region(tile);
    const int64_t j = column - region.column;
    if ((uint64_t)j >= (uint64_t)region.columns) return NULL;
    return tile->across ? ef_row_of(scores, j) + i : ef_row_of(scores, i) + j;
}

/* As in ef_scores, with `best` counted from the tile's first column. Any not wanted is 0. */
typedef struct ef_row_details {
    ef_per_row moments, score_sums, best;
} ef_row_details;

/* Follows ef_sum_exponentials, which must have kept its terms if the moment is wanted. */
void ef_find_details(const ef_loss_rows *rows, const ef_row_tile *tile, const ef_exponentials *work,
                     const ef_findings *found, ef_row_details *details);

/* ef_scores has a shift of 0 for a maximum of +inf, and so an infinite sum. */
static inline ef_scores ef_scores_of(ef_summary row) {
    return (ef_scores){row.maximum, row.sum + (row.maximum == INFINITY ? row.maximum : 0),
                       row.moment, row.score_sum, row.best};
}

/* What the rows' gradients are written with: their ef_coefficients, and 1 or 0 for `counted`. */
typedef struct ef_row_terms {
    ef_per_row lse, remainder, probability, surprise, uniform, target, counted;
    int64_t target_columns[EF_BAND_ROWS]; /* or -1 */
} ef_row_terms;

static inline void ef_set_terms(ef_row_terms *found, int64_t i, const ef_coefficients *terms,
                                int64_t target_column, bool counted) {
    found->lse.of[i] = terms->lse;
    found->remainder.of[i] = terms->remainder;
    found->probability.of[i] = terms->probability;
    found->surprise.of[i] = terms->surprise;
    found->uniform.of[i] = terms->uniform;
    found->target.of[i] = terms->target;
    found->counted.of[i] = counted;
    found->target_columns[i] = target_column;
}

EF_INLINE ef_vector ef_cap_slopes(ef_vector scores, ef_real inverse_cap) {
    return ef_greater(ef_zero(), ef_fma(-scores * inverse_cap, scores * inverse_cap, ef_splat(1)));
}

/* Writes the tile's dlogits. `spare` is padded, and is not the scores. */
void ef_differentiate_scores(const ef_loss_rows *rows, const ef_row_tile *tile,
                             const ef_row_terms *terms, ef_floats scores, ef_floats spare,
                             ef_stream fetched);

#endif
