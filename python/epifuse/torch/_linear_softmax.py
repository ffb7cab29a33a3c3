"""epifuse::linear_softmax and epifuse::linear_logsumexp."""

import math
from typing import Any, Literal, overload

import torch
from torch import Tensor

from .. import _execution, _native
from .._arguments import one_row, product_shape
from ._eager import RUNTIME, is_compiling, new_dense, new_like
from ._gradients import Backward, matching_layout, row_major_layout
from ._operators import (
    Operator,
    check_inner_extents,
    product_operands,
    require_data,
    statistics_dtype,
)


def _new_statistics(x: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The lse of a product of this shape, and its remainder."""
    lse = new_dense(x, shape[:-1], statistics_dtype(x.dtype))
    return lse, new_like(lse, lse.dtype)


def _softmax_outputs(
    x: Tensor, weight: Tensor, dtype: torch.dtype, keep_lse: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    shape = product_shape("linear_softmax", x.shape, weight.shape)
    lse, remainder = _new_statistics(x, shape) if keep_lse else (None, None)
    return new_dense(x, shape, dtype), lse, remainder


def _softmax_kernel(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: float,
    log: bool,
    zero_masked_rows: bool,
    dtype: torch.dtype,
    keep_lse: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    y, lse, remainder = _softmax_outputs(x, weight, dtype, keep_lse)
    _native.linear_softmax(
        _execution.current(),
        RUNTIME,
        x=x,
        weight=weight,
        bias=bias,
        y=y,
        lse=lse,
        lse_remainder=remainder,
        scale=scale,
        log=log,
        zero_masked_rows=zero_masked_rows,
    )
    return y, lse, remainder


def _softmax_fake(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    outputs = _softmax_outputs(x, weight, *rest[-2:])
    check_inner_extents("linear_softmax", x, weight)
    return outputs


def _logsumexp_kernel(
    x: Tensor, weight: Tensor, bias: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    lse, remainder = _new_statistics(x, product_shape("linear_logsumexp", x.shape, weight.shape))
    _native.linear_softmax(
        _execution.current(),
        RUNTIME,
        x=x,
        weight=weight,
        bias=bias,
        lse=lse,
        lse_remainder=remainder,
        scale=scale,
    )
    return lse, remainder


def _logsumexp_fake(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    outputs = _new_statistics(x, product_shape("linear_logsumexp", x.shape, weight.shape))
    check_inner_extents("linear_logsumexp", x, weight)
    return outputs


_softmax = Operator(
    "linear_softmax(Tensor x, Tensor weight, Tensor? bias, float scale, bool log,"
    " bool zero_masked_rows, ScalarType dtype, bool keep_lse) -> (Tensor, Tensor, Tensor)",
    _softmax_kernel,
    _softmax_fake,
)

_logsumexp = Operator(
    "linear_logsumexp(Tensor x, Tensor weight, Tensor? bias, float scale) -> (Tensor, Tensor)",
    _logsumexp_kernel,
    _logsumexp_fake,
)

_backward = Backward(
    "linear_softmax",
    inputs=("x", "weight", "bias", "y", "lse", "lse_remainder", "dy", "dlse"),
    gradients=("dx", "dweight", "dbias"),
    settings={"scale": "float", "log": "bool"},
)


def _save(
    ctx: Any,
    inputs: tuple[Any, ...],
    y: Tensor | None,
    lse: Tensor | None,
    remainder: Tensor | None,
    log: bool,
) -> None:
    """Without y, the backward pass rebuilds the probabilities from the product."""
    x, weight, bias, scale = inputs[:4]
    dx, dweight, dbias = row_major_layout(x), matching_layout(weight), row_major_layout(bias)
    ctx.save_for_backward(
        x if dweight or y is None else None,
        weight if dx or y is None else None,
        bias if y is None else None,
        y,
        lse,
        remainder,
    )
    ctx.layouts = (dx, dweight, dbias)
    ctx.settings = (scale, log)
    if remainder is not None:
        ctx.mark_non_differentiable(remainder)
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, dy: Tensor | None, dlse: Tensor | None) -> list[Tensor | None]:
    upstream = dlse if dy is None else dy
    if upstream is None:
        return [None] * 3
    x, weight, bias, y, lse, remainder = ctx.saved_tensors
    scale, log = ctx.settings
    if y is None and lse is None:  # the forward call did not expect a backward one
        lse, remainder = _logsumexp((x, weight, bias), (scale,))
    if y is not None and dy is None:  # a row of all -inf is NaN in y, but its lse's gradient is 0
        require_data("linear_softmax", "y", y)
        require_data("linear_softmax", "lse", lse)
        y = y.masked_fill(lse.isneginf()[..., None], -math.inf if log else 0)
    if y is not None:  # with the lse, the product might be recomputed, and the bias was not saved
        lse = remainder = None
    inputs = (x, weight, bias, y, lse, remainder, dy, dlse)
    return _backward(upstream, inputs, ctx.layouts, ctx.settings)


def _save_softmax(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    y, lse, remainder = output
    log = inputs[4]
    too_coarse = y.itemsize == 2 and log
    _save(ctx, inputs, None if too_coarse else y, lse, remainder, log)


_softmax.differentiate(
    _save_softmax,
    lambda ctx, dy, dlse, _: (*_gradients(ctx, dy, dlse), *(None,) * 5),
)
_logsumexp.differentiate(
    lambda ctx, inputs, output: _save(ctx, inputs, None, output[0], output[1], log=False),
    lambda ctx, dlse, _: (*_gradients(ctx, None, dlse), None),
)


_LAYER = ("x", "weight", "bias", "scale")
_softmax_shortcut = _native.shortcut(
    "linear_softmax", "layer", (*_LAYER, "log", "zero_masked_rows")
)
_logsumexp_shortcut = _native.shortcut("linear_softmax", "layer_rows", _LAYER, result="lse")


@overload
def linear_softmax(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = ...,
    *,
    scale: float = ...,
    log: bool = ...,
    return_lse: Literal[False] = ...,
    return_remainder: Literal[False] = ...,
    zero_masked_rows: bool = ...,
    out_dtype: torch.dtype | None = ...,
) -> Tensor: ...
@overload
def linear_softmax(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = ...,
    *,
    scale: float = ...,
    log: bool = ...,
    return_lse: Literal[True],
    return_remainder: Literal[False] = ...,
    zero_masked_rows: bool = ...,
    out_dtype: torch.dtype | None = ...,
) -> tuple[Tensor, Tensor]: ...
@overload
def linear_softmax(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = ...,
    *,
    scale: float = ...,
    log: bool = ...,
    return_lse: bool = ...,
    return_remainder: Literal[True],
    zero_masked_rows: bool = ...,
    out_dtype: torch.dtype | None = ...,
) -> tuple[Tensor, Tensor, Tensor]: ...
def linear_softmax(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float = 1.0,
    log: bool = False,
    return_lse: bool = False,
    return_remainder: bool = False,
    zero_masked_rows: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """Returns the softmax of scale * x @ weight.mT + bias along its last axis.

    Args:
        x: [..., M, K], or [K].
        weight: [..., N, K]. Its leading axes and those of x broadcast against each other.
        bias: Broadcasts to the result, [..., M, N].
        scale: Multiplies the product, not the bias.
        log: Give the log-softmax.
        return_lse: Return (result, lse). The log-sum-exp is [..., M] in f32 (f64 for f64), and
            gradients flow through it.
        return_remainder: Return (result, lse, what rounding took from the lse); see `linear_exp`.
        zero_masked_rows: A row of all -inf gets probabilities of 0 instead of NaN.
        out_dtype: Default: that of x.
    """
    if not (is_compiling() or return_lse or return_remainder or out_dtype):
        direct: Tensor | None = _softmax_shortcut(x, weight, bias, scale, log, zero_masked_rows)
        if direct is not None:
            return direct

    x, weight = product_operands("linear_softmax", x, weight)
    vector = x.dim() == 1
    if vector:
        x, bias = one_row(x), one_row(bias)
    tensors = (x, weight, bias)
    call, recorded = _softmax.route(tensors)
    statistics = 2 if return_remainder else int(return_lse)
    settings = (scale, log, zero_masked_rows, out_dtype or x.dtype, statistics > 0 or recorded)
    y, *others = call(*tensors, *settings)
    result: Tensor = y.squeeze(-2) if vector else y
    if not statistics:
        return result
    return result, *(each.squeeze(-1) if vector else each for each in others[:statistics])


@overload
def linear_logsumexp(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = ...,
    *,
    scale: float = ...,
    return_remainder: Literal[False] = ...,
) -> Tensor: ...
@overload
def linear_logsumexp(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = ...,
    *,
    scale: float = ...,
    return_remainder: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def linear_logsumexp(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float = 1.0,
    return_remainder: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Returns the lse of `linear_softmax` alone, without storing any logit.

    With `return_remainder` the result is (lse, what rounding took from it); see `linear_exp`.
    """
    if not (is_compiling() or return_remainder):
        direct: Tensor | None = _logsumexp_shortcut(x, weight, bias, scale)
        if direct is not None:
            return direct

    x, weight = product_operands("linear_logsumexp", x, weight)
    vector = x.dim() == 1
    if vector:
        x, bias = one_row(x), one_row(bias)
    tensors = (x, weight, bias)
    lse: Tensor
    lse, remainder = _logsumexp(tensors, (scale,))
    if vector:
        lse, remainder = lse.squeeze(-1), remainder.squeeze(-1)
    return (lse, remainder) if return_remainder else lse
