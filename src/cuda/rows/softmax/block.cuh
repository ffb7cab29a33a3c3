// The course of one block of a softmax or of its gradient. Both sum each row, derive a few terms
// from that sum, and then compute each result from those. An `Operation` says how:
//
//     Real nothing(p)                        what stands for an x that the row lacks
//     Terms prepare(p, row)                  the terms that are known before the sum
//     void summarize(p, share, terms, sums)  the sums of a team's lanes within one warp
//     Sum merge(p, a, b)                     that of two parts of a row
//     Sum merge_lanes(p, sum, lanes)         that of the parts in neighbouring lanes
//     void settle(p, sum, terms)             completes the terms
//     void record(p, sum, row)               writes the outputs that are per row
//     void apply(p, share, terms)            turns x into the result
//     Sum finish(p, share, handful, terms)   summarize, settle and apply, for a row in registers
//
// A block writes only what it has read itself, and only after every block of its rows has summed,
// so the result may be any of the inputs.
#ifndef EF_CUDA_ROWS_SOFTMAX_BLOCK_CUH
#define EF_CUDA_ROWS_SOFTMAX_BLOCK_CUH

#include "cuda/rows/softmax/conversions.cuh"
#include "cuda/rows/softmax/cross_cta.cuh"

__device__ __forceinline__ int count_rows(const Parameters &p) { return p.teams.count; }

__device__ __forceinline__ Row find_row(const Parameters &p, int index) {
    const int entry = index / p.teams.per_entry, row = index - entry * p.teams.per_entry.value;
    return {entry, row, entry < tile.batch && row < (p.layout.across ? tile.length : tile.lines)};
}

template <typename Operation> struct Block {
    using Element = typename Operation::Element;
    using Real = RealOf<Element>;
    using Sum = typename Operation::Sum;
    using Terms = typename Operation::Terms;
    static_assert(sizeof(Terms) <= EF_SOFTMAX_TERMS * sizeof(Real));
    static_assert(sizeof(Sum) <= 2 * sizeof(Real));

    const Parameters &p;

    // Teams that have no row read the terms just past the last, for which there is room.
    __device__ __forceinline__ Terms *terms() const { return shared_at<Terms>(p.terms_at); }
    __device__ __forceinline__ Sum *warp_sums(int warp) const {
        return shared_at<Sum>(p.warp_sums_at) + warp * count_rows(p);
    }

    __device__ __forceinline__ bool leads_lanes(const Lanes &lanes) const {
        return (fresh_thread() & lanes.count - 1) == 0;
    }

    __device__ __forceinline__ void prepare() const {
#pragma unroll 1
        for (int index = fresh_thread(); index < count_rows(p); index += p.threads) {
            const Row row = find_row(p, index);
            if (row.exists) terms()[index] = Operation::prepare(p, row);
        }
    }

    template <int Rows>
    __device__ __forceinline__ void read_terms(const int (&row)[Rows], Terms (&own)[Rows]) const {
#pragma unroll
        for (int j = 0; j < Rows; j++) own[j] = terms()[row[j]];
    }

    __device__ __forceinline__ void finish_held() const {
        const auto visit = [&](const auto &share, const auto &handful) {
            Terms own = {};
            if (p.prepares) own = terms()[share.row[0]];
            const Sum sum = Operation::finish(p, share, handful, own);
            if (p.records && share.count && leads_lanes(share.lanes))
                warp_sums(0)[share.row[0]] = sum;
        };

        if (p.teams.method == EF_HOLD_SINGLES)
            for_each_held<Element, 1, 0, 2, 4, 8, 12, EF_SOFTMAX_HELD_FROM_TILE>(p, visit);
        else
            for_each_held<Element, vector_width<Element>, 0, 8, EF_SOFTMAX_HELD_FROM_TILE>(p,
                                                                                           visit);
    }

    __device__ __forceinline__ void summarize(bool resumes) const {
        for_each_sweep<Element>(p, [&](const auto &share) {
            constexpr int rows = std::decay_t<decltype(share)>::rows;
            Terms own[rows] = {};
            Sum found[rows];
            if (p.prepares) read_terms(share.row, own);
            Operation::summarize(p, share, own, found);
            if (!leads_lanes(share.lanes)) return;
#pragma unroll
            for (int j = 0; j < rows; j++) {
                if (share.row[j] == count_rows(p)) continue;
                Sum &sum = warp_sums(share.partial_sum[j])[share.row[j]];
                sum = resumes ? Operation::merge(p, sum, found[j]) : found[j];
            }
        });
    }

    // Merges the sums of the warps and of the other blocks, and derives all that depends on them.
    __device__ __forceinline__ void settle() const {
        const auto conclude = [&](int index, Sum sum) {
            const Row row = find_row(p, index);
            if (p.records && tile.part == 0 && row.exists) Operation::record(p, sum, row);
            if (p.teams.method >= EF_HOLD_SINGLES) return;
            Terms own = {};
            if (p.prepares) own = terms()[index];
            Operation::settle(p, sum, own);
            terms()[index] = own;
        };
        merge_band<Operation>(p, Meeting<Sum>{p, count_rows(p), tile.part, uint32_t(tile.job)},
                              conclude);
    }

    __device__ __forceinline__ void apply() const {
        for_each_sweep<Element>(p, [&](const auto &share) {
            Terms own[std::decay_t<decltype(share)>::rows];
            read_terms(share.row, own);
            Operation::apply(p, share, own);
            if (p.layout.direct) share.store_edges();
        });
    }

    __device__ __forceinline__ void take_turn() const {
        const bool holds = sizeof(Element) < 8 && p.teams.method >= EF_HOLD_SINGLES;
        if (tile.lines > 0 && tile.length > 0) start_loading<Element, Operation::inputs>(p);
        if (p.prepares && tile.starts_job) prepare();
        cp_async_wait_all();
        __syncthreads();

        if constexpr (sizeof(Element) < 8) {
            if (holds) finish_held();
        }
        if (!holds && p.sums && tile.ahead >= 0 && p.meeting != EF_MET_EARLIER)
            summarize(!tile.starts_job);
        if (tile.ahead > 0) return;
        if (tile.ahead == 0 && (holds ? p.records : p.sums)) {
            __syncthreads(); // the warps' sums are there
            settle();
            __syncthreads(); // and so are the terms
        }
        if (!has(p, EF_SOFTMAX_RESULT) || p.meeting == EF_MEET_LATER) return;
        if (!holds) apply();
        if (p.layout.direct) return;
        __syncthreads(); // threads store results that others computed
        if (tile.lines > 0 && tile.length > 0) store_result<Element, Operation::inputs>(p);
    }
};

// The same parameters, but opaque. Otherwise the set-up of every method is hoisted out of the loop
// over the tiles, which most blocks go through once, and is then spilled.
__device__ __forceinline__ const Parameters &afresh(const Parameters &p) {
    return (&p)[only_here(0)];
}

template <typename Operation> __device__ __forceinline__ void run_block(const Parameters &p) {
    using Element = typename Operation::Element;
    Meeting<typename Operation::Sum>{p, count_rows(p)}.open();
    for (bool first = true;; first = false) {
        if (fresh_thread() < warp_threads) find_tile<Element>(afresh(p), first);
        griddepcontrol_launch_and_wait();
        __syncthreads();
        Block<Operation>{afresh(p)}.take_turn();
        if (tile.ends_block) break;
        __syncthreads(); // the tile is done with
    }
}

#define SOFTMAX_KERNEL(name, Operation, Element)                                                   \
    extern "C" __global__ void __launch_bounds__(                                                  \
        EF_SOFTMAX_MAX_THREADS, EF_SOFTMAX_RESIDENT_THREADS / EF_SOFTMAX_MAX_THREADS)              \
        name(const __grid_constant__ Parameters p) {                                               \
        run_block<Operation<Element>>(p);                                                          \
    }

#endif
