// Attention's operand tiles: how they are loaded and multiplied, and how results leave registers.
#ifndef EF_CUDA_ATTENTION_SM90_TILES_CUH
#define EF_CUDA_ATTENTION_SM90_TILES_CUH

#include "cuda/attention/sm90/parameters.h"
#include "cuda/common/tile_statistics.cuh"
#include "cuda/ptx/sm90.cuh"
#include "cuda/ptx/wgmma.cuh"

// Rows x Width 16-bit elements, in swizzled slabs of 64 columns.
template <int Rows, int Width> struct Slabs {
    char at[Width / 64][Rows][128];

    __device__ __forceinline__ char *byte(unsigned row, unsigned offset) {
        return at[offset / 128][row] + (offset % 128 ^ row % 8 * 16);
    }
};

struct Corner {
    int batch, head, row;
};

// The TMA fills in zeros for whatever lies outside the tensor.
template <int Rows, int Width>
__device__ __forceinline__ void load_tile(Slabs<Rows, Width> &tile, const CUtensorMap &map,
                                          Corner corner, uint32_t barrier, int column = 0,
                                          int slabs = Width / 64) {
#pragma unroll
    for (int slab = 0; slab < Width / 64; slab++)
        if (slab < slabs)
            tma_load_4d(shared_address(tile.at[slab]), map,
                        {column + 64 * slab, corner.row, corner.head, corner.batch}, barrier);
}

// Named barriers. 0 is __syncthreads, and the last two have one name for each warpgroup.
enum { ds_barrier = 1, clearing_barrier = 2, starting_barrier = 5 };

// Rows past a sequence's length may hold NaN, which a weight of 0 would not remove. Each warpgroup
// clears them all, so that it need not wait for another.
template <int Rows, int Width>
__device__ __forceinline__ void clear_rows(Slabs<Rows, Width> &tile, int first, int group) {
    if (__all_sync(~0u, first >= Rows)) return;
#pragma unroll 1
    for (int piece = 8 * first + threadIdx.x % warpgroup_threads; piece < 8 * Rows;
         piece += warpgroup_threads)
#pragma unroll
        for (int slab = 0; slab < Width / 64; slab++)
            reinterpret_cast<uint4 *>(tile.at[slab])[piece] = {};
    fence_proxy_async();
    bar_sync(clearing_barrier + group, warpgroup_threads);
}

// Starts d = a b^T, for the 64 rows of a that belong to the warpgroup.
template <typename Element, int ARows, int BRows, int Width>
__device__ __forceinline__ void start_scores(float (&d)[BRows / 2], const Slabs<ARows, Width> &a,
                                             int group, const Slabs<BRows, Width> &b) {
    const uint64_t left = describe<false>(shared_address(a.at[0][64 * group]));
    const uint64_t right = describe<false>(shared_address(&b));
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < Width / 16; k++) {
        const int in_slab = k % 4 * depth_bytes<false>;
        wgmma<Element, false, false>(d, left + (k / 4 * sizeof a.at[0] + in_slab) / 16,
                                     right + (k / 4 * sizeof b.at[0] + in_slab) / 16, k > 0);
    }
    wgmma_commit();
}

// Starts d += weights b.
template <typename Element, int Count, int Rows, int Width>
__device__ __forceinline__ void start_weighted_sum(float (&d)[Count], uint32_t (&weights)[Rows / 4],
                                                   const Slabs<Rows, Width> &b) {
    const uint64_t right = describe<true, Rows>(shared_address(&b));
    pin(d);
    pin(weights);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < Rows / 16; k++)
        wgmma_from_registers<Element>(d, weights + 4 * k, right + k * depth_bytes<true> / 16);
    wgmma_commit();
}

// Accumulators, rounded in pairs, are the A operand of a following product as they stand.
template <typename Element, int Count>
__device__ __forceinline__ void pack_all(uint32_t (&words)[Count / 2],
                                         const float (&values)[Count]) {
#pragma unroll
    for (int i = 0; i < Count / 2; i++) words[i] = pack<Element>(values[2 * i], values[2 * i + 1]);
}

// ---- Results

__device__ __forceinline__ int64_t offset_in(const ef_heads &tensor, int64_t batch, int64_t head,
                                             int64_t row, int64_t column = 0) {
    return ef_row_offset(&tensor, batch, head, row) + column * tensor.column_stride;
}

// One batch entry, as [heads, rows, columns].
__device__ __forceinline__ ef_matrix entry_of(const ef_heads &tensor, int64_t batch) {
    return {tensor.data + batch * tensor.batch_stride * element_size(tensor.dtype),
            tensor.head_stride, tensor.row_stride, tensor.column_stride, tensor.dtype};
}

// Afterwards lane l of each four holds what was word l of all four.
__device__ __forceinline__ void transpose_among_four(uint32_t (&words)[4], int lane) {
#pragma unroll
    for (int bit = 1; bit <= 2; bit *= 2)
#pragma unroll
        for (int pair = 0; pair < 2; pair++) {
            uint32_t &low = words[pair * (3 - bit)], &high = words[pair * (3 - bit) + bit];
            const uint32_t other = __shfl_xor_sync(~0u, lane & bit ? low : high, bit);
            low = lane & bit ? other : low;
            high = lane & bit ? high : other;
        }
}

// Stores factor times the thread's upper (0) or lower (1) row at `offset`, if `columns` is
// positive. The target has aligned rows of Element or f32, with room for whole pieces of 8 columns.
template <typename Element, int Count>
__device__ __forceinline__ void store_row(const ef_heads &target, int64_t offset, int columns,
                                          const float (&d)[Count], int half, float factor) {
    const int lane = fresh_lane() % 4;
    const float *const values = d + 2 * half;
    if (target.dtype == EF_F32) {
        float2 *const row = reinterpret_cast<float2 *>(target.data + 4 * offset) + lane;
#pragma unroll
        for (int i = 0; i < Count; i += 4)
            if (2 * i < columns) row[i] = {factor * values[i], factor * values[i + 1]};
        return;
    }
    uint4 *const row = reinterpret_cast<uint4 *>(target.data + 2 * offset) + lane;
#pragma unroll
    for (int i = 0; i < Count; i += 16) {
        uint32_t words[4];
#pragma unroll
        for (int j = 0; j < 4; j++)
            words[j] = pack<Element>(factor * values[i + 4 * j], factor * values[i + 4 * j + 1]);
        transpose_among_four(words, lane);
        if (2 * i + 8 * lane < columns) row[i / 4] = {words[0], words[1], words[2], words[3]};
    }
}

__device__ __forceinline__ void write_lse_of(const ef_attention_problem &problem, int batch,
                                             int head, int row, Statistic whole) {
    write_lse({entry_of(problem.lse, batch), entry_of(problem.lse_remainder, batch)}, head, row,
              whole);
}

// What a sum of exp(score - part) times values is worth beside a maximum of `whole`.
__device__ __forceinline__ float rebase(float part, float whole) {
    return exponential(part - base_of(whole));
}

// A row that sees nothing has an output of 0.
__device__ __forceinline__ float normalizer(Statistic whole) {
    return whole.sum == 0 ? 0 : reciprocal(whole.sum);
}

#endif
