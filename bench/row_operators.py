"""Softmax, the gates and the loss, whose speed is that of memory. Whole outputs are checked."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import epifuse.torch

from .accuracy import Expected
from .problems import Contender, Function, Problem, step
from .rows import Row

# In f32, an exponential's error is that of a sum of so many terms.
EXPONENTIAL_TERMS = 64


class RowOperator(Problem):
    """y = f(x, *constants) along `axis`. For *_backward, only the backward pass is timed."""

    def __init__(self, row: Row, y_shape: Sequence[int], constants: Sequence[Tensor] = ()) -> None:
        super().__init__(row)
        self.axis: int = row.options.get("axis", -1)
        self.backward = self.retains_graph = row.operator.endswith("_backward")
        self.x = self.random(*row.shape)
        self.y_dtype = torch.float32 if row.options.get("to_f32") else None
        self.inputs = (self.x, *constants)
        if self.backward:
            self.inputs += (self.random(*y_shape).to(self.y_dtype or self.x.dtype),)

    def timed(self, function: Function, inputs: Sequence[Tensor]) -> Contender:
        if not self.backward:
            return lambda: function(*inputs)
        x = inputs[0].detach().requires_grad_()
        y = function(x, *inputs[1:-1])
        return lambda: torch.autograd.grad(y, x, inputs[-1], retain_graph=True)

    @abstractmethod
    def fused(self, *inputs: Tensor) -> Tensor: ...

    def ours(self, *inputs: Tensor) -> Contender:
        return self.timed(lambda *inputs: (self.fused(*inputs),), inputs)


class Softmax(RowOperator):
    """The options `bias` and `mask` give their shapes. A mask hides about a sixth of the scores."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self.log = bool(row.options.get("log"))
        self.scale: float = row.options.get("scale", 1.0)
        self.names = [name for name in ("bias", "mask") if name in row.options]
        drawn = {name: self.random(*row.options[name]) for name in self.names}
        constants = [values > -1 if name == "mask" else values for name, values in drawn.items()]
        super().__init__(row, row.shape, constants)

    def fused(self, *inputs: Tensor) -> Tensor:
        given: dict[str, Any] = dict(zip(self.names, inputs[1:], strict=True))
        y: Tensor = epifuse.torch.softmax(
            inputs[0], self.axis, dtype=self.y_dtype, scale=self.scale, log=self.log, **given
        )
        return y

    def scores(self, x: Tensor, constants: Sequence[Tensor]) -> Tensor:
        z = x if self.scale == 1 else x * self.scale
        for name, constant in zip(self.names, constants, strict=False):
            z = z + constant if name == "bias" else torch.where(constant, z, -torch.inf)
        return z

    def composed(self, *inputs: Tensor) -> Sequence[Tensor]:
        function = torch.log_softmax if self.log else torch.softmax
        return (function(self.scores(inputs[0], inputs[1:]), self.axis, dtype=self.y_dtype),)

    def expected(self) -> list[Expected]:
        terms = self.x.shape[self.axis] + EXPONENTIAL_TERMS
        y = self.scores(self.x.double(), self.inputs[1:])
        # PyTorch's own softmax is very slow on some axes.
        y = y.exp_().div_(y.sum(self.axis, keepdim=True))
        if not self.backward:
            y = y.log_() if self.log else y
            return [Expected(None, y, y.abs() + self.log, terms)]
        dy = self.inputs[-1].double().mul_(self.scale)
        weighted = dy if self.log else y * dy
        total = weighted.sum(self.axis, keepdim=True)
        spread = torch.linalg.vector_norm(weighted, dim=self.axis, keepdim=True)
        floored = y + torch.finfo(self.x.dtype).tiny
        magnitude = floored * (total.abs() + spread) + dy.abs() * (1 if self.log else floored)
        return [Expected(None, weighted - y * total, magnitude, terms)]


class Glu(RowOperator):
    """The second half gates the first, by a sigmoid or, for SwiGLU, by "silu"."""

    def __init__(self, row: Row) -> None:
        halved = list(row.shape)
        halved[row.options.get("axis", -1)] //= 2
        super().__init__(row, halved)
        self.activation = row.options.get("activation", "sigmoid")

    def fused(self, *inputs: Tensor) -> Tensor:
        return epifuse.torch.glu(inputs[0], self.axis, activation=self.activation)

    def composed(self, *inputs: Tensor) -> Sequence[Tensor]:
        if self.activation == "sigmoid":
            return (functional.glu(inputs[0], self.axis),)
        value, gate = inputs[0].chunk(2, self.axis)
        return (functional.silu(gate) * value,)

    def expected(self) -> list[Expected]:
        x = self.x.double().requires_grad_(self.backward)
        (y,) = self.composed(x)
        if not self.backward:
            return [Expected(None, y, y.abs(), EXPONENTIAL_TERMS)]
        dy = self.inputs[1].double()
        (dx,) = torch.autograd.grad(y, x, dy)
        value, gate = x.detach().chunk(2, self.axis)
        # The slope is a sum whose terms may cancel.
        slope = (dy * value).abs() * gate.sigmoid() * (1 + gate.abs())
        magnitude = torch.cat([dx.chunk(2, self.axis)[0].abs(), slope], self.axis)
        return [Expected(None, dx, magnitude, EXPONENTIAL_TERMS)]


class CrossEntropy(Problem):
    """The mean loss of logits whose classes are on axis 1.

    For *_backward only the backward pass is timed, and for *_step both, which is one call of ours.
    With `padding`, the logits are a slice of so many more classes, and their gradient is dense.
    """

    def __init__(self, row: Row) -> None:
        super().__init__(row)
        self.retains_graph = row.operator.endswith("_backward")
        self.is_step = row.operator.endswith("_step")
        batch, self.classes, *inner = row.shape
        target = torch.randint(self.classes, (batch, *inner), device=row.device)
        self.softcap: float | None = row.options.get("softcap")
        padded = self.random(batch, self.classes + row.options.get("padding", 0), *inner)
        self.inputs = (padded[:, : self.classes], target)

    def timed(self, function: Function, inputs: Sequence[Tensor]) -> Contender:
        if self.is_step:
            return step(function, inputs, (0,))
        if not self.retains_graph:
            return lambda: function(*inputs)
        logits = inputs[0].detach().requires_grad_()
        (loss,) = function(logits, inputs[1])
        dloss = torch.ones_like(loss)
        return lambda: torch.autograd.grad(loss, logits, dloss, retain_graph=True)

    def ours(self, *inputs: Tensor) -> Contender:
        if not self.is_step:
            loss = partial(epifuse.torch.cross_entropy, softcap=self.softcap)
            return self.timed(lambda *both: (loss(*both),), inputs)
        logits, target = inputs

        def run() -> Sequence[Tensor]:
            loss, gradient = logits.new_empty((), dtype=torch.float32), torch.empty_like(logits)
            epifuse.cross_entropy(
                logits, target, axis=1, softcap=self.softcap, out=loss, gradient_out=gradient
            )
            return loss, gradient

        return run

    def composed(self, *inputs: Tensor) -> Sequence[Tensor]:
        return (functional.cross_entropy(self.scores(inputs[0]), inputs[1]),)

    def scores(self, logits: Tensor) -> Tensor:
        return self.softcap * torch.tanh(logits / self.softcap) if self.softcap else logits

    def expected(self) -> list[Expected]:
        logits, target = self.inputs
        terms = self.classes + EXPONENTIAL_TERMS
        labels = target.unsqueeze(1)
        p = self.scores(logits.double())
        slope = 1 - (p / self.softcap).square_() if self.softcap else 1
        p = p.exp_().div_(p.sum(1, keepdim=True))
        chosen = p.gather(1, labels)
        mean = -chosen.log().mean()
        loss = Expected(None, mean, mean, target.numel() + terms)
        if not (self.is_step or self.retains_graph):
            return [loss]
        # A probability is the exponential of a logarithm, which a peer may have rounded.
        magnitude = (p * (1 - p.log())).scatter_(1, labels, 1).div_(target.numel())
        gradient = p.scatter_(1, labels, chosen - 1).mul_(slope).div_(target.numel())
        return [loss] * self.is_step + [Expected(None, gradient, magnitude, terms)]
