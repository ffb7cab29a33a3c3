// Shares the rows of a tile out among teams of threads, and a row among the members of its team.
#ifndef EF_CUDA_KERNELS_SOFTMAX_TEAMS_CUH
#define EF_CUDA_KERNELS_SOFTMAX_TEAMS_CUH

#include "cuda/kernels/softmax_tile.cuh"

// Where results skip the tile: the vectors from `first` up to `end` go straight to global memory.
struct Outlet {
    char *address; // of vector 0
    int step;      // in bytes
    int first, end;

    template <typename Element> __device__ __forceinline__ Element *at(int vector) const {
        char *const found = address + int64_t(step) * vector;
        __builtin_assume(__isGlobal(found));
        return reinterpret_cast<Element *>(found);
    }

    __device__ __forceinline__ void advance(int vectors) {
        address += int64_t(step) * vectors;
        first -= vectors;
        end -= vectors;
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
            if (Width > 1 && k < outlet.end && (k > 0 || outlet.first <= 0))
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

// A whole row that is in registers already, in place of both a share and its handful.
template <typename Real, int Size> struct HeldRow {
    static constexpr int size = Size;
    Real *own, *other; // its part of the tile of x, and of that of dy

    struct {
        template <typename Values> __device__ __forceinline__ void add(Values &) const {}
        template <typename Values> __device__ __forceinline__ void maximize(Values &) const {}
    } lanes;

    __device__ __forceinline__ void pad(Real, int = 0) const {}

    __device__ __forceinline__ void load(Real (&values)[Size], Real) const {
        memcpy(values, own, sizeof values);
    }

    __device__ __forceinline__ void load(Real (&values)[Size], Real, int) const {
        memcpy(values, other, sizeof values);
    }

    __device__ __forceinline__ void store(const Real (&values)[Size]) const {
        memcpy(own, values, sizeof values);
    }
};

// The lanes of a warp that are in one team differ in these bits.
struct Lanes {
    int first, end; // as distances

    // Gives each of them the same results. The whole warp must call it.
    template <typename Real, int Count, typename Combine>
    __device__ __forceinline__ void reduce(Real (&values)[Count], Combine combine) const {
#pragma unroll 1
        for (int distance = first; distance < end; distance *= 2) {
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

// A thread's share of a row, or of `Width` rows if its vectors lie across them.
template <typename Element, int Width, bool Across> struct Share {
    static constexpr int width = Width, rows = Across ? Width : 1;
    Element *first;
    int step, count;
    int row; // the first, among the tile's
    Lanes lanes;
    Outlet outlet;
    int lacking[2]; // elements before the row in its first vector, and after it in its last

    // Calls visit(handful) on all of it, in order.
    template <typename Visit> __device__ __forceinline__ void sweep(Visit visit) const {
        constexpr int items = Width == 8 ? 2 : 4;
        Element *at = first;
        Outlet out = outlet;
        int left = count;
#pragma unroll 1
        for (; left >= items; left -= items, at += items * step, out.advance(items))
            visit(Handful<Element, Width, items>{at, step, items, out});
#pragma unroll 1
        for (; left > 0; left--, at += step, out.advance(1))
            visit(Handful<Element, Width, 1>{at, 0, 1, out});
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
        if constexpr (Width > 1 && !Across) {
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

// Which batch entry of the tile a team's row, or vector of rows, is in.
__device__ __forceinline__ int entry_of(const ef_softmax_teams &teams, int index) {
    return __umulhi(2 * index, teams.per_entry_reciprocal);
}

// Calls visit(share) for each row of this thread's team, with the whole warp. For a row that the
// tile lacks, the share is empty.
template <typename Element, int Width, bool Across, typename Visit>
__device__ __forceinline__ void for_each_share(const Parameters &p, Visit visit) {
    using Own = Share<Element, Width, Across>;
    const ef_softmax_teams &teams = p.teams;
    const bool across = Across || (Width == 1 && p.layout.across);
    const int rows = across ? tile.length : tile.lines, columns = across ? tile.lines : tile.length;
    const int row_pitch = across ? Own::rows : p.layout.line_pitch;
    const int batch = tile.batch, origin = tile.origin, base = tile_address();
    const int item_pitch = across ? p.layout.line_pitch : Width;

    const int end_bit = teams.first_bit + teams.rank_bits, size = 1 << teams.rank_bits;
    const auto team_of = [&](int index) {
        return index >> end_bit << teams.first_bit | index & (1 << teams.first_bit) - 1;
    };
    const int thread = fresh_thread();
    const int rank = thread >> teams.first_bit & size - 1;
    const int lead = team_of(thread) - team_of(thread & -warp_threads);
#pragma unroll 1
    for (int index = team_of(thread); index - lead < teams.count;
         index += p.threads >> teams.rank_bits) {
        const int entry = entry_of(teams, index), row = index - entry * teams.per_entry;
        const int start = origin + entry * p.layout.batch_pitch + row * row_pitch;
        const int head = across ? 0 : start % unsigned(Width);
        const int items = across ? columns : (head + columns + Width - 1) / unsigned(Width);

        Own share;
        share.first = shared_pointer<Element>(
            only_here(base + (start - head + rank * item_pitch) * sizeof(Element)));
        share.step = item_pitch << teams.rank_bits;
        share.count = (items - rank + size - 1) >> teams.rank_bits;
        if (entry >= batch || row * Own::rows >= rows) share.count = 0;
        share.row = min(index, teams.count) * Own::rows;
        share.lanes = {1 << teams.first_bit, min(1 << end_bit, warp_threads)};
        share.lacking[0] = share.lacking[1] = 0;
        if (Width > 1 && !Across && p.layout.ragged && share.count) {
            if (rank == 0) share.lacking[0] = head;
            if (rank == (items - 1 & size - 1)) share.lacking[1] = items * Width - head - columns;
        }

        share.outlet = {};
        if (Width > 1 && p.layout.direct && share.count) {
            const int line = Across ? rank : row, place = Across ? row * Width : rank * Width;
            char *const address = address_of(p, EF_SOFTMAX_RESULT, sizeof(Element), entry, line);
            const int stride = Across ? int(p.operands.at[EF_SOFTMAX_RESULT].row_stride) : Width;
            share.outlet = {address + (place - head) * int(sizeof(Element)),
                            stride * size * int(sizeof(Element)), share.lacking[0] > 0,
                            share.count - (share.lacking[1] > 0)};
        }
        visit(share);
    }
}

// Calls visit(share) for the sweep that the host chose. f64 has only the simplest.
template <typename Element, typename Visit>
__device__ __forceinline__ void for_each_sweep(const Parameters &p, Visit visit) {
    if constexpr (sizeof(Element) < 8) {
        if (p.teams.method == EF_SWEEP_VECTORS)
            return for_each_share<Element, vector_width<Element>, false>(p, visit);
        if (p.teams.method == EF_SWEEP_ACROSS)
            return for_each_share<Element, EF_SOFTMAX_ABREAST, true>(p, visit);
    }
    for_each_share<Element, 1, false>(p, visit);
}

// Calls visit(share, handful), where the handful is all of the share. Its size is the first of
// `Size, Larger...` that is enough.
template <typename Element, int Width, int Smaller, int Size, int... Larger, typename Visit>
__device__ __forceinline__ void for_each_held(const Parameters &p, Visit visit) {
    if constexpr (sizeof...(Larger) > 0) {
        if (p.teams.held > Size) return for_each_held<Element, Width, Size, Larger...>(p, visit);
    }
    for_each_share<Element, Width, false>(p, [&](auto share) {
        visit(share, Handful<Element, Width, Size / Width, Smaller / Width>{share.first, share.step,
                                                                            share.count});
    });
}

#endif
