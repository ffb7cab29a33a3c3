// A plain tile that is one row, or a part of one.
#ifndef EF_CUDA_ROWS_SOFTMAX_ALONG_CUH
#define EF_CUDA_ROWS_SOFTMAX_ALONG_CUH

#include "cuda/rows/softmax/cross_cta.cuh"
#include "cuda/rows/softmax/plain.cuh"

// The sum of `count` parts, in every lane of a warp. Its lanes start at `first`, and go on by
// `step`.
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
template <typename Operation, typename Sum>
__device__ __forceinline__ Sum merge_warps(const Parameters &p, Meeting<Sum> meeting, Sum sum) {
    const int warp = fresh_thread() / unsigned(warp_threads),
              lane = fresh_thread() % unsigned(warp_threads);
    Sum *const sums = shared_at<Sum>(p.block_sums_at);
    int count = meeting.rows;
    if (p.meeting == EF_MEET_IN_CLUSTER) {
        meeting.begin();
        if (lane < int(p.parts.value)) meeting.send(warp, sum, lane);
        meeting.wait_for_cluster();
        count *= int(p.parts.value);
    } else {
        if (lane == 0) sums[warp] = sum;
        __syncthreads();
    }
    return merge_in_warp<Operation>(p, sums, count, lane, warp_threads);
}

// That of the whole row, from what the first launch has posted.
template <typename Operation, typename Sum>
__device__ __forceinline__ Sum merge_posted(const Parameters &p, Meeting<Sum> of_warps) {
    const Meeting<Sum> of_blocks = {p, 1, of_warps.part, of_warps.job};
    return merge_warps<Operation>(
        p, of_warps,
        merge_in_warp<Operation>(p, of_blocks.sums(), p.parts.value, threadIdx.x, p.threads));
}

// Posts the block's sum, and tells all its threads whether the others' have come; see
// ef_softmax_shortcut.
template <typename Sum>
__device__ __forceinline__ bool post_and_linger(const Parameters &p, uint32_t job, Sum sum) {
    constexpr int looks_per_turn = 512, looks_per_check = 32;
    const ef_softmax_shortcut &shortcut = p.shortcut;
    bool have_come = false;
    if (threadIdx.x == 0) {
        static_cast<Sum *>(p.mailboxes)[job] = sum;
        uint32_t *const posted = shortcut.posted + job / uint32_t(p.parts.value);
        volatile uint32_t *const has_given_up = shortcut.has_given_up;
        red_release_increment(posted);
        for (int64_t looks = looks_per_turn * p.turns - 1; looks > 0 && !have_come; looks--) {
            have_come = ld_acquire(posted) == p.parts.value;
            if (looks % looks_per_check == 0 && *has_given_up) break;
        }
        if (!have_come) *has_given_up = 1;
        shortcut.is_done[job] = have_come;
    }
    return __syncthreads_or(have_come);
}

// Each thread copies the vectors that it will work on, so it waits for no other until the meeting.
template <typename Operation>
__device__ __forceinline__ void finish_part(const Parameters &p, int64_t job) {
    using Element = typename Operation::Element;
    using Sum = typename Operation::Sum;
    constexpr int width = vector_width<Element>;
    const uint32_t mailbox = job;
    const int part = take_remainder(job, p.parts), turns = p.turns, first = first_turn(p);
    const int64_t row = take_remainder(job, p.row_tiles);
    const Spot whole = {job, row, 0};
    typename Operation::Terms terms[1] = {};
    Sum sum = {};

    // The turns go up as they are summed, and back down as they are written.
#pragma unroll 1
    for (int ahead = first; ahead > -turns; ahead--) {
        const Spot spot = {job, row,
                           (int64_t(part + 1) * turns - 1 - abs(ahead)) * p.layout.length};
        const int length = clamp_count(p.extents.columns - spot.place, p.layout.length);
        const Run<Element> run(spot.in<Element>(p, EF_SOFTMAX_X), length);
        Element *const result = spot.in<Element>(p, EF_SOFTMAX_RESULT);
        const bool writes = has(p, EF_SOFTMAX_RESULT), skewed = writes && uintptr_t(result) & 16;
        const int rank = threadIdx.x + skewed & p.threads - 1;
        griddepcontrol_launch_and_wait();
        run.copy_in(p, EF_SOFTMAX_X, spot.in<Element>(p, EF_SOFTMAX_X), rank);
        if (Operation::inputs == 2)
            run.copy_in(p, EF_SOFTMAX_DY, spot.in<Element>(p, EF_SOFTMAX_DY), rank);
        auto share = share_along<Element, width>(run.head / sizeof(Element), length, width, rank,
                                                 p.teams.rank_bits, length > 0, true);
        if (Operation::inputs == 2 && p.prepares && ahead == first)
            terms[0] = Operation::prepare(p, whole);
        const Meeting<Sum> meeting = {p, p.threads / warp_threads, part, mailbox};
        if (p.meeting == EF_MET_EARLIER && ahead == 0) sum = merge_posted<Operation>(p, meeting);
        cp_async_wait_all();

        if (ahead >= 0 && p.meeting != EF_MET_EARLIER) {
            Sum found[1];
            Operation::summarize(p, share, terms, found);
            sum = ahead == first ? found[0] : Operation::merge(p, sum, found[0]);
            if (ahead > 0) continue;
            sum = merge_warps<Operation>(p, meeting, sum);
            if (p.meeting == EF_MEET_LATER) {
                if (!post_and_linger(p, mailbox, sum)) return;
                sum = merge_posted<Operation>(p, meeting);
            }
        }
        if (ahead == 0) {
            if (p.records && part == 0 && threadIdx.x == 0) Operation::record(p, sum, whole);
            if (!writes) return;
            Operation::settle(p, sum, terms[0]);
        }
        share.let_out(result, skewed);
        typename Operation::Terms spent[] = {terms[0]}; // which apply may change
        Operation::apply(p, share, spent);
        share.store_edges();
    }
}

template <typename Operation> __device__ __forceinline__ void run_along(const Parameters &p) {
    Meeting<typename Operation::Sum>{p, p.threads / warp_threads}.open();
    const bool is_second = p.meeting == EF_MET_EARLIER;
    if (is_second) {
        griddepcontrol_launch_and_wait();
        if (!*p.shortcut.has_given_up) return;
    }
#pragma unroll 1
    for (int64_t job = blockIdx.x;; job += p.blocks) {
        if (!is_second || !p.shortcut.is_done[job]) finish_part<Operation>(p, job);
        if (job + p.blocks >= p.jobs) break;
        __syncthreads(); // in the next row, vectors may belong to other threads
    }
}

#define ALONG_KERNEL(name, Operation, Element)                                                     \
    extern "C" __global__ void __launch_bounds__(EF_SOFTMAX_MAX_THREADS, 4)                        \
        name(const __grid_constant__ Parameters p) {                                               \
        run_along<Operation<Element>>(p);                                                          \
    }

#endif
