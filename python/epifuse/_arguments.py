"""What both front ends must know before the C library, which checks the rest, sees a call."""

from collections.abc import Sequence
from typing import Any, Literal, TypeVar

Activation = Literal["sigmoid", "tanh", "relu", "silu", "hardswish", "gelu", "gelu_tanh"]
Combine = Literal["add", "multiply"]

T = TypeVar("T")


def product_shape(name: str, x: tuple[int, ...], weight: tuple[int, ...]) -> tuple[int, ...]:
    """[..., M, N] from [..., M, K] and [..., N, K], or [..., N] from [K]."""
    if len(weight) == 2 and x:
        *rows, _ = x  # slicing a torch.Size is slower
        return (*rows, weight[0])
    if len(weight) < 2 or not x:
        raise ValueError(
            f"{name}: x must be [..., K] and weight [..., N, K], not {list(x)} and {list(weight)}"
        )
    rank = max(len(x), len(weight))
    x_batch, weight_batch = (((1,) * rank + tuple(shape))[-rank:-2] for shape in (x, weight))
    batch = (b if a == 1 else a for a, b in zip(x_batch, weight_batch, strict=True))
    return (*batch, *x[-2:-1], weight[-2])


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
    rank = len(product_shape("linear_exp", x, weight))
    if axis == rank - 1:
        return False
    if axis in (-2, rank - 2) and len(x) > 1:
        return True
    allowed = "one of the last two axes" if len(x) > 1 else "the last axis"
    raise ValueError(f"linear_exp: axis must be {allowed} of a result of rank {rank}, not {axis}")
