"""What is measured, and the marks to reach."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Mark:
    """Our speed must be at least `ratio` times that of the peer `over`, or of the best one."""

    ratio: float
    over: str = "best"
    only_on_avx2_epyc: bool = False  # on other CPUs the mark is to be level with the best peer


@dataclass(frozen=True)
class MemoryMark:
    """Our peak, beyond inputs and outputs, may be `limit` MiB, or `limit` times that of `over`."""

    limit: float
    over: str | None = None


@dataclass(frozen=True)
class Row:
    device: str
    operator: str  # a key of operators.PROBLEMS
    shape: tuple[int, ...]  # products: ([batch,] M, N, K)
    dtype: str
    peers: tuple[str, ...]  # keys of peers.PEERS
    marks: tuple[Mark | MemoryMark, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    growth: int | None = None  # its work over that of the row before, if it is that row enlarged

    @property
    def name(self) -> str:
        options = [
            key if value is True else value if isinstance(value, str) else f"{key}={value}"
            for key, value in self.options.items()
        ]
        return " ".join([self.operator, "x".join(map(str, self.shape)), self.dtype, *options])


# torch.compile takes seconds a row. It runs by default only where it can fuse or pad something.
EAGER = ("eager", "bare")
COMPILED = ("eager", "compile", "bare")
SDPA_BACKENDS = ("cudnn", "flash", "efficient")
LIBRARIES = ("eager", "onnxruntime", "onednn", "openblas")
STREAMED = ("copy", "eager", "compile")
HEADS = ("eager", "compile", "liger", "cce", "cce-exact", "bare")


def gpu(
    operator: str,
    shape: tuple[int, ...],
    peers: tuple[str, ...],
    *marks: Mark | MemoryMark,
    **options: Any,
) -> Row:
    return Row("cuda", operator, shape, options.pop("dtype", "bf16"), peers, marks, options)


def cpu(
    operator: str, shape: tuple[int, ...], peers: tuple[str, ...] = LIBRARIES, **options: Any
) -> Row:
    return Row("cpu", operator, shape, "f32", peers, (), options)


def marked_cpu(
    operator: str,
    shape: tuple[int, ...],
    over_eager: float,
    narrow_time: float = 1.15,
    **options: Any,
) -> list[Row]:
    """The f32 row, then its 16-bit forms, which may take `narrow_time` times our own f32 time."""
    mark = Mark(over_eager, "eager", only_on_avx2_epyc=True)
    row = replace(cpu(operator, shape, **options), marks=(mark,))
    narrow = replace(row, peers=("own-f32",), marks=(Mark(1 / narrow_time, "own-f32"),))
    return [row, replace(narrow, dtype="bf16"), replace(narrow, dtype="f16")]


def cpu_rows(operator: str, shape: tuple[int, ...], over_eager: float, **options: Any) -> list[Row]:
    return marked_cpu(operator, shape, over_eager, peers=(*LIBRARIES, "compile", "copy"), **options)


def both_ways(operator: str, shape: tuple[int, ...], *shares: float, **options: Any) -> list[Row]:
    """Forward and backward on CUDA, each to reach this share of a copy's speed."""
    marks = [Mark(share, "copy") for share in shares]
    names = (operator, f"{operator}_backward")
    return [gpu(name, shape, STREAMED, *marks, **options) for name in names]


def loss_rows(shape: tuple[int, ...], **options: Any) -> list[Row]:
    """The loss of logits on CUDA, its backward, and both in one call."""
    both = gpu("cross_entropy_step", shape, STREAMED, **options)
    return [*both_ways("cross_entropy", shape, **options), both]


def head_rows(shape: tuple[int, int, int], over_best: float, alone_over_best: float) -> list[Row]:
    """The training step and its variants, then the loss alone."""
    step, own = "linear_cross_entropy_step", ("own-plain",)
    return [
        gpu(step, shape, HEADS, Mark(over_best), MemoryMark(1.1, "compile")),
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


def gpu_attention(shape: tuple[int, ...], *marks: float, **options: Any) -> list[Row]:
    """The forward pass and the step, with a mark for each or for neither."""
    return [
        gpu("attention", shape, SDPA_BACKENDS, *map(Mark, marks[:1]), **options),
        gpu("attention", shape, SDPA_BACKENDS, *map(Mark, marks[1:]), **options, step=True),
    ]


def cpu_attention(shape: tuple[int, ...], forward: float, step: float, **options: Any) -> list[Row]:
    return [
        *marked_cpu("attention", shape, forward, peers=("eager",), **options),
        *marked_cpu("attention", shape, step, peers=("eager",), **options, step=True),
    ]


MARKED = [
    gpu("linear", (8192, 12288, 4096), EAGER, Mark(0.97)),
    gpu("linear", (4096, 4096, 4096), EAGER, Mark(0.97)),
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
    gpu("linear_exp", (16, 4096, 4096, 128), COMPILED, Mark(2.2)),
    *both_ways("softmax", (32768, 4096), 0.9),
    *both_ways("softmax", (4096, 50257), 0.85),
    *both_ways("softmax", (2048, 131072), 0.85),
    *both_ways("softmax", (1048576, 64), 0.97),
    *both_ways("softmax", (8192, 8192), 0.65, axis=0),
    *both_ways("softmax", (64, 1024, 1024), 0.8, axis=1),
    *both_ways("softmax", (16, 21, 512, 512), 0.9, axis=1, dtype="f32"),
    *both_ways("softmax", (4096, 4096, 8), 0.8, axis=1),
    *both_ways("softmax", (32768, 260, 4), 0.75, axis=1, dtype="f16"),
    *both_ways("softmax", (32768, 260, 4), 0.85, axis=2, dtype="f16"),
    *both_ways("glu", (8192, 28672), 0.95),
    *both_ways("glu", (8192, 28672), 0.97, activation="silu"),
    gpu("linear_gated", (8192, 14336, 4096), COMPILED, Mark(1.03)),
    gpu("linear_gated", (16384, 3072, 1024), COMPILED, Mark(1.15)),
    gpu("gated_mlp_step", (8192, 14336, 4096), COMPILED, Mark(1.0)),
    gpu("gated_mlp_step", (16384, 3072, 1024), COMPILED, Mark(1.05)),
    *head_rows((16384, 50257, 768), 1.2, 1.3),
    *head_rows((16384, 151936, 1024), 1.15, 1.3),
    *head_rows((8192, 256000, 2304), 1.08, 1.08),
    *head_rows((8192, 128256, 4096), 1.0, 1.0),
    gpu(
        "linear_logprobs_step",
        (16384, 151936, 1024),
        ("own-plain",),
        Mark(1 / 0.4, "own-plain"),
        ignored=0.75,
    ),
    *marked_cpu("linear", (512, 3072, 768), 1.15),
    *marked_cpu("linear", (2048, 2048, 2048), 1.0),
    *marked_cpu("linear", (1, 4096, 4096), 1.4, narrow_time=0.7),
    *marked_cpu("linear", (8, 4096, 4096), 2.2),
    *marked_cpu("linear_backward", (512, 3072, 768), 1.05),
    *marked_cpu("linear_softmax", (256, 30522, 768), 1.6),
    *marked_cpu("linear_softmax", (4096, 1000, 512), 1.2),
    *marked_cpu("linear_softmax", (16384, 128, 64), 1.4),
    *cpu_rows("softmax", (4096, 4096), 1.8),
    *cpu_rows("softmax", (4096, 4096), 3.0, axis=0),
    *cpu_rows("softmax", (32, 21, 128, 128), 2.5, axis=1),
    *cpu_rows("softmax", (262144, 16), 2.5),
    *cpu_rows("softmax", (16, 131072), 2.0),
    *cpu_rows("softmax_backward", (4096, 4096), 1.0),
    *cpu_rows("softmax_backward", (4096, 4096), 3.0, axis=0),
    *cpu_rows("glu", (2048, 8192), 1.3),
    *cpu_rows("glu", (2048, 8192), 1.8, activation="silu"),
    *cpu_rows("glu_backward", (2048, 8192), 2.5, activation="silu"),
    *marked_cpu("linear_cross_entropy_step", (1024, 50257, 768), 1.2, peers=COMPILED),
    *gpu_attention((2, 16, 8192, 128), 0.95, 0.9),
    *gpu_attention((2, 16, 8192, 128), 1.0, 0.95, causal=True),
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

# Neighbouring and odd shapes, and other epilogues: kernels must not be good at the marks alone.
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
    *both_ways("softmax", (8192, 32000), log=True),
    *both_ways("softmax", (1, 2**26)),
    *both_ways("softmax", (8191, 8193), axis=0),
    *both_ways("softmax", (16384, 4099), dtype="f32"),
    *both_ways("softmax", (8192, 32000), to_f32=True),
    *both_ways("softmax", (4096, 50257), to_f32=True),
    *both_ways("softmax", (32, 16, 512, 512), scale=0.125, mask=(32, 1, 1, 512)),
    *both_ways("softmax", (1, 2, 8192, 8192), scale=0.125, mask=(8192, 8192)),
    gpu("softmax", (2, 8, 2048, 2048), STREAMED, scale=0.125, bias=(2, 1, 2048, 2048)),
    gpu("softmax", (4, 8, 1500, 1500), STREAMED, bias=(8, 1500, 1500), mask=(4, 1, 1, 1500)),
    gpu("softmax", (2, 8, 256, 32768), STREAMED, scale=0.125, bias=(2, 1, 1, 32768)),
    *both_ways("glu", (8192, 2 * 11007), activation="silu"),
    *both_ways("glu", (256, 512, 1000), axis=1),
    *both_ways("glu", (2**24, 8)),
    *loss_rows((8192, 32000)),
    *loss_rows((4096, 50257)),
    *loss_rows((2048, 128256)),
    *loss_rows((1024, 256000), softcap=30),
    *loss_rows((4096, 50257), padding=47),
    *loss_rows((131072, 1000)),
    *loss_rows((2**20, 100), dtype="f32"),
    *loss_rows((2**22, 10), dtype="f32"),
    *loss_rows((16, 21, 512, 512)),
    *loss_rows((16, 21, 512, 512), dtype="f32"),
    gpu("linear_gated", (16, 14336, 4096), COMPILED),
    gpu("linear_gated", (5000, 2731, 1000), COMPILED),
    gpu("gated_mlp_step", (4100, 11008, 4096), COMPILED),
    gpu("linear_cross_entropy_step", (4099, 32001, 2048), HEADS),
    gpu("linear_cross_entropy_step", (512, 128256, 2048), HEADS),
    gpu("linear_cross_entropy_step", (16384, 151936, 1024), ("own-plain",), ignored=0.9),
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
    cpu("softmax", (65536, 3, 7), ("eager", "onnxruntime", "copy"), axis=1),
    cpu("softmax", (16384, 21, 4), ("eager", "onnxruntime", "copy"), axis=1),
    cpu("linear_gated", (512, 2048, 768), EAGER),
    cpu("gated_mlp_step", (512, 2048, 768), EAGER),
    *gpu_attention((4, 16, 3000, 128), causal=True, dtype="f16"),
    *gpu_attention((64, 16, 197, 80)),
    *gpu_attention((4, 16, 4096, 96), causal=True),
    gpu("attention", (1, 16, 4, 128), SDPA_BACKENDS, keys=50000),
    cpu("attention", (1, 1, 4096, 64), ("eager",)),
    cpu("attention", (4, 12, 197, 80), ("eager",), step=True),
    cpu("attention", (1, 32, 1, 128), ("eager",), key_heads=8, keys=8192),
    cpu("attention", (1, 12, 512, 64), ("eager", "own-plain"), masked=True),
]


def _tenfold(row: Row, axis: int, work: int = 10) -> list[Row]:
    """The row, and the same with ten times one extent, which is `work` times the work."""
    shape = tuple(extent * (10 if i == axis else 1) for i, extent in enumerate(row.shape))
    return [row, replace(row, shape=shape, growth=work)]


# Each larger row is judged against the one before it.
TENFOLD = [
    *_tenfold(gpu("linear", (8192, 4096, 4096), ()), 0),
    *_tenfold(gpu("linear_backward", (8192, 4096, 4096), ()), 0),
    *_tenfold(gpu("linear_softmax", (4096, 30522, 768), ()), 1),
    *_tenfold(gpu("softmax", (32768, 4096), ()), 0),
    *_tenfold(gpu("softmax", (4096, 50257), ()), 1),
    *_tenfold(gpu("glu", (4096, 28672), (), activation="silu"), 0),
    *_tenfold(gpu("gated_mlp_step", (16384, 3072, 1024), ()), 0),
    *_tenfold(gpu("linear_cross_entropy_step", (16384, 50257, 768), ()), 1),
    *_tenfold(gpu("attention", (1, 16, 4096, 128), (), causal=True, step=True), 2, work=100),
    *_tenfold(cpu("linear", (512, 3072, 768), ()), 0),
    *_tenfold(cpu("linear_backward", (512, 3072, 768), ()), 0),
    *_tenfold(cpu("linear_softmax", (256, 30522, 768), ()), 0),
    *_tenfold(cpu("softmax", (4096, 4096), ()), 1),
    *_tenfold(cpu("gated_mlp_step", (512, 2048, 768), ()), 0),
    *_tenfold(cpu("linear_cross_entropy_step", (512, 50257, 256), ()), 0),
    *_tenfold(cpu("attention", (1, 4, 1024, 64), (), causal=True, step=True), 2, work=100),
]


def _sweep(device: str, dtype: str, elements: int) -> Iterator[Row]:
    """Softmax over row lengths and inner extents: the powers of two and their neighbours."""
    for length, top in (None, 20), (256, 14):
        for extent in sorted(
            {2**power + i for power in range(1, top + 1) for i in (-1, 0, 1)} - {1}
        ):
            inner = (extent,) if length is None else (length, extent)
            shape = (max(1, elements // math.prod(inner)), *inner)
            # Compiling each would take minutes.
            sampled = extent in {
                2**power + (power % 4 == 3) for power in range(21) if power % 4 != 1
            }
            peers = STREAMED if sampled and device == "cuda" else ("copy", "eager")
            for operator in "softmax", "softmax_backward":
                yield Row(device, operator, shape, dtype, peers, (), {"axis": 1})


SWEEP = [*_sweep("cuda", "bf16", 2**26), *_sweep("cpu", "f32", 2**22)]
