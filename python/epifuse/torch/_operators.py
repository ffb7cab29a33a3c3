"""A registered operator from its description: the schema, kernel, fake kernel and three routes.

    shortcut     eager, no gradients, one result     native/shortcut.c does the whole call
    plain        eager, on plain tensors             the kernel, in an autograd Function if need be
    dispatcher   modes, subclasses and compilers     torch.ops.epifuse.NAME

A small call takes about twice as long on the second as on the first, and six times on the third.
"""

import dataclasses
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _execution, _native
from .._arguments import check_number
from .._descriptions.base import Description
from .._execution import current
from .._native import find_route
from . import _results
from ._eager import RUNTIME, is_compiling, knows_forward_level
from ._guarded_options import guarded_options
from ._operands import is_dtensor, needs_gradient

Call = TypeVar("Call", bound=Description)

KERNEL, AUTOGRAD, DISPATCHER = range(3)  # the answers of find_route
OPERATORS: list["Operator[Any]"] = []

library = torch.library.Library("epifuse", "FRAGMENT")


def getter(names: Iterable[str]) -> Callable[[Any], tuple[Any, ...]]:
    """As attrgetter, but it gives a tuple of any length, and torch.compile traces it."""
    return eval(f"lambda call: ({''.join(f'call.{name}, ' for name in names)})")  # type: ignore[no-any-return]


def _fields(description: Any) -> dict[str, str]:
    """Their names and annotations."""
    return {each.name: str(each.type) for each in dataclasses.fields(description)}


def _parameter(name: str, annotation: str) -> str:
    """In the language of PyTorch's schemas."""
    if annotation == "Gradient":
        return f"Tensor({name}!)? {name}"
    if annotation.startswith("list["):
        return f"{annotation[len('list[') : -1]}[] {name}"
    return f"{annotation.replace(' | None', '?')} {name}"


class Operator(Generic[Call]):
    """epifuse::NAME(the description's fields..., *, options). Its kernel takes any strides.

    `options` is the text of the options to run under, or None for those of the running thread.

    Args:
        kernel: Sets a call's results, where it takes more than to allocate them and call C.
    """

    def __init__(
        self, description: type[Call], kernel: Callable[[Call], None] | None = None
    ) -> None:
        self.description = description
        self.name, self.results = description.name, description.results
        self.fields = _fields(description)
        kinds = {name: kind.removesuffix(" | None") for name, kind in self.fields.items()}
        self.tensors = [name for name, kind in kinds.items() if kind == "Tensor"]
        self._numbers = [name for name, kind in kinds.items() if kind in ("int", "float", "SymInt")]
        self.arguments_of, self.tensors_of = getter(self.fields), getter(self.tensors)
        self.results_of = getter(self.results)
        # The dispatcher wants a single result bare, and None for none.
        self._returned = attrgetter(*self.results) if self.results else lambda call: None
        self.compute = kernel or self._make_kernel()
        self.registered = self._register()
        OPERATORS.append(self)

    def _make_kernel(self) -> Callable[[Call], None]:
        native, has_results = _native.operators[self.description.entry], bool(self.results)

        def kernel(call: Call) -> None:
            if has_results:
                call.allocate(_results)
            native(current(), RUNTIME, call.__dict__)

        return kernel

    def _register(self) -> Any:
        parameters = ", ".join(map(_parameter, self.fields, self.fields.values()))
        results = ", ".join("Tensor" for _ in self.results)
        schema = f"{self.name}({parameters}, *, str? options=None) -> ({results})"
        library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        for backend in "CPU", "CUDA":
            library.impl(self.name, self._kernel, backend)
        torch.library.register_fake(f"epifuse::{self.name}", self._fake, lib=library)
        return getattr(torch.ops.epifuse, self.name).default

    def _kernel(self, *arguments: object, options: str | None = None) -> Any:
        call = self.description(*arguments)
        if options is None or options == current().text:
            self.compute(call)
        else:
            _execution.resume(_execution.parse(options), self.compute, call)
        return self._returned(call)

    def _fake(self, *arguments: object, options: str | None = None) -> Any:
        """The C library's checks do not reach here, so the commonest are repeated."""
        # One meta tensor among real ones leads here too, and must not get an unwritten result.
        devices = {str(each.device) for each in arguments if isinstance(each, Tensor)}
        if len(devices) > 1:
            raise ValueError(f"{self.name}: the tensors are on {' and '.join(sorted(devices))}")
        call = self.description(*arguments)
        call.allocate(_results)
        for name in call.contracted[1:]:
            _check_contraction(call, call.contracted[0], name)
        return self._returned(call)

    def dispatch(self, call: Call) -> tuple[Any, ...]:
        for name in self._numbers:  # the dispatcher would make a number of a bool
            check_number(self.name, name, getattr(call, name))
        arguments, options = self.arguments_of(call), guarded_options.text
        if is_compiling() and not (options or needs_gradient(arguments)):
            results = self.registered(*arguments)  # a microsecond less, and the guard sees to it
        else:
            results = self.registered(*arguments, options=options)
        return (results,) if len(self.results) == 1 else results

    def record(self, call: Call) -> tuple[Any, ...]:
        """Runs a plain call that autograd must see."""
        return self.dispatch(call)

    def run(self, call: Call) -> tuple[Any, ...]:
        """Returns the results, and None for those that were not wanted. It uses `call` up."""
        tensors = self.tensors_of(call)
        route = DISPATCHER if is_compiling() else find_route(tensors)
        if route == KERNEL:
            self.compute(call)
            return self.results_of(call)
        if route == AUTOGRAD:
            call.expect_backward()
            return self.record(call)

        self.refuse_tangents(tensors)
        if any(map(is_dtensor, tensors)):
            from ._sharding_rules import run_sharded

            return run_sharded(self, call)
        if needs_gradient(tensors):
            call.expect_backward()
        return self.dispatch(call)

    def refuse_tangents(self, tensors: Iterable[Tensor | None]) -> None:
        """PyTorch would drop the tangents of a registered operator without a word."""
        if knows_forward_level and forward_ad._current_level < 0:
            return
        for tensor in tensors:
            if tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None:
                raise NotImplementedError(f"epifuse::{self.name} has no forward-mode derivative")


def shortcut(description: type[Description]) -> Callable[..., Tensor | None]:
    """Takes the description's first fields, and returns its first result or None to decline."""
    return _native.shortcut(
        description.entry,
        description.shortcut_rule,
        description.results[0],
        tuple(_fields(description)),
        description.operands,
        description.promotes,
    )


def _check_contraction(call: Description, first: str, second: str) -> None:
    a, b = getattr(call, first).shape, getattr(call, second).shape
    torch._check_value(
        a[-1] == b[-1],
        lambda: (
            f"{call.name}: {first} {list(a)} and {second} {list(b)} differ in their last extent"
        ),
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
