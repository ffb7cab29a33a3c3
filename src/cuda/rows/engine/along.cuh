// The kernel for long contiguous rows. A block's plain tile is one row, or a part of one.
#ifndef EF_CUDA_ROWS_ENGINE_ALONG_CUH
#define EF_CUDA_ROWS_ENGINE_ALONG_CUH

#include "cuda/rows/engine/cross_cta.cuh"
#include "cuda/rows/engine/plain.cuh"

// The sum of `count` parts, in every lane of a warp. A lane takes parts `first`, `first + step` and
// so on.
template <typename Operation, typename Sum>
__device__ __forceinline__ Sum merge_in_warp(const Parameters &p, const Sum *sums, int count,
                                             int first, int step) {
    Sum sum = {};
    if (first < count) sum = sums[first];
#pragma unroll 1
    for (int i = first + step; i < count; i += step) sum = Operation::merge(p, sum, sums[i]);
    return Operation::merge_lanes(p, sum, WholeWarp());
}

// From the sum of each warp to that of the block or of its cluster, in every thread.
template <typename Operation, bool MayCluster = true, typename Sum>
__device__ __forceinline__ Sum merge_warps(const Parameters &p, CrossCta<Sum> cross_cta, Sum sum) {
    const int warp = fresh_thread() / unsigned(warp_threads),
              lane = fresh_thread() % unsigned(warp_threads);
    Sum *const sums = shared_at<Sum>(p.block_sums_at);
    int count = cross_cta.rows;
    if (MayCluster && p.cross_cta == EF_CROSS_CTA_CLUSTER) {
        cross_cta.begin();
        if (lane < int(p.parts.value)) cross_cta.send(warp, sum, lane);
        cross_cta.wait_for_cluster();
        count *= int(p.parts.value);
    } else {
        if (lane == 0) sums[warp] = sum;
        __syncthreads();
    }
    return merge_in_warp<Operation>(p, sums, count, lane, warp_threads);
}

// That of the whole row, from what the first launch has posted.
template <typename Operation, typename Sum>
__device__ __forceinline__ Sum merge_posted(const Parameters &p, CrossCta<Sum> of_warps) {
    const CrossCta<Sum> of_blocks = {p, 1, of_warps.part, of_warps.work};
    return merge_warps<Operation, false>(
        p, of_warps,
        merge_in_warp<Operation>(p, of_blocks.sums(), p.parts.value, threadIdx.x, p.threads));
}

// Posts the block's sum, and tells all its threads whether the others' have come; see
// ef_row_shortcut.
template <typename Sum>
__device__ __forceinline__ bool post_and_wait(const Parameters &p, uint32_t work, Sum sum) {
    constexpr int looks_per_turn = 512, looks_per_check = 32;
    const ef_row_shortcut &shortcut = p.shortcut;
    bool have_come = false;
    if (threadIdx.x == 0) {
        static_cast<Sum *>(p.global_sums)[work] = sum;
        uint32_t *const posted = shortcut.posted + work / uint32_t(p.parts.value);
        volatile uint32_t *const has_given_up = shortcut.has_given_up;
        red_release_increment(posted);
        for (int64_t looks = looks_per_turn * p.turns - 1; looks > 0 && !have_come; looks--) {
            have_come = ld_acquire(posted) == p.parts.value;
            if (looks % looks_per_check == 0 && *has_given_up) break;
        }
        if (!have_come) *has_given_up = 1;
        shortcut.is_done[work] = have_come;
    }
    return __syncthreads_or(have_come);
}

// Each thread copies the vectors that it will work on, so it needs no barrier before the reduction.
template <typename Operation, bool Posts>
__device__ __forceinline__ void finish_part(const Parameters &p, int64_t work) {
    using Element = typename Operation::Element;
    using Sum = typename Operation::Sum;
    constexpr int width = vector_width<Element>;
    const uint32_t global_index = work;
    const int part = take_remainder(work, p.parts), turns = p.turns;
    const bool gathers = Posts && p.cross_cta == EF_CROSS_CTA_GATHER;
    const int first = gathers ? 0 : turns - 1;
    const int64_t row = take_remainder(work, p.row_tiles);
    const Spot whole = {work, row, 0};
    typename Operation::Terms terms[1] = {};
    Sum sum = {};

    // The turns go up as they are summed, and back down as they are written.
#pragma unroll 1
    for (int ahead = first; ahead > -turns; ahead--) {
        const Spot spot = {work, row,
                           (int64_t(part + 1) * turns - 1 - abs(ahead)) * p.layout.length};
        const int length = clamp_count(p.extents.columns - spot.place, p.layout.length);
        const Run<Element> run(spot.in<Element>(p, EF_ROW_X), length);
        Element *const result = spot.in<Element>(p, EF_ROW_RESULT);
        const bool writes = has(p, EF_ROW_RESULT), skewed = writes && uintptr_t(result) & 16;
        const int rank = threadIdx.x + skewed & p.threads - 1;
        griddepcontrol_launch_and_wait();
        run.copy_in(p, EF_ROW_X, spot.in<Element>(p, EF_ROW_X), rank);
        if (Operation::inputs == 2) run.copy_in(p, EF_ROW_X2, spot.in<Element>(p, EF_ROW_X2), rank);
        auto slice = slice_along<Element, width>(run.head / sizeof(Element), length, width, rank,
                                                 p.mapping.group_bits, length > 0, true);
        if (Operation::prepares_to_reduce && p.prepares && ahead == first)
            terms[0] = Operation::prepare(p, whole);
        const CrossCta<Sum> cross_cta = {p, p.threads / warp_threads, part, global_index};
        if (gathers && ahead == 0) sum = merge_posted<Operation>(p, cross_cta);
        cp_async_wait_all();

        if (ahead >= 0 && !gathers) {
            Sum found[1];
            Operation::reduce(p, slice, terms, found);
            sum = ahead == first ? found[0] : Operation::merge(p, sum, found[0]);
            if (ahead > 0) continue;
            sum = merge_warps<Operation, !Posts>(p, cross_cta, sum);
            if (Posts) {
                if (!post_and_wait(p, global_index, sum)) return;
                sum = merge_posted<Operation>(p, cross_cta);
            }
        }
        if (ahead == 0) {
            if (p.records && part == 0 && threadIdx.x == 0) Operation::record(p, sum, whole);
            if (!writes) return;
            Operation::finalize(p, sum, terms[0]);
        }
        slice.store_directly(result, skewed);
        typename Operation::Terms spent[] = {terms[0]}; // which apply may change
        Operation::apply(p, slice, spent);
        slice.store_edges();
    }
}

// Blocks that post their sums have a kernel of their own, since a short launch waits for all the
// code that it jumps through.
template <typename Operation, bool Posts = false>
__device__ __forceinline__ void run_along(const Parameters &p) {
    if (!Posts) CrossCta<typename Operation::Sum>{p, p.threads / warp_threads}.open();
    const bool is_second = Posts && p.cross_cta == EF_CROSS_CTA_GATHER;
    if (is_second) {
        griddepcontrol_launch_and_wait();
        if (!*p.shortcut.has_given_up) return;
    }
#pragma unroll 1
    for (int64_t work = blockIdx.x;; work += p.blocks) {
        if (!is_second || !p.shortcut.is_done[work]) finish_part<Operation, Posts>(p, work);
        if (work + p.blocks >= p.work_items) break;
        __syncthreads(); // in the next row, vectors may belong to other threads
    }
}

#endif
