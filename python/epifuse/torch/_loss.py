"""What the two cross-entropy operators share."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ._operators import is_autocast, needs_gradient, statistics_dtype


class Formula(NamedTuple):
    """The options of the loss, named after their fields in the C structs."""

    ignore_index: int | None
    reduction: str
    label_smoothing: float
    z_loss: float
    softcap: float | None
    temperature: float


FORMULA_TYPES = dict(
    zip(Formula._fields, ("int?", "str", "float", "float", "float?", "float"), strict=True)
)
FORMULA_SCHEMA = ", ".join(f"{kind} {field}" for field, kind in FORMULA_TYPES.items())


def loss_dtype(operand: Tensor, target: Tensor) -> torch.dtype:
    """That of PyTorch's cross_entropy of such logits."""
    dtype = operand.dtype
    if target.is_floating_point():
        dtype = torch.promote_types(dtype, target.dtype)
    return statistics_dtype(dtype) if is_autocast(operand) else dtype


def as_labels(target: Tensor) -> Tensor:
    return target.long() if target.dtype is torch.uint8 else target


def as_divisor(divisor: Tensor | float | None, operand: Tensor) -> Tensor | None:
    if divisor is None or isinstance(divisor, Tensor):
        return divisor
    return operand.new_full((), divisor, dtype=statistics_dtype(operand.dtype))


def refuse_gradients(name: str, class_weights: Tensor | None, divisor: Tensor | None) -> None:
    if needs_gradient((class_weights, divisor)):
        argument = "weight" if needs_gradient((class_weights,)) else "divisor"
        raise NotImplementedError(f"{name} has no gradient for {argument}; detach it")


def mark_empty_mean(
    loss: Tensor, target: Tensor, class_weights: Tensor | None, ignore_index: int | None
) -> None:
    """A mean over no weight is 0 in the C library and NaN in PyTorch. Nothing waits here."""
    if loss.is_cpu and loss.item() != 0:
        return
    if ignore_index is None:
        nothing = torch.zeros_like(target, dtype=torch.bool)
    else:
        nothing = target.eq(ignore_index)
    if class_weights is not None and class_weights.numel():
        weights = class_weights[target.clamp(0, len(class_weights) - 1)]
        nothing = torch.where(nothing, 0, weights).sum(dtype=loss.dtype) == 0
    loss.masked_fill_(nothing.all(), math.nan)
