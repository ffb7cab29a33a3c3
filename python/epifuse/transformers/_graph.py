"""The place of deferred logits in autograd's graph, which a fused loss goes around."""

import inspect
import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ._deferred import Arguments, Keywords
from ._guard import is_defined_in
from ._operands import Operands

Step = tuple[Callable[..., Tensor], Arguments, Keywords]
Steps = tuple[Step, ...]


def applied(steps: Steps, logits: Tensor) -> Tensor:
    for function, arguments, keywords in steps:
        logits = function(logits, *arguments, **keywords)
    return logits


def replay(hidden: Tensor, weight: Tensor, bias: Tensor | None, steps: Steps) -> Tensor:
    bias = None if bias is None else bias.to(hidden.dtype)
    return applied(steps, functional.linear(hidden, weight.to(hidden.dtype), bias))


def first_watched(watched: list[Any], steps: Steps) -> Any:
    """Logits on the way of these steps whose gradient somebody waits for, or None."""
    for logits in watched:
        if len(logits.steps) <= len(steps) and all(map(operator.is_, logits.steps, steps)):
            return logits
    return None


def is_in_function() -> bool:
    """Whether this is the forward of an `autograd.Function`, which turns forward mode off."""
    if torch.compiler.is_compiling() or torch.is_inference_mode_enabled():
        return False
    return not torch._C._is_fwd_grad_enabled()


def is_in_ddp() -> bool:
    """Whether that function is the identity through which DDP passes a model's outputs."""
    frame: Any = inspect.currentframe()
    while frame.f_code.co_name != "forward" and frame.f_back:
        frame = frame.f_back
    return bool(frame.f_globals.get("__name__") == "torch.nn.parallel.distributed")


def is_fsdps(hook: Any) -> bool:
    function = getattr(hook, "func", hook)
    return is_defined_in(getattr(function, "__func__", function), "torch.distributed")


class _Rerouted(torch.autograd.Function):
    """Sends a fused loss's gradient through the logits, if somebody waits for it there."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, watched: list[Any], steps: Steps, *_: Any) -> Tensor:
        ctx.watched, ctx.steps = watched, steps
        return loss.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        logits = first_watched(ctx.watched, ctx.steps)
        if logits is None:
            return gradient, None, None, None, None, None
        with torch.enable_grad():
            loss = applied(ctx.steps[len(logits.steps) :], logits.materialize())
        operands, needed = logits.operands, ctx.needs_input_grad[3:]
        inputs = list(itertools.compress((operands.hidden, *operands.parameters()), needed))
        found = iter(torch.autograd.grad(loss, inputs, gradient, retain_graph=True))
        return None, None, None, *(next(found) if is_needed else None for is_needed in needed)


reroute: Callable[..., Tensor] = _Rerouted.apply


class _Connected(torch.autograd.Function):
    """Gives the logits a place in the graph, for a caller's own `autograd.Function` to find."""

    @staticmethod
    def forward(
        ctx: Any, operands: Operands, steps: Steps, make: Callable[[], Tensor], *_: Any
    ) -> Any:
        ctx.operands, ctx.steps = operands, steps
        ctx.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * 6
        operands, needed = ctx.operands, ctx.needs_input_grad[3:]
        for hook in operands.sharding_hooks.values():
            hook(gradient)
        leaves: list[Any] = [
            None if each is None else each.detach().requires_grad_(is_needed)
            for each, is_needed in zip(
                (operands.hidden, *operands.parameters()), needed, strict=True
            )
        ]
        with torch.enable_grad():
            logits = replay(leaves[0], leaves[1], leaves[2], ctx.steps)
        logits.backward(gradient)
        return (None,) * 3 + tuple(None if leaf is None else leaf.grad for leaf in leaves)


connect: Callable[..., Tensor] = _Connected.apply
