"""Norms and RoPE for PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._ops.norm import Normalize, Rope, check_without_layer, count_normalized, default_epsilon
from .._ops.parts import Norm, members
from .._structs import ENTRIES
from ._eager import is_compiling, private
from ._gradients import Differentiable
from ._operands import (
    autocast_to_f32,
    is_dtensor,
    promoted,
    random_state,
    refuse_gradients,
    require_tensor,
    require_type,
)
from ._results import Results

# The terms of the sum are saved only if that was not kept.
_fields = {*ENTRIES["norm_backward"].fields, "x", "x_bias", "residual"}
_norm = Differentiable(Normalize, backward_fields=_fields)
_rope = Differentiable(Rope)


def norm(
    x: Tensor,
    layer: Norm | None,
    *,
    x_bias: Tensor | None = None,
    residual: Tensor | None = None,
    scale: float = 1.0,
    dropout_p: float = 0.0,
    residual_after: bool = False,
    return_sum: bool = False,
    dropout_state: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Results:
    """Returns the norm of residual + scale * dropout(x + x_bias) along its last axis, in one pass.

    The arguments are those of `epifuse.norm`, and gradients flow through the sum too. Whichever
    result holds the residual has the two dtypes promoted, so an f32 stream stays f32. Otherwise
    `out_dtype` is by default that of x.
    """
    require_type("norm", "x", x)
    if residual is not None:
        require_type("norm", "residual", residual)
    if dropout_p and dropout_state is None:
        dropout_state = random_state(x)
    wide = promoted(x, (residual,))
    dtype, sum_dtype = (wide, x.dtype) if residual_after else (x.dtype, wide)
    if layer is None:
        check_without_layer(residual_after)
        sum_dtype = out_dtype or sum_dtype
    arguments: Any = (x, *members("norm", Norm, layer), out_dtype or dtype, x_bias, residual)
    arguments += (dropout_state, scale, dropout_p, residual_after, sum_dtype, layer is not None)
    arguments += (return_sum or layer is None,)
    y, total = _norm.run(Normalize(*arguments))
    y = total if layer is None else y
    return (y, total) if return_sum else y


def _flattened(name: str, tensor: Any, count: int) -> Any:
    """With its last `count` axes as one."""
    if tensor is None:
        return None
    require_tensor(name, "an operand", tensor)
    if is_dtensor(tensor):  # which cannot fold an axis that is sharded
        from ._division import gathered

        tensor = gathered(tensor, range(tensor.dim() - count, tensor.dim()))
    return tensor.flatten(-count)


# Whether CUDA's autocast makes the namesake f32, which for rms_norm depends on PyTorch's version.
_has_kernel = private("_C._dispatch_has_kernel_for_dispatch_key", lambda *_: True)
_WIDENED = {
    name: _has_kernel(f"aten::{name}", "AutocastCUDA") for name in ("rms_norm", "layer_norm")
}


def _drop_in(name: str, x: Tensor, shape: Any, layer: Any, dtype: torch.dtype | None) -> Tensor:
    """`layer` has the members of a Norm."""
    require_type(name, "input", x)
    if not is_compiling() and isinstance(shape, tuple | list) and x.shape[-1:] == tuple(shape):
        direct = _norm.shortcut((x, *layer, dtype))
        if direct is not None:
            return direct
    count = count_normalized(name, shape, x.shape, *layer[:2])
    dtype = dtype or (autocast_to_f32(x) if _WIDENED[name] else x.dtype)
    if count == 1:
        return _norm.apply((x, *layer, dtype))
    rows, weight, bias = (_flattened(name, each, count) for each in (x, *layer[:2]))
    return _norm.apply((rows, weight, bias, *layer[2:], dtype)).view(x.shape)


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    unit_offset: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """A drop-in for torch.nn.functional.rms_norm. It saves only its input and the weight.

    Args:
        unit_offset: Multiply by 1 + weight, as Gemma does.
        out_dtype: Default: the input's, whatever the weight's; under autocast, as in PyTorch.
    """
    if eps is None:
        eps = default_epsilon(getattr(input, "dtype", None) is torch.float64)
    layer = (weight, None, eps, False, unit_offset)
    return _drop_in("rms_norm", input, normalized_shape, layer, out_dtype)


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """A drop-in for torch.nn.functional.layer_norm; see `rms_norm`."""
    layer = (weight, bias, eps, True, False)
    return _drop_in("layer_norm", input, normalized_shape, layer, out_dtype)


def rope(
    x: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    *,
    interleaved: bool = False,
    norm: Norm | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns x * cos + rotate_half(x) * sin for the first R columns, and the others as they are.

    The arguments are those of `epifuse.rope`, and `out_dtype` is by default that of x. The tables
    get no gradient, and are refused if they need one.
    """
    arguments = (x, cos, sin, interleaved, *members("rope", Norm, norm), out_dtype)
    y = None if is_compiling() else _rope.shortcut(arguments)
    if y is not None:
        return y
    refuse_gradients("rope", cos=cos, sin=sin)
    return _rope.apply(arguments)
