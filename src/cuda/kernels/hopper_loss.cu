// The forward of the loss: each tile's ef_scores, the target's score, and perhaps the exponentials.
#include "cuda/kernels/hopper_loss.cuh"
#include "cuda/kernels/hopper_loss_offset.cuh"

template <typename Tile, typename Element> struct Epilogue : LossEpilogue<Tile> {
    using Base = LossEpilogue<Tile>;
    using Block = typename Base::Block;

    // Over the four lanes that hold each row.
    template <typename Value, typename Combine>
    static __device__ __forceinline__ void reduce(Value (&rows)[2], Combine combine) {
#pragma unroll
        for (Value &row : rows)
#pragma unroll
            for (int distance = 1; distance < 4; distance *= 2)
                row = combine(row, __shfl_xor_sync(~0u, row, distance));
    }

    static __device__ __forceinline__ void add_up(float (&rows)[2]) {
        reduce(rows, [](float a, float b) { return a + b; });
    }

    static __device__ __forceinline__ bool exists(const ef_hopper_parameters &parameters,
                                                  const Site &site, int block, int row) {
        return site.row + site.thread_row(2 * block + row) < parameters.rows;
    }

    // Calls write(row, index of its part) in one lane for each row.
    template <typename Write>
    static __device__ __forceinline__ void for_parts(const ef_hopper_parameters &parameters,
                                                     const Site &site, int block, Write write) {
        const ef_hopper_loss &loss = parameters.loss;
#pragma unroll
        for (int row = 0; row < 2; row++)
            if (site.lane % 4 == row && exists(parameters, site, block, row))
                write(row, int64_t(site.row + site.thread_row(2 * block + row)) * loss.tiles +
                               loss.first_column / Tile::columns + site.column_tile);
    }

    static __device__ __forceinline__ void pick_targets(const ef_hopper_parameters &parameters,
                                                        const Site &site, int block,
                                                        const int (&targets)[2], Block &scores) {
        const int offsets[] = {Base::offset_of(parameters, site, targets[0]),
                               Base::offset_of(parameters, site, targets[1])};
        if (!__any_sync(~0u, min(offsets[0], offsets[1]) < Tile::columns)) return;
        float picked[2] = {};
        for_each(scores, [&](float &score, int row, int column) {
            picked[row] = column == offsets[row] ? score : picked[row];
        });
#pragma unroll
        for (int row = 0; row < 2; row++)
            if (unsigned(offsets[row]) < Tile::columns && offsets[row] % 8 < 2 &&
                exists(parameters, site, block, row))
                Base::token_of(parameters, site, block, row).target_score = picked[row];
    }

    // `columns` is the first offset that lies past the matrix.
    static __device__ __forceinline__ void find_details(const ef_hopper_parameters &parameters,
                                                        const Site &site, int block, int columns,
                                                        const float (&maxima)[2], Block &scores) {
        const ef_hopper_loss &loss = parameters.loss;
        float moments[2] = {}, score_sums[2] = {};
        int best[] = {Tile::columns, Tile::columns};
        if (loss.wanted.moment) {
            for_each(scores, [&](float &score, int row, int) {
                const float below = fmaxf(score - ef_shift_for(maxima[row]), EF_NEGLIGIBLE);
                moments[row] = fmaf(exponential(below), below, moments[row]);
            });
            add_up(moments);
        }
        if (loss.wanted.score_sum) {
            for_each(scores, [&](float &score, int row, int column) {
                const float weight = Base::class_weight(parameters, site, column);
                if (column < columns) score_sums[row] = fmaf(score, weight, score_sums[row]);
            });
            add_up(score_sums);
        }
        if (loss.wanted.best) {
            for_each(scores, [&](float &score, int row, int column) {
                if (score == maxima[row]) best[row] = min(best[row], column);
            });
            for (int &column : best) column += site.thread_column();
            reduce(best, [](int a, int b) { return min(a, b); });
        }
        for_parts(parameters, site, block, [&](int row, int64_t index) {
            loss.details[index] = {moments[row], score_sums[row],
                                   loss.first_column + site.column + best[row]};
        });
    }

    static __device__ __forceinline__ void finish_block(const ef_hopper_parameters &parameters,
                                                        const Site &site, int block,
                                                        Block &values) {
        const ef_hopper_loss &loss = parameters.loss;
        int targets[2];
        float factors[2];
#pragma unroll
        for (int row = 0; row < 2; row++) {
            targets[row] = Base::token_of(parameters, site, block, row).target;
            factors[row] = Base::token_of(parameters, site, block, row).lse;
        }
        const int columns = parameters.columns - site.column - site.thread_column();
        if (site.column + Tile::columns > parameters.columns)
            for_each(values, [&](float &score, int, int column) {
                score = column < columns ? score : -INFINITY;
            });
        float maxima[] = {-INFINITY, -INFINITY};
        for_each(values,
                 [&](float &score, int row, int) { maxima[row] = fmaxf(maxima[row], score); });
        reduce(maxima, [](float a, float b) { return fmaxf(a, b); });
        if (loss.details) find_details(parameters, site, block, columns, maxima, values);
        pick_targets(parameters, site, block, targets, values);

        float shifts[2], sums[2] = {};
#pragma unroll
        for (int row = 0; row < 2; row++) {
            shifts[row] = ef_shift_for(maxima[row]);
            factors[row] = keeps_offset(maxima[row], factors[row])
                               ? exponential(maxima[row] - factors[row])
                               : boost_for(std::is_same_v<Element, __half>);
        }
        const auto scaled_term = [&](float score, int row) {
            const float term = exponential(score - shifts[row]);
            sums[row] += term;
            return term * factors[row];
        };
        if (loss.stores_slope)
            for_each(values, [&](float &value, int row, int) {
                value = scaled_term(value, row) * Base::slope_at(loss, value);
            });
        else
            for_each(values, [&](float &value, int row, int) { value = scaled_term(value, row); });
        add_up(sums);
        for_parts(parameters, site, block, [&](int row, int64_t index) {
            *reinterpret_cast<float2 *>(loss.parts + index) = {maxima[row], sums[row]};
        });
        __syncwarp();
        if (parameters.epilogue.y.dtype)
            Base::template store<Element>(parameters, site, block, values);
    }

    __device__ __forceinline__ void finish(const ef_hopper_parameters &parameters, const Site &site,
                                           typename Tile::Accumulators &accumulators) const {
        this->for_blocks(parameters, site, accumulators, [&](int block, Block &scores) {
            finish_block(parameters, site, block, scores);
        });
    }
};

EF_HOPPER_LOSS_TILES(EF_HOPPER_KERNEL_PAIR)
