// How blocks that share their rows tell each other their sums. Each first posts a sum for every
// row, then waits, and then reads those of all the parts.
#ifndef EF_CUDA_KERNELS_SOFTMAX_MEETING_CUH
#define EF_CUDA_KERNELS_SOFTMAX_MEETING_CUH

#include "cuda/kernels/hopper_ptx.cuh"
#include "cuda/kernels/softmax_tile.cuh"

// A cluster has one job, so this is used once.
__shared__ uint64_t sums_arrived;

template <typename Sum> struct Meeting {
    const Parameters &p;
    int rows;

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

    // The sums of all parts, as [part][row]. Two mailboxes take turns, since a block can be one
    // meeting ahead of another but not two.
    __device__ __forceinline__ Sum *sums() const {
        if (p.meeting == EF_MEET_IN_CLUSTER) return shared_at<Sum>(p.block_sums_at);
        return static_cast<Sum *>(p.mailboxes) +
               (tile.jobs_done % 2 * p.blocks + blockIdx.x - tile.part) * rows;
    }

    __device__ __forceinline__ void post(int row, Sum sum) const {
        const int index = tile.part * rows + row;
#if __CUDA_ARCH__ >= 900
        if (p.meeting == EF_MEET_IN_CLUSTER) {
            const uint32_t place = shared_address(shared_at<Sum>(p.block_sums_at) + index);
            uint32_t words[sizeof(Sum) / 4];
            memcpy(words, &sum, sizeof sum);
#pragma unroll 1
            for (int rank = 0; rank < int(p.parts.value); rank++)
#pragma unroll
                for (int i = 0; i < sizeof(Sum) / 4; i++)
                    send_word(place + 4 * i, words[i], shared_address(&sums_arrived), rank);
            return;
        }
#endif
        sums()[index] = sum;
    }

    __device__ __forceinline__ void wait() const {
#if __CUDA_ARCH__ >= 900
        if (p.meeting == EF_MEET_IN_CLUSTER) return barrier_wait(shared_address(&sums_arrived), 0);
#endif
        const uint32_t parts = p.parts.value;
        meet_blocks(p.counters + blockIdx.x / parts, (tile.jobs_done + 1) * parts);
    }
};

#endif
