"""Gates: alone, after two GEMMs, and inside a whole MLP."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from .._arguments import Activation, checked_axis
from .._arrays import Array, run, shape_of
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
from .gemm import Gemm, count_present, gemm_flops, layer_shape


@dataclass
class Gated(Description):
    gate: Tensor
    value: Tensor
    activation: str | None
    dtype: ScalarType = None

    name = "gated"
    entry = "glu"
    results = ("y",)
    operands = ("value", "gate")
    promotes = ("gate",)
    shortcut_rule = ResultRule.ELEMENTS

    def allocate(self, new: Allocator) -> None:
        self.y = new.broadcast(self.value, self.gate, self.dtype)

    def axes(self) -> dict[str, Labels]:
        rank = max(self.gate.dim(), self.value.dim())
        return dict.fromkeys(("gate", "value", "y"), numbered(rank))


def half_extent(shape: Shape, axis: int) -> int:
    if shape[axis] % 2:
        raise ValueError(f"glu: axis {axis} of {list(shape)} has an odd extent, so no halves")
    return shape[axis] // 2


@dataclass
class Glu(Description):
    """Gated on the halves of x. Autograd would join the gradients of two views with a copy."""

    x: Tensor
    axis: int
    activation: str | None
    dtype: ScalarType

    name = "glu"
    results = ("y",)

    def allocate(self, new: Allocator) -> None:
        half = self.x.narrow(self.axis, 0, half_extent(self.x.shape, self.axis))
        self.y = new.like(half, self.dtype)

    def axes(self) -> dict[str, Labels]:
        return dict.fromkeys(("x", "y"), numbered(self.x.dim(), self.axis))


@dataclass
class LinearGated(Gemm):
    gate_weight: Tensor
    value_weight: Tensor
    gate_bias: Tensor | None
    value_bias: Tensor | None
    activation: str | None
    dtype: ScalarType = None
    recompute: bool = False
    keep_preactivations: bool = False

    name = "linear_gated"
    entry = "linear_glu"
    results = ("y", "gate", "value")
    operands = ("x", "gate_weight")
    factors: ClassVar[Names] = ("x", "gate_weight", "value_weight")
    contracted = factors
    row_major = ("x",)

    def allocate(self, new: Allocator) -> None:
        x, last = self.x, getattr(self, self.operands[1])
        self.y = new.dense(x, layer_shape(self.name, x.shape, last.shape), self.dtype)
        if self.keep_preactivations:
            hidden = layer_shape(self.name, x.shape, self.gate_weight.shape)
            self.gate, self.value = new.dense(x, hidden, x.dtype), new.dense(x, hidden, x.dtype)

    def expect_backward(self) -> None:
        self.keep_preactivations = not self.recompute

    def axes(self) -> dict[str, Labels]:
        rows = numbered(self.x.dim() - 1)
        weights: dict[str, Labels] = {"gate_weight": ("n", None), "value_weight": ("n", None)}
        biases: dict[str, Labels] = {"gate_bias": ("n",), "value_bias": ("n",)}
        return {"x": (*rows, None), **weights, **biases, "y": (*rows, "n")}

    def flops(self) -> int:
        return 2 * gemm_flops(self.x, self.gate_weight)

    @classmethod
    def backward_flops(cls, call: Any) -> int:
        gemms = count_present(call.dx, call.dx, call.dgate_weight, call.dvalue_weight)
        return gemms * gemm_flops(call.x, call.gate_weight)


def _down_flops(call: Any) -> int:
    return 2 * math.prod([*call.x.shape[:-1], *call.down_weight.shape])


@dataclass
class _Down(Gemm):
    down_weight: Tensor
    down_bias: Tensor | None


@dataclass
class GatedMlp(LinearGated, _Down):
    name = entry = "gated_mlp"
    operands = ("x", "down_weight")
    factors = (*LinearGated.factors, "down_weight")

    def axes(self) -> dict[str, Labels]:
        axes = super().axes()
        return {**axes, "down_weight": (None, "n"), "y": axes["x"]}

    def flops(self) -> int:
        return super().flops() + _down_flops(self)

    @classmethod
    def backward_flops(cls, call: Any) -> int:
        before = (call.dx, call.dgate_weight, call.dvalue_weight, call.dgate_bias, call.dvalue_bias)
        gemms = bool(count_present(*before)) + count_present(call.ddown_weight)
        return super().backward_flops(call) + gemms * _down_flops(call)


def gated(
    gate: Array,
    value: Array,
    activation: Activation | None = "silu",
    *,
    out: Array | None = None,
    stream: Stream | None = None,
) -> Any:
    """Returns activation(gate) * value.

    Args:
        gate: Broadcasts against `value`. Each has its own floating dtype.
        value: Any view.
        activation: None multiplies the two as they are.
        out: Receives the result, in any floating dtype; may be either input. Default: a new array
            with the order of axes of `value`, and the two dtypes promoted.
    """
    return run(Gated(gate, value, activation), stream, y=out)[0]


def glu(
    x: Array,
    axis: int = -1,
    *,
    activation: Activation | None = "sigmoid",
    out: Array | None = None,
    stream: Stream | None = None,
) -> Any:
    """Returns the first half of x along `axis`, gated by the second as in `gated`."""
    shape = shape_of("glu", "x", x)
    axis = checked_axis("glu", axis, shape)
    half = half_extent(shape, axis)
    packed: Any = x
    value, gate = (packed[(slice(None),) * axis + (slice(i, i + half),)] for i in (0, half))
    call = Gated(gate, value, activation)
    call.name = "glu"
    return run(call, stream, y=out)[0]


def linear_gated(
    x: Array,
    gate_weight: Array,
    value_weight: Array,
    gate_bias: Array | None = None,
    value_bias: Array | None = None,
    *,
    activation: Activation | None = "silu",
    out: Array | None = None,
    stream: Stream | None = None,
) -> Any:
    """Returns activation(x @ gate_weight.T + gate_bias) * (x @ value_weight.T + value_bias).

    Args:
        x: [..., K].
        gate_weight: [N, K]. It and `value_weight` may be the halves of one array.
        value_weight: [N, K].
        gate_bias: [N].
        value_bias: [N].
        activation: Applied to the gate.
        out: Receives the result, [..., N]. Default: a new array of x's dtype.
    """
    call = LinearGated(x, gate_weight, value_weight, gate_bias, value_bias, activation)
    return run(call, stream, y=out)[0]


def gated_mlp(
    x: Array,
    gate_weight: Array,
    value_weight: Array,
    down_weight: Array,
    *,
    activation: Activation | None = "silu",
    gate_bias: Array | None = None,
    value_bias: Array | None = None,
    down_bias: Array | None = None,
    out: Array | None = None,
    stream: Stream | None = None,
) -> Any:
    """Returns linear_gated(...) @ down_weight.T + down_bias, with down_weight [P, N]."""
    gating = (gate_weight, value_weight, gate_bias, value_bias, activation)
    return run(GatedMlp(x, down_weight, down_bias, *gating), stream, y=out)[0]
