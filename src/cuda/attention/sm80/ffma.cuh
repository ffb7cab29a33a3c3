// The same GEMMs for f32, by plain multiply-adds, since tensor cores would round it to TF32. The
// accumulators lie as mma.sync's do, so all that comes between the GEMMs stays the same.
//
// An operand gives four elements from k on, for two rows or columns of the result: the thread's in
// block i of 16 rows, or in group i of 8 columns.
#ifndef EF_CUDA_ATTENTION_SM80_FFMA_CUH
#define EF_CUDA_ATTENTION_SM80_FFMA_CUH

#include "cuda/attention/sm80/mma.cuh"

template <> struct WarpGemm<float> {
    using Pair = float[2][4];

    static __device__ __forceinline__ void read_four(float (&values)[4], const void *first) {
        const float4 vector = *static_cast<const float4 *>(first);
        values[0] = vector.x, values[1] = vector.y, values[2] = vector.z, values[3] = vector.w;
    }

    // Steps of 8 rows keep the swizzle, so they are added outside it, as constants.
    template <RowsAlong Axis, int Rows, int Width>
    static __device__ __forceinline__ auto operand(SwizzledTile<Rows, Width> &tile, int lane,
                                                   int row = 0, int column = 0) {
        return [=, &tile](Pair &pair, int i, unsigned k) {
            if constexpr (Axis == RowsAlong::k) {
#pragma unroll
                for (int j = 0; j < 4; j++) {
                    const char *const two =
                        tile.byte(k % 8 + j, 4 * (column + 8 * i + 2 * (lane % 4))) +
                        128 * (row + k / 8 * 8);
                    const float2 values = *reinterpret_cast<const float2 *>(two);
                    pair[0][j] = values.x, pair[1][j] = values.y;
                }
            } else {
#pragma unroll
                for (int j = 0; j < 2; j++)
                    read_four(pair[j],
                              Axis == RowsAlong::m
                                  ? tile.byte(lane / 4, 4 * k) + 128 * (row + 16 * i + 8 * j)
                                  : tile.byte(2 * (lane % 4) + j, 4 * k) + 128 * (row + 8 * i));
            }
        };
    }

    template <int Rows, int Columns> struct Stored {
        float at[Rows][Columns];

        // Row top + down, where `top` is a multiple of 8. The XOR spreads rows over the banks.
        __device__ __forceinline__ float *element(int top, int down, int column) {
            return &at[top + down][column ^ 4 * down % Columns];
        }

        template <int Count>
        __device__ __forceinline__ void store(const float (&d)[Count], int lane, int row,
                                              int column) {
#pragma unroll
            for (int i = 0; i < Count; i += 2)
                *reinterpret_cast<float2 *>(
                    element(row + i / 2 % 2 * 8, lane / 4, column + i / 4 * 8 + 2 * (lane % 4))) = {
                    d[i], d[i + 1]};
        }

        __device__ __forceinline__ auto rows_from(int row, int lane) {
            return [=](Pair &pair, int i, unsigned k) {
#pragma unroll
                for (int j = 0; j < 2; j++)
                    read_four(pair[j], element(row + 16 * i + 8 * j, lane / 4, k));
            };
        }

        __device__ __forceinline__ auto columns_from(int column, int lane) {
            return [=](Pair &pair, int i, unsigned k) {
#pragma unroll
                for (int j = 0; j < 8; j++)
                    pair[j / 4][j % 4] =
                        *element(k / 8 * 8, k % 8 + j % 4, column + 16 * i + j / 4 * 8 + lane / 4);
            };
        }
    };

    template <int K, int Blocks, int Count, typename A, typename B>
    static __device__ __forceinline__ void multiply(float (&d)[Blocks][Count], A a, B b) {
#pragma unroll 1
        for (unsigned eight = 0; eight < K; eight += 8)
#pragma unroll
            for (int four = 0; four < 8; four += 4) {
                const unsigned k = eight / 8 * 8 | four;
                Pair left[Blocks], right;
#pragma unroll
                for (int m = 0; m < Blocks; m++) a(left[m], m, k);
#pragma unroll
                for (int n = 0; n < Count / 4; n++) {
                    b(right, n, k);
#pragma unroll
                    for (int j = 0; j < 4; j++)
#pragma unroll
                        for (int i = 0; i < 4 * Blocks; i++) {
                            float &sum = d[i / 4][4 * n + i % 4];
                            sum = fmaf(left[i / 4][i / 2 % 2][j], right[i % 2][j], sum);
                        }
                }
            }
    }
};

#endif
