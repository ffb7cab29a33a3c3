"""What the two cross-entropy operators share."""

import torch
from torch import Tensor

from .._arguments import check_number
from ._operands import is_autocast, promoted, require_data, statistics_dtype

_NARROW = (torch.bfloat16, torch.float16)


def loss_dtype(operand: Tensor, target: Tensor, weight: Tensor | None) -> torch.dtype:
    """That of PyTorch's cross_entropy of such logits. With labels, only the logits count."""
    dtype = promoted(operand, (target, weight)) if target.is_floating_point() else operand.dtype
    return statistics_dtype(dtype) if is_autocast(operand) else dtype


def written_dtype(operand: Tensor, reduction: str, wanted: torch.dtype) -> torch.dtype:
    """That in which the C library writes a loss: the wanted one if it can, which spares a cast."""
    dtype = statistics_dtype(operand.dtype)
    narrows = wanted in _NARROW and dtype is torch.float32 and reduction != "none"
    return wanted if narrows else dtype


def as_labels(target: Tensor) -> Tensor:
    if target.dtype is not torch.uint8:
        return target
    require_data("cross_entropy", "target", target)
    return target.long()


def as_divisor(divisor: Tensor | float | None, operand: Tensor) -> Tensor | None:
    if divisor is None or isinstance(divisor, Tensor):
        return divisor
    check_number("cross_entropy", "divisor", divisor)
    return operand.new_full((), divisor, dtype=statistics_dtype(operand.dtype))
