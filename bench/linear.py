"""The linear family's problems."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

import epifuse.torch

from .accuracy import Expected, product, sample_rows
from .problems import Contender, Problem
from .rows import Row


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
            epifuse.torch.linear(x, weight, bias, activation=self.activation, residual=residual),
        )

    def composed(self, *inputs: Tensor) -> Sequence[Tensor]:
        y = self.activate(functional.linear(*inputs[:3]))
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
        return lambda: (epifuse.torch.linear_softmax(x, weight, bias, log=self.log),)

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
