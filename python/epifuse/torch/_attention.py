"""epifuse::attention and epifuse::merge_attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _execution, _native
from .._arguments import attention_shape
from ._eager import RUNTIME, is_compiling, new_dense, new_like
from ._gradients import Backward, matching_layout, row_major_layout
from ._operators import Operator, product_operands, require_tensor, statistics_dtype

_INPUTS = (
    *("q", "k", "v", "bias", "mask", "sinks"),
    *("query_starts", "key_starts", "key_lengths", "dropout_state"),
)
_SETTINGS = {
    "scale": "float?",
    "softcap": "float?",
    "causal_offset": "SymInt?",
    "window": "SymInt?",
    "dropout": "float",
    "max_queries": "SymInt?",
    "max_keys": "SymInt?",
    "bottom_right": "bool",
}
_FIELDS = (*_INPUTS, *_SETTINGS, "y", "lse", "lse_remainder")

Outputs = tuple[Tensor, Tensor | None, Tensor | None]


def _new_statistics(y: Tensor) -> tuple[Tensor, Tensor]:
    *rows, _ = y.shape
    lse = new_dense(y, tuple(rows), statistics_dtype(y.dtype))
    return lse, new_like(lse, lse.dtype)


def _outputs(q: Tensor, v: Tensor, keep_lse: bool) -> Outputs:
    """If q is a view of [B, S, H, D], so is y: joining its heads then needs no copy."""
    shape = _, heads, queries, size = attention_shape(q.shape, v.shape)
    strides = q.stride()
    if 0 < strides[1] < strides[2]:
        y = q.new_empty_strided(shape, (queries * heads * size, size, heads * size, 1))
    else:
        y = new_dense(q, shape, q.dtype)
    return (y, *_new_statistics(y)) if keep_lse else (y, None, None)


def _kernel(*values: Any) -> Outputs:
    outputs = _outputs(values[0], values[2], keep_lse=values[-2])
    _native.attention(_execution.current(), RUNTIME, _FIELDS, *values[:-2], *outputs)
    return outputs


def _fake(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Outputs:
    outputs = _outputs(q, v, keep_lse=rest[-2])
    torch._check_value(
        k.shape[-1] == q.shape[-1],
        lambda: f"attention: q {list(q.shape)} and k {list(k.shape)} differ in D",
    )
    return outputs


_parameters = [
    *(f"Tensor {name}" for name in _INPUTS[:3]),
    *(f"Tensor? {name}" for name in _INPUTS[3:]),
    *(f"{kind} {name}" for name, kind in _SETTINGS.items()),
]
_attention = Operator(
    f"attention({', '.join(_parameters)}, bool keep_lse, bool contiguous_dq_dk)"
    " -> (Tensor, Tensor, Tensor)",
    _kernel,
    _fake,
)
_backward = Backward(
    "attention",
    inputs=(*_INPUTS, "y", "lse", "lse_remainder", "dy", "dlse"),
    gradients=("dq", "dk", "dv", "dbias", "dsinks"),
    settings=_SETTINGS,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
    q, k, v, bias, _, sinks = inputs[:6]
    ctx.save_for_backward(*inputs[: len(_INPUTS)], *output)
    dq, dk = map(row_major_layout if inputs[-1] else matching_layout, (q, k))
    ctx.layouts = (dq, dk, matching_layout(v), *map(row_major_layout, (bias, sinks)))
    ctx.settings = inputs[len(_INPUTS) : -2]
    if output[2] is not None:
        ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, dy: Tensor | None, dlse: Tensor | None, _: object) -> tuple[Any, ...]:
    upstream = dlse if dy is None else dy
    if upstream is None:
        return (None,) * len(ctx.needs_input_grad)
    *inputs, y, lse, remainder = ctx.saved_tensors
    if lse is None:  # the forward call did not expect a backward one
        _, lse, remainder = _attention(tuple(inputs), (*ctx.settings, True, False))
    dq, dk, dv, dbias, dsinks = _backward(
        upstream, (*inputs, y, lse, remainder, dy, dlse), ctx.layouts, ctx.settings
    )
    return (dq, dk, dv, dbias, None, dsinks, *(None,) * (len(ctx.needs_input_grad) - 6))


_attention.differentiate(_save, _gradients)


_shortcut = _native.shortcut("attention", "attention", ("q", "v", "k", *_INPUTS[3:], *_SETTINGS))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    scale: float | None = None,
    is_causal: bool = False,
    causal_offset: int | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    bottom_right: bool = False,
    query_starts: Tensor | None = None,
    key_starts: Tensor | None = None,
    key_lengths: Tensor | None = None,
    max_queries: int | None = None,
    max_keys: int | None = None,
    dropout_state: Tensor | None = None,
    return_remainder: bool = False,
    _contiguous_dq_dk: bool = False,
) -> Any:
    """Returns softmax(scale * q @ k.mT + bias) @ v, without storing the scores.

    q is [B, H, Sq, D], k is [B, Hk, Sk, D] and v is [B, Hk, Sk, Dv], with any strides. The keywords
    are those of `epifuse.attention`. Gradients reach q, k, v, bias and sinks, from the result and
    from the lse.

    Args:
        dropout_state: Default: drawn from PyTorch's generator for q's device.
        return_remainder: Return (result, lse, what rounding took from the lse); see
            `merge_attention`.
        _contiguous_dq_dk: Private. Lay out the gradients of q and k as [B, H, S, D], whatever
            their own order of axes. The backward pass of an eager RoPE is faster on those.
    """
    if is_causal and causal_offset is None:
        causal_offset = 0
    optional = (bias, mask, sinks, query_starts, key_starts, key_lengths)
    settings = (scale, softcap, causal_offset, window, dropout_p, max_queries, max_keys)
    if not (is_compiling() or return_lse or return_remainder or dropout_p):
        direct = _shortcut(q, v, k, *optional, dropout_state, *settings, bottom_right)
        if direct is not None:
            return direct

    for name, tensor in ("q", q), ("k", k), ("v", v):
        require_tensor("attention", name, tensor)
    q, k, v = product_operands("attention", q, k, v)
    if dropout_p and dropout_state is None:
        dropout_state = torch.randint(2**63 - 1, (2,), device=q.device)
    tensors = (q, k, v, *optional, dropout_state)
    call, recorded = _attention.route(tensors)
    keep_lse = return_lse or return_remainder or recorded
    y, lse, remainder = call(*tensors, *settings, bottom_right, keep_lse, _contiguous_dq_dk)
    if return_remainder:
        return y, lse, remainder
    return (y, lse) if return_lse else y


def _merge_fake(part_y: Tensor, *rest: object) -> tuple[Tensor, Tensor, Tensor]:
    y = part_y.new_empty(part_y.shape[1:])
    return (y, *_new_statistics(y))


def _merge_kernel(
    part_y: Tensor, part_lse: Tensor, part_lse_remainder: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    y, lse, remainder = _merge_fake(part_y)
    _native.merge_attention(
        _execution.current(),
        RUNTIME,
        part_y=part_y,
        part_lse=part_lse,
        part_lse_remainder=part_lse_remainder,
        y=y,
        lse=lse,
        lse_remainder=remainder,
    )
    return y, lse, remainder


_merge = Operator(
    "merge_attention(Tensor part_y, Tensor part_lse, Tensor? part_lse_remainder)"
    " -> (Tensor, Tensor, Tensor)",
    _merge_kernel,
    _merge_fake,
)
_merge_backward = Backward(
    "merge_attention",
    inputs=("part_y", "part_lse", "part_lse_remainder", "dy", "dlse"),
    gradients=("dpart_y", "dpart_lse"),
    settings={},
)


def _save_merge(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs)
    ctx.layouts = tuple(map(matching_layout, inputs[:2]))
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _merge_gradients(
    ctx: Any, dy: Tensor | None, dlse: Tensor | None, _: object
) -> tuple[Tensor | None, ...]:
    upstream = dlse if dy is None else dy
    if upstream is None:
        return None, None, None
    return (*_merge_backward(upstream, (*ctx.saved_tensors, dy, dlse), ctx.layouts, ()), None)


_merge.differentiate(_save_merge, _merge_gradients)


def _stacked(parts: Tensor | Sequence[Tensor]) -> Tensor:
    if isinstance(parts, Tensor):
        return parts
    parts = tuple(parts)
    for part in parts:
        require_tensor("merge_attention", "a part", part)
    return torch.stack(parts)


def merge_attention(
    outputs: Tensor | Sequence[Tensor],
    lses: Tensor | Sequence[Tensor],
    *,
    lse_remainders: Tensor | Sequence[Tensor] | None = None,
    return_remainder: bool = False,
) -> tuple[Tensor, ...]:
    """Returns (result, lse) of attention over all the keys, from those over P disjoint parts.

    Args:
        outputs: [P, ..., Dv], or a sequence of P tensors, which is stacked first.
        lses: [P, ...] likewise. A part is skipped in the rows where its lse is -inf.
        lse_remainders: Those of the lses, needed where the largest has a size of 4,096 or more.
        return_remainder: Also return that of the merged lse, for a further merge.
    """
    tensors = (
        _stacked(outputs),
        _stacked(lses),
        None if lse_remainders is None else _stacked(lse_remainders),
    )
    y, lse, remainder = _merge(tensors, ())
    return (y, lse, remainder) if return_remainder else (y, lse)
