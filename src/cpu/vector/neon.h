/* AArch64's Advanced SIMD, as in Armv8.0. vector.h describes the names. */
#ifndef EF_CPU_VECTOR_NEON_H
#define EF_CPU_VECTOR_NEON_H

#include <arm_neon.h>

#define EF_ISA_KERNELS ef_kernels_neon
#define EF_ISA_NAME "neon"

/* Of the 32 registers, either tile keeps 24 for sums: enough for four pipes with a latency of four.
 * The rest hold one iteration's operands. */
enum { EF_LANES = 4, EF_TILE_ROWS = 6, EF_TILE_VECTORS = 4, EF_DOT_VECTORS = 24 };

typedef float32x4_t ef_vector;
typedef uint32x4_t ef_bits;

#include "cpu/vector/generic.h"

EF_INLINE ef_vector ef_fma(ef_vector a, ef_vector b, ef_vector c) { return vfmaq_f32(c, a, b); }

/* Arm's cores multiply subnormals in hardware, so the lanes can be cleared after the product. */
EF_INLINE ef_vector ef_scale_unless_below(ef_vector x, ef_vector n, ef_vector power, ef_vector test,
                                          float limit) {
    (void)n;
    return (ef_vector)((ef_bits)(x * power) & ~ef_less(test, ef_splat(limit)));
}

EF_INLINE ef_vector ef_widen(uint16x4_t halves, ef_dtype dtype) {
    if (dtype == EF_F16) return vcvt_f32_f16(vreinterpret_f16_u16(halves));
    return (ef_vector)vshll_n_u16(halves, 16);
}

EF_INLINE uint16x4_t ef_narrow(ef_vector x, ef_dtype dtype) {
    if (dtype == EF_F16) return vreinterpret_u16_f16(vcvt_f16_f32(x));
    const ef_bits bits = (ef_bits)x, rounded = bits + 0x7FFF + (bits >> 16 & 1);
    return vshrn_n_u32(vbslq_u32(vceqq_f32(x, x), rounded, bits | 0x400000), 16);
}

EF_INLINE ef_vector ef_load_narrow(const void *data, ef_dtype dtype) {
    return ef_widen(vld1_u16(data), dtype);
}

EF_INLINE void ef_store_narrow(void *data, ef_dtype dtype, ef_vector x) {
    vst1_u16(data, ef_narrow(x, dtype));
}

/* There are no masked loads or stores, but a part is at most three elements. The middle and the
 * last of them, which may be the first again, cover every count without a branch. */
EF_INLINE ef_vector ef_load_part(const void *data, ef_dtype dtype, int count) {
    const float *floats = data;
    const uint16_t *halves = data;
    const int middle = count / 2, last = count - 1;
    const ef_vector x =
        dtype == EF_F32 ? (ef_vector){floats[0], floats[middle], floats[last]}
                        : ef_widen((uint16x4_t){halves[0], halves[middle], halves[last]}, dtype);
    return (ef_vector)((ef_bits)x & ef_first_lanes(count));
}

/* A lane that is beyond the count lands on an element that a later store then puts right. */
EF_INLINE void ef_store_part(void *data, ef_dtype dtype, int count, ef_vector x) {
    const int middle = count / 2, last = count - 1;
    if (dtype == EF_F32) {
        float *floats = data;
        floats[last] = x[2];
        floats[middle] = x[1];
        floats[0] = x[0];
    } else {
        const uint16x4_t narrow = ef_narrow(x, dtype);
        uint16_t *halves = data;
        halves[last] = narrow[2];
        halves[middle] = narrow[1];
        halves[0] = narrow[0];
    }
}

EF_INLINE ef_vector ef_repeat_quad(const void *data, ef_dtype dtype) {
    return dtype == EF_F32 ? vld1q_f32(data) : ef_load_narrow(data, dtype);
}

EF_INLINE ef_vector ef_sum_quads(const ef_vector x[EF_QUAD]) {
    return vpaddq_f32(vpaddq_f32(x[0], x[1]), vpaddq_f32(x[2], x[3]));
}

/* The table lookup counts in bytes. */
EF_INLINE ef_vector ef_shuffle(ef_vector x, ef_bits indices) {
    const ef_bits bytes = indices % EF_LANES * 0x04040404 + 0x03020100;
    return (ef_vector)vqtbl1q_u8((uint8x16_t)x, (uint8x16_t)bytes);
}

/* Transposes each 2 x 2 square of floats, and then the 2 x 2 grid of those squares. */
EF_INLINE void ef_transpose_square(ef_vector rows[EF_LANES]) {
    const float64x2_t even01 = (float64x2_t)vtrn1q_f32(rows[0], rows[1]);
    const float64x2_t odd01 = (float64x2_t)vtrn2q_f32(rows[0], rows[1]);
    const float64x2_t even23 = (float64x2_t)vtrn1q_f32(rows[2], rows[3]);
    const float64x2_t odd23 = (float64x2_t)vtrn2q_f32(rows[2], rows[3]);
    rows[0] = (ef_vector)vtrn1q_f64(even01, even23);
    rows[1] = (ef_vector)vtrn1q_f64(odd01, odd23);
    rows[2] = (ef_vector)vtrn2q_f64(even01, even23);
    rows[3] = (ef_vector)vtrn2q_f64(odd01, odd23);
}

#endif
