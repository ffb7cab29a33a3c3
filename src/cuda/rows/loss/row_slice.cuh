// How a group of threads walks along one row.
#ifndef EF_CUDA_ROWS_LOSS_ROW_SLICE_CUH
#define EF_CUDA_ROWS_LOSS_ROW_SLICE_CUH

#include "cuda/common/tiling.cuh"
#include "cuda/rows/loss/parameters.h"
#include "math/loss_formula.h"

constexpr int turn_chunks = sizeof(ef_real) == 4 ? EF_LOSS_TURN_CHUNKS : 1;
using Turn = Fragment<ef_real, turn_chunks, EF_CHUNK>;
using Chunk = Fragment<ef_real, 1, EF_CHUNK>;

__device__ __forceinline__ ef_row_group one_warp() { return {0, 5}; }

// One row as a matrix in which both axes run along it, so that a Place can take spaced chunks.
__device__ __forceinline__ ef_matrix unrolled(ef_matrix matrix, int64_t batch, int64_t row) {
    matrix.data +=
        (batch * matrix.batch_stride + row * matrix.row_stride) * element_size(matrix.dtype);
    matrix.row_stride = matrix.column_stride;
    return matrix;
}

// A thread's slice of a row. In each turn the group takes turn_chunks runs of aligned chunks. Turn
// -1 is what comes before the first chunk, and turn `turns` is what follows the last.
struct RowSlice {
    int rank, bits;
    int head, tail;
    int64_t chunks, turns;

    __device__ __forceinline__ RowSlice(const ef_matrix &row, int64_t columns, ef_row_group group) {
        bits = group.bits;
        rank = threadIdx.x >> group.first_bit & ((1 << bits) - 1);
        const int misplaced = row.column_stride == 1 ? find_head(row, 0, 0) : 0;
        head = clamp_count(columns, -misplaced & (EF_CHUNK - 1));
        tail = (columns - head) % EF_CHUNK;
        chunks = (columns - head) / EF_CHUNK;
        turns = (((chunks + (1 << bits) - 1) >> bits) + turn_chunks - 1) / turn_chunks;
    }

    // It has no rows if the thread has nothing to do.
    __device__ __forceinline__ Place at(int64_t turn) const {
        if (turn < 0) return {0, 0, 0, 0, rank == 0 && head > 0, head};
        if (turn == turns)
            return {0, 0, head + chunks * EF_CHUNK, 0, rank == (1 << bits) - 1 && tail > 0, tail};
        const int64_t first = (turn * turn_chunks << bits) + rank;
        const int rows = clamp_count((chunks - first + (1 << bits) - 1) >> bits, turn_chunks);
        return {0, 0, head + first * EF_CHUNK, EF_CHUNK << bits, rows, EF_CHUNK};
    }
};

// Chunk i of a place, from a dense vector over the classes.
__device__ __forceinline__ Chunk per_class(const ef_matrix &vector, int64_t first,
                                           const Place &place, int i) {
    const ef_matrix dense = {vector.data, 0, 0, 1, sizeof(ef_real) == 4 ? EF_F32 : EF_F64};
    Chunk values;
    load_fragment(dense, {0, 0, first + place.column + i * place.row_step, 0, 1, place.columns},
                  values);
    return values;
}

// Calls visit(i, values) on each chunk that the place has.
template <typename Visit>
__device__ __forceinline__ void for_chunks(Turn &values, const Place &place, Visit visit) {
#pragma unroll
    for (int i = 0; i < turn_chunks; i++)
        if (i == 0 || i < place.rows) visit(i, values.at[i]);
}

#endif
