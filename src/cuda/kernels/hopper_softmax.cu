// The softmax, log-softmax or lse of z. The logits never leave their f32 registers; the modes of
// hopper_parameters.h differ in how a tile learns of the rest of its rows.
#include "cuda/kernels/hopper_statistics.cuh"
#include "cuda/kernels/hopper_store.cuh"
#include "cuda/kernels/hopper_vectors.cuh"

template <typename Tile, typename Element> struct Epilogue : Vectors<Tile, 1> {
    using Accumulators = typename Tile::Accumulators;
    static constexpr int row_count = 2 * Tile::blocks; // that a thread holds, with its 3 neighbours
    using Statistics = Statistic[row_count];

    // Leaves each value relative to the maximum of its row in this tile.
    static __device__ __forceinline__ void measure(const ef_hopper_parameters &parameters,
                                                   const Site &site, Accumulators &accumulators,
                                                   Statistics &rows) {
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

    static __device__ __forceinline__ bool exists(const ef_hopper_parameters &parameters,
                                                  const Site &site, int row) {
        return site.row + site.thread_row(row) < parameters.rows;
    }

    // One of the four lanes that hold a row speaks for it.
    static __device__ __forceinline__ bool speaks_for(const ef_hopper_parameters &parameters,
                                                      const Site &site, int row) {
        return site.lane % 4 == row && exists(parameters, site, row);
    }

    static __device__ __forceinline__ float2 *slot(const ef_hopper_parameters &parameters,
                                                   const Site &site, int row, int column_tile) {
        const unsigned index = site.batch * parameters.rows + site.row + site.thread_row(row);
        return static_cast<float2 *>(parameters.softmax.statistics) +
               (index * parameters.schedule.column_tiles + column_tile);
    }

    // The four lanes of a row share out its tiles. The host has set every bit of the slots, a NaN
    // that no arithmetic produces. The wait ends: all blocks are resident, none has two tiles of
    // one row, and every tile publishes before it waits.
    static __device__ __forceinline__ void gather(const ef_hopper_parameters &parameters,
                                                  const Site &site, Statistics &rows) {
#pragma unroll
        for (Statistic &row : rows) row = {};
#pragma unroll 1
        for (int first = 0; first < parameters.schedule.column_tiles; first += 4) {
            const int tile = first + site.lane % 4;
            float2 parts[row_count];
            spin_until([&] {
                bool complete = true;
#pragma unroll
                for (int row = 0; row < row_count; row++) {
                    parts[row] = {-INFINITY, 0};
                    if (tile < parameters.schedule.column_tiles && exists(parameters, site, row))
                        parts[row] = observe(slot(parameters, site, row, tile));
                }
#pragma unroll
                for (const float2 &part : parts) complete &= __float_as_uint(part.y) != ~0u;
                return __all_sync(~0u, complete);
            });
#pragma unroll
            for (int row = 0; row < row_count; row++)
                rows[row] = merge(rows[row], {parts[row].x, parts[row].y});
        }
#pragma unroll
        for (Statistic &row : rows) row = merge_lanes<4>(row);
    }

    __device__ __forceinline__ void finish(const ef_hopper_parameters &parameters, const Site &site,
                                           Accumulators &accumulators) const {
        const ef_hopper_softmax &softmax = parameters.softmax;
        this->form_logits(parameters, site, accumulators);
        Statistics rows;
        measure(parameters, site, accumulators, rows);

        float maxima[row_count];
        const bool shares = softmax.mode == EF_HOPPER_EXCHANGE || softmax.mode == EF_HOPPER_DEFER;
#pragma unroll
        for (int row = 0; row < row_count; row++) {
            maxima[row] = rows[row].maximum;
            if (shares && speaks_for(parameters, site, row))
                publish(slot(parameters, site, row, site.column_tile),
                        {maxima[row], rows[row].sum});
        }
        if (softmax.mode == EF_HOPPER_EXCHANGE) gather(parameters, site, rows);

        if (softmax.mode != EF_HOPPER_DEFER) {
            float2 terms[row_count] = {};
#pragma unroll
            for (int row = 0; row < row_count; row++) {
                if (softmax.mode == EF_HOPPER_REPLAY) {
                    if (exists(parameters, site, row))
                        terms[row] = *slot(parameters, site, row, site.column_tile);
                    continue;
                }
                terms[row] = finishing_terms(softmax.normalization, maxima[row], rows[row]);
                if (site.column_tile == 0 && speaks_for(parameters, site, row))
                    write_lse(softmax.normalization, site.batch, site.row + site.thread_row(row),
                              rows[row]);
            }
            for_each(accumulators, [&](float &value, int row, int) {
                value = multiply_add_flushing(value, terms[row].x, terms[row].y);
            });
        }
        __syncwarp();
        if (parameters.epilogue.y.dtype) store_tile<Tile, Element>(parameters, site, accumulators);
    }
};

EF_HOPPER_SOFTMAX_TILES(EF_HOPPER_KERNEL_PAIR)
