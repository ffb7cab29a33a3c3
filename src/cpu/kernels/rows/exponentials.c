#include "cpu/kernels/rows/exponentials.h"

enum {
    RUN = 16, /* exponentials that a lane sums before they join its total */
    RUN_FLOATS = RUN * EF_LANES,
};

/* The terms of vector k from row i and column j on, from logits that have been shifted. */
EF_INLINE ef_vector exponentiate(const ef_exponentials *work, int64_t i, int64_t j, int64_t k,
                                 ef_vector shifted) {
    j += k * EF_LANES;
    ef_prefetch_pair(work->fetched, i, j, k);
    const ef_vector terms = ef_exp_nonpositive(ef_lesser(ef_zero(), shifted));
    if (work->terms.data) ef_store(ef_row_of(work->terms, i) + j, terms);
    return terms;
}

/* Of whole bundles, lane by lane. Maxima ignore NaN, which the sums will show. */
EF_INLINE void raise_maxima(ef_lines x, ef_dtype dtype, int64_t j, ef_vector maxima[EF_BUNDLE]) {
    EF_UNROLL for (int64_t k = 0; k < EF_BUNDLE; k++) {
        maxima[k] = ef_greater(ef_read(ef_address(x, dtype, 0, j + k * EF_LANES), dtype, EF_LANES),
                               maxima[k]);
    }
}

EF_INLINE void start_maxima(ef_vector maxima[EF_BUNDLE]) {
    EF_UNROLL for (int k = 0; k < EF_BUNDLE; k++) maxima[k] = ef_splat(-INFINITY);
}

EF_INLINE ef_vector join_maxima(const ef_vector maxima[EF_BUNDLE]) {
    return ef_greater(ef_greater(maxima[0], maxima[1]), ef_greater(maxima[2], maxima[3]));
}

/* The `count` elements from column j on, and then -inf. */
EF_INLINE ef_vector load_logits(ef_floats x, int64_t i, int64_t j, int64_t count) {
    return ef_keep_up_to(ef_load_up_to(ef_row_of(x, i) + j, count), count, -INFINITY);
}

static void reduce_long_rows(ef_exponentials work, int64_t rows, int64_t columns,
                             ef_findings *found) {
    for (int64_t i = 0; i < rows; i++) {
        ef_vector maxima[EF_BUNDLE];
        start_maxima(maxima);
        int64_t j = 0;
        for (; j + EF_BUNDLE_FLOATS <= columns; j += EF_BUNDLE_FLOATS)
            raise_maxima(ef_lines_of_floats(ef_block_at(work.logits, i, 0)), EF_REAL_DTYPE, j,
                         maxima);
        for (; j < columns; j += EF_LANES)
            maxima[0] = ef_greater(load_logits(work.logits, i, j, columns - j), maxima[0]);
        found->maxima.of[i] = ef_lane_maximum(join_maxima(maxima));
    }
    for (int64_t i = 0; i < rows; i++) {
        const ef_vector shift = ef_shift_of(ef_splat(found->maxima.of[i]));
        ef_vector total = ef_zero(), run = ef_zero();
        int64_t j = 0;
        for (; j + EF_BUNDLE_FLOATS <= columns; j += EF_BUNDLE_FLOATS) {
            ef_vector shifted[EF_BUNDLE];
            EF_UNROLL for (int64_t k = 0; k < EF_BUNDLE; k++) {
                shifted[k] = load_logits(work.logits, i, j + k * EF_LANES, EF_LANES) - shift;
            }
            EF_UNROLL for (int64_t k = 0; k < EF_BUNDLE; k++) {
                run += exponentiate(&work, i, j, k, shifted[k]);
            }
            if ((j + EF_BUNDLE_FLOATS) % RUN_FLOATS != 0) continue;
            total += run;
            run = ef_zero();
        }
        for (; j < columns; j += EF_LANES)
            run +=
                exponentiate(&work, i, j, 0, load_logits(work.logits, i, j, columns - j) - shift);
        found->sums.of[i] = ef_lane_sum(total + run);
    }
}

/* Takes `count` columns from j on, of `rows` rows from i on, into their maxima or else their sums.
 */
EF_INLINE void advance_rows(bool maxima, int rows, const ef_exponentials *work, int64_t i,
                            int64_t j, int64_t count, const ef_vector *shifts, ef_vector *results) {
    ef_vector values[EF_BUNDLE];
    EF_UNROLL for (int k = 0; k < rows; k++) values[k] = load_logits(work->logits, i + k, j, count);
    EF_UNROLL for (int k = 0; k < rows; k++) {
        const ef_vector value =
            maxima ? values[k] : exponentiate(work, i + k, j, 0, values[k] - shifts[k]);
        results[k] = ef_join(maxima, value, results[k]);
    }
}

/* The same for all their columns, lane by lane. */
EF_INLINE void fold_rows(bool maxima, int rows, const ef_exponentials *work, int64_t i,
                         int64_t columns, const ef_findings *found, ef_vector *results) {
    ef_vector shifts[EF_BUNDLE], own[EF_BUNDLE];
    EF_UNROLL for (int k = 0; k < rows; k++) {
        shifts[k] = maxima ? ef_zero() : ef_shift_of(ef_splat(found->maxima.of[i + k]));
        own[k] = ef_splat(maxima ? -INFINITY : 0);
    }
    int64_t j = 0;
    for (; j + EF_LANES <= columns; j += EF_LANES)
        advance_rows(maxima, rows, work, i, j, EF_LANES, shifts, own);
    if (j < columns) advance_rows(maxima, rows, work, i, j, columns % EF_LANES, shifts, own);
    EF_UNROLL for (int k = 0; k < rows; k++) results[k] = own[k];
}

EF_INLINE void fold_short_rows(bool maxima, const ef_exponentials *work, int64_t rows,
                               int64_t columns, ef_findings *found) {
    /* The exponentials of a bundle of rows would spill from 16 registers. */
    const bool bundles = maxima || EF_DOT_VECTORS > 16;
    ef_vector square[EF_LANES];
    for (int64_t first = 0; first < rows; first += EF_LANES) {
        const int64_t count = ef_min(EF_LANES, rows - first);
        int64_t i = 0;
        for (; bundles && i + EF_BUNDLE <= count; i += EF_BUNDLE)
            fold_rows(maxima, EF_BUNDLE, work, first + i, columns, found, square + i);
        for (; i < count; i++) fold_rows(maxima, 1, work, first + i, columns, found, square + i);
        ef_reduce_each(maxima, square, count, (maxima ? found->maxima.of : found->sums.of) + first);
    }
}

static void reduce_short_rows(ef_exponentials work, int64_t rows, int64_t columns,
                              ef_findings *found) {
    fold_short_rows(true, &work, rows, columns, found);
    fold_short_rows(false, &work, rows, columns, found);
}

/* Each column of the block is a row of the softmax. Does `vectors` vectors from column j on, of
 * which the last has `count` elements. */
EF_INLINE void reduce_columns(int vectors, int64_t count, const ef_exponentials *work, int64_t rows,
                              int64_t j, ef_findings *found) {
    ef_vector shifts[EF_BUNDLE], totals[EF_BUNDLE], runs[EF_BUNDLE];
    start_maxima(shifts);
    for (int64_t i = 0; i < rows; i++) {
        const ef_real *x = ef_row_of(work->logits, i) + j;
        EF_UNROLL for (int64_t k = 0; k < vectors; k++) {
            shifts[k] = ef_greater(ef_load_up_to(x + k * EF_LANES, count), shifts[k]);
        }
    }
    EF_UNROLL for (int64_t k = 0; k < vectors; k++) {
        ef_store(found->maxima.of + j + k * EF_LANES, shifts[k]);
        shifts[k] = ef_shift_of(shifts[k]);
        totals[k] = ef_zero();
    }
    for (int64_t i = 0; i < rows;) {
        EF_UNROLL for (int k = 0; k < vectors; k++) runs[k] = ef_zero();
        for (const int64_t end = ef_min(i + RUN, rows); i < end; i++) {
            const ef_real *x = ef_row_of(work->logits, i) + j;
            ef_vector shifted[EF_BUNDLE];
            EF_UNROLL for (int64_t k = 0; k < vectors; k++) {
                shifted[k] = ef_load_up_to(x + k * EF_LANES, count) - shifts[k];
            }
            EF_UNROLL for (int64_t k = 0; k < vectors; k++) {
                runs[k] += exponentiate(work, i, j, k, shifted[k]);
            }
        }
        EF_UNROLL for (int k = 0; k < vectors; k++) totals[k] += runs[k];
    }
    EF_UNROLL for (int64_t k = 0; k < vectors; k++) {
        ef_store(found->sums.of + j + k * EF_LANES, totals[k]);
    }
}

static void reduce_across(ef_exponentials work, int64_t rows, int64_t columns, ef_findings *found) {
    int64_t j = 0;
    for (; j + EF_BUNDLE_FLOATS <= columns; j += EF_BUNDLE_FLOATS)
        reduce_columns(EF_BUNDLE, EF_LANES, &work, rows, j, found);
    for (; j + EF_LANES <= columns; j += EF_LANES)
        reduce_columns(1, EF_LANES, &work, rows, j, found);
    if (j < columns) reduce_columns(1, (columns - j) % EF_LANES, &work, rows, j, found);
}

void ef_sum_exponentials(const ef_exponentials *work, const ef_row_tile *tile, ef_findings *found) {
    if (tile->across)
        reduce_across(*work, tile->region.rows, tile->region.columns, found);
    else if (tile->region.columns <= EF_SHORT_ROW)
        reduce_short_rows(*work, tile->region.rows, tile->region.columns, found);
    else
        reduce_long_rows(*work, tile->region.rows, tile->region.columns, found);
}

/* A segment's maximum is found behind the exponentials of the one before. */
EF_INLINE int64_t sum_segments(ef_lines x, ef_dtype dtype, int64_t count, ef_real *terms,
                               ef_findings *found) {
    enum { AHEAD_BYTES = 2048 };
    ef_vector maxima[EF_BUNDLE];
    start_maxima(maxima);
    for (int64_t j = 0; j < EF_SEGMENT; j += EF_BUNDLE_FLOATS) raise_maxima(x, dtype, j, maxima);
    for (int64_t i = 0; i < count; i++, terms += EF_SEGMENT) {
        const ef_real maximum = ef_lane_maximum(join_maxima(maxima));
        if (maximum == INFINITY) return i;
        const ef_vector shift = ef_shift_of(ef_splat(maximum));
        const ef_lines next = {.data = ef_address(x, dtype, 0, i + 1 < count ? EF_SEGMENT : 0)};
        ef_vector total = ef_zero();
        start_maxima(maxima);
        for (int64_t j = 0; j < EF_SEGMENT;) {
            ef_vector run = ef_zero();
            for (const int64_t end = j + RUN_FLOATS; j < end; j += EF_BUNDLE_FLOATS) {
                ef_vector values[EF_BUNDLE];
                for (int64_t bytes = 0; bytes < EF_BUNDLE_FLOATS * ef_element_size(dtype);
                     bytes += EF_CACHE_LINE)
                    ef_prefetch((uintptr_t)x.data +
                                (uintptr_t)((EF_SEGMENT + j) * ef_element_size(dtype) + bytes +
                                            AHEAD_BYTES));
                raise_maxima(next, dtype, j, maxima);
                EF_UNROLL for (int64_t k = 0; k < EF_BUNDLE; k++) {
                    values[k] =
                        ef_read(ef_address(x, dtype, 0, j + k * EF_LANES), dtype, EF_LANES) - shift;
                }
                EF_UNROLL for (int64_t k = 0; k < EF_BUNDLE; k++) {
                    values[k] = ef_exp_nonpositive(values[k]);
                    ef_store(terms + j + k * EF_LANES, values[k]);
                }
                run += (values[0] + values[1]) + (values[2] + values[3]);
            }
            total += run;
        }
        found->maxima.of[i] = maximum;
        found->sums.of[i] = ef_lane_sum(total);
        x = next;
    }
    return count;
}

int64_t ef_sum_segments(ef_lines x, ef_dtype dtype, int64_t count, ef_real *terms,
                        ef_findings *found) {
    if (dtype == EF_REAL_DTYPE) return sum_segments(x, EF_REAL_DTYPE, count, terms, found);
    if (dtype == EF_BF16) return sum_segments(x, EF_BF16, count, terms, found);
    return sum_segments(x, EF_F16, count, terms, found);
}

/* The side with the lower maximum is scaled down. The factor's two parts meet only in f64: rounded
 * to f32, the same error would pile up at every step of a slowly rising row. */
void ef_combine_exponentials(ef_totals *totals, const ef_totals *more, int64_t rows) {
    ef_per_row rises, powers, fractions;
    for (int64_t i = 0; i < rows; i += EF_LANES) {
        const ef_vector earlier = ef_load_up_to(totals->maxima.of + i, rows - i);
        const ef_vector added = ef_load_up_to(more->maxima.of + i, rows - i);
        const ef_vector rise = ef_shift_of(added) - ef_shift_of(earlier);
        const ef_exp_parts factor =
            ef_split_exp(ef_greater(ef_splat(EF_EXP_LOWEST), -ef_abs(rise)), ef_zero());
        ef_store(totals->maxima.of + i, ef_greater(earlier, added));
        ef_store(rises.of + i, rise);
        ef_store(powers.of + i, factor.power);
        ef_store(fractions.of + i, factor.r * factor.series);
    }
    for (int64_t i = 0; i < rows; i++) {
        const double earlier = totals->sums[i], added = more->sums[i];
        const double low = rises.of[i] > 0 ? earlier : added,
                     high = rises.of[i] > 0 ? added : earlier;
        totals->sums[i] = high + low * (powers.of[i] * (1.0 + fractions.of[i]));
    }
}
