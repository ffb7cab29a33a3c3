// The small kernels before and after attention's main loops.
#include "cuda/attention/backward_workspace.cuh"
#include "cuda/attention/epilogue.cuh"
#include "cuda/common/pointwise.cuh"

constexpr int helper_threads = EF_ATTENTION_HELPER_THREADS;

// A thread for each 8 columns of a row. An absent source is all zeros.
__device__ __forceinline__ void copy_block(const ef_attention_copy &copy, unsigned block) {
    const uint64_t pieces = (copy.shape.columns + 7) / 8;
    const uint64_t index = uint64_t(block) * helper_threads + threadIdx.x;
    const uint64_t row = index / pieces, matrix = row / copy.shape.rows,
                   batch = matrix / copy.shape.heads;
    if (batch >= copy.shape.batch) return;
    const int64_t column = (index - row * pieces) * 8;
    const Place place = {int64_t(matrix - batch * copy.shape.heads),
                         int64_t(row - matrix * copy.shape.rows),
                         column,
                         0,
                         1,
                         int(min(copy.shape.columns - column, int64_t(8)))};
    if (copy.target.dtype == EF_BOOL) {
        const auto at = [&](const ef_heads &mask, int i) {
            return mask.data + offset_in(mask, batch, place.batch, place.row, column + i);
        };
        uint64_t bytes = 0; // the target is in the workspace, where rows are padded
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (i < place.columns) bytes |= uint64_t(uint8_t(*at(copy.source, i))) << 8 * i;
        *reinterpret_cast<uint64_t *>(at(copy.target, 0)) = bytes;
        return;
    }
    Fragment<float, 1, 8> values = {}, old;
    if (copy.terms > 1) { // these are f32 in the workspace
        const char *const first =
            copy.source.data +
            4 * offset_in(copy.source, batch, place.batch * copy.terms, place.row, column);
#pragma unroll 4
        for (int term = 0; term < copy.terms; term++) {
            const auto *const halves = reinterpret_cast<const Packed<float, 4> *>(
                first + term * (4 * copy.source.head_stride));
            const Packed<float, 4> low = halves[0], high = halves[1];
#pragma unroll
            for (int i = 0; i < 4; i++)
                values.at[0][i] += low.at[i], values.at[0][4 + i] += high.at[i];
        }
    } else if (copy.source.dtype) {
        load_fragment(entry_of(copy.source, batch), place, values);
    }
    if (copy.add) {
        load_fragment(entry_of(copy.target, batch), place, old);
        update(values, old, [](float a, float b) { return a + b; });
    }
    store_fragment(entry_of(copy.target, batch), place, values);
}

extern "C" __global__ void __launch_bounds__(helper_threads)
    attention_copy(const __grid_constant__ ef_attention_copy copy) {
    griddepcontrol_launch_and_wait();
    copy_block(copy, blockIdx.x);
}

// Merges the splits of a split-KV forward, in order. A warp for each 128 columns of a row. With so
// few rows the time is all latency, so unlike ef_merge_attention this has no branch between the
// loads of different splits.
extern "C" __global__ void __launch_bounds__(helper_threads)
    attention_merge(const __grid_constant__ ef_attention_parameters parameters) {
    griddepcontrol_launch_and_wait();
    const ef_attention_problem &problem = parameters.problem;
    const int lane = threadIdx.x % 32, splits = parameters.schedule.splits;
    const unsigned warp = blockIdx.x * (helper_threads / 32) + threadIdx.x / 32;
    const int shift = ef_attention_merge_shift(&problem);
    const int column = (warp & ((1 << shift) - 1)) * EF_ATTENTION_MERGE_COLUMNS + 4 * lane;
    const unsigned index = warp >> shift;
    const unsigned matrix = index / unsigned(problem.queries),
                   batch = matrix / unsigned(problem.heads);
    if (batch >= problem.batch) return;
    const int head = matrix - batch * problem.heads, row = index - matrix * problem.queries;
    const auto row_of = [&](const ef_heads &tensor, int split) {
        return tensor.data + 4 * offset_in(tensor, split * problem.batch + batch, head, row);
    };
    const auto statistic_of = [&](int split) {
        return *reinterpret_cast<const Statistic *>(row_of(parameters.forward.statistics, split));
    };

    Statistic whole;
    for (int split = lane; split < splits; split += 32) whole = merge(whole, statistic_of(split));
    whole = merge_lanes<32>(whole);
    if (column == 0) write_lse_of(problem, batch, head, row, whole);
    if (column >= problem.value_head_dim) return;
    Fragment<float, 1, 4> y = {};
#pragma unroll 8
    for (int split = 0; split < splits; split++) {
        const float weight = rebase(statistic_of(split).maximum, whole.maximum) * normalizer(whole);
        const Packed<float, 4> sums = *reinterpret_cast<const Packed<float, 4> *>(
            row_of(parameters.forward.y, split) + 4 * column);
#pragma unroll
        for (int i = 0; i < 4; i++) y.at[0][i] = fmaf(weight, sums.at[i], y.at[0][i]);
    }
    store_fragment(entry_of(problem.y, batch),
                   {head, row, column, 0, 1, int(problem.value_head_dim) - column}, y);
}

// ---- The backward's: a block for each tile of queries

struct QueryTile {
    unsigned index;
    int batch, head, first, rows; // `first` is a row of the tensors; `rows` may exceed the tile's
    int sequence, query;          // that `first` is
};

// Blocks go backwards, to start with what the kernel before left in L2, and end with what the next
// one needs first.
__device__ __forceinline__ QueryTile find_tile(const ef_attention_parameters &parameters,
                                               unsigned tiles) {
    const unsigned index = tiles - 1 - blockIdx.x;
    const ef_attention_problem &problem = parameters.problem;
    const unsigned per_matrix = parameters.backward.query_tiles, matrix = index / per_matrix;
    const unsigned heads = problem.heads, batch = matrix / heads;
    const SequenceTile found =
        find_sequence_tile(problem, problem.query_starts, int(problem.queries),
                           parameters.backward.tile_queries, batch, index % per_matrix);
    return {index,
            int(batch),
            int(matrix % heads),
            found.start + found.first,
            found.length - found.first,
            found.sequence,
            found.first};
}

// Eight lanes share each of the rows that are this far apart.
constexpr int rows_apart = helper_threads / 8;

template <typename Element> __device__ __forceinline__ float dot(uint4 a, uint4 b) {
    const uint32_t left[] = {a.x, a.y, a.z, a.w}, right[] = {b.x, b.y, b.z, b.w};
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; i++)
        sum = fmaf(unpack<Element>(left[i / 2], i % 2), unpack<Element>(right[i / 2], i % 2), sum);
    return sum;
}

// The lane's part of sum(y dy) for each of its rows. If y is aligned, four pieces of each operand
// are in flight at once: of four rows, or of two.
template <int Rows>
__device__ __forceinline__ void multiply_rows(const ef_attention_parameters &parameters,
                                              const QueryTile &tile, float (&sums)[Rows]) {
    const ef_heads &y = parameters.problem.y, &dy = parameters.backward.dy;
    const int head_dim = int(parameters.problem.value_head_dim), top = threadIdx.x / 8,
              lane = threadIdx.x % 8;
    const auto exists = [&](int row) { return top + row * rows_apart < tile.rows; };
    const auto offset = [&](const ef_heads &tensor, int row) {
        return offset_in(tensor, tile.batch, tile.head, tile.first + top + row * rows_apart);
    };
    if (!parameters.backward.y_is_aligned) {
#pragma unroll
        for (int row = 0; row < Rows; row++)
#pragma unroll 1
            for (int column = lane; exists(row) && column < head_dim; column += 8)
                sums[row] += load_element<float>(y.data, y.dtype,
                                                 offset(y, row) + column * y.column_stride) *
                             load_element<float>(dy.data, dy.dtype, offset(dy, row) + column);
        return;
    }
    // Four rows are those of head dimension 64, which need one round.
#pragma unroll 1
    for (int first = 0; first < (Rows == 4 ? 1 : head_dim); first += 128) {
        uint4 a[4] = {}, b[4] = {};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int row = i % Rows, column = first + i / Rows * 64 + 8 * lane;
            if (!exists(row) || column >= head_dim) continue;
            a[i] = *reinterpret_cast<const uint4 *>(y.data + 2 * (offset(y, row) + column));
            b[i] = *reinterpret_cast<const uint4 *>(dy.data + 2 * (offset(dy, row) + column));
        }
#pragma unroll
        for (int i = 0; i < 4; i++)
            sums[i % Rows] +=
                y.dtype == EF_F16 ? dot<__half>(a[i], b[i]) : dot<__nv_bfloat16>(a[i], b[i]);
    }
}

template <int Queries>
__device__ __forceinline__ void write_terms(const ef_attention_parameters &parameters,
                                            const QueryTile &tile) {
    const ef_attention_problem &problem = parameters.problem;
    // Of eight lanes, each of the first few writes the terms of one of their rows.
    constexpr int rows = Queries / rows_apart;
    const int own = threadIdx.x % 8, row = threadIdx.x / 8 + own * rows_apart;
    const auto read = [&](const ef_heads &vector, float otherwise) {
        return vector.dtype && row < min(tile.rows, Queries)
                   ? reinterpret_cast<const float *>(
                         vector.data)[offset_in(vector, tile.batch, tile.head, tile.first + row)]
                   : otherwise;
    };
    const float lse = read(problem.lse, -INFINITY), remainder = read(problem.lse_remainder, 0);
    const float dlse = read(parameters.backward.dlse, 0);

    float sums[rows] = {}, delta = 0;
    multiply_rows(parameters, tile, sums);
#pragma unroll
    for (int i = 0; i < rows; i++) {
        const float sum = sum_lanes<8>(sums[i]);
        if (i == own) delta = sum - dlse;
    }

    RowTerms<Queries> &terms =
        reinterpret_cast<RowTerms<Queries> *>(parameters.backward.row_terms)[tile.index];
    const bool empty = lse == -INFINITY;
    const bool subtracts = __syncthreads_or(!empty && fabsf(lse * log2_e) > largest_folded_offset);
    if (threadIdx.x == 0) terms.subtracts_lse = subtracts;
    if (threadIdx.x == 0 && problem.dropout_state.dtype)
        terms.dropout_stream = ef_dropout_stream(&problem, tile.sequence, tile.head);
    if (row >= Queries) return;
    terms.delta[row] = empty ? 0 : delta;
    terms.lse[row] = empty ? 0 : lse;
    terms.offset[row] = empty ? INFINITY : (subtracts ? remainder : lse + remainder) * log2_e;
}

__device__ __forceinline__ void clear_sums(const ef_attention_backward_parameters &backward,
                                           const QueryTile &tile) {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
#pragma unroll 1
    for (int block = 0; 16 * block < backward.dq_piece_columns; block++) {
        const DqPlace place = dq_place(backward.tile_queries, block, warp);
        float4 *const slice = dq_slice(backward, tile.index, place, lane);
        const int pieces = dq_pieces(backward, tile.rows, place);
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (i < pieces) slice[32 * i] = {};
    }
}

// A main loop that stores dq itself never comes to a tile that sees no key.
__device__ __forceinline__ void clear_unseen_dq(const ef_attention_parameters &parameters,
                                                const QueryTile &tile) {
    const ef_attention_problem &problem = parameters.problem;
    const ef_attention_backward_parameters &backward = parameters.backward;
    const int rows = min(tile.rows, backward.tile_queries), pieces = backward.dq_piece_columns;
    if (!is_padding(problem, tile.sequence)) {
        const ef_sequence sequence = ef_sequence_at(&problem, tile.sequence);
        const ef_range keys = ef_visible_keys(&problem, &sequence, tile.query, tile.query + rows);
        if (keys.first < keys.end) return;
    }
#pragma unroll 1
    for (int i = threadIdx.x % 32; i < rows * pieces; i += 32) {
        const int64_t row = offset_in(backward.dq, tile.batch, tile.head, tile.first + i / pieces);
        reinterpret_cast<uint4 *>(backward.dq.data + 2 * row)[i % pieces] = {};
    }
}

// Writes the row terms, and clears the main loop's counters and what it would add to or leave out.
extern "C" __global__ void __launch_bounds__(helper_threads, 4)
    attention_prepare(const __grid_constant__ ef_attention_parameters parameters) {
    griddepcontrol_launch_and_wait();
    const ef_attention_backward_parameters &backward = parameters.backward;
    if (blockIdx.x == 0 && threadIdx.x == 0) *parameters.schedule.counter = 0;
    if (backward.dq_turns && threadIdx.x < consumer_warps)
        backward.dq_turns[int64_t(blockIdx.x) * consumer_warps + threadIdx.x] = 0;

    const QueryTile tile = find_tile(parameters, gridDim.x);
    if (tile.rows <= 0) return;
    if (backward.dq_sums && !backward.finishes_dq) clear_sums(backward, tile);
    if (backward.tile_queries == 64)
        write_terms<64>(parameters, tile);
    else
        write_terms<128>(parameters, tile);
    if (backward.finishes_dq && threadIdx.x / 32 == 1) clear_unseen_dq(parameters, tile);
}

// From the sums to dq.
__device__ __forceinline__ void finish_dq(const ef_attention_parameters &parameters,
                                          const QueryTile &tile) {
    static_assert(helper_threads == 32 * consumer_warps);
    const ef_attention_backward_parameters &backward = parameters.backward;
    const ef_heads &dq = backward.dq;
    if (tile.rows <= 0) return;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
#pragma unroll 1
    for (int block = 0; 16 * block < backward.dq_piece_columns; block++) {
        const DqPlace place = dq_place(backward.tile_queries, block, warp);
        const float4 *const slice = dq_slice(backward, tile.index, place, lane);
        const int pieces = dq_pieces(backward, tile.rows, place), first = place.column;
        float sums[32];
        if (backward.dq_is_planar) {
            const float *const planes = reinterpret_cast<const float *>(slice - lane) + lane;
#pragma unroll
            for (int i = 0; i < 32; i++) sums[i] = i / 4 < pieces ? __ldcs(planes + 32 * i) : 0;
        } else {
#pragma unroll
            for (int i = 0; i < 8; i++)
                reinterpret_cast<float4 *>(sums)[i] =
                    i < pieces ? __ldcs(slice + 32 * i) : float4{};
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int row = place.row + lane / 4 + 8 * half;
            const int columns = row < tile.rows ? int(parameters.problem.head_dim) - first : 0;
            const int64_t offset = offset_in(dq, tile.batch, tile.head, tile.first + row, first);
            if (backward.dq_is_aligned) {
                if (dq.dtype == EF_F16)
                    store_row<__half>(dq, offset, columns, sums, half, parameters.scoring.scale);
                else
                    store_row<__nv_bfloat16>(dq, offset, columns, sums, half,
                                             parameters.scoring.scale);
                continue;
            }
#pragma unroll
            for (int i = 0; i < 16; i++) {
                const int column = i / 2 * 8 + 2 * (lane % 4) + i % 2;
                if (column >= columns) break;
                const int64_t at = offset + column * dq.column_stride;
                const float old = backward.add_dq ? load_element<float>(dq.data, dq.dtype, at) : 0;
                store_element(
                    dq.data, dq.dtype, at,
                    fmaf(sums[i / 2 * 4 + 2 * half + i % 2], parameters.scoring.scale, old));
            }
        }
    }
}

// Brings the gradients that the main loop left in the workspace to their places.
extern "C" __global__ void __launch_bounds__(helper_threads, 4)
    attention_finish(const __grid_constant__ ef_attention_finish finish) {
    griddepcontrol_launch_and_wait();
    const uint32_t *const firsts = finish.first_blocks;
    if (blockIdx.x < firsts[0])
        return finish_dq(finish.parameters, find_tile(finish.parameters, firsts[0]));
    const int which = (blockIdx.x >= firsts[1]) + (blockIdx.x >= firsts[2]);
    copy_block(finish.copies[which], blockIdx.x - firsts[which]);
}
