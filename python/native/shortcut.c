/* A whole function of epifuse.torch in one step, for its commonest calls: eager, on plain tensors,
 * without gradients or autocast, and with one result. Whatever else it is given, bad arguments
 * included, it leaves to Python, having done nothing. It nearly halves the time of a small call. */
#include "core/dtype.h"
#include "invoke.h"
#include "torch.h"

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

/* In the order of ResultRule in _ops/description.py. */
static result_rule *const rules[] = {of_elements, of_layer, of_layer_rows, of_attention,
                                     of_reduction};

/* ---- Calls ----------------------------------------------------------------------------------- */

/* What an operator's description says, as _shortcut in torch/_operators.py packs it. Every field
 * but the result and the first operand may be null. */
typedef struct shortcut {
    int64_t entry, rule;
    int64_t dtype_place; /* among the arguments */
    const ef_py_field *result, *operands[2];
    const ef_py_field *promotes[2]; /* inputs that must have the first operand's dtype */
    const ef_py_field *arguments[];
} shortcut;

static bool set_plain_fields(ef_py_call *call, const shortcut *way, PyObject *values) {
    ef_py_route route = EF_ROUTE_KERNEL;
    for (Py_ssize_t i = 0, count = PyTuple_Size(values); i < count; i++) {
        const ef_py_field *field = way->arguments[i];
        PyObject *value = PyTuple_GetItem(values, i);
        if (!field || value == Py_None) continue;
        if (field->kind == EF_PY_TENSOR) route = ef_py_route_with(route, ef_py_unwrap(value));
        if (route == EF_ROUTE_AUTOGRAD || route == EF_ROUTE_DISPATCHER) return false;
        if (!ef_py_set_field(call, field, value)) return false;
    }
    return true;
}

static const ef_tensor *tensor_in(const ef_py_call *call, const ef_py_field *field) {
    const ef_tensor *tensor = NULL;
    if (field) memcpy((void *)&tensor, call->args + field->offset, sizeof(const ef_tensor *));
    return tensor;
}

/* Fills in the call, and returns its result; or null, perhaps with an exception set. */
static PyObject *prepare(ef_py_call *call, const shortcut *way, PyObject *values) {
    if (ef_py_is_intercepted() || !set_plain_fields(call, way, values) ||
        ef_py_ask(ef_py_torch.is_autocast))
        return NULL;
    const ef_tensor *first = tensor_in(call, way->operands[0]);
    if (!first || !ef_is_float(first->dtype)) return NULL;
    for (int i = 0; i < 2; i++) {
        const ef_tensor *other = tensor_in(call, way->promotes[i]);
        if (other && other->dtype != first->dtype) return NULL;
    }
    ef_tensor layout = *first;
    if (!rules[way->rule](&layout, tensor_in(call, way->operands[1]))) return NULL;
    PyObject *dtype = way->dtype_place < PyTuple_Size(values)
                          ? PyTuple_GetItem(values, way->dtype_place)
                          : Py_None;
    if (dtype == Py_None)
        dtype = PyTuple_GetItem(ef_py_torch.floating_dtypes, layout.dtype - EF_F32);
    PyObject *result = ef_py_new_tensor(&layout, dtype);
    if (result && !ef_py_set_field(call, way->result, result)) Py_CLEAR(result);
    return result;
}

PyObject *ef_py_shortcut(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    if (count != 2) return PyErr_Format(PyExc_TypeError, "shortcut takes bytes and a tuple");
    const shortcut *way = (const void *)PyBytes_AsString(arguments[0]);
    const bool has_options = PySet_Size(ef_py_torch.open_blocks) > 0;
    PyObject *options = has_options ? PyObject_CallNoArgs(ef_py_torch.current_options) : NULL;
    if (has_options && !options) return NULL;
    ef_py_call call;
    ef_py_begin_call(&call, way->entry, options);
    PyObject *result = prepare(&call, way, arguments[1]);
    /* Once the library has the call, only a refusal is sure to have done nothing. */
    PyObject *harmless = result ? PyExc_ValueError : PyExc_Exception;
    PyObject *saved = result ? ef_py_run_call(&call) : NULL;
    if (!saved) Py_CLEAR(result);
    Py_XDECREF(saved);
    Py_XDECREF(options);
    if (result || (PyErr_Occurred() && !PyErr_ExceptionMatches(harmless))) return result;
    PyErr_Clear();
    Py_RETURN_NONE;
}
