"""The gated layers, with SwiGLU. The shape is (M, intermediate size, K)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

import epifuse.torch

from .accuracy import Expected, product, sample_rows
from .problems import Contender, Function, Problem, step
from .rows import Row


class LinearGated(Problem):
    """The two weights are the halves of one, so that the peers need only one product."""

    def __init__(self, row: Row) -> None:
        super().__init__(row)
        m, n, k = row.shape
        self.inputs = (self.random(m, k), self.random(2 * n, k, deviation=k**-0.5))
        self.flops = 4.0 * m * n * k

    def ours(self, *inputs: Tensor) -> Contender:
        gate_weight, value_weight = inputs[1].chunk(2)
        return lambda: (epifuse.torch.linear_gated(inputs[0], gate_weight, value_weight),)

    def composed(self, *inputs: Tensor) -> Sequence[Tensor]:
        gate, value = functional.linear(*inputs).chunk(2, -1)
        return (functional.silu(gate) * value,)

    def bare(self, *inputs: Tensor) -> Sequence[Tensor]:
        return (functional.linear(*inputs),)

    def expected(self) -> list[Expected]:
        x, weight = self.inputs
        rows = sample_rows(len(x), x.device)
        (gate, value), (gate_spread, value_spread) = (
            each.chunk(2, -1) for each in product(x[rows], weight)
        )
        gate = functional.silu(gate)
        magnitude = (gate.abs() + gate_spread) * (value.abs() + value_spread)
        return [Expected(rows, gate * value, magnitude, x.shape[1])]


class GatedMlpStep(Problem):
    def __init__(self, row: Row) -> None:
        super().__init__(row)
        m, n, k = row.shape
        up = [self.random(n, k, deviation=k**-0.5) for _ in range(2)]
        self.inputs = (self.random(m, k), *up, self.random(k, n, deviation=n**-0.5))
        self.dy = self.random(m, k)
        self.flops = 18.0 * m * n * k

    def timed(self, function: Function, inputs: Sequence[Tensor]) -> Contender:
        return step(function, inputs, range(4), self.dy.to(inputs[0].dtype))

    def ours(self, *inputs: Tensor) -> Contender:
        return self.timed(lambda *leaves: (epifuse.torch.gated_mlp(*leaves),), inputs)

    def composed(self, *inputs: Tensor) -> Sequence[Tensor]:
        x, gate_weight, value_weight, down_weight = inputs
        return ((functional.silu(x @ gate_weight.T) * (x @ value_weight.T)) @ down_weight.T,)

    def bare(self, *inputs: Tensor) -> Sequence[Tensor]:
        x, gate_weight, value_weight, down_weight = inputs
        gate, value, dhidden = x @ gate_weight.T, x @ value_weight.T, self.dy @ down_weight
        dx = (dhidden @ gate_weight).addmm_(value, value_weight)
        return gate @ down_weight.T, dx, dhidden.T @ x, value.T @ x, self.dy.T @ gate

    def expected(self) -> list[Expected]:
        """An output's typical size stands for its terms', each of which three stages rounded."""
        outputs = self.timed(self.composed, [tensor.double() for tensor in self.inputs])()
        expected = []
        for exact in outputs:
            rows = sample_rows(len(exact), exact.device)
            typical = torch.linalg.vector_norm(exact) / math.sqrt(exact.numel())
            magnitude = exact[rows].abs() + 3 * typical
            expected.append(Expected(rows, exact[rows], magnitude, max(self.row.shape)))
        return expected
