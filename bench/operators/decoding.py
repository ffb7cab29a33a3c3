"""One step of decoding through a whole model, which on a GPU is replayed from a CUDA graph."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import epifuse.torch as ef

from ..accuracy import Expected, by_typical_size
from ..marks import Mark, Row, gpu
from ..problems import Contender, Function, Problem
from .norm import EPSILON, rotary_tables, rotate


class Layer(NamedTuple):
    keys: Tensor
    values: Tensor
    attention_gain: Tensor
    mlp_gain: Tensor
    q_gain: Tensor
    k_gain: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    output: Tensor
    gate: Tensor
    up: Tensor
    down: Tensor


def normalize(x: Tensor, gain: Tensor) -> Tensor:
    return functional.rms_norm(x, gain.shape, gain, EPSILON)


class DecodingStep(Problem):
    """The shape is (B, layers, K, intermediate size, H, key heads, D, words). Each sequence's new
    token is the last of `keys`, and the result is its logits. `head_norms` makes it Qwen3's form.

    `inputs` are x, the last norm's gain, the head, and each layer's tensors. The caches are left
    out of the bytes moved, so the copy is one of the weights.
    """

    def __init__(self, row: Row) -> None:
        super().__init__(row)
        batch, self.depth, k, n, heads, key_heads, self.head_dim, words = row.shape
        keys, self.head_norms = row.options["keys"], row.options.get("head_norms", False)
        queries, shared = heads * self.head_dim, key_heads * self.head_dim
        weights = [(queries, k), (shared, k), (shared, k), (k, queries), (n, k), (n, k), (k, n)]
        self.inputs = (self.random(batch, 1, k), self.gain(k), self.weight(words, k))
        for _ in range(self.depth):
            caches = [self.random(batch, key_heads, keys, self.head_dim) for _ in range(2)]
            gains = map(self.gain, (k, k, self.head_dim, self.head_dim))
            self.inputs += (*caches, *gains, *(self.weight(*shape) for shape in weights))
            self.unread_bytes += sum(cache.nbytes for cache in caches)
        self.tables = [table[-1:] for table in rotary_tables(self.inputs[0], keys, self.head_dim)]
        self.lengths = torch.full([batch], keys, device=row.device)
        self.positions = self.lengths[:, None] - 1
        self.flops = 2.0 * batch * (words * k + self.depth * sum(map(math.prod, weights)))

    def gain(self, width: int) -> Tensor:
        return 1 + self.random(width, deviation=0.1)

    def weight(self, n: int, k: int) -> Tensor:
        return self.random(n, k, deviation=k**-0.5)

    @staticmethod
    def layers(tensors: Sequence[Tensor]) -> Iterator[Layer]:
        count = len(Layer._fields)
        return (Layer(*tensors[i : i + count]) for i in range(0, len(tensors), count))

    def timed(self, function: Function, inputs: Sequence[Tensor]) -> Contender:
        if self.row.device != "cuda":
            return super().timed(function, inputs)
        graph = torch.cuda.CUDAGraph()
        outputs: list[Tensor] = []

        def replay() -> Sequence[Tensor]:
            if not outputs:
                function(*inputs)  # loads the kernels
                with torch.cuda.graph(graph):
                    outputs.extend(function(*inputs))
            graph.replay()
            return outputs

        return replay

    def fused(self, x: Tensor, gain: Tensor, head: Tensor, *tensors: Tensor) -> Sequence[Tensor]:
        for layer in self.layers(tensors):
            norms = [ef.Norm(each, epsilon=EPSILON) for each in layer[2:6]]
            q, k, v, output, gate, up, down = map(ef.Projection, layer[6:])
            x = ef.attention_block(
                x,
                (q, k, v),
                output,
                head_dim=self.head_dim,
                norm_before=norms[0],
                q_norm=norms[2] if self.head_norms else None,
                k_norm=norms[3] if self.head_norms else None,
                cos=self.tables[0],
                sin=self.tables[1],
                cache=(layer.keys, layer.values, self.positions),
                key_lengths=self.lengths,
                bottom_right=True,
            )
            x = ef.mlp_block(x, up, down, gate=gate, norm_before=norms[1])
        return (ef.linear(ef.rms_norm(x, gain.shape, gain, EPSILON), head),)

    def ours(self, *inputs: Tensor) -> Contender:
        return self.timed(self.fused, inputs)

    def attend(self, n: Tensor, layer: Layer) -> Tensor:
        q, k, v = (
            functional.linear(n, weight).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for weight in (layer.q, layer.k, layer.v)
        )
        cos, sin = self.tables
        q = rotate(q, cos, sin, layer.q_gain if self.head_norms else None)
        layer.keys[:, :, -1:] = rotate(k, cos, sin, layer.k_gain if self.head_norms else None)
        layer.values[:, :, -1:] = v
        y = functional.scaled_dot_product_attention(q, layer.keys, layer.values, enable_gqa=True)
        return functional.linear(y.transpose(1, 2).flatten(2), layer.output)

    def composed(self, *inputs: Tensor) -> Sequence[Tensor]:
        """Works in the dtype of x, to which it widens one layer at a time."""
        x, gain, head, *tensors = inputs
        for stored in self.layers(tensors):
            layer = Layer(*(each.to(x.dtype) for each in stored))
            x = x + self.attend(normalize(x, layer.attention_gain), layer)
            n = normalize(x, layer.mlp_gain)
            hidden = functional.silu(functional.linear(n, layer.gate)) * functional.linear(
                n, layer.up
            )
            x = x + functional.linear(hidden, layer.down)
        return (functional.linear(normalize(x, gain.to(x.dtype)), head.to(x.dtype)),)

    def expected(self) -> list[Expected]:
        """The layers' roundings add in quadrature."""
        x, *others = self.inputs
        (logits,) = self.composed(x.double(), *others)
        expected = by_typical_size(logits, 3 * math.sqrt(self.depth), max(self.row.shape[2:4]))
        return [replace(expected, rounded_to=x.dtype)]


PROBLEMS = {"decoding_step": DecodingStep}

PEERS = ("copy", "eager")
LLAMA_3_8B = (32, 4096, 14336, 32, 8, 128, 128256)
QWEN3_0_6B = (28, 1024, 3072, 16, 8, 128, 151936)

MARKED = [gpu("decoding_step", (1, *LLAMA_3_8B), PEERS, Mark(0.8, "copy"), keys=1024)]

EXTRA = [
    *(gpu("decoding_step", (batch, *LLAMA_3_8B), PEERS, keys=256) for batch in (16, 64)),
    *(
        gpu("decoding_step", (batch, *QWEN3_0_6B), PEERS, keys=256, head_norms=True)
        for batch in (1, 16, 64)
    ),
]
