// Moves the operands that cannot be copied as they are. Strides, dtypes, the bias and the mask all
// end here: an operation sees only a tile of `Element`.
#ifndef EF_CUDA_ROWS_ENGINE_CONVERSIONS_CUH
#define EF_CUDA_ROWS_ENGINE_CONVERSIONS_CUH

#include "cuda/rows/engine/tile.cuh"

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

// Some of a line's elements: the rows of a fragment, `step` elements apart.
template <typename Element, int Rows, int Columns> struct Piece {
    using Values = Fragment<RealOf<Element>, Rows, Columns>;
    int first, step, rows;

    __device__ __forceinline__ Place place() const { return {0, 0, first, 1, rows, Columns}; }

    __device__ __forceinline__ ef_matrix in(ef_matrix line) const {
        line.row_stride = line.column_stride * unsigned(step);
        return line;
    }

    // A tile of 16 bits has operands of its own dtype only, and no bias.
    __device__ __forceinline__ void load(const ef_matrix &line, Values &values) const {
        if constexpr (sizeof(Element) > 2)
            load_fragment(in(line), place(), values);
        else
            load_as<Element>(cursor_at<Columns>(in(line), place(), 2), place(), values);
    }

    __device__ __forceinline__ void store(const ef_matrix &line, const Values &values) const {
        if constexpr (sizeof(Element) > 2)
            store_fragment(in(line), place(), values);
        else
            store_as<Element>(cursor_at<Columns>(in(line), place(), 2), place(), values);
    }

    __device__ __forceinline__ Cursor in_tile(int offset) const {
        return {shared_at<char>((offset + first) * sizeof(Element)), step * int(sizeof(Element)),
                sizeof(Element), true};
    }
};

// Calls visit(piece) for the thread's part of a line: several of the tile's vectors at a time from
// `head` on, and one by one the elements before and after those.
template <typename Element, int Inputs, typename Visit>
__device__ __forceinline__ void for_each_piece(const Parameters &p, int head, Visit visit) {
    constexpr int width = vector_width<Element>,
                  rows = sizeof(Element) == 8 ? 2 : EF_ROW_CONVERTED / Inputs / width;
    const int bits = p.layout.converters.place_bits, lane = fresh_thread() & (1 << bits) - 1;
    const int length = tile.length, step = width << bits;
    head = min(head, length);
    const int vectors = unsigned(length - head) / width;
    int first = head + lane * width;
#pragma unroll 1
    for (int left = (vectors - lane + (1 << bits) - 1) >> bits; left > 0; left -= rows) {
        visit(Piece<Element, rows, width>{first, step, left});
        first += rows * step;
    }
#pragma unroll 1
    for (int edge = lane; edge < length - vectors * width; edge += 1 << bits)
        visit(Piece<Element, 1, 1>{edge < head ? edge : edge + vectors * width, 0, 1});
}

template <typename Real, int Rows, int Columns>
__device__ __forceinline__ void apply_mask(const ef_matrix &mask, const Place &place, Real hidden,
                                           Fragment<Real, Rows, Columns> &values) {
    Fragment<int, Rows, Columns> visible;
    load_as<uint8_t>(cursor_at<Columns>(mask, place, 1), place, visible);
#pragma unroll
    for (int i = 0; i < Rows; i++)
#pragma unroll
        for (int j = 0; j < Columns; j++)
            if (!visible.at[i][j]) values.at[i][j] = hidden;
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
            prefetch_l2(start + at);
    });
}

template <typename Element, int Inputs>
__device__ __forceinline__ void convert_in(const Parameters &p, int slot, int shared_offset) {
    using Real = RealOf<Element>;
    const bool transforms_x = slot == EF_ROW_X && p.transforms_x;
    const bool biases = sizeof(Element) > 2 && transforms_x && has(p, EF_ROW_BIAS),
               masks = transforms_x && has(p, EF_ROW_MASK);
    const Real scale = sizeof(Element) > 2 && transforms_x ? value_of<Real>(p.scale) : 1;
    for_each_line(p, [&](int entry, int line, int offset) {
        const ef_matrix source = line_of(p, slot, entry, line);
        ef_matrix bias = {}, mask = {};
        if (biases) bias = line_of(p, EF_ROW_BIAS, entry, line);
        if (masks) mask = line_of(p, EF_ROW_MASK, entry, line);
        for_each_piece<Element, Inputs>(p, -offset & vector_width<Element> - 1, [&](auto piece) {
            typename decltype(piece)::Values values, added;
            piece.load(source, values);
            if (biases) {
                piece.load(bias, added);
                update(values, added, [=](Real x, Real b) { return fma(x, scale, b); });
            } else if (scale != 1) {
                update(values, [=](Real x) { return x * scale; });
            }
            if (masks) apply_mask(piece.in(mask), piece.place(), Real(-INFINITY), values);
            store_as<Element>(piece.in_tile(shared_offset + offset), piece.place(), values);
        });
    });
}

template <typename Element, int Inputs>
__device__ __forceinline__ void convert_out(const Parameters &p) {
    using Real = RealOf<Element>;
    for_each_line(p, [&](int entry, int line, int offset) {
        const ef_matrix result = line_of(p, EF_ROW_RESULT, entry, line);
        ef_matrix mask = {};
        if (p.masks_result) mask = line_of(p, EF_ROW_MASK, entry, line);

        // In a long line, the lanes that fill a sector do so together.
        constexpr int width = vector_width<Element>;
        int head = -offset & width - 1;
        const int sector_head = to_sector(result.data) >> __ffs(element_size(result.dtype)) - 1;
        if (tile.length > 4 * EF_SECTOR_BYTES && sector_head % width == head) head = sector_head;
        for_each_piece<Element, Inputs>(p, head, [&](auto piece) {
            typename decltype(piece)::Values values, old;
            load_as<Element>(piece.in_tile(offset), piece.place(), values);
            if (p.masks_result) apply_mask(piece.in(mask), piece.place(), Real(0), values);
            if (sizeof(Element) > 2 && p.add) {
                piece.load(result, old);
                update(values, old, [](Real v, Real o) { return v + o; });
            }
            piece.store(result, values);
        });
    });
}

// ---- Whole tiles

// Starts to fill the tile of x, and that of x2 if there can be two `Inputs`.
template <typename Element, int Inputs>
__device__ __forceinline__ void start_loading(const Parameters &p) {
    bool converts = false;
#pragma unroll
    for (int input = 0; input < Inputs; input++) {
        const int slot = input ? EF_ROW_X2 : EF_ROW_X;
        if (is_copied(p, slot))
            copy_in<Element>(p, slot, input * p.layout.size);
        else
            converts |= has(p, slot);
    }
    if (!converts) return;

    static_assert(EF_ROW_X == 0 && EF_ROW_BIAS == 1 && EF_ROW_MASK == 2);
#pragma unroll 1
    for (int input = 0; input < 2 + Inputs; input++) {
        const int slot = input <= EF_ROW_MASK ? input : EF_ROW_X2;
        if (has(p, slot) && !is_copied(p, slot)) prefetch(p, slot);
    }
#pragma unroll 1
    for (int input = 0; input < Inputs; input++) {
        const int slot = input ? EF_ROW_X2 : EF_ROW_X;
        if (has(p, slot) && !is_copied(p, slot))
            convert_in<Element, Inputs>(p, slot, input * p.layout.size);
    }
}

// The result has taken the place of x.
template <typename Element, int Inputs>
__device__ __forceinline__ void store_result(const Parameters &p) {
    if (is_copied(p, EF_ROW_RESULT))
        copy_out<Element>(p);
    else
        convert_out<Element, Inputs>(p);
}

#endif
