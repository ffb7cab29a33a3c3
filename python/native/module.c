/* epifuse._native: a function for each entry point, and a few questions. */
#include "invoke.h"
#include "ops/loss/head.h"
#include "shortcut.h"
#include "torch_eager.h"
#include "torch_results.h"
#include "torch_storage.h"
#include "torch_threads.h"

static PyObject *describe_device(PyObject *module, PyObject *argument) {
    (void)module;
    int ordinal = 0;
    if (argument != Py_None && !PyArg_Parse(argument, "i", &ordinal)) return NULL;
    ef_device_info info = {.size = sizeof info};
    PyThreadState *thread = PyEval_SaveThread();
    const ef_status status =
        ef_describe_device(argument == Py_None ? EF_CPU : EF_CUDA(ordinal), &info);
    PyEval_RestoreThread(thread);
    if (status != EF_OK) return ef_py_raise(status);
    return Py_BuildValue("(ssiss)", info.name, info.isa, info.processors,
                         ef_py_path_name(info.path), info.detail);
}

/* Any other dtype counts as f32, since the call itself will refuse it. */
static ef_dtype floating_dtype(const PyObject *dtype) {
    for (ef_dtype each = EF_F32; each <= EF_F64; each++)
        if (PyTuple_GetItem(ef_py_hooks[EF_HOOK_FLOATING_DTYPES], each - EF_F32) == dtype)
            return each;
    return EF_F32;
}

static PyObject *bound_saved(PyObject *module, PyObject *arguments) {
    (void)module;
    int is_cuda;
    PyObject *x, *weight;
    long long max_workspace;
    if (!PyArg_ParseTuple(arguments, "pOOL", &is_cuda, &x, &weight, &max_workspace)) return NULL;
    const ef_saved_bound bound = ef_bound_saved(is_cuda ? EF_CUDA(0) : EF_CPU, floating_dtype(x),
                                                floating_dtype(weight), max_workspace);
    return Py_BuildValue("(LLLLL)", (long long)bound.class_bytes, (long long)bound.token_bytes,
                         (long long)bound.fixed_bytes, (long long)bound.total_bytes,
                         (long long)bound.limit);
}

static PyObject *find_torch_threads(PyObject *module, PyObject *unused) {
    (void)module;
    (void)unused;
    return PyBool_FromLong(ef_py_find_torch_threads());
}

static PyObject *dismiss_torch_threads(PyObject *module, PyObject *unused) {
    (void)module;
    (void)unused;
    PyThreadState *thread = PyEval_SaveThread();
    ef_py_dismiss_torch_threads();
    PyEval_RestoreThread(thread);
    Py_RETURN_NONE;
}

/* {each field's name: its role} */
static PyObject *describe_fields(size_t index) {
    PyObject *roles = PyDict_New();
    for (const ef_py_field *field = ef_py_operators[index].fields; roles && field->name; field++) {
        const bool is_input = field->kind == EF_PY_INPUT || field->kind == EF_PY_SAVED;
        const char *other = field->kind == EF_PY_OUTPUT ? "output" : "option";
        PyObject *role = PyUnicode_FromString(is_input ? "input" : other);
        if (!role || PyDict_SetItemString(roles, field->name, role) != 0) Py_CLEAR(roles);
        Py_XDECREF(role);
    }
    return roles;
}

static PyObject *new_function(size_t index) {
    static PyMethodDef methods[EF_PY_OPERATORS]; /* the functions point into it */
    methods[index] = (PyMethodDef){ef_py_operators[index].name,
                                   (PyCFunction)(void (*)(void))ef_py_invoke, METH_FASTCALL, NULL};
    PyObject *self = ef_py_bind(&ef_py_operators[index]);
    PyObject *function = self ? PyCFunction_NewEx(&methods[index], self, NULL) : NULL;
    Py_XDECREF(self);
    return function;
}

/* Adds {each operator's name: make(its index)} to the module. */
static bool add_table(PyObject *module, const char *name, PyObject *(*make)(size_t)) {
    PyObject *table = PyDict_New();
    for (size_t i = 0; table && i < EF_PY_OPERATORS; i++) {
        PyObject *item = make(i);
        if (!item || PyDict_SetItemString(table, ef_py_operators[i].name, item) != 0)
            Py_CLEAR(table);
        Py_XDECREF(item);
    }
    const int failed = PyModule_AddObjectRef(module, name, table);
    Py_XDECREF(table);
    return !failed;
}

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void) {
    static PyMethodDef functions[] = {
        {"describe_device", describe_device, METH_O, NULL},
        {"find_torch_threads", find_torch_threads, METH_NOARGS, NULL},
        {"dismiss_torch_threads", dismiss_torch_threads, METH_NOARGS, NULL},
        {"exchange_place", ef_py_exchange_place, METH_O, NULL},
        {"watch_storages", ef_py_watch_storages, METH_VARARGS, NULL},
        {"check_storage", (PyCFunction)(void (*)(void))ef_py_check_plain_storage, METH_FASTCALL,
         NULL},
        {"use_torch", (PyCFunction)(void (*)(void))ef_py_use_torch, METH_VARARGS | METH_KEYWORDS,
         NULL},
        {"find_route", ef_py_find_route, METH_O, NULL},
        {"new_dense", (PyCFunction)(void (*)(void))ef_py_new_dense, METH_FASTCALL, NULL},
        {"new_like", (PyCFunction)(void (*)(void))ef_py_new_like, METH_FASTCALL, NULL},
        {"bound_saved", bound_saved, METH_VARARGS, NULL},
        {"shortcut", ef_py_make_shortcut, METH_VARARGS, NULL},
        {0},
    };
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "epifuse._native",
                                     .m_size = -1, .m_methods = functions};
    PyObject *module = PyModule_Create(&definition);
    if (module && (!ef_py_prepare_tensors() || !add_table(module, "operators", new_function) ||
                   !add_table(module, "fields", describe_fields) ||
                   PyModule_AddStringConstant(module, "version", ef_version()) != 0))
        Py_CLEAR(module);
    return module;
}
