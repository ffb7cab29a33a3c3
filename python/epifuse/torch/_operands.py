"""What the public functions do to their arguments before they make a call of them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._native import check_plain_storage
from ._eager import is_any_autocast, is_compiling


def is_dtensor(tensor: object) -> bool:
    """Without importing the class, which is slow."""
    return hasattr(tensor, "device_mesh")


def require_type(name: str, argument: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: {argument} must be a tensor, not {type(value)}")


def require_tensor(name: str, argument: str, value: Tensor) -> None:
    require_type(name, argument, value)
    require_data(name, argument, value)


def require_data(name: str, argument: str, tensor: Tensor | None) -> None:
    """Before a cast or a copy. PyTorch's own kernels may read a storage that has shrunk."""
    if not is_compiling():
        check_plain_storage(f"{name}: {argument}", tensor)


def is_autocast(operand: Tensor) -> bool:
    if not is_compiling() and not is_any_autocast():  # which is the quicker question
        return False
    return torch.is_autocast_enabled("cuda" if operand.is_cuda else "cpu")


def autocast(name: str, factor: Tensor) -> Tensor:
    """An operand of a GEMM as autocast wants it. An epilogue reads its operands in any dtype."""
    require_data(name, "an operand", factor)
    dtype = torch.get_autocast_dtype("cuda" if factor.is_cuda else "cpu")
    return factor.to(dtype) if factor.is_floating_point() and factor.itemsize < 8 else factor


def promoted(first: Tensor, others: Sequence[Tensor | None]) -> torch.dtype:
    """By PyTorch's rule for floating dtypes, in which a tensor of rank 0 yields to any larger."""
    dtype, is_larger = first.dtype, first.dim() > 0
    for other in others:
        if other is not None and other.dim() and not is_larger:
            dtype, is_larger = other.dtype, True
        elif other is not None and other.dtype is not dtype and (other.dim() or not is_larger):
            dtype = torch.promote_types(dtype, other.dtype)
    return dtype


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    """That of an lse, a loss or an entropy, beside tensors of `dtype`."""
    return dtype if dtype is torch.float64 else torch.float32


def autocast_to_f32(input: Tensor) -> torch.dtype:
    """The dtype of PyTorch's softmaxes and norms, which autocast makes f32, on CUDA only."""
    if is_autocast(input) and input.is_cuda and input.is_floating_point():
        return statistics_dtype(input.dtype)
    return input.dtype


def random_state(like: Tensor) -> Tensor:
    """A seed and an offset for dropout, from PyTorch's generator for that device."""
    return torch.randint(2**63 - 1, (2,), device=like.device)


def rounded(statistic: Tensor, dtype: torch.dtype) -> Tensor:
    return statistic if statistic.dtype is dtype else statistic.to(dtype)


def needs_gradient(tensors: Sequence[object]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                return True
    return False


def refuse_gradients(name: str, **constants: Tensor | None) -> None:
    for argument, tensor in constants.items():
        if tensor is not None and needs_gradient((tensor,)):
            raise NotImplementedError(f"{name} has no gradient for {argument}; detach it")
