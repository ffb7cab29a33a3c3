from collections.abc import Callable
from typing import Any, Literal, TypeVar

from ._execution import Options, Path, Runtime

_Tensor = TypeVar("_Tensor")

version: str

# For each entry point, without ef_: a function of the options, the runtime and the fields of its
# struct by name. None leaves a field at its default, and other names are ignored.
operators: dict[str, Callable[[Options, Runtime, dict[str, Any]], Any]]
fields: dict[str, dict[str, Literal["input", "output", "option"]]]

def describe_device(cuda_ordinal: int | None, /) -> tuple[str, str, int, Path, str]: ...
def exchange_place(array: object, /) -> tuple[int, int, int] | None:
    """DLPack's device type, the ordinal and the current stream; None without a C exchange table."""

def watch_storages(tensor_type: type, sample: object, cdata: int, /) -> None:
    """From now on, every call refuses a PyTorch tensor that reaches beyond its storage."""

def find_torch_threads() -> bool: ...
def dismiss_torch_threads() -> None: ...

# For PyTorch. The first must be called before the others; see torch/_eager.py.
def use_torch(**hooks: object) -> None: ...
def find_route(tensors: tuple[object, ...], /) -> int:
    """0 if a call may go straight to its kernel, 1 if only autograd must see it, and else 2."""

def check_storage(operator: str, argument: str, tensor: object, /) -> None:
    """The check of `watch_storages`, for a plain tensor that PyTorch may read before we do."""

def bound_saved(
    is_cuda: bool, x_dtype: object, weight_dtype: object, max_workspace: int, /
) -> tuple[int, int, int, int, int]:
    """The fields of ef_saved_bound, in src/ops/loss/head.h."""

def new_dense(like: _Tensor, shape: tuple[int, ...], dtype: object, /) -> _Tensor:
    """like.new_empty(shape, dtype=dtype)"""

def new_like(like: _Tensor, dtype: object, /) -> _Tensor:
    """torch.empty_like(like, dtype=dtype)"""

def shortcut(
    entry: str,
    rule: str,
    result: str,
    fields: tuple[str, ...],
    operands: tuple[str, ...],
    promotes: tuple[str, ...],
    /,
) -> Callable[..., Any]:
    """A function that returns a new `result`, or None to decline; see native/shortcut.h.

    Its parameters are `fields`, up to the first that the C struct lacks, and all are optional. It
    declines if a tensor that promotes has another dtype than the first operand.
    """
