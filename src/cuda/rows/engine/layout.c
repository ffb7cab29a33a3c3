#include "cuda/rows/engine/layout.h"

#include <stdlib.h>

enum {
    MAX_FLAT_ROW = 64, /* up to here, rows that end within a vector are not worth padding */
    MIN_DIRECT_RAGGED_ROW = 1024,
    CONVERTED_PIECES = 4, /* of a thread in each line, whose address it must work out */
    MAX_LANES = 320,      /* and so threads, in a plain tile of whole lines */
};

/* The operands that pass through the tile. The first is the best to align it like. */
enum { TILED_SLOTS = 3 };
static const int tiled_slots[TILED_SLOTS] = {EF_ROW_RESULT, EF_ROW_X, EF_ROW_X2};

/* ---- The direction of lines, and what is copied ---------------------------------------------- */

static void orient(ef_row_planner *it) {
    ef_row_parameters *parameters = it->parameters;
    ef_matrix *operands = parameters->operands.at;
    const ef_extents extents = parameters->extents;
    const int guide = ef_present(operands[EF_ROW_RESULT]) ? EF_ROW_RESULT : EF_ROW_X;
    const bool across =
        ef_densest_axis(operands[guide],
                        (ef_extents){1, extents.rows, ef_max(extents.columns, 1)}) == EF_ROW_AXIS;
    parameters->layout.across = across;
    it->whole = across ? (ef_extents){extents.batch, extents.columns, extents.rows} : extents;
    for (int slot = 0; across && slot < EF_TABLE_SLOTS; slot++)
        operands[slot] = ef_transposed(operands[slot]);
}

static bool is_copyable(const ef_row_planner *it, int slot) {
    const ef_operand_table *table = &it->parameters->operands;
    return it->copyable >> slot & 1 && table->at[slot].dtype == it->element &&
           table->at[slot].column_stride == 1;
}

/* An operand that is copied makes the best leader. Along the rows any dense one will do, since it
 * can then be converted in vectors. */
static int merit_as_leader(const ef_row_planner *it, int slot) {
    const ef_matrix matrix = it->parameters->operands.at[slot];
    if (is_copyable(it, slot)) return 2;
    return !it->parameters->layout.across && ef_present(matrix) && matrix.column_stride == 1;
}

void ef_orient_tiles(ef_row_planner *it) {
    ef_row_parameters *parameters = it->parameters;
    orient(it);
    it->plain = parameters->reduces && it->size < 8 && !it->operation->is_general_only &&
                !parameters->operands.outer_axes && parameters->extents.columns > 0;
    for (int i = 0, best = 0; i < TILED_SLOTS; i++) {
        const int slot = tiled_slots[i], merit = merit_as_leader(it, slot);
        if (ef_present(parameters->operands.at[slot]) && !is_copyable(it, slot)) it->plain = false;
        if (merit <= best) continue;
        best = merit;
        parameters->layout.leader = slot;
        it->leader = parameters->operands.at[slot];
    }
}

/* Whether each element lies as far past 16 bytes in both, and the runs that are joined are so in
 * both. */
static bool follows_leader(const ef_row_planner *it, int slot) {
    const ef_operand_table *table = &it->parameters->operands;
    const ef_row_layout *layout = &it->parameters->layout;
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
static int64_t entry_bits(const ef_row_planner *it) {
    if (!ef_present(it->leader)) return 0;
    const ef_row_parameters *parameters = it->parameters;
    return (int64_t)(((uintptr_t)it->leader.data / (uintptr_t)ef_element_size(it->leader.dtype) |
                      ef_batch_stride_bits(&parameters->operands, parameters->layout.leader)) %
                     EF_SECTOR_BYTES);
}

/* ---- Threads per row ------------------------------------------------------------------------ */

static bool has_whole_rows(const ef_row_parameters *parameters) {
    return parameters->reduces && parameters->extents.columns > 0 &&
           ef_tile_columns(&parameters->layout) == parameters->extents.columns;
}

/* Makes the smallest row group that holds a row's `items` in registers, if that fits in a warp. */
static bool hold(ef_row_planner *it, int64_t items, int64_t width, ef_row_method method) {
    ef_row_mapping *mapping = &it->parameters->mapping;
    const int bits = ef_bits_for(ef_divide_up(items, EF_ROW_HELD_FROM_TILE / width));
    /* Across the rows, a group has bank conflicts unless the lines are short and uneven. */
    const ef_row_layout *layout = &it->parameters->layout;
    const bool narrow = layout->joined && layout->ragged && layout->length < 32;
    const int limit = layout->across ? 1 + narrow : EF_WARP_BITS;
    if (it->operation->is_general_only || !has_whole_rows(it->parameters) || it->size == 8 ||
        bits > limit)
        return false;
    mapping->method = method;
    mapping->group_bits = bits;
    mapping->held = (int32_t)(ef_divide_up(items, INT64_C(1) << bits) * width);
    return true;
}

static void choose_method(ef_row_planner *it) {
    const ef_row_layout *layout = &it->parameters->layout;
    ef_row_mapping *mapping = &it->parameters->mapping;
    const int64_t columns = ef_tile_columns(layout);
    const int64_t head = (entry_bits(it) | it->leader.row_stride) % it->width ? it->width - 1 : 0;
    const bool singles = it->size == 8 || (layout->joined && layout->ragged);
    *mapping = (ef_row_mapping){.method = layout->across ? EF_SWEEP_ACROSS
                                          : singles      ? EF_SWEEP_SINGLES
                                                         : EF_SWEEP_ALONG};
    if (mapping->method != EF_SWEEP_ALONG)
        hold(it, columns, 1, EF_HOLD_SINGLES);
    else if (!layout->ragged || columns <= MAX_FLAT_ROW) /* or padding would take most time */
        hold(it, ef_divide_up(head + columns, it->width), it->width, EF_HOLD_VECTORS);
}

/* Of a sweep's vectors. */
static int64_t swept_width(const ef_row_planner *it) {
    const ef_row_method method = it->parameters->mapping.method;
    if (method == EF_SWEEP_ALONG) return it->width;
    return method == EF_SWEEP_ACROSS && it->size < 8 ? EF_ROW_ABREAST : 1;
}

/* The fewest lines that, with their gaps, are a whole number of `multiple` elements. */
static int64_t count_period(const ef_row_layout *layout, int64_t multiple) {
    return multiple / ef_alignment(layout->line_pitch, multiple);
}

/* How many lines the lanes span: enough to occupy the threads, but leaving each a few vectors. */
static int64_t choose_spanned_lines(ef_row_planner *it) {
    const ef_row_layout *layout = &it->parameters->layout;
    const int64_t width = swept_width(it), period = count_period(layout, width);
    const int64_t threads = INT64_C(1) << it->thread_bits;
    if (it->plain && !layout->joined && layout->batch == 1) {
        const int64_t head = (entry_bits(it) | layout->line_pitch) % width ? width - 1 : 0;
        const int bits = (int)ef_max(ef_bits_for(ef_divide_up(head + layout->length, width)), 2);
        it->parameters->mapping.group_bits = bits;
        if (period << bits <= threads) return threads >> bits;
    }

    const int64_t line = (int64_t)layout->batch * layout->line_pitch;
    const int64_t lines = ef_min(width * threads / line, layout->lines / 4);
    /* Whole sectors, which can be stored directly, are worth a few threads. */
    const int64_t sectors = lines - lines % count_period(layout, EF_SECTOR_BYTES / it->size);
    if (layout->joined && 4 * sectors > 3 * lines) return sectors;
    /* A plain block gets a thread for each lane, and one input leaves registers for a few more. */
    const bool barely = lines < 2 * period && 2 * period * line <= width * threads * 9 / 8;
    if (it->plain && layout->joined && it->inputs == 1 && barely) return 2 * period;
    return ef_max(lines - lines % period, period);
}

static void form_lanes(ef_row_planner *it) {
    ef_row_mapping *mapping = &it->parameters->mapping;
    const int64_t pitch = it->parameters->layout.line_pitch;
    mapping->partial_sums = (int32_t)choose_spanned_lines(it);
    mapping->lanes = ef_small_divisor_of(mapping->partial_sums * pitch / swept_width(it));
    mapping->line_pitch = ef_small_divisor_of(pitch);
}

static void map_threads(ef_row_planner *it) {
    const ef_row_layout *layout = &it->parameters->layout;
    ef_row_mapping *mapping = &it->parameters->mapping;
    mapping->per_entry = ef_small_divisor_of(ef_tile_rows(layout));
    mapping->rows = mapping->per_entry.value * layout->batch;
    if (mapping->method == EF_SWEEP_ACROSS) {
        form_lanes(it);
        return;
    }
    if (mapping->method < EF_HOLD_SINGLES) {
        /* As few threads per row as keeps all busy, since each doubling costs a shuffle. */
        const int spare = it->thread_bits - ef_floor_bits(mapping->rows * 4 / 3);
        const int64_t items = layout->length / swept_width(it);
        mapping->group_bits = (int32_t)ef_max(ef_min(spare, ef_floor_bits(items / 2)), 0);
    }
    mapping->partial_sums = 1 << ef_max(mapping->group_bits - EF_WARP_BITS, 0);
}

/* ---- Shared memory --------------------------------------------------------------------------- */

/* Where a warp reads `span` elements in each of several places that are `pitch` apart, lengthens
 * the pitch by whole vectors until those start in different banks. */
static int64_t spread_over_banks(const ef_row_planner *it, int64_t pitch, int64_t span) {
    const int64_t read = INT64_C(1) << ef_bits_for(ef_divide_up(span, it->width));
    if (read >= EF_BANK_BYTES / EF_VECTOR_BYTES) return pitch;
    const int64_t vectors = (pitch + it->width / 2) / it->width;
    return pitch + (ef_congruent(vectors, read, 2 * read) - vectors) * it->width;
}

/* Copies move whole vectors, so no two runs may share one. */
static void choose_line_pitch(ef_row_planner *it) {
    ef_row_layout *layout = &it->parameters->layout;
    const int64_t width = it->width, stride = it->leader.row_stride;
    const int64_t slack = (stride | entry_bits(it)) % width ? width - 1 : 0;
    layout->line_pitch =
        (int32_t)(layout->joined ? layout->length
                                 : ef_congruent(layout->length + slack, stride, width));
}

/* Once the threads are mapped. */
static void finish_pitches(ef_row_planner *it) {
    ef_row_layout *layout = &it->parameters->layout;
    const ef_row_mapping *mapping = &it->parameters->mapping;
    /* Rows that are held are read once, which is not worth giving up one long run for. */
    if (mapping->method == EF_SWEEP_ALONG ||
        (mapping->method == EF_HOLD_VECTORS && !layout->joined)) {
        layout->line_pitch =
            (int32_t)spread_over_banks(it, layout->line_pitch, it->width << mapping->group_bits);
        if (layout->line_pitch != layout->length) layout->joined = 0;
    }

    const int64_t dense = (int64_t)layout->lines * layout->line_pitch,
                  margin = layout->ragged ? 2 * it->width : 0;
    int64_t pitch = ef_congruent(dense + margin, it->leader.batch_stride, it->width);
    const int64_t span =
        (int64_t)layout->line_pitch *
        (mapping->method == EF_SWEEP_ACROSS ? mapping->partial_sums : 1 << mapping->group_bits);
    /* Lanes that cover half of the banks are not worth giving up a plain tile for. */
    const bool tolerable =
        it->plain && mapping->method == EF_SWEEP_ACROSS && 2 * span * it->size >= EF_BANK_BYTES;
    const bool spreads =
        layout->across && !tolerable && dense * it->size >= 2 * (int64_t)EF_BANK_BYTES;
    if (spreads) pitch = spread_over_banks(it, pitch, span);
    /* No vector of a sweep may reach into the next entry. */
    const bool apart =
        mapping->method == EF_SWEEP_ACROSS && (entry_bits(it) | dense) % swept_width(it) != 0;
    if (layout->joined == 2 && !apart && (!spreads || spread_over_banks(it, dense, span) == dense))
        pitch = dense;
    else if (layout->joined == 2)
        layout->joined = 1;
    layout->batch_pitch = (int32_t)pitch;
    layout->size = (int32_t)ef_round_up(layout->batch * pitch + margin, EF_BANK_BYTES / it->size);
}

static int count_joined(const ef_row_planner *it, bool ragged) {
    const ef_row_layout *layout = &it->parameters->layout;
    const ef_matrix leader = it->leader;
    if (!ef_present(leader) || layout->length != it->whole.columns ||
        leader.row_stride != layout->length)
        return 0;
    if (!layout->across && ragged &&
        (layout->length > MAX_FLAT_ROW || layout->length % it->width == 0))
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

int64_t ef_lay_out_tile(ef_row_planner *it, int64_t batch, int64_t rows, int64_t columns) {
    ef_row_parameters *parameters = it->parameters;
    ef_row_layout *layout = &parameters->layout;
    layout->batch = (int32_t)batch;
    layout->lines = (int32_t)(layout->across ? columns : rows);
    layout->length = (int32_t)(layout->across ? rows : columns);
    layout->ragged = (entry_bits(it) | it->leader.row_stride | it->whole.columns) % it->width != 0;
    layout->joined = count_joined(it, layout->ragged);
    choose_method(it);
    choose_line_pitch(it);
    map_threads(it);
    finish_pitches(it);

    const ef_row_mapping *mapping = &parameters->mapping;
    const bool held = mapping->method >= EF_HOLD_SINGLES;
    const int64_t terms = it->operation->terms_reals * ef_max(it->size, sizeof(float));
    const int64_t sum = ef_sum_bytes(it), places = mapping->rows, warps = mapping->partial_sums;
    /* Where a tile is part of one row, each warp may post a sum of its own. */
    const int64_t posted = !layout->across && places == 1 ? it->parts * warps : it->parts * places;
    const int64_t kept = parameters->cross_cta == EF_CROSS_CTA_CLUSTER ? posted : warps;
    int64_t used = it->inputs * it->size * layout->size;
    parameters->starts_at = reserve(&used, parameters->operands.outer_axes
                                               ? batch * EF_TABLE_SLOTS * (int64_t)sizeof(char *)
                                               : 0);
    parameters->terms_at = reserve(&used, held && !parameters->prepares ? 0 : (places + 1) * terms);
    parameters->warp_sums_at = reserve(
        &used, (held ? parameters->records : parameters->reduces) ? places * warps * sum : 0);
    parameters->block_sums_at = reserve(&used, kept * sum);
    return used;
}

/* ---- Transfers ------------------------------------------------------------------------------- */

static ef_line_threads spread_threads(const ef_row_planner *it, int64_t batch, int64_t lines,
                                      int64_t places, int least_line_bits) {
    const int line_bits = ef_bits_for(lines);
    int place_bits =
        (int)ef_min(ef_bits_for(places), it->thread_bits - ef_min(line_bits, least_line_bits));
    if (batch > 1 && lines == 1)
        place_bits = (int)ef_min(place_bits, ef_max(it->thread_bits - ef_floor_bits(batch), 3));
    return (ef_line_threads){place_bits, (int32_t)ef_min(line_bits, it->thread_bits - place_bits)};
}

/* Worth it where the lanes of a warp fill whole sectors, and few vectors are cut short. */
static bool stores_directly(const ef_row_planner *it) {
    const ef_row_layout *layout = &it->parameters->layout;
    const ef_row_mapping *mapping = &it->parameters->mapping;
    if (!(layout->copied >> EF_ROW_RESULT & 1)) return false;
    if (mapping->method == EF_SWEEP_ALONG)
        return layout->ragged ? layout->length >= MIN_DIRECT_RAGGED_ROW : mapping->group_bits >= 2;
    if (!it->plain) return false;
    const int64_t length = layout->length;
    const int64_t ends = layout->joined ? (length * mapping->partial_sums) |
                                              (length * layout->lines) | (length * it->whole.rows)
                                        : length | it->leader.row_stride | it->whole.columns;
    return (entry_bits(it) | ends) * it->size % EF_SECTOR_BYTES == 0;
}

static bool stays_plain(const ef_row_planner *it) {
    const ef_row_parameters *parameters = it->parameters;
    const ef_row_layout *layout = &parameters->layout;
    const ef_row_mapping *mapping = &parameters->mapping;
    for (int i = 0; i < TILED_SLOTS; i++)
        if (is_copyable(it, tiled_slots[i]) && !(layout->copied >> tiled_slots[i] & 1))
            return false;
    if (mapping->method == EF_SWEEP_ALONG)
        return mapping->rows == 1 && mapping->group_bits == it->thread_bits;
    if (mapping->method != EF_SWEEP_ACROSS || parameters->turns > 1 ||
        ef_spreads_row_blocks(parameters) || (layout->batch > 1 && layout->joined < 2))
        return false;
    if (layout->joined) return mapping->lanes.value * layout->batch <= MAX_LANES;
    /* The step between a lane's results must fit in 32 bits. */
    const int64_t stride = parameters->operands.at[EF_ROW_RESULT].row_stride;
    return mapping->partial_sums << mapping->group_bits == 1 << it->thread_bits &&
           llabs(stride) < INT32_MAX / EF_VECTOR_BYTES / EF_ROW_MAX_THREADS;
}

/* Tiles cannot overlap if one would overwrite what the next reads. */
static int64_t choose_overlap(const ef_row_planner *it) {
    const ef_row_layout *layout = &it->parameters->layout;
    const ef_matrix *operands = it->parameters->operands.at;
    if (!it->plain || !layout->across || layout->length >= it->whole.columns ||
        !(layout->copied >> EF_ROW_RESULT & 1) ||
        layout->length * it->size < 2 * (int64_t)EF_SECTOR_BYTES)
        return 0;
    for (int slot = 0; slot < EF_TABLE_SLOTS; slot++)
        if (slot != EF_ROW_RESULT && operands[slot].data == operands[EF_ROW_RESULT].data) return 0;
    const int64_t sector = EF_SECTOR_BYTES / it->size;
    return sector - ef_alignment(entry_bits(it) | it->leader.row_stride | layout->length, sector);
}

void ef_find_end(ef_row_parameters *parameters, int slot, ef_extents whole) {
    const ef_operand_table *table = &parameters->operands;
    const ef_matrix matrix = table->at[slot];
    int64_t reach = ef_max((whole.rows - 1) * matrix.row_stride, 0) + whole.columns;
    int64_t batch = whole.batch, stride = matrix.batch_stride;
    for (int axis = 0; axis < table->outer_axes; axis++) {
        const int64_t extent = table->outer[axis].inner_extent.value;
        reach += ef_max((extent - 1) * stride, 0);
        batch /= extent;
        stride = table->outer[axis].strides[slot];
    }
    reach += ef_max((batch - 1) * stride, 0);
    parameters->ends[slot] = matrix.data + reach * ef_element_size(matrix.dtype);
}

void ef_plan_transfers(ef_row_planner *it) {
    ef_row_layout *layout = &it->parameters->layout;
    for (int slot = 0; slot < EF_TABLE_SLOTS; slot++)
        if (ef_present(it->leader) && is_copyable(it, slot) && follows_leader(it, slot))
            layout->copied |= 1U << slot;
    if (layout->copied >> EF_ROW_X & 1) ef_find_end(it->parameters, EF_ROW_X, it->whole);
    if (layout->copied >> EF_ROW_X2 & 1) ef_find_end(it->parameters, EF_ROW_X2, it->whole);
    it->plain = it->plain && stays_plain(it);
    layout->led = ef_present(it->leader);
    layout->direct = stores_directly(it);
    layout->overlap = (int32_t)choose_overlap(it);

    const int64_t batch = layout->joined == 2 ? 1 : layout->batch;
    const int64_t runs = layout->joined ? 1 : layout->lines;
    const int64_t run = (int64_t)layout->length * (layout->lines / runs) * (layout->batch / batch);
    /* A thread's runs are so far apart that all start equally far into a sector. */
    layout->copiers = spread_threads(it, batch, runs, ef_divide_up(run, it->width),
                                     it->leader.row_stride % 2 ? 4 : 3);
    const int64_t converters =
        ef_max(ef_divide_up(layout->length, (int64_t)CONVERTED_PIECES * EF_ROW_CONVERTED),
               ef_min(layout->length / it->width, 4));
    layout->converters = spread_threads(it, layout->batch, layout->lines, converters, 0);
}
