#include "cpu/kernels/exponentials.h"

enum {
    RUN = 16,   /* exponentials that a lane sums before they join its total */
    BUNDLE = 4, /* rows that advance together, to hide each other's latency */
};

/* The terms of the vector at row i and column j, from logits that have been shifted. */
EF_INLINE ef_vector exponentiate(const ef_exponentials *work, int64_t i, int64_t j,
                                 ef_vector shifted) {
    ef_prefetch_at(work->fetched[0], i, j);
    ef_prefetch_at(work->fetched[1], i, j);
    const ef_vector terms = ef_exp_nonpositive(ef_lesser(ef_zero(), shifted));
    if (work->terms.data) ef_store(ef_row_of(work->terms, i) + j, EF_F32, terms);
    return terms;
}

/* Maxima ignore NaN, which the sums will show. */
EF_INLINE void find_maxima_along(int rows, ef_floats x, int64_t columns, float *results) {
    ef_vector maxima[BUNDLE];
    EF_UNROLL for (int i = 0; i < BUNDLE; i++) maxima[i] = ef_splat(-INFINITY);
    int64_t j = 0;
    while (rows == 1 && j + (int64_t)BUNDLE * EF_LANES <= columns) {
        EF_UNROLL for (int i = 0; i < BUNDLE; i++, j += EF_LANES) {
            maxima[i] = ef_greater(ef_load(x.data + j, EF_F32), maxima[i]);
        }
    }
    if (rows == 1) {
        EF_UNROLL for (int i = 1; i < BUNDLE; i++) maxima[0] = ef_greater(maxima[i], maxima[0]);
    }
    for (; j + EF_LANES <= columns; j += EF_LANES) {
        EF_UNROLL for (int i = 0; i < rows; i++) {
            maxima[i] = ef_greater(ef_load(ef_row_of(x, i) + j, EF_F32), maxima[i]);
        }
    }
    EF_UNROLL for (int i = 0; i < rows; i++) {
        if (j < columns) {
            const ef_vector rest = ef_load_part(ef_row_of(x, i) + j, EF_F32, (int)(columns - j));
            maxima[i] = ef_greater(ef_keep_up_to(rest, columns - j, -INFINITY), maxima[i]);
        }
        results[i] = ef_lane_maximum(maxima[i]);
    }
}

EF_INLINE void sum_along(int rows, const ef_exponentials *work, int64_t first, int64_t columns,
                         ef_findings *found) {
    const ef_floats x = ef_block_at(work->logits, first, 0);
    ef_vector shifts[BUNDLE], totals[BUNDLE];
    EF_UNROLL for (int i = 0; i < rows; i++) {
        shifts[i] = ef_shift_of(ef_splat(found->maxima.of[first + i]));
        totals[i] = ef_zero();
    }
    int64_t j = 0;
    while (j + EF_LANES <= columns) {
        ef_vector runs[BUNDLE];
        EF_UNROLL for (int i = 0; i < rows; i++) runs[i] = ef_zero();
        const int64_t end = ef_min(j + (int64_t)RUN * EF_LANES, columns);
        for (; rows == 1 && j + (int64_t)BUNDLE * EF_LANES <= end;
             j += (int64_t)BUNDLE * EF_LANES) {
            ef_vector shifted[BUNDLE];
            EF_UNROLL for (int64_t i = 0; i < BUNDLE; i++) shifted[i] =
                ef_load(x.data + j + i * EF_LANES, EF_F32) - shifts[0];
            EF_UNROLL for (int64_t i = 0; i < BUNDLE; i++) runs[0] +=
                exponentiate(work, first, j + i * EF_LANES, shifted[i]);
        }
        for (; j + EF_LANES <= end; j += EF_LANES) {
            EF_UNROLL for (int i = 0; i < rows; i++) {
                runs[i] += exponentiate(work, first + i, j,
                                        ef_load(ef_row_of(x, i) + j, EF_F32) - shifts[i]);
            }
        }
        EF_UNROLL for (int i = 0; i < rows; i++) totals[i] += runs[i];
    }
    if (j < columns) {
        EF_UNROLL for (int i = 0; i < rows; i++) {
            const ef_vector rest = ef_load_part(ef_row_of(x, i) + j, EF_F32, (int)(columns - j));
            totals[i] += exponentiate(work, first + i, j,
                                      ef_keep_up_to(rest - shifts[i], columns - j, -INFINITY));
        }
    }
    EF_UNROLL for (int i = 0; i < rows; i++) found->sums.of[first + i] = ef_lane_sum(totals[i]);
}

static void reduce_along(ef_exponentials work, int64_t rows, int64_t columns, ef_findings *found) {
    int64_t i = 0;
    for (; i + BUNDLE <= rows; i += BUNDLE)
        find_maxima_along(BUNDLE, ef_block_at(work.logits, i, 0), columns, found->maxima.of + i);
    for (; i < rows; i++)
        find_maxima_along(1, ef_block_at(work.logits, i, 0), columns, found->maxima.of + i);
    for (i = 0; i + BUNDLE <= rows; i += BUNDLE) sum_along(BUNDLE, &work, i, columns, found);
    for (; i < rows; i++) sum_along(1, &work, i, columns, found);
}

/* Each column of the block is a row of the softmax. */
static void reduce_across(ef_exponentials work, int64_t rows, int64_t columns, ef_findings *found) {
    ef_per_row shifts, runs;
    float *maxima = found->maxima.of, *sums = found->sums.of;
    for (int64_t j = 0; j < columns; j += EF_LANES) {
        ef_vector maximum = ef_splat(-INFINITY);
        for (int64_t i = 0; i < rows; i++)
            maximum = ef_greater(ef_load_up_to(ef_row_of(work.logits, i) + j, EF_F32, columns - j),
                                 maximum);
        ef_store(maxima + j, EF_F32, maximum);
        ef_store(shifts.of + j, EF_F32, ef_shift_of(maximum));
        ef_store(sums + j, EF_F32, ef_zero());
        ef_store(runs.of + j, EF_F32, ef_zero());
    }
    for (int64_t i = 0; i < rows; i++) {
        for (int64_t j = 0; j < columns; j += EF_LANES) {
            const ef_vector x = ef_load_up_to(ef_row_of(work.logits, i) + j, EF_F32, columns - j);
            const ef_vector terms = exponentiate(&work, i, j, x - ef_load(shifts.of + j, EF_F32));
            ef_store(runs.of + j, EF_F32, ef_load(runs.of + j, EF_F32) + terms);
        }
        if ((i + 1) % RUN != 0 && i + 1 < rows) continue;
        for (int64_t j = 0; j < columns; j += EF_LANES) {
            ef_store(sums + j, EF_F32, ef_load(sums + j, EF_F32) + ef_load(runs.of + j, EF_F32));
            ef_store(runs.of + j, EF_F32, ef_zero());
        }
    }
}

void ef_sum_exponentials(const ef_exponentials *work, const ef_piece *piece, ef_findings *found) {
    if (piece->across)
        reduce_across(*work, piece->region.rows, piece->region.columns, found);
    else
        reduce_along(*work, piece->region.rows, piece->region.columns, found);
}

/* The side with the lower maximum is scaled down. The factor's two parts meet only in f64: rounded
 * to f32, the same error would pile up at every step of a slowly rising row. */
void ef_combine_exponentials(ef_totals *totals, const ef_totals *more, int64_t rows) {
    ef_per_row rises, powers, fractions;
    for (int64_t i = 0; i < rows; i += EF_LANES) {
        const ef_vector earlier = ef_load_up_to(totals->maxima.of + i, EF_F32, rows - i);
        const ef_vector added = ef_load_up_to(more->maxima.of + i, EF_F32, rows - i);
        const ef_vector rise = ef_shift_of(added) - ef_shift_of(earlier);
        const ef_exp_parts factor =
            ef_split_exp(ef_greater(ef_splat(EF_EXP_LOWEST), -ef_abs(rise)), ef_zero());
        ef_store(totals->maxima.of + i, EF_F32, ef_greater(earlier, added));
        ef_store(rises.of + i, EF_F32, rise);
        ef_store(powers.of + i, EF_F32, factor.power);
        ef_store(fractions.of + i, EF_F32, factor.r * factor.series);
    }
    for (int64_t i = 0; i < rows; i++) {
        const double earlier = totals->sums[i], added = more->sums[i];
        const double low = rises.of[i] > 0 ? earlier : added,
                     high = rises.of[i] > 0 ? added : earlier;
        totals->sums[i] = high + low * (powers.of[i] * (1.0 + fractions.of[i]));
    }
}
