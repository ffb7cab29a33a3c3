"""Logits that are still the hidden states and the head's weight.

They absorb what models do between the head and the loss: a scale, a softcap, a bias, a cast, and
reshaping or slicing of the tokens. `cross_entropy` of them is the fused loss. Any other use
computes them, by the very steps that they absorbed.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.hooks import RemovableHandle

from ..torch import linear_cross_entropy
from . import _graph
from ._deferred import Arguments, Deferred, Keywords, conversion, defer, real
from ._graph import Step, Steps
from ._guard import is_dense
from ._operands import Operands, with_gradient_to

_CROSS_ENTROPY = functional.cross_entropy
_PRODUCTS = (Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul)
_QUOTIENTS = (Tensor.div, Tensor.__truediv__, torch.div)
_SUMS = (Tensor.add, Tensor.__add__, torch.add)


class Formula(NamedTuple):
    """scale * z, or cap * tanh(scale * z), where z = hidden @ weight.T + bias + added."""

    hidden: Tensor
    added: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None

    def times(self, factor: float) -> "Formula":
        hidden, added, scale, cap = self
        if cap is None:
            return Formula(hidden, added, scale * factor)
        return Formula(hidden, added, scale, cap * factor)


def _compute(operands: Operands, steps: Steps) -> Tensor:
    earlier = _graph.first_watched(operands.watched, steps[:-1]) if steps else None
    if earlier is not None:
        return _graph.applied(steps[len(earlier.steps) :], earlier.materialize())
    return _graph.replay(operands.hidden, *operands.parameters(), steps)


def _keeps_classes(index: Any, rank: int) -> bool:
    """Whether an index of logits picks only among the tokens."""
    items = index if isinstance(index, tuple) else (index,)
    if any(item is Ellipsis for item in items):
        return isinstance(items[-1], slice) and items[-1] == slice(None)
    is_plain = all(isinstance(item, (int, slice)) for item in items)
    return is_plain and (len(items) < rank or items[-1] == slice(None))


class Logits(Deferred):
    operands: Operands
    formula: Formula
    steps: Steps
    is_ddps: bool  # it came out of DDP's identity, whose backward pass must run

    def needs_gradient(self) -> bool:
        inputs = (self.operands.hidden, self.operands.weight, self.operands.bias)
        return self._records_gradients and any(
            each is not None and each.requires_grad for each in inputs
        )

    def followed(self, result: Tensor) -> Tensor:
        """What is computed in place of these logits, made known to FSDP and DDP."""
        return self.operands.hooked(
            with_gradient_to(result, result, self) if self.is_ddps else result
        )

    def compute(self) -> Tensor:
        value = super().compute()
        if torch.compiler.is_compiling() or not value.requires_grad:
            return value
        with torch.inference_mode(False), torch.enable_grad():
            return self.followed(value)

    def materialize(self) -> Tensor:
        if self._value is None and self.operands.history:
            self._catch_up()
        # A function that returned our own tensor would become its history.
        value = super().materialize()
        return value.detach() if _graph.is_in_function() else value

    def _catch_up(self) -> None:
        """The model's forward may be about to write to logits, which their views have to see.

        So every step that it has taken is taken now, each from the real tensor before it.
        """
        history, self.operands.history = self.operands.history, []
        for before, after in history:
            after._recipe = (_graph.applied, (after.steps[-1:], before.materialize()), {})
            after.materialize()

    def _after(self, step: Step, formula: Formula, dtype: torch.dtype) -> "Logits":
        records = self._records_gradients and torch.is_grad_enabled()
        logits = _deferred(self.operands, formula, (*self.steps, step), dtype, records)
        if self.operands.is_in_forward:
            self.operands.history.append((self, logits))
        return logits

    def kernel_arguments(self) -> tuple[Tensor, Tensor, Tensor | None, Keywords]:
        """The hidden states, weight, bias and keywords for `linear_logprobs` and its like."""
        hidden, added, scale, cap = self.formula
        weight, bias = self.operands.for_kernel()
        if added is not None:
            bias = added if bias is None else bias + added
        return hidden, weight, bias, {"logit_scale": scale * (cap or 1.0), "softcap": cap}

    def _loss(self, target: Tensor, **keywords: Any) -> Any:
        legacy = [keywords.pop(name, None) for name in ("size_average", "reduce")]
        if self.dim() != 2 or target.is_floating_point() or legacy != [None, None]:
            return NotImplemented
        hidden, weight, bias, scaling = self.kernel_arguments()
        is_autocast = torch.is_autocast_enabled(self.device.type)
        dtype = torch.promote_types(self.dtype, torch.float32) if is_autocast else self.dtype
        loss = linear_cross_entropy(
            hidden, weight, target, linear_bias=bias, out_dtype=dtype, **scaling, **keywords
        )
        return self.followed(self._reroutable(loss, target, keywords))

    def _reroutable(self, loss: Tensor, target: Tensor, keywords: Keywords) -> Tensor:
        if torch.compiler.is_compiling() or not loss.requires_grad:
            return loss
        operands, steps = self.operands, (*self.steps, (_CROSS_ENTROPY, (target,), keywords))
        inputs = (operands.hidden, operands.weight, operands.bias)
        return _graph.reroute(loss, operands.watched, steps, *inputs)

    def _formula_after(self, function: Any, arguments: Arguments) -> Formula | None:
        formula = self.formula
        first: Any = arguments[0] if arguments else None
        (hidden, added, scale, cap), classes = formula, self.shape[-1]
        if function in (torch.tanh, Tensor.tanh) and cap is None:
            return Formula(hidden, added, scale, 1.0)
        if isinstance(first, (int, float)) and 0 < first < math.inf:
            if function in _PRODUCTS:
                return formula.times(first)
            if function in _QUOTIENTS:
                return formula.times(1 / first)
        is_first_sum = function in _SUMS and is_dense(first) and not self.steps
        if is_first_sum and first.shape in ((classes,), (1, classes)) and first.dtype is self.dtype:
            return Formula(hidden, first.flatten())
        if function in (Tensor.view, Tensor.reshape):
            shape = first if isinstance(first, (tuple, list)) else arguments
            if len(shape) > 1 and shape[-1] == classes:
                return Formula(hidden.reshape(*shape[:-1], hidden.shape[-1]), added, scale, cap)
        if function is Tensor.__getitem__ and _keeps_classes(first, self.dim()):
            return Formula(hidden[first], added, scale, cap)
        return None

    def _for_ddp(self) -> "Logits":
        records = self._records_gradients
        twin = _deferred(self.operands, self.formula, self.steps, self.dtype, records, type(self))
        twin.is_ddps = True
        return twin

    def absorb(self, function: Any, arguments: Arguments, keywords: Keywords) -> Any:
        operands = self.operands
        # What DDP, FSDP and Accelerate do to every output of a model.
        if function == Tensor.requires_grad.__get__:  # type: ignore[attr-defined]
            return self.needs_gradient()
        if function == Tensor.grad_fn.__get__:  # type: ignore[union-attr]
            with torch._C.DisableTorchFunctionSubclass():
                return self.grad_fn or (operands.hidden.grad_fn if self.needs_gradient() else None)
        if function == Tensor._base.__get__:  # type: ignore[union-attr]
            return None
        if function is Tensor.register_hook and _graph.is_fsdps(arguments[0]):
            handle = RemovableHandle(operands.sharding_hooks)
            operands.sharding_hooks[handle.id] = arguments[0]
            return handle
        if _graph.is_in_function():
            return (
                self._for_ddp()
                if function is Tensor.clone and _graph.is_in_ddp()
                else NotImplemented
            )
        dtype = conversion(self, function, arguments, keywords)
        may_copy = function is Tensor.contiguous and operands.is_in_forward  # as of a slice
        if dtype is self.dtype and not may_copy:
            return self
        step = (function, arguments, keywords)
        if dtype is not None and dtype.is_floating_point and not self.is_ddps:
            return self._after(step, self.formula, dtype)

        # A caller may write through a view, or change an operand, so theirs see real logits.
        if not operands.is_in_forward:
            return NotImplemented
        if function is _CROSS_ENTROPY and len(arguments) == 1:
            return self._loss(arguments[0], **keywords)
        formula = None if keywords else self._formula_after(function, arguments)
        return NotImplemented if formula is None else self._after(step, formula, self.dtype)


class _EagerLogits(Logits):
    """Also serves what goes around `__torch_function__`: C++ code, and `torch.tensor(logits)`."""

    def retain_grad(self) -> None:
        self.operands.watched.append(self)
        self.materialize().retain_grad()

    def register_hook(self, hook: Any) -> Any:
        if not _graph.is_fsdps(hook):
            self.operands.watched.append(self)
        return super().register_hook(hook)  # type: ignore[no-untyped-call]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, arguments: Arguments = (), keywords: Keywords | None = None
    ) -> Any:
        return function(*real(arguments), **real(keywords or {}))


class _CompiledLogits(Logits):
    """Have no place in the graph: torch.compile would fill their gradient with zeros."""

    def materialize(self) -> Tensor:
        if _graph.is_in_function() and self.needs_gradient():
            raise RuntimeError(
                "an autograd.Function cannot take the logits of a compiled call with labels as they"
                " are: pass logits.clone(), or call the model with skip_logits=False"
            )
        return super().materialize()


def _deferred(
    operands: Operands,
    formula: Formula,
    steps: Steps,
    dtype: torch.dtype,
    records_gradients: bool,
    kind: type[Logits] = _EagerLogits,
) -> Logits:
    shape = (*formula.hidden.shape[:-1], operands.weight.shape[0])
    logits: Logits
    if torch.compiler.is_compiling() or kind is _CompiledLogits:
        like = operands.hidden.new_full((), math.nan, dtype=dtype).expand(shape)
        logits = defer(_CompiledLogits, like, _compute, operands, steps)
    else:
        inputs = (operands.hidden, operands.weight, operands.bias)
        make = functools.partial(
            Tensor._make_wrapper_subclass, kind, shape, dtype=dtype, device=inputs[0].device
        )
        like = _graph.connect(operands, steps, make, *inputs)
        logits = defer(_EagerLogits, like, _compute, operands, steps)
        operands.keep_for(logits)
    logits.operands, logits.formula, logits.steps = operands, formula, steps
    logits._records_gradients, logits.is_ddps = records_gradients, False
    return logits


def deferred_logits(operands: Operands) -> Logits:
    return _deferred(
        operands, Formula(operands.hidden), (), operands.hidden.dtype, torch.is_grad_enabled()
    )
