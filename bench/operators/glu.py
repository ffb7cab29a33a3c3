"""The gates, and the layers with SwiGLU, whose shape is (M, intermediate size, K)."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

import epifuse.torch

from ..accuracy import Expected, by_typical_size, product, sample_rows
from ..marks import (
    COMPILED,
    EAGER,
    Mark,
    RateMark,
    Row,
    both_ways,
    cpu,
    cpu_rows,
    gpu,
    level_on_cpu,
    tenfold,
)
from ..problems import EXPONENTIAL_TERMS, Contender, Function, Problem, RowOperator, step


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


class BroadcastGate(Problem):
    """SwiGLU with one gate for each row or, with `shared="rows"`, one row of gates for all."""

    def __init__(self, row: Row) -> None:
        super().__init__(row)
        m, n = row.shape
        gate = self.random(n) if row.options.get("shared") == "rows" else self.random(m, 1)
        self.inputs = (gate, self.random(m, n))

    def ours(self, *inputs: Tensor) -> Contender:
        return lambda: (self.library.gated(inputs[0], inputs[1]),)

    def composed(self, *inputs: Tensor) -> Sequence[Tensor]:
        return (functional.silu(inputs[0]) * inputs[1],)

    def expected(self) -> list[Expected]:
        (y,) = self.composed(*(each.double() for each in self.inputs))
        return [Expected(None, y, y.abs(), EXPONENTIAL_TERMS)]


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
        """Three stages round each output's terms."""
        outputs = self.timed(self.composed, [tensor.double() for tensor in self.inputs])()
        return [by_typical_size(exact, 3, max(self.row.shape)) for exact in outputs]


PROBLEMS = {
    "glu": Glu,
    "glu_backward": Glu,
    "gated": BroadcastGate,
    "linear_gated": LinearGated,
    "gated_mlp_step": GatedMlpStep,
}

MARKED = [
    level_on_cpu("gated", (4096, 1024)),
    level_on_cpu("gated", (4096, 1024), shared="rows"),
    *both_ways("glu", (8192, 28672), 0.95),
    *both_ways("glu", (8192, 28672), 0.97, activation="silu"),
    gpu("linear_gated", (8192, 14336, 4096), COMPILED, Mark(1.03)),
    gpu("linear_gated", (16384, 3072, 1024), COMPILED, Mark(1.15)),
    gpu("gated_mlp_step", (8192, 14336, 4096), (*COMPILED, "quack"), Mark(1.0)),
    gpu("gated_mlp_step", (16384, 3072, 1024), COMPILED, Mark(1.05)),
    *cpu_rows("glu", (2048, 8192), 1.3),
    *cpu_rows("glu", (2048, 8192), 1.8, activation="silu"),
    *cpu_rows("glu_backward", (2048, 8192), 2.5, activation="silu"),
]

EXTRA = [
    *both_ways("glu", (8192, 2 * 11007), activation="silu"),
    *both_ways("glu", (256, 512, 1000), axis=1),
    *both_ways("glu", (2**24, 8)),
    gpu("linear_gated", (16, 14336, 4096), COMPILED),
    gpu("linear_gated", (5000, 2731, 1000), COMPILED),
    gpu("gated_mlp_step", (4100, 11008, 4096), COMPILED),
    cpu("linear_gated", (512, 2048, 768), EAGER),
    cpu("gated_mlp_step", (512, 2048, 768), EAGER),
]

CARDS = [
    gpu("linear_gated", (4096, 4096, 4096), EAGER, RateMark(442)),
    gpu("linear_gated", (16, 14336, 4096), EAGER),
    gpu("gated_mlp_step", (16384, 3072, 1024), EAGER),
    gpu("gated_mlp_step", (16384, 3072, 1024), EAGER, Mark(1.05, "eager"), general=True),
]

TENFOLD = [
    *tenfold(gpu("glu", (4096, 28672), (), activation="silu"), 0),
    *tenfold(gpu("gated_mlp_step", (16384, 3072, 1024), ()), 0),
    *tenfold(cpu("gated_mlp_step", (512, 2048, 768), ()), 0),
]
