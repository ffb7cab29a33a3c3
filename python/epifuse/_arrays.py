"""What differs between array libraries: making outputs, streams, workspace and bf16.

NumPy and CuPy are never imported here. If an array is theirs, they already are.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Protocol

from . import _execution, _native, _streams

_ON_HOST = _execution.Runtime()


class Array(Protocol):
    """An array on the CPU or a CUDA device that can be exported by DLPack."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    def __dlpack__(self) -> Any: ...
    def __dlpack_device__(self) -> tuple[Any, int]: ...


def _is_from(library: str, array: object) -> bool:
    module = sys.modules.get(library)
    return module is not None and isinstance(array, module.ndarray)


def shape_of(name: str, argument: str, array: Array) -> tuple[int, ...]:
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"{name}: {argument} must be a DLPack array, not {type(array)}")
    return tuple(array.shape)


def _empty(like: Any, shape: tuple[int, ...], dtype: object) -> Any:
    if _is_from("numpy", like):
        return sys.modules["numpy"].empty(shape, dtype)
    with like.device:
        return sys.modules["cupy"].empty(shape, dtype)


def _require_known(name: str, keyword: str, like: object) -> None:
    if not (_is_from("numpy", like) or _is_from("cupy", like)):
        raise TypeError(
            f"{name}: pass {keyword}=, since results are allocated only for NumPy and CuPy arrays, "
            f"not for {type(like)}; for PyTorch there is epifuse.torch"
        )


def _promoted(like: Any, others: tuple[Any, ...]) -> object:
    """By PyTorch's rule for floating dtypes, in which an array of rank 0 yields to any larger."""
    if not others:
        return like.dtype
    arrays = [each for each in (like, *others) if hasattr(each, "dtype")]
    voters = [each for each in arrays if getattr(each, "shape", None)] or arrays
    names = {str(each.dtype).removeprefix("torch.") for each in voters}
    if len(names) > 1:
        return "float64" if "float64" in names else "float32"
    return like.dtype if voters[0] is like else names.pop()


def new_result(name: str, like: Any, shape: tuple[int, ...], *others: Any) -> Any:
    """In the dtype of `like`, promoted with those of the others."""
    _require_known(name, "out", like)
    return _empty(like, shape, _promoted(like, others))


def new_elementwise_result(name: str, like: Any, shape: tuple[int, ...], *others: Any) -> Any:
    """The same, with its axes in the order that those of `like` have in memory."""
    _require_known(name, "out", like)
    dtype = _promoted(like, others)
    if _is_from("numpy", like):
        return sys.modules["numpy"].empty_like(like, dtype, shape=shape, subok=False)
    with like.device:
        return sys.modules["cupy"].empty_like(like, dtype, shape=shape)


def new_lse(name: str, keyword: str, like: Any, shape: tuple[int, ...], *others: Any) -> Any:
    """For an lse, a loss or an entropy: f64 if `like` or one of the others is, or else f32."""
    _require_known(name, keyword, like)
    wide = any(getattr(array, "dtype", None) == "float64" for array in (like, *others))
    return _empty(like, shape, "float64" if wide else "float32")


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
    operator: "_native.Operator",
    stream: _streams.Stream | None,
    options: _execution.Options | None = None,
    **fields: Any,
) -> None:
    """The first field is an array, whose library lends the workspace if it can.

    `bad_data_out` may be given beside the operator's own fields.
    """
    name, torch = operator.__name__, sys.modules.get("torch")
    numpy_array = getattr(sys.modules.get("numpy"), "ndarray", ())
    libraries: dict[type, Any] = {}  # an array of each that may be on a device
    tensors = {}  # PyTorch's
    for field, value in fields.items():
        if value is None:
            continue
        if isinstance(value, numpy_array):
            fields[field] = _from_numpy(name, field, value)
        elif hasattr(value, "__dlpack_device__"):
            if torch is not None and isinstance(value, torch.Tensor):
                tensors[field] = value
                fields[field] = _from_torch(torch, name, field, value)
            libraries.setdefault(type(value), value)

    options, bad_data = options or _execution.current(), fields.pop("bad_data_out", None)
    if not libraries and stream is None and bad_data is None:
        operator(options, _ON_HOST, **fields)
        return
    if torch is not None and tensors:
        sample = next(iter(tensors.values()))
        _native.watch_storages(torch.Tensor, sample, sample._cdata)
    order = _streams.order_of(name, libraries.values(), stream)
    allocate = _cupy_workspace if _is_from("cupy", next(iter(fields.values()))) else None
    asserts = bool(tensors) and bad_data is None
    runtime = _execution.Runtime(order.stream, allocate, False, asserts, bad_data)
    operator(options, runtime, **fields)
    order.hand_back()
    if torch is not None and tensors:  # a backward pass that saved what was overwritten must fail
        outputs = (*_native.outputs[name], "bad_data_out")
        written = [tensors[each] for each in outputs if each in tensors]
        torch.autograd.graph.increment_version(written)
