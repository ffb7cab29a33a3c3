"""epifuse::linear."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _execution, _native
from .._arguments import Activation, Combine, epilogue_operands, one_row, product_shape
from ._eager import RUNTIME, is_compiling, new_dense, new_like
from ._gradients import Backward, matching_layout, row_major_layout
from ._operators import Operator, Tensors, check_inner_extents, product_operands


def _outputs(
    x: Tensor, weight: Tensor, dtype: torch.dtype, keep_z: bool
) -> tuple[Tensor, Tensor | None]:
    y = new_dense(x, product_shape("linear", x.shape, weight.shape), dtype)
    return y, new_like(y, dtype) if keep_z else None


def _kernel(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    d0: Tensor | None,
    d1: Tensor | None,
    scale: float,
    activation: str | None,
    d0_combine: str,
    d1_combine: str,
    final_activation: str | None,
    dtype: torch.dtype,
    keep_z: bool,
) -> tuple[Tensor, Tensor | None]:
    y, z = _outputs(x, weight, dtype, keep_z)
    _native.linear(
        _execution.current(),
        RUNTIME,
        x=x,
        weight=weight,
        bias=bias,
        d0=d0,
        d1=d1,
        y=y,
        preactivation=z,
        scale=scale,
        activation=activation,
        d0_combine=d0_combine,
        d1_combine=d1_combine,
        final_activation=final_activation,
    )
    return y, z


def _fake(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor | None]:
    outputs = _outputs(x, weight, *rest[-2:])
    check_inner_extents("linear", x, weight)
    return outputs


_forward = Operator(
    "linear(Tensor x, Tensor weight, Tensor? bias, Tensor? d0, Tensor? d1, float scale,"
    " str? activation, str d0_combine, str d1_combine, str? final_activation, ScalarType dtype,"
    " bool keep_z) -> (Tensor, Tensor)",
    _kernel,
    _fake,
)

_backward = Backward(
    "linear",
    inputs=("dy", "x", "weight", "bias", "d0", "d1", "preactivation"),
    gradients=("dx", "dweight", "dbias", "dd0", "dd1"),
    settings={
        "scale": "float",
        "activation": "str?",
        "d0_combine": "str",
        "d1_combine": "str",
        "final_activation": "str?",
    },
)


def _backward_needs_z(
    tensors: Tensors,
    activation: str | None,
    d0_combine: str,
    d1_combine: str,
    final_activation: str | None,
) -> bool:
    *through_z, dd0, dd1 = (tensor is not None and tensor.requires_grad for tensor in tensors)
    return (
        final_activation is not None
        or (activation is not None and any(through_z))
        or (dd0 and d0_combine == "multiply")
        or (dd1 and d1_combine == "multiply")
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor | None]) -> None:
    x, weight, bias, d0, d1, scale, activation, d0_combine, d1_combine, final = inputs[:10]
    z = output[1]
    dx, dbias, dd0, dd1 = map(row_major_layout, (x, bias, d0, d1))
    dweight = matching_layout(weight)
    recompute = z is None and _backward_needs_z(inputs[:5], *inputs[6:10])
    # An added operand matters only if something after it needs the sum.
    keep_d1 = d1_combine == "multiply" or final is not None
    keep_d0 = d0_combine == "multiply" or final is not None or (dd1 and d1_combine == "multiply")
    ctx.save_for_backward(
        x if dweight or recompute else None,
        weight if dx or recompute else None,
        bias if recompute else None,
        d0 if keep_d0 else None,
        d1 if keep_d1 else None,
        z,
    )
    ctx.layouts = (dx, dweight, dbias, dd0, dd1)
    ctx.settings = (scale, activation, d0_combine, d1_combine, final)
    # Which operands get the upstream gradient as it is, if they were not broadcast.
    ctx.added_last = () if keep_d1 else (4,) if keep_d0 else (3, 4)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dy: Tensor | None, dz: Tensor | None) -> tuple[Tensor | None, ...]:
    if dz is not None:
        raise NotImplementedError("epifuse::linear keeps z for its own backward pass only")
    if dy is None:
        return (None,) * 12
    layouts = list(ctx.layouts)
    shared = [i for i in ctx.added_last if layouts[i] and layouts[i].shape == dy.shape]
    for i in shared:
        layouts[i] = None
    gradients = _backward(dy, (dy, *ctx.saved_tensors), layouts, ctx.settings)
    for i in shared:
        gradients[i] = dy
    return (*gradients, *(None,) * 7)


_forward.differentiate(_save, _differentiate)


_shortcut = _native.shortcut(
    "linear",
    "layer",
    ("x", "weight", "bias", "d0", "scale", "activation", "final_activation"),
    promotes="d0",
)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Activation | None = None,
    residual: Tensor | None = None,
    scale: float = 1.0,
    then: Sequence[tuple[Combine, Tensor]] = (),
    final_activation: Activation | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns activation(z) + residual, where z = scale * x @ weight.mT + bias.

    Args:
        x: [..., M, K], or [K].
        weight: [..., N, K]. Its leading axes and those of x broadcast against each other.
        bias: Broadcasts to the result, [..., M, N]; so do `residual` and the operands of `then`.
        activation: Applied to z.
        residual: Added after the activation and `then`.
        scale: Multiplies the product, not the bias.
        then: Pairs such as ("multiply", gate) or ("add", skip), applied in order after the
            activation. With `residual` there may be two operands in all.
        final_activation: Applied last.
        out_dtype: Default: that of x, promoted with those two operands'. So an f32 residual
            stream stays f32 under autocast.
    """
    if not (is_compiling() or then or out_dtype):
        direct: Tensor | None = _shortcut(
            x, weight, bias, residual, scale, activation, final_activation
        )
        if direct is not None:
            return direct

    x, weight = product_operands("linear", x, weight)
    d0_combine, d0, d1_combine, d1 = epilogue_operands(then, residual)
    if out_dtype is None:
        out_dtype = x.dtype
        for operand in d0, d1:
            if operand is not None and operand.dim() > 0:
                out_dtype = torch.promote_types(out_dtype, operand.dtype)
    vector = x.dim() == 1
    if vector:
        x, bias, d0, d1 = map(one_row, (x, bias, d0, d1))

    tensors = (x, weight, bias, d0, d1)
    formula = (activation, d0_combine, d1_combine, final_activation)
    call, recorded = _forward.route(tensors)
    keep_z = recorded and _backward_needs_z(tensors, *formula)
    y: Tensor = call(*tensors, scale, *formula, out_dtype, keep_z)[0]
    return y.squeeze(-2) if vector else y
