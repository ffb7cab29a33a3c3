#include "invoke.h"

#include "torch.h"

bool ef_py_succeeded(ef_status status) {
    if (status == EF_OK) return true;
    PyObject *exception = PyExc_RuntimeError;
    if (status == EF_INVALID_ARGUMENT || status == EF_WORKSPACE_TOO_SMALL)
        exception = PyExc_ValueError;
    if (status == EF_OUT_OF_MEMORY) exception = PyExc_MemoryError;
    PyErr_Format(exception, "%s", ef_last_error());
    return false;
}

const char *ef_py_path_name(ef_path path) { return path == EF_PATH_TUNED ? "tuned" : "general"; }

/* ---- Arguments ------------------------------------------------------------------------------- */

/* Takes only a plain float, or a plain int of 64 bits. Much else would convert, such as a bool. */
static bool store_number(char *place, ef_py_kind kind, PyObject *value) {
    const bool is_real = kind == EF_PY_DOUBLE || kind == EF_PY_NUMBER;
    const bool is_int = PyLong_CheckExact(value);
    int overflow = 0;
    const ef_integer integer =
        EF_INTEGER(is_int ? PyLong_AsLongLongAndOverflow(value, &overflow) : 0);
    if (is_int ? overflow : !(is_real && PyFloat_CheckExact(value))) return false;
    const ef_number real = EF_NUMBER(is_int ? (double)integer.value : PyFloat_AsDouble(value));
    const size_t size =
        kind == EF_PY_NUMBER || kind == EF_PY_INTEGER ? sizeof real : sizeof(double);
    memcpy(place, is_real ? (const void *)&real : (const void *)&integer, size);
    return true;
}

static bool store_code(char *place, long value) {
    const int32_t code = (int32_t)value;
    memcpy(place, &code, sizeof code);
    return code >= 0;
}

/* Makes the struct that `pointer` is for, unless that has been done. */
static void attach(ef_py_call *call, const ef_py_field *pointer) {
    char *inner = call->args + pointer->start;
    if (memcmp(call->args + pointer->offset, (const void *)&inner, sizeof inner) == 0) return;
    const size_t size = (size_t)pointer->size;
    memset(inner, 0, size);
    memcpy(inner, &size, sizeof size);
    memcpy(call->args + pointer->offset, (const void *)&inner, sizeof inner);
}

static bool store_field(ef_py_call *call, const ef_py_field *field, PyObject *value) {
    char *place = call->args + field->offset;
    /* Structs nest two deep at most: a projection, in the block of a backward. */
    if (field->owner && field->owner->owner) attach(call, field->owner->owner);
    if (field->owner) attach(call, field->owner);
    switch (field->kind) {
    case EF_PY_TENSOR: {
        const ef_tensor *tensor = ef_py_borrow(&call->borrowed, field->label, value);
        memcpy(place, (const void *)&tensor, sizeof(const ef_tensor *));
        return tensor != NULL;
    }
    case EF_PY_SAVED:
        if (value == Py_True) call->wants_saved = place;
        return value == Py_True || ef_py_borrow_bytes(field->label, value, place);
    case EF_PY_FLAG: return store_code(place, PyObject_IsTrue(value));
    case EF_PY_OR_NAN: {
        const bool is_mean =
            memcmp(place, &(ef_reduction){EF_REDUCE_MEAN}, sizeof(ef_reduction)) == 0;
        return !(is_mean && value == Py_True) || store_code(place, EF_REDUCE_MEAN_OR_NAN);
    }
    case EF_PY_CHOICE: {
        PyObject *code = PyDict_GetItem(field->codes, value);
        if (code) return store_code(place, PyLong_AsLong(code));
        break;
    }
    default:
        if (store_number(place, field->kind, value)) return true;
    }
    /* Python makes a plain number of it, or says what is wrong with it. */
    PyObject *plain = PyObject_CallFunctionObjArgs(field->convert, value, NULL);
    const bool is_stored = plain && store_number(place, field->kind, plain);
    Py_XDECREF(plain);
    return is_stored;
}

bool ef_py_set_field(ef_py_call *call, const ef_py_field *field, PyObject *value) {
    if (!store_field(call, field, value)) return false;
    const char *place = call->args + field->offset;
    uint64_t word = 0;
    if (field->kind >= EF_PY_DOUBLE && field->kind <= EF_PY_INTEGER)
        memcpy(&word, place, sizeof word);
    else if (field->kind >= EF_PY_FLAG && field->kind <= EF_PY_OR_NAN)
        memcpy(&word, place, sizeof(int32_t));
    else if (field->kind == EF_PY_SAVED)
        memcpy(&word, place + sizeof(void *), sizeof(size_t));
    call->digest = ef_py_mixed(ef_py_mixed(call->digest, (uint64_t)field->offset), word);
    return true;
}

/* The places in the tuples of _execution.py. */
enum { THREADS, MAX_WORKSPACE, FORCE_GENERAL, DETERMINISTIC, ALLOW_TF32, OBSERVE };
enum { STREAM, ALLOCATE, ASSERTS, BAD_DATA };

static bool is_set(PyObject *tuple, int place) {
    PyObject *value = PyTuple_GetItem(tuple, place);
    return value != Py_False && PyObject_IsTrue(value) > 0;
}

void ef_py_begin_call(ef_py_call *call, int64_t entry, PyObject *options) {
    call->entry = &ef_py_entries[entry];
    memset(call->args, 0, call->entry->size);
    memcpy(call->args, &call->entry->size, sizeof call->entry->size);
    call->exec = (ef_exec){.size = sizeof call->exec, .assert_on_bad_data = true};
    call->observe = options ? PyTuple_GetItem(options, OBSERVE) : Py_None;
    call->allocate = ef_py_torch.new_bytes;
    call->wants_saved = NULL;
    call->digest = 1;
    call->is_torch = true;
    call->borrowed.count = 0;
    if (!options) return;
    call->exec.max_workspace = PyLong_AsSize_t(PyTuple_GetItem(options, MAX_WORKSPACE));
    call->exec.threads = (int32_t)PyLong_AsLong(PyTuple_GetItem(options, THREADS));
    call->exec.deterministic = is_set(options, DETERMINISTIC);
    call->exec.allow_tf32 = is_set(options, ALLOW_TF32);
    call->exec.force_general = is_set(options, FORCE_GENERAL);
}

/* ---- Running --------------------------------------------------------------------------------- */

static ef_status run(ef_py_call *call, ef_query *query) {
    call->exec.query = query;
    PyThreadState *thread = PyEval_SaveThread();
    const ef_status status = call->entry->run(call->args, &call->exec);
    PyEval_RestoreThread(thread);
    call->exec.query = NULL;
    return status;
}

/* Returns a new buffer, whose address and size go to `place`; or None, if there is to be none. */
static PyObject *lend(ef_py_call *call, size_t size, char *place) {
    if (size == 0 || call->allocate == Py_None) Py_RETURN_NONE;
    PyObject *buffer =
        PyObject_CallFunction(call->allocate, "On", call->borrowed.first, (Py_ssize_t)size);
    if (buffer && !ef_py_borrow_bytes(Py_None, buffer, place)) Py_CLEAR(buffer);
    return buffer;
}

/* The workspace is dropped as soon as the kernels are enqueued. That is safe because a framework
 * hands its memory out again only to later work on the same stream. */
static bool run_in_workspace(ef_py_call *call, size_t size, ef_status *status) {
    PyObject *workspace = lend(call, size, (char *)&call->exec + offsetof(ef_exec, workspace));
    if (workspace) *status = run(call, NULL);
    Py_XDECREF(workspace);
    call->exec.workspace = NULL;
    call->exec.workspace_size = 0;
    return workspace != NULL;
}

static bool report(const ef_py_call *call, const ef_query *query) {
    if (call->observe == Py_None) return true;
    PyObject *result = PyObject_CallFunction(
        call->observe, "sssnn", call->entry->name, ef_py_path_name(query->path), query->kernels,
        (Py_ssize_t)query->workspace_size, (Py_ssize_t)query->saved_size);
    Py_XDECREF(result);
    return result != NULL;
}

/* All that a plan depends on, if there is no limit. Of an address, that is the alignment. */
static uint64_t digest_of(const ef_py_call *call) {
    const ef_exec *exec = &call->exec;
    const int32_t settings[] = {exec->threads, exec->deterministic, exec->allow_tf32,
                                exec->force_general};
    uint64_t digest = ef_py_mixed(call->digest, (uintptr_t)exec->stream);
    for (size_t i = 0; i < sizeof settings / sizeof *settings; i++)
        digest = ef_py_mixed(digest, (uint64_t)settings[i]);
    for (int i = 0; i < call->borrowed.count; i++) {
        const ef_tensor *tensor = &call->borrowed.tensors[i];
        digest =
            ef_py_mixed(ef_py_mixed(digest, (uint64_t)tensor->dtype), (uint64_t)tensor->device);
        digest = ef_py_mixed(digest, (uintptr_t)tensor->data % 16);
        for (int64_t axis = 0; axis < tensor->rank; axis++)
            digest = ef_py_mixed(ef_py_mixed(digest, (uint64_t)tensor->shape[axis]),
                                 (uint64_t)tensor->strides[axis]);
    }
    return digest;
}

/* Returns the saved buffer or None, with the call's status; or null, if there was no memory. */
static PyObject *run_in_buffers(ef_py_call *call, ef_py_sizes sizes, ef_status *status) {
    PyObject *saved = lend(call, call->wants_saved ? sizes.saved : 0, call->wants_saved);
    if (saved && !run_in_workspace(call, sizes.workspace, status)) Py_CLEAR(saved);
    return saved;
}

/* A training step repeats its calls, so the sizes of the last few are known without a query. The
 * library checks them, and if it refuses, it has written nothing. */
static PyObject *run_with_sizes(ef_py_call *call) {
    const uint64_t digest = digest_of(call);
    ef_py_sizes *known = &call->entry->known[digest >> (64U - EF_PY_KNOWN_BITS)];
    const bool may_recall = call->observe == Py_None && !call->exec.max_workspace;
    ef_status status;
    if (may_recall && known->digest == digest) {
        call->entry->last_workspace = known->workspace;
        PyObject *saved = run_in_buffers(call, *known, &status);
        if (!saved || status == EF_OK) return saved;
        Py_DECREF(saved);
        if (status != EF_WORKSPACE_TOO_SMALL && status != EF_INVALID_ARGUMENT)
            return ef_py_succeeded(status) ? Py_NewRef(Py_None) : NULL;
        if (call->wants_saved) memset(call->wants_saved, 0, sizeof(void *) + sizeof(size_t));
    }

    ef_query query = {.size = sizeof query};
    if (!ef_py_succeeded(run(call, &query))) return NULL;
    const ef_py_sizes sizes = {digest, query.workspace_size, query.saved_size};
    call->entry->last_workspace = sizes.workspace;
    if (may_recall) *known = sizes;
    PyObject *saved = run_in_buffers(call, sizes, &status);
    if (saved && !(ef_py_succeeded(status) && report(call, &query))) Py_CLEAR(saved);
    return saved;
}

/* A query takes as long as a small call. So if the operator last needed only a little workspace,
 * the call is tried with that much; if it is refused, it has written nothing. Without a limit the
 * plan does not depend on the workspace, so neither does the result. */
enum { LITTLE_WORKSPACE = 1 << 16 };

PyObject *ef_py_run_call(ef_py_call *call) {
    const ef_tensor *first = call->borrowed.count > 0 ? &call->borrowed.tensors[0] : NULL;
    if (call->is_torch && first && !ef_py_follow_torch(&call->exec, first)) return NULL;

    const size_t last = call->entry->last_workspace;
    ef_status status = EF_WORKSPACE_TOO_SMALL;
    if (call->observe == Py_None && call->allocate == Py_None) {
        return ef_py_succeeded(run(call, NULL)) ? Py_NewRef(Py_None) : NULL;
    }
    if (first && last <= LITTLE_WORKSPACE && call->observe == Py_None && !call->wants_saved &&
        !call->exec.max_workspace) {
        const size_t room = first->device == EF_CPU ? sizeof call->nearby : 0;
        call->exec.workspace = call->nearby; /* even with no room, or the library would allocate */
        call->exec.workspace_size = room;
        if (!run_in_workspace(call, last > room ? last : 0, &status)) return NULL;
    }
    if (status != EF_WORKSPACE_TOO_SMALL)
        return ef_py_succeeded(status) ? Py_NewRef(Py_None) : NULL;
    return run_with_sizes(call);
}

/* For arrays of any library. After the fields, since the bad data's word must be on their device.
 */
static bool set_runtime(ef_py_call *call, PyObject *runtime) {
    PyObject *stream = PyTuple_GetItem(runtime, STREAM),
             *array = PyTuple_GetItem(runtime, BAD_DATA);
    call->is_torch = false;
    call->allocate = PyTuple_GetItem(runtime, ALLOCATE);
    call->exec.stream = stream == Py_None ? NULL : PyLong_AsVoidPtr(stream);
    call->exec.assert_on_bad_data = is_set(runtime, ASSERTS);
    if (array == Py_None) return true;
    PyObject *label = PyUnicode_FromFormat("%s: bad_data_out", call->entry->name);
    const ef_tensor *word = label ? ef_py_borrow(&call->borrowed, label, array) : NULL;
    if (word && (word->rank == 0 || (word->rank == 1 && word->shape[0] == 1)) &&
        word->dtype == EF_I32 && word->device == call->borrowed.tensors[0].device)
        call->exec.bad_data = word->data;
    else if (word)
        PyErr_Format(PyExc_ValueError, "%S must be one i32 on the operands' device", label);
    Py_XDECREF(label);
    return call->exec.bad_data != NULL;
}

static bool set_fields(ef_py_call *call, PyObject *fields, PyObject *values) {
    PyObject *name, *value;
    for (Py_ssize_t position = 0; PyDict_Next(values, &position, &name, &value);) {
        PyObject *field = value == Py_None ? NULL : PyDict_GetItem(fields, name);
        if (field && !ef_py_set_field(call, PyLong_AsVoidPtr(field), value)) return false;
    }
    return true;
}

PyObject *ef_py_invoke(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    enum { ENTRY, FIELDS, OPTIONS, VALUES, RUNTIME };
    (void)module;
    if (count < RUNTIME) return PyErr_Format(PyExc_TypeError, "invoke lacks arguments");
    ef_py_call call;
    ef_py_begin_call(&call, PyLong_AsLong(arguments[ENTRY]), arguments[OPTIONS]);
    if (!set_fields(&call, arguments[FIELDS], arguments[VALUES]) ||
        (count > RUNTIME && !set_runtime(&call, arguments[RUNTIME])))
        return NULL;
    return ef_py_run_call(&call);
}

PyObject *ef_py_saved_size(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    if (count != 3) return PyErr_Format(PyExc_TypeError, "saved_size takes three arguments");
    ef_py_call call;
    ef_py_begin_call(&call, PyLong_AsLong(arguments[0]), NULL);
    ef_query query = {.size = sizeof query};
    if (!set_fields(&call, arguments[1], arguments[2]) || !ef_py_succeeded(run(&call, &query)))
        return NULL;
    return PyLong_FromSize_t(query.saved_size);
}
