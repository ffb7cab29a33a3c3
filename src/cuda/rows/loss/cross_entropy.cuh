// Cross-entropy and its gradient with every option, as an operation of the row engine. The engine
// adds the bias, and math/loss_formula.h has what is done once for each token.
#ifndef EF_CUDA_ROWS_LOSS_CROSS_ENTROPY_CUH
#define EF_CUDA_ROWS_LOSS_CROSS_ENTROPY_CUH

#include "cuda/rows/engine/engine.cuh"
#include "cuda/rows/loss/scores.cuh"

template <typename TileElement> struct CrossEntropy : RowOperation<ef_loss_rows> {
    using Element = TileElement;
    static constexpr int inputs = 1;
    static constexpr bool holds_in_tiles = false;

    struct Sum {
        ef_scores scores = no_scores();
        ef_real target = 0; // its score, if this part of the row has it
    };

    struct Terms {
        ef_token token;
        int64_t row, target;
        ef_coefficients gradient;
        bool leads; // this block writes the token's outputs
    };
    static_assert(sizeof(Sum) <= EF_LOSS_SUM_REALS * sizeof(ef_real) &&
                  sizeof(Terms) <= EF_LOSS_TERMS_REALS * sizeof(ef_real));

    static __device__ __forceinline__ Terms prepare(const Parameters &p, Row row) {
        const ef_loss_rows &rows = options(p);
        Terms terms = {};
        terms.row = row.index(), terms.leads = tile.part == 0;
        terms.token = ef_token_of_row(&rows, row.batch(), terms.row);
        terms.target = ef_target_column(&rows, &terms.token);
        if (terms.leads) check_label(rows.tokens.rule, terms.token);
        const ef_normalizer given = ef_begin_token(&rows, &terms.token, terms.leads);
        if (rows.lse_is_given)
            terms.gradient = ef_start_gradient(&rows, terms.row, &terms.token, given, terms.leads);
        return terms;
    }

    template <typename Fragment>
    static __device__ __forceinline__ void
    load_scores(const Parameters &p, const Fragment &fragment, ef_real (&scores)[Fragment::size]) {
        const ef_loss_rule &rule = options(p).tokens.rule;
        const ef_real inner = rule.inner_scale, outer = rule.outer_scale;
        fragment.load(scores);
#pragma unroll
        for (int i = 0; rule.capped && i < Fragment::size; i++) scores[i] = tanh(scores[i] * inner);
#pragma unroll
        for (ef_real &score : scores) score = rounded_product(score, outer);
    }

    // The class weights if they are `wanted`, and otherwise 1. Along a row, single loads of a warp
    // would touch many lines each.
    template <int Width, int Rows, int Size>
    static __device__ __forceinline__ void load_weights(const Parameters &p,
                                                        const Columns<Width, Rows> &columns,
                                                        bool wanted, ef_real (&weights)[Size]) {
        const ef_matrix &all = options(p).tokens.rule.class_weights;
#pragma unroll
        for (ef_real &weight : weights) weight = 1;
        if (!wanted || !all.dtype) return;
        const ef_real *const first = kept(reinterpret_cast<const ef_real *>(all.data) +
                                          options(p).first_class + tile.column);
        if (Rows == 1 && Width > 1 && columns.has_all(Size) &&
            uintptr_t(first + columns.of(0)) % 16 == 0) {
#pragma unroll
            for (int i = 0; i < Size; i += Width)
                reinterpret_cast<Packed<ef_real, Width> &>(weights[i]) =
                    reinterpret_cast<const Packed<ef_real, Width> &>(first[columns.of(i)]);
            return;
        }
#pragma unroll
        for (int i = 0; i < Size; i++)
            if (columns.has(i)) weights[i] = first[columns.of(i)];
    }

    // A target as a column of the tile, or as none of them.
    static __device__ __forceinline__ int in_tile(const Parameters &p, const Terms &terms) {
        const int length = p.layout.across ? tile.lines : tile.length;
        return terms.token.counted && uint64_t(terms.target - tile.column) < length
                   ? terms.target - tile.column
                   : INT32_MIN;
    }

    template <int Rows, typename Fragment>
    static __device__ __forceinline__ void absorb(const Parameters &p, const Fragment &fragment,
                                                  const int (&targets)[Rows], Sum (&sums)[Rows]) {
        const ef_details details = ef_details_of(&options(p).tokens);
        ef_real values[Fragment::size], weights[Fragment::size];
        load_weights(p, fragment.columns, details.score_sum, weights);
        load_scores(p, fragment, values);
        const auto pad = [&](ef_real padding) {
            if (fragment.columns.has_all(Fragment::size)) return;
#pragma unroll
            for (int i = 0; i < Fragment::size; i++)
                if (!fragment.columns.has(i)) values[i] = padding;
        };
        ef_real score_sums[Rows] = {};
        if (details.score_sum) {
            pad(0);
#pragma unroll
            for (int i = 0; i < Fragment::size; i++) score_sums[i % Rows] += values[i] * weights[i];
        }
        pad(-INFINITY);
#pragma unroll
        for (int j = 0; j < Rows; j++) {
            // Calls visit(score, its index) on those of row j.
            const auto for_row = [&](auto visit) {
#pragma unroll
                for (int i = j; i < Fragment::size; i += Rows) visit(values[i], i);
            };
            ef_scores &scores = sums[j].scores, found = {scores.maximum, 0, 0, score_sums[j]};
            for_row([&](ef_real score, int i) {
                found.maximum = fmax(found.maximum, score);
                if (fragment.columns.of(i) == targets[j]) sums[j].target = score;
            });
            if (details.best && found.maximum > scores.maximum) {
                int best = INT32_MAX;
                for_row([&](ef_real score, int i) {
                    if (score == found.maximum) best = min(best, fragment.columns.of(i));
                });
                scores.best = tile.column + best;
            }
            const ef_real shift = ef_shift_for(found.maximum);
            for_row([&](ef_real score, int) { found.sum += exponential(score - shift); });
            if (details.moment)
                for_row([&](ef_real score, int) {
                    found.moment += exponential(score - shift) * fmax(score - shift, EF_NEGLIGIBLE);
                });
            raise_maximum(scores, found.maximum);
            add_sums(scores, found);
        }
    }

    template <typename Slice, int Rows>
    static __device__ __forceinline__ void reduce(const Parameters &p, const Slice &slice,
                                                  const Terms (&terms)[Rows], Sum (&sums)[Rows]) {
        int targets[Rows];
#pragma unroll
        for (int j = 0; j < Rows; j++) targets[j] = in_tile(p, terms[j]);
        slice.sweep([&](auto fragment) { absorb(p, fragment, targets, sums); });
        if (Rows == 1) sums[0] = merge_lanes(p, sums[0], slice.lanes);
    }

    static __device__ __forceinline__ Sum merge(const Parameters &, Sum a, Sum b) {
        return {merge_scores(a.scores, b.scores), a.target + b.target};
    }

    static __device__ __forceinline__ Sum merge_lanes(const Parameters &p, Sum own, Lanes lanes) {
        ef_real target[] = {own.target};
        lanes.add(target);
        return {reduce_scores(own.scores, ef_details_of(&options(p).tokens),
                              [&](auto value, auto, auto combine) {
                                  decltype(value) values[] = {value};
                                  lanes.reduce(values, combine);
                                  return values[0];
                              }),
                target[0]};
    }

    static __device__ __forceinline__ void finalize(const Parameters &p, const Sum &sum,
                                                    Terms &terms) {
        const ef_loss_rows &rows = options(p);
        const ef_normalizer normalizer = ef_normalizer_of(&sum.scores);
        if (terms.leads && terms.token.counted)
            ef_write_outputs(&rows, &terms.token, &sum.scores, normalizer, sum.target);
        if (!rows.dlogits.dtype) return;
        terms.gradient = ef_start_gradient(&rows, terms.row, &terms.token, normalizer, terms.leads);
        make_target_exact(rows, terms.row, terms.token, sum.target, terms.leads, terms.gradient);
    }

    template <typename Slice, int Rows>
    static __device__ __forceinline__ void apply(const Parameters &p, const Slice &slice,
                                                 const Terms (&terms)[Rows]) {
        const ef_loss_rule &rule = options(p).tokens.rule;
        const ef_real inverse_cap = ef_inverse_cap(&rule);
        int targets[Rows];
#pragma unroll
        for (int j = 0; j < Rows; j++) targets[j] = in_tile(p, terms[j]);
        slice.sweep([&](auto fragment) {
            ef_real values[fragment.size], weights[fragment.size], entries[Rows] = {};
            load_weights(p, fragment.columns, rule.smoothing > 0, weights);
            load_scores(p, fragment, values);
#pragma unroll
            for (int i = 0; i < fragment.size; i++) {
                const ef_coefficients &own = terms[i % Rows].gradient;
                const bool is_target = fragment.columns.of(i) == targets[i % Rows];
                const ef_real below = (values[i] - own.lse) - own.remainder;
                const ef_real entry =
                    ef_gradient_of(&own, below, exponential(below), weights[i], is_target) *
                    ef_cap_slope(values[i], inverse_cap);
                values[i] = terms[i % Rows].token.counted ? entry : 0;
                if (is_target) entries[i % Rows] = entry;
            }
            fragment.store(values);
#pragma unroll
            for (int j = 0; j < Rows; j++)
                if (entries[j] != 0) keep_residual(options(p), terms[j].row, entries[j]);
        });
    }
};

#endif
