// The small kernels before and after the two of attention.
#include "cuda/kernels/hopper_attention_backward.cuh"
#include "cuda/kernels/pointwise.cuh"

constexpr int helper_threads = EF_ATTENTION_HELPER_THREADS;

// Unlike a memset, this lets the next kernel start meanwhile.
extern "C" __global__ void attention_reset(uint32_t *counter) {
    join_stream_order();
    *counter = 0;
}

// A thread for each 8 columns of a row. An absent source is all zeros.
extern "C" __global__ void __launch_bounds__(helper_threads)
    attention_copy(const __grid_constant__ ef_attention_copy copy) {
    join_stream_order();
    const uint64_t pieces = (copy.shape.columns + 7) / 8;
    const uint64_t index = uint64_t(blockIdx.x) * helper_threads + threadIdx.x;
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
    if (copy.source.dtype) load_fragment(entry_of(copy.source, batch), place, values);
    if (copy.add) {
        load_fragment(entry_of(copy.target, batch), place, old);
        update(values, old, [](float a, float b) { return a + b; });
    }
    store_fragment(entry_of(copy.target, batch), place, values);
}

// Merges the parts of the forward, in order. A warp for each row. With so few rows the time is all
// latency, so unlike ef_merge_attention this has no branch between the loads of different parts.
extern "C" __global__ void __launch_bounds__(helper_threads)
    attention_merge(const __grid_constant__ ef_attention_parameters parameters) {
    join_stream_order();
    const ef_attention_problem &problem = parameters.problem;
    const int lane = threadIdx.x % 32, parts = parameters.schedule.parts;
    const uint64_t index = (uint64_t(blockIdx.x) * helper_threads + threadIdx.x) / 32;
    const unsigned matrix = index / problem.queries, batch = matrix / unsigned(problem.heads);
    if (batch >= problem.batch) return;
    const int head = matrix - batch * problem.heads, row = index - matrix * problem.queries;
    const auto row_of = [&](const ef_heads &tensor, int part) {
        return tensor.data + 4 * offset_in(tensor, part * problem.batch + batch, head, row);
    };
    const auto statistic_of = [&](int part) {
        return *reinterpret_cast<const Statistic *>(row_of(parameters.forward.statistics, part));
    };

    Statistic whole;
    for (int part = lane; part < parts; part += 32) whole = merge(whole, statistic_of(part));
    whole = merge_lanes<32>(whole);
    if (lane == 0) write_lse_of(problem, batch, head, row, whole);
    for (int column = 4 * lane; column < problem.value_depth; column += 128) {
        Fragment<float, 1, 4> y = {};
#pragma unroll 8
        for (int part = 0; part < parts; part++) {
            const float weight =
                rebase(statistic_of(part).maximum, whole.maximum) * normalizer(whole);
            const Packed<float, 4> sums = *reinterpret_cast<const Packed<float, 4> *>(
                row_of(parameters.forward.y, part) + 4 * column);
#pragma unroll
            for (int i = 0; i < 4; i++) y.at[0][i] = fmaf(weight, sums.at[i], y.at[0][i]);
        }
        store_fragment(entry_of(problem.y, batch),
                       {head, row, column, 0, 1, int(problem.value_depth) - column}, y);
    }
}

// ---- The backward's: a block for each slot of queries

struct QueryTile {
    int batch, head, first, rows; // `first` is a row of the tensors; `rows` may exceed the tile's
};

__device__ __forceinline__ QueryTile find_tile(const ef_attention_parameters &parameters) {
    const ef_attention_problem &problem = parameters.problem;
    const unsigned slots = parameters.backward.query_slots, matrix = blockIdx.x / slots;
    const unsigned heads = problem.heads;
    const Slot slot = find_slot(problem, problem.query_starts, int(problem.queries),
                                parameters.backward.step_queries, 0, blockIdx.x % slots);
    return {int(matrix / heads), int(matrix % heads), slot.start + slot.first,
            slot.length - slot.first};
}

template <int Queries>
__device__ __forceinline__ void write_terms(const ef_attention_parameters &parameters,
                                            const QueryTile &tile) {
    const ef_attention_problem &problem = parameters.problem;
    RowTerms<Queries> &terms =
        reinterpret_cast<RowTerms<Queries> *>(parameters.backward.row_terms)[blockIdx.x];
    const auto read = [&](const ef_heads &vector, int row, float otherwise) {
        return vector.dtype && row < min(tile.rows, Queries)
                   ? reinterpret_cast<const float *>(
                         vector.data)[offset_in(vector, tile.batch, tile.head, tile.first + row)]
                   : otherwise;
    };

    // Eight lanes sum y dy for each two rows.
#pragma unroll 1
    for (int row = threadIdx.x / 8; row < Queries; row += helper_threads / 4) {
        constexpr int apart = helper_threads / 8;
        float sums[2] = {};
#pragma unroll 1
        for (int column = threadIdx.x % 8 * 8; column < problem.value_depth; column += 64) {
            const Place place = {tile.head,
                                 tile.first + row,
                                 column,
                                 apart,
                                 (tile.rows - row + apart - 1) / apart,
                                 int(problem.value_depth) - column};
            Fragment<float, 2, 8> y, dy;
            load_fragment(entry_of(problem.y, tile.batch), place, y);
            load_fragment(entry_of(parameters.backward.dy, tile.batch), place, dy);
#pragma unroll
            for (int i = 0; i < 16; i++) sums[i / 8] += y.at[i / 8][i % 8] * dy.at[i / 8][i % 8];
        }
#pragma unroll
        for (int i = 0; i < 2; i++) {
            for (int distance = 1; distance < 8; distance *= 2)
                sums[i] += __shfl_xor_sync(~0u, sums[i], distance);
            const int own = row + i * apart;
            if (threadIdx.x % 8 == 0)
                terms.delta[own] = read(problem.lse, own, -INFINITY) == -INFINITY
                                       ? 0
                                       : sums[i] - read(parameters.backward.dlse, own, 0);
        }
    }

    const int row = threadIdx.x;
    const float lse = read(problem.lse, row, -INFINITY);
    const float remainder = read(problem.lse_remainder, row, 0);
    const bool empty = lse == -INFINITY;
    const bool subtracts = __syncthreads_or(!empty && fabsf(lse * log2_e) > largest_folded_offset);
    if (row == 0) terms.subtracts_lse = subtracts;
    if (row >= Queries) return;
    terms.lse[row] = empty ? 0 : lse;
    terms.offset[row] = empty ? INFINITY : (subtracts ? remainder : lse + remainder) * log2_e;
}

// Writes the row terms, and clears what the jobs count and sum in.
extern "C" __global__ void __launch_bounds__(helper_threads, 4)
    attention_prepare(const __grid_constant__ ef_attention_parameters parameters) {
    join_stream_order();
    const ef_attention_backward_parameters &backward = parameters.backward;
    const int parts = parameters.schedule.parts;
    if (blockIdx.x == 0 && threadIdx.x == 0) *parameters.schedule.counter = 0;
    if (backward.dq_turns && threadIdx.x < parts * job_warps)
        backward.dq_turns[int64_t(blockIdx.x) * parts * job_warps + threadIdx.x] = 0;

    const QueryTile tile = find_tile(parameters);
    if (tile.rows <= 0) return;
    if (backward.dq_sums)
        for (int i = threadIdx.x; i < parts * EF_ATTENTION_DQ_FLOATS / 4; i += helper_threads)
            dq_share(parameters, blockIdx.x, 0, 0, 0)[i] = {};
    if (backward.step_queries == 64)
        write_terms<64>(parameters, tile);
    else
        write_terms<128>(parameters, tile);
}

// From the sums to dq. Each thread takes what its namesake in the backward added.
extern "C" __global__ void __launch_bounds__(helper_threads)
    attention_finish_dq(const __grid_constant__ ef_attention_parameters parameters) {
    static_assert(helper_threads == 32 * job_warps);
    join_stream_order();
    const ef_attention_backward_parameters &backward = parameters.backward;
    const ef_heads &dq = backward.dq;
    const QueryTile tile = find_tile(parameters);
    if (tile.rows <= 0) return;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const bool splits_queries = backward.step_queries == 128;
#pragma unroll 1
    for (int part = 0; part < parameters.schedule.parts; part++) {
        const int first = splits_queries ? 0 : 128 * part + warp / 4 * 64;
        const float4 *const share = dq_share(parameters, blockIdx.x, part, warp, lane);
        float sums[32];
#pragma unroll
        for (int i = 0; i < 8; i++) reinterpret_cast<float4 *>(sums)[i] = __ldcs(share + 32 * i);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int row = 16 * (splits_queries ? warp : warp % 4) + lane / 4 + 8 * half;
            const int columns = row < tile.rows ? int(parameters.problem.depth) - first : 0;
            const int64_t offset = offset_in(dq, tile.batch, tile.head, tile.first + row, first);
            if (backward.dq_is_aligned) {
                if (dq.dtype == EF_F16)
                    store_row<__half>(dq, offset, columns, sums, half, parameters.scale);
                else
                    store_row<__nv_bfloat16>(dq, offset, columns, sums, half, parameters.scale);
                continue;
            }
#pragma unroll
            for (int i = 0; i < 16; i++) {
                const int column = i / 2 * 8 + 2 * (lane % 4) + i % 2;
                if (column >= columns) break;
                const int64_t at = offset + column * dq.column_stride;
                const float old = backward.add_dq ? load_element<float>(dq.data, dq.dtype, at) : 0;
                store_element(dq.data, dq.dtype, at,
                              fmaf(sums[i / 2 * 4 + 2 * half + i % 2], parameters.scale, old));
            }
        }
    }
}
