#include "cuda/attention/sm90/heuristics.h"

#include "cuda/runtime/context.h"

static int64_t processors(const ef_call *call) { return ef_cuda_device_of(call)->multiprocessors; }

static ef_attention_forward_parameters shape_tile(const ef_attention_problem *problem,
                                                  int most_warpgroups) {
    /* A step of three warpgroups takes about a third longer than one of two. */
    const int64_t longest = problem->max_queries;
    if (most_warpgroups == 3 && 4 * ef_divide_up(longest, 192) <= 3 * ef_divide_up(longest, 128))
        return (ef_attention_forward_parameters){
            .warpgroups = 3, .packing = {.queries = 192, .heads = 1, .query_shift = 8}};
    return ef_pack_queries(problem, most_warpgroups == 1 ? 64 : 128);
}

/* Small blocks hide each other's prologues and epilogues, but load the keys for fewer queries.
 * `tile` is what the other kernel would take. */
static bool prefers_small(const ef_call *call, const ef_attention_problem *problem, int padded_dim,
                          const ef_attention_forward_parameters *tile) {
    const int64_t work_tiles = ef_count_work_tiles(problem, tile);
    if (padded_dim > 128) return false;
    /* One warpgroup alone would leave its multiprocessor idle between work tiles. */
    if (tile->warpgroups == 1) return work_tiles > processors(call) * (padded_dim == 64 ? 1 : 4);
    const int64_t keys = ef_longest_stream(problem, tile->packing.queries, problem->max_keys);
    if (padded_dim != 64) return false;
    if (work_tiles < processors(call)) return keys <= 2048;
    if (ef_is_uneven(problem)) return keys <= 1024;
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
            ef_longest_stream(problem, tile.packing.queries, problem->max_keys),
            most == 1 ? EF_ATTENTION_SMALL_STEP_KEYS : EF_ATTENTION_STEP_KEYS(64, false));
        const int64_t waves = ef_divide_up(ef_count_work_tiles(problem, &tile), processors(call));
        const int64_t cost = ef_times(waves * key_costs[tile.warpgroups], keys);
        if (cost < best_cost) best = most, best_cost = cost;
    }
    return best;
}

ef_attention_forward_plan ef_plan_attention_forward(const ef_call *call,
                                                    const ef_attention_problem *problem,
                                                    int padded_dim, ef_attention_form form) {
    const bool full = form == EF_FULL_FORM;
    const int warpgroups = EF_ATTENTION_WARPGROUPS(padded_dim, full);
    const ef_attention_forward_parameters tile = shape_tile(problem, warpgroups);
    int used = warpgroups;
    if (form == EF_PLAIN_FORM && prefers_small(call, problem, padded_dim, &tile)) used = 1;
    if (form == EF_DROPOUT_FORM && EF_ATTENTION_DROPOUT_IS_SMALL(padded_dim)) used = 1;
    if (used == 3 && !ef_is_uneven(problem) && problem->max_queries > 128 &&
        ef_count_work_tiles(problem, &tile) >= processors(call))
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
    /* Two small steps cost as much as one of the others. */
    plan.schedule = ef_schedule_attention_forward(call, problem, &plan.tile,
                                                  plan.step_keys << small, plan.blocks);

    /* Resetting a counter takes a launch. Two causal waves in snake order are even without one. */
    if (ef_has_lengths(problem))
        plan.needs_counter = plan.schedule.count > plan.blocks;
    else if (problem->causal && plan.schedule.tiles > 1)
        plan.needs_counter = plan.schedule.count > 2 * plan.blocks;
    return plan;
}

bool ef_prefers_to_finish_dq(const ef_call *call, const ef_attention_problem *problem,
                             int padded_dim) {
    /* In these cases the work tiles wait for each other anyway, or not at all. */
    if (call->exec.deterministic || problem->max_keys <= EF_ATTENTION_BACKWARD_KEYS) return true;
    /* Under a causal rule each has the last turn only at its own diagonal. But GQA groups with few
     * tiles of keys are split, so their work tiles start together, and a pass follows anyway. */
    const int64_t key_tiles = problem->batch * problem->key_heads *
                              ef_divide_up(problem->keys, EF_ATTENTION_BACKWARD_KEYS);
    if (problem->causal && 2 * problem->max_queries > problem->max_keys &&
        (ef_group_size(problem) == 1 || key_tiles >= processors(call)))
        return true;
    /* At worst one work tile has all the last turns of a sequence, and ends late. In units of what
     * such a turn costs: its wait for the others, and a multiprocessor's clearing and converting a
     * tile in separate passes. */
    enum { WAIT_COST = 8, PASSES_COST = 7 };
    const int64_t rows = EF_ATTENTION_TILE_QUERIES(padded_dim);
    const int64_t turns = ef_group_size(problem) * ef_divide_up(problem->max_queries, rows);
    const int64_t tiles = problem->batch * problem->heads * ef_divide_up(problem->queries, rows);
    return PASSES_COST * tiles > (turns + WAIT_COST) * processors(call);
}
