/* Whether a PyTorch tensor's memory is all there. A storage can shrink under its views, as FSDP's
 * do between uses, and DLPack still exports them. From Python the question would add a tenth to a
 * small call, so it is put to PyTorch's stable C interface. */
#ifndef EF_PYTHON_TORCH_STORAGE_H
#define EF_PYTHON_TORCH_STORAGE_H

#include <Python.h>
#include <stdbool.h>

#include "dlpack.h"

/* The module's function `watch_storages`; see _native.pyi. */
PyObject *ef_py_watch_storages(PyObject *module, PyObject *arguments);

/* False, with an exception set, if `array` is a PyTorch tensor and its exported `view` reaches
 * beyond its storage. */
bool ef_py_check_storage(const char *operator_name, const char *name, PyObject *array,
                         const DLTensor *view);

#endif
