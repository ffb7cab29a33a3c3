// How Hopper loads attention's operand tiles by TMA, and multiplies them by wgmma.
#ifndef EF_CUDA_ATTENTION_SM90_TILES_CUH
#define EF_CUDA_ATTENTION_SM90_TILES_CUH

#include "cuda/attention/sm90/parameters.h"
#include "cuda/attention/tiles.cuh"
#include "cuda/ptx/sm90.cuh"
#include "cuda/ptx/wgmma.cuh"

// The TMA fills in zeros for whatever lies outside the tensor.
template <int Rows, int Columns>
__device__ __forceinline__ void load_tile(SwizzledTile<Rows, Columns> &tile, const CUtensorMap &map,
                                          TileCoord origin, uint32_t barrier, int column = 0,
                                          int atoms = Columns / 64) {
#pragma unroll
    for (int atom = 0; atom < Columns / 64; atom++)
        if (atom < atoms)
            tma_load_4d(shared_address(tile.at[atom]), map,
                        {column + 64 * atom, origin.row, origin.head, origin.batch}, barrier);
}

// Named barriers. 0 is __syncthreads, and the last two have one name for each warpgroup.
enum { ds_barrier = 1, clearing_barrier = 2, ping_pong_barrier = 5 };

// Rows past a sequence's length may hold NaN, which a weight of 0 would not remove. Each warpgroup
// clears them all, so that it need not wait for another.
template <int Rows, int Columns>
__device__ __forceinline__ void clear_rows(SwizzledTile<Rows, Columns> &tile, int first,
                                           int warpgroup) {
    if (__all_sync(~0u, first >= Rows)) return;
#pragma unroll 1
    for (int piece = 8 * first + threadIdx.x % warpgroup_threads; piece < 8 * Rows;
         piece += warpgroup_threads)
#pragma unroll
        for (int atom = 0; atom < Columns / 64; atom++)
            reinterpret_cast<uint4 *>(tile.at[atom])[piece] = {};
    fence_proxy_async();
    bar_sync(clearing_barrier + warpgroup, warpgroup_threads);
}

// Starts d = a b^T, for the 64 rows of a that belong to the warpgroup.
template <typename Element, int ARows, int BRows, int Columns>
__device__ __forceinline__ void start_scores(float (&d)[BRows / 2],
                                             const SwizzledTile<ARows, Columns> &a, int warpgroup,
                                             const SwizzledTile<BRows, Columns> &b) {
    const uint64_t left = describe<false>(shared_address(a.at[0][64 * warpgroup]));
    const uint64_t right = describe<false>(shared_address(&b));
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < Columns / 16; k++) {
        const int in_slab = k % 4 * depth_bytes<false>;
        wgmma<Element, false, false>(d, left + (k / 4 * sizeof a.at[0] + in_slab) / 16,
                                     right + (k / 4 * sizeof b.at[0] + in_slab) / 16, k > 0);
    }
    wgmma_commit();
}

// Starts d += weights b.
template <typename Element, int Count, int Rows, int Columns>
__device__ __forceinline__ void start_weighted_sum(float (&d)[Count], uint32_t (&weights)[Rows / 4],
                                                   const SwizzledTile<Rows, Columns> &b) {
    const uint64_t right = describe<true, Rows>(shared_address(&b));
    pin(d);
    pin(weights);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < Rows / 16; k++)
        wgmma_from_registers<Element>(d, weights + 4 * k, right + k * depth_bytes<true> / 16);
    wgmma_commit();
}

#endif
