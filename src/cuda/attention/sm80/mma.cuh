// A warp's GEMMs on mma.sync. An operand is a function that gives the fragment of 16 x 16 elements
// with index i along M or N, and index k along K.
#ifndef EF_CUDA_ATTENTION_SM80_MMA_CUH
#define EF_CUDA_ATTENTION_SM80_MMA_CUH

#include "cuda/attention/tiles.cuh"
#include "cuda/ptx/sm80.cuh"

// What the rows of an operand's tile run along. Its columns run along K, or else along N.
enum class RowsAlong { m, n, k };

template <typename Element> struct WarpGemm {
    using Words = uint32_t[4];

    // The part of a tile from `row` and `column` on.
    template <RowsAlong Axis, int Rows, int Width>
    static __device__ __forceinline__ auto operand(SwizzledTile<Rows, Width> &tile, int lane,
                                                   int row = 0, int column = 0) {
        // The four matrices of an ldmatrix go down and then across, unless the rows run along N.
        const int down = Axis == RowsAlong::n ? lane / 16 * 8 + lane % 8 : lane % 16;
        const int across = Axis == RowsAlong::n ? 2 * (lane & 8) : lane & 16;
        const uint32_t own = tile.byte(down, across) - tile.at[0][0];
        const uint32_t start = shared_address(&tile) + 128 * row;
        return [=](Words &words, int i, int k) {
            const int below = Axis == RowsAlong::k ? k : i, right = Axis == RowsAlong::k ? i : k;
            // Steps of 16 rows or 64 columns keep the swizzle, so they become constant offsets.
            const unsigned left = 2 * column + right % 4 * 32;
            ldmatrix<Axis == RowsAlong::k>(
                words,
                start + (own ^ left % 128) + ((left / 128 + right / 4) * Rows + 16 * below) * 128);
        };
    }

    template <int Blocks, int Count>
    static __device__ __forceinline__ auto operand(const uint32_t (&registers)[Blocks][Count]) {
        return [&](Words &words, int i, int k) {
#pragma unroll
            for (int j = 0; j < 4; j++) words[j] = registers[i][4 * k + j];
        };
    }

    // Accumulators, rounded in pairs, are an A operand as they stand.
    template <int Blocks, int Count>
    static __device__ __forceinline__ auto operand(const float (&d)[Blocks][Count]) {
        struct Packed {
            uint32_t words[Blocks][Count / 2];
        } packed;
#pragma unroll
        for (int i = 0; i < Blocks; i++) pack_all<Element>(packed.words[i], d[i]);
        return [=](Words &words, int i, int k) { operand(packed.words)(words, i, k); };
    }

    // Accumulators that are kept in shared memory, to be an A operand. Each word of the 32 lanes is
    // a dense 8 x 8 matrix as it stands, so neither storing nor ldmatrix meets a bank conflict.
    template <int Rows, int Columns> struct Stored {
        uint32_t at[Rows / 16][Columns / 16][4][32];

        template <int Count>
        __device__ __forceinline__ void store(const float (&d)[Count], int lane, int row,
                                              int column) {
#pragma unroll
            for (int i = 0; i < Count / 2; i++)
                at[row / 16][column / 16 + i / 4][i % 4][lane] =
                    pack<Element>(d[2 * i], d[2 * i + 1]);
        }

        __device__ __forceinline__ auto rows_from(int row, int lane) {
            const uint32_t own = shared_address(at[row / 16]) + 16 * lane;
            return [=](Words &words, int i, int k) {
                ldmatrix<false>(words, own + 32 * Columns * i + 512 * k);
            };
        }

        // Transposed, so the second and third matrices change places.
        __device__ __forceinline__ auto columns_from(int column, int lane) {
            const uint32_t own = shared_address(at[0][column / 16]) +
                                 16 * (lane % 8 + (lane & 8) * 2 + (lane & 16) / 2);
            return [=](Words &words, int i, int k) {
                ldmatrix<true>(words, own + 32 * Columns * k + 512 * i);
            };
        }
    };

    // d += a b, where d has Blocks of 16 rows, and 2 Count columns.
    template <int K, int Blocks, int Count, typename A, typename B>
    static __device__ __forceinline__ void multiply(float (&d)[Blocks][Count], A a, B b) {
#pragma unroll
        for (int k = 0; k < K / 16; k++) {
            Words left[Blocks], right;
#pragma unroll
            for (int m = 0; m < Blocks; m++) a(left[m], m, k);
#pragma unroll
            for (int n = 0; n < Count / 8; n++) {
                b(right, n, k);
#pragma unroll
                for (int m = 0; m < Blocks; m++) mma_sync<Element>(d[m] + 8 * n, left[m], right);
            }
        }
    }
};

#endif
