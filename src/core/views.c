/* The public functions from view to view. */
#include <inttypes.h>

#include "core/call.h"
#include "core/tensor.h"

/* Sets the message. These functions have no call of their own. */
#define refuse(function, ...)                                                                      \
    (ef_refuse(&(ef_call){.name = (function)}, __VA_ARGS__), EF_INVALID_ARGUMENT)

static bool valid_shape(int64_t rank, const int64_t *shape) {
    return rank >= 0 && rank <= EF_MAX_RANK && (shape || rank == 0);
}

ef_tensor ef_dense(void *data, ef_dtype dtype, ef_device device, int64_t rank,
                   const int64_t *shape) {
    ef_tensor tensor = {.data = data, .dtype = dtype, .device = device, .rank = -1};
    if (!valid_shape(rank, shape)) return tensor;
    tensor.rank = rank;
    int64_t stride = 1;
    for (int64_t axis = rank - 1; axis >= 0; axis--) {
        tensor.shape[axis] = shape[axis];
        tensor.strides[axis] = stride;
        stride = ef_times(stride, ef_max(shape[axis], 1));
    }
    return tensor;
}

static bool check_view(const char *function, const ef_tensor *tensor, const ef_tensor *view) {
    const char *fault = ef_tensor_fault(tensor);
    if (fault || !view)
        (void)refuse(function, "%s %s", fault ? "tensor" : "view", fault ? fault : "is null");
    return !fault && view;
}

/* Also turns a negative axis into its positive twin. */
static bool check_axis(const char *function, const ef_tensor *tensor, const ef_tensor *view,
                       int64_t *axis) {
    if (!check_view(function, tensor, view)) return false;
    const bool fits = *axis >= -tensor->rank && *axis < tensor->rank;
    if (!fits)
        (void)refuse(function, "axis %" PRId64 " is out of range for shape %s", *axis,
                     ef_shape_of(tensor).text);
    if (*axis < 0) *axis += tensor->rank;
    return fits;
}

/* A dense tensor like `tensor` but of the new shape, to be given its strides by the caller. */
static bool check_new_shape(const char *function, const ef_tensor *tensor, int64_t rank,
                            const int64_t *shape, ef_tensor *result) {
    *result = ef_dense(tensor->data, tensor->dtype, tensor->device, rank, shape);
    const char *fault = rank > 0 && !shape ? "has a null shape" : ef_tensor_fault(result);
    if (fault) (void)refuse(function, "the new view %s", fault);
    return !fault;
}

static ef_tensor sliced(ef_tensor tensor, int64_t axis, int64_t start, int64_t count,
                        int64_t step) {
    if (tensor.data && count > 0 && !ef_is_empty(&tensor))
        tensor.data =
            (char *)tensor.data + start * tensor.strides[axis] * ef_element_size(tensor.dtype);
    tensor.shape[axis] = count;
    if (count > 1) tensor.strides[axis] *= step;
    return tensor;
}

ef_status ef_slice(const ef_tensor *tensor, int64_t axis, int64_t start, int64_t count,
                   int64_t step, ef_tensor *view) {
    if (!check_axis(__func__, tensor, view, &axis)) return EF_INVALID_ARGUMENT;
    if (step == 0) return refuse(__func__, "step is 0");
    if (count < 0) return refuse(__func__, "count is negative");

    const int64_t extent = tensor->shape[axis];
    const bool inside = count == 0
                            ? start >= 0 && start <= extent
                            : start >= 0 && start < extent &&
                                  count - 1 <= (step > 0 ? extent - 1 - start : -start) / step;
    if (!inside)
        return refuse(__func__,
                      "start %" PRId64 ", count %" PRId64 " and step %" PRId64
                      " leave axis %" PRId64 ", whose extent is %" PRId64,
                      start, count, step, axis, extent);
    *view = sliced(*tensor, axis, start, count, step);
    return EF_OK;
}

ef_status ef_select(const ef_tensor *tensor, int64_t axis, int64_t index, ef_tensor *view) {
    if (!check_axis(__func__, tensor, view, &axis)) return EF_INVALID_ARGUMENT;
    if (index < 0 || index >= tensor->shape[axis])
        return refuse(__func__,
                      "index %" PRId64 " is out of range for axis %" PRId64 " of shape %s", index,
                      axis, ef_shape_of(tensor).text);
    *view = sliced(*tensor, axis, index, 1, 1);
    for (view->rank--; axis < view->rank; axis++) {
        view->shape[axis] = view->shape[axis + 1];
        view->strides[axis] = view->strides[axis + 1];
    }
    return EF_OK;
}

ef_status ef_chunk(const ef_tensor *tensor, int64_t axis, int64_t count, ef_tensor *views) {
    if (!check_axis(__func__, tensor, views, &axis)) return EF_INVALID_ARGUMENT;
    const ef_tensor whole = *tensor;
    if (count < 1 || whole.shape[axis] % count != 0)
        return refuse(__func__, "count %" PRId64 " does not divide axis %" PRId64 " of shape %s",
                      count, axis, ef_shape_of(&whole).text);
    const int64_t length = whole.shape[axis] / count;
    for (int64_t i = 0; i < count; i++) views[i] = sliced(whole, axis, i * length, length, 1);
    return EF_OK;
}

ef_status ef_transpose(const ef_tensor *tensor, int64_t first_axis, int64_t second_axis,
                       ef_tensor *view) {
    if (!check_axis(__func__, tensor, view, &first_axis) ||
        !check_axis(__func__, tensor, view, &second_axis))
        return EF_INVALID_ARGUMENT;
    int64_t axes[EF_MAX_RANK];
    for (int64_t axis = 0; axis < EF_MAX_RANK; axis++) axes[axis] = axis;
    axes[first_axis] = second_axis;
    axes[second_axis] = first_axis;
    return ef_permute(tensor, axes, view);
}

ef_status ef_permute(const ef_tensor *tensor, const int64_t *axes, ef_tensor *view) {
    if (!check_view(__func__, tensor, view)) return EF_INVALID_ARGUMENT;
    if (!axes && tensor->rank > 0) return refuse(__func__, "axes is null");

    ef_tensor result = *tensor;
    bool taken[EF_MAX_RANK] = {false};
    for (int64_t i = 0; i < tensor->rank; i++) {
        int64_t axis = axes[i];
        if (!check_axis(__func__, tensor, view, &axis)) return EF_INVALID_ARGUMENT;
        if (taken[axis]) return refuse(__func__, "axes names axis %" PRId64 " twice", axis);
        taken[axis] = true;
        result.shape[i] = tensor->shape[axis];
        result.strides[i] = tensor->strides[axis];
    }
    *view = result;
    return EF_OK;
}

ef_status ef_broadcast(const ef_tensor *tensor, int64_t rank, const int64_t *shape,
                       ef_tensor *view) {
    ef_tensor result;
    if (!check_view(__func__, tensor, view) ||
        !check_new_shape(__func__, tensor, rank, shape, &result))
        return EF_INVALID_ARGUMENT;

    bool fits = rank >= tensor->rank;
    for (int64_t axis = 0; fits && axis < rank; axis++) {
        const int64_t old_axis = axis - (rank - tensor->rank);
        const bool stretched = old_axis < 0 || tensor->shape[old_axis] == 1;
        fits = stretched || tensor->shape[old_axis] == shape[axis];
        result.strides[axis] = stretched ? 0 : tensor->strides[old_axis];
    }
    if (!fits)
        return refuse(__func__, "shape %s does not broadcast to %s", ef_shape_of(tensor).text,
                      ef_shape_text(rank, shape).text);
    *view = result;
    return EF_OK;
}

static int64_t element_count(int64_t rank, const int64_t *shape) {
    int64_t count = 1;
    for (int64_t axis = 0; axis < rank; axis++) count = ef_times(count, shape[axis]);
    return count;
}

/* Walks both shapes from the last axis. Each new axis takes its elements from the current run:
 * consecutive old axes that a single stride steps through. Both have the same, non-zero count. */
static bool restride(const ef_tensor *tensor, ef_tensor *result) {
    int64_t old_axis = tensor->rank - 1, run = 1, stride = 1;
    for (int64_t axis = result->rank - 1; axis >= 0; axis--) {
        const int64_t extent = result->shape[axis];
        for (; run % extent != 0; old_axis--) {
            if (tensor->shape[old_axis] == 1) continue;
            if (run == 1) stride = tensor->strides[old_axis];
            if (tensor->strides[old_axis] != stride * run) return false;
            run *= tensor->shape[old_axis];
        }
        result->strides[axis] = stride;
        stride *= extent;
        run /= extent;
    }
    return true;
}

ef_status ef_reshape(const ef_tensor *tensor, int64_t rank, const int64_t *shape, ef_tensor *view) {
    if (!check_view(__func__, tensor, view)) return EF_INVALID_ARGUMENT;
    if (!valid_shape(rank, shape))
        return refuse(__func__, "rank is outside 0 to 16, or shape is null");

    int64_t extents[EF_MAX_RANK] = {0}, free_axis = -1;
    for (int64_t axis = 0; axis < rank; axis++) {
        if (shape[axis] == -1 && free_axis < 0) free_axis = axis;
        extents[axis] = axis == free_axis ? 1 : shape[axis];
    }
    const int64_t count = element_count(tensor->rank, tensor->shape);
    const int64_t stated = element_count(rank, extents);
    if (free_axis >= 0 && stated > 0) extents[free_axis] = count / stated;

    ef_tensor result;
    if (!check_new_shape(__func__, tensor, rank, extents, &result)) return EF_INVALID_ARGUMENT;
    const char *fault = NULL;
    if (element_count(rank, extents) != count || (free_axis >= 0 && stated == 0))
        fault = "the element counts do not agree";
    else if (count > 0 && !restride(tensor, &result))
        fault = "its strides would need a copy";
    if (fault)
        return refuse(__func__, "shape %s cannot become %s: %s", ef_shape_of(tensor).text,
                      ef_shape_text(rank, shape).text, fault);
    *view = result;
    return EF_OK;
}
