// The gradient of softmax, log-softmax and log-sum-exp; backend/softmax.h has the formulas.
#include "cuda/common/statistics.cuh"
#include "cuda/rows/engine/engine.cuh"
#include "cuda/rows/softmax/options.h"

template <typename TileElement> struct Gradient : RowOperation<ef_softmax_options> {
    using Element = TileElement;
    using Real = RealOf<Element>;
    using Sum = Real; // of p * dy, or with `log` of dy
    static constexpr int inputs = 2, resident_blocks = 4;
    static constexpr bool prepares_to_reduce = true;

    // dz = p * (dy + pull), or with `log`, dy + p * pull. p is 0 if the lse is infinite.
    struct Terms {
        Real lse, remainder, pull;
    };

    static __device__ __forceinline__ bool exponentiates(const Parameters &p) {
        return options(p).log || has(p, EF_SOFTMAX_LSE);
    }

    // The x for which p is 0.
    static __device__ __forceinline__ Real padding(const Parameters &p) {
        return exponentiates(p) ? -INFINITY : 0;
    }

    template <typename Row>
    static __device__ __forceinline__ Terms prepare(const Parameters &p, Row row) {
        const auto read = [&](int slot) {
            return has(p, slot) ? *row.template in<Real>(p, slot) : 0;
        };
        if (options(p).lse_is_given && options(p).log) return {-INFINITY, 0, 0};
        Terms terms = {read(EF_SOFTMAX_LSE), read(EF_SOFTMAX_LSE_REMAINDER), 0};
        if (isinf(terms.lse)) terms.remainder = 0;
        if (options(p).lse_is_given) return terms;
        terms.pull = read(EF_SOFTMAX_DLSE);
        if (terms.lse == INFINITY) terms.lse = NAN;
        return terms;
    }

    template <typename Slice>
    static __device__ __forceinline__ void pad(const Parameters &p, const Slice &slice) {
        slice.pad(padding(p));
        if (has(p, EF_SOFTMAX_DY)) slice.pad(0, offset_of(p, EF_ROW_X2));
    }

    template <typename SliceFragment, int Rows>
    static __device__ __forceinline__ void
    read_probabilities(const Parameters &p, const SliceFragment &fragment,
                       const Terms (&terms)[Rows], Real (&values)[SliceFragment::size]) {
        fragment.load(values, padding(p));
        if (!exponentiates(p)) return;
#pragma unroll
        for (int i = 0; i < SliceFragment::size; i++) {
            const Terms row = terms[i % Rows];
            const Real z = rounded_product(values[i], value_of<Real>(options(p).late_scale));
            values[i] = exponential(subtract_lse(z, row.lse) - row.remainder);
        }
    }

    // Replaces p by dx.
    template <int Size, int Rows>
    static __device__ __forceinline__ void
    differentiate(const Parameters &p, const Terms (&terms)[Rows], const Real (&dy)[Size],
                  Real (&values)[Size]) {
        const Real scale = value_of<Real>(options(p).dx_scale);
        if (options(p).log) {
#pragma unroll
            for (int i = 0; i < Size; i++) values[i] = fma(values[i], terms[i % Rows].pull, dy[i]);
        } else {
#pragma unroll
            for (int i = 0; i < Size; i++) values[i] *= dy[i] + terms[i % Rows].pull;
        }
#pragma unroll
        for (Real &value : values) value *= scale;
    }

    template <typename Slice, int Rows>
    static __device__ __forceinline__ void reduce(const Parameters &p, const Slice &slice,
                                                  const Terms (&terms)[Rows], Sum (&sums)[Rows]) {
        pad(p, slice);
#pragma unroll
        for (Real &sum : sums) sum = 0;
        slice.sweep([&](auto fragment) {
            Real dy[fragment.size], probabilities[fragment.size];
            fragment.load(dy, 0, offset_of(p, EF_ROW_X2));
            if (!options(p).log) {
                read_probabilities(p, fragment, terms, probabilities);
#pragma unroll
                for (int i = 0; i < fragment.size; i++) dy[i] *= probabilities[i];
            }
            add_up(dy, sums);
        });
        slice.lanes.add(sums);
    }

    static __device__ __forceinline__ Sum merge(const Parameters &, Sum a, Sum b) { return a + b; }

    template <typename Lanes>
    static __device__ __forceinline__ Sum merge_lanes(const Parameters &, Sum own, Lanes lanes) {
        Real sum[] = {own};
        lanes.add(sum);
        return sum[0];
    }

    static __device__ __forceinline__ void finalize(const Parameters &p, Sum sum, Terms &terms) {
        if (!options(p).lse_is_given) terms.pull -= sum;
    }

    template <typename Row>
    static __device__ __forceinline__ void record(const Parameters &p, Sum sum, Row row) {
        Real *const dlse = row.template in<Real>(p, EF_SOFTMAX_DLSE);
        *dlse = (options(p).add_dlse ? *dlse : 0) - sum;
    }

    template <typename Slice, int Rows>
    static __device__ __forceinline__ void apply(const Parameters &p, const Slice &slice,
                                                 const Terms (&terms)[Rows]) {
        slice.sweep([&](auto fragment) {
            Real dy[fragment.size] = {}, values[fragment.size];
            if (has(p, EF_SOFTMAX_DY)) fragment.load(dy, 0, offset_of(p, EF_ROW_X2));
            read_probabilities(p, fragment, terms, values);
            differentiate(p, terms, dy, values);
            fragment.store(values);
        });
    }

    template <typename Slice, typename SliceFragment>
    static __device__ __forceinline__ Sum finish(const Parameters &p, const Slice &slice,
                                                 const SliceFragment &fragment, Terms prepared) {
        pad(p, slice);
        Terms terms[] = {prepared};
        Real dy[SliceFragment::size], values[SliceFragment::size], sum[1] = {};
        fragment.load(dy, 0, offset_of(p, EF_ROW_X2));
        read_probabilities(p, fragment, terms, values);
#pragma unroll
        for (int i = 0; i < SliceFragment::size; i++)
            sum[0] = fma(options(p).log ? 1 : values[i], dy[i], sum[0]);
        slice.lanes.add(sum);
        finalize(p, sum[0], terms[0]);
        differentiate(p, terms, dy, values);
        fragment.store(values);
        return sum[0];
    }
};

ROW_KERNELS(ef_softmax_gradient, Gradient)
