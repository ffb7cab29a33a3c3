// The kernel for any operands. A block brings one tile after another into shared memory, converting
// what it cannot copy, works on it there and writes it back.
#ifndef EF_CUDA_ROWS_ENGINE_GENERAL_CUH
#define EF_CUDA_ROWS_ENGINE_GENERAL_CUH

#include "cuda/rows/engine/conversions.cuh"
#include "cuda/rows/engine/cross_cta.cuh"

__device__ __forceinline__ int count_rows(const Parameters &p) { return p.mapping.rows; }

__device__ __forceinline__ Row find_row(const Parameters &p, int index) {
    const int entry = index / p.mapping.per_entry, row = index - entry * p.mapping.per_entry.value;
    return {entry, row, entry < tile.batch && row < (p.layout.across ? tile.length : tile.lines)};
}

template <typename Operation> struct Block {
    using Element = typename Operation::Element;
    using Sum = typename Operation::Sum;
    using Terms = typename Operation::Terms;

    const Parameters &p;

    // Row groups that have no row read the terms just past the last, for which there is room.
    __device__ __forceinline__ Terms *terms() const { return shared_at<Terms>(p.terms_at); }
    __device__ __forceinline__ Sum *warp_sums(int warp) const {
        return shared_at<Sum>(p.warp_sums_at) + warp * count_rows(p);
    }

    __device__ __forceinline__ bool leads_lanes(const Lanes &lanes) const {
        return (fresh_thread() & lanes.count - 1) == 0;
    }

    __device__ __forceinline__ void prepare() const {
#pragma unroll 1
        for (int index = fresh_thread(); index <= count_rows(p); index += p.threads) {
            const Row row = find_row(p, index);
            terms()[index] = row.exists ? Operation::prepare(p, row) : Terms{};
        }
    }

    template <int Rows>
    __device__ __forceinline__ void read_terms(const int (&row)[Rows], Terms (&own)[Rows]) const {
#pragma unroll
        for (int j = 0; j < Rows; j++) own[j] = terms()[row[j]];
    }

    __device__ __forceinline__ void finish_held() const {
        const auto visit = [&](const auto &slice, const auto &fragment) {
            Terms own = {};
            if (p.prepares) own = terms()[slice.row[0]];
            const Sum sum = Operation::finish(p, slice, fragment, own);
            if (p.records && slice.count && leads_lanes(slice.lanes))
                warp_sums(0)[slice.row[0]] = sum;
        };

        if (p.mapping.method == EF_HOLD_SINGLES)
            for_each_held<Element, 1, 0, 2, 4, 8, 12, EF_ROW_HELD_FROM_TILE>(p, visit);
        else
            for_each_held<Element, vector_width<Element>, 0, 8, EF_ROW_HELD_FROM_TILE>(p, visit);
    }

    __device__ __forceinline__ void reduce(bool resumes) const {
        for_each_sweep<Element>(p, [&](const auto &slice) {
            constexpr int rows = std::decay_t<decltype(slice)>::rows;
            Terms own[rows] = {};
            Sum found[rows];
            if (p.prepares) read_terms(slice.row, own);
            Operation::reduce(p, slice, own, found);
            if (!leads_lanes(slice.lanes)) return;
#pragma unroll
            for (int j = 0; j < rows; j++) {
                if (slice.row[j] == count_rows(p)) continue;
                Sum &sum = warp_sums(slice.partial_sum[j])[slice.row[j]];
                sum = resumes ? Operation::merge(p, sum, found[j]) : found[j];
            }
        });
    }

    // Merges the sums of the warps and of the other blocks, and derives all that depends on them.
    __device__ __forceinline__ void finalize() const {
        const auto conclude = [&](int index, Sum sum) {
            const Row row = find_row(p, index);
            if (p.records && tile.part == 0 && row.exists) Operation::record(p, sum, row);
            if (p.mapping.method >= EF_HOLD_SINGLES) return;
            Terms own = {};
            if (p.prepares) own = terms()[index];
            Operation::finalize(p, sum, own);
            terms()[index] = own;
        };
        merge_row_block<Operation>(
            p, CrossCta<Sum>{p, count_rows(p), tile.part, uint32_t(tile.work)}, conclude);
    }

    __device__ __forceinline__ void apply() const {
        for_each_sweep<Element>(p, [&](const auto &slice) {
            Terms own[std::decay_t<decltype(slice)>::rows];
            read_terms(slice.row, own);
            Operation::apply(p, slice, own);
            if (p.layout.direct) slice.store_edges();
        });
    }

    __device__ __forceinline__ void take_turn() const {
        constexpr bool may_hold = sizeof(Element) < 8 && Operation::holds_in_tiles;
        const bool holds = may_hold && p.mapping.method >= EF_HOLD_SINGLES;
        if (tile.lines > 0 && tile.length > 0) start_loading<Element, Operation::inputs>(p);
        if (p.prepares && tile.starts_work) prepare();
        cp_async_wait_all();
        __syncthreads();

        if constexpr (may_hold) {
            if (holds) finish_held();
        }
        if (!holds && p.reduces && tile.ahead >= 0 && p.cross_cta != EF_CROSS_CTA_GATHER)
            reduce(!tile.starts_work);
        if (tile.ahead > 0) return;
        if (tile.ahead == 0 && (holds ? p.records : p.reduces)) {
            __syncthreads(); // the warps' sums are there
            finalize();
            __syncthreads(); // and so are the terms
        }
        if (!has(p, EF_ROW_RESULT) || p.cross_cta == EF_CROSS_CTA_POST) return;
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

template <typename Operation> __device__ __forceinline__ void run_general(const Parameters &p) {
    using Element = typename Operation::Element;
    CrossCta<typename Operation::Sum>{p, count_rows(p)}.open();
    for (bool first = true;; first = false) {
        if (fresh_thread() < warp_threads) find_tile<Element>(afresh(p), first);
        griddepcontrol_launch_and_wait();
        __syncthreads();
        Block<Operation>{afresh(p)}.take_turn();
        if (tile.ends_block) break;
        __syncthreads(); // the tile is done with
    }
}

#endif
