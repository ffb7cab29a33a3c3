#include "cpu/kernels/rows/normalize.h"

/* ---- Statistics ------------------------------------------------------------------------------ */

/* The sums over a row of d * d, d, d * t and t, with d = s - origin. */
enum { SQUARES, VALUES, PRODUCTS, TERMS, MOMENTS };

typedef struct moments {
    ef_norm_input in;
    int64_t columns;
    bool has_dy, has_origin;
    ef_real origin;
    ef_vector lanes[MOMENTS][EF_BUNDLE]; /* several of each, to hide the latency */
} moments;

/* The sums of each kind that a row keeps: as many as leave room in 16 registers. */
EF_INLINE int count_chains(const moments *sums) {
    return sums->has_origin || (sums->in.centered && sums->has_dy) ? 2 : EF_BUNDLE;
}

EF_INLINE ef_real total_of(const moments *sums, int moment) {
    const ef_vector *lanes = sums->lanes[moment], two = lanes[0] + lanes[1];
    return ef_lane_sum(count_chains(sums) == 2 ? two : two + (lanes[2] + lanes[3]));
}

EF_INLINE void add_moments(void *operands, ef_stretch at) {
    moments *sums = operands;
    const ef_norm_input *in = &sums->in;
    ef_vector(*lanes)[EF_BUNDLE] = sums->lanes;
    ef_vector d[EF_BUNDLE], dy[EF_BUNDLE] = {0};
    if (!sums->has_origin) ef_fetch_stretch(in->ahead, at);
    ef_read_stretch(&in->s, at, d);
    if (sums->has_dy) ef_read_stretch(&in->dy, at, dy);
    EF_EACH_VECTOR (k, at) {
        const int64_t chain = k % count_chains(sums);
        if (sums->has_origin) d[k] = ef_keep_up_to(d[k] - sums->origin, at.count, 0);
        lanes[SQUARES][chain] = ef_fma(d[k], d[k], lanes[SQUARES][chain]);
        if (in->centered) lanes[VALUES][chain] += d[k];
        if (!sums->has_dy) continue;
        const ef_vector t = dy[k] * ef_columns_at(in->gain, at, k);
        lanes[PRODUCTS][chain] = ef_fma(d[k], t, lanes[PRODUCTS][chain]);
        if (in->centered) lanes[TERMS][chain] += t;
    }
}

/* Leaves a row's sums in the places of the statistics that they will become. */
EF_INLINE void sum_moments(void *operands, ef_stretch at) {
    moments *sums = operands;
    const int64_t i = at.row;
    ef_norm_statistics *rows = sums->in.rows;
    EF_UNROLL for (int m = 0; m < MOMENTS; m++) EF_EACH_VECTOR (k, at) sums->lanes[m][k] =
        ef_zero();
    ef_walk_row(add_moments, sums, at, sums->columns);
    rows->r.of[i] = total_of(sums, SQUARES);
    if (sums->in.centered) rows->means.of[i] = total_of(sums, VALUES);
    if (!sums->has_dy) return;
    rows->slopes.of[i] = total_of(sums, PRODUCTS);
    if (sums->in.centered) rows->shifts.of[i] = total_of(sums, TERMS);
}

EF_INLINE void sum_rows(bool centered, bool has_dy, const ef_band *band, const ef_norm_input *in) {
    moments sums = {ef_input_in_band(band, in), band->extents.columns, .has_dy = has_dy};
    sums.in.centered = centered;
    if (ef_is_real(&in->s) && ef_is_real(&in->dy))
        ef_each_row(sum_moments, &sums, band->extents,
                    (ef_stretch){.vectors = EF_BUNDLE, .real = true});
    else
        ef_each_row(sum_moments, &sums, band->extents, (ef_stretch){.vectors = EF_BUNDLE});
}

/* Moves the sums of row i from the origin to the mean, and returns the distance. */
EF_INLINE ef_real center(const moments *sums, int64_t i) {
    ef_norm_statistics *rows = sums->in.rows;
    const ef_real columns = (ef_real)sums->columns, mean = rows->means.of[i] / columns;
    const ef_real squares = rows->r.of[i] - mean * rows->means.of[i];
    rows->r.of[i] = squares < 0 ? 0 : squares;
    if (!sums->has_dy) return mean;
    rows->slopes.of[i] -= mean * rows->shifts.of[i];
    rows->shifts.of[i] /= columns;
    return mean;
}

/* Sums about 0 are as good as those about the mean if that is within half a deviation, as in most
 * rows: less than a third of a bit cancels. Any other row is summed again, about its mean. */
EF_INLINE void center_row(void *operands, ef_stretch at) {
    moments *sums = operands;
    ef_norm_statistics *rows = sums->in.rows;
    ef_real mean = center(sums, at.row);
    const ef_real squares = rows->r.of[at.row];
    if (!(4 * mean * mean * (ef_real)sums->columns <= squares && squares < INFINITY)) {
        sums->origin = mean;
        sum_moments(sums, at);
        mean += center(sums, at.row);
    }
    rows->means.of[at.row] = mean;
}

void ef_find_statistics(const ef_band *band, const ef_norm_input *in) {
    const int64_t count = band->extents.batch * band->extents.rows;
    const ef_real columns = (ef_real)band->extents.columns, epsilon = in->epsilon;
    const bool has_dy = in->dy.data;
    ef_norm_statistics *rows = in->rows;
    if (in->centered && has_dy)
        sum_rows(true, true, band, in);
    else if (in->centered)
        sum_rows(true, false, band, in);
    else if (has_dy)
        sum_rows(false, true, band, in);
    else
        sum_rows(false, false, band, in);
    if (in->centered)
        ef_each_row(center_row,
                    &(moments){ef_input_in_band(band, in), band->extents.columns, has_dy,
                               .has_origin = true},
                    band->extents, (ef_stretch){.vectors = EF_BUNDLE});
    for (int64_t i = 0; i < count; i++)
        rows->r.of[i] = 1 / EF_REAL(sqrt)(rows->r.of[i] / columns + epsilon);
    for (int64_t i = 0; has_dy && i < count; i++) rows->slopes.of[i] *= rows->r.of[i] / columns;
}

/* ---- Results --------------------------------------------------------------------------------- */

typedef struct results {
    ef_norm_input in;
    ef_norm_output to;
    ef_real *dweight, *dbias;
} results;

EF_INLINE void write_norm(void *operands, ef_stretch at) {
    const results *pass = operands;
    ef_vector x[EF_BUNDLE];
    ef_read_stretch(&pass->in.s, at, x);
    ef_normalize(&pass->in, at, x);
    ef_put_results(&pass->to, at, x);
}

void ef_write_norm(const ef_band *band, const ef_norm_input *in, const ef_norm_output *to) {
    ef_walk_rows(write_norm,
                 &(results){ef_input_in_band(band, in), .to = ef_output_in_band(band, to)},
                 band->extents, EF_BUNDLE, ef_is_real_pass(&in->s, to));
}

/* It has the terms of the column sums at hand, and so adds those too. */
EF_INLINE void write_gradient(void *operands, ef_stretch at) {
    const results *pass = operands;
    const ef_norm_input *in = &pass->in;
    ef_vector n[EF_BUNDLE], x[EF_BUNDLE];
    ef_read_stretch(&in->s, at, n);
    ef_standardize(in, at, n);
    ef_read_stretch(&in->dy, at, x);
    if (pass->dweight)
        EF_EACH_VECTOR (k, at)
            ef_store(pass->dweight + at.j + k * EF_LANES,
                     ef_fma(x[k], n[k], ef_columns_at(pass->dweight, at, k)));
    if (pass->dbias)
        EF_EACH_VECTOR (k, at)
            ef_store(pass->dbias + at.j + k * EF_LANES, x[k] + ef_columns_at(pass->dbias, at, k));
    /* t is rounded as it was for its mean, so that a row of one element gets exactly 0. */
    EF_EACH_VECTOR (k, at) x[k] *= ef_columns_at(in->gain, at, k);
    if (in->centered)
        EF_EACH_VECTOR (k, at) x[k] -= in->rows->shifts.of[at.row];
    EF_EACH_VECTOR (k, at) {
        x[k] = ef_fma(-n[k], ef_splat(in->rows->slopes.of[at.row]), x[k]) * in->rows->r.of[at.row];
    }
    ef_put_results(&pass->to, at, x);
}

void ef_write_norm_gradient(const ef_band *band, const ef_norm_input *in,
                            const ef_norm_output *to) {
    results pass = {ef_input_in_band(band, in), ef_output_in_band(band, to),
                    band->sums[EF_NORM_WEIGHT], band->sums[EF_NORM_BIAS]};
    ef_walk_rows(write_gradient, &pass, band->extents, EF_BUNDLE,
                 ef_is_real_pass(&in->s, to) && ef_is_real(&in->dy));
}
