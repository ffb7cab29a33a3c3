/* The exponential, the logarithm, the activations and their slopes, on vectors. NaN gives NaN,
 * except in relu's slope, and a finite argument never does. */
#ifndef EF_CPU_VECTOR_FUNCTIONS_H
#define EF_CPU_VECTOR_FUNCTIONS_H

#include "cpu/vector/vector.h"

/* exp(x) = power * (1 + r * series), where x = n log(2) + r and power = 2^n. */
typedef struct ef_exp_parts {
    ef_vector n, power, r, series;
} ef_exp_parts;

/* A distribution function and its derivative, each with a small relative error in both tails. */
typedef struct ef_curve {
    ef_vector value, slope;
} ef_curve;

#ifdef EF_REAL_F64
/* f64 is for checking results, so the C library does what f32 approximates below. */
#define EF_EXP_LOWEST (-708.3964185322641)

static inline ef_vector ef_each(double (*function)(double), ef_vector x) {
    for (int i = 0; i < EF_LANES; i++) x[i] = function(x[i]);
    return x;
}

static inline ef_vector ef_exp(ef_vector x) {
    return ef_choose(ef_less(x, ef_splat(EF_EXP_LOWEST)), ef_zero(), ef_each(exp, x));
}

static inline ef_exp_parts ef_split_exp(ef_vector x, ef_vector lowered) {
    return (ef_exp_parts){.power = ef_exp(x - lowered * M_LN2)};
}

static inline ef_vector ef_exp_nonpositive(ef_vector x) { return ef_exp(x); }
static inline ef_vector ef_log(ef_vector x) { return ef_each(log, x); }
static inline ef_vector ef_tanh(ef_vector x) { return ef_each(tanh, x); }

static inline ef_curve ef_normal(ef_vector x) {
    return (ef_curve){0.5 * ef_each(erfc, -x * M_SQRT1_2),
                      ef_exp(-0.5 * x * x) * (M_2_SQRTPI * M_SQRT1_2 / 2)};
}
#else
/* The least number whose exponential is normal. */
#define EF_EXP_LOWEST (-87.33654F)

/* For x from EF_EXP_LOWEST to 89, with n then lowered so that `power` stays finite. The
 * series is the minimax fit of (exp(r) - 1) / r on |r| <= log(2) / 2, good to 0.3 * 2^-24. */
EF_INLINE ef_exp_parts ef_split_exp(ef_vector x, ef_vector lowered) {
    /* Adding this rounds to an integer, and leaves the biased exponent in the lowest bits. */
    const ef_vector rounder = ef_splat(0x1.8p23F + 127);
    const ef_vector biased = ef_fma(x, ef_splat(1.44269504F), rounder), n = biased - rounder;
    /* The first part of log(2) has 15 bits, so its product with n is exact. */
    const ef_vector r = ef_fma(n, ef_splat(-1.42860677e-6F), ef_fma(n, ef_splat(-0.693145752F), x));
    ef_vector series = ef_fma(r, ef_splat(0.0013882519F), ef_splat(0.00836653821F));
    series = ef_fma(r, series, ef_splat(0.0416672006F));
    series = ef_fma(r, series, ef_splat(0.166665435F));
    series = ef_fma(r, series, ef_splat(0.49999997F));
    series = ef_fma(r, series, ef_splat(1));
    return (ef_exp_parts){n - lowered, (ef_vector)((ef_bits)(biased - lowered) << 23), r, series};
}

/* exp(x) / 2^lowered. Lanes that would underflow are never scaled, so nothing is subnormal. */
EF_INLINE ef_vector ef_exp_lowered(ef_vector x, ef_vector lowered) {
    const ef_exp_parts parts = ef_split_exp(x, lowered);
    return ef_scale_unless_below(ef_fma(parts.r, parts.series, ef_splat(1)), parts.n, parts.power,
                                 x, EF_EXP_LOWEST);
}

/* ef_exp for x <= 0. */
EF_INLINE ef_vector ef_exp_nonpositive(ef_vector x) { return ef_exp_lowered(x, ef_zero()); }

/* Within 1.2 units in the last place. Exactly 0 below the normal range, and inf above it. */
EF_INLINE ef_vector ef_exp(ef_vector x) {
    const ef_vector lowered = ef_choose(ef_less(ef_zero(), x), ef_splat(1), ef_zero());
    return ef_exp_lowered(ef_lesser(ef_splat(89), x), lowered) * (lowered + 1);
}

/* For finite x >= 1, within 2.5 units in the last place. With x = 2^n * m and m within a factor of
 * sqrt(2) of 1, log(m) is twice the series of atanh((m - 1) / (m + 1)). */
EF_INLINE ef_vector ef_log(ef_vector x) {
    const ef_bits exponent = ((ef_bits)x - 0x3F3504F3) >> 23;
    const ef_vector m = (ef_vector)((ef_bits)x - (exponent << 23));
    const ef_vector n = (ef_vector)(exponent | 0x4B000000) - 0x1p23F;
    const ef_vector s = (m - 1) / ef_fma(x, ef_zero(), m + 1), square = s * s; /* NaN if x is */
    ef_vector series = ef_fma(square, ef_splat(2.0F / 9), ef_splat(2.0F / 7));
    series = ef_fma(square, series, ef_splat(2.0F / 5));
    series = ef_fma(square, series, ef_splat(2.0F / 3));
    return ef_fma(n, ef_splat(0.693147181F), ef_fma(s, square * series, s + s));
}

/* The standard normal distribution. With t = 3 / (3 + |x|), its tail is exp(-x^2 / 2) * t times a
 * polynomial in 1 - t: the minimax fit for |x| <= 13.5, good to 3.2 * 2^-24. */
EF_INLINE ef_curve ef_normal(ef_vector x) {
    static const float coefficients[] = {-0.0232475419F, 0.0541588478F,  -0.00380469463F,
                                         -0.0362814479F, -0.0861607864F, 0.068728894F,
                                         0.356388092F,   -0.696828544F,  0.5F};
    const ef_vector a = ef_lesser(ef_splat(13.5F), ef_abs(x)), t = 3 / (3 + a), w = 1 - t;
    ef_vector polynomial = ef_splat(coefficients[0]);
    EF_UNROLL for (int i = 1; i < 9; i++) {
        polynomial = ef_fma(polynomial, w, ef_splat(coefficients[i]));
    }
    /* The exponential would magnify the rounding of x^2, so that is put back. */
    const ef_vector half = -0.5F * a, exponent = half * a;
    const ef_vector rough = ef_exp_nonpositive(exponent);
    const ef_vector bell = ef_fma(rough, ef_fma(half, a, -exponent), rough);
    const ef_vector tail = bell * (t * polynomial);
    return (ef_curve){ef_choose(ef_less(x, ef_zero()), tail, 1 - tail), bell * 0.39894228F};
}

/* -m / (2 + m) with m = exp(-2|x|) - 1, which is formed without cancellation. */
EF_INLINE ef_vector ef_tanh(ef_vector x) {
    const ef_exp_parts parts = ef_split_exp(-2 * ef_lesser(ef_splat(10), ef_abs(x)), ef_zero());
    const ef_vector m = ef_fma(parts.power, parts.r * parts.series, parts.power - 1);
    return (ef_vector)((ef_bits)ef_abs(m / (2 + m)) | ((ef_bits)x & 0x80000000));
}
#endif

EF_INLINE ef_vector ef_clamp(ef_vector x, ef_real low, ef_real high) {
    return ef_lesser(ef_splat(high), ef_greater(ef_splat(low), x));
}

EF_INLINE ef_curve ef_logistic(ef_vector x) {
    const ef_vector e = ef_exp_nonpositive(-ef_abs(x)), upper = 1 / (1 + e), lower = e * upper;
    return (ef_curve){ef_choose(ef_less(x, ef_zero()), lower, upper), lower * upper};
}

/* gelu_tanh(x) is x times this curve: the logistic of sqrt(8 / pi) * (x + 0.044715 x^3). */
EF_INLINE ef_curve ef_cubic_logistic(ef_vector x) {
    const ef_real linear = (ef_real)(M_2_SQRTPI * M_SQRT2);
    const ef_real cubic = (ef_real)(M_2_SQRTPI * M_SQRT2 * 0.044715);
    const ef_vector z = ef_clamp(x, -22, 22), square = z * z; /* flat beyond */
    const ef_curve curve = ef_logistic(z * ef_fma(square, ef_splat(cubic), ef_splat(linear)));
    return (ef_curve){curve.value,
                      curve.slope * ef_fma(square, ef_splat(3 * cubic), ef_splat(linear))};
}

/* The activations besides the identity, for a switch that makes one a constant. */
#define EF_ACTIVATIONS(X)                                                                          \
    X(EF_SIGMOID)                                                                                  \
    X(EF_TANH) X(EF_RELU) X(EF_SILU) X(EF_HARDSWISH) X(EF_GELU) X(EF_GELU_TANH) X(EF_RELU_SQUARED)

EF_INLINE ef_vector ef_activate(ef_activation activation, ef_vector x) {
    switch (activation) {
    case EF_SIGMOID: return ef_logistic(x).value;
    case EF_TANH: return ef_tanh(x);
    case EF_RELU: return ef_greater(ef_zero(), x);
    case EF_SILU: return x * ef_logistic(x).value;
    case EF_HARDSWISH: return x * (ef_clamp(x + 3, 0, 6) * ((ef_real)1 / 6));
    case EF_GELU: return x * ef_normal(x).value;
    case EF_GELU_TANH: return x * ef_cubic_logistic(x).value;
    case EF_RELU_SQUARED: return ef_greater(ef_zero(), x) * ef_greater(ef_zero(), x);
    case EF_IDENTITY: return x;
    default: __builtin_trap();
    }
}

/* The slope of x * curve(x). */
EF_INLINE ef_vector ef_gated_slope(ef_vector x, ef_curve curve) {
    return ef_fma(x, curve.slope, curve.value);
}

EF_INLINE ef_vector ef_slope(ef_activation activation, ef_vector x) {
    switch (activation) {
    case EF_SIGMOID: return ef_logistic(x).slope;
    case EF_TANH: return 4 * ef_logistic(x + x).slope;
    case EF_RELU:
        return ef_choose(ef_less(x, ef_splat(EF_REAL_MIN * EF_REAL_EPSILON)), ef_zero(),
                         ef_splat(1));
    case EF_SILU: return ef_gated_slope(x, ef_logistic(x));
    case EF_HARDSWISH: {
        const ef_real below_three = 3 - 2 * EF_REAL_EPSILON;
        const ef_vector rising =
            ef_choose(ef_less(x, ef_splat(-below_three)), ef_zero(), (x + 1.5F) * ((ef_real)1 / 3));
        return ef_choose(ef_less(ef_splat(below_three), x), ef_splat(1), rising);
    }
    case EF_GELU: return ef_gated_slope(x, ef_normal(x));
    case EF_GELU_TANH: return ef_gated_slope(x, ef_cubic_logistic(x));
    case EF_RELU_SQUARED: return 2 * ef_greater(ef_zero(), x);
    case EF_IDENTITY: return ef_splat(1);
    default: __builtin_trap();
    }
}

#endif
