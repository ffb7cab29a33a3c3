#include "ops/flat.h"

#include "core/tensor.h"

ef_extents ef_flat_extents(const ef_tensor *tensor) {
    ef_extents extents = {1, 1, tensor->shape[tensor->rank - 1]};
    for (int64_t axis = 0; axis < tensor->rank - 1; axis++) extents.rows *= tensor->shape[axis];
    return extents;
}

bool ef_lies_flat(const ef_tensor *tensor, ef_matrix *matrix) {
    const int64_t last = tensor->rank - 1;
    *matrix = (ef_matrix){ef_data_of(tensor), .column_stride = 1, .dtype = tensor->dtype};
    if (ef_is_empty(tensor)) return true;
    for (int64_t axis = last - 1, rows = 1; axis >= 0; rows *= tensor->shape[axis--]) {
        if (tensor->shape[axis] == 1) continue;
        if (rows == 1) matrix->row_stride = tensor->strides[axis];
        if (tensor->strides[axis] != rows * matrix->row_stride) return false;
    }
    return tensor->shape[last] == 1 || tensor->strides[last] == 1;
}

ef_tensor ef_unflatten(ef_matrix matrix, int64_t rank, const int64_t *shape) {
    ef_tensor tensor = ef_dense(matrix.data, matrix.dtype, EF_CPU, rank, shape);
    for (int64_t axis = rank - 2, rows = 1; axis >= 0; rows *= shape[axis--])
        tensor.strides[axis] = ef_times(rows, matrix.row_stride);
    return tensor;
}

static ef_view view_of(const ef_tensor *tensor) {
    ef_view view = {ef_data_of(tensor), tensor->dtype, .form = EF_FORM_MN};
    for (int64_t axis = 0; axis < tensor->rank; axis++)
        if (tensor->shape[axis] > 1) view.strides[tensor->rank - axis] = tensor->strides[axis];
    return view;
}

void ef_copy_tensor(ef_call *call, const ef_tensor *source, const ef_tensor *target, bool add) {
    if (ef_is_empty(source)) return;
    ef_space shape;
    shape.rank = (int)ef_max(source->rank, EF_AXIS_BATCH) + 1;
    for (int axis = 0; axis < shape.rank; axis++)
        shape.extents[axis] =
            axis > 0 && axis <= source->rank ? source->shape[source->rank - axis] : 1;
    const ef_view from = view_of(source), to = view_of(target);
    ef_sum_view(call, &shape, &from, &to, add);
}

ef_matrix ef_flat_input(ef_call *call, const ef_tensor *tensor) {
    ef_matrix matrix = {0};
    if (!tensor || ef_lies_flat(tensor, &matrix)) return matrix;
    matrix = ef_take_matrix(call, ef_flat_extents(tensor), tensor->dtype);
    const ef_tensor copy = ef_unflatten(matrix, tensor->rank, tensor->shape);
    ef_copy_tensor(call, tensor, &copy, false);
    return matrix;
}

ef_target ef_flat_output(ef_call *call, ef_gradient output) {
    ef_target flat = {.add = output.add != 0};
    if (!output.tensor || ef_lies_flat(output.tensor, &flat.matrix)) return flat;
    /* What is yet to be added stays wide, so that it is rounded once. */
    const ef_dtype own = output.tensor->dtype, dtype = output.add && own != EF_F64 ? EF_F32 : own;
    return (ef_target){ef_take_matrix(call, ef_flat_extents(output.tensor), dtype), false};
}

void ef_finish_flat(ef_call *call, ef_gradient output, ef_target flat) {
    if (!output.tensor || ef_lies_flat(output.tensor, &(ef_matrix){0})) return;
    const ef_tensor copy = ef_unflatten(flat.matrix, output.tensor->rank, output.tensor->shape);
    ef_copy_tensor(call, &copy, output.tensor, output.add != 0);
}
