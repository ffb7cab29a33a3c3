// The softmax, log-softmax or lse of the logits z, which never leave their f32 registers. A tile
// finds each row's maximum and sum of exponentials over its own columns, learns those of the whole
// row in one of the ways of ef_softmax_mode, and rescales its values to suit.
#ifndef EF_CUDA_GEMM_EPILOGUE_SOFTMAX_CUH
#define EF_CUDA_GEMM_EPILOGUE_SOFTMAX_CUH

#include "cuda/common/pointwise.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/common/tile_statistics.cuh"
#include "cuda/gemm/epilogue/vectors.cuh"

template <typename Tile, typename Element> struct SoftmaxEpilogue : Vectors<Tile, 1> {
    using Params = ef_softmax_params;

    // Finds the statistics of this tile's rows, and leaves each value relative to its row's
    // maximum.
    template <int Blocks>
    static __device__ __forceinline__ void measure(const Params &params, const Tile &tile,
                                                   float (&accumulators)[Blocks][Tile::registers],
                                                   Statistic (&rows)[2 * Blocks]) {
        if (tile.column + Tile::columns > tile.shape.n) {
            const int columns = tile.shape.n - tile.column - tile.thread_column();
            for_each(accumulators, [&](float &value, int, int column) {
                value = column < columns ? value : -INFINITY;
            });
        }
        for_each(accumulators, [&](float &value, int row, int) {
            rows[row].maximum = maximum_or_nan(rows[row].maximum, value);
        });
#pragma unroll
        for (Statistic &row : rows) row.maximum = max_lanes<4>(row.maximum);

        const bool log = params.softmax.normalization.log;
        for_each(accumulators, [&](float &value, int row, int) {
            const float below = value - base_of(rows[row].maximum), term = exponential(below);
            rows[row].sum += term;
            value = log ? below : term;
        });
#pragma unroll
        for (Statistic &row : rows) row.sum = sum_lanes<4>(row.sum);
    }

    // Whether to wait no longer, after so many polls.
    static __device__ __forceinline__ bool gives_up(const Params &params, const Tile &tile,
                                                    int polls) {
        constexpr int usual_polls = 16;
        if (polls < usual_polls) return false;
        volatile int32_t *const rows_to_redo = params.softmax.rows_to_redo;
        if (polls >= params.softmax.patience) *rows_to_redo = tile.shape.m;
        return __any_sync(~0u, *rows_to_redo > 0);
    }

    // Waits for the statistics of all the tiles of a row, and merges them. The host has set every
    // bit of the slots, a NaN that no arithmetic produces. If all CTAs are resident they come
    // soon: none has two tiles of one row, and every tile publishes before it waits.
    static __device__ __forceinline__ Statistic gather(const Params &params, const Tile &tile,
                                                       const float2 *slots, bool exists) {
        constexpr int at_once = Tile::blocks == 3 ? 4 : 8; // as far as registers go
        const int stride = params.softmax.tile_stride, count = tile.shape.n_tiles;
        Statistic whole;
#pragma unroll 1
        for (int first = 0; first < count; first += at_once) {
            float2 parts[at_once];
#pragma unroll 1
            for (int polls = 0;; polls++) {
                bool complete = true;
#pragma unroll
                for (int i = 0; i < at_once; i++) {
                    parts[i] = {-INFINITY, 0};
                    if (exists && first + i < count)
                        parts[i] = ld_relaxed(slots + (first + i) * stride);
                }
#pragma unroll
                for (int i = 0; i < at_once; i++) complete &= __float_as_uint(parts[i].y) != ~0u;
                if (__all_sync(~0u, complete) || gives_up(params, tile, polls)) break;
            }
            float maximum = whole.maximum;
#pragma unroll
            for (int i = 0; i < at_once; i++) maximum = maximum_or_nan(maximum, parts[i].x);
            whole = {maximum, whole.sum * exponential(whole.maximum - base_of(maximum))};
#pragma unroll
            for (int i = 0; i < at_once; i++)
                whole.sum += parts[i].y * exponential(parts[i].x - base_of(maximum));
        }
        return whole;
    }

    // Finishes one or two blocks of rows, from block First on.
    template <int First, int Blocks>
    static __device__ __forceinline__ void normalize(const Params &params, const Tile &tile,
                                                     typename Tile::Accumulators &all) {
        constexpr int row_count = 2 * Blocks; // that a thread holds, with the rest of its quad
        auto &accumulators = reinterpret_cast<float(&)[Blocks][Tile::registers]>(all[First]);
        const ef_softmax_tiles &softmax = params.softmax;
        Statistic rows[row_count];
        measure(params, tile, accumulators, rows);

        // What follows is a long chain of latencies, so each lane of a quad takes one of its rows.
        Statistic part = rows[0];
        const int lane_bit = only_here(1 << tile.lane % 4);
#pragma unroll
        for (int index = 1; index < row_count; index++)
            if (lane_bit >> index & 1) part = rows[index];
        const int row = tile.row + tile.thread_row(2 * First + tile.lane % 4);
        const bool exists = tile.lane % 4 < row_count && row < tile.shape.m;
        float2 *const slots = static_cast<float2 *>(softmax.statistics) +
                              unsigned((tile.batch * tile.shape.m + row) * softmax.row_stride);
        float2 *const slot = slots + tile.n_tile * softmax.tile_stride;

        if (exists && (softmax.mode == EF_SOFTMAX_EXCHANGE || softmax.mode == EF_SOFTMAX_DEFER))
            st_relaxed(slot, {part.maximum, part.sum});
        if (softmax.mode != EF_SOFTMAX_DEFER) {
            const Statistic whole =
                softmax.mode == EF_SOFTMAX_EXCHANGE ? gather(params, tile, slots, exists) : part;
            float2 own = finishing_terms(softmax.normalization, part.maximum, whole);
            if (exists && softmax.mode == EF_SOFTMAX_REPLAY)
                own = *slot;
            else if (exists && tile.n_tile == 0)
                write_lse(softmax.normalization, tile.batch, row, whole);

            float2 terms[row_count];
#pragma unroll
            for (int index = 0; index < row_count; index++)
                terms[index] = {__shfl_sync(~0u, own.x, index, 4),
                                __shfl_sync(~0u, own.y, index, 4)};
            for_each(accumulators, [&](float &value, int index, int) {
                value = multiply_add_flushing(value, terms[index].x, terms[index].y);
            });
        }
        __syncwarp();
        if (!tile.has_y()) return;
#pragma unroll
        for (int block = First; block < First + Blocks; block++)
            store_block<Element>(tile, all, block);
    }

    __device__ __forceinline__ void finish(const Params &params, const Tile &tile,
                                           typename Tile::Accumulators &accumulators) const {
        this->form_logits(params.logits, tile, accumulators);
        normalize<0, Tile::blocks == 1 ? 1 : 2>(params, tile, accumulators);
        if constexpr (Tile::blocks == 3) normalize<2, 1>(params, tile, accumulators);
    }
};

#endif
