#include "tensors.h"

#include "torch_storage.h"

static PyObject *exchange_attribute;

bool ef_py_prepare_tensors(void) {
    exchange_attribute = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
    return exchange_attribute != NULL;
}

bool ef_py_begin_borrowing(ef_py_borrowed *borrowed, const char *operator_name, PyObject *stream,
                           bool all_writable) {
    borrowed->operator_name = operator_name;
    borrowed->known_type = NULL;
    borrowed->all_writable = all_writable;
    borrowed->first = Py_None;
    borrowed->count = 0;
    borrowed->has_stream = stream != Py_None;
    borrowed->stream = borrowed->has_stream ? PyLong_AsVoidPtr(stream) : NULL;
    return !PyErr_Occurred();
}

void ef_py_end_borrowing(ef_py_borrowed *borrowed) {
    /* A deleter may run Python code, which must not see the call's exception. */
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    for (int i = 0; i < borrowed->count; i++) {
        DLManagedTensorVersioned *managed = borrowed->exports[i];
        if (managed && managed->deleter) managed->deleter(managed);
        Py_XDECREF(borrowed->capsules[i]);
    }
    PyErr_Restore(type, value, traceback);
}

static bool refuse(const ef_py_borrowed *borrowed, PyObject *exception, const char *name,
                   const char *reason) {
    PyErr_Format(exception, "%s: %s %s", borrowed->operator_name, name, reason);
    return false;
}

static bool is_cuda(int32_t device_type) {
    return device_type == kDLCUDA || device_type == kDLCUDAManaged;
}

/* ---- From an array to a DLTensor ------------------------------------------------------------- */

typedef struct exported {
    DLTensor tensor;
    uint64_t flags;
} exported;

const DLPackExchangeAPI *ef_py_find_exchange(PyObject *type) {
    /* The first few types that have a table, such as Tensor and Parameter; guarded by the GIL. */
    static struct {
        PyObject *type;
        const DLPackExchangeAPI *table;
    } found[4];
    size_t place = 0;
    for (; place < sizeof found / sizeof *found && found[place].type; place++)
        if (found[place].type == type) return found[place].table;

    PyObject *capsule = PyObject_GetAttr(type, exchange_attribute);
    const DLPackExchangeAPIHeader *header =
        capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    Py_XDECREF(capsule); /* the table lives as long as the process */
    if (!header) PyErr_Clear();
    while (header && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
    if (header && place < sizeof found / sizeof *found && !found[place].type) {
        found[place].type = Py_NewRef(type);
        found[place].table = (const DLPackExchangeAPI *)header;
    }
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

static bool export_by_exchange(ef_py_borrowed *borrowed, const DLPackExchangeAPI *exchange,
                               PyObject *array, bool written, exported *result) {
    /* The plain view is the cheaper, but only the managed form says whether it is read-only. */
    if ((!written || borrowed->all_writable) && exchange->dltensor_from_py_object_no_sync)
        return exchange->dltensor_from_py_object_no_sync(array, &result->tensor) == 0;
    DLManagedTensorVersioned *managed = NULL;
    if (exchange->managed_tensor_from_py_object_no_sync(array, &managed) != 0) return false;
    borrowed->exports[borrowed->count - 1] = managed;
    *result = (exported){managed->dl_tensor, managed->flags};
    return true;
}

/* What to pass as __dlpack__(stream=...), which makes that stream wait for the array. */
static PyObject *stream_argument(ef_py_borrowed *borrowed, PyObject *array) {
    PyObject *device = PyObject_CallMethod(array, "__dlpack_device__", NULL);
    int device_type = 0, device_id = 0;
    const bool parsed = device && PyArg_Parse(device, "(ii)", &device_type, &device_id);
    Py_XDECREF(device);
    if (!parsed) return NULL;
    if (!is_cuda(device_type)) return Py_NewRef(Py_None);
    borrowed->has_stream = true;
    /* The protocol forbids 0, and calls the legacy default stream 1. */
    return borrowed->stream ? PyLong_FromVoidPtr(borrowed->stream) : PyLong_FromLong(1);
}

/* Calls `method` with `keywords`, a new reference or null. */
static PyObject *call_with_keywords(PyObject *method, PyObject *keywords) {
    PyObject *nothing = keywords ? PyTuple_New(0) : NULL;
    PyObject *result = nothing ? PyObject_Call(method, nothing, keywords) : NULL;
    Py_XDECREF(nothing);
    Py_XDECREF(keywords);
    return result;
}

static PyObject *request_capsule(PyObject *method, PyObject *stream) {
    PyObject *capsule = call_with_keywords(
        method, Py_BuildValue("{sOs(ii)sO}", "stream", stream, "max_version", DLPACK_MAJOR_VERSION,
                              DLPACK_MINOR_VERSION, "copy", Py_False));
    if (capsule || !PyErr_ExceptionMatches(PyExc_TypeError)) return capsule;
    PyErr_Clear(); /* a producer from before DLPack 1.0 */
    return call_with_keywords(method, Py_BuildValue("{sO}", "stream", stream));
}

static bool export_by_capsule(ef_py_borrowed *borrowed, const char *name, PyObject *array,
                              exported *result) {
    PyObject *method = PyObject_GetAttrString(array, "__dlpack__");
    if (!method) {
        PyErr_Format(PyExc_TypeError, "%s: %s must be a DLPack array, not %R",
                     borrowed->operator_name, name, (PyObject *)Py_TYPE(array));
        return false;
    }
    PyObject *stream = stream_argument(borrowed, array);
    PyObject *capsule = stream ? request_capsule(method, stream) : NULL;
    Py_XDECREF(stream);
    Py_DECREF(method);
    if (!capsule) return false;

    /* The capsule is not renamed as used, so its own destructor ends the loan. */
    borrowed->capsules[borrowed->count - 1] = capsule;
    if (PyCapsule_IsValid(capsule, "dltensor")) {
        const DLManagedTensor *managed = PyCapsule_GetPointer(capsule, "dltensor");
        *result = (exported){managed->dl_tensor, 0};
        return true;
    }
    const DLManagedTensorVersioned *managed = PyCapsule_GetPointer(capsule, "dltensor_versioned");
    if (!managed) return refuse(borrowed, PyExc_BufferError, name, "gave no DLPack capsule");
    if (managed->version.major != DLPACK_MAJOR_VERSION)
        return refuse(borrowed, PyExc_BufferError, name, "has an unknown version of DLPack");
    *result = (exported){managed->dl_tensor, managed->flags};
    return true;
}

/* Takes the next slot of `borrowed`. */
static bool export_array(ef_py_borrowed *borrowed, const char *name, PyObject *array, bool written,
                         exported *result) {
    if (borrowed->count == EF_PY_MAX_TENSORS)
        return refuse(borrowed, PyExc_SystemError, name, "is one tensor too many");
    if (borrowed->count == 0) borrowed->first = array;
    borrowed->capsules[borrowed->count] = NULL;
    borrowed->exports[borrowed->count++] = NULL;
    result->flags = 0;

    if (Py_TYPE(array) != borrowed->known_type) {
        borrowed->known_type = Py_TYPE(array);
        borrowed->known_exchange = ef_py_find_exchange((PyObject *)Py_TYPE(array));
        borrowed->known_device = -1;
    }
    const DLPackExchangeAPI *exchange = borrowed->known_exchange;
    if (exchange) {
        if (!export_by_exchange(borrowed, exchange, array, written, result)) return false;
        const DLDevice device = result->tensor.device;
        if (!is_cuda(device.device_type) || device.device_id == borrowed->known_device) return true;
        void *stream = NULL;
        if (exchange->current_work_stream(device.device_type, device.device_id, &stream) != 0)
            return false;
        if (!borrowed->has_stream) borrowed->stream = stream;
        borrowed->has_stream = true;
        if (stream == borrowed->stream) {
            borrowed->known_device = device.device_id;
            return true;
        }
        /* The array is on another stream than the call, and only __dlpack__ orders the two. */
    }
    return export_by_capsule(borrowed, name, array, result);
}

/* ---- From a DLTensor to an ef_tensor --------------------------------------------------------- */

static ef_dtype convert_dtype(DLDataType dtype) {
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
    return 0;
}

static bool refuse_dtype(const ef_py_borrowed *borrowed, const char *name, DLDataType dtype) {
    static const char *const kinds[] = {[kDLInt] = "int",
                                        [kDLUInt] = "uint",
                                        [kDLFloat] = "float",
                                        [kDLBfloat] = "bfloat",
                                        [kDLComplex] = "complex"};
    const char *kind = dtype.code <= kDLComplex ? kinds[dtype.code] : NULL;
    PyErr_Format(PyExc_TypeError, "%s: %s has an unsupported dtype (%s, %d bits)",
                 borrowed->operator_name, name, kind ? kind : "special", dtype.bits);
    return false;
}

/* Copies the shape and strides, which the producer may free once the GIL is released. */
static bool convert(const ef_py_borrowed *borrowed, const char *name, const DLTensor *source,
                    ef_tensor *tensor) {
    const ef_dtype dtype = convert_dtype(source->dtype);
    if (!dtype) return refuse_dtype(borrowed, name, source->dtype);
    const int32_t device_type = source->device.device_type;
    if (!is_cuda(device_type) && device_type != kDLCPU && device_type != kDLCUDAHost)
        return refuse(borrowed, PyExc_ValueError, name, "is on neither the CPU nor a CUDA device");
    if (source->ndim < 0 || source->ndim > EF_MAX_RANK)
        return refuse(borrowed, PyExc_ValueError, name, "has more than 16 axes");

    const ef_device device = is_cuda(device_type) ? EF_CUDA(source->device.device_id) : EF_CPU;
    void *data = source->data ? (char *)source->data + source->byte_offset : NULL;
    if (source->strides) { /* axes beyond the rank are never read */
        tensor->data = data;
        tensor->dtype = dtype;
        tensor->device = device;
        tensor->rank = source->ndim;
    } else {
        *tensor = ef_dense(data, dtype, device, source->ndim, source->shape);
    }
    bool empty = false;
    for (int32_t axis = 0; axis < source->ndim; axis++) {
        tensor->shape[axis] = source->shape[axis];
        if (source->strides) tensor->strides[axis] = source->strides[axis];
        empty |= source->shape[axis] == 0;
    }
    /* Fake tensors and wrapper subclasses export without complaint. */
    return data || empty || refuse(borrowed, PyExc_ValueError, name, "has elements but no data");
}

static bool is_tuple_of(PyObject *array, Py_ssize_t size) {
    return PyTuple_CheckExact(array) && PyTuple_Size(array) == size;
}

PyObject *ef_py_whole_of(PyObject *array) {
    return is_tuple_of(array, 3) ? PyTuple_GetItem(array, 0) : array;
}

static bool take_half(const ef_py_borrowed *borrowed, const char *name, PyObject *tuple,
                      ef_tensor *tensor) {
    if (!PyLong_CheckExact(PyTuple_GetItem(tuple, 1)))
        return refuse(borrowed, PyExc_TypeError, name, "is a half along an axis that is no int");
    const long axis = PyLong_AsLong(PyTuple_GetItem(tuple, 1));
    const long half = PyLong_AsLong(PyTuple_GetItem(tuple, 2));
    ef_tensor halves[2];
    if (PyErr_Occurred()) return false;
    if (ef_chunk(tensor, axis, 2, halves) != EF_OK)
        return refuse(borrowed, PyExc_ValueError, name, ef_last_error());
    *tensor = halves[half != 0];
    return true;
}

const ef_tensor *ef_py_borrow(ef_py_borrowed *borrowed, const char *name, PyObject *array,
                              bool written) {
    const bool is_bfloat16 = is_tuple_of(array, 1), is_half = is_tuple_of(array, 3);
    exported source;
    PyObject *whole = is_bfloat16 || is_half ? PyTuple_GetItem(array, 0) : array;
    if (!export_array(borrowed, name, whole, written, &source) ||
        !ef_py_check_storage(borrowed->operator_name, name, whole, &source.tensor))
        return NULL;
    if (is_bfloat16 && source.tensor.dtype.code == kDLUInt) source.tensor.dtype.code = kDLBfloat;
    if (written && source.flags & (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED)) {
        refuse(borrowed, PyExc_ValueError, name, "is an output, but is read-only");
        return NULL;
    }
    ef_tensor *tensor = &borrowed->tensors[borrowed->count - 1];
    if (!convert(borrowed, name, &source.tensor, tensor)) return NULL;
    return !is_half || take_half(borrowed, name, array, tensor) ? tensor : NULL;
}

bool ef_py_borrow_bytes(ef_py_borrowed *borrowed, const char *name, PyObject *array,
                        ef_py_bytes *bytes) {
    exported source;
    if (!export_array(borrowed, name, array, false, &source) ||
        !ef_py_check_storage(borrowed->operator_name, name, array, &source.tensor))
        return false;
    const DLTensor *vector = &source.tensor;
    if (vector->ndim != 1 || vector->dtype.bits != 8 || !vector->data ||
        (vector->strides && vector->shape[0] > 1 && vector->strides[0] != 1))
        return refuse(borrowed, PyExc_ValueError, name, "is not a dense vector of bytes");
    *bytes = (ef_py_bytes){(char *)vector->data + vector->byte_offset, (size_t)vector->shape[0]};
    return true;
}
