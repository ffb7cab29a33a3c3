#include "core/tensor.h"

#include "core/matrix.h"

size_t ef_dtype_size(ef_dtype dtype) {
    return ef_valid_dtype(dtype) ? (size_t)ef_element_size(dtype) : 0;
}

const char *ef_tensor_fault(const ef_tensor *tensor) {
    if (!tensor) return "is null";
    if (tensor->rank < 0 || tensor->rank > EF_MAX_RANK) return "has a rank outside 0 to 16";
    const int64_t size = (int64_t)ef_dtype_size(tensor->dtype);
    if (size == 0) return "has an invalid dtype";
    if (!ef_valid_device(tensor->device)) return "has an invalid device";

    int64_t bytes = size, reach = 0;
    for (int64_t axis = 0; axis < tensor->rank; axis++) {
        const int64_t extent = tensor->shape[axis], stride = tensor->strides[axis];
        if (extent < 0) return "has a negative extent in its shape";
        if (extent <= 1) continue;
        bytes = ef_times(bytes, extent);
        if (bytes > EF_MAX_BYTES) return "has a shape whose byte count overflows";
        const int64_t step = stride == INT64_MIN ? INT64_MAX : ef_times(ef_magnitude(stride), size);
        const int64_t length = ef_times(step, extent - 1);
        if (length > EF_MAX_BYTES - reach) return "has strides whose byte offsets overflow";
        reach += length;
    }
    return NULL;
}

bool ef_is_empty(const ef_tensor *tensor) {
    for (int64_t axis = 0; axis < tensor->rank; axis++)
        if (tensor->shape[axis] == 0) return true;
    return false;
}

bool ef_same_shape(const ef_tensor *a, const ef_tensor *b) {
    if (a->rank != b->rank) return false;
    for (int64_t axis = 0; axis < a->rank; axis++)
        if (a->shape[axis] != b->shape[axis]) return false;
    return true;
}

/* Leading axes of extent 1 do not count, since operands broadcast. */
bool ef_same_view(const ef_tensor *a, const ef_tensor *b) {
    if (a->data != b->data || a->dtype != b->dtype) return false;
    for (int64_t i = a->rank - 1, j = b->rank - 1; i >= 0 || j >= 0; i--, j--) {
        const int64_t extent = i >= 0 ? a->shape[i] : 1;
        if (extent != (j >= 0 ? b->shape[j] : 1)) return false;
        if (extent > 1 && a->strides[i] != b->strides[j]) return false;
    }
    return true;
}

ef_span ef_span_of(const ef_tensor *tensor) {
    const int64_t size = ef_element_size(tensor->dtype);
    ef_span span = {(uintptr_t)tensor->data, (uintptr_t)tensor->data + (uintptr_t)size - 1};
    for (int64_t axis = 0; axis < tensor->rank; axis++) {
        const int64_t length = (tensor->shape[axis] - 1) * tensor->strides[axis] * size;
        *(length < 0 ? &span.first : &span.last) += (uintptr_t)length;
    }
    return span;
}
