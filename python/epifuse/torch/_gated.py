"""Gates and gated layers for PyTorch."""

from typing import Any

import torch
from torch import Tensor

from .. import _execution
from .._arguments import Activation, checked_axis
from .._ops.gated import Gated, GatedMlp, Glu, LinearGated
from .._structs import ENTRIES
from . import _results
from ._eager import is_compiling
from ._gradients import Differentiable
from ._operands import require_type

# The extension takes (tensor, axis, 0 or 1) for that half, which spares PyTorch's views.


def _glu_kernel(call: Any) -> None:
    call.allocate(_results)
    call.value, call.gate = (call.x, call.axis, 0), (call.x, call.axis, 1)
    ENTRIES["glu"].call(_execution.current(), vars(call))


def _glu_backward_kernel(call: Any) -> None:
    call.value, call.gate = (call.x, call.axis, 0), (call.x, call.axis, 1)
    call.dvalue, call.dgate = (call.dx, call.axis, 0), (call.dx, call.axis, 1)
    ENTRIES["glu_backward"].call(_execution.current(), vars(call))


_gated = Differentiable(Gated)
_glu = Differentiable(
    Glu,
    _glu_kernel,
    backward_kernel=_glu_backward_kernel,
    backward_fields=("x", "dy", "dx"),
)
_linear_gated = Differentiable(LinearGated)
_gated_mlp = Differentiable(GatedMlp)


def gated(
    gate: Tensor,
    value: Tensor,
    activation: Activation | None = "silu",
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns activation(gate) * value. For the halves of one tensor, `glu` is faster backward.

    The arguments are those of `epifuse.gated`, and `out_dtype` is by default that of gate * value.
    """
    arguments = (gate, value, activation, out_dtype)
    y = None if is_compiling() else _gated.shortcut(arguments)
    return _gated.apply(arguments) if y is None else y


def glu(
    input: Tensor,
    dim: int = -1,
    *,
    activation: Activation | None = "sigmoid",
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """A drop-in for torch.nn.functional.glu: the first half along `dim`, gated by the second.

    With activation="silu" it is SwiGLU. The result has the input's memory format and, unless
    `out_dtype` is given, its dtype.
    """
    if not is_compiling():
        direct = _gated.shortcut(((input, dim, 1), (input, dim, 0), activation, out_dtype))
        if direct is not None:
            return direct
    require_type("glu", "input", input)
    axis = checked_axis("glu", dim, input.shape)
    y: Tensor = _glu.run(Glu(input, axis, activation, out_dtype or input.dtype))[0]
    return y


def linear_gated(
    x: Tensor,
    gate_weight: Tensor,
    value_weight: Tensor,
    gate_bias: Tensor | None = None,
    value_bias: Tensor | None = None,
    *,
    activation: Activation | None = "silu",
    recompute: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns activation(x @ gate_weight.T + gate_bias) * (x @ value_weight.T + value_bias).

    The arguments are those of `epifuse.linear_gated`, and `out_dtype` is by default that of x. With
    `recompute` only the inputs are saved, and the backward pass repeats the two products.
    """
    arguments = (x, gate_weight, value_weight, gate_bias, value_bias, activation, out_dtype)
    y = None if is_compiling() else _linear_gated.shortcut(arguments)
    return _linear_gated.apply((*arguments, recompute)) if y is None else y


def gated_mlp(
    x: Tensor,
    gate_weight: Tensor,
    value_weight: Tensor,
    down_weight: Tensor,
    *,
    activation: Activation | None = "silu",
    gate_bias: Tensor | None = None,
    value_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    recompute: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns linear_gated(...) @ down_weight.T + down_bias, with down_weight [P, N].

    Beside its inputs it saves only the two pre-activations, and with `recompute` not even those.
    """
    arguments: Any = (x, down_weight, down_bias)
    arguments += (gate_weight, value_weight, gate_bias, value_bias, activation, out_dtype)
    y = None if is_compiling() else _gated_mlp.shortcut(arguments)
    return _gated_mlp.apply((*arguments, recompute)) if y is None else y
