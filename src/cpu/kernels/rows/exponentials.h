/* The reduction at the heart of a softmax: each row's maximum, and its sum of exp(logit - shift).
 *
 * The shift is the maximum made finite, and no exponent is let above 0. So special rows need no
 * path of their own: the sum is NaN just if the row holds one, and 0 just if all of it is -inf, and
 * maximum + log(sum) is always the lse. */
#ifndef EF_CPU_KERNELS_ROWS_EXPONENTIALS_H
#define EF_CPU_KERNELS_ROWS_EXPONENTIALS_H

#include "cpu/kernels/lookahead.h"
#include "cpu/kernels/rows/rows.h"
#include "cpu/vector/functions.h"

/* For each row of a tile. A softmax then turns them into what it writes the rows with. */
typedef struct ef_findings {
    ef_per_row maxima, sums;
} ef_findings;

/* The same over many segments. */
typedef struct ef_totals {
    ef_per_row maxima;
    double sums[EF_BAND_ROWS];
} ef_totals;

static inline void ef_start_totals(ef_totals *totals, const ef_findings *found, int64_t rows) {
    for (int64_t i = 0; i < rows; i++) {
        totals->maxima.of[i] = found->maxima.of[i];
        totals->sums[i] = found->sums.of[i];
    }
}

static inline void ef_end_totals(const ef_totals *totals, ef_findings *found, int64_t rows) {
    for (int64_t i = 0; i < rows; i++) {
        found->maxima.of[i] = totals->maxima.of[i];
        found->sums.of[i] = (ef_real)totals->sums[i];
    }
}

typedef struct ef_exponentials {
    ef_floats logits;
    ef_floats terms;      /* padded, and may be `logits`; null data if they are not wanted */
    ef_stream fetched[2]; /* prefetched behind the exponentials, which leave the memory idle */
} ef_exponentials;

EF_INLINE ef_vector ef_shift_of(ef_vector maximum) {
    return ef_clamp(maximum, -EF_REAL_MAX, EF_REAL_MAX);
}

/* A row's bits do not depend on its neighbours. */
void ef_sum_exponentials(const ef_exponentials *work, const ef_row_tile *tile, ef_findings *found);

/* The same, and faster, for a dense row of `count` > 0 segments, each of which is reduced by
 * itself. The terms may replace the row. Stops at a segment that holds +inf, and returns how many
 * it did. */
enum { EF_SEGMENT = 2048 };
int64_t ef_sum_segments(ef_lines x, ef_dtype dtype, int64_t count, ef_real *terms,
                        ef_findings *found);

void ef_combine_exponentials(ef_totals *totals, const ef_totals *more, int64_t rows);

#endif
