"""A row is a problem's shape, its peers and the marks to reach. These are the ways to write one."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Mark:
    """Our speed must be at least `ratio` times that of the peer `over`, or of the best one."""

    ratio: float
    over: str = "best"
    only_on_avx2_epyc: bool = False  # on other CPUs the mark is to be level with the best peer


@dataclass(frozen=True)
class RateMark:
    """Our TFLOP/s must be at least this, on a Hopper GPU that imitates another."""

    teraflops: float


@dataclass(frozen=True)
class MemoryMark:
    """Our peak, beyond inputs and outputs, may be `limit` MiB, or `limit` times that of `over`."""

    limit: float
    over: str | None = None


AnyMark = Mark | RateMark | MemoryMark


@dataclass(frozen=True)
class Row:
    device: str
    operator: str  # a key of operators.PROBLEMS
    shape: tuple[int, ...]  # products: ([batch,] M, N, K)
    dtype: str
    peers: tuple[str, ...]  # keys of peers.PEERS
    marks: tuple[AnyMark, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)  # `general` times that path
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
LIBRARIES = ("eager", "onnxruntime", "onednn", "openblas")
STREAMED = ("copy", "eager", "compile")


def gpu(
    operator: str,
    shape: tuple[int, ...],
    peers: tuple[str, ...],
    *marks: AnyMark,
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


def level_on_cpu(operator: str, shape: tuple[int, ...], **options: Any) -> Row:
    """A corner for which no kernel is shaped, and which must still be no slower than eager."""
    return replace(cpu(operator, shape, ("eager",), **options), marks=(Mark(1.0),))


def cpu_rows(operator: str, shape: tuple[int, ...], over_eager: float, **options: Any) -> list[Row]:
    return marked_cpu(operator, shape, over_eager, peers=(*LIBRARIES, "compile", "copy"), **options)


def both_ways(operator: str, shape: tuple[int, ...], *shares: float, **options: Any) -> list[Row]:
    """Forward and backward on CUDA, each to reach this share of a copy's speed."""
    marks = [Mark(share, "copy") for share in shares]
    names = (operator, f"{operator}_backward")
    return [gpu(name, shape, STREAMED, *marks, **options) for name in names]


def tenfold(row: Row, axis: int, work: int = 10) -> list[Row]:
    """The row, and the same with ten times one extent, which is `work` times the work."""
    shape = tuple(extent * (10 if i == axis else 1) for i, extent in enumerate(row.shape))
    return [row, replace(row, shape=shape, growth=work)]
