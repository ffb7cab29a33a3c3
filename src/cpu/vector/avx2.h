/* AVX2 with FMA and F16C. vector.h describes the names. */
#ifndef EF_CPU_VECTOR_AVX2_H
#define EF_CPU_VECTOR_AVX2_H

#include <immintrin.h>

#define EF_ISA_KERNELS ef_kernels_avx2
#define EF_ISA_NAME "avx2"

enum { EF_LANES = 8, EF_TILE_ROWS = 6, EF_TILE_VECTORS = 2, EF_DOT_VECTORS = 12 };

typedef float ef_vector __attribute__((vector_size(32)));
typedef uint32_t ef_bits __attribute__((vector_size(32)));
typedef __m256 ef_mask;

EF_INLINE ef_vector ef_splat(float x) { return _mm256_set1_ps(x); }
EF_INLINE ef_vector ef_fma(ef_vector a, ef_vector b, ef_vector c) {
    return _mm256_fmadd_ps(a, b, c);
}
EF_INLINE ef_vector ef_lesser(ef_vector a, ef_vector b) { return _mm256_min_ps(a, b); }
EF_INLINE ef_vector ef_greater(ef_vector a, ef_vector b) { return _mm256_max_ps(a, b); }

EF_INLINE ef_mask ef_less(ef_vector a, ef_vector b) { return _mm256_cmp_ps(a, b, _CMP_LT_OQ); }
EF_INLINE ef_mask ef_first_lanes(int count) {
    return (ef_mask)_mm256_cmpgt_epi32(_mm256_set1_epi32(count),
                                       _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
EF_INLINE ef_vector ef_choose(ef_mask mask, ef_vector yes, ef_vector no) {
    return _mm256_blendv_ps(no, yes, mask);
}

EF_INLINE ef_vector ef_scale_unless_below(ef_vector x, ef_vector n, ef_vector power, ef_vector test,
                                          float limit) {
    (void)n;
    const ef_bits kept = (ef_bits)_mm256_cmp_ps(test, ef_splat(limit), _CMP_NLT_UQ);
    return (ef_vector)((ef_bits)x & kept) * (ef_vector)((ef_bits)power & kept);
}

EF_INLINE ef_vector ef_widen(__m128i halves, ef_dtype dtype) {
    if (dtype == EF_F16) return _mm256_cvtph_ps(halves);
    return (ef_vector)((ef_bits)_mm256_cvtepu16_epi32(halves) << 16);
}

EF_INLINE __m128i ef_narrow(ef_vector x, ef_dtype dtype) {
    if (dtype == EF_F16) return _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
    const ef_bits bits = (ef_bits)x, rounded = bits + 0x7FFF + (bits >> 16 & 1);
    /* All ones is a quiet NaN too. */
    const __m256i kept = (__m256i)(rounded | (ef_bits)_mm256_cmp_ps(x, x, _CMP_UNORD_Q));
    const __m256i upper_halves = _mm256_shuffle_epi8(kept, _mm256_set1_epi64x(0x0F0E0B0A07060302));
    return _mm256_castsi256_si128(_mm256_permute4x64_epi64(upper_halves, 0x08));
}

EF_INLINE ef_vector ef_load_narrow(const void *data, ef_dtype dtype) {
    return ef_widen(_mm_loadu_si128(data), dtype);
}

EF_INLINE void ef_store_narrow(void *data, ef_dtype dtype, ef_vector x) {
    _mm_storeu_si128(data, ef_narrow(x, dtype));
}

/* Rounds the upper halves of both at once, by the lower halves. A tie carries only if it is odd. */
#define EF_PAIRS_BF16
EF_INLINE void ef_store_bf16_pair(void *data, ef_vector a, ef_vector b) {
    if (__builtin_expect(_mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_UNORD_Q)), 0)) {
        ef_store_narrow(data, EF_BF16, a);
        ef_store_narrow((__m128i *)data + 1, EF_BF16, b);
        return;
    }
    const __m256i parting = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    const __m256i first = _mm256_shuffle_epi8((__m256i)a, parting),
                  second = _mm256_shuffle_epi8((__m256i)b, parting);
    const __m256i lower = _mm256_unpacklo_epi64(first, second),
                  upper = _mm256_unpackhi_epi64(first, second);
    const __m256i even = _mm256_andnot_si256(upper, _mm256_set1_epi16(1));
    const __m256i carries = _mm256_srli_epi16(_mm256_subs_epu16(lower, even), 15);
    _mm256_storeu_si256(data, _mm256_permute4x64_epi64(_mm256_add_epi16(upper, carries), 0xD8));
}

/* Masks cover 32 bits, so 16-bit elements load in pairs and the last one by itself. */
EF_INLINE ef_vector ef_load_part(const void *data, ef_dtype dtype, int count) {
    if (dtype == EF_F32) return _mm256_maskload_ps(data, (__m256i)ef_first_lanes(count));
    const __m128i pairs =
        _mm_maskload_epi32(data, _mm256_castsi256_si128((__m256i)ef_first_lanes(count / 2)));
    const __m128i last = _mm_set1_epi16(((const int16_t *)data)[count - 1]);
    const __m128i is_last =
        _mm_cmpeq_epi16(_mm_set1_epi16((int16_t)count), _mm_setr_epi16(1, 2, 3, 4, 5, 6, 7, 8));
    return ef_widen(_mm_or_si128(pairs, _mm_and_si128(last, is_last)), dtype);
}

/* In stores of 16, 8, 4 and 2 bytes: masked stores are microcoded on many processors. */
EF_INLINE void ef_store_part(void *data, ef_dtype dtype, int count, ef_vector x) {
    const int bytes = count * (dtype == EF_F32 ? 4 : 2);
    __m128i rest = dtype == EF_F32 ? _mm256_castsi256_si128((__m256i)x) : ef_narrow(x, dtype);
    char *next = data;
    if (bytes & 16) {
        _mm_storeu_si128(data, rest);
        rest = _mm256_extracti128_si256((__m256i)x, 1);
        next += 16;
    }
    if (bytes & 8) {
        _mm_storeu_si64(next, rest);
        rest = _mm_srli_si128(rest, 8);
        next += 8;
    }
    if (bytes & 4) {
        _mm_storeu_si32(next, rest);
        rest = _mm_srli_si128(rest, 4);
        next += 4;
    }
    if (bytes & 2) _mm_storeu_si16(next, rest);
}

EF_INLINE void ef_store_uncached(float *data, ef_vector x) { _mm256_stream_ps(data, x); }
EF_INLINE void ef_drain(void) { _mm_sfence(); }

EF_INLINE ef_vector ef_repeat_quad(const void *data, ef_dtype dtype) {
    if (dtype == EF_F32) return _mm256_broadcast_ps(data);
    const __m128i halves = _mm_loadl_epi64(data);
    if (dtype == EF_F16) return _mm256_cvtph_ps(_mm_broadcastq_epi64(halves));
    return (ef_vector)_mm256_unpacklo_epi16(_mm256_setzero_si256(),
                                            _mm256_broadcastq_epi64(halves));
}

EF_INLINE ef_vector ef_sum_quads(const ef_vector x[EF_QUAD]) {
    const ef_vector low = _mm256_unpacklo_ps(x[0], x[1]) + _mm256_unpackhi_ps(x[0], x[1]);
    const ef_vector high = _mm256_unpacklo_ps(x[2], x[3]) + _mm256_unpackhi_ps(x[2], x[3]);
    return _mm256_shuffle_ps(low, high, 0x44) + _mm256_shuffle_ps(low, high, 0xEE);
}

EF_INLINE ef_vector ef_shuffle(ef_vector x, ef_bits indices) {
    return _mm256_permutevar8x32_ps(x, (__m256i)indices);
}

/* Transposes 4 x 4 floats within each 128 bits, and then the 2 x 2 grid of those squares. */
EF_INLINE void ef_transpose_square(ef_vector rows[EF_LANES]) {
    ef_vector squares[EF_LANES];
    EF_UNROLL for (int i = 0; i < EF_LANES; i += 4) {
        const ef_vector low01 = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
        const ef_vector high01 = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
        const ef_vector low23 = _mm256_unpacklo_ps(rows[i + 2], rows[i + 3]);
        const ef_vector high23 = _mm256_unpackhi_ps(rows[i + 2], rows[i + 3]);
        squares[i] = _mm256_shuffle_ps(low01, low23, 0x44);
        squares[i + 1] = _mm256_shuffle_ps(low01, low23, 0xEE);
        squares[i + 2] = _mm256_shuffle_ps(high01, high23, 0x44);
        squares[i + 3] = _mm256_shuffle_ps(high01, high23, 0xEE);
    }
    EF_UNROLL for (int i = 0; i < 4; i++) {
        rows[i] = _mm256_permute2f128_ps(squares[i], squares[i + 4], 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(squares[i], squares[i + 4], 0x31);
    }
}

#endif
