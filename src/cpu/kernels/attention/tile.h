/* What attention's forward and backward share: tiles of queries and of keys, and their scores.
 *
 * A unit is one key head of one sequence. Its rows are its queries, each for every head of the
 * group in turn, so grouped heads share one pass over the keys. A worker holds a tile of rows and a
 * tile of keys in its second-level cache, and takes the rows a band at a time against just the keys
 * that the band sees. Bands and key tiles lie at fixed places in a unit, so the bits of a result do
 * not depend on how the work is shared out. */
#ifndef EF_CPU_KERNELS_ATTENTION_TILE_H
#define EF_CPU_KERNELS_ATTENTION_TILE_H

#include "cpu/kernels/gemm/tile.h"

/* Ranges of keys start on multiples of this, which is whole vectors and whole blocks of dropout. */
enum { EF_KEY_GROUP = 16 };

/* Up to these many rows in a unit, copying k or v would cost more than it saves. */
enum { EF_MAX_DOTTED_ROWS = 4, EF_MAX_STREAMED_ROWS = 2 * EF_TILE_ROWS };

/* ---- Planning -------------------------------------------------------------------------------- */

typedef struct ef_tile_sizes {
    int64_t rows, band, keys; /* `rows` is a multiple of `band`, and `keys` of EF_KEY_GROUP */
} ef_tile_sizes;

/* The largest sizes that the problem can fill, in which its rows and its keys each take about that
 * many floats. */
ef_tile_sizes ef_size_tiles(const ef_attention_problem *problem, int64_t row_floats, int64_t band,
                            int64_t key_floats);

/* Roughly, for the forward. */
int64_t ef_count_cycles(const ef_attention_problem *problem);

/* The most rows that any unit has. It reads the lengths, so the call must be running. */
int64_t ef_count_longest_rows(const ef_attention_problem *problem);

/* The general path takes enormous heads, and limits on the workspace that are below one worker's.
 */
static inline bool ef_declines_attention(const ef_call *call, const ef_attention_problem *problem,
                                         int64_t scratch_bytes) {
    return ef_max(problem->head_dim, problem->value_head_dim) > EF_BUFFER_FLOATS ||
           (call->exec.max_workspace &&
            scratch_bytes > ef_max(call->block_bytes, EF_STACK_SCRATCH));
}

/* Deals out scratch. To measure it, start at ef_stand_in(0). */
typedef struct ef_arena {
    char *start;
    int64_t used;
} ef_arena;

/* Rows an odd number of cache lines apart, so that a column spreads over all of the cache. */
static inline ef_floats ef_carve(ef_arena *arena, int64_t rows, int64_t columns) {
    const int64_t lines = ef_divide_up(columns * (int64_t)sizeof(float), EF_CACHE_LINE) | 1;
    const ef_floats block = {(void *)(arena->start + arena->used),
                             lines * EF_CACHE_LINE / (int64_t)sizeof(float)};
    arena->used = ef_min(arena->used + ef_min(ef_times(rows, lines * EF_CACHE_LINE), EF_MAX_BYTES),
                         EF_MAX_BYTES);
    return block;
}

/* ---- Rows ------------------------------------------------------------------------------------ */

/* Row r is query r / group of head first_head + r % group. */
typedef struct ef_query_tile {
    const ef_attention_problem *problem;
    int64_t sequence_index;
    ef_sequence sequence;
    int64_t key_head, first_head, group;
    int64_t first_row, rows;
} ef_query_tile;

/* All the rows of a unit. */
static inline ef_query_tile ef_unit_at(const ef_attention_problem *problem, int64_t unit) {
    const int64_t index = unit / problem->key_heads, key_head = unit % problem->key_heads;
    const int64_t group = ef_group_size(problem);
    const ef_sequence sequence = ef_sequence_at(problem, index);
    return (ef_query_tile){problem,          index, sequence, key_head,
                           key_head * group, group, 0,        sequence.queries * group};
}

/* At most `rows` rows, from the tile's row `first` on. There may be none. */
static inline ef_query_tile ef_subtile(const ef_query_tile *tile, int64_t first, int64_t rows) {
    ef_query_tile part = *tile;
    part.first_row += first;
    part.rows = ef_confine(tile->rows - first, 0, rows);
    return part;
}

/* The rows of a tile that belong to one head: `index` and every group-th after it. */
typedef struct ef_strand {
    int64_t index, head, first_query, rows;
} ef_strand;

static inline int64_t ef_count_strands(const ef_query_tile *tile) {
    return ef_min(tile->group, tile->rows);
}

static inline ef_strand ef_strand_at(const ef_query_tile *tile, int64_t index) {
    const int64_t row = tile->first_row + index;
    if (tile->group == 1) return (ef_strand){0, tile->first_head, row, tile->rows};
    return (ef_strand){index, tile->first_head + row % tile->group, row / tile->group,
                       ef_divide_up(tile->rows - index, tile->group)};
}

/* The strand's element of an f32 tensor [B, H, Sq], for its row i. Null if that is absent. */
static inline float *ef_statistic_at(const ef_heads *tensor, const ef_query_tile *tile,
                                     ef_strand strand, int64_t i) {
    if (!tensor->dtype) return NULL;
    const int64_t row = tile->sequence.first_query + strand.first_query + i;
    return (float *)(void *)tensor->data +
           ef_row_offset(tensor, tile->sequence.batch, strand.head, row);
}

/* One entry of a tensor's batch, with the heads as the matrix's batch. */
static inline ef_matrix ef_entry_of(const ef_heads *tensor, int64_t batch) {
    return (ef_matrix){tensor->data + batch * tensor->batch_stride * ef_element_size(tensor->dtype),
                       tensor->head_stride, tensor->row_stride, tensor->column_stride,
                       tensor->dtype};
}

/* Between the tile's rows of a tensor and a padded block. Depositing uses the block up. */
void ef_read_rows(const ef_query_tile *tile, const ef_heads *tensor, int64_t columns,
                  ef_floats block);
void ef_deposit_rows(const ef_query_tile *tile, const ef_heads *tensor, bool add, int64_t columns,
                     ef_floats block);

/* Sets a region of one entry of a tensor, if that is present. The region's batch is a head. */
void ef_fill_rows(const ef_heads *tensor, int64_t batch, ef_region region, float value);

/* The same for the queries, or the keys, that a packed batch leaves before and after its sequences.
 */
void ef_fill_unowned_rows(const ef_attention_problem *problem, bool of_keys, const ef_heads *tensor,
                          int64_t columns, float value);

static inline void ef_clear_rows(ef_floats block, int64_t rows) {
    memset(block.data, 0, (size_t)(rows * block.stride) * sizeof(float));
}

/* ---- Keys ------------------------------------------------------------------------------------ */

static inline int64_t ef_length(ef_range range) { return range.end - range.first; }

/* The keys within `bounds` that any row of a tile sees, and those before them back to a group. */
static inline ef_range ef_keys_seen(const ef_query_tile *tile, ef_range bounds) {
    const int64_t last = (tile->first_row + tile->rows - 1) / tile->group;
    ef_range keys =
        ef_visible_keys(tile->problem, &tile->sequence, tile->first_row / tile->group, last + 1);
    keys = (ef_range){ef_max(keys.first, bounds.first), ef_min(keys.end, bounds.end)};
    if (tile->rows == 0 || keys.first >= keys.end) return (ef_range){0, 0};
    return (ef_range){keys.first & -EF_KEY_GROUP, keys.end};
}

/* The keys from `first` up to the end of their tile, or up to `end`. */
static inline ef_range ef_key_tile_at(int64_t first, int64_t end, int64_t tile_keys) {
    return (ef_range){first, ef_min(first / tile_keys * tile_keys + tile_keys, end)};
}

static inline ef_region ef_key_region(const ef_query_tile *tile, ef_range keys, int64_t columns) {
    return (ef_region){tile->key_head, tile->sequence.first_key + keys.first, 0, ef_length(keys),
                       columns};
}

/* Rows of k or v as the second factor of a GEMM: in place for a unit with few rows, and
 * otherwise as f32 in `spare`. */
typedef struct ef_key_tile {
    const char *data; /* of key `first` */
    int64_t first, columns;
    int64_t stride; /* in bytes */
    ef_dtype dtype;
    bool transposed;
} ef_key_tile;

/* For ef_multiply_keys, with `spare` [columns, keys]. */
ef_key_tile ef_transpose_keys(const ef_query_tile *tile, const ef_heads *tensor, ef_range keys,
                              int64_t columns, ef_floats spare);
/* For ef_sum_keys, with `spare` [keys, columns]. */
ef_key_tile ef_stack_keys(const ef_query_tile *tile, const ef_heads *tensor, ef_range keys,
                          int64_t columns, ef_floats spare);

/* products [rows, keys] = a [rows, columns] times the keys' transpose. */
void ef_multiply_keys(int64_t rows, ef_floats a, const ef_key_tile *b, ef_range keys,
                      ef_floats products, ef_lookahead *ahead);
/* sums [rows, columns] += weights [rows, keys] times the keys. */
void ef_sum_keys(int64_t rows, ef_floats weights, const ef_key_tile *b, ef_range keys,
                 ef_floats sums, ef_lookahead *ahead);

/* ---- Prefetching ----------------------------------------------------------------------------- */

/* What the next tile will read, to be fetched a share at a time during this one's GEMMs. */
typedef struct ef_upcoming {
    ef_span spans[5];
    int count;
    int64_t done;
} ef_upcoming;

/* The tile's keys and values, in the first tile of keys that it sees within `bounds`. */
ef_upcoming ef_upcoming_keys(const ef_query_tile *tile, ef_range bounds, int64_t tile_keys);
void ef_add_upcoming_rows(ef_upcoming *upcoming, const ef_query_tile *tile, const ef_heads *tensor,
                          int64_t columns);

/* Fills `ahead` with what is left of the first `shares` out of `all`, and returns it. */
ef_lookahead *ef_expect_shares(ef_lookahead *ahead, ef_upcoming *upcoming, int64_t shares,
                               int64_t all);

/* ---- Scores ---------------------------------------------------------------------------------- */

/* From scaled products to scores, with -inf in the padding. With a softcap, `slopes` gets its slope
 * unless the data is null. */
void ef_finish_scores(const ef_query_tile *band, ef_range keys, ef_floats scores, ef_floats slopes);

/* 1 where dropout keeps a weight and 0 elsewhere, up to a whole group of keys. */
void ef_draw_dropout(const ef_query_tile *band, ef_range keys, ef_floats kept);

#endif
