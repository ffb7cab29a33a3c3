#include "cuda/rows/engine/plan.h"

#include "cuda/runtime/context.h"

enum {
    THREAD_BITS = 7,
    TILE_BYTES = 36 << 10, /* several blocks then fit, and load while the others compute */
    MIN_TILE_BYTES = 4 << 10,
    LARGE_TILE_BYTES = 44 << 10, /* above this, so few blocks fit that they get twice the threads */
    MAX_TILE_BYTES = 66 << 10,   /* three fit on sm_90 */
    MIN_SPREAD_BYTES = 48 << 10, /* of a block that has part of a spread row block */
    LONE_ROW_BYTES = 8 << 10,    /* from here on, a plain row is worth a block of its own, */
    SMALL_ROW_BYTES = 14 << 10,  /* and up to here one of half the threads */
    SHORT_LINE_BYTES = 64,
    WARP_ROWS = EF_ROW_ABREAST << EF_WARP_BITS,
    PORTABLE_CLUSTER = 8,
    MIN_MERGED_ROW_BLOCKS = 4, /* for a launch that merges each in one block */
    MAX_LISTED_ENTRIES = 128,
    BLOCK_OVERHEAD_BYTES = 1280, /* of shared memory: the driver's, and the kernel's static part */
    SPREAD_SPARE_BYTES = 1536,   /* of a spread block's share, for its sums and its tile's ends */
};

/* The size of equal pieces that are multiples of `multiple`, and at most about `most`. */
static int64_t even_piece(int64_t whole, int64_t most, int64_t multiple) {
    if (whole <= most) return ef_max(whole, 1);
    const int64_t pieces = ef_divide_up(whole, ef_max(most / multiple, 1) * multiple);
    return ef_round_up(ef_divide_up(whole, pieces), multiple);
}

static int64_t column_bytes(const ef_row_planner *it, int64_t rows) {
    return rows * it->size * it->inputs;
}

static int64_t row_block_bytes(const ef_row_planner *it, int64_t rows) {
    return ef_times(it->parameters->extents.columns, column_bytes(it, rows));
}

/* Whether the tile lies across the rows, and its lines start anywhere in a vector. */
static bool is_skewed(const ef_row_planner *it) {
    return it->parameters->layout.across && it->leader.row_stride % it->width != 0;
}

/* The rows of a tile across them, in `room` for those, for the ones that it shares with its
 * neighbour, and for the gap after each line. */
static int64_t rows_in_room(const ef_row_planner *it, int64_t room) {
    const int64_t all = it->parameters->extents.rows, stride = it->leader.row_stride;
    if (all <= room) return all;
    if (is_skewed(it)) room -= ((room - stride) & (it->width - 1)) + it->width - 1;
    const int64_t sector = EF_SECTOR_BYTES / it->size, multiple = ef_alignment(stride, sector);
    const int64_t overlap = sector - multiple;
    return even_piece(all - overlap, room - overlap, multiple) + overlap;
}

/* The fewest rows of a tile. Across them, longer lines are read faster, which is worth a cross-CTA
 * reduction over a few blocks, and costs nothing if no cluster would do anyway. Lines that start
 * anywhere waste their ends, and are longer still. */
static int64_t least_rows(const ef_row_planner *it) {
    if (!it->parameters->layout.across) return 1;
    int64_t rows = SHORT_LINE_BYTES / it->size;
    const int64_t all = it->parameters->extents.rows, bytes = row_block_bytes(it, rows);
    const bool beyond_clusters = bytes > 2 * (int64_t)PORTABLE_CLUSTER * MAX_TILE_BYTES;
    if (is_skewed(it))
        rows *= 4;
    else if (bytes <= 2 * (int64_t)MAX_TILE_BYTES ||
             (beyond_clusters && all >= 2 * rows * MIN_MERGED_ROW_BLOCKS))
        rows *= 2;
    return all < 2 * rows ? all : rows_in_room(it, rows);
}

static int64_t blocks_per_multiprocessor(const ef_call *call) {
    return ef_min(EF_ROW_RESIDENT_THREADS / EF_ROW_MAX_THREADS,
                  ef_cuda_device_of(call)->shared_bytes / MIN_SPREAD_BYTES);
}

/* The shared memory of a block that has part of a spread row block. */
static int64_t spread_shared_bytes(const ef_call *call) {
    const int64_t portion = ef_cuda_device_of(call)->shared_bytes / blocks_per_multiprocessor(call);
    return ef_min(portion - BLOCK_OVERHEAD_BYTES, EF_ROW_SHARED_BYTES);
}

/* Returns false, having done nothing, unless there are many row blocks and room for all their
 * sums. */
static bool plan_three_launches(const ef_call *call, ef_row_planner *it, int64_t rows,
                                ef_row_plan *plan) {
    const ef_extents extents = it->parameters->extents;
    if (!it->parameters->layout.across || it->size == 8 || it->operation->is_general_only ||
        extents.rows < MIN_MERGED_ROW_BLOCKS * rows ||
        !ef_present(it->parameters->operands.at[EF_ROW_RESULT]))
        return false;
    const int64_t least_step = ef_max(rows - EF_SECTOR_BYTES / it->size, ef_divide_up(rows, 2));
    const int64_t bytes = extents.batch * ef_divide_up(extents.rows, least_step) * it->parts *
                          rows * ef_sum_bytes(it);
    if (bytes > call->block_bytes) return false;
    it->parameters->cross_cta = EF_CROSS_CTA_POST;
    it->parameters->merges = true;
    plan->global_sum_bytes = bytes;
    return true;
}

/* Over how many blocks to spread a row block that is too large for a cluster. If not all row blocks
 * fit at once but a few do, a block takes what it can hold, so that nothing is read twice.
 * Otherwise as many run at once as fit, and share all the `resident` blocks. */
static int64_t spread_row_block(const ef_call *call, const ef_row_planner *it, int64_t bytes,
                                int64_t row_blocks, int64_t resident) {
    const int64_t held = ef_divide_up(bytes, spread_shared_bytes(call) - SPREAD_SPARE_BYTES);
    const int64_t at_once = ef_max(resident / ef_divide_up(bytes, MAX_TILE_BYTES), 1);
    if (row_blocks > at_once && 2 * held <= resident) return held;
    return ef_min(resident / ef_min(at_once, row_blocks), ef_divide_up(bytes, it->tile_bytes));
}

/* Into how many parts to cut the columns of `rows` rows, and how their sums are merged. */
static void choose_parts(const ef_call *call, ef_row_planner *it, int64_t rows, ef_row_plan *plan) {
    const ef_cuda_device *device = ef_cuda_device_of(call);
    ef_row_parameters *parameters = it->parameters;
    const ef_extents extents = parameters->extents;
    const int64_t bytes = row_block_bytes(it, rows),
                  row_blocks = extents.batch * ef_divide_up(extents.rows, rows);
    const int64_t resident = device->multiprocessors * blocks_per_multiprocessor(call);
    const int64_t alone = ef_min(2 * it->tile_bytes, MAX_TILE_BYTES);
    const bool writes = ef_present(parameters->operands.at[EF_ROW_RESULT]);
    it->parts = 1;
    if (bytes <= alone || (!writes && row_blocks >= resident)) return;

    /* A tile across the rows has many sums to merge. */
    it->parts = ef_divide_up(bytes, parameters->layout.across ? alone : it->tile_bytes);
    if (!parameters->reduces) return;
    if (is_skewed(it) && rows < extents.rows) {
        /* The gaps between the lines need room too, and so do the sums of all parts. */
        const int64_t pitch = ef_congruent(rows + it->width - 1, it->leader.row_stride, it->width);
        const int64_t room = ef_max(alone - it->parts * rows * ef_sum_bytes(it), alone * 7 / 8);
        it->parts = ef_divide_up(row_block_bytes(it, pitch), room);
    }

    int64_t cluster = ef_min(device->largest_cluster, PORTABLE_CLUSTER);
    if (bytes > cluster * MAX_TILE_BYTES) cluster = device->largest_cluster;
    const bool fits_cluster = bytes <= cluster * MAX_TILE_BYTES;
    if (!fits_cluster && plan_three_launches(call, it, rows, plan)) return;

    const int64_t spread = spread_row_block(call, it, bytes, row_blocks, resident);
    const int64_t global_sum_bytes = ef_times(row_blocks, spread * rows * ef_sum_bytes(it));
    if (fits_cluster || global_sum_bytes > call->block_bytes) {
        it->parts = ef_min(it->parts, cluster);
        if (it->parts > 1) parameters->cross_cta = EF_CROSS_CTA_CLUSTER;
        return;
    }
    parameters->cross_cta = EF_CROSS_CTA_POST;
    it->parts = spread;
    it->tile_bytes = alone;
    plan->global_sum_bytes = global_sum_bytes;
}

/* For rows that are shared among blocks, or are taken in turns. Returns the shared memory. */
static int64_t cut_columns(ef_row_planner *it, int64_t rows, int64_t limit) {
    ef_row_parameters *parameters = it->parameters;
    const int64_t multiple = parameters->layout.across ? 1 : EF_BANK_BYTES / it->size;
    const int64_t portion = ef_divide_up(parameters->extents.columns, it->parts);
    const int64_t bytes = portion * column_bytes(it, rows);
    parameters->turns = bytes <= limit ? 1 : ef_divide_up(bytes, ef_min(it->tile_bytes, limit));
    for (;; parameters->turns += ef_divide_up(parameters->turns, 2)) {
        const int64_t used = ef_lay_out_tile(
            it, 1, rows, ef_round_up(ef_divide_up(portion, parameters->turns), multiple));
        if (used <= limit) return used;
    }
}

/* The most rows that a tile of whole ones should have. */
static int64_t count_fitting_rows(const ef_row_planner *it) {
    const ef_extents extents = it->parameters->extents;
    const int64_t bytes = column_bytes(it, ef_max(extents.columns, 1));
    const int64_t fitting = it->tile_bytes * 9 / 8 / bytes;
    if (!it->plain) return fitting;
    if (!it->parameters->layout.across) return bytes >= LONE_ROW_BYTES ? 1 : fitting;
    const bool swept = extents.columns > 2 * (int64_t)EF_ROW_HELD_FROM_TILE;
    return swept && is_skewed(it) && extents.rows > fitting ? ef_min(fitting, WARP_ROWS) : fitting;
}

static int64_t count_most_entries(const ef_row_planner *it) {
    const ef_row_parameters *parameters = it->parameters;
    const ef_extents extents = parameters->extents;
    if (parameters->operands.outer_axes) return ef_min(extents.batch, MAX_LISTED_ENTRIES);
    if (!it->plain || !parameters->layout.across || extents.columns <= 64) return extents.batch;
    /* The fewer lanes an entry has, the more bank conflicts they have with the next. */
    const int64_t lanes = ef_min(extents.rows * extents.columns / 64, 16);
    return lanes < 8 ? extents.batch : ef_min(extents.batch, (1 << it->thread_bits) / lanes);
}

/* Whole rows, as many as fill the tile. Returns the shared memory, or 0 if not even `least` fit. */
static int64_t gather_rows(ef_row_planner *it, int64_t least) {
    const ef_row_parameters *parameters = it->parameters;
    const ef_extents extents = parameters->extents;
    const int64_t columns = ef_max(extents.columns, 1), most_entries = count_most_entries(it);

    /* Row groups come in powers of two, and all should have rows in each of their turns. */
    for (int64_t room = ef_max(INT64_C(1) << ef_floor_bits(count_fitting_rows(it)), least);;
         room = ef_max(room / 2, least)) {
        int64_t rows = even_piece(extents.rows, room, room);
        if (parameters->layout.across) rows = room == least ? least : rows_in_room(it, room);
        const int64_t batch = ef_max(ef_min(room / extents.rows, most_entries), 1);
        const int64_t used = ef_lay_out_tile(it, batch, rows, columns);
        if (room == least) return used <= EF_ROW_SHARED_BYTES ? used : 0;
        /* Short rows by the vector cost so little that more and smaller blocks pay. */
        const bool light = parameters->mapping.method >= EF_HOLD_VECTORS && it->inputs == 1;
        if (used <= it->tile_bytes * (light ? 2 : 4) / 3) return used;
    }
}

/* Batch entries that are not evenly spaced must be equally aligned to share a tile, or else be
 * converted. */
static int64_t gather_entries(ef_row_planner *it, int64_t least) {
    const ef_row_parameters *parameters = it->parameters;
    const int64_t used = gather_rows(it, least);
    if (parameters->operands.outer_axes == 0 || parameters->layout.batch == 1 ||
        ef_batch_stride_bits(&parameters->operands, parameters->layout.leader) %
                (uint64_t)it->width ==
            0)
        return used;
    it->leader = (ef_matrix){0};
    return gather_rows(it, least);
}

/* Returns the shared memory. */
static int64_t choose_tile(const ef_call *call, ef_row_planner *it, ef_row_plan *plan) {
    ef_row_parameters *parameters = it->parameters;
    const int64_t rows = least_rows(it), bytes = row_block_bytes(it, rows);
    choose_parts(call, it, rows, plan);
    parameters->turns = 1;
    if (ef_spreads_row_blocks(parameters)) {
        it->thread_bits = ef_bits_for(EF_ROW_MAX_THREADS);
        return cut_columns(it, rows, spread_shared_bytes(call));
    }

    const bool whole = bytes / it->parts <= EF_ROW_SHARED_BYTES;
    const bool large = whole && bytes / it->parts > LARGE_TILE_BYTES;
    const bool small = it->plain && rows == 1 && it->tile_bytes == TILE_BYTES &&
                       bytes >= LONE_ROW_BYTES && bytes <= SMALL_ROW_BYTES;
    it->thread_bits = THREAD_BITS + (large || rows > WARP_ROWS) - small;
    const int64_t used = whole && it->parts == 1 ? gather_entries(it, rows) : 0;
    return used ? used : cut_columns(it, rows, EF_ROW_SHARED_BYTES);
}

void ef_set_row_threads(ef_row_parameters *parameters, int64_t threads) {
    parameters->threads = (int32_t)threads;
    parameters->mapping.merge_bits =
        (int32_t)ef_min(ef_floor_bits(threads / parameters->mapping.rows), EF_WARP_BITS);
}

ef_row_plan ef_plan_row_tiles(const ef_call *call, ef_row_planner *it) {
    ef_row_parameters *parameters = it->parameters;
    const ef_extents extents = parameters->extents;
    /* A small problem gets small tiles, so that every multiprocessor has some. */
    const int64_t fair_bytes = row_block_bytes(it, extents.batch * extents.rows) /
                               ef_cuda_device_of(call)->multiprocessors / 2;
    it->tile_bytes = ef_max(ef_min(fair_bytes, TILE_BYTES), MIN_TILE_BYTES);

    ef_row_plan plan = {0};
    ef_orient_tiles(it);
    plan.grid.shared_bytes = (int32_t)choose_tile(call, it, &plan);
    ef_plan_transfers(it);

    /* Without a reduction, every tile is a work item of its own. */
    const ef_row_layout *layout = &parameters->layout;
    parameters->parts =
        ef_divisor_of(parameters->reduces ? it->parts : it->parts * parameters->turns);
    if (!parameters->reduces) parameters->turns = 1;
    parameters->row_tiles = ef_divisor_of(
        ef_divide_up(extents.rows - layout->overlap, ef_tile_rows(layout) - layout->overlap));
    parameters->work_items = ef_divide_up(extents.batch, layout->batch) *
                             parameters->row_tiles.value * parameters->parts.value;

    /* A block takes exactly one work item if it is in a cluster, posts global sums, or lies plainly
     * across the rows. Such items write, or are large, so a grid holds them all. */
    const bool in_cluster = parameters->cross_cta == EF_CROSS_CTA_CLUSTER;
    const bool plainly_across = it->plain && layout->across;
    const bool once = in_cluster || plainly_across || parameters->cross_cta == EF_CROSS_CTA_POST;
    plan.grid.blocks = once ? parameters->work_items : ef_min(parameters->work_items, INT32_MAX);
    const int64_t lanes = (int64_t)parameters->mapping.lanes.value * layout->batch;
    ef_set_row_threads(parameters, plainly_across && layout->joined
                                       ? ef_round_up(lanes, 1 << EF_WARP_BITS)
                                       : 1 << it->thread_bits);
    plan.grid.threads = parameters->threads;
    plan.grid.cluster = in_cluster ? (int32_t)it->parts : 1;
    plan.grid.pdl = true;
    parameters->blocks = (int32_t)ef_min(plan.grid.blocks, INT32_MAX);
    return plan;
}
