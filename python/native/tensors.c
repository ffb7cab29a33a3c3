#include "tensors.h"

#include "torch.h"

static bool refuse(PyObject *exception, PyObject *label, const char *reason) {
    PyErr_Format(exception, "%S %s", label, reason);
    return false;
}

static bool is_cuda(int32_t device_type) {
    return device_type == kDLCUDA || device_type == kDLCUDAManaged;
}

/* ---- From an array to a DLTensor ------------------------------------------------------------- */

const DLPackExchangeAPI *ef_py_find_exchange(PyObject *type) {
    PyObject *capsule = PyObject_GetAttrString(type, "__dlpack_c_exchange_api__");
    const DLPackExchangeAPIHeader *header =
        capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    Py_XDECREF(capsule); /* the table lives as long as the process */
    if (!header) PyErr_Clear();
    while (header && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
    return (const DLPackExchangeAPI *)header;
}

PyObject *ef_py_exchange_place(PyObject *module, PyObject *array) {
    (void)module;
    const DLPackExchangeAPI *exchange = ef_py_find_exchange((PyObject *)Py_TYPE(array));
    if (!exchange) Py_RETURN_NONE;
    DLManagedTensorVersioned *managed = NULL;
    if (exchange->managed_tensor_from_py_object_no_sync(array, &managed) != 0) return NULL;
    const DLDevice device = managed->dl_tensor.device;
    if (managed->deleter) managed->deleter(managed);
    void *stream = NULL;
    if (is_cuda(device.device_type) &&
        exchange->current_work_stream(device.device_type, device.device_id, &stream) != 0)
        return NULL;
    return Py_BuildValue("(iiN)", device.device_type, device.device_id, PyLong_FromVoidPtr(stream));
}

static const DLManagedTensorVersioned *versioned_in(PyObject *capsule) {
    const char *name = "dltensor_versioned";
    return PyCapsule_IsValid(capsule, name) ? PyCapsule_GetPointer(capsule, name) : NULL;
}

PyObject *ef_py_is_read_only(PyObject *module, PyObject *capsule) {
    (void)module;
    const uint64_t flags = DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED;
    const DLManagedTensorVersioned *managed = versioned_in(capsule);
    return PyBool_FromLong(managed && managed->flags & flags);
}

/* A capsule is not renamed as used, so its own destructor ends the loan. */
static bool view_of(PyObject *label, PyObject *array, DLTensor *view) {
    if (ef_py_is_tensor(array))
        return ef_py_torch_exchange->dltensor_from_py_object_no_sync(array, view) == 0 &&
               ef_py_check_storage(label, array, view);
    const DLManagedTensorVersioned *managed = versioned_in(array);
    if (managed && managed->version.major == DLPACK_MAJOR_VERSION)
        *view = managed->dl_tensor;
    else if (PyCapsule_IsValid(array, "dltensor"))
        *view = ((const DLManagedTensor *)PyCapsule_GetPointer(array, "dltensor"))->dl_tensor;
    else
        return refuse(PyExc_BufferError, label, "gave no capsule of a known version of DLPack");
    return true;
}

/* ---- From a DLTensor to an ef_tensor --------------------------------------------------------- */

static ef_dtype convert_dtype(PyObject *label, DLDataType dtype) {
    static const struct {
        uint8_t code, bits;
        ef_dtype dtype;
    } known[] = {
        {kDLFloat, 32, EF_F32}, {kDLBfloat, 16, EF_BF16}, {kDLFloat, 16, EF_F16},
        {kDLFloat, 64, EF_F64}, {kDLBool, 8, EF_BOOL},    {kDLInt, 32, EF_I32},
        {kDLInt, 64, EF_I64},
    };
    for (size_t i = 0; i < sizeof known / sizeof *known; i++)
        if (known[i].code == dtype.code && known[i].bits == dtype.bits && dtype.lanes == 1)
            return known[i].dtype;
    static const char *const kinds[] = {"int", "uint", "float", "special", "bfloat", "complex"};
    PyErr_Format(PyExc_TypeError, "%S has an unsupported dtype (%s, %d bits)", label,
                 dtype.code <= kDLComplex ? kinds[dtype.code] : "special", dtype.bits);
    return 0;
}

/* Copies the shape and strides, which the producer may free once the GIL is released. */
static bool convert(PyObject *label, const DLTensor *source, ef_tensor *tensor) {
    const int32_t device_type = source->device.device_type;
    tensor->dtype = convert_dtype(label, source->dtype);
    if (!tensor->dtype) return false;
    if (!is_cuda(device_type) && device_type != kDLCPU && device_type != kDLCUDAHost)
        return refuse(PyExc_ValueError, label, "is on neither the CPU nor a CUDA device");
    if (source->ndim < 0 || source->ndim > EF_MAX_RANK)
        return refuse(PyExc_ValueError, label, "has more than 16 axes");

    tensor->data = source->data ? (char *)source->data + source->byte_offset : NULL;
    tensor->device = is_cuda(device_type) ? EF_CUDA(source->device.device_id) : EF_CPU;
    tensor->rank = source->ndim;
    uint64_t dense_stride = 1; /* may wrap, for a shape that the library then refuses */
    bool empty = false;
    for (int32_t axis = source->ndim - 1; axis >= 0; axis--) {
        tensor->shape[axis] = source->shape[axis];
        tensor->strides[axis] = source->strides ? source->strides[axis] : (int64_t)dense_stride;
        dense_stride *= (uint64_t)source->shape[axis];
        empty |= source->shape[axis] == 0;
    }
    /* Fake tensors and wrapper subclasses export without complaint. */
    return tensor->data || empty || refuse(PyExc_ValueError, label, "has elements but no data");
}

PyObject *ef_py_unwrap(PyObject *array) {
    return PyTuple_CheckExact(array) && PyTuple_Size(array) ? PyTuple_GetItem(array, 0) : array;
}

static bool take_half(PyObject *label, PyObject *tuple, ef_tensor *tensor) {
    if (!PyLong_CheckExact(PyTuple_GetItem(tuple, 1)))
        return refuse(PyExc_TypeError, label, "is a half along an axis that is no int");
    const long axis = PyLong_AsLong(PyTuple_GetItem(tuple, 1));
    const long half = PyLong_AsLong(PyTuple_GetItem(tuple, 2));
    ef_tensor halves[2];
    if (PyErr_Occurred()) return false;
    if (ef_chunk(tensor, axis, 2, halves) != EF_OK)
        return refuse(PyExc_ValueError, label, ef_last_error());
    *tensor = halves[half != 0];
    return true;
}

const ef_tensor *ef_py_borrow(ef_py_borrowed *borrowed, PyObject *label, PyObject *array) {
    if (borrowed->count == EF_PY_MAX_TENSORS) {
        refuse(PyExc_SystemError, label, "is one tensor too many");
        return NULL;
    }
    PyObject *whole = ef_py_unwrap(array);
    const Py_ssize_t wrapping = whole == array ? 0 : PyTuple_Size(array);
    if (borrowed->count == 0) borrowed->first = whole;
    ef_tensor *tensor = &borrowed->tensors[borrowed->count++];
    if (PyBytes_CheckExact(array) && PyBytes_Size(array) == sizeof *tensor)
        return memcpy(tensor, PyBytes_AsString(array), sizeof *tensor);
    DLTensor view;
    if (!view_of(label, whole, &view)) return NULL;
    if (wrapping == 1 && view.dtype.code == kDLUInt) view.dtype.code = kDLBfloat;
    if (!convert(label, &view, tensor)) return NULL;
    return wrapping != 3 || take_half(label, array, tensor) ? tensor : NULL;
}

bool ef_py_borrow_bytes(PyObject *label, PyObject *array, char *place) {
    DLTensor vector;
    if (!view_of(label, array, &vector)) return false;
    if (vector.ndim != 1 || vector.dtype.bits != 8 || !vector.data ||
        (vector.strides && vector.shape[0] > 1 && vector.strides[0] != 1))
        return refuse(PyExc_ValueError, label, "is not a dense vector of bytes");
    const struct {
        void *data;
        size_t size;
    } bytes = {(char *)vector.data + vector.byte_offset, (size_t)vector.shape[0]};
    memcpy(place, &bytes, sizeof bytes);
    return true;
}
