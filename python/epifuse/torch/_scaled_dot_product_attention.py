"""The drop-in for torch.nn.functional.scaled_dot_product_attention."""

import math

import torch
from torch import Tensor

from ._attention import attention, attention_operator
from ._eager import is_compiling
from ._operands import require_tensor

_NAME = "scaled_dot_product_attention"


def _heads(tensor: Tensor) -> int:
    return tensor.shape[-3] if tensor.dim() > 2 else 1


def _with_heads(tensor: Tensor, heads: int) -> Tensor:
    """Repeats each head; without a copy if there is only one."""
    if _heads(tensor) == heads:
        return tensor
    if _heads(tensor) == 1:
        return tensor.expand(*tensor.shape[:-3], heads, *tensor.shape[-2:])
    return tensor.repeat_interleave(heads // _heads(tensor), dim=-3)


def _with_batch(tensor: Tensor, batch: tuple[int, ...]) -> Tensor:
    """[..., H, S, D] as [B, H, S, D]. A copy is made if the leading axes fold into no one axis."""
    if len(batch) == 1 and tensor.shape[:-3] == batch:
        return tensor
    inner = (1, 1, 1, *tensor.shape)[-3:]
    return tensor.expand(*batch, *inner).reshape(math.prod(batch), *inner)


def _match_heads(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> tuple[Tensor, Tensor, Tensor]:
    counts = _heads(q), _heads(k), _heads(v)
    if counts[0] == counts[1] == counts[2]:
        return q, k, v
    if grouped:
        heads = counts[0]
        if not all(count and heads % count == 0 for count in counts[1:]):
            raise ValueError(f"{_NAME}: the heads of key and value must divide query's: {counts}")
    else:
        heads = next(count for count in counts if count != 1)
        if not all(count in (1, heads) for count in counts):
            raise ValueError(f"{_NAME}: without enable_gqa, the heads must broadcast: {counts}")
    shared = counts[1] if counts[1] == counts[2] else heads
    return _with_heads(q, heads), _with_heads(k, shared), _with_heads(v, shared)


def _fit_as_they_are(q: torch.Size, k: torch.Size, v: torch.Size, grouped: bool) -> bool:
    if not (len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1]):
        return False
    return q[1] == k[1] or (grouped and k[1] > 0 and q[1] % k[1] == 0)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Stands in for PyTorch's function of this name; see `attention` for what else there is.

    Unlike there, `is_causal` and `attn_mask` may be combined, a false mask hides even a NaN score,
    dropout draws other bits, and nested tensors are refused.
    """
    if attn_mask is None and not (dropout_p or is_compiling()):
        causal_offset = 0 if is_causal else None
        direct = attention_operator.shortcut((query, key, value, scale, causal_offset, dropout_p))
        # The library groups heads unasked, where PyTorch raises an error.
        if direct is not None and (enable_gqa or key.shape[1] in (1, query.shape[1])):
            return direct

    for name, tensor in ("query", query), ("key", key), ("value", value):
        require_tensor(_NAME, name, tensor)
        if tensor.is_nested:
            raise NotImplementedError(f"{_NAME}: {name} is nested; see attention's query_starts")
        if tensor.dim() < 2:
            raise ValueError(f"{_NAME}: {name} must be [..., S, D], not {list(tensor.shape)}")
    q, k, v, shape = query, key, value, query.shape
    batch: tuple[int, ...]
    if _fit_as_they_are(shape, key.shape, value.shape, enable_gqa):
        rank, batch = 4, (shape[0],)
    else:
        rank = max(query.dim(), key.dim(), value.dim())
        batch = shape[:-3]
        if not batch == key.shape[:-3] == value.shape[:-3]:
            batch = torch.broadcast_shapes(batch, key.shape[:-3], value.shape[:-3])
        q, k, v = (_with_batch(each, batch) for each in _match_heads(q, k, v, enable_gqa))

    bias = mask = None
    bottom_right = False
    if type(attn_mask).__name__ == "CausalBias":  # importing its module takes seconds
        if is_causal:
            raise ValueError(f"{_NAME}: is_causal cannot be combined with a CausalBias")
        is_causal, bottom_right = True, vars(attn_mask)["variant"].name == "LOWER_RIGHT"
    elif attn_mask is not None:
        require_tensor(_NAME, "attn_mask", attn_mask)
        if len(batch) > 1 and attn_mask.dim() > 3:
            shared = all(extent == 1 for extent in attn_mask.shape[:-3])
            attn_mask = attn_mask.flatten(0, -4) if shared else _with_batch(attn_mask, batch)
        if attn_mask.dtype is torch.bool:
            mask = attn_mask
        else:
            widen = q.dtype is torch.float64 and attn_mask.is_floating_point()
            bias = attn_mask.double() if widen else attn_mask

    y: Tensor = attention(
        q,
        k,
        v,
        bias=bias,
        mask=mask,
        scale=scale,
        causal_offset=0 if is_causal else None,
        dropout_p=dropout_p,
        bottom_right=bottom_right,
    )
    return y if rank == 4 else y.reshape((*batch, *y.shape[1:])[-rank:])
