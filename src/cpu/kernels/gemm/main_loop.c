#include "cpu/kernels/gemm/main_loop.h"

#include <string.h>

#include "cpu/kernels/gemm/dots.h"
#include "cpu/kernels/gemm/pairs.h"
#include "cpu/kernels/gemm/tile.h"

enum {
    CACHED_BYTES = 4 << 20, /* an operand up to this size is not worth prefetching in a hurry */
    SMALL_CYCLES = 1 << 16, /* nor is anything, in a GEMM as short as this */
    FETCHING_ROWS =
        128, /* the last rows of a stage fetch the next b; sooner, it would be evicted */
};

typedef struct schedule {
    const ef_loop *loop; /* after any exchange */
    const ef_blocking *blocks;
    ef_grid grid;
    bool prefetches, prefetches_b;
} schedule;

/* One block of K of one region. */
typedef struct stage {
    ef_region region;
    int64_t first_k, k;
} stage;

static stage stage_of(const schedule *plan, ef_region region, int64_t k) {
    return (stage){region, k, ef_min(plan->blocks->k, plan->loop->k - k)};
}

static stage first_stage(const schedule *plan, int64_t item) {
    return stage_of(plan, ef_transposed_region(ef_region_of(&plan->grid, item)), 0);
}

static bool is_last(const schedule *plan, const stage *at) {
    return at->first_k + at->k == plan->loop->k;
}

static ef_region block_of_b(const schedule *plan, const stage *at) {
    return (ef_region){plan->loop->b.batch_stride ? at->region.batch : 0, at->region.column,
                       at->first_k, at->region.columns, at->k};
}

static ef_region group_of_a(const schedule *plan, const stage *at, int64_t first) {
    return (ef_region){at->region.batch, at->region.row + first, at->first_k,
                       ef_min(plan->blocks->group, at->region.rows - first), at->k};
}

static ef_region result_of(const stage *at, const ef_region *group) {
    return (ef_region){group->batch, group->row, at->region.column, group->rows,
                       at->region.columns};
}

/* Stores from the tiles hide behind their arithmetic. The bits are those that the sink would give.
 */
static bool skips_sink(const schedule *plan, const stage *at) {
    return plan->loop->only_adds && plan->blocks->method == EF_PACKED && !plan->blocks->exchanged &&
           is_last(plan, at) && at->region.columns % EF_LANES == 0;
}

static bool is_same(ef_region left, ef_region right) {
    return memcmp(&left, &right, sizeof left) == 0;
}

/* The leading columns whose b is not packed. */
static int64_t columns_in_place(ef_method method, int64_t columns) {
    if (method == EF_PACKED || method == EF_QUADS) return 0;
    return method == EF_DOTTED ? columns : columns - columns % EF_TILE_COLUMNS;
}

/* Copies a region of a matrix [K, columns]. */
static void read_down_k(const ef_blocking *blocks, const ef_matrix *matrix, const ef_region *region,
                        ef_floats block) {
    (blocks->is_paired ? ef_read_pairs_down : ef_read_block)(matrix, region, block);
}

/* Copies a block of b to panels [K, EF_TILE_COLUMNS], in the order in which b lies. */
static void pack(const ef_blocking *blocks, const ef_matrix *b, const ef_region *block,
                 ef_real *panels) {
    const ef_matrix transposed = ef_transposed(*b);
    const int64_t k_extent = block->columns, step = b->row_stride == 1 ? 16 : k_extent;
    for (int64_t k = 0; k < k_extent; k += step)
        for (int64_t j = 0; j < block->rows; j += EF_TILE_COLUMNS) {
            const ef_region part = {block->batch, block->column + k, block->row + j,
                                    ef_min(step, k_extent - k),
                                    ef_min(EF_TILE_COLUMNS, block->rows - j)};
            const ef_floats panel = {panels + j * ef_packed_k(blocks, k_extent), EF_TILE_COLUMNS};
            read_down_k(blocks, &transposed, &part, ef_block_at(panel, ef_packed_k(blocks, k), 0));
        }
}

/* The strip arrives with b in place, and is consumed. */
static void multiply_tiles(const schedule *plan, ef_strip *strip, const ef_real *panels) {
    const int64_t size = ef_element_size(strip->b_dtype), columns = strip->columns;
    strip->columns = columns_in_place(plan->blocks->method, columns);
    strip->b_stride = plan->loop->b.column_stride * size;
    if (strip->columns > 0) ef_multiply_tiles(strip, EF_TILE_COLUMNS * size);
    if (strip->columns == columns) return;
    strip->sums.data += strip->columns;
    strip->columns = columns - strip->columns;
    strip->b = (const char *)panels;
    strip->b_dtype = EF_REAL_DTYPE;
    strip->b_stride = EF_TILE_COLUMNS * (int64_t)sizeof(ef_real);
    ef_multiply_tiles(strip, strip->k * strip->b_stride);
}

static ef_dots dots_of(const ef_matrix *streamed, const ef_region *block, int64_t held_rows,
                       ef_floats sums) {
    return (ef_dots){.streamed = ef_lines_of_matrix(streamed, block),
                     .dtype = streamed->dtype,
                     .streamed_rows = block->rows,
                     .held_rows = held_rows,
                     .k = block->columns,
                     .sums = sums,
                     .continues = block->column > 0};
}

static ef_floats view_a(const schedule *plan, const ef_region *group, ef_real *scratch) {
    const ef_floats spare = {scratch + plan->blocks->a_start, plan->blocks->a_stride};
    if (plan->blocks->turns_a) {
        const ef_matrix turned = ef_transposed(plan->loop->a);
        const ef_region region = ef_transposed_region(*group);
        read_down_k(plan->blocks, &turned, &region, spare);
    } else if (plan->blocks->is_paired) {
        ef_read_pairs_across(&plan->loop->a, group, spare);
    } else {
        return ef_view_block(&plan->loop->a, group, spare);
    }
    return spare;
}

/* A group of a times the stage's block of b. */
static void multiply(const schedule *plan, const stage *at, const ef_region *group, ef_floats sums,
                     ef_lookahead *ahead, ef_real *scratch) {
    const ef_loop *loop = plan->loop;
    const ef_blocking *blocks = plan->blocks;
    const ef_region b = block_of_b(plan, at);
    if (blocks->method == EF_QUADS) {
        const ef_dots dots = dots_of(&loop->a, group, b.rows, sums);
        ef_multiply_quads(&dots, scratch);
        return;
    }
    const ef_floats a = view_a(plan, group, scratch);
    if (blocks->method == EF_DOTTED) {
        const ef_dots dots = dots_of(&loop->b, &b, group->rows, sums);
        ef_multiply_dots(&dots, a);
        return;
    }
    ef_strip strip = {.rows = group->rows,
                      .columns = b.rows,
                      .k = ef_packed_k(blocks, at->k),
                      .a = a,
                      .sums = sums,
                      .b = ef_corner(&loop->b, &b),
                      .b_dtype = loop->b.dtype,
                      .continues = at->first_k > 0,
                      .is_paired = blocks->is_paired,
                      .a_is_transposed = blocks->turns_a,
                      .ahead = ahead};
    if (skips_sink(plan, at)) {
        const ef_region result = result_of(at, group);
        strip.results = ef_block_or(&loop->touched->y, &result, sums);
        if (loop->touched->op_count)
            strip.addend = ef_block_or(&loop->touched->ops[0].operand, &result, sums);
    }
    multiply_tiles(plan, &strip, scratch);
}

/* Undoes the exchange on the way to the sink. */
static void deliver_transposed(const ef_loop *loop, const ef_region *done, ef_floats sums) {
    ef_buffer buffer;
    const ef_matrix turned = {(char *)sums.data, 0, 1, sums.stride, EF_REAL_DTYPE};
    const ef_floats block = ef_block_in(&buffer, done->rows);
    const int64_t height = EF_BUFFER_FLOATS / block.stride & -EF_LANES;
    for (int64_t row = 0; row < done->columns; row += height) {
        const ef_region part = {0, row, 0, ef_min(height, done->columns - row), done->rows};
        ef_read_block(&turned, &part, block);
        loop->sink(
            loop->context,
            &(ef_region){done->batch, done->column + row, done->row, part.rows, part.columns},
            block);
    }
}

/* While the group at row `first` is multiplied: its sink's operands, the next group's a and sums,
 * and its share of the next block of b. */
static void look_ahead(const schedule *plan, const stage *now, const stage *next, int64_t first,
                       ef_floats sums, ef_lookahead *ahead) {
    const ef_loop *loop = plan->loop;
    const ef_region group = group_of_a(plan, now, first);
    if (is_last(plan, now)) {
        ef_region result = result_of(now, &group);
        if (plan->blocks->exchanged) result = ef_transposed_region(result);
        for (int i = 0; i < loop->touched->op_count; i++)
            ef_expect(ahead, ef_span_of(&loop->touched->ops[i].operand, &result));
        ef_expect(ahead, ef_span_of(&loop->touched->y, &result));
    }

    const int64_t end = first + group.rows, rows = now->region.rows;
    if (end < rows || next->region.rows > 0) {
        const ef_region a = end < rows ? group_of_a(plan, now, end) : group_of_a(plan, next, 0);
        ef_expect(ahead, ef_span_of(&loop->a, &a));
    }
    if (end < rows && now->k < loop->k) {
        const ef_matrix matrix = {(char *)sums.data, 0, sums.stride, 1, EF_REAL_DTYPE};
        const ef_region region = {0, group.rows, 0, ef_min(group.rows, rows - end),
                                  now->region.columns};
        ef_expect(ahead, ef_span_of(&matrix, &region));
    }

    const ef_region b = block_of_b(plan, next);
    if (next->region.rows > 0 && plan->prefetches_b && !is_same(b, block_of_b(plan, now))) {
        const ef_span span = ef_span_of(&loop->b, &b);
        const int64_t window = ef_min(rows, FETCHING_ROWS), start = rows - window;
        if (end > start)
            ef_expect(ahead, ef_part_of_span(span, span.count * ef_max(0, first - start) / window,
                                             span.count * (end - start) / window));
    }
}

/* `next` has no rows if it is unknown. */
static void run_stage(const schedule *plan, const stage *now, const stage *next, ef_real *scratch) {
    const ef_loop *loop = plan->loop;
    const ef_blocking *blocks = plan->blocks;
    for (int64_t first = 0; first < now->region.rows; first += blocks->group) {
        /* Sums that are complete in one stage all use the same few rows. */
        const ef_floats sums =
            ef_block_at((ef_floats){scratch + blocks->sums_start, blocks->sums_stride},
                        now->k < loop->k ? first : 0, 0);
        ef_lookahead ahead;
        ef_clear_lookahead(&ahead);
        if (plan->prefetches) look_ahead(plan, now, next, first, sums, &ahead);

        const ef_region group = group_of_a(plan, now, first);
        multiply(plan, now, &group, sums, &ahead, scratch);

        if (!is_last(plan, now)) continue;
        const ef_region result = result_of(now, &group);
        if (blocks->exchanged)
            deliver_transposed(loop, &result, sums);
        else if (!skips_sink(plan, now))
            loop->sink(loop->context, &result, sums);
        else if (loop->reader)
            loop->reader(loop->context, &result, ef_block_or(&loop->touched->y, &result, sums));
    }
}

static void loop_work(const void *context, ef_worker *worker) {
    const schedule *plan = context;
    ef_region packed = {0}; /* the part of b that the panels hold */
    while (ef_next_item(worker)) {
        stage now = first_stage(plan, worker->item);

        do {
            stage next = {0};
            if (!is_last(plan, &now))
                next = stage_of(plan, now.region, now.first_k + now.k);
            else if (plan->prefetches && ef_following_item(worker) >= 0)
                next = first_stage(plan, ef_following_item(worker));

            ef_region wanted = block_of_b(plan, &now);
            const int64_t in_place = columns_in_place(plan->blocks->method, wanted.rows);
            wanted.row += in_place;
            wanted.rows -= in_place;
            if (wanted.rows > 0 && !is_same(wanted, packed)) {
                if (plan->blocks->method == EF_QUADS)
                    ef_pack_quads(&plan->loop->b, &wanted, worker->scratch);
                else
                    pack(plan->blocks, &plan->loop->b, &wanted, worker->scratch);
                packed = wanted;
            }
            run_stage(plan, &now, &next, worker->scratch);
            now = next;
        } while (now.first_k > 0);
    }
}

static bool is_worth_prefetching_b(const ef_loop *loop) {
    if (loop->extents.rows >= FETCHING_ROWS) return true;
    const ef_extents b = {loop->b.batch_stride ? loop->extents.batch : 1, loop->extents.columns,
                          loop->k};
    /* One row of f32 does little but load, and then the processor's own prefetcher is better. */
    return ef_count_elements(b) > CACHED_BYTES / ef_element_size(loop->b.dtype) &&
           (loop->extents.rows > 1 || loop->b.dtype != EF_REAL_DTYPE);
}

/* Two vectors of multiply-adds a cycle; reading b and finishing a sum count as a few more. */
int64_t ef_loop_cycles(ef_extents extents, int64_t k) {
    const ef_extents charged = {extents.batch, extents.rows + 4, ef_padded(extents.columns)};
    return ef_times(ef_count_elements(charged), k + 16) / EF_LANES / 2;
}

void ef_run_loop(ef_call *call, const ef_loop *loop, const ef_blocking *blocking) {
    static const char *const names[] = {[EF_PACKED] = "gemm_packed_" EF_ISA_NAME,
                                        [EF_STREAMED] = "gemm_streamed_" EF_ISA_NAME,
                                        [EF_DOTTED] = "gemm_dotted_" EF_ISA_NAME,
                                        [EF_QUADS] = "gemm_quads_" EF_ISA_NAME};
    ef_name_kernel(call,
                   blocking->is_paired ? "gemm_paired_" EF_ISA_NAME : names[blocking->method]);
    ef_loop exchanged;
    if (blocking->exchanged) {
        exchanged = ef_exchanged(*loop);
        loop = &exchanged;
    }
    const int64_t cycles = ef_loop_cycles(loop->extents, loop->k), used = call->used;
    ef_team team = loop->team
                       ? *loop->team
                       : ef_take_team(call, cycles, blocking->scratch * (int64_t)sizeof(ef_real));
    if (loop->team) team.threads = (int)ef_min(team.threads, ef_count_threads(call, cycles));
    if (ef_running(call)) {
        const schedule plan = {.loop = loop,
                               .blocks = blocking,
                               .grid = ef_share_loop(loop, blocking, team.threads),
                               .prefetches = cycles > SMALL_CYCLES &&
                                             blocking->method != EF_DOTTED &&
                                             blocking->method != EF_QUADS,
                               .prefetches_b = is_worth_prefetching_b(loop)};
        ef_run_team(call, team, ef_count_regions(&plan.grid), loop_work, &plan);
    }
    call->used = used;
}
