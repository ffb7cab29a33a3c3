/* The vector layer: one header per instruction set, all with the same names.
 *
 * ef_vector holds EF_LANES floats and ef_bits as many 32-bit words. Both are GCC vector types, so
 * C's arithmetic operators work on them, and a cast between them keeps the bits. Each header gives:
 *
 *   EF_ISA_KERNELS, EF_ISA_NAME        this copy's table of kernels, and its name for people
 *   EF_TILE_ROWS, EF_TILE_VECTORS      the tile of a product that fits the registers
 *   EF_DOT_VECTORS                     the sums that fit them in a tile of dot products
 *   ef_splat, ef_fma                   a * b + c is rounded once where the hardware can
 *   ef_lesser, ef_greater              the second argument, if either is NaN
 *   ef_less, ef_choose, ef_first_lanes masks; a comparison with NaN is false
 *   ef_scale_unless_below              x * 2^n, given both n and that power; but 0, at no cost in
 *                                      time, wherever a test value is below a limit
 *   ef_load, ef_store                  f32, bf16 or f16, at element alignment
 *   ef_store_uncached, ef_drain        f32 at vector alignment, without reading the line first;
 *                                      other threads see such stores only after a drain
 *   ef_load_part, ef_store_part        the first 0 < count < EF_LANES elements; other lanes load 0
 *   ef_lane_sum, ef_lane_maximum       in a fixed order
 *   ef_repeat_quad                     loads EF_QUAD elements into every quad of lanes
 *   ef_sum_quads                       lane i of each quad is the sum of that quad of x[i]
 *   ef_shuffle                         lane i is x[indices[i] % EF_LANES]
 *   ef_transpose_square                a square of EF_LANES vectors, in place
 *
 * Stores to 16 bits round to nearest even and keep NaN. */
#ifndef EF_CPU_VECTOR_VECTOR_H
#define EF_CPU_VECTOR_VECTOR_H

#include "core/matrix.h"

/* For functions whose constant arguments must fold away, and loops over registers. Under a
 * sanitizer all those copies take minutes to compile, so EF_COMPACT leaves them out. */
#if defined(EF_COMPACT)
#define EF_INLINE static inline
#define EF_UNROLL
#elif defined(__clang__)
#define EF_INLINE static inline __attribute__((always_inline))
#define EF_UNROLL _Pragma("clang loop unroll(full)")
#else
#define EF_INLINE static inline __attribute__((always_inline))
#define EF_UNROLL _Pragma("GCC unroll 16")
#endif

enum { EF_QUAD = 4 }; /* the lanes of 128 bits */

#if defined(EF_ISA_AVX512)
#include "cpu/vector/avx512.h"
#elif defined(EF_ISA_AVX2)
#include "cpu/vector/avx2.h"
#elif defined(EF_ISA_NEON)
#include "cpu/vector/neon.h"
#else
#include "cpu/vector/portable.h"
#endif

/* Vectors that advance together, to hide each other's latency. */
enum { EF_BUNDLE = 4, EF_BUNDLE_FLOATS = EF_BUNDLE * EF_LANES };

EF_INLINE ef_vector ef_zero(void) { return ef_splat(0); }
EF_INLINE ef_vector ef_abs(ef_vector x) { return (ef_vector)((ef_bits)x & 0x7FFFFFFF); }

EF_INLINE ef_bits ef_lane_indices(void) {
    static const uint32_t indices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (ef_bits)ef_load(indices, EF_F32);
}

/* The vector at the start of `count` remaining elements, which may be fewer than a whole one. */
EF_INLINE ef_vector ef_load_up_to(const void *data, ef_dtype dtype, int64_t count) {
    return count >= EF_LANES ? ef_load(data, dtype) : ef_load_part(data, dtype, (int)count);
}

EF_INLINE void ef_store_up_to(void *data, ef_dtype dtype, int64_t count, ef_vector x) {
    if (count >= EF_LANES)
        ef_store(data, dtype, x);
    else
        ef_store_part(data, dtype, (int)count, x);
}

/* x, with `filler` in the lanes from `count` on. */
EF_INLINE ef_vector ef_keep_up_to(ef_vector x, int64_t count, float filler) {
    return count >= EF_LANES ? x : ef_choose(ef_first_lanes((int)count), x, ef_splat(filler));
}

#endif
