"""Softmax and its relatives for arrays, along the last axis."""

from typing import Any

from . import _native
from ._arrays import Array, new_lse, new_result, run, shape_of


def _checked_shape(name: str, x: Array, axis: int) -> tuple[int, ...]:
    shape = shape_of(name, "x", x)
    if not shape or axis not in (-1, len(shape) - 1):
        raise ValueError(f"{name}: axis must be the last one of x {list(shape)}, not {axis}")
    return shape


def softmax(
    x: Array, axis: int = -1, *, zero_masked_rows: bool = False, out: Array | None = None
) -> Any:
    """Returns exp(x) / sum(exp(x)).

    Args:
        x: [..., N].
        axis: Must be the last.
        zero_masked_rows: A row of all -inf gets 0 instead of NaN.
        out: Receives the result, in any floating dtype; may be x. Default: a new array like x.
    """
    shape = _checked_shape("softmax", x, axis)
    y = new_result("softmax", x, shape) if out is None else out
    run(_native.softmax, x=x, y=y, zero_masked_rows=zero_masked_rows)
    return y


def log_softmax(
    x: Array, axis: int = -1, *, zero_masked_rows: bool = False, out: Array | None = None
) -> Any:
    """Returns x - log(sum(exp(x))). The arguments are those of `softmax`."""
    shape = _checked_shape("log_softmax", x, axis)
    y = new_result("log_softmax", x, shape) if out is None else out
    run(_native.softmax, x=x, y=y, log=True, zero_masked_rows=zero_masked_rows)
    return y


def logsumexp(x: Array, axis: int = -1, *, out: Array | None = None) -> Any:
    """Returns log(sum(exp(x))) of x [..., N] as [...], in f32 (f64 for f64)."""
    shape = _checked_shape("logsumexp", x, axis)
    lse = new_lse("logsumexp", "out", x, shape[:-1]) if out is None else out
    run(_native.softmax, x=x, lse=lse)
    return lse
