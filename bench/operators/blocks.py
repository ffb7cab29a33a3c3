"""A step of half a layer, in the form of Qwen3's. With the option `lora`, which is a rank, only
f32 adapters and x have gradients."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn import functional

import epifuse.torch

from ..accuracy import Expected, by_typical_size
from ..marks import Row, cpu, gpu, tenfold
from ..problems import Contender, Function, Problem, step
from .norm import EPSILON, rotary_tables, rotate

LORA_SCALE = 2.0


def project(x: Tensor, weight: Tensor, *adapter: Tensor) -> Tensor:
    """As PEFT does."""
    y = functional.linear(x, weight)
    if not adapter:
        return y
    a, b = adapter
    return (y + functional.linear(functional.linear(x.to(a.dtype), a), b) * LORA_SCALE).to(y.dtype)


class Block(Problem):
    """`inputs` are x, the norms' gains, and for each projection its weight and any adapter."""

    def __init__(
        self, row: Row, x: Tensor, gains: Sequence[int], weights: Sequence[tuple[int, int]]
    ) -> None:
        super().__init__(row)
        self.rank, self.gains = row.options.get("lora", 0), len(gains)
        self.inputs = (x, *(1 + self.random(width, deviation=0.1) for width in gains))
        adapters = []
        for n, k in weights:
            self.inputs += (self.random(n, k, deviation=k**-0.5),)
            if self.rank:
                adapters += [len(self.inputs), len(self.inputs) + 1]
                self.inputs += (self.random(self.rank, k, deviation=k**-0.5).float(),)
                self.inputs += (self.random(n, self.rank, deviation=0.02).float(),)
        self.trained = [0, *adapters] if self.rank else range(len(self.inputs))
        self.dy = self.random(*x.shape)
        tokens = x.numel() // x.shape[-1]
        self.flops = (4.0 if self.rank else 6.0) * tokens * sum(n * k for n, k in weights)

    def unpack(
        self, inputs: Sequence[Tensor]
    ) -> tuple[Tensor, Sequence[Tensor], list[Sequence[Tensor]]]:
        count = 3 if self.rank else 1
        starts = range(1 + self.gains, len(inputs), count)
        return inputs[0], inputs[1 : 1 + self.gains], [inputs[i : i + count] for i in starts]

    def timed(self, function: Function, inputs: Sequence[Tensor]) -> Contender:
        return step(function, inputs, self.trained, self.dy.to(inputs[0].dtype))

    @abstractmethod
    def fused(self, x: Tensor, norms: Sequence[Any], projections: Sequence[Any]) -> Any: ...

    def ours(self, *inputs: Tensor) -> Contender:
        def forward(*leaves: Tensor) -> Sequence[Tensor]:
            x, gains, weights = self.unpack(leaves)
            norms = [epifuse.torch.Norm(gain, epsilon=EPSILON) for gain in gains]
            projections = [
                epifuse.torch.Projection(each[0], None, each[1], each[2], LORA_SCALE)
                if self.rank
                else epifuse.torch.Projection(each[0])
                for each in weights
            ]
            return (self.fused(x, norms, projections),)

        return self.timed(forward, inputs)

    def expected(self) -> list[Expected]:
        outputs = self.timed(self.composed, [each.double() for each in self.inputs])()
        dtype, terms = (
            self.inputs[0].dtype,
            max(self.dy.numel() // self.dy.shape[-1], *self.row.shape),
        )
        return [replace(by_typical_size(each, 5, terms), rounded_to=dtype) for each in outputs]


class MlpBlockStep(Block):
    """The shape is (tokens, intermediate size, K)."""

    def __init__(self, row: Row) -> None:
        self.row = row
        m, n, k = row.shape
        super().__init__(row, self.random(m, k), [k], [(n, k), (n, k), (k, n)])

    def fused(self, x: Tensor, norms: Sequence[Any], projections: Sequence[Any]) -> Any:
        gate, up, down = projections
        return epifuse.torch.mlp_block(x, up, down, gate=gate, norm_before=norms[0])

    def composed(self, *inputs: Tensor) -> Sequence[Tensor]:
        x, (gain,), (gate, up, down) = self.unpack(inputs)
        n = functional.rms_norm(x, gain.shape, gain, EPSILON)
        return (x + project(functional.silu(project(n, *gate)) * project(n, *up), *down),)


class AttentionBlockStep(Block):
    """The shape is (B, S, K, H, key heads, D). Attention is causal."""

    def __init__(self, row: Row) -> None:
        self.row = row
        batch, tokens, k, heads, key_heads, self.head_dim = row.shape
        queries, keys = heads * self.head_dim, key_heads * self.head_dim
        weights = [(queries, k), (keys, k), (keys, k), (k, queries)]
        super().__init__(
            row, self.random(batch, tokens, k), [k, self.head_dim, self.head_dim], weights
        )
        self.tables = rotary_tables(self.dy, tokens, self.head_dim)
        self.flops += 7.0 * batch * tokens * (tokens + 1) * queries

    def fused(self, x: Tensor, norms: Sequence[Any], projections: Sequence[Any]) -> Any:
        (q, k, v, output), (cos, sin) = projections, self.tables
        return epifuse.torch.attention_block(
            x,
            (q, k, v),
            output,
            head_dim=self.head_dim,
            norm_before=norms[0],
            q_norm=norms[1],
            k_norm=norms[2],
            cos=cos,
            sin=sin,
            is_causal=True,
        )

    def composed(self, *inputs: Tensor) -> Sequence[Tensor]:
        x, (gain, q_gain, k_gain), (*qkv, output) = self.unpack(inputs)
        n = functional.rms_norm(x, gain.shape, gain, EPSILON)
        q, k, v = (
            project(n, *each).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for each in qkv
        )
        q, k = rotate(q, *self.tables, q_gain), rotate(k, *self.tables, k_gain)
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return (x + project(y.transpose(1, 2).flatten(2), *output),)


PROBLEMS = {"mlp_block_step": MlpBlockStep, "attention_block_step": AttentionBlockStep}

PEERS = ("eager", "compile")

# Their marks are those of whole models, in model/workloads.py.
EXTRA = [
    gpu("mlp_block_step", (16384, 3072, 1024), PEERS),
    gpu("mlp_block_step", (8192, 14336, 4096), PEERS),
    gpu("mlp_block_step", (8192, 14336, 4096), PEERS, lora=16),
    gpu("attention_block_step", (8, 2048, 1024, 16, 8, 128), PEERS),
    gpu("attention_block_step", (4, 2048, 4096, 32, 8, 128), PEERS),
    gpu("attention_block_step", (4, 2048, 4096, 32, 8, 128), PEERS, lora=16),
    cpu("mlp_block_step", (256, 1536, 576), PEERS),
    cpu("mlp_block_step", (256, 1536, 576), PEERS, lora=16),
    cpu("attention_block_step", (2, 128, 576, 9, 3, 64), PEERS),
    cpu("attention_block_step", (2, 128, 576, 9, 3, 64), PEERS, lora=16),
]

TENFOLD = [
    *tenfold(gpu("mlp_block_step", (8192, 3072, 1024), ()), 0),
    *tenfold(gpu("mlp_block_step", (8192, 3072, 1024), (), lora=16), 0),
    *tenfold(gpu("attention_block_step", (4, 1024, 1024, 16, 8, 128), ()), 0),
    *tenfold(cpu("mlp_block_step", (256, 1536, 576), (), lora=16), 0),
    *tenfold(cpu("attention_block_step", (2, 128, 576, 9, 3, 64), ()), 0),
]
