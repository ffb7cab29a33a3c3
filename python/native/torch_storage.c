#include "torch_storage.h"

#include "torch_library.h"

/* A handle is the address of an at::Tensor. Both return 0 on success. */
static int32_t (*get_storage_size)(void *handle, int64_t *bytes);
static int32_t (*get_storage_offset)(void *handle, int64_t *elements);

static PyTypeObject *tensor_type; /* null until all the rest is known */
static size_t handle_offset;      /* of the at::Tensor in its Python object */

/* An at::Tensor is one pointer, which Python knows as `_cdata`. It follows the object's header,
 * in some versions after a flag. */
PyObject *ef_py_watch_storages(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *type, *sample;
    unsigned long long pointer;
    if (!PyArg_ParseTuple(arguments, "O!OK", &PyType_Type, &type, &sample, &pointer)) return NULL;
    if (tensor_type || !PyObject_TypeCheck(sample, (PyTypeObject *)type) ||
        !ef_py_find_in_torch("aoti_torch_get_storage_size", (void *)&get_storage_size) ||
        !ef_py_find_in_torch("aoti_torch_get_storage_offset", (void *)&get_storage_offset))
        Py_RETURN_NONE;
    uintptr_t words[2];
    memcpy(words, sample + 1, sizeof words);
    if (words[0] == pointer || words[1] == pointer) {
        handle_offset = sizeof *sample + (words[0] == pointer ? 0 : sizeof *words);
        tensor_type = (PyTypeObject *)Py_NewRef(type);
    }
    Py_RETURN_NONE;
}

bool ef_py_check_storage(const char *operator_name, const char *name, PyObject *array,
                         const DLTensor *view) {
    if (!tensor_type || !PyObject_TypeCheck(array, tensor_type) || !view->strides) return true;
    int64_t last = 0; /* PyTorch has no negative strides */
    for (int32_t axis = 0; axis < view->ndim; axis++) {
        if (view->shape[axis] == 0) return true;
        last += (view->shape[axis] - 1) * view->strides[axis];
    }
    void *handle = (char *)array + handle_offset;
    int64_t size = 0, offset = 0;
    if (get_storage_size(handle, &size) != 0 || get_storage_offset(handle, &offset) != 0) size = 0;
    const int64_t itemsize = view->dtype.bits / 8, needed = (offset + last + 1) * itemsize;
    /* The storage of a fake tensor or a wrapper subclass has a size, but starts at null. With an
     * offset, its view's data would not look null. */
    const uintptr_t start = (uintptr_t)view->data + view->byte_offset;
    if (offset > 0 && start == (uintptr_t)(offset * itemsize)) size = 0;
    if (needed <= size) return true;
    PyErr_Format(PyExc_ValueError,
                 "%s: %s has elements but no data for them: they need %lld bytes of its storage, "
                 "which holds %lld",
                 operator_name, name, (long long)needed, (long long)size);
    return false;
}
