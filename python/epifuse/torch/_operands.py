"""What the public functions do to their arguments before they make a call of them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._native import check_storage
from ._eager import is_any_autocast, is_compiling


def is_dtensor(tensor: object) -> bool:
    """Without importing the class, which is slow."""
    return hasattr(tensor, "device_mesh")


def require_tensor(name: str, argument: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: {argument} must be a tensor, not {type(value)}")
    require_data(name, argument, value)


def require_data(name: str, argument: str, tensor: Tensor | None) -> None:
    """Before a cast or a copy. PyTorch's own kernels may read a storage that has shrunk."""
    if not is_compiling():
        check_storage(name, argument, tensor)


def is_autocast(operand: Tensor) -> bool:
    if not is_compiling() and not is_any_autocast():  # which is the quicker question
        return False
    return torch.is_autocast_enabled("cuda" if operand.is_cuda else "cpu")


def product_operands(name: str, *operands: Tensor) -> tuple[Tensor, ...]:
    """x and weights as autocast wants them. The epilogue reads its operands in any dtype."""
    for operand in operands:
        if not isinstance(operand, Tensor):
            raise TypeError(
                f"{name}: the operands of a product must be tensors, not {type(operand)}"
            )
    if not is_autocast(operands[0]):
        return operands
    for operand in operands:
        require_data(name, "an operand", operand)
    dtype = torch.get_autocast_dtype("cuda" if operands[0].is_cuda else "cpu")
    return tuple(
        operand.to(dtype) if operand.is_floating_point() and operand.itemsize < 8 else operand
        for operand in operands
    )


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    """That of an lse, a loss or an entropy, beside tensors of `dtype`."""
    return dtype if dtype is torch.float64 else torch.float32


def rounded(statistic: Tensor, dtype: torch.dtype) -> Tensor:
    return statistic if statistic.dtype is dtype else statistic.to(dtype)


def needs_gradient(tensors: Sequence[object]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                return True
    return False
