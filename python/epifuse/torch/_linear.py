"""The linear family for PyTorch."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._arguments import Activation, Combine
from .._ops.linear import (
    Linear,
    LinearExp,
    LinearLogsumexp,
    LinearSoftmax,
    LoraLinear,
    epilogue,
    is_per_column,
)
from ._eager import is_compiling
from ._gradients import Differentiable
from ._operands import random_state, require_data, require_type
from ._results import Results


def _differentiate_linear(call: Any, dy: Tensor) -> None:
    """An operand that is added last gets dy itself as its gradient, unless it was broadcast."""
    is_added = call.d1_combine == "add" and call.final_activation is None
    passes_d1 = is_added and call.dd1 and call.dd1.shape == dy.shape
    passes_d0 = is_added and call.d0_combine == "add" and call.dd0 and call.dd0.shape == dy.shape
    call.dd0, call.dd1 = None if passes_d0 else call.dd0, None if passes_d1 else call.dd1
    (_lora_linear if hasattr(call, "lora_a") else _linear).fill(call, dy)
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
_lora_linear = Differentiable(LoraLinear, differentiate=_differentiate_linear)
_linear_softmax = Differentiable(LinearSoftmax, differentiate=_differentiate_softmax)
_linear_logsumexp = Differentiable(LinearLogsumexp)
_linear_exp = Differentiable(LinearExp)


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
    lora_a: Tensor | None = None,
    lora_b: Tensor | None = None,
    lora_scale: float = 1.0,
    lora_dropout: float = 0.0,
    dropout_state: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns activation(z) + residual, where z = scale * x @ weight.mT + bias.

    The arguments are those of `epifuse.linear`. `out_dtype` is by default that of x, promoted with
    those of `residual` and the operands of `then`. So an f32 residual stream stays f32 under
    autocast.
    """
    arguments: Any = (x, weight, bias, scale, activation, final_activation, out_dtype, residual)
    if lora_a is not None or lora_b is not None:
        require_type("linear", "x", x)
        if lora_dropout and dropout_state is None:
            dropout_state = random_state(x)
        adapter = (lora_a, lora_b, lora_scale, lora_dropout, dropout_state)
        return _lora_linear.apply((*arguments[:-1], *epilogue(then, residual), False, *adapter))
    if then:
        arguments = (*arguments[:-1], *epilogue(then, residual))
    y = None if is_compiling() else _linear.shortcut(arguments)
    return _linear.apply(arguments) if y is None else y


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
) -> Results:
    """Returns the softmax of scale * x @ weight.mT + bias along its last axis.

    The arguments are those of `epifuse.linear_softmax`, and `out_dtype` is by default that of x.
    Gradients flow through the lse too. With `return_remainder` the result is (result, lse, what
    rounding took from the lse); see `linear_exp`.
    """
    arguments = (x, weight, bias, scale, log, zero_masked_rows, out_dtype)
    declines = is_compiling() or return_lse or return_remainder
    y = None if declines else _linear_softmax.shortcut(arguments)
    return _linear_softmax.apply(arguments, return_lse, return_remainder) if y is None else y


def linear_logsumexp(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float = 1.0,
    return_remainder: bool = False,
) -> Results:
    """Returns the lse of `linear_softmax` alone, without storing any logit.

    With `return_remainder` the result is (lse, what rounding took from it); see `linear_exp`.
    """
    arguments = (x, weight, bias, scale)
    y = None if is_compiling() or return_remainder else _linear_logsumexp.shortcut(arguments)
    return _linear_logsumexp.apply(arguments, remainder=return_remainder) if y is None else y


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

    The arguments are those of `epifuse.linear_exp`, and `out_dtype` is by default that of x. The
    lse gets a gradient, and its remainder none.
    """
    per_column = axis != -1 and is_per_column(axis, x.shape, weight.shape)
    arguments = (x, weight, bias, lse, lse_remainder, scale, per_column, out_dtype)
    y = None if is_compiling() else _linear_exp.shortcut(arguments)
    return _linear_exp.apply(arguments) if y is None else y
