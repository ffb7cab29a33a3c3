#include "cuda/attention/heuristics.h"

#include "cuda/runtime/context.h"

static int64_t processors(const ef_call *call) { return ef_cuda_device_of(call)->multiprocessors; }

int64_t ef_count_attention_tiles(const ef_attention_problem *problem, int64_t extent,
                                 int64_t rows) {
    return problem->query_starts.dtype ? extent / rows + problem->sequences + 2
                                       : ef_divide_up(extent, rows);
}

static bool is_shared_by_batch(ef_heads tensor) {
    return tensor.dtype && tensor.batch_stride == 0 && tensor.head_stride != 0;
}

/* For batch-heads that each stream `head_block_bytes`. */
static ef_attention_schedule schedule_work(const ef_call *call, const ef_attention_problem *problem,
                                           int64_t head_blocks, int64_t head_block_bytes,
                                           int64_t tiles, int64_t splits) {
    const int64_t batch_heads = problem->batch * head_blocks;
    const int64_t room = ef_cuda_device_of(call)->l2_bytes / 2;
    const int64_t sections = ef_divide_up(batch_heads, ef_max(room / head_block_bytes, 1));
    const int64_t section = ef_divide_up(batch_heads, sections);
    /* Under a causal mask, the last section's longest work tiles take twice the average. It needs
     * two waves, or the device would wait for them. */
    const int64_t last_size =
        problem->causal ? ef_divide_up(2 * processors(call), tiles * splits) : 1;
    return (ef_attention_schedule){
        .head_blocks = (int32_t)head_blocks,
        .batch_heads = (int32_t)batch_heads,
        .section = (int32_t)section,
        .last_section = (int32_t)(ef_max(batch_heads - last_size, 0) / section * section),
        .tiles = (int32_t)tiles,
        .splits = (int32_t)splits,
        .count = (int32_t)(batch_heads * tiles * splits),
        .batch_first = is_shared_by_batch(problem->bias) || is_shared_by_batch(problem->mask),
    };
}

/* ---- The forward ----------------------------------------------------------------------------- */

ef_attention_forward_parameters ef_pack_queries(const ef_attention_problem *problem,
                                                int most_rows) {
    /* Few queries leave room for other heads of their GQA group, which then load the keys once. */
    const int64_t group = ef_group_size(problem);
    int shift = problem->dropout_state.dtype ? 4 : 0; /* a draw spans 16 queries */
    while (1 << shift < ef_min(problem->max_queries, most_rows) || group << (shift + 1) <= 64)
        shift++;
    const int rows = group << shift > 64 ? most_rows : 64;
    return (ef_attention_forward_parameters){.warpgroups = rows / 64,
                                             .packing = {.queries = 1 << shift,
                                                         .heads = (int32_t)ef_max(rows >> shift, 1),
                                                         .query_shift = shift}};
}

/* How many tiles the heads of a group take. */
static int64_t count_group_tiles(const ef_attention_problem *problem,
                                 const ef_attention_forward_parameters *tile) {
    return ef_divide_up(ef_group_size(problem), tile->packing.heads);
}

int64_t ef_count_work_tiles(const ef_attention_problem *problem,
                            const ef_attention_forward_parameters *tile) {
    const int64_t tiles = ef_max(
        problem->batch * ef_divide_up(problem->queries, tile->packing.queries), problem->sequences);
    return problem->key_heads * count_group_tiles(problem, tile) * tiles;
}

int64_t ef_longest_stream(const ef_attention_problem *problem, int64_t own, int64_t streamed) {
    return problem->window ? ef_min(problem->window + own, streamed) : streamed;
}

bool ef_is_uneven(const ef_attention_problem *problem) {
    enum { USUAL_TILE = 128 };
    const int64_t queries = ef_longest_stream(problem, USUAL_TILE, problem->max_queries);
    return ef_has_lengths(problem) || (problem->causal && 2 * queries > problem->max_keys);
}

/* Split-KV: into how many ranges to split the keys, so that the work tiles fill the device. */
static int64_t count_kv_splits(const ef_call *call, const ef_attention_problem *problem,
                               const ef_attention_forward_parameters *tile, int step_keys,
                               int64_t blocks) {
    /* In steps: the fixed cost of a work tile, and of the merge. */
    enum { TILE_COST = 2, MERGE_COST = 3, MAX_WAVES = 8 };
    /* Many queries would spend more on their partial sums than a split can gain. */
    if (problem->max_queries > 512) return 1;
    const int64_t work_tiles = ef_count_work_tiles(problem, tile);
    const int64_t steps = ef_divide_up(
        ef_longest_stream(problem, tile->packing.queries, problem->max_keys), step_keys);
    const int64_t split_bytes = problem->batch * problem->heads * problem->queries *
                                problem->value_head_dim * (int64_t)sizeof(float);
    const int64_t most = ef_min(ef_min(steps, blocks), call->block_bytes / split_bytes);
    int64_t best = 1, best_cost = ef_divide_up(work_tiles, blocks) * (steps + TILE_COST);
    for (int64_t waves = 1; waves <= MAX_WAVES; waves++) {
        const int64_t splits = ef_min(waves * blocks / work_tiles, most);
        if (splits < 2) continue;
        const int64_t cost = waves * (ef_divide_up(steps, splits) + TILE_COST) + MERGE_COST;
        if (cost < best_cost) best = splits, best_cost = cost;
    }
    return best;
}

ef_attention_schedule ef_schedule_attention_forward(const ef_call *call,
                                                    const ef_attention_problem *problem,
                                                    const ef_attention_forward_parameters *tile,
                                                    int step_keys, int64_t blocks) {
    const int64_t group_blocks = count_group_tiles(problem, tile);
    const int64_t key_bytes = 2 * problem->keys * (problem->head_dim + problem->value_head_dim);
    return schedule_work(call, problem, problem->key_heads * group_blocks,
                         ef_divide_up(key_bytes, group_blocks),
                         ef_count_attention_tiles(problem, problem->queries, tile->packing.queries),
                         count_kv_splits(call, problem, tile, step_keys, blocks));
}

ef_attention_decode_plan
ef_plan_attention_decode(const ef_call *call, const ef_attention_problem *problem, int padded_dim) {
    if (problem->query_starts.dtype || (problem->head_dim | problem->value_head_dim) % 8 ||
        ef_group_size(problem) * problem->queries > EF_ATTENTION_DECODE_ROWS)
        return (ef_attention_decode_plan){0};
    /* In steps: what merging a cluster costs, and a second kernel. */
    enum { CLUSTER_COST = 2, MERGE_COST = 5 };
    const bool all_fit = EF_ATTENTION_DECODE_BYTES(padded_dim, EF_ATTENTION_DECODE_WARPS) <=
                         ef_block_shared_bytes(ef_cuda_device_of(call));
    const int64_t most_warps = EF_ATTENTION_DECODE_WARPS >> !all_fit;
    const int64_t work_tiles = problem->batch * problem->key_heads;
    const int64_t steps =
        ef_divide_up(ef_longest_stream(problem, problem->queries, problem->max_keys),
                     EF_ATTENTION_DECODE_STEP_KEYS(padded_dim));
    /* So many warps have enough bytes in flight to keep memory busy. */
    const int64_t enough = processors(call) * (padded_dim < 256 ? 8 : 4);
    const int64_t wanted = ef_min(steps, enough / work_tiles);
    /* Smaller blocks spread more evenly, if they all fit at once, and merge less after few steps.
     */
    const bool halves =
        work_tiles > processors(call) && (2 * work_tiles <= enough || steps < 2 * most_warps);
    int64_t warps = ef_min(steps, most_warps >> halves), blocks = 1;
    if (wanted >= 2 * most_warps && steps > (1 + CLUSTER_COST) * most_warps) {
        blocks = ef_min(ef_min(wanted / 4, EF_ATTENTION_DECODE_BLOCKS),
                        ef_cuda_device_of(call)->largest_cluster);
        warps = ef_min(wanted / blocks, most_warps);
    }
    /* The other kernels can split a long cache further. */
    const int64_t rounds = ef_divide_up(steps, warps * blocks), busy = enough * 3 / 4;
    if (rounds * (busy - work_tiles * warps * blocks) > MERGE_COST * busy) warps = 0;
    return (ef_attention_decode_plan){(int32_t)warps, (int32_t)blocks};
}

/* ---- The backward ---------------------------------------------------------------------------- */

/* Among how many work tiles to share the steps of a GQA group over a tile of keys, so that they
 * fill the device and the longest does not end long after the others. */
static int64_t count_shares(const ef_call *call, const ef_attention_problem *problem,
                            const ef_backward_tiling *tiling) {
    /* In steps: the fixed cost of a work tile, and that of one whose results must be summed. */
    enum { TILE_COST = 2, SUMMED_TILE_COST = 4, MAX_SHARES = 128 };
    const int64_t group = ef_group_size(problem), blocks = processors(call);
    const int64_t key_tiles =
        ef_max(problem->batch * ef_divide_up(problem->keys, tiling->keys), problem->sequences);
    const int64_t whole_tiles = problem->key_heads * key_tiles * tiling->splits;
    if (whole_tiles > 8 * blocks) return 1;
    const int64_t queries = ef_longest_stream(problem, tiling->keys, problem->max_queries);
    const int64_t steps = ef_divide_up(queries, tiling->step_queries);
    const bool uneven = ef_is_uneven(problem);
    const int64_t share_bytes = problem->batch * problem->key_heads * problem->keys *
                                (problem->head_dim + problem->value_head_dim) *
                                (int64_t)sizeof(float);
    /* The turns at a bias's gradient go by head block. */
    const int64_t parts = call->exec.deterministic && problem->bias.dtype ? 1 : ef_max(steps, 1);
    const int64_t most = ef_min(ef_min(group * parts, MAX_SHARES), call->block_bytes / share_bytes);

    int64_t best = 1, best_cost = INT64_MAX;
    for (int64_t shares = 1; shares <= most; shares++) {
        if (group % shares && shares % group) continue;
        const int64_t work_tiles = whole_tiles * shares,
                      overhead = shares == 1 ? TILE_COST : SUMMED_TILE_COST;
        const int64_t longest = ef_divide_up(group * steps, shares) + overhead;
        /* Uneven tiles have half the steps on average, and half of one is left to run at the
         * end. */
        const int64_t cost =
            uneven ? ef_max(longest, (work_tiles * (longest + overhead) / blocks + longest / 2) / 2)
                   : ef_divide_up(work_tiles, blocks) * longest;
        /* Once there are sums, shorter work tiles win a tie. */
        if (cost < best_cost || (cost == best_cost && best > 1)) best = shares, best_cost = cost;
    }
    return best;
}

ef_attention_schedule ef_schedule_attention_backward(const ef_call *call,
                                                     const ef_attention_problem *problem,
                                                     const ef_backward_tiling *tiling) {
    const int64_t shares = count_shares(call, problem, tiling);
    const int64_t parts = ef_divide_up(shares, ef_group_size(problem));
    const int64_t head_blocks = problem->key_heads * shares / parts;
    const int64_t query_bytes =
        2 * (problem->head_dim + problem->value_head_dim) + 4 * problem->head_dim;
    /* Packed sequences go through L2 one after another. */
    const int64_t queries = ef_max(problem->max_queries, 1);
    return schedule_work(
        call, problem, head_blocks, problem->heads / head_blocks * queries * query_bytes,
        ef_count_attention_tiles(problem, problem->keys, tiling->keys), tiling->splits * parts);
}
