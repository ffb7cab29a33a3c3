"""What differs between array libraries: making outputs, streams, workspace and bf16.

NumPy and CuPy are never imported here. If an array is theirs, they already are.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Protocol

from . import _execution, _native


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


def _runtime(x: Any) -> _execution.Runtime:
    if not _is_from("cupy", x):
        return _execution.Runtime()
    with x.device:
        stream = sys.modules["cupy"].cuda.get_current_stream().ptr
    return _execution.Runtime(stream=stream, allocate=_cupy_workspace)


def _exportable(name: str, value: Any) -> object:
    if _is_from("numpy", value):
        if hasattr(value, "mask"):
            raise TypeError(f"{name} is a masked array, whose mask DLPack would lose")
        # NumPy cannot export the bfloat16 of ml_dtypes; the extension relabels a wrapped uint16.
        is_bfloat16 = value.dtype.type.__name__ == "bfloat16"
        return (value.view("uint16"),) if is_bfloat16 else value
    if hasattr(value, "is_neg") and value.is_neg():
        raise ValueError(f"{name} is lazily negated, which DLPack would lose; call resolve_neg()")
    return value


def run(
    operator: "_native.Operator", options: _execution.Options | None = None, **fields: object
) -> None:
    """Runs on the stream of the first field."""
    exportable = {name: _exportable(name, value) for name, value in fields.items()}
    operator(options or _execution.current, _runtime(next(iter(fields.values()))), **exportable)
