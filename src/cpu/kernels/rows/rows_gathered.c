/* Small matrices are copied to a stage, side by side, so that their rows fill the lanes of whole
 * vectors. The operation is then given a copy of its problem whose operands are on the stage.
 *
 * Row r of matrix m has lane m * rows + r if they are gathered by matrix, which moves short runs as
 * they are. By row it has lane r * matrices + m, which takes transposes, and suits shorter runs.
 *
 * This makes a softmax over axis 1 of [65536, 3, 7] or [16384, 21, 4] over four times as fast. */
#include "cpu/kernels/rows/rows.h"

#include <stddef.h>
#include <string.h>

enum {
    STAGE_FLOATS = 3 * EF_BUFFER_FLOATS / 2,
    SMALL_MATRIX = 16 * EF_LANES, /* elements */
    SMALL_ALONG = 6 * EF_LANES,   /* the same, if its rows are dense and fill a vector */
    LONG_SIDE = 2 * EF_LANES,     /* beyond which a small matrix has half as many */
    LEAST_RUN = 8,                /* that is better moved as it is */
};

static int64_t height_of(const ef_row_job *job, const ef_row_operand *operand) {
    return operand->use & EF_PER_ROW ? 1 : job->extents.columns;
}

/* Whether its matrices waste many lanes, or else are done too soon to repay a visit. */
static bool is_worth_gathering(const ef_row_job *job) {
    const int64_t rows = job->extents.rows, columns = job->extents.columns;
    if (job->extents.batch <= EF_LANES || columns == 0) return false;
    const int64_t most = ef_max(rows, columns) > LONG_SIDE ? SMALL_MATRIX / 2 : SMALL_MATRIX;
    if (columns < EF_LANES) return rows * columns <= most;
    if (job->operands[0].matrix->column_stride == 1) return rows * columns <= SMALL_ALONG;
    return rows <= LEAST_RUN && rows * columns <= most;
}

bool ef_plan_gathering(ef_row_job *job) {
    if (job->problem_bytes == 0 || !is_worth_gathering(job)) return false;
    const ef_extents extents = job->extents;
    int64_t lane_floats = 1;
    bool has_runs = extents.rows >= LEAST_RUN / 2;
    for (int i = 0; i < EF_ROW_OPERANDS && job->operands[i].matrix; i++) {
        const ef_matrix *matrix = job->operands[i].matrix;
        if (!ef_present(*matrix)) continue;
        lane_floats += height_of(job, &job->operands[i]);
        has_runs = has_runs && (matrix->row_stride == 0 || matrix->row_stride == 1);
    }
    const int64_t fitting = (STAGE_FLOATS - EF_ROW_OPERANDS * EF_LANES) / lane_floats;
    const int64_t lanes = ef_min(ef_min(fitting, EF_BUFFER_FLOATS / extents.columns), EF_BAND_ROWS);
    const int64_t matrices = (lanes & -EF_LANES) / extents.rows;
    if (matrices >= EF_LANES && !(has_runs && extents.rows >= LEAST_RUN)) {
        job->gathering = EF_BY_ROW;
        job->gathered = matrices & -EF_LANES;
    } else if (has_runs && matrices > 1) {
        job->gathering = EF_BY_MATRIX;
        job->gathered = matrices;
    }
    return job->gathering != EF_NOT_GATHERED;
}

/* Some matrices of the batch, from `first` on. */
typedef struct group {
    const ef_row_job *job;
    int64_t first, count;
    int64_t matrix_lanes, row_lanes; /* from one to the next */
    int64_t lanes, stride;           /* of a row of the stage: those in use, and all */
} group;

static group group_of(const ef_row_job *job, int64_t index) {
    const int64_t first = index * job->gathered, rows = job->extents.rows;
    const int64_t count = ef_min(job->gathered, job->extents.batch - first);
    const int64_t lanes = rows * (job->gathering == EF_BY_ROW ? ef_padded(count) : count);
    if (job->gathering == EF_BY_ROW)
        return (group){job, first, count, 1, ef_padded(count), lanes, lanes};
    return (group){job, first, count, rows, 1, lanes, ef_padded(lanes)};
}

static void move_block(bool writes, const ef_matrix *matrix, ef_region region, ef_floats block) {
    if (writes)
        ef_write_block(matrix, &region, block);
    else
        ef_read_block(matrix, &region, block);
}

/* Between an operand, which has been transposed and has `height` rows, and the stage. */
static void move(bool writes, const group *at, ef_matrix matrix, int64_t height, ef_real *stage) {
    const int64_t width = at->job->extents.rows;
    if (at->job->gathering == EF_BY_MATRIX) {
        ef_exchange_batch_and_rows(&matrix);
        for (int64_t i = 0; i < height; i++)
            move_block(writes, &matrix, (ef_region){i, at->first, 0, at->count, width},
                       (ef_floats){stage + i * at->stride, width});
        return;
    }
    ef_matrix turned = {matrix.data, matrix.column_stride, matrix.row_stride, matrix.batch_stride,
                        matrix.dtype};
    if (height == 1 || matrix.row_stride == width * matrix.column_stride) {
        turned.row_stride = matrix.column_stride;
        move_block(writes, &turned, (ef_region){0, 0, at->first, height * width, at->count},
                   (ef_floats){stage, at->row_lanes});
        return;
    }
    for (int64_t j = 0; j < width; j++)
        move_block(writes, &turned, (ef_region){j, 0, at->first, height, at->count},
                   (ef_floats){stage + j * at->row_lanes, at->stride});
}

static void gather_mask(const group *at, const ef_matrix *mask, uint8_t *stage) {
    const ef_extents extents = at->job->extents;
    memset(stage, 0, (size_t)(extents.columns * at->stride));
    for (int64_t i = 0; i < extents.columns; i++)
        for (int64_t j = 0; j < extents.rows; j++) {
            const uint8_t *keeps = ef_element(mask, at->first, i, j);
            uint8_t *lanes = stage + i * at->stride + j * at->row_lanes;
            for (int64_t m = 0; m < at->count; m++)
                lanes[m * at->matrix_lanes] = keeps[m * mask->batch_stride];
        }
}

/* Over the next group's part of an operand, if that is one run, in step with the stage. */
static ef_stream stream_ahead(const group *at, const ef_matrix *matrix) {
    const ef_extents extents = at->job->extents;
    if (!matrix || !ef_present(*matrix) || matrix->batch_stride != extents.rows * extents.columns)
        return ef_idle_stream(at);
    const int64_t size = ef_element_size(matrix->dtype);
    const uintptr_t start = (uintptr_t)ef_element(matrix, at->first, 0, 0);
    return (ef_stream){start + (uintptr_t)(at->count * matrix->batch_stride * size),
                       at->lanes * size, size};
}

static void gathered_work(const void *context, ef_worker *worker) {
    const ef_row_job *job = context;
    alignas(EF_CACHE_LINE) ef_real stage[STAGE_FLOATS];
    alignas(max_align_t) char problem[EF_ROW_PROBLEM_BYTES];
    memcpy(problem, job->problem, job->problem_bytes);
    while (ef_next_item(worker)) {
        const group at = group_of(job, worker->item);
        ef_real *places[EF_ROW_OPERANDS] = {0}, *next = stage;
        for (int i = 0; i < EF_ROW_OPERANDS && job->operands[i].matrix; i++) {
            const ef_row_operand *operand = &job->operands[i];
            const ef_matrix *matrix = operand->matrix;
            if (!ef_present(*matrix)) continue;
            const int64_t height = height_of(job, operand);
            const bool is_mask = matrix->dtype == EF_BOOL;
            if (is_mask)
                gather_mask(&at, matrix, (uint8_t *)next);
            else if (operand->use & EF_READ)
                move(false, &at, *matrix, height, next);
            const ef_matrix staged = {(char *)next, 0, operand->use & EF_PER_ROW ? 0 : at.stride, 1,
                                      is_mask ? EF_BOOL : EF_REAL_DTYPE};
            const ptrdiff_t offset = (const char *)matrix - (const char *)job->problem;
            memcpy(problem + offset, &staged, sizeof staged);
            places[i] = next;
            next += height * at.stride + EF_LANES; /* the last run is stored as a whole vector */
        }
        const ef_region region = {.rows = job->extents.columns, .columns = at.lanes};
        ef_stream ahead[EF_STREAMED_OPERANDS];
        for (int i = 0; i < EF_STREAMED_OPERANDS; i++)
            ahead[i] = stream_ahead(&at, job->operands[i].matrix);
        job->operation->whole(problem, &(ef_row_tile){region, region, true, ahead},
                              worker->scratch);
        for (int i = 0; i < EF_ROW_OPERANDS; i++) {
            const ef_row_operand *operand = &job->operands[i];
            if (places[i] && operand->use & EF_WRITTEN)
                move(true, &at, *operand->matrix, height_of(job, operand), places[i]);
        }
    }
}

void ef_run_gathered(const ef_call *call, const ef_row_job *job, int64_t cycles) {
    ef_run_items(call, cycles, ef_divide_up(job->extents.batch, job->gathered), gathered_work, job);
}
