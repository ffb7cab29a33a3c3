/* Any processor, through the vector extensions of GCC and Clang. vector.h describes the names. */
#ifndef EF_CPU_VECTOR_PORTABLE_H
#define EF_CPU_VECTOR_PORTABLE_H

#if defined(EF_REAL_F64)
#define EF_ISA_KERNELS ef_kernels_f64
#define EF_ISA_NAME "f64"
enum { EF_LANES = 4 };
#elif defined(EF_PORTABLE_16)
#define EF_ISA_KERNELS ef_kernels_portable
#define EF_ISA_NAME "portable16"
enum { EF_LANES = 16 };
#else
#define EF_ISA_KERNELS ef_kernels_portable
#define EF_ISA_NAME "portable"
enum { EF_LANES = 4 };
#endif

/* For 16 registers, with room for a product that is not fused with its addition. */
enum { EF_TILE_ROWS = 6, EF_TILE_VECTORS = 2, EF_DOT_VECTORS = 8 };

typedef ef_real ef_vector __attribute__((vector_size(sizeof(ef_real) * EF_LANES)));
typedef ef_word ef_bits __attribute__((vector_size(sizeof(ef_vector))));

#include "cpu/vector/generic.h"

EF_INLINE ef_vector ef_fma(ef_vector a, ef_vector b, ef_vector c) {
#if defined(FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA)
    for (int i = 0; i < EF_LANES; i++) c[i] = EF_REAL(fma)(a[i], b[i], c[i]);
    return c;
#else
    return a * b + c;
#endif
}

EF_INLINE ef_vector ef_scale_unless_below(ef_vector x, ef_vector n, ef_vector power, ef_vector test,
                                          ef_real limit) {
    (void)n;
    const ef_bits kept = ~(ef_bits)ef_less(test, ef_splat(limit));
    return (ef_vector)((ef_bits)x & kept) * (ef_vector)((ef_bits)power & kept);
}

/* One element at a time, and out of line: copies of these would swell every kernel. */
__attribute__((noinline, unused)) static ef_vector ef_load_part(const void *data, ef_dtype dtype,
                                                                int count) {
    ef_vector x = {0};
    for (int i = 0; i < count; i++) x[i] = ef_get(data, dtype, i);
    return x;
}

__attribute__((noinline, unused)) static void ef_store_part(void *data, ef_dtype dtype, int count,
                                                            ef_vector x) {
    for (int i = 0; i < count; i++) ef_put(data, dtype, i, x[i]);
}

/* A subnormal f16 is given the least normal exponent, whose leading one is then taken away. */
EF_INLINE ef_vector ef_widen_f16(ef_bits halves) {
    const ef_bits magnitude = halves & 0x7FFF, subnormal = (ef_bits)(magnitude < 0x400);
    const ef_bits exponent = 112 + (subnormal & 1) + ((ef_bits)(magnitude >= 0x7C00) & 112);
    const ef_vector x =
        (ef_vector)((magnitude << 13) + (exponent << 23)) - (ef_vector)(subnormal & 113 << 23);
    return (ef_vector)((ef_bits)x | (halves & 0x8000) << 16);
}

EF_INLINE ef_vector ef_load_narrow(const void *data, ef_dtype dtype) {
    if (sizeof(ef_real) > sizeof(float)) return ef_load_part(data, dtype, EF_LANES);
    uint16_t halves __attribute__((vector_size(2 * EF_LANES)));
    memcpy(&halves, data, sizeof halves);
    const ef_bits words = __builtin_convertvector(halves, ef_bits);
    return dtype == EF_BF16 ? (ef_vector)(words << 16) : ef_widen_f16(words);
}

EF_INLINE void ef_store_narrow(void *data, ef_dtype dtype, ef_vector x) {
    ef_store_part(data, dtype, EF_LANES, x);
}

EF_INLINE ef_vector ef_repeat_quad(const void *data, ef_dtype dtype) {
    if ((int)EF_LANES == (int)EF_QUAD && dtype != EF_REAL_DTYPE) return ef_load_narrow(data, dtype);
    ef_vector x = {0};
    for (int i = 0; i < EF_LANES; i++) x[i] = ef_get(data, dtype, i % EF_QUAD);
    return x;
}

static inline ef_vector ef_sum_quads(const ef_vector x[EF_QUAD]) {
    ef_vector sums = {0};
    for (int i = 0; i < EF_LANES; i++) {
        const ef_vector terms = x[i % EF_QUAD];
        const int first = i - i % EF_QUAD;
        sums[i] = (terms[first] + terms[first + 2]) + (terms[first + 1] + terms[first + 3]);
    }
    return sums;
}

static inline ef_vector ef_shuffle(ef_vector x, ef_bits indices) {
    ef_vector shuffled = {0};
    for (int i = 0; i < EF_LANES; i++) shuffled[i] = x[indices[i] % EF_LANES];
    return shuffled;
}

static inline void ef_transpose_square(ef_vector rows[EF_LANES]) {
    for (int i = 0; i < EF_LANES; i++)
        for (int j = 0; j < i; j++) {
            const ef_real below = rows[i][j];
            rows[i][j] = rows[j][i];
            rows[j][i] = below;
        }
}

#endif
