"""The linear family for arrays."""

from collections.abc import Sequence
from typing import Any

from ._arguments import Activation, Combine, epilogue_operands, is_per_column
from ._arrays import Array, run, shape_of
from ._descriptions.linear import Linear, LinearExp, LinearLogsumexp, LinearSoftmax
from ._streams import Stream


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
    d0_combine, d0, d1_combine, d1 = epilogue_operands(then, residual)
    call = Linear(
        x, weight, bias, d0, d1, scale, activation, final_activation, d0_combine, d1_combine
    )
    return run(call, stream, y=out, product=product_out, preactivation=preactivation_out)[0]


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
    call = LinearSoftmax(x, weight, bias, scale, log, zero_masked_rows, keep_lse=return_lse)
    y, lse, _ = run(call, stream, y=out, lse=lse_out, lse_remainder=remainder_out)
    return (y, lse) if return_lse else y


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
    call = LinearLogsumexp(x, weight, bias, scale)
    return run(call, stream, lse=out, lse_remainder=remainder_out)[0]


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
    shapes = shape_of("linear_exp", "x", x), shape_of("linear_exp", "weight", weight)
    call = LinearExp(x, weight, bias, lse, lse_remainder, scale, is_per_column(axis, *shapes))
    return run(call, stream, bad_data_out, y=out)[0]
