// The forward of the loss: each tile's ef_scores, the target's score, and perhaps the exponentials.
#include "cuda/gemm/sm90/loss.cuh"
#include "cuda/gemm/sm90/loss_offset.cuh"

template <typename Tile, typename Element> struct Epilogue : LossEpilogue<Tile> {
    using Base = LossEpilogue<Tile>;
    using Block = typename Base::Block;

    // Of the four lanes that hold four rows, each loads these for one.
    int own_target;
    float own_offset;

    __device__ __forceinline__ void prepare(const ef_hopper_parameters &parameters,
                                            const Site &site) {
        Base::prepare(parameters, site);
        const ef_hopper_token &token = Base::token_of(parameters, site, 0, site.lane % 4);
        own_target = token.target;
        own_offset = token.lse;
    }

    template <typename Value>
    static __device__ __forceinline__ Value of_row(Value own, int block, int row) {
        return __shfl_sync(~0u, own, 2 * block + row, 4);
    }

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

    static __device__ __forceinline__ int64_t part_of(const ef_hopper_loss &loss, const Site &site,
                                                      int row) {
        return int64_t(row) * loss.tiles +
               (unsigned(loss.first_column) / Tile::columns + site.column_tile);
    }

    // Of the four lanes that hold two rows, the first speaks for one and the second for the other.
    // This is the index of that row's part, or -1.
    static __device__ __forceinline__ int64_t part_of(const ef_hopper_parameters &parameters,
                                                      const Site &site, int block) {
        const ef_hopper_loss &loss = parameters.loss;
        const int row = site.lane % 4;
        if (row >= 2 || !exists(parameters, site, block, row)) return -1;
        return part_of(loss, site, site.row + site.thread_row(2 * block + row));
    }

    template <typename Value>
    static __device__ __forceinline__ Value spoken(const Site &site, const Value (&rows)[2]) {
        const Value first = rows[0], second = rows[1];
        return site.lane % 2 ? second : first;
    }

    // `score_of` takes a value to its score.
    template <typename Score>
    __device__ __forceinline__ void pick_targets(const ef_hopper_parameters &parameters,
                                                 const Site &site, int block, Block &scores,
                                                 Score score_of) const {
        const unsigned own_column = own_target - parameters.loss.first_column - site.column;
        if (!__any_sync(~0u, own_column < Tile::columns && site.lane % 4 / 2 == block)) return;
        const int offsets[] = {Base::offset_of(parameters, site, of_row(own_target, block, 0)),
                               Base::offset_of(parameters, site, of_row(own_target, block, 1))};
        float upper = 0, lower = 0;
        for_each(scores, [&](float &score, int row, int column) {
            if (row == 0) upper = column == offsets[0] ? score : upper;
            if (row == 1) lower = column == offsets[1] ? score : lower;
        });
#pragma unroll
        for (int row = 0; row < 2; row++)
            if (unsigned(offsets[row]) < Tile::columns && offsets[row] % 8 < 2 &&
                exists(parameters, site, block, row))
                Base::token_of(parameters, site, block, row).target_score =
                    score_of(row ? lower : upper);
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

    __device__ __forceinline__ void finish_block(const ef_hopper_parameters &parameters,
                                                 const Site &site, int block, Block &values) const {
        const ef_hopper_loss &loss = parameters.loss;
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
        pick_targets(parameters, site, block, values, [](float score) { return score; });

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
                value = scaled_term(value, row) * Base::slope_at(loss, value);
            });
        else if (std::is_same_v<Element, __nv_bfloat16> && loss.stores_margins)
            for_each(values, [&](float &value, int row, int) {
                value = CapMargin::store(value, loss.outer_scale, scaled_term(value, row));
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

    // From y below the cap to exp(score), perhaps times the slope. The sums of the scores are in
    // base
    // 2. Left to itself, ptxas would do every tanh before the first exponential, and spill. So each
    // group of values waits for a zero that is made from the group before the last.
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
    finish_bounded(const ef_hopper_parameters &parameters, const Site &site,
                   typename Tile::Accumulators &accumulators) const {
        const ef_hopper_loss &loss = parameters.loss;
        float own_sum, own_score_sum;
#pragma unroll
        for (int block = 0; block < Tile::blocks; block++) {
            Block &values = reinterpret_cast<Block &>(accumulators[block]);
            pick_targets(parameters, site, block, values, [&](float y) {
                return rounded_product(TanhBelowCap()(y), loss.outer_scale);
            });
            float sums[2] = {}, score_sums[2] = {};
            exponentiate_capped<StoresSlope>(values[0], loss.outer_scale * log2_e, sums,
                                             score_sums);
            add_up(sums);
            if (!StoresSlope) add_up(score_sums);
            if (block == 0 || site.lane % 4 >= 2) {
                own_sum = spoken(site, sums);
                own_score_sum = spoken(site, score_sums);
            }
            if (parameters.epilogue.y.dtype)
                Base::template store<Element>(parameters, site, block, values);
        }
        const int row = site.row + site.thread_row(site.lane % 4);
        if (row < parameters.rows) {
            const int64_t part = part_of(loss, site, row);
            *reinterpret_cast<float2 *>(loss.parts + part) = {0, own_sum};
            if (!StoresSlope && loss.details)
                loss.details[part] = {0, own_score_sum * (1 / log2_e), 0};
        }
        __syncwarp();
    }

    __device__ __forceinline__ void finish(const ef_hopper_parameters &parameters, const Site &site,
                                           typename Tile::Accumulators &accumulators) const {
        this->form_logits(parameters, site, accumulators, parameters.scale);
        if constexpr (std::is_same_v<Element, __nv_bfloat16>)
            if (parameters.loss.is_bounded && site.column + Tile::columns <= parameters.columns &&
                are_below_cap(reinterpret_cast<float(&)[2 * Tile::registers]>(accumulators))) {
                if (parameters.loss.stores_slope)
                    finish_bounded<true>(parameters, site, accumulators);
                else
                    finish_bounded<false>(parameters, site, accumulators);
                return;
            }
        Base::for_blocks(parameters.loss, accumulators, [&](int block, Block &scores) {
            finish_block(parameters, site, block, scores);
        });
    }
};

EF_HOPPER_LOSS_TILES(EF_HOPPER_KERNEL_PAIR)
