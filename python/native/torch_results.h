/* New PyTorch tensors, from the allocator that Inductor's code calls. They are like any other, and
 * take half the time, since it has no parser and no dispatcher. */
#ifndef EF_PYTHON_TORCH_RESULTS_H
#define EF_PYTHON_TORCH_RESULTS_H

#include <Python.h>
#include <stdbool.h>

#include "epifuse.h"

/* These change only the strides, and return false to leave the layout to PyTorch, as they do if
 * there are no elements. The first sets row-major ones. The second sets those of torch.empty_like,
 * if the axes are in row-major order. */
bool ef_py_make_dense(ef_tensor *layout);
bool ef_py_make_alike(ef_tensor *layout);

/* A tensor with the device, shape and strides of `layout`. Null without an exception means that
 * this allocator cannot make it, as for any but the current CUDA device. */
PyObject *ef_py_new_tensor(const ef_tensor *layout, PyObject *dtype);

/* The module's functions of the same names; see _native.pyi. */
PyObject *ef_py_new_dense(PyObject *module, PyObject *const *arguments, Py_ssize_t count);
PyObject *ef_py_new_like(PyObject *module, PyObject *const *arguments, Py_ssize_t count);

#endif
