// The gate's backward, on accumulators that hold the gradient of hidden = activation(gate) * value.
// It also rebuilds hidden, from which the weight of that same GEMM gets its gradient. Without a
// value, hidden is activation(gate), as in a plain MLP.
//
// If it is `Weighted`, as for experts, it also applies the rows' weights and leaves their dots.
#ifndef EF_CUDA_GEMM_EPILOGUE_GATE_GRADIENT_CUH
#define EF_CUDA_GEMM_EPILOGUE_GATE_GRADIENT_CUH

#include "cuda/common/indices.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/gemm/epilogue/subtiles.cuh"

// For z * sigmoid(u(z)), given -u log2(e) and u'. It spares the care of logistic() for a slope near
// 1, whose error of 3e-6 a 16-bit result does not show.
__device__ __forceinline__ void swish(float &z, float &slope, float exponent, float rate) {
    const float gate = reciprocal(1 + power_of_two(exponent));
    z *= gate;
    slope = fmaf(fmaf(-z, gate, z), rate, gate);
}

// Beside a running main loop, a warp issues an instruction only every third or fourth cycle. That
// leaves about 20 for each element at K = 1024. So the usual activations each have a loop of their
// own, and addressing must be cheap: the host has given all five matrices the operands' dtype, and
// aligned, contiguous rows that may be touched up to a multiple of 8. There is no batch, and the
// three outputs share their strides.
template <typename Tile, typename Element, bool Weighted = false>
struct GateGradientEpilogue : EpilogueDefaults {
    using Params = ef_gating;
    // A lane has 8 columns of every fourth row of a subtile, and works on two rows at a time.
    using Half = Fragment<float, 2, 8>;
    static constexpr int subtiles_across = Tile::columns / subtile_columns;
    static constexpr int subtiles = Tile::blocks * subtiles_across;
    uint4 gates[4] = {}, values[4] = {}; // loaded a subtile ahead

    // The lane's first element in a subtile, and the end of the rows that it has there.
    struct Corner {
        int row, column, end;

        __device__ __forceinline__ Corner(const Tile &tile, int subtile)
            : row(tile.row + tile.warp_row(subtile / subtiles_across) + tile.lane / 8),
              column(tile.column + subtile % subtiles_across * subtile_columns + tile.lane % 8 * 8),
              end(subtile < subtiles && column < tile.shape.n ? tile.shape.m - row : 0) {}

        __device__ __forceinline__ bool has(int i) const { return 4 * i < end; }
        __device__ __forceinline__ uint4 *in(const ef_matrix &matrix, int i) const {
            const int row_bytes = int(matrix.row_stride) * sizeof(Element);
            char *const first =
                advanced(advanced(matrix.data, column, sizeof(Element)), row, row_bytes);
            return reinterpret_cast<uint4 *>(advanced(first, 4 * i, row_bytes));
        }
    };

    // Row i of a subtile, into the given place.
    __device__ __forceinline__ void load(const Params &gating, const Corner &corner, int i,
                                         int place, bool has_value) {
        ld_global_if(corner.has(i), gates[place], corner.in(gating.gate, i));
        if (has_value) ld_global_if(corner.has(i), values[place], corner.in(gating.value, i));
    }

    __device__ __forceinline__ void prepare(const Params &gating, const Tile &tile) {
        prefetch_tile(tile, gating.gate);
        prefetch_tile(tile, gating.value);
#pragma unroll
        for (int i = 0; i < 4; i++) load(gating, Corner(tile, 0), i, i, gating.value.dtype);
    }

    static __device__ __forceinline__ Half widened(const uint4 *rows) {
        Half half;
#pragma unroll
        for (int i = 0; i < 16; i++)
            half.at[i / 8][i % 8] = unpack<Element>((&rows[i / 8].x)[i % 8 / 2], i % 2);
        return half;
    }

    // The row's 8 lanes sum the subtile's columns. N is a multiple of 8 here.
    static __device__ __forceinline__ void store_dot(const Params &gating, const Corner &corner,
                                                     int i, float dot) {
        static_assert(EF_DOT_COLUMNS == subtile_columns);
        dot = sum_lanes<8>(corner.has(i) ? dot : 0);
        char *const row = advanced(gating.dots.data, corner.row + 4 * i,
                                   int(gating.dots.row_stride) * sizeof(float));
        if (corner.has(i) && corner.column % subtile_columns == 0)
            *reinterpret_cast<float *>(
                advanced(row, corner.column / subtile_columns, sizeof(float))) = dot;
    }

    // `derive` turns a half of gates into their activations, and gives their slopes.
    template <bool HasValue, bool Unrolled = true, typename Derive>
    __device__ __forceinline__ void finish_with(const Params &gating, const Tile &tile,
                                                typename Tile::Accumulators &accumulators,
                                                Derive derive) {
#pragma unroll 1
        for (int subtile = 0; subtile < subtiles; subtile++) {
            const Corner corner(tile, subtile), next(tile, subtile + 1);
            stage_subtile(tile, accumulators, subtile / subtiles_across, subtile % subtiles_across,
                          tile.lane);
#pragma unroll(Unrolled ? 2 : 1)
            for (int first = 0; first < 4; first += 2) {
                // A rolled loop cannot index registers, so it moves the rows up.
                const int place = Unrolled ? first : 0;
                float weights[2]; // groups are padded, so every row has one
#pragma unroll
                for (int i = 0; Weighted && i < 2; i++)
                    weights[i] = reinterpret_cast<const float *>(
                        gating.row_weights.data)[corner.row + 4 * (first + i)];
                Half active = widened(gates + place), slopes, dhidden;
                if (!Unrolled) derive(active, slopes); // while there are registers for its branches
                const Half value = HasValue ? widened(values + place) : Half{};
#pragma unroll
                for (int i = 0; i < 2; i++) {
                    if (!Unrolled) gates[i] = gates[2 + i], values[i] = values[2 + i];
                    load(gating, next, first + i, (Unrolled ? first : 2) + i, HasValue);
                }
                read_staged(tile, 4 * first, dhidden, tile.lane);
                if (Unrolled) derive(active, slopes);
#pragma unroll
                for (int i = 0; i < 2; i++) {
                    const auto store = [&](ef_matrix matrix, bool wanted, auto element) {
                        uint32_t words[4];
#pragma unroll
                        for (int j = 0; j < 4; j++)
                            words[j] = pack<Element>(element(2 * j), element(2 * j + 1));
                        matrix.row_stride = gating.dgate.row_stride;
                        st_global_if(wanted && corner.has(first + i), corner.in(matrix, first + i),
                                     words);
                    };
                    const float *const d = dhidden.at[i], *const a = active.at[i];
                    const auto v = [&](int j) { return HasValue ? value.at[i][j] : 1; };
                    const auto weighted = [&](float x) { return Weighted ? x * weights[i] : x; };
                    store(gating.dgate, true,
                          [&](int j) { return weighted(d[j]) * v(j) * slopes.at[i][j]; });
                    if (HasValue)
                        store(gating.dvalue, true, [&](int j) { return weighted(d[j]) * a[j]; });
                    store(gating.hidden, gating.hidden.dtype,
                          [&](int j) { return weighted(v(j) * a[j]); });
                    float dot = 0;
#pragma unroll
                    for (int j = 0; j < 8; j++) dot = fmaf(d[j], v(j) * a[j], dot);
                    if constexpr (Weighted) store_dot(gating, corner, first + i, dot);
                }
            }
        }
        __syncwarp();
    }

    static __device__ __forceinline__ void derive_silu(Half &z, Half &slopes) {
#pragma unroll
        for (int i = 0; i < 16; i++)
            swish(z.at[i / 8][i % 8], slopes.at[i / 8][i % 8], z.at[i / 8][i % 8] * -log2_e, 1);
    }

    static __device__ __forceinline__ void derive_gelu_tanh(Half &z, Half &slopes) {
        constexpr float a = gelu_tanh_a, b = gelu_tanh_b;
#pragma unroll
        for (int i = 0; i < 16; i++) {
            float &own = z.at[i / 8][i % 8];
            const float square = fminf(own * own, 1e4f); // as in gelu_tanh_slope
            swish(own, slopes.at[i / 8][i % 8], gelu_tanh_exponent(own, square),
                  fmaf(square, 3 * b, a));
        }
    }

    static __device__ __forceinline__ void derive_gelu(Half &z, Half &slopes) {
        differentiate(slopes = z, EF_GELU);
        activate(z, EF_GELU);
    }

    __device__ __forceinline__ void finish(const Params &gating, const Tile &tile,
                                           typename Tile::Accumulators &accumulators) {
        if (Weighted && tile.row >= tile.shape.m) return;
        const ef_activation activation = gating.activation;
        const auto any = [=](Half &z, Half &slopes) { activate_with_slope(z, slopes, activation); };
        if (gating.value.dtype) {
            if (activation == EF_SILU)
                return finish_with<true>(gating, tile, accumulators, derive_silu);
            if (!Weighted && activation == EF_GELU_TANH)
                return finish_with<true>(gating, tile, accumulators, derive_gelu_tanh);
            return finish_with<true, false>(gating, tile, accumulators, any);
        }
        if (!Weighted && activation == EF_GELU)
            return finish_with<false>(gating, tile, accumulators, derive_gelu);
        if (!Weighted && activation == EF_GELU_TANH)
            return finish_with<false>(gating, tile, accumulators, derive_gelu_tanh);
        finish_with<false, false>(gating, tile, accumulators, any);
    }
};

#endif
