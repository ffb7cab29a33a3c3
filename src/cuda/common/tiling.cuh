// Which part of a problem a thread takes.
#ifndef EF_CUDA_COMMON_TILING_CUH
#define EF_CUDA_COMMON_TILING_CUH

#include "cuda/common/parameters.h"
#include "cuda/common/pointwise.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/ptx/sm80.cuh"

// A thread's position in an ef_tiling.
struct Seat {
    int64_t tile[EF_AXES];
    int lane[EF_AXES];      // within the tile
    int64_t index[EF_AXES]; // among the threads of all tiles
};

__device__ __forceinline__ int64_t count_tiles(const ef_tiling &tiling) {
    return tiling.tiles[EF_BATCH_AXIS] * tiling.tiles[EF_ROW_AXIS] * tiling.tiles[EF_COLUMN_AXIS];
}

__device__ __forceinline__ Seat find_seat(const ef_tiling &tiling, uint64_t tile) {
    Seat seat;
    unsigned thread = threadIdx.x;
#pragma unroll
    for (int axis = EF_COLUMN_AXIS; axis >= 0; axis--) {
        const uint64_t outer = axis == EF_BATCH_AXIS ? 0 : tile / tiling.tiles[axis];
        seat.tile[axis] = tile - outer * tiling.tiles[axis];
        seat.lane[axis] = thread & ((1 << tiling.bits[axis]) - 1);
        seat.index[axis] = (seat.tile[axis] << tiling.bits[axis]) + seat.lane[axis];
        tile = outer;
        thread >>= tiling.bits[axis];
    }
    return seat;
}

// `count`, limited to [0, most].
__device__ __forceinline__ int clamp_count(int64_t count, int most) {
    return count < 0 ? 0 : count > most ? most : int(count);
}

// The thread's EF_THREAD_ROWS rows, which interleave with those of the others in its tile.
__device__ __forceinline__ Place find_rows(const ef_tiling &tiling, const Seat &seat, int64_t batch,
                                           int64_t rows) {
    const int bits = tiling.bits[EF_ROW_AXIS];
    Place place = {};
    place.batch = seat.index[EF_BATCH_AXIS];
    place.row = (seat.tile[EF_ROW_AXIS] * EF_THREAD_ROWS << bits) + seat.lane[EF_ROW_AXIS];
    place.row_step = 1 << bits;
    if (place.batch < batch)
        place.rows = clamp_count((rows - place.row + place.row_step - 1) >> bits, EF_THREAD_ROWS);
    return place;
}

// How many columns the first chunk of a dense row must lack for the others to be aligned.
__device__ __forceinline__ int find_head(const ef_matrix &matrix, int64_t batch, int64_t row) {
    const int size_bits = __ffs(element_size(matrix.dtype)) - 1;
    const uint64_t element = (reinterpret_cast<uintptr_t>(matrix.data) >> size_bits) +
                             batch * matrix.batch_stride + row * matrix.row_stride;
    return element % EF_CHUNK;
}

// Moves `place` to a chunk of its rows, which may lie past their end.
__device__ __forceinline__ Place at_chunk(Place place, int64_t chunk, int head, int64_t columns) {
    const int64_t start = chunk * EF_CHUNK - head;
    place.column = start < 0 ? 0 : start;
    place.columns = clamp_count(columns - place.column, start < 0 ? EF_CHUNK - head : EF_CHUNK);
    return place;
}

#endif
