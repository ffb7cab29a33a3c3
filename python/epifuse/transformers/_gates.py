"""What an experts module does between its two products, from the source of its `_apply_gate`."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from .._arguments import Activation, Joining
from . import _activations, _structure
from ._guard import Stock

_SPLITS: dict[Joining, str] = {
    "halves": "X.chunk(2, dim=-1)",
    "interleaved": "(X[..., ::2], X[..., 1::2])",
}
_CLAMPED_GATES = ("{}.clamp(max=self.LIMIT)", "{}.clamp(min=None, max=self.LIMIT)")
_CLAMPED_VALUE = "{}.clamp(min=-self.LIMIT, max=self.LIMIT)"
# Without an ACTIVATION it is SiLU. Those with a SCALE are gpt-oss's, and add 1 to the value.
_FORMULAS = (
    "self.ACTIVATION({gate}) * {value}",
    "F.silu({gate}) * {value}",
    "({value} + 1) * ({gate} * torch.sigmoid({gate} * self.SCALE))",
    "({value} + 1.0) * ({gate} * torch.sigmoid({gate} * self.SCALE))",
)
_SILU = Stock((functional, "silu"), (torch, "sigmoid"))


class Gate(NamedTuple):
    """The fields of `experts`, in their order."""

    activation: Activation
    joining: Joining | None = None
    limit: float | None = None
    gate_scale: float = 1.0
    value_offset: float = 0.0


def _patterns() -> Iterator[tuple[str, Joining]]:
    for joining, split in _SPLITS.items():
        gate, value = f"{split}[0]", f"{split}[1]"
        clamped = [(each.format(gate), _CLAMPED_VALUE.format(value)) for each in _CLAMPED_GATES]
        for first, second in (gate, value), *clamped:
            for formula in _FORMULAS:
                yield formula.format(gate=first, value=second), joining


@functools.cache
def _read(function: Any) -> tuple[Any, ...] | None:
    method = _structure.read(function)
    if method is None or hasattr(function, "__wrapped__") or method.parameters[:1] != ["self"]:
        return None
    for name, module in ("F", functional), ("torch", torch):
        if name in method.names and function.__globals__.get(name) is not module:
            return None
    for pattern, joining in _patterns():
        found = method.returns(pattern)
        if found is not None and ("F.silu" not in pattern or "F" in method.names):
            return joining, *map(found.get, ("ACTIVATION", "LIMIT", "SCALE"))
    return None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _form_of(function: Any) -> tuple[Any, ...] | None:
    """The joining, and the attributes with the activation, the limit and the scale."""
    return _read(function)


def _is_positive(number: Any) -> bool:
    return type(number) in (int, float) and 0 < number < math.inf


def gate_of(module: Any) -> Gate | None:
    """None unless the module's gate is one that our kernels have, and nobody is watching it."""
    if not module.has_gate:
        name = _activations.name_of(getattr(module, "act_fn", None))
        return None if name is None else Gate(name)
    form = None if "_apply_gate" in module.__dict__ else _form_of(type(module)._apply_gate)
    if form is None:
        return None
    joining, activation, limit_name, scale_name = form
    if activation:
        name = _activations.name_of(getattr(module, activation, None))
    else:
        name = "silu" if _SILU.is_intact() else None
    limit = getattr(module, limit_name, None) if limit_name else None
    scale: Any = getattr(module, scale_name, None) if scale_name else 1.0
    if name is None or not _is_positive(scale) or (limit_name and not _is_positive(limit)):
        return None
    return Gate(name, joining, limit, scale, 1.0 if scale_name else 0.0)
