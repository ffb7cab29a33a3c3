#include "cpu/kernels/rows/normalize.h"

typedef struct operands {
    ef_floats s, dy, addend;
    const ef_per_row *means, *r;
    const ef_per_row *slopes, *shifts; /* mean(n * t) and mean(t) */
    const ef_real *gain, *bias;
    ef_real *dweight, *dbias;
    ef_real scale;
    ef_stream fetched[2];
} operands;

EF_INLINE operands operands_of(const ef_band *band, const ef_normalized *rows,
                               const ef_destination *to) {
    return (operands){.s = rows->s,
                      .addend = to->addend,
                      .means = &rows->means,
                      .r = &rows->r,
                      .gain = band->vectors[EF_NORM_WEIGHT],
                      .bias = band->vectors[EF_NORM_BIAS],
                      .dweight = band->sums[EF_NORM_WEIGHT],
                      .dbias = band->sums[EF_NORM_BIAS],

                      .scale = to->scale,
                      .fetched = {to->fetched[0], to->fetched[1]}};
}

EF_INLINE ef_vector s_at(const void *in, ef_spot at) {
    return ef_vector_at(((const operands *)in)->s, at);
}

EF_INLINE ef_vector deviation_at(const operands *in, ef_spot at) {
    return s_at(in, at) - ef_row_numbers(in->means, at);
}

EF_INLINE ef_vector square_at(const void *untyped, ef_spot at) {
    const operands *in = untyped;
    ef_fetch(in->fetched[0], at);
    return deviation_at(in, at) * deviation_at(in, at);
}

EF_INLINE ef_vector n_at(const operands *in, ef_spot at) {
    return deviation_at(in, at) * ef_row_numbers(in->r, at);
}

EF_INLINE ef_vector times_gain(const operands *in, ef_spot at, ef_vector x) {
    return x * ef_load(in->gain + at.j);
}

EF_INLINE ef_vector finish(const operands *in, ef_spot at, ef_vector result) {
    ef_fetch(in->fetched[0], at);
    ef_fetch(in->fetched[1], at);
    return ef_fma(result, ef_splat(in->scale), ef_vector_at(in->addend, at));
}

EF_INLINE void store(const ef_band *band, ef_formula *result, const operands *in,
                     const ef_destination *to) {
    const ef_region region = band->tile.region;
    if (to->uncached) {
        ef_stream_rows(false, region, result, in, ef_block_of_lines(to->target.lines), true);
        ef_drain();
    } else {
        EF_WITH_DTYPE(ef_store_rows, to->target.dtype, false, region, result, in, to->target);
    }
}

/* Of a term over each of the band's rows. */
EF_INLINE void find_means(const ef_band *band, ef_formula *term, const operands *in,
                          ef_per_row *means) {
    const ef_region *region = &band->tile.region;
    ef_reduce_along((ef_reducer){.term = term, in}, *region, means->of);
    for (int64_t i = 0; i < region->rows; i++) means->of[i] /= (ef_real)region->columns;
}

void ef_find_statistics(const ef_band *band, const ef_norm_rule *rule, ef_floats s,
                        ef_stream fetched, ef_normalized *rows) {
    const int64_t count = band->tile.region.rows;
    const operands in = {.s = s, .means = &rows->means, .fetched = {fetched}};
    rows->rule = rule;
    rows->s = s;
    if (rule->centered) find_means(band, s_at, &in, &rows->means);
    for (int64_t i = 0; !rule->centered && i < count; i += EF_LANES)
        ef_store(rows->means.of + i, ef_zero());
    find_means(band, square_at, &in, &rows->r);
    for (int64_t i = 0; i < count; i++)
        rows->r.of[i] = 1 / EF_REAL(sqrt)(rows->r.of[i] + (ef_real)rule->epsilon);
}

EF_INLINE ef_vector norm_at(const void *untyped, ef_spot at) {
    const operands *in = untyped;
    return finish(in, at, ef_fma(n_at(in, at), ef_load(in->gain + at.j), ef_load(in->bias + at.j)));
}

void ef_write_norm(const ef_band *band, const ef_normalized *restrict rows,
                   const ef_destination *to) {
    const operands in = operands_of(band, rows, to);
    store(band, norm_at, &in, to);
}

EF_INLINE ef_vector t_at(const void *untyped, ef_spot at) {
    const operands *in = untyped;
    return times_gain(in, at, ef_vector_at(in->dy, at));
}

EF_INLINE void add_to_sums(ef_real *sums, ef_spot at, ef_vector terms, ef_real scale) {
    if (sums) ef_store(sums + at.j, ef_fma(terms, ef_splat(scale), ef_load(sums + at.j)));
}

/* n * t. It has the terms of the column sums at hand, and so adds those too. */
EF_INLINE ef_vector product_at(const void *untyped, ef_spot at) {
    const operands *in = untyped;
    const ef_vector dy = ef_vector_at(in->dy, at), product = dy * n_at(in, at);
    ef_fetch(in->fetched[0], at);
    add_to_sums(in->dweight, at, product, in->scale);
    add_to_sums(in->dbias, at, dy, in->scale);
    return times_gain(in, at, product);
}

EF_INLINE ef_vector gradient_at(const void *untyped, ef_spot at) {
    const operands *in = untyped;
    const ef_vector centered = t_at(in, at) - ef_row_numbers(in->shifts, at);
    return finish(in, at,
                  ef_fma(n_at(in, at), -ef_row_numbers(in->slopes, at), centered) *
                      ef_row_numbers(in->r, at));
}

void ef_write_norm_gradient(const ef_band *band, const ef_normalized *restrict rows, ef_floats dy,
                            ef_stream fetched, const ef_destination *to) {
    ef_per_row slopes, shifts;
    operands in = operands_of(band, rows, to);
    in.dy = dy;
    in.fetched[0] = fetched;
    find_means(band, product_at, &in, &slopes);
    if (rows->rule->centered) find_means(band, t_at, &in, &shifts);
    in.slopes = &slopes;
    in.shifts = rows->rule->centered ? &shifts : &rows->means; /* which are then 0 */
    in.fetched[0] = to->fetched[0];
    store(band, gradient_at, &in, to);
}
