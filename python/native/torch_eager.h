/* What an eager call asks of PyTorch. From Python each question would cost a frame or an attribute,
 * and together they would take longer than a small call. The functions that answer them are handed
 * over at run time, so nothing links to PyTorch. */
#ifndef EF_PYTHON_TORCH_EAGER_H
#define EF_PYTHON_TORCH_EAGER_H

#include <Python.h>
#include <stdbool.h>

#include "dlpack.h"
#include "epifuse.h"

/* The keywords of use_torch in torch/_eager.py. */
/* clang-format off */
#define EF_PY_HOOKS(X)                                                                             \
    X(TENSOR) X(PARAMETER)                                                                         \
    X(FLOATING_DTYPES) /* a tuple, from EF_F32 to EF_F64 */                                        \
    X(OPEN_BLOCKS)     /* a set; while it is empty, the current options are the defaults */        \
    X(DEFAULT_OPTIONS) X(CURRENT_OPTIONS) X(RUNTIME)                                               \
    X(FORWARD_MODE) X(IS_NEGATED) X(IS_GRAD_ENABLED) X(IS_AUTOCAST) X(IS_DETERMINISTIC)            \
    X(CUDA_PRECISION) X(CURRENT_DEVICE)                                                            \
    X(EMPTY_ON_CPU) X(EMPTY_ON_CUDA) X(NEW_EMPTY) X(EMPTY_LIKE)                                    \
    X(INTERCEPTORS) /* a tuple; if one says yes, something may want to see every operator */
/* clang-format on */

#define EF_PY_HOOK(name) EF_HOOK_##name,
typedef enum ef_py_hook { EF_PY_HOOKS(EF_PY_HOOK) EF_HOOK_COUNT } ef_py_hook;

/* They live as long as the process. */
extern PyObject *ef_py_hooks[EF_HOOK_COUNT];

/* The module's functions use_torch, find_route and check_storage; see _native.pyi. */
PyObject *ef_py_use_torch(PyObject *module, PyObject *unused, PyObject *hooks);
PyObject *ef_py_find_route(PyObject *module, PyObject *tensors);
PyObject *ef_py_check_plain_storage(PyObject *module, PyObject *const *arguments, Py_ssize_t count);

/* Calls a hook without arguments: 1 for yes, 0 for no, or -1 with an exception set. */
int ef_py_ask(ef_py_hook hook);

/* As in _native.pyi. */
typedef enum ef_py_route {
    EF_ROUTE_FAILED = -1, /* with an exception set */
    EF_ROUTE_KERNEL,
    EF_ROUTE_AUTOGRAD,
    EF_ROUTE_DISPATCHER,
} ef_py_route;

/* The route of a call on these tensors, provided that they all export a view with data. */
ef_py_route ef_py_route_of(PyObject *const *tensors, int count);

/* Whether this is no subclass, and has memory on a device of ours. Meta, sparse and wrapped tensors
 * fail to export, and a zero tensor has no data. The view is good until the tensor changes. */
bool ef_py_view_plain(PyObject *tensor, DLTensor *view);

/* Applies PyTorch's threads and switches to a call whose first tensor this is. `exec` must not move
 * afterwards. Returns false with an exception set. */
bool ef_py_follow_torch(ef_exec *exec, const ef_tensor *first);

#endif
