"""Mixtures of SwiGLU experts. The shape is (tokens, width, an expert's width, experts, choices).

The composed form is what transformers runs by default. With the option `skewed`, a few experts
get most tokens.
"""

import functools
import importlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import epifuse.torch

from ..accuracy import Expected, product, sample_rows
from ..marks import COMPILED, Mark, Row, cpu, gpu, tenfold
from ..problems import Contender, Function, Problem, step

ROUNDINGS = 5  # the stages that round an output's terms
MARGIN = 0.25  # between the logits of a token's experts and the others


class _Module:
    """What transformers' functions read of a module such as Qwen3MoeExperts."""

    has_gate, has_bias, is_transposed = True, False, False
    has_post_expert_norm = _is_expert_parallel = False

    def __init__(self, up: Tensor, down: Tensor) -> None:
        self.gate_up_proj, self.down_proj, self.num_experts = up, down, up.shape[0]

    def _apply_gate(self, joined: Tensor) -> Tensor:
        return _gate(joined)


def _gate(joined: Tensor) -> Tensor:
    gate, value = joined.chunk(2, dim=-1)
    return functional.silu(gate) * value


def _default_of_transformers(is_decoding: bool) -> Any:
    """Earlier versions have no "auto". They train with one function, and generate with another."""
    try:
        moe = importlib.import_module("transformers.integrations.moe")
    except ImportError:
        return None
    earlier = moe.batched_mm_experts_forward if is_decoding else moe.grouped_mm_experts_forward
    return getattr(moe, "auto_experts_forward", earlier)


def _fused(x: Tensor, indices: Tensor, weights: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return epifuse.torch.experts(x, indices, weights, up, None, down, joining="halves")


def _typical(exact: Tensor, *axes: int) -> Tensor:
    """Tokens differ in size by their weights, and experts by their tokens."""
    return exact.square().mean(axes, keepdim=True).sqrt()


def _sum_over_tokens(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """With the size of its terms. A small factor is itself a sum that has cancelled."""
    exact, spread = product(a.T, b.T)
    return exact, spread.maximum(_typical(spread, 0, 1))


class _Experts(Problem):
    def __init__(self, row: Row) -> None:
        super().__init__(row)
        tokens, width, hidden, count, self.choices = row.shape
        self.up = self.random(count, 2 * hidden, width, deviation=width**-0.5)
        self.down = self.random(count, width, hidden, deviation=hidden**-0.5)
        self.flops = 6.0 * tokens * self.choices * hidden * width
        self.default = _default_of_transformers(row.device == "cuda" and tokens <= 16)

    def stock(self, x: Tensor, indices: Tensor, weights: Tensor, up: Tensor, down: Tensor) -> Any:
        if self.default is None:
            raise ImportError("this peer needs transformers 5")
        return self.default(_Module(up, down), x, indices, weights)

    def bounded(self, rows: Tensor | None, exact: Tensor, typical: Tensor) -> Expected:
        return Expected(rows, exact, exact.abs() + ROUNDINGS * typical, max(self.row.shape))

    def by_row(self, exact: Tensor) -> Expected:
        rows = sample_rows(len(exact), exact.device)
        return self.bounded(rows, exact[rows], _typical(exact[rows], 1))


class Experts(_Experts):
    """The forward pass alone, without a router. Only the experts that are hit count as read."""

    def __init__(self, row: Row) -> None:
        super().__init__(row)
        tokens, width, _, count, _ = row.shape
        logits, indices = torch.randn(tokens, count, device=row.device).topk(self.choices)
        x = self.random(tokens, width)
        self.inputs = (x, indices, logits.softmax(-1).to(x.dtype), self.up, self.down)
        unhit = count - len(indices.unique())
        self.unread_bytes = unhit * (self.up[0].nbytes + self.down[0].nbytes)

    def ours(self, *inputs: Tensor) -> Contender:
        return lambda: (_fused(*inputs),)

    def composed(self, *inputs: Tensor) -> Sequence[Tensor]:
        return (self.stock(*inputs),)

    def expected(self) -> list[Expected]:
        x, indices, weights, up, down = self.inputs
        y = torch.zeros_like(x, dtype=torch.float64)
        for expert in indices.unique().tolist():
            tokens, slots = torch.where(indices == expert)
            part = _gate(x[tokens].double() @ up[expert].double().T) @ down[expert].double().T
            y[tokens] += weights[tokens, slots, None] * part
        return [self.by_row(y)]


class ExpertsStep(_Experts):
    """Forward and backward, with a router: the top logits, and an f32 softmax over those."""

    def __init__(self, row: Row) -> None:
        super().__init__(row)
        tokens, width, _, count, _ = row.shape
        router = torch.linalg.qr(torch.randn(width, count)).Q.T.contiguous().to(row.device)
        x = self.decided(torch.randn(tokens, width, device=row.device), router)
        self.dy = self.random(tokens, width)
        self.inputs = (x.to(self.dy.dtype), router.to(self.dy.dtype), self.up, self.down)
        self.flops *= 3

    def decided(self, x: Tensor, router: Tensor) -> Tensor:
        """Moves x along the router's orthonormal rows, so that no rounding changes a choice."""
        shift = x.new_zeros(len(x), len(router))
        if self.row.options.get("skewed"):
            popularity = -0.7 * torch.randperm(len(router), device=x.device).log1p()
            shift += popularity - popularity.mean()
        chosen = (x @ router.T + shift).topk(self.choices).indices
        shift.scatter_add_(1, chosen, torch.full_like(chosen, MARGIN, dtype=x.dtype))
        return x + shift @ router

    def route(self, x: Tensor, router: Tensor) -> tuple[Tensor, Tensor]:
        logits, indices = functional.linear(x, router).topk(self.choices, sorted=False)
        return indices, logits.softmax(-1, dtype=torch.float32).to(x.dtype)

    def timed(self, function: Function, inputs: Sequence[Tensor]) -> Contender:
        return step(function, inputs, range(4), self.dy.to(inputs[0].dtype))

    def ours(self, *inputs: Tensor) -> Contender:
        def forward(x: Tensor, router: Tensor, *experts: Tensor) -> Sequence[Tensor]:
            return (_fused(x, *self.route(x, router), *experts),)

        return self.timed(forward, inputs)

    def composed(self, *inputs: Tensor) -> Sequence[Tensor]:
        x, router, *experts = inputs
        return (self.stock(x, *self.route(x, router), *experts),)

    @functools.cached_property
    def even_shares(self) -> tuple[Tensor, Tensor]:
        tokens, width, hidden, count, choices = self.row.shape
        rows = math.ceil(tokens * choices / count)
        return self.random(count, rows, width), self.random(count, rows, hidden)

    def bare(self, *inputs: Tensor) -> Sequence[Tensor]:
        """Batched, as if each expert had the same number of tokens, already gathered."""
        (x, hidden), up, down = self.even_shares, self.up, self.down
        joined, y = x @ up.mT, hidden @ down.mT
        return y @ down, y.mT @ hidden, joined @ up, joined.mT @ x

    def exact_routing(self, x: Tensor, router: Tensor) -> tuple[Tensor, Tensor]:
        """From the logits as PyTorch rounds them, since those are what the experts are given."""
        logits = functional.linear(x, router)
        rounding = functional.linear(*self.inputs[:2]) - logits.detach()
        logits, indices = (logits + rounding).topk(self.choices)
        return indices, logits.softmax(-1)

    def expected(self) -> list[Expected]:
        """One expert at a time, and of its weights' gradients only some rows."""
        x, router = (each.double().requires_grad_() for each in self.inputs[:2])
        indices, weights = self.exact_routing(x, router)
        y, dx, dweights = torch.zeros_like(x), torch.zeros_like(x), torch.zeros_like(weights)
        up_rows, down_rows = (sample_rows(each.shape[1], x.device) for each in self.inputs[2:])
        dup, ddown = [], []
        for expert in range(len(router)):
            tokens, slots = torch.where(indices == expert)
            up, down = self.up[expert].double(), self.down[expert].double()
            own, weight = x.detach()[tokens], weights.detach()[tokens, slots, None]
            joined, dy = (own @ up.T).requires_grad_(), self.dy[tokens].double()
            hidden, dhidden = _gate(joined), dy @ down
            (djoined,) = torch.autograd.grad(hidden, joined, weight * dhidden)
            hidden = hidden.detach()
            y[tokens] += weight * (hidden @ down.T)
            dx[tokens] += djoined @ up
            dweights[tokens, slots] = (hidden * dhidden).sum(1)
            dup.append(_sum_over_tokens(djoined[:, up_rows], own))
            ddown.append(_sum_over_tokens(weight * dy[:, down_rows], hidden))
        through_router, drouter = torch.autograd.grad(weights, (x, router), dweights)
        of_experts = [
            self.bounded(rows, *map(torch.stack, zip(*parts, strict=True)))
            for rows, parts in ((up_rows, dup), (down_rows, ddown))
        ]
        return [*map(self.by_row, (y, dx + through_router, drouter)), *of_experts]


def sonic_moe(problem: Problem) -> Contender | None:
    """With its own fused router. It takes the same memory, viewed with the experts' axis last."""
    if not isinstance(problem, ExpertsStep) or problem.row.device != "cuda":
        return None
    layer = importlib.import_module("sonicmoe").moe_TC_softmax_topk_layer

    def forward(x: Tensor, router: Tensor, *experts: Tensor) -> Sequence[Tensor]:
        up, down = (each.permute(1, 2, 0) for each in experts)
        stream = torch.cuda.current_stream().cuda_stream
        y, _, _ = layer(
            x, router, up, None, down, None, problem.choices, stream, concat_layout=True
        )
        return (y,)

    return problem.timed(forward, problem.inputs)


PROBLEMS = {"experts": Experts, "experts_step": ExpertsStep}

PEERS = (*COMPILED, "sonicmoe")
QWEN3_30B = (2048, 768, 128, 8)
MIXTRAL = (4096, 14336, 8, 2)

MARKED = [
    gpu("experts_step", (16384, *QWEN3_30B), PEERS, Mark(1.05)),
    gpu("experts_step", (16384, *QWEN3_30B), PEERS, Mark(1.05), skewed=True),
    gpu("experts_step", (8192, *MIXTRAL), PEERS, Mark(1.12)),
    gpu("experts", (1, *QWEN3_30B), ("copy", "eager"), Mark(0.7, "copy")),
    gpu("experts", (16, *QWEN3_30B), ("copy", "eager"), Mark(0.7, "copy")),
]

EXTRA = [
    gpu("experts_step", (8191, 1536, 512, 40, 8), PEERS),
    gpu("experts_step", (4096, 2880, 2880, 32, 4), PEERS),
    gpu("experts", (256, *QWEN3_30B), ("copy", "eager")),
    gpu("experts", (16384, *QWEN3_30B), ("eager", "compile")),
    cpu("experts_step", (512, 512, 256, 32, 4), COMPILED),
    cpu("experts_step", (512, 512, 256, 32, 4), COMPILED, skewed=True),
    cpu("experts", (1, 1024, 512, 32, 8), ("copy", "eager")),
]

CARDS = [
    gpu("experts_step", (16384, *QWEN3_30B), ("eager",), Mark(1.5, "eager")),
    gpu("experts", (16, *QWEN3_30B), ("copy", "eager")),
]

TENFOLD = [
    *tenfold(gpu("experts_step", (8192, *QWEN3_30B), ()), 0),
    *tenfold(cpu("experts_step", (512, 512, 256, 32, 4), ()), 0),
]
