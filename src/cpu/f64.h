/* Elements, sums and exponentials for the scalar f64 kernels. */
#ifndef EF_CPU_F64_H
#define EF_CPU_F64_H

#include <float.h>

#include "cpu/scalar.h"

typedef struct position {
    int64_t batch, row, column;
} position;

/* 0 for an absent operand. */
static inline double get(ef_matrix matrix, position at) {
    if (!ef_present(matrix)) return 0;
    const void *element = ef_element(&matrix, at.batch, at.row, at.column);
    return matrix.dtype == EF_F64 ? *(const double *)element : ef_get(element, matrix.dtype, 0);
}

/* After rounding to odd, a second rounding to 16 bits gives what a single one would. */
static inline float round_to_odd(double value) {
    const float nearest = (float)value;
    if (nearest == value || isnan(value)) return nearest;
    return ef_float_of((ef_bits_of(nearest) - (fabsf(nearest) > fabs(value))) | 1);
}

static inline void put(ef_matrix matrix, position at, double value) {
    if (!ef_present(matrix)) return;
    void *element = ef_element(&matrix, at.batch, at.row, at.column);
    if (matrix.dtype == EF_F64)
        *(double *)element = value;
    else
        ef_put(element, matrix.dtype, 0,
               matrix.dtype == EF_F32 ? (float)value : round_to_odd(value));
}

static inline void deposit(ef_matrix matrix, bool add, position at, double value) {
    put(matrix, at, add ? get(matrix, at) + value : value);
}

/* A sum that keeps what each addition rounds off (Neumaier's method). */
typedef struct accumulator {
    double sum, lost;
} accumulator;

static inline void accumulate(accumulator *total, double term) {
    const double sum = total->sum + term;
    total->lost +=
        fabs(total->sum) >= fabs(term) ? (total->sum - sum) + term : (term - sum) + total->sum;
    total->sum = sum;
}

static inline double result_of(accumulator total) {
    return isfinite(total.sum) ? total.sum + total.lost : total.sum;
}

static inline double exponential(double x) {
    const double result = exp(x);
    return result < DBL_MIN ? 0 : result;
}

#endif
