/* One call of an operator from Python; see `operators` in _native.pyi. */
#ifndef EF_PYTHON_INVOKE_H
#define EF_PYTHON_INVOKE_H

#include <Python.h>

#include "operators.h"
#include "tensors.h"

/* Several kilobytes, so it is not zeroed as a whole. */
typedef struct ef_py_call {
    const ef_py_operator *entry;
    _Alignas(max_align_t) char args[EF_PY_MAX_ARGS_SIZE];
    ef_exec exec;
    PyObject *observe;   /* observe(name, path, kernels, workspace_size, saved_size), or None */
    PyObject *allocate;  /* allocate(first array, bytes) gives a buffer, or None */
    PyObject *workspace; /* owned, unlike the two above */
    PyObject *saved;     /* owned */
    char *wants_saved;   /* the field in `args` for a saved buffer of the call's making */
    bool is_torch;
    ef_py_borrowed borrowed;
    char nearby[1 << 13]; /* the workspace of a small call on the CPU */
} ef_py_call;

/* The steps of a call. Those that fail set an exception, and one that has begun must be ended.
 * `options` and `runtime` are the tuples of _execution.py. */
bool ef_py_begin_call(ef_py_call *call, const ef_py_operator *entry, PyObject *options,
                      PyObject *runtime);
bool ef_py_set_field(ef_py_call *call, const ef_py_field *field, PyObject *value);
bool ef_py_run_call(ef_py_call *call);
void ef_py_end_call(ef_py_call *call);

/* The `self` of an operator's Python function. */
PyObject *ef_py_bind(const ef_py_operator *entry);

/* That function, which takes those steps: METH_FASTCALL. */
PyObject *ef_py_invoke(PyObject *self, PyObject *const *arguments, Py_ssize_t count);

/* Raises the exception that fits a failure, with the library's message. Returns null. */
PyObject *ef_py_raise(ef_status status);

const char *ef_py_path_name(ef_path path);

#endif
