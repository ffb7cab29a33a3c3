"""The linear family for arrays."""

from collections.abc import Sequence
from typing import Any

from . import _native
from ._arguments import (
    Activation,
    Combine,
    epilogue_operands,
    is_per_column,
    one_entry,
    one_row,
    product_shape,
)
from ._arrays import Array, new_lse, new_result, run, shape_of
from ._streams import Stream


def _result_shape(name: str, x: Array, weight: Array) -> tuple[int, ...]:
    return product_shape(name, shape_of(name, "x", x), shape_of(name, "weight", weight))


def _run(
    operator: "_native.Operator", stream: Stream | None, x: Array, weight: Array, **fields: Any
) -> None:
    if len(x.shape) == 1:
        x = one_row(x)
        for name in fields.keys() & {"bias", "d0", "d1", "y", "product", "preactivation"}:
            fields[name] = one_row(fields[name])
        for name in fields.keys() & {"lse", "lse_remainder"}:
            fields[name] = one_entry(fields[name])
    run(operator, stream, x=x, weight=weight, **fields)


def linear(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: Activation | None = None,
    residual: Array | None = None,
    scale: float = 1.0,
    then: Sequence[tuple[Combine, Array]] = (),
    final_activation: Activation | None = None,
    out: Array | None = None,
    product_out: Array | None = None,
    preactivation_out: Array | None = None,
    stream: Stream | None = None,
) -> Any:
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
        out: Receives the result, in any floating dtype. It may be one of those two operands.
            Default: a new array of x's dtype, promoted with theirs.
        product_out: Receives z before the bias.
        preactivation_out: Receives z.
    """
    shape = _result_shape("linear", x, weight)
    d0_combine, d0, d1_combine, d1 = epilogue_operands(then, residual)
    operands = [each for each in (d0, d1) if each is not None]
    y = new_result("linear", x, shape, *operands) if out is None else out
    _run(
        _native.linear,
        stream,
        x,
        weight,
        bias=bias,
        d0=d0,
        d1=d1,
        y=y,
        product=product_out,
        preactivation=preactivation_out,
        scale=scale,
        activation=activation,
        d0_combine=d0_combine,
        d1_combine=d1_combine,
        final_activation=final_activation,
    )
    return y


def linear_softmax(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    scale: float = 1.0,
    log: bool = False,
    return_lse: bool = False,
    zero_masked_rows: bool = False,
    out: Array | None = None,
    lse_out: Array | None = None,
    remainder_out: Array | None = None,
    stream: Stream | None = None,
) -> Any:
    """Returns the softmax of scale * x @ weight.mT + bias along its last axis.

    Args:
        x: [..., M, K], or [K].
        weight: [..., N, K].
        bias: Broadcasts to the result, [..., M, N].
        scale: Multiplies the product, not the bias.
        log: Give the log-softmax.
        return_lse: Return (result, lse), the log-sum-exp being [..., M] in f32 (f64 for f64).
        zero_masked_rows: A row of all -inf gets probabilities of 0 instead of NaN.
        out: Receives the result. Default: a new array of x's dtype.
        lse_out: Receives the lse.
        remainder_out: Receives what rounding took from the lse; see `linear_exp`.
    """
    shape = _result_shape("linear_softmax", x, weight)
    y = new_result("linear_softmax", x, shape) if out is None else out
    if return_lse and lse_out is None:
        lse_out = new_lse("linear_softmax", "lse_out", x, shape[:-1])
    _run(
        _native.linear_softmax,
        stream,
        x,
        weight,
        bias=bias,
        y=y,
        lse=lse_out,
        lse_remainder=remainder_out,
        scale=scale,
        log=log,
        zero_masked_rows=zero_masked_rows,
    )
    return (y, lse_out) if return_lse else y


def linear_logsumexp(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    scale: float = 1.0,
    out: Array | None = None,
    remainder_out: Array | None = None,
    stream: Stream | None = None,
) -> Any:
    """Returns the lse of `linear_softmax` alone, without storing any logit."""
    shape = _result_shape("linear_logsumexp", x, weight)
    lse = new_lse("linear_logsumexp", "out", x, shape[:-1]) if out is None else out
    _run(
        _native.linear_softmax,
        stream,
        x,
        weight,
        bias=bias,
        lse=lse,
        lse_remainder=remainder_out,
        scale=scale,
    )
    return lse


def linear_exp(
    x: Array,
    weight: Array,
    lse: Array,
    bias: Array | None = None,
    *,
    scale: float = 1.0,
    axis: int = -1,
    lse_remainder: Array | None = None,
    out: Array | None = None,
    bad_data_out: Array | None = None,
    stream: Stream | None = None,
) -> Any:
    """Returns exp(scale * x @ weight.mT + bias - lse), and 0 where the lse is infinite.

    Args:
        x: [..., M, K], or [K].
        weight: [..., N, K].
        lse: In f32 (f64 for f64). Broadcasts to the result's shape without `axis`.
        bias: Broadcasts to the result, [..., M, N].
        scale: Multiplies the product, not the bias.
        axis: The one the lse was taken over: -1 for an lse per row, -2 for one per column.
        lse_remainder: What rounding took from the lse. An lse with a size of 4,096 or more
            needs it.
        out: Receives the result. Default: a new array of x's dtype.
    """
    shape = _result_shape("linear_exp", x, weight)
    per_column = is_per_column(axis, x.shape, weight.shape)
    y = new_result("linear_exp", x, shape) if out is None else out
    _run(
        _native.linear_exp,
        stream,
        x,
        weight,
        bias=bias,
        lse=lse,
        lse_remainder=lse_remainder,
        y=y,
        scale=scale,
        lse_per_column=per_column,
        bad_data_out=bad_data_out,
    )
    return y
