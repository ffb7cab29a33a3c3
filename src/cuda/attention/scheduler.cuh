// Attention's persistent tile scheduler: which work tile a block takes next, and where that lies.
#ifndef EF_CUDA_ATTENTION_SCHEDULER_CUH
#define EF_CUDA_ATTENTION_SCHEDULER_CUH

#include "cuda/attention/parameters.h"
#include "cuda/attention/tiles.cuh"

// ---- Tiles of a varlen batch

// Tiles have `rows` queries or keys. In a varlen batch, those of sequence n are numbered from
// starts[n] / rows + n + 1 on, where `starts` is cu_seqlens. That leaves some numbers without a
// tile, but needs no prefix sum. The padding before the first sequence and after the last counts as
// sequences -1 and `sequences`.
__device__ __forceinline__ int first_tile_of(int sequence, int start, int rows) {
    return start / rows + sequence + 1;
}

struct SequenceTile {
    int sequence;
    int start, length; // the sequence's rows in the tensor
    int first;         // the tile's first row in the sequence; it is empty from `length` on
};

__device__ __forceinline__ SequenceTile find_sequence_tile(const ef_attention_problem &problem,
                                                           const ef_integers &starts, int extent,
                                                           int rows, int batch, int index) {
    if (!starts.dtype) return {batch, 0, extent, index * rows};
    int low = -1, start = 0, high = int(problem.sequences) + 1, end = extent;
    while (high - low > 1) {
        const int middle = (low + high) / 2;
        const int place = int(ef_confine(ef_integer_at(starts, middle), 0, extent));
        if (first_tile_of(middle, place, rows) <= index)
            low = middle, start = place;
        else
            high = middle, end = place;
    }
    return {low, start, end - start, (index - first_tile_of(low, start, rows)) * rows};
}

// ---- Work tiles

// The block's work tile after `index`. Without a counter, every other wave goes backwards, which
// evens out the lengths under a causal mask.
__device__ __forceinline__ unsigned next_work_index(const ef_attention_schedule &schedule,
                                                    unsigned index) {
    if (!schedule.counter) return 2 * (index / gridDim.x + 1) * gridDim.x - 1 - index;
    return atomicAdd(schedule.counter, 1) + (schedule.waits ? 0 : gridDim.x);
}

__device__ __forceinline__ unsigned first_work_index(const ef_attention_schedule &schedule) {
    return schedule.waits ? next_work_index(schedule, 0) : blockIdx.x;
}

struct WorkCoord {
    int batch, head_block, rank, split; // rank: of the tile, in the order in which they start
};

__device__ __forceinline__ WorkCoord work_coord(const ef_attention_problem &problem,
                                                const ef_attention_schedule &schedule,
                                                unsigned index) {
    const unsigned splits = schedule.splits, whole = index / splits;
    const unsigned section_start =
        min(whole / (schedule.section * schedule.tiles) * schedule.section, schedule.last_section);
    const unsigned size = section_start < schedule.last_section
                              ? schedule.section
                              : schedule.batch_heads - section_start;
    const unsigned in_section = whole - section_start * schedule.tiles;
    const unsigned batch_head = section_start + in_section % size;
    const unsigned inner = schedule.batch_first ? problem.batch : schedule.head_blocks;
    const int fast = batch_head % inner, slow = batch_head / inner;
    return {schedule.batch_first ? fast : slow, schedule.batch_first ? slow : fast,
            int(in_section / size), int(index % splits)};
}

// A work tile owns a tile of queries and streams keys past them, or the other way round. Positions
// count from the start of the sequence.
struct WorkTile {
    int sequence, batch, key_head, head, head_end, split;
    int query_start, key_start; // of the sequence, in the tensors
    int queries, keys, key_room;
    int lowest, highest;      // query i sees key j only if lowest <= j - i <= highest
    int own;                  // the first position of its own tile
    int head_block;           // this, which counts parts too, and the next two are the backward's
    int key_tile, query_tile; // of its own tile, and of the sequence's first
    int first, steps;         // of the stream; negative steps end the block

    __device__ __forceinline__ TileCoord queries_from(int query_head, int query) const {
        return {batch, query_head, query_start + query};
    }
    __device__ __forceinline__ TileCoord keys_from(int key) const {
        return {batch, key_head, key_start + key};
    }
};

__device__ __forceinline__ bool is_padding(const ef_attention_problem &problem, int sequence) {
    return sequence < 0 || sequence >= problem.sequences;
}

// Fills in what the work tile knows of its sequence. The padding has nothing to attend to.
__device__ __forceinline__ ef_sequence enter_sequence(const ef_attention_problem &problem,
                                                      const SequenceTile &tile, WorkTile &work) {
    constexpr int far = EF_ATTENTION_MAX_LENGTH;
    ef_sequence sequence = {0, tile.start, tile.start, 0, 0, 0, 0};
    if (!is_padding(problem, tile.sequence)) sequence = ef_sequence_at(&problem, tile.sequence);
    work.sequence = tile.sequence;
    work.batch = int(sequence.batch);
    work.query_start = int(sequence.first_query);
    work.key_start = int(sequence.first_key);
    work.queries = int(sequence.queries);
    work.keys = int(sequence.keys);
    work.highest = problem.causal ? int(ef_confine(sequence.diagonal, -far, far)) : far;
    work.lowest =
        problem.window ? int(ef_confine(sequence.diagonal - problem.window + 1, -far, far)) : -far;
    work.own = tile.first;
    return sequence;
}

// The forward's work tile, whose steps take StepKeys keys each. Returns false if it has no queries.
template <int StepKeys>
__device__ __forceinline__ bool
plan_query_tile(const ef_attention_problem &problem, const ef_attention_schedule &schedule,
                const ef_query_packing &packing, const int32_t &gqa_group, const WorkCoord &coord,
                WorkTile &work) {
    const int queries = packing.queries, heads = packing.heads;
    SequenceTile tile = find_sequence_tile(problem, problem.query_starts, int(problem.queries),
                                           queries, coord.batch, schedule.tiles - 1 - coord.rank);
    if (tile.first >= tile.length) return false;
    // Tiles of 192 queries end with the sequence: under a causal mask, idle rows cost least in the
    // first tile. That one then starts before query 0.
    if (queries == 192) tile.first -= (191 - (tile.length - 1) % 192) / 64 * 64;

    const unsigned group_blocks = (gqa_group + heads - 1) / heads;
    const int key_head = coord.head_block / group_blocks;
    const int head = key_head * gqa_group + coord.head_block % group_blocks * heads;
    work.key_head = key_head;
    work.head = head;
    work.head_end = (key_head + 1) * gqa_group;
    work.split = coord.split;

    const ef_sequence sequence = enter_sequence(problem, tile, work);
    work.queries = tile.length;
    const int end = min(tile.first + queries, tile.length);
    const ef_range keys = ef_visible_keys(&problem, &sequence, tile.first, end);
    const int first_step = int(keys.first) / StepKeys;
    const int end_step = keys.first < keys.end ? (int(keys.end) - 1) / StepKeys + 1 : 0;
    const int split_steps = (max(end_step - first_step, 0) + schedule.splits - 1) / schedule.splits;
    const int own_step = first_step + coord.split * split_steps;
    const int steps = min(split_steps, end_step - own_step);
    // With nothing to see, a work tile takes one step over no keys, and so writes an empty result.
    if (steps <= 0) work.keys = 0;
    work.first = steps > 0 ? own_step * StepKeys : 0;
    work.steps = max(steps, 1);
    return true;
}

#endif
