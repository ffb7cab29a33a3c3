/* The reduction at the heart of a softmax: each row's maximum, and its sum of exp(logit - shift).
 *
 * The shift is the maximum made finite, and no exponent is let above 0. So special rows need no
 * path of their own: the sum is NaN just if the row holds one, and 0 just if all of it is -inf, and
 * maximum + log(sum) is always the lse. */
#ifndef EF_CPU_KERNELS_ROWS_EXPONENTIALS_H
#define EF_CPU_KERNELS_ROWS_EXPONENTIALS_H

#include "cpu/kernels/rows/formula.h"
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
    ef_floats terms;       /* padded, and may be `logits`; null data if they are not wanted */
    ef_stream fetched[2];  /* prefetched behind the exponentials, which leave the memory idle */
    const ef_real *floors; /* optional along rows: the least maximum of each row */
} ef_exponentials;

EF_INLINE ef_vector ef_shift_of(ef_vector maximum) {
    return ef_clamp(maximum, -EF_REAL_MAX, EF_REAL_MAX);
}

void ef_sum_exponentials(const ef_exponentials *work, const ef_row_tile *tile, ef_findings *found);
void ef_combine_exponentials(ef_totals *totals, const ef_totals *more, int64_t rows);

/* How far the shift of one maximum is below that of a higher one, kept finite. Sums relative to the
 * first are multiplied by its exponential. */
static inline ef_vector ef_drop_to(ef_vector maximum, ef_vector higher) {
    return ef_clamp(ef_shift_of(maximum) - ef_shift_of(higher), -EF_REAL_MAX, 0);
}

/* Of one segment of one row: as in ef_scores, but with this shift. A softmax needs only two. */
typedef struct ef_summary {
    ef_real maximum, sum, moment, score_sum;
    uint32_t best;
} ef_summary;

/* `factors` is optional, and gets what each segment's exponentials are to be multiplied by. */
ef_summary ef_merge_summaries(const ef_summary *segments, int64_t count, ef_real *factors);

/* ef_sum_exponentials, and faster, for a dense row of `count` > 0 segments, each of which is
 * reduced by itself. The terms may replace the row. Stops at a segment that holds +inf, and returns
 * how many it did. */
enum { EF_SEGMENT = 2048 };
int64_t ef_sum_segments(ef_lines x, ef_dtype dtype, int64_t count, ef_real *terms,
                        ef_summary *segments);

#endif
