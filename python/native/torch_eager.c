/* What an eager call asks of PyTorch. From Python each question would cost a frame or an attribute,
 * and together they would take longer than a small call. */
#include "torch.h"

struct ef_py_hooks ef_py_torch;
static PyObject *requires_grad, *current_level;

#define TAKE(name) (ef_py_torch.name = PyMapping_GetItemString(hooks, #name)) &&

PyObject *ef_py_use_torch(PyObject *module, PyObject *unused, PyObject *hooks) {
    (void)module;
    (void)unused;
    requires_grad = PyUnicode_InternFromString("requires_grad");
    current_level = PyUnicode_InternFromString("_current_level");
    const bool has_all = EF_PY_HOOKS(TAKE) requires_grad && current_level;
    return has_all ? PyBool_FromLong(ef_py_find_torch_threads()) : NULL;
}

/* Of a new reference or null. */
static bool is_yes(PyObject *answer) {
    const bool yes = !answer || (answer != Py_False && PyObject_IsTrue(answer));
    Py_XDECREF(answer);
    return yes;
}

bool ef_py_ask(PyObject *hook) { return is_yes(PyObject_CallNoArgs(hook)); }

bool ef_py_follow_torch(ef_exec *exec, const ef_tensor *first) {
    if (first->device == EF_CPU) { /* which is always deterministic */
        ef_py_use_torch_threads(exec);
        return true;
    }
    if (ef_py_torch_exchange->current_work_stream(kDLCUDA, first->device - EF_CUDA(0),
                                                  &exec->stream))
        return false;
    if (first->dtype == EF_F32) {
        PyObject *precision = PyObject_CallNoArgs(ef_py_torch.cuda_precision);
        if (!precision) return false;
        exec->allow_tf32 |= PyUnicode_CompareWithASCIIString(precision, "tf32") == 0;
        Py_DECREF(precision);
    }
    exec->deterministic |= ef_py_ask(ef_py_torch.is_deterministic);
    return !PyErr_Occurred();
}

static bool has_plain_type(PyObject *tensor) {
    const PyObject *type = (PyObject *)Py_TYPE(tensor);
    return type == ef_py_torch.tensor || type == ef_py_torch.parameter;
}

static bool try_to_view(PyObject *tensor, DLTensor *view) {
    if (!has_plain_type(tensor)) return false;
    if (ef_py_torch_exchange->dltensor_from_py_object_no_sync(tensor, view) == 0) return true;
    PyErr_Clear();
    return false;
}

bool ef_py_view_plain(PyObject *tensor, DLTensor *view) {
    if (!try_to_view(tensor, view)) return false;
    if (view->device.device_type != kDLCPU && view->device.device_type != kDLCUDA) return false;
    bool has_memory = view->data != NULL;
    for (int32_t axis = 0; !has_memory && axis < view->ndim; axis++)
        has_memory = view->shape[axis] == 0;
    return has_memory;
}

PyObject *ef_py_check_plain_storage(PyObject *module, PyObject *const *arguments,
                                    Py_ssize_t count) {
    (void)module;
    if (count != 2) return PyErr_Format(PyExc_TypeError, "check_storage takes label and tensor");
    DLTensor view;
    if (try_to_view(arguments[1], &view) && !ef_py_check_storage(arguments[0], arguments[1], &view))
        return NULL;
    Py_RETURN_NONE;
}

static bool has_interceptor(void) {
    for (Py_ssize_t i = 0, count = PyTuple_Size(ef_py_torch.interceptors); i < count; i++)
        if (ef_py_ask(PyTuple_GetItem(ef_py_torch.interceptors, i))) return true;
    PyObject *level = PyObject_GetAttr(ef_py_torch.forward_mode, current_level);
    const bool has_level = !level || PyLong_AsLong(level) >= 0;
    Py_XDECREF(level);
    return has_level;
}

bool ef_py_is_intercepted(void) { return ef_py_ask(ef_py_torch.is_profiled) || has_interceptor(); }

ef_py_route ef_py_route_with(ef_py_route route, PyObject *tensor) {
    /* DLPack would drop the sign of a lazily negated one. */
    if (!has_plain_type(tensor) ||
        is_yes(PyObject_CallFunctionObjArgs(ef_py_torch.is_negated, tensor, NULL)))
        return EF_ROUTE_DISPATCHER;
    if (route != EF_ROUTE_KERNEL || !is_yes(PyObject_GetAttr(tensor, requires_grad))) return route;
    return ef_py_ask(ef_py_torch.is_grad_enabled) ? EF_ROUTE_AUTOGRAD : EF_ROUTE_NO_GRAD;
}

static PyObject *route_of(PyObject *tensors, bool is_intercepted) {
    ef_py_route route = is_intercepted ? EF_ROUTE_DISPATCHER : EF_ROUTE_KERNEL;
    for (Py_ssize_t i = PyTuple_Size(tensors) - 1; i >= 0 && route != EF_ROUTE_DISPATCHER; i--) {
        PyObject *tensor = PyTuple_GetItem(tensors, i);
        DLTensor view;
        if (tensor == Py_None) continue;
        route =
            ef_py_view_plain(tensor, &view) ? ef_py_route_with(route, tensor) : EF_ROUTE_DISPATCHER;
    }
    return PyErr_Occurred() ? NULL
                            : PyLong_FromLong(route == EF_ROUTE_NO_GRAD ? EF_ROUTE_KERNEL : route);
}

PyObject *ef_py_find_route(PyObject *module, PyObject *tensors) {
    (void)module;
    return route_of(tensors, ef_py_is_intercepted());
}

PyObject *ef_py_find_unprofiled_route(PyObject *module, PyObject *tensors) {
    (void)module;
    return route_of(tensors, has_interceptor());
}
