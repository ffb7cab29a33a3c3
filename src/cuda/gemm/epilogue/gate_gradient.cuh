// The gate's backward, on accumulators that hold the gradient of hidden = activation(gate) * value.
// It also rebuilds hidden, from which the weight of that same GEMM gets its gradient. Without a
// value, hidden is activation(gate), as in a plain MLP.
#ifndef EF_CUDA_GEMM_EPILOGUE_GATE_GRADIENT_CUH
#define EF_CUDA_GEMM_EPILOGUE_GATE_GRADIENT_CUH

#include "cuda/gemm/epilogue/subtiles.cuh"

// With five matrices to move, addressing must be cheap. So the host has given them all the
// operands' dtype, and aligned, contiguous rows that may be touched up to a multiple of 8. There is
// no batch, and the three outputs share their strides.
template <typename Tile, typename Element> struct GateGradientEpilogue : EpilogueDefaults {
    using Params = ef_gating;
    // A warp works on half a subtile at a time, in which a lane has 8 columns of two rows 4 apart.
    using Half = Fragment<float, 2, 8>;
    using Chunk = Packed<Element, 8>;
    static constexpr int subtiles_across = Tile::columns / subtile_columns;
    static constexpr int halves = 2 * Tile::blocks * subtiles_across;
    uint4 next_gate[2], next_value[2]; // loaded a half ahead

    static __device__ __forceinline__ int2 corner_of(const Tile &tile, int half) {
        const int subtile = half / 2;
        return {tile.row + tile.warp_row(subtile / subtiles_across) + 8 * (half % 2) +
                    tile.lane / 8,
                tile.column + subtile % subtiles_across * subtile_columns + 8 * (tile.lane % 8)};
    }

    // What does not exist is read from the matrix's last row or its first columns instead.
    __device__ __forceinline__ void load(const Params &gating, const Tile &tile, int half,
                                         bool has_value) {
        const int2 corner = corner_of(tile, half);
        const int column = corner.y < tile.shape.n ? corner.y : 0;
        const auto read = [column](const ef_matrix &matrix, int row) {
            return *reinterpret_cast<const uint4 *>(matrix.data +
                                                    (row * matrix.row_stride + column) * 2);
        };
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int row = min(corner.x + 4 * i, tile.shape.m - 1);
            next_gate[i] = read(gating.gate, row);
            if (has_value) next_value[i] = read(gating.value, row);
        }
    }

    static __device__ __forceinline__ Half widened(const uint4 (&rows)[2]) {
        Half values;
#pragma unroll
        for (int i = 0; i < 16; i++)
            values.at[i / 8][i % 8] =
                widen<float>(reinterpret_cast<const Chunk &>(rows[i / 8]).at[i % 8]);
        return values;
    }

    __device__ __forceinline__ void prepare(const Params &gating, const Tile &tile) {
        prefetch_tile(tile, gating.gate);
        prefetch_tile(tile, gating.value);
        load(gating, tile, 0, gating.value.dtype);
    }

    template <bool HasValue>
    __device__ __forceinline__ void finish_halves(const Params &gating, const Tile &tile,
                                                  typename Tile::Accumulators &accumulators) {
#pragma unroll 1
        for (int half = 0; half < halves; half++) {
            Half active = widened(next_gate), slope, dhidden;
            const Half values = HasValue ? widened(next_value) : Half{};
            load(gating, tile, min(half + 1, halves - 1), HasValue);
            if (half % 2 == 0)
                stage_subtile(tile, accumulators, half / 2 / subtiles_across,
                              half / 2 % subtiles_across);
            read_staged(tile, 8 * (half % 2), dhidden);
            activate_with_slope(active, slope, gating.activation);

            const int2 corner = corner_of(tile, half);
#pragma unroll
            for (int i = 0; i < 2; i++) {
                Chunk dgate, dvalue, hidden;
#pragma unroll
                for (int j = 0; j < 8; j++) {
                    const float value = HasValue ? values.at[i][j] : 1;
                    dgate.at[j] = narrow<Element>(dhidden.at[i][j] * value * slope.at[i][j]);
                    dvalue.at[j] = narrow<Element>(dhidden.at[i][j] * active.at[i][j]);
                    hidden.at[j] = narrow<Element>(value * active.at[i][j]);
                }
                const int row = corner.x + 4 * i;
                const int64_t offset = (row * gating.dgate.row_stride + corner.y) * 2;
                if (row >= tile.shape.m || corner.y >= tile.shape.n) continue;
                *reinterpret_cast<Chunk *>(gating.dgate.data + offset) = dgate;
                if (HasValue) *reinterpret_cast<Chunk *>(gating.dvalue.data + offset) = dvalue;
                if (gating.hidden.dtype)
                    *reinterpret_cast<Chunk *>(gating.hidden.data + offset) = hidden;
            }
            __syncwarp();
        }
    }

    // A loop for each form, since a test between the stores would make each wait for the last.
    __device__ __forceinline__ void finish(const Params &gating, const Tile &tile,
                                           typename Tile::Accumulators &accumulators) {
        if (gating.value.dtype)
            finish_halves<true>(gating, tile, accumulators);
        else
            finish_halves<false>(gating, tile, accumulators);
    }
};

#endif
