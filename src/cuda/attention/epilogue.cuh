// How attention's results leave the registers.
#ifndef EF_CUDA_ATTENTION_EPILOGUE_CUH
#define EF_CUDA_ATTENTION_EPILOGUE_CUH

#include "cuda/attention/online_softmax.cuh"
#include "cuda/attention/score_tile.cuh"

// Afterwards lane l of each four holds what was word l of all four.
__device__ __forceinline__ void transpose_among_four(uint32_t (&words)[4], int lane) {
#pragma unroll
    for (int bit = 1; bit <= 2; bit *= 2)
#pragma unroll
        for (int pair = 0; pair < 2; pair++) {
            uint32_t &low = words[pair * (3 - bit)], &high = words[pair * (3 - bit) + bit];
            const uint32_t other = shuffle_xor(lane & bit ? low : high, bit);
            low = lane & bit ? other : low;
            high = lane & bit ? high : other;
        }
}

// Stores factor times the thread's upper (0) or lower (1) row at `offset`, if `columns` is
// positive. The target has aligned rows of Element or f32, with room for whole pieces of 8 columns.
template <typename Element, int Count>
__device__ __forceinline__ void store_row(const ef_heads &target, int64_t offset, int columns,
                                          const float (&d)[Count], int half, float factor) {
    const int lane = fresh_lane() % 4;
    const float *const values = d + 2 * half;
    if (sizeof(Element) == 4 || target.dtype == EF_F32) {
        float2 *const row = reinterpret_cast<float2 *>(target.data + 4 * offset) + lane;
#pragma unroll
        for (int i = 0; i < Count; i += 4)
            if (2 * i < columns) row[i] = {factor * values[i], factor * values[i + 1]};
        return;
    }
    uint4 *const row = reinterpret_cast<uint4 *>(target.data + 2 * offset) + lane;
    if (Count % 16) columns = min(columns, 2 * Count);
#pragma unroll
    for (int i = 0; i < Count; i += 16) {
        uint32_t words[4] = {};
#pragma unroll
        for (int j = 0; j < 4 && i + 4 * j < Count; j++)
            words[j] = pack<Element>(factor * values[i + 4 * j], factor * values[i + 4 * j + 1]);
        transpose_among_four(words, lane);
        if (2 * i + 8 * lane < columns) row[i / 4] = {words[0], words[1], words[2], words[3]};
    }
}

// Stores the dk or dv of the 16 keys from `top` on, from column `first` on. Keys that are not in
// use get zeros.
template <typename Element, int Count>
__device__ __forceinline__ void store_keys(const ef_heads &target, int head_dim,
                                           const WorkTile &work, int top, int first,
                                           float (&sums)[Count], float factor) {
    const int used = work.keys;
    if (!target.dtype) return;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int key = work.own + top + fresh_lane() / 4 + 8 * half;
        if (__any_sync(~0u, key >= used)) {
#pragma unroll
            for (int i = 0; i < Count; i++)
                if (i / 2 % 2 == half && key >= used) sums[i] = 0;
        }
        store_row<Element>(
            target, offset_in(target, work.batch, work.head_block, work.key_start + key, first),
            key < work.key_room ? head_dim - first : 0, sums, half, factor);
    }
}

__device__ __forceinline__ void write_lse_of(const ef_attention_problem &problem, int batch,
                                             int head, int row, Statistic whole) {
    write_lse({entry_of(problem.lse, batch), entry_of(problem.lse_remainder, batch)}, head, row,
              whole);
}

// Where a row of the result goes, and with what factor.
struct Ending {
    int64_t offset;
    int columns;
    float factor;
};

// Adds the sink, and writes the lse or, under split-KV, the statistic for the merge. Of the four
// lanes that have two rows, the even ones do that for the upper row and the odd ones for the lower.
template <typename Place>
__device__ __forceinline__ Ending end_row(const ef_attention_problem &problem,
                                          const ef_score_parameters &scoring, const ef_heads &y,
                                          const ef_heads &statistics, const Place &place,
                                          const Statistic (&rows)[2]) {
    const bool half = place.lane % 2;
    const ef_heads &sinks = problem.sinks;
    const WorkTile &work = place.work;
    const int x = place.row(half), batch = work.split * int(problem.batch) + work.batch;
    const int head = place.head_at(x), query = work.query_start + place.query_at(x);
    const bool exists = place.has_query(x), writes = exists && place.lane % 4 < 2;
    Ending ending = {offset_in(y, batch, head, query), exists ? int(problem.value_head_dim) : 0,
                     scoring.dropout_scale};

    Statistic row = {half ? rows[1].maximum : rows[0].maximum, half ? rows[1].sum : rows[0].sum};
    row.sum += shuffle_xor(half ? rows[0].sum : rows[1].sum, 1);
    row.sum += shuffle_xor(row.sum, 2);
    if (sinks.dtype && exists && work.split == 0 && !is_padding(problem, work.sequence))
        ending.factor *= add_sink(sinks, head, row);
    if (!statistics.dtype) {
        ending.factor *= normalizer(row);
        if (writes) write_lse_of(problem, batch, head, query, row);
    } else if (writes) {
        *reinterpret_cast<Statistic *>(statistics.data +
                                       4 * offset_in(statistics, batch, head, query)) = row;
    }
    return ending;
}

// Stores the thread's two rows of y from column `first` on.
template <typename Element, int Count>
__device__ __forceinline__ void store_rows(const ef_heads &y, const Ending &ending, int first,
                                           const float (&sums)[Count]) {
#pragma unroll
    for (int half = 0; half < 2; half++)
        store_row<Element>(y, __shfl_sync(~0u, ending.offset, half, 2) + first,
                           __shfl_sync(~0u, ending.columns, half, 2) - first, sums, half,
                           __shfl_sync(~0u, ending.factor, half, 2));
}

#endif
