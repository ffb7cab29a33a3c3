#include "cpu/kernels/rows/exponentials.h"

EF_INLINE ef_vector logit_at(const void *logits, ef_spot at) {
    return ef_vector_at(*(const ef_floats *)logits, at);
}

typedef struct shifted {
    ef_exponentials work;
    const ef_per_row *shifts;
} shifted;

EF_INLINE ef_vector exponent_at(const void *operands, ef_spot at) {
    const shifted *in = operands;
    return ef_vector_at(in->work.logits, at) - ef_row_numbers(in->shifts, at);
}

EF_INLINE ef_vector exponential(const void *operands, ef_spot at, ef_vector x) {
    const shifted *in = operands;
    ef_fetch(in->work.fetched[0], at);
    ef_fetch(in->work.fetched[1], at);
    return ef_exp_nonpositive(ef_lesser(ef_zero(), x));
}

static void sum_along(ef_exponentials work, ef_region region, ef_findings *found) {
    ef_per_row shifts;
    const shifted in = {work, &shifts};
    ef_real *maxima = found->maxima.of;
    ef_reduce_along((ef_reducer){logit_at, &in.work.logits, .maximum = true}, region, maxima);
    for (int64_t i = 0; i < region.rows; i++) {
        if (work.floors) maxima[i] = work.floors[i] > maxima[i] ? work.floors[i] : maxima[i];
        shifts.of[i] = ef_shift_of(ef_splat(maxima[i]))[0];
    }
    ef_reduce_along((ef_reducer){exponent_at, &in, false, exponential, work.terms}, region,
                    found->sums.of);
}

EF_INLINE void sum_strip(const ef_exponentials *work, int vectors, int64_t j, int64_t count,
                         int64_t steps, ef_findings *found) {
    ef_per_row shifts;
    const shifted in = {*work, &shifts};
    ef_reduce_strip((ef_reducer){logit_at, &in.work.logits, .maximum = true}, vectors, j, count,
                    steps, found->maxima.of);
    EF_UNROLL for (int64_t k = 0; k < vectors; k++) {
        ef_store(shifts.of + j + k * EF_LANES,
                 ef_shift_of(ef_load(found->maxima.of + j + k * EF_LANES)));
    }
    ef_reduce_strip((ef_reducer){exponent_at, &in, false, exponential, work->terms}, vectors, j,
                    count, steps, found->sums.of);
}

/* A strip at a time, since logits that are in place may crowd a few sets of the cache. */
static void sum_across(ef_exponentials work, ef_region region, ef_findings *found) {
    int64_t j = 0;
    for (; j + EF_BUNDLE_FLOATS <= region.columns; j += EF_BUNDLE_FLOATS)
        sum_strip(&work, EF_BUNDLE, j, EF_LANES, region.rows, found);
    for (; j < region.columns; j += EF_LANES)
        sum_strip(&work, 1, j, region.columns - j, region.rows, found);
}

void ef_sum_exponentials(const ef_exponentials *work, const ef_row_tile *tile, ef_findings *found) {
    (tile->across ? sum_across : sum_along)(*work, tile->region, found);
}

ef_summary ef_merge_summaries(const ef_summary *segments, int64_t count, ef_real *factors) {
    const ef_summary *top = segments, *end = segments + count;
    for (const ef_summary *next = segments; next < end; next++)
        if (next->maximum > top->maximum) top = next;
    double sum = 0, moment = 0, score_sum = 0;
    for (const ef_summary *next = segments; next < end; next++) {
        const ef_vector drop = ef_drop_to(ef_splat(next->maximum), ef_splat(top->maximum));
        const double factor = ef_exp_nonpositive(drop)[0];
        if (factors) *factors++ = (ef_real)factor;
        sum += next->sum * factor;
        moment += next->moment * factor + next->sum * (drop[0] * factor);
        score_sum += next->score_sum;
    }
    return (ef_summary){top->maximum, (ef_real)sum, (ef_real)moment, (ef_real)score_sum, top->best};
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

/* A segment's maximum is found behind the exponentials of the one before. */
EF_INLINE int64_t sum_segments(ef_dtype dtype, ef_lines x, int64_t count, ef_real *terms,
                               ef_summary *segments) {
    enum { AHEAD_BYTES = 2048, RUN_FLOATS = EF_RUN * EF_LANES };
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
        segments[i] = (ef_summary){.maximum = maximum, .sum = ef_lane_sum(total)};
        x = next;
    }
    return count;
}

int64_t ef_sum_segments(ef_lines x, ef_dtype dtype, int64_t count, ef_real *terms,
                        ef_summary *segments) {
    return EF_WITH_DTYPE(sum_segments, dtype, x, count, terms, segments);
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
