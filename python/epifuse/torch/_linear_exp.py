"""epifuse::linear_exp."""

from typing import Any

import torch
from torch import Tensor

from .. import _execution, _native
from .._arguments import is_per_column, one_entry, one_row, product_shape
from ._eager import RUNTIME, is_compiling, new_dense
from ._gradients import Backward, matching_layout, row_major_layout
from ._operators import Operator, check_inner_extents, product_operands


def _output(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    return new_dense(x, product_shape("linear_exp", x.shape, weight.shape), dtype)


def _kernel(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lse: Tensor,
    lse_remainder: Tensor | None,
    scale: float,
    lse_per_column: bool,
    dtype: torch.dtype,
) -> Tensor:
    y = _output(x, weight, dtype)
    _native.linear_exp(
        _execution.current(),
        RUNTIME,
        x=x,
        weight=weight,
        bias=bias,
        lse=lse,
        lse_remainder=lse_remainder,
        y=y,
        scale=scale,
        lse_per_column=lse_per_column,
    )
    return y


def _fake(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    y = _output(x, weight, rest[-1])
    check_inner_extents("linear_exp", x, weight)
    return y


_forward = Operator(
    "linear_exp(Tensor x, Tensor weight, Tensor? bias, Tensor lse, Tensor? lse_remainder,"
    " float scale, bool lse_per_column, ScalarType dtype) -> Tensor",
    _kernel,
    _fake,
)

_backward = Backward(
    "linear_exp",
    inputs=("dy", "x", "weight", "y"),
    gradients=("dx", "dweight", "dbias", "dgiven_lse"),
    settings={"scale": "float", "lse_per_column": "bool"},
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, bias, lse, _, scale, lse_per_column, _ = inputs
    dx, dbias, dlse = map(row_major_layout, (x, bias, lse))
    dweight = matching_layout(weight)
    ctx.save_for_backward(x if dweight else None, weight if dx else None, output)
    ctx.layouts = (dx, dweight, dbias, dlse)
    ctx.settings = (scale, lse_per_column)


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    return (*_backward(dy, (dy, *ctx.saved_tensors), ctx.layouts, ctx.settings), *(None,) * 4)


_forward.differentiate(_save, _differentiate)


_shortcut = _native.shortcut(
    "linear_exp", "layer", ("x", "weight", "lse", "bias", "scale", "lse_remainder")
)


def linear_exp(
    x: Tensor,
    weight: Tensor,
    lse: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float = 1.0,
    axis: int = -1,
    lse_remainder: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns exp(scale * x @ weight.mT + bias - lse), and 0 where the lse is infinite.

    Args:
        x: [..., M, K], or [K].
        weight: [..., N, K]. Its leading axes and those of x broadcast against each other.
        lse: In f32 (f64 for f64). Broadcasts to the result's shape without `axis`.
        bias: Broadcasts to the result, [..., M, N].
        scale: Multiplies the product, not the bias.
        axis: The one the lse was taken over: -1 for an lse per row, -2 for one per column.
        lse_remainder: What rounding took from the lse, as `linear_logsumexp` gives it. An lse
            with a size of 4,096 or more needs it. It gets no gradient.
        out_dtype: Default: that of x.
    """
    if not (is_compiling() or axis != -1 or out_dtype):
        direct: Tensor | None = _shortcut(x, weight, lse, bias, scale, lse_remainder)
        if direct is not None:
            return direct

    x, weight = product_operands("linear_exp", x, weight)
    per_column = is_per_column(axis, x.shape, weight.shape)
    vector = x.dim() == 1
    if vector:
        x, bias = one_row(x), one_row(bias)
        lse, lse_remainder = one_entry(lse), one_entry(lse_remainder)
    tensors = (x, weight, bias, lse, lse_remainder)
    settings = (scale, per_column, out_dtype or x.dtype)
    y: Tensor = _forward(tensors, settings)
    return y.squeeze(-2) if vector else y
