from collections.abc import Callable
from typing import Any, Literal, Protocol, TypeVar

from ._execution import Options, Path, Runtime

_Tensor = TypeVar("_Tensor")

class Operator(Protocol):
    """The keywords are the fields of its C argument struct; None leaves one at its default.

    Fields may also come first, as a tuple of names and then their values.
    """

    __name__: str

    def __call__(
        self, options: Options, runtime: Runtime, /, *named: Any, **fields: Any
    ) -> Any: ...

linear: Operator
linear_backward: Operator
linear_softmax: Operator
linear_softmax_backward: Operator
linear_exp: Operator
linear_exp_backward: Operator
softmax: Operator
softmax_backward: Operator
glu: Operator
glu_backward: Operator
linear_glu: Operator
linear_glu_backward: Operator
gated_mlp: Operator
gated_mlp_backward: Operator
cross_entropy: Operator
cross_entropy_backward: Operator
linear_cross_entropy: Operator
linear_cross_entropy_backward: Operator
attention: Operator
attention_backward: Operator
merge_attention: Operator
merge_attention_backward: Operator

version: str
outputs: dict[str, list[str]]  # for each operator's name, the fields that it writes
head_memory: tuple[
    int, int, int
]  # from ops/head.h: the bounds on the CPU and CUDA, and the padding

def describe_device(cuda_ordinal: int | None, /) -> tuple[str, str, int, Path, str]: ...
def exchange_place(array: object, /) -> tuple[int, int, int] | None:
    """DLPack's device type, the ordinal and the current stream; None without a C exchange table."""

def watch_storages(tensor_type: type, sample: object, cdata: int, /) -> None:
    """From now on, every call refuses a PyTorch tensor that reaches beyond its storage."""

def find_torch_threads() -> bool: ...
def dismiss_torch_threads() -> None: ...

# For PyTorch. The first must be called before the others; see torch/_eager.py.
def use_torch(hooks: tuple[object, ...], /) -> None: ...
def find_route(tensors: tuple[object, ...], /) -> int:
    """0 if a call may go straight to its kernel, 1 if only autograd must see it, and else 2."""

def check_storage(operator: str, argument: str, tensor: object, /) -> None:
    """The check of `watch_storages`, for a plain tensor that PyTorch may read before we do."""

def new_dense(like: _Tensor, shape: tuple[int, ...], dtype: object, /) -> _Tensor:
    """like.new_empty(shape, dtype=dtype)"""

def new_like(like: _Tensor, dtype: object, /) -> _Tensor:
    """torch.empty_like(like, dtype=dtype)"""

def shortcut(
    operator: str,
    layout: Literal["elements", "layer", "layer_rows", "attention", "reduction"],
    fields: tuple[str, ...],
    /,
    *,
    result: str = "y",
    promotes: str = ...,
) -> Callable[..., Any]:
    """A function of the values of `fields` that returns a new `result`, or None to decline.

    The result's layout and dtype follow from the first two tensors. So it declines if the input
    that `promotes` has another dtype than the first. See native/shortcut.h for the other reasons.
    """
