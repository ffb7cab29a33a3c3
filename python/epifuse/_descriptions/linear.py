"""A GEMM with an epilogue: linear, linear_softmax, linear_logsumexp and linear_exp."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from .._arguments import one_entry, one_row, product_shape
from .base import (
    Allocator,
    Description,
    Labels,
    Names,
    ScalarType,
    Shape,
    Tensor,
    count_present,
    numbered,
)


def gemm_flops(x: Tensor, weight: Tensor) -> int:
    shape = product_shape("flops", x.shape, weight.shape)
    return 2 * math.prod([*shape, x.shape[-1]])


@dataclass
class Layer(Description):
    """What starts with x [..., M, K] @ weight [..., N, K].mT + bias."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None

    operands: ClassVar[Names] = ("x", "weight")
    contracted = ("x", "weight")
    shortcut_rule = "layer"
    row_major = ("x", "bias", "d0", "d1", "lse")

    def shape(self) -> Shape:
        return product_shape(self.name, self.x.shape, self.weight.shape)

    def lift_vector(self) -> bool:
        if len(self.x.shape) != 1:
            return False
        for name in "x", "bias", "d0", "d1", "y", "product", "preactivation":
            if getattr(self, name, None) is not None:
                setattr(self, name, one_row(getattr(self, name)))
        for name in "lse", "lse_remainder":
            if getattr(self, name, None) is not None:
                setattr(self, name, one_entry(getattr(self, name)))
        return True

    def drop_gemm(self) -> None:
        """Unless the GEMM is repeated, each operand is read only for the other's gradient."""
        x, weight = self.x, self.weight
        self.x = x if weight.requires_grad else None
        self.weight = weight if x.requires_grad else None
        self.bias = None

    def gemm_axes(self, n: str | None, k: str | None, *like_y: str) -> dict[str, Labels]:
        batch = numbered(max(self.x.dim(), self.weight.dim()) - 2)
        outputs = dict.fromkeys(("bias", "y", *like_y), (*batch, "m", n))
        return {"x": (*batch, "m", k), "weight": (*batch, n, k), **outputs}

    def flops(self) -> int:
        return gemm_flops(self.x, self.weight)

    @staticmethod
    def backward_flops(call: Any) -> int:
        """Where x or the weight was not saved, its gradient has its shape."""
        x = call.dx if call.x is None else call.x
        weight = call.dweight if call.weight is None else call.weight
        gemms = count_present(call.dx, call.dweight)
        return gemms and gemms * gemm_flops(x, weight)


def _is_learnt(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad


@dataclass
class Linear(Layer):
    d0: Tensor | None = None
    d1: Tensor | None = None
    scale: float = 1.0
    activation: str | None = None
    final_activation: str | None = None
    d0_combine: str = "add"
    d1_combine: str = "add"
    dtype: ScalarType = None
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
class LinearLogsumexp(Layer):
    scale: float = 1.0

    name = "linear_logsumexp"
    entry = "linear_softmax"
    results: ClassVar[Names] = ("lse", "lse_remainder")
    shortcut_rule = "layer_rows"

    def allocate(self, new: Allocator) -> None:
        rows, dtype = self.shape()[:-1], new.statistics(self.x)
        self.lse = new.dense(self.x, rows, dtype)
        self.lse_remainder = new.dense(self.x, rows, dtype)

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
    shortcut_rule = "layer"

    def allocate(self, new: Allocator) -> None:
        self.y = new.dense(self.x, self.shape(), self.dtype)
        if self.keep_lse:
            super().allocate(new)

    def needs_lse(self) -> bool:
        """A 16-bit log-softmax is too coarse to rebuild the probabilities from."""
        return self.log and self.dtype.itemsize == 2

    def drop_unneeded(self) -> None:
        if self.needs_lse():
            self.y = None
        else:
            self.drop_gemm()


@dataclass
class LinearExp(Layer):
    lse: Tensor
    lse_remainder: Tensor | None = None
    scale: float = 1.0
    lse_per_column: bool = False
    dtype: ScalarType = None

    name = "linear_exp"
    results = ("y",)

    def allocate(self, new: Allocator) -> None:
        self.y = new.dense(self.x, self.shape(), self.dtype)

    def drop_unneeded(self) -> None:
        self.drop_gemm()
        self.lse = self.lse_remainder = None

    def axes(self) -> dict[str, Labels]:
        axes = self.gemm_axes("n", None)
        lse = (*axes["y"][:-2], "n" if self.lse_per_column else "m")
        return {**axes, "lse": lse, "lse_remainder": lse}
