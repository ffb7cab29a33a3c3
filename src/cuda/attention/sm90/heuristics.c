#include "cuda/attention/sm90/heuristics.h"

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

static ef_attention_forward_parameters shape_tile(const ef_attention_problem *problem,
                                                  int most_warpgroups) {
    /* A step of three warpgroups takes about a third longer than one of two. */
    const int64_t longest = problem->max_queries;
    if (most_warpgroups == 3 && 4 * ef_divide_up(longest, 192) <= 3 * ef_divide_up(longest, 128))
        return (ef_attention_forward_parameters){
            .warpgroups = 3, .packing = {.queries = 192, .heads = 1, .query_shift = 8}};

    /* Few queries leave room for other heads of their GQA group, which then load the keys once. */
    const int64_t group = ef_group_size(problem), most_rows = most_warpgroups == 1 ? 64 : 128;
    int shift = problem->dropout_state.dtype ? 4 : 0; /* a draw spans 16 queries */
    while (1 << shift < ef_min(longest, most_rows) || group << (shift + 1) <= 64) shift++;
    const int rows = group << shift > 64 ? (int)most_rows : 64;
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

/* Before split-KV. For a varlen batch, this is an estimate. */
static int64_t count_work_tiles(const ef_attention_problem *problem,
                                const ef_attention_forward_parameters *tile) {
    const int64_t tiles = ef_max(
        problem->batch * ef_divide_up(problem->queries, tile->packing.queries), problem->sequences);
    return problem->key_heads * count_group_tiles(problem, tile) * tiles;
}

/* The most keys that a tile of queries sees, or the other way round. */
static int64_t longest_stream(const ef_attention_problem *problem, int64_t own, int64_t streamed) {
    return problem->window ? ef_min(problem->window + own, streamed) : streamed;
}

/* Whether work tiles differ much in length. */
static bool is_uneven(const ef_attention_problem *problem) {
    const int64_t queries =
        longest_stream(problem, EF_ATTENTION_BACKWARD_KEYS, problem->max_queries);
    return ef_has_lengths(problem) || (problem->causal && 2 * queries > problem->max_keys);
}

/* Small blocks hide each other's prologues and epilogues, but load the keys for fewer queries.
 * `tile` is what the other kernel would take. */
static bool prefers_small(const ef_call *call, const ef_attention_problem *problem, int padded_dim,
                          const ef_attention_forward_parameters *tile) {
    const int64_t work_tiles = count_work_tiles(problem, tile);
    if (padded_dim > 128) return false;
    /* One warpgroup alone would leave its multiprocessor idle between work tiles. */
    if (tile->warpgroups == 1) return work_tiles > processors(call) * (padded_dim == 64 ? 1 : 4);
    const int64_t keys = longest_stream(problem, tile->packing.queries, problem->max_keys);
    if (padded_dim != 64) return false;
    if (work_tiles < processors(call)) return keys <= 2048;
    if (is_uneven(problem)) return keys <= 1024;
    /* The other kernel's longer steps pay if they are full and there are several waves. */
    return keys <= 256 &&
           (keys % EF_ATTENTION_STEP_KEYS(64, false) || work_tiles < 4 * processors(call));
}

/* At head dimension 64, how many warpgroups get through waves of even work tiles soonest. One means
 * the small kernel. */
static int count_warpgroups(const ef_call *call, const ef_attention_problem *problem) {
    static const int64_t key_costs[] = {0, 100, 188, 252}; /* for each key, by warpgroups */
    int best = 3;
    int64_t best_cost = INT64_MAX;
    for (int most = 1; most <= 3; most++) {
        const ef_attention_forward_parameters tile = shape_tile(problem, most);
        const int64_t keys = ef_round_up(
            longest_stream(problem, tile.packing.queries, problem->max_keys),
            most == 1 ? EF_ATTENTION_SMALL_STEP_KEYS : EF_ATTENTION_STEP_KEYS(64, false));
        const int64_t waves = ef_divide_up(count_work_tiles(problem, &tile), processors(call));
        const int64_t cost = ef_times(waves * key_costs[tile.warpgroups], keys);
        if (cost < best_cost) best = most, best_cost = cost;
    }
    return best;
}

/* Split-KV: into how many ranges to split the keys, so that the work tiles fill the device. */
static int64_t count_kv_splits(const ef_call *call, const ef_attention_problem *problem,
                               const ef_attention_forward_plan *plan) {
    /* In steps, or pairs of small ones: the fixed cost of a work tile, and of the merge. */
    enum { TILE_COST = 2, MERGE_COST = 3, MAX_WAVES = 8 };
    /* Many queries would spend more on their partial sums than a split can gain. */
    if (problem->max_queries > 512) return 1;
    const int64_t work_tiles = count_work_tiles(problem, &plan->tile), blocks = plan->blocks;
    const int64_t steps =
        ef_divide_up(longest_stream(problem, plan->tile.packing.queries, problem->max_keys),
                     plan->step_keys << plan->small);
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

ef_attention_forward_plan ef_plan_attention_forward(const ef_call *call,
                                                    const ef_attention_problem *problem,
                                                    int padded_dim, bool full) {
    const int warpgroups = EF_ATTENTION_WARPGROUPS(padded_dim, full);
    const ef_attention_forward_parameters tile = shape_tile(problem, warpgroups);
    int used = !full && prefers_small(call, problem, padded_dim, &tile) ? 1 : warpgroups;
    if (used == 3 && !is_uneven(problem) && problem->max_queries > 128 &&
        count_work_tiles(problem, &tile) >= processors(call))
        used = count_warpgroups(call, problem);
    const bool small = used == 1;
    ef_attention_forward_plan plan = {
        .small = small,
        .warpgroups = small ? 1 : warpgroups,
        .step_keys =
            small ? EF_ATTENTION_SMALL_STEP_KEYS : EF_ATTENTION_STEP_KEYS(padded_dim, full),
        .blocks = processors(call) * (small ? EF_ATTENTION_SMALL_BLOCKS(padded_dim) : 1),
    };
    plan.tile = shape_tile(problem, used);

    const int64_t group_blocks = count_group_tiles(problem, &plan.tile);
    const int64_t key_bytes = 2 * problem->keys * (problem->head_dim + problem->value_head_dim);
    plan.schedule = schedule_work(
        call, problem, problem->key_heads * group_blocks, ef_divide_up(key_bytes, group_blocks),
        ef_count_attention_tiles(problem, problem->queries, plan.tile.packing.queries),
        count_kv_splits(call, problem, &plan));

    /* Resetting a counter takes a launch. Two causal waves in snake order are even without one. */
    if (ef_has_lengths(problem))
        plan.needs_counter = plan.schedule.count > plan.blocks;
    else if (problem->causal && plan.schedule.tiles > 1)
        plan.needs_counter = plan.schedule.count > 2 * plan.blocks;
    return plan;
}

ef_attention_decode_plan
ef_plan_attention_decode(const ef_call *call, const ef_attention_problem *problem, int padded_dim) {
    if (problem->query_starts.dtype || (problem->head_dim | problem->value_head_dim) % 8 ||
        ef_group_size(problem) * problem->queries > EF_ATTENTION_DECODE_ROWS)
        return (ef_attention_decode_plan){0};
    /* In steps: what merging a cluster costs, and a second kernel. */
    enum { CLUSTER_COST = 2, MERGE_COST = 5 };
    const int64_t most_warps = EF_ATTENTION_DECODE_WARPS;
    const int64_t work_tiles = problem->batch * problem->key_heads;
    const int64_t steps = ef_divide_up(longest_stream(problem, problem->queries, problem->max_keys),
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

/* Into how many head blocks to split each GQA group, so that the work tiles fill the device and the
 * longest does not end long after the others. */
static int64_t count_head_blocks(const ef_call *call, const ef_attention_problem *problem,
                                 int padded_dim) {
    /* In steps: the fixed cost of a work tile, and that of one whose results must be summed. */
    enum { TILE_COST = 2, SUMMED_TILE_COST = 4, MAX_HEAD_BLOCKS = 128 };
    const int64_t group = ef_group_size(problem), blocks = processors(call);
    const int64_t key_tiles =
        ef_max(problem->batch * ef_divide_up(problem->keys, EF_ATTENTION_BACKWARD_KEYS),
               problem->sequences);
    const int64_t whole_tiles =
        problem->key_heads * key_tiles * EF_ATTENTION_BACKWARD_SPLITS(padded_dim);
    if (whole_tiles > 8 * blocks) return 1;
    const int64_t queries =
        longest_stream(problem, EF_ATTENTION_BACKWARD_KEYS, problem->max_queries);
    const int64_t steps = ef_divide_up(queries, EF_ATTENTION_STEP_QUERIES(padded_dim));
    const bool uneven = is_uneven(problem);
    const int64_t head_block_bytes = problem->batch * problem->key_heads * problem->keys *
                                     (problem->head_dim + problem->value_head_dim) *
                                     (int64_t)sizeof(float);
    const int64_t most =
        ef_min(ef_min(group, MAX_HEAD_BLOCKS), call->block_bytes / head_block_bytes);

    int64_t best = 1, best_cost = INT64_MAX;
    for (int64_t head_blocks = 1; head_blocks <= most; head_blocks++) {
        if (group % head_blocks) continue;
        const int64_t work_tiles = whole_tiles * head_blocks,
                      overhead = head_blocks == 1 ? TILE_COST : SUMMED_TILE_COST;
        const int64_t longest = group / head_blocks * steps + overhead;
        /* Uneven tiles have half the steps on average, and half of one is left to run at the
         * end. */
        const int64_t cost =
            uneven ? ef_max(longest, (work_tiles * (longest + overhead) / blocks + longest / 2) / 2)
                   : ef_divide_up(work_tiles, blocks) * longest;
        if (cost < best_cost) best = head_blocks, best_cost = cost;
    }
    return best;
}

ef_attention_schedule ef_plan_attention_backward(const ef_call *call,
                                                 const ef_attention_problem *problem,
                                                 int padded_dim) {
    const int64_t head_blocks = problem->key_heads * count_head_blocks(call, problem, padded_dim);
    const int64_t query_bytes =
        2 * (problem->head_dim + problem->value_head_dim) + 4 * problem->head_dim;
    return schedule_work(
        call, problem, head_blocks, problem->heads / head_blocks * problem->queries * query_bytes,
        ef_count_attention_tiles(problem, problem->keys, EF_ATTENTION_BACKWARD_KEYS),
        EF_ATTENTION_BACKWARD_SPLITS(padded_dim));
}
