// How blocks that share their rows tell each other their sums. Each first posts a sum for every
// row, then waits, and then reads those of all the parts.
#ifndef EF_CUDA_KERNELS_SOFTMAX_MEETING_CUH
#define EF_CUDA_KERNELS_SOFTMAX_MEETING_CUH

#include "cuda/kernels/hopper_ptx.cuh"
#include "cuda/kernels/softmax_teams.cuh"

// A cluster has one job, so this is used once.
__shared__ uint64_t sums_arrived;

template <typename Sum> struct Meeting {
    const Parameters &p;
    int rows, part;
    uint32_t job; // its place among the mailboxes

    // At the start of the kernel, with the whole block.
    __device__ __forceinline__ void open() const {
#if __CUDA_ARCH__ >= 900
        if (p.meeting != EF_MEET_IN_CLUSTER) return;
        if (fresh_thread() == p.threads - 1) {
            barrier_initialize(shared_address(&sums_arrived), 1);
            barrier_arrive_expecting(shared_address(&sums_arrived),
                                     int(p.parts.value) * rows * sizeof(Sum));
            fence_barrier_initialization();
        }
        arrive_in_cluster();
#endif
    }

    // Before anything is posted.
    __device__ __forceinline__ void begin() const {
#if __CUDA_ARCH__ >= 900
        if (p.meeting == EF_MEET_IN_CLUSTER) wait_in_cluster();
#endif
    }

    // The sums of all parts, as [part][row].
    __device__ __forceinline__ Sum *sums() const {
        if (p.meeting == EF_MEET_IN_CLUSTER) return shared_at<Sum>(p.block_sums_at);
        return static_cast<Sum *>(p.mailboxes) + size_t(job - part) * rows;
    }

    // To one block of the cluster.
    __device__ __forceinline__ void send(int row, Sum sum, int rank) const {
#if __CUDA_ARCH__ >= 900
        const uint32_t place = shared_address(shared_at<Sum>(p.block_sums_at) + part * rows + row);
        uint64_t words[(sizeof(Sum) + 7) / 8] = {};
        memcpy(words, &sum, sizeof sum);
        if (sizeof(Sum) == 4) send_word(place, words[0], shared_address(&sums_arrived), rank);
#pragma unroll
        for (int i = 0; i < int(sizeof(Sum) / 8); i++)
            send_words(place + 8 * i, words[i], shared_address(&sums_arrived), rank);
#endif
    }

    __device__ __forceinline__ void wait_for_cluster() const {
#if __CUDA_ARCH__ >= 900
        barrier_wait(shared_address(&sums_arrived), 0);
#endif
    }

    // With each of 2^bits neighbouring threads that have the sum.
    __device__ __forceinline__ void post(int row, Sum sum, int bits) const {
        const int lane = fresh_thread() & (1 << bits) - 1;
        if (p.meeting != EF_MEET_IN_CLUSTER) {
            if (lane == 0) sums()[part * rows + row] = sum;
            return;
        }
#pragma unroll 1
        for (int rank = lane; rank < int(p.parts.value); rank += 1 << bits) send(row, sum, rank);
    }
};

// Calls take(row, sum, leads) in 2^merge_bits threads for each of the tile's rows. `sums` is
// [count][row].
template <typename Operation, typename Sum, typename Take>
__device__ __forceinline__ void merge_rows(const Parameters &p, const Sum *sums, int count,
                                           Take take) {
    const int rows = p.teams.count, bits = p.teams.merge_bits,
              lane = fresh_thread() & (1 << bits) - 1;
    const int lead = fresh_thread() % warp_threads >> bits;
#pragma unroll 1
    for (int row = fresh_thread() >> bits; row - lead < rows; row += p.threads >> bits) {
        const int own = min(row, rows - 1);
        Sum sum = {};
        if (lane < count) sum = sums[lane * rows + own];
#pragma unroll 2
        for (int part = lane + (1 << bits); part < count; part += 1 << bits)
            sum = Operation::merge(p, sum, sums[part * rows + own]);
        if (bits > 0) sum = Operation::merge_lanes(p, sum, Lanes{1 << bits});
        if (row == own) take(row, sum, lane == 0);
    }
}

// From the block's partial sums to those of whole rows. Calls conclude(row, sum) in one thread for
// each, unless that is left to another launch.
template <typename Operation, typename Sum, typename Conclude>
__device__ __forceinline__ void merge_band(const Parameters &p, const Meeting<Sum> &meeting,
                                           Conclude conclude) {
    const Sum *sums = shared_at<Sum>(p.warp_sums_at);
    int count = p.teams.partial_sums;
    if (p.meeting != EF_MEET_NEVER) {
        meeting.begin();
        if (p.meeting != EF_MET_EARLIER) {
            merge_rows<Operation>(p, sums, count, [&](int row, Sum sum, bool) {
                meeting.post(row, sum, p.teams.merge_bits);
            });
            if (p.meeting == EF_MEET_LATER) return;
            meeting.wait_for_cluster();
        }
        sums = meeting.sums();
        count = p.merges ? 1 : p.parts.value;
    }
    merge_rows<Operation>(p, sums, count, [&](int row, Sum sum, bool leads) {
        if (leads) conclude(row, sum);
    });
}

// Between EF_MEET_LATER and EF_MET_EARLIER. A block leaves a band's sums in its first mailbox.
template <typename Operation> __device__ __forceinline__ void merge_mailboxes(const Parameters &p) {
    using Sum = typename Operation::Sum;
    Sum *const sums = static_cast<Sum *>(p.mailboxes) + blockIdx.x * p.parts.value * p.teams.count;
    join_stream_order();
    merge_rows<Operation>(p, sums, p.parts.value, [&](int row, Sum sum, bool leads) {
        if (leads) sums[row] = sum;
    });
}

#define MERGE_KERNEL(name, Operation)                                                              \
    extern "C" __global__ void __launch_bounds__(EF_SOFTMAX_MERGING_THREADS)                       \
        name(const __grid_constant__ Parameters p) {                                               \
        merge_mailboxes<Operation<float>>(p);                                                      \
    }

#endif
