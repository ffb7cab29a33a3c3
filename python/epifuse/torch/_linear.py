"""The linear family for PyTorch."""

import math
from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor

from .._arguments import Activation, Combine, epilogue_operands, is_per_column
from .._descriptions.linear import Linear, LinearExp, LinearLogsumexp, LinearSoftmax
from ._eager import is_compiling
from ._gradients import Differentiable
from ._operands import product_operands, require_data
from ._operators import shortcut


def _differentiate_linear(call: Any, dy: Tensor) -> None:
    """An operand that is added last gets dy itself as its gradient, unless it was broadcast."""
    is_added = call.d1_combine == "add" and call.final_activation is None
    passes_d1 = is_added and call.dd1 and call.dd1.shape == dy.shape
    passes_d0 = is_added and call.d0_combine == "add" and call.dd0 and call.dd0.shape == dy.shape
    call.dd0, call.dd1 = None if passes_d0 else call.dd0, None if passes_d1 else call.dd1
    _linear.fill(call, dy)
    call.dd0, call.dd1 = dy if passes_d0 else call.dd0, dy if passes_d1 else call.dd1


def _differentiate_softmax(call: Any, upstream: Tensor) -> None:
    if call.y is not None:
        if call.dy is None:  # a row of all -inf is NaN in y, but its lse's gradient is 0
            require_data("linear_softmax", "y", call.y)
            require_data("linear_softmax", "lse", call.lse)
            call.y = call.y.masked_fill(
                call.lse.isneginf()[..., None], -math.inf if call.log else 0
            )
            call.dy = call.y.new_zeros(()).expand_as(call.y)  # y is read only beside a dy
        # With the lse, the GEMM might be recomputed, and the bias was not saved.
        call.lse = call.lse_remainder = None
    _linear_softmax.fill(call, upstream)


_linear = Differentiable(Linear, differentiate=_differentiate_linear)
_linear_softmax = Differentiable(LinearSoftmax, differentiate=_differentiate_softmax)
_linear_logsumexp = Differentiable(LinearLogsumexp)
_linear_exp = Differentiable(LinearExp)
_linear_shortcut = shortcut(Linear)
_linear_softmax_shortcut = shortcut(LinearSoftmax)
_linear_logsumexp_shortcut = shortcut(LinearLogsumexp)
_linear_exp_shortcut = shortcut(LinearExp)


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
        direct = _linear_shortcut(
            x, weight, bias, residual, None, scale, activation, final_activation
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
    call = Linear(
        x,
        weight,
        bias,
        d0,
        d1,
        scale,
        activation,
        final_activation,
        d0_combine,
        d1_combine,
        out_dtype,
    )
    is_vector = x.dim() == 1 and call.lift_vector()
    y: Tensor = _linear.run(call)[0]
    return y.squeeze(-2) if is_vector else y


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
        direct = _linear_softmax_shortcut(x, weight, bias, scale, log, zero_masked_rows)
        if direct is not None:
            return direct

    x, weight = product_operands("linear_softmax", x, weight)
    statistics = 2 if return_remainder else int(return_lse)
    call = LinearSoftmax(
        x, weight, bias, scale, log, zero_masked_rows, out_dtype or x.dtype, keep_lse=statistics > 0
    )
    is_vector = x.dim() == 1 and call.lift_vector()
    y, *others = _linear_softmax.run(call)
    result: Tensor = y.squeeze(-2) if is_vector else y
    if not statistics:
        return result
    return result, *(each.squeeze(-1) if is_vector else each for each in others[:statistics])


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
        direct = _linear_logsumexp_shortcut(x, weight, bias, scale)
        if direct is not None:
            return direct

    x, weight = product_operands("linear_logsumexp", x, weight)
    call = LinearLogsumexp(x, weight, bias, scale)
    is_vector = x.dim() == 1 and call.lift_vector()
    lse: Tensor
    lse, remainder = _linear_logsumexp.run(call)
    if is_vector:
        lse, remainder = lse.squeeze(-1), remainder.squeeze(-1)
    return (lse, remainder) if return_remainder else lse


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
        direct = _linear_exp_shortcut(x, weight, bias, lse, lse_remainder, scale)
        if direct is not None:
            return direct

    x, weight = product_operands("linear_exp", x, weight)
    per_column = is_per_column(axis, x.shape, weight.shape)
    call = LinearExp(x, weight, bias, lse, lse_remainder, scale, per_column, out_dtype or x.dtype)
    is_vector = x.dim() == 1 and call.lift_vector()
    y: Tensor = _linear_exp.run(call)[0]
    return y.squeeze(-2) if is_vector else y
