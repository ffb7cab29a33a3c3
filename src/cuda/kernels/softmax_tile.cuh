// Moves the tile of a softmax between global and shared memory. Strides, dtypes, the bias and the
// mask all end here: the arithmetic sees only a tile of `Element`.
#ifndef EF_CUDA_KERNELS_SOFTMAX_TILE_CUH
#define EF_CUDA_KERNELS_SOFTMAX_TILE_CUH

#include "cuda/kernels/operands.cuh"
#include "cuda/kernels/softmax_parameters.h"

using Parameters = ef_softmax_parameters;

extern __shared__ __align__(128) char shared_memory[];

template <typename Type> __device__ __forceinline__ Type *shared_at(int bytes) {
    return reinterpret_cast<Type *>(shared_memory + bytes);
}

// From an address in the shared window. The compiler then keeps that in a register, and does not
// derive it from the window's base again for every access.
template <typename Type> __device__ __forceinline__ Type *shared_pointer(int address) {
    return static_cast<Type *>(__cvta_shared_to_generic(address));
}

__device__ __forceinline__ int tile_address() { return only_here(shared_address(shared_memory)); }

template <typename Real> __device__ __forceinline__ Real value_of(ef_factor factor) {
    return sizeof(Real) == 4 ? Real(factor.f32) : Real(factor.f64);
}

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

// Where a block stands. One warp works this out, since it takes more instructions than a thread
// spends on dozens of elements, and it stays in shared memory to spare the registers.
struct Tile {
    int batch, lines, length;
    int origin;                     // of its first element in shared memory
    char *starts[EF_SOFTMAX_SLOTS]; // and in each operand

    int64_t job;
    // Counts the job's turns down to 0 as they are summed, and on below 0 as they are written. So
    // writing starts with what is still in shared memory, and goes on to what is likeliest in L2.
    int64_t ahead;
    uint32_t jobs_done;
    int part; // if the blocks meet
    bool starts_job, ends_block;
};

__shared__ Tile tile;

// Where batch entries are not evenly spaced, each has its own starts.
__device__ __forceinline__ char *&listed_start(const Parameters &p, int slot, int entry) {
    return shared_at<char *>(p.starts_at)[entry * EF_SOFTMAX_SLOTS + slot];
}

// Moves on to the block's first or next tile, which is empty past the last column. For one warp.
template <typename Element>
__device__ __forceinline__ void find_tile(const Parameters &p, bool first) {
    const ef_softmax_layout &layout = p.layout;
    const int64_t last_ahead = has(p, EF_SOFTMAX_RESULT) ? 1 - p.turns : 0;
    int64_t job = blockIdx.x, ahead = p.turns - 1;
    uint32_t jobs_done = 0;
    if (!first) {
        const bool done = tile.ahead == last_ahead;
        job = tile.job + done * p.blocks;
        jobs_done = tile.jobs_done + done;
        if (!done) ahead = tile.ahead - 1;
        __syncwarp(); // the last tile has been read
    }

    const int most_rows = layout.across ? layout.length : layout.lines;
    const int most_columns = layout.across ? layout.lines : layout.length;
    int64_t index = job;
    const int64_t part = take_remainder(index, p.parts);
    const int64_t column = ((part + 1) * p.turns - 1 - abs(ahead)) * most_columns;
    const int64_t row = take_remainder(index, p.row_tiles) * most_rows,
                  entry = index * layout.batch;
    const int batch = min(p.extents.batch - entry, int64_t(layout.batch));

    const int lane = fresh_thread(), slot = lane % EF_SOFTMAX_SLOTS;
    const ef_matrix &matrix = p.operands.at[slot];
    const int64_t within = (layout.across ? column : row) * matrix.row_stride +
                           (layout.across ? row : column) * matrix.column_stride;
#pragma unroll 1
    for (int own = lane / EF_SOFTMAX_SLOTS; own < (p.operands.outer_axes ? batch : 1);
         own += warp_threads / EF_SOFTMAX_SLOTS) {
        char *const start = matrix.data + (batch_offset(p.operands, slot, entry + own) + within) *
                                              element_size(p, slot);
        if (p.operands.outer_axes) listed_start(p, slot, own) = start;
        if (own > 0) continue;
        tile.starts[slot] = start;
        if (slot == layout.leader)
            tile.origin = layout.copied ? uintptr_t(start) % 16 / sizeof(Element) : 0;
    }
    if (lane > 0) return;

    const int rows = min(p.extents.rows - row, int64_t(most_rows));
    const int columns = clamp_count(p.extents.columns - column, most_columns);
    tile.batch = batch;
    tile.lines = layout.across ? columns : rows;
    tile.length = layout.across ? rows : columns;
    tile.job = job;
    tile.ahead = ahead;
    tile.jobs_done = jobs_done;
    tile.part = part;
    tile.starts_job = ahead == p.turns - 1;
    tile.ends_block = ahead == last_ahead && job + p.blocks >= p.jobs;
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

    // Its number in an operand that has one per row.
    template <typename Real>
    __device__ __forceinline__ Real *in(const Parameters &p, int slot) const {
        const bool across = p.layout.across;
        return reinterpret_cast<Real *>(
            address_of(p, slot, sizeof(Real), entry, across ? 0 : row, across ? row : 0));
    }
};

// ---- Operands that are copied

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
// that follow each other. Those of a thread all start equally far past 16 bytes.
template <typename Element, typename Visit>
__device__ __forceinline__ void for_each_entry(const Parameters &p, int slot, int shared_offset,
                                               Visit visit) {
    const ef_softmax_layout &layout = p.layout;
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

// Reads out to the 16-byte boundaries around each run. The one before is never in another
// allocation, but the one after the operand's last element may be.
template <typename Element>
__device__ __forceinline__ void copy_in(const Parameters &p, int slot, int shared_offset) {
    for_each_entry<Element>(p, slot, shared_offset, [&](Places runs, int bytes) {
        const int rest =
            for_each_vector(p, runs, -(runs.shared & 15), bytes,
                            [](char *global, int shared) { start_copy(shared, global); });
        if (rest >= bytes) return;
        runs.for_each<1>(rest, [&](char *global, int shared) {
            if (global + 16 <= p.ends[slot == EF_SOFTMAX_DY]) return start_copy(shared, global);
#pragma unroll 1
            for (int at = 0; at < bytes - rest; at += sizeof(Element))
                *shared_pointer<Element>(shared + at) = *reinterpret_cast<Element *>(global + at);
        });
    });
}

template <typename Element> __device__ __forceinline__ void copy_out(const Parameters &p) {
    for_each_entry<Element>(p, EF_SOFTMAX_RESULT, 0, [&](Places runs, int bytes) {
        const int head = min(-runs.shared & 15, bytes);
        for_each_vector(p, runs, head, bytes, [](char *global, int shared) {
            *reinterpret_cast<uint4 *>(global) = *shared_pointer<uint4>(shared);
        });

        // The elements before the first vector, and then those after the last.
        const int edges = head + ((bytes - head) & 15);
        const int step = sizeof(Element) << p.layout.copiers.place_bits;
#pragma unroll 1
        for (int edge = sizeof(Element) * fresh_thread() & step - 1; edge < edges; edge += step)
            runs.for_each<2>(
                edge < head ? edge : edge + bytes - edges, [](char *global, int shared) {
                    *reinterpret_cast<Element *>(global) = *shared_pointer<Element>(shared);
                });
    });
}

// ---- Operands that are converted

template <typename Element> using Chunk = Fragment<RealOf<Element>, 1, EF_CHUNK>;

// Calls visit(entry, line, offset) for the thread's lines, with their offsets in shared memory.
template <typename Visit>
__device__ __forceinline__ void for_each_line(const Parameters &p, Visit visit) {
    const ef_line_threads threads = p.layout.converters;
    const int thread = fresh_thread(), bits = threads.place_bits + threads.line_bits;
    const int step = 1 << threads.line_bits;
#pragma unroll 1
    for (int entry = thread >> bits; entry < tile.batch; entry += p.threads >> bits) {
#pragma unroll 1
        for (int line = thread >> threads.place_bits & step - 1; line < tile.lines; line += step)
            visit(entry, line,
                  tile.origin + entry * p.layout.batch_pitch + line * p.layout.line_pitch);
    }
}

__device__ __forceinline__ ef_matrix line_of(const Parameters &p, int slot, int entry, int line) {
    const ef_matrix &matrix = p.operands.at[slot];
    return {address_of(p, slot, element_size(p, slot), entry, line), 0, 0, matrix.column_stride,
            matrix.dtype};
}

// Calls visit(place, cursor) for the thread's chunks of the line at `offset` in shared memory.
template <typename Element, typename Visit>
__device__ __forceinline__ void for_each_chunk(const Parameters &p, int offset, Visit visit) {
    const int threads = 1 << p.layout.converters.place_bits;
#pragma unroll 1
    for (int start = (fresh_thread() & threads - 1) * EF_CHUNK - offset % vector_width<Element>;
         start < tile.length; start += threads * EF_CHUNK) {
        const int first = max(start, 0), count = min(start + EF_CHUNK, tile.length) - first;
        visit(Place{0, 0, first, 0, 1, count},
              Cursor{shared_at<char>((offset + first) * sizeof(Element)), 0, sizeof(Element),
                     count == EF_CHUNK});
    }
}

template <typename Real, int Rows>
__device__ __forceinline__ void apply_mask(const ef_matrix &mask, const Place &place, Real hidden,
                                           Fragment<Real, Rows, EF_CHUNK> &values) {
    Fragment<Real, Rows, EF_CHUNK> visible;
    load_as<uint8_t>(cursor_at<EF_CHUNK>(mask, place, 1), place, visible);
    update(values, visible, [=](Real value, Real byte) { return byte == 0 ? hidden : value; });
}

// Conversions wait for each load, so all that they will read is first sent on its way to L2.
__device__ __forceinline__ void prefetch(const Parameters &p, int slot) {
    if (p.operands.at[slot].column_stride != 1) return;
    const int threads = 1 << p.layout.converters.place_bits;
    const int size = element_size(p, slot);
    for_each_line(p, [&](int entry, int line, int) {
        const char *start = line_of(p, slot, entry, line).data;
#pragma unroll 1
        for (int at = (fresh_thread() & threads - 1) * 64; at < tile.length * size;
             at += threads * 64)
            prefetch_to_l2(start + at);
    });
}

template <typename Element>
__device__ __forceinline__ void convert_in(const Parameters &p, int slot, int shared_offset) {
    using Real = RealOf<Element>;
    const bool scores = slot == EF_SOFTMAX_X && p.scores;
    const bool biases = scores && has(p, EF_SOFTMAX_BIAS),
               masks = scores && has(p, EF_SOFTMAX_MASK);
    const Real scale = scores ? value_of<Real>(p.scale) : 1;
    for_each_line(p, [&](int entry, int line, int offset) {
        const ef_matrix source = line_of(p, slot, entry, line);
        ef_matrix bias = {}, mask = {};
        if (biases) bias = line_of(p, EF_SOFTMAX_BIAS, entry, line);
        if (masks) mask = line_of(p, EF_SOFTMAX_MASK, entry, line);
        for_each_chunk<Element>(p, shared_offset + offset, [&](Place place, Cursor shared) {
            Chunk<Element> values, added = {};
            load_fragment(source, place, values);
            if (biases) load_fragment(bias, place, added);
            update(values, added, [=](Real x, Real b) { return fma(x, scale, b); });
            if (masks) apply_mask(mask, place, Real(-INFINITY), values);
            store_as<Element>(shared, place, values);
        });
    });
}

template <typename Element> __device__ __forceinline__ void convert_out(const Parameters &p) {
    using Real = RealOf<Element>;
    for_each_line(p, [&](int entry, int line, int offset) {
        const ef_matrix result = line_of(p, EF_SOFTMAX_RESULT, entry, line);
        ef_matrix mask = {};
        if (p.masks_result) mask = line_of(p, EF_SOFTMAX_MASK, entry, line);
        for_each_chunk<Element>(p, offset, [&](Place place, Cursor shared) {
            Chunk<Element> values, old;
            load_as<Element>(shared, place, values);
            if (p.masks_result) apply_mask(mask, place, Real(0), values);
            if (p.add) {
                load_fragment(result, place, old);
                update(values, old, [](Real v, Real o) { return v + o; });
            }
            store_fragment(result, place, values);
        });
    });
}

// ---- Whole tiles

// Starts to fill the tile of x, and that of dy if there can be two `Inputs`.
template <typename Element, int Inputs>
__device__ __forceinline__ void start_loading(const Parameters &p) {
    bool converts = false;
#pragma unroll
    for (int input = 0; input < Inputs; input++) {
        const int slot = input ? EF_SOFTMAX_DY : EF_SOFTMAX_X;
        if (is_copied(p, slot))
            copy_in<Element>(p, slot, input * p.layout.size);
        else
            converts |= has(p, slot);
    }
    if (!converts) return;

    static_assert(EF_SOFTMAX_X == 0 && EF_SOFTMAX_BIAS == 1 && EF_SOFTMAX_MASK == 2);
#pragma unroll 1
    for (int input = 0; input < 2 + Inputs; input++) {
        const int slot = input <= EF_SOFTMAX_MASK ? input : EF_SOFTMAX_DY;
        if (has(p, slot) && !is_copied(p, slot)) prefetch(p, slot);
    }
#pragma unroll 1
    for (int input = 0; input < Inputs; input++) {
        const int slot = input ? EF_SOFTMAX_DY : EF_SOFTMAX_X;
        if (has(p, slot) && !is_copied(p, slot))
            convert_in<Element>(p, slot, input * p.layout.size);
    }
}

// The result has taken the place of x.
template <typename Element> __device__ __forceinline__ void store_result(const Parameters &p) {
    if (is_copied(p, EF_SOFTMAX_RESULT))
        copy_out<Element>(p);
    else
        convert_out<Element>(p);
}

#endif
