"""Runs an operator's description on arrays, whose libraries differ in results, streams and bf16.

NumPy and CuPy are never imported here. If an array is theirs, they already are.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Protocol

from . import _execution, _native, _streams
from ._arguments import broadcast_shape, without_axis
from ._descriptions.base import Description, Shape

_ON_HOST = _execution.Runtime()

# For each entry point, the fields that hold arrays, and whether each is written.
_WRITTEN = {
    entry: {name: role == "output" for name, role in roles.items() if role != "option"}
    | {"bad_data_out": True}
    for entry, roles in _native.fields.items()
}


class Array(Protocol):
    """An array on the CPU or a CUDA device that can be exported by DLPack."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    def __dlpack__(self) -> Any: ...
    def __dlpack_device__(self) -> tuple[Any, int]: ...


def _is_from(library: str, array: object) -> bool:
    module = sys.modules.get(library)
    return module is not None and isinstance(array, module.ndarray)


def _require_array(name: str, argument: str, array: object) -> None:
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"{name}: {argument} must be a DLPack array, not {type(array)}")


def shape_of(name: str, argument: str, array: Array) -> tuple[int, ...]:
    _require_array(name, argument, array)
    return tuple(array.shape)


def _empty(like: Any, shape: tuple[int, ...], dtype: object) -> Any:
    if _is_from("numpy", like):
        return sys.modules["numpy"].empty(shape, dtype)
    with like.device:
        return sys.modules["cupy"].empty(shape, dtype)


def _promoted(like: Any, others: list[Any]) -> object:
    """By PyTorch's rule for floating dtypes, in which an array of rank 0 yields to any larger."""
    if not others:
        return like.dtype
    arrays = [each for each in (like, *others) if hasattr(each, "dtype")]
    voters = [each for each in arrays if getattr(each, "shape", None)] or arrays
    names = {str(each.dtype).removeprefix("torch.") for each in voters}
    if len(names) > 1:
        return "float64" if "float64" in names else "float32"
    return like.dtype if voters[0] is like else names.pop()


# A result that is made only if the caller gave no array for it: the array that it is like, its
# shape (None: the same), its dtype, and whether it keeps that array's order of axes.
_Plan = tuple[Any, Any, object, bool]


class _Planner:
    """The Allocator of _descriptions/base.py."""

    int64: Any = "int64"

    def dense(self, like: Any, shape: Shape, dtype: object) -> Any:
        return like, shape, dtype, False

    def like(self, x: Any, dtype: object) -> Any:
        return x, None, dtype, True

    def broadcast(self, x: Any, other: Any, dtype: object) -> Any:
        return x, broadcast_shape(other.shape, x.shape), dtype, True

    def per_row(self, x: Any, axis: int, dtype: object) -> Any:
        return x, without_axis(x.shape, axis), dtype, False

    def heads(self, q: Any, shape: Shape) -> Any:
        return q, shape, None, False

    def statistics(self, x: Any, other: Any = None) -> Any:
        return (x, other)  # `_make` compares their dtypes, which is slow


_PLANNER = _Planner()


def _make(call: Description, result: str, plan: _Plan, y: object) -> Any:
    like, shape, dtype, keeps_order = plan
    on_host = _is_from("numpy", like)
    if not (on_host or _is_from("cupy", like)):
        keyword = "out" if result == call.results[0] else f"{result}_out"
        raise TypeError(
            f"{call.name}: pass {keyword}=, since results are allocated only for NumPy and CuPy "
            f"arrays, not for {type(like)}; for PyTorch there is epifuse.torch"
        )
    if dtype is None:
        others = [each for name in call.promotes if (each := getattr(call, name)) is not None]
        dtype = _promoted(like, others)
    elif isinstance(dtype, tuple):
        is_wide = any(getattr(array, "dtype", None) == "float64" for array in (*dtype, y))
        dtype = "float64" if is_wide else "float32"
    if not keeps_order:
        return _empty(like, shape, dtype)
    if on_host:
        return sys.modules["numpy"].empty_like(like, dtype, shape=shape, subok=False)
    with like.device:
        return sys.modules["cupy"].empty_like(like, dtype, shape=shape)


@contextmanager
def library_of(name: str, remedy: str, like: Any) -> Iterator[Any]:
    """NumPy, or CuPy on the array's device."""
    if not (_is_from("numpy", like) or _is_from("cupy", like)):
        raise TypeError(f"{name}: pass {remedy}, which cannot be made for {type(like)}")
    on_host = _is_from("numpy", like)
    with nullcontext() if on_host else like.device:
        yield sys.modules["numpy" if on_host else "cupy"]


def _cupy_workspace(like: object, size: int) -> object:
    return _empty(like, (size,), "uint8")


def _from_numpy(name: str, field: str, array: Any) -> object:
    if hasattr(array, "mask"):
        raise TypeError(f"{name}: {field} is a masked array, whose mask DLPack would lose")
    # NumPy cannot export the bfloat16 of ml_dtypes; the extension relabels a wrapped uint16.
    return (array.view("uint16"),) if array.dtype.type.__name__ == "bfloat16" else array


def _from_torch(torch: Any, name: str, field: str, tensor: Any) -> object:
    if tensor.is_neg():
        raise ValueError(
            f"{name}: {field} is lazily negated, which DLPack would lose; call resolve_neg()"
        )
    if not tensor.requires_grad:
        return tensor
    if torch.is_grad_enabled():
        raise ValueError(f"{name}: {field} needs a gradient; use epifuse.torch, or detach it")
    return tensor.detach()


def run(
    call: Description,
    stream: _streams.Stream | None,
    bad_data: Array | None = None,
    options: _execution.Options | None = None,
    **outputs: Array | None,
) -> list[Any]:
    """Returns the description's results.

    `outputs` has the caller's arrays for fields of the C struct. A wanted result that is not among
    them is made, except for an lse's remainder, which is only ever given.
    """
    fields, results = vars(call), []
    for operand in call.operands:
        _require_array(call.name, operand, fields[operand])
    call.allocate(_PLANNER)
    for result in call.results:
        array = outputs.get(result)
        if array is None and result in fields and result != "lse_remainder":
            array = _make(call, result, fields[result], outputs.get("y"))
        outputs[result] = array
        results.append(array)
    fields.update(outputs)
    call.lift_vector()
    _launch(call.entry, fields, stream, options or _execution.current(), bad_data)
    return results


def _launch(
    name: str,
    fields: dict[str, Any],
    stream: _streams.Stream | None,
    options: _execution.Options,
    bad_data: Array | None,
) -> None:
    """The library of the first array lends the workspace if it can."""
    operator, torch = _native.operators[name], sys.modules.get("torch")
    is_written = _WRITTEN[name]
    numpy_array = getattr(sys.modules.get("numpy"), "ndarray", ())
    libraries: dict[type, Any] = {}  # an array of each that may be on a device
    tensors = {}  # PyTorch's
    fields["bad_data_out"] = bad_data
    for field in is_written:
        value = fields.get(field)
        if value is None:
            continue
        if isinstance(value, numpy_array):
            fields[field] = _from_numpy(name, field, value)
        elif hasattr(value, "__dlpack_device__"):
            if torch is not None and isinstance(value, torch.Tensor):
                tensors[field] = value
                fields[field] = _from_torch(torch, name, field, value)
            libraries.setdefault(type(value), value)

    bad_data = fields["bad_data_out"]
    if not libraries and stream is None and bad_data is None:
        operator(options, _ON_HOST, fields)
        return
    if torch is not None and tensors:
        sample = next(iter(tensors.values()))
        _native.watch_storages(torch.Tensor, sample, sample._cdata)
    order = _streams.order_of(name, libraries.values(), stream)
    allocate = _cupy_workspace if _is_from("cupy", next(iter(fields.values()))) else None
    asserts = bool(tensors) and bad_data is None
    runtime = _execution.Runtime(order.stream, allocate, False, asserts, bad_data)
    operator(options, runtime, fields)
    order.hand_back()
    if torch is not None and tensors:  # a backward pass that saved what was overwritten must fail
        written = [tensor for field, tensor in tensors.items() if is_written[field]]
        torch.autograd.graph.increment_version(written)
