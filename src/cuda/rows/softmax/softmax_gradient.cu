// The gradient of softmax, log-softmax and log-sum-exp; backend/problem.h has the formulas.
#include "cuda/common/statistics.cuh"
#include "cuda/rows/softmax/across.cuh"
#include "cuda/rows/softmax/along.cuh"
#include "cuda/rows/softmax/block.cuh"
#include "cuda/rows/softmax/mixed.cuh"
#include "cuda/rows/softmax/staged.cuh"

template <typename TileElement> struct Gradient {
    using Element = TileElement;
    using Real = RealOf<Element>;
    using Sum = Real; // of p * dy, or with `log` of dy
    static constexpr int inputs = 2;

    // dz = p * (dy + pull), or with `log`, dy + p * pull. p is 0 if the lse is infinite.
    struct Terms {
        Real lse, remainder, pull;
    };

    static __device__ __forceinline__ bool exponentiates(const Parameters &p) {
        return p.log || has(p, EF_SOFTMAX_LSE);
    }

    // The x for which p is 0.
    static __device__ __forceinline__ Real nothing(const Parameters &p) {
        return exponentiates(p) ? -INFINITY : 0;
    }

    template <typename Row>
    static __device__ __forceinline__ Terms prepare(const Parameters &p, Row row) {
        const auto read = [&](int slot) {
            return has(p, slot) ? *row.template in<Real>(p, slot) : 0;
        };
        if (p.lse_is_given && p.log) return {-INFINITY, 0, 0};
        Terms terms = {read(EF_SOFTMAX_LSE), read(EF_SOFTMAX_LSE_REMAINDER), 0};
        if (isinf(terms.lse)) terms.remainder = 0;
        if (p.lse_is_given) return terms;
        terms.pull = read(EF_SOFTMAX_DLSE);
        if (terms.lse == INFINITY) terms.lse = NAN;
        return terms;
    }

    template <typename Share>
    static __device__ __forceinline__ void pad(const Parameters &p, const Share &share) {
        share.pad(nothing(p));
        if (has(p, EF_SOFTMAX_DY)) share.pad(0, p.layout.size);
    }

    template <typename Handful, int Rows>
    static __device__ __forceinline__ void
    read_probabilities(const Parameters &p, const Handful &handful, const Terms (&terms)[Rows],
                       Real (&values)[Handful::size]) {
        handful.load(values, nothing(p));
        if (!exponentiates(p)) return;
#pragma unroll
        for (int i = 0; i < Handful::size; i++) {
            const Terms row = terms[i % Rows];
            const Real z = rounded_product(values[i], value_of<Real>(p.late_scale));
            values[i] = exponential(subtract_lse(z, row.lse) - row.remainder);
        }
    }

    // Replaces p by dx.
    template <int Size, int Rows>
    static __device__ __forceinline__ void
    differentiate(const Parameters &p, const Terms (&terms)[Rows], const Real (&dy)[Size],
                  Real (&values)[Size]) {
        const Real scale = value_of<Real>(p.dx_scale);
        if (p.log) {
#pragma unroll
            for (int i = 0; i < Size; i++) values[i] = fma(values[i], terms[i % Rows].pull, dy[i]);
        } else {
#pragma unroll
            for (int i = 0; i < Size; i++) values[i] *= dy[i] + terms[i % Rows].pull;
        }
#pragma unroll
        for (Real &value : values) value *= scale;
    }

    template <typename Share, int Rows>
    static __device__ __forceinline__ void summarize(const Parameters &p, const Share &share,
                                                     const Terms (&terms)[Rows],
                                                     Sum (&sums)[Rows]) {
        pad(p, share);
#pragma unroll
        for (Real &sum : sums) sum = 0;
        share.sweep([&](auto handful) {
            Real dy[handful.size], probabilities[handful.size];
            handful.load(dy, 0, p.layout.size);
            if (!p.log) {
                read_probabilities(p, handful, terms, probabilities);
#pragma unroll
                for (int i = 0; i < handful.size; i++) dy[i] *= probabilities[i];
            }
            add_up(dy, sums);
        });
        share.lanes.add(sums);
    }

    static __device__ __forceinline__ Sum merge(const Parameters &, Sum a, Sum b) { return a + b; }

    template <typename Lanes>
    static __device__ __forceinline__ Sum merge_lanes(const Parameters &, Sum own, Lanes lanes) {
        Real sum[] = {own};
        lanes.add(sum);
        return sum[0];
    }

    static __device__ __forceinline__ void settle(const Parameters &p, Sum sum, Terms &terms) {
        if (!p.lse_is_given) terms.pull -= sum;
    }

    template <typename Row>
    static __device__ __forceinline__ void record(const Parameters &p, Sum sum, Row row) {
        Real *const dlse = row.template in<Real>(p, EF_SOFTMAX_DLSE);
        *dlse = (p.add_dlse ? *dlse : 0) - sum;
    }

    template <typename Share, int Rows>
    static __device__ __forceinline__ void apply(const Parameters &p, const Share &share,
                                                 const Terms (&terms)[Rows]) {
        share.sweep([&](auto handful) {
            Real dy[handful.size] = {}, values[handful.size];
            if (has(p, EF_SOFTMAX_DY)) handful.load(dy, 0, p.layout.size);
            read_probabilities(p, handful, terms, values);
            differentiate(p, terms, dy, values);
            handful.store(values);
        });
    }

    template <typename Share, typename Handful>
    static __device__ __forceinline__ Sum finish(const Parameters &p, const Share &share,
                                                 const Handful &handful, Terms prepared) {
        pad(p, share);
        Terms terms[] = {prepared};
        Real dy[Handful::size], values[Handful::size], sum[1] = {};
        handful.load(dy, 0, p.layout.size);
        read_probabilities(p, handful, terms, values);
#pragma unroll
        for (int i = 0; i < Handful::size; i++) sum[0] = fma(p.log ? 1 : values[i], dy[i], sum[0]);
        share.lanes.add(sum);
        settle(p, sum[0], terms[0]);
        differentiate(p, terms, dy, values);
        handful.store(values);
        return sum[0];
    }
};

SOFTMAX_KERNEL(ef_softmax_gradient_bf16, Gradient, __nv_bfloat16)
SOFTMAX_KERNEL(ef_softmax_gradient_f16, Gradient, __half)
SOFTMAX_KERNEL(ef_softmax_gradient_f32, Gradient, float)
SOFTMAX_KERNEL(ef_softmax_gradient_f64, Gradient, double)

SHORT_SHARES_KERNEL(ef_softmax_gradient_rows_bf16, Gradient, __nv_bfloat16, 4)
SHORT_SHARES_KERNEL(ef_softmax_gradient_rows_f16, Gradient, __half, 4)
SHORT_SHARES_KERNEL(ef_softmax_gradient_rows_f32, Gradient, float, 4)
ANY_ROWS_KERNEL(ef_softmax_gradient_rows_any, Gradient)

STAGED_KERNEL(ef_softmax_gradient_staged_bf16, Gradient, __nv_bfloat16)
STAGED_KERNEL(ef_softmax_gradient_staged_f16, Gradient, __half)
STAGED_KERNEL(ef_softmax_gradient_staged_f32, Gradient, float)

ALONG_KERNEL(ef_softmax_gradient_along_bf16, Gradient, __nv_bfloat16)
ALONG_KERNEL(ef_softmax_gradient_along_f16, Gradient, __half)
ALONG_KERNEL(ef_softmax_gradient_along_f32, Gradient, float)

ACROSS_KERNEL(ef_softmax_gradient_across_bf16, Gradient, __nv_bfloat16)
ACROSS_KERNEL(ef_softmax_gradient_across_f16, Gradient, __half)
ACROSS_KERNEL(ef_softmax_gradient_across_f32, Gradient, float)

MIXED_KERNEL(ef_softmax_gradient_mixed, Gradient, false)
MIXED_KERNEL(ef_softmax_gradient_mixed_short, Gradient, true)

MERGE_KERNEL(ef_softmax_gradient_merge, Gradient)
