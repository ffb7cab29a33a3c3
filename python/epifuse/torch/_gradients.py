"""An operator's autograd formula, from its description and the struct of its C backward.

The operator epifuse::NAME_backward mirrors that C function: it fills in the gradients that it is
given. So a forward remembers only the layout of each wanted gradient, and saves no tensor just for
its shape.
"""

from collections.abc import Callable, Container
from dataclasses import make_dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from .. import _execution
from .._execution import current
from .._native import find_route
from .._ops.description import Description
from .._ops.description import Tensor as Operand
from .._structs import ENTRIES
from . import _results
from ._eager import is_compiling
from ._operators import KERNEL, Call, Operator, library
from ._options import keep_for_recomputation, saved_tensor_hooks
from ._schemas import Gradient, getter


class Layout:
    """That of a tensor's gradient. The tensor's own order of axes spares autograd a copy."""

    __slots__ = ("dtype", "shape", "strides")
    shape: tuple[int, ...]

    def __init__(self, tensor: Tensor, is_row_major: bool) -> None:
        self.shape, self.dtype, self.strides = tensor.shape, tensor.dtype, None
        if not (is_row_major or tensor.is_contiguous()):
            self.strides = torch.empty_like(tensor, device="meta").stride()

    def with_rows(self, rows: int) -> "Layout":
        taller = Layout.__new__(Layout)
        taller.shape, taller.dtype, taller.strides = (rows, *self.shape[1:]), self.dtype, None
        return taller

    def allocate(self, like: Tensor, is_plain: bool) -> Tensor:
        if self.strides is not None:
            return like.new_empty_strided(self.shape, self.strides, dtype=self.dtype)
        if is_plain:
            return _results.dense(like, self.shape, self.dtype)
        return like.new_empty(self.shape, dtype=self.dtype)


class _Undifferentiable(torch.autograd.Function):
    """Ties a gradient to what it depends on, so that differentiating it fails, not gives 0."""

    @staticmethod
    def forward(ctx: Any, name: str, gradient: Tensor, *sources: Tensor | None) -> Tensor:
        ctx.operator_name = name
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise NotImplementedError(f"epifuse.torch.{ctx.operator_name} has no second derivative")


def apply_of(name: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> Any:
    """That of an autograd Function for plain tensors, which takes a fifth of the dispatcher's time.

    Function.apply itself only sees to functorch, whose tensors are not plain.
    """
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"epifuse_{name}", (torch.autograd.Function,), methods)
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


class Differentiable(Operator[Call]):
    """An operator with its backward.

    A call of the backward has as fields the saved tensors, the upstream gradients, the gradients,
    and the forward's other arguments. A gradient is None if it is not wanted, and otherwise a
    Layout until `fill` has made it.

    Args:
        differentiate: Takes such a call and one of its upstream gradients, in place of `fill`.
        backward_kernel: As `kernel`, for the backward.
        backward_fields: In place of the C struct's, if that kernel takes others.
    """

    def __init__(
        self,
        description: type[Call],
        kernel: Callable[[Call], None] | None = None,
        fake: Callable[[Call], None] | None = None,
        *,
        differentiate: Callable[[Any, Tensor], None] | None = None,
        backward_kernel: Callable[[Any], None] | None = None,
        backward_fields: Container[str] = (),
    ) -> None:
        super().__init__(description, kernel, fake)
        entry = f"{description.entry}_backward"
        in_c = backward_fields or ENTRIES[entry].fields
        saved = [name for name in (*self.tensors, *self.results) if name in in_c]
        upstream = [f"d{name}" for name in self.results if f"d{name}" in in_c]
        self._learnt = [name for name in self.tensors if f"d{name}" in in_c]
        self._gradients = [f"d{name}" for name in self._learnt]
        settings = {name: kind for name, kind in self.fields.items() if name not in self.tensors}
        fields = {
            **dict.fromkeys((*saved, *upstream), Operand | None),
            **dict.fromkeys(self._gradients, Gradient),
            **settings,
        }
        facts: dict[str, Any] = {
            "__doc__": f"The backward of {self.name}.",
            "name": f"{self.name}_backward",
            "entry": entry,
            "nothing": None,  # the gradient of the call, which is the Function's first input
        }
        if description.flops is not Description.flops:
            facts["flops"] = lambda call: description.backward_flops(call)
        backward = make_dataclass(
            "Backward", fields.items(), bases=(Description,), namespace=facts, repr=False, eq=False
        )
        self._operator: Operator[Any] = Operator(backward, backward_kernel)
        self._differentiate = differentiate or self.fill

        self._saved_of, self._settings_of = getter(saved), getter(settings)
        self._learnt_of = getter(self._learnt)
        self._gradients_of = getter(("nothing", *self._gradients))
        # The results that carry gradients, and those of them that only the backward pass may use.
        self._carriers = [name for name in self.results if name not in description.constants]
        self._private = self._carriers[len(upstream) :]
        self._carriers_of = getter(self._carriers)

        self._backward = self._make_backward()
        self._apply = apply_of(self.name, self._forward, self._backward)
        torch.library.register_autograd(
            self.registered,
            self._dispatched_backward,
            setup_context=self._setup_context,
            lib=library,
        )

    def record(self, call: Call) -> tuple[Any, ...]:
        self._apply(call, *self._learnt_of(call))  # which gives the results their grad_fn in place
        return call.returned

    def _forward(self, ctx: Any, call: Call, *learnt: Tensor | None) -> tuple[Any, ...]:
        self.compute(call)
        call.returned, carriers = self.results_of(call), self._carriers_of(call)
        self._save(ctx, call, ())
        return carriers

    def _setup_context(self, ctx: Any, inputs: Any, keyword_only_inputs: Any, output: Any) -> None:
        call, ctx.learnable = self.schema.unpack(*inputs), self.schema.learnable(inputs)
        results = output if len(self.results) > 1 else [output]
        for name, result in zip(self.results, results, strict=True):
            setattr(call, name, result)
        constants = [getattr(call, name) for name in self.results if name not in self._carriers]
        ctx.mark_non_differentiable(*(each for each in constants if each is not None))
        # Something is missing under vmap, and in a program that was exported without gradients.
        self._save(ctx, call, call.lacks())

    def _dispatched_backward(self, ctx: Any, *of_results: Tensor | None) -> tuple[Any, ...]:
        upstream = dict(zip(self.results, of_results, strict=True))
        _, *gradients = self._backward(ctx, *[upstream[name] for name in self._carriers])
        of_fields = dict(zip(self._learnt, gradients, strict=True))
        return tuple(
            [*map(of_fields.get, each)] if isinstance(each, list) else of_fields.get(each)
            for each in ctx.learnable
        )

    def _save(self, ctx: Any, call: Call, lacks: tuple[str, ...]) -> None:
        if saved_tensor_hooks(True):
            keep_for_recomputation()
        layouts: list[Layout | None] = []
        for name in self._learnt:
            tensor = getattr(call, name)
            is_wanted = tensor is not None and tensor.requires_grad
            layouts.append(Layout(tensor, name in call.row_major) if is_wanted else None)
        call.drop_unneeded()
        ctx.save_for_backward(*self._saved_of(call))
        ctx.set_materialize_grads(False)
        ctx.kept = (current(), layouts, self._settings_of(call), lacks)

    def _make_backward(self) -> Callable[..., Any]:
        """Compiled autograd takes a function, but no method."""

        def backward(ctx: Any, *upstream: Tensor | None, is_resumed: bool = False) -> Any:
            """Returns None for the call, and then the gradients."""
            options, layouts, settings, lacks = ctx.kept
            if options is not current() and not is_resumed:
                return _execution.resume(
                    options, partial(backward, is_resumed=True), ctx, *upstream
                )
            if self._private:
                count = -len(self._private)
                upstream, others = upstream[:count], upstream[count:]
                for gradient in others:
                    if gradient is not None:
                        names = " and ".join(self._private)
                        raise NotImplementedError(
                            f"epifuse::{self.name} keeps {names} for its own backward pass only"
                        )
            for like in upstream:
                if like is not None:
                    break
            else:
                return (None,) * (1 + len(layouts))

            call = self._operator.description(*ctx.saved_tensors, *upstream, *layouts, *settings)
            if lacks:
                self._recompute(call, *lacks)
            self._differentiate(call, like)
            return self._gradients_of(call)

        return backward

    def _recompute(self, call: Any, flag: str, *names: str) -> None:
        setattr(call, flag, True)
        forward = self.description(*(getattr(call, name, None) for name in self.fields))
        for name, result in zip(self.results, self.run(forward), strict=True):
            if name in names:
                setattr(call, name, result)

    def fill(self, call: Any, like: Tensor) -> None:
        """Makes the wanted gradients of a backward's call, on the device of `like`."""
        backward = self._operator
        inputs = backward.tensors_of(call)
        is_plain = not is_compiling() and find_route(inputs) == KERNEL
        if not is_plain:
            backward.refuse_tangents(inputs)
        wanted = []
        for name in self._gradients:
            if (layout := getattr(call, name)) is not None:
                setattr(call, name, layout.allocate(like, is_plain))
                wanted.append(name)
        if not wanted:
            return
        run = backward.compute if is_plain else backward.dispatch
        if not torch.is_grad_enabled():
            run(call)
            return
        with torch.no_grad():  # create_graph=True
            run(call)
        tie: Any = _Undifferentiable.apply
        for name in wanted:
            setattr(call, name, tie(self.name, getattr(call, name), *inputs))
