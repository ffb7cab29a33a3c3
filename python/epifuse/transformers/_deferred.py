"""Tensors that are computed only if somebody uses their values.

A deferred tensor has the shape, dtype and device of the real one, and no memory. Our kernels use
what it knows about itself: the rule behind a mask, or the hidden states behind the logits. Any
other function gets the real tensor, so the model's own code can run whole around it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._guards import CompileContext

Kind = TypeVar("Kind", bound="Deferred")
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_ATTRIBUTES = ("shape", "dtype", "device", "ndim", "layout", "is_cuda", "is_cpu", "is_meta")
_FLAGS = ("is_nested", "is_sparse", "is_quantized", "is_mkldnn", "itemsize")
_METHODS = ("size", "dim", "numel", "is_floating_point", "is_complex", "element_size", "__len__")
_CONVERSIONS = (Tensor.to, Tensor.float, Tensor.double, Tensor.contiguous)
_METADATA = (
    *(getattr(Tensor, name).__get__ for name in (*_ATTRIBUTES, *_FLAGS)),
    *(getattr(Tensor, name) for name in _METHODS),
    torch.is_floating_point,
)


def real(value: Any) -> Any:
    """The value, with the real tensor in place of each deferred one inside it."""
    if isinstance(value, Deferred):
        return value.materialize()
    if type(value) in (tuple, list):
        return type(value)([real(each) for each in value])
    if type(value) is dict:
        return {name: real(each) for name, each in value.items()}
    return value


def _is_inspected() -> bool:
    """Whether torch.compile is looking at the layout of an input, rather than tracing its uses."""
    return not torch.compiler.is_dynamo_compiling() and CompileContext.try_get() is not None


class Deferred(Tensor):
    _recipe: tuple[Callable[..., Tensor], Arguments, Keywords]
    _records_gradients: bool
    _value: Tensor | None

    @property
    def is_deferred(self) -> bool:
        return self._value is None

    def compute(self) -> Tensor:
        """As it would have been when it was deferred, whatever the modes are now."""
        function, arguments, keywords = self._recipe
        if torch.compiler.is_compiling():
            return function(*arguments, **keywords)
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(self._records_gradients),
            torch.autocast(self.device.type, enabled=False),
        ):
            return function(*arguments, **keywords)

    def materialize(self) -> Tensor:
        if self._value is None:
            self._value = self.compute()
        return self._value

    def absorb(self, function: Any, arguments: Arguments, keywords: Keywords) -> Any:
        """The result of `function(self, ...)` if that needs no values, or else NotImplemented."""
        return NotImplemented

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Arguments = (), keywords: Keywords | None = None
    ) -> Any:
        keywords = keywords or {}
        first = arguments[0] if arguments else None
        if isinstance(first, Deferred) and first._value is None:
            if function in _METADATA or _is_inspected():
                with torch._C.DisableTorchFunctionSubclass():
                    return function(*arguments, **keywords)
            result = first.absorb(function, arguments[1:], keywords)
            if result is not NotImplemented:
                return result
        return function(*real(arguments), **real(keywords))


def placeholder(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Some steps of a compiled graph never ask a subclass, so there it holds NaN, or else true."""
    if torch.compiler.is_compiling():
        value = math.nan if dtype.is_floating_point else True
        return torch.full((), value, dtype=dtype, device=device).expand(shape)
    return torch.empty_strided(shape, (0,) * len(shape), dtype=dtype, device=device)


def defer(
    kind: type[Kind],
    like: Tensor,
    function: Callable[..., Tensor],
    /,
    *arguments: Any,
    **keywords: Any,
) -> Kind:
    """`function(...)`, which gives a tensor with the shape, dtype and device of `like`."""
    deferred = like if isinstance(like, kind) else like.as_subclass(kind)
    deferred._value = None
    deferred._recipe = (function, arguments, keywords)
    deferred._records_gradients = torch.is_grad_enabled()
    return deferred


def conversion(tensor: Tensor, function: Any, arguments: Arguments, keywords: Keywords) -> Any:
    """The dtype that `function` gives `tensor`, if it is a conversion that keeps the device."""
    if function not in _CONVERSIONS or keywords.get("copy"):
        return None
    empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    converted = function(empty, *real(arguments), **keywords)
    return converted.dtype if converted.device == empty.device else None
