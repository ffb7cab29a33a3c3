/* One call of an operator from Python. Whatever fails here sets an exception. */
#ifndef EF_PYTHON_INVOKE_H
#define EF_PYTHON_INVOKE_H

#include "tensors.h"

enum { EF_PY_MAX_ARGS_SIZE = 2048 }; /* with the structs that it points to */

/* What a query said of the calls with this digest. */
typedef struct ef_py_sizes {
    uint64_t digest;
    size_t workspace, saved;
} ef_py_sizes;

enum { EF_PY_KNOWN_BITS = 4 };

typedef struct ef_py_entry {
    const char *name; /* without ef_ */
    ef_status (*run)(const void *args, const ef_exec *exec);
    size_t size;           /* of its argument struct */
    size_t last_workspace; /* what its last query asked for; the GIL guards this and the next */
    ef_py_sizes known[1 << EF_PY_KNOWN_BITS];
} ef_py_entry;

extern ef_py_entry ef_py_entries[]; /* ends with a null name */

/* _structs.py makes the fields, and explains their kinds. */
typedef enum ef_py_kind {
    EF_PY_TENSOR,
    EF_PY_DOUBLE,
    EF_PY_NUMBER,
    EF_PY_INT64,
    EF_PY_INTEGER,
    EF_PY_FLAG,
    EF_PY_CHOICE,
    EF_PY_OR_NAN,
    EF_PY_SAVED,
    EF_PY_STRUCT,
} ef_py_kind;

typedef struct ef_py_field {
    ef_py_kind kind;
    int32_t offset;
    PyObject *label, *convert, *codes;
    const struct ef_py_field *owner;
    int32_t start, size;
} ef_py_field;

/* Several kilobytes, so it is not zeroed as a whole. */
typedef struct ef_py_call {
    ef_py_entry *entry;
    _Alignas(max_align_t) char args[EF_PY_MAX_ARGS_SIZE];
    ef_exec exec;
    PyObject *observe;  /* observe(name, path, kernels, workspace_size, saved_size), or None */
    PyObject *allocate; /* allocate(first array, bytes) gives a buffer, or None */
    char *wants_saved;  /* the field in `args` for a saved buffer of the call's making */
    uint64_t digest;    /* of the fields that are set, and their values but for the tensors */
    bool is_torch;
    ef_py_borrowed borrowed;
    char nearby[1 << 13]; /* the workspace of a small call on the CPU */
} ef_py_call;

/* The steps of a call, which is PyTorch's unless that is changed after the first. `options` is the
 * tuple of _execution.py, or null. The last step returns the saved buffer that it made, or None. */
void ef_py_begin_call(ef_py_call *call, int64_t entry, PyObject *options);
bool ef_py_set_field(ef_py_call *call, const ef_py_field *field, PyObject *value);
PyObject *ef_py_run_call(ef_py_call *call);

/* The module's functions that take those steps; see _native.pyi. */
PyObject *ef_py_invoke(PyObject *module, PyObject *const *arguments, Py_ssize_t count);
PyObject *ef_py_saved_size(PyObject *module, PyObject *const *arguments, Py_ssize_t count);
PyObject *ef_py_shortcut(PyObject *module, PyObject *const *arguments, Py_ssize_t count);

/* For a failure, raises the exception that fits, with the library's message. */
bool ef_py_succeeded(ef_status status);

const char *ef_py_path_name(ef_path path);

/* One step of a multiplicative hash, whose high bits are the best. */
static inline uint64_t ef_py_mixed(uint64_t digest, uint64_t word) {
    return ((digest << 5U | digest >> 59U) ^ word) * UINT64_C(0x9e3779b97f4a7c15);
}

#endif
