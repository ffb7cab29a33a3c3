/* GEMMs: the main loop with the sink that the epilogue calls for. */
#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/gemm/main_loop.h"
#include "cpu/kernels/gemm/tiny.h"
#include "cpu/kernels/rows/sampling.h"
#include "cpu/kernels/rows/softmax.h"

static void finish_sink(const void *epilogue, const ef_region *region, ef_floats sums) {
    ef_finish_block(epilogue, region, sums);
}

static bool only_adds(const ef_epilogue *epilogue) {
    const ef_epilogue_op *op = epilogue->ops;
    return epilogue->scale == 1 && ef_is_block(&epilogue->y) &&
           (epilogue->op_count == 0 ||
            (epilogue->op_count == 1 && op->kind == EF_OP_ADD && ef_is_block(&op->operand)));
}

/* A normalising GEMM, or some of its rows. */
typedef struct normalizer {
    ef_epilogue epilogue;
    ef_softmax_problem softmax; /* x keeps the logits of rows that span several blocks */
    ef_summary *summaries;      /* [batch, rows, segments] */
    int64_t segments, segment_columns;
} normalizer;

static void whole_rows_sink(const void *context, const ef_region *region, ef_floats sums) {
    const normalizer *rows = context;
    ef_apply_ops(&rows->epilogue, region, sums);
    ef_normalize_block(&rows->softmax, region, sums, sums);
}

static void summarize(const void *context, const ef_region *region, ef_floats logits) {
    const normalizer *rows = context;
    const int64_t row = region->batch * rows->softmax.extents.rows + region->row;
    ef_summary *summaries = rows->summaries + region->column / rows->segment_columns;
    ef_summarize_block(region, logits, summaries + row * rows->segments, rows->segments);
}

static void segments_sink(const void *context, const ef_region *region, ef_floats sums) {
    const normalizer *rows = context;
    ef_apply_ops(&rows->epilogue, region, sums);
    if (ef_present(rows->softmax.x)) ef_write_block(&rows->softmax.x, region, sums);
    summarize(context, region, sums);
}

static void shift_normalizer(normalizer *rows, int64_t batch, int64_t row) {
    ef_normalization *outputs = &rows->softmax.normalization;
    ef_shift_epilogue(&rows->epilogue, batch, row, 0);
    rows->softmax.y = rows->epilogue.y;
    outputs->lse = ef_matrix_at(outputs->lse, batch, row, 0);
    outputs->lse_remainder = ef_matrix_at(outputs->lse_remainder, batch, row, 0);
}

/* Rows that span several blocks of columns. The main loop summarises each segment as it finishes
 * it, and one more pass turns the logits into y. They wait in y if that is f32 and in the workspace
 * if not, and rows go in chunks so that the workspace is bounded. */
static void normalize_long_rows(ef_call *call, const ef_loop *whole, const ef_blocking *blocking,
                                normalizer all) {
    const ef_extents extents = whole->extents;
    const bool buffers = ef_present(all.softmax.y) && all.softmax.y.dtype != EF_REAL_DTYPE;
    all.segment_columns = ef_segment_columns(blocking);
    all.segments = ef_divide_up(extents.columns, all.segment_columns);
    const int64_t summary_bytes = all.segments * (int64_t)sizeof(ef_summary);
    const int64_t row_bytes =
        summary_bytes + (buffers ? ef_times(extents.columns, sizeof(ef_real)) : 0);
    const int64_t fitting = ef_max(1, call->block_bytes / row_bytes);
    const ef_extents chunk = {ef_min(extents.batch, ef_max(1, fitting / extents.rows)),
                              ef_divide_up(extents.rows, ef_divide_up(extents.rows, fitting)),
                              extents.columns};

    const int64_t used = call->used;
    all.summaries = ef_take(call, chunk.batch * chunk.rows * summary_bytes);
    if (buffers) all.softmax.x = ef_take_matrix(call, chunk, EF_REAL_DTYPE);
    for (int64_t batch = 0; batch < extents.batch; batch += chunk.batch)
        for (int64_t row = 0; row < extents.rows; row += chunk.rows) {
            normalizer rows = all;
            shift_normalizer(&rows, batch, row);
            rows.softmax.extents.batch = ef_min(chunk.batch, extents.batch - batch);
            rows.softmax.extents.rows = ef_min(chunk.rows, extents.rows - row);
            if (!buffers) rows.softmax.x = rows.softmax.y;
            rows.epilogue.y = rows.softmax.x;

            ef_loop loop = *whole;
            loop.extents = rows.softmax.extents;
            loop.a = ef_matrix_at(loop.a, batch, row, 0);
            loop.b = ef_matrix_at(loop.b, batch, 0, 0);
            loop.sink = segments_sink;
            loop.context = &rows;
            loop.touched = &rows.epilogue;
            loop.only_adds = only_adds(&rows.epilogue);
            loop.reader = summarize;
            ef_run_loop(call, &loop, blocking);
            ef_finish_summaries(call, &rows.softmax, rows.summaries, rows.segments);
            if (!ef_running(call)) { /* the first chunk is the largest */
                call->used = used;
                return;
            }
        }
    call->used = used;
}

static void normalize(ef_call *call, const ef_gemm *problem, ef_loop loop) {
    const normalizer rows = {.epilogue = problem->epilogue,
                             .softmax = {.extents = problem->extents,
                                         .y = problem->epilogue.y,
                                         .normalization = problem->normalization,
                                         .scoring.scale = 1}};
    loop.fixed_segments = true;
    const ef_blocking blocking = ef_plan_loop(call, &loop);
    if (ef_segment_columns(&blocking) < loop.extents.columns) {
        normalize_long_rows(call, &loop, &blocking, rows);
        return;
    }
    loop.sink = whole_rows_sink;
    loop.context = &rows;
    ef_run_loop(call, &loop, &blocking);
}

static ef_loop loop_of(const ef_gemm *problem) {
    return (ef_loop){.extents = problem->extents,
                     .k = problem->k,
                     .a = problem->a,
                     .b = problem->b,
                     .sink = finish_sink,
                     .context = &problem->epilogue,
                     .touched = &problem->epilogue};
}

static void contest_sink(const void *context, const ef_region *region, ef_floats sums) {
    const ef_gemm *problem = context;
    ef_apply_ops(&problem->epilogue, region, sums);
    ef_contest_block(&problem->sampling, problem->extents.columns, region, sums);
}

static void sample(ef_call *call, const ef_gemm *problem) {
    ef_loop loop = loop_of(problem);
    loop.sink = contest_sink;
    loop.context = problem;
    const ef_blocking blocking = ef_plan_loop(call, &loop);
    ef_run_loop(call, &loop, &blocking);
}

void ef_multiply(ef_call *call, const ef_gemm *problem, const ef_team *team) {
    ef_loop loop = loop_of(problem);
    loop.team = team;
    loop.only_adds = only_adds(&problem->epilogue);
    const ef_blocking blocking = ef_plan_loop(call, &loop);
    ef_run_loop(call, &loop, &blocking);
}

/* A small result has too few regions to share out, so a long K is cut into parts instead. */
static int64_t count_k_splits(const ef_call *call, const ef_gemm *problem) {
    enum { SMALL_RESULT = 1 << 16, MOST_PARTS = 32, LEAST_K = 1024, K_PER_SIDE = 16 };
    const ef_extents extents = problem->extents;
    const int64_t outputs = ef_count_elements(extents);
    if (extents.batch > 1 || outputs > SMALL_RESULT || problem->k < 4 * (int64_t)LEAST_K ||
        problem->k < K_PER_SIDE * ef_max(extents.rows, extents.columns))
        return 1;
    const int64_t part_bytes = extents.rows * ef_padded(extents.columns) * (int64_t)sizeof(ef_real);
    return ef_min(ef_min(MOST_PARTS, problem->k / LEAST_K), call->block_bytes / 2 / part_bytes - 1);
}

/* The equal parts are a batch of plain GEMMs, what is left over is one more, and their sum takes
 * the epilogue. */
static void multiply_split_k(ef_call *call, const ef_gemm *problem, int64_t parts) {
    const int64_t k_extent = problem->k / parts & -EF_LANES, done = parts * k_extent;
    ef_sum sum = {.map = {.extents = problem->extents, .epilogue = problem->epilogue},
                  .over_batch = true};
    sum.map.extents.batch = parts + (done < problem->k);
    const int64_t used = call->used;
    sum.map.source = ef_take_matrix(call, sum.map.extents, EF_REAL_DTYPE);

    ef_gemm part = {.extents = {parts, problem->extents.rows, problem->extents.columns},
                    .k = k_extent,
                    .a = problem->a,
                    .b = problem->b,
                    .epilogue = {.scale = 1, .y = sum.map.source}};
    part.a.batch_stride = k_extent * part.a.column_stride;
    part.b.batch_stride = k_extent * part.b.column_stride;
    ef_multiply(call, &part, NULL);
    if (done < problem->k) {
        part.extents.batch = 1;
        part.k = problem->k - done;
        part.a = ef_matrix_at(part.a, parts, 0, 0);
        part.b = ef_matrix_at(part.b, parts, 0, 0);
        ef_shift_epilogue(&part.epilogue, parts, 0, 0);
        ef_multiply(call, &part, NULL);
    }
    ef_cpu_sum(call, &sum);
    call->used = used;
}

static void multiply_elementwise(ef_call *call, const ef_gemm *problem) {
    const int64_t parts = count_k_splits(call, problem);
    if (parts > 1)
        multiply_split_k(call, problem, parts);
    else if (ef_is_batch_of_tiny(problem))
        ef_multiply_tiny(call, problem);
    else
        ef_multiply(call, problem, NULL);
}

bool ef_cpu_gemm(ef_call *call, const ef_gemm *problem) {
    switch (problem->fusion) {
    case EF_FUSE_ELEMENTWISE: multiply_elementwise(call, problem); return true;
    case EF_FUSE_SOFTMAX: normalize(call, problem, loop_of(problem)); return true;
    case EF_FUSE_SAMPLING: sample(call, problem); return true;
#ifndef EF_REAL_F64
    case EF_FUSE_LOSS: ef_cpu_loss_gemm(call, problem); return true;
#endif
    default: return false;
    }
}
