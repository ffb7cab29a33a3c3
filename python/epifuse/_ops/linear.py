"""A GEMM with an epilogue: linear, linear_softmax, linear_logsumexp and linear_exp."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from .._arguments import Activation, Combine, check_number
from .._arrays import Array, random_state, run, shape_of
from .._streams import Stream
from .description import Allocator, Labels, Names, ResultRule, ScalarType, Shape, Tensor
from .gemm import Layer, product_shape, projection_flops
from .softmax import is_too_coarse


def _is_learnt(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad


@dataclass
class Linear(Layer):
    scale: float = 1.0
    activation: str | None = None
    final_activation: str | None = None
    dtype: ScalarType = None
    d0: Tensor | None = None
    d0_combine: str = "add"
    d1: Tensor | None = None
    d1_combine: str = "add"
    keep_preactivation: bool = False

    name = "linear"
    results = ("y", "preactivation")
    promotes = ("d0", "d1")

    def allocate(self, new: Allocator) -> None:
        self.y = new.dense(self.x, self.shape(), self.dtype)
        if self.keep_preactivation:
            self.preactivation = new.like(self.y, self.dtype)

    def _needs_preactivation(self) -> bool:
        return (
            self.final_activation is not None
            or (self.d0_combine == "multiply" and _is_learnt(self.d0))
            or (self.d1_combine == "multiply" and _is_learnt(self.d1))
            or (
                self.activation is not None
                and (_is_learnt(self.x) or _is_learnt(self.weight) or _is_learnt(self.bias))
            )
        )

    def expect_backward(self) -> None:
        self.keep_preactivation = self._needs_preactivation()

    def drop_unneeded(self) -> None:
        if self.keep_preactivation or not self._needs_preactivation():
            self.drop_gemm()
        if self.final_activation is not None:
            return
        # An added operand matters only if something after it needs the sum.
        if self.d0_combine == "add" and not (self.d1_combine == "multiply" and _is_learnt(self.d1)):
            self.d0 = None
        if self.d1_combine == "add":
            self.d1 = None

    def axes(self) -> dict[str, Labels]:
        return self.gemm_axes("n", "k", "d0", "d1")


@dataclass
class LoraLinear(Linear):
    """Apart from Linear, whose small calls would pay for its fields."""

    lora_a: Tensor | None = None
    lora_b: Tensor | None = None
    lora_scale: float = 1.0
    lora_dropout: float = 0.0
    dropout_state: Tensor | None = None

    name = "lora_linear"

    def _needs_preactivation(self) -> bool:
        is_learnt = _is_learnt(self.lora_a) or _is_learnt(self.lora_b)
        return super()._needs_preactivation() or (is_learnt and self.activation is not None)

    def drop_gemm(self) -> None:
        self.bias = None

    def axes(self) -> dict[str, Labels]:
        raise NotImplementedError("linear takes no DTensors beside an adapter")

    def flops(self) -> Any:
        return projection_flops(self, "", math.prod(self.x.shape[:-1]))

    @classmethod
    def backward_flops(cls, call: Any) -> Any:
        return projection_flops(call, "", math.prod(call.x.shape[:-1]), call.dx is not None)


@dataclass
class LinearLogsumexp(Layer):
    scale: float = 1.0

    name = "linear_logsumexp"
    entry = "linear_softmax"
    results: ClassVar[Names] = ("lse", "lse_remainder")
    shortcut_rule = ResultRule.LAYER_ROWS

    def allocate(self, new: Allocator) -> None:
        self.allocate_lse(new, self.x, self.shape()[:-1])

    def axes(self) -> dict[str, Labels]:
        axes = self.gemm_axes(None, None)
        return {**axes, "lse": axes["y"][:-1], "lse_remainder": axes["y"][:-1]}


@dataclass
class LinearSoftmax(LinearLogsumexp):
    log: bool = False
    zero_masked_rows: bool = False
    dtype: ScalarType = None
    keep_lse: bool = False

    name = "linear_softmax"
    results = ("y", "lse", "lse_remainder")
    shortcut_rule = ResultRule.LAYER

    def allocate(self, new: Allocator) -> None:
        self.y = new.dense(self.x, self.shape(), self.dtype)
        if self.keep_lse:
            super().allocate(new)

    def needs_lse(self) -> bool:
        return is_too_coarse(self)

    def drop_unneeded(self) -> None:
        if self.needs_lse():
            self.y = None
        else:
            self.drop_gemm()


@dataclass
class LinearExp(Layer):
    given_lse: Tensor
    given_remainder: Tensor | None = None
    scale: float = 1.0
    lse_per_column: bool = False
    dtype: ScalarType = None

    name = "linear_exp"
    results = ("y",)

    def allocate(self, new: Allocator) -> None:
        self.y = new.dense(self.x, self.shape(), self.dtype)

    def drop_unneeded(self) -> None:
        self.drop_gemm()
        self.given_lse = self.given_remainder = None

    def axes(self) -> dict[str, Labels]:
        axes = self.gemm_axes("n", None)
        lse = (*axes["y"][:-2], "n" if self.lse_per_column else "m")
        return {**axes, "given_lse": lse, "given_remainder": lse}


def epilogue(then: Sequence[tuple[Combine, Any]], residual: Any) -> tuple[Any, str, Any, str]:
    """The fields of Linear from d0 to d1_combine."""
    steps = [*then] if residual is None else [*then, ("add", residual)]
    if len(steps) > 2:
        raise ValueError(f"linear: then and residual take two operands at most, not {len(steps)}")
    (d0_combine, d0), (d1_combine, d1) = [*steps, ("add", None), ("add", None)][:2]
    return d0, d0_combine, d1, d1_combine


def is_per_column(axis: int, x: Shape, weight: Shape) -> bool:
    """Whether `axis`, along which linear_exp's lse was taken, is M rather than N."""
    check_number("linear_exp", "axis", axis)
    rank = len(product_shape("linear_exp", x, weight))
    if axis == rank - 1:
        return False
    if axis in (-2, rank - 2) and len(x) > 1:
        return True
    allowed = "one of the last two axes" if len(x) > 1 else "the last axis"
    raise ValueError(f"linear_exp: axis must be {allowed} of a result of rank {rank}, not {axis}")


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
    lora_a: Array | None = None,
    lora_b: Array | None = None,
    lora_scale: float = 1.0,
    lora_dropout: float = 0.0,
    dropout_state: Array | None = None,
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
        lora_a: [R, K]. An adapter adds lora_scale * dropout(x) @ lora_a.T @ lora_b.T to the product
            with a weight of rank 2. It may be f32 beside a 16-bit x, and is rounded to x's dtype.
        lora_b: [N, R].
        lora_dropout: The share of the adapter's input that is dropped.
        dropout_state: [2] in int64, a seed and an offset, which fix the mask. Default: random.
        out: Receives the result, in any floating dtype. It may be one of those two operands.
            Default: a new array of x's dtype, promoted with theirs.
        product_out: Receives z before the bias.
        preactivation_out: Receives z.
    """
    if lora_dropout and dropout_state is None:
        dropout_state = random_state("linear", x)
    arguments = (
        x,
        weight,
        bias,
        scale,
        activation,
        final_activation,
        None,
        *epilogue(then, residual),
    )
    call = LoraLinear(*arguments, False, lora_a, lora_b, lora_scale, lora_dropout, dropout_state)
    call.name = "linear"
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
    per_column = axis != -1 and is_per_column(axis, *shapes)
    call = LinearExp(x, weight, bias, lse, lse_remainder, scale, per_column)
    return run(call, stream, bad_data_out, y=out)[0]
