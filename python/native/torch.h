/* What the extension knows of PyTorch. Its functions are handed over or found at run time, so
 * nothing links to it. Those that take a `module` are the module's own; see _native.pyi. */
#ifndef EF_PYTHON_TORCH_H
#define EF_PYTHON_TORCH_H

#include "tensors.h"

/* ---- torch_tensors.c: views of its tensors --------------------------------------------------- */

extern const DLPackExchangeAPI *ef_py_torch_exchange;

/* Sets the function pointer at `function` if PyTorch is loaded, and has this symbol. */
bool ef_py_find_in_torch(const char *name, void *function);

/* Whether `array` is of a type that ef_py_torch_exchange takes. */
bool ef_py_is_tensor(PyObject *array);

/* False, with an exception set, if the tensor's `view` reaches beyond its storage. */
bool ef_py_check_storage(PyObject *label, PyObject *tensor, const DLTensor *view);

PyObject *ef_py_use_tensors(PyObject *module, PyObject *arguments);

/* ---- torch_eager.c: what an eager call asks -------------------------------------------------- */

/* The keywords of use_torch in torch/_eager.py. Their values live as long as the process. */
/* clang-format off */
#define EF_PY_HOOKS(X)                                                                             \
    X(tensor) X(parameter) X(dtype_name)                                                           \
    X(floating_dtypes) /* a tuple, from EF_F32 to EF_F64 */                                        \
    X(open_blocks)     /* a set; while it is empty, the current options are the defaults */        \
    X(current_options) X(new_bytes)                                                                \
    X(forward_mode) X(is_negated) X(is_grad_enabled) X(is_autocast) X(is_deterministic)            \
    X(cuda_precision) X(current_device) X(is_profiled)                                             \
    X(empty_on_cpu) X(empty_on_cuda) X(reinterpret) X(new_empty) X(empty_like)                     \
    X(interceptors) /* a tuple; if one says yes, something may want to see every operator */
/* clang-format on */

#define EF_PY_HOOK(name) PyObject *name;
extern struct ef_py_hooks { EF_PY_HOOKS(EF_PY_HOOK) } ef_py_torch;

/* Calls a hook without arguments. Here and in the next two, a failure counts as a yes, and leaves
 * its exception set. */
bool ef_py_ask(PyObject *hook);

/* Whether something wants to see every operator, or may have given the tensors tangents. */
bool ef_py_is_intercepted(void);

/* As in _native.pyi. The last is the first, once it is known that gradients are off. */
typedef enum ef_py_route {
    EF_ROUTE_KERNEL,
    EF_ROUTE_AUTOGRAD,
    EF_ROUTE_DISPATCHER,
    EF_ROUTE_NO_GRAD,
} ef_py_route;

/* The route of a call with one more tensor, provided that it has memory. */
ef_py_route ef_py_route_with(ef_py_route route, PyObject *tensor);

/* Whether this is no subclass, and has memory on a device of ours. Meta, sparse and wrapped tensors
 * fail to export, and a zero tensor has no data. The view is good until the tensor changes. */
bool ef_py_view_plain(PyObject *tensor, DLTensor *view);

/* Applies PyTorch's stream, threads and switches to a call whose first tensor this is. `exec` must
 * not move afterwards. Returns false with an exception set. */
bool ef_py_follow_torch(ef_exec *exec, const ef_tensor *first);

PyObject *ef_py_use_torch(PyObject *module, PyObject *unused, PyObject *hooks);
PyObject *ef_py_find_route(PyObject *module, PyObject *tensors);
PyObject *ef_py_find_unprofiled_route(PyObject *module, PyObject *tensors);
PyObject *ef_py_check_plain_storage(PyObject *module, PyObject *const *arguments, Py_ssize_t count);

/* ---- torch_digest.c: whether modules have changed -------------------------------------------- */

PyObject *ef_py_digest(PyObject *module, PyObject *const *arguments, Py_ssize_t count);

/* ---- torch_threads.c: its intra-op threads --------------------------------------------------- */

/* Needs PyTorch 2.10 or later. The second may be called once the first has said yes. */
bool ef_py_find_torch_threads(void);
void ef_py_use_torch_threads(ef_exec *exec);

/* ---- torch_results.c: new tensors ------------------------------------------------------------ */

/* These change only the strides, and return false to leave the layout to PyTorch, as they do if
 * there are no elements. The first sets row-major ones. The second sets those of torch.empty_like,
 * if the axes are in row-major order. */
bool ef_py_make_dense(ef_tensor *layout);
bool ef_py_make_alike(ef_tensor *layout);

/* A tensor with the device, shape and strides of `layout`. Null without an exception means that
 * this allocator cannot make it, as for any but the current CUDA device. */
PyObject *ef_py_new_tensor(const ef_tensor *layout, PyObject *dtype);

PyObject *ef_py_new_dense(PyObject *module, PyObject *const *arguments, Py_ssize_t count);
PyObject *ef_py_new_like(PyObject *module, PyObject *const *arguments, Py_ssize_t count);
PyObject *ef_py_new_adjacent(PyObject *module, PyObject *likes);

#endif
