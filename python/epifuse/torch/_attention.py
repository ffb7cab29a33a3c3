"""Attention for PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._arguments import offset_of
from .._ops.attention import Attention, MergeAttention
from ._eager import is_compiling
from ._gradients import Differentiable
from ._operands import random_state, require_tensor, require_type
from ._results import Results

attention_operator = Differentiable(Attention)
_merge = Differentiable(MergeAttention)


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
) -> Results:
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
    causal_offset = offset_of(is_causal, causal_offset)
    if dropout_p and dropout_state is None:
        require_type("attention", "q", q)
        dropout_state = random_state(q)
    settings = (scale, causal_offset, dropout_p, softcap, window, max_queries, max_keys)
    optional = (bias, mask, sinks, query_starts, key_starts, key_lengths, dropout_state)
    arguments = (q, k, v, *settings, bottom_right, *optional, _contiguous_dq_dk)
    declines = is_compiling() or return_lse or return_remainder
    y = None if declines else attention_operator.shortcut(arguments)
    return attention_operator.apply(arguments, return_lse, return_remainder) if y is None else y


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

    The arguments are those of `epifuse.merge_attention`. `return_remainder` adds what rounding took
    from the merged lse, for a further merge.
    """
    remainders = None if lse_remainders is None else _stacked(lse_remainders)
    y, lse, remainder = _merge.run(MergeAttention(_stacked(outputs), _stacked(lses), remainders))
    return (y, lse, remainder) if return_remainder else (y, lse)
