"""New tensors for kernels and fake kernels: the Allocator of _ops/description.py.

Elsewhere, a mode or a tracer might miss these allocations.
"""

from typing import Any, TypeAlias

import torch
from torch import Tensor

from .. import _native
from .._arguments import broadcast_shape, without_axis

# A tensor, or a tuple if a `return_*` keyword asks for more. A type checker then knows the tensor's
# methods, and still lets the tuple be unpacked.
Results: TypeAlias = Tensor | Any

dense = _native.new_dense
like = _native.new_like
int64: Any = torch.int64


def broadcast(x: Tensor, other: Tensor, dtype: torch.dtype) -> Tensor:
    """In the memory format of an input that is not broadcast, if there is one."""
    if x.shape == other.shape:
        return like(x, dtype)
    shape = broadcast_shape(other.shape, x.shape)
    for operand in x, other:
        if operand.shape == shape:
            return like(operand, dtype)
    return dense(x, shape, dtype)


def per_row(x: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
    """The other axes keep the order that they have in memory."""
    shape = without_axis(x.shape, axis)
    if x.is_contiguous():
        return dense(x, shape, dtype)
    strides = torch.empty_like(x.select(axis, 0), device="meta").stride()
    return x.new_empty_strided(shape, strides, dtype=dtype)


def heads(q: Tensor, shape: tuple[int, ...]) -> Tensor:
    """If q is a view of [B, S, H, D], so is the result: joining its heads then needs no copy."""
    _, count, queries, head_dim = shape
    strides = q.stride()
    if not 0 < strides[1] < strides[2]:
        return dense(q, shape, q.dtype)
    return q.new_empty_strided(shape, (queries * count * head_dim, head_dim, count * head_dim, 1))


def statistics(x: Tensor, other: Tensor | None = None) -> torch.dtype:
    is_wide = x.dtype is torch.float64 or (other is not None and other.dtype is torch.float64)
    return torch.float64 if is_wide else torch.float32
