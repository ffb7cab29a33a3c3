// Copies dense rows at the speed of memory, however the source and the destination are aligned.
//
// A thread writes aligned vectors of 16 bytes. It cuts each out of the two aligned vectors of the
// source that hold it; its neighbour loads one of those too, so half of the loads hit L1. Where
// that would reach outside the row, it copies word by word instead.
#include "cuda/common/tiling.cuh"

constexpr int vector_bytes = sizeof(uint4);

__device__ __forceinline__ int misalignment(const char *address) {
    return reinterpret_cast<uintptr_t>(address) % vector_bytes;
}

// The 16 bytes that start `shift` bytes into low:high, for an even shift under 16.
__device__ __forceinline__ uint4 cut_vector(uint4 low, uint4 high, int shift) {
    uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < 6; i++) words[i] = shift & 8 ? words[i + 2] : words[i];
#pragma unroll
    for (int i = 0; i < 5; i++) words[i] = shift & 4 ? words[i + 1] : words[i];
#pragma unroll
    for (int i = 0; i < 4; i++) words[i] = __funnelshift_r(words[i], words[i + 1], shift % 4 * 8);
    return make_uint4(words[0], words[1], words[2], words[3]);
}

// Copies the part of the 16 bytes from `start` that lies inside the row.
__device__ __forceinline__ void copy_edge(const char *source, char *destination, int64_t start,
                                          int64_t row_bytes) {
    uint16_t words[vector_bytes / 2];
    const int first = start < 0 ? -start / 2 : 0;
    const int end = clamp_count(row_bytes - start, vector_bytes) / 2;
#pragma unroll
    for (int i = 0; i < vector_bytes / 2; i++)
        words[i] =
            i >= first && i < end ? reinterpret_cast<const uint16_t *>(source + start)[i] : 0;
#pragma unroll
    for (int i = 0; i < vector_bytes / 2; i++)
        if (i >= first && i < end) reinterpret_cast<uint16_t *>(destination + start)[i] = words[i];
}

// One vector of the destination.
struct Piece {
    const char *source_row;
    char *destination_row;
    int64_t start; // in bytes from the start of the row; may be negative
    int shift;     // the source's misalignment there
    bool present;  // part of it is in the matrix
    bool interior; // all of it is, and so are the aligned vectors of the source
};

// Vector `index` of row i of the place.
__device__ __forceinline__ Piece find_piece(const ef_copy_parameters &copy, const Place &place,
                                            int i, int64_t index) {
    const int64_t batch = place.batch, row = place.row + i * place.row_step;
    Piece piece;
    piece.source_row =
        copy.source + batch * copy.source_batch_stride + row * copy.source_row_stride;
    piece.destination_row = copy.destination + batch * copy.destination_batch_stride +
                            row * copy.destination_row_stride;
    piece.start = index * vector_bytes - misalignment(piece.destination_row);
    piece.shift = misalignment(piece.source_row + piece.start);
    piece.present = i < place.rows && piece.start < copy.row_bytes;
    const int64_t window = piece.start - piece.shift;
    piece.interior = piece.present && window >= 0 &&
                     window + (piece.shift ? 2 : 1) * vector_bytes <= copy.row_bytes;
    return piece;
}

extern "C" __global__ void __launch_bounds__(EF_TILE_THREADS, 3)
    ef_copy_rows(const __grid_constant__ ef_copy_parameters copy) {
    griddepcontrol_launch_and_wait();
    for (int64_t tile = blockIdx.x; tile < count_tiles(copy.tiling); tile += gridDim.x) {
        const Seat seat = find_seat(copy.tiling, tile);
        const Place place = find_rows(copy.tiling, seat, copy.batch, copy.rows);

        uint4 low[EF_THREAD_ROWS] = {}, high[EF_THREAD_ROWS] = {};
#pragma unroll
        for (int i = 0; i < EF_THREAD_ROWS; i++) {
            const Piece piece = find_piece(copy, place, i, seat.index[EF_COLUMN_AXIS]);
            const uint4 *window =
                reinterpret_cast<const uint4 *>(piece.source_row + piece.start - piece.shift);
            if (piece.interior) low[i] = window[0];
            if (piece.interior && piece.shift) high[i] = window[1];
        }

#pragma unroll
        for (int i = 0; i < EF_THREAD_ROWS; i++) {
            const Piece piece = find_piece(copy, place, i, seat.index[EF_COLUMN_AXIS]);
            if (piece.interior)
                *reinterpret_cast<uint4 *>(piece.destination_row + piece.start) =
                    cut_vector(low[i], high[i], piece.shift);
            else if (piece.present)
                copy_edge(piece.source_row, piece.destination_row, piece.start, copy.row_bytes);
        }
    }
}
