// A GEMM of so few rows that its time is that of reading the weights. Those go straight from memory
// into the B fragments of mma.sync, and x comes through L1 into the A fragments. A CTA takes one
// tile of weight rows after another, and its warps share out K, so no sum leaves the CTA.
//
// An RMSNorm needs no pass of its own. Its gain multiplies the fragments of x, and its rate, which
// is one number for a row, multiplies the sums.
#ifndef EF_CUDA_GEMM_FEW_ROWS_CUH
#define EF_CUDA_GEMM_FEW_ROWS_CUH

#include "cuda/common/pointwise.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/gemm/few_rows_parameters.h"
#include "cuda/ptx/streaming.cuh"

template <typename Element>
__device__ __forceinline__ Element *element_in(const ef_rows &rows, int row, int column) {
    return reinterpret_cast<Element *>(rows.data + int64_t(row) * rows.stride) + column;
}

// For two bf16: x * gain, or x * (1 + gain), rounded once.
__device__ __forceinline__ uint32_t apply_gain(uint32_t x, uint32_t gain, bool unit_offset) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(gain), "r"(unit_offset ? x : 0));
    return x;
}

// A step is 32 of K. Their order is free, so each lane of a quad takes 8 neighbours as its part of
// two MMAs, and the 8 quads take 8 rows. A round is the steps whose loads a warp has in flight
// together.
template <typename Element, int TileM, int TileN, int Steps, bool Normalizes> struct FewRows {
    static constexpr int warps = EF_FEW_ROWS_WARPS, step_k = EF_FEW_ROWS_STEP_K;
    static constexpr int m_groups = TileM / 8, n_groups = TileN / 8, m_blocks = (TileM + 15) / 16;
    static constexpr int round_k = warps * Steps * step_k;
    // Each warp's sums. The padding spreads the rows over the banks, and holds the sums of squares.
    using Partials = float[warps][TileM][TileN + 8];
    static constexpr int squares_column = TileN;

    const ef_few_rows_parameters &p;
    const int warp = __shfl_sync(~0u, threadIdx.x / warp_threads, 0);
    const int quad = threadIdx.x % warp_threads / 4, in_quad = threadIdx.x % 4;
    const int warp_k = 2 * step_k * warp, lane_k = warp_k + 8 * in_quad;
    // Under a gate, the first half of a tile's rows are the gate's and the rest the value's.
    const int tile_columns = TileN >> p.gated;
    const Element *x_rows[m_groups], *weight_rows[n_groups]; // from lane_k on
    uint4 weights[Steps][n_groups] = {};

    // A warp takes its steps in pairs, which are whole cache lines.
    static __device__ __forceinline__ int k_of_step(int step) {
        return (step / 2 * 2 * warps + step % 2) * step_k;
    }

    __device__ __forceinline__ bool has_step(int first_k, int step) const {
        return k_of_step(step) < p.k - first_k - warp_k;
    }

    // Where a row of a tile comes from.
    struct Source {
        int part, row;
    };

    __device__ __forceinline__ Source source_of(int tile, int row) const {
        const int part = (tile >= p.first_tiles[1]) + (tile >= p.first_tiles[2]);
        return {part + (row >= tile_columns),
                (tile - p.first_tiles[part]) * tile_columns + (row & (tile_columns - 1))};
    }

    __device__ __forceinline__ Element bias_at(int tile, int row) const {
        const Source source = source_of(tile, row);
        const Element *const bias = reinterpret_cast<const Element *>(p.biases[source.part]);
        return bias ? bias[source.row] : Element{};
    }

    // The CTA's rounds, through all its tiles.
    struct Round {
        int tile = blockIdx.x, first_k = 0;

        __device__ __forceinline__ void advance(int k) {
            if ((first_k += round_k) >= k) tile += gridDim.x, first_k = 0;
        }
    };

    __device__ __forceinline__ void aim_at(int tile) {
#pragma unroll
        for (int j = 0; j < n_groups; j++) {
            const Source source = source_of(tile, 8 * j + quad);
            weight_rows[j] =
                settled(element_in<Element>(p.weights[source.part], source.row, lane_k));
        }
    }

    __device__ __forceinline__ void request_weights(int first_k) {
#pragma unroll
        for (int step = 0; step < Steps; step++)
#pragma unroll
            for (int j = 0; j < n_groups; j++)
                ld_streaming_if(has_step(first_k, step), weights[step][j],
                                weight_rows[j] + first_k + k_of_step(step));
    }

    struct Sums {
        float products[m_blocks][n_groups][4] = {};
        float squares[m_groups] = {};
    };

    __device__ __forceinline__ void apply_norm(uint4 &x, uint4 gains, float &squares) const {
        const auto apply = [&](uint32_t &pair, uint32_t gain) {
            const float low = unpack<Element>(pair, false), high = unpack<Element>(pair, true);
            squares += fmaf(low, low, high * high);
            pair = apply_gain(pair, gain, p.unit_offset);
        };
        apply(x.x, gains.x), apply(x.y, gains.y), apply(x.z, gains.z), apply(x.w, gains.w);
    }

    __device__ __forceinline__ void multiply(int first_k, Sums &sums) const {
        uint4 x[Steps][2 * m_blocks] = {}, gains[Steps] = {};
#pragma unroll
        for (int step = 0; step < Steps; step++) {
            const auto load = [&](uint4 &vector, const Element *row) {
                ld_global_if(has_step(first_k, step), vector,
                             reinterpret_cast<const uint4 *>(row + first_k + k_of_step(step)));
            };
#pragma unroll
            for (int i = 0; i < m_groups; i++) load(x[step][i], x_rows[i]);
            if (Normalizes) load(gains[step], reinterpret_cast<const Element *>(p.gain) + lane_k);
        }
#pragma unroll
        for (int step = 0; step < Steps; step++) {
            if (!has_step(first_k, step)) break;
#pragma unroll
            for (int i = 0; Normalizes && i < m_groups; i++)
                apply_norm(x[step][i], gains[step], sums.squares[i]);
#pragma unroll
            for (int i = 0; i < m_blocks; i++) {
                const uint4 upper = x[step][2 * i], lower = x[step][2 * i + 1];
                const uint32_t a[] = {upper.x, lower.x, upper.y, lower.y,
                                      upper.z, lower.z, upper.w, lower.w};
#pragma unroll
                for (int j = 0; j < n_groups; j++) {
                    const uint4 w = weights[step][j];
                    const uint32_t b[] = {w.x, w.y, w.z, w.w};
                    mma_sync_m16n8k16<Element>(sums.products[i][j], a, b);
                    mma_sync_m16n8k16<Element>(sums.products[i][j], a + 4, b + 2);
                }
            }
        }
    }

    __device__ __forceinline__ void share(const Sums &sums, Partials &partials) const {
#pragma unroll
        for (int i = 0; i < m_groups; i++) {
            float *const row = partials[warp][8 * i + quad];
#pragma unroll
            for (int j = 0; j < n_groups; j++) {
                const float *const two = sums.products[i / 2][j] + i % 2 * 2;
                reinterpret_cast<float2 *>(row + 8 * j)[in_quad] = {two[0], two[1]};
            }
            if (Normalizes) row[squares_column + in_quad] = sum_lanes<4>(sums.squares[i]);
        }
    }

    // A thread finishes one column of a tile, in every so many rows.
    const int own_column = threadIdx.x & (tile_columns - 1);
    const int own_row = threadIdx.x / (TileN / 2) >> !p.gated;

    // What it adds, which is loaded before the tile's first round.
    struct Addends {
        Element bias = {}, value_bias = {}, residual = {};
    };

    __device__ __forceinline__ Element residual_at(int tile, int row) const {
        if (!p.residual.data || row >= p.rows) return {};
        return *element_in<Element>(p.residual, row, tile * tile_columns + own_column);
    }

    __device__ __forceinline__ Addends fetch_addends(int tile) const {
        Addends addends;
        if (p.has_bias) addends.bias = bias_at(tile, own_column);
        if (p.has_bias && p.gated) addends.value_bias = bias_at(tile, TileN / 2 + own_column);
        addends.residual = residual_at(tile, own_row);
        return addends;
    }

    __device__ __forceinline__ void finish(int tile, Addends addends,
                                           const Partials &partials) const {
        const int row_step = EF_FEW_ROWS_THREADS / TileN << p.gated;
#pragma unroll 1
        for (int row = own_row; row < p.rows; row += row_step) {
            const float residual = addends.residual;
            if (TileM * TileN > EF_FEW_ROWS_THREADS)
                addends.residual = residual_at(tile, row + row_step);
            const auto total = [&](int column) {
                float sum = partials[0][row][column];
#pragma unroll
                for (int i = 1; i < warps; i++) sum += partials[i][row][column];
                return sum;
            };
            const float rate =
                Normalizes ? rsqrtf(fmaf(total(squares_column), p.inverse_k, p.epsilon)) : 1;
            const float value =
                p.gated ? fmaf(total(TileN / 2 + own_column), rate, addends.value_bias) : 1;
            Fragment<float, 1, 1> z = {{{fmaf(total(own_column), rate, addends.bias)}}};
            if (p.activation != EF_IDENTITY) activate(z, p.activation);
            *element_in<Element>(p.y, row, tile * tile_columns + own_column) =
                narrow<Element>(fmaf(z.at[0][0] * value, p.scale, residual));
            if (TileM * TileN <= EF_FEW_ROWS_THREADS) break;
        }
    }

    // The next kernel may start only after the wait. Whatever came before this one has then ended,
    // which is what lets a later one of the same call start early. A prefetch is right at any time.
    __device__ __forceinline__ void run() {
        __shared__ __align__(16) Partials partials;
        Round next;
#pragma unroll
        for (int i = 0; i < m_groups; i++) // Rows past the end repeat the last.
            x_rows[i] = settled(element_in<Element>(p.x, min(8 * i + quad, p.rows - 1), lane_k));
        aim_at(next.tile);
        if (Normalizes && blockIdx.x == 0 && threadIdx.x == 0)
            prefetch_l2_bulk(p.gain, p.k * sizeof(Element));
        if (!p.starts_early) griddepcontrol_wait();
        request_weights(0);
        griddepcontrol_wait();
        griddepcontrol_launch();

#pragma unroll 1
        do {
            const int tile = next.tile;
            const Addends addends = fetch_addends(tile);
            Sums sums;
#pragma unroll 1
            do {
                multiply(next.first_k, sums);
                next.advance(p.k);
                if (next.tile >= p.tiles) break;
                if (next.first_k == 0) aim_at(next.tile);
                request_weights(next.first_k);
            } while (next.first_k > 0);
            if (tile != blockIdx.x) __syncthreads();
            share(sums, partials);
            __syncthreads();
            finish(tile, addends, partials);
        } while (next.tile < p.tiles);
    }
};

#define EF_FEW_ROWS_KERNEL(suffix, Element, normalizes, m, n, steps, resident)                     \
    extern "C" __global__ void __launch_bounds__(EF_FEW_ROWS_THREADS, resident)                    \
        mma_few_rows_##m##x##n##suffix(                                                            \
            const __grid_constant__ ef_few_rows_parameters parameters) {                           \
        FewRows<Element, m, n, steps, normalizes>{parameters}.run();                               \
    }
#define EF_FEW_ROWS_KERNELS(...)                                                                   \
    EF_FEW_ROWS_KERNEL(_bf16, __nv_bfloat16, false, __VA_ARGS__)                                   \
    EF_FEW_ROWS_KERNEL(_f16, __half, false, __VA_ARGS__)                                           \
    EF_FEW_ROWS_KERNEL(_norm_bf16, __nv_bfloat16, true, __VA_ARGS__)

#endif
