// Softmax, log-softmax and log-sum-exp; backend/problem.h has the formulas.
#include "cuda/common/statistics.cuh"
#include "cuda/rows/softmax/across.cuh"
#include "cuda/rows/softmax/along.cuh"
#include "cuda/rows/softmax/block.cuh"
#include "cuda/rows/softmax/mixed.cuh"
#include "cuda/rows/softmax/staged.cuh"

// exp(scale * difference) is exp_at_rate(difference, rate_for(scale)).
__device__ __forceinline__ float rate_for(float scale) { return scale * log2_e; }
__device__ __forceinline__ double rate_for(double scale) { return scale; }
__device__ __forceinline__ float exp_at_rate(float x, float rate) { return power_of_two(x * rate); }
__device__ __forceinline__ double exp_at_rate(double x, double rate) {
    return exponential(x * rate);
}

// The late scale multiplies differences from the maximum, so maxima stay in the units of x.
template <typename TileElement> struct Softmax {
    using Element = TileElement;
    using Real = RealOf<Element>;
    using Sum = Summary<Real>;
    static constexpr int inputs = 1;

    // y = exp(scale * (x - shift)) * norm, or with `log` or a given lse, scale * (x - shift) + norm
    // is the logarithm of the probability. That is -inf whatever x is if the shift is infinite.
    struct Terms {
        Real shift, norm;
    };

    // The x that counts for nothing.
    static __device__ __forceinline__ Real nothing(const Parameters &) { return -INFINITY; }

    template <typename Row>
    static __device__ __forceinline__ Terms prepare(const Parameters &p, Row row) {
        const Real lse = *row.template in<Real>(p, EF_SOFTMAX_LSE);
        if (isinf(lse) || !has(p, EF_SOFTMAX_LSE_REMAINDER)) return {lse, 0};
        return {lse, -*row.template in<Real>(p, EF_SOFTMAX_LSE_REMAINDER)};
    }

    template <typename Share, int Rows>
    static __device__ __forceinline__ void summarize(const Parameters &p, const Share &share,
                                                     const Terms (&)[Rows], Sum (&found)[Rows]) {
        share.pad(-INFINITY);
        auto greatest = Vector<Element, Share::width>::repeating(-INFINITY);
        share.sweep([&](auto handful) {
#pragma unroll
            for (int k = 0; k < handful.items; k++)
                greatest = maximum_or_nan(greatest, handful.item(k));
        });
        Real maxima[Rows], bases[Rows], sums[Rows] = {};
#pragma unroll
        for (int j = 0; j < Share::width; j++)
            maxima[j % Rows] =
                j < Rows ? greatest[j] : maximum_or_nan(maxima[j % Rows], greatest[j]);
        share.lanes.maximize(maxima);
#pragma unroll
        for (int j = 0; j < Rows; j++) bases[j] = base_of(maxima[j]);

        const Real rate = rate_for(value_of<Real>(p.late_scale));
        share.sweep([&](auto handful) {
            Real values[handful.size];
            handful.load(values);
#pragma unroll
            for (int i = 0; i < handful.size; i++)
                values[i] = exp_at_rate(values[i] - bases[i % Rows], rate);
            add_up(values, sums);
        });
        share.lanes.add(sums);
#pragma unroll
        for (int j = 0; j < Rows; j++) found[j] = {maxima[j], sums[j]};
    }

    static __device__ __forceinline__ Sum merge(const Parameters &p, Sum a, Sum b) {
        return ::merge(a, b, value_of<Real>(p.late_scale));
    }

    template <typename Lanes>
    static __device__ __forceinline__ Sum merge_lanes(const Parameters &p, Sum own, Lanes lanes) {
        Real maximum[] = {own.maximum};
        lanes.maximize(maximum);
        Real sum[] = {own.sum * exponential((own.maximum - base_of(maximum[0])) *
                                            value_of<Real>(p.late_scale))};
        lanes.add(sum);
        return {maximum[0], sum[0]};
    }

    static __device__ __forceinline__ void settle(const Parameters &p, Sum sum, Terms &terms) {
        const Real peak = sum.maximum * value_of<Real>(p.late_scale);
        terms = {sum.maximum, p.log ? -log(sum.sum) : reciprocal(sum.sum)};
        if (isfinite(peak)) return;
        const bool zeros = peak == -INFINITY && p.zero_masked_rows;
        terms = {base_of(sum.maximum), !zeros ? NAN : p.log ? -INFINITY : 0};
        if (!zeros) terms.shift = NAN;
    }

    template <typename Row>
    static __device__ __forceinline__ void record(const Parameters &p, Sum sum, Row row) {
        write_lse({rounded_product(sum.maximum, value_of<Real>(p.late_scale)), sum.sum},
                  row.template in<Real>(p, EF_SOFTMAX_LSE),
                  has(p, EF_SOFTMAX_LSE_REMAINDER)
                      ? row.template in<Real>(p, EF_SOFTMAX_LSE_REMAINDER)
                      : nullptr);
    }

    template <typename Share, int Rows>
    static __device__ __forceinline__ void apply(const Parameters &p, const Share &share,
                                                 Terms (&terms)[Rows]) {
        const Real scale = value_of<Real>(p.late_scale), rate = rate_for(scale);
        const auto replace = [&](auto function) {
            share.sweep([&](auto handful) {
                Real values[handful.size];
                handful.load(values);
#pragma unroll
                for (int i = 0; i < handful.size; i++)
                    values[i] = function(values[i], terms[i % Rows]);
                handful.store(values);
            });
        };
        if constexpr (sizeof(Element) == 2) {
            // Adding log2(norm) saves an instruction, and errs far less than the result is rounded.
            if (!p.log && !p.lse_is_given) {
#pragma unroll
                for (Terms &row : terms) row.norm = __log2f(row.norm);
                return replace([=](Real x, Terms row) {
                    return power_of_two(fmaf(x - row.shift, rate, row.norm));
                });
            }
        } else if (!p.log && !p.lse_is_given) {
            return replace([=](Real x, Terms row) {
                return multiply_add_flushing(exp_at_rate(x - row.shift, rate), row.norm, Real(0));
            });
        }
        replace([=, log = p.log](Real x, Terms row) {
            const Real logarithm = fma(subtract_lse(x, row.shift), scale, row.norm);
            return log ? logarithm : exponential(logarithm);
        });
    }

    template <typename Share, typename Handful>
    static __device__ __forceinline__ Sum finish(const Parameters &p, const Share &share,
                                                 const Handful &handful, Terms terms) {
        share.pad(-INFINITY);
        Real values[Handful::size], maximum[1], sum[1] = {};
        handful.load(values, -INFINITY);
        maximum[0] = values[0];
#pragma unroll
        for (int i = 1; i < Handful::size; i++) maximum[0] = maximum_or_nan(maximum[0], values[i]);
        share.lanes.maximize(maximum);

        const Real base = base_of(maximum[0]), scale = value_of<Real>(p.late_scale),
                   rate = rate_for(scale);
#pragma unroll
        for (int i = 0; i < Handful::size; i++) {
            const Real below = values[i] - base, term = exp_at_rate(below, rate);
            sum[0] = i == 0 ? term : sum[0] + term;
            values[i] = p.log ? below : term;
        }
        share.lanes.add(sum);

        settle(p, {maximum[0], sum[0]}, terms);
        const Real factor = p.log ? scale : terms.norm, offset = p.log ? terms.norm : 0;
#pragma unroll
        for (int i = 0; i < Handful::size; i++)
            values[i] = multiply_add_flushing(values[i], factor, offset);
        handful.store(values);
        return {maximum[0], sum[0]};
    }
};

SOFTMAX_KERNEL(ef_softmax_bf16, Softmax, __nv_bfloat16)
SOFTMAX_KERNEL(ef_softmax_f16, Softmax, __half)
SOFTMAX_KERNEL(ef_softmax_f32, Softmax, float)
SOFTMAX_KERNEL(ef_softmax_f64, Softmax, double)

SHORT_SHARES_KERNEL(ef_softmax_rows_bf16, Softmax, __nv_bfloat16, 6)
SHORT_SHARES_KERNEL(ef_softmax_rows_f16, Softmax, __half, 6)
SHORT_SHARES_KERNEL(ef_softmax_rows_f32, Softmax, float, 6)
LONG_SHARES_KERNEL(ef_softmax_rows_long_bf16, Softmax, __nv_bfloat16)
LONG_SHARES_KERNEL(ef_softmax_rows_long_f16, Softmax, __half)
LONG_SHARES_KERNEL(ef_softmax_rows_long_f32, Softmax, float)
ANY_ROWS_KERNEL(ef_softmax_rows_any, Softmax)

STAGED_KERNEL(ef_softmax_staged_bf16, Softmax, __nv_bfloat16)
STAGED_KERNEL(ef_softmax_staged_f16, Softmax, __half)
STAGED_KERNEL(ef_softmax_staged_f32, Softmax, float)

ALONG_KERNEL(ef_softmax_along_bf16, Softmax, __nv_bfloat16)
ALONG_KERNEL(ef_softmax_along_f16, Softmax, __half)
ALONG_KERNEL(ef_softmax_along_f32, Softmax, float)

ACROSS_KERNEL(ef_softmax_across_bf16, Softmax, __nv_bfloat16)
ACROSS_KERNEL(ef_softmax_across_f16, Softmax, __half)
ACROSS_KERNEL(ef_softmax_across_f32, Softmax, float)

MIXED_KERNEL(ef_softmax_mixed, Softmax, false)
MIXED_KERNEL(ef_softmax_mixed_short, Softmax, true)

MERGE_KERNEL(ef_softmax_merge, Softmax)
