"""Registering an operator with the dispatcher, and getting from there to the C library."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._library.fake_impl import allocate_size
from torch.autograd import forward_ad
from torch.nn import Parameter

from .._arguments import without_axis
from .._execution import Runtime

_library = torch.library.Library("epifuse", "FRAGMENT")


Tensors = tuple[Tensor | None, ...]


_is_compiling = torch.compiler.is_dynamo_compiling  # every other tracer has a mode
_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_mode = torch._C._is_torch_function_mode_enabled
_has_transform = torch._C._are_functorch_transforms_active
_is_tracing = torch._C._is_tracing
_is_deterministic = torch._C._get_deterministic_algorithms
_is_profiling = torch._C._autograd._profiler_enabled


def _is_plain(tensors: Tensors) -> bool:
    """Whether the dispatcher would do nothing with a call but hand it to autograd and the kernel.

    A round trip through it takes longer than all the rest of a small call, so such calls skip it.
    """
    if (
        _is_compiling()
        or _dispatch_modes()
        or _has_function_mode()
        or _has_transform()
        or _is_tracing()
        or _is_profiling()
    ):
        return False
    for tensor in tensors:
        if tensor is not None and (
            (type(tensor) is not Tensor and type(tensor) is not Parameter)
            or tensor.is_meta
            or tensor.is_neg()  # DLPack would drop the sign
            or tensor._is_zerotensor()  # it has no data
        ):
            return False
    return True


class Operator:
    """epifuse::NAME(tensors..., settings...), whose kernel takes any strides."""

    def __init__(self, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> None:
        name = schema.partition("(")[0]
        _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        for backend in "CPU", "CUDA":
            _library.impl(name, kernel, backend)

        # One meta tensor among real ones leads here too, and must not get an unwritten result.
        def checked_fake(*arguments: object) -> Any:
            devices = {str(each.device) for each in arguments if isinstance(each, Tensor)}
            if len(devices) > 1:
                raise ValueError(f"{name}: the tensors are on {' and '.join(sorted(devices))}")
            return fake(*arguments)

        torch.library.register_fake(f"epifuse::{name}", checked_fake, lib=_library)
        self._name = name
        self._registered = getattr(torch.ops.epifuse, name).default
        self._kernel = kernel
        self._record: Callable[..., Any] = self._registered

    def differentiate(self, save: Callable[..., None], backward: Callable[..., Any]) -> None:
        """Takes the two functions of torch.library.register_autograd."""
        torch.library.register_autograd(
            self._registered, backward, setup_context=save, lib=_library
        )

        def forward(ctx: Any, *inputs: object) -> Any:
            output = self._kernel(*inputs)
            save(ctx, inputs, output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(f"epifuse_{self._name}", (torch.autograd.Function,), methods)
        self._record = function.apply

    def __call__(self, tensors: Tensors, settings: Sequence[object], recorded: bool) -> Any:
        """`recorded` says whether autograd must know of the call."""
        # PyTorch would drop the tangents of a registered operator without a word.
        if forward_ad._current_level >= 0 and any(
            tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None
            for tensor in tensors
        ):
            raise NotImplementedError(f"epifuse::{self._name} has no forward-mode derivative")
        if not _is_plain(tensors):
            return self._registered(*tensors, *settings)
        return (self._record if recorded else self._kernel)(*tensors, *settings)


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
        operand.dtype is torch.float32
        and operand.is_cuda
        and torch.backends.cuda.matmul.fp32_precision == "tf32"
    )
    return _runtimes[_is_deterministic(), allow_tf32]


def require_tensor(name: str, argument: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: {argument} must be a tensor, not {type(value)}")


def is_autocast(operand: Tensor) -> bool:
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
    dtype = torch.get_autocast_dtype("cuda" if operands[0].is_cuda else "cpu")
    return tuple(
        operand.to(dtype) if operand.is_floating_point() and operand.itemsize < 8 else operand
        for operand in operands
    )


def new_dense(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """PyTorch parses separate extents faster than a tuple."""
    return like.new_empty(*shape, dtype=dtype) if shape else like.new_empty((), dtype=dtype)


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    """That of an lse, a loss or an entropy, beside tensors of `dtype`."""
    return dtype if dtype is torch.float64 else torch.float32


def rounded(statistic: Tensor, dtype: torch.dtype) -> Tensor:
    return statistic if statistic.dtype is dtype else statistic.to(dtype)


def new_per_row(x: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
    """Of x's shape without `axis`, with the other axes in the order that they have in memory."""
    shape = without_axis(x.shape, axis)
    if x.is_contiguous():
        return new_dense(x, shape, dtype)
    strides = torch.empty_like(x.select(axis, 0), device="meta").stride()
    return x.new_empty_strided(shape, strides, dtype=dtype)


def needs_gradient(tensors: Tensors) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and getattr(tensor, "requires_grad", False):
                return True
    return False


def check_inner_extents(name: str, x: Tensor, weight: Tensor) -> None:
    """For fake kernels, which the C library's checks do not reach."""
    torch._check_value(
        x.shape[-1] == weight.shape[-1],
        lambda: f"{name}: x {list(x.shape)} and weight {list(weight.shape)} differ in K",
    )


def unknown_size() -> Any:
    """For fake kernels: an extent that is chosen at run time, such as that of a saved buffer.

    new_dynamic_size would break the graph by default, lest code branch on the size. None does.
    """
    shapes = torch.library.get_ctx()._shape_env
    return 0 if shapes is None else allocate_size(shapes)
