"""Symbols for a layer's tensors, which note the steps that are taken with them.

They know only the steps that a block can contain. Any other step, and any question about a size, a
dtype or a value, raises `Unknown`. So what they note holds for every batch.
"""

from collections.abc import Iterator
from typing import Any, NoReturn


class Unknown(Exception):
    """The code did something that no block does."""


def require(condition: object) -> None:
    if not condition:
        raise Unknown


class Opaque:
    """May be handed on, but not looked at."""

    def __init__(self, name: str = "") -> None:
        self.name = name

    def _refuse(self, *_: object) -> NoReturn:
        raise Unknown

    __bool__ = __eq__ = __ne__ = __getattr__ = __iadd__ = __imul__ = _refuse


_BATCH, _TOKENS, _WIDTH = Opaque(), Opaque(), Opaque()
TOKENS = (_BATCH, _TOKENS, _WIDTH)
HEADS = (_BATCH, _TOKENS, _WIDTH, _WIDTH)
_TRANSPOSED = (_BATCH, _WIDTH, _TOKENS, _WIDTH)


class Value(Opaque):
    """The result of the step `name` on `inputs`. `columns` is known for a projection's result."""

    def __init__(
        self,
        name: str,
        *inputs: "Value",
        detail: Any = True,
        shape: tuple[Opaque, ...] | None = None,
        columns: int = 0,
    ) -> None:
        require(all(isinstance(each, Value) for each in inputs))
        self.name, self.inputs, self.detail, self.columns = name, inputs, detail, columns
        self.shape: tuple[Opaque, ...] = shape or inputs[0].shape

    def size(self) -> tuple[Opaque, ...]:
        return self.shape

    def contiguous(self) -> "Value":
        return self

    def reshape(self, *extents: Any) -> "Value":
        batch, tokens, *rest = extents[0] if len(extents) == 1 else extents
        require(batch is _BATCH and tokens is _TOKENS)
        if self.shape is HEADS and len(rest) == 1:
            return Value("join heads", self, shape=TOKENS)
        require(self.shape is TOKENS and len(rest) == 2 and rest[1] > 0)
        return Value("split heads", self, detail=rest[1], shape=HEADS)

    view = reshape

    def transpose(self, *axes: int) -> "Value":
        require(self.shape is HEADS and sorted(axes) == [1, 2])
        return Value("transpose", self, shape=_TRANSPOSED)

    def __getitem__(self, index: Any) -> "Value":
        leading, columns = index
        start, stop, step = columns.indices(self.columns)
        require(leading is Ellipsis and step == 1 and start < stop)
        return Value("slice", self, detail=(start, stop))

    def split(self, size: int, dim: int) -> list["Value"]:
        require(dim in (2, -1))
        return [self[..., start : start + size] for start in range(0, self.columns, size)]

    def chunk(self, chunks: int, dim: int) -> list["Value"]:
        return self.split(-(-self.columns // chunks), dim)

    def __add__(self, other: "Value") -> "Value":
        return Value("add", self, other)

    def __mul__(self, other: Any) -> "Value":
        if isinstance(other, (int, float)):
            return Value("scale", self, detail=float(other))
        return Value("multiply", self, other)


class Mixed(Value):
    """What a mixture of experts returns: a tensor, or a pair of that and its router's scores."""

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`isinstance` asks for this, and no answer would hold for both."""
        raise Unknown

    def __iter__(self) -> Iterator[Opaque]:
        return iter((Value("first of two", self), Opaque()))


class Cache(Opaque):
    """What it gives back has no size, so a trace holds for any number of tokens in it."""

    def __init__(self) -> None:
        self.updates = 0

    def update(self, k: Value, v: Value, index: int, kwargs: Any = None) -> tuple[Value, Value]:
        self.updates += 1
        return Value("cache k", k, detail=index), Value("cache v", v, detail=index)
