"""Norms along the last axis, and RoPE, which may norm each head first."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._arrays import Array, promoted, random_state, run, shape_of
from .._streams import Stream
from .description import (
    Allocator,
    Description,
    Labels,
    Names,
    ResultRule,
    ScalarType,
    Shape,
    Tensor,
    numbered,
)
from .parts import Norm, members


@dataclass
class Normalize(Description):
    x: Tensor
    norm: Norm
    dtype: ScalarType = None
    x_bias: Tensor | None = None
    residual: Tensor | None = None
    dropout_state: Tensor | None = None
    scale: float = 1.0
    dropout: float = 0.0
    residual_after: bool = False
    sum_dtype: ScalarType | None = None
    keep_y: bool = True
    keep_sum: bool = False

    name = "norm"
    results = ("y", "sum")
    shortcut_rule = ResultRule.ELEMENTS

    def allocate(self, new: Allocator) -> None:
        if self.keep_y:
            self.y = new.dense(self.x, self.x.shape, self.dtype)
        if self.keep_sum:
            self.sum = new.dense(self.x, self.x.shape, self.sum_dtype)

    def _sum_is_x(self) -> bool:
        adds_nothing = self.residual_after or (self.residual is None and self.scale == 1)
        return adds_nothing and self.x_bias is None and not self.dropout

    def expect_backward(self) -> None:
        self.keep_sum = self.keep_sum or bool(self.lacks())

    def lacks(self) -> Names:
        return () if self.keep_sum or self._sum_is_x() else ("keep_sum", "sum")

    def drop_unneeded(self) -> None:
        if not self.lacks():
            kept = self.sum if self.keep_sum else self.x
            self.x = self.x_bias = self.residual = None
            self.sum = kept if self.keep_y else None

    def axes(self) -> dict[str, Labels]:
        x = numbered(self.x.dim(), self.x.dim() - 1)
        return dict.fromkeys(("x", "residual", "y", "sum"), x)


@dataclass
class Rope(Description):
    x: Tensor
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    norm: Norm
    dtype: ScalarType = None

    name = "rope"
    results = ("y",)
    shortcut_rule = ResultRule.ELEMENTS

    def allocate(self, new: Allocator) -> None:
        self.y = new.like(self.x, self.dtype)

    def drop_unneeded(self) -> None:
        if not self.has("norm"):
            self.x = None

    def axes(self) -> dict[str, Labels]:
        return dict.fromkeys(("x", "cos", "sin", "y"), numbered(self.x.dim(), self.x.dim() - 1))


def default_epsilon(is_f64: bool) -> float:
    """That of PyTorch's rms_norm: the spacing at 1 of the dtype of its arithmetic."""
    return sys.float_info.epsilon if is_f64 else 2.0**-23


def count_normalized(
    name: str, normalized_shape: int | Sequence[int], x: Shape, weight: Any, bias: Any
) -> int:
    """How many of the last axes of x are normalised together."""
    shape = (
        tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
    )
    if not shape or tuple(x[-len(shape) :]) != shape:
        raise ValueError(f"{name}: the input {list(x)} must end with the axes {list(shape)}")
    for argument, vector in ("weight", weight), ("bias", bias):
        if tuple(getattr(vector, "shape", shape)) != shape:
            raise ValueError(f"{name}: {argument} must be {list(shape)}, not {list(vector.shape)}")
    return len(shape)


def check_without_layer(residual_after: bool) -> None:
    """The result is then the sum, which would lack a residual that comes after the norm."""
    if residual_after:
        raise ValueError("norm: residual_after needs a layer to come after")


def norm(
    x: Array,
    layer: Norm | None,
    *,
    x_bias: Array | None = None,
    residual: Array | None = None,
    scale: float = 1.0,
    dropout_p: float = 0.0,
    residual_after: bool = False,
    return_sum: bool = False,
    dropout_state: Array | None = None,
    out: Array | None = None,
    sum_out: Array | None = None,
    stream: Stream | None = None,
) -> Any:
    """Returns the norm of residual + scale * dropout(x + x_bias) along its last axis, in one pass.

    Args:
        x: [..., N].
        layer: The norm. With None, the result is the sum itself.
        x_bias: [N].
        residual: Of x's shape. It may be f32 beside a 16-bit x.
        dropout_p: The share of the elements that is dropped.
        residual_after: Return residual + scale * norm(dropout(x + x_bias)) instead.
        return_sum: Return (result, what was normed). The norm is that of the sum's rounded values.
        dropout_state: [2] in int64, a seed and an offset, which fix the mask. Default: random.
        out: Receives the result, and may be x or the residual. Default: a new array of x's dtype.
        sum_out: Receives the sum. Default: x's dtype, promoted with that of a residual in the sum.
    """
    if dropout_p and dropout_state is None:
        dropout_state = random_state("norm", x)
    shape_of("norm", "x", x)
    fields = (x_bias, residual, dropout_state, scale, dropout_p, residual_after)
    arguments: Any = (x, *members("norm", Norm, layer), None, *fields)
    call = Normalize(*arguments)
    wide = None if residual is None else promoted(x, [residual])
    call.dtype, call.sum_dtype = (wide, None) if residual_after else (None, wide)
    call.keep_y, call.keep_sum = layer is not None, return_sum or layer is None
    if layer is None:
        check_without_layer(residual_after)
        if out is not None and sum_out is not None:
            raise ValueError("norm: without a layer the result is the sum, so give out or sum_out")
        out, sum_out = None, sum_out if out is None else out
    y, total = run(call, stream, y=out, sum=sum_out)
    y = total if layer is None else y
    return (y, total) if return_sum else y


def _drop_in(
    name: str, x: Any, shape: int | Sequence[int], layer: Norm, out: Any, stream: Stream | None
) -> Any:
    count = count_normalized(name, shape, shape_of(name, "x", x), *layer[:2])
    if count == 1:
        return norm(x, layer, out=out, stream=stream)
    if out is not None:
        raise ValueError(f"{name}: out needs a normalized_shape of one axis; reshape x and out")
    rows = x.reshape((*x.shape[:-count], math.prod(x.shape[-count:])))
    weight, bias = (None if each is None else each.reshape(-1) for each in layer[:2])
    return norm(rows, layer._replace(weight=weight, bias=bias), stream=stream).reshape(x.shape)


def rms_norm(
    x: Array,
    normalized_shape: int | Sequence[int],
    weight: Array | None = None,
    eps: float | None = None,
    *,
    unit_offset: bool = False,
    out: Array | None = None,
    stream: Stream | None = None,
) -> Any:
    """Returns x / sqrt(mean(x ** 2) + eps) * weight.

    Args:
        normalized_shape: The last extents of x, over which the mean is taken, and the weight's.
        eps: Default: 2 ** -23, or 2 ** -52 for f64.
        unit_offset: Multiply by 1 + weight, as Gemma does.
        out: Receives the result, and may be x. Default: a new array of x's dtype.
    """
    if eps is None:
        eps = default_epsilon(str(getattr(x, "dtype", "")).endswith("float64"))
    layer = Norm(weight, None, eps, False, unit_offset)
    return _drop_in("rms_norm", x, normalized_shape, layer, out, stream)


def layer_norm(
    x: Array,
    normalized_shape: int | Sequence[int],
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    *,
    out: Array | None = None,
    stream: Stream | None = None,
) -> Any:
    """Returns (x - mean) / sqrt(variance + eps) * weight + bias; see `rms_norm`."""
    return _drop_in("layer_norm", x, normalized_shape, Norm(weight, bias, eps, True), out, stream)


def rope(
    x: Array,
    cos: Array | None,
    sin: Array | None,
    *,
    interleaved: bool = False,
    norm: Norm | None = None,
    out: Array | None = None,
    stream: Stream | None = None,
) -> Any:
    """Returns x * cos + rotate_half(x) * sin for the first R columns, and the others as they are.

    Args:
        x: [..., D], such as a view of a joined QKV.
        cos: Broadcasts to [..., R], where R is its last extent, and has any floating dtype. Without
            `cos` and `sin` only the norm is applied.
        sin: Likewise.
        interleaved: Column 2j is paired with 2j + 1. Otherwise j is, with j + R / 2.
        norm: Applied over all D columns before the rotation, with no rounding in between.
        out: Receives the result, and may be x. Default: a new array with x's dtype and order of
            axes.
    """
    arguments: Any = (x, cos, sin, interleaved, *members("rope", Norm, norm))
    return run(Rope(*arguments), stream, y=out)[0]
