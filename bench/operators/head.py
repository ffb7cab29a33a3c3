"""The training head, and the two libraries made for it. The shape is (tokens, classes, K)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import epifuse
import epifuse.torch

from ..accuracy import Expected, product, sample_rows
from ..marks import (
    COMPILED,
    EAGER,
    Mark,
    MemoryMark,
    RateMark,
    Row,
    cpu,
    gpu,
    level_on_cpu,
    marked_cpu,
    tenfold,
)
from ..problems import Contender, Function, Problem, step

IGNORED = -100


class LinearCrossEntropy(Problem):
    """The mean loss alone, or with its backward pass if the operator is named *_step.

    The options are `ignored` (a share of the labels), `limit` (max_workspace in MiB), and
    `everything` (bias, softcap, z-loss and smoothing).
    """

    def __init__(self, row: Row) -> None:
        super().__init__(row)
        m, v, k = row.shape
        target = torch.randint(v, (m,), device=row.device)
        target[torch.rand(m, device=row.device) < row.options.get("ignored", 0)] = IGNORED
        self.inputs = (self.random(m, k), self.random(v, k, deviation=k**-0.5), target)
        self.trained = [0, 1] if row.operator.endswith("_step") else []
        self.formula: dict[str, Any] = {}
        if row.options.get("everything"):
            self.inputs += (self.random(v, deviation=0.5),)
            self.trained += [3] if self.trained else []
            self.formula = {"softcap": 30.0, "z_loss": 1e-4, "label_smoothing": 0.1}
        self.limit = row.options["limit"] * 2**20 if "limit" in row.options else None
        self.flops = 2.0 * m * v * k * (3 if self.trained else 1)

    def timed(self, function: Function, inputs: Sequence[Tensor]) -> Contender:
        return step(function, inputs, self.trained) if self.trained else lambda: function(*inputs)

    def fused(self, x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None) -> Any:
        return epifuse.torch.linear_cross_entropy(
            x,
            weight,
            target,
            linear_bias=bias,
            max_workspace=self.limit,
            out_dtype=torch.float32,
            **self.formula,
        )

    def ours(self, *inputs: Tensor) -> Contender:
        return self.timed(lambda *leaves: (self.fused(*leaves),), inputs)

    def token_losses(self, logits: Tensor, target: Tensor) -> Tensor:
        if not self.formula:
            return functional.cross_entropy(logits, target, reduction="none")
        softcap, z_loss, smoothing = self.formula.values()
        scores = softcap * torch.tanh(logits / softcap)
        loss = functional.cross_entropy(scores, target, reduction="none", label_smoothing=smoothing)
        return loss + z_loss * (target != IGNORED) * scores.logsumexp(-1).square()  # type: ignore[no-any-return]

    def token_weights(self) -> Tensor:
        """What each token's loss is multiplied by in the total."""
        target = self.inputs[2]
        return (1 / (target != IGNORED).sum().double()).expand(target.shape)

    def composed(self, *inputs: Tensor) -> Sequence[Tensor]:
        x, weight, target, *bias = inputs
        logits = functional.linear(x, weight, *bias).float()
        if not self.formula:
            return (functional.cross_entropy(logits, target),)
        return (self.token_losses(logits, target).sum() / (target != IGNORED).sum(),)

    def bare(self, *inputs: Tensor) -> Sequence[Tensor]:
        x, weight = inputs[0], inputs[1][: len(inputs[1]) // 8 * 8]  # an odd size would slow them
        logits = x @ weight.T
        return (logits @ weight, logits.T @ x) if self.trained else (logits,)

    def expected(self) -> list[Expected]:
        """Goes through all the logits, some tokens at a time."""
        x, weight, target, *bias = self.inputs
        (m, k), v = x.shape, len(weight)
        rows, classes = sample_rows(m, x.device), sample_rows(v, x.device)
        operands, token_weights = [each.double() for each in (weight, *bias)], self.token_weights()

        def forward_and_backward(tokens: Tensor | slice) -> tuple[Tensor, Tensor]:
            logits = functional.linear(x[tokens].double(), *operands)
            loss = (
                self.token_losses(logits.requires_grad_(), target[tokens]) @ token_weights[tokens]
            )
            return loss.detach(), torch.autograd.grad(loss, logits)[0] if self.trained else logits

        loss, dbias, dbias_squares = (operands[0].new_zeros(shape) for shape in ((), (v,), (v,)))
        columns = []
        count = max(1, (2**27 if x.is_cuda else 2**23) // v)
        for start in range(0, m, count):
            part, dlogits = forward_and_backward(slice(start, start + count))
            loss += part
            columns.append(dlogits.detach()[:, classes])
            if 3 in self.trained:
                dbias += dlogits.sum(0)
                dbias_squares += dlogits.square().sum(0)

        def gradient(sample: Tensor | None, value: Tensor, spread: Tensor, terms: int) -> Expected:
            return Expected(sample, value, value.abs() + spread, terms + k)

        expected = [Expected(None, loss, loss.abs(), m)]
        if 0 in self.trained:
            expected.append(gradient(rows, *product(forward_and_backward(rows)[1], weight.T), v))
        if 1 in self.trained:
            expected.append(gradient(classes, *product(torch.cat(columns).T, x.T), m))
        if 3 in self.trained:
            expected.append(gradient(None, dbias, dbias_squares.sqrt(), m))
        return expected


class LinearLogprobsStep(LinearCrossEntropy):
    """As in reinforcement learning with adapters: a frozen weight, and a factor for each token."""

    def __init__(self, row: Row) -> None:
        super().__init__(row)
        self.trained = [0]
        self.factors = torch.rand(row.shape[0], device=row.device) / row.shape[0]
        self.flops *= 2 / 3 * (1 - row.options.get("ignored", 0))

    def fused(self, x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None) -> Any:
        logprobs = epifuse.torch.linear_logprobs(x, weight, target, max_workspace=self.limit)
        return -(logprobs @ self.factors)

    def token_weights(self) -> Tensor:
        return self.factors.double()

    def composed(self, *inputs: Tensor) -> Sequence[Tensor]:
        x, weight, target = inputs
        return (self.token_losses((x @ weight.T).float(), target) @ self.factors,)


def is_plain_loss(problem: Problem) -> bool:
    return type(problem) is LinearCrossEntropy and not problem.formula and problem.inputs[0].is_cuda


def liger(problem: Problem) -> Contender | None:
    if not is_plain_loss(problem):
        return None
    from liger_kernel.transformers.fused_linear_cross_entropy import (
        LigerFusedLinearCrossEntropyLoss,
    )

    loss = LigerFusedLinearCrossEntropyLoss()
    return problem.timed(lambda x, weight, target: (loss(weight, x, target),), problem.inputs)


def cut_cross_entropy(problem: Problem, **settings: object) -> Contender | None:
    """By default it drops small gradients; with filter_eps=None it does not."""
    if not is_plain_loss(problem):
        return None
    from cut_cross_entropy import linear_cross_entropy

    return problem.timed(
        lambda *inputs: (linear_cross_entropy(*inputs, **settings),), problem.inputs
    )


HEADS = ("eager", "compile", "liger", "cce", "cce-exact", "quack", "bare")


def head_rows(
    shape: tuple[int, int, int], over_compile: float, alone_over_best: float, over_best: float = 1.0
) -> list[Row]:
    """The training step and its variants, then the loss alone."""
    step, own = "linear_cross_entropy_step", ("own-plain",)
    marks = Mark(over_compile, "compile"), Mark(over_best), MemoryMark(1.1, "compile")
    return [
        gpu(step, shape, HEADS, *marks),
        gpu(step, shape, own, Mark(1 / 1.1, "own-plain"), everything=True),
        gpu(step, shape, own, Mark(1 / 1.45, "own-plain"), limit=512),
        gpu(step, shape, ("compile",), Mark(1 / 1.5, "compile"), general=True),
        gpu(step, (10 * shape[0], *shape[1:]), (), MemoryMark(6 * 1024)),
        gpu(
            "linear_cross_entropy",
            shape,
            ("eager", "compile", "cce", "bare"),
            Mark(alone_over_best),
            MemoryMark(64),
        ),
    ]


PROBLEMS = {
    "linear_cross_entropy": LinearCrossEntropy,
    "linear_cross_entropy_step": LinearCrossEntropy,
    "linear_logprobs_step": LinearLogprobsStep,
}

MARKED = [
    level_on_cpu("linear_cross_entropy_step", (16384, 2, 768)),
    *head_rows((16384, 50257, 768), 1.2, 1.3),
    *head_rows((16384, 151936, 1024), 1.15, 1.3, over_best=1.05),
    gpu("linear_cross_entropy_step", (4096, 1000, 1280), COMPILED, Mark(1.0)),
    *head_rows((8192, 256000, 2304), 1.08, 1.08),
    *head_rows((8192, 128256, 4096), 1.0, 1.0),
    gpu(
        "linear_logprobs_step",
        (16384, 151936, 1024),
        ("own-plain",),
        Mark(1 / 0.4, "own-plain"),
        ignored=0.75,
    ),
    *marked_cpu("linear_cross_entropy_step", (1024, 50257, 768), 1.2, peers=COMPILED),
]

EXTRA = [
    gpu("linear_cross_entropy_step", (4099, 32001, 2048), HEADS),
    gpu("linear_cross_entropy_step", (512, 128256, 2048), HEADS),
    gpu("linear_cross_entropy_step", (16384, 151936, 1024), ("own-plain",), ignored=0.9),
]

CARDS = [
    gpu("linear_cross_entropy", (4096, 32768, 4096), EAGER, RateMark(442)),
    gpu("linear_cross_entropy_step", (4096, 32768, 4096), EAGER, RateMark(442)),
    gpu("linear_cross_entropy_step", (4096, 151936, 1024), EAGER),
]

TENFOLD = [
    *tenfold(gpu("linear_cross_entropy_step", (16384, 50257, 768), ()), 1),
    *tenfold(cpu("linear_cross_entropy_step", (512, 50257, 256), ()), 0),
]
