"""What a description of an operator says. It knows no array library.

A description is a dataclass, and an instance is one call. Its fields are the operator's arguments,
and its results become attributes too. The C function gets those that have the name of a field of
its struct; the rest, such as `dtype` and `keep_lse`, only steer the methods below.

The backward pass follows from the struct of the C function ENTRY_backward: the arguments and
results that it reads are saved, and dNAME is the gradient of NAME.

A field `up: Projection` or `norm: Norm` stands for one field for each of its members, such as
`up_weight` and `up_bias`, which are all None if the part is absent.
"""

import inspect
from enum import IntEnum
from typing import Annotated, Any, ClassVar, Protocol, TypeAlias

from .parts import PARTS
from .parts import Tensor as Tensor

# For the fields' annotations, of which PyTorch's schema is made; so is Tensor, or an array.
Written: TypeAlias = Annotated[Any, "Written"]  # a tensor that the call writes to
ScalarType: TypeAlias = Annotated[Any, "ScalarType"]  # None: that of the first operand, promoted
SymInt: TypeAlias = Annotated[int, "SymInt"]  # it may depend on a compiled graph's shapes

Shape = tuple[int, ...]
Names = tuple[str, ...]

# A label for each axis of a tensor, aligned with the last as in broadcasting. As in an einsum, axes
# with the same label are sharded together. None is an axis that stays whole.
Labels = tuple[str | None, ...]
HEADS = "heads"  # the one label whose extents may differ, as those of GQA's heads do


def numbered(rank: int, whole: int | None = None) -> Labels:
    return tuple(None if axis == whole else f"axis {rank - axis}" for axis in range(rank))


# The shapes of a first result that native/shortcut.c knows how to make.
ResultRule = IntEnum("ResultRule", "ELEMENTS LAYER LAYER_ROWS ATTENTION REDUCTION", start=0)


class Allocator(Protocol):
    """How a front end makes results, on the device of the first argument."""

    int64: ScalarType

    def dense(self, like: Tensor, shape: Shape, dtype: ScalarType, /) -> Tensor:
        """Row-major."""

    def like(self, x: Tensor, dtype: ScalarType, /) -> Tensor:
        """With the shape of x and its order of axes in memory."""

    def broadcast(self, x: Tensor, other: Tensor, dtype: ScalarType, /) -> Tensor:
        """The same, for the shape to which the two broadcast."""

    def per_row(self, x: Tensor, axis: int, dtype: ScalarType, /) -> Tensor:
        """With the shape of x less one axis."""

    def heads(self, q: Tensor, shape: Shape, /) -> Tensor:
        """[B, H, S, D] in q's dtype."""

    def statistics(self, x: Tensor, other: Tensor | None = None, /) -> ScalarType:
        """The dtype of an lse, a loss or an entropy: f64 if either is, or else f32."""


class Description:
    name: str
    entry: ClassVar[str]  # the C function, without ef_. Default: the name
    results: ClassVar[Names] = ()  # those that are only for the backward pass come last
    returned: tuple[Any, ...]  # their values, where a front end must put them aside
    constants: ClassVar[Names] = ("lse_remainder",)  # results that carry no gradient

    # The first result has its shape from the operands, and its dtype from the first of them and
    # the tensors that promote it.
    operands: ClassVar[Names] = ("x",)
    promotes: ClassVar[Names] = ()
    shortcut_rule: ClassVar[ResultRule | None] = None

    factors: ClassVar[Names] = ()  # the operands of GEMMs, which autocast casts
    contracted: ClassVar[Names] = ()  # tensors whose last extents must agree
    row_major: Names = ()  # tensors whose gradients are; the others' keep their order of axes

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls) and not hasattr(cls, "entry"):
            cls.entry = cls.name
        for result in cls.results:
            setattr(cls, result, None)
        fields: dict[str, Any] = {}
        for name, kind in inspect.get_annotations(cls).items():
            if kind in PARTS:
                fields |= {f"{name}_{each}": t | None for each, t in kind.__annotations__.items()}
            else:
                fields[name] = kind
        cls.__annotations__ = fields

    def has(self, norm: str) -> bool:
        return getattr(self, f"{norm}_centered") is not None

    def allocate(self, new: Allocator) -> None:
        """Sets the results that are wanted."""

    def allocate_lse(self, new: Allocator, like: Tensor, rows: Shape) -> None:
        dtype = new.statistics(like)
        self.lse, self.lse_remainder = new.dense(like, rows, dtype), new.dense(like, rows, dtype)

    def lift_vector(self) -> bool:
        """Whether x was a vector. If so, the call now has one row, which the C library needs."""
        return False

    def needs_lse(self) -> bool:
        """Whether the backward pass does. Then there must be a field `keep_lse`."""
        return False

    def expect_backward(self) -> None:
        """Before a call that autograd records: asks for the results that its backward reads."""
        if self.needs_lse():
            self.keep_lse = True

    def lacks(self) -> Names:
        """For a backward pass that was not expected: the unset flag, and the results it keeps."""
        return (
            ("keep_lse", "lse", "lse_remainder") if self.needs_lse() and not self.keep_lse else ()
        )

    def drop_unneeded(self) -> None:
        """After such a call: sets to None the tensors that this backward pass will not read."""

    def axes(self) -> dict[str, Labels]:
        """How DTensors may be sharded. An argument left out stays whole; a result is dropped."""
        raise NotImplementedError(f"{self.name} takes no DTensors")

    # FLOPs are those of the GEMMs of the same thing in plain PyTorch. So nothing is counted for a
    # softmax, for what a backward pass recomputes, or against what a causal mask saves.

    def flops(self) -> int:
        return 0

    @classmethod
    def backward_flops(cls, call: Any) -> int:
        """`call` has the saved tensors, the gradients and the other arguments by name."""
        return 0
