/* The formats of elements, and random numbers. Shares no code with the library. */
#ifndef TESTS_NUMBERS_H
#define TESTS_NUMBERS_H

#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "epifuse.h"

typedef struct number_format {
    const char *name;
    int64_t size;
    double roundoff, smallest_normal, largest;
} number_format;

static const number_format formats[] = {
    [EF_F32] = {"f32", 4, 0x1p-24, FLT_MIN, FLT_MAX},
    [EF_BF16] = {"bf16", 2, 0x1p-8, FLT_MIN, 0x1.FEp127},
    [EF_F16] = {"f16", 2, 0x1p-11, 0x1p-14, 65504},
    [EF_F64] = {"f64", 8, 0x1p-53, DBL_MIN, DBL_MAX},
    [EF_BOOL] = {"bool", 1, 0, 0, 1},
    [EF_I32] = {"i32", 4, 0, 0, INT32_MAX},
    [EF_I64] = {"i64", 8, 0, 0, 0x1p63},
};

static inline bool is_16_bit(ef_dtype dtype) { return dtype == EF_BF16 || dtype == EF_F16; }

/* The distance between neighbouring numbers of the format around a finite value. */
static inline double spacing(ef_dtype dtype, double value) {
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    bits &= 0x7FF0000000000000U;
    memcpy(&value, &bits, sizeof bits);
    const double least = formats[dtype].smallest_normal;
    return (value > least ? value : least) * 2 * formats[dtype].roundoff;
}

/* To nearest, ties to even. */
static inline double round_to(ef_dtype dtype, double value) {
    if (dtype == EF_F64 || !isfinite(value)) return value;
    const double step = spacing(dtype, value);
    const double rounded = rint(value / step) * step;
    return fabs(rounded) > formats[dtype].largest ? copysign(INFINITY, value) : rounded;
}

static inline double load_number(ef_dtype dtype, const void *data, int64_t index) {
    if (dtype == EF_F64) return ((const double *)data)[index];
    if (dtype == EF_F32) return ((const float *)data)[index];
    if (dtype == EF_BOOL) return ((const uint8_t *)data)[index];
    if (dtype == EF_I32) return ((const int32_t *)data)[index];
    if (dtype == EF_I64) return (double)((const int64_t *)data)[index];
    const uint32_t half = ((const uint16_t *)data)[index];
    uint32_t bits = half << 16U;
    if (dtype == EF_F16) {
        const uint32_t magnitude = half & 0x7FFFU;
        if (magnitude < 0x400) return magnitude * (half == magnitude ? 0x1p-24 : -0x1p-24);
        const uint32_t rebias = magnitude < 0x7C00 ? 112 : 224;
        bits = (bits & 0x80000000U) | ((magnitude << 13U) + (rebias << 23U));
    }
    float value = 0;
    memcpy(&value, &bits, sizeof bits);
    return value;
}

static inline uint16_t encode_16_bits(ef_dtype dtype, double value) {
    const float rounded = (float)round_to(dtype, value);
    uint32_t bits = 0;
    memcpy(&bits, &rounded, sizeof bits);
    uint32_t half = bits >> 16U;
    if (dtype == EF_F16) {
        const uint32_t rebias = isfinite(rounded) ? 112 : 224;
        const uint32_t magnitude = fabsf(rounded) < 0x1p-14F
                                       ? (uint32_t)(fabsf(rounded) * 0x1p24F)
                                       : ((bits & 0x7FFFFFFFU) - (rebias << 23U)) >> 13U;
        half = (half & 0x8000U) | magnitude;
    }
    return (uint16_t)half;
}

static inline void store_number(ef_dtype dtype, void *data, int64_t index, double value) {
    switch (dtype) {
    case EF_F64: ((double *)data)[index] = value; break;
    case EF_F32: ((float *)data)[index] = (float)value; break;
    case EF_BOOL: ((uint8_t *)data)[index] = value > 0; break;
    case EF_I32: ((int32_t *)data)[index] = (int32_t)value; break;
    case EF_I64: ((int64_t *)data)[index] = (int64_t)value; break;
    default: ((uint16_t *)data)[index] = encode_16_bits(dtype, value);
    }
}

/* SplitMix64's output function: well-mixed bits from a counter. */
static inline uint64_t scramble(uint64_t counter) {
    uint64_t bits = (counter + 1) * 0x9E3779B97F4A7C15U;
    bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9U;
    bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EBU;
    return bits ^ (bits >> 31U);
}

static inline uint64_t hash_text(const char *text) {
    uint64_t hash = 0;
    for (; *text; text++) hash = scramble(hash + (unsigned char)*text);
    return hash;
}

/* In [-1, 1). */
static inline double uniform(uint64_t counter) {
    return (double)(scramble(counter) >> 11U) * 0x1p-52 - 1;
}

#endif
