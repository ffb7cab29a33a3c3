"""Runs an operator's description on arrays, and allocates its results with their library.

NumPy and CuPy are never imported here. If an array is theirs, they already are.
"""

import secrets
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

from . import _execution, _streams
from ._arguments import broadcast_shape, without_axis
from ._export import launch, require_array
from ._ops.description import Description, Shape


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
    require_array(name, argument, array)
    return tuple(array.shape)


def library_of(name: str, remedy: str, like: Any) -> AbstractContextManager[Any]:
    """NumPy, or CuPy on the array's device."""
    if _is_from("numpy", like):
        return nullcontext(sys.modules["numpy"])
    if _is_from("cupy", like):
        return _cupy_on(like.device)
    raise TypeError(
        f"{name}: pass {remedy}, since only NumPy's and CuPy's arrays are allocated, not a "
        f"{type(like)}; for PyTorch there is epifuse.torch"
    )


@contextmanager
def _cupy_on(device: Any) -> Iterator[Any]:
    with device:
        yield sys.modules["cupy"]


def random_state(name: str, like: Any) -> Any:
    """A seed and an offset for dropout."""
    with library_of(name, "dropout_state=", like) as library:
        return library.array([secrets.randbits(63), 0], "int64")


def promoted(like: Any, others: list[Any]) -> object:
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
    """The Allocator of _ops/description.py."""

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


def _make(library: Any, call: Description, plan: _Plan, y: object) -> Any:
    like, shape, dtype, keeps_order = plan
    if dtype is None:
        others = [each for name in call.promotes if (each := getattr(call, name)) is not None]
        dtype = promoted(like, others)
    elif isinstance(dtype, tuple):
        is_wide = any(getattr(array, "dtype", None) == "float64" for array in (*dtype, y))
        dtype = "float64" if is_wide else "float32"
    if not keeps_order:
        return library.empty(shape, dtype)
    subok = False if _is_from("numpy", like) else None  # CuPy takes no other
    return library.empty_like(like, dtype, shape=shape, subok=subok)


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
        require_array(call.name, operand, fields.get(operand))
    call.allocate(_PLANNER)
    for result in call.results:
        array = outputs.get(result)
        if array is None and result in fields and result != "lse_remainder":
            keyword = "out=" if result == call.results[0] else f"{result}_out="
            with library_of(call.name, keyword, fields[result][0]) as library:
                array = _make(library, call, fields[result], outputs.get("y"))
        outputs[result] = array
        results.append(array)
    outputs["bad_data_out"] = bad_data
    fields.update(outputs)
    call.lift_vector()
    launch(call.entry, fields, outputs, stream, options or _execution.current())
    return results
