"""Registering an operator with the dispatcher, and getting from there to the C library."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _execution
from .._arguments import check_number, without_axis
from .._execution import current
from .._native import check_storage, find_route
from ._eager import is_any_autocast, is_compiling, knows_forward_level, new_dense
from ._guarded_options import guarded_options
from ._options import keep_for_recomputation, saved_tensor_hooks

_library = torch.library.Library("epifuse", "FRAGMENT")
_NUMBER_TYPES = ("int", "float", "Optional[int]", "Optional[float]")


Tensors = tuple[Tensor | None, ...]


class Operator:
    """epifuse::NAME(tensors..., settings..., *, options), whose kernel takes any strides.

    `options` is the text of the options to run under, or None for those of the running thread.
    """

    def __init__(self, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> None:
        name = schema.partition("(")[0]
        schema = schema.replace(") ->", ", *, str? options=None) ->")
        _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))

        def kernel_with_options(*arguments: object, options: str | None = None) -> Any:
            if options is None or options == current().text:
                return kernel(*arguments)
            return _execution.resume(_execution.parse(options), kernel, *arguments)

        for backend in "CPU", "CUDA":
            _library.impl(name, kernel_with_options, backend)

        # One meta tensor among real ones leads here too, and must not get an unwritten result.
        def checked_fake(*arguments: object, options: str | None = None) -> Any:
            devices = {str(each.device) for each in arguments if isinstance(each, Tensor)}
            if len(devices) > 1:
                raise ValueError(f"{name}: the tensors are on {' and '.join(sorted(devices))}")
            return fake(*arguments)

        torch.library.register_fake(f"epifuse::{name}", checked_fake, lib=_library)
        self.name = name
        self._registered = getattr(torch.ops.epifuse, name).default
        self._kernel = kernel
        self._plain_routes = [(kernel, False), (self.dispatch, True)]
        self._numbers = [
            (place, argument.name)
            for place, argument in enumerate(self._registered._schema.arguments)
            if str(argument.type) in _NUMBER_TYPES
        ]

    def dispatch(self, *arguments: object) -> Any:
        for place, argument in self._numbers:  # the dispatcher would make a number of a bool
            check_number(self.name, argument, arguments[place])
        options = guarded_options.text
        if is_compiling() and not (options or needs_gradient(arguments)):
            return self._registered(*arguments)  # a microsecond less, and the guard sees to it
        return self._registered(*arguments, options=options)

    def differentiate(self, save: Callable[..., None], backward: Callable[..., Any]) -> None:
        """Takes the two functions of torch.library.register_autograd."""

        def resumed_backward(ctx: Any, *upstream: Tensor | None) -> Any:
            if ctx.options is current():
                return backward(ctx, *upstream)
            return _execution.resume(ctx.options, backward, ctx, *upstream)

        def setup_context(ctx: Any, inputs: Any, keyword_only_inputs: object, output: Any) -> None:
            ctx.options = current()
            if saved_tensor_hooks(True):
                keep_for_recomputation()
            save(ctx, inputs, output)

        torch.library.register_autograd(
            self._registered, resumed_backward, setup_context=setup_context, lib=_library
        )

        def forward(ctx: Any, *inputs: object) -> Any:
            output = self._kernel(*inputs)
            setup_context(ctx, inputs, None, output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(resumed_backward)}
        function: Any = type(f"epifuse_{self.name}", (torch.autograd.Function,), methods)
        # Function.apply itself only sees to functorch, whose tensors are not plain.
        base = super(torch.autograd.Function, function)
        self._plain_routes[1] = (getattr(base, "apply", function.apply), True)

    def route(self, tensors: Tensors) -> tuple[Callable[..., Any], bool]:
        """What to call with these tensors and the settings, and whether autograd will record it.

        The dispatcher is skipped if it would only hand the call to autograd and the kernel.
        """
        if not is_compiling() and (route := find_route(tensors)) < 2:
            return self._plain_routes[route]
        if not knows_forward_level or forward_ad._current_level >= 0:
            # PyTorch would drop the tangents of a registered operator without a word.
            for tensor in tensors:
                if tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None:
                    raise NotImplementedError(
                        f"epifuse::{self.name} has no forward-mode derivative"
                    )
        if any(map(is_dtensor, tensors)):
            from ._sharding_rules import RULES

            if not is_dtensor(tensors[0]):  # it may differ among the ranks, as under FSDP
                raise TypeError(f"{self.name}: beside a DTensor, the first operand must be one too")
            return partial(RULES[self.name], self), needs_gradient(tensors)
        return self.dispatch, needs_gradient(tensors)

    def __call__(self, tensors: Tensors, settings: Sequence[object]) -> Any:
        return self.route(tensors)[0](*tensors, *settings)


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


def new_per_row(x: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
    """Of x's shape without `axis`, with the other axes in the order that they have in memory."""
    shape = without_axis(x.shape, axis)
    if x.is_contiguous():
        return new_dense(x, shape, dtype)
    strides = torch.empty_like(x.select(axis, 0), device="meta").stride()
    return x.new_empty_strided(shape, strides, dtype=dtype)


def needs_gradient(tensors: Sequence[object]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if isinstance(tensor, Tensor) and tensor.requires_grad:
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
    context: Any = torch.library.get_ctx()
    try:
        shapes = context._shape_env
        allocate_size: Any = torch._library.fake_impl.allocate_size
    except AttributeError:
        return context.new_dynamic_size()
    return 0 if shapes is None else allocate_size(shapes)
