/* A whole function of epifuse.torch in one step, for its commonest calls: eager, on plain tensors,
 * without gradients or autocast, and with one result. Whatever else it is given, bad arguments
 * included, it leaves to the Python function, having done nothing. It nearly halves the time of a
 * small call. */
#ifndef EF_PYTHON_SHORTCUT_H
#define EF_PYTHON_SHORTCUT_H

#include <Python.h>

/* The module's function `shortcut`; see _native.pyi. */
PyObject *ef_py_make_shortcut(PyObject *module, PyObject *arguments);

#endif
