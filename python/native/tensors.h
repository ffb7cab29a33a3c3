/* Python arrays as ef_tensors, by DLPack and without a copy. */
#ifndef EF_PYTHON_TENSORS_H
#define EF_PYTHON_TENSORS_H

#include <Python.h>
#include <stdbool.h>

#include "dlpack.h"
#include "epifuse.h"

enum { EF_PY_MAX_TENSORS = 24 };

/* The arrays that one call has borrowed. Start with ef_py_begin_borrowing. */
typedef struct ef_py_borrowed {
    const char *operator_name;

    /* Unless the caller names a stream, the first CUDA array decides: its library's current stream
     * if that can be asked for, and otherwise the legacy default one. */
    void *stream;
    bool has_stream;

    /* What was learnt from the last array, and need not be asked of the next. */
    PyTypeObject *known_type;
    const DLPackExchangeAPI *known_exchange;
    int32_t known_device; /* whose current stream is `stream`, or -1 */

    bool all_writable; /* the arrays' library has no read-only ones */
    PyObject *first;   /* the first array */
    int count;
    ef_tensor tensors[EF_PY_MAX_TENSORS];
    /* What keeps each tensor's memory alive, if the array itself does not. */
    PyObject *capsules[EF_PY_MAX_TENSORS];
    DLManagedTensorVersioned *exports[EF_PY_MAX_TENSORS];
} ef_py_borrowed;

/* Once, on import. Like all that follow, it sets a Python exception if it fails. */
bool ef_py_prepare_tensors(void);

/* The table of an array type's C functions, or null, without an exception, if it has none. */
const DLPackExchangeAPI *ef_py_find_exchange(PyObject *type);

/* The module's function of the same name; see _native.pyi. */
PyObject *ef_py_exchange_place(PyObject *module, PyObject *array);

/* `stream` is an int, or None. */
bool ef_py_begin_borrowing(ef_py_borrowed *borrowed, const char *operator_name, PyObject *stream,
                           bool all_writable);

/* A view of `array`, with its earlier work ordered before the call's stream. A tuple of one uint16
 * array stands for bf16, which NumPy cannot export, and (array, axis, 0 or 1) for that half. */
const ef_tensor *ef_py_borrow(ef_py_borrowed *borrowed, const char *name, PyObject *array,
                              bool written);

/* The array that a half is of, and otherwise the argument. */
PyObject *ef_py_whole_of(PyObject *array);

typedef struct ef_py_bytes {
    void *data;
    size_t size;
} ef_py_bytes;

/* The memory of a dense vector of bytes. */
bool ef_py_borrow_bytes(ef_py_borrowed *borrowed, const char *name, PyObject *array,
                        ef_py_bytes *bytes);

void ef_py_end_borrowing(ef_py_borrowed *borrowed);

#endif
