#include "cuda/softmax_plan.h"

#include "cuda/driver.h"
#include "cuda/hopper_plan.h"
#include "cuda/tiling.h"

enum {
    THREADS = 128,
    TILE_BYTES = 24 << 10, /* several blocks then fit, and load while the others compute */
    MIN_TILE_BYTES = 2 << 10,
    MAX_TILE_BYTES = 64 << 10, /* rather than sharing a row among more blocks */
    MAX_CLUSTER = 8,
    LINE_BYTES = 128,  /* of a tile across the rows, if its columns fit on chip */
    MAX_FLAT_ROW = 64, /* up to here, rows that end within a vector are not worth padding */
    MAX_LISTED_ENTRIES = 128,
    BANK_BYTES = 128,           /* after which the banks of shared memory repeat */
    BLOCK_OVERHEAD_BYTES = 1280 /* of shared memory: the driver's, and the kernel's static part */
};

typedef struct planner {
    const ef_cuda_device *device;
    ef_softmax_parameters *parameters;
    ef_softmax_plan *plan;
    ef_extents whole;    /* the problem's, as [batch, lines, length] */
    ef_matrix leader;    /* absent if nothing is copied */
    int64_t size, width; /* bytes in an element of the tile, and elements in a vector */
    int64_t tile_bytes;  /* to aim for, over all inputs */
    int thread_bits;
} planner;

static int floor_bits(int64_t count) { return ef_bits_for(ef_max(count, 1) + 1) - 1; }

/* The least number from `least` on that is congruent to `like`, modulo a power of two. */
static int64_t congruent(int64_t least, int64_t like, int64_t modulus) {
    return least + ((like - least) & (modulus - 1));
}

/* The size of the equal pieces, in whole units, that are at most about `most`. */
static int64_t even_piece(int64_t whole, int64_t most, int64_t unit) {
    if (whole <= most) return ef_max(whole, 1);
    const int64_t pieces = ef_divide_up(whole, ef_max(most / unit, 1) * unit);
    return ef_round_up(ef_divide_up(whole, pieces), unit);
}

/* ---- The direction of lines, and what is copied ---------------------------------------------- */

static void orient(planner *it) {
    ef_softmax_parameters *parameters = it->parameters;
    ef_matrix *operands = parameters->operands.at;
    const ef_extents extents = parameters->extents;
    const int guide = ef_present(operands[EF_SOFTMAX_RESULT]) ? EF_SOFTMAX_RESULT : EF_SOFTMAX_X;
    const bool across =
        ef_densest_axis(operands[guide],
                        (ef_extents){1, extents.rows, ef_max(extents.columns, 1)}) == EF_ROW_AXIS;
    parameters->layout.across = across;
    it->whole = across ? (ef_extents){extents.batch, extents.columns, extents.rows} : extents;
    for (int slot = 0; across && slot < EF_SOFTMAX_SLOTS; slot++)
        operands[slot] = ef_transposed(operands[slot]);
}

static bool is_copyable(const planner *it, int slot) {
    const ef_operand_table *table = &it->parameters->operands;
    return it->plan->copyable >> slot & 1 && table->at[slot].dtype == it->plan->element &&
           table->at[slot].column_stride == 1;
}

static void choose_leader(planner *it) {
    static const int slots[] = {EF_SOFTMAX_RESULT, EF_SOFTMAX_X, EF_SOFTMAX_DY};
    for (int i = 2; i >= 0; i--)
        if (is_copyable(it, slots[i])) {
            it->parameters->layout.leader = slots[i];
            it->leader = it->parameters->operands.at[slots[i]];
        }
}

/* Whether each element lies as far past 16 bytes in both, and the runs that are joined are so in
 * both. */
static bool follows_leader(const planner *it, int slot) {
    const ef_operand_table *table = &it->parameters->operands;
    const ef_softmax_layout *layout = &it->parameters->layout;
    const ef_matrix own = table->at[slot], leader = it->leader;
    if (layout->joined >= 1 && own.row_stride != leader.row_stride) return false;
    if (layout->joined == 2 && layout->batch > 1 && own.batch_stride != leader.batch_stride)
        return false;
    int64_t bits = (own.row_stride ^ leader.row_stride) | (own.batch_stride ^ leader.batch_stride);
    for (int axis = 0; axis < table->outer_axes; axis++)
        bits |= table->outer[axis].strides[slot] ^ table->outer[axis].strides[layout->leader];
    return bits % it->width == 0 &&
           ((uintptr_t)own.data ^ (uintptr_t)leader.data) % EF_VECTOR_BYTES == 0;
}

/* The bitwise or of the leader's offsets, in elements, at which a batch entry can start. */
static int64_t entry_bits(const planner *it) {
    if (!ef_present(it->leader)) return 0;
    const ef_softmax_parameters *parameters = it->parameters;
    return (int64_t)(((uintptr_t)it->leader.data / (uintptr_t)it->size |
                      ef_batch_stride_bits(&parameters->operands, parameters->layout.leader)) %
                     EF_VECTOR_BYTES);
}

/* ---- Teams ----------------------------------------------------------------------------------- */

static int64_t tile_rows(const ef_softmax_layout *layout) {
    return layout->across ? layout->length : layout->lines;
}

static int64_t tile_columns(const ef_softmax_layout *layout) {
    return layout->across ? layout->lines : layout->length;
}

static bool has_whole_rows(const ef_softmax_parameters *parameters) {
    return parameters->sums && parameters->extents.columns > 0 &&
           tile_columns(&parameters->layout) == parameters->extents.columns;
}

/* Makes the smallest team that holds a row's `items` in registers, if that fits in a warp. */
static bool hold(planner *it, int64_t items, int64_t width, ef_softmax_method method) {
    ef_softmax_teams *teams = &it->parameters->teams;
    const int64_t most =
        ef_tuning("held", EF_SOFTMAX_HELD) / (width == 1 ? 2 : it->plan->inputs) / width;
    const int bits = ef_bits_for(ef_divide_up(items, most));
    const int limit = it->parameters->layout.across ? ef_tuning("acrossbits", 0)
                                                    : ef_tuning("holdbits", EF_WARP_BITS);
    if (!has_whole_rows(it->parameters) || it->size == 8 || bits > limit) return false;
    teams->method = method;
    teams->rank_bits = bits;
    teams->held = (int32_t)(ef_divide_up(items, INT64_C(1) << bits) * width);
    return true;
}

/* Lanes that lie side by side across the rows meet in no bank, but are idle if rows run out. */
static int choose_first_bit(const planner *it) {
    const ef_softmax_layout *layout = &it->parameters->layout;
    const ef_softmax_teams *teams = &it->parameters->teams;
    if (!layout->across) return 0;
    if (teams->method == EF_SWEEP_ACROSS)
        return (int)ef_min(
            __builtin_ctz((unsigned)layout->line_pitch / EF_SOFTMAX_ABREAST),
            floor_bits(ef_min(BANK_BYTES / (EF_SOFTMAX_ABREAST * it->size), teams->count)));
    int bit = EF_WARP_BITS;
    while (ef_tuning("lanes", 75) * ef_round_up(teams->count, 1 << bit) >
           100 * (int64_t)teams->count)
        bit--;
    return bit;
}

/* All but the first bit, which depends on the pitch. */
static void choose_method(planner *it) {
    const ef_softmax_layout *layout = &it->parameters->layout;
    ef_softmax_teams *teams = &it->parameters->teams;
    const int64_t columns = tile_columns(layout);
    const int64_t starts = entry_bits(it) | it->leader.row_stride;
    *teams = (ef_softmax_teams){.method = EF_SWEEP_SINGLES};
    if (it->size == 8) return;
    if (layout->across) {
        if (!hold(it, columns, 1, EF_HOLD_SINGLES) && starts % EF_SOFTMAX_ABREAST == 0 &&
            (!layout->joined || layout->length % EF_SOFTMAX_ABREAST == 0))
            teams->method = EF_SWEEP_ACROSS;
    } else if (layout->joined && layout->ragged) {
        hold(it, columns, 1, EF_HOLD_SINGLES);
    } else {
        const int64_t head = starts % it->width ? it->width - 1 : 0;
        if (!hold(it, ef_divide_up(head + columns, it->width), it->width, EF_HOLD_VECTORS))
            teams->method = EF_SWEEP_VECTORS;
    }
}

static void form_teams(planner *it) {
    const ef_softmax_layout *layout = &it->parameters->layout;
    ef_softmax_teams *teams = &it->parameters->teams;
    const int64_t abreast = teams->method == EF_SWEEP_ACROSS ? EF_SOFTMAX_ABREAST : 1;
    teams->per_entry = (int32_t)ef_divide_up(tile_rows(layout), abreast);
    teams->per_entry_reciprocal = (uint32_t)ef_divide_up(INT64_C(1) << 31, teams->per_entry);
    teams->count = teams->per_entry * layout->batch;
    teams->merge_bits = (int32_t)ef_min(
        ef_max(it->thread_bits - ef_bits_for(teams->count * abreast), 0), EF_WARP_BITS);
    if (teams->method >= EF_HOLD_SINGLES) return;

    /* As small as keeps the threads busy, since members cost shuffles. */
    const int64_t items =
        tile_columns(layout) / (teams->method == EF_SWEEP_VECTORS ? it->width : 1);
    teams->first_bit = choose_first_bit(it);
    const int spare =
        it->thread_bits - (int)ef_max(floor_bits(teams->count * 4 / 3), teams->first_bit);
    teams->rank_bits = (int32_t)ef_max(ef_min(spare, floor_bits(items / 2)), 0);
}

/* ---- Shared memory --------------------------------------------------------------------------- */

/* 8 lanes read vectors at once. If they are of several teams, those must start in different banks.
 */
static int64_t spread_over_banks(const planner *it, int64_t pitch) {
    const ef_softmax_teams *teams = &it->parameters->teams;
    const int64_t members = INT64_C(1) << teams->rank_bits;
    if (teams->method != EF_HOLD_VECTORS || members >= BANK_BYTES / EF_VECTOR_BYTES ||
        !ef_tuning("spread", 1))
        return pitch;
    const int64_t vectors = (pitch + it->width / 2) / it->width;
    return pitch + (congruent(vectors, members, 2 * members) - vectors) * it->width;
}

static void choose_pitches(planner *it) {
    ef_softmax_layout *layout = &it->parameters->layout;
    const int64_t width = it->width, stride = it->leader.row_stride;
    /* Copies move whole vectors, so no two runs may share one. */
    int64_t slack = entry_bits(it) % width ? width - 1 : 0;
    if (stride % width) slack = 2 * (width - 1);
    const int64_t line_pitch = spread_over_banks(
        it, layout->joined ? layout->length : congruent(layout->length + slack, stride, width));
    if (line_pitch != layout->length) layout->joined = 0;

    int64_t batch_pitch = layout->lines * line_pitch;
    if (layout->joined < 2 && layout->ragged) batch_pitch += 2 * width;
    if (layout->joined < 2) batch_pitch = congruent(batch_pitch, it->leader.batch_stride, width);
    layout->line_pitch = (int32_t)line_pitch;
    layout->batch_pitch = (int32_t)batch_pitch;
    layout->size = (int32_t)ef_round_up(
        layout->batch * batch_pitch + (layout->ragged ? 2 * width : 0), BANK_BYTES / it->size);
}

static int count_joined(const planner *it, bool ragged) {
    const ef_softmax_layout *layout = &it->parameters->layout;
    const ef_matrix leader = it->leader;
    if (!ef_present(leader) || layout->length != it->whole.columns ||
        leader.row_stride != layout->length)
        return 0;
    if (!layout->across && ragged &&
        (layout->length > ef_tuning("flat", MAX_FLAT_ROW) || layout->length % it->width == 0))
        return 0;
    return layout->lines == it->whole.rows && it->parameters->operands.outer_axes == 0 &&
                   leader.batch_stride == it->whole.rows * it->whole.columns
               ? 2
               : 1;
}

static int32_t reserve(int64_t *used, int64_t bytes) {
    const int64_t start = *used;
    *used += ef_round_up(bytes, EF_VECTOR_BYTES);
    return (int32_t)start;
}

/* Everything that follows from the tile's extents. Returns the bytes of shared memory. */
static int64_t lay_out(planner *it, int64_t batch, int64_t rows, int64_t columns) {
    ef_softmax_parameters *parameters = it->parameters;
    ef_softmax_layout *layout = &parameters->layout;
    layout->batch = (int32_t)batch;
    layout->lines = (int32_t)(layout->across ? columns : rows);
    layout->length = (int32_t)(layout->across ? rows : columns);
    layout->ragged = (entry_bits(it) | it->leader.row_stride | it->whole.columns) % it->width != 0;
    layout->joined = count_joined(it, layout->ragged);
    choose_method(it);
    choose_pitches(it);
    form_teams(it);

    const ef_softmax_teams *teams = &parameters->teams;
    const bool held = teams->method >= EF_HOLD_SINGLES;
    const int64_t real = it->size == 8 ? 8 : 4;
    const int64_t places =
        (int64_t)teams->count * (teams->method == EF_SWEEP_ACROSS ? EF_SOFTMAX_ABREAST : 1);
    const int64_t terms = real * EF_SOFTMAX_TERMS, sum = real * 2;
    const int64_t warps = INT64_C(1)
                          << ef_max(teams->first_bit + teams->rank_bits - EF_WARP_BITS, 0);
    int64_t used = it->plan->inputs * it->size * layout->size;
    parameters->starts_at = reserve(&used, parameters->operands.outer_axes
                                               ? batch * EF_SOFTMAX_SLOTS * (int64_t)sizeof(char *)
                                               : 0);
    parameters->terms_at =
        reserve(&used, held && !parameters->prepares ? 0 : (places + EF_SOFTMAX_ABREAST) * terms);
    parameters->warp_sums_at =
        reserve(&used, (held ? parameters->records : parameters->sums) ? places * warps * sum : 0);
    parameters->block_sums_at =
        reserve(&used, parameters->meeting == EF_MEET_IN_CLUSTER ? places * sum : 0);
    return used;
}

static ef_line_threads spread_threads(const planner *it, int64_t batch, int64_t lines,
                                      int64_t places, int least_line_bits) {
    const int line_bits = ef_bits_for(lines);
    int place_bits =
        (int)ef_min(ef_bits_for(places), it->thread_bits - ef_min(line_bits, least_line_bits));
    if (batch > 1 && lines == 1)
        place_bits = (int)ef_min(place_bits, ef_max(it->thread_bits - floor_bits(batch), 3));
    return (ef_line_threads){place_bits, (int32_t)ef_min(line_bits, it->thread_bits - place_bits)};
}

static void plan_transfers(planner *it) {
    ef_softmax_layout *layout = &it->parameters->layout;
    for (int slot = 0; slot < EF_SOFTMAX_SLOTS; slot++)
        if (ef_present(it->leader) && is_copyable(it, slot) && follows_leader(it, slot))
            layout->copied |= 1U << slot;

    const int64_t batch = layout->joined == 2 ? 1 : layout->batch;
    const int64_t runs = layout->joined ? 1 : layout->lines;
    const int64_t run = (int64_t)layout->length * (layout->lines / runs) * (layout->batch / batch);
    /* A thread's runs are 8 apart at least, and so equally aligned. */
    layout->copiers = spread_threads(it, batch, runs, ef_divide_up(run, it->width), 3);
    layout->converters =
        spread_threads(it, layout->batch, layout->lines,
                       ef_divide_up(layout->length, ef_tuning("convert", 4) * EF_CHUNK), 0);
}

/* ---- Tiles ----------------------------------------------------------------------------------- */

static int64_t column_bytes(const planner *it, int64_t rows) {
    return rows * it->size * it->plan->inputs;
}

/* The fewest rows of a tile. Across them, that is as many as make lines worth reading. */
static int64_t least_rows(const planner *it) {
    const ef_extents extents = it->parameters->extents;
    if (!it->parameters->layout.across) return 1;
    int64_t rows = ef_tuning("line", LINE_BYTES) / it->size;
    if (ef_times(extents.columns, column_bytes(it, rows)) >
        (int64_t)MAX_CLUSTER * ef_tuning("most", MAX_TILE_BYTES >> 10) << 10)
        rows = ef_tuning("narrow", LINE_BYTES / 2) / it->size;
    return extents.rows < 2 * rows ? extents.rows : rows;
}

static int64_t blocks_per_multiprocessor(const planner *it) {
    return ef_max(
        ef_min(EF_SOFTMAX_RESIDENT_THREADS >> it->thread_bits,
               it->device->shared_bytes / (it->tile_bytes * 9 / 8 + BLOCK_OVERHEAD_BYTES)),
        1);
}

/* Into how many parts to cut `bytes` of columns, and how those meet. This looks at no address. */
static int64_t choose_parts(const ef_call *call, planner *it, int64_t bytes, int64_t row_tiles,
                            int64_t rows) {
    ef_softmax_parameters *parameters = it->parameters;
    const int64_t wanted = ef_divide_up(bytes, it->tile_bytes);
    const int64_t resident = it->device->multiprocessors * blocks_per_multiprocessor(it);
    const int64_t cluster = it->device->major >= 9 ? ef_tuning("cluster", MAX_CLUSTER) : 1;
    const int64_t most = (int64_t)ef_tuning("most", MAX_TILE_BYTES >> 10) << 10;
    if (bytes <= it->tile_bytes * ef_tuning("alone", 14) / 10) return 1;
    if (!parameters->sums) return wanted;
    if (!ef_present(parameters->operands.at[EF_SOFTMAX_RESULT]) && row_tiles >= resident) return 1;

    const int64_t mailbox_bytes =
        2 * resident * ef_round_up(rows, EF_SOFTMAX_ABREAST) * 2 * (it->size == 8 ? 8 : 4);
    if (bytes <= cluster * most || mailbox_bytes > call->block_bytes) {
        if (cluster > 1) parameters->meeting = EF_MEET_IN_CLUSTER;
        return ef_min(ef_tuning("power", 0) ? 1 << ef_bits_for(wanted) : wanted, cluster);
    }
    parameters->meeting = EF_MEET_IN_MEMORY;
    it->plan->mailbox_bytes = mailbox_bytes;
    /* Too few rows to fill the GPU are cut finer, and otherwise as many blocks as can be are used.
     */
    const int64_t groups = ef_max(ef_min(resident / wanted, row_tiles), 1);
    it->plan->grid.blocks = resident / groups * groups;
    return resident / groups;
}

/* Rows that are shared among blocks, or are taken in turns. */
static int64_t cut_columns(planner *it, int64_t rows, int64_t parts, int64_t limit) {
    ef_softmax_parameters *parameters = it->parameters;
    const int64_t unit = parameters->layout.across ? 1 : BANK_BYTES / it->size;
    const int64_t share = ef_divide_up(parameters->extents.columns, parts);
    const int64_t bytes = share * column_bytes(it, rows);
    parameters->turns = bytes <= limit ? 1 : ef_divide_up(bytes, it->tile_bytes);
    for (;; parameters->turns += ef_divide_up(parameters->turns, 2)) {
        const int64_t used =
            lay_out(it, 1, rows, ef_round_up(ef_divide_up(share, parameters->turns), unit));
        if (used <= limit) return used;
    }
}

/* Whole rows, as many as fill the tile. Returns 0 if not even the fewest fit. */
static int64_t gather_rows(planner *it, int64_t least, int64_t limit) {
    const ef_softmax_parameters *parameters = it->parameters;
    const ef_extents extents = parameters->extents;
    const int64_t columns = ef_max(extents.columns, 1);
    const int64_t unit = parameters->layout.across ? ef_min(least, 2 * it->width) : 1;
    int64_t most_entries = extents.batch;
    if (parameters->operands.outer_axes) most_entries = ef_min(most_entries, MAX_LISTED_ENTRIES);

    for (int64_t room = ef_max(it->tile_bytes / column_bytes(it, columns), least);;) {
        /* Whole turns of the teams, whose number is a power of two. */
        const int64_t grain = INT64_C(1) << ef_min(floor_bits(room / 2), it->thread_bits);
        room = ef_max(room / grain * grain, least);
        const int64_t rows =
            extents.rows <= room
                ? extents.rows
                : ef_max(parameters->layout.across ? even_piece(extents.rows, room, unit) : room,
                         1);
        const int64_t batch = ef_max(ef_min(room / extents.rows, most_entries), 1);
        const int64_t used = lay_out(it, batch, rows, columns);
        if (room == least) return used <= limit ? used : 0;
        if (used <= it->tile_bytes * 3 / 2) return used;
        room = ef_min(room, rows * batch) * 3 / 4;
        room = ef_max(room, least);
    }
}

/* Batch entries that are not evenly spaced must be equally aligned to share a tile, or else be
 * converted. */
static void reconcile_outer_axes(planner *it) {
    const ef_softmax_parameters *parameters = it->parameters;
    if (parameters->operands.outer_axes && parameters->layout.batch > 1 &&
        ef_batch_stride_bits(&parameters->operands, parameters->layout.leader) %
            (uint64_t)it->width)
        it->leader = (ef_matrix){0};
}

void ef_plan_softmax(const ef_call *call, ef_softmax_parameters *parameters,
                     ef_softmax_plan *plan) {
    planner it = {.device = ef_cuda_device_of(call),
                  .parameters = parameters,
                  .plan = plan,
                  .size = ef_element_size(plan->element),
                  .width = EF_VECTOR_BYTES / ef_element_size(plan->element),
                  .thread_bits = ef_bits_for(ef_tuning("threads", THREADS))};
    const ef_extents extents = parameters->extents;
    const int64_t all_bytes =
        ef_times(extents.batch * extents.rows, ef_times(extents.columns, column_bytes(&it, 1)));
    it.tile_bytes = ef_max(ef_min(all_bytes / (2 * (int64_t)it.device->multiprocessors),
                                  (int64_t)ef_tuning("tile", TILE_BYTES >> 10) << 10),
                           MIN_TILE_BYTES);
    orient(&it);
    choose_leader(&it);

    const int64_t rows = least_rows(&it);
    const int64_t bytes = ef_times(extents.columns, column_bytes(&it, rows));
    const int64_t parts =
        choose_parts(call, &it, bytes, extents.batch * ef_divide_up(extents.rows, rows), rows);
    const bool in_memory = parameters->meeting == EF_MEET_IN_MEMORY;
    const int64_t limit = ef_min(
        in_memory ? it.device->shared_bytes / blocks_per_multiprocessor(&it) - BLOCK_OVERHEAD_BYTES
                  : INT64_MAX,
        EF_SOFTMAX_SHARED_BYTES);

    int64_t used = 0;
    parameters->turns = 1;
    if (parts == 1 && bytes <= limit) {
        used = gather_rows(&it, rows, limit);
        const bool copies = ef_present(it.leader);
        reconcile_outer_axes(&it);
        if (copies && !ef_present(it.leader)) used = gather_rows(&it, rows, limit);
    }
    if (!used) used = cut_columns(&it, rows, parts, limit);
    plan_transfers(&it);

    const ef_softmax_layout *layout = &parameters->layout;
    /* Without a sum, every tile is a job of its own. */
    parameters->parts = ef_divisor_of(parameters->sums ? parts : parts * parameters->turns);
    if (!parameters->sums) parameters->turns = 1;
    parameters->row_tiles = ef_divisor_of(ef_divide_up(extents.rows, tile_rows(layout)));
    parameters->jobs = ef_divide_up(extents.batch, layout->batch) * parameters->row_tiles.value *
                       parameters->parts.value;

    const int32_t cluster = parameters->meeting == EF_MEET_IN_CLUSTER ? (int32_t)parts : 1;
    plan->grid = (ef_cuda_grid){
        .blocks =
            ef_min(parameters->jobs, in_memory ? plan->grid.blocks : INT32_MAX / cluster * cluster),
        .threads = 1 << it.thread_bits,
        .shared_bytes = (int32_t)used,
        .cluster = cluster,
        .cooperative = in_memory,
        .early = !in_memory,
    };
}
