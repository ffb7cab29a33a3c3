// Brings a warp's 16 rows of a 16-bit matrix into the layout of its accumulators. They come through
// its staging memory, by cp.async and ldmatrix, and so take no registers on the way.
#ifndef EF_CUDA_GEMM_EPILOGUE_STAGED_ROWS_CUH
#define EF_CUDA_GEMM_EPILOGUE_STAGED_ROWS_CUH

#include "cuda/common/pointwise_math.cuh"
#include "cuda/gemm/epilogue/tile.cuh"

// At most `Columns` of them, from column `first` of the staging memory on. What does not exist
// reads as anything.
template <int Columns, typename Tile> struct StagedRows {
    const Tile &tile;
    int first = 0;

    // Where a chunk of 8 elements lies. The XOR spreads a column's rows over the banks.
    __device__ __forceinline__ unsigned place(unsigned row, unsigned chunk) const {
        return ((first / 64 + chunk / 8) * 16 + row) * 128 + (chunk ^ row) % 8 * 16;
    }

    // Before the first request, since a store may still be reading the memory.
    __device__ __forceinline__ void claim() const {
        Tile::Store::wait_for_staging();
        __syncwarp();
    }

    // start(down) gives the first element of the row so far below `top`, counted from the matrix's.
    // Those and `columns` are multiples of 8.
    template <typename Start>
    __device__ __forceinline__ void request(const ef_matrix &matrix, int top, int columns,
                                            Start start) const {
        const uint16_t *const data = reinterpret_cast<const uint16_t *>(matrix.data);
        const int rows = min(tile.shape.m - top, 16), lane = tile.lane;
        if (uintptr_t(data) % sizeof(uint4) == 0) {
#pragma unroll 1
            for (int row = lane / 8; row < rows; row += 4) {
                const uint16_t *const source = data + start(row) + lane % 8 * 8;
                const uint32_t target = shared_address(tile.staging) + place(row, lane % 8);
#pragma unroll
                for (int across = 0; across < Columns; across += 64)
                    if (lane % 8 * 8 + across < columns)
                        cp_async(target + across * 16 * sizeof *data, source + across);
            }
        } else { // the choice of a kernel may not depend on an address
#pragma unroll 1
            for (int row = 0; row < rows; row++)
#pragma unroll 1
                for (int across = lane; across < min(columns, Columns); across += 32)
                    reinterpret_cast<uint16_t *>(tile.staging +
                                                 place(row, across / 8))[across % 8] =
                        data[start(row) + across];
        }
    }

    __device__ __forceinline__ void await() const {
        cp_async_wait_all();
        __syncwarp();
    }

    // The thread's part of 16 columns, in the order of its 8 accumulators for those.
    template <typename Element>
    __device__ __forceinline__ void read(int across, float (&values)[8]) const {
        uint32_t words[4];
        ldmatrix<false>(words, shared_address(tile.staging) +
                                   place(tile.lane % 16, across / 8 + tile.lane / 16));
#pragma unroll
        for (int i = 0; i < 8; i++) values[i] = unpack<Element>(words[i / 2], i % 2);
    }
};

#endif
