#include "cpu/kernels/gemm/tiny.h"

#include "cpu/kernels/epilogue.h"

/* The scratch holds a [M, K], b [N, K] and the sums [M, N], with a line of lanes for each element.
 */
enum { MOST_LINES = EF_STACK_SCRATCH / sizeof(ef_vector), MOST_VECTORS = 4 };

typedef struct tiny_plan {
    const ef_gemm *problem;
    ef_epilogue epilogue; /* with its matrices turned */
    int64_t lanes;        /* of a line, and so the matrices that go together */
} tiny_plan;

static int64_t count_lines(const ef_gemm *problem) {
    const int64_t m = problem->extents.rows, n = problem->extents.columns;
    return (m + n) * problem->k + m * n;
}

bool ef_is_batch_of_tiny(const ef_gemm *problem) {
    enum { LONGEST = 32, MOST_ELEMENTS = 256 }; /* beyond which a visit to each repays itself */
    const ef_extents extents = problem->extents;
    return extents.batch >= EF_LANES && problem->k > 0 &&
           ef_max(ef_max(extents.rows, extents.columns), problem->k) <= LONGEST &&
           count_lines(problem) <= ef_min(MOST_ELEMENTS, MOST_LINES);
}

/* [batch, rows, columns] as [rows, columns, batch]. */
static ef_matrix turned(ef_matrix matrix) {
    ef_exchange_batch_and_rows(&matrix);
    return ef_transposed(matrix);
}

/* Of the matrices from `first` on. It reads along whichever axis is contiguous, and all at once if
 * the other follows without a gap. */
static void gather(ef_matrix matrix, ef_extents extents, int64_t first, ef_floats lines) {
    int64_t step = extents.columns * lines.stride;
    if (matrix.row_stride == 1 && matrix.column_stride != 1) {
        matrix = ef_transposed(matrix);
        extents = ef_transposed_extents(extents);
        const int64_t stride = lines.stride;
        lines.stride = step, step = stride;
    } else if (matrix.row_stride == extents.columns * matrix.column_stride) {
        extents = (ef_extents){extents.batch, 1, extents.rows * extents.columns};
    }
    matrix = turned(matrix);
    for (int64_t i = 0; i < extents.rows; i++)
        ef_read_block(&matrix, &(ef_region){i, 0, first, extents.columns, extents.batch},
                      (ef_floats){lines.data + i * step, lines.stride});
}

/* One row of each result, from that row of a. */
static void multiply_row(ef_floats a, ef_floats b, ef_floats sums, int64_t n, int64_t k_extent,
                         int64_t count) {
    for (int64_t j = 0; j < n; j++)
        for (int64_t lane = 0; lane < count; lane += EF_LANES) {
            ef_vector sum = ef_zero();
            for (int64_t k = 0; k < k_extent; k++)
                sum = ef_fma(ef_load(ef_row_of(a, k) + lane),
                             ef_load(ef_row_of(b, j * k_extent + k) + lane), sum);
            ef_store(ef_row_of(sums, j) + lane, sum);
        }
}

static void tiny_work(const void *context, ef_worker *worker) {
    const tiny_plan *plan = context;
    const ef_gemm *problem = plan->problem;
    const int64_t m = problem->extents.rows, n = problem->extents.columns, k = problem->k;
    const ef_floats a = {worker->scratch, plan->lanes}, b = ef_block_at(a, m * k, 0),
                    sums = ef_block_at(b, n * k, 0);
    while (ef_next_item(worker)) {
        const int64_t first = worker->item * plan->lanes;
        const int64_t count = ef_min(plan->lanes, problem->extents.batch - first);
        gather(problem->a, (ef_extents){count, m, k}, first, a);
        gather(problem->b, (ef_extents){count, n, k}, first, b);
        for (int64_t i = 0; i < m; i++) {
            multiply_row(ef_block_at(a, i * k, 0), b, sums, n, k, count);
            ef_finish_block(&plan->epilogue, &(ef_region){i, 0, first, n, count}, sums);
        }
    }
}

void ef_multiply_tiny(ef_call *call, const ef_gemm *problem) {
    ef_name_kernel(call, "gemm_tiny_" EF_ISA_NAME);
    tiny_plan plan = {problem, problem->epilogue,
                      EF_LANES * ef_min(MOST_VECTORS, MOST_LINES / count_lines(problem))};
    plan.epilogue.y = turned(plan.epilogue.y);
    for (int i = 0; i < plan.epilogue.op_count; i++)
        plan.epilogue.ops[i].operand = turned(plan.epilogue.ops[i].operand);
    const int64_t batch = problem->extents.batch;
    ef_run_items(call, ef_times(batch, count_lines(problem)), ef_divide_up(batch, plan.lanes),
                 tiny_work, &plan);
}
