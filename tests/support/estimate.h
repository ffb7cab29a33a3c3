/* Arithmetic that carries an error bound beside each value.
 *
 * With u the unit roundoff of the library's arithmetic (f32, or f64 for f64), a result may differ
 * from the exact one by what its inputs' errors cause, and by:
 *
 *     a sum of n terms       (8 + sqrt n) u sum|terms|
 *     an addition            4 u (|a| + |b|)
 *     a multiplication       2 u |a b|
 *     exp(z)                 (8 + 4 |z|) u exp(z)
 *     an activation f(z)     8 u (|f(z)| + 1) for sigmoid and tanh, else 8 u (|f(z)| + |z|)
 *     its slope              8 u (1 + |z|), or either slope if z may be on either side of a kink
 *
 * Roundings in a sum add up like a random walk, hence sqrt n; the worst case of n would hide real
 * faults. A sum or a logit kept in 16 bits is off by thousands of u. What may be rounded to 16 bits
 * between stages is carried along as an estimate's `rounding`, and blend.h adds it up. */
#ifndef TESTS_ESTIMATE_H
#define TESTS_ESTIMATE_H

#include "operand.h"

static inline estimate within(double value, double error) { return (estimate){value, error, 0, 0}; }
static inline estimate exact(double value) { return within(value, 0); }

/* The multiple of sum|terms| by which a sum may be off. */
static inline double sum_tolerance(double u, int64_t terms) {
    return (8 + sqrt((double)terms)) * u;
}

static inline void accumulate(estimate *sum, estimate term, double tolerance) {
    sum->value += term.value;
    sum->error += term.error + tolerance * fabs(term.value);
    sum->rounding += term.rounding;
    sum->deviation += term.deviation;
}

static inline estimate add(double u, estimate a, estimate b) {
    return (estimate){a.value + b.value,
                      a.error + b.error + 4 * u * (fabs(a.value) + fabs(b.value)),
                      a.rounding + b.rounding, a.deviation + b.deviation};
}

/* For a maximum or an lse, which must cancel however large it is. */
static inline estimate subtract(double u, estimate a, double b) {
    return (estimate){a.value - b, a.error + 2 * u * fabs(a.value - b), a.rounding, a.deviation};
}

static inline estimate negate(estimate a) {
    return (estimate){-a.value, a.error, a.rounding, a.deviation};
}

static inline estimate multiply(double u, estimate a, estimate b) {
    const double value = a.value * b.value;
    return (estimate){
        value, a.error * (fabs(b.value) + b.error) + b.error * fabs(a.value) + 2 * u * fabs(value),
        a.rounding * fabs(b.value) + b.rounding * fabs(a.value),
        a.deviation * fabs(b.value) + b.deviation * fabs(a.value)};
}

/* The half spacing that a value loses if it is rounded to `dtype` between stages. */
static inline double staging_error(ef_dtype dtype, estimate a) {
    if (!is_16_bit(dtype) || (a.error == 0 && round_to(dtype, a.value) == a.value)) return 0;
    return formats[dtype].roundoff * (fabs(a.value) + a.error + formats[dtype].smallest_normal);
}

estimate exponential(ef_dtype arithmetic, estimate z);
estimate activate(double u, ef_activation activation, estimate z);
estimate slope(double u, ef_activation activation, estimate z);

#endif
