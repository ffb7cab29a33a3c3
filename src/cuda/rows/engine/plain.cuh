// Addresses and copies for plain tiles. A tile occupies shared memory from the start of its block
// to the end, so speed depends on how short that is. These kernels therefore keep their position in
// registers, and work out a thread's slice while the tile is on its way.
#ifndef EF_CUDA_ROWS_ENGINE_PLAIN_CUH
#define EF_CUDA_ROWS_ENGINE_PLAIN_CUH

#include "cuda/rows/engine/tile.cuh"

// A line, and a place in it, of one batch entry.
struct Spot {
    int64_t entry, line, place;

    template <typename Element>
    __device__ __forceinline__ Element *in(const Parameters &p, int slot) const {
        const ef_matrix &matrix = p.operands.at[slot];
        return reinterpret_cast<Element *>(matrix.data) + entry * matrix.batch_stride +
               line * matrix.row_stride + place * matrix.column_stride;
    }
};

// Elements that follow each other, and start as far past 16 bytes in shared memory as in every
// operand.
template <typename Element> struct Run {
    int head, end; // in bytes

    __device__ __forceinline__ Run(const Element *start, int length)
        : head(uintptr_t(start) % 16), end(length ? head + length * sizeof(Element) : 0) {}

    // Takes the vectors whose index is `rank`, modulo the number of threads.
    __device__ __forceinline__ void copy_in(const Parameters &p, int slot, const Element *start,
                                            int rank) const {
        int at = rank * 16;
        const char *const source = reinterpret_cast<const char *>(start) - head;
        const int target = shared_address(shared_memory) + offset_of(p, slot) * sizeof(Element);
#pragma unroll 4
        for (; at + 16 <= end; at += blockDim.x * 16) start_vector_copy(target + at, source + at);
        if (at < end) start_last_copy<Element>(p, slot, target + at, source + at);
    }

    __device__ __forceinline__ void copy_out(Element *start) const {
        char *const target = reinterpret_cast<char *>(start) - head;
        const int first = head + to_sector(start), last = max(end & -16, first);
#pragma unroll 4
        for (int at = first + threadIdx.x * 16; at < last; at += blockDim.x * 16)
            *reinterpret_cast<uint4 *>(target + at) = *shared_at<uint4>(at);

        int at = head + threadIdx.x * sizeof(Element);
        if (at >= first) at += last - first;
        if (at < end) *reinterpret_cast<Element *>(target + at) = *shared_at<Element>(at);
    }
};

#endif
