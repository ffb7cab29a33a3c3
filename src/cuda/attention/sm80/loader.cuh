// Copies tiles of attention's operands into shared memory by cp.async, with zeros for whatever lies
// outside a sequence or past a head dimension. All the block's threads take part.
#ifndef EF_CUDA_ATTENTION_SM80_LOADER_CUH
#define EF_CUDA_ATTENTION_SM80_LOADER_CUH

#include "cuda/attention/score_tile.cuh"
#include "cuda/common/ragged_copy.cuh"

template <typename Element, int Rows, int Columns>
using TileOf = SwizzledTile<Rows, (Columns * sizeof(Element) + 127) / 128 * 64>;

// Rows of an operand in global memory. All but the count are in bytes.
struct StridedRows {
    const char *first;
    int64_t stride;
    int count, bytes;

    __device__ __forceinline__ StridedRows from(int row, int byte = 0) const {
        return {first + row * stride + byte, stride, count - row, bytes - byte};
    }
};

template <typename Element>
__device__ __forceinline__ StridedRows rows_of(const ef_heads &tensor, TileCoord first, int count,
                                               int64_t columns) {
    constexpr int size = sizeof(Element);
    return {tensor.data + size * ef_row_offset(&tensor, first.batch, first.head, first.row),
            size * tensor.row_stride, count, size * int(columns)};
}

// Neighbouring threads take the 16-byte pieces of a row, a whole cache line or two at a time.
template <int Threads, int Rows, int Columns> struct Loader {
    static constexpr int row_threads = Threads > 8 * Rows ? Threads / Rows : 8;
    static constexpr int rows_apart = Threads / row_threads, bytes_apart = 16 * row_threads;
    static_assert(bytes_apart <= 2 * Columns);

    int top, left; // the thread's first row, and its first byte of that
    uint32_t corner;

    __device__ __forceinline__ explicit Loader(SwizzledTile<Rows, Columns> &tile) {
        const unsigned thread = fresh_thread() & (Threads - 1);
        top = thread / row_threads, left = thread % row_threads * 16;
        corner = shared_address(tile.byte(top, left));
    }

    __device__ __forceinline__ uint32_t target(int down, int across) const {
        return corner + down * 128 + across * Rows;
    }

    // Row r has `bytes` bytes at row_at(r), if has_row(r).
    template <typename HasRow, typename RowAt>
    __device__ __forceinline__ void gather(int bytes, HasRow has_row, RowAt row_at) const {
#pragma unroll 1
        for (int down = 0; down < Rows; down += rows_apart) {
            const char *const source = row_at(top + down) + left;
            const int rest = has_row(top + down) ? bytes - left : 0;
#pragma unroll
            for (int across = 0; across < 2 * Columns; across += bytes_apart)
                copy_ragged_chunk(target(down, across), source + across, rest - across);
        }
    }

    __device__ __forceinline__ void copy(const StridedRows &rows) const {
        if (rows.count < Rows || rows.bytes % 16)
            return gather(
                rows.bytes, [=](int row) { return row < rows.count; },
                [=](int row) { return rows.first + row * rows.stride; });
        const char *source = rows.first + top * rows.stride + left;
#pragma unroll
        for (int down = 0; down < Rows; down += rows_apart, source += rows_apart * rows.stride)
#pragma unroll
            for (int across = 0; across < 2 * Columns; across += bytes_apart)
                cp_async_or_clear(target(down, across), source + across,
                                  left + across < rows.bytes);
    }
};

template <int Threads, int Rows, int Columns>
__device__ __forceinline__ auto loader_of(SwizzledTile<Rows, Columns> &tile) {
    return Loader<Threads, Rows, Columns>(tile);
}

// Whichever of the bias and the mask is staged, for the tile's queries and keys.
template <int Threads, int Queries, int Keys, typename Place>
__device__ __forceinline__ void load_staged(SwizzledTile<Queries, Keys> &tile,
                                            const ef_attention_parameters &parameters,
                                            const Place &place) {
    const bool is_bias = parameters.scoring.staged == EF_STAGED_BIAS;
    const ef_heads &tensor = is_bias ? parameters.problem.bias : parameters.problem.mask;
    loader_of<Threads>(tile).gather(
        min(place.work.keys - place.key, Keys) * (1 + is_bias),
        [&](int x) { return place.has_query(x); },
        [&](int x) { return tensor.data + place.offset(tensor, x, 0) * (1 + is_bias); });
}

#endif
