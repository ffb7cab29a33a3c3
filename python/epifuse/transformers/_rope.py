"""The rotary position embedding, which each model has as a function of (q, k, cos, sin).

The function is tried against our kernel. The forward of a patched attention module then runs with
ours in place of that one global, so other models of its class are not affected.
"""

import functools
import inspect
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from ..torch import rope
from . import _steps, _structure
from ._devices import home, why_no_kernels
from ._guard import Stock, is_defined_in, is_dense, is_unwatched
from ._report import ABSENT, summary
from ._steps import Forward

_STOCK = Stock((torch, "cat"), (torch, "stack"), (torch, "chunk"))
_PARAMETERS = ["q", "k", "cos", "sin"]


class Rotation(NamedTuple):
    interleaved: bool
    is_partial: bool  # it takes tables that are narrower than a head
    has_half_tables: bool  # with one column for each pair of a head's
    promotes: bool  # tables that are wider than q widen the result
    hub_module: nn.Module | None  # the `kernels` package turns the function into one

    def takes(self, cos: Any, sin: Any, q: Any) -> bool:
        """Tables of [B or 1, S, r], for q of [B, H, S, D]."""
        if not (is_dense(cos) and is_dense(sin) and cos.dim() == 3 and cos.shape == sin.shape):
            return False
        (rows, tokens, width), (batch, _, length, head) = cos.shape, q.shape
        if self.has_half_tables:
            width *= 2
        return (
            (rows == 1 or rows == batch)
            and tokens == length
            and (width == head or (self.is_partial and 0 < width < head))
            and width % 2 == 0
            and cos.dtype is sin.dtype
            and (cos.dtype is q.dtype or (cos.dtype is torch.float32 and q.dtype.itemsize == 2))
            and not (cos.requires_grad or sin.requires_grad)
            and (self.hub_module is None or is_unwatched(self.hub_module))
            and _STOCK.is_intact()
        )

    def widened(self, table: Tensor) -> Tensor:
        """As our kernel takes it, with a column for each that turns."""
        return torch.cat((table, table), -1) if self.has_half_tables else table


def _agrees(function: Any, rotation: Rotation, width: int) -> bool:
    seeded = torch.Generator().manual_seed(0)
    draw = functools.partial(torch.randn, generator=seeded, dtype=torch.float32, device="cpu")
    q, k, cos, sin = draw(2, 4, 3, 16), draw(2, 5, 3, 16), *draw(2, 2, 3, width)
    tables = [rotation.widened(each)[:, None] for each in (cos, sin)]
    expected = [rope(x, *tables, interleaved=rotation.interleaved) for x in (q, k)]
    try:
        torch.testing.assert_close(list(function(q, k, cos, sin)), expected)
    except (AssertionError, IndexError, RuntimeError, TypeError, ValueError):
        return False
    return True


@functools.cache
def _try(function: Any, helpers: tuple[Any, ...], hub_module: nn.Module | None) -> Rotation | None:
    functions = function, *(helper for _, _, helper in helpers)
    if not all(map(_structure.undecorated, functions)):
        return None
    with torch.autocast("cpu", enabled=False), _disable_current_modes():
        for interleaved, has_half_tables in (False, False), (True, False), (False, True):
            found = Rotation(interleaved, False, has_half_tables, False, hub_module)
            width = 8 if has_half_tables else 16
            if _agrees(function, found, width):
                q = torch.ones(1, 1, 1, 2, dtype=torch.bfloat16, device="cpu")
                table = q[0, ..., : width // 8].float()
                promotes = function(q, q, table, table)[0].dtype is torch.float32
                is_partial = _agrees(function, found, width // 2)
                return found._replace(is_partial=is_partial, promotes=promotes)
    return None


@functools.cache
def _inside(value: Any) -> tuple[Any, list[str]]:
    """A function of transformers with a rotation's parameters, and the names of its helpers."""
    if isinstance(value, nn.Module) and is_defined_in(type(value).forward, "kernels"):
        value = inspect.getclosurevars(type(value).forward).nonlocals.get("func")
    if not is_defined_in(value, "transformers"):
        return None, []
    if inspect.getfullargspec(value).args[:4] != _PARAMETERS:
        return None, []
    names = value.__code__.co_names
    return value, [name for name in names if callable(value.__globals__.get(name))]


def helpers_of(value: Any) -> tuple[tuple[Any, str, Any], ...]:
    """What such a function calls at present, each with its Python module and name."""
    function, names = _inside(value)
    return tuple(
        [(sys.modules[function.__module__], name, function.__globals__[name]) for name in names]
    )


def recognise(value: Any) -> Rotation | None:
    """What a global of a model's file computes as things stand, if it is a rotation of ours."""
    function, _ = _inside(value)
    if function is None or not _STOCK.is_intact():
        return None
    return _try(function, helpers_of(value), None if value is function else value)


def has_no_hub_kernel(module: nn.Module) -> bool:
    """`kernelize` gives each attention module its own replacement for the function."""
    functions = module.__dict__.get("_kernel_funcs")
    return not functions or all(is_unwatched(each) for each in functions.values())


def _rotate(stock: Any, /, *arguments: Any, **keywords: Any) -> Any:
    is_plain = len(arguments) == 4 and keywords in ({}, {"unsqueeze_dim": 1})
    rotation = recognise(stock) if is_plain else None
    if rotation is None:
        return stock(*arguments, **keywords)
    q, k, cos, sin = arguments
    for x in q, k:
        is_ours = is_dense(x) and x.dim() == 4 and rotation.takes(cos, sin, x)
        if not is_ours or why_no_kernels(x.device, x.dtype):
            return stock(*arguments, **keywords)
    if rotation.promotes:
        q, k = q.to(cos.dtype), k.to(cos.dtype)
    cos, sin = (rotation.widened(each)[:, None] for each in (cos, sin))
    rotate = functools.partial(rope, cos=cos, sin=sin)
    return rotate(q, interleaved=rotation.interleaved), rotate(k, interleaved=rotation.interleaved)


@functools.cache
def _with_our_rotation(function: Any, name: str) -> Any:
    def look_up(wanted: str) -> Any:
        value = function.__globals__[wanted]
        return functools.partial(_rotate, value) if wanted == name else value

    return _structure.with_globals(function, look_up)


class Rope(NamedTuple):
    name: str  # of the function

    def run(self, forward: Forward, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        # torch.compile does better with the steps, which it fuses with their neighbours.
        bare = None if torch.compiler.is_compiling() else _structure.undecorated(forward)
        if bare and bare.old_names.isdisjoint(keywords) and has_no_hub_kernel(module):
            forward = _with_our_rotation(bare.function, self.name)
        return forward(module, *arguments, **keywords)


@functools.cache
def _called_with_tables(function: Any) -> set[str]:
    """What a function calls with two tensors, cos and sin, for heads on the second axis."""
    method = _structure.read(function)
    tables = ["cos", "sin"], ["cos", "sin", "unsqueeze_dim=1"]
    return {name for name, given in method.calls() if given[2:] in tables} if method else set()


def _name_of_rotation(module: nn.Module) -> str | None:
    bare = _structure.undecorated(_steps.stock_forward(module))
    if bare is None or _steps.step_of(module) is not None or _steps.is_bypassed(module):
        return None
    name, *others = _called_with_tables(bare.function) or [""]
    return name if not others and recognise(bare.function.__globals__.get(name)) else None


def is_in(model: nn.Module) -> bool:
    return any("Rotary" in type(module).__name__ for module in model.modules())


def install(model: nn.Module) -> str:
    reasons = []
    for module in model.modules():
        if module._modules and (name := _name_of_rotation(module)):
            _steps.install(module, Rope(name))
            reason = None if has_no_hub_kernel(module) else "a kernel from the Hub computes it"
            reasons.append(reason or why_no_kernels(home(module), torch.float32))
    return summary(reasons, "its function is not one that we know" if is_in(model) else ABSENT)
