/* New PyTorch tensors, from the allocator that Inductor's code calls. They are like any other, and
 * take half the time, since it has no parser and no dispatcher. */
#include "torch.h"

bool ef_py_make_dense(ef_tensor *layout) {
    int64_t stride = 1;
    for (int64_t axis = layout->rank - 1; axis >= 0; axis--) {
        const int64_t extent = layout->shape[axis];
        layout->strides[axis] = stride;
        if (extent <= 0 || __builtin_mul_overflow(stride, extent, &stride)) return false;
    }
    return true;
}

/* Of a dense tensor PyTorch keeps even the strides of axes of extent 1: they tell its format. */
bool ef_py_make_alike(ef_tensor *layout) {
    bool is_dense = true, is_ordered = true;
    int64_t dense_stride = 1, inner_stride = 1;
    for (int64_t axis = layout->rank - 1; axis >= 0; axis--) {
        const int64_t extent = layout->shape[axis], stride = layout->strides[axis];
        is_dense = is_dense && (extent == 1 || stride == dense_stride);
        is_ordered = is_ordered && stride >= inner_stride;
        if (extent <= 0 || __builtin_mul_overflow(dense_stride, extent, &dense_stride) ||
            __builtin_add_overflow(stride, extent > 1, &inner_stride))
            return false;
    }
    return is_dense || (is_ordered && ef_py_make_dense(layout));
}

static PyObject *tuple_of(const int64_t *values, int64_t count) {
    PyObject *tuple = PyTuple_New(count);
    for (int64_t i = 0; tuple && i < count; i++) {
        PyObject *item = PyLong_FromLongLong(values[i]);
        if (!item || PyTuple_SetItem(tuple, i, item) != 0) Py_CLEAR(tuple);
    }
    return tuple;
}

static bool is_current(ef_device device) {
    PyObject *ordinal = PyObject_CallNoArgs(ef_py_torch.current_device);
    const bool matches = ordinal && EF_CUDA(PyLong_AsLong(ordinal)) == device;
    Py_XDECREF(ordinal);
    return matches;
}

PyObject *ef_py_new_tensor(const ef_tensor *layout, PyObject *dtype) {
    const bool on_cpu = layout->device == EF_CPU;
    PyObject *allocator = on_cpu ? ef_py_torch.empty_on_cpu : ef_py_torch.empty_on_cuda;
    PyObject *some_dtype = PyTuple_GetItem(ef_py_torch.floating_dtypes, 0);
    if (allocator == Py_None || Py_TYPE(dtype) != Py_TYPE(some_dtype) ||
        !(on_cpu || is_current(layout->device)))
        return NULL;
    PyObject *shape = tuple_of(layout->shape, layout->rank);
    PyObject *strides = shape ? tuple_of(layout->strides, layout->rank) : NULL;
    PyObject *tensor =
        strides ? PyObject_CallFunctionObjArgs(allocator, shape, strides, dtype, NULL) : NULL;
    Py_XDECREF(shape);
    Py_XDECREF(strides);
    return tensor;
}

static bool read_layout(PyObject *tensor, ef_tensor *layout) {
    DLTensor view;
    if (!ef_py_view_plain(tensor, &view) || view.ndim > EF_MAX_RANK || !view.strides) return false;
    layout->device = view.device.device_type == kDLCPU ? EF_CPU : EF_CUDA(view.device.device_id);
    layout->rank = view.ndim;
    for (int32_t axis = 0; axis < view.ndim; axis++) {
        layout->shape[axis] = view.shape[axis];
        layout->strides[axis] = view.strides[axis];
    }
    return true;
}

/* Whatever is no plain integer of 64 bits becomes -1. */
static bool read_shape(PyObject *shape, ef_tensor *layout) {
    if (!PyTuple_Check(shape) || PyTuple_Size(shape) > EF_MAX_RANK) return false;
    layout->rank = PyTuple_Size(shape);
    for (int64_t axis = 0; axis < layout->rank; axis++) {
        PyObject *extent = PyTuple_GetItem(shape, axis);
        int overflow;
        layout->shape[axis] =
            PyLong_CheckExact(extent) ? PyLong_AsLongLongAndOverflow(extent, &overflow) : -1;
    }
    return true;
}

PyObject *ef_py_new_dense(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    if (count != 3) return PyErr_Format(PyExc_TypeError, "new_dense takes like, shape and dtype");
    PyObject *like = arguments[0], *shape = arguments[1], *dtype = arguments[2];
    ef_tensor layout;
    if (read_layout(like, &layout) && read_shape(shape, &layout) && ef_py_make_dense(&layout)) {
        PyObject *tensor = ef_py_new_tensor(&layout, dtype);
        if (tensor || PyErr_Occurred()) return tensor;
    }
    return PyObject_CallFunctionObjArgs(ef_py_torch.new_empty, like, shape, dtype, NULL);
}

static PyObject *new_like(PyObject *like, PyObject *dtype) {
    ef_tensor layout;
    if (read_layout(like, &layout) && ef_py_make_alike(&layout)) {
        PyObject *tensor = ef_py_new_tensor(&layout, dtype);
        if (tensor || PyErr_Occurred()) return tensor;
    }
    return PyObject_CallFunctionObjArgs(ef_py_torch.empty_like, like, dtype, NULL);
}

PyObject *ef_py_new_like(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    if (count != 2) return PyErr_Format(PyExc_TypeError, "new_like takes like and dtype");
    return new_like(arguments[0], arguments[1]);
}

/* ---- Tensors that share a buffer ------------------------------------------------------------- */

typedef struct shared_buffer {
    PyObject *dtype, *like;
    int64_t size;
    PyObject *tensor; /* the only reference that is owned */
} shared_buffer;

typedef struct share {
    ef_tensor layout;
    PyObject *dtype;
    shared_buffer *buffer; /* null if it needs memory of its own */
    int64_t start;
} share;

/* Finds the tensor's place. `buffers` ends with one that has no dtype. */
static bool place_share(PyObject *like, shared_buffer *buffers, share *own) {
    own->buffer = NULL;
    own->dtype = PyObject_GetAttr(like, ef_py_torch.dtype_name);
    if (!own->dtype) return false;
    Py_DECREF(own->dtype); /* PyTorch keeps its dtypes for ever */
    if (!read_layout(like, &own->layout)) return true;
    int64_t size = 1;
    for (int64_t axis = own->layout.rank - 1; axis >= 0; axis--) {
        if (own->layout.shape[axis] != 1 && own->layout.strides[axis] != size) return true;
        size *= own->layout.shape[axis];
    }
    while (buffers->dtype && buffers->dtype != own->dtype) buffers++;
    if (!buffers->dtype) {
        buffers[0] = (shared_buffer){.dtype = own->dtype, .like = like};
        buffers[1].dtype = NULL;
    }
    own->buffer = buffers;
    own->start = buffers->size;
    buffers->size += size;
    return true;
}

static PyObject *make_share(const share *own) {
    shared_buffer *buffer = own->buffer;
    PyObject *size = buffer->tensor ? NULL : tuple_of(&buffer->size, 1);
    if (size)
        buffer->tensor = ef_py_new_dense(NULL, (PyObject *[]){buffer->like, size, own->dtype}, 3);
    Py_XDECREF(size);
    if (!buffer->tensor) return NULL;
    return PyObject_CallFunction(ef_py_torch.reinterpret, "ONNL", buffer->tensor,
                                 tuple_of(own->layout.shape, own->layout.rank),
                                 tuple_of(own->layout.strides, own->layout.rank),
                                 (long long)own->start);
}

PyObject *ef_py_new_adjacent(PyObject *module, PyObject *likes) {
    (void)module;
    const Py_ssize_t count = PyList_Size(likes);
    if (count < 0 || count > EF_PY_MAX_TENSORS)
        return PyErr_Format(PyExc_TypeError, "new_adjacent takes a short list");
    shared_buffer buffers[EF_PY_MAX_TENSORS + 1];
    share shares[EF_PY_MAX_TENSORS];
    buffers[0].dtype = NULL;
    for (Py_ssize_t i = 0; i < count; i++)
        if (!place_share(PyList_GetItem(likes, i), buffers, &shares[i])) return NULL;

    PyObject *tensors = PyList_New(count);
    for (Py_ssize_t i = 0; tensors && i < count; i++) {
        PyObject *tensor = shares[i].buffer ? make_share(&shares[i])
                                            : new_like(PyList_GetItem(likes, i), shares[i].dtype);
        if (!tensor || PyList_SetItem(tensors, i, tensor) != 0) Py_CLEAR(tensors);
    }
    for (const shared_buffer *buffer = buffers; buffer->dtype; buffer++) Py_XDECREF(buffer->tensor);
    return tensors;
}
