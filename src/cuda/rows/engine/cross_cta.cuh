// The cross-CTA reduction, for rows that are split among blocks. Each block posts its partial sum
// of every row, waits, and then merges those of all the parts, in the same order as every other. A
// cluster does that in distributed shared memory, and other blocks in global memory.
#ifndef EF_CUDA_ROWS_ENGINE_CROSS_CTA_CUH
#define EF_CUDA_ROWS_ENGINE_CROSS_CTA_CUH

#include "cuda/ptx/cluster.cuh"
#include "cuda/rows/engine/slices.cuh"

// An mbarrier. A cluster has one work item, so it has only one phase.
__shared__ uint64_t sums_arrived;

template <typename Sum> struct CrossCta {
    const Parameters &p;
    int rows, part;
    uint32_t work; // its index among the global sums

    // At the start of the kernel, with the whole block.
    __device__ __forceinline__ void open() const {
#if __CUDA_ARCH__ >= 900
        if (p.cross_cta != EF_CROSS_CTA_CLUSTER) return;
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
        if (p.cross_cta == EF_CROSS_CTA_CLUSTER) barrier_cluster_wait();
#endif
    }

    // The sums of all parts, as [part][row].
    __device__ __forceinline__ Sum *sums() const {
        if (p.cross_cta == EF_CROSS_CTA_CLUSTER) return shared_at<Sum>(p.block_sums_at);
        return static_cast<Sum *>(p.global_sums) + size_t(work - part) * rows;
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
        if (p.cross_cta != EF_CROSS_CTA_CLUSTER) {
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
    const int rows = p.mapping.rows, bits = p.mapping.merge_bits,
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
__device__ __forceinline__ void merge_row_block(const Parameters &p, const CrossCta<Sum> &cross_cta,
                                                Conclude conclude) {
    const Sum *sums = shared_at<Sum>(p.warp_sums_at);
    int count = p.mapping.partial_sums;
    if (p.cross_cta != EF_CROSS_CTA_NONE) {
        cross_cta.begin();
        if (p.cross_cta != EF_CROSS_CTA_GATHER) {
            merge_rows<Operation>(p, sums, count, [&](int row, Sum sum, bool) {
                cross_cta.post(row, sum, p.mapping.merge_bits);
            });
            if (p.cross_cta == EF_CROSS_CTA_POST) return;
            cross_cta.wait_for_cluster();
        }
        sums = cross_cta.sums();
        count = p.merges ? 1 : p.parts.value;
    }
    merge_rows<Operation>(p, sums, count, [&](int row, Sum sum, bool leads) {
        if (leads) conclude(row, sum);
    });
}

// The launch between the other two. Each block merges the parts of one tile's rows, and leaves the
// sums in the first part's place.
template <typename Operation>
__device__ __forceinline__ void merge_global_sums(const Parameters &p) {
    using Sum = typename Operation::Sum;
    Sum *const sums =
        static_cast<Sum *>(p.global_sums) + blockIdx.x * p.parts.value * p.mapping.rows;
    griddepcontrol_launch_and_wait();
    merge_rows<Operation>(p, sums, p.parts.value, [&](int row, Sum sum, bool leads) {
        if (leads) sums[row] = sum;
    });
}

#endif
