/* Attention's backward. See tile.h.
 *
 * dq is summed over the keys in their order, and dk and dv over the rows in theirs. With units
 * enough, a worker does a whole one. Otherwise the keys are cut into stages, and tiles of rows pass
 * through those like a pipeline: in round r, stage s has tile r - s. The items of a round share no
 * sum, so nobody waits, no partial results are kept, and the bits are those of one worker. */
#include "cpu/kernels/attention/band.h"
#include "cpu/kernels/epilogue.h"

typedef struct job {
    const ef_attention_gradient *gradient;
    ef_tile_sizes sizes;
    bool in_rounds;
    int64_t key_tiles; /* whose sums are kept; 1 if one tile of rows completes each in turn */
    int64_t stages, round;
    char *sums; /* the units' unit_sums, if the work goes in rounds */
    int64_t unit_bytes;
} job;

/* What outlasts a stage's visit to a tile of rows. dk and dv are transposed, tile after tile of
 * keys, so that their GEMMs take the weights as they lie. */
typedef struct unit_sums {
    ef_floats dq; /* a tile for each stage */
    ef_floats dk, dv;
} unit_sums;

static unit_sums carve_sums(const job *work, ef_arena *arena) {
    const ef_attention_gradient *gradient = work->gradient;
    const ef_attention_problem *problem = &gradient->forward;
    const int64_t keys = work->sizes.keys, tiles = work->key_tiles;
    unit_sums sums;
    sums.dq = ef_carve(arena, gradient->dq.dtype ? work->stages * work->sizes.rows : 0,
                       problem->head_dim);
    sums.dk = ef_carve(arena, gradient->dk.dtype ? tiles * problem->head_dim : 0, keys);
    sums.dv = ef_carve(arena, gradient->dv.dtype ? tiles * problem->value_head_dim : 0, keys);
    return sums;
}

typedef struct scratch {
    ef_band_scratch shared;
    ef_floats k;
    ef_query_tile following; /* the tile of the next visit; it has no rows if that is unknown */
} scratch;

static scratch carve_scratch(const job *work, ef_arena *arena) {
    const ef_attention_problem *problem = &work->gradient->forward;
    scratch room = {0};
    room.shared = ef_carve_band_scratch(problem, work->sizes, arena);
    room.k = ef_carve(arena, work->sizes.keys, problem->head_dim);
    return room;
}

/* ---- One tile of rows against one of keys ---------------------------------------------------- */

/* sums [head_dim, keys] += the transpose of a [rows, head_dim] times b [rows, keys]. */
static void sum_rows(ef_floats sums, int64_t head_dim, int64_t keys, ef_floats a, ef_floats b,
                     int64_t rows, ef_lookahead *ahead) {
    ef_multiply_tiles(&(ef_strip){.rows = head_dim,
                                  .columns = keys,
                                  .k = rows,
                                  .a = a,
                                  .sums = sums,
                                  .a_is_transposed = true,
                                  .b = (const char *)b.data,
                                  .b_dtype = EF_F32,
                                  .b_stride = b.stride * (int64_t)sizeof(float),
                                  .continues = true,
                                  .ahead = ahead},
                      EF_TILE_COLUMNS * sizeof(float));
}

/* `sums` starts at these tiles of rows and of keys. */
static void differentiate(const job *work, scratch *room, const ef_query_tile *tile, ef_range keys,
                          const unit_sums *sums, ef_upcoming *upcoming) {
    const ef_attention_gradient *gradient = work->gradient;
    const int64_t head_dim = gradient->forward.head_dim,
                  value_head_dim = gradient->forward.value_head_dim;
    const int64_t key_tile = keys.first / work->sizes.keys;
    ef_band_scratch *shared = &room->shared;
    ef_start_keys(shared, tile, keys);
    const ef_key_tile k = gradient->dq.dtype
                              ? ef_stack_keys(tile, &gradient->forward.k, keys, head_dim, room->k)
                              : (ef_key_tile){0};
    ef_lookahead ahead;
    for (int64_t first = 0; first < tile->rows; first += work->sizes.band) {
        const ef_query_tile band = ef_subtile(tile, first, work->sizes.band);
        const ef_range seen = ef_keys_seen(&band, keys);
        const int64_t column = seen.first - key_tile * work->sizes.keys, columns = ef_length(seen);
        if (columns == 0) continue;
        ef_differentiate_band(shared, &band, first, seen, true);
        if (gradient->dq.dtype)
            ef_sum_keys(band.rows, shared->dscores, &k, seen, ef_block_at(sums->dq, first, 0),
                        ef_expect_shares(&ahead, upcoming, first + band.rows / 3, tile->rows));
        if (gradient->dk.dtype)
            sum_rows(ef_block_at(sums->dk, 0, column), head_dim, columns,
                     ef_block_at(shared->q, first, 0), shared->dscores, band.rows,
                     ef_expect_shares(&ahead, upcoming, first + 2 * band.rows / 3, tile->rows));
        if (gradient->dv.dtype)
            sum_rows(ef_block_at(sums->dv, 0, column), value_head_dim, columns,
                     ef_block_at(shared->dy, first, 0), shared->weights, band.rows,
                     ef_expect_shares(&ahead, upcoming, first + band.rows, tile->rows));
    }
}

/* ---- One stage's visit to one tile of rows --------------------------------------------------- */

static ef_upcoming following_visit(const job *work, const ef_query_tile *tile) {
    const ef_attention_problem *problem = &work->gradient->forward;
    ef_upcoming upcoming = ef_upcoming_keys(tile, (ef_range){0, problem->keys}, work->sizes.keys);
    ef_add_upcoming_rows(&upcoming, tile, &problem->q, problem->head_dim);
    ef_add_upcoming_rows(&upcoming, tile, &problem->y, problem->value_head_dim);
    ef_add_upcoming_rows(&upcoming, tile, &work->gradient->dy, problem->value_head_dim);
    return upcoming;
}

/* dk or dv. */
typedef struct key_gradient {
    const ef_heads *tensor;
    bool add;
    int64_t head_dim;
} key_gradient;

static key_gradient key_gradient_of(const ef_attention_gradient *gradient, bool is_dv) {
    return is_dv ? (key_gradient){&gradient->dv, gradient->add_dv, gradient->forward.value_head_dim}
                 : (key_gradient){&gradient->dk, gradient->add_dk, gradient->forward.head_dim};
}

static unit_sums sums_of_keys(const job *work, unit_sums sums, int64_t key) {
    const ef_attention_gradient *gradient = work->gradient;
    const int64_t index = key / work->sizes.keys % work->key_tiles;
    if (gradient->dk.dtype) sums.dk = ef_block_at(sums.dk, index * gradient->forward.head_dim, 0);
    if (gradient->dv.dtype)
        sums.dv = ef_block_at(sums.dv, index * gradient->forward.value_head_dim, 0);
    return sums;
}

static void deposit_keys(key_gradient target, const ef_query_tile *tile, ef_range keys,
                         ef_floats sums) {
    const ef_matrix transposed = ef_transposed(ef_entry_of(target.tensor, tile->sequence.batch));
    const ef_region region = ef_transposed_region(ef_key_region(tile, keys, target.head_dim));
    ef_deposit_block(&transposed, target.add, &region, sums);
}

/* The first tile of rows clears the sums of each tile of keys, and the last deposits them while
 * they are in cache. Those two therefore pass the keys that they do not see as well. */
static void visit(const job *work, scratch *room, const ef_query_tile *tile, ef_range stage,
                  unit_sums all, bool is_first, bool is_last) {
    const ef_attention_gradient *gradient = work->gradient;
    const key_gradient dk = key_gradient_of(gradient, false), dv = key_gradient_of(gradient, true);
    ef_range unvisited = ef_keys_seen(tile, stage), rest = is_first || is_last ? stage : unvisited;
    if (ef_length(unvisited) > 0) ef_start_rows(&room->shared, gradient, tile);
    while (ef_length(rest) > 0) {
        const ef_range keys = ef_key_tile_at(rest.first, rest.end, work->sizes.keys);
        const unit_sums sums = sums_of_keys(work, all, keys.first);
        rest.first = keys.end;
        if (is_first && dk.tensor->dtype) ef_clear_rows(sums.dk, dk.head_dim);
        if (is_first && dv.tensor->dtype) ef_clear_rows(sums.dv, dv.head_dim);
        const ef_range seen = {unvisited.first, ef_min(unvisited.end, keys.end)};
        if (seen.first < seen.end) {
            unvisited.first = seen.end;
            ef_upcoming upcoming = ef_length(unvisited) > 0
                                       ? ef_upcoming_keys(tile, unvisited, work->sizes.keys)
                                       : following_visit(work, &room->following);
            differentiate(work, room, tile, seen, &sums, &upcoming);
        }
        if (is_last && dk.tensor->dtype) deposit_keys(dk, tile, keys, sums.dk);
        if (is_last && dv.tensor->dtype) deposit_keys(dv, tile, keys, sums.dv);
    }
}

/* A unit without rows still has one tile, so that its dk and dv are written. */
static int64_t count_tiles(const job *work, int64_t rows) {
    return ef_count_parts(rows, work->sizes.rows);
}

static void run_stage(const job *work, scratch *room, const ef_query_tile *unit, unit_sums sums,
                      int64_t index, int64_t stage) {
    const ef_attention_gradient *gradient = work->gradient;
    const ef_attention_problem *problem = &gradient->forward;
    const ef_sequence *sequence = &unit->sequence;
    const ef_query_tile tile = ef_subtile(unit, index * work->sizes.rows, work->sizes.rows);
    const int64_t share = ef_round_up(ef_divide_up(sequence->keys, work->stages), work->sizes.keys);
    const ef_range keys = {ef_min(stage * share, sequence->keys),
                           ef_min((stage + 1) * share, sequence->keys)};
    const bool is_last = index == count_tiles(work, unit->rows) - 1;
    if (gradient->dq.dtype) {
        sums.dq = ef_block_at(sums.dq, index % work->stages * work->sizes.rows, 0);
        if (stage == 0) ef_clear_rows(sums.dq, tile.rows);
    }
    visit(work, room, &tile, keys, sums, index == 0, is_last);
    if (gradient->dq.dtype && stage == work->stages - 1) {
        ef_scale_rows(sums.dq, tile.rows, problem->head_dim, (float)problem->scale);
        ef_deposit_rows(&tile, &gradient->dq, gradient->add_dq, problem->head_dim, sums.dq);
    }
    for (int is_dv = 0; is_dv < 2 && is_last && stage == 0; is_dv++) {
        const key_gradient target = key_gradient_of(gradient, is_dv);
        const ef_range unused = {sequence->keys, sequence->key_room};
        if (target.tensor->dtype && !target.add)
            ef_fill_rows(target.tensor, sequence->batch,
                         ef_key_region(unit, unused, target.head_dim), 0);
    }
}

/* ---- Sharing the work ------------------------------------------------------------------------ */

static ef_query_tile following_tile(const job *work, ef_worker *worker, const ef_query_tile *unit,
                                    int64_t index) {
    const int64_t rows = work->sizes.rows;
    if ((index + 1) * rows < unit->rows) return ef_subtile(unit, (index + 1) * rows, rows);
    const int64_t item = ef_following_item(worker);
    if (item < 0) return (ef_query_tile){0};
    const ef_query_tile next = ef_unit_at(unit->problem, item);
    return ef_subtile(&next, 0, rows);
}

static void whole_units_work(const void *context, ef_worker *worker) {
    const job *work = context;
    ef_arena arena = {worker->scratch, 0};
    scratch room = carve_scratch(work, &arena);
    const unit_sums sums = carve_sums(work, &arena);
    while (ef_next_item(worker)) {
        const ef_query_tile unit = ef_unit_at(&work->gradient->forward, worker->item);
        for (int64_t index = 0; index < count_tiles(work, unit.rows); index++) {
            room.following = following_tile(work, worker, &unit, index);
            run_stage(work, &room, &unit, sums, index, 0);
        }
    }
}

static void round_work(const void *context, ef_worker *worker) {
    const job *work = context;
    scratch room = carve_scratch(work, &(ef_arena){worker->scratch, 0});
    while (ef_next_item(worker)) {
        const int64_t number = worker->item / work->stages, stage = worker->item % work->stages;
        const ef_query_tile unit = ef_unit_at(&work->gradient->forward, number);
        const int64_t index = work->round - stage;
        if (index < 0 || index >= count_tiles(work, unit.rows)) continue;
        ef_arena arena = {work->sums + number * work->unit_bytes, 0};
        run_stage(work, &room, &unit, carve_sums(work, &arena), index, stage);
    }
}

/* Under a limit on the workspace, the number of threads must not change how much is taken. */
static void plan_rounds(const ef_call *call, job *work, int64_t cycles) {
    const ef_attention_problem *problem = &work->gradient->forward;
    const int64_t threads = ef_count_threads(call, cycles);
    const int64_t units = problem->sequences * problem->key_heads;
    const bool balanced = units % threads == 0 && (threads == 1 || !problem->query_starts.dtype);
    if (call->exec.max_workspace || balanced || units >= 4 * threads) return;

    /* Several items for each thread in a round, which takes as many tiles of rows as stages. */
    const int64_t wanted = ef_divide_up(8 * threads, units), band = work->sizes.band;
    const int64_t rows = problem->max_queries * ef_group_size(problem);
    const int64_t key_tiles = ef_divide_up(problem->max_keys, work->sizes.keys);
    work->in_rounds = units < threads || (key_tiles > 1 && rows > 2 * band);
    if (key_tiles == 1 || rows <= 2 * band) return;
    work->stages = ef_min(wanted, key_tiles);
    work->sizes.rows = ef_min(work->sizes.rows, band * ef_max(rows / band / work->stages, 2));
}

static void clear_unowned_rows(const ef_attention_gradient *gradient) {
    const ef_attention_problem *problem = &gradient->forward;
    if (!gradient->add_dq)
        ef_fill_unowned_rows(problem, false, &gradient->dq, problem->head_dim, 0);
    if (!gradient->add_dk) ef_fill_unowned_rows(problem, true, &gradient->dk, problem->head_dim, 0);
    if (!gradient->add_dv)
        ef_fill_unowned_rows(problem, true, &gradient->dv, problem->value_head_dim, 0);
}

static void run_job(ef_call *call, job *work, int64_t cycles, int64_t scratch_bytes) {
    const ef_attention_problem *problem = &work->gradient->forward;
    const int64_t units = problem->sequences * problem->key_heads, used = call->used;
    ef_name_kernel(call, "attention_gradient_" EF_ISA_NAME);
    if (ef_running(call)) clear_unowned_rows(work->gradient);
    if (!work->in_rounds) {
        const ef_team team = ef_take_team(call, cycles, scratch_bytes + work->unit_bytes);
        ef_run_team(call, team, units, whole_units_work, work);
    } else {
        work->sums = ef_take(call, ef_times(units, work->unit_bytes));
        const ef_team team = ef_take_team(call, cycles, scratch_bytes);
        const int64_t rounds =
            ef_running(call) ? count_tiles(work, ef_count_longest_rows(problem)) + work->stages - 1
                             : 0;
        for (work->round = 0; work->round < rounds; work->round++)
            ef_run_team(call, team, units * work->stages, round_work, work);
    }
    call->used = used;
}

bool ef_cpu_attention_gradient(ef_call *call, const ef_attention_gradient *gradient) {
    const ef_attention_problem *problem = &gradient->forward;
    const int64_t cycles = ef_times(ef_count_cycles(problem), 3);
    job work = {.gradient = gradient, .sizes = ef_size_gradient_tiles(problem), .stages = 1};
    plan_rounds(call, &work, cycles);
    const bool has_one_tile = problem->max_queries * ef_group_size(problem) <= work.sizes.rows;
    work.key_tiles = has_one_tile ? 1 : ef_count_parts(problem->max_keys, work.sizes.keys);
    ef_arena own = {ef_stand_in(0), 0}, sums = own;
    carve_scratch(&work, &own);
    carve_sums(&work, &sums);
    work.unit_bytes = sums.used;
    if (ef_declines_attention(call, problem, own.used + sums.used)) return false;

    if (gradient->dq.dtype || gradient->dk.dtype || gradient->dv.dtype)
        run_job(call, &work, cycles, own.used);
    if (gradient->dbias.dtype) ef_sum_bias_gradient(call, gradient);
    return true;
}
