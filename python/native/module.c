/* epifuse._native: a function for each row of the operator table, and a few questions. */
#include "invoke.h"
#include "ops/head.h"
#include "shortcut.h"
#include "torch_eager.h"
#include "torch_results.h"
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

static PyObject *find_torch_threads(PyObject *module, PyObject *unused) {
    (void)module;
    (void)unused;
    return PyBool_FromLong(ef_py_find_torch_threads());
}

static bool add_operators(PyObject *module) {
    static PyMethodDef methods[EF_PY_OPERATORS]; /* the functions point into it */
    for (size_t i = 0; i < EF_PY_OPERATORS; i++) {
        const ef_py_operator *entry = &ef_py_operators[i];
        methods[i] = (PyMethodDef){entry->name, (PyCFunction)(void (*)(void))ef_py_invoke,
                                   METH_FASTCALL | METH_KEYWORDS, NULL};
        PyObject *self = ef_py_bind(entry);
        PyObject *function = self ? PyCFunction_NewEx(&methods[i], self, NULL) : NULL;
        const int failed = PyModule_AddObjectRef(module, entry->name, function);
        Py_XDECREF(function);
        Py_XDECREF(self);
        if (failed) return false;
    }
    return true;
}

static bool add_head_memory(PyObject *module) {
    PyObject *sizes = Py_BuildValue("(LLi)", (long long)ef_head_bound(EF_CPU),
                                    (long long)ef_head_bound(EF_CUDA(0)), EF_SAVED_PADDING);
    const int failed = PyModule_AddObjectRef(module, "head_memory", sizes);
    Py_XDECREF(sizes);
    return !failed;
}

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void) {
    static PyMethodDef functions[] = {
        {"describe_device", describe_device, METH_O, NULL},
        {"find_torch_threads", find_torch_threads, METH_NOARGS, NULL},
        {"use_torch", ef_py_use_torch, METH_O, NULL},
        {"find_route", ef_py_find_route, METH_O, NULL},
        {"new_dense", (PyCFunction)(void (*)(void))ef_py_new_dense, METH_FASTCALL, NULL},
        {"new_like", (PyCFunction)(void (*)(void))ef_py_new_like, METH_FASTCALL, NULL},
        {"shortcut", (PyCFunction)(void (*)(void))ef_py_make_shortcut, METH_VARARGS | METH_KEYWORDS,
         NULL},
        {0},
    };
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "epifuse._native",
                                     .m_size = -1, .m_methods = functions};
    PyObject *module = PyModule_Create(&definition);
    if (module && (!ef_py_prepare_tensors() || !add_operators(module) || !add_head_memory(module) ||
                   PyModule_AddStringConstant(module, "version", ef_version()) != 0))
        Py_CLEAR(module);
    return module;
}
