/* Bad device data: what only a kernel can find wrong. Plain data, shared with device code. */
#ifndef EF_BACKEND_BAD_DATA_H
#define EF_BACKEND_BAD_DATA_H

#include <math.h>

#include "core/matrix.h"

/* How a kernel reports it; see ef_exec.bad_data. */
typedef struct ef_alarm {
    ef_bad_data *word; /* optional */
    bool asserts;
} ef_alarm;

/* Whether the integer part of an lse takes more than half of its bits. Below that, doing without
 * the remainder costs a probability at most 2^-13 of its value in f32, and 2^-28 in f64. */
EF_SHARED_FUNCTION bool ef_needs_remainder(double lse, ef_dtype dtype) {
    return isfinite(lse) && fabs(lse) >= (dtype == EF_F64 ? 0x1p26 : 0x1p12);
}

/* A look at an lse that came without its remainder. Each element stands for `parts` of them,
 * `part_stride` apart, that are to be merged; only the largest matters.
 *
 * The CPU fails the call on one that needs its remainder. A GPU writes a stand-in for the
 * remainder, which is NaN there and 0 elsewhere, so the kernels that follow spoil just those rows.
 */
typedef struct ef_lse_check {
    ef_extents extents;
    int64_t parts, part_stride;
    ef_matrix lse;
    ef_matrix remainder; /* an output, if the backend is not synchronous */
} ef_lse_check;

EF_SHARED_FUNCTION double ef_largest_lse(const ef_lse_check *check, int64_t batch, int64_t row,
                                         int64_t column) {
    const void *data = check->lse.data;
    int64_t at = ef_offset_in(&check->lse, batch, row, column);
    double largest = -INFINITY;
    for (int64_t part = 0; part < check->parts; part++, at += check->part_stride) {
        const double lse =
            check->lse.dtype == EF_F64 ? ((const double *)data)[at] : ((const float *)data)[at];
        if (lse > largest) largest = lse;
    }
    return largest;
}

#endif
