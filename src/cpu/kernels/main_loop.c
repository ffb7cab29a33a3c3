#include "cpu/kernels/main_loop.h"

#include <string.h>

#include "cpu/kernels/tile.h"

enum {
    FEW_ROWS = 12,
    PACKED_FLOATS = 96 << 10,
    PACKED_DEPTH = 384,
    MOST_ROWS = 1056,
    TRANSPOSED_ROWS = 48,
};

/* Where the parts of a worker's scratch lie, in floats. */
typedef struct layout {
    int64_t group; /* rows of a that are read together */
    int64_t a_stride, sums_stride;
    int64_t a, sums, end; /* b comes first */
} layout;

typedef struct schedule {
    const ef_loop *loop;
    layout layout;
    ef_grid grid; /* of the transposed result, so that consecutive items share their b */
} schedule;

/* An odd number of cache lines, so that rows fall into different sets. */
static int64_t spread(int64_t floats) { return ef_round_up(floats, 16) | 16; }

static layout lay_out(const ef_loop *loop) {
    layout parts = {.group = EF_TILE_ROWS,
                    .a_stride = spread(loop->depth_block),
                    .sums_stride = spread(loop->column_block)};
    if (loop->a.column_stride != 1) parts.group = TRANSPOSED_ROWS;
    if (loop->method != EF_PACKED || parts.group > loop->row_block) parts.group = loop->row_block;
    if (loop->method == EF_PACKED) parts.a = loop->depth_block * loop->column_block;
    if (loop->method == EF_STREAMED) parts.a = loop->depth_block * EF_TILE_COLUMNS;
    parts.a = ef_round_up(parts.a, 16);
    parts.sums = parts.a + (ef_is_block(&loop->a) ? 0 : parts.group * parts.a_stride);
    int64_t sum_rows = loop->row_block;
    if (loop->method == EF_PACKED && loop->depth <= loop->depth_block) sum_rows = EF_TILE_ROWS;
    parts.end = parts.sums + sum_rows * parts.sums_stride;
    return parts;
}

static int64_t scratch_bytes(const ef_loop *loop) {
    return lay_out(loop).end * (int64_t)sizeof(float);
}

/* The multiple of `unit` that cuts `extent` most evenly into blocks of about `limit` at most. */
static int64_t even_block(int64_t extent, int64_t limit, int64_t unit) {
    if (extent > limit) extent = ef_divide_up(extent, ef_divide_up(extent, limit));
    return ef_round_up(extent, unit);
}

static ef_method choose_method(const ef_loop *loop) {
    const int64_t rows = loop->extents.rows;
    if (rows > FEW_ROWS) return EF_PACKED;
    if (loop->b.column_stride == 1 && loop->depth >= 4 * rows) return EF_DOTTED;
    return loop->b.row_stride == 1 ? EF_STREAMED : EF_PACKED;
}

void ef_plan_loop(const ef_call *call, ef_loop *loop) {
    loop->method = choose_method(loop);
    int64_t rows = MOST_ROWS, columns = 1024, depth = PACKED_DEPTH;
    if (loop->method == EF_STREAMED) depth = 16;
    if (loop->method == EF_DOTTED) depth = 4096, columns = 192;
    loop->depth_block = ef_min(loop->depth, even_block(loop->depth, depth, EF_LANES));
    if (loop->method == EF_PACKED) columns = ef_min(columns, PACKED_FLOATS / loop->depth_block);
    loop->column_block = even_block(loop->extents.columns, columns, EF_TILE_COLUMNS);
    loop->row_block =
        ef_min(loop->extents.rows, even_block(loop->extents.rows, rows, EF_TILE_ROWS));

    const int64_t budget = ef_max(EF_STACK_SCRATCH, call->block_bytes / 8);
    while (scratch_bytes(loop) > budget) {
        if (loop->row_block > ef_max(FEW_ROWS, loop->column_block / 2))
            loop->row_block = ef_round_up(loop->row_block / 2, EF_TILE_ROWS);
        else if (loop->column_block > ef_max(EF_TILE_COLUMNS, loop->depth_block))
            loop->column_block = ef_round_up(loop->column_block / 2, EF_TILE_COLUMNS);
        else
            loop->depth_block = ef_round_up(loop->depth_block / 2, EF_LANES);
    }
}

static void pack(const ef_matrix *b, const ef_region *block, float *panels) {
    const ef_matrix transposed = ef_transposed(*b);
    const int64_t depth = block->columns, step = b->row_stride == 1 ? 8 : depth;
    for (int64_t k = 0; k < depth; k += step)
        for (int64_t j = 0; j < block->rows; j += EF_TILE_COLUMNS) {
            const ef_region part = {block->batch, block->column + k, block->row + j,
                                    ef_min(step, depth - k),
                                    ef_min(EF_TILE_COLUMNS, block->rows - j)};
            ef_read_block(&transposed, &part,
                          (ef_block){panels + j * depth + k * EF_TILE_COLUMNS, EF_TILE_COLUMNS});
        }
}

static void multiply_packed(ef_strip strip, const float *panels) {
    strip.b = (const char *)panels;
    strip.b_dtype = EF_F32;
    strip.b_stride = EF_TILE_COLUMNS * (int64_t)sizeof(float);
    ef_multiply_tiles(&strip, strip.depth * strip.b_stride);
}

static void multiply_region(const schedule *plan, const ef_region *region, float *scratch,
                            ef_region *packed) {
    const ef_loop *loop = plan->loop;
    const layout *parts = &plan->layout;
    const int64_t size = ef_element_size(loop->b.dtype);
    const int64_t in_place =
        loop->method == EF_STREAMED ? region->columns - region->columns % EF_TILE_COLUMNS : 0;
    const int64_t height = loop->method == EF_DOTTED ? region->rows : EF_TILE_ROWS;
    const ef_block sums = {scratch + parts->sums, parts->sums_stride};
    for (int64_t k = 0; k < loop->depth; k += loop->depth_block) {
        const int64_t depth = ef_min(loop->depth_block, loop->depth - k);
        const ef_region block = {loop->b.batch_stride ? region->batch : 0, region->column, k,
                                 region->columns, depth};
        ef_region copied = block;
        copied.row += in_place;
        copied.rows -= in_place;
        if (loop->method != EF_DOTTED && memcmp(&copied, packed, sizeof copied) != 0) {
            pack(&loop->b, &copied, scratch);
            *packed = copied;
        }
        for (int64_t first = 0; first < region->rows; first += parts->group) {
            const ef_region group = {region->batch, region->row + first, k,
                                     ef_min(parts->group, region->rows - first), depth};
            const ef_block a =
                ef_view_block(&loop->a, &group, (ef_block){scratch + parts->a, parts->a_stride});
            for (int64_t i = 0; i < group.rows; i += height) {
                ef_strip strip = {.rows = ef_min(height, group.rows - i),
                                  .columns = region->columns,
                                  .depth = depth,
                                  .a = ef_block_at(a, i, 0),
                                  .sums = ef_block_at(sums, depth < loop->depth ? first + i : 0, 0),
                                  .b = ef_corner(&loop->b, &block),
                                  .b_dtype = loop->b.dtype,
                                  .b_stride = loop->b.row_stride * size,
                                  .continues = k > 0};
                const ef_block done = strip.sums;
                if (loop->method == EF_DOTTED) {
                    ef_multiply_dots(&strip);
                } else {
                    strip.columns = in_place;
                    strip.b_stride = loop->b.column_stride * size;
                    if (in_place) ef_multiply_tiles(&strip, EF_TILE_COLUMNS * size);
                    strip.columns = copied.rows;
                    strip.sums.data += in_place;
                    if (copied.rows) multiply_packed(strip, scratch);
                }
                if (k + depth == loop->depth)
                    loop->sink(loop->context,
                               &(ef_region){region->batch, group.row + i, region->column,
                                            strip.rows, region->columns},
                               done);
            }
        }
    }
}

static void loop_work(const void *context, ef_worker *worker) {
    const schedule *plan = context;
    ef_region packed = {0};
    while (ef_next_item(worker)) {
        const ef_region turned = ef_region_of(&plan->grid, worker->item);
        const ef_region region = {turned.batch, turned.column, turned.row, turned.columns,
                                  turned.rows};
        multiply_region(plan, &region, worker->scratch, &packed);
    }
}

static ef_grid share_out(const ef_loop *loop, int64_t threads) {
    const ef_extents turned = {loop->extents.batch, loop->extents.columns, loop->extents.rows};
    ef_grid grid = ef_make_grid(turned, loop->column_block, loop->row_block);
    while (threads > 1 && ef_count_regions(&grid) < 4 * threads) {
        int64_t columns = grid.rows, rows = grid.columns;
        const bool cuts_columns = !loop->fixed_columns && columns > EF_TILE_COLUMNS;
        const bool cuts_rows = loop->method == EF_PACKED && rows > EF_TILE_ROWS;
        if (cuts_columns && (!cuts_rows || 2 * columns > rows))
            columns = ef_round_up(columns / 2, EF_TILE_COLUMNS);
        else if (cuts_rows)
            rows = ef_round_up(rows / 2, EF_TILE_ROWS);
        else
            break;
        grid = ef_make_grid(turned, columns, rows);
    }
    return grid;
}

void ef_run_loop(ef_call *call, const ef_loop *loop) {
    static const char *const names[] = {[EF_PACKED] = "product_packed_" EF_ISA_NAME,
                                        [EF_STREAMED] = "product_streamed_" EF_ISA_NAME,
                                        [EF_DOTTED] = "product_dotted_" EF_ISA_NAME};
    ef_name_kernel(call, names[loop->method]);
    const ef_extents padded = {loop->extents.batch, loop->extents.rows + 4,
                               ef_padded(loop->extents.columns)};
    const int64_t cycles = ef_times(ef_count_elements(padded), loop->depth + 16) / EF_LANES / 2;
    const int64_t used = call->used;
    schedule plan = {.loop = loop, .layout = lay_out(loop)};
    const ef_team team = ef_take_team(call, cycles, plan.layout.end * (int64_t)sizeof(float));
    if (ef_running(call)) {
        plan.grid = share_out(loop, team.threads);
        ef_run_team(call, team, ef_count_regions(&plan.grid), loop_work, &plan);
    }
    call->used = used;
}
