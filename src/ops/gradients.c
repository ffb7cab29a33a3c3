#include "ops/gradients.h"

#include "core/tensor.h"

void ef_clear_gradient(ef_call *call, ef_gradient gradient) {
    if (!gradient.tensor || gradient.add || ef_is_empty(gradient.tensor)) return;
    ef_space space;
    const ef_operand alone = {"a gradient", gradient.tensor, "MN", EF_DEFINES};
    if (!ef_bind(call, &alone, 1, &space)) return;
    ef_fold_by_strides(&space, 0, true);
    for (ef_block block = ef_whole_block(&space); block.valid; ef_next_block(call, &block))
        ef_copy(call, block.extents, (ef_matrix){0}, ef_part(&block, 0));
}

void ef_clear_gradients(ef_call *call, const ef_operand *operands, int count) {
    for (int slot = 0; slot < count; slot++)
        if (operands[slot].flags & EF_OUTPUT)
            ef_clear_gradient(call, ef_gradient_in(&operands[slot]));
}

/* Strides that are dense over the axes along which `view` moves, in its order, counting in `unit`s.
 * Gives the number of those. */
static int64_t pack(const ef_space *space, const ef_view *view, int64_t unit, int64_t *strides) {
    int64_t count = 1;
    for (int axis = 0; axis < space->rank; axis++) {
        if (view->strides[axis] == 0) continue;
        count *= space->extents[axis];
        strides[axis] = unit;
        for (int inner = 0; inner < space->rank; inner++)
            if (view->strides[inner] != 0 &&
                ef_magnitude(view->strides[inner]) < ef_magnitude(view->strides[axis]))
                strides[axis] *= space->extents[inner];
    }
    return count;
}

ef_view ef_take_total(ef_call *call, const ef_space *space, const ef_view *view) {
    ef_view total = {.dtype = space->arithmetic, .form = view->form};
    total.data = ef_take(call, pack(space, view, 1, total.strides) * ef_element_size(total.dtype));
    return total;
}

static bool is_summed(const ef_space *space, const ef_view *view, int axis) {
    return space->extents[axis] > 1 && view->strides[axis] == 0;
}

bool ef_is_broadcast(const ef_space *space, const ef_view *view) {
    for (int axis = EF_AXIS_COLUMNS; view->dtype && axis < space->rank; axis++)
        if (is_summed(space, view, axis)) return true;
    return false;
}

/* Room for the terms. The summed axes are neighbours in it, so that they fold into one. They come
 * first if the columns are among them. */
static ef_view take_terms(ef_call *call, const ef_space *space, const ef_view *gradient) {
    ef_view terms = {.dtype = space->arithmetic, .form = EF_FORM_MN, .output = true};
    const bool sums_first = is_summed(space, gradient, EF_AXIS_COLUMNS);
    int64_t count = sums_first ? 1 : pack(space, gradient, 1, terms.strides);
    for (int axis = EF_AXIS_COLUMNS; axis < space->rank; axis++) {
        if (!is_summed(space, gradient, axis)) continue;
        terms.strides[axis] = count;
        count *= space->extents[axis];
    }
    if (sums_first) count *= pack(space, gradient, count, terms.strides);
    terms.data = ef_take(call, count * ef_element_size(terms.dtype));
    return terms;
}

void ef_sum_view(ef_call *call, const ef_space *shape, const ef_view *source, const ef_view *target,
                 bool add) {
    enum { SOURCE, TARGET };
    ef_space space;
    ef_pair_views(&space, shape, source, target);
    ef_fold_by_strides(&space, SOURCE, true);
    for (int axis = EF_AXIS_BATCH + 1; axis < space.rank; axis++)
        if (is_summed(&space, &space.views[TARGET], axis))
            ef_swap_axes(&space, EF_AXIS_BATCH, axis);

    for (ef_block block = ef_whole_block(&space); block.valid; ef_next_block(call, &block)) {
        ef_epilogue epilogue = ef_into(ef_part(&block, TARGET));
        if (add) ef_add_op(&epilogue, EF_OP_ADD, epilogue.y);
        ef_reduce(call, block.extents, ef_own_extents(epilogue.y, block.extents),
                  ef_part(&block, SOURCE), epilogue);
    }
}

/* The extents of a chunk. The columns are the last to be cut, and before them the summed axes,
 * since each cut there costs a pass over the gradient. */
static void choose_steps(const ef_call *call, const ef_space *space, const ef_view *gradient,
                         bool whole_rows, int64_t *steps) {
    enum { MIN_ELEMENTS = 1024 };
    int64_t room = ef_max(call->block_bytes / ef_element_size(space->arithmetic), MIN_ELEMENTS);
    const int64_t columns = space->extents[EF_AXIS_COLUMNS];
    steps[EF_AXIS_COLUMNS] = whole_rows ? columns : ef_min(columns, room);
    room /= steps[EF_AXIS_COLUMNS];
    for (int summed = 1; summed >= 0; summed--)
        for (int axis = EF_AXIS_ROWS; axis < space->rank; axis++) {
            if (is_summed(space, gradient, axis) != summed) continue;
            steps[axis] = ef_min(space->extents[axis], ef_max(room, 1));
            room /= steps[axis];
        }
}

static void cut(const ef_space *whole, const int64_t *start, const int64_t *steps,
                ef_space *chunk) {
    *chunk = *whole;
    for (int axis = EF_AXIS_COLUMNS; axis < whole->rank; axis++) {
        chunk->extents[axis] = ef_min(steps[axis], whole->extents[axis] - start[axis]);
        for (ef_view *view = chunk->views; view < chunk->views + chunk->view_count; view++) {
            if (!view->dtype) continue;
            view->data += start[axis] * view->strides[axis] * ef_element_size(view->dtype);
            if (chunk->extents[axis] == 1) view->strides[axis] = 0;
        }
    }
}

/* Returns false after the last chunk. */
static bool advance(const ef_call *call, const ef_space *space, const int64_t *steps,
                    int64_t *start) {
    for (int axis = EF_AXIS_COLUMNS; axis < space->rank; axis++) {
        start[axis] = ef_next_start(call, start[axis], steps[axis], space->extents[axis],
                                    EF_ALIGNMENT_PERIOD);
        if (start[axis] < space->extents[axis]) return true;
        start[axis] = 0;
    }
    return false;
}

void ef_sum_gradient(ef_call *call, const ef_space *space, int slot, bool add, ef_terms *terms,
                     const void *problem, bool whole_rows) {
    const ef_view *gradient = &space->views[slot];
    int64_t steps[EF_MAX_AXES] = {0}, start[EF_MAX_AXES] = {0};
    choose_steps(call, space, gradient, whole_rows, steps);
    /* A narrow gradient that several chunks add to is rounded once, from their total. */
    bool totals = false;
    for (int axis = EF_AXIS_COLUMNS; gradient->dtype != space->arithmetic && axis < space->rank;
         axis++)
        totals |= steps[axis] < space->extents[axis] && is_summed(space, gradient, axis);
    const int64_t before = call->used;
    ef_space whole = *space, chunk;
    if (totals) whole.views[slot] = ef_take_total(call, space, gradient);

    const int64_t used = call->used;
    do {
        bool adds = add && !totals;
        for (int axis = EF_AXIS_COLUMNS; axis < space->rank; axis++)
            adds |= start[axis] > 0 && is_summed(space, gradient, axis);
        cut(&whole, start, steps, &chunk);
        const ef_view target = chunk.views[slot];
        chunk.views[slot] = take_terms(call, &chunk, &target);
        terms(call, &chunk, slot, problem);
        ef_sum_view(call, &chunk, &chunk.views[slot], &target, adds);
        call->used = used;
    } while (advance(call, space, steps, start));

    for (int axis = EF_AXIS_COLUMNS; axis < space->rank; axis++)
        if (is_summed(space, gradient, axis)) whole.extents[axis] = 1;
    if (totals) ef_sum_view(call, &whole, &whole.views[slot], gradient, add);
    call->used = before;
}
