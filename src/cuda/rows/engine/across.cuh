// The kernel for a plain tile that lies across the rows, as in a reduction over a middle axis. The
// tile is a run of whole lines, or the same piece of many.
#ifndef EF_CUDA_ROWS_ENGINE_ACROSS_CUH
#define EF_CUDA_ROWS_ENGINE_ACROSS_CUH

#include "cuda/rows/engine/cross_cta.cuh"
#include "cuda/rows/engine/plain.cuh"

// The copies for a tile whose lines lie apart.
template <typename Element> struct Pieces {
    const Parameters &p;
    int head, lines, bytes; // the first line starts `head` bytes into the tile

    // This thread's lines of an operand, which all start equally far into a sector.
    __device__ __forceinline__ Places in(int slot, Element *start) const {
        const ef_line_threads threads = p.layout.copiers;
        const int first = threadIdx.x >> threads.place_bits, step = 1 << threads.line_bits;
        const int64_t stride = p.operands.at[slot].row_stride;
        return {reinterpret_cast<char *>(start + first * stride),
                stride * int(step * sizeof(Element)),
                int(shared_address(shared_memory) + head +
                    (offset_of(p, slot) + first * p.layout.line_pitch) * sizeof(Element)),
                int(step * p.layout.line_pitch * sizeof(Element)),
                first < step ? (lines - first + step - 1) >> threads.line_bits : 0};
    }

    __device__ __forceinline__ int lane() const {
        return threadIdx.x & (1 << p.layout.copiers.place_bits) - 1;
    }

    __device__ __forceinline__ void copy_in(int slot, Element *start) const {
        const Places own = in(slot, start);
        const char *const highest = own.global + max(own.stride, int64_t(0)) * (own.count - 1);
        const int step = 16 << p.layout.copiers.place_bits;
#pragma unroll 1
        for (int at = 16 * lane() - own.shared % 16; at < bytes; at += step) {
            if (passes_end(p, slot, highest + at))
                own.for_each<1>(at, [&](char *global, int shared) {
                    start_last_copy<Element>(p, slot, shared, global);
                });
            else
                own.for_each<4>(
                    at, [](char *global, int shared) { start_vector_copy(shared, global); });
        }
    }

    // Stores the elements before the whole sectors of each line, or after them.
    __device__ __forceinline__ void store_edges(Element *start, bool before, bool after) const {
        const Places own = in(EF_ROW_RESULT, start);
        const int bits = p.layout.copiers.place_bits, first = min(to_sector(own.global), bytes);
        const int last = first + (bytes - first & -EF_SECTOR_BYTES);
        const int leading = before ? first : 0, edges = leading + (after ? bytes - last : 0);
#pragma unroll 1
        for (int edge = lane() * sizeof(Element); edge < edges; edge += sizeof(Element) << bits)
            own.for_each<4>(
                edge < leading ? edge : edge + bytes - edges, [](char *global, int shared) {
                    *reinterpret_cast<Element *>(global) = *shared_pointer<Element>(shared);
                });
    }
};

// Where a block's tile lies, and its extents.
struct TileAcross {
    Spot first;
    int batch, lines, length;
    int part;
    uint32_t work;
    int repeated; // of its rows, by the previous tile

    // Blocks that wait for no other go through memory in its own order.
    __device__ __forceinline__ explicit TileAcross(const Parameters &p) {
        const ef_row_layout &layout = p.layout;
        int64_t index = first_work(p);
        const bool waits = p.cross_cta == EF_CROSS_CTA_CLUSTER;
        const int64_t inner = take_remainder(index, waits ? p.parts : p.row_tiles);
        const int64_t outer = take_remainder(index, waits ? p.row_tiles : p.parts);
        const int64_t row_tile = waits ? outer : inner;
        part = waits ? inner : outer;
        work = (index * p.row_tiles.value + row_tile) * p.parts.value + part;
        first = {index * layout.batch, int64_t(part) * layout.lines,
                 row_tile * (layout.length - layout.overlap)};
        batch = min(p.extents.batch - first.entry, int64_t(layout.batch));
        lines = clamp_count(p.extents.columns - first.line, layout.lines);
        length = min(p.extents.rows - first.place, int64_t(layout.length));
        repeated = row_tile > 0 ? layout.overlap : 0;
    }

    // Calls visit(row) if the tile has a row of this index, and that is past the `skipped` first.
    template <typename Visit>
    __device__ __forceinline__ void with_row(const Parameters &p, int index, int skipped,
                                             Visit visit) const {
        const int entry = index / p.mapping.per_entry, row = index - entry * p.layout.length;
        if (entry < batch && row >= skipped && row < length)
            visit(Spot{first.entry + entry, 0, first.place + row});
    }
};

template <typename Element> using Lane = Slice<Element, EF_ROW_ABREAST, true>;

// In bytes, from one of a lane's results to the next.
template <typename Element> __device__ __forceinline__ int result_step(const Parameters &p) {
    return int(p.operands.at[EF_ROW_RESULT].row_stride) * p.mapping.partial_sums *
           int(sizeof(Element));
}

template <typename Element>
__device__ __forceinline__ Lane<Element> lane_in_run(const Parameters &p, const TileAcross &region,
                                                     int origin, Element *result) {
    Lane<Element> lane = slice_across<Element, EF_ROW_ABREAST>(p, threadIdx.x, origin, region.batch,
                                                               region.lines, region.length);
    char *const address = reinterpret_cast<char *>(result + (lane.first - shared_at<Element>(0)));
    if (p.layout.direct) lane.direct = {address, result_step<Element>(p), 0, 0, ~0u};
    return lane;
}

// The lanes of a line are neighbours from the start of a warp or of a part of one. So they can
// store the sectors that lie wholly within the line, each in one instruction.
template <typename Element>
__device__ __forceinline__ Lane<Element>
lane_in_pieces(const Parameters &p, const TileAcross &region, int origin, Element *result) {
    constexpr int width = EF_ROW_ABREAST, size = sizeof(Element);
    const int bits = p.mapping.group_bits, line = threadIdx.x >> bits,
              lines = p.mapping.partial_sums;
    const int start = origin + line * p.layout.line_pitch;
    Lane<Element> lane = {};
    lane.place = (threadIdx.x & (1 << bits) - 1) * width - start % unsigned(width);
    lane.first = shared_pointer<Element>(only_here(tile_address() + (start + lane.place) * size));
    lane.step = lines * p.layout.line_pitch;
    if (lane.place < region.length)
        lane.count = (region.lines - line + lines - 1) >> __ffs(lines) - 1;
    lane.lanes = {1};
#pragma unroll
    for (int j = 0; j < width; j++) {
        lane.partial_sum[j] = line;
        lane.row[j] = min(unsigned(lane.place + j), p.mapping.rows);
    }

    const int stride = p.operands.at[EF_ROW_RESULT].row_stride;
    DirectStore &direct = lane.direct;
    direct = {reinterpret_cast<char *>(result + line * stride + lane.place),
              result_step<Element>(p)};
#pragma unroll
    for (int k = 0; k < 4; k++) {
        const int sector =
            lane.place * size - int(uintptr_t(direct.address + k * direct.step) % EF_SECTOR_BYTES);
        if (sector >= 0 && sector + EF_SECTOR_BYTES <= region.length * size)
            direct.wanted |= 0x11111111u << k;
    }
    return lane;
}

template <typename Operation> __device__ __forceinline__ void run_across(const Parameters &p) {
    using Element = typename Operation::Element;
    using Sum = typename Operation::Sum;
    using Terms = typename Operation::Terms;
    constexpr int width = EF_ROW_ABREAST;
    const int rows = p.mapping.rows;
    const TileAcross region(p);
    const CrossCta<Sum> cross_cta = {p, rows, region.part, region.work};
    cross_cta.open();

    const auto start = [&](int slot) { return region.first.in<Element>(p, slot); };
    const Run<Element> run(start(EF_ROW_X), region.batch * region.lines * region.length);
    const Pieces<Element> pieces = {p, run.head, region.lines,
                                    int(region.length * sizeof(Element))};
    griddepcontrol_launch_and_wait();
#pragma unroll
    for (int input = 0; input < Operation::inputs; input++) {
        const int slot = input ? EF_ROW_X2 : EF_ROW_X;
        if (p.layout.joined)
            run.copy_in(p, slot, start(slot), threadIdx.x);
        else
            pieces.copy_in(slot, start(slot));
    }

    Terms *const terms = shared_at<Terms>(p.terms_at), own[width] = {};
    const bool prepares = Operation::prepares_to_reduce && p.prepares;
#pragma unroll 1
    for (int index = threadIdx.x; prepares && index < rows; index += p.threads)
        region.with_row(p, index, 0, [&](Spot row) { terms[index] = Operation::prepare(p, row); });
    Element *const result = start(EF_ROW_RESULT);
    const int origin = run.head / sizeof(Element);
    const Lane<Element> lane = p.layout.joined ? lane_in_run(p, region, origin, result)
                                               : lane_in_pieces(p, region, origin, result);

    if (p.cross_cta != EF_CROSS_CTA_GATHER) {
        cp_async_wait_all();
        __syncthreads();
        Sum found[width], *const partial_sums = shared_at<Sum>(p.warp_sums_at);
#pragma unroll
        for (int j = 0; prepares && j < width; j++) own[j] = terms[lane.row[j]];
        Operation::reduce(p, lane, own, found);
#pragma unroll
        for (int j = 0; j < width; j++)
            if (lane.row[j] < rows)
                partial_sums[lane.partial_sum[j] * rows + lane.row[j]] = found[j];
    }
    __syncthreads(); // the partial sums and the prepared terms are there
    merge_row_block<Operation>(p, cross_cta, [&](int index, Sum sum) {
        if (p.records && region.part == 0)
            region.with_row(p, index, region.repeated,
                            [&](Spot row) { Operation::record(p, sum, row); });
        Terms finalized = {};
        if (prepares) finalized = terms[index];
        Operation::finalize(p, sum, finalized);
        terms[index] = finalized;
    });
    if (!has(p, EF_ROW_RESULT) || p.cross_cta == EF_CROSS_CTA_POST) return;
    cp_async_wait_all();
    __syncthreads(); // and so are the settled terms

#pragma unroll
    for (int j = 0; j < width; j++) own[j] = terms[lane.row[j]];
    Operation::apply(p, lane, own);
    const bool before = region.repeated == 0;
    const bool after = !p.layout.overlap || region.first.place + region.length == p.extents.rows;
    if (p.layout.direct || !(before || after)) return;
    __syncthreads(); // threads store results that others computed
    if (p.layout.joined) return run.copy_out(result);
    pieces.store_edges(result, before, after);
}

#endif
