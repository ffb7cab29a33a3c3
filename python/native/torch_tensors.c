/* Views of PyTorch's tensors, by DLPack's C exchange interface.
 *
 * A storage can shrink under its views, as FSDP's do between uses, and DLPack still exports them.
 * From Python the question would add a tenth to a small call, so it is put to PyTorch's stable C
 * interface. */
#include "torch.h"

#include <dlfcn.h>

const DLPackExchangeAPI *ef_py_torch_exchange;
static PyTypeObject *tensor_type; /* null until that is known */

/* A handle is the address of an at::Tensor. Both return 0 on success. */
static int32_t (*get_storage_size)(void *handle, int64_t *bytes);
static int32_t (*get_storage_offset)(void *handle, int64_t *elements);
static size_t handle_offset; /* in the tensor's Python object; 0 if unknown */

bool ef_py_find_in_torch(const char *name, void *function) {
    void *library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
    void *address = library ? dlsym(library, name) : NULL;
    /* ISO C has no cast from an object pointer to a function pointer. */
    if (address) memcpy(function, (const void *)&address, sizeof address);
    return address != NULL;
}

bool ef_py_is_tensor(PyObject *array) {
    return tensor_type && PyObject_TypeCheck(array, tensor_type);
}

/* An at::Tensor is one pointer, which Python knows as `_cdata`. It follows the object's header,
 * in some versions after a flag. */
PyObject *ef_py_use_tensors(PyObject *module, PyObject *arguments) {
    (void)module;
    if (tensor_type) Py_RETURN_TRUE;
    PyObject *type, *sample;
    unsigned long long pointer;
    if (!PyArg_ParseTuple(arguments, "O!OK", &PyType_Type, &type, &sample, &pointer)) return NULL;
    ef_py_torch_exchange = ef_py_find_exchange(type);
    if (!ef_py_torch_exchange || !ef_py_torch_exchange->dltensor_from_py_object_no_sync)
        Py_RETURN_FALSE;
    tensor_type = (PyTypeObject *)Py_NewRef(type);
    uintptr_t words[2];
    memcpy(words, sample + 1, sizeof words);
    if ((words[0] == pointer || words[1] == pointer) &&
        ef_py_find_in_torch("aoti_torch_get_storage_size", (void *)&get_storage_size) &&
        ef_py_find_in_torch("aoti_torch_get_storage_offset", (void *)&get_storage_offset))
        handle_offset = sizeof *sample + (words[0] == pointer ? 0 : sizeof *words);
    Py_RETURN_TRUE;
}

bool ef_py_check_storage(PyObject *label, PyObject *tensor, const DLTensor *view) {
    if (!handle_offset || !view->strides) return true;
    int64_t last = 0; /* PyTorch has no negative strides */
    for (int32_t axis = 0; axis < view->ndim; axis++) {
        if (view->shape[axis] == 0) return true;
        last += (view->shape[axis] - 1) * view->strides[axis];
    }
    void *handle = (char *)tensor + handle_offset;
    int64_t size = 0, offset = 0;
    if (get_storage_size(handle, &size) != 0 || get_storage_offset(handle, &offset) != 0) size = 0;
    const int64_t itemsize = view->dtype.bits / 8, needed = (offset + last + 1) * itemsize;
    /* The storage of a fake tensor or a wrapper subclass has a size, but starts at null. With an
     * offset, its view's data would not look null. */
    const uintptr_t start = (uintptr_t)view->data + view->byte_offset;
    if (offset > 0 && start == (uintptr_t)(offset * itemsize)) size = 0;
    if (needed <= size) return true;
    PyErr_Format(PyExc_ValueError,
                 "%S has elements but no data for them: they need %lld bytes of its storage, "
                 "which holds %lld",
                 label, (long long)needed, (long long)size);
    return false;
}
