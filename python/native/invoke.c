#include "invoke.h"

#include "torch_eager.h"

PyObject *ef_py_raise(ef_status status) {
    PyObject *exception = PyExc_RuntimeError;
    if (status == EF_INVALID_ARGUMENT || status == EF_WORKSPACE_TOO_SMALL)
        exception = PyExc_ValueError;
    if (status == EF_OUT_OF_MEMORY) exception = PyExc_MemoryError;
    PyErr_Format(exception, "%s", ef_last_error());
    return NULL;
}

const char *ef_py_path_name(ef_path path) { return path == EF_PATH_TUNED ? "tuned" : "general"; }

/* ---- Arguments ------------------------------------------------------------------------------- */

/* (the operator's index, {a field's name: its index}) */
PyObject *ef_py_bind(const ef_py_operator *entry) {
    PyObject *indices = PyDict_New();
    for (long i = 0; indices && entry->fields[i].name; i++) {
        PyObject *index = PyLong_FromLong(i);
        if (!index || PyDict_SetItemString(indices, entry->fields[i].name, index) != 0)
            Py_CLEAR(indices);
        Py_XDECREF(index);
    }
    return Py_BuildValue("(nN)", (Py_ssize_t)(entry - ef_py_operators), indices);
}

typedef struct choices {
    const char *listed;
    const char *names[8]; /* by value */
} choices;

static const choices activations = {
    "'sigmoid', 'tanh', 'relu', 'silu', 'hardswish', 'gelu', 'gelu_tanh' or None",
    {[EF_SIGMOID] = "sigmoid",
     [EF_TANH] = "tanh",
     [EF_RELU] = "relu",
     [EF_SILU] = "silu",
     [EF_HARDSWISH] = "hardswish",
     [EF_GELU] = "gelu",
     [EF_GELU_TANH] = "gelu_tanh"},
};

static const choices combinations = {
    "'add' or 'multiply'",
    {[EF_COMBINE_ADD] = "add", [EF_COMBINE_MULTIPLY] = "multiply"},
};

static const choices reductions = {
    "'mean', 'sum' or 'none'",
    {[EF_REDUCE_MEAN] = "mean", [EF_REDUCE_SUM] = "sum", [EF_REDUCE_NONE] = "none"},
};

static bool choose(const ef_py_call *call, const ef_py_field *field, const choices *among,
                   PyObject *value, int32_t *choice) {
    const int32_t count = sizeof among->names / sizeof *among->names;
    for (*choice = 0; *choice < count && PyUnicode_Check(value); ++*choice) {
        const char *name = among->names[*choice];
        if (name && PyUnicode_CompareWithASCIIString(value, name) == 0) return true;
    }
    PyErr_Format(PyExc_ValueError, "%s: %s must be %s, not %R", call->entry->name, field->name,
                 among->listed, value);
    return false;
}

/* Whether `value` was just converted. If not, the error is made to name the field. */
static bool was_converted(const ef_py_call *call, const ef_py_field *field, const char *wanted,
                          PyObject *value) {
    if (!PyErr_Occurred()) return true;
    const bool overflowed = PyErr_ExceptionMatches(PyExc_OverflowError);
    if (!overflowed && !PyErr_ExceptionMatches(PyExc_TypeError)) return false;
    PyErr_Clear();
    PyErr_Format(overflowed ? PyExc_ValueError : PyExc_TypeError, "%s: %s must be %s, not %R",
                 call->entry->name, field->name, wanted, value);
    return false;
}

/* Much else would convert, such as a bool. All but the two commonest types go to Python's check. */
static bool is_number(const ef_py_call *call, const ef_py_field *field, PyObject *value) {
    if (PyFloat_CheckExact(value) || PyLong_CheckExact(value)) return true;
    PyObject *rules = PyImport_ImportModule("epifuse._arguments");
    PyObject *result = rules ? PyObject_CallMethod(rules, "check_number", "ssO", call->entry->name,
                                                   field->name, value)
                             : NULL;
    Py_XDECREF(rules);
    Py_XDECREF(result);
    return result != NULL;
}

bool ef_py_set_field(ef_py_call *call, const ef_py_field *field, PyObject *value) {
    union {
        const ef_tensor *tensor;
        ef_number number;
        ef_integer integer;
        ef_py_bytes bytes;
        int32_t code;
    } converted;
    size_t size = sizeof converted.code;
    bool valid = false;
    switch (field->kind) {
    case EF_PY_INPUT:
    case EF_PY_OUTPUT:
        converted.tensor =
            ef_py_borrow(&call->borrowed, field->name, value, field->kind == EF_PY_OUTPUT);
        size = sizeof(const ef_tensor *);
        valid = converted.tensor != NULL;
        break;
    case EF_PY_NUMBER:
    case EF_PY_DOUBLE:
        if (!is_number(call, field, value)) return false;
        converted.number = (ef_number)EF_NUMBER(PyFloat_AsDouble(value));
        size = field->kind == EF_PY_NUMBER ? sizeof(ef_number) : sizeof(double);
        valid = was_converted(call, field, "a number", value);
        break;
    case EF_PY_INTEGER:
    case EF_PY_INT64:
        if (!is_number(call, field, value)) return false;
        converted.integer = (ef_integer)EF_NUMBER(PyLong_AsLongLong(value));
        size = field->kind == EF_PY_INTEGER ? sizeof(ef_integer) : sizeof(int64_t);
        valid = was_converted(call, field, "an integer of 64 bits", value);
        break;
    case EF_PY_FLAG:
        converted.code = PyObject_IsTrue(value);
        valid = converted.code >= 0;
        break;
    case EF_PY_ACTIVATION: valid = choose(call, field, &activations, value, &converted.code); break;
    case EF_PY_COMBINE: valid = choose(call, field, &combinations, value, &converted.code); break;
    case EF_PY_REDUCTION: valid = choose(call, field, &reductions, value, &converted.code); break;
    case EF_PY_OR_NAN:
        memcpy(&converted.code, call->args + field->offset, size);
        if (value == Py_True && converted.code == EF_REDUCE_MEAN)
            converted.code = EF_REDUCE_MEAN_OR_NAN;
        valid = true;
        break;
    case EF_PY_SAVED:
        if (value == Py_True) {
            call->wants_saved = call->args + field->offset;
            return true;
        }
        size = sizeof converted.bytes;
        valid = ef_py_borrow_bytes(&call->borrowed, field->name, value, &converted.bytes);
        break;
    }
    if (valid) memcpy(call->args + field->offset, &converted, size);
    return valid;
}

/* None leaves a field at its default. A name that the struct lacks is for Python alone. */
static bool set_fields(ef_py_call *call, PyObject *indices, PyObject *fields) {
    PyObject *name, *value;
    for (Py_ssize_t position = 0; PyDict_Next(fields, &position, &name, &value);) {
        PyObject *index = value == Py_None ? NULL : PyDict_GetItem(indices, name);
        if (index && !ef_py_set_field(call, &call->entry->fields[PyLong_AsLong(index)], value))
            return false;
    }
    return true;
}

/* The places in the tuples of _execution.py. */
enum { THREADS, MAX_WORKSPACE, FORCE_GENERAL, DETERMINISTIC, ALLOW_TF32, OBSERVE, OPTIONS };
enum { STREAM, ALLOCATE, IS_TORCH, ASSERTS, BAD_DATA, RUNTIME };

static bool is_set(PyObject *tuple, int place) {
    PyObject *value = PyTuple_GetItem(tuple, place);
    return value != Py_False && PyObject_IsTrue(value) > 0;
}

bool ef_py_begin_call(ef_py_call *call, const ef_py_operator *entry, PyObject *options,
                      PyObject *runtime) {
    call->entry = entry;
    call->workspace = call->saved = NULL;
    call->wants_saved = NULL;
    memset(call->args, 0, entry->size);
    memcpy(call->args, &entry->size, sizeof entry->size);
    call->exec = (ef_exec){
        .size = sizeof call->exec,
        .max_workspace = PyLong_AsSize_t(PyTuple_GetItem(options, MAX_WORKSPACE)),
        .threads = (int32_t)PyLong_AsLong(PyTuple_GetItem(options, THREADS)),
        .deterministic = is_set(options, DETERMINISTIC),
        .allow_tf32 = is_set(options, ALLOW_TF32),
        .force_general = is_set(options, FORCE_GENERAL),
        .assert_on_bad_data = is_set(runtime, ASSERTS),
    };
    call->observe = PyTuple_GetItem(options, OBSERVE);
    call->allocate = PyTuple_GetItem(runtime, ALLOCATE);
    call->is_torch = is_set(runtime, IS_TORCH);
    return ef_py_begin_borrowing(&call->borrowed, call->entry->name,
                                 PyTuple_GetItem(runtime, STREAM), call->is_torch);
}

/* ---- Running --------------------------------------------------------------------------------- */

static ef_status try_to_run(ef_py_call *call, ef_query *query) {
    call->exec.stream = call->borrowed.stream;
    call->exec.query = query;
    PyThreadState *thread = PyEval_SaveThread();
    const ef_status status = call->entry->run(call->args, &call->exec);
    PyEval_RestoreThread(thread);
    call->exec.query = NULL;
    return status;
}

static bool succeeded(ef_status status) {
    if (status != EF_OK) ef_py_raise(status);
    return status == EF_OK;
}

static bool run(ef_py_call *call, ef_query *query) { return succeeded(try_to_run(call, query)); }

static bool allocate(ef_py_call *call, const char *name, size_t size, PyObject **array,
                     ef_py_bytes *bytes) {
    *bytes = (ef_py_bytes){0};
    if (size == 0 || call->allocate == Py_None) return true;
    Py_XDECREF(*array);
    *array = PyObject_CallFunction(call->allocate, "On", call->borrowed.first, (Py_ssize_t)size);
    return *array && ef_py_borrow_bytes(&call->borrowed, name, *array, bytes);
}

/* The workspace is dropped as soon as the kernels are enqueued. That is safe because a framework
 * hands its memory out again only to later work on the same stream. */
static bool lend_workspace(ef_py_call *call, size_t size) {
    ef_py_bytes bytes;
    if (!allocate(call, "workspace", size, &call->workspace, &bytes)) return false;
    call->exec.workspace = bytes.data;
    call->exec.workspace_size = bytes.size;
    return true;
}

static bool lend_saved(ef_py_call *call, size_t size) {
    ef_py_bytes bytes;
    if (!call->wants_saved) return true;
    if (!allocate(call, "saved", size, &call->saved, &bytes)) return false;
    memcpy(call->wants_saved, &bytes, sizeof bytes);
    return true;
}

/* A query takes as long as a small call. So if the operator last needed only a little workspace,
 * the call is tried with that much; if it is refused, it has written nothing. Without a limit the
 * plan does not depend on the workspace, so neither does the result. */
enum { LITTLE_WORKSPACE = 1 << 16 };
static size_t last_workspace[EF_PY_OPERATORS]; /* guarded by the GIL */

bool ef_py_run_call(ef_py_call *call) {
    if (call->is_torch && call->borrowed.count > 0 &&
        !ef_py_follow_torch(&call->exec, &call->borrowed.tensors[0]))
        return false;
    if (call->allocate == Py_None && call->observe == Py_None) return run(call, NULL);

    size_t *last = &last_workspace[call->entry - ef_py_operators];
    if (*last <= LITTLE_WORKSPACE && call->observe == Py_None && !call->wants_saved &&
        !call->exec.max_workspace) {
        const bool on_host = call->borrowed.count > 0 && call->borrowed.tensors[0].device == EF_CPU;
        const size_t room = on_host ? sizeof call->nearby : 0;
        call->exec.workspace = call->nearby; /* even with no room, or the library would allocate */
        call->exec.workspace_size = room;
        if (*last > room && !lend_workspace(call, *last)) return false;
        const ef_status status = try_to_run(call, NULL);
        if (status != EF_WORKSPACE_TOO_SMALL) return succeeded(status);
    }

    ef_query query = {.size = sizeof query};
    if (!run(call, &query)) return false;
    *last = query.workspace_size;
    if (!lend_saved(call, query.saved_size) || !lend_workspace(call, query.workspace_size) ||
        !run(call, NULL))
        return false;
    if (call->observe == Py_None) return true;
    PyObject *result = PyObject_CallFunction(
        call->observe, "sssnn", call->entry->name, ef_py_path_name(query.path), query.kernels,
        (Py_ssize_t)query.workspace_size, (Py_ssize_t)query.saved_size);
    Py_XDECREF(result);
    return result != NULL;
}

void ef_py_end_call(ef_py_call *call) {
    ef_py_end_borrowing(&call->borrowed);
    Py_XDECREF(call->workspace);
    Py_XDECREF(call->saved);
}

/* After the fields, since it must be on their device. */
static bool set_bad_data(ef_py_call *call, PyObject *array) {
    if (array == Py_None) return true;
    const ef_tensor *word = ef_py_borrow(&call->borrowed, "bad_data_out", array, true);
    if (!word) return false;
    call->exec.bad_data = word->data;
    const bool is_single = word->rank == 0 || (word->rank == 1 && word->shape[0] == 1);
    if (is_single && word->dtype == EF_I32 && word->device == call->borrowed.tensors[0].device)
        return true;
    PyErr_Format(PyExc_ValueError, "%s: bad_data_out must be one i32 on the operands' device",
                 call->entry->name);
    return false;
}

static bool are_well_formed(PyObject *const *arguments, Py_ssize_t count) {
    return count == 3 && PyTuple_Size(arguments[0]) >= OPTIONS &&
           PyTuple_Size(arguments[1]) == RUNTIME && PyDict_Check(arguments[2]);
}

PyObject *ef_py_invoke(PyObject *self, PyObject *const *arguments, Py_ssize_t count) {
    const ef_py_operator *entry = &ef_py_operators[PyLong_AsLong(PyTuple_GetItem(self, 0))];
    if (!are_well_formed(arguments, count))
        return PyErr_Format(PyExc_TypeError, "%s takes options, a runtime and fields", entry->name);
    ef_py_call call;
    if (!ef_py_begin_call(&call, entry, arguments[0], arguments[1])) return NULL;
    const bool done = set_fields(&call, PyTuple_GetItem(self, 1), arguments[2]) &&
                      set_bad_data(&call, PyTuple_GetItem(arguments[1], BAD_DATA)) &&
                      ef_py_run_call(&call);
    PyObject *result = done ? Py_NewRef(call.saved ? call.saved : Py_None) : NULL;
    ef_py_end_call(&call);
    return result;
}
