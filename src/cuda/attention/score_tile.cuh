// Where a thread's scores lie. wgmma and mma.sync lay out a warp's accumulators alike: registers 4j
// to 4j + 3 are columns 8j + 2 (lane % 4) and the next, of rows lane / 4 and lane / 4 + 8.
#ifndef EF_CUDA_ATTENTION_SCORE_TILE_CUH
#define EF_CUDA_ATTENTION_SCORE_TILE_CUH

#include "cuda/attention/scheduler.cuh"
#include "cuda/ptx/sm80.cuh"

// One warp's scores: 16 queries by Span keys or, if Transposed, 16 keys by Span queries.
template <bool Transposed, int Span> struct ScoreTile {
    static constexpr int words = (Span + 63) / 64;

    const WorkTile &work;
    int warp;
    int head, query, key; // of the tile's first query and first key
    int shift = 0;        // unless Transposed, the tile has 2^shift queries of each head
    int lane = fresh_lane();

    // The thread's upper (0) or lower (1) row of the tile, and its first column.
    __device__ __forceinline__ int row(int half) const { return 16 * warp + lane / 4 + 8 * half; }
    __device__ __forceinline__ int column() const { return 2 * (lane % 4); }

    // x counts the tile's queries, and y its keys.
    __device__ __forceinline__ int head_at(int x) const {
        return Transposed ? head : head + (x >> shift);
    }
    __device__ __forceinline__ int query_at(int x) const {
        return query + (Transposed ? x : x & ((1 << shift) - 1));
    }
    __device__ __forceinline__ bool has_query(int x) const {
        return unsigned(query_at(x)) < work.queries && head_at(x) < work.head_end;
    }
    __device__ __forceinline__ int64_t offset(const ef_heads &tensor, int x, int y) const {
        return offset_in(tensor, work.batch, head_at(x), work.query_start + query_at(x),
                         work.key_start + key + y);
    }

    // Calls visit(i, element) for the registers from `first` up to `end`, with their addresses in a
    // tensor of [B, H, Sq, Sk].
    template <typename Stored, typename Visit>
    __device__ __forceinline__ void for_each_in(const ef_heads &tensor, int first, int end,
                                                Visit visit) const {
        const int64_t stride = Transposed ? tensor.row_stride : tensor.column_stride;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int down = row(half), across = column() + 2 * first;
            Stored *element =
                reinterpret_cast<Stored *>(tensor.data) +
                (Transposed ? offset(tensor, across, down) : offset(tensor, down, across));
#pragma unroll
            for (int i = first + 2 * half; i < end; i += 4, element += 8 * stride) {
                visit(i, element);
                visit(i + 1, element + stride);
            }
        }
    }
};

// A bit for each of a thread's registers.
template <int Words> struct Flags {
    uint32_t words[Words];

    __device__ __forceinline__ bool operator[](int i) const { return words[i / 32] >> i % 32 & 1; }
};

// Replaces the values from `first` up to `end` whose flags are not set.
template <int Count, int Words>
__device__ __forceinline__ void keep_only(float (&values)[Count], const Flags<Words> &flags,
                                          float otherwise, int first = 0, int end = Count) {
#pragma unroll
    for (int i = first; i < end; i++) values[i] = flags[i] ? values[i] : otherwise;
}

#endif
