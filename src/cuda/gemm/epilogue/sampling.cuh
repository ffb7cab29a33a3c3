// Lets the accumulators compete to be their rows' classes, and stores nothing.
//
// A row lies in only four lanes, and decoding has few rows. So a warp turns eight at a time through
// shared memory, and then all its lanes share each of those that exist.
#ifndef EF_CUDA_GEMM_EPILOGUE_SAMPLING_CUH
#define EF_CUDA_GEMM_EPILOGUE_SAMPLING_CUH

#include "cuda/gemm/epilogue/tile.cuh"
#include "cuda/rows/sampling/compete.cuh"

template <typename Tile> struct SamplingEpilogue : EpilogueDefaults {
    using Params = ef_sampling_params;
    static constexpr int staged_rows = 8;
    static_assert(Tile::columns == warp_threads * EF_LANE_CLASSES && Tile::span >= Tile::columns &&
                  Tile::blocks <= 2);

    uint64_t stream;
    uint64_t own_leader = 0; // each lane loads that of one of the warp's rows

    // Of the warp's rows, which are 16 in each block.
    static __device__ __forceinline__ int row_at(const Tile &tile, int index) {
        return tile.row + tile.warp_row(index / 16) + index % 16;
    }

    // Swizzled, so that the rows which half a warp writes at once have different banks.
    static __device__ __forceinline__ float *staged(const Tile &tile, int row, int column) {
        return reinterpret_cast<float *>(tile.staging) + row * Tile::columns +
               (column ^ row % 4 * 8);
    }

    __device__ __forceinline__ void prepare(const Params &params, const Tile &tile) {
        stream = ef_sampling_stream(&params.sampling);
        if (row_at(tile, tile.lane) < tile.shape.m)
            own_leader = read_leader(params.sampling, row_at(tile, tile.lane));
    }

    // `first` is the index of the first staged row among the warp's.
    __device__ __forceinline__ void finish_staged(const Params &params, const Tile &tile,
                                                  int first) const {
        const ef_matrix &bias = params.bias;
        const int group = unsigned(tile.column) / EF_LANE_CLASSES + tile.lane;
#pragma unroll 1
        for (int i = 0, row = row_at(tile, first); i < staged_rows && row < tile.shape.m;
             i++, row++) {
            const float4 sums =
                *reinterpret_cast<const float4 *>(staged(tile, i, EF_LANE_CLASSES * tile.lane));
            float logits[] = {sums.x, sums.y, sums.z, sums.w};
            if (bias.dtype)
#pragma unroll
                for (int j = 0; j < EF_LANE_CLASSES; j++) {
                    const int column = min(EF_LANE_CLASSES * group + j, tile.shape.n - 1);
                    logits[j] += load_element<float>(bias.data, bias.dtype,
                                                     ef_offset_in(&bias, 0, row, column));
                }
            compete_in_warp(params.sampling, stream, tile.shape.n, row, group, logits,
                            __shfl_sync(~0u, own_leader, first + i));
        }
    }

    // The loop is rolled, and only its stores are written out for each choice of registers.
    __device__ __forceinline__ void finish(const Params &params, const Tile &tile,
                                           typename Tile::Accumulators &accumulators) const {
#pragma unroll 1
        for (int part = 0; part < 2 * Tile::blocks; part++) {
            if (row_at(tile, staged_rows * part) >= tile.shape.m) return;
#pragma unroll
            for (int each = 0; each < 2 * Tile::blocks; each++)
                if (each == part)
#pragma unroll
                    for (int column = 0; column < Tile::columns; column += 8) {
                        const float *pair = &accumulators[each / 2][column / 2 + each % 2 * 2];
                        *reinterpret_cast<float2 *>(
                            staged(tile, tile.lane / 4, column + tile.thread_column())) = {pair[0],
                                                                                           pair[1]};
                    }
            __syncwarp();
            finish_staged(params, tile, staged_rows * part);
            __syncwarp();
        }
    }
};

#endif
