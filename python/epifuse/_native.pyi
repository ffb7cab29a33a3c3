from typing import Any, TypeVar

from ._execution import Options, Path, Runtime

_Tensor = TypeVar("_Tensor")

version: str

def describe_device(cuda_ordinal: int | None, /) -> tuple[str, str, int, Path, str]: ...
def list_entries() -> list[tuple[str, int]]:
    """The name of each entry point, without ef_, and the size of its struct."""

def invoke(
    entry: int, fields: dict[str, int], options: Options, values: Any, runtime: Runtime = ..., /
) -> Any: ...
def saved_size(entry: int, fields: dict[str, int], values: Any, /) -> int:
    """What a query of that call says."""

def bound_saved(is_cuda: bool, x: int, weight: int, max_workspace: int, /) -> tuple[int, ...]:
    """The fields of ef_saved_bound, in src/ops/loss/head.h, for these two ef_dtypes."""

def exchange_place(array: object, /) -> tuple[int, int, int] | None:
    """DLPack's device type, the ordinal and the current stream; None without a C exchange table."""

def is_read_only(capsule: object, /) -> bool: ...
def use_tensors(tensor_type: type, sample: object, cdata: int, /) -> bool:
    """Whether calls now take PyTorch's tensors as they are, and check their storages."""

# The rest is for epifuse.torch.
def use_torch(**hooks: object) -> bool:
    """Comes first; see torch/_eager.py. Returns whether PyTorch's threads were found."""

def find_route(tensors: tuple[object, ...], /) -> int:
    """0 if a call may go straight to its kernel, 1 if only autograd must see it, and else 2."""

def find_unprofiled_route(tensors: tuple[object, ...], /) -> int:
    """The same, as if no profiler ran. That sees an autograd Function by its own name."""

def check_plain_storage(label: str, tensor: object, /) -> None:
    """Refuses a plain tensor that reaches beyond its storage."""

def digest(first: object, others: tuple[object, ...], with_memory: bool, /) -> int:
    """A hash of each object's class, and of the addresses of its items, or else its attributes.

    Of a plain tensor it has the dtype and the shape, and `with_memory` the strides and the address.
    """

def new_dense(like: _Tensor, shape: tuple[int, ...], dtype: object, /) -> _Tensor:
    """like.new_empty(shape, dtype=dtype)"""

def new_like(like: _Tensor, dtype: object, /) -> _Tensor:
    """torch.empty_like(like, dtype=dtype)"""

def new_adjacent(likes: list[_Tensor], /) -> list[_Tensor]:
    """torch.empty_like of each. The row-major ones of a dtype lie end to end in one buffer."""

def shortcut(way: bytes, arguments: tuple[object, ...], /) -> Any:
    """The result of a call, or None to decline; see native/shortcut.c."""
