"""Cross-entropy, of logits and of the GEMM that would make them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from .base import Allocator, Description, Labels, Names, ScalarType, Tensor, numbered
from .linear import Layer

CLASSES = "classes"  # a label that is divided once at most: a head merges its shards over one group


@dataclass
class Loss(Description):
    """The arguments that follow the logits."""

    target: Tensor
    class_weights: Tensor | None
    divisor: Tensor | None
    ignore_index: int | None
    reduction: str
    label_smoothing: float
    z_loss: float
    softcap: float | None
    temperature: float
    nan_if_empty: bool = False  # the mean over no token, as in PyTorch; otherwise it is 0

    def needs_lse(self) -> bool:
        return True


@dataclass
class _Logits:
    logits: Tensor


@dataclass
class CrossEntropy(Loss, _Logits):
    axis: int = -1
    dtype: ScalarType = None
    keep_lse: bool = False
    overwrite_logits: bool = False

    name = "cross_entropy"
    results = ("loss", "lse", "lse_remainder")
    operands = ("logits",)
    shortcut_rule = "reduction"

    def allocate(self, new: Allocator) -> None:
        logits, wide = self.logits, new.statistics(self.logits)
        if self.reduction == "none":
            self.loss = new.per_row(logits, self.axis, self.dtype or wide)
        else:
            self.loss = new.dense(logits, (), self.dtype or wide)
        if self.keep_lse:
            self.lse = new.per_row(logits, self.axis, wide)
            self.lse_remainder = new.like(self.lse, wide)

    def axes(self) -> dict[str, Labels]:
        logits = numbered(self.logits.dim(), self.axis)
        return {"logits": logits, "target": (*logits[: self.axis], *logits[self.axis + 1 :])}


@dataclass
class LinearCrossEntropy(Loss, Layer):
    """x is [M, K], and the weight [V, K]."""

    max_workspace: int | None = None
    dtype: ScalarType = None
    keep_lse: bool = False
    keep_entropy: bool = False
    keep_prediction: bool = False
    keep_score_sum: bool = False

    name = "linear_cross_entropy"
    results: ClassVar[Names] = ("loss", "lse", "lse_remainder")
    results += ("entropy", "prediction", "score_sum")
    constants = ("lse_remainder", "prediction", "score_sum", "saved")
    operands = ("x",)
    shortcut_rule = "reduction"

    def allocate(self, new: Allocator) -> None:
        x, tokens, wide = self.x, (self.x.shape[0],), new.statistics(self.x)
        self.loss = new.dense(x, tokens if self.reduction == "none" else (), self.dtype or wide)
        if self.keep_lse:
            self.lse, self.lse_remainder = new.dense(x, tokens, wide), new.dense(x, tokens, wide)
        if self.keep_entropy:
            self.entropy = new.dense(x, tokens, wide)
        if self.keep_prediction:
            self.prediction = new.dense(x, tokens, new.int64)
        if self.keep_score_sum:
            self.score_sum = new.dense(x, tokens, wide)

    def axes(self) -> dict[str, Labels]:
        """Before the tokens of x [..., K] are flattened."""
        tokens = numbered(self.x.dim() - 1)
        classes: dict[str, Labels] = {"weight": (CLASSES, None), "bias": (CLASSES,)}
        return {"x": (*tokens, None), **classes, "target": tokens}
