/* One call of an operator from Python: name(options, runtime, /, **fields). Fields may also come
 * before the keywords, as a tuple of names and then their values, which spares a dict. */
#ifndef EF_PYTHON_INVOKE_H
#define EF_PYTHON_INVOKE_H

#include <Python.h>

#include "operators.h"

/* The `self` of an operator's Python function. */
PyObject *ef_py_bind(const ef_py_operator *entry);

/* METH_FASTCALL | METH_KEYWORDS. `options` and `runtime` are the tuples of _execution.py. */
PyObject *ef_py_invoke(PyObject *self, PyObject *const *arguments, Py_ssize_t count,
                       PyObject *keywords);

/* Raises the exception that fits a failure, with the library's message. Returns null. */
PyObject *ef_py_raise(ef_status status);

const char *ef_py_path_name(ef_path path);

#endif
