// The bias and the other vectors of a tile. Their loads start before the main loop and are looked
// at after it, when they go to shared memory as f32.
#ifndef EF_CUDA_KERNELS_HOPPER_VECTORS_CUH
#define EF_CUDA_KERNELS_HOPPER_VECTORS_CUH

#include "cuda/kernels/hopper_loop.cuh"
#include "cuda/kernels/pointwise_math.cuh"

// The first `Count` of the parameters' vectors. Those that are absent read as 0.
template <typename Tile, int Count> struct Vectors : EpilogueDefaults {
    static constexpr int vector_count = Count;
    static constexpr int per_thread = (Tile::columns + warpgroup_threads - 1) / warpgroup_threads;
    uint32_t bits[Count][per_thread]; // not yet widened, since that would wait for the load

    static __device__ __forceinline__ int place(const Site &site, int i) {
        return i * warpgroup_threads + 32 * site.warp + site.lane;
    }

    __device__ __forceinline__ void prepare(const ef_hopper_parameters &parameters,
                                            const Site &site) {
#pragma unroll
        for (int which = 0; which < Count; which++) {
            const ef_matrix &vector = parameters.vectors[which];
            const bool per_column =
                which == EF_HOPPER_BIAS || (which != EF_HOPPER_FACTOR && parameters.lse_per_column);
#pragma unroll
            for (int i = 0; i < per_thread; i++) {
                const int index = (per_column ? site.column : site.row) + place(site, i);
                bits[which][i] = 0;
                if (!vector.dtype || index >= (per_column ? parameters.columns : parameters.rows))
                    continue;
                const int64_t offset =
                    site.batch * vector.batch_stride +
                    index * (per_column ? vector.column_stride : vector.row_stride);
                if (vector.dtype == EF_F32)
                    bits[which][i] = reinterpret_cast<const uint32_t *>(vector.data)[offset];
                else
                    bits[which][i] = reinterpret_cast<const uint16_t *>(vector.data)[offset];
            }
        }
    }

    // Shares the vectors, and turns the accumulators into z = scale * accumulator + bias.
    __device__ __forceinline__ void form_logits(const ef_hopper_parameters &parameters,
                                                const Site &site,
                                                typename Tile::Accumulators &accumulators) const {
        const float scale = parameters.scale;
        if (Count == 1 && !parameters.vectors[EF_HOPPER_BIAS].dtype && scale == 1) return;

        // Another warp may still be reading the previous tile's.
        named_barrier_wait(group_barrier + site.group, warpgroup_threads);
#pragma unroll
        for (int which = 0; which < Count; which++)
#pragma unroll
            for (int i = 0; i < per_thread; i++) {
                const ef_dtype dtype = parameters.vectors[which].dtype;
                const uint32_t word = bits[which][i];
                if (place(site, i) < Tile::columns)
                    site.vectors[which * Tile::columns + place(site, i)] =
                        dtype == EF_F16 ? __half2float(__ushort_as_half(word))
                                        : __uint_as_float(dtype == EF_BF16 ? word << 16 : word);
            }
        named_barrier_wait(group_barrier + site.group, warpgroup_threads);

        for_each(accumulators, [&](float &value, int, int column) {
            value = fmaf(value, scale, at_column(site, EF_HOPPER_BIAS, column));
        });
    }

    // For a column offset and a row index as in for_each.
    static __device__ __forceinline__ float at_column(const Site &site, int which, int column) {
        const float2 pair = *reinterpret_cast<const float2 *>(
            site.vectors + which * Tile::columns + site.thread_column() + column / 2 * 2);
        return column % 2 ? pair.y : pair.x;
    }
    static __device__ __forceinline__ float at_row(const Site &site, int which, int row) {
        return site.vectors[which * Tile::columns + site.thread_row(row)];
    }
};

#endif
