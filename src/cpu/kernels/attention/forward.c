/* Attention's forward: an online softmax over tiles of keys. See tile.h. */
#include "cpu/kernels/attention/tile.h"
#include "cpu/kernels/rows/exponentials.h"
#include "cpu/primitives.h"
#include "math/lse.h"

enum {
    BAND = 24,
    ROW_FLOATS = 98304,
    KEY_FLOATS = 32768,
    /* A problem with fewer bands than this has its keys split too, into parts of that many or more.
     */
    MIN_ITEMS = 64,
    MIN_PART_KEYS = 2048,
};

/* Where one part of the keys leaves its results. */
typedef struct outputs {
    ef_heads y, lse, lse_remainder;
} outputs;

typedef struct job {
    const ef_attention_problem *problem;
    ef_tile_sizes sizes;
    int64_t tile_rows, tiles; /* in a unit */
    int64_t parts, part_keys;
    ef_merge_problem merge; /* if there are several parts */
} job;

typedef struct scratch {
    ef_floats q, sums;      /* a tile's rows: scaled queries, and weights times values */
    float *maxima, *totals; /* of their scores, and of their weights */
    ef_floats k, v, scores, kept;
} scratch;

static scratch carve_scratch(const job *work, ef_arena *arena) {
    const ef_attention_problem *problem = work->problem;
    const ef_tile_sizes sizes = work->sizes;
    scratch room;
    room.q = ef_carve(arena, sizes.rows, problem->head_dim);
    room.sums = ef_carve(arena, sizes.rows, problem->value_head_dim);
    room.totals = ef_carve(arena, 1, sizes.rows).data;
    room.maxima = ef_carve(arena, 1, sizes.rows).data;
    room.k = ef_carve(arena, problem->head_dim, sizes.keys);
    room.v = ef_carve(arena, sizes.keys, problem->value_head_dim);
    room.scores = ef_carve(arena, sizes.band, sizes.keys);
    room.kept = ef_carve(arena, problem->dropout_state.dtype ? sizes.band : 0, sizes.keys);
    return room;
}

/* ---- The online softmax ---------------------------------------------------------------------- */

/* Turns the scores of the band from row `first` on into weights, and brings what its rows have
 * summed so far to their new maxima. */
static void weigh_scores(const scratch *room, int64_t first, int64_t rows, int64_t columns,
                         int64_t value_head_dim) {
    float *maxima = room->maxima + first, *totals = room->totals + first, factors[BAND] = {0};
    ef_findings found;
    const ef_exponentials work = {
        room->scores, room->scores, {ef_idle_stream(room), ef_idle_stream(room)}, maxima};
    ef_sum_exponentials(&work, &(ef_row_tile){.region = {.rows = rows, .columns = columns}},
                        &found);
    for (int64_t i = 0; i < rows; i += EF_LANES) {
        const ef_vector drop =
            ef_drop_to(ef_load_up_to(maxima + i, rows - i), ef_load(found.maxima.of + i));
        ef_store_up_to(factors + i, rows - i, ef_exp_nonpositive(drop));
    }
    for (int64_t i = 0; i < rows; i++) {
        maxima[i] = found.maxima.of[i];
        totals[i] = totals[i] * factors[i] + found.sums.of[i];
        ef_scale_row(ef_row_of(room->sums, first + i), value_head_dim, factors[i]);
    }
}

static void drop_weights(const scratch *room, const ef_query_tile *band, ef_range keys) {
    ef_draw_dropout(band, keys, room->kept);
    for (int64_t i = 0; i < band->rows; i++) {
        float *weights = ef_row_of(room->scores, i);
        for (int64_t j = 0; j < ef_length(keys); j += EF_LANES)
            ef_store(weights + j, ef_load(weights + j) * ef_load(ef_row_of(room->kept, i) + j));
    }
}

static void attend(const job *work, const scratch *room, const ef_query_tile *tile, ef_range keys,
                   ef_upcoming *upcoming) {
    const ef_attention_problem *problem = work->problem;
    const ef_key_tile k = ef_transpose_keys(tile, &problem->k, keys, problem->head_dim, room->k);
    const ef_key_tile v = ef_stack_keys(tile, &problem->v, keys, problem->value_head_dim, room->v);
    ef_lookahead ahead;
    for (int64_t first = 0; first < tile->rows; first += work->sizes.band) {
        const ef_query_tile band = ef_subtile(tile, first, work->sizes.band);
        const ef_range seen = ef_keys_seen(&band, keys);
        if (ef_length(seen) == 0) continue;
        const int64_t halfway = k.transposed ? first + band.rows / 2 : 0; /* dots fetch nothing */
        ef_multiply_keys(band.rows, ef_block_at(room->q, first, 0), &k, seen, room->scores,
                         ef_expect_shares(&ahead, upcoming, halfway, tile->rows));
        ef_finish_scores(&band, seen, room->scores, (ef_floats){0});
        weigh_scores(room, first, band.rows, ef_length(seen), problem->value_head_dim);
        if (problem->dropout_state.dtype) drop_weights(room, &band, seen);
        ef_sum_keys(band.rows, room->scores, &v, seen, ef_block_at(room->sums, first, 0),
                    ef_expect_shares(&ahead, upcoming, first + band.rows, tile->rows));
    }
}

/* ---- A tile of rows -------------------------------------------------------------------------- */

static void start_rows(const scratch *room, const ef_query_tile *tile, bool has_sinks) {
    const ef_attention_problem *problem = tile->problem;
    const ef_heads *sinks = &problem->sinks;
    ef_read_rows(tile, &problem->q, problem->head_dim, room->q);
    ef_scale_rows(room->q, tile->rows, problem->head_dim, (float)problem->scale);
    ef_clear_rows(room->sums, tile->rows);
    for (int64_t index = 0; index < ef_count_strands(tile); index++) {
        const int64_t head = ef_strand_at(tile, index).head;
        const float sink =
            has_sinks ? ef_get(sinks->data, sinks->dtype, head * sinks->head_stride) : -INFINITY;
        for (int64_t row = index; row < tile->rows; row += tile->group) {
            room->maxima[row] = isnan(sink) ? -INFINITY : sink;
            room->totals[row] = isnan(sink) ? NAN : sink > -INFINITY ? 1 : 0;
        }
    }
}

static void finish_rows(const scratch *room, const ef_query_tile *tile, const outputs *out) {
    const int64_t value_head_dim = tile->problem->value_head_dim;
    const float dropout_scale = (float)tile->problem->dropout_scale;
    for (int64_t index = 0; index < ef_count_strands(tile); index++) {
        const ef_strand strand = ef_strand_at(tile, index);
        for (int64_t i = 0, row = index; i < strand.rows; i++, row += tile->group) {
            const float maximum = room->maxima[row], total = room->totals[row];
            if (total == 0)
                ef_clear_rows(ef_block_at(room->sums, row, 0), 1);
            else
                ef_scale_row(ef_row_of(room->sums, row), value_head_dim,
                             maximum < INFINITY ? dropout_scale / total : NAN);
            if (!out->lse.dtype) continue;
            const float logarithm = logf(total), lse = maximum + logarithm;
            float *remainder = ef_statistic_at(&out->lse_remainder, tile, strand, i);
            *ef_statistic_at(&out->lse, tile, strand, i) = lse;
            if (remainder)
                *remainder = isfinite(lse) ? EF_LSE_REMAINDER(maximum, logarithm, lse) : 0;
        }
    }
    ef_deposit_rows(tile, &out->y, false, value_head_dim, room->sums);
}

static ef_heads part_at(ef_parts parts, int64_t part) {
    parts.first.data += part * parts.stride * (int64_t)sizeof(float);
    return parts.first;
}

static outputs outputs_of(const job *work, int64_t part) {
    const ef_attention_problem *problem = work->problem;
    if (work->parts == 1) return (outputs){problem->y, problem->lse, problem->lse_remainder};
    return (outputs){part_at(work->merge.part_y, part), part_at(work->merge.part_lse, part),
                     part_at(work->merge.part_lse_remainder, part)};
}

/* Under a causal rule a unit's last rows take longest, so they go first. */
static ef_query_tile rows_of_item(const job *work, int64_t item) {
    const int64_t index = item / work->parts;
    const ef_query_tile unit = ef_unit_at(work->problem, index / work->tiles);
    return ef_subtile(&unit, (work->tiles - 1 - index % work->tiles) * work->tile_rows,
                      work->tile_rows);
}

static ef_range keys_of_item(const job *work, int64_t item) {
    const int64_t first = item % work->parts * work->part_keys;
    return (ef_range){first, first + work->part_keys};
}

/* A few rows give too little arithmetic to hide a whole item's reading behind. */
static ef_upcoming following_item(const job *work, ef_worker *worker) {
    const int64_t item = work->tile_rows > EF_MAX_DOTTED_ROWS ? ef_following_item(worker) : -1;
    if (item < 0) return (ef_upcoming){0};
    const ef_query_tile tile = rows_of_item(work, item);
    ef_upcoming upcoming = ef_upcoming_keys(&tile, keys_of_item(work, item), work->sizes.keys);
    ef_add_upcoming_rows(&upcoming, &tile, &work->problem->q, work->problem->head_dim);
    return upcoming;
}

static void forward_work(const void *context, ef_worker *worker) {
    const job *work = context;
    const scratch room = carve_scratch(work, &(ef_arena){worker->scratch, 0});
    while (ef_next_item(worker)) {
        const int64_t part = worker->item % work->parts;
        const ef_query_tile tile = rows_of_item(work, worker->item);
        if (tile.rows == 0) continue;
        start_rows(&room, &tile, work->problem->sinks.dtype && part == 0);
        ef_range rest = ef_keys_seen(&tile, keys_of_item(work, worker->item));
        while (ef_length(rest) > 0) {
            const ef_range keys = ef_key_tile_at(rest.first, rest.end, work->sizes.keys);
            rest.first = keys.end;
            ef_upcoming upcoming = ef_length(rest) > 0
                                       ? ef_upcoming_keys(&tile, rest, work->sizes.keys)
                                       : following_item(work, worker);
            attend(work, &room, &tile, keys, &upcoming);
        }
        const outputs out = outputs_of(work, part);
        finish_rows(&room, &tile, &out);
    }
}

/* ---- Planning -------------------------------------------------------------------------------- */

static ef_parts take_parts(ef_call *call, const job *work, int64_t columns) {
    const int64_t head = work->problem->queries * columns, entry = work->problem->heads * head;
    const int64_t part = work->problem->batch * entry;
    char *data = ef_take(call, work->parts * part * (int64_t)sizeof(float));
    return (ef_parts){{data, entry, head, columns, 1, EF_F32}, part};
}

/* The split depends on the shape alone, since it changes the order of the sums. */
static void split_keys(ef_call *call, job *work) {
    const ef_attention_problem *problem = work->problem;
    const int64_t rows = problem->batch * problem->heads * problem->queries;
    const int64_t items = ef_max(problem->sequences * problem->key_heads, rows / BAND);
    int64_t parts = ef_min(MIN_ITEMS / items, problem->max_keys / MIN_PART_KEYS);
    parts = ef_min(parts, call->block_bytes / rows / (problem->value_head_dim + 2) /
                              (int64_t)sizeof(float));
    work->part_keys =
        ef_round_up(ef_divide_up(problem->max_keys, ef_max(parts, 1)), work->sizes.keys);
    work->parts = ef_divide_up(problem->max_keys, work->part_keys);
    if (work->parts == 1) return;
    work->merge = (ef_merge_problem){.rows = rows,
                                     .parts = work->parts,
                                     .heads = problem->heads,
                                     .height = problem->queries,
                                     .columns = problem->value_head_dim,
                                     .y = problem->y,
                                     .lse = problem->lse,
                                     .lse_remainder = problem->lse_remainder};
    work->merge.part_y = take_parts(call, work, problem->value_head_dim);
    work->merge.part_lse = take_parts(call, work, 1);
    work->merge.part_lse_remainder = take_parts(call, work, 1);
}

static void run_forward(ef_call *call, job *work, ef_team team) {
    const ef_attention_problem *problem = work->problem;
    for (int64_t part = 0; part < work->parts; part++) {
        const outputs out = outputs_of(work, part);
        ef_fill_unowned_rows(problem, false, &out.y, problem->value_head_dim, 0);
        ef_fill_unowned_rows(problem, false, &out.lse, 1, -INFINITY);
        ef_fill_unowned_rows(problem, false, &out.lse_remainder, 1, 0);
    }
    const int64_t rows = ef_count_longest_rows(problem);
    if (rows == 0) return;

    /* Equal tiles, as tall as leaves each thread a few. */
    const int64_t items = problem->sequences * problem->key_heads * work->parts;
    const int64_t wanted = team.threads > 1 ? ef_divide_up(4 * (int64_t)team.threads, items) : 1;
    const int64_t tiles = ef_max(ef_divide_up(rows, work->sizes.rows), wanted);
    work->tile_rows = ef_round_up(ef_divide_up(rows, tiles), work->sizes.band);
    work->tiles = ef_divide_up(rows, work->tile_rows);
    ef_run_team(call, team, items * work->tiles, forward_work, work);
}

bool ef_cpu_attention(ef_call *call, const ef_attention_problem *problem) {
    job work = {.problem = problem, .sizes = ef_size_tiles(problem, ROW_FLOATS, BAND, KEY_FLOATS)};
    ef_arena measured = {ef_stand_in(0), 0};
    carve_scratch(&work, &measured);
    if (ef_declines_attention(call, problem, measured.used)) return false;

    const int64_t used = call->used;
    ef_name_kernel(call, "attention_" EF_ISA_NAME);
    split_keys(call, &work);
    const ef_team team = ef_take_team(call, ef_count_cycles(problem), measured.used);
    if (ef_running(call)) run_forward(call, &work, team);
    if (work.parts > 1) ef_cpu_merge_attention(call, &work.merge);
    call->used = used;
    return true;
}
