/* The arithmetic of backend/norm.h on a band, for the norms and for RoPE's norm of each head.
 *
 * It takes two passes over the band, and one more before them for the means. Each has streams to
 * prefetch, which its callers deal out as was measured to keep the memory busiest. */
#ifndef EF_CPU_KERNELS_ROWS_NORMALIZE_H
#define EF_CPU_KERNELS_ROWS_NORMALIZE_H

#include "cpu/kernels/rows/whole_rows.h"

/* The places of a band's vectors and of their gradients' sums. */
enum { EF_NORM_WEIGHT, EF_NORM_BIAS, EF_NORM_X_BIAS };

/* Gives a job the rule's vectors, with the weight made the gain. */
static inline void ef_add_norm_vectors(ef_band_job *job, const ef_norm_rule *rule) {
    job->vectors[EF_NORM_WEIGHT] = rule->weight;
    job->vectors[EF_NORM_BIAS] = rule->bias;
    job->offsets[EF_NORM_WEIGHT] = rule->unit_offset || !ef_present(rule->weight);
}

/* A band of rows s, and optionally of dy. */
typedef struct ef_norm_input {
    const ef_norm_rule *rule;
    ef_floats s, dy;
    ef_stream fetched[2];
} ef_norm_input;

/* For each row, n = (s - mean) * r. With a dy, mean(n * t) and mean(t) are the other two. */
typedef struct ef_norm_statistics {
    ef_per_row means, r, slopes, shifts;
} ef_norm_statistics;

/* Where a band's results go, as scale * result + addend. The target may be any of the inputs. */
typedef struct ef_norm_output {
    ef_target target;
    ef_real scale;
    ef_floats addend;
    bool uncached; /* see ef_outgrows_caches */
    ef_stream fetched[2];
} ef_norm_output;

static inline ef_norm_output ef_plain_output(const ef_band *band, ef_target target) {
    return (ef_norm_output){
        target, 1, band->zeros, false, {ef_idle_stream(band), ef_idle_stream(band)}};
}

void ef_find_statistics(const ef_band *band, const ef_norm_input *in, ef_norm_statistics *rows);

void ef_write_norm(const ef_band *band, const ef_norm_input *in, const ef_norm_statistics *rows,
                   const ef_norm_output *to);

/* The gradient of s. It also adds to the band's sums for the weight and the bias, on which the
 * output's scale acts too. */
void ef_write_norm_gradient(const ef_band *band, const ef_norm_input *in,
                            const ef_norm_statistics *rows, const ef_norm_output *to);

#endif
