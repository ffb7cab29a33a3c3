// Shares the rows of a tile out among teams of threads, and a row among the members of its team.
#ifndef EF_CUDA_ROWS_SOFTMAX_THREAD_ROWS_CUH
#define EF_CUDA_ROWS_SOFTMAX_THREAD_ROWS_CUH

#include "cuda/rows/softmax/tile.cuh"

// Where results skip the tile: vector k goes straight to global memory if it is from `first` up to
// `end`, and bit k % 4 of `wanted` is set.
struct Outlet {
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

// `Count` vectors of the tile, `step` elements apart. Only the first `count` exist: none, or at
// least `Sure`.
template <typename Element, int Width, int Count, int Sure = Count> struct Handful {
    using Real = RealOf<Element>;
    using Item = Vector<Element, Width>;
    static constexpr int items = Count, size = Count * Width;
    Element *first;
    int step, count;
    Outlet outlet;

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
            if (Width > 1 && outlet.takes(k))
                rounded.store(outlet.at<Element>(k));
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

// A row, or a part of one, that is in registers already, in place of both a share and its handful.
template <typename Real, int Size> struct HeldRow {
    static constexpr int size = Size, items = Size, width = 1;
    Real *own, *other; // its part of the tile of x, and of that of dy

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

// The neighbouring lanes of a warp that are in one team.
struct Lanes {
    int count;

    // Gives each of them the same results. The whole warp must call it.
    template <typename Real, int Count, typename Combine>
    __device__ __forceinline__ void reduce(Real (&values)[Count], Combine combine) const {
#pragma unroll 1
        for (int distance = 1; distance < count; distance *= 2) {
#pragma unroll
            for (Real &value : values)
                value = combine(value, __shfl_xor_sync(~0u, value, distance));
        }
    }

    template <typename Real, int Count>
    __device__ __forceinline__ void add(Real (&values)[Count]) const {
        reduce(values, [](Real a, Real b) { return a + b; });
    }

    template <typename Real, int Count>
    __device__ __forceinline__ void maximize(Real (&values)[Count]) const {
        reduce(values, [](Real a, Real b) { return maximum_or_nan(a, b); });
    }
};

// The same for all the lanes of a warp, and unrolled.
struct WholeWarp {
    template <typename Real> __device__ __forceinline__ void add(Real (&value)[1]) const {
#pragma unroll
        for (int distance = 1; distance < warp_threads; distance *= 2)
            value[0] += __shfl_xor_sync(~0u, value[0], distance);
    }

    template <typename Real> __device__ __forceinline__ void maximize(Real (&value)[1]) const {
#pragma unroll
        for (int distance = 1; distance < warp_threads; distance *= 2)
            value[0] = maximum_or_nan(value[0], __shfl_xor_sync(~0u, value[0], distance));
    }
};

// A thread's share of a row, or of `Width` rows if its vectors lie across them.
template <typename Element, int Width, bool Across> struct Share {
    static constexpr int width = Width, rows = Across ? Width : 1;
    Element *first;
    int step, count;
    int place;             // of its first vector, within its line
    int row[rows];         // among the tile's, or the number of those if there is none
    int partial_sum[rows]; // which of each row's it contributes to
    Lanes lanes;
    Outlet outlet;
    int lacking[2]; // elements before the row in its first vector, and after it in its last

    bool early; // its first vector is taken before those of the other members

    // Has its whole vectors of results stored straight into the row that starts at `row_start`. If
    // that is in the second vector of a sector, ranks are `skewed` by one: the last thread takes
    // that vector early, and the others then store whole sectors together.
    __device__ __forceinline__ void let_out(Element *row_start, bool skewed) {
        outlet = {reinterpret_cast<char *>(row_start + place), step * int(sizeof(Element)),
                  lacking[0] > 0, count - (lacking[1] > 0), ~0u};
        early = skewed && place <= 0 && count > 0;
    }

    // Calls visit(handful) on all of it, in order.
    template <typename Visit> __device__ __forceinline__ void sweep(Visit visit) const {
        constexpr int items = Width == 1 ? 4 : 16 / Width;
        Element *at = first;
        Outlet out = outlet;
        // Each direction needs only one of the outlet's tests.
        const auto simplified = [&] {
            return Across ? Outlet{out.address, out.step, 0, items, out.wanted}
                          : Outlet{out.address, out.step, out.first, out.end, ~0u};
        };
        int left = count;
        if (early) {
            visit(Handful<Element, Width, 1>{at, 0, 1, simplified()});
            left--, at += step, out.advance(1);
        }
#pragma unroll 1
        for (; left >= items; left -= items, at += items * step, out.advance(items))
            visit(Handful<Element, Width, items>{at, step, items, simplified()});
#pragma unroll 1
        for (; left > 0; left--, at += step, out.advance(1))
            visit(Handful<Element, Width, 1>{at, 0, 1, simplified()});
    }

    // After a sweep that had an outlet: the results in vectors that the row fills only in part.
    __device__ __forceinline__ void store_edges() const {
        if constexpr (Width > 1 && !Across) {
            const bool single = count == 1;
#pragma unroll 1
            for (int j = lacking[0]; j > 0 && j < Width - (single ? lacking[1] : 0); j++)
                outlet.at<Element>(0)[j] = first[j];
            if (lacking[1] == 0 || (single && lacking[0] > 0)) return;
            Element *const last = outlet.at<Element>(count - 1);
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

__device__ __forceinline__ int operator/(int dividend, ef_small_divisor divisor) {
    return __umulhi(2 * dividend, divisor.reciprocal);
}

// One of 2^bits shares of the row that starts at element `start` of the tile.
template <typename Element, int Width>
__device__ __forceinline__ Share<Element, Width, false>
share_along(int start, int columns, int item_pitch, int rank, int bits, bool exists, bool ragged) {
    const int size = 1 << bits, head = start % unsigned(Width);
    const int items = (head + columns + Width - 1) / unsigned(Width);
    Share<Element, Width, false> share = {};
    share.first = shared_pointer<Element>(
        only_here(tile_address() + (start - head + rank * item_pitch) * sizeof(Element)));
    share.step = item_pitch << bits;
    share.count = exists ? (items - rank + size - 1) >> bits : 0;
    share.place = rank * Width - head;
    share.partial_sum[0] = rank / unsigned(warp_threads);
    share.lanes = {min(size, warp_threads)};
    if (Width > 1 && ragged && share.count) {
        if (rank == 0) share.lacking[0] = head;
        if (rank == (items - 1 & size - 1)) share.lacking[1] = items * Width - head - columns;
    }
    return share;
}

// The lane with this index, in a tile of these extents.
template <typename Element, int Width>
__device__ __forceinline__ Share<Element, Width, true>
share_across(const Parameters &p, int index, int origin, int batch, int lines, int length) {
    const ef_softmax_teams &teams = p.teams;
    const int lanes = teams.lanes.value, pitch = p.layout.line_pitch;
    const int entry = index / teams.lanes, lane = index - entry * lanes;
    const int start = origin + entry * p.layout.batch_pitch, head = start % unsigned(Width);
    const int end = head + (lines - 1) * pitch + length,
              items = (end + Width - 1) / unsigned(Width);

    Share<Element, Width, true> share = {};
    share.first = shared_pointer<Element>(
        only_here(tile_address() + (start - head + lane * Width) * sizeof(Element)));
    share.step = lanes * Width;
    if (entry < batch && lines > 0) share.count = (items - lane + lanes - 1) / teams.lanes;
    share.lanes = {1};
    if (share.count && lane == 0) share.lacking[0] = head;
    if (share.count && lane + (share.count - 1) * lanes == items - 1)
        share.lacking[1] = items * Width - end;
#pragma unroll
    for (int j = 0; j < Width; j++) {
        // What comes before the first line belongs with the end of the last.
        int place = lane * Width + j - head;
        if (place < 0) place += share.step;
        share.partial_sum[j] = place / teams.line_pitch;
        const int row = place - share.partial_sum[j] * pitch;
        share.row[j] =
            row < p.layout.length ? min(entry * p.layout.length + row, teams.count) : teams.count;
    }
    return share;
}

// Calls visit(share) for each row of this thread's team, with the whole warp. For a row that the
// tile lacks, the share is empty.
template <typename Element, int Width, typename Visit>
__device__ __forceinline__ void for_each_share(const Parameters &p, Visit visit) {
    const ef_softmax_teams &teams = p.teams;
    const bool across = Width == 1 && p.layout.across;
    const int rows = across ? tile.length : tile.lines, columns = across ? tile.lines : tile.length;
    const int row_pitch = across ? 1 : p.layout.line_pitch;
    const int item_pitch = across ? p.layout.line_pitch : Width;
    const int batch = tile.batch, origin = tile.origin;

    const int thread = fresh_thread(), bits = teams.rank_bits;
    const int lead = thread % unsigned(warp_threads) >> bits;
#pragma unroll 1
    for (int index = thread >> bits; index - lead < teams.count; index += p.threads >> bits) {
        const int entry = index / teams.per_entry, row = index - entry * teams.per_entry.value;
        const bool exists = entry < batch && row < rows;
        const bool direct = p.layout.direct && exists;
        char *const result =
            direct ? address_of(p, EF_SOFTMAX_RESULT, sizeof(Element), entry, row) : nullptr;
        auto share = share_along<Element, Width>(
            origin + entry * p.layout.batch_pitch + row * row_pitch, columns, item_pitch,
            thread & (1 << bits) - 1, bits, exists, p.layout.ragged);
        share.row[0] = min(index, teams.count);
        if (direct) share.let_out(reinterpret_cast<Element *>(result), false);
        visit(share);
    }
}

// Calls visit(share) for each of this thread's lanes.
template <typename Element, int Width, typename Visit>
__device__ __forceinline__ void for_each_lane(const Parameters &p, Visit visit) {
#pragma unroll 1
    for (int index = fresh_thread(); index < p.teams.lanes.value * p.layout.batch;
         index += p.threads)
        visit(share_across<Element, Width>(p, index, tile.origin, tile.batch, tile.lines,
                                           tile.length));
}

// Calls visit(share) for the sweep that the host chose. f64 goes by single elements.
template <typename Element, typename Visit>
__device__ __forceinline__ void for_each_sweep(const Parameters &p, Visit visit) {
    constexpr bool vectors = sizeof(Element) < 8;
    if (p.teams.method == EF_SWEEP_ACROSS)
        return for_each_lane < Element, vectors ? EF_SOFTMAX_ABREAST : 1 > (p, visit);
    if constexpr (vectors) {
        if (p.teams.method == EF_SWEEP_ALONG)
            return for_each_share<Element, vector_width<Element>>(p, visit);
    }
    for_each_share<Element, 1>(p, visit);
}

// Calls visit(share, handful), where the handful is all of the share. Its size is the first of
// `Size, Larger...` that is enough.
template <typename Element, int Width, int Smaller, int Size, int... Larger, typename Visit>
__device__ __forceinline__ void for_each_held(const Parameters &p, Visit visit) {
    if constexpr (sizeof...(Larger) > 0) {
        if (p.teams.held > Size) return for_each_held<Element, Width, Size, Larger...>(p, visit);
    }
    for_each_share<Element, Width>(p, [&](auto share) {
        visit(share, Handful<Element, Width, Size / Width, Smaller / Width>{share.first, share.step,
                                                                            share.count});
    });
}

#endif
