#include "estimate.h"

/* But for the square, no activation is steeper than hardswish at 3, and no slope changes faster
 * than this. */
static const double steepest = 1.5;
static const double most_curved = 1;
static const double gelu_cubic = 0.044715;

estimate exponential(ef_dtype arithmetic, estimate z) {
    const number_format format = formats[arithmetic];
    /* Beyond the subnormals, even a product of two exponentials is exactly 0. */
    const double nothing = arithmetic == EF_F64 ? -750 : -105;
    if (z.value == -INFINITY || z.value + z.error < nothing) return exact(0);
    const double value = exp(z.value);
    const double relative = z.error + (8 + 4 * fabs(z.value)) * format.roundoff;
    /* r (1 + r) bounds expm1(r) up to 1, and is quicker. */
    const double error = relative < 1 ? value * relative * (1 + relative) : INFINITY;
    return within(value, fmin(error, format.largest) + format.smallest_normal);
}

static double sigmoid(double z) { return 1 / (1 + exp(-z)); }
static double normal_distribution(double z) { return erfc(-z * M_SQRT1_2) / 2; }
static double normal_density(double z) { return exp(-z * z / 2) / sqrt(2 * M_PI); }

/* gelu_tanh(z) = z * sigmoid(this), since 1 + tanh(a) = 2 sigmoid(2 a). */
static double gelu_logit(double z) { return 2 * sqrt(M_2_PI) * z * (1 + gelu_cubic * z * z); }

static double activation_value(ef_activation activation, double z) {
    switch (activation) {
    case EF_SIGMOID: return sigmoid(z);
    case EF_TANH: return tanh(z);
    case EF_RELU: return z < 0 ? 0 : z;
    case EF_RELU_SQUARED: return z < 0 ? 0 : z * z;
    case EF_SILU: return z * sigmoid(z);
    case EF_HARDSWISH: return z * (fmin(fmax(z + 3, 0), 6) / 6);
    case EF_GELU: return z * normal_distribution(z);
    default: return z * sigmoid(gelu_logit(z));
    }
}

/* At a kink, the slope that PyTorch takes. */
static double slope_value(ef_activation activation, double z) {
    switch (activation) {
    case EF_SIGMOID: return sigmoid(z) * sigmoid(-z);
    case EF_TANH: return 1 - tanh(z) * tanh(z);
    case EF_RELU: return z <= 0 ? 0 : 1;
    case EF_RELU_SQUARED: return z < 0 ? 0 : 2 * z;
    case EF_SILU: return sigmoid(z) * (1 + z * sigmoid(-z));
    case EF_HARDSWISH: return fabs(z) < 3 ? z / 3 + 0.5 : z > 0;
    case EF_GELU: return normal_distribution(z) + z * normal_density(z);
    default: {
        const double logit = gelu_logit(z);
        const double logit_slope = 2 * sqrt(M_2_PI) * (1 + 3 * gelu_cubic * z * z);
        return sigmoid(logit) * (1 + z * sigmoid(-logit) * logit_slope);
    }
    }
}

/* How far z's deviation moves a function of it. */
static double change(double (*f)(ef_activation, double), ef_activation activation, estimate z) {
    if (z.deviation == 0) return 0;
    return fabs(f(activation, z.value + z.deviation) - f(activation, z.value - z.deviation)) / 2;
}

estimate activate(double u, ef_activation activation, estimate z) {
    if (activation == EF_IDENTITY) return z;
    const double value = activation_value(activation, z.value);
    if (isinf(z.value)) return exact(value);
    const double gain = activation == EF_RELU_SQUARED ? 2 * (fmax(z.value, 0) + z.error) : steepest;
    const double size = activation == EF_SIGMOID || activation == EF_TANH ? 1 : fabs(z.value);
    return (estimate){value, gain * z.error + 8 * u * (fabs(value) + size), gain * z.rounding,
                      change(activation_value, activation, z)};
}

estimate slope(double u, ef_activation activation, estimate z) {
    if (activation == EF_IDENTITY) return exact(1);
    const double value = slope_value(activation, z.value);
    if (activation == EF_RELU) return within(value, fabs(z.value) < z.error);
    const bool near_kink = activation == EF_HARDSWISH && fabs(fabs(z.value) - 3) < z.error;
    const double gain = activation == EF_RELU_SQUARED ? 2 : most_curved;
    return (estimate){value, near_kink + gain * z.error + 8 * u * (1 + fabs(z.value)),
                      gain * z.rounding, near_kink ? 0 : change(slope_value, activation, z)};
}
