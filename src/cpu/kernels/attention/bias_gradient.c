/* The gradient of attention's bias. A worker owns a tile of dbias, and rebuilds the gradient of
 * every score that shares it. That costs two more GEMMs than the other gradients need, but keeps
 * the sums in f32, in a fixed order, and in no more memory than a tile. */
#include "cpu/kernels/attention/band.h"
#include "cpu/kernels/epilogue.h"

enum { SEQUENCES, HEADS, QUERY_TILES, KEY_TILES, AXES };

/* On each axis, either the items or the visits of one item have all the places. */
typedef struct job {
    const ef_attention_gradient *gradient;
    ef_tile_sizes sizes;
    int64_t owned[AXES], shared[AXES];
} job;

static int64_t count_places(const int64_t extents[AXES]) {
    return extents[SEQUENCES] * extents[HEADS] * extents[QUERY_TILES] * extents[KEY_TILES];
}

/* The rows of one head, and the keys, at a visit of an item. Either may be empty. */
static ef_query_tile find_tile(const job *work, int64_t item, int64_t visit, ef_range *keys) {
    const ef_attention_problem *problem = &work->gradient->forward;
    int64_t at[AXES];
    for (int axis = AXES - 1; axis >= 0; axis--) {
        at[axis] = item % work->owned[axis] + visit % work->shared[axis];
        item /= work->owned[axis];
        visit /= work->shared[axis];
    }
    ef_query_tile head = ef_unit_at(problem, at[SEQUENCES] * problem->key_heads +
                                                 at[HEADS] / ef_group_size(problem));
    head.first_head = at[HEADS];
    head.group = 1;
    head.rows = head.sequence.queries;
    const int64_t first_key = at[KEY_TILES] * work->sizes.keys;
    *keys = (ef_range){first_key, first_key + work->sizes.keys};
    return ef_subtile(&head, at[QUERY_TILES] * work->sizes.rows, work->sizes.rows);
}

static void add_row(float *sums, const float *terms, int64_t columns) {
    for (int64_t j = 0; j < columns; j += EF_LANES)
        ef_store(sums + j, ef_load(sums + j) + ef_load(terms + j));
}

/* `sums` starts at the tile's first row and at key `origin`. */
static void add_tile(const job *work, ef_band_scratch *room, const ef_query_tile *tile,
                     ef_range keys, int64_t origin, ef_floats sums) {
    ef_start_rows(room, work->gradient, tile);
    ef_start_keys(room, tile, keys);
    for (int64_t first = 0; first < tile->rows; first += work->sizes.band) {
        const ef_query_tile band = ef_subtile(tile, first, work->sizes.band);
        const ef_range seen = ef_keys_seen(&band, keys);
        if (ef_length(seen) == 0) continue;
        ef_differentiate_band(room, &band, first, seen, false);
        for (int64_t i = 0; i < band.rows; i++)
            add_row(ef_row_of(sums, first + i) + (seen.first - origin), ef_row_of(room->dscores, i),
                    ef_length(seen));
    }
}

/* Sums the region over the axes that dbias lacks, and adds it to dbias. */
static void deposit(const ef_heads *dbias, int64_t batch, ef_region region, ef_floats sums) {
    for (; !dbias->row_stride && region.rows > 1; region.rows -= region.rows / 2)
        for (int64_t i = 0; i < region.rows / 2; i++)
            add_row(ef_row_of(sums, i), ef_row_of(sums, region.rows - 1 - i), region.columns);
    for (int64_t i = 0; !dbias->column_stride && i < region.rows; i++) {
        float *row = ef_row_of(sums, i);
        for (int64_t j = EF_LANES; j < region.columns; j += EF_LANES) add_row(row, row + j, 1);
        row[0] = ef_lane_sum(ef_load(row));
    }
    if (!dbias->column_stride) region.columns = 1;
    const ef_matrix entry = ef_entry_of(dbias, batch);
    ef_deposit_block(&entry, true, &region, sums);
}

static ef_band_scratch carve_scratch(const job *work, ef_arena *arena, ef_floats *sums) {
    *sums = ef_carve(arena, work->sizes.rows, work->sizes.keys);
    return ef_carve_band_scratch(&work->gradient->forward, work->sizes, arena);
}

static void bias_work(const void *context, ef_worker *worker) {
    const job *work = context;
    ef_floats sums;
    ef_band_scratch room = carve_scratch(work, &(ef_arena){worker->scratch, 0}, &sums);
    while (ef_next_item(worker)) {
        ef_region reached = {0};
        int64_t batch = 0;
        for (int64_t visit = 0; visit < count_places(work->shared); visit++) {
            ef_range bounds;
            const ef_query_tile tile = find_tile(work, worker->item, visit, &bounds);
            const ef_range keys = ef_keys_seen(&tile, bounds);
            if (ef_length(keys) == 0) continue;
            if (reached.rows == 0) ef_clear_rows(sums, work->sizes.rows);
            add_tile(work, &room, &tile, keys, bounds.first, sums);
            batch = tile.sequence.batch;
            reached =
                (ef_region){tile.first_head, tile.sequence.first_query + tile.first_row,
                            tile.sequence.first_key + bounds.first, ef_max(reached.rows, tile.rows),
                            ef_max(reached.columns, keys.end - bounds.first)};
        }
        if (reached.rows > 0) deposit(&work->gradient->dbias, batch, reached, sums);
    }
}

static void clear_dbias(const ef_attention_problem *problem, const ef_heads *dbias) {
    ef_region all = {.rows = dbias->row_stride ? problem->queries : 1,
                     .columns = dbias->column_stride ? problem->keys : 1};
    for (int64_t batch = 0; batch < (dbias->batch_stride ? problem->batch : 1); batch++)
        for (all.batch = 0; all.batch < (dbias->head_stride ? problem->heads : 1); all.batch++)
            ef_fill_rows(dbias, batch, all, 0);
}

void ef_sum_bias_gradient(ef_call *call, const ef_attention_gradient *gradient) {
    const ef_attention_problem *problem = &gradient->forward;
    const ef_heads *dbias = &gradient->dbias;
    job work = {.gradient = gradient, .sizes = ef_size_gradient_tiles(problem)};
    const int64_t places[AXES] = {problem->sequences, problem->heads,
                                  ef_divide_up(problem->max_queries, work.sizes.rows),
                                  ef_divide_up(problem->max_keys, work.sizes.keys)};
    /* Packed sequences differ in their rows and in their columns. */
    const bool distinct[AXES] = {
        problem->query_starts.dtype ? dbias->row_stride || dbias->column_stride
                                    : dbias->batch_stride != 0,
        dbias->head_stride != 0, dbias->row_stride != 0, dbias->column_stride != 0};
    for (int axis = 0; axis < AXES; axis++) {
        work.owned[axis] = distinct[axis] ? places[axis] : 1;
        work.shared[axis] = distinct[axis] ? 1 : places[axis];
    }

    const int64_t used = call->used;
    ef_arena measured = {ef_stand_in(0), 0};
    carve_scratch(&work, &measured, &(ef_floats){0});
    ef_name_kernel(call, "attention_bias_gradient_" EF_ISA_NAME);
    const ef_team team = ef_take_team(call, ef_count_cycles(problem), measured.used);
    if (ef_running(call) && !gradient->add_dbias) clear_dbias(problem, dbias);
    ef_run_team(call, team, count_places(work.owned), bias_work, &work);
    call->used = used;
}
