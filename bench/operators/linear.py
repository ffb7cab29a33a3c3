"""The linear family's problems."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

import epifuse.torch

from ..accuracy import Expected, product, sample_rows
from ..marks import (
    COMPILED,
    EAGER,
    Mark,
    RateMark,
    Row,
    cpu,
    gpu,
    level_on_cpu,
    marked_cpu,
    tenfold,
)
from ..problems import Contender, Problem


class Layer(Problem):
    """z = x @ weight.mT + bias, with a deviation of about 1."""

    def __init__(self, row: Row) -> None:
        super().__init__(row)
        *batch, self.m, self.n, self.k = row.shape
        self.x = self.random(*batch, self.m, self.k)
        self.weight = self.random(*batch, self.n, self.k, deviation=self.k**-0.5)
        self.bias = self.random(self.n, deviation=0.5)
        self.inputs = (self.x, self.weight, self.bias)
        self.flops = 2.0 * math.prod(row.shape)
        self.rows = sample_rows(self.m, self.x.device)

    def bare(self, *inputs: Tensor) -> Sequence[Tensor]:
        return (inputs[0] @ inputs[1].mT,)

    def logits(self) -> tuple[Tensor, Tensor]:
        """The sampled rows of z, and their spread."""
        z, spread = product(self.x[..., self.rows, :], self.weight)
        return z + self.bias, spread.hypot(self.bias.double())


class Linear(Layer):
    def __init__(self, row: Row) -> None:
        super().__init__(row)
        self.activation = row.options.get("activation")
        if row.options.get("residual"):
            self.inputs += (self.random(self.m, self.n),)

    def activate(self, z: Tensor) -> Tensor:
        return getattr(functional, self.activation)(z) if self.activation else z

    def ours(self, *inputs: Tensor) -> Contender:
        x, weight, bias = inputs[:3]
        residual = inputs[3] if inputs[3:] else None
        return lambda: (
            self.library.linear(x, weight, bias, activation=self.activation, residual=residual),
        )

    def composed(self, *inputs: Tensor) -> Sequence[Tensor]:
        x, weight, bias = inputs[:3]
        is_batched = weight.dim() > 2
        y = self.activate(
            bias.baddbmm(x, weight.mT) if is_batched else functional.linear(x, weight, bias)
        )
        return (y + inputs[3] if inputs[3:] else y,)

    def expected(self) -> list[Expected]:
        z, spread = self.logits()
        y = self.activate(z)
        if self.inputs[3:]:
            y = y + self.inputs[3][self.rows]
        return [Expected(self.rows, y, y.abs() + spread, self.k)]


class LinearBackward(Layer):
    def __init__(self, row: Row) -> None:
        super().__init__(row)
        self.dy = self.random(self.m, self.n)
        self.inputs = (self.x, self.weight, self.dy)
        self.flops *= 2

    def ours(self, *inputs: Tensor) -> Contender:
        x, weight, dy = inputs
        leaves = [leaf.detach().requires_grad_() for leaf in (x, weight, self.bias.to(x.dtype))]
        y = epifuse.torch.linear(leaves[0], leaves[1], leaves[2])
        return lambda: torch.autograd.grad(y, leaves, dy, retain_graph=True)

    def composed(self, *inputs: Tensor) -> Sequence[Tensor]:
        return (*self.bare(*inputs), inputs[2].sum(0))

    def bare(self, *inputs: Tensor) -> Sequence[Tensor]:
        x, weight, dy = inputs
        return dy @ weight, dy.mT @ x

    def expected(self) -> list[Expected]:
        columns = sample_rows(self.n, self.dy.device)
        dx, dx_spread = product(self.dy[self.rows], self.weight.mT)
        dweight, dweight_spread = product(self.dy[:, columns].mT, self.x.mT)
        dbias = self.dy.sum(0, dtype=torch.float64)
        return [
            Expected(self.rows, dx, dx.abs() + dx_spread, self.n),
            Expected(columns, dweight, dweight.abs() + dweight_spread, self.m),
            Expected(None, dbias, dbias.abs() + math.sqrt(self.m), self.m),
        ]


class LinearSoftmax(Layer):
    def __init__(self, row: Row) -> None:
        super().__init__(row)
        self.log = bool(row.options.get("log"))

    def normalize(self, z: Tensor) -> Tensor:
        return z.log_softmax(-1) if self.log else z.softmax(-1)

    def ours(self, *inputs: Tensor) -> Contender:
        x, weight, bias = inputs
        return lambda: (self.library.linear_softmax(x, weight, bias, log=self.log),)

    def composed(self, *inputs: Tensor) -> Sequence[Tensor]:
        return (self.normalize(functional.linear(*inputs)),)

    def expected(self) -> list[Expected]:
        z, spread = self.logits()
        y = self.normalize(z)
        magnitude = y.abs() + spread if self.log else y * (1 + spread)
        return [Expected(self.rows, y, magnitude, self.k)]


class LinearLogsumexp(Layer):
    """The lse is given the operands' dtype, as PyTorch does, and the shape [M, 1]."""

    def ours(self, *inputs: Tensor) -> Contender:
        x, weight, bias = inputs
        return lambda: (epifuse.torch.linear_logsumexp(x, weight, bias)[:, None].to(x.dtype),)

    def composed(self, *inputs: Tensor) -> Sequence[Tensor]:
        return (functional.linear(*inputs).logsumexp(-1, keepdim=True),)

    def expected(self) -> list[Expected]:
        lse = self.logits()[0].logsumexp(-1, keepdim=True)
        return [Expected(self.rows, lse, lse.abs() + 1, self.k)]


class LinearExp(Layer):
    """Batched and without a bias, as when attention's probabilities are rebuilt."""

    def __init__(self, row: Row) -> None:
        super().__init__(row)
        self.bias.zero_()
        pairs = zip(self.x.float(), self.weight.float(), strict=True)
        self.lse = torch.stack([(x @ weight.mT).logsumexp(-1) for x, weight in pairs])
        self.inputs = (self.x, self.weight, self.lse)

    def ours(self, *inputs: Tensor) -> Contender:
        x, weight, lse = inputs
        return lambda: (epifuse.torch.linear_exp(x, weight, lse),)

    def composed(self, *inputs: Tensor) -> Sequence[Tensor]:
        x, weight, lse = inputs
        return ((x @ weight.mT - lse[..., None]).exp_().to(x.dtype),)

    def expected(self) -> list[Expected]:
        z, spread = self.logits()
        y = (z - self.lse[:, self.rows, None]).exp()
        return [Expected(self.rows, y, y * (1 + spread), self.k)]


PROBLEMS = {
    "linear": Linear,
    "linear_backward": LinearBackward,
    "linear_softmax": LinearSoftmax,
    "linear_logsumexp": LinearLogsumexp,
    "linear_exp": LinearExp,
}

MARKED = [
    level_on_cpu("linear", (50000, 4, 4, 4)),
    gpu("linear", (8192, 12288, 4096), EAGER, Mark(0.97)),
    gpu("linear", (4096, 4096, 4096), EAGER, Mark(1.0)),
    gpu("linear", (16384, 4096, 1024), (*EAGER, "quack"), Mark(1.0)),
    gpu("linear", (1336, 1024, 4096), EAGER, Mark(0.97)),
    gpu("linear", (16384, 2304, 768), EAGER, Mark(0.97)),
    gpu("linear", (16, 12288, 4096), EAGER, Mark(0.9)),
    gpu("linear", (8192, 50257, 768), COMPILED, Mark(5, "eager"), Mark(0.9, "compile")),
    gpu("linear_backward", (8192, 12288, 4096), EAGER, Mark(1.0)),
    gpu("linear_backward", (16384, 2304, 768), EAGER, Mark(1.05)),
    gpu("linear_backward", (8192, 50257, 768), COMPILED, Mark(3, "eager")),
    gpu("linear_softmax", (262144, 128, 128), COMPILED, Mark(2.0)),
    gpu("linear_softmax", (65536, 1000, 512), COMPILED, Mark(1.25)),
    gpu("linear_softmax", (16384, 4096, 1024), COMPILED, Mark(1.1)),
    gpu("linear_softmax", (8192, 30522, 768), COMPILED, Mark(1.15)),
    gpu("linear_softmax", (4096, 128256, 4096), COMPILED, Mark(1.0)),
    gpu("linear_softmax", (16384, 4096, 1024), COMPILED, Mark(0.9), log=True),
    gpu("linear_softmax", (100, 1000, 1280), COMPILED, Mark(1.0)),
    gpu("linear_exp", (16, 4096, 4096, 128), COMPILED, Mark(2.2)),
    *marked_cpu("linear", (512, 3072, 768), 1.15),
    *marked_cpu("linear", (2048, 2048, 2048), 1.0),
    *marked_cpu("linear", (1, 4096, 4096), 1.4, narrow_time=0.7),
    *marked_cpu("linear", (8, 4096, 4096), 2.2),
    *marked_cpu("linear_backward", (512, 3072, 768), 1.05),
    *marked_cpu("linear_softmax", (256, 30522, 768), 1.6),
    *marked_cpu("linear_softmax", (4096, 1000, 512), 1.2),
    *marked_cpu("linear_softmax", (16384, 128, 64), 1.4),
]

EXTRA = [
    gpu("linear", (4096, 4096, 4096), EAGER, dtype="f16"),
    gpu("linear", (4100, 4104, 4088), EAGER),
    gpu("linear", (4095, 4097, 4099), EAGER),
    gpu("linear", (2048, 2048, 2048), EAGER),
    gpu("linear", (1024, 1024, 1024), EAGER),
    gpu("linear", (8192, 768, 3072), EAGER),
    gpu("linear", (1, 4096, 4096), EAGER),
    gpu("linear", (64, 4096, 14336), EAGER),
    gpu("linear", (256, 12288, 4096), EAGER),
    gpu("linear", (16384, 3072, 768), COMPILED, activation="gelu"),
    gpu("linear", (8192, 4096, 4096), COMPILED, activation="relu"),
    gpu("linear", (16384, 768, 3072), COMPILED, residual=True),
    gpu("linear", (8192, 4096, 1024), COMPILED, activation="silu", residual=True),
    gpu("linear_backward", (4096, 4096, 4096), EAGER),
    gpu("linear_backward", (16384, 768, 768), EAGER),
    gpu("linear_backward", (5000, 3000, 1000), EAGER),
    gpu("linear_softmax", (262144, 10, 256), COMPILED),
    gpu("linear_softmax", (131072, 256, 256), COMPILED),
    gpu("linear_softmax", (65536, 257, 512), COMPILED),
    gpu("linear_softmax", (32768, 2048, 512), COMPILED),
    gpu("linear_softmax", (16, 50257, 768), COMPILED),
    gpu("linear_logsumexp", (8192, 50257, 768), COMPILED),
    gpu("linear_exp", (32, 2000, 2000, 64), COMPILED),
    cpu("linear", (511, 3071, 769)),
    cpu("linear", (128, 128, 128)),
    cpu("linear", (3, 4096, 4096)),
    cpu("linear", (32, 4096, 4096)),
    cpu("linear", (4096, 64, 1024)),
    cpu("linear", (512, 3072, 768), activation="gelu"),
    cpu("linear", (512, 768, 3072), activation="relu", residual=True),
    cpu("linear_backward", (1000, 1000, 1000)),
    cpu("linear_softmax", (1, 50257, 768)),
    cpu("linear_softmax", (16384, 10, 256)),
    cpu("linear_softmax", (4096, 1000, 512), log=True),
    cpu("linear_logsumexp", (256, 30522, 768)),
    cpu("linear_exp", (8, 1024, 1024, 64)),
]

# A plain product would go to cuBLASLt, so these have an activation.
CARDS = [
    gpu("linear", (4096, 4096, 4096), EAGER, RateMark(480), activation="relu"),
    gpu("linear", (5000, 2731, 1000), EAGER, activation="gelu"),
    gpu("linear", (16, 12288, 4096), EAGER, activation="relu"),
]

TENFOLD = [
    *tenfold(gpu("linear", (8192, 4096, 4096), ()), 0),
    *tenfold(gpu("linear_backward", (8192, 4096, 4096), ()), 0),
    *tenfold(gpu("linear_softmax", (4096, 30522, 768), ()), 1),
    *tenfold(cpu("linear", (512, 3072, 768), ()), 0),
    *tenfold(cpu("linear_backward", (512, 3072, 768), ()), 0),
    *tenfold(cpu("linear_softmax", (256, 30522, 768), ()), 0),
]
