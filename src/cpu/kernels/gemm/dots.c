#include "cpu/kernels/gemm/dots.h"

#include <string.h>

#include "cpu/kernels/lookahead.h"

enum {
    QUADS = EF_LANES / EF_QUAD, /* in a vector */
    MOST_STREAMS = 6,
    QUAD_STREAMS = EF_DOT_VECTORS / EF_QUAD,
    AHEAD_BYTES = 1536, /* far from 4096, where the lines would evict those in use */
};

_Static_assert(EF_DOT_ROWS <= 6 && QUAD_STREAMS <= MOST_STREAMS, "the sizes that tiles can have");

/* Constants, for each of which the loops are compiled. */
typedef struct tile_shape {
    bool quads;
    ef_dtype dtype;
    int vectors, streams;
} tile_shape;

/* The streamed rows are cut into runs, and a tile takes one row from each. Neighbouring rows would
 * end after a page or so, just as the processor's prefetcher had found them. */
typedef struct tile {
    const char *streamed[MOST_STREAMS];
    ef_vector sums[MOST_STREAMS][EF_DOT_ROWS];
} tile;

/* Streams that have run off the end repeat the last row. */
EF_INLINE void start_tile(tile_shape shape, tile *sums, const ef_dots *dots, int64_t row,
                          int64_t run) {
    EF_UNROLL for (int j = 0; j < shape.streams; j++) {
        sums->streamed[j] = dots->streamed.data +
                            ef_min(row + j * run, dots->streamed_rows - 1) * dots->streamed.stride;
        EF_UNROLL for (int i = 0; i < EF_DOT_ROWS; i++) sums->sums[j][i] = ef_zero();
    }
}

/* The distance in a stream to what is read about AHEAD_BYTES later. */
static int64_t bytes_ahead(const ef_dots *dots) {
    const int64_t row_bytes = ef_max(1, dots->k) * ef_element_size(dots->dtype);
    return row_bytes > AHEAD_BYTES ? AHEAD_BYTES : AHEAD_BYTES / row_bytes * dots->streamed.stride;
}

EF_INLINE void prefetch_streams(tile_shape shape, const tile *sums, int64_t bytes) {
    EF_UNROLL for (int j = 0; j < shape.streams; j++) {
        ef_prefetch((uintptr_t)sums->streamed[j] + (uintptr_t)bytes);
    }
}

/* The `count` elements from k on, at most a vector or a quad of them. */
EF_INLINE ef_vector load_streamed(tile_shape shape, const tile *sums, int j, int64_t k, int count) {
    const char *data = sums->streamed[j] + k * ef_element_size(shape.dtype);
    if (!shape.quads) return ef_read(data, shape.dtype, count);
    if (count == EF_QUAD) return ef_repeat_quad(data, shape.dtype);
    return ef_shuffle(ef_load_part(data, shape.dtype, count), ef_lane_indices() % EF_QUAD);
}

EF_INLINE ef_vector load_held(tile_shape shape, ef_floats held, int i, int count) {
    return ef_load_up_to(ef_row_of(held, i), shape.quads ? EF_LANES : count);
}

/* `held` has a row for each vector. The registers suffice to load the shorter side ahead. */
EF_INLINE void accumulate_tile(tile_shape shape, tile *sums, ef_floats held, int64_t k, int count) {
    const int vectors = shape.vectors, streams = shape.streams;
    const bool keeps_held = vectors <= streams;
    const int shorter = keeps_held ? vectors : streams, longer = keeps_held ? streams : vectors;
    ef_vector kept[EF_QUAD];
    EF_UNROLL for (int i = 0; i < shorter; i++) {
        kept[i] =
            keeps_held ? load_held(shape, held, i, count) : load_streamed(shape, sums, i, k, count);
    }
    EF_UNROLL for (int j = 0; j < longer; j++) {
        const ef_vector other =
            keeps_held ? load_streamed(shape, sums, j, k, count) : load_held(shape, held, j, count);
        EF_UNROLL for (int i = 0; i < shorter; i++) {
            ef_vector *sum = keeps_held ? &sums->sums[j][i] : &sums->sums[i][j];
            *sum = ef_fma(kept[i], other, *sum);
        }
    }
}

/* ---- Dots ------------------------------------------------------------------------------------ */

EF_INLINE void finish_dots(tile_shape shape, const tile *sums, const ef_dots *dots, int64_t row,
                           int64_t run) {
    const int vectors = shape.vectors, count = vectors * shape.streams;
    ef_real totals[EF_DOT_VECTORS] = {0};
    EF_UNROLL for (int first = 0; first < count; first += EF_QUAD) {
        ef_vector four[EF_QUAD];
        EF_UNROLL for (int i = 0; i < EF_QUAD; i++) {
            four[i] = sums->sums[(first + i) % count / vectors][(first + i) % vectors];
        }
        ef_vector total = ef_sum_quads(four);
        EF_UNROLL for (uint32_t half = EF_LANES / 2; half >= EF_QUAD; half /= 2) {
            total += ef_shuffle(total, ef_lane_indices() ^ half);
        }
        memcpy(totals + first, &total, sizeof(ef_real[EF_QUAD]));
    }
    for (int j = 0; j < shape.streams && row < dots->streamed_rows; j++, row += run) {
        EF_UNROLL for (int i = 0; i < vectors; i++) {
            ef_row_of(dots->sums, i)[row] += totals[j * vectors + i];
        }
    }
}

EF_INLINE void multiply_dots(int rows, ef_dtype dtype, const ef_dots *dots, ef_floats held) {
    if (rows > EF_DOT_ROWS) return;
    const tile_shape shape = {false, dtype, rows, (int)ef_min(MOST_STREAMS, EF_DOT_VECTORS / rows)};
    const int64_t run = ef_divide_up(dots->streamed_rows, shape.streams), k_extent = dots->k;
    /* One row of f32 does little but load, and then the processor's own prefetcher is better. */
    const bool prefetches = rows > 1 || dtype != EF_REAL_DTYPE;
    const int64_t size = ef_element_size(dtype), ahead = bytes_ahead(dots);
    /* Rows of f32 may come in chunks. Near the end of one, what is ahead lies in the next row. */
    const bool wraps = dtype == EF_REAL_DTYPE && k_extent * size > AHEAD_BYTES;
    const int64_t turn = wraps ? k_extent * size - AHEAD_BYTES : INT64_MAX;
    const int64_t wrapped = ahead + dots->streamed.stride - k_extent * size;
    for (int64_t row = 0; row < run; row++) {
        tile sums;
        start_tile(shape, &sums, dots, row, run);
        int64_t k = 0;
        for (; k + EF_LANES <= k_extent; k += EF_LANES) {
            if (prefetches)
                prefetch_streams(shape, &sums, k * size + (k * size < turn ? ahead : wrapped));
            accumulate_tile(shape, &sums, ef_block_at(held, 0, k), k, EF_LANES);
        }
        if (k < k_extent)
            accumulate_tile(shape, &sums, ef_block_at(held, 0, k), k, (int)(k_extent % EF_LANES));
        finish_dots(shape, &sums, dots, row, run);
    }
}

EF_INLINE void multiply_dots_as(ef_dtype dtype, const ef_dots *dots, ef_floats held) {
    switch (dots->held_rows) {
    case 1: multiply_dots(1, dtype, dots, held); break;
    case 2: multiply_dots(2, dtype, dots, held); break;
    case 3: multiply_dots(3, dtype, dots, held); break;
    case 4: multiply_dots(4, dtype, dots, held); break;
    case 5: multiply_dots(5, dtype, dots, held); break;
    default: multiply_dots(6, dtype, dots, held); break;
    }
}

void ef_multiply_dots(const ef_dots *dots, ef_floats held) {
    for (int64_t i = 0; !dots->continues && i < dots->held_rows; i++)
        for (int64_t j = 0; j < dots->streamed_rows; j += EF_LANES)
            ef_store(ef_row_of(dots->sums, i) + j, ef_zero());
    EF_WITH_DTYPE(multiply_dots_as, dots->dtype, dots, held);
}

/* ---- Quads ----------------------------------------------------------------------------------- */

/* How many of the held rows that are left the next panel takes. Panels are about equal, because a
 * narrow one has too few sums to keep the processor busy. */
static int64_t panel_rows(int64_t rows) {
    return ef_round_up(ef_divide_up(rows, ef_divide_up(rows, EF_LANES)), QUADS);
}

void ef_pack_quads(const ef_matrix *held, const ef_region *block, ef_real *panels) {
    enum { CHUNK = EF_BUFFER_FLOATS / EF_LANES };
    ef_buffer buffer;
    const ef_floats chunk = {buffer.data, CHUNK};
    for (int64_t row = 0, height; row < block->rows; row += height) {
        height = panel_rows(block->rows - row);
        for (int64_t k = 0; k < block->columns; k += CHUNK) {
            const ef_region part = {block->batch, block->row + row, block->column + k,
                                    ef_min(height, block->rows - row),
                                    ef_min(CHUNK, block->columns - k)};
            ef_read_block(held, &part, chunk);
            ef_read_block(&(ef_matrix){0},
                          &(ef_region){.rows = height - part.rows, .columns = part.columns},
                          ef_block_at(chunk, part.rows, 0));
            for (int64_t j = 0; j < part.columns; j += EF_QUAD)
                for (int64_t first = 0; first < height; first += QUADS) {
                    EF_UNROLL for (int i = 0; i < QUADS; i++, panels += EF_QUAD) {
                        memcpy(panels, ef_row_of(chunk, first + i) + j, sizeof(ef_real[EF_QUAD]));
                    }
                }
        }
    }
}

/* Where a tile prefetches in its streams: `pace` bytes further for each line that it reads. */
typedef struct cursor {
    int64_t bytes, pace;
} cursor;

EF_INLINE void multiply_panel(int vectors, ef_dtype dtype, const ef_dots *dots, ef_real *panels,
                              int64_t row, int64_t run, int64_t column, cursor ahead) {
    const tile_shape shape = {true, dtype, vectors, QUAD_STREAMS};
    const int64_t k_extent = dots->k, whole = k_extent & -EF_QUAD;
    const ef_floats panel = {panels + column * ef_round_up(k_extent, EF_QUAD), EF_LANES};
    tile sums;
    start_tile(shape, &sums, dots, row, run);
    for (int64_t k = 0; k < whole; ahead.bytes += ahead.pace) {
        prefetch_streams(shape, &sums, ahead.bytes);
        const int64_t end = ef_min(k + EF_CACHE_LINE / ef_element_size(dtype), whole);
        do accumulate_tile(shape, &sums, ef_block_at(panel, 0, k * vectors * QUADS), k, EF_QUAD);
        while ((k += EF_QUAD) < end);
    }
    if (whole < k_extent)
        accumulate_tile(shape, &sums, ef_block_at(panel, 0, whole * vectors * QUADS), whole,
                        (int)(k_extent - whole));

    const ef_bits order = ef_lane_indices() % QUADS * EF_QUAD + ef_lane_indices() / QUADS;
    EF_UNROLL for (int j = 0; j < QUAD_STREAMS; j++) {
        if (row + j * run >= dots->streamed_rows) break;
        ef_real *sum = ef_row_of(dots->sums, row + j * run) + column;
        const ef_vector totals = ef_shuffle(ef_sum_quads(sums.sums[j]), order);
        ef_store(sum, dots->continues ? totals + ef_load(sum) : totals);
    }
}

EF_INLINE void multiply_quads_as(ef_dtype dtype, const ef_dots *dots, ef_real *panels) {
    const int64_t run = ef_divide_up(dots->streamed_rows, QUAD_STREAMS);
    const int64_t passes = ef_divide_up(dots->held_rows, EF_LANES);
    const int64_t near = bytes_ahead(dots);
    const int64_t pace = ef_divide_up(EF_CACHE_LINE, passes);
    const int64_t share = dots->k * ef_element_size(dtype) / EF_CACHE_LINE * pace;
    for (int64_t row = 0; row < run; row++) {
        /* Several passes share out the next row, which after a run's last is in the next call. */
        const int64_t next = row + 1 < run ? 1 : dots->streamed_rows - row;
        cursor ahead = {passes > 1 ? next * dots->streamed.stride : near, pace};
        for (int64_t j = 0, height; j < dots->held_rows; j += height, ahead.bytes += share) {
            height = panel_rows(dots->held_rows - j);
            switch (height / QUADS) {
            case 1: multiply_panel(1, dtype, dots, panels, row, run, j, ahead); break;
            case 2: multiply_panel(2, dtype, dots, panels, row, run, j, ahead); break;
            case 3: multiply_panel(3, dtype, dots, panels, row, run, j, ahead); break;
            default: multiply_panel(4, dtype, dots, panels, row, run, j, ahead); break;
            }
        }
    }
}

void ef_multiply_quads(const ef_dots *dots, ef_real *panels) {
    EF_WITH_DTYPE(multiply_quads_as, dots->dtype, dots, panels);
}
