/* The arithmetic of backend/norm.h on a band, for the norms and for RoPE's norm of each head. One
 * pass finds the statistics of its rows, and a second writes the results. */
#ifndef EF_CPU_KERNELS_ROWS_NORMALIZE_H
#define EF_CPU_KERNELS_ROWS_NORMALIZE_H

#include "cpu/kernels/rows/stretch.h"

/* The places of a band's vectors and of their gradients' sums. */
enum { EF_NORM_WEIGHT, EF_NORM_BIAS, EF_NORM_X_BIAS };

/* Gives a job the rule's vectors, with the weight made the gain. */
static inline void ef_add_norm_vectors(ef_band_job *job, const ef_norm_rule *rule) {
    job->vectors[EF_NORM_WEIGHT] = rule->weight;
    job->vectors[EF_NORM_BIAS] = rule->bias;
    job->offsets[EF_NORM_WEIGHT] = rule->unit_offset || !ef_present(rule->weight);
}

/* For each row, n = (s - mean) * r. With a dy, mean(n * t) and mean(t) are the other two. Only a
 * centered norm has means and shifts. */
typedef struct ef_norm_statistics {
    ef_per_row means, r, slopes, shifts;
} ef_norm_statistics;

/* The rows s, and optionally dy, with what it takes to normalize them. */
typedef struct ef_norm_input {
    ef_rows s, dy;
    const ef_real *gain, *bias;
    ef_norm_statistics *rows;
    ef_real epsilon;
    bool centered;
    ef_ahead ahead[EF_AHEAD]; /* while the statistics are found */
} ef_norm_input;

static inline ef_norm_input ef_norm_input_of(const ef_band *band, const ef_norm_rule *rule,
                                             ef_rows s, ef_norm_statistics *rows) {
    return (ef_norm_input){s,
                           .gain = band->vectors[EF_NORM_WEIGHT],
                           band->vectors[EF_NORM_BIAS],
                           rows,
                           (ef_real)rule->epsilon,
                           rule->centered};
}

EF_INLINE ef_norm_input ef_input_in_band(const ef_band *band, const ef_norm_input *in) {
    return (ef_norm_input){
        ef_in_band(band, &in->s),
        ef_in_band(band, &in->dy),
        in->gain,
        in->bias,
        in->rows,
        in->epsilon,
        in->centered,
        {ef_in_next_band(band, &in->ahead[0]), ef_in_next_band(band, &in->ahead[1])}};
}

/* Fills in->rows, which all that follows needs. */
void ef_find_statistics(const ef_band *band, const ef_norm_input *in);

/* From s to n. */
EF_INLINE void ef_standardize(const ef_norm_input *in, ef_stretch at, ef_vector *x) {
    if (in->centered)
        EF_EACH_VECTOR (k, at) x[k] -= in->rows->means.of[at.row];
    EF_EACH_VECTOR (k, at) x[k] *= in->rows->r.of[at.row];
}

/* From s to norm(s). */
EF_INLINE void ef_normalize(const ef_norm_input *in, ef_stretch at, ef_vector *x) {
    ef_standardize(in, at, x);
    if (in->bias)
        EF_EACH_VECTOR (k, at) {
            x[k] = ef_fma(x[k], ef_columns_at(in->gain, at, k), ef_columns_at(in->bias, at, k));
        }
    else
        EF_EACH_VECTOR (k, at) x[k] *= ef_columns_at(in->gain, at, k);
}

/* Where a pass puts scale * result + addend. The target may be any of the inputs. */
typedef struct ef_norm_output {
    ef_rows target;
    ef_real scale;
    ef_rows addend; /* optional */
    ef_ahead ahead[EF_AHEAD];
} ef_norm_output;

EF_INLINE ef_norm_output ef_output_in_band(const ef_band *band, const ef_norm_output *to) {
    return (ef_norm_output){
        ef_in_band(band, &to->target),
        to->scale,
        ef_in_band(band, &to->addend),
        {ef_in_next_band(band, &to->ahead[0]), ef_in_next_band(band, &to->ahead[1])}};
}

EF_INLINE bool ef_is_real_pass(const ef_rows *source, const ef_norm_output *to) {
    return ef_is_real(source) && ef_is_real(&to->target) && ef_is_real(&to->addend);
}

/* Gives each of the two passes half of a tensor to prefetch, in this place of their lists. */
static inline void ef_share_ahead(const ef_band *band, ef_rows tensor, int place, ef_norm_input *in,
                                  ef_norm_output *to) {
    in->ahead[place] = ef_half_ahead(band, tensor, 0);
    to->ahead[place] = ef_half_ahead(band, tensor, 1);
}

EF_INLINE void ef_put_results(const ef_norm_output *to, ef_stretch at, ef_vector *x) {
    ef_fetch_stretch(to->ahead, at);
    if (to->addend.data) {
        ef_vector addend[EF_BUNDLE];
        ef_read_stretch(&to->addend, at, addend);
        EF_EACH_VECTOR (k, at) x[k] = ef_fma(x[k], ef_splat(to->scale), addend[k]);
    } else if (to->scale != 1) {
        EF_EACH_VECTOR (k, at) x[k] *= to->scale;
    }
    ef_write_stretch(&to->target, at, x);
}

void ef_write_norm(const ef_band *band, const ef_norm_input *in, const ef_norm_output *to);

/* The gradient of s. It also adds to the band's sums for the weight and the bias, without
 * the output's scale. */
void ef_write_norm_gradient(const ef_band *band, const ef_norm_input *in, const ef_norm_output *to);

#endif
