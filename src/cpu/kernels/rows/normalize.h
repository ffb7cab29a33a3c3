/* The arithmetic of backend/norm.h on a band, for the norms and for RoPE's norm of each head. */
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

/* A band of rows s, and for each of them n = (s - mean) * r. */
typedef struct ef_normalized {
    const ef_norm_rule *rule;
    ef_floats s;
    ef_per_row means, r;
} ef_normalized;

/* Where a band's results go, as scale * result + addend. */
typedef struct ef_destination {
    ef_target target;
    ef_real scale;
    ef_floats addend;
    bool uncached;        /* see ef_outgrows_caches */
    ef_stream fetched[2]; /* meanwhile */
} ef_destination;

static inline ef_destination ef_destination_of(const ef_band *band, ef_target target) {
    return (ef_destination){target, 1, band->zeros,
                            .fetched = {ef_idle_stream(band), ef_idle_stream(band)}};
}

void ef_find_statistics(const ef_band *band, const ef_norm_rule *rule, ef_floats s,
                        ef_stream fetched, ef_normalized *rows);

/* The target of either may be any of its inputs. */
void ef_write_norm(const ef_band *band, const ef_normalized *rows, const ef_destination *to);

/* The gradient of s. It also adds to the band's sums for the weight and the bias, on which the
 * destination's scale acts too. */
void ef_write_norm_gradient(const ef_band *band, const ef_normalized *rows, ef_floats dy,
                            ef_stream fetched, const ef_destination *to);

#endif
