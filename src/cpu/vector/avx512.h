/* AVX-512 F, BW, DQ and VL. vector.h describes the names. */
#ifndef EF_CPU_VECTOR_AVX512_H
#define EF_CPU_VECTOR_AVX512_H

#include <immintrin.h>

#define EF_ISA_KERNELS ef_kernels_avx512
#define EF_ISA_NAME "avx512"

enum { EF_LANES = 16, EF_TILE_ROWS = 6, EF_TILE_VECTORS = 4, EF_DOT_VECTORS = 24 };

typedef float ef_vector __attribute__((vector_size(64)));
typedef uint32_t ef_bits __attribute__((vector_size(64)));
typedef __mmask16 ef_mask;

EF_INLINE ef_vector ef_splat(float x) { return _mm512_set1_ps(x); }
EF_INLINE ef_vector ef_fma(ef_vector a, ef_vector b, ef_vector c) {
    return _mm512_fmadd_ps(a, b, c);
}

/* Spelled out, so that the compiler need not be allowed the extension everywhere. */
#define EF_MULTIPLIES_PAIRS
EF_INLINE ef_vector ef_fma_pairs(ef_vector a, ef_vector b, ef_vector c) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
}

EF_INLINE ef_vector ef_lesser(ef_vector a, ef_vector b) { return _mm512_min_ps(a, b); }
EF_INLINE ef_vector ef_greater(ef_vector a, ef_vector b) { return _mm512_max_ps(a, b); }

EF_INLINE ef_mask ef_less(ef_vector a, ef_vector b) { return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ); }
EF_INLINE ef_mask ef_first_lanes(int count) { return (ef_mask)((1U << count) - 1); }
EF_INLINE ef_vector ef_choose(ef_mask mask, ef_vector yes, ef_vector no) {
    return _mm512_mask_blend_ps(mask, no, yes);
}

EF_INLINE ef_vector ef_scale_unless_below(ef_vector x, ef_vector n, ef_vector power, ef_vector test,
                                          float limit) {
    (void)power;
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(test, ef_splat(limit), _CMP_NLT_UQ), x, n);
}

EF_INLINE ef_vector ef_widen(__m256i halves, ef_dtype dtype) {
    if (dtype == EF_F16) return _mm512_cvtph_ps(halves);
    return (ef_vector)((ef_bits)_mm512_cvtepu16_epi32(halves) << 16);
}

EF_INLINE __m256i ef_narrow(ef_vector x, ef_dtype dtype) {
    if (dtype == EF_F16) return _mm512_maskz_cvtps_ph(0xFFFF, x, _MM_FROUND_TO_NEAREST_INT);
    const ef_bits bits = (ef_bits)x, rounded = bits + 0x7FFF + (bits >> 16 & 1);
    /* This table answers either kind of NaN in x with its quiet form, and leaves the rest. */
    const __m512i kept =
        (__m512i)_mm512_fixupimm_ps((ef_vector)rounded, x, _mm512_set1_epi32(0x22), 0);
    const __m256i upper_halves =
        _mm256_setr_epi16(1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31);
    return _mm512_castsi512_si256(
        _mm512_permutexvar_epi16(_mm512_zextsi256_si512(upper_halves), kept));
}

EF_INLINE ef_vector ef_load_narrow(const void *data, ef_dtype dtype) {
    return ef_widen(_mm256_loadu_si256(data), dtype);
}

EF_INLINE void ef_store_narrow(void *data, ef_dtype dtype, ef_vector x) {
    _mm256_storeu_si256(data, ef_narrow(x, dtype));
}

EF_INLINE ef_vector ef_load_part(const void *data, ef_dtype dtype, int count) {
    if (dtype == EF_F32) return _mm512_maskz_loadu_ps(ef_first_lanes(count), data);
    return ef_widen(_mm256_maskz_loadu_epi16(ef_first_lanes(count), data), dtype);
}

EF_INLINE void ef_store_part(void *data, ef_dtype dtype, int count, ef_vector x) {
    if (dtype == EF_F32)
        _mm512_mask_storeu_ps(data, ef_first_lanes(count), x);
    else
        _mm256_mask_storeu_epi16(data, ef_first_lanes(count), ef_narrow(x, dtype));
}

EF_INLINE void ef_store_uncached(float *data, ef_vector x) { _mm512_stream_ps(data, x); }
EF_INLINE void ef_drain(void) { _mm_sfence(); }

EF_INLINE ef_vector ef_repeat_quad(const void *data, ef_dtype dtype) {
    if (dtype == EF_F32) return _mm512_broadcast_f32x4(_mm_loadu_ps(data));
    const __m128i halves = _mm_loadl_epi64(data);
    if (dtype == EF_F16) return _mm512_cvtph_ps(_mm256_broadcastq_epi64(halves));
    return (ef_vector)_mm512_unpacklo_epi16(_mm512_setzero_si512(),
                                            _mm512_broadcastq_epi64(halves));
}

EF_INLINE ef_vector ef_sum_quads(const ef_vector x[EF_QUAD]) {
    const ef_vector low = _mm512_unpacklo_ps(x[0], x[1]) + _mm512_unpackhi_ps(x[0], x[1]);
    const ef_vector high = _mm512_unpacklo_ps(x[2], x[3]) + _mm512_unpackhi_ps(x[2], x[3]);
    return _mm512_shuffle_ps(low, high, 0x44) + _mm512_shuffle_ps(low, high, 0xEE);
}

EF_INLINE ef_vector ef_shuffle(ef_vector x, ef_bits indices) {
    return _mm512_permutexvar_ps((__m512i)indices, x);
}

/* Transposes 4 x 4 floats within each 128 bits, and then the 4 x 4 grid of those squares. */
EF_INLINE void ef_transpose_square(ef_vector rows[EF_LANES]) {
    ef_vector squares[EF_LANES];
    EF_UNROLL for (int i = 0; i < EF_LANES; i += 4) {
        const ef_vector low01 = _mm512_unpacklo_ps(rows[i], rows[i + 1]);
        const ef_vector high01 = _mm512_unpackhi_ps(rows[i], rows[i + 1]);
        const ef_vector low23 = _mm512_unpacklo_ps(rows[i + 2], rows[i + 3]);
        const ef_vector high23 = _mm512_unpackhi_ps(rows[i + 2], rows[i + 3]);
        squares[i] = _mm512_shuffle_ps(low01, low23, 0x44);
        squares[i + 1] = _mm512_shuffle_ps(low01, low23, 0xEE);
        squares[i + 2] = _mm512_shuffle_ps(high01, high23, 0x44);
        squares[i + 3] = _mm512_shuffle_ps(high01, high23, 0xEE);
    }
    EF_UNROLL for (int i = 0; i < 4; i++) {
        const ef_vector even01 = _mm512_shuffle_f32x4(squares[i], squares[i + 4], 0x88);
        const ef_vector odd01 = _mm512_shuffle_f32x4(squares[i], squares[i + 4], 0xDD);
        const ef_vector even23 = _mm512_shuffle_f32x4(squares[i + 8], squares[i + 12], 0x88);
        const ef_vector odd23 = _mm512_shuffle_f32x4(squares[i + 8], squares[i + 12], 0xDD);
        rows[i] = _mm512_shuffle_f32x4(even01, even23, 0x88);
        rows[i + 4] = _mm512_shuffle_f32x4(odd01, odd23, 0x88);
        rows[i + 8] = _mm512_shuffle_f32x4(even01, even23, 0xDD);
        rows[i + 12] = _mm512_shuffle_f32x4(odd01, odd23, 0xDD);
    }
}

#endif
