"""The loss of logits, whose speed is that of memory."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import epifuse.torch

from ..accuracy import Expected
from ..marks import STREAMED, Row, both_ways, gpu, level_on_cpu
from ..problems import EXPONENTIAL_TERMS, Contender, Function, Problem, step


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


def loss_rows(shape: tuple[int, ...], **options: Any) -> list[Row]:
    """The loss of logits on CUDA, its backward, and both in one call."""
    both = gpu("cross_entropy_step", shape, STREAMED, **options)
    return [*both_ways("cross_entropy", shape, **options), both]


PROBLEMS = {
    "cross_entropy": CrossEntropy,
    "cross_entropy_backward": CrossEntropy,
    "cross_entropy_step": CrossEntropy,
}

MARKED = [
    level_on_cpu(name, (100000, 3, 2)) for name in ("cross_entropy", "cross_entropy_backward")
]

EXTRA = [
    *loss_rows((8192, 32000)),
    *loss_rows((4096, 50257)),
    *loss_rows((2048, 128256)),
    *loss_rows((1024, 256000), softcap=30),
    *loss_rows((4096, 50257), padding=47),
    *loss_rows((131072, 1000)),
    *loss_rows((2**20, 100), dtype="f32"),
    *loss_rows((2**22, 10), dtype="f32"),
    *loss_rows((16, 21, 512, 512)),
    *loss_rows((16, 21, 512, 512), dtype="f32"),
]
