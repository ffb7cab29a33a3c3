"""Registering an operator with the dispatcher, and getting from there to the C library."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._execution import Runtime

_library = torch.library.Library("epifuse", "FRAGMENT")


def define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Registers an operator, whose kernel takes any strides, and returns it."""
    name = schema.partition("(")[0]
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    for backend in "CPU", "CUDA":
        _library.impl(name, kernel, backend)
    torch.library.register_fake(f"epifuse::{name}", fake, lib=_library)
    return getattr(torch.ops.epifuse, name).default


def differentiate(operator: Any, save: Callable[..., None], backward: Callable[..., Any]) -> None:
    torch.library.register_autograd(operator, backward, setup_context=save, lib=_library)


def _workspace(like: Tensor, size: int) -> Tensor:
    return like.new_empty(size, dtype=torch.uint8)


_runtimes = {
    (deterministic, allow_tf32): Runtime(None, _workspace, True, deterministic, allow_tf32)
    for deterministic in (False, True)
    for allow_tf32 in (False, True)
}


def runtime(operand: Tensor) -> Runtime:
    """PyTorch's settings at this moment, for a call on the device and dtype of `operand`."""
    allow_tf32 = (
        operand.is_cuda
        and operand.dtype is torch.float32
        and torch.backends.cuda.matmul.fp32_precision == "tf32"
    )
    return _runtimes[torch.are_deterministic_algorithms_enabled(), allow_tf32]


def autocast(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The operands of a product as autocast wants them. The epilogue reads any dtype as it is."""
    device_type = "cuda" if x.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device_type):
        return x, weight
    dtype = torch.get_autocast_dtype(device_type)
    x, weight = (
        operand.to(dtype) if operand.is_floating_point() and operand.itemsize < 8 else operand
        for operand in (x, weight)
    )
    return x, weight


def needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def call(operator: Any, recorded: bool, *arguments: object) -> Any:
    """Calls a forward operator. `recorded` says whether any of its inputs needs a gradient."""
    if torch.compiler.is_compiling():
        return operator(*arguments)
    if forward_ad._current_level >= 0 and any(
        isinstance(argument, Tensor) and forward_ad.unpack_dual(argument).tangent is not None
        for argument in arguments
    ):
        raise NotImplementedError(f"{operator.name()} has no forward-mode derivative")
    # Under vmap, a tensor may need a gradient without saying so.
    if recorded or torch._C._are_functorch_transforms_active():
        return operator(*arguments)
    # The autograd kernel is Python: passing through it would double the time of a small call.
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*arguments)


def check_inner_extents(name: str, x: Tensor, weight: Tensor) -> None:
    """For fake kernels, which the C library's checks do not reach."""
    torch._check_value(
        x.shape[-1] == weight.shape[-1],
        lambda: f"{name}: x {list(x.shape)} and weight {list(weight.shape)} differ in K",
    )
