#include "cpu/kernels/rows/normalize.h"

/* ---- Statistics ------------------------------------------------------------------------------ */

EF_INLINE ef_vector s_at(const void *s, ef_spot at) {
    return ef_vector_at(*(const ef_floats *)s, at);
}

/* The sums of d * d, d * t and t over a row, lane by lane, with d = s - mean. */
typedef struct moments {
    ef_vector squares, products, terms;
} moments;

EF_INLINE void add_moments(bool has_dy, const ef_norm_input *in, const ef_real *gain, ef_real mean,
                           ef_spot at, moments *sums) {
    ef_fetch(in->fetched[0], at);
    ef_fetch(in->fetched[1], at);
    const ef_vector d = ef_keep_up_to(ef_vector_at(in->s, at) - mean, at.count, 0);
    sums->squares = ef_fma(d, d, sums->squares);
    if (!has_dy) return;
    const ef_vector t = ef_vector_at(in->dy, at) * ef_load(gain + at.j);
    sums->products = ef_fma(d, t, sums->products);
    sums->terms += t;
}

/* Even and odd vectors have sums of their own, to hide the latency. */
EF_INLINE void sum_moments(bool has_dy, const ef_band *band, ef_norm_input in,
                           ef_norm_statistics *rows) {
    const ef_real *gain = band->vectors[EF_NORM_WEIGHT];
    const int64_t count = band->tile.region.rows, columns = band->tile.region.columns;
    for (int64_t i = 0; i < count; i++) {
        const ef_real mean = rows->means.of[i];
        moments even = {0}, odd = {0};
        int64_t j = 0;
        for (; j + 2 * (int64_t)EF_LANES <= columns; j += 2 * (int64_t)EF_LANES) {
            add_moments(has_dy, &in, gain, mean, (ef_spot){i, j, EF_LANES, .prefetches = true},
                        &even);
            add_moments(has_dy, &in, gain, mean,
                        (ef_spot){i, j + EF_LANES, EF_LANES, .prefetches = ef_starts_line(1)},
                        &odd);
        }
        for (; j < columns; j += EF_LANES)
            add_moments(has_dy, &in, gain, mean, (ef_spot){i, j, columns - j, .prefetches = true},
                        &even);
        rows->r.of[i] = ef_lane_sum(even.squares + odd.squares);
        if (!has_dy) continue;
        rows->slopes.of[i] = ef_lane_sum(even.products + odd.products);
        rows->shifts.of[i] = in.rule->centered ? ef_lane_sum(even.terms + odd.terms) : 0;
    }
}

void ef_find_statistics(const ef_band *band, const ef_norm_input *in, ef_norm_statistics *rows) {
    const int64_t count = band->tile.region.rows;
    const ef_real columns = (ef_real)band->tile.region.columns,
                  epsilon = (ef_real)in->rule->epsilon;
    if (in->rule->centered) {
        ef_reduce_along((ef_reducer){.term = s_at, &in->s}, band->tile.region, rows->means.of);
        for (int64_t i = 0; i < count; i++) rows->means.of[i] /= columns;
    } else {
        for (int64_t i = 0; i < count; i += EF_LANES) ef_store(rows->means.of + i, ef_zero());
    }
    if (in->dy.data)
        sum_moments(true, band, *in, rows);
    else
        sum_moments(false, band, *in, rows);
    for (int64_t i = 0; i < count; i++)
        rows->r.of[i] = 1 / EF_REAL(sqrt)(rows->r.of[i] / columns + epsilon);
    for (int64_t i = 0; in->dy.data && i < count; i++) {
        rows->slopes.of[i] *= rows->r.of[i] / columns;
        rows->shifts.of[i] /= columns;
    }
}

/* ---- Results --------------------------------------------------------------------------------- */

typedef struct operands {
    ef_floats s, dy;
    const ef_norm_statistics *rows;
    const ef_real *gain, *bias;
    ef_real *dweight, *dbias;
    ef_norm_output to;
} operands;

EF_INLINE ef_vector n_at(const operands *in, ef_spot at) {
    return (ef_vector_at(in->s, at) - ef_row_numbers(&in->rows->means, at)) *
           ef_row_numbers(&in->rows->r, at);
}

EF_INLINE ef_vector finish(const operands *in, ef_spot at, ef_vector result) {
    ef_fetch(in->to.fetched[0], at);
    ef_fetch(in->to.fetched[1], at);
    return ef_fma(result, ef_splat(in->to.scale), ef_vector_at(in->to.addend, at));
}

EF_INLINE ef_vector norm_at(const void *untyped, ef_spot at) {
    const operands *in = untyped;
    return finish(in, at, ef_fma(n_at(in, at), ef_load(in->gain + at.j), ef_load(in->bias + at.j)));
}

EF_INLINE void add_to_sums(ef_real *sums, ef_spot at, ef_vector terms, ef_real scale) {
    if (sums) ef_store(sums + at.j, ef_fma(terms, ef_splat(scale), ef_load(sums + at.j)));
}

/* It has the terms of the column sums at hand, and so adds those too. */
EF_INLINE ef_vector gradient_at(const void *untyped, ef_spot at) {
    const operands *in = untyped;
    const ef_vector dy = ef_vector_at(in->dy, at), n = n_at(in, at);
    /* Rounded as it was for its mean, so that a row of one element gets exactly 0. */
    const ef_vector centered =
        dy * ef_load(in->gain + at.j) - ef_row_numbers(&in->rows->shifts, at);
    const ef_vector gradient = finish(in, at,
                                      ef_fma(n, -ef_row_numbers(&in->rows->slopes, at), centered) *
                                          ef_row_numbers(&in->rows->r, at));
    add_to_sums(in->dweight, at, dy * n, in->to.scale);
    add_to_sums(in->dbias, at, dy, in->to.scale);
    return gradient;
}

EF_INLINE void store(ef_formula *result, const ef_band *band, const ef_norm_input *from,
                     const ef_norm_statistics *rows, const ef_norm_output *to) {
    const operands in = {from->s,
                         from->dy,
                         rows,
                         band->vectors[EF_NORM_WEIGHT],
                         band->vectors[EF_NORM_BIAS],
                         band->sums[EF_NORM_WEIGHT],
                         band->sums[EF_NORM_BIAS],
                         *to};
    const ef_region region = band->tile.region;
    if (to->uncached)
        ef_stream_rows(false, region, result, &in, ef_block_of_lines(to->target.lines), true);
    else
        EF_WITH_DTYPE(ef_store_rows, to->target.dtype, false, region, result, &in, to->target);
}

void ef_write_norm(const ef_band *band, const ef_norm_input *in,
                   const ef_norm_statistics *restrict rows, const ef_norm_output *to) {
    store(norm_at, band, in, rows, to);
}

void ef_write_norm_gradient(const ef_band *band, const ef_norm_input *in,
                            const ef_norm_statistics *restrict rows, const ef_norm_output *to) {
    store(gradient_at, band, in, rows, to);
}
