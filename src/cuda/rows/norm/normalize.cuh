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

// What a kernel is built for. An RMSNorm has no bias.
enum Centering { rms_norm, layer_norm, either_norm };

template <typename Walk, Centering Kind> struct Normalizer {
    using Real = typename Walk::Real;
    using Values = typename Walk::Values;
    Walk &walk;
    const ef_norm_rule &rule;
    Values kept_gain;
    Real mean = 0;

    __device__ __forceinline__ Normalizer(Walk &walk, const ef_norm_rule &rule)
        : walk(walk), rule(rule) {}

    __device__ __forceinline__ bool centers() const {
        return Kind == either_norm ? rule.centered : Kind == layer_norm;
    }

    __device__ __forceinline__ Values load_gain() const {
        Values gain = walk.load_vector(rule.weight);
        if (rule.unit_offset || !rule.weight.dtype) update(gain, [](Real w) { return w + 1; });
        return gain;
    }

    // A persistent typed kernel has the registers to keep the gain. It must say so first.
    bool keeps_gain = false;
    __device__ __forceinline__ void keep_gain() {
        if (Walk::Access::is_typed) kept_gain = load_gain(), keeps_gain = true;
    }
    __device__ __forceinline__ Values gain() const { return keeps_gain ? kept_gain : load_gain(); }

    // From n to norm(s).
    __device__ __forceinline__ void scale_and_shift(Values &n) const {
        update(n, gain(), [](Real a, Real b) { return a * b; });
        if (Kind == layer_norm || (Kind == either_norm && rule.bias.dtype))
            add_to(n, walk.load_vector(rule.bias));
    }

    __device__ __forceinline__ void center(Values &s) const {
        if (centers()) walk.subtract(s, mean);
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
            scale_and_shift(s);
            finish();
        });
    }

    // Calls finish() in each turn, with n in place of s and the gradient of s in place of e.
    template <typename Reload, typename Finish>
    __device__ __forceinline__ void backward(Values &s, Values &e, Values &dweight, Values &dbias,
                                             Reload reload, Finish finish) {
        const auto again = take_out_mean(s, reload);
        // It is rounded alike both times, so that its mean cancels it in a row of one column.
        const auto t_of = [&] {
            Values t = gain();
            update(t, e, [](Real a, Real b) { return rounded_product(a, b); });
            return t;
        };
        Real means[3] = {}; // of s^2, s t and t
        walk.pass(again, [&] {
            if (Kind != rms_norm) add_to(dbias, e);
            walk.keep_sums(dbias_sums, dbias);
            const Values t = t_of();
            means[0] += sum_over_piece([&](int i, int j) { return s.at[i][j] * s.at[i][j]; });
            means[1] += sum_over_piece([&](int i, int j) { return s.at[i][j] * t.at[i][j]; });
            if (centers()) means[2] += sum_over_piece([&](int i, int j) { return t.at[i][j]; });
        });
        if (centers())
            walk.average(means);
        else
            walk.average(reinterpret_cast<Real(&)[2]>(means));
        // A row that does not exist must add no NaN to the sums, though epsilon be 0.
        const Real rate = walk.has_row() ? rate_for(means[0]) : 0, slope = means[1] * rate;
        walk.pass(again, [&] {
            const Values t = t_of();
            for_piece([&](int i, int j) {
                const Real n = s.at[i][j] *= rate;
                dweight.at[i][j] = fma(e.at[i][j], n, dweight.at[i][j]);
                e.at[i][j] =
                    fma(n, -slope, Kind == rms_norm ? t.at[i][j] : t.at[i][j] - means[2]) * rate;
            });
            walk.keep_sums(dweight_sums, dweight);
            finish();
        });
    }
};

#endif
