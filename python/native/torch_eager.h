/* What an eager call asks of PyTorch. From Python each question would cost a frame or an attribute,
 * and together they would take longer than a small call. The functions that answer them are handed
 * over at run time, so nothing links to PyTorch. */
#ifndef EF_PYTHON_TORCH_EAGER_H
#define EF_PYTHON_TORCH_EAGER_H

#include <Python.h>
#include <stdbool.h>

#include "epifuse.h"

/* The module's functions of the same names; see _native.pyi. */
PyObject *ef_py_use_torch(PyObject *module, PyObject *hooks);
PyObject *ef_py_find_route(PyObject *module, PyObject *tensors);
PyObject *ef_py_new_dense(PyObject *module, PyObject *const *arguments, Py_ssize_t count);
PyObject *ef_py_new_like(PyObject *module, PyObject *const *arguments, Py_ssize_t count);

/* Applies PyTorch's threads or its switches to a call whose first tensor this is. `exec` must not
 * move afterwards. Returns false with an exception set. */
bool ef_py_follow_torch(ef_exec *exec, const ef_tensor *first);

#endif
