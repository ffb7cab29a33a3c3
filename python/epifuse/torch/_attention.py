"""Attention for PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._descriptions.attention import Attention, MergeAttention
from ._eager import is_compiling
from ._gradients import Differentiable
from ._operands import product_operands, require_tensor
from ._operators import shortcut

_attention = Differentiable(Attention)
_merge = Differentiable(MergeAttention)
_shortcut = shortcut(Attention)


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
        direct = _shortcut(q, k, v, *optional, dropout_state, *settings, bottom_right)
        if direct is not None:
            return direct

    for name, tensor in ("q", q), ("k", k), ("v", v):
        require_tensor("attention", name, tensor)
    q, k, v = product_operands("attention", q, k, v)
    if dropout_p and dropout_state is None:
        dropout_state = torch.randint(2**63 - 1, (2,), device=q.device)
    keep_lse = return_lse or return_remainder
    tensors = (q, k, v, *optional, dropout_state)
    call = Attention(*tensors, *settings, bottom_right, keep_lse, _contiguous_dq_dk)
    y, lse, remainder = _attention.run(call)
    if return_remainder:
        return y, lse, remainder
    return (y, lse) if return_lse else y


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
    remainders = None if lse_remainders is None else _stacked(lse_remainders)
    y, lse, remainder = _merge.run(MergeAttention(_stacked(outputs), _stacked(lses), remainders))
    return (y, lse, remainder) if return_remainder else (y, lse)
