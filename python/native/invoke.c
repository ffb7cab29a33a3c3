#include "invoke.h"

#include "tensors.h"
#include "torch_threads.h"

typedef struct invocation {
    const ef_py_operator *entry;
    _Alignas(max_align_t) char args[EF_PY_MAX_ARGS_SIZE];
    ef_exec exec;
    PyObject *observe;     /* observe(name, path, kernels, workspace_size), or None */
    PyObject *allocate;    /* allocate(first_array, bytes) gives the workspace, or None */
    PyObject *first_array; /* borrowed, like the two above */
    PyObject *workspace;   /* owned */
    ef_py_borrowed borrowed;
} invocation;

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
    {[EF_ADD] = "add", [EF_MULTIPLY] = "multiply"},
};

static bool choose(const invocation *call, const ef_py_field *field, const choices *among,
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

static bool set_field(invocation *call, const ef_py_field *field, PyObject *value) {
    union {
        const ef_tensor *tensor;
        ef_number number;
        int32_t integer;
    } converted;
    size_t size = sizeof converted.integer;
    bool valid = false;
    switch (field->kind) {
    case EF_PY_INPUT:
    case EF_PY_OUTPUT:
        if (!call->first_array) call->first_array = value;
        converted.tensor =
            ef_py_borrow(&call->borrowed, field->name, value, field->kind == EF_PY_OUTPUT);
        size = sizeof(const ef_tensor *);
        valid = converted.tensor != NULL;
        break;
    case EF_PY_NUMBER:
        converted.number = (ef_number)EF_NUMBER(PyFloat_AsDouble(value));
        size = sizeof converted.number;
        valid = !PyErr_Occurred();
        if (!valid && PyErr_ExceptionMatches(PyExc_TypeError))
            PyErr_Format(PyExc_TypeError, "%s: %s must be a number, not %R", call->entry->name,
                         field->name, value);
        break;
    case EF_PY_FLAG:
        converted.integer = PyObject_IsTrue(value);
        valid = converted.integer >= 0;
        break;
    case EF_PY_ACTIVATION:
        valid = choose(call, field, &activations, value, &converted.integer);
        break;
    case EF_PY_COMBINE:
        valid = choose(call, field, &combinations, value, &converted.integer);
        break;
    }
    if (valid) memcpy(call->args + field->offset, &converted, size);
    return valid;
}

/* None leaves a field at its default. */
static bool set_fields(invocation *call, PyObject *indices, PyObject *names,
                       PyObject *const *values) {
    memset(call->args, 0, call->entry->size);
    memcpy(call->args, &call->entry->size, sizeof(size_t));
    const Py_ssize_t count = names ? PyTuple_Size(names) : 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *name = PyTuple_GetItem(names, i);
        PyObject *index = PyDict_GetItem(indices, name);
        if (!index) {
            PyErr_Format(PyExc_TypeError, "%s has no field %R", call->entry->name, name);
            return false;
        }
        const ef_py_field *field = &call->entry->fields[PyLong_AsLong(index)];
        if (values[i] != Py_None && !set_field(call, field, values[i])) return false;
    }
    return true;
}

static bool set_execution(invocation *call, PyObject *options, PyObject *runtime) {
    ef_exec *exec = &call->exec;
    *exec = (ef_exec){.size = sizeof *exec};
    Py_ssize_t max_workspace = 0;
    int torch_threads = 0, deterministic = 0, allow_tf32 = 0;
    PyObject *stream = NULL;
    if (!PyArg_ParseTuple(options, "inpppO", &exec->threads, &max_workspace, &exec->force_general,
                          &exec->deterministic, &exec->allow_tf32, &call->observe) ||
        !PyArg_ParseTuple(runtime, "OOppp", &stream, &call->allocate, &torch_threads,
                          &deterministic, &allow_tf32))
        return false;
    exec->max_workspace = (size_t)max_workspace;
    exec->deterministic |= deterministic;
    exec->allow_tf32 |= allow_tf32;
    if (torch_threads) ef_py_use_torch_threads(exec);
    return ef_py_begin_borrowing(&call->borrowed, call->entry->name, stream);
}

/* ---- Running --------------------------------------------------------------------------------- */

static bool run(invocation *call, ef_query *query) {
    call->exec.stream = call->borrowed.stream;
    call->exec.query = query;
    PyThreadState *thread = PyEval_SaveThread();
    const ef_status status = call->entry->run(call->args, &call->exec);
    PyEval_RestoreThread(thread);
    call->exec.query = NULL;
    if (status != EF_OK) ef_py_raise(status);
    return status == EF_OK;
}

/* The array is dropped as soon as the kernels are enqueued. That is safe because a framework hands
 * its memory out again only to later work on the same stream. */
static bool allocate_workspace(invocation *call, size_t bytes) {
    call->workspace =
        PyObject_CallFunction(call->allocate, "On", call->first_array, (Py_ssize_t)bytes);
    if (!call->workspace) return false;
    call->exec.workspace = ef_py_borrow_memory(&call->borrowed, "workspace", call->workspace);
    call->exec.workspace_size = bytes;
    return call->exec.workspace != NULL;
}

static bool plan_and_run(invocation *call) {
    if (call->allocate == Py_None && call->observe == Py_None) return run(call, NULL);

    ef_query query = {.size = sizeof query};
    if (!run(call, &query)) return false;
    if (call->allocate != Py_None && query.workspace_size > 0 &&
        !allocate_workspace(call, query.workspace_size))
        return false;
    if (!run(call, NULL)) return false;
    if (call->observe == Py_None) return true;
    PyObject *result =
        PyObject_CallFunction(call->observe, "sssn", call->entry->name, ef_py_path_name(query.path),
                              query.kernels, (Py_ssize_t)query.workspace_size);
    Py_XDECREF(result);
    return result != NULL;
}

PyObject *ef_py_invoke(PyObject *self, PyObject *const *arguments, Py_ssize_t count,
                       PyObject *keywords) {
    invocation call; /* several kilobytes, so it is not zeroed as a whole */
    call.entry = &ef_py_operators[PyLong_AsLong(PyTuple_GetItem(self, 0))];
    call.first_array = NULL;
    call.workspace = NULL;
    if (count != 2)
        return PyErr_Format(PyExc_TypeError, "%s takes options, a runtime and keywords",
                            call.entry->name);
    if (!set_execution(&call, arguments[0], arguments[1])) return NULL;
    const bool done = set_fields(&call, PyTuple_GetItem(self, 1), keywords, arguments + count) &&
                      plan_and_run(&call);
    ef_py_end_borrowing(&call.borrowed);
    Py_XDECREF(call.workspace);
    return done ? Py_NewRef(Py_None) : NULL;
}
