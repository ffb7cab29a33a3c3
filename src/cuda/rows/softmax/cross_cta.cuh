// How blocks that share their rows tell each other their sums. Each first posts a sum for every
// row, then waits, and then reads those of all the parts.
#ifndef EF_CUDA_ROWS_SOFTMAX_CROSS_CTA_CUH
#define EF_CUDA_ROWS_SOFTMAX_CROSS_CTA_CUH

#include "cuda/ptx/cluster.cuh"
#include "cuda/rows/softmax/thread_rows.cuh"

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
            mbarrier_init(shared_address(&sums_arrived), 1);
            mbarrier_arrive_expect_tx(shared_address(&sums_arrived),
                                      int(p.parts.value) * rows * sizeof(Sum));
            fence_mbarrier_init();
        }
        barrier_cluster_arrive();
#endif
    }

    // Before anything is posted.
    __device__ __forceinline__ void begin() const {
#if __CUDA_ARCH__ >= 900
        if (p.meeting == EF_MEET_IN_CLUSTER) barrier_cluster_wait();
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
        if (sizeof(Sum) == 4) st_async_b32(place, words[0], shared_address(&sums_arrived), rank);
#pragma unroll
        for (int i = 0; i < int(sizeof(Sum) / 8); i++)
            st_async_b64(place + 8 * i, words[i], shared_address(&sums_arrived), rank);
#endif
    }

    __device__ __forceinline__ void wait_for_cluster() const {
#if __CUDA_ARCH__ >= 900
        mbarrier_wait(shared_address(&sums_arrived), 0);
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
    griddepcontrol_launch_and_wait();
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
