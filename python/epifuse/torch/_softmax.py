"""Softmax and its relatives for PyTorch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._arguments import checked_axis
from .._ops.softmax import Logsumexp, Softmax
from ._eager import is_compiling
from ._gradients import Differentiable
from ._operands import (
    autocast_to_f32,
    is_dtensor,
    require_data,
    require_tensor,
    require_type,
    rounded,
)
from ._results import Results

_softmax = Differentiable(Softmax)
_logsumexp = Differentiable(Logsumexp)


def softmax(
    input: Tensor,
    dim: int | None = None,
    _stacklevel: int | torch.dtype | None = 3,
    dtype: torch.dtype | None = None,
    *,
    scale: float = 1.0,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    log: bool = False,
    zero_masked_rows: bool = False,
    lse: Tensor | None = None,
    lse_remainder: Tensor | None = None,
    return_lse: bool = False,
    return_remainder: bool = False,
) -> Results:
    """A drop-in for torch.softmax and torch.nn.functional.softmax, of z = scale * input + bias.

    The other keywords are those of `epifuse.softmax`. Gradients flow through a given lse and a
    returned one, but through no remainder.

    Args:
        input: Any view. Nothing is copied, and the result has its memory format.
        dim: The axis to normalise. Default, as in PyTorch: 0 at ranks 0, 1 and 3, otherwise 1.
        _stacklevel: Unused, unless it is a dtype: this is where torch.softmax takes one.
        dtype: What the input is cast to first. From 16 bits to f32 costs no pass of its own.
        return_remainder: Return (result, lse, what rounding took from the lse).
    """
    if isinstance(_stacklevel, torch.dtype):
        dtype = _stacklevel
    is_given = lse is not None or lse_remainder is not None
    keep_lse = return_lse or return_remainder
    if not (is_compiling() or is_given or keep_lse or dim is None or dtype):
        direct = _softmax.shortcut((input, bias, mask, dim, scale, log, zero_masked_rows))
        if direct is not None:
            return direct

    name = "log_softmax" if log else "softmax"
    require_type(name, "input", input)
    if dtype is None:
        dtype = autocast_to_f32(input)
    elif dtype is not torch.float32 or input.itemsize != 2 or not input.is_floating_point():
        require_data(name, "input", input)
        input = input.to(dtype)
        dtype = input.dtype  # it may have been a type of Python's
    rank = input.dim()
    x = input if rank else input[None]
    axis = int(rank not in (0, 1, 3)) if dim is None else checked_axis(name, dim, x.shape)

    given = (lse, lse_remainder, is_given)
    call = Softmax(x, bias, mask, axis, scale, log, zero_masked_rows, *given, dtype, keep_lse)
    y, own_lse, remainder = _softmax.run(call)
    y = y if rank else y[0]
    if return_remainder:
        return y, own_lse, remainder
    return (y, own_lse) if return_lse else y


def log_softmax(
    input: Tensor,
    dim: int | None = None,
    _stacklevel: int | torch.dtype | None = 3,
    dtype: torch.dtype | None = None,
    *,
    scale: float = 1.0,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    zero_masked_rows: bool = False,
    lse: Tensor | None = None,
    lse_remainder: Tensor | None = None,
    return_lse: bool = False,
    return_remainder: bool = False,
) -> Results:
    """A drop-in for PyTorch's two functions of this name. The keywords are those of `softmax`."""
    return softmax(
        input,
        dim,
        _stacklevel,
        dtype,
        log=True,
        scale=scale,
        bias=bias,
        mask=mask,
        zero_masked_rows=zero_masked_rows,
        lse=lse,
        lse_remainder=lse_remainder,
        return_lse=return_lse,
        return_remainder=return_remainder,
    )


def _folded(tensor: Tensor, shape: torch.Size, axes: list[int]) -> Tensor:
    """Stretched to `shape`, with `axes` as one last axis. A copy if they cannot be one view."""
    require_tensor("logsumexp", "bias or mask", tensor)
    others = [axis for axis in range(len(shape)) if axis not in axes]
    extents = [*(shape[axis] for axis in others), math.prod([shape[axis] for axis in axes])]
    if is_dtensor(tensor):  # which cannot fold an axis that is sharded
        from ._division import gathered

        tensor = gathered(tensor.expand(shape), axes)
    return tensor.expand(shape).permute(*others, *axes).reshape(extents)


def logsumexp(
    input: Tensor,
    dim: int | Sequence[int],
    keepdim: bool = False,
    *,
    out: Tensor | None = None,
    scale: float = 1.0,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    return_remainder: bool = False,
) -> Results:
    """A drop-in for torch.logsumexp, of the z that `softmax` describes.

    Args:
        out_dtype: Default: that of the input. The lse is computed in f32 (f64 for f64).
        return_remainder: Return (lse, what rounding took from it), both as computed; see `softmax`.
    """
    require_tensor("logsumexp", "input", input)
    if not (input.is_floating_point() or input.is_complex()):
        input = input.to(torch.get_default_dtype())
    x = input if input.dim() else input[None]
    listed = (dim,) if isinstance(dim, int) or not isinstance(dim, Sequence) else dim
    axes = sorted({checked_axis("logsumexp", axis, x.shape) for axis in listed})
    if len(axes) < len(listed) or (not axes and input.dim()):
        raise ValueError(f"logsumexp: dim must name one or more different axes, not {dim}")

    axis = axes[0] if axes else 0
    if len(axes) > 1:
        bias, mask = (
            None if each is None else _folded(each, x.shape, axes) for each in (bias, mask)
        )
        x, axis = _folded(x, x.shape, axes), x.dim() - len(axes)
    lse, remainder = _logsumexp.run(Logsumexp(x, bias, mask, axis, scale))
    if keepdim and input.dim():
        for axis in axes:
            lse, remainder = lse.unsqueeze(axis), remainder.unsqueeze(axis)

    if out is not None:
        if lse.requires_grad:
            raise ValueError("logsumexp: out= is not differentiable, but a gradient is needed")
        if not out.is_floating_point():
            raise ValueError(f"logsumexp: out must have a floating dtype, not {out.dtype}")
        require_tensor("logsumexp", "out", out)
        lse = out.resize_(lse.shape).copy_(lse)
    elif out_dtype is not None or not return_remainder:
        lse = rounded(lse, out_dtype or autocast_to_f32(input))
    return (lse, remainder) if return_remainder else lse
