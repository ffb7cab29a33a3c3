"""epifuse::gated, and epifuse::glu on the halves of one tensor."""

from typing import Any

import torch
from torch import Tensor

from .. import _execution, _native
from .._arguments import Activation, broadcast_shape, checked_axis, half_extent
from ._eager import RUNTIME, is_compiling, new_dense, new_like
from ._gradients import Backward, matching_layout
from ._operators import Operator, require_tensor


def _output(gate: Tensor, value: Tensor, activation: str | None, dtype: torch.dtype) -> Tensor:
    """In the memory format of an input that is not broadcast, if there is one."""
    if gate.shape == value.shape:
        return new_like(value, dtype)
    shape = broadcast_shape(gate.shape, value.shape)
    for operand in value, gate:
        if operand.shape == shape:
            return new_like(operand, dtype)
    return new_dense(value, shape, dtype)


def _kernel(gate: Tensor, value: Tensor, activation: str | None, dtype: torch.dtype) -> Tensor:
    y = _output(gate, value, activation, dtype)
    _native.glu(_execution.current(), RUNTIME, gate=gate, value=value, y=y, activation=activation)
    return y


_gated = Operator(
    "gated(Tensor gate, Tensor value, str? activation, ScalarType dtype) -> Tensor",
    _kernel,
    _output,
)

_gated_backward = Backward(
    "gated",
    inputs=("dy", "gate", "value"),
    gradients=("dgate", "dvalue"),
    settings={"activation": "str?"},
    function="glu",
)


def _save_gated(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    gate, value, activation, _ = inputs
    ctx.save_for_backward(gate, value)
    ctx.layouts = (matching_layout(gate), matching_layout(value))
    ctx.settings = (activation,)


def _differentiate_gated(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    return (*_gated_backward(dy, (dy, *ctx.saved_tensors), ctx.layouts, ctx.settings), None, None)


_gated.differentiate(_save_gated, _differentiate_gated)


def _packed_output(x: Tensor, axis: int, activation: str | None, dtype: torch.dtype) -> Tensor:
    return new_like(x.narrow(axis, 0, half_extent(x.shape, axis)), dtype)


def _packed_kernel(x: Tensor, axis: int, activation: str | None, dtype: torch.dtype) -> Tensor:
    y = _packed_output(x, axis, activation, dtype)
    value, gate = (x, axis, 0), (x, axis, 1)  # the extension takes these for halves
    _native.glu(_execution.current(), RUNTIME, gate=gate, value=value, y=y, activation=activation)
    return y


def _packed_backward(*execution: Any, x: Tensor, dx: Tensor, axis: int, **fields: Any) -> None:
    value, gate, dvalue, dgate = (x, axis, 0), (x, axis, 1), (dx, axis, 0), (dx, axis, 1)
    _native.glu_backward(*execution, gate=gate, value=value, dgate=dgate, dvalue=dvalue, **fields)


# An operator of its own, because autograd would join the gradients of two views with a copy.
_glu = Operator(
    "glu(Tensor x, int axis, str? activation, ScalarType dtype) -> Tensor",
    _packed_kernel,
    _packed_output,
)

_glu_backward = Backward(
    "glu",
    inputs=("dy", "x"),
    gradients=("dx",),
    settings={"axis": "int", "activation": "str?"},
    adapter=_packed_backward,
)


def _save_glu(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.layouts = (matching_layout(inputs[0]),)
    ctx.settings = inputs[1:3]


def _differentiate_glu(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    (dx,) = _glu_backward(dy, (dy, *ctx.saved_tensors), ctx.layouts, ctx.settings)
    return dx, None, None, None


_glu.differentiate(_save_glu, _differentiate_glu)


_shortcut = _native.shortcut("glu", "elements", ("value", "gate", "activation"), promotes="gate")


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
        direct: Tensor | None = _shortcut(value, gate, activation)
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
    tensors = (gate, value)
    y: Tensor = _gated(tensors, (activation, out_dtype))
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
        direct: Tensor | None = _shortcut((input, dim, 0), (input, dim, 1), activation)
        if direct is not None:
            return direct

    require_tensor("glu", "input", input)
    settings = (checked_axis("glu", dim, input.shape), activation, out_dtype or input.dtype)
    y: Tensor = _glu((input,), settings)
    return y
