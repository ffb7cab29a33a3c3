"""Softmax and logsumexp along any axis."""

from dataclasses import dataclass
from typing import Any, ClassVar

from .._arguments import checked_axis
from .._arrays import Array, run, shape_of
from .._streams import Stream
from .description import (
    Allocator,
    Description,
    Labels,
    Names,
    ResultRule,
    ScalarType,
    Tensor,
    numbered,
)


def is_too_coarse(call: Any) -> bool:
    """Whether y is a 16-bit log-softmax, from which no backward can rebuild the probabilities."""
    return bool(call.log and call.dtype.itemsize == 2)


@dataclass
class Logsumexp(Description):
    x: Tensor
    bias: Tensor | None
    mask: Tensor | None
    axis: int
    scale: float

    name = "logsumexp"
    entry = "softmax"
    results: ClassVar[Names] = ("lse", "lse_remainder")

    def allocate(self, new: Allocator) -> None:
        dtype = new.statistics(self.x, self.bias)
        self.lse = new.per_row(self.x, self.axis, dtype)
        self.lse_remainder = new.like(self.lse, dtype)

    def axes(self) -> dict[str, Labels]:
        x = numbered(self.x.dim(), self.axis)
        row = (*x[: self.axis], *x[self.axis + 1 :])
        per_row = dict.fromkeys(("lse", "lse_remainder", "given_lse", "given_remainder"), row)
        return {"x": x, "bias": x, "mask": x, "y": x, **per_row}


@dataclass
class Softmax(Logsumexp):
    log: bool = False
    zero_masked_rows: bool = False
    given_lse: Tensor | None = None
    given_remainder: Tensor | None = None
    lse_is_given: bool = False
    dtype: ScalarType = None
    keep_lse: bool = False

    name = "softmax"
    results = ("y", "lse", "lse_remainder")
    shortcut_rule = ResultRule.ELEMENTS

    def allocate(self, new: Allocator) -> None:
        self.y = new.like(self.x, self.dtype)
        if self.keep_lse:
            if self.lse_is_given:
                raise ValueError("softmax: the lse cannot be both given and asked for")
            super().allocate(new)

    def needs_lse(self) -> bool:
        return is_too_coarse(self) and not self.lse_is_given

    def drop_unneeded(self) -> None:
        """With an lse of the call's own, the probabilities are rebuilt from x."""
        if self.keep_lse or self.needs_lse():
            self.y = None
        else:
            self.x = self.bias = None


def softmax(
    x: Array,
    axis: int = -1,
    *,
    scale: float = 1.0,
    bias: Array | None = None,
    mask: Array | None = None,
    log: bool = False,
    zero_masked_rows: bool = False,
    lse: Array | None = None,
    lse_remainder: Array | None = None,
    return_lse: bool = False,
    out: Array | None = None,
    lse_out: Array | None = None,
    remainder_out: Array | None = None,
    bad_data_out: Array | None = None,
    stream: Stream | None = None,
) -> Any:
    """Returns exp(z) / sum(exp(z)) along `axis`, where z = scale * x + bias.

    Args:
        x: Any view. Nothing is copied, whichever the axis.
        axis: The one to normalise.
        scale: Multiplies x, not the bias.
        bias: Broadcasts to x's shape.
        mask: Boolean, and broadcasts likewise. z is -inf where it is false.
        log: Give the log-softmax.
        zero_masked_rows: A row of all -inf gets probabilities of 0 instead of NaN.
        lse: A log-sum-exp from elsewhere, of x's shape without `axis`. The result is then
            exp(z - lse), and 0 where the lse is infinite.
        lse_remainder: What rounding took from that lse.
        return_lse: Return (result, lse), the latter in f32 (f64 for f64).
        out: Receives the result, in any floating dtype; may be x. Default: a new array with x's
            dtype and order of axes.
        lse_out: Receives the lse.
        remainder_out: Receives what rounding took from it.
    """
    name = "log_softmax" if log else "softmax"
    axis = checked_axis(name, axis, shape_of(name, "x", x))
    given = lse is not None or lse_remainder is not None
    if given and (return_lse or lse_out is not None or remainder_out is not None):
        raise ValueError(f"{name}: the lse cannot be both given and asked for")
    call = Softmax(x, bias, mask, axis, scale, log, zero_masked_rows, lse, lse_remainder, given)
    call.name, call.keep_lse = name, return_lse
    y, own, _ = run(call, stream, bad_data_out, y=out, lse=lse_out, lse_remainder=remainder_out)
    return (y, own) if return_lse else y


def log_softmax(
    x: Array,
    axis: int = -1,
    *,
    scale: float = 1.0,
    bias: Array | None = None,
    mask: Array | None = None,
    zero_masked_rows: bool = False,
    lse: Array | None = None,
    lse_remainder: Array | None = None,
    return_lse: bool = False,
    out: Array | None = None,
    lse_out: Array | None = None,
    remainder_out: Array | None = None,
    bad_data_out: Array | None = None,
    stream: Stream | None = None,
) -> Any:
    """Returns z - log(sum(exp(z))) along `axis`. The keywords are those of `softmax`."""
    return softmax(**locals(), log=True)


def logsumexp(
    x: Array,
    axis: int = -1,
    *,
    scale: float = 1.0,
    bias: Array | None = None,
    mask: Array | None = None,
    out: Array | None = None,
    remainder_out: Array | None = None,
    stream: Stream | None = None,
) -> Any:
    """Returns the lse of `softmax` alone: log(sum(exp(z))) along `axis`, in f32 (f64 for f64)."""
    axis = checked_axis("logsumexp", axis, shape_of("logsumexp", "x", x))
    call = Logsumexp(x, bias, mask, axis, scale)
    return run(call, stream, lse=out, lse_remainder=remainder_out)[0]
