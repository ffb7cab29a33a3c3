/* Python arrays as ef_tensors, by DLPack and without a copy. An array here is a PyTorch tensor or
 * a DLPack capsule, and the caller keeps it alive. Whatever fails sets an exception, whose message
 * starts with the `label`. */
#ifndef EF_PYTHON_TENSORS_H
#define EF_PYTHON_TENSORS_H

#include <Python.h>
#include <stdbool.h>

#include "dlpack.h"
#include "epifuse.h"

enum { EF_PY_MAX_TENSORS = 80 };

/* The arrays of one call. Start with a count of 0. */
typedef struct ef_py_borrowed {
    int count;
    PyObject *first;
    ef_tensor tensors[EF_PY_MAX_TENSORS];
} ef_py_borrowed;

/* A tuple of one uint16 array stands for bf16, which NumPy cannot export, and (array, axis, 0 or 1)
 * for that half of it. For a query, bytes are an ef_tensor as it is. */
const ef_tensor *ef_py_borrow(ef_py_borrowed *borrowed, PyObject *label, PyObject *array);

/* The array inside such a tuple, and otherwise the argument. */
PyObject *ef_py_unwrap(PyObject *array);

/* Writes the address of a dense vector of bytes to `place`, and its size after that. */
bool ef_py_borrow_bytes(PyObject *label, PyObject *array, char *place);

/* The table of an array type's C functions, or null, without an exception, if it has none. */
const DLPackExchangeAPI *ef_py_find_exchange(PyObject *type);

/* The module's functions of the same names; see _native.pyi. */
PyObject *ef_py_exchange_place(PyObject *module, PyObject *array);
PyObject *ef_py_is_read_only(PyObject *module, PyObject *capsule);

#endif
