"""The norms and RoPE, whose speed is that of memory."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import epifuse.torch

from ..accuracy import Expected, by_typical_size
from ..marks import STREAMED, Mark, Row, both_ways, cpu, gpu, tenfold
from ..problems import Contender, Function, Problem

EPSILON = 1e-6


class Streamed(Problem):
    """For *_backward only the backward pass is timed, and the upstream gradients end `inputs`."""

    def __init__(
        self, row: Row, trained: Sequence[Tensor], constants: Sequence[Tensor], results: int
    ) -> None:
        super().__init__(row)
        self.retains_graph = row.operator.endswith("_backward")
        self.trained, self.operands = len(trained), len(trained) + len(constants)
        upstream = [self.random(*row.shape) for _ in range(results * self.retains_graph)]
        self.inputs = (*trained, *constants, *upstream)

    def timed(self, function: Function, inputs: Sequence[Tensor]) -> Contender:
        if not self.retains_graph:
            return lambda: function(*inputs)
        leaves = [each.detach().requires_grad_() for each in inputs[: self.trained]]
        results = function(*leaves, *inputs[self.trained : self.operands])
        return lambda: torch.autograd.grad(
            results, leaves, inputs[self.operands :], retain_graph=True
        )

    @abstractmethod
    def fused(self, *inputs: Tensor) -> Sequence[Tensor]: ...

    def ours(self, *inputs: Tensor) -> Contender:
        return self.timed(self.fused, inputs)

    def expected(self) -> list[Expected]:
        outputs = self.timed(self.composed, [each.double() for each in self.inputs])()
        width = self.row.shape[-1]
        rows = self.inputs[0].numel() // width
        return [by_typical_size(each, 2, width if each.dim() > 1 else rows) for each in outputs]


class Norm(Streamed):
    """RMSNorm, or LayerNorm with a bias. With `residual`, that of a sum, which is a result too."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self.centered, self.adds = (
            row.operator.startswith("layer"),
            bool(row.options.get("residual")),
        )
        width = row.shape[-1]
        parameters = [1 + self.random(width, deviation=0.1)]
        parameters += [self.random(width, deviation=0.1)] if self.centered else []
        residual = [self.random(*row.shape)] if self.adds else []
        super().__init__(row, [self.random(*row.shape), *parameters], residual, 1 + self.adds)
        if self.retains_graph:  # it reads the sum in place of its two terms
            self.unread_bytes = sum(each.nbytes for each in residual)

    def fused(self, *inputs: Tensor) -> Sequence[Tensor]:
        x, weight, *rest = inputs
        layer = epifuse.torch.Norm(
            weight, rest[0] if self.centered else None, EPSILON, self.centered
        )
        results: Any = self.library.norm(
            x, layer, residual=rest[-1] if self.adds else None, return_sum=self.adds
        )
        return tuple(results) if self.adds else (results,)

    def composed(self, *inputs: Tensor) -> Sequence[Tensor]:
        x, weight, *rest = inputs
        total = x + rest[-1] if self.adds else x
        if self.centered:
            y = functional.layer_norm(total, weight.shape, weight, rest[0], EPSILON)
        else:
            y = functional.rms_norm(total, weight.shape, weight, EPSILON)
        return (y, total) if self.adds else (y,)


def rotary_tables(like: Tensor, tokens: int, head_dim: int) -> tuple[Tensor, Tensor]:
    frequencies = 1e4 ** -(torch.arange(0, head_dim, 2) / head_dim)
    angles = torch.outer(torch.arange(tokens), frequencies).repeat(1, 2)
    return angles.cos().to(like), angles.sin().to(like)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, gain: Tensor | None) -> Tensor:
    """As transformers writes it, after the norm of each head if there is a gain."""
    x = x if gain is None else functional.rms_norm(x, gain.shape, gain, EPSILON)
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class Rope(Streamed):
    """The shape is (B, H, S, D), that of the queries within one QKV of twice their size. With
    `norm`, each head is normalized first."""

    def __init__(self, row: Row) -> None:
        self.row = row
        batch, heads, tokens, head_dim = row.shape
        x = self.random(batch, tokens, 2 * heads, head_dim)[:, :, :heads].transpose(1, 2)
        gain = [1 + self.random(head_dim, deviation=0.1)] if row.options.get("norm") else []
        super().__init__(row, [x, *gain], rotary_tables(x, tokens, head_dim), 1)
        if self.retains_graph:  # attention's gradient has the order of axes of its input
            dy = self.random(batch, tokens, heads, head_dim).transpose(1, 2)
            self.inputs = (*self.inputs[:-1], dy)
            self.unread_bytes = 0 if gain else x.nbytes

    def fused(self, *inputs: Tensor) -> Sequence[Tensor]:
        x, *gain, cos, sin = inputs
        norm = epifuse.torch.Norm(gain[0], epsilon=EPSILON) if gain else None
        return (self.library.rope(x, cos, sin, norm=norm),)

    def composed(self, *inputs: Tensor) -> Sequence[Tensor]:
        x, *gain, cos, sin = inputs
        return (rotate(x, cos, sin, gain[0] if gain else None),)


PROBLEMS = {
    f"{name}{direction}": problem
    for name, problem in {"rms_norm": Norm, "layer_norm": Norm, "rope": Rope}.items()
    for direction in ("", "_backward")
}


def gpu_norms(shape: tuple[int, int], *shares: float) -> list[Row]:
    """Each norm, with and without a residual. The shares of a copy are forward and backward."""
    return [
        gpu(
            name + direction,
            shape,
            STREAMED,
            *(Mark(share, "copy") for share in shares[i : i + 1]),
            **options,
        )
        for name in ("rms_norm", "layer_norm")
        for options in ({}, {"residual": True})
        for i, direction in enumerate(("", "_backward"))
    ]


def cpu_both_ways(operator: str, shape: tuple[int, ...], **options: Any) -> list[Row]:
    marks = (Mark(0.85, "copy"), Mark(1.0, "compile"))
    names = (operator, f"{operator}_backward")
    return [replace(cpu(name, shape, STREAMED, **options), marks=marks) for name in names]


MARKED = [
    *gpu_norms((16384, 1024), 0.97, 0.9),
    *gpu_norms((8192, 4096), 0.97, 0.9),
    *gpu_norms((393216, 128), 0.97, 0.9),
    *both_ways("rope", (8, 16, 2048, 128), 0.9),
    *both_ways("rope", (8, 16, 2048, 128), 0.9, norm=True),
    *cpu_both_ways("rms_norm", (8192, 1024)),
    *cpu_both_ways("rms_norm", (8192, 1024), residual=True),
    *cpu_both_ways("layer_norm", (8192, 1024)),
    *cpu_both_ways("rope", (2, 16, 2048, 128)),
    *cpu_both_ways("rope", (2, 16, 2048, 128), norm=True),
]

EXTRA = [
    *gpu_norms((16384, 768)),
    *both_ways("rms_norm", (8191, 4099)),
    *both_ways("rms_norm", (2048, 16384)),
    *both_ways("layer_norm", (16384, 1024), dtype="f32"),
    *both_ways("rope", (16, 12, 1024, 64)),
    *both_ways("rope", (4, 32, 2047, 96)),
    *both_ways("rope", (2, 8, 8192, 256), norm=True),
]

TENFOLD = [
    *tenfold(gpu("rms_norm", (16384, 1024), (), residual=True), 0),
    *tenfold(gpu("layer_norm_backward", (8192, 1024), ()), 1),
    *tenfold(gpu("rope", (2, 16, 2048, 128), (), norm=True), 2),
    *tenfold(gpu("rope_backward", (2, 16, 2048, 128), (), norm=True), 2),
    *tenfold(cpu("rms_norm", (2048, 1024), (), residual=True), 0),
    *tenfold(cpu("layer_norm_backward", (2048, 1024), ()), 1),
    *tenfold(cpu("rope", (1, 8, 2048, 128), (), norm=True), 2),
    *tenfold(cpu("rope_backward", (1, 8, 2048, 128), (), norm=True), 2),
]
