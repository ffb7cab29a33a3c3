"""Softmax and logsumexp along any axis."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from .base import Allocator, Description, Labels, Names, ScalarType, Tensor, numbered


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
    shortcut_rule = "elements"

    def allocate(self, new: Allocator) -> None:
        self.y = new.like(self.x, self.dtype)
        if self.keep_lse:
            if self.lse_is_given:
                raise ValueError("softmax: the lse cannot be both given and asked for")
            super().allocate(new)

    def needs_lse(self) -> bool:
        """A 16-bit log-softmax is too coarse to rebuild the probabilities from."""
        return self.log and self.dtype.itemsize == 2 and not self.lse_is_given

    def drop_unneeded(self) -> None:
        """With an lse of the call's own, the probabilities are rebuilt from x."""
        if self.keep_lse or self.needs_lse():
            self.y = None
        else:
            self.x = self.bias = None
            self.lse, self.lse_remainder = self.given_lse, self.given_remainder
