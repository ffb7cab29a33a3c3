// Finds a block's tile, and copies operands between it and global memory.
#ifndef EF_CUDA_ROWS_ENGINE_TILE_CUH
#define EF_CUDA_ROWS_ENGINE_TILE_CUH

#include "cuda/common/indices.cuh"
#include "cuda/common/operands.cuh"
#include "cuda/rows/engine/parameters.h"

using Parameters = ef_row_parameters;

extern __shared__ __align__(128) char shared_memory[];

template <typename Type> __device__ __forceinline__ Type *shared_at(int bytes) {
    return reinterpret_cast<Type *>(shared_memory + bytes);
}

__device__ __forceinline__ int tile_address() { return only_here(shared_address(shared_memory)); }

template <typename Options> struct Arguments {
    Parameters engine;
    Options options;
};

// What every operation starts from; engine.cuh says what it adds.
template <typename OwnOptions> struct RowOperation {
    using Options = OwnOptions;
    static constexpr bool holds_in_tiles = true;

    static __device__ __forceinline__ const Options &options(const Parameters &p) {
        return reinterpret_cast<const Arguments<Options> &>(p).options;
    }
    template <typename Sum, typename Row>
    static __device__ __forceinline__ void record(const Parameters &, Sum, Row) {}
};

__device__ __forceinline__ bool has(const Parameters &p, int slot) {
    return p.operands.at[slot].dtype;
}

__device__ __forceinline__ bool is_copied(const Parameters &p, int slot) {
    return p.layout.copied >> slot & 1;
}

__device__ __forceinline__ int element_size(const Parameters &p, int slot) {
    const ef_dtype dtype = p.operands.at[slot].dtype;
    return dtype == EF_BOOL ? 1 : element_size(dtype);
}

// Of the tile of x or of x2, in elements.
__device__ __forceinline__ int offset_of(const Parameters &p, int slot) {
    return slot == EF_ROW_X2 ? p.layout.size : 0;
}

// Where a block stands. One warp works this out, since it takes more instructions than a thread
// spends on dozens of elements, and it stays in shared memory to spare the registers.
struct Tile {
    int batch, lines, length;
    int origin;                   // of its first element in shared memory
    char *starts[EF_TABLE_SLOTS]; // and in each operand

    int64_t work, entry, row, column;
    // Counts the work item's turns down to 0 as they are reduced, and on below 0 as they are
    // written. So writing starts with what is still in shared memory, and goes on to what is
    // likeliest in L2.
    int64_t ahead;
    int part; // of the row, in a cross-CTA reduction
    bool starts_work, ends_block;
};

__shared__ Tile tile;

// Where batch entries are not evenly spaced, each has its own starts.
__device__ __forceinline__ char *&listed_start(const Parameters &p, int slot, int entry) {
    return shared_at<char *>(p.starts_at)[entry * EF_TABLE_SLOTS + slot];
}

// A second launch goes backwards, to start with what is still in L2.
__device__ __forceinline__ int64_t first_work(const Parameters &p) {
    return p.cross_cta == EF_CROSS_CTA_GATHER ? p.blocks - 1 - blockIdx.x : blockIdx.x;
}

// The turns of a work item that this launch does; see Tile::ahead.
__device__ __forceinline__ int64_t first_turn(const Parameters &p) {
    return p.cross_cta == EF_CROSS_CTA_GATHER ? 0 : p.turns - 1;
}
__device__ __forceinline__ int64_t last_turn(const Parameters &p) {
    return has(p, EF_ROW_RESULT) && p.cross_cta != EF_CROSS_CTA_POST ? 1 - p.turns : 0;
}

// Moves on to the block's first or next tile, which is empty past the last column. For one warp.
template <typename Element>
__device__ __forceinline__ void find_tile(const Parameters &p, bool first) {
    const ef_row_layout &layout = p.layout;
    const int64_t last_ahead = last_turn(p);
    int64_t work = first_work(p), ahead = first_turn(p);
    if (!first) {
        const bool done = tile.ahead == last_ahead;
        work = tile.work + done * p.blocks;
        if (!done) ahead = tile.ahead - 1;
        __syncwarp(); // the last tile has been read
    }

    const int most_rows = layout.across ? layout.length : layout.lines;
    const int most_columns = layout.across ? layout.lines : layout.length;
    int64_t index = work;
    const int64_t part = take_remainder(index, p.parts);
    const int64_t column = ((part + 1) * p.turns - 1 - abs(ahead)) * most_columns;
    const int64_t row = take_remainder(index, p.row_tiles) * most_rows,
                  entry = index * layout.batch;
    const int batch = min(p.extents.batch - entry, int64_t(layout.batch));

    const int lane = fresh_thread(), slot = lane % EF_TABLE_SLOTS;
    const ef_matrix &matrix = p.operands.at[slot];
    const int64_t within = (layout.across ? column : row) * matrix.row_stride +
                           (layout.across ? row : column) * matrix.column_stride;
#pragma unroll 1
    for (int own = lane / EF_TABLE_SLOTS; own < (p.operands.outer_axes ? batch : 1);
         own += warp_threads / EF_TABLE_SLOTS) {
        char *const start = matrix.data + (batch_offset(p.operands, slot, entry + own) + within) *
                                              element_size(p, slot);
        if (p.operands.outer_axes) listed_start(p, slot, own) = start;
        if (own > 0) continue;
        tile.starts[slot] = start;
        if (slot == layout.leader)
            tile.origin = layout.led ? (uintptr_t(start) >> __ffs(element_size(p, slot)) - 1) %
                                           vector_width<Element>
                                     : 0;
    }
    if (lane > 0) return;

    const int rows = min(p.extents.rows - row, int64_t(most_rows));
    const int columns = clamp_count(p.extents.columns - column, most_columns);
    tile.batch = batch;
    tile.lines = layout.across ? columns : rows;
    tile.length = layout.across ? rows : columns;
    tile.work = work, tile.entry = entry, tile.row = row, tile.column = column;
    tile.ahead = ahead;
    tile.part = part;
    tile.starts_work = ahead == first_turn(p);
    tile.ends_block = ahead == last_ahead && work + p.blocks >= p.work_items;
}

// An element of the tile in an operand whose elements have `size` bytes.
__device__ __forceinline__ char *address_of(const Parameters &p, int slot, int size, int entry,
                                            int line, int place = 0) {
    const ef_matrix &matrix = p.operands.at[slot];
    const int64_t offset =
        unsigned(line) * matrix.row_stride + unsigned(place) * matrix.column_stride;
    char *const address =
        p.operands.outer_axes
            ? listed_start(p, slot, entry) + offset * size
            : tile.starts[slot] + (unsigned(entry) * matrix.batch_stride + offset) * size;
    __builtin_assume(__isGlobal(address));
    return address;
}

// One of the tile's rows.
struct Row {
    int entry, row;
    bool exists;

    __device__ __forceinline__ int64_t batch() const { return tile.entry + entry; }
    __device__ __forceinline__ int64_t index() const { return tile.row + row; }

    // Its number in an operand that has one per row.
    template <typename Real>
    __device__ __forceinline__ Real *in(const Parameters &p, int slot) const {
        const bool across = p.layout.across;
        return reinterpret_cast<Real *>(
            address_of(p, slot, sizeof(Real), entry, across ? 0 : row, across ? row : 0));
    }
};

// ---- Operands that are copied

// L2 fetches all of the 128 bytes around it, which a neighbouring block wants if this one does not.
// If `Cached`, it goes through L1 instead.
template <bool Cached = false>
__device__ __forceinline__ void start_vector_copy(uint32_t target, const void *source) {
    if constexpr (Cached)
        cp_async_ca(target, source);
    else
        cp_async_l2_128b(target, source);
}

// Copies read out to the 16-byte boundaries around what they need. The one before is never in
// another allocation, but the one after the operand's last element may be.
__device__ __forceinline__ bool passes_end(const Parameters &p, int slot, const char *vector) {
    return vector + 16 > p.ends[slot];
}

template <typename Element, bool Cached = false>
__device__ __forceinline__ void start_last_copy(const Parameters &p, int slot, int target,
                                                const char *source) {
    if (!passes_end(p, slot, source)) return start_vector_copy<Cached>(target, source);
#pragma unroll 1
    for (int at = 0; source + at < p.ends[slot]; at += sizeof(Element))
        *shared_pointer<Element>(target + at) = *reinterpret_cast<const Element *>(source + at);
}

// The bytes from here to the start of a sector.
__device__ __forceinline__ int to_sector(const void *address) {
    return -uintptr_t(address) % EF_SECTOR_BYTES;
}

// Evenly spaced places in global and in shared memory. In bytes.
struct Places {
    char *global;
    int64_t stride;
    int shared, pitch, count;

    // Calls visit(global, shared) for each, `offset` bytes on.
    template <int Unroll, typename Visit>
    __device__ __forceinline__ void for_each(int offset, Visit visit) const {
        char *outside = global + offset;
        int inside = shared + offset;
#pragma unroll Unroll
        for (int i = 0; i < count; i++, outside += stride, inside += pitch) visit(outside, inside);
    }
};

// Calls visit(starts, bytes) for the thread's runs in each batch entry. A run is a line, or lines
// that follow each other. Those of a thread all start equally far into a sector.
template <typename Element, typename Visit>
__device__ __forceinline__ void for_each_entry(const Parameters &p, int slot, int shared_offset,
                                               Visit visit) {
    const ef_row_layout &layout = p.layout;
    int batch = tile.batch, lines = tile.lines, bytes = tile.length * sizeof(Element);
    if (layout.joined >= 1) bytes *= lines, lines = 1;
    if (layout.joined == 2) bytes *= batch, batch = 1;

    const ef_line_threads threads = layout.copiers;
    const int thread = fresh_thread(), bits = threads.place_bits + threads.line_bits;
    const int step = 1 << threads.line_bits, first = thread >> threads.place_bits & step - 1;
    if (first >= lines) return;
    shared_offset += tile.origin + first * layout.line_pitch;
#pragma unroll 1
    for (int entry = thread >> bits; entry < batch; entry += p.threads >> bits)
        visit(Places{address_of(p, slot, sizeof(Element), entry, first),
                     p.operands.at[slot].row_stride * unsigned(step * sizeof(Element)),
                     tile_address() +
                         int((shared_offset + entry * layout.batch_pitch) * sizeof(Element)),
                     int(step * layout.line_pitch * sizeof(Element)),
                     (lines - first + step - 1) >> threads.line_bits},
              bytes);
}

// Calls visit(global, shared) for the thread's whole vectors in [start, end) of the runs. Returns
// where its next would begin.
template <typename Visit>
__device__ __forceinline__ int for_each_vector(const Parameters &p, Places runs, int start, int end,
                                               Visit visit) {
    const int bits = p.layout.copiers.place_bits + 4, step = 1 << bits;
    start += 16 * fresh_thread() & step - 1;
    int count = max(end - start + step - 16, 0) >> bits;
    const int next = start + (count << bits);
    if (runs.count == 1) { // the inner loop is the faster one
        runs = {runs.global, step, runs.shared, step, count};
        count = 1;
    }
#pragma unroll 1
    for (; count > 0; count--, start += step) runs.for_each<4>(start, visit);
    return next;
}

template <typename Element>
__device__ __forceinline__ void copy_in(const Parameters &p, int slot, int shared_offset) {
    for_each_entry<Element>(p, slot, shared_offset, [&](Places runs, int bytes) {
        const int rest =
            for_each_vector(p, runs, -(runs.shared & 15), bytes,
                            [](char *global, int shared) { start_vector_copy(shared, global); });
        if (rest >= bytes) return;
        runs.for_each<1>(rest, [&](char *global, int shared) {
            start_last_copy<Element>(p, slot, shared, global);
        });
    });
}

template <typename Element> __device__ __forceinline__ void copy_out(const Parameters &p) {
    for_each_entry<Element>(p, EF_ROW_RESULT, 0, [&](Places runs, int bytes) {
        const auto store_vector = [](char *global, int shared) {
            *reinterpret_cast<uint4 *>(global) = *shared_pointer<uint4>(shared);
        };
        // The lanes that fill a sector must do so in one instruction.
        const int whole = min(to_sector(runs.global), bytes);
        for_each_vector(p, runs, whole, bytes, store_vector);

        const int lane = fresh_thread() & (1 << p.layout.copiers.place_bits) - 1;
        int head = whole;
        if (head == 16 && runs.shared % 16 == 0) {
            if (lane == 0) runs.for_each<1>(0, store_vector);
            head = 0;
        }

        // The elements before the first vector, and then those after the last.
        const int edges = head + ((bytes - whole) & 15);
#pragma unroll 1
        for (int edge = lane * sizeof(Element); edge < edges;
             edge += sizeof(Element) << p.layout.copiers.place_bits)
            runs.for_each<2>(
                edge < head ? edge : edge + bytes - edges, [](char *global, int shared) {
                    *reinterpret_cast<Element *>(global) = *shared_pointer<Element>(shared);
                });
    });
}

#endif
