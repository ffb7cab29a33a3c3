// The backward's work tiles: where they lie, the steps that they take, and the order in which they
// add to the sums that they share.
#ifndef EF_CUDA_ATTENTION_BACKWARD_SCHEDULER_CUH
#define EF_CUDA_ATTENTION_BACKWARD_SCHEDULER_CUH

#include "cuda/attention/backward_workspace.cuh"
#include "cuda/attention/scheduler.cuh"
#include "cuda/ptx/sm80.cuh"

// A work tile owns TileKeys keys. Its steps take StepQueries queries each, from the workspace's
// tiles of TileQueries, and it takes one part of the queries that see its keys. Returns false if it
// has no keys.
template <int TileKeys, int StepQueries, int TileQueries>
__device__ __forceinline__ bool plan_key_tile(const ef_attention_parameters &parameters,
                                              const WorkCoord &coord, WorkTile &work) {
    const ef_attention_problem &problem = parameters.problem;
    const auto find = [&](int index) {
        return find_sequence_tile(problem, problem.key_starts, int(problem.keys), TileKeys,
                                  coord.batch, index);
    };
    const int heads = parameters.backward.block_heads;
    const unsigned parts = parameters.backward.query_parts, part = coord.split % parts;
    work.head_block = coord.head_block * parts + part;
    work.head = coord.head_block * heads;
    work.head_end = work.head + heads;
    work.key_head = unsigned(work.head) / parameters.gqa_group;
    work.split = coord.split / parts;
    const SequenceTile tile = find(coord.rank);
    if (tile.first >= tile.length) return false;
    // Decreasing starts can cost a sequence its first tiles, whose turns would never come.
    if (parameters.backward.dq_turns &&
        find(coord.rank - tile.first / TileKeys).sequence != tile.sequence)
        return false;

    const ef_sequence sequence = enter_sequence(problem, tile, work);
    work.key_room = tile.length;
    work.key_tile = coord.rank;
    work.query_tile = work.batch * int(problem.heads) * parameters.backward.query_tiles;
    if (problem.query_starts.dtype)
        work.query_tile += first_tile_of(tile.sequence, work.query_start, TileQueries);
    const int end = min(tile.first + TileKeys, work.keys);
    const ef_range queries = ef_seeing_queries(&problem, &sequence, tile.first, end);
    const int last = (int(queries.end) - 1) / StepQueries;
    const unsigned seeing = tile.first < end && queries.first < queries.end
                                ? last + 1 - int(queries.first) / StepQueries
                                : 0;
    const int skipped = seeing * part / parts;
    work.first = (last - skipped) * StepQueries;
    work.steps = (seeing * (part + 1) / parts - skipped) * heads;
    return true;
}

// Steps go through the heads, and then back to the previous queries. So the work tiles of a
// sequence start on the same queries and keep pace, which suits both L2 and an ordered dq.
//
// It copies what it needs of the work tile: a load from shared memory would queue behind
// the MMAs' reads and the additions to dq, and hold up the warp.
template <int StepQueries, int TileQueries> struct QueryStep {
    int head, query;
    int first_head, head_end, query_tile, queries;

    __device__ __forceinline__ explicit QueryStep(const WorkTile &work)
        : head(work.head), query(work.first), first_head(head), head_end(work.head_end),
          query_tile(work.query_tile), queries(work.queries) {}

    __device__ __forceinline__ void advance() {
        if (++head == head_end) head = first_head, query -= StepQueries;
    }
    __device__ __forceinline__ unsigned tile(const ef_attention_parameters &parameters) const {
        return query_tile + head * parameters.backward.query_tiles + unsigned(query) / TileQueries;
    }
};

// Sums are deterministic if warps add to them in a fixed order. A warp only ever waits for work
// tiles that were handed out before its own.
__device__ __forceinline__ void wait_for_turn(const uint32_t *finished, uint32_t turn) {
    spin_until([=] { return ld_acquire(finished) >= turn; });
}

__device__ __forceinline__ void pass_turn(uint32_t *finished) {
    __syncwarp();
    if (elect_sync()) red_release_increment(finished);
}

// How many tiles of keys go before the work tile's at the step that starts with `query`.
template <int TileKeys>
__device__ __forceinline__ uint32_t dq_turn(const WorkTile &work, int query) {
    return work.own / TileKeys - max(query + work.lowest, 0) / TileKeys;
}

// The turn of the last tile of keys that comes to that step.
template <int TileKeys, int StepQueries>
__device__ __forceinline__ uint32_t last_dq_turn(const WorkTile &work, int query) {
    const int last_key = min(min(query + StepQueries, work.queries) + work.highest, work.keys) - 1;
    return last_key / TileKeys - max(query + work.lowest, 0) / TileKeys;
}

// The counter of the work tile's keys in dbias, and how many warps go before it there.
__device__ __forceinline__ uint32_t *dbias_turn(const ef_attention_parameters &parameters,
                                                const WorkTile &work, uint32_t &turn) {
    const ef_heads &dbias = parameters.backward.dbias;
    const int head_blocks = parameters.schedule.head_blocks;
    const int batch = dbias.batch_stride ? work.batch : 0;
    const int head = dbias.head_stride ? work.head_block : 0;
    turn = ((work.batch - batch) * (dbias.head_stride ? 1 : head_blocks) + work.head_block - head) *
           consumer_warps;
    return parameters.backward.dbias_turns +
           (batch * head_blocks + head) * parameters.schedule.tiles + work.key_tile;
}

#endif
