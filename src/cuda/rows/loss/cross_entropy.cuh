// Cross-entropy and its gradient with every option, as an operation of the row engine. The engine
// adds the bias, and math/loss_formula.h has what is done once for each token.
#ifndef EF_CUDA_ROWS_LOSS_CROSS_ENTROPY_CUH
#define EF_CUDA_ROWS_LOSS_CROSS_ENTROPY_CUH

#include "cuda/rows/engine/engine.cuh"
#include "cuda/rows/loss/scores.cuh"

struct CrossEntropy : RowOperation<ef_loss_rows> {
    using Element = ef_real;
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

    // Calls visit(j, value, column) on each score of a fragment that belongs to one of its `Rows`.
    template <int Rows, typename Fragment, typename Visit>
    static __device__ __forceinline__ void for_scores(const Parameters &p, const Fragment &fragment,
                                                      ef_real (&values)[Fragment::size],
                                                      Visit visit) {
        const ef_loss_rule &rule = options(p).tokens.rule;
        const ef_real inner = rule.inner_scale, outer = rule.outer_scale;
        fragment.load(values);
        if (rule.capped) {
#pragma unroll
            for (ef_real &value : values) value = tanh(value * inner);
        }
#pragma unroll
        for (int i = 0; i < Fragment::size; i++) {
            values[i] = rounded_product(values[i], outer);
            if (fragment.columns.has(i)) visit(i % Rows, values[i], fragment.columns.of(i));
        }
    }

    // A target as a column of the tile, or as none of them.
    static __device__ __forceinline__ int in_tile(const Terms &terms) {
        return terms.token.counted && uint64_t(terms.target - tile.column) < INT32_MAX
                   ? terms.target - tile.column
                   : -1;
    }

    // Those of the tile's columns, or null where they play no part.
    static __device__ __forceinline__ const ef_real *class_weights(const Parameters &p,
                                                                   bool wanted) {
        const ef_matrix &weights = options(p).tokens.rule.class_weights;
        if (!wanted || !weights.dtype) return nullptr;
        return reinterpret_cast<const ef_real *>(weights.data) + options(p).first_class +
               tile.column;
    }

    template <typename Slice, int Rows>
    static __device__ __forceinline__ void reduce(const Parameters &p, const Slice &slice,
                                                  const Terms (&terms)[Rows], Sum (&sums)[Rows]) {
        const ef_details details = ef_details_of(&options(p).tokens);
        const ef_real *const weights = class_weights(p, details.score_sum);
        int targets[Rows], best[Rows] = {};
#pragma unroll
        for (int j = 0; j < Rows; j++) targets[j] = in_tile(terms[j]);
        slice.sweep([&](auto fragment) {
            ef_real values[fragment.size], maxima[Rows], shifts[Rows];
            ef_scores found[Rows] = {};
#pragma unroll
            for (int j = 0; j < Rows; j++) maxima[j] = sums[j].scores.maximum;
            for_scores<Rows>(p, fragment, values, [&](int j, ef_real score, int column) {
                if (score > maxima[j]) maxima[j] = score, best[j] = column;
                if (column == targets[j]) sums[j].target = score;
                found[j].score_sum += weights ? score * weights[column] : score;
            });
#pragma unroll
            for (int j = 0; j < Rows; j++) shifts[j] = ef_shift_for(maxima[j]);
#pragma unroll
            for (int i = 0; i < fragment.size; i++) {
                const ef_real below = fragment.columns.has(i) ? values[i] - shifts[i % Rows]
                                                              : -INFINITY,
                              term = exponential(below);
                found[i % Rows].sum += term;
                found[i % Rows].moment += term * fmax(below, EF_NEGLIGIBLE);
            }
#pragma unroll
            for (int j = 0; j < Rows; j++) {
                raise_maximum(sums[j].scores, maxima[j]);
                add_sums(sums[j].scores, found[j]);
            }
        });
#pragma unroll
        for (int j = 0; j < Rows; j++) {
            if (sums[j].scores.maximum > -INFINITY) sums[j].scores.best = tile.column + best[j];
            if (Rows == 1) sums[j] = merge_lanes(p, sums[j], slice.lanes);
        }
    }

    static __device__ __forceinline__ Sum merge(const Parameters &, Sum a, Sum b) {
        return {merge_scores(a.scores, b.scores), a.target + b.target};
    }

    static __device__ __forceinline__ Sum merge_lanes(const Parameters &, Sum own, Lanes lanes) {
        ef_real target[] = {own.target};
        lanes.add(target);
        return {reduce_scores(own.scores, {true, true, true},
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
        const ef_real *const weights = class_weights(p, rule.smoothing > 0),
                             inverse_cap = ef_inverse_cap(&rule);
        int targets[Rows];
#pragma unroll
        for (int j = 0; j < Rows; j++) targets[j] = in_tile(terms[j]);
        slice.sweep([&](auto fragment) {
            ef_real values[fragment.size];
            for_scores<Rows>(p, fragment, values, [&](int j, ef_real &value, int column) {
                const ef_coefficients &own = terms[j].gradient;
                const ef_real below = (value - own.lse) - own.remainder;
                const ef_real entry =
                    ef_gradient_of(&own, below, exponential(below), weights ? weights[column] : 1,
                                   column == targets[j]) *
                    ef_cap_slope(value, inverse_cap);
                if (column == targets[j]) keep_residual(options(p), terms[j].row, entry);
                value = terms[j].token.counted ? entry : 0;
            });
            fragment.store(values);
        });
    }
};

#endif
