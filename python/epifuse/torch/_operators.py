"""A registered operator from its description: the schema, kernel, fake kernel and three routes.

    shortcut     eager, no gradients, one result     native/shortcut.c does the whole call
    plain        eager, on plain tensors             the kernel, in an autograd Function if need be
    dispatcher   modes, subclasses and compilers     torch.ops.epifuse.NAME

A small call takes about twice as long on the second as on the first, and six times on the third.
"""

import array
import dataclasses
from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _execution, _native
from .._arguments import check_number
from .._execution import current
from .._native import find_route
from .._ops.description import Description, Written
from .._ops.description import Tensor as Operand
from .._structs import ENTRIES
from . import _results
from ._eager import is_compiling, knows_forward_level
from ._guarded_options import guarded_options
from ._operands import autocast, is_autocast, is_dtensor, needs_gradient, promoted, require_type
from ._schemas import TYPES, getter, schema_of

Call = TypeVar("Call", bound=Description)

KERNEL, AUTOGRAD, DISPATCHER = range(3)  # the answers of find_route
OPERATORS: list["Operator[Any]"] = []

library = torch.library.Library("epifuse", "FRAGMENT")


class Operator(Generic[Call]):
    """epifuse::NAME(the description's fields..., *, options). Its kernel takes any strides.

    `options` is the text of the options to run under, or None for those of the running thread.

    Args:
        kernel: Sets a call's results, where it takes more than to allocate them and call C.
        fake: Likewise for fake tensors, where it takes more than to allocate them.
    """

    # Takes a tuple of the description's first fields. Returns the first result, or None to decline.
    shortcut: Callable[[tuple[Any, ...]], Tensor | None]

    def __init__(
        self,
        description: type[Call],
        kernel: Callable[[Call], None] | None = None,
        fake: Callable[[Call], None] | None = None,
    ) -> None:
        self.description = description
        self.name, self.results = description.name, description.results
        self.fields = {each.name: each.type for each in dataclasses.fields(cast(Any, description))}
        kinds = {name: TYPES[kind].removesuffix("?") for name, kind in self.fields.items()}
        self.tensors = [
            name for name, kind in kinds.items() if kind == "Tensor" or self.fields[name] == Written
        ]
        self._required = [name for name, kind in self.fields.items() if kind == Operand]
        self._numbers = [name for name, kind in kinds.items() if kind in ("int", "float", "SymInt")]
        self._promotes_of = getter(description.promotes)
        self.schema, self.tensors_of = schema_of(description, self.fields), getter(self.tensors)
        self.results_of = getter(self.results)
        # The dispatcher wants a single result bare, and None for none.
        self._returned = attrgetter(*self.results) if self.results else lambda call: None
        self.compute = kernel or self._make_kernel()
        self._allocate = fake or (lambda call: call.allocate(_results))
        if description.shortcut_rule is not None:
            self.shortcut = partial(_native.shortcut, _shortcut(description, [*self.fields]))
        self.registered = self._register()
        OPERATORS.append(self)

    def _make_kernel(self) -> Callable[[Call], None]:
        native, has_results = ENTRIES[self.description.entry].call, bool(self.results)

        def kernel(call: Call) -> None:
            if has_results:
                call.allocate(_results)
            native(current(), call.__dict__)

        return kernel

    def _register(self) -> Any:
        parameters = ", ".join(self.schema.parameters)
        results = ", ".join("Tensor" for _ in self.results)
        schema = f"{self.name}({parameters}, *, str? options=None) -> ({results})"
        library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        for backend in "CPU", "CUDA":
            library.impl(self.name, self._kernel, backend)
        torch.library.register_fake(f"epifuse::{self.name}", self._fake, lib=library)
        return getattr(torch.ops.epifuse, self.name).default

    def _kernel(self, *arguments: object, options: str | None = None) -> Any:
        call = self.schema.unpack(*arguments)
        if options is None or options == current().text:
            self.compute(call)
        else:
            _execution.resume(_execution.parse(options), self.compute, call)
        return self._returned(call)

    def _fake(self, *arguments: object, options: str | None = None) -> Any:
        """The C library's checks do not reach here, so the commonest are repeated."""
        # One meta tensor among real ones leads here too, and must not get an unwritten result.
        call = self.schema.unpack(*arguments)
        devices = {str(each.device) for each in vars(call).values() if isinstance(each, Tensor)}
        if len(devices) > 1:
            raise ValueError(f"{self.name}: the tensors are on {' and '.join(sorted(devices))}")
        self._allocate(call)
        for name in call.contracted[1:]:
            _check_contraction(call, call.contracted[0], name)
        return self._returned(call)

    def dispatch(self, call: Call) -> tuple[Any, ...]:
        for name in self._numbers:  # the dispatcher would make a number of a bool
            check_number(self.name, name, getattr(call, name))
        arguments, options = self.schema.pack(call), guarded_options.text
        if is_compiling() and not (options or needs_gradient(self.tensors_of(call))):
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

        self._check_types(call, self.tensors)
        self.refuse_tangents(tensors)
        if any(map(is_dtensor, tensors)):
            from ._sharding_rules import run_sharded

            return run_sharded(self, call)
        if needs_gradient(tensors):
            call.expect_backward()
        return self.dispatch(call)

    def _check_types(self, call: Call, optional: Iterable[str]) -> None:
        for name in optional:
            if (value := getattr(call, name)) is not None:
                require_type(self.name, name, value)

    def prepare(self, call: Call) -> None:
        """Refuses a call that lacks a tensor, and casts its factors as autocast wants them."""
        for name in self._required:
            if not isinstance(value := getattr(call, name), Tensor):
                require_type(self.name, name, value)
        if call.factors and is_autocast(getattr(call, call.factors[0])):
            for name in call.factors:
                if isinstance(factor := getattr(call, name), Tensor):
                    setattr(call, name, autocast(self.name, factor))

    def apply(self, arguments: Any, lse: bool = False, remainder: bool = False) -> Tensor | Any:
        """What `shortcut` does, for any call.

        Returns the first result; with `lse` the first two, and with `remainder` all.
        """
        call: Any = self.description(*arguments)
        self.prepare(call)
        first = getattr(call, call.operands[0])
        if "dtype" in self.fields and call.dtype is None:
            self._check_types(call, call.promotes)
            call.dtype = promoted(first, self._promotes_of(call)) if call.promotes else first.dtype
        if lse or remainder:
            call.keep_lse = True
        is_vector = first.dim() == 1 and call.lift_vector()
        results = self.run(call)
        if is_vector:
            results = tuple(
                each if each is None else each.squeeze(-2 if name == "y" else -1)
                for name, each in zip(self.results, results, strict=True)
            )
        return results if remainder else results[:2] if lse else results[0]

    def refuse_tangents(self, tensors: Iterable[Tensor | None]) -> None:
        """PyTorch would drop the tangents of a registered operator without a word."""
        if knows_forward_level and forward_ad._current_level < 0:
            return
        for tensor in tensors:
            if tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None:
                raise NotImplementedError(f"epifuse::{self.name} has no forward-mode derivative")


def _shortcut(description: Any, fields: list[str]) -> bytes:
    """The struct of native/shortcut.c."""
    entry, dtype_place = ENTRIES[description.entry], [*fields, "dtype"].index("dtype")
    operands, promotes = (
        (*each, "", "")[:2] for each in (description.operands, description.promotes)
    )
    names = (description.results[0], *operands, *promotes, *fields)
    addresses = (entry.addresses.get(name, 0) for name in names)
    return array.array(
        "Q", (entry.index, description.shortcut_rule, dtype_place, *addresses)
    ).tobytes()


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
