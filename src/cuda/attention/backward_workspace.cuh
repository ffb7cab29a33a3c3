// What the backward's kernels leave for each other in the workspace.
#ifndef EF_CUDA_ATTENTION_BACKWARD_WORKSPACE_CUH
#define EF_CUDA_ATTENTION_BACKWARD_WORKSPACE_CUH

#include "cuda/attention/parameters.h"

constexpr int consumer_warps = EF_ATTENTION_BACKWARD_WARPS;

// For a tile of queries, p = 2^(s log2(e) - offset) and ds = p (dp - delta). If any lse is huge,
// all are first subtracted from s, and the offsets are only their remainders.
template <int Queries> struct alignas(16) RowTerms {
    float offset[Queries], delta[Queries], lse[Queries];
    int subtracts_lse;
    uint64_t dropout_stream;
};

// A warp has 16 of a tile's queries by 64 columns of dq in each block of its registers. A
// warpgroup has half of the queries if there are 128, and otherwise half of each 128 columns.
struct DqPlace {
    int row, column;
};

__device__ __forceinline__ DqPlace dq_place(int queries, int block, int warp) {
    return queries == 128 ? DqPlace{16 * warp, 0}
                          : DqPlace{warp % 4 * 16, 128 * block + warp / 4 * 64};
}

// The f32 sums of dq are in pieces of 16 queries by 8 columns, with a float4 for each lane. A tile
// has only the pieces that the problem can fill. This is the thread's first, and its next is 32
// further on. Without vector atomics a piece is planar instead: it has the first float of every
// lane, then the second, and so on.
__device__ __forceinline__ float4 *dq_slice(const ef_attention_backward_parameters &backward,
                                            unsigned tile, DqPlace place, int lane) {
    const unsigned piece_row = tile * backward.dq_piece_rows + place.row / 16;
    return reinterpret_cast<float4 *>(backward.dq_sums) + unsigned(4 * place.column + lane) +
           uint64_t(piece_row) * unsigned(32 * backward.dq_piece_columns);
}

// How many pieces there are from the place on, in a tile with `rows` queries left.
__device__ __forceinline__ int dq_pieces(const ef_attention_backward_parameters &backward, int rows,
                                         DqPlace place) {
    return place.row < min(rows, 16 * backward.dq_piece_rows)
               ? backward.dq_piece_columns - place.column / 8
               : 0;
}

#endif
