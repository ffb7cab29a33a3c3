// The forward of a cross-entropy whose logits are the accumulators. A score is a logit after its
// softcap and scale. For each row, the tile leaves the maximum and the sum of exponentials of its
// own scores, and the target's score if it has that column; finish_loss merges them. If a gradient
// is wanted, the tile also stores the exponentials, so that the backward needs no second GEMM.
#ifndef EF_CUDA_GEMM_EPILOGUE_LOSS_CUH
#define EF_CUDA_GEMM_EPILOGUE_LOSS_CUH

#include "cuda/common/reduce.cuh"
#include "cuda/gemm/epilogue/loss_base.cuh"
#include "cuda/gemm/epilogue/loss_offset.cuh"

template <typename Tile, typename Element> struct LossEpilogue : LossBase<Tile> {
    using Params = ef_loss_params;
    using Base = LossBase<Tile>;
    using Block = typename Base::Block;

    // A quad of lanes holds four rows, and each lane loads these for one of them.
    int own_target;
    float own_offset;

    __device__ __forceinline__ void prepare(const Params &params, const Tile &tile) {
        Base::prepare(params, tile);
        const ef_tile_token &token = Base::token_of(params, tile, 0, tile.lane % 4);
        own_target = token.target;
        own_offset = token.lse;
    }

    template <typename Value>
    static __device__ __forceinline__ Value of_row(Value own, int block, int row) {
        return __shfl_sync(~0u, own, 2 * block + row, 4);
    }

    // Over the quad that holds each row.
    template <typename Value, typename Combine>
    static __device__ __forceinline__ void reduce(Value (&rows)[2], Combine combine) {
#pragma unroll
        for (Value &row : rows) row = reduce_lanes<4>(row, combine);
    }

    static __device__ __forceinline__ void add_up(float (&rows)[2]) {
        reduce(rows, [](float a, float b) { return a + b; });
    }

    static __device__ __forceinline__ bool exists(const Tile &tile, int block, int row) {
        return tile.row + tile.thread_row(2 * block + row) < tile.shape.m;
    }

    static __device__ __forceinline__ int64_t part_of(const ef_loss_tiles &loss, const Tile &tile,
                                                      int row) {
        return int64_t(row) * loss.tiles +
               (unsigned(loss.first_column) / Tile::columns + tile.n_tile);
    }

    // A quad holds two rows of a block, whose results its first two lanes write.
    // This is the index in loss.parts of the lane's row, or -1.
    static __device__ __forceinline__ int64_t part_of(const Params &params, const Tile &tile,
                                                      int block) {
        const ef_loss_tiles &loss = params.loss;
        const int row = tile.lane % 4;
        if (row >= 2 || !exists(tile, block, row)) return -1;
        return part_of(loss, tile, tile.row + tile.thread_row(2 * block + row));
    }

    template <typename Value>
    static __device__ __forceinline__ Value own_row(const Tile &tile, const Value (&rows)[2]) {
        const Value first = rows[0], second = rows[1];
        return tile.lane % 2 ? second : first;
    }

    // Writes the score of each target in this tile. `score_of` takes a value to its score.
    template <typename Score>
    __device__ __forceinline__ void pick_targets(const Params &params, const Tile &tile, int block,
                                                 Block &scores, Score score_of) const {
        const unsigned own_column = own_target - params.loss.first_column - tile.column;
        if (!__any_sync(~0u, own_column < Tile::columns && tile.lane % 4 / 2 == block)) return;
        const int offsets[] = {Base::offset_of(params, tile, of_row(own_target, block, 0)),
                               Base::offset_of(params, tile, of_row(own_target, block, 1))};
        float upper = 0, lower = 0;
        for_each(scores, [&](float &score, int row, int column) {
            if (row == 0) upper = column == offsets[0] ? score : upper;
            if (row == 1) lower = column == offsets[1] ? score : lower;
        });
#pragma unroll
        for (int row = 0; row < 2; row++)
            if (unsigned(offsets[row]) < Tile::columns && offsets[row] % 8 < 2 &&
                exists(tile, block, row))
                Base::token_of(params, tile, block, row).target_score =
                    score_of(row ? lower : upper);
    }

    // What entropy, smoothing and argmax need. `columns` is the first offset past the matrix.
    static __device__ __forceinline__ void find_details(const Params &params, const Tile &tile,
                                                        int block, int columns,
                                                        const float (&maxima)[2], Block &scores) {
        const ef_loss_tiles &loss = params.loss;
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
            if (params.logits.vectors[EF_COLUMN_CLASS_WEIGHT].dtype ||
                tile.column + Tile::columns > tile.shape.n)
                for_each(scores, [&](float &score, int row, int column) {
                    const float weight = Base::class_weight(params, tile, column);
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
            for (int &column : best) column += tile.thread_column();
            reduce(best, [](int a, int b) { return min(a, b); });
        }
        const int64_t part = part_of(params, tile, block);
        if (part >= 0)
            loss.details[part] = {own_row(tile, moments), own_row(tile, score_sums),
                                  loss.first_column + tile.column + own_row(tile, best)};
    }

    __device__ __forceinline__ void finish_block(const Params &params, const Tile &tile, int block,
                                                 Block &values) const {
        const ef_loss_tiles &loss = params.loss;
        const int columns = tile.shape.n - tile.column - tile.thread_column();
        if (tile.column + Tile::columns > tile.shape.n)
            for_each(values, [&](float &score, int, int column) {
                score = column < columns ? score : -INFINITY;
            });
        float maxima[] = {-INFINITY, -INFINITY};
        for_each(values,
                 [&](float &score, int row, int) { maxima[row] = fmaxf(maxima[row], score); });
        reduce(maxima, [](float a, float b) { return fmaxf(a, b); });
        if (loss.details) find_details(params, tile, block, columns, maxima, values);
        pick_targets(params, tile, block, values, [](float score) { return score; });

        float shifts[2], factors[2], sums[2] = {};
#pragma unroll
        for (int row = 0; row < 2; row++) {
            shifts[row] = ef_shift_for(maxima[row]);
            const float offset = of_row(own_offset, block, row);
            factors[row] = ef_keeps_offset(maxima[row], offset)
                               ? exponential(maxima[row] - offset)
                               : boost_for(std::is_same_v<Element, __half>);
        }
        const auto scaled_term = [&](float score, int row) {
            const float term = exponential(score - shifts[row]);
            sums[row] += term;
            return term * factors[row];
        };
        if (loss.stores_slope)
            for_each(values, [&](float &value, int row, int) {
                value = scaled_term(value, row) * slope_of_cap(value, loss.inverse_cap);
            });
        else if (std::is_same_v<Element, __nv_bfloat16> && loss.stores_margins)
            for_each(values, [&](float &value, int row, int) {
                value = CapMargin::store(value, loss.outer_scale, scaled_term(value, row));
            });
        else
            for_each(values, [&](float &value, int row, int) { value = scaled_term(value, row); });
        add_up(sums);
        const int64_t part = part_of(params, tile, block);
        if (part >= 0)
            *reinterpret_cast<float2 *>(loss.parts + part) = {own_row(tile, maxima),
                                                              own_row(tile, sums)};
        __syncwarp();
        if (tile.has_y()) Base::template store<Element>(tile, block, values);
    }

    // From y below the cap to exp(score), perhaps times the softcap's slope. `score_sums` is in
    // base 2. Left to itself, ptxas would do every tanh before the first exponential, and spill. So
    // each group of values waits for a zero that is made from the group before the last.
    template <bool StoresSlope>
    static __device__ __forceinline__ void exponentiate_capped(float (&values)[Tile::registers],
                                                               float cap_in_bits, float (&sums)[2],
                                                               float (&score_sums)[2]) {
        constexpr int group = 8;
        const TanhBelowCap first = {StoresSlope ? 1 : cap_in_bits};
        TanhBelowCap tanh_of[] = {first, first};
        float products = 0;
#pragma unroll
        for (int i = 0; i < Tile::registers; i++) {
            const int row = i / 2 % 2, turn = i / group % 2;
            const float capped = tanh_of[turn](values[i]);
            const float term = power_of_two(StoresSlope ? capped * cap_in_bits : capped);
            sums[row] += term;
            if (!StoresSlope) score_sums[row] += capped;
            values[i] = StoresSlope ? term * fmaf(-capped, capped, 1) : term;
            if (StoresSlope && i % 2) products = fmaf(values[i - 1], values[i], products);
            if (i % group == group - 1)
                tanh_of[turn].pole = fmaf(sums[turn] + (StoresSlope ? products : score_sums[turn]),
                                          0, tanh_of[turn].pole);
        }
    }

    // If the scores are bounded and every logit is below the cap, 0 can stand in for the maximum.
    template <bool StoresSlope>
    __device__ __forceinline__ void
    finish_bounded(const Params &params, const Tile &tile,
                   typename Tile::Accumulators &accumulators) const {
        const ef_loss_tiles &loss = params.loss;
        float own_sum, own_score_sum;
#pragma unroll
        for (int block = 0; block < Tile::blocks; block++) {
            Block &values = reinterpret_cast<Block &>(accumulators[block]);
            pick_targets(params, tile, block, values, [&](float y) {
                return rounded_product(TanhBelowCap()(y), loss.outer_scale);
            });
            float sums[2] = {}, score_sums[2] = {};
            exponentiate_capped<StoresSlope>(values[0], loss.outer_scale * log2_e, sums,
                                             score_sums);
            add_up(sums);
            if (!StoresSlope) add_up(score_sums);
            if (block == 0 || tile.lane % 4 >= 2) {
                own_sum = own_row(tile, sums);
                own_score_sum = own_row(tile, score_sums);
            }
            if (tile.has_y()) Base::template store<Element>(tile, block, values);
        }
        const int row = tile.row + tile.thread_row(tile.lane % 4);
        if (row < tile.shape.m) {
            const int64_t part = part_of(loss, tile, row);
            *reinterpret_cast<float2 *>(loss.parts + part) = {0, own_sum};
            if (!StoresSlope && loss.details)
                loss.details[part] = {0, own_score_sum * (1 / log2_e), 0};
        }
        __syncwarp();
    }

    __device__ __forceinline__ void finish(const Params &params, const Tile &tile,
                                           typename Tile::Accumulators &accumulators) const {
        this->form_logits(params.logits, tile, accumulators, params.logits.scale);
        if constexpr (std::is_same_v<Element, __nv_bfloat16>)
            if (params.loss.is_bounded && tile.column + Tile::columns <= tile.shape.n &&
                are_below_cap(reinterpret_cast<float(&)[2 * Tile::registers]>(accumulators))) {
                if (params.loss.stores_slope)
                    finish_bounded<true>(params, tile, accumulators);
                else
                    finish_bounded<false>(params, tile, accumulators);
                return;
            }
        Base::for_blocks(params.loss, accumulators, [&](int block, Block &scores) {
            finish_block(params, tile, block, scores);
        });
    }
};

#endif
