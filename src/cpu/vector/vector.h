/* The vector layer. ef_vector holds EF_LANES numbers of the type ef_real, and ef_bits as many words
 * of their size. Both are GCC vector types, so C's arithmetic operators work on them, and a cast
 * between them keeps the bits. This header has what those types can say, and a header for each
 * instruction set has the rest:
 *
 *   EF_ISA_KERNELS, EF_ISA_NAME        this copy's table of kernels, and its name for people
 *   EF_TILE_ROWS, EF_TILE_VECTORS      the tile of a product that fits the registers
 *   EF_DOT_VECTORS                     the sums that fit them in a tile of dot products
 *   ef_splat, ef_fma                   a * b + c is rounded once where the hardware can
 *   ef_lesser, ef_greater              the second argument, if either is NaN
 *   ef_less, ef_choose, ef_first_lanes masks; a comparison with NaN is false
 *   ef_scale_unless_below              x * 2^n, given both n and that power; but 0, at no cost in
 *                                      time, wherever a test value is below a limit
 *   ef_load_narrow, ef_store_narrow    a dtype that is narrower than ef_real
 *   ef_store_bf16_pair                 two vectors in a row; optional, with EF_PAIRS_BF16
 *   ef_fma_pairs                       c plus the dot products of lanes that each hold two bf16;
 *                                      optional, with EF_MULTIPLIES_PAIRS, if ef_has_fast_pairs
 *   ef_load_part, ef_store_part        the first 0 < count < EF_LANES elements; the rest load as 0
 *   ef_store_uncached, ef_drain        at vector alignment, without reading the line first; other
 *                                      threads see such stores only after a drain
 *   ef_repeat_quad                     loads EF_QUAD elements into every quad of lanes
 *   ef_sum_quads                       lane i of each quad is the sum of that quad of x[i]
 *   ef_shuffle                         lane i is x[indices[i] % EF_LANES]
 *   ef_transpose_square                a square of EF_LANES vectors, in place
 *
 * Element alignment suffices. Stores to 16 bits round to nearest even and keep NaN. */
#ifndef EF_CPU_VECTOR_VECTOR_H
#define EF_CPU_VECTOR_VECTOR_H

#include "cpu/scalar.h"

/* EF_INLINE and EF_UNROLL are for functions whose constant arguments must fold away, and for loops
 * over registers. EF_WITH_DTYPE calls such a function with its first argument made a constant.
 * All those copies take long to compile, so EF_COMPACT leaves them out. */
#if defined(EF_COMPACT)
#define EF_INLINE static inline
#define EF_UNROLL
#define EF_WITH_DTYPE(function, dtype, ...) function(dtype, __VA_ARGS__)
#else
#define EF_INLINE static inline __attribute__((always_inline))
#if defined(__clang__)
#define EF_UNROLL _Pragma("clang loop unroll(full)")
#else
#define EF_UNROLL _Pragma("GCC unroll 16")
#endif
#define EF_WITH_DTYPE(function, dtype, ...)                                                        \
    ((dtype) == EF_F32    ? function(EF_F32, __VA_ARGS__)                                          \
     : (dtype) == EF_BF16 ? function(EF_BF16, __VA_ARGS__)                                         \
                          : function(EF_F16, __VA_ARGS__))
#endif

enum { EF_QUAD = 4 }; /* the f32 lanes of 128 bits */

#if defined(EF_ISA_AVX512)
#include "cpu/vector/avx512.h"
#elif defined(EF_ISA_AVX2)
#include "cpu/vector/avx2.h"
#elif defined(EF_ISA_NEON)
#include "cpu/vector/neon.h"
#else
#include "cpu/vector/portable.h"
#endif

#ifndef EF_PAIRS_BF16
EF_INLINE void ef_store_bf16_pair(void *data, ef_vector a, ef_vector b) {
    ef_store_narrow(data, EF_BF16, a);
    ef_store_narrow((uint16_t *)data + EF_LANES, EF_BF16, b);
}
#endif

/* Vectors that advance together, to hide each other's latency. */
enum { EF_BUNDLE = 4, EF_BUNDLE_FLOATS = EF_BUNDLE * EF_LANES };

EF_INLINE ef_vector ef_zero(void) { return ef_splat(0); }
EF_INLINE ef_vector ef_abs(ef_vector x) { return (ef_vector)((ef_bits)x & ~(ef_bits)-ef_zero()); }

typedef ef_real ef_unaligned
    __attribute__((vector_size(sizeof(ef_vector)), aligned(sizeof(ef_real))));

EF_INLINE ef_vector ef_load(const ef_real *data) { return *(const ef_unaligned *)data; }
EF_INLINE void ef_store(ef_real *data, ef_vector x) { *(ef_unaligned *)data = x; }

/* The vector at the start of `count` remaining elements, which may be fewer than a whole one. */
EF_INLINE ef_vector ef_read(const void *data, ef_dtype dtype, int64_t count) {
    if (count < EF_LANES) return ef_load_part(data, dtype, (int)count);
    return dtype == EF_REAL_DTYPE ? ef_load(data) : ef_load_narrow(data, dtype);
}

EF_INLINE void ef_write(void *data, ef_dtype dtype, int64_t count, ef_vector x) {
    if (count < EF_LANES)
        ef_store_part(data, dtype, (int)count, x);
    else if (dtype == EF_REAL_DTYPE)
        ef_store(data, x);
    else
        ef_store_narrow(data, dtype, x);
}

EF_INLINE ef_vector ef_load_up_to(const ef_real *data, int64_t count) {
    return ef_read(data, EF_REAL_DTYPE, count);
}

EF_INLINE void ef_store_up_to(ef_real *data, int64_t count, ef_vector x) {
    ef_write(data, EF_REAL_DTYPE, count, x);
}

/* x, with `filler` in the lanes from `count` on. */
EF_INLINE ef_vector ef_keep_up_to(ef_vector x, int64_t count, ef_real filler) {
    return count >= EF_LANES ? x : ef_choose(ef_first_lanes((int)count), x, ef_splat(filler));
}

EF_INLINE ef_vector ef_lane_numbers(void) {
    static const ef_real numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return ef_load(numbers);
}

EF_INLINE ef_bits ef_lane_indices(void) {
    return __builtin_convertvector(ef_lane_numbers(), ef_bits);
}

EF_INLINE ef_vector ef_join(bool maximum, ef_vector a, ef_vector b) {
    return maximum ? ef_greater(a, b) : a + b;
}

/* The maximum or else the sum of the lanes, by halves. */
EF_INLINE ef_real ef_join_lanes(bool maximum, ef_vector x) {
    EF_UNROLL for (int half = EF_LANES / 2; half > 0; half /= 2) {
        ef_vector other = x; /* compilers find the cheapest shuffle for this */
        EF_UNROLL for (int i = 0; i < EF_LANES; i++) other[i] = x[i ^ half];
        x = ef_join(maximum, x, other);
    }
    return x[0];
}

EF_INLINE ef_real ef_lane_sum(ef_vector x) { return ef_join_lanes(false, x); }
EF_INLINE ef_real ef_lane_maximum(ef_vector x) { return ef_join_lanes(true, x); }

#endif
