// The bias and the other vectors along a tile's columns. Their loads start before the main loop and
// are looked at after it, when they go to shared memory as f32.
#ifndef EF_CUDA_GEMM_EPILOGUE_VECTORS_CUH
#define EF_CUDA_GEMM_EPILOGUE_VECTORS_CUH

#include "cuda/common/pointwise_math.cuh"
#include "cuda/gemm/epilogue/tile.cuh"

// An element as it was loaded, or 0. Widening it would wait for the load, and so would sharing one
// register between the two widths.
struct RawElement {
    uint32_t wide, narrow;

    __device__ __forceinline__ void load(const ef_matrix &vector, int64_t offset, bool exists) {
        if (exists && vector.dtype == EF_F32)
            wide = reinterpret_cast<const uint32_t *>(vector.data)[offset];
        if (exists && vector.dtype != EF_F32)
            narrow = reinterpret_cast<const uint16_t *>(vector.data)[offset];
    }
    __device__ __forceinline__ float widened(ef_dtype dtype) const {
        return dtype == EF_F16 ? __half2float(__ushort_as_half(narrow))
                               : __uint_as_float(wide | narrow << 16);
    }
};

// The first `Count` of the vectors of ef_logits. If any is present, those that are not read as 0.
template <typename Tile, int Count> struct Vectors : EpilogueDefaults {
    static constexpr int vector_count = Count;
    static constexpr int per_thread = (Tile::columns + Tile::threads - 1) / Tile::threads;
    RawElement elements[Count][per_thread] = {};

    static __device__ __forceinline__ int place(const Tile &tile, int i) {
        return i * Tile::threads + 32 * tile.warp + tile.lane;
    }

    template <typename Params>
    __device__ __forceinline__ void prepare(const Params &params, const Tile &tile) {
#pragma unroll
        for (int which = 0; which < Count; which++) {
            const ef_matrix &vector = params.logits.vectors[which];
            if (!vector.dtype) continue;
#pragma unroll
            for (int i = 0; i < per_thread; i++) {
                const int column = tile.column + place(tile, i);
                elements[which][i].load(
                    vector, tile.batch * vector.batch_stride + column * vector.column_stride,
                    column < tile.shape.n);
            }
        }
    }

    __device__ __forceinline__ void stage(const ef_logits &logits, const Tile &tile,
                                          float bias_scale = 1) const {
        // Another warp may still be reading the previous tile's.
        tile.sync();
#pragma unroll
        for (int which = 0; which < Count; which++)
#pragma unroll
            for (int i = 0; i < per_thread; i++)
                if (place(tile, i) < Tile::columns)
                    tile.vectors[which * Tile::columns + place(tile, i)] =
                        elements[which][i].widened(logits.vectors[which].dtype) *
                        (which == EF_COLUMN_BIAS ? bias_scale : 1);
        tile.sync();
    }

    // Stages the vectors, and turns the accumulators into scale * accumulator + bias_scale * bias.
    __device__ __forceinline__ void form_logits(const ef_logits &logits, const Tile &tile,
                                                typename Tile::Accumulators &accumulators,
                                                float bias_scale = 1) const {
        const float scale = logits.scale;
        bool any = scale != 1;
#pragma unroll
        for (int which = 0; which < Count; which++) any |= logits.vectors[which].dtype != 0;
        if (!any) return;
        stage(logits, tile, bias_scale);
        for_each(
            accumulators,
            [&](float &value, int, int column) {
                value = fmaf(value, scale, at_column(tile, EF_COLUMN_BIAS, column));
            },
            tile.width());
    }

    // For a column offset as in for_each.
    static __device__ __forceinline__ float at_column(const Tile &tile, int which, int column) {
        const float2 pair = *reinterpret_cast<const float2 *>(
            tile.vectors + which * Tile::columns + tile.thread_column() + column / 2 * 2);
        return column % 2 ? pair.y : pair.x;
    }
};

#endif
