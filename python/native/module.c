/* epifuse._native; _native.pyi says what it has. */
#include "invoke.h"
#include "ops/loss/head.h"
#include "torch.h"

static PyObject *describe_device(PyObject *module, PyObject *argument) {
    (void)module;
    int ordinal = 0;
    if (argument != Py_None && !PyArg_Parse(argument, "i", &ordinal)) return NULL;
    ef_device_info info = {.size = sizeof info};
    PyThreadState *thread = PyEval_SaveThread();
    const ef_status status =
        ef_describe_device(argument == Py_None ? EF_CPU : EF_CUDA(ordinal), &info);
    PyEval_RestoreThread(thread);
    if (!ef_py_succeeded(status)) return NULL;
    return Py_BuildValue("(ssiss)", info.name, info.isa, info.processors,
                         ef_py_path_name(info.path), info.detail);
}

static PyObject *bound_saved(PyObject *module, PyObject *arguments) {
    (void)module;
    int is_cuda, x, weight;
    long long max_workspace;
    if (!PyArg_ParseTuple(arguments, "piiL", &is_cuda, &x, &weight, &max_workspace)) return NULL;
    const ef_saved_bound bound =
        ef_bound_saved(is_cuda ? EF_CUDA(0) : EF_CPU, x, weight, max_workspace);
    return Py_BuildValue("(LLLLL)", (long long)bound.class_bytes, (long long)bound.token_bytes,
                         (long long)bound.fixed_bytes, (long long)bound.total_bytes,
                         (long long)bound.limit);
}

static PyObject *list_entries(PyObject *module, PyObject *unused) {
    (void)module;
    (void)unused;
    PyObject *list = PyList_New(0);
    for (const ef_py_entry *entry = ef_py_entries; list && entry->name; entry++) {
        PyObject *item = Py_BuildValue("(sn)", entry->name, (Py_ssize_t)entry->size);
        if (!item || PyList_Append(list, item) != 0) Py_CLEAR(list);
        Py_XDECREF(item);
    }
    return list;
}

#define FUNCTION(name, flags)                                                                      \
    { #name, (PyCFunction)(void (*)(void))ef_py_##name, flags, NULL }

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void) {
    static PyMethodDef functions[] = {
        {"describe_device", describe_device, METH_O, NULL},
        {"bound_saved", bound_saved, METH_VARARGS, NULL},
        {"list_entries", list_entries, METH_NOARGS, NULL},
        FUNCTION(invoke, METH_FASTCALL),
        FUNCTION(saved_size, METH_FASTCALL),
        FUNCTION(shortcut, METH_FASTCALL),
        FUNCTION(exchange_place, METH_O),
        FUNCTION(is_read_only, METH_O),
        FUNCTION(use_tensors, METH_VARARGS),
        FUNCTION(use_torch, METH_VARARGS | METH_KEYWORDS),
        FUNCTION(find_route, METH_O),
        FUNCTION(find_unprofiled_route, METH_O),
        FUNCTION(check_plain_storage, METH_FASTCALL),
        FUNCTION(digest, METH_FASTCALL),
        FUNCTION(new_dense, METH_FASTCALL),
        FUNCTION(new_like, METH_FASTCALL),
        FUNCTION(new_adjacent, METH_O),
        {0},
    };
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "epifuse._native",
                                     .m_size = -1, .m_methods = functions};
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddStringConstant(module, "version", ef_version()) != 0)
        Py_CLEAR(module);
    return module;
}
