#include "cpu/kernels/attention/band.h"

#include "cpu/vector/functions.h"

/* The band is also the K of the GEMMs for dk and dv, so it is taller than the forward's. */
enum { BAND = 48, ROW_FLOATS = 49152, KEY_FLOATS = 16384 };

ef_tile_sizes ef_size_gradient_tiles(const ef_attention_problem *problem) {
    return ef_size_tiles(problem, ROW_FLOATS, BAND, KEY_FLOATS);
}

ef_band_scratch ef_carve_band_scratch(const ef_attention_problem *problem, ef_tile_sizes sizes,
                                      ef_arena *arena) {
    ef_band_scratch room = {0};
    room.q = ef_carve(arena, sizes.rows, problem->head_dim);
    room.dy = ef_carve(arena, sizes.rows, problem->value_head_dim);
    room.y = ef_carve(arena, sizes.band, problem->value_head_dim);
    room.lses = ef_carve(arena, 1, sizes.rows).data;
    room.remainders = ef_carve(arena, 1, sizes.rows).data;
    room.terms = ef_carve(arena, 1, sizes.rows).data;
    room.k_columns = ef_carve(arena, problem->head_dim, sizes.keys);
    room.v_columns = ef_carve(arena, problem->value_head_dim, sizes.keys);
    room.weights = ef_carve(arena, sizes.band, sizes.keys);
    room.dscores = ef_carve(arena, sizes.band, sizes.keys);
    if (problem->softcap > 0) room.slopes = ef_carve(arena, sizes.band, sizes.keys);
    if (problem->dropout_state.dtype) room.kept = ef_carve(arena, sizes.band, sizes.keys);
    room.band = sizes.band;
    return room;
}

static void multiply_dy_and_y(const ef_band_scratch *room, const ef_query_tile *tile) {
    const int64_t value_head_dim = tile->problem->value_head_dim;
    for (int64_t first = 0; first < tile->rows; first += room->band) {
        const ef_query_tile band = ef_subtile(tile, first, room->band);
        ef_read_rows(&band, &tile->problem->y, value_head_dim, room->y);
        for (int64_t i = 0; i < band.rows; i++) {
            const float *dy = ef_row_of(room->dy, first + i), *y = ef_row_of(room->y, i);
            ef_vector sum = ef_zero();
            for (int64_t j = 0; j < value_head_dim; j += EF_LANES)
                sum = ef_fma(ef_load(dy + j), ef_load(y + j), sum);
            room->terms[first + i] = ef_lane_sum(sum);
        }
    }
}

static float value_or_zero(const float *value) { return value ? *value : 0; }

void ef_start_rows(const ef_band_scratch *room, const ef_attention_gradient *gradient,
                   const ef_query_tile *tile) {
    const ef_attention_problem *problem = &gradient->forward;
    ef_read_rows(tile, &problem->q, problem->head_dim, room->q);
    ef_read_rows(tile, &gradient->dy, problem->value_head_dim, room->dy);
    multiply_dy_and_y(room, tile);
    ef_scale_rows(room->q, tile->rows, problem->head_dim, (float)problem->scale);
    ef_scale_rows(room->dy, tile->rows, problem->value_head_dim, (float)problem->dropout_scale);
    for (int64_t index = 0; index < ef_count_strands(tile); index++) {
        const ef_strand strand = ef_strand_at(tile, index);
        for (int64_t i = 0, row = index; i < strand.rows; i++, row += tile->group) {
            const float lse = value_or_zero(ef_statistic_at(&problem->lse, tile, strand, i));
            room->lses[row] = lse == INFINITY ? NAN : lse;
            room->remainders[row] =
                value_or_zero(ef_statistic_at(&problem->lse_remainder, tile, strand, i));
            room->terms[row] -= value_or_zero(ef_statistic_at(&gradient->dlse, tile, strand, i));
            if (lse != -INFINITY) continue;
            /* A row that saw no key gets weights of 0, and even its NaNs add nothing. */
            room->lses[row] = INFINITY;
            room->remainders[row] = room->terms[row] = 0;
            ef_clear_rows(ef_block_at(room->q, row, 0), 1);
            ef_clear_rows(ef_block_at(room->dy, row, 0), 1);
        }
    }
}

void ef_start_keys(ef_band_scratch *room, const ef_query_tile *tile, ef_range keys) {
    const ef_attention_problem *problem = tile->problem;
    room->k = ef_transpose_keys(tile, &problem->k, keys, problem->head_dim, room->k_columns);
    room->v = ef_transpose_keys(tile, &problem->v, keys, problem->value_head_dim, room->v_columns);
}

/* In place, from scores and from the weights' gradient. Either of the last two may be null. */
EF_INLINE void differentiate_row(const ef_band_scratch *room, int64_t i, int64_t row,
                                 int64_t columns, const float *kept, const float *slopes) {
    float *weights = ef_row_of(room->weights, i), *dscores = ef_row_of(room->dscores, i);
    const float lse = room->lses[row], remainder = room->remainders[row], term = room->terms[row];
    for (int64_t j = 0; j < columns; j += EF_LANES) {
        const ef_vector score = ef_load(weights + j);
        const ef_mask hidden = ef_less(score, ef_splat(-FLT_MAX));
        const ef_vector p = ef_exp_nonpositive((score - lse) - remainder);
        ef_vector weight = p, dweight = ef_load(dscores + j);
        if (kept) {
            weight *= ef_load(kept + j);
            dweight *= ef_load(kept + j);
        }
        ef_vector dscore = p * (dweight - term);
        if (slopes) dscore *= ef_load(slopes + j);
        ef_store(weights + j, ef_choose(hidden, ef_zero(), weight));
        ef_store(dscores + j, ef_choose(hidden, ef_zero(), dscore));
    }
}

static const float *row_or_null(ef_floats block, int64_t row) {
    return block.data ? ef_row_of(block, row) : NULL;
}

void ef_differentiate_band(const ef_band_scratch *room, const ef_query_tile *band, int64_t first,
                           ef_range keys, bool before_softcap) {
    const ef_floats slopes = before_softcap ? room->slopes : (ef_floats){0};
    ef_lookahead ahead;
    ef_clear_lookahead(&ahead);
    ef_multiply_keys(band->rows, ef_block_at(room->dy, first, 0), &room->v, keys, room->dscores,
                     &ahead);
    ef_multiply_keys(band->rows, ef_block_at(room->q, first, 0), &room->k, keys, room->weights,
                     &ahead);
    ef_finish_scores(band, keys, room->weights, slopes);
    if (room->kept.data) ef_draw_dropout(band, keys, room->kept);
    for (int64_t i = 0; i < band->rows; i++)
        if (room->kept.data || slopes.data)
            differentiate_row(room, i, first + i, ef_length(keys), row_or_null(room->kept, i),
                              row_or_null(slopes, i));
        else
            differentiate_row(room, i, first + i, ef_length(keys), NULL, NULL);
}
