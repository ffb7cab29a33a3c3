// Attention's operands, in global memory and as tiles in shared memory and in registers.
#ifndef EF_CUDA_ATTENTION_TILES_CUH
#define EF_CUDA_ATTENTION_TILES_CUH

#include "backend/attention.h"
#include "cuda/common/pointwise_math.cuh"

__device__ __forceinline__ int64_t offset_in(const ef_heads &tensor, int64_t batch, int64_t head,
                                             int64_t row, int64_t column = 0) {
    return ef_row_offset(&tensor, batch, head, row) + column * tensor.column_stride;
}

// One batch entry, as [heads, rows, columns].
__device__ __forceinline__ ef_matrix entry_of(const ef_heads &tensor, int64_t batch) {
    return {tensor.data + batch * tensor.batch_stride * element_size(tensor.dtype),
            tensor.head_stride, tensor.row_stride, tensor.column_stride, tensor.dtype};
}

// Rows x Columns 16-bit elements in the 128-byte swizzle. Each 64 columns are an atom, in which the
// index of a row's 16-byte pieces is XORed with the row's, modulo 8.
template <int Rows, int Columns> struct SwizzledTile {
    char at[Columns / 64][Rows][128];

    __device__ __forceinline__ char *byte(unsigned row, unsigned offset) {
        return at[offset / 128][row] + (offset % 128 ^ row % 8 * 16);
    }
};

struct TileCoord {
    int batch, head, row;
};

// Accumulators, rounded in pairs, are the A operand of a following MMA as they stand.
template <typename Element, int Count>
__device__ __forceinline__ void pack_all(uint32_t (&words)[Count / 2],
                                         const float (&values)[Count]) {
#pragma unroll
    for (int i = 0; i < Count / 2; i++) words[i] = pack<Element>(values[2 * i], values[2 * i + 1]);
}

#endif
