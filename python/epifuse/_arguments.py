"""What both front ends must know before the C library, which checks the rest, sees a call."""

import math
import operator
from typing import Literal

Activation = Literal[
    "sigmoid", "tanh", "relu", "silu", "hardswish", "gelu", "gelu_tanh", "relu_squared"
]
Combine = Literal["add", "multiply"]
Joining = Literal["halves", "interleaved"]
Reduction = Literal["mean", "sum", "none"]


def check_number(name: str, argument: str, value: object) -> None:
    """Refuses what would pass for a number and mean something else. The extension calls it too."""
    if type(value) is int or type(value) is float or value is None:
        return
    if isinstance(value, bool) or str(getattr(value, "dtype", "")).endswith("bool"):
        raise TypeError(f"{name}: {argument} must be a number, not the bool {value}")
    if getattr(value, "requires_grad", False):
        raise TypeError(f"{name}: {argument} must be a number, not a tensor that needs a gradient")


def offset_of(is_causal: bool, causal_offset: int | None) -> int | None:
    """The C library has only the offset, and no causal rule without one."""
    return 0 if is_causal and causal_offset is None else causal_offset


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


def broadcast_shape(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
    """By NumPy's rule, if the two do broadcast."""
    padding = len(first) - len(second)
    pairs = zip((*(1,) * -padding, *first), (*(1,) * padding, *second), strict=True)
    return tuple(b if a == 1 else a for a, b in pairs)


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
