#include "torch_eager.h"

#include "tensors.h"
#include "torch_storage.h"
#include "torch_threads.h"

PyObject *ef_py_hooks[EF_HOOK_COUNT];
static const DLPackExchangeAPI *exchange; /* without it, no tensor counts as plain */
static PyObject *requires_grad, *current_level;

#define NAME(name) #name,

PyObject *ef_py_use_torch(PyObject *module, PyObject *unused, PyObject *hooks) {
    static const char *const names[] = {EF_PY_HOOKS(NAME)};
    (void)module;
    (void)unused;
    for (int i = 0; i < EF_HOOK_COUNT; i++) {
        ef_py_hooks[i] = PyMapping_GetItemString(hooks, names[i]);
        if (!ef_py_hooks[i]) return NULL;
    }
    requires_grad = PyUnicode_InternFromString("requires_grad");
    current_level = PyUnicode_InternFromString("_current_level");
    if (!requires_grad || !current_level) return NULL;
    exchange = ef_py_find_exchange(ef_py_hooks[EF_HOOK_TENSOR]);
    if (exchange && !exchange->dltensor_from_py_object_no_sync) exchange = NULL;
    Py_RETURN_NONE;
}

/* Of a new reference or null: 1, 0, or -1 with an exception set. */
static int truth_of(PyObject *answer) {
    const int truth = answer ? answer != Py_False && PyObject_IsTrue(answer) : -1;
    Py_XDECREF(answer);
    return truth;
}

int ef_py_ask(ef_py_hook hook) { return truth_of(PyObject_CallNoArgs(ef_py_hooks[hook])); }

bool ef_py_follow_torch(ef_exec *exec, const ef_tensor *first) {
    if (first->device == EF_CPU) { /* which is always deterministic */
        ef_py_use_torch_threads(exec);
        return true;
    }
    const int is_deterministic = ef_py_ask(EF_HOOK_IS_DETERMINISTIC);
    if (is_deterministic < 0) return false;
    exec->deterministic |= is_deterministic;
    if (first->dtype == EF_F32) {
        PyObject *precision = PyObject_CallNoArgs(ef_py_hooks[EF_HOOK_CUDA_PRECISION]);
        if (!precision) return false;
        exec->allow_tf32 |= PyUnicode_CompareWithASCIIString(precision, "tf32") == 0;
        Py_DECREF(precision);
    }
    return true;
}

static bool has_plain_type(PyObject *tensor) {
    const PyObject *type = (PyObject *)Py_TYPE(tensor);
    return exchange &&
           (type == ef_py_hooks[EF_HOOK_TENSOR] || type == ef_py_hooks[EF_HOOK_PARAMETER]);
}

bool ef_py_view_plain(PyObject *tensor, DLTensor *view) {
    if (!has_plain_type(tensor)) return false;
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

PyObject *ef_py_check_plain_storage(PyObject *module, PyObject *const *arguments,
                                    Py_ssize_t count) {
    (void)module;
    if (count != 3)
        return PyErr_Format(PyExc_TypeError, "check_storage takes two names and a tensor");
    const char *operator_name = PyUnicode_AsUTF8AndSize(arguments[0], NULL);
    const char *name = PyUnicode_AsUTF8AndSize(arguments[1], NULL);
    if (!operator_name || !name) return NULL;
    PyObject *tensor = arguments[2];
    DLTensor view;
    if (has_plain_type(tensor) && exchange->dltensor_from_py_object_no_sync(tensor, &view) == 0 &&
        !ef_py_check_storage(operator_name, name, tensor, &view))
        return NULL;
    PyErr_Clear();
    Py_RETURN_NONE;
}

/* Whether something wants to see every operator, or may have given the tensors tangents. */
static int is_intercepted(void) {
    PyObject *interceptors = ef_py_hooks[EF_HOOK_INTERCEPTORS];
    for (Py_ssize_t i = 0, count = PyTuple_Size(interceptors); i < count; i++) {
        const int intercepts = truth_of(PyObject_CallNoArgs(PyTuple_GetItem(interceptors, i)));
        if (intercepts) return intercepts;
    }
    PyObject *level = PyObject_GetAttr(ef_py_hooks[EF_HOOK_FORWARD_MODE], current_level);
    const int has_level = level ? PyLong_AsLong(level) >= 0 : -1;
    Py_XDECREF(level);
    return has_level;
}

ef_py_route ef_py_route_of(PyObject *const *tensors, int count) {
    int is_special = is_intercepted(), is_recorded = 0;
    for (int i = 0; !is_special && is_recorded >= 0 && i < count; i++) {
        if (!has_plain_type(tensors[i])) return EF_ROUTE_DISPATCHER;
        /* DLPack would drop the sign. */
        PyObject *is_negated = ef_py_hooks[EF_HOOK_IS_NEGATED];
        is_special = truth_of(PyObject_CallFunctionObjArgs(is_negated, tensors[i], NULL));
        if (!is_special && !is_recorded)
            is_recorded = truth_of(PyObject_GetAttr(tensors[i], requires_grad));
    }
    if (is_special) return is_special < 0 ? EF_ROUTE_FAILED : EF_ROUTE_DISPATCHER;
    if (is_recorded > 0) is_recorded = ef_py_ask(EF_HOOK_IS_GRAD_ENABLED);
    if (is_recorded < 0) return EF_ROUTE_FAILED;
    return is_recorded ? EF_ROUTE_AUTOGRAD : EF_ROUTE_KERNEL;
}

PyObject *ef_py_find_route(PyObject *module, PyObject *tensors) {
    (void)module;
    const Py_ssize_t size = PyTuple_Size(tensors);
    if (size < 0 || size > EF_PY_MAX_TENSORS)
        return PyErr_Format(PyExc_TypeError, "find_route takes a short tuple");
    PyObject *present[EF_PY_MAX_TENSORS] = {0};
    int count = 0;
    for (Py_ssize_t i = 0; i < size; i++) {
        present[count] = PyTuple_GetItem(tensors, i);
        count += present[count] != Py_None;
    }
    ef_py_route route = ef_py_route_of(present, count);
    if (route == EF_ROUTE_FAILED) return NULL;
    DLTensor view;
    for (int i = 0; route != EF_ROUTE_DISPATCHER && i < count; i++)
        if (!ef_py_view_plain(present[i], &view)) route = EF_ROUTE_DISPATCHER;
    return PyLong_FromLong(route);
}
