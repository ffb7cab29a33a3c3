from typing import Any, Protocol

from ._execution import Options, Path, Runtime

class Operator(Protocol):
    """The keywords are the fields of its C argument struct; None leaves one at its default.

    Fields may also come first, as a tuple of names and then their values.
    """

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

def describe_device(cuda_ordinal: int | None, /) -> tuple[str, str, int, Path, str]: ...
def find_torch_threads() -> bool: ...
