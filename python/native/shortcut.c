#include "shortcut.h"

#include "invoke.h"
#include "torch_eager.h"
#include "torch_results.h"

/* ---- Results --------------------------------------------------------------------------------- */

/* Turns a copy of the first tensor into the layout of the result, given the second, or declines. */
typedef bool result_rule(ef_tensor *result, const ef_tensor *second);

static bool of_elements(ef_tensor *result, const ef_tensor *second) {
    (void)second;
    return ef_py_make_alike(result);
}

static bool of_layer(ef_tensor *result, const ef_tensor *weight) {
    if (result->rank < 2 || !weight || weight->rank != 2) return false;
    result->shape[result->rank - 1] = weight->shape[0];
    return ef_py_make_dense(result);
}

static bool of_layer_rows(ef_tensor *result, const ef_tensor *weight) {
    if (!of_layer(result, weight)) return false;
    result->rank--;
    if (result->dtype != EF_F64) result->dtype = EF_F32;
    return ef_py_make_dense(result);
}

/* If q is a view of [B, S, H, D], so is the result. */
static bool of_attention(ef_tensor *result, const ef_tensor *v) {
    enum { HEADS = 1, QUERIES, SIZE, RANK };
    if (result->rank != RANK || !v || v->rank != RANK) return false;
    int64_t *shape = result->shape, *strides = result->strides;
    const bool joins_heads = 0 < strides[HEADS] && strides[HEADS] < strides[QUERIES];
    shape[SIZE] = v->shape[SIZE];
    if (!ef_py_make_dense(result)) return false;
    if (joins_heads) {
        strides[HEADS] = shape[SIZE];
        strides[QUERIES] = shape[HEADS] * shape[SIZE];
    }
    return true;
}

static bool of_reduction(ef_tensor *result, const ef_tensor *second) {
    (void)second;
    result->rank = 0;
    return true;
}

static result_rule *find_rule(const char *name) {
    static const struct {
        const char *name;
        result_rule *rule;
    } rules[] = {{"elements", of_elements},
                 {"layer", of_layer},
                 {"layer_rows", of_layer_rows},
                 {"attention", of_attention},
                 {"reduction", of_reduction}};
    for (size_t i = 0; i < sizeof rules / sizeof *rules; i++)
        if (strcmp(rules[i].name, name) == 0) return rules[i].rule;
    return NULL;
}

/* ---- Calls ----------------------------------------------------------------------------------- */

/* The `self` of its function holds these bytes. */
typedef struct shortcut {
    const ef_py_operator *entry;
    result_rule *rule;
    const ef_py_field *result;
    const ef_py_field *promotes; /* optional: an input that must have the first one's dtype */
    Py_ssize_t count;
    const ef_py_field *fields[EF_PY_MAX_TENSORS];
} shortcut;

/* 1, 0, or -1 with an exception set. */
static int is_plain_call(const shortcut *way, PyObject *const *values) {
    PyObject *tensors[EF_PY_MAX_TENSORS];
    int count = 0;
    for (Py_ssize_t i = 0; i < way->count; i++)
        if (way->fields[i]->kind == EF_PY_INPUT && values[i] != Py_None)
            tensors[count++] = ef_py_whole_of(values[i]);
    const ef_py_route route = ef_py_route_of(tensors, count);
    if (route != EF_ROUTE_KERNEL) return route == EF_ROUTE_FAILED ? -1 : 0;
    const int is_autocast = ef_py_ask(EF_HOOK_IS_AUTOCAST);
    return is_autocast < 0 ? -1 : count > 0 && !is_autocast;
}

/* Fills in the call, and returns its result; or null, perhaps with an exception set. */
static PyObject *prepare(ef_py_call *call, const shortcut *way, PyObject *const *values) {
    const ef_py_borrowed *borrowed = &call->borrowed;
    const ef_tensor *tensors = borrowed->tensors;
    for (Py_ssize_t i = 0; i < way->count; i++) {
        if (values[i] == Py_None) continue;
        if (!ef_py_set_field(call, way->fields[i], values[i])) return NULL;
        if (way->fields[i] == way->promotes && tensors[borrowed->count - 1].dtype != tensors->dtype)
            return NULL;
    }
    ef_tensor layout = tensors[0];
    if (layout.dtype > EF_F64 || !way->rule(&layout, borrowed->count > 1 ? &tensors[1] : NULL))
        return NULL;
    PyObject *dtype = PyTuple_GetItem(ef_py_hooks[EF_HOOK_FLOATING_DTYPES], layout.dtype - EF_F32);
    PyObject *result = ef_py_new_tensor(&layout, dtype);
    if (result && !ef_py_set_field(call, way->result, result)) Py_CLEAR(result);
    return result;
}

static PyObject *take_shortcut(PyObject *self, PyObject *const *values, Py_ssize_t count) {
    shortcut way;
    memcpy(&way, PyBytes_AsString(self), sizeof way);
    if (count != way.count)
        return PyErr_Format(PyExc_TypeError, "the shortcut takes %zd values", way.count);
    const int is_plain = is_plain_call(&way, values);
    if (is_plain <= 0) return is_plain < 0 ? NULL : Py_NewRef(Py_None);

    ef_py_call call;
    PyObject *options = PySet_Size(ef_py_hooks[EF_HOOK_OPEN_BLOCKS]) == 0
                            ? Py_NewRef(ef_py_hooks[EF_HOOK_DEFAULT_OPTIONS])
                            : PyObject_CallNoArgs(ef_py_hooks[EF_HOOK_CURRENT_OPTIONS]);
    if (!options || !ef_py_begin_call(&call, way.entry, options, ef_py_hooks[EF_HOOK_RUNTIME])) {
        Py_XDECREF(options);
        return NULL;
    }
    PyObject *result = prepare(&call, &way, values);
    /* Once the library has the call, only a refusal is sure to have done nothing. */
    PyObject *harmless = result ? PyExc_ValueError : PyExc_Exception;
    if (result && !ef_py_run_call(&call)) Py_CLEAR(result);
    ef_py_end_call(&call);
    Py_DECREF(options);
    if (result || (PyErr_Occurred() && !PyErr_ExceptionMatches(harmless))) return result;
    PyErr_Clear();
    Py_RETURN_NONE;
}

/* ---- Making one ------------------------------------------------------------------------------ */

static const ef_py_field *find_field(const ef_py_operator *entry, const char *name) {
    for (const ef_py_field *field = entry->fields; name && field->name; field++)
        if (strcmp(field->name, name) == 0) return field;
    return NULL;
}

static bool find_fields(shortcut *way, PyObject *names) {
    way->count = PyTuple_Size(names);
    if (way->count >= EF_PY_MAX_TENSORS) return false;
    for (Py_ssize_t i = 0; i < way->count; i++) {
        const char *name = PyUnicode_AsUTF8AndSize(PyTuple_GetItem(names, i), NULL);
        way->fields[i] = find_field(way->entry, name);
        if (!way->fields[i]) return false;
    }
    return true;
}

PyObject *ef_py_make_shortcut(PyObject *module, PyObject *arguments, PyObject *keywords) {
    static PyMethodDef method = {"shortcut", (PyCFunction)(void (*)(void))take_shortcut,
                                 METH_FASTCALL, NULL};
    static const char *parameters[] = {"", "", "", "result", "promotes", NULL};
    (void)module;
    const char *name, *rule, *result = "y", *promotes = NULL;
    PyObject *names;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "ssO!|$ss", (char **)parameters, &name,
                                     &rule, &PyTuple_Type, &names, &result, &promotes))
        return NULL;

    shortcut way = {.rule = find_rule(rule)};
    for (int i = 0; i < EF_PY_OPERATORS; i++)
        if (strcmp(ef_py_operators[i].name, name) == 0) way.entry = &ef_py_operators[i];
    if (way.entry) {
        way.result = find_field(way.entry, result);
        way.promotes = find_field(way.entry, promotes);
    }
    if (!way.rule || !way.result || (promotes && !way.promotes) || !find_fields(&way, names))
        return PyErr_Format(PyExc_ValueError, "the shortcut for %s has an unknown name", name);

    PyObject *self = PyBytes_FromStringAndSize((const char *)&way, sizeof way);
    PyObject *function = self ? PyCFunction_NewEx(&method, self, NULL) : NULL;
    Py_XDECREF(self);
    return function;
}
