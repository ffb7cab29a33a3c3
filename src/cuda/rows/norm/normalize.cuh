// The norm of a row and its gradient, on a walk of the row engine; backend/norm.h has the formulas.
#ifndef EF_CUDA_ROWS_NORM_NORMALIZE_CUH
#define EF_CUDA_ROWS_NORM_NORMALIZE_CUH

#include "backend/norm.h"
#include "cuda/rows/engine/walk.cuh"

// Among the column sums.
enum { dweight_sums, dbias_sums, dx_bias_sums };

// The sum of term(i, j) over a piece.
template <typename Term> __device__ __forceinline__ auto sum_over_piece(Term term) {
    decltype(term(0, 0)) sums[2] = {};
#pragma unroll
    for (int j = 0; j < EF_CHUNK; j++) sums[0] += term(0, j), sums[1] += term(1, j);
    return sums[0] + sums[1];
}

template <typename Visit> __device__ __forceinline__ void for_piece(Visit visit) {
#pragma unroll
    for (int i = 0; i < EF_WALK_PIECE; i++) visit(i / EF_CHUNK, i % EF_CHUNK);
}

template <typename Values>
__device__ __forceinline__ void add_to(Values &values, const Values &more) {
    update(values, more, [](auto a, auto b) { return a + b; });
}

// Unless it `MayCenter`, the rule is neither centered nor has a bias.
template <typename Walk, bool MayCenter = true> struct Normalizer {
    using Real = typename Walk::Real;
    using Values = typename Walk::Values;
    Walk &walk;
    const ef_norm_rule &rule;
    Real mean = 0;

    __device__ __forceinline__ bool centers() const { return MayCenter && rule.centered; }

    __device__ __forceinline__ Values gain() const {
        Values gain = walk.load_vector(rule.weight);
        if (rule.unit_offset || !rule.weight.dtype) update(gain, [](Real w) { return w + 1; });
        return gain;
    }

    // From n to norm(s).
    __device__ __forceinline__ void scale_and_shift(Values &n, const Values &gain) const {
        update(n, gain, [](Real a, Real b) { return a * b; });
        if (MayCenter && rule.bias.dtype) add_to(n, walk.load_vector(rule.bias));
    }

    __device__ __forceinline__ void center(Values &s) const {
        if (!centers()) return;
        update(s, [&](Real value) { return value - mean; });
        walk.clear_missing(s);
    }

    // Gives a `reload` whose s is centered too.
    template <typename Reload>
    __device__ __forceinline__ auto take_out_mean(Values &s, Reload reload) {
        if (centers()) {
            Real sum[] = {0};
            walk.pass(reload,
                      [&] { sum[0] += sum_over_piece([&](int i, int j) { return s.at[i][j]; }); });
            walk.average(sum);
            mean = sum[0];
            center(s);
        }
        return [&s, reload, this] { reload(), center(s); };
    }

    __device__ __forceinline__ Real rate_for(Real variance) const {
        return rsqrt(variance + value_of<Real>(walk.p.epsilon));
    }

    // Calls finish() in each turn, with norm(s) in place of s.
    template <typename Reload, typename Finish>
    __device__ __forceinline__ void forward(Values &s, Reload reload, Finish finish) {
        const auto again = take_out_mean(s, reload);
        Real squares[] = {0};
        walk.pass(again, [&] {
            squares[0] += sum_over_piece([&](int i, int j) { return s.at[i][j] * s.at[i][j]; });
        });
        walk.average(squares);
        const Real rate = rate_for(squares[0]);
        walk.pass(again, [&] {
            update(s, [=](Real value) { return value * rate; });
            scale_and_shift(s, gain());
            finish();
        });
    }

    // Calls finish(rate) in each turn, with the gradient of s in place of e. n is then rate * s.
    template <typename Reload, typename Finish>
    __device__ __forceinline__ void backward(Values &s, Values &e, Values &dweight, Values &dbias,
                                             Reload reload, Finish finish) {
        const auto again = take_out_mean(s, reload);
        Values products; // e s
        const auto turn_e_into_t = [&] {
            for_piece([&](int i, int j) { products.at[i][j] = e.at[i][j] * s.at[i][j]; });
            update(e, gain(), [](Real a, Real b) { return a * b; });
        };
        Real means[3] = {}; // of s^2, s t and t
        walk.pass(again, [&] {
            if (MayCenter && walk.wants_sums(dbias_sums)) add_to(dbias, e);
            walk.keep_sums(dbias_sums, dbias);
            turn_e_into_t();
            means[0] += sum_over_piece([&](int i, int j) { return s.at[i][j] * s.at[i][j]; });
            means[1] += sum_over_piece([&](int i, int j) { return s.at[i][j] * e.at[i][j]; });
            if (centers()) means[2] += sum_over_piece([&](int i, int j) { return e.at[i][j]; });
        });
        if (centers())
            walk.average(means);
        else
            walk.average(reinterpret_cast<Real(&)[2]>(means));
        // A row that does not exist must add no NaN to the sums, though epsilon be 0.
        const Real rate = walk.has_row() ? rate_for(means[0]) : 0, slope = means[1] * rate * rate;
        walk.pass([&] { again(), turn_e_into_t(); },
                  [&] {
                      update(dweight, products,
                             [=](Real sum, Real product) { return fma(product, rate, sum); });
                      walk.keep_sums(dweight_sums, dweight);
                      update(e, s, [&](Real t, Real value) {
                          return (fma(value, -slope, t) - (MayCenter ? means[2] : 0)) * rate;
                      });
                      finish(rate);
                  });
    }
};

#endif
