#include "shortcut.h"

#include "core/dtype.h"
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

enum { MOST_ARGUMENTS = EF_PY_MAX_TENSORS };

/* What an operator's description says about its shortcut. It lives as long as the process. */
typedef struct shortcut {
    const ef_py_operator *entry;
    result_rule *rule;
    const ef_py_field *result;
    const ef_py_field *operands[2]; /* the second is optional */
    const ef_py_field *promotes[2]; /* optional: inputs that must have the first operand's dtype */
    Py_ssize_t count;
    const ef_py_field *fields[MOST_ARGUMENTS];
    PyObject *names[MOST_ARGUMENTS]; /* interned, as the keywords in Python code are */
} shortcut;

/* Puts each argument at its field's place, and None at the others. */
static bool place_arguments(const shortcut *way, PyObject *const *arguments, Py_ssize_t count,
                            PyObject *keywords, PyObject **values) {
    for (Py_ssize_t i = 0; i < way->count; i++) values[i] = i < count ? arguments[i] : Py_None;
    for (Py_ssize_t k = keywords ? PyTuple_Size(keywords) - 1 : -1; k >= 0; k--) {
        const PyObject *name = PyTuple_GetItem(keywords, k);
        Py_ssize_t place = count;
        while (place < way->count && way->names[place] != name) place++;
        if (place >= way->count) return false;
        values[place] = arguments[count + k];
    }
    return count <= way->count;
}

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

static const ef_tensor *tensor_in(const ef_py_call *call, const ef_py_field *field) {
    const ef_tensor *tensor = NULL;
    if (field) memcpy((void *)&tensor, call->args + field->offset, sizeof(const ef_tensor *));
    return tensor;
}

/* Fills in the call, and returns its result; or null, perhaps with an exception set. */
static PyObject *prepare(ef_py_call *call, const shortcut *way, PyObject *const *values) {
    for (Py_ssize_t i = 0; i < way->count; i++)
        if (values[i] != Py_None && !ef_py_set_field(call, way->fields[i], values[i])) return NULL;
    const ef_tensor *first = tensor_in(call, way->operands[0]);
    if (!first) return NULL;
    for (int i = 0; i < 2; i++) {
        const ef_tensor *other = tensor_in(call, way->promotes[i]);
        if (other && other->dtype != first->dtype) return NULL;
    }
    ef_tensor layout = *first;
    if (!ef_is_float(layout.dtype) || !way->rule(&layout, tensor_in(call, way->operands[1])))
        return NULL;
    PyObject *dtype = PyTuple_GetItem(ef_py_hooks[EF_HOOK_FLOATING_DTYPES], layout.dtype - EF_F32);
    PyObject *result = ef_py_new_tensor(&layout, dtype);
    if (result && !ef_py_set_field(call, way->result, result)) Py_CLEAR(result);
    return result;
}

static PyObject *take_shortcut(PyObject *self, PyObject *const *arguments, Py_ssize_t count,
                               PyObject *keywords) {
    const shortcut *way = PyCapsule_GetPointer(self, NULL);
    PyObject *values[MOST_ARGUMENTS];
    if (!place_arguments(way, arguments, count, keywords, values))
        return PyErr_Format(PyExc_TypeError, "%s lacks one of these fields", way->entry->name);
    const int is_plain = is_plain_call(way, values);
    if (is_plain <= 0) return is_plain < 0 ? NULL : Py_NewRef(Py_None);

    ef_py_call call;
    PyObject *options = PySet_Size(ef_py_hooks[EF_HOOK_OPEN_BLOCKS]) == 0
                            ? Py_NewRef(ef_py_hooks[EF_HOOK_DEFAULT_OPTIONS])
                            : PyObject_CallNoArgs(ef_py_hooks[EF_HOOK_CURRENT_OPTIONS]);
    if (!options || !ef_py_begin_call(&call, way->entry, options, ef_py_hooks[EF_HOOK_RUNTIME])) {
        Py_XDECREF(options);
        return NULL;
    }
    PyObject *result = prepare(&call, way, values);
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

static const ef_py_field *find_field(const ef_py_operator *entry, PyObject *name) {
    for (const ef_py_field *field = entry->fields; field->name; field++)
        if (PyUnicode_CompareWithASCIIString(name, field->name) == 0) return field;
    return NULL;
}

/* Returns how many it found before the first name that is no field's. */
static Py_ssize_t find_fields(const ef_py_operator *entry, PyObject *names, Py_ssize_t most,
                              const ef_py_field **fields) {
    Py_ssize_t count = 0;
    for (; count < most && count < PyTuple_Size(names); count++) {
        fields[count] = find_field(entry, PyTuple_GetItem(names, count));
        if (!fields[count]) break;
    }
    return count;
}

PyObject *ef_py_make_shortcut(PyObject *module, PyObject *arguments) {
    static PyMethodDef method = {"shortcut", (PyCFunction)(void (*)(void))take_shortcut,
                                 METH_FASTCALL | METH_KEYWORDS, NULL};
    (void)module;
    const char *name, *rule;
    PyObject *result, *names, *operands, *promotes;
    if (!PyArg_ParseTuple(arguments, "ssUO!O!O!", &name, &rule, &result, &PyTuple_Type, &names,
                          &PyTuple_Type, &operands, &PyTuple_Type, &promotes))
        return NULL;

    shortcut found = {.rule = find_rule(rule)};
    for (int i = 0; i < EF_PY_OPERATORS; i++)
        if (strcmp(ef_py_operators[i].name, name) == 0) found.entry = &ef_py_operators[i];
    if (found.entry) found.result = find_field(found.entry, result);
    if (!found.rule || !found.result ||
        find_fields(found.entry, operands, 2, found.operands) != PyTuple_Size(operands) ||
        find_fields(found.entry, promotes, 2, found.promotes) != PyTuple_Size(promotes))
        return PyErr_Format(PyExc_ValueError, "the shortcut for %s has an unknown name", name);
    found.count = find_fields(found.entry, names, MOST_ARGUMENTS, found.fields);
    for (Py_ssize_t i = 0; i < found.count; i++) {
        found.names[i] = Py_NewRef(PyTuple_GetItem(names, i));
        PyUnicode_InternInPlace(&found.names[i]);
    }

    shortcut *way = PyMem_Malloc(sizeof found);
    if (!way) return PyErr_NoMemory();
    *way = found;
    PyObject *self = PyCapsule_New(way, NULL, NULL);
    PyObject *function = self ? PyCFunction_NewEx(&method, self, NULL) : NULL;
    Py_XDECREF(self);
    return function;
}
