// The softmax, log-softmax or lse of z. The logits never leave their f32 registers; the modes of
// hopper_parameters.h differ in how a tile learns of the rest of its rows.
#include "cuda/common/pointwise.cuh"
#include "cuda/common/tile_statistics.cuh"
#include "cuda/gemm/sm90/store.cuh"
#include "cuda/gemm/sm90/vectors.cuh"

template <typename Tile, typename Element> struct Epilogue : Vectors<Tile, 1> {
    // Leaves each value relative to the maximum of its row in this tile.
    template <int Blocks>
    static __device__ __forceinline__ void
    measure(const ef_hopper_parameters &parameters, const Site &site,
            float (&accumulators)[Blocks][Tile::registers], Statistic (&rows)[2 * Blocks]) {
        if (site.column + Tile::columns > parameters.columns) {
            const int columns = parameters.columns - site.column - site.thread_column();
            for_each(accumulators, [&](float &value, int, int column) {
                value = column < columns ? value : -INFINITY;
            });
        }
        for_each(accumulators, [&](float &value, int row, int) {
            rows[row].maximum = maximum_or_nan(rows[row].maximum, value);
        });
#pragma unroll
        for (Statistic &row : rows)
            for (int distance = 1; distance < 4; distance *= 2)
                row.maximum =
                    maximum_or_nan(row.maximum, __shfl_xor_sync(~0u, row.maximum, distance));

        const bool log = parameters.softmax.normalization.log;
        for_each(accumulators, [&](float &value, int row, int) {
            const float below = value - base_of(rows[row].maximum), term = exponential(below);
            rows[row].sum += term;
            value = log ? below : term;
        });
#pragma unroll
        for (Statistic &row : rows)
            for (int distance = 1; distance < 4; distance *= 2)
                row.sum += __shfl_xor_sync(~0u, row.sum, distance);
    }

    // Whether to wait no longer, after so many looks.
    static __device__ __forceinline__ bool gives_up(const ef_hopper_parameters &parameters,
                                                    int looks) {
        constexpr int usual_looks = 16;
        if (looks < usual_looks) return false;
        volatile int32_t *const rows_to_redo = parameters.softmax.rows_to_redo;
        if (looks >= parameters.softmax.patience) *rows_to_redo = parameters.rows;
        return __any_sync(~0u, *rows_to_redo > 0);
    }

    // Waits for the statistics of all the tiles of a row, and merges them. The host has set every
    // bit of the slots, a NaN that no arithmetic produces. If all blocks are resident they come
    // soon: none has two tiles of one row, and every tile publishes before it waits.
    static __device__ __forceinline__ Statistic gather(const ef_hopper_parameters &parameters,
                                                       const float2 *slots, bool exists) {
        constexpr int at_once = Tile::blocks == 3 ? 4 : 8; // as far as registers go
        const int stride = parameters.softmax.tile_stride, count = parameters.schedule.column_tiles;
        Statistic whole;
#pragma unroll 1
        for (int first = 0; first < count; first += at_once) {
            float2 parts[at_once];
#pragma unroll 1
            for (int looks = 0;; looks++) {
                bool complete = true;
#pragma unroll
                for (int i = 0; i < at_once; i++) {
                    parts[i] = {-INFINITY, 0};
                    if (exists && first + i < count)
                        parts[i] = ld_relaxed(slots + (first + i) * stride);
                }
#pragma unroll
                for (int i = 0; i < at_once; i++) complete &= __float_as_uint(parts[i].y) != ~0u;
                if (__all_sync(~0u, complete) || gives_up(parameters, looks)) break;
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

    // One or two blocks, from block First on.
    template <int First, int Blocks>
    static __device__ __forceinline__ void normalize(const ef_hopper_parameters &parameters,
                                                     const Site &site,
                                                     typename Tile::Accumulators &tile) {
        constexpr int row_count = 2 * Blocks; // that a thread holds, with its 3 neighbours
        auto &accumulators = reinterpret_cast<float(&)[Blocks][Tile::registers]>(tile[First]);
        const ef_hopper_softmax &softmax = parameters.softmax;
        Statistic rows[row_count];
        measure(parameters, site, accumulators, rows);

        // What follows is a long chain of latencies, so the four lanes take a row each.
        Statistic part = rows[0];
        const int lane_bit = only_here(1 << site.lane % 4);
#pragma unroll
        for (int index = 1; index < row_count; index++)
            if (lane_bit >> index & 1) part = rows[index];
        const int row = site.row + site.thread_row(2 * First + site.lane % 4);
        const bool exists = site.lane % 4 < row_count && row < parameters.rows;
        float2 *const slots = static_cast<float2 *>(softmax.statistics) +
                              unsigned((site.batch * parameters.rows + row) * softmax.row_stride);
        float2 *const slot = slots + site.column_tile * softmax.tile_stride;

        if (exists && (softmax.mode == EF_HOPPER_EXCHANGE || softmax.mode == EF_HOPPER_DEFER))
            st_relaxed(slot, {part.maximum, part.sum});
        if (softmax.mode != EF_HOPPER_DEFER) {
            const Statistic whole =
                softmax.mode == EF_HOPPER_EXCHANGE ? gather(parameters, slots, exists) : part;
            float2 own = finishing_terms(softmax.normalization, part.maximum, whole);
            if (exists && softmax.mode == EF_HOPPER_REPLAY)
                own = *slot;
            else if (exists && site.column_tile == 0)
                write_lse(softmax.normalization, site.batch, row, whole);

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
        if (!parameters.epilogue.y.dtype) return;
#pragma unroll
        for (int block = First; block < First + Blocks; block++)
            store_block<Tile, Element>(parameters, site, tile, block);
    }

    __device__ __forceinline__ void finish(const ef_hopper_parameters &parameters, const Site &site,
                                           typename Tile::Accumulators &accumulators) const {
        this->form_logits(parameters, site, accumulators);
        normalize<0, Tile::blocks == 1 ? 1 : 2>(parameters, site, accumulators);
        if constexpr (Tile::blocks == 3) normalize<2, 1>(parameters, site, accumulators);
    }
};

EF_HOPPER_SOFTMAX_TILES(EF_HOPPER_KERNEL_PAIR)
