/* What an eager call asks of PyTorch. From Python each question would cost a frame or an attribute,
 * and together they would take longer than a small call. The functions that answer them are handed
 * over at run time, so nothing links to PyTorch. */
#ifndef EF_PYTHON_TORCH_EAGER_H
#define EF_PYTHON_TORCH_EAGER_H

#include <Python.h>
#include <stdbool.h>

#include "dlpack.h"
#include "epifuse.h"

/* The places in the tuple of torch/_eager.py. */
typedef enum ef_py_hook {
    EF_HOOK_TENSOR,
    EF_HOOK_PARAMETER,
    EF_HOOK_FLOATING_DTYPES, /* a tuple, from EF_F32 to EF_F64 */
    EF_HOOK_OPEN_BLOCKS,     /* a set; while it is empty, the current options are the defaults */
    EF_HOOK_DEFAULT_OPTIONS,
    EF_HOOK_CURRENT_OPTIONS,
    EF_HOOK_RUNTIME,
    EF_HOOK_FORWARD_MODE,
    EF_HOOK_IS_NEGATED,
    EF_HOOK_IS_GRAD_ENABLED,
    EF_HOOK_IS_AUTOCAST,
    EF_HOOK_IS_DETERMINISTIC,
    EF_HOOK_CUDA_PRECISION,
    EF_HOOK_CURRENT_DEVICE,
    EF_HOOK_EMPTY_ON_CPU,
    EF_HOOK_EMPTY_ON_CUDA,
    EF_HOOK_NEW_EMPTY,
    EF_HOOK_EMPTY_LIKE,
    EF_HOOK_FIRST_INTERCEPTOR,
} ef_py_hook;

/* They end with null, and live as long as the process. */
extern PyObject *ef_py_hooks[];

/* The module's functions use_torch, find_route and check_storage; see _native.pyi. */
PyObject *ef_py_use_torch(PyObject *module, PyObject *hooks);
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
