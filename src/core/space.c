#include "core/space.h"

#include "core/tensor.h"

bool ef_has_no_rows(const ef_space *space) {
    for (int axis = EF_AXIS_ROWS; axis < space->rank; axis++)
        if (space->extents[axis] == 0) return true;
    return false;
}

static void swap(int64_t *a, int64_t *b) {
    const int64_t kept = *a;
    *a = *b;
    *b = kept;
}

void ef_swap_axes(ef_space *space, int first, int second) {
    if (first == second) return;
    swap(&space->extents[first], &space->extents[second]);
    for (ef_view *view = space->views; view < space->views + space->view_count; view++)
        if (view->dtype) swap(&view->strides[first], &view->strides[second]);
}

void ef_pair_views(ef_space *space, const ef_space *like, const ef_view *first,
                   const ef_view *second) {
    space->rank = like->rank;
    for (int axis = 0; axis < like->rank; axis++) space->extents[axis] = like->extents[axis];
    space->view_count = 2;
    space->views[0] = *first;
    space->views[1] = *second;
}

/* If every view steps along `outer` by the whole length of `inner`, moves it into `inner`. */
static bool join(ef_space *space, int outer, int inner) {
    if (outer == inner || space->extents[outer] == 1 || space->extents[inner] <= 1) return false;
    ef_view *const end = space->views + space->view_count;
    for (const ef_view *view = space->views; view < end; view++)
        if (view->dtype && view->strides[outer] != view->strides[inner] * space->extents[inner])
            return false;
    space->extents[inner] *= space->extents[outer];
    space->extents[outer] = 1;
    for (ef_view *view = space->views; view < end; view++) view->strides[outer] = 0;
    return true;
}

/* A bit for each view that has to stay the same from row to row. Weights must; for a bias that does
 * so now, it keeps the kernels on their fastest epilogues. */
static uint32_t shared_by_rows(const ef_space *space) {
    uint32_t shared = 0;
    for (int slot = 0; slot < space->view_count; slot++) {
        const ef_view *view = &space->views[slot];
        if (!view->dtype) continue;
        const bool constant = view->form == EF_FORM_MN && space->extents[EF_AXIS_ROWS] > 1 &&
                              view->strides[EF_AXIS_ROWS] == 0;
        if (view->form == EF_FORM_NK || constant) shared |= 1U << slot;
    }
    return shared;
}

static bool may_be_rows(const ef_space *space, int axis, uint32_t shared) {
    for (int slot = 0; slot < space->view_count; slot++) {
        const ef_view *view = &space->views[slot];
        if (!view->dtype) continue;
        if (shared >> slot & 1 && view->strides[axis] != 0) return false;
        /* A GEMM cannot sum its output over its own rows. */
        if (view->output && view->form == EF_FORM_MK && view->strides[axis] == 0) return false;
    }
    return true;
}

static void join_all(ef_space *space, int first_inner, int first_outer) {
    for (bool joined = true; joined;) {
        joined = false;
        for (int inner = first_inner; inner < space->rank; inner++)
            for (int outer = first_outer; outer < space->rank; outer++)
                joined |= join(space, outer, inner);
    }
}

static void choose_batch(ef_space *space) {
    for (int axis = EF_AXIS_BATCH + 1; axis < space->rank; axis++)
        if (space->extents[axis] > space->extents[EF_AXIS_BATCH])
            ef_swap_axes(space, EF_AXIS_BATCH, axis);
}

void ef_fold(ef_space *space, bool widen) {
    if (ef_has_no_rows(space)) return;
    if (space->rank == EF_AXIS_BATCH + 1 && space->extents[EF_AXIS_BATCH] == 1) return;

    const uint32_t shared = shared_by_rows(space);
    join_all(space, widen ? EF_AXIS_COLUMNS : EF_AXIS_ROWS, EF_AXIS_ROWS);

    /* The rows are still suitable, or have been joined to another axis and left with extent 1. */
    for (int axis = EF_AXIS_BATCH; axis < space->rank; axis++)
        if (space->extents[axis] > space->extents[EF_AXIS_ROWS] && may_be_rows(space, axis, shared))
            ef_swap_axes(space, EF_AXIS_ROWS, axis);
    choose_batch(space);
}

/* How far the view moves along an axis: very far if it stands still, and further on extent 1. */
static int64_t distance(const ef_space *space, const ef_view *view, int axis) {
    if (space->extents[axis] == 1) return INT64_MAX;
    return view->strides[axis] ? ef_magnitude(view->strides[axis]) : INT64_MAX - 1;
}

void ef_fold_by_strides(ef_space *space, int leader, bool widen) {
    if (ef_has_no_rows(space) || (widen && space->extents[EF_AXIS_COLUMNS] == 0)) return;
    const int first = widen ? EF_AXIS_COLUMNS : EF_AXIS_ROWS;
    join_all(space, first, first);
    const ef_view *view = &space->views[leader];
    for (int place = first; place <= EF_AXIS_ROWS; place++)
        for (int axis = place + 1; axis < space->rank; axis++)
            if (distance(space, view, axis) < distance(space, view, place))
                ef_swap_axes(space, place, axis);
    choose_batch(space);
}

/* A block of a transposed 16-bit operand is then as aligned as the whole. */
enum { ALIGNED_ROWS = 8 };

ef_extents ef_fitting_block(ef_extents whole, int64_t element_bytes, int64_t budget) {
    const int64_t row_bytes = ef_max(ef_times(whole.columns, element_bytes), 1);
    const int64_t rows = ef_max(budget / row_bytes, ALIGNED_ROWS);
    if (rows >= whole.rows)
        return (ef_extents){ef_min(whole.batch, rows / whole.rows), whole.rows, whole.columns};

    /* Blocks of nearly equal height, in whole tiles of any backend where they are tall enough. */
    const int64_t tile = rows >= 1024 ? 256 : ALIGNED_ROWS;
    const int64_t count = ef_divide_up(whole.rows, rows / tile * tile);
    return (ef_extents){1, ef_round_up(ef_divide_up(whole.rows, count), tile), whole.columns};
}

static int64_t step_along(const ef_block *block, int axis) {
    return axis == EF_AXIS_ROWS ? block->step.rows : axis == EF_AXIS_BATCH ? block->step.batch : 1;
}

static void clip(ef_block *block) {
    const ef_extents whole = ef_space_extents(block->space);
    block->extents.batch = ef_min(block->step.batch, whole.batch - block->start[EF_AXIS_BATCH]);
    block->extents.rows = ef_min(block->step.rows, whole.rows - block->start[EF_AXIS_ROWS]);
    block->extents.columns = whole.columns;
}

ef_block ef_first_block(const ef_space *space, ef_extents step) {
    ef_block block = {.space = space, .step = step, .valid = !ef_has_no_rows(space)};
    clip(&block);
    return block;
}

void ef_next_block(const ef_call *call, ef_block *block) {
    for (int axis = EF_AXIS_ROWS; axis < block->space->rank; axis++) {
        block->start[axis] = ef_next_start(call, block->start[axis], step_along(block, axis),
                                           block->space->extents[axis], EF_ALIGNMENT_PERIOD);
        if (block->start[axis] < block->space->extents[axis]) {
            clip(block);
            return;
        }
        block->start[axis] = 0;
    }
    block->valid = false;
}

ef_matrix ef_part_of(const ef_block *block, const ef_view *view) {
    int64_t offset = 0;
    for (int axis = EF_AXIS_ROWS; axis < block->space->rank; axis++)
        offset += block->start[axis] * view->strides[axis];
    const bool has_depth = view->form & 1 << EF_AXIS_K;
    return (ef_matrix){.data = view->data + offset * ef_element_size(view->dtype),
                       .batch_stride = view->strides[EF_AXIS_BATCH],
                       .row_stride =
                           view->strides[view->form == EF_FORM_NK ? EF_AXIS_COLUMNS : EF_AXIS_ROWS],
                       .column_stride = view->strides[has_depth ? EF_AXIS_K : EF_AXIS_COLUMNS],
                       .dtype = view->dtype};
}

bool ef_is_first_visit(const ef_block *block, const ef_view *view) {
    for (int axis = EF_AXIS_ROWS; axis < block->space->rank; axis++)
        if (view->strides[axis] == 0 && block->start[axis] > 0) return false;
    return true;
}

bool ef_is_last_visit(const ef_block *block, const ef_view *view) {
    for (int axis = EF_AXIS_ROWS; axis < block->space->rank; axis++)
        if (view->strides[axis] == 0 &&
            block->start[axis] + step_along(block, axis) < block->space->extents[axis])
            return false;
    return true;
}
