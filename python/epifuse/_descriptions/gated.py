"""Gates: alone, after two GEMMs, and inside a whole MLP."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from .._arguments import half_extent, layer_shape, one_row
from .base import Allocator, Description, Labels, ScalarType, Tensor, count_present, numbered
from .linear import gemm_flops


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
    shortcut_rule = "elements"

    def allocate(self, new: Allocator) -> None:
        self.y = new.broadcast(self.value, self.gate, self.dtype)

    def axes(self) -> dict[str, Labels]:
        rank = max(self.gate.dim(), self.value.dim())
        return dict.fromkeys(("gate", "value", "y"), numbered(rank))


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
class _GatedLayer(Description):
    x: Tensor
    gate_weight: Tensor
    value_weight: Tensor
    gate_bias: Tensor | None
    value_bias: Tensor | None
    activation: str | None

    results = ("y", "gate", "value")
    contracted = ("x", "gate_weight", "value_weight")
    shortcut_rule = "layer"
    row_major = ("x",)

    def allocate_layer(self, new: Allocator, last: Tensor, dtype: ScalarType, keep: bool) -> None:
        """Unless the two preactivations are kept, the backward pass recomputes them."""
        x = self.x
        self.y = new.dense(x, layer_shape(self.name, x.shape, last.shape), dtype)
        if keep:
            hidden = layer_shape(self.name, x.shape, self.gate_weight.shape)
            self.gate, self.value = new.dense(x, hidden, x.dtype), new.dense(x, hidden, x.dtype)

    def lift_vector(self) -> bool:
        if len(self.x.shape) != 1:
            return False
        self.x, self.y = one_row(self.x), one_row(self.y)
        return True

    def axes(self) -> dict[str, Labels]:
        rows = numbered(self.x.dim() - 1)
        weights: dict[str, Labels] = {"gate_weight": ("n", None), "value_weight": ("n", None)}
        biases: dict[str, Labels] = {"gate_bias": ("n",), "value_bias": ("n",)}
        return {"x": (*rows, None), **weights, **biases, "y": (*rows, "n")}

    def flops(self) -> int:
        return 2 * gemm_flops(self.x, self.gate_weight)

    @staticmethod
    def backward_flops(call: Any) -> int:
        gemms = count_present(call.dx, call.dx, call.dgate_weight, call.dvalue_weight)
        return gemms * gemm_flops(call.x, call.gate_weight)


@dataclass
class LinearGated(_GatedLayer):
    dtype: ScalarType = None
    recompute: bool = False
    keep_preactivations: bool = False

    name = "linear_gated"
    entry = "linear_glu"
    operands = ("x", "gate_weight")

    def allocate(self, new: Allocator) -> None:
        self.allocate_layer(new, self.gate_weight, self.dtype, self.keep_preactivations)

    def expect_backward(self) -> None:
        self.keep_preactivations = not self.recompute


def _down_flops(call: Any) -> int:
    return 2 * math.prod([*call.x.shape[:-1], *call.down_weight.shape])


@dataclass
class GatedMlp(_GatedLayer):
    down_weight: Tensor
    down_bias: Tensor | None
    dtype: ScalarType = None
    recompute: bool = False
    keep_preactivations: bool = False

    name = "gated_mlp"
    operands = ("x", "down_weight")

    def allocate(self, new: Allocator) -> None:
        self.allocate_layer(new, self.down_weight, self.dtype, self.keep_preactivations)

    def expect_backward(self) -> None:
        self.keep_preactivations = not self.recompute

    def axes(self) -> dict[str, Labels]:
        axes = super().axes()
        return {**axes, "down_weight": (None, "n"), "y": axes["x"]}

    def flops(self) -> int:
        return super().flops() + _down_flops(self)

    @staticmethod
    def backward_flops(call: Any) -> int:
        before = (call.dx, call.dgate_weight, call.dvalue_weight, call.dgate_bias, call.dvalue_bias)
        gemms = bool(count_present(*before)) + count_present(call.ddown_weight)
        return _GatedLayer.backward_flops(call) + gemms * _down_flops(call)
