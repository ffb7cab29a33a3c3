#include "torch_eager.h"

#include "tensors.h"
#include "torch_threads.h"

/* The places in the tuple of torch/_eager.py. */
enum {
    TENSOR,
    PARAMETER,
    DTYPE,
    IS_NEGATED,
    IS_GRAD_ENABLED,
    IS_DETERMINISTIC,
    CUDA_PRECISION,
    CURRENT_DEVICE,
    EMPTY_ON_CPU,
    EMPTY_ON_CUDA,
    NEW_EMPTY,
    EMPTY_LIKE,
    FIRST_INTERCEPTOR,
    MOST_HOOKS = 24,
};

static PyObject *hooks[MOST_HOOKS + 1]; /* ends with null, and lives as long as the process */
static const DLPackExchangeAPI *exchange;
static PyObject *requires_grad;

PyObject *ef_py_use_torch(PyObject *module, PyObject *given) {
    (void)module;
    const Py_ssize_t count = PyTuple_Size(given);
    if (count < FIRST_INTERCEPTOR || count > MOST_HOOKS)
        return PyErr_Format(PyExc_TypeError, "use_torch takes a tuple of hooks");
    requires_grad = PyUnicode_InternFromString("requires_grad");
    if (!requires_grad) return NULL;
    for (Py_ssize_t i = 0; i < count; i++) hooks[i] = Py_NewRef(PyTuple_GetItem(given, i));
    exchange = ef_py_find_exchange(hooks[TENSOR]);
    if (exchange && !exchange->dltensor_from_py_object_no_sync) exchange = NULL;
    Py_RETURN_NONE;
}

/* Of a new reference or null: 1, 0, or -1 with an exception set. */
static int truth_of(PyObject *answer) {
    const int truth = answer ? PyObject_IsTrue(answer) : -1;
    Py_XDECREF(answer);
    return truth;
}

static int ask(int hook) { return truth_of(PyObject_CallNoArgs(hooks[hook])); }

bool ef_py_follow_torch(ef_exec *exec, const ef_tensor *first) {
    if (first->device == EF_CPU) ef_py_use_torch_threads(exec);
    exec->deterministic |= ask(IS_DETERMINISTIC) > 0;
    if (first->device != EF_CPU && first->dtype == EF_F32 && !PyErr_Occurred()) {
        PyObject *precision = PyObject_CallNoArgs(hooks[CUDA_PRECISION]);
        exec->allow_tf32 |= precision && PyUnicode_CompareWithASCIIString(precision, "tf32") == 0;
        Py_XDECREF(precision);
    }
    return !PyErr_Occurred();
}

/* ---- Routes ---------------------------------------------------------------------------------- */

/* Whether this is no subclass, and has memory on a device of ours. Meta, sparse and wrapped tensors
 * fail to export, and a zero tensor has no data. The view is good until Python code runs. */
static bool view_plain(PyObject *tensor, DLTensor *view) {
    const PyObject *type = (PyObject *)Py_TYPE(tensor);
    if (!exchange || (type != hooks[TENSOR] && type != hooks[PARAMETER])) return false;
    if (exchange->dltensor_from_py_object_no_sync(tensor, view) != 0) {
        PyErr_Clear();
        return false;
    }
    if (view->device.device_type != kDLCPU && view->device.device_type != kDLCUDA) return false;
    bool has_memory = view->data != NULL;
    for (int32_t axis = 0; !has_memory && axis < view->ndim; axis++)
        has_memory = view->shape[axis] == 0;
    return has_memory;
}

/* As in _native.pyi. */
enum { FAILED = -1, TO_KERNEL, TO_AUTOGRAD, TO_DISPATCHER };

static int route_unless_failed(int truth, int route) { return truth < 0 ? FAILED : route; }

static int find_route(PyObject *tensors) {
    const Py_ssize_t count = PyTuple_Size(tensors);
    if (count < 0) return FAILED;
    for (int hook = FIRST_INTERCEPTOR; hooks[hook]; hook++) {
        const int intercepts = ask(hook);
        if (intercepts) return route_unless_failed(intercepts, TO_DISPATCHER);
    }
    int wants_gradient = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *tensor = PyTuple_GetItem(tensors, i);
        if (tensor == Py_None) continue;
        DLTensor view;
        if (!view_plain(tensor, &view)) return TO_DISPATCHER;
        /* DLPack would drop the sign. */
        const int negated = truth_of(PyObject_CallFunctionObjArgs(hooks[IS_NEGATED], tensor, NULL));
        if (negated) return route_unless_failed(negated, TO_DISPATCHER);
        if (!wants_gradient) wants_gradient = truth_of(PyObject_GetAttr(tensor, requires_grad));
        if (wants_gradient < 0) return FAILED;
    }
    const int recorded = wants_gradient ? ask(IS_GRAD_ENABLED) : 0;
    return recorded ? route_unless_failed(recorded, TO_AUTOGRAD) : TO_KERNEL;
}

PyObject *ef_py_find_route(PyObject *module, PyObject *tensors) {
    (void)module;
    const int route = find_route(tensors);
    return route == FAILED ? NULL : PyLong_FromLong(route);
}

/* ---- New tensors ----------------------------------------------------------------------------- */

/* The allocator that Inductor's code calls, which skips the parser and the dispatcher; or null if
 * it cannot make a tensor beside `like`. It knows only the current device. */
static PyObject *direct_allocator(PyObject *like, PyObject *dtype, DLTensor *view) {
    if ((PyObject *)Py_TYPE(dtype) != hooks[DTYPE] || !view_plain(like, view)) return NULL;
    const bool on_cpu = view->device.device_type == kDLCPU;
    PyObject *allocator = hooks[on_cpu ? EMPTY_ON_CPU : EMPTY_ON_CUDA];
    if (allocator == Py_None) return NULL;
    if (on_cpu) return allocator;
    PyObject *current = PyObject_CallNoArgs(hooks[CURRENT_DEVICE]);
    const long ordinal = current ? PyLong_AsLong(current) : -1;
    Py_XDECREF(current);
    if (ordinal < 0) PyErr_Clear();
    return ordinal == view->device.device_id ? allocator : NULL;
}

typedef struct layout {
    int64_t rank, shape[EF_MAX_RANK], strides[EF_MAX_RANK];
} layout;

/* Sets row-major strides. Returns false if there are no elements, or too many. */
static bool make_dense(layout *tensor) {
    int64_t stride = 1;
    for (int64_t axis = tensor->rank - 1; axis >= 0; axis--) {
        tensor->strides[axis] = stride;
        if (tensor->shape[axis] <= 0 ||
            __builtin_mul_overflow(stride, tensor->shape[axis], &stride))
            return false;
    }
    return true;
}

static PyObject *tuple_of(const int64_t *values, int64_t count) {
    PyObject *tuple = PyTuple_New(count);
    for (int64_t i = 0; tuple && i < count; i++) {
        PyObject *item = PyLong_FromLongLong(values[i]);
        if (!item || PyTuple_SetItem(tuple, i, item) != 0) Py_CLEAR(tuple);
    }
    return tuple;
}

static PyObject *allocate(PyObject *allocator, const layout *wanted, PyObject *dtype) {
    PyObject *shape = tuple_of(wanted->shape, wanted->rank);
    PyObject *strides = shape ? tuple_of(wanted->strides, wanted->rank) : NULL;
    PyObject *tensor =
        strides ? PyObject_CallFunctionObjArgs(allocator, shape, strides, dtype, NULL) : NULL;
    Py_XDECREF(shape);
    Py_XDECREF(strides);
    return tensor;
}

static bool read_shape(PyObject *shape, layout *wanted) {
    if (!PyTuple_Check(shape)) return false;
    wanted->rank = PyTuple_Size(shape);
    if (wanted->rank > EF_MAX_RANK) return false;
    for (int64_t axis = 0; axis < wanted->rank; axis++) {
        PyObject *extent = PyTuple_GetItem(shape, axis);
        int overflow;
        wanted->shape[axis] =
            PyLong_CheckExact(extent) ? PyLong_AsLongLongAndOverflow(extent, &overflow) : -1;
    }
    return make_dense(wanted);
}

PyObject *ef_py_new_dense(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    if (count != 3) return PyErr_Format(PyExc_TypeError, "new_dense takes like, shape and dtype");
    PyObject *like = arguments[0], *shape = arguments[1], *dtype = arguments[2];
    DLTensor view;
    layout wanted;
    PyObject *allocator = direct_allocator(like, dtype, &view);
    if (allocator && read_shape(shape, &wanted)) return allocate(allocator, &wanted, dtype);
    return PyObject_CallFunctionObjArgs(hooks[NEW_EMPTY], like, shape, dtype, NULL);
}

/* Only of a row-major view. Axes of extent 1 keep their strides, which tell a memory format. */
static bool copy_layout(const DLTensor *view, layout *wanted) {
    wanted->rank = view->ndim;
    if (wanted->rank > EF_MAX_RANK || !view->strides) return false;
    for (int64_t axis = 0; axis < wanted->rank; axis++) wanted->shape[axis] = view->shape[axis];
    if (!make_dense(wanted)) return false;
    for (int64_t axis = 0; axis < wanted->rank; axis++) {
        if (view->shape[axis] > 1 && view->strides[axis] != wanted->strides[axis]) return false;
        wanted->strides[axis] = view->strides[axis];
    }
    return true;
}

PyObject *ef_py_new_like(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    if (count != 2) return PyErr_Format(PyExc_TypeError, "new_like takes like and dtype");
    PyObject *like = arguments[0], *dtype = arguments[1];
    DLTensor view;
    layout wanted;
    PyObject *allocator = direct_allocator(like, dtype, &view);
    if (allocator && copy_layout(&view, &wanted)) return allocate(allocator, &wanted, dtype);
    return PyObject_CallFunctionObjArgs(hooks[EMPTY_LIKE], like, dtype, NULL);
}
