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

    // Of the four lanes that hold two rows, the first speaks for one and the second for the other.
    // This is the index of that row's part, or -1.
    static __device__ __forceinline__ int64_t part_of(const ef_hopper_parameters &parameters,
                                                      const Site &site, int block) {
        const ef_hopper_loss &loss = parameters.loss;
        const int row = site.lane % 4;
        if (row >= 2 || !exists(parameters, site, block, row)) return -1;
        return int64_t(site.row + site.thread_row(2 * block + row)) * loss.tiles +
               loss.first_column / Tile::columns + site.column_tile;
    }

    template <typename Value>
    static __device__ __forceinline__ Value spoken(const Site &site, const Value (&rows)[2]) {
        const Value first = rows[0], second = rows[1];
        return site.lane % 2 ? second : first;
    }

    static __device__ __forceinline__ void pick_targets(const ef_hopper_parameters &parameters,
                                                        const Site &site, int block,
                                                        const int (&targets)[2], Block &scores) {
        const int offsets[] = {Base::offset_of(parameters, site, targets[0]),
                               Base::offset_of(parameters, site, targets[1])};
        if (!__any_sync(~0u, min(offsets[0], offsets[1]) < Tile::columns)) return;
        float upper = 0, lower = 0;
        for_each(scores, [&](float &score, int row, int column) {
            if (row == 0) upper = column == offsets[0] ? score : upper;
            if (row == 1) lower = column == offsets[1] ? score : lower;
        });
#pragma unroll
        for (int row = 0; row < 2; row++)
            if (unsigned(offsets[row]) < Tile::columns && offsets[row] % 8 < 2 &&
                exists(parameters, site, block, row))
                Base::token_of(parameters, site, block, row).target_score = row ? lower : upper;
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
            if (parameters.vectors[1].dtype || site.column + Tile::columns > parameters.columns)
                for_each(scores, [&](float &score, int row, int column) {
                    const float weight = Base::class_weight(parameters, site, column);
                    if (column < columns) score_sums[row] = fmaf(score, weight, score_sums[row]);
                });
            else
                for_each(scores, [&](float &score, int row, int) { score_sums[row] += score; });
            add_up(score_sums);
        }
        if (loss.wanted.best) {
            for_each(scores, [&](float &score, int row, int column) {
                if (score == maxima[row]) best[row] = min(best[row], column);
            });
            for (int &column : best) column += site.thread_column();
            reduce(best, [](int a, int b) { return min(a, b); });
        }
        const int64_t part = part_of(parameters, site, block);
        if (part >= 0)
            loss.details[part] = {spoken(site, moments), spoken(site, score_sums),
                                  loss.first_column + site.column + spoken(site, best)};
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
        const int64_t part = part_of(parameters, site, block);
        if (part >= 0)
            *reinterpret_cast<float2 *>(loss.parts + part) = {spoken(site, maxima),
                                                              spoken(site, sums)};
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
