// Gives each row group its rows of a tile, and each of the group's threads its slice of a row.
#ifndef EF_CUDA_ROWS_ENGINE_SLICES_CUH
#define EF_CUDA_ROWS_ENGINE_SLICES_CUH

#include "cuda/rows/engine/tile.cuh"

// Where results skip the tile: vector k goes straight to global memory if it is from `first` up to
// `end`, and bit k % 4 of `wanted` is set.
struct DirectStore {
    char *address; // of vector 0
    int step;      // in bytes
    int first, end;
    uint32_t wanted; // its four bits repeat

    __device__ __forceinline__ bool takes(int k) const {
        return k < end && (k > 0 || first <= 0) && wanted >> k & 1;
    }

    template <typename Element> __device__ __forceinline__ Element *at(int vector) const {
        char *const found = address + int64_t(step) * vector;
        __builtin_assume(__isGlobal(found));
        return reinterpret_cast<Element *>(found);
    }

    __device__ __forceinline__ void advance(int vectors) {
        address += int64_t(step) * vectors;
        first -= vectors;
        end -= vectors;
        if (vectors % 4) wanted = __funnelshift_r(wanted, wanted, vectors);
    }
};

// Which of the tile's `length` columns a fragment's values are. Its vectors are `step` columns
// apart, and each lies along one row or across `Rows`.
template <int Width, int Rows> struct Columns {
    int length, step, first[Rows];

    __device__ __forceinline__ int of(int value) const {
        return first[value % Rows] + value / Width * step + (Rows == 1 ? value % Width : 0);
    }

    // False for padding.
    __device__ __forceinline__ bool has(int value) const { return unsigned(of(value)) < length; }

    __device__ __forceinline__ bool has_all(int values) const {
        bool all = true;
#pragma unroll
        for (int j = 0; j < Rows; j++) all &= has(j) && has(values - 1 - j);
        return all;
    }
};

// `Count` vectors of the tile, `step` elements apart. Only the first `count` exist: none, or at
// least `Sure`.
template <typename Element, int Width, int Count, int Sure = Count, int Rows = 1>
struct SliceFragment {
    using Real = RealOf<Element>;
    using Item = Vector<Element, Width>;
    static constexpr int items = Count, size = Count * Width;
    Element *first;
    int step, count;
    DirectStore direct;
    Columns<Width, Rows> columns; // in a sweep of the general kernel

    __device__ __forceinline__ bool exists(int k) const { return (k < Sure ? 0 : k) < count; }

    // `offset` leads to another tile.
    __device__ __forceinline__ Item item(int k, int offset = 0) const {
        return Item::load(first + offset + k * step);
    }

    __device__ __forceinline__ void load(Real (&values)[size], Real missing = 0,
                                         int offset = 0) const {
#pragma unroll
        for (int k = 0; k < Count; k++) {
            Item loaded = Item::repeating(missing);
            if (exists(k)) loaded = item(k, offset);
#pragma unroll
            for (int j = 0; j < Width; j++) values[k * Width + j] = loaded[j];
        }
    }

    __device__ __forceinline__ void store(const Real (&values)[size]) const {
#pragma unroll
        for (int k = 0; k < Count; k++) {
            const Item rounded = Item::rounding(values + k * Width);
            if (Width > 1 && direct.takes(k))
                rounded.store(direct.at<Element>(k));
            else if (exists(k))
                rounded.store(first + k * step);
        }
    }
};

// Adds value i to sum i % Rows. They are added to each other first, which keeps long sums accurate.
template <typename Real, int Size, int Rows>
__device__ __forceinline__ void add_up(const Real (&values)[Size], Real (&sums)[Rows]) {
#pragma unroll
    for (int j = 0; j < Rows; j++) {
        Real subtotal = values[j];
#pragma unroll
        for (int i = j + Rows; i < Size; i += Rows) subtotal += values[i];
        sums[j] += subtotal;
    }
}

// A row, or a part of one, that is in registers already. It serves as both slice and fragment.
template <typename Real, int Size> struct HeldRow {
    static constexpr int size = Size, items = Size, width = 1;
    Real *own, *other; // of x, and of x2

    struct {
        template <typename Values> __device__ __forceinline__ void add(Values &) const {}
        template <typename Values> __device__ __forceinline__ void maximize(Values &) const {}
    } lanes;

    __device__ __forceinline__ void pad(Real, int = 0) const {}

    template <typename Visit> __device__ __forceinline__ void sweep(Visit visit) const {
        visit(*this);
    }

    __device__ __forceinline__ Vector<Real, 1> item(int k) const { return {{{own[k]}}}; }

    __device__ __forceinline__ void load(Real (&values)[Size], Real = 0) const {
        memcpy(values, own, sizeof values);
    }

    __device__ __forceinline__ void load(Real (&values)[Size], Real, int) const {
        memcpy(values, other, sizeof values);
    }

    __device__ __forceinline__ void store(const Real (&values)[Size]) const {
        memcpy(own, values, sizeof values);
    }
};

// Lanes, for all those of a warp, and unrolled.
struct WholeWarp {
    template <typename Real> __device__ __forceinline__ void add(Real (&value)[1]) const {
        value[0] = sum_lanes(value[0]);
    }

    template <typename Real> __device__ __forceinline__ void maximize(Real (&value)[1]) const {
        value[0] = max_lanes(value[0]);
    }
};

// A thread's slice of a row, or of `Width` rows if its vectors lie across them.
template <typename Element, int Width, bool Across> struct Slice {
    static constexpr int width = Width, rows = Across ? Width : 1;
    Element *first;
    int step, count;
    int place;             // of its first vector, within its line
    int row[rows];         // among the tile's, or the number of those if there is none
    int partial_sum[rows]; // which of each row's it contributes to
    Lanes lanes;
    DirectStore direct;
    Columns<Width, rows> columns;
    int lacking[2]; // elements before the row in its first vector, and after it in its last

    bool leads_sector; // its first vector is taken before those of the other threads

    // Has its whole vectors of results stored straight into the row that starts at `row_start`. If
    // that is in the second vector of a sector, ranks are `skewed` by one: the last thread takes
    // that vector early, and the others then store whole sectors together.
    __device__ __forceinline__ void store_directly(Element *row_start, bool skewed) {
        direct = {reinterpret_cast<char *>(row_start + place), step * int(sizeof(Element)),
                  lacking[0] > 0, count - (lacking[1] > 0), ~0u};
        leads_sector = skewed && place <= 0 && count > 0;
    }

    // Calls visit(fragment) on all of it, in order.
    template <typename Visit> __device__ __forceinline__ void sweep(Visit visit) const {
        constexpr int items = Width == 1 ? 4 : 16 / Width;
        Element *at = first;
        DirectStore out = direct;
        Columns<Width, rows> next = columns;
        int left = count;
        const auto take = [&](auto vectors) {
            // Each direction needs only one of the tests of a direct store.
            const DirectStore simplified =
                Across ? DirectStore{out.address, out.step, 0, items, out.wanted}
                       : DirectStore{out.address, out.step, out.first, out.end, ~0u};
            constexpr int taken = vectors.value;
            visit(SliceFragment<Element, Width, taken, taken, rows>{at, step, taken, simplified,
                                                                    next});
            left -= taken, at += taken * step, out.advance(taken);
#pragma unroll
            for (int &column : next.first) column += taken * next.step;
        };
        if (leads_sector) take(std::integral_constant<int, 1>());
#pragma unroll 1
        while (left >= items) take(std::integral_constant<int, items>());
#pragma unroll 1
        while (left > 0) take(std::integral_constant<int, 1>());
    }

    // After a sweep that stored directly: the results in vectors that the row fills only in part.
    __device__ __forceinline__ void store_edges() const {
        if constexpr (Width > 1 && !Across) {
            const bool single = count == 1;
#pragma unroll 1
            for (int j = lacking[0]; j > 0 && j < Width - (single ? lacking[1] : 0); j++)
                direct.at<Element>(0)[j] = first[j];
            if (lacking[1] == 0 || (single && lacking[0] > 0)) return;
            Element *const last = direct.at<Element>(count - 1);
#pragma unroll 1
            for (int j = 0; j < Width - lacking[1]; j++) last[j] = first[(count - 1) * step + j];
        }
    }

    // Sets what lies beyond the row in this thread's vectors, so that no pass needs to test for it.
    __device__ __forceinline__ void pad(RealOf<Element> value, int offset = 0) const {
        if constexpr (Width > 1) {
            if ((lacking[0] | lacking[1]) == 0) return;
            Element *const start = first + offset, *const end = start + (count - 1) * step + Width;
#pragma unroll
            for (int j = 0; j < Width - 1; j++) {
                if (j < lacking[0]) start[j] = narrow<Element>(value);
                if (j < lacking[1]) end[-1 - j] = narrow<Element>(value);
            }
        }
    }
};

// One of 2^bits slices of the row that starts at element `start` of the tile.
template <typename Element, int Width>
__device__ __forceinline__ Slice<Element, Width, false>
slice_along(int start, int columns, int item_pitch, int rank, int bits, bool exists, bool ragged) {
    const int size = 1 << bits, head = start % unsigned(Width);
    const int items = (head + columns + Width - 1) / unsigned(Width);
    Slice<Element, Width, false> slice = {};
    slice.first = shared_pointer<Element>(
        only_here(tile_address() + (start - head + rank * item_pitch) * sizeof(Element)));
    slice.step = item_pitch << bits;
    slice.count = exists ? (items - rank + size - 1) >> bits : 0;
    slice.place = rank * Width - head;
    slice.columns = {columns, Width << bits, {slice.place}};
    slice.partial_sum[0] = rank / unsigned(warp_threads);
    slice.lanes = {min(size, warp_threads)};
    if (Width > 1 && ragged && slice.count) {
        if (rank == 0) slice.lacking[0] = head;
        if (rank == (items - 1 & size - 1)) slice.lacking[1] = items * Width - head - columns;
    }
    return slice;
}

// The lane with this index, in a tile of these extents.
template <typename Element, int Width>
__device__ __forceinline__ Slice<Element, Width, true>
slice_across(const Parameters &p, int index, int origin, int batch, int lines, int length) {
    const ef_row_mapping &mapping = p.mapping;
    const int lanes = mapping.lanes.value, pitch = p.layout.line_pitch;
    const int entry = index / mapping.lanes, lane = index - entry * lanes;
    const int start = origin + entry * p.layout.batch_pitch, head = start % unsigned(Width);
    const int end = head + (lines - 1) * pitch + length,
              items = (end + Width - 1) / unsigned(Width);

    Slice<Element, Width, true> slice = {};
    slice.first = shared_pointer<Element>(
        only_here(tile_address() + (start - head + lane * Width) * sizeof(Element)));
    slice.step = lanes * Width;
    if (entry < batch && lines > 0) slice.count = (items - lane + lanes - 1) / mapping.lanes;
    slice.lanes = {1};
    slice.columns = {lines, mapping.partial_sums};
    if (slice.count && lane == 0) slice.lacking[0] = head;
    if (slice.count && lane + (slice.count - 1) * lanes == items - 1)
        slice.lacking[1] = items * Width - end;
#pragma unroll
    for (int j = 0; j < Width; j++) {
        // What comes before the first line belongs with the end of the last.
        int place = lane * Width + j - head;
        const bool wraps = place < 0;
        if (wraps) place += slice.step;
        slice.partial_sum[j] = place / mapping.line_pitch;
        slice.columns.first[j] = slice.partial_sum[j] - wraps * mapping.partial_sums;
        const int row = place - slice.partial_sum[j] * pitch;
        slice.row[j] =
            row < p.layout.length ? min(entry * p.layout.length + row, mapping.rows) : mapping.rows;
    }
    return slice;
}

// Calls visit(slice) for each row of this thread's group, with the whole warp. For a row that the
// tile lacks, the slice is empty.
template <typename Element, int Width, typename Visit>
__device__ __forceinline__ void for_each_slice(const Parameters &p, Visit visit) {
    const ef_row_mapping &mapping = p.mapping;
    const bool across = Width == 1 && p.layout.across;
    const int rows = across ? tile.length : tile.lines, columns = across ? tile.lines : tile.length;
    const int row_pitch = across ? 1 : p.layout.line_pitch;
    const int item_pitch = across ? p.layout.line_pitch : Width;
    const int batch = tile.batch, origin = tile.origin;

    const int thread = fresh_thread(), bits = mapping.group_bits;
    const int lead = thread % unsigned(warp_threads) >> bits;
#pragma unroll 1
    for (int index = thread >> bits; index - lead < mapping.rows; index += p.threads >> bits) {
        const int entry = index / mapping.per_entry, row = index - entry * mapping.per_entry.value;
        const bool exists = entry < batch && row < rows;
        const bool direct = p.layout.direct && exists;
        char *const result =
            direct ? address_of(p, EF_ROW_RESULT, sizeof(Element), entry, row) : nullptr;
        auto slice = slice_along<Element, Width>(
            origin + entry * p.layout.batch_pitch + row * row_pitch, columns, item_pitch,
            thread & (1 << bits) - 1, bits, exists, p.layout.ragged);
        slice.row[0] = min(index, mapping.rows);
        if (direct) slice.store_directly(reinterpret_cast<Element *>(result), false);
        visit(slice);
    }
}

// Calls visit(slice) for each of this thread's lanes.
template <typename Element, int Width, typename Visit>
__device__ __forceinline__ void for_each_lane(const Parameters &p, Visit visit) {
#pragma unroll 1
    for (int index = fresh_thread(); index < p.mapping.lanes.value * p.layout.batch;
         index += p.threads)
        visit(slice_across<Element, Width>(p, index, tile.origin, tile.batch, tile.lines,
                                           tile.length));
}

// Calls visit(slice) for the sweep that the host chose. f64 goes by single elements.
template <typename Element, typename Visit>
__device__ __forceinline__ void for_each_sweep(const Parameters &p, Visit visit) {
    constexpr bool vectors = sizeof(Element) < 8;
    if (p.mapping.method == EF_SWEEP_ACROSS)
        return for_each_lane < Element, vectors ? EF_ROW_ABREAST : 1 > (p, visit);
    if constexpr (vectors) {
        if (p.mapping.method == EF_SWEEP_ALONG)
            return for_each_slice<Element, vector_width<Element>>(p, visit);
    }
    for_each_slice<Element, 1>(p, visit);
}

// Calls visit(slice, fragment), where the fragment is all of the slice. Its size is the first of
// `Size, Larger...` that is enough.
template <typename Element, int Width, int Smaller, int Size, int... Larger, typename Visit>
__device__ __forceinline__ void for_each_held(const Parameters &p, Visit visit) {
    if constexpr (sizeof...(Larger) > 0) {
        if (p.mapping.held > Size) return for_each_held<Element, Width, Size, Larger...>(p, visit);
    }
    for_each_slice<Element, Width>(p, [&](auto slice) {
        visit(slice, SliceFragment<Element, Width, Size / Width, Smaller / Width>{
                         slice.first, slice.step, slice.count});
    });
}

#endif
