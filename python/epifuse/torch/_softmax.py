"""epifuse::softmax and epifuse::logsumexp."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _execution, _native
from .._arguments import checked_axis
from ._eager import RUNTIME, is_compiling, new_like
from ._gradients import Backward, matching_layout
from ._operators import (
    Operator,
    is_autocast,
    is_dtensor,
    new_per_row,
    require_tensor,
    rounded,
    statistics_dtype,
)


def _new_statistics(x: Tensor, bias: Tensor | None, axis: int) -> tuple[Tensor, Tensor]:
    """The lse and its remainder."""
    widest = bias if bias is not None and bias.dtype is torch.float64 else x
    lse = new_per_row(x, axis, statistics_dtype(widest.dtype))
    return lse, new_like(lse, lse.dtype)


def _softmax_outputs(
    x: Tensor, bias: Tensor | None, axis: int, dtype: torch.dtype, keep_lse: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    lse, remainder = _new_statistics(x, bias, axis) if keep_lse else (None, None)
    return new_like(x, dtype), lse, remainder


def _softmax_kernel(
    x: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    given_lse: Tensor | None,
    given_remainder: Tensor | None,
    axis: int,
    scale: float,
    log: bool,
    zero_masked_rows: bool,
    dtype: torch.dtype,
    keep_lse: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    given = given_lse is not None or given_remainder is not None
    if given and keep_lse:
        raise ValueError("softmax: the lse cannot be both given and asked for")
    y, lse, remainder = _softmax_outputs(x, bias, axis, dtype, keep_lse)
    _native.softmax(
        _execution.current(),
        RUNTIME,
        x=x,
        bias=bias,
        mask=mask,
        y=y,
        lse=lse,
        lse_remainder=remainder,
        given_lse=given_lse,
        given_remainder=given_remainder,
        lse_is_given=given,
        axis=axis,
        scale=scale,
        log=log,
        zero_masked_rows=zero_masked_rows,
    )
    return y, lse, remainder


def _logsumexp_kernel(
    x: Tensor, bias: Tensor | None, mask: Tensor | None, axis: int, scale: float
) -> tuple[Tensor, Tensor]:
    lse, remainder = _new_statistics(x, bias, axis)
    _native.softmax(
        _execution.current(),
        RUNTIME,
        x=x,
        bias=bias,
        mask=mask,
        lse=lse,
        lse_remainder=remainder,
        axis=axis,
        scale=scale,
    )
    return lse, remainder


_softmax = Operator(
    "softmax(Tensor x, Tensor? bias, Tensor? mask, Tensor? given_lse, Tensor? given_remainder,"
    " int axis, float scale, bool log, bool zero_masked_rows, ScalarType dtype, bool keep_lse)"
    " -> (Tensor, Tensor, Tensor)",
    _softmax_kernel,
    lambda *inputs: _softmax_outputs(inputs[0], inputs[1], inputs[5], *inputs[-2:]),
)

_logsumexp = Operator(
    "logsumexp(Tensor x, Tensor? bias, Tensor? mask, int axis, float scale) -> (Tensor, Tensor)",
    _logsumexp_kernel,
    lambda x, bias, mask, axis, scale: _new_statistics(x, bias, axis),
)

_backward = Backward(
    "softmax",
    inputs=("x", "bias", "mask", "y", "lse", "lse_remainder", "dy", "dlse"),
    gradients=("dx", "dbias", "dgiven_lse"),
    settings={"axis": "int", "scale": "float", "log": "bool", "lse_is_given": "bool"},
)


def _save_softmax(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    """Where the call made an lse, the probabilities are rebuilt from it; otherwise y is kept."""
    x, bias, mask, given_lse, given_remainder, axis, scale, log = inputs[:8]
    y, lse, remainder = output
    if lse is None:
        ctx.save_for_backward(None, None, mask, y, given_lse, given_remainder)
    else:
        ctx.save_for_backward(x, bias, mask, None, lse, remainder)
        ctx.mark_non_differentiable(remainder)
    ctx.layouts = tuple(map(matching_layout, (x, bias, given_lse)))
    ctx.settings = (axis, scale, log, given_lse is not None)
    ctx.set_materialize_grads(False)


def _save_logsumexp(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    x, bias, mask, axis, scale = inputs
    _save_softmax(ctx, (x, bias, mask, None, None, axis, scale, False), (None, *output))


def _gradients(ctx: Any, dy: Tensor | None, dlse: Tensor | None) -> list[Tensor | None]:
    """Of x, the bias, the mask and a given lse."""
    upstream = dlse if dy is None else dy
    if upstream is None:
        return [None] * 4
    inputs = (*ctx.saved_tensors, dy, dlse)
    dx, dbias, dgiven_lse = _backward(upstream, inputs, ctx.layouts, ctx.settings)
    return [dx, dbias, None, dgiven_lse]


_softmax.differentiate(
    _save_softmax, lambda ctx, dy, dlse, _: (*_gradients(ctx, dy, dlse), *(None,) * 7)
)
_logsumexp.differentiate(_save_logsumexp, lambda ctx, dlse, _: (*_gradients(ctx, None, dlse), None))


_shortcut = _native.shortcut(
    "softmax", "elements", ("x", "axis", "scale", "bias", "mask", "log", "zero_masked_rows")
)


def _default_dtype(input: Tensor) -> torch.dtype:
    """Autocast has PyTorch's softmax, log_softmax and logsumexp give f32, on CUDA only."""
    if is_autocast(input) and input.is_cuda and input.is_floating_point():
        return statistics_dtype(input.dtype)
    return input.dtype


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
) -> Any:
    """A drop-in for torch.softmax and torch.nn.functional.softmax, of z = scale * input + bias.

    Args:
        input: Any view. Nothing is copied, and the result has its memory format.
        dim: The axis to normalise. Default, as in PyTorch: 0 at ranks 0, 1 and 3, otherwise 1.
        _stacklevel: Unused, unless it is a dtype: this is where torch.softmax takes one.
        dtype: What the input is cast to first. From 16 bits to f32 costs no pass of its own.
        scale: Multiplies the input, not the bias.
        bias: Broadcasts to the input's shape.
        mask: Boolean, and broadcasts likewise. z is -inf where it is false.
        log: Give the log-softmax.
        zero_masked_rows: A row of all -inf gets probabilities of 0 instead of NaN.
        lse: A log-sum-exp from elsewhere, of the input's shape without `dim`. The result is then
            exp(z - lse), and 0 where the lse is infinite.
        lse_remainder: What rounding took from that lse. It gets no gradient.
        return_lse: Return (result, lse). The lse is f32 (f64 for f64), and has a gradient.
        return_remainder: Return (result, lse, what rounding took from the lse).
    """
    if isinstance(_stacklevel, torch.dtype):
        dtype = _stacklevel
    has_lse = return_lse or return_remainder or lse is not None or lse_remainder is not None
    if not (is_compiling() or has_lse or dim is None or dtype):
        direct = _shortcut(input, dim, scale, bias, mask, log, zero_masked_rows)
        if direct is not None:
            return direct

    name = "log_softmax" if log else "softmax"
    require_tensor(name, "input", input)
    if dtype is None:
        dtype = _default_dtype(input)
    elif dtype is not torch.float32 or input.itemsize != 2 or not input.is_floating_point():
        input = input.to(dtype)
        dtype = input.dtype  # it may have been a type of Python's
    rank = input.dim()
    x = input if rank else input[None]
    axis = int(rank not in (0, 1, 3)) if dim is None else checked_axis(name, dim, x.shape)

    tensors = (x, bias, mask, lse, lse_remainder)
    call, recorded = _softmax.route(tensors)
    # A 16-bit log-softmax is too coarse to rebuild the probabilities from.
    too_coarse = recorded and log and dtype.itemsize == 2 and lse is None
    keep_lse = return_lse or return_remainder or too_coarse
    settings = (axis, scale, log, zero_masked_rows, dtype, keep_lse)
    y, own_lse, remainder = call(*tensors, *settings)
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
) -> Any:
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
) -> Any:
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

    tensors, axis = (x, bias, mask), axes[0] if axes else 0
    if len(axes) > 1:
        bias, mask = (
            None if each is None else _folded(each, x.shape, axes) for each in tensors[1:]
        )
        tensors, axis = (_folded(x, x.shape, axes), bias, mask), x.dim() - len(axes)
    lse, remainder = _logsumexp(tensors, (axis, scale))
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
        lse = rounded(lse, out_dtype or _default_dtype(input))
    return (lse, remainder) if return_remainder else lse
