"""What the backward passes share.

A backward operator mirrors its C function: it fills in the gradients that it is given. So a forward
remembers only the layout of each wanted gradient, and saves no tensor just for its shape.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from .. import _execution, _native
from ._eager import RUNTIME, new_dense
from ._operators import Operator, Tensors


class Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...] | None  # None: row-major
    dtype: torch.dtype

    def allocate(self, like: Tensor, is_plain: bool) -> Tensor:
        shape, strides, dtype = self
        if strides is not None:
            return like.new_empty_strided(shape, strides, dtype=dtype)
        return new_dense(like, shape, dtype) if is_plain else like.new_empty(shape, dtype=dtype)


def row_major_layout(tensor: Tensor | None) -> Layout | None:
    """The layout of a tensor's gradient, or None if it needs none."""
    if tensor is None or not tensor.requires_grad:
        return None
    return Layout(tensor.shape, None, tensor.dtype)


def matching_layout(tensor: Tensor | None) -> Layout | None:
    """The same, with the axes in the tensor's own order, which spares autograd a copy."""
    if tensor is None or not tensor.requires_grad or tensor.is_contiguous():
        return row_major_layout(tensor)
    return Layout(tensor.shape, torch.empty_like(tensor, device="meta").stride(), tensor.dtype)


class _Undifferentiable(torch.autograd.Function):
    """Ties a gradient to what it depends on, so that differentiating it fails, not gives 0."""

    @staticmethod
    def forward(ctx: Any, name: str, gradient: Tensor, *sources: Tensor | None) -> Tensor:
        ctx.operator_name = name
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise NotImplementedError(f"epifuse.torch.{ctx.operator_name} has no second derivative")


class Backward:
    """The operator epifuse::NAME_backward(inputs..., gradients..., settings...).

    Each argument is named after its field in the C struct. `settings` gives their schema types.
    `function` names the C operator, if that differs. `adapter` stands in for it where the arguments
    are not quite its fields.
    """

    def __init__(
        self,
        name: str,
        inputs: Sequence[str],
        gradients: Sequence[str],
        settings: dict[str, str],
        function: str | None = None,
        adapter: Callable[..., None] | None = None,
    ) -> None:
        native = getattr(_native, f"{function or name}_backward")
        fields = (*inputs, *gradients, *settings)

        def kernel(*values: Any) -> None:
            if adapter is None:
                native(_execution.current(), RUNTIME, fields, *values)
            else:
                adapter(_execution.current(), RUNTIME, **dict(zip(fields, values, strict=True)))

        parameters = [
            *(f"Tensor? {field}" for field in inputs),
            *(f"Tensor({field}!)? {field}" for field in gradients),
            *(f"{kind} {field}" for field, kind in settings.items()),
        ]
        schema = f"{name}_backward({', '.join(parameters)}) -> ()"
        self._name = name
        self._kernel = kernel
        self._operator = Operator(schema, kernel, lambda *values: None)

    def __call__(
        self,
        upstream: Tensor,
        inputs: Tensors,
        layouts: Sequence[Layout | None],
        settings: Sequence[object],
    ) -> list[Tensor | None]:
        """Returns a gradient for each layout, on the device of `upstream`."""
        call, _ = self._operator.route(inputs)
        is_plain = call is self._kernel
        gradients = [layout.allocate(upstream, is_plain) if layout else None for layout in layouts]
        if not any(layouts):
            return gradients
        if not torch.is_grad_enabled():
            call(*inputs, *gradients, *settings)
            return gradients
        with torch.no_grad():  # create_graph=True
            call(*inputs, *gradients, *settings)
        tie: Any = _Undifferentiable.apply
        return [None if each is None else tie(self._name, each, *inputs) for each in gradients]
