// Softmax, log-softmax and log-sum-exp; backend/softmax.h has the formulas.
#include "cuda/common/statistics.cuh"
#include "cuda/rows/engine/engine.cuh"
#include "cuda/rows/softmax/options.h"

// exp(scale * difference) is exp_at_rate(difference, rate_for(scale)).
__device__ __forceinline__ float rate_for(float scale) { return scale * log2_e; }
__device__ __forceinline__ double rate_for(double scale) { return scale; }
__device__ __forceinline__ float exp_at_rate(float x, float rate) { return power_of_two(x * rate); }
__device__ __forceinline__ double exp_at_rate(double x, double rate) {
    return exponential(x * rate);
}

// The late scale multiplies differences from the maximum, so maxima stay in the units of x.
template <typename TileElement> struct Softmax : RowOperation<ef_softmax_options> {
    using Element = TileElement;
    using Real = RealOf<Element>;
    using Sum = Summary<Real>;
    static constexpr int inputs = 1, resident_blocks = 6;
    static constexpr bool prepares_to_reduce = false;

    // y = exp(scale * (x - shift)) * norm, or with `log` or a given lse, scale * (x - shift) + norm
    // is the logarithm of the probability. That is -inf whatever x is if the shift is infinite.
    struct Terms {
        Real shift, norm;
    };

    // The x that counts for nothing.
    static __device__ __forceinline__ Real padding(const Parameters &) { return -INFINITY; }

    template <typename Row>
    static __device__ __forceinline__ Terms prepare(const Parameters &p, Row row) {
        const Real lse = *row.template in<Real>(p, EF_SOFTMAX_LSE);
        if (isinf(lse) || !has(p, EF_SOFTMAX_LSE_REMAINDER)) return {lse, 0};
        return {lse, -*row.template in<Real>(p, EF_SOFTMAX_LSE_REMAINDER)};
    }

    template <typename Slice, int Rows>
    static __device__ __forceinline__ void reduce(const Parameters &p, const Slice &slice,
                                                  const Terms (&)[Rows], Sum (&found)[Rows]) {
        slice.pad(-INFINITY);
        auto greatest = Vector<Element, Slice::width>::repeating(-INFINITY);
        slice.sweep([&](auto fragment) {
#pragma unroll
            for (int k = 0; k < fragment.items; k++)
                greatest = maximum_or_nan(greatest, fragment.item(k));
        });
        Real maxima[Rows], bases[Rows], sums[Rows] = {};
#pragma unroll
        for (int j = 0; j < Slice::width; j++)
            maxima[j % Rows] =
                j < Rows ? greatest[j] : maximum_or_nan(maxima[j % Rows], greatest[j]);
        slice.lanes.maximize(maxima);
#pragma unroll
        for (int j = 0; j < Rows; j++) bases[j] = base_of(maxima[j]);

        const Real rate = rate_for(value_of<Real>(options(p).late_scale));
        slice.sweep([&](auto fragment) {
            Real values[fragment.size];
            fragment.load(values);
#pragma unroll
            for (int i = 0; i < fragment.size; i++)
                values[i] = exp_at_rate(values[i] - bases[i % Rows], rate);
            add_up(values, sums);
        });
        slice.lanes.add(sums);
#pragma unroll
        for (int j = 0; j < Rows; j++) found[j] = {maxima[j], sums[j]};
    }

    static __device__ __forceinline__ Sum merge(const Parameters &p, Sum a, Sum b) {
        return ::merge(a, b, value_of<Real>(options(p).late_scale));
    }

    template <typename Lanes>
    static __device__ __forceinline__ Sum merge_lanes(const Parameters &p, Sum own, Lanes lanes) {
        Real maximum[] = {own.maximum};
        lanes.maximize(maximum);
        Real sum[] = {own.sum * exponential((own.maximum - base_of(maximum[0])) *
                                            value_of<Real>(options(p).late_scale))};
        lanes.add(sum);
        return {maximum[0], sum[0]};
    }

    static __device__ __forceinline__ void finalize(const Parameters &p, Sum sum, Terms &terms) {
        const Real peak = sum.maximum * value_of<Real>(options(p).late_scale);
        terms = {sum.maximum, options(p).log ? -log(sum.sum) : reciprocal(sum.sum)};
        if (isfinite(peak)) return;
        const bool zeros = peak == -INFINITY && options(p).zero_masked_rows;
        terms = {base_of(sum.maximum), !zeros ? NAN : options(p).log ? -INFINITY : 0};
        if (!zeros) terms.shift = NAN;
    }

    template <typename Row>
    static __device__ __forceinline__ void record(const Parameters &p, Sum sum, Row row) {
        write_lse({rounded_product(sum.maximum, value_of<Real>(options(p).late_scale)), sum.sum},
                  row.template in<Real>(p, EF_SOFTMAX_LSE),
                  has(p, EF_SOFTMAX_LSE_REMAINDER)
                      ? row.template in<Real>(p, EF_SOFTMAX_LSE_REMAINDER)
                      : nullptr);
    }

    template <typename Slice, int Rows>
    static __device__ __forceinline__ void apply(const Parameters &p, const Slice &slice,
                                                 Terms (&terms)[Rows]) {
        const Real scale = value_of<Real>(options(p).late_scale), rate = rate_for(scale);
        const auto replace = [&](auto function) {
            slice.sweep([&](auto fragment) {
                Real values[fragment.size];
                fragment.load(values);
#pragma unroll
                for (int i = 0; i < fragment.size; i++)
                    values[i] = function(values[i], terms[i % Rows]);
                fragment.store(values);
            });
        };
        if constexpr (sizeof(Element) == 2) {
            // Adding log2(norm) saves an instruction, and errs far less than the result is rounded.
            if (!options(p).log && !options(p).lse_is_given) {
#pragma unroll
                for (Terms &row : terms) row.norm = __log2f(row.norm);
                return replace([=](Real x, Terms row) {
                    return power_of_two(fmaf(x - row.shift, rate, row.norm));
                });
            }
        } else if (!options(p).log && !options(p).lse_is_given) {
            return replace([=](Real x, Terms row) {
                return multiply_add_flushing(exp_at_rate(x - row.shift, rate), row.norm, Real(0));
            });
        }
        replace([=, log = options(p).log](Real x, Terms row) {
            const Real logarithm = fma(subtract_lse(x, row.shift), scale, row.norm);
            return log ? logarithm : exponential(logarithm);
        });
    }

    template <typename Slice, typename SliceFragment>
    static __device__ __forceinline__ Sum finish(const Parameters &p, const Slice &slice,
                                                 const SliceFragment &fragment, Terms terms) {
        slice.pad(-INFINITY);
        Real values[SliceFragment::size], maximum[1], sum[1] = {};
        fragment.load(values, -INFINITY);
        maximum[0] = values[0];
#pragma unroll
        for (int i = 1; i < SliceFragment::size; i++)
            maximum[0] = maximum_or_nan(maximum[0], values[i]);
        slice.lanes.maximize(maximum);

        const Real base = base_of(maximum[0]), scale = value_of<Real>(options(p).late_scale),
                   rate = rate_for(scale);
#pragma unroll
        for (int i = 0; i < SliceFragment::size; i++) {
            const Real below = values[i] - base, term = exp_at_rate(below, rate);
            sum[0] = i == 0 ? term : sum[0] + term;
            values[i] = options(p).log ? below : term;
        }
        slice.lanes.add(sum);

        finalize(p, {maximum[0], sum[0]}, terms);
        const Real factor = options(p).log ? scale : terms.norm,
                   offset = options(p).log ? terms.norm : 0;
#pragma unroll
        for (int i = 0; i < SliceFragment::size; i++)
            values[i] = multiply_add_flushing(values[i], factor, offset);
        fragment.store(values);
        return {maximum[0], sum[0]};
    }
};

ROW_KERNELS(ef_softmax, Softmax)
ROW_LONG_KERNELS(ef_softmax, Softmax)
