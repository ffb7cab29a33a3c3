/* One element at a time: addresses, and conversions between the floating dtypes. */
#ifndef EF_CPU_SCALAR_H
#define EF_CPU_SCALAR_H

#include <string.h>

#include "core/matrix.h"
#include "math/bits.h"
#include "math/real.h"

/* For the bits of an ef_real. */
#ifdef EF_REAL_F64
typedef uint64_t ef_word;
#else
typedef uint32_t ef_word;
#endif

static inline float ef_from_bf16(uint16_t half) { return ef_float_of((uint32_t)half << 16); }

/* The narrowing conversions round to nearest even, and keep NaN. */
static inline uint16_t ef_to_bf16(float value) {
    const uint32_t bits = ef_bits_of(value);
    if (isnan(value)) return (uint16_t)(bits >> 16 | 0x40);
    return (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

static inline float ef_from_f16(uint16_t half) {
    const uint32_t sign = (uint32_t)(half & 0x8000) << 16, magnitude = half & 0x7FFF;
    if (magnitude < 0x0400) return ef_float_of(sign | ef_bits_of((float)magnitude * 0x1p-24F));
    const uint32_t rebias = magnitude < 0x7C00 ? 127 - 15 : 255 - 31;
    return ef_float_of(sign | ((magnitude << 13) + (rebias << 23)));
}

static inline uint16_t ef_to_f16(float value) {
    const uint32_t sign = ef_bits_of(value) >> 16 & 0x8000;
    const float magnitude = fabsf(value);
    if (isnan(value)) return (uint16_t)(sign | 0x7E00);
    if (magnitude >= 65520) return (uint16_t)(sign | 0x7C00);
    /* Floats near 0.5 are spaced as f16's subnormals are, so the addition does the rounding. */
    if (magnitude < 0x1p-14F) return (uint16_t)(sign | (ef_bits_of(magnitude + 0.5F) & 0x7FF));
    const uint32_t bits = ef_bits_of(magnitude) - ((127 - 15) << 23);
    return (uint16_t)(sign | (bits + 0xFFF + (bits >> 13 & 1)) >> 13);
}

/* The address of an element of a matrix that is present. */
static inline void *ef_element(const ef_matrix *matrix, int64_t batch, int64_t row,
                               int64_t column) {
    return matrix->data + ef_offset_in(matrix, batch, row, column) * ef_element_size(matrix->dtype);
}

/* Element `index` of an array that is no wider than ef_real. */
static inline ef_real ef_get(const void *data, ef_dtype dtype, int64_t index) {
    if (dtype == EF_REAL_DTYPE) return ((const ef_real *)data)[index];
    if (dtype == EF_F32) return ((const float *)data)[index];
    const uint16_t half = ((const uint16_t *)data)[index];
    return dtype == EF_BF16 ? ef_from_bf16(half) : ef_from_f16(half);
}

/* After rounding to odd, a second rounding to 16 bits gives what a single one would. */
static inline float ef_round_to_odd(ef_real value) {
    const float nearest = (float)value;
    if (sizeof value == sizeof nearest || nearest == value || isnan(value)) return nearest;
    return ef_float_of((ef_bits_of(nearest) - (fabsf(nearest) > EF_REAL(fabs)(value))) | 1);
}

static inline void ef_put(void *data, ef_dtype dtype, int64_t index, ef_real value) {
    if (dtype == EF_REAL_DTYPE)
        ((ef_real *)data)[index] = value;
    else if (dtype == EF_F32)
        ((float *)data)[index] = (float)value;
    else
        ((uint16_t *)data)[index] =
            (dtype == EF_BF16 ? ef_to_bf16 : ef_to_f16)(ef_round_to_odd(value));
}

#endif
