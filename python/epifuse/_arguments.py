"""What both front ends must know before the C library, which checks the rest, sees a call."""

import math
import operator
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

Activation = Literal["sigmoid", "tanh", "relu", "silu", "hardswish", "gelu", "gelu_tanh"]
Combine = Literal["add", "multiply"]
Reduction = Literal["mean", "sum", "none"]

T = TypeVar("T")


def check_number(name: str, argument: str, value: object) -> None:
    """Refuses what would pass for a number and mean something else. The extension calls it too."""
    if type(value) is int or type(value) is float or value is None:
        return
    if isinstance(value, bool) or str(getattr(value, "dtype", "")).endswith("bool"):
        raise TypeError(f"{name}: {argument} must be a number, not the bool {value}")
    if getattr(value, "requires_grad", False):
        raise TypeError(f"{name}: {argument} must be a number, not a tensor that needs a gradient")


def checked_axis(name: str, axis: int, shape: tuple[int, ...]) -> int:
    """`axis`, counted from the front."""
    if type(axis) is not int:
        check_number(name, "the axis", axis)
        if not hasattr(axis, "__index__"):
            raise TypeError(f"{name}: the axis must be an integer, not {axis!r}")
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"{name}: axis {axis} is out of range for the shape {list(shape)}")
    return operator.index(axis) % len(shape)


def without_axis(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    extents = list(shape)
    del extents[axis]
    return tuple(extents)


def half_extent(shape: tuple[int, ...], axis: int) -> int:
    if shape[axis] % 2:
        raise ValueError(f"glu: axis {axis} of {list(shape)} has an odd extent, so no halves")
    return shape[axis] // 2


def broadcast_shape(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
    """By NumPy's rule, if the two do broadcast."""
    padding = len(first) - len(second)
    pairs = zip((*(1,) * -padding, *first), (*(1,) * padding, *second), strict=True)
    return tuple(b if a == 1 else a for a, b in pairs)


def layer_shape(name: str, x: tuple[int, ...], weight: tuple[int, ...]) -> tuple[int, ...]:
    """[..., N] from [..., K] and [N, K], for the operators whose weights have no leading axes."""
    if len(weight) != 2 or not x:
        raise ValueError(
            f"{name}: x must be [..., K] and a weight [N, K], not {list(x)} and {list(weight)}"
        )
    *rows, _ = x  # slicing a torch.Size is slower
    return (*rows, weight[0])


def check_labels(name: str, target: tuple[int, ...], tokens: tuple[int, ...]) -> None:
    """Once tokens are flattened, the C library could only compare their counts."""
    if target != tokens:
        raise ValueError(f"{name}: target must have the shape {list(tokens)}, not {list(target)}")


def fold_logit_scale(
    name: str, scale: float, softcap: float | None, temperature: float
) -> tuple[float | None, float]:
    """The softcap and temperature that give the scores of scale * z from z itself.

    c * tanh(scale * z / c) / t is (c / scale) * tanh(z / (c / scale)) / (t / scale).
    """
    if type(scale) is float and scale == 1:
        return softcap, temperature
    for argument, value in (
        ("logit_scale", scale),
        ("softcap", softcap),
        ("temperature", temperature),
    ):
        check_number(name, argument, value)
    if not 0 < scale < math.inf:
        raise ValueError(f"{name}: logit_scale must be positive and finite, not {scale}")
    return None if softcap is None else softcap / scale, temperature / scale


def product_shape(name: str, x: tuple[int, ...], weight: tuple[int, ...]) -> tuple[int, ...]:
    """[..., M, N] from [..., M, K] and [..., N, K], or [..., N] from [K]."""
    if len(weight) == 2 and x:
        *rows, _ = x
        return (*rows, weight[0])
    if len(weight) < 2 or not x:
        raise ValueError(
            f"{name}: x must be [..., K] and weight [..., N, K], not {list(x)} and {list(weight)}"
        )
    return (*broadcast_shape(x[:-2], weight[:-2]), *x[-2:-1], weight[-2])


def one_row(array: Any) -> Any:
    """[..., N] as [..., 1, N]: the C library takes a vector x as a matrix of one row."""
    return array[..., None, :] if getattr(array, "shape", None) else array


def one_entry(array: Any) -> Any:
    """[...] as [..., 1]: the same for what there is one of per row."""
    return array[..., None] if hasattr(array, "shape") else array


def epilogue_operands(
    then: Sequence[tuple[Combine, T]], residual: T | None
) -> tuple[Combine, T | None, Combine, T | None]:
    """How d0 is combined, d0, how d1 is combined, and d1."""
    if not then:
        return "add", residual, "add", None
    steps: list[tuple[Combine, T | None]] = [*then]
    if residual is not None:
        steps.append(("add", residual))
    if len(steps) > 2:
        raise ValueError(f"linear: then and residual take two operands at most, not {len(steps)}")
    steps.append(("add", None))
    return (*steps[0], *steps[1])


def is_per_column(axis: int, x: tuple[int, ...], weight: tuple[int, ...]) -> bool:
    """Whether `axis`, along which linear_exp's lse was taken, is M rather than N."""
    if axis == -1:
        return False
    check_number("linear_exp", "axis", axis)
    rank = len(product_shape("linear_exp", x, weight))
    if axis == rank - 1:
        return False
    if axis in (-2, rank - 2) and len(x) > 1:
        return True
    allowed = "one of the last two axes" if len(x) > 1 else "the last axis"
    raise ValueError(f"linear_exp: axis must be {allowed} of a result of rank {rank}, not {axis}")
