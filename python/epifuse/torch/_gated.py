"""Gates and gated layers for PyTorch."""

from typing import Any

import torch
from torch import Tensor

from .. import _execution, _native
from .._arguments import Activation, checked_axis
from .._descriptions.gated import Gated, GatedMlp, Glu, LinearGated
from . import _results
from ._eager import RUNTIME, is_compiling
from ._gradients import Differentiable
from ._operands import product_operands, require_tensor
from ._operators import shortcut

# The extension takes (tensor, axis, 0 or 1) for that half, which spares PyTorch's views.


def _glu_kernel(call: Any) -> None:
    call.allocate(_results)
    call.value, call.gate = (call.x, call.axis, 0), (call.x, call.axis, 1)
    _native.operators["glu"](_execution.current(), RUNTIME, vars(call))


def _glu_backward_kernel(call: Any) -> None:
    call.value, call.gate = (call.x, call.axis, 0), (call.x, call.axis, 1)
    call.dvalue, call.dgate = (call.dx, call.axis, 0), (call.dx, call.axis, 1)
    _native.operators["glu_backward"](_execution.current(), RUNTIME, vars(call))


_gated = Differentiable(Gated)
_glu = Differentiable(
    Glu,
    _glu_kernel,
    backward_kernel=_glu_backward_kernel,
    backward_fields={"x": "input", "dy": "input", "dx": "output"},
)
_linear_gated = Differentiable(LinearGated)
_gated_mlp = Differentiable(GatedMlp)
_gated_shortcut = shortcut(Gated)
_linear_gated_shortcut = shortcut(LinearGated)
_gated_mlp_shortcut = shortcut(GatedMlp)


def gated(
    gate: Tensor,
    value: Tensor,
    activation: Activation | None = "silu",
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns activation(gate) * value. For the halves of one tensor, `glu` is faster backward.

    Args:
        gate: Broadcasts against `value`. Each has its own floating dtype.
        value: Any view.
        activation: None multiplies the two as they are.
        out_dtype: Default: that of gate * value.
    """
    if not (is_compiling() or out_dtype):
        direct = _gated_shortcut(gate, value, activation)
        if direct is not None:
            return direct

    require_tensor("gated", "gate", gate)
    require_tensor("gated", "value", value)
    if out_dtype is None:
        out_dtype = value.dtype
        if gate.dtype != out_dtype and bool(gate.dim()) == bool(value.dim()):
            out_dtype = torch.promote_types(gate.dtype, out_dtype)
        elif gate.dim():
            out_dtype = gate.dtype
    y: Tensor = _gated.run(Gated(gate, value, activation, out_dtype))[0]
    return y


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
    if not (is_compiling() or out_dtype):
        direct = _gated_shortcut((input, dim, 1), (input, dim, 0), activation)
        if direct is not None:
            return direct

    require_tensor("glu", "input", input)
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

    Args:
        x: [..., K].
        gate_weight: [N, K]. It and `value_weight` may be the halves of one tensor.
        value_weight: [N, K].
        gate_bias: [N].
        value_bias: [N].
        activation: Applied to the gate.
        recompute: Save only the inputs, and repeat the two products in the backward pass.
        out_dtype: Default: that of x.
    """
    if not (is_compiling() or out_dtype):
        direct = _linear_gated_shortcut(
            x, gate_weight, value_weight, gate_bias, value_bias, activation
        )
        if direct is not None:
            return direct

    x, gate_weight, value_weight = product_operands("linear_gated", x, gate_weight, value_weight)
    dtype = out_dtype or x.dtype
    call = LinearGated(
        x, gate_weight, value_weight, gate_bias, value_bias, activation, dtype, recompute
    )
    is_vector = x.dim() == 1 and call.lift_vector()
    y: Tensor = _linear_gated.run(call)[0]
    return y.squeeze(0) if is_vector else y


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
    if not (is_compiling() or out_dtype):
        direct = _gated_mlp_shortcut(
            x, gate_weight, value_weight, gate_bias, value_bias, activation, down_weight, down_bias
        )
        if direct is not None:
            return direct

    x, gate_weight, value_weight, down_weight = product_operands(
        "gated_mlp", x, gate_weight, value_weight, down_weight
    )
    gating = (gate_weight, value_weight, gate_bias, value_bias, activation)
    call = GatedMlp(x, *gating, down_weight, down_bias, out_dtype or x.dtype, recompute)
    is_vector = x.dim() == 1 and call.lift_vector()
    y: Tensor = _gated_mlp.run(call)[0]
    return y.squeeze(0) if is_vector else y
