#include "cuda/softmax_layout.h"

#include <stdlib.h>

enum {
    MAX_FLAT_ROW = 64, /* up to here, rows that end within a vector are not worth padding */
    MIN_DIRECT_RAGGED_ROW = 1024,
    CONVERTED_CHUNKS = 4, /* of a thread in each line, whose address it must work out */
};

/* The least number from `least` on that is congruent to `like`, modulo a power of two. */
static int64_t congruent(int64_t least, int64_t like, int64_t modulus) {
    return least + ((like - least) & (modulus - 1));
}

/* ---- The direction of lines, and what is copied ---------------------------------------------- */

static void orient(ef_softmax_planner *it) {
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

static bool is_copyable(const ef_softmax_planner *it, int slot) {
    const ef_operand_table *table = &it->parameters->operands;
    return it->copyable >> slot & 1 && table->at[slot].dtype == it->element &&
           table->at[slot].column_stride == 1;
}

void ef_orient_tiles(ef_softmax_planner *it) {
    orient(it);
    static const int slots[] = {EF_SOFTMAX_RESULT, EF_SOFTMAX_X, EF_SOFTMAX_DY};
    for (int i = 2; i >= 0; i--)
        if (is_copyable(it, slots[i])) {
            it->parameters->layout.leader = slots[i];
            it->leader = it->parameters->operands.at[slots[i]];
        }
}

/* Whether each element lies as far past 16 bytes in both, and the runs that are joined are so in
 * both. */
static bool follows_leader(const ef_softmax_planner *it, int slot) {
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
static int64_t entry_bits(const ef_softmax_planner *it) {
    if (!ef_present(it->leader)) return 0;
    const ef_softmax_parameters *parameters = it->parameters;
    return (int64_t)(((uintptr_t)it->leader.data / (uintptr_t)it->size |
                      ef_batch_stride_bits(&parameters->operands, parameters->layout.leader)) %
                     EF_VECTOR_BYTES);
}

/* ---- Teams ----------------------------------------------------------------------------------- */

static bool has_whole_rows(const ef_softmax_parameters *parameters) {
    return parameters->sums && parameters->extents.columns > 0 &&
           ef_tile_columns(&parameters->layout) == parameters->extents.columns;
}

/* Makes the smallest team that holds a row's `items` in registers, if that fits in a warp. */
static bool hold(ef_softmax_planner *it, int64_t items, int64_t width, ef_softmax_method method) {
    ef_softmax_teams *teams = &it->parameters->teams;
    const int bits = ef_bits_for(ef_divide_up(items, EF_SOFTMAX_HELD_FROM_TILE / width));
    const int limit = it->parameters->layout.across ? 1 : EF_WARP_BITS;
    if (!has_whole_rows(it->parameters) || it->size == 8 || bits > limit) return false;
    teams->method = method;
    teams->rank_bits = bits;
    teams->held = (int32_t)(ef_divide_up(items, INT64_C(1) << bits) * width);
    return true;
}

/* Lanes that lie side by side across the rows meet in no bank, but are idle if rows run out. */
static int choose_first_bit(const ef_softmax_planner *it) {
    const ef_softmax_layout *layout = &it->parameters->layout;
    const ef_softmax_teams *teams = &it->parameters->teams;
    if (!layout->across) return 0;
    if (teams->method == EF_SWEEP_ACROSS)
        return (int)ef_min(
            __builtin_ctz((unsigned)layout->line_pitch / EF_SOFTMAX_ABREAST),
            ef_floor_bits(ef_min(EF_BANK_BYTES / (EF_SOFTMAX_ABREAST * it->size), teams->count)));
    if (layout->joined && teams->per_entry < 3 * (1 << EF_WARP_BITS) / 4)
        return __builtin_ctz((unsigned)teams->per_entry);
    int bit = EF_WARP_BITS;
    while (3 * ef_round_up(teams->count, 1 << bit) > 4 * (int64_t)teams->count) bit--;
    return bit;
}

/* Whether the tile is one aligned run of rows, of which each vector holds several. */
static bool packs_rows(const ef_softmax_planner *it) {
    const ef_softmax_parameters *parameters = it->parameters;
    const ef_softmax_layout *layout = &parameters->layout;
    return it->size == 2 && (layout->length == 2 || layout->length == 4) &&
           has_whole_rows(parameters) && !parameters->prepares && !parameters->records &&
           (layout->joined == 2 || layout->batch == 1) &&
           (entry_bits(it) | (int64_t)layout->lines * layout->length) % it->width == 0;
}

/* All but the first bit, which depends on the pitch. */
static void choose_method(ef_softmax_planner *it) {
    const ef_softmax_layout *layout = &it->parameters->layout;
    ef_softmax_teams *teams = &it->parameters->teams;
    const int64_t columns = ef_tile_columns(layout);
    const int64_t starts = entry_bits(it) | it->leader.row_stride;
    *teams = (ef_softmax_teams){.method = EF_SWEEP_SINGLES};
    if (it->size == 8) return;
    if (layout->across) {
        if (!hold(it, columns, 1, EF_HOLD_SINGLES) && starts % EF_SOFTMAX_ABREAST == 0 &&
            (!layout->joined || layout->length % EF_SOFTMAX_ABREAST == 0))
            teams->method = EF_SWEEP_ACROSS;
    } else if (layout->joined && layout->ragged) {
        hold(it, columns, 1, EF_HOLD_SINGLES);
        if (packs_rows(it)) teams->method = EF_HOLD_ROWS;
    } else {
        const int64_t head = starts % it->width ? it->width - 1 : 0;
        /* Members that hold so few elements would spend more time on padding than on them. */
        if ((layout->ragged && columns > MAX_FLAT_ROW) ||
            !hold(it, ef_divide_up(head + columns, it->width), it->width, EF_HOLD_VECTORS))
            teams->method = EF_SWEEP_VECTORS;
    }
}

static void form_teams(ef_softmax_planner *it) {
    const ef_softmax_layout *layout = &it->parameters->layout;
    ef_softmax_teams *teams = &it->parameters->teams;
    const int64_t abreast = teams->method == EF_SWEEP_ACROSS ? EF_SOFTMAX_ABREAST : 1;
    teams->per_entry = (int32_t)ef_divide_up(ef_tile_rows(layout), abreast);
    teams->per_entry_reciprocal = (uint32_t)ef_divide_up(INT64_C(1) << 31, teams->per_entry);
    teams->count = teams->per_entry * layout->batch;
    teams->merge_bits = (int32_t)ef_min(
        ef_max(it->thread_bits - ef_bits_for(teams->count * abreast), 0), EF_WARP_BITS);
    if (teams->method >= EF_HOLD_SINGLES) return;

    /* As small as keeps the threads busy, since members cost shuffles. */
    const int64_t items =
        ef_tile_columns(layout) / (teams->method == EF_SWEEP_VECTORS ? it->width : 1);
    teams->first_bit = choose_first_bit(it);
    const int spare =
        it->thread_bits - (int)ef_max(ef_floor_bits(teams->count * 4 / 3), teams->first_bit);
    teams->rank_bits = (int32_t)ef_max(ef_min(spare, ef_floor_bits(items / 2)), 0);
}

/* ---- Shared memory --------------------------------------------------------------------------- */

/* Where a warp reads `span` elements in each of several places that are `pitch` apart, lengthens
 * the pitch by whole vectors until those start in different banks. */
static int64_t spread_over_banks(const ef_softmax_planner *it, int64_t pitch, int64_t span) {
    const int64_t read = INT64_C(1) << ef_bits_for(ef_divide_up(span, it->width));
    if (read >= EF_BANK_BYTES / EF_VECTOR_BYTES) return pitch;
    const int64_t vectors = (pitch + it->width / 2) / it->width;
    return pitch + (congruent(vectors, read, 2 * read) - vectors) * it->width;
}

/* Copies move whole vectors, so no two runs may share one. */
static void choose_line_pitch(ef_softmax_planner *it) {
    ef_softmax_layout *layout = &it->parameters->layout;
    const int64_t width = it->width, stride = it->leader.row_stride;
    const int64_t slack = stride % width ? 2 * (width - 1) : entry_bits(it) % width ? width - 1 : 0;
    layout->line_pitch =
        (int32_t)(layout->joined ? layout->length
                                 : congruent(layout->length + slack, stride, width));
}

/* Once the teams are formed. */
static void finish_pitches(ef_softmax_planner *it) {
    ef_softmax_layout *layout = &it->parameters->layout;
    const ef_softmax_teams *teams = &it->parameters->teams;
    /* Rows that are held are read once, which is not worth giving up one long run for. */
    if (teams->method == EF_SWEEP_VECTORS ||
        (teams->method == EF_HOLD_VECTORS && !layout->joined)) {
        layout->line_pitch =
            (int32_t)spread_over_banks(it, layout->line_pitch, it->width << teams->rank_bits);
        if (layout->line_pitch != layout->length) layout->joined = 0;
    }

    const int64_t dense = (int64_t)layout->lines * layout->line_pitch,
                  margin = layout->ragged ? 2 * it->width : 0;
    int64_t pitch = congruent(dense + margin, it->leader.batch_stride, it->width);
    const int64_t span = (int64_t)layout->line_pitch << teams->rank_bits;
    const bool spreads = layout->across && dense * it->size >= 2 * (int64_t)EF_BANK_BYTES;
    if (spreads) pitch = spread_over_banks(it, pitch, span);
    if (layout->joined == 2 && (!spreads || spread_over_banks(it, dense, span) == dense))
        pitch = dense;
    else if (layout->joined == 2)
        layout->joined = 1;
    layout->batch_pitch = (int32_t)pitch;
    layout->size = (int32_t)ef_round_up(layout->batch * pitch + margin, EF_BANK_BYTES / it->size);
}

static int count_joined(const ef_softmax_planner *it, bool ragged) {
    const ef_softmax_layout *layout = &it->parameters->layout;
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

int64_t ef_lay_out_tile(ef_softmax_planner *it, int64_t batch, int64_t rows, int64_t columns) {
    ef_softmax_parameters *parameters = it->parameters;
    ef_softmax_layout *layout = &parameters->layout;
    layout->batch = (int32_t)batch;
    layout->lines = (int32_t)(layout->across ? columns : rows);
    layout->length = (int32_t)(layout->across ? rows : columns);
    layout->ragged = (entry_bits(it) | it->leader.row_stride | it->whole.columns) % it->width != 0;
    layout->joined = count_joined(it, layout->ragged);
    choose_method(it);
    choose_line_pitch(it);
    form_teams(it);
    finish_pitches(it);

    const ef_softmax_teams *teams = &parameters->teams;
    const bool held = teams->method >= EF_HOLD_SINGLES;
    const int64_t real = it->size == 8 ? 8 : 4;
    const int64_t places =
        (int64_t)teams->count * (teams->method == EF_SWEEP_ACROSS ? EF_SOFTMAX_ABREAST : 1);
    const int64_t terms = real * EF_SOFTMAX_TERMS, sum = real * 2;
    const int64_t warps = INT64_C(1)
                          << ef_max(teams->first_bit + teams->rank_bits - EF_WARP_BITS, 0);
    int64_t used = it->inputs * it->size * layout->size;
    parameters->starts_at = reserve(&used, parameters->operands.outer_axes
                                               ? batch * EF_SOFTMAX_SLOTS * (int64_t)sizeof(char *)
                                               : 0);
    parameters->terms_at =
        reserve(&used, held && !parameters->prepares ? 0 : (places + EF_SOFTMAX_ABREAST) * terms);
    parameters->warp_sums_at =
        reserve(&used, (held ? parameters->records : parameters->sums) ? places * warps * sum : 0);
    parameters->block_sums_at =
        reserve(&used, parameters->meeting == EF_MEET_IN_CLUSTER ? it->parts * places * sum : 0);
    return used;
}

/* ---- Transfers ------------------------------------------------------------------------------- */

static ef_line_threads spread_threads(const ef_softmax_planner *it, int64_t batch, int64_t lines,
                                      int64_t places, int least_line_bits) {
    const int line_bits = ef_bits_for(lines);
    int place_bits =
        (int)ef_min(ef_bits_for(places), it->thread_bits - ef_min(line_bits, least_line_bits));
    if (batch > 1 && lines == 1)
        place_bits = (int)ef_min(place_bits, ef_max(it->thread_bits - ef_floor_bits(batch), 3));
    return (ef_line_threads){place_bits, (int32_t)ef_min(line_bits, it->thread_bits - place_bits)};
}

/* Worth it where the lanes of a warp fill whole sectors, and few vectors are cut short. */
static bool stores_directly(const ef_softmax_planner *it) {
    const ef_softmax_layout *layout = &it->parameters->layout;
    const ef_softmax_teams *teams = &it->parameters->teams;
    if (!(layout->copied >> EF_SOFTMAX_RESULT & 1)) return false;
    if (teams->method == EF_SWEEP_VECTORS)
        return layout->ragged ? layout->length >= MIN_DIRECT_RAGGED_ROW : teams->rank_bits >= 2;
    return teams->method == EF_SWEEP_ACROSS && it->whole.columns % EF_SOFTMAX_ABREAST == 0 &&
           (layout->joined || teams->first_bit >= 2) &&
           llabs(it->leader.row_stride) < INT32_MAX / EF_VECTOR_BYTES / EF_SOFTMAX_MAX_THREADS;
}

/* Past the slot's highest element. */
static const char *end_of(const ef_softmax_planner *it, int slot) {
    const ef_operand_table *table = &it->parameters->operands;
    const ef_matrix matrix = table->at[slot];
    int64_t reach = ef_max((it->whole.rows - 1) * matrix.row_stride, 0) + it->whole.columns;
    int64_t batch = it->whole.batch, stride = matrix.batch_stride;
    for (int axis = 0; axis < table->outer_axes; axis++) {
        const int64_t extent = table->outer[axis].inner_extent.value;
        reach += ef_max((extent - 1) * stride, 0);
        batch /= extent;
        stride = table->outer[axis].strides[slot];
    }
    return matrix.data + (reach + ef_max((batch - 1) * stride, 0)) * it->size;
}

void ef_plan_transfers(ef_softmax_planner *it) {
    ef_softmax_layout *layout = &it->parameters->layout;
    for (int slot = 0; slot < EF_SOFTMAX_SLOTS; slot++)
        if (ef_present(it->leader) && is_copyable(it, slot) && follows_leader(it, slot))
            layout->copied |= 1U << slot;
    if (layout->copied >> EF_SOFTMAX_X & 1) it->parameters->ends[0] = end_of(it, EF_SOFTMAX_X);
    if (layout->copied >> EF_SOFTMAX_DY & 1) it->parameters->ends[1] = end_of(it, EF_SOFTMAX_DY);
    layout->direct = stores_directly(it);

    const int64_t batch = layout->joined == 2 ? 1 : layout->batch;
    const int64_t runs = layout->joined ? 1 : layout->lines;
    const int64_t run = (int64_t)layout->length * (layout->lines / runs) * (layout->batch / batch);
    /* A thread's runs are 8 apart at least, and so equally aligned. */
    layout->copiers = spread_threads(it, batch, runs, ef_divide_up(run, it->width), 3);
    layout->converters =
        spread_threads(it, layout->batch, layout->lines,
                       ef_divide_up(layout->length, (int64_t)CONVERTED_CHUNKS * EF_CHUNK), 0);
}
