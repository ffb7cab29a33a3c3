/* How a GEMM is cut up: its method, its blocks, and its regions for each thread. */
#include <math.h>

#include "cpu/isa.h"
#include "cpu/kernels/gemm/dots.h"
#include "cpu/kernels/gemm/main_loop.h"
#include "cpu/kernels/gemm/tile.h"

enum {
    FEW_ROWS = 24,        /* up to here, b is best read in place */
    MODERATE_ROWS = 192,  /* up to here, transposing b costs more than transposing the result */
    MOST_ROWS = 1056,     /* enough to hide the packing of b */
    MOST_COLUMNS = 1024,  /* enough to hide the reading of a */
    PACKED_K = 1024,      /* enough to hide the sums' trips through the scratch */
    STREAMED_K = 32,      /* rows of b that are in flight at once */
    LONG_DOT = 64,        /* enough to repay the sums over lanes */
    DOTTED_K = 4096,      /* enough to hide them */
    NEAR_K = 1024,        /* a few rows of this fit the first-level cache */
    DOTTED_COLUMNS = 192, /* whole tiles of either kind */
    GROUP_FLOATS = 3072,  /* sums that reach the sink in the first-level cache */
    SQUARE_ROWS = 48,     /* whole tiles, and whole squares for a transposition */
    QUAD_ROWS = 96,       /* whole squares, and a long run for each stream */
    /* Tiles cut across the lines of a turned group, so it should stay in the first-level cache. */
    TURNED_ROWS = EF_LANES > 8 ? SQUARE_ROWS : SQUARE_ROWS / 2,
    /* Up to here, quads are faster than outer products. */
    QUAD_COLUMNS = EF_LANES > 8 ? 48 : 24,
    CACHED_FLOATS = 6 << 20, /* a larger b is unlikely to be in any cache */
    LINE_FLOATS = EF_CACHE_LINE / sizeof(ef_real),
};

_Static_assert(SQUARE_ROWS % EF_TILE_ROWS == 0 && SQUARE_ROWS % EF_LANES == 0 &&
                   MOST_ROWS % QUAD_ROWS == 0 && FEW_ROWS <= SQUARE_ROWS,
               "groups are made of whole tiles and squares");

static bool may_pair(const ef_matrix *a, const ef_matrix *b) {
    return a->dtype == b->dtype && ef_has_fast_pairs(a->dtype);
}

/* For a * b^T. A dot product ends in a sum over lanes, which a short one cannot repay. */
static ef_method method_for(int64_t rows, int64_t columns, int64_t k_extent, const ef_matrix *a,
                            const ef_matrix *b) {
    if (rows <= EF_DOT_ROWS && b->column_stride == 1 && k_extent >= rows * rows) return EF_DOTTED;
    /* Only packed tiles multiply pairs, at twice the rate, so they take over sooner. */
    const bool is_paired = may_pair(a, b);
    if (rows <= (is_paired ? FEW_ROWS / 3 : FEW_ROWS) && b->row_stride == 1) return EF_STREAMED;
    if (columns <= QUAD_COLUMNS / (is_paired ? 2 : 1) && a->column_stride == 1 &&
        k_extent >= ef_max(LONG_DOT, columns * columns / 4))
        return EF_QUADS;
    return EF_PACKED;
}

static bool gains_by_exchange(const ef_loop *loop) {
    const int64_t rows = loop->extents.rows, columns = loop->extents.columns, k_extent = loop->k;
    const ef_method method = method_for(rows, columns, k_extent, &loop->a, &loop->b);
    if (method == EF_DOTTED || method == EF_STREAMED) return false;
    const ef_method instead = method_for(columns, rows, k_extent, &loop->b, &loop->a);
    if (instead == EF_QUADS && rows < columns) return true;
    if (rows <= FEW_ROWS) return false;
    /* Narrow tiles read a in place too, but waste lanes, and need a contiguous along K. */
    if (columns <= FEW_ROWS)
        return !loop->fixed_segments &&
               (instead == EF_STREAMED || (instead == EF_DOTTED && k_extent >= LONG_DOT));
    return loop->b.column_stride == 1 && rows <= MODERATE_ROWS && columns >= 2 * rows &&
           k_extent >= 4 * rows && ef_padded(rows) - rows < 12;
}

/* Regions are cut at multiples of this, which is also the largest group. */
static int64_t row_unit(const ef_blocking *blocks) {
    return blocks->method == EF_QUADS ? QUAD_ROWS : SQUARE_ROWS;
}

/* The multiple of `unit` that cuts `extent` most evenly into blocks of about `limit` at most. */
EF_INLINE int64_t even_block(int64_t extent, int64_t limit, int64_t unit) {
    if (extent > limit) extent = ef_divide_up(extent, ef_divide_up(extent, limit));
    return ef_round_up(extent, unit);
}

/* If b arrives as fast as a cache can send it, several rows of a must stay in the first level to
 * keep up. From memory, b comes faster in longer runs. */
static bool needs_near_rows(const ef_loop *loop) {
    return loop->extents.rows > 2 && loop->b.dtype == EF_REAL_DTYPE &&
           ef_times(loop->extents.columns, loop->k) <= CACHED_FLOATS;
}

static void choose_blocks(const ef_loop *loop, ef_blocking *blocks) {
    /* The panels leave room for the next block of b, which arrives while they are in use. */
    const int64_t per_float = blocks->is_paired ? 2 : 1;
    const int64_t panel_floats =
        per_float * ef_second_level_cache() * 3 / 8 / (int64_t)sizeof(ef_real);
    int64_t k_extent = STREAMED_K / (loop->extents.rows == 1 ? 2 : 1), columns = MOST_COLUMNS;
    if (blocks->method == EF_DOTTED) {
        k_extent = needs_near_rows(loop) ? NEAR_K : DOTTED_K;
        columns = DOTTED_COLUMNS;
    } else if (blocks->method == EF_QUADS) {
        k_extent = ef_min(DOTTED_K, panel_floats / loop->extents.columns);
    } else if (blocks->method == EF_PACKED) {
        /* a is read again for each block of columns, so the dearer that is, the wider they are. */
        const int64_t width = ef_min(ef_is_block(&loop->a) ? 128 : 256,
                                     ef_round_up(loop->extents.columns, EF_TILE_COLUMNS));
        k_extent = panel_floats / width;
        /* Narrower blocks are a small price for sums that never leave the cache. */
        if (loop->k <= k_extent + k_extent / 3) k_extent = ef_max(k_extent, loop->k);
        k_extent = ef_min(k_extent, PACKED_K);
    }
    blocks->k = ef_min(loop->k, even_block(loop->k, k_extent, LINE_FLOATS));
    if (blocks->method == EF_PACKED && columns * blocks->k > panel_floats)
        columns = ef_max(1, panel_floats / blocks->k / EF_TILE_COLUMNS) * EF_TILE_COLUMNS;
    blocks->columns = blocks->method == EF_QUADS
                          ? ef_padded(loop->extents.columns)
                          : even_block(loop->extents.columns, columns, EF_TILE_COLUMNS);
    blocks->rows =
        ef_min(loop->extents.rows, even_block(loop->extents.rows, MOST_ROWS, row_unit(blocks)));
}

/* An odd number of cache lines, so that rows fall into different sets. */
static int64_t spread(int64_t floats) { return ef_round_up(floats, LINE_FLOATS) | LINE_FLOATS; }

static void lay_out(const ef_loop *loop, ef_blocking *blocks) {
    blocks->group = ef_min(blocks->rows, row_unit(blocks));
    if (blocks->method == EF_PACKED && !blocks->exchanged && loop->a.column_stride == 1)
        while (blocks->group > EF_TILE_ROWS && blocks->group * blocks->columns > GROUP_FLOATS)
            blocks->group = ef_round_up(blocks->group / 2, EF_TILE_ROWS);
    if (blocks->turns_a && !blocks->exchanged) blocks->group = ef_min(blocks->group, TURNED_ROWS);

    int64_t panel_columns = blocks->columns;
    if (blocks->method == EF_STREAMED || blocks->method == EF_DOTTED)
        panel_columns = blocks->method == EF_STREAMED ? EF_TILE_COLUMNS : 0;
    const int64_t k = ef_packed_k(blocks, blocks->k);
    blocks->a_start = ef_round_up(ef_round_up(k, EF_QUAD) * panel_columns, LINE_FLOATS);
    blocks->a_stride = blocks->turns_a ? ef_padded(blocks->group) : spread(k);
    int64_t a_rows = blocks->turns_a ? k : blocks->group;
    if (ef_is_block(&loop->a) || blocks->method == EF_QUADS) a_rows = 0;
    blocks->sums_start = blocks->a_start + ef_round_up(a_rows * blocks->a_stride, LINE_FLOATS);
    blocks->sums_stride = spread(blocks->columns);
    blocks->scratch = blocks->sums_start +
                      blocks->sums_stride * (blocks->k < loop->k ? blocks->rows : blocks->group);
}

/* Under a tight limit the blocks shrink, in the end until they fit the stack. */
static void shrink(ef_blocking *blocks) {
    if (blocks->rows > ef_max(row_unit(blocks), blocks->columns))
        blocks->rows = ef_round_up(blocks->rows / 2, row_unit(blocks));
    else if (blocks->columns > ef_max(EF_TILE_COLUMNS, blocks->k / 2))
        blocks->columns = ef_round_up(blocks->columns / 2, EF_TILE_COLUMNS);
    else
        blocks->k = ef_round_up(blocks->k / 2, LINE_FLOATS);
}

ef_blocking ef_plan_loop(const ef_call *call, const ef_loop *loop) {
    ef_blocking blocks = {.exchanged = gains_by_exchange(loop)};
    ef_loop exchanged;
    if (blocks.exchanged) {
        exchanged = ef_exchanged(*loop);
        loop = &exchanged;
    }
    blocks.method =
        method_for(loop->extents.rows, loop->extents.columns, loop->k, &loop->a, &loop->b);
    blocks.is_paired = blocks.method == EF_PACKED && may_pair(&loop->a, &loop->b);
    blocks.turns_a = blocks.method == EF_PACKED && loop->a.column_stride != 1 &&
                     (loop->a.row_stride == 1 || blocks.is_paired);
    choose_blocks(loop, &blocks);
    const int64_t budget = ef_most_loop_scratch(call) / (int64_t)sizeof(ef_real);
    for (lay_out(loop, &blocks); blocks.scratch > budget; lay_out(loop, &blocks)) shrink(&blocks);
    return blocks;
}

/* The time that the slowest thread takes, in multiply-adds per element of K. */
static double estimate(const ef_grid *grid, const ef_blocking *blocks, int64_t k_extent,
                       int64_t threads) {
    const double columns = (double)grid->rows, rows = (double)grid->columns;
    const double regions = (double)ef_count_regions(grid) / (double)threads;
    /* Each region pays for reading its a, and for packing its b unless that is still in place. */
    const bool repacks = blocks->k < k_extent || grid->down * grid->extents.batch > 1;
    const double extra = 8 * rows + (blocks->method == EF_PACKED && repacks ? 16 * columns : 0);
    const double products = (double)ef_count_elements(grid->extents) / (double)threads;
    /* Threads finish unevenly: a little always, and more when the regions do not divide. */
    const double idle = 0.25 + (ceil(regions) - regions);
    return products + regions * extra + idle * rows * columns;
}

/* The next smaller block for an extent, or the same if it is down to one unit. */
static int64_t finer(int64_t extent, int64_t block, int64_t unit) {
    if (block <= unit) return block;
    const int64_t parts = ef_divide_up(extent, block);
    return ef_min(ef_round_up(ef_divide_up(extent, parts + 1 + parts / 4), unit),
                  ef_round_up(block - unit, unit));
}

ef_grid ef_share_loop(const ef_loop *loop, const ef_blocking *blocks, int64_t threads) {
    const ef_extents extents = loop->extents, turned = ef_transposed_extents(extents);
    ef_grid grid = ef_make_grid(turned, blocks->columns, blocks->rows), best = grid;
    const bool cuts_columns = blocks->exchanged || !loop->fixed_segments;
    while (threads > 1 && ef_count_regions(&grid) < 16 * threads) {
        const ef_grid shorter =
            ef_make_grid(turned, grid.rows, finer(extents.rows, grid.columns, blocks->group));
        const ef_grid narrower = ef_make_grid(
            turned, cuts_columns ? finer(extents.columns, grid.rows, EF_TILE_COLUMNS) : grid.rows,
            grid.columns);
        if (shorter.columns == grid.columns && narrower.rows == grid.rows) break;
        const bool narrows =
            shorter.columns == grid.columns ||
            (narrower.rows < grid.rows && estimate(&narrower, blocks, loop->k, threads) <
                                              estimate(&shorter, blocks, loop->k, threads));
        grid = narrows ? narrower : shorter;
        if (estimate(&grid, blocks, loop->k, threads) < estimate(&best, blocks, loop->k, threads))
            best = grid;
    }
    return best;
}
