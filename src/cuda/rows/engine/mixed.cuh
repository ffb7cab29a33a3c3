// The kernel for contiguous rows that have a bias or a mask, or whose operands differ in dtype or
// alignment. A row group copies its row of every input to shared memory as it is, so that all are
// in flight at once and take no more room than they must. The scale, bias and mask are applied as x
// is read from there, once for the reduction and again for the result.
#ifndef EF_CUDA_ROWS_ENGINE_MIXED_CUH
#define EF_CUDA_ROWS_ENGINE_MIXED_CUH

#include "cuda/rows/engine/along.cuh"

// A thread's place in its row group, and the group's row. A `Short` group is a part of a warp. Any
// other is a warp or a block, so the offsets between a lane's vectors are constants.
template <bool Short> struct MixedThread {
    int lane_bits, lanes, warps; // of the row group
    int row_group, lane, warp;
    int part;
    uint32_t batch, row;
    bool exists;

    __device__ __forceinline__ explicit MixedThread(const Parameters &p) {
        lane_bits = Short ? p.mapping.group_bits : 5;
        lanes = 1 << lane_bits;
        lane = threadIdx.x & lanes - 1;
        warps = Short ? 1 : p.mixed.warps;
        // The shuffle tells ptxas that all which follows from it can stay in uniform registers.
        const int group =
            Short ? threadIdx.x >> lane_bits : __shfl_sync(~0u, threadIdx.x >> lane_bits, 0);
        row_group = warps == 1 ? group : 0;
        warp = group - row_group;

        uint32_t index = blockIdx.x;
        part = Short ? 0 : take_remainder(index, p.parts);
        index = index * p.mapping.rows + row_group;
        exists = index < uint32_t(p.work_items);
        const uint32_t in_run = take_remainder(index, p.mixed.run);
        batch = take_remainder(index, p.mixed.batch);
        row = index * uint32_t(p.mixed.run.value) + in_run;
    }

    __device__ __forceinline__ char *at(const Parameters &p, int slot, int column) const {
        const ef_matrix &matrix = p.operands.at[slot];
        return matrix.data +
               (batch_offset(p.operands, slot, batch) + row * matrix.row_stride + column) *
                   p.mixed.sizes[slot];
    }

    template <typename Real>
    __device__ __forceinline__ Real *in(const Parameters &p, int slot) const {
        return reinterpret_cast<Real *>(at(p, slot, 0));
    }
};

// Where a row group's columns start: in shared memory for the inputs, and in the result.
struct Starts {
    int x, bias, mask, x2;
    char *result;
};

// `Count` vectors of a row, of which the first `count` exist. The others are read all the same, and
// the host leaves room for that.
template <int Width, int Count, int Inputs> struct Turn {
    static constexpr int size = Width * Count;
    float own[size], other[size]; // of x, and of x2
    int column, step, count;

    __device__ __forceinline__ Turn(int column, int step, int count)
        : column(column), step(step), count(count) {}

    // Calls take(i, element) on each. Vectors are aligned in the result, and perhaps in no input.
    template <typename Element, typename Take>
    __device__ __forceinline__ void read(int start, Take take) const {
        using Item = Vector<Element, Width>;
        const int first = start + column * sizeof(Element), pitch = step * sizeof(Element);
        if (Width > 1 && first % sizeof(Item) == 0) {
#pragma unroll
            for (int k = 0; k < Count; k++) {
                const Item item = Item::load(shared_pointer<Element>(first + k * pitch));
#pragma unroll
                for (int j = 0; j < Width; j++) take(k * Width + j, item[j]);
            }
            return;
        }
#pragma unroll
        for (int i = 0; i < size; i++)
            take(i, widen<float>(shared_pointer<Element>(first + i / Width * pitch)[i % Width]));
    }

    template <typename Take>
    __device__ __forceinline__ void read(const Parameters &p, int slot, int start,
                                         Take take) const {
        with_element(p.operands.at[slot].dtype,
                     [&](auto element) { read<decltype(element)>(start, take); });
    }

    // Replaces the values whose mask is false.
    __device__ __forceinline__ void hide(int start, float hidden) {
        const int first = start + column;
        uint32_t visible[Count];
#pragma unroll
        for (int k = 0; k < Count; k++)
            visible[k] = *shared_pointer<uint32_t>((first & -4) + k * step);
        if (first % 4) {
#pragma unroll
            for (int k = 0; k < Count; k++)
                visible[k] = __funnelshift_r(
                    visible[k], *shared_pointer<uint32_t>(only_here(first & -4) + k * step + 4),
                    8 * first);
        }
#pragma unroll
        for (int i = 0; i < size; i++)
            if (!(visible[i / Width] & 0xffu << i % Width * 8)) own[i] = hidden;
    }

    __device__ __forceinline__ void load(const Parameters &p, const Starts &starts, float missing) {
        read(p, EF_ROW_X, starts.x, [&](int i, float x) { own[i] = x; });
        const float scale = p.scale.f32;
        if (has(p, EF_ROW_BIAS)) {
            read(p, EF_ROW_BIAS, starts.bias,
                 [&](int i, float bias) { own[i] = fmaf(own[i], scale, bias); });
        } else if (scale != 1) {
#pragma unroll
            for (float &value : own) value = rounded_product(value, scale);
        }
        if (p.transforms_x && has(p, EF_ROW_MASK)) hide(starts.mask, -INFINITY);
        if constexpr (Inputs == 2)
            read(p, EF_ROW_X2, starts.x2, [&](int i, float x2) { other[i] = x2; });
        if (count >= Count) return;
        const int existing = only_here(count);
#pragma unroll
        for (int i = 0; i < size; i++)
            if (i / Width >= existing) own[i] = missing, other[i] = 0;
    }

    __device__ __forceinline__ void store(const Parameters &p, const Starts &starts) {
        if (Inputs == 2 && p.masks_result) hide(starts.mask, 0);
        with_element(p.operands.at[EF_ROW_RESULT].dtype, [&](auto element) {
            using Element = decltype(element);
            Element *const first = kept(reinterpret_cast<Element *>(starts.result) + column);
            Vector<Element, Width> rounded[Count];
#pragma unroll
            for (int k = 0; k < Count; k++)
                rounded[k] = Vector<Element, Width>::rounding(own + k * Width);
#pragma unroll
            for (int k = 0; k < Count; k++)
                if (k < count) rounded[k].store(first + k * step);
        });
    }

    __device__ __forceinline__ HeldRow<float, size> held() { return {own, other}; }
};

// Starts to copy `bytes` bytes to as far past `room` as they lie past a vector. Returns that place.
template <bool Cached, bool Short>
__device__ __forceinline__ int start_row_copy(const Parameters &p, int slot, int room,
                                              const char *source, int bytes,
                                              const MixedThread<Short> &me) {
    constexpr int vectors = 4;
    const int head = uintptr_t(source) % 16, end = head + bytes, step = me.lanes * 16;
#pragma unroll 1
    for (int at = me.warp * vectors * step + me.lane * 16; at + 16 <= end;
         at += me.warps * vectors * step) {
        const char *const first = kept(source + (at - head));
#pragma unroll
        for (int i = 0; i < vectors; i++)
            if (i == 0 || at + i * step + 16 <= end)
                start_vector_copy<Cached>(room + at + i * step, first + i * step);
    }
    const int last = end & -16;
    if (last < end && bytes && me.warp == 0 && me.lane == 0)
        start_last_copy<char, Cached>(p, slot, room + last, source - head + last);
    return room + head;
}

// Starts to copy `length` columns of every input.
template <int Inputs, bool Short>
__device__ __forceinline__ Starts fetch_row(const Parameters &p, const MixedThread<Short> &me,
                                            int length) {
    // Neighbouring lanes find the row in one operand each.
    static_assert(EF_ROW_RESULT == 3 && EF_ROW_X2 > 3);
    const int first = me.part * p.layout.length;
    char *const found = me.at(p, me.lane % 4u, first);
    const auto start_of = [&](int slot) {
        if (slot == EF_ROW_X2) return me.at(p, slot, first);
        return reinterpret_cast<char *>(
            __shfl_sync(~0u, uintptr_t(found), slot, Short ? 4 : warp_threads));
    };
    const int line = tile_address() + me.row_group * p.mixed.line_bytes;
    const auto fetch = [&](int slot) {
        if (!has(p, slot)) return 0;
        const int bytes = length * p.mixed.sizes[slot], room = line + p.mixed.rooms[slot];
        // Every block may want the same few lines of these, which is too much for their part of L2.
        if (slot == EF_ROW_BIAS || slot == EF_ROW_MASK)
            return start_row_copy<true>(p, slot, room, start_of(slot), bytes, me);
        return start_row_copy<false>(p, slot, room, start_of(slot), bytes, me);
    };
    griddepcontrol_launch_and_wait();
    return {fetch(EF_ROW_X), fetch(EF_ROW_BIAS), fetch(EF_ROW_MASK),
            Inputs == 2 ? fetch(EF_ROW_X2) : 0, start_of(EF_ROW_RESULT)};
}

template <typename Operation, bool Short>
__device__ __forceinline__ void run_mixed(const Parameters &p) {
    using Sum = typename Operation::Sum;
    constexpr int inputs = Operation::inputs, width_bits = EF_ROW_MIXED_BITS,
                  width = 1 << width_bits, turn_vectors = EF_ROW_HELD / inputs / width;
    const MixedThread<Short> me(p);
    const CrossCta<Sum> cross_cta = {p, me.warps, me.part};
    if (!Short) cross_cta.open();
    const int length =
        me.exists ? min(int(p.extents.columns) - me.part * p.layout.length, p.layout.length) : 0;
    const Starts starts = fetch_row<inputs>(p, me, length);
    typename Operation::Terms terms[1] = {};
    if (Operation::prepares_to_reduce && p.prepares && me.exists)
        terms[0] = Operation::prepare(p, me);

    // Vectors start on a sector of the result, or else on one of their own in x. The elements
    // around them go one by one.
    const bool writes = has(p, EF_ROW_RESULT);
    const int head =
        min(length, writes ? to_sector(starts.result) >> p.mixed.sizes[EF_ROW_RESULT] / 2
                           : -starts.x >> p.mixed.sizes[EF_ROW_X] / 2 & width - 1);
    const int body = length - head;
    const auto for_each_edge = [&](auto visit) {
#pragma unroll 1
        for (int edge = me.lane; me.warp == 0 && edge < head + (body & width - 1);
             edge += me.lanes) {
            Turn<1, 1, inputs> single(edge < head ? edge : edge + (body & -width), 0, 1);
            single.load(p, starts, Operation::padding(p));
            visit(single);
        }
    };
    Sum sum = {};
    const auto add = [&](auto &turn) {
        Sum found[1];
        Operation::reduce(p, turn.held(), terms, found);
        sum = Operation::merge(p, sum, found[0]);
    };
    const auto finish = [&](auto &turn) {
        Operation::apply(p, turn.held(), terms);
        turn.store(p, starts);
    };
    cp_async_wait_all();
    __syncthreads(); // threads read what others copied
    for_each_edge(add);

    // The warps take pieces of the row in turn. They go up as they sum, and back down as they
    // write, so that the last piece is read only once.
    const int step_bits = me.lane_bits + width_bits, step = 1 << step_bits;
    const int stride = me.warps * turn_vectors * step;
#pragma unroll 1
    for (int piece = me.warp * turn_vectors * step, onward = stride; piece >= 0; piece += onward) {
        const int column = piece + me.lane * width;
        const int count = (body - column - width + step) >> step_bits;
        Turn<width, turn_vectors, inputs> turn(head + column, step, count);
        turn.load(p, starts, Operation::padding(p));
        if (onward > 0) {
            add(turn);
            if (piece + stride + width <= p.layout.length) continue;
            onward = -stride;
            if constexpr (Short) {
                sum = Operation::merge_lanes(p, sum, Lanes{me.lanes});
            } else {
                sum = Operation::merge_lanes(p, sum, WholeWarp());
                if (p.mapping.rows == 1) sum = merge_warps<Operation>(p, cross_cta, sum);
            }
            if (p.records && me.exists && me.part == 0 && me.warp == 0 && me.lane == 0)
                Operation::record(p, sum, me);
            if (!writes) return;
            Operation::finalize(p, sum, terms[0]);
        }
        finish(turn);
    }
    for_each_edge(finish);
}

#endif
