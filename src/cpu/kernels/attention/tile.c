#include "cpu/kernels/attention/tile.h"

#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/gemm/dots.h"
#include "cpu/kernels/rows/scoring.h"
#include "cpu/vector/functions.h"

enum {
    MAX_TILE_ROWS = 768,
    MAX_TILE_KEYS = 512,
};

_Static_assert((int)EF_MAX_DOTTED_ROWS <= (int)EF_DOT_ROWS, "a band of dots is one tile");

/* ---- Planning -------------------------------------------------------------------------------- */

ef_tile_sizes ef_size_tiles(const ef_attention_problem *problem, int64_t row_floats, int64_t band,
                            int64_t key_floats) {
    const int64_t head_dims = problem->head_dim + problem->value_head_dim;
    const int64_t unit_rows = ef_group_size(problem) * problem->max_queries;
    const int64_t rows = ef_min(row_floats / head_dims, MAX_TILE_ROWS);
    const int64_t keys = ef_confine(key_floats / head_dims / 64 * 64, 64, MAX_TILE_KEYS);
    band = ef_min(band, unit_rows);
    return (ef_tile_sizes){band * ef_confine(rows / band, 1, ef_divide_up(unit_rows, band)), band,
                           ef_min(keys, ef_round_up(problem->max_keys, EF_KEY_GROUP))};
}

int64_t ef_count_cycles(const ef_attention_problem *problem) {
    /* Reading a key costs about as much as multiplying it with this many rows. */
    const int64_t rows = problem->batch * problem->heads * problem->queries +
                         16 * problem->batch * problem->key_heads;
    const int64_t head_dims = problem->head_dim + problem->value_head_dim + 16;
    return ef_times(ef_times(rows, problem->max_keys + 32), head_dims) / (2 * (int64_t)EF_LANES);
}

int64_t ef_count_longest_rows(const ef_attention_problem *problem) {
    if (!problem->query_starts.dtype) return problem->queries * ef_group_size(problem);
    int64_t longest = 0;
    for (int64_t i = 0; i < problem->sequences; i++)
        longest = ef_max(longest, ef_sequence_at(problem, i).queries);
    return longest * ef_group_size(problem);
}

/* ---- Rows ------------------------------------------------------------------------------------ */

static ef_region region_of(const ef_query_tile *tile, ef_strand strand, int64_t column,
                           int64_t columns) {
    return (ef_region){strand.head, tile->sequence.first_query + strand.first_query, column,
                       strand.rows, columns};
}

static ef_floats rows_of(const ef_query_tile *tile, ef_strand strand, ef_floats block) {
    return (ef_floats){ef_row_of(block, strand.index), block.stride * tile->group};
}

void ef_read_rows(const ef_query_tile *tile, const ef_heads *tensor, int64_t columns,
                  ef_floats block) {
    const ef_matrix entry = ef_entry_of(tensor, tile->sequence.batch);
    for (int64_t index = 0; index < ef_count_strands(tile); index++) {
        const ef_strand strand = ef_strand_at(tile, index);
        const ef_region region = region_of(tile, strand, 0, columns);
        ef_read_block(&entry, &region, rows_of(tile, strand, block));
    }
}

void ef_deposit_rows(const ef_query_tile *tile, const ef_heads *tensor, bool add, int64_t columns,
                     ef_floats block) {
    const ef_matrix entry = ef_entry_of(tensor, tile->sequence.batch);
    for (int64_t index = 0; index < ef_count_strands(tile); index++) {
        const ef_strand strand = ef_strand_at(tile, index);
        const ef_region region = region_of(tile, strand, 0, columns);
        ef_deposit_block(&entry, add, &region, rows_of(tile, strand, block));
    }
}

void ef_fill_rows(const ef_heads *tensor, int64_t batch, ef_region region, float value) {
    enum { RUN = 256 };
    if (!tensor->dtype || region.rows == 0) return;
    const ef_matrix entry = ef_entry_of(tensor, batch);
    float run[RUN];
    for (int j = 0; j < RUN; j++) run[j] = value;
    for (const int64_t end = region.column + region.columns; region.column < end;
         region.column += RUN) {
        region.columns = ef_min(RUN, end - region.column);
        ef_write_block(&entry, &region, (ef_floats){run, 0});
    }
}

void ef_fill_unowned_rows(const ef_attention_problem *problem, bool of_keys, const ef_heads *tensor,
                          int64_t columns, float value) {
    const ef_integers starts = of_keys ? problem->key_starts : problem->query_starts;
    if (!starts.dtype) return;
    const int64_t rows = of_keys ? problem->keys : problem->queries;
    const int64_t first = ef_integer_at(starts, 0), end = ef_integer_at(starts, problem->sequences);
    for (int64_t head = 0; head < (of_keys ? problem->key_heads : problem->heads); head++) {
        ef_fill_rows(tensor, 0, (ef_region){head, 0, 0, first, columns}, value);
        ef_fill_rows(tensor, 0, (ef_region){head, end, 0, rows - end, columns}, value);
    }
}

/* ---- Keys ------------------------------------------------------------------------------------ */

static ef_key_tile load_keys(const ef_query_tile *tile, const ef_heads *tensor, ef_range keys,
                             int64_t columns, bool in_place, bool transposes, ef_floats spare) {
    ef_matrix entry = ef_entry_of(tensor, tile->sequence.batch);
    ef_region region = ef_key_region(tile, keys, columns);
    if (in_place && entry.column_stride == 1)
        return (ef_key_tile){ef_corner(&entry, &region),
                             keys.first,
                             columns,
                             entry.row_stride * ef_element_size(entry.dtype),
                             entry.dtype,
                             false};
    if (transposes) {
        entry = ef_transposed(entry);
        region = ef_transposed_region(region);
    }
    ef_read_block(&entry, &region, spare);
    return (ef_key_tile){(const char *)spare.data,
                         keys.first,
                         columns,
                         spare.stride * (int64_t)sizeof(float),
                         EF_F32,
                         transposes};
}

static int64_t count_unit_rows(const ef_query_tile *tile) {
    return tile->sequence.queries * ef_group_size(tile->problem);
}

ef_key_tile ef_transpose_keys(const ef_query_tile *tile, const ef_heads *tensor, ef_range keys,
                              int64_t columns, ef_floats spare) {
    return load_keys(tile, tensor, keys, columns, count_unit_rows(tile) <= EF_MAX_DOTTED_ROWS, true,
                     spare);
}

ef_key_tile ef_stack_keys(const ef_query_tile *tile, const ef_heads *tensor, ef_range keys,
                          int64_t columns, ef_floats spare) {
    const bool whole_panels = columns % (tensor->dtype == EF_F32 ? EF_LANES : EF_TILE_COLUMNS) == 0;
    return load_keys(tile, tensor, keys, columns,
                     whole_panels && count_unit_rows(tile) <= EF_MAX_STREAMED_ROWS, false, spare);
}

static ef_strip strip_at(const ef_key_tile *b, ef_range keys) {
    const int64_t step = b->transposed ? (int64_t)sizeof(float) : b->stride;
    return (ef_strip){
        .b = b->data + (keys.first - b->first) * step, .b_dtype = b->dtype, .b_stride = b->stride};
}

void ef_multiply_keys(int64_t rows, ef_floats a, const ef_key_tile *b, ef_range keys,
                      ef_floats products, ef_lookahead *ahead) {
    ef_strip strip = strip_at(b, keys);
    if (!b->transposed) {
        ef_multiply_dots(&(ef_dots){.streamed = {(char *)strip.b, b->stride},
                                    .dtype = b->dtype,
                                    .streamed_rows = ef_length(keys),
                                    .held_rows = rows,
                                    .k = b->columns,
                                    .sums = products},
                         a);
        return;
    }
    strip.rows = rows;
    strip.columns = ef_length(keys);
    strip.k = b->columns;
    strip.a = a;
    strip.sums = products;
    strip.ahead = ahead;
    ef_multiply_tiles(&strip, EF_TILE_COLUMNS * sizeof(float));
}

void ef_sum_keys(int64_t rows, ef_floats weights, const ef_key_tile *b, ef_range keys,
                 ef_floats sums, ef_lookahead *ahead) {
    ef_strip strip = strip_at(b, keys);
    strip.rows = rows;
    strip.columns = b->columns;
    strip.k = ef_length(keys);
    strip.a = weights;
    strip.sums = sums;
    strip.continues = true;
    strip.ahead = ahead;
    ef_multiply_tiles(&strip, EF_TILE_COLUMNS * ef_element_size(b->dtype));
}

/* ---- Prefetching ----------------------------------------------------------------------------- */

static void add_upcoming(ef_upcoming *upcoming, const ef_query_tile *tile, const ef_heads *tensor,
                         ef_region region) {
    const ef_matrix entry = ef_entry_of(tensor, tile->sequence.batch);
    upcoming->spans[upcoming->count++] = ef_span_of(&entry, &region);
}

ef_upcoming ef_upcoming_keys(const ef_query_tile *tile, ef_range bounds, int64_t tile_keys) {
    ef_upcoming upcoming = {0};
    if (tile->rows == 0) return upcoming;
    const ef_attention_problem *problem = tile->problem;
    const ef_range seen = ef_keys_seen(tile, bounds);
    const ef_range keys = ef_key_tile_at(seen.first, seen.end, tile_keys);
    add_upcoming(&upcoming, tile, &problem->k, ef_key_region(tile, keys, problem->head_dim));
    add_upcoming(&upcoming, tile, &problem->v, ef_key_region(tile, keys, problem->value_head_dim));
    return upcoming;
}

/* Of the first head only: grouped heads have more work to hide their reading behind. */
void ef_add_upcoming_rows(ef_upcoming *upcoming, const ef_query_tile *tile, const ef_heads *tensor,
                          int64_t columns) {
    if (tile->rows > 0)
        add_upcoming(upcoming, tile, tensor, region_of(tile, ef_strand_at(tile, 0), 0, columns));
}

ef_lookahead *ef_expect_shares(ef_lookahead *ahead, ef_upcoming *upcoming, int64_t shares,
                               int64_t all) {
    ef_clear_lookahead(ahead);
    for (int i = 0; i < upcoming->count; i++) {
        const ef_span span = upcoming->spans[i];
        ef_expect(ahead, ef_part_of_span(span, span.count * upcoming->done / all,
                                         span.count * shares / all));
    }
    upcoming->done = shares;
    return ahead;
}

/* ---- Scores ---------------------------------------------------------------------------------- */

static void cap_scores(float softcap, int64_t rows, int64_t columns, ef_floats scores,
                       ef_floats slopes) {
    for (int64_t i = 0; i < rows; i++)
        for (int64_t j = 0; j < columns; j += EF_LANES) {
            const ef_vector ratio = ef_load(ef_row_of(scores, i) + j) / softcap;
            ef_store(ef_row_of(scores, i) + j, ef_tanh(ratio) * softcap);
            if (slopes.data) ef_store(ef_row_of(slopes, i) + j, ef_slope(EF_TANH, ratio));
        }
}

/* Leaves only the columns of `shown`, which may be empty or reach beyond the row. */
static void hide_others(float *row, int64_t columns, ef_range shown) {
    const ef_vector hidden = ef_splat(-INFINITY);
    const int64_t first = ef_confine(shown.first, 0, columns);
    int64_t j = 0;
    for (; j + EF_LANES <= first; j += EF_LANES) ef_store(row + j, hidden);
    if (j < first)
        ef_store(row + j, ef_choose(ef_first_lanes((int)(first - j)), hidden, ef_load(row + j)));

    const int64_t end = ef_confine(shown.end, 0, columns);
    j = end & -EF_LANES;
    if (j < columns) ef_store(row + j, ef_keep_up_to(ef_load(row + j), end - j, -INFINITY));
    for (j += EF_LANES; j < columns; j += EF_LANES) ef_store(row + j, hidden);
}

static void hide_unseen(const ef_query_tile *band, ef_strand strand, ef_range keys,
                        ef_floats scores) {
    const ef_attention_problem *problem = band->problem;
    const int64_t first = strand.first_query, end = first + strand.rows;
    if (ef_length(keys) % EF_LANES == 0 &&
        ef_visible_keys(problem, &band->sequence, first, first + 1).end >= keys.end &&
        ef_visible_keys(problem, &band->sequence, end - 1, end).first <= keys.first)
        return;
    for (int64_t query = first; query < end; query++) {
        const ef_range seen = ef_visible_keys(problem, &band->sequence, query, query + 1);
        hide_others(ef_row_of(scores, query - first), ef_length(keys),
                    (ef_range){seen.first - keys.first, seen.end - keys.first});
    }
}

void ef_finish_scores(const ef_query_tile *band, ef_range keys, ef_floats scores,
                      ef_floats slopes) {
    const ef_attention_problem *problem = band->problem;
    if (problem->softcap > 0)
        cap_scores((float)problem->softcap, band->rows, ef_length(keys), scores, slopes);
    for (int64_t index = 0; index < ef_count_strands(band); index++) {
        const ef_strand strand = ef_strand_at(band, index);
        const ef_floats rows = rows_of(band, strand, scores);
        const ef_region region =
            region_of(band, strand, band->sequence.first_key + keys.first, ef_length(keys));
        if (problem->bias.dtype) {
            ef_epilogue addition = {.scale = 1};
            ef_add_op(&addition, EF_OP_ADD, ef_entry_of(&problem->bias, band->sequence.batch));
            ef_apply_ops(&addition, &region, rows);
        }
        if (problem->mask.dtype) {
            const ef_matrix mask = ef_entry_of(&problem->mask, band->sequence.batch);
            ef_mask_block(&mask, &region, -INFINITY, rows);
        }
        hide_unseen(band, strand, keys, rows);
    }
}

/* `words` has a query's half of each draw: 16 bits for a key, and 16 for the one 8 further on. */
static void spread_draws(const uint32_t *restrict words, int64_t draws, uint32_t threshold,
                         float *restrict kept) {
    enum { HALF = EF_KEY_GROUP / 2 };
    for (int64_t first = 0; first < draws; first += HALF, kept += EF_KEY_GROUP) {
        for (int i = 0; i < HALF; i++) kept[i] = (words[first + i] & 0xFFFF) >= threshold ? 1 : 0;
        for (int i = 0; i < HALF; i++) kept[HALF + i] = words[first + i] >> 16 >= threshold ? 1 : 0;
    }
}

void ef_draw_dropout(const ef_query_tile *band, ef_range keys, ef_floats kept) {
    const uint32_t threshold = band->problem->dropout_threshold;
    const int64_t draws = ef_round_up(ef_length(keys), EF_KEY_GROUP) / 2;
    for (int64_t index = 0; index < ef_count_strands(band); index++) {
        const ef_strand strand = ef_strand_at(band, index);
        const ef_floats rows = rows_of(band, strand, kept);
        const uint64_t stream = ef_dropout_stream(band->problem, band->sequence_index, strand.head);
        for (int64_t i = 0; i < strand.rows; i++) {
            const int64_t query = strand.first_query + i;
            const bool is_second = query & 8;
            if (is_second && i >= 8) continue; /* done with its partner */
            uint32_t words[2][MAX_TILE_KEYS / 2];
            const uint64_t counter = ef_dropout_counter(stream, query, keys.first);
            for (uint32_t j = 0; j < (uint32_t)draws; j++) {
                const uint64_t draw =
                    ef_philox(counter >> 32 << 32 | ((uint32_t)counter + j), (uint32_t)stream);
                words[0][j] = (uint32_t)draw;
                words[1][j] = (uint32_t)(draw >> 32);
            }
            spread_draws(words[is_second], draws, threshold, ef_row_of(rows, i));
            if (!is_second && i + 8 < strand.rows)
                spread_draws(words[1], draws, threshold, ef_row_of(rows, i + 8));
        }
    }
}
