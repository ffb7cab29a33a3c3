"""Attention as a problem. Its peers are PyTorch's three CUDA backends and FlashAttention 4."""

import importlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..accuracy import Expected
from ..marks import Mark, Row, cpu, gpu, level_on_cpu, marked_cpu, tenfold
from ..problems import Contender, Function, Problem, step


class Attention(Problem):
    """The shape is (B, H, S, D). The options are

    causal, step (with the backward pass), key_heads, keys (if not S), bias (trained, [1, H, S, S]),
    masked (15 of 16 keys, by a bias of -1e30), window, packed (B sequences of S tokens on average),
    and dense (the peers get those as one, with a mask). They always get a window as a mask.
    """

    def __init__(self, row: Row) -> None:
        super().__init__(row)
        batch, heads, queries, size = row.shape
        self.causal, self.step, self.packed = (
            bool(row.options.get(name)) for name in ("causal", "step", "packed")
        )
        key_heads, keys = row.options.get("key_heads", heads), row.options.get("keys", queries)
        self.grouped = key_heads != heads
        self.window: int | None = row.options.get("window")
        self.lengths = [queries] * batch
        if self.packed:
            cuts = (torch.randperm(batch * queries - 1)[: batch - 1] + 1).sort().values.tolist()
            starts = [0, *cuts, batch * queries]
            self.lengths = [end - start for start, end in itertools.pairwise(starts)]
            self.starts = torch.tensor(starts, dtype=torch.int32, device=row.device)

        def operand(count: int, length: int) -> Tensor:
            if self.packed:
                return self.random(1, batch * length, count, size).transpose(1, 2)
            return self.random(batch, count, length, size)

        self.inputs = (operand(heads, queries), operand(key_heads, keys), operand(key_heads, keys))
        if row.options.get("bias"):
            self.inputs += (self.random(1, heads, queries, keys),)
        if row.options.get("masked"):
            huge = (torch.arange(keys, device=row.device) >= keys // 16) * -1e30
            self.inputs += (huge.to(self.inputs[0]).expand(1, heads, queries, keys),)
        self.dy = operand(heads, queries)
        self.mask = self._dense_mask() if self.window or row.options.get("dense") else None
        pairs = sum(
            self._causal_pairs(n) if self.causal else n * n * keys / queries for n in self.lengths
        )
        self.flops = 2.0 * heads * pairs * size * (7 if self.step else 2)

    def _causal_pairs(self, length: int) -> float:
        width = min(self.window or length, length)
        return width * (length - (width - 1) / 2)

    def _dense_mask(self) -> Tensor:
        lengths = self.lengths if self.packed else self.lengths[:1]
        blocks = [_seen(length, self.window, self.dy.device) for length in lengths]
        mask: Tensor = torch.block_diag(*blocks)
        return mask

    def sdpa_mask(self, bias: Sequence[Tensor]) -> tuple[Tensor | None, float, bool]:
        """SDPA's attn_mask, dropout_p and is_causal."""
        return bias[0] if bias else self.mask, 0.0, self.causal and self.mask is None

    def timed(self, function: Function, inputs: Sequence[Tensor]) -> Contender:
        if not self.step:
            return super().timed(function, inputs)
        return step(function, inputs, range(len(inputs)), self.dy.to(inputs[0].dtype))

    def ours(self, *inputs: Tensor) -> Contender:
        options: dict[str, Any] = {"is_causal": self.causal, "window": self.window}
        if self.packed:
            options |= {"query_starts": self.starts, "key_starts": self.starts}
            options |= {"max_queries": max(self.lengths), "max_keys": max(self.lengths)}

        def forward(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> list[Tensor]:
            return [self.library.attention(q, k, v, bias=bias, **options)]

        return self.timed(forward, inputs)

    def composed(self, *inputs: Tensor) -> Sequence[Tensor]:
        q, k, v, *bias = inputs
        y = functional.scaled_dot_product_attention(
            q, k, v, *self.sdpa_mask(bias), enable_gqa=self.grouped
        )
        return (y,)

    def _pieces(self) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...]]]:
        """For each sequence and key head, the index of its queries and that of its keys."""
        heads, key_heads = self.inputs[0].shape[1], self.inputs[1].shape[1]
        group = heads // key_heads
        ends = itertools.accumulate(self.lengths)
        for sequence, (end, length) in enumerate(zip(ends, self.lengths, strict=True)):
            batch, rows = (0, slice(end - length, end)) if self.packed else (sequence, slice(None))
            for head in range(key_heads):
                yield (batch, slice(head * group, (head + 1) * group), rows), (batch, head, rows)

    def expected(self) -> list[Expected]:
        """Whole outputs: no row of dk can be had without every row of the probabilities."""
        models = (self.dy, *self.inputs) if self.step else (self.dy,)
        values = [torch.zeros_like(model, dtype=torch.float64) for model in models]
        squares = [torch.zeros_like(model, dtype=torch.float32) for model in models]
        for of_queries, of_keys in self._pieces():
            places = (of_queries, of_queries, of_keys, of_keys, (0, of_queries[1]))
            q, k, v, *bias = (
                x[at].double() for x, at in zip(self.inputs, places[1:], strict=False)
            )
            dy = self.dy[of_queries].double() if self.step else None
            seen = _seen(q.shape[-2], self.window, q.device) if self.causal else None
            results = _exact(q, k, v, bias[0] if bias else None, dy, seen)
            for value, square, place, result in zip(values, squares, places, results, strict=False):
                value[place] += result[0]
                square[place] += result[1]
        terms = max(self.lengths) if self.packed else self.inputs[1].shape[2]
        return [
            Expected(None, value, value.abs() + square.sqrt(), terms)
            for value, square in zip(values, squares, strict=True)
        ]


def _seen(length: int, window: int | None, device: torch.device) -> Tensor:
    """Which keys each query sees, under the causal rule and the window."""
    seen = torch.ones(length, length, dtype=torch.bool, device=device).tril_()
    return seen.triu_(1 - window) if window else seen


def _exact(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, dy: Tensor | None, seen: Tensor | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """y, dq, dk, dv and dbias for one key head, each with the summed squares of its terms."""

    def square(x: Tensor) -> Tensor:
        return x.float().square()

    scale = 1 / math.sqrt(q.shape[-1])
    scores = (scale * q) @ k.mT
    if bias is not None:
        scores += bias
    if seen is not None:
        scores.masked_fill_(~seen, -math.inf)
    p = scores.softmax(-1)
    p_square = square(p)
    y, y_square = p @ v, p_square @ square(v)
    yield y, y_square
    if dy is None:
        return

    # The rounding of y moves delta, and with it a whole row of ds in one direction.
    delta = (dy * y).sum(-1, keepdim=True)
    delta_square = (square(dy) * (square(y) + y_square)).sum(-1, keepdim=True)
    ds = (dy @ v.mT).sub_(delta).mul_(p)
    ds_square = square(ds).addcmul_(p_square, delta_square)
    yield scale * (ds @ k), scale**2 * (ds_square @ square(k) + delta_square * square(p @ k))
    yield scale * (ds.mT @ q).sum(0), scale**2 * (ds_square.mT @ square(q)).sum(0)
    yield (p.mT @ dy).sum(0), (p_square.mT @ square(dy)).sum(0)
    yield ds, ds_square


def _packed_forward(problem: Attention, backend: SDPBackend) -> Function:
    """The operators behind PyTorch's nested tensors, which take [tokens, H, D]."""
    aten, starts, longest = torch.ops.aten, problem.starts, max(problem.lengths)
    packing = (starts, starts, longest, longest)

    def forward(*inputs: Tensor) -> Sequence[Tensor]:
        q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in inputs)
        if backend == SDPBackend.FLASH_ATTENTION:
            y = aten._flash_attention_forward(q, k, v, *packing, 0.0, problem.causal, False)[0]
        else:
            y = aten._efficient_attention_forward(
                q[None], k[None], v[None], None, *packing, 0.0, int(problem.causal), problem.step
            )[0].squeeze(0)
        return (y.transpose(0, 1)[None],)

    return forward


def _sdpa_peer(
    backend: SDPBackend, accepts: Callable[[Any], bool]
) -> Callable[[Problem], Contender | None]:
    def peer(problem: Problem) -> Contender | None:
        if not isinstance(problem, Attention) or problem.row.device != "cuda":
            return None
        q, k, v, *bias = (x.detach().requires_grad_(problem.step) for x in problem.inputs)
        call = (q, k, v, *problem.sdpa_mask(bias), problem.grouped)
        if not accepts(torch.backends.cuda.SDPAParams(*call)):
            return None
        # Called this way, cuDNN gives NaN gradients. PyTorch's own varlen_attn does not use it.
        if problem.packed and backend == SDPBackend.CUDNN_ATTENTION:
            return None
        if problem.packed and problem.mask is None:
            return problem.timed(_packed_forward(problem, backend), problem.inputs)

        def forward(*inputs: Tensor) -> Sequence[Tensor]:
            with sdpa_kernel(backend):
                return problem.composed(*inputs)

        return problem.timed(forward, problem.inputs)

    return peer


cudnn = _sdpa_peer(SDPBackend.CUDNN_ATTENTION, torch.backends.cuda.can_use_cudnn_attention)
flash = _sdpa_peer(SDPBackend.FLASH_ATTENTION, torch.backends.cuda.can_use_flash_attention)
efficient = _sdpa_peer(
    SDPBackend.EFFICIENT_ATTENTION, torch.backends.cuda.can_use_efficient_attention
)


def flash4(problem: Problem) -> Contender | None:
    """It takes the same memory, viewed as [B, S, H, D]."""
    if not isinstance(problem, Attention) or problem.row.device != "cuda":
        return None
    if problem.packed or problem.mask is not None or problem.inputs[3:]:
        return None
    attend = importlib.import_module("flash_attn.cute").flash_attn_func

    def forward(*inputs: Tensor) -> Sequence[Tensor]:
        y, _ = attend(*(each.transpose(1, 2) for each in inputs), causal=problem.causal)
        return (y.transpose(1, 2),)

    return problem.timed(forward, problem.inputs)


SDPA_BACKENDS = ("cudnn", "flash", "efficient")
WITH_FLASH4 = (*SDPA_BACKENDS, "flash4")


def gpu_attention(
    shape: tuple[int, ...], *marks: float, peers: tuple[str, ...] = SDPA_BACKENDS, **options: Any
) -> list[Row]:
    """The forward pass and the step, with a mark for each or for neither."""
    return [
        gpu("attention", shape, peers, *map(Mark, marks[:1]), **options),
        gpu("attention", shape, peers, *map(Mark, marks[1:]), **options, step=True),
    ]


def cpu_attention(shape: tuple[int, ...], forward: float, step: float, **options: Any) -> list[Row]:
    return [
        *marked_cpu("attention", shape, forward, peers=("eager",), **options),
        *marked_cpu("attention", shape, step, peers=("eager",), **options, step=True),
    ]


PROBLEMS = {"attention": Attention}

MARKED = [
    level_on_cpu("attention", (1, 1, 1, 64), keys=200000, step=True),
    *gpu_attention((2, 16, 8192, 128), 1.0, 1.0, peers=WITH_FLASH4),
    *gpu_attention((2, 16, 8192, 128), 1.02, 1.02, peers=WITH_FLASH4, causal=True),
    *gpu_attention((8, 16, 2048, 128), 1.12, 1.12, peers=WITH_FLASH4, causal=True, key_heads=8),
    gpu("attention", (64, 12, 256, 64), WITH_FLASH4, Mark(1.0)),
    *gpu_attention((16, 12, 1024, 64), 0.95, 0.9, causal=True),
    *gpu_attention((2, 8, 8192, 256), 0.9, 0.85, causal=True),
    *gpu_attention((8, 16, 2048, 64), 0.95, 2.0, bias=True),
    *gpu_attention((2, 32, 4096, 128), causal=True, key_heads=8),
    gpu("attention", (4, 32, 1, 128), SDPA_BACKENDS, key_heads=8, keys=32768),
    *gpu_attention((16, 16, 1024, 128), causal=True, packed=True),
    *cpu_attention((1, 12, 1024, 64), 1.05, 1.2),
    *cpu_attention((1, 12, 1024, 64), 1.7, 1.8, causal=True),
    *cpu_attention((1, 8, 2048, 128), 1.3, 1.4, causal=True),
]

EXTRA = [
    *gpu_attention((4, 16, 3000, 128), causal=True, dtype="f16"),
    *gpu_attention((64, 16, 197, 80)),
    *gpu_attention((4, 16, 4096, 96), causal=True),
    gpu("attention", (1, 16, 4, 128), SDPA_BACKENDS, keys=50000),
    cpu("attention", (1, 1, 4096, 64), ("eager",)),
    cpu("attention", (4, 12, 197, 80), ("eager",), step=True),
    cpu("attention", (1, 32, 1, 128), ("eager",), key_heads=8, keys=8192),
    cpu("attention", (1, 12, 512, 64), ("eager", "own-plain"), masked=True),
]

# FlashAttention 2 and the memory-efficient kernel use mma.sync too, so they are fair peers on a
# Hopper that imitates another card. cuDNN would use wgmma there.
CARDS = [
    *gpu_attention((8, 16, 2048, 128), 1.0, 0.95, peers=("flash",), causal=True, key_heads=8),
    *gpu_attention((16, 12, 1024, 64), 1.0, 0.95, peers=("flash",), causal=True),
    *gpu_attention((2, 16, 8192, 128), 0.95, 0.9, peers=("flash",)),
    *gpu_attention((2, 8, 8192, 256), 0.9, 0.8, peers=("flash",), causal=True),
    *gpu_attention((2, 16, 8192, 128), 4, 4, peers=("efficient",), causal=True, window=1024),
    *gpu_attention(
        (16, 16, 1024, 128), 4, 4, peers=("efficient",), causal=True, packed=True, dense=True
    ),
    *gpu_attention((8, 16, 2048, 64), 1.5, 1.5, peers=("efficient",), bias=True),
    gpu("attention", (32, 32, 1, 128), SDPA_BACKENDS, Mark(0.95), key_heads=8, keys=2048),
    *gpu_attention((1, 8, 4096, 512), 1.5, 1.0, peers=("efficient",), causal=True),
    *gpu_attention((4, 16, 2048, 64), 0.5, 0.5, peers=("efficient",), dtype="f32"),
]

TENFOLD = [
    *tenfold(gpu("attention", (1, 16, 4096, 128), (), causal=True, step=True), 2, work=100),
    *tenfold(cpu("attention", (1, 4, 1024, 64), (), causal=True, step=True), 2, work=100),
]
