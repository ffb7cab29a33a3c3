/* A digest of the state of some Python objects, by which a patched model notices that it has
 * changed. It asks that for each layer and token, and from Python it would take longer than the
 * layer's two calls. Only addresses are mixed in, so no value is touched. */
#include "invoke.h"
#include "torch.h"

static uint64_t with_address(uint64_t digest, const void *address) {
    return ef_py_mixed(digest, (uintptr_t)address);
}

static uint64_t with_entries(uint64_t digest, PyObject *dictionary) {
    PyObject *key, *value;
    for (Py_ssize_t position = 0; PyDict_Next(dictionary, &position, &key, &value);)
        digest = with_address(with_address(digest, key), value);
    return digest;
}

static uint64_t with_items(uint64_t digest, PyObject *list) {
    for (Py_ssize_t i = 0, count = PyList_Size(list); i < count; i++)
        digest = with_address(digest, PyList_GetItem(list, i));
    return digest;
}

static uint64_t with_tensor(uint64_t digest, PyObject *tensor, bool has_memory) {
    DLTensor view;
    if (!ef_py_view_plain(tensor, &view)) return digest;
    digest = ef_py_mixed(ef_py_mixed(digest, view.dtype.code), view.dtype.bits);
    for (int32_t axis = 0; axis < view.ndim; axis++) {
        digest = ef_py_mixed(digest, (uint64_t)view.shape[axis]);
        if (has_memory && view.strides) digest = ef_py_mixed(digest, (uint64_t)view.strides[axis]);
    }
    return has_memory ? with_address(digest, (char *)view.data + view.byte_offset) : digest;
}

static uint64_t with_object(uint64_t digest, PyObject *object, bool has_memory) {
    digest = with_address(digest, Py_TYPE(object));
    if (PyDict_Check(object)) return with_entries(digest, object);
    if (PyList_Check(object)) return with_items(digest, object);
    if (ef_py_is_tensor(object)) return with_tensor(digest, object, has_memory);
    PyObject *attributes = PyObject_GenericGetDict(object, NULL);
    if (attributes) digest = with_entries(digest, attributes);
    Py_XDECREF(attributes);
    return digest;
}

PyObject *ef_py_digest(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    enum { FIRST, OTHERS, HAS_MEMORY, ARGUMENTS };
    (void)module;
    if (count != ARGUMENTS || !PyTuple_Check(arguments[OTHERS]))
        return PyErr_Format(PyExc_TypeError, "digest takes an object, a tuple and a flag");
    const bool has_memory = arguments[HAS_MEMORY] == Py_True;
    const Py_ssize_t others = PyTuple_Size(arguments[OTHERS]);
    /* On a CPU, the weights have pushed these out of the caches since the last token. */
    for (Py_ssize_t i = 0; i < others; i++)
        __builtin_prefetch(PyTuple_GetItem(arguments[OTHERS], i));
    uint64_t digest = with_object(1, arguments[FIRST], has_memory);
    for (Py_ssize_t i = 0; i < others; i++)
        digest = with_object(digest, PyTuple_GetItem(arguments[OTHERS], i), has_memory);
    return PyErr_Occurred() ? NULL : PyLong_FromUnsignedLongLong(digest);
}
