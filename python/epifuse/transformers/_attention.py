"""One call of an attention function of transformers, by our kernel if we know every argument."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.integrations import sdpa_attention

from ..torch import attention
from . import _implementations, _sequences, _steps
from ._deferred import Deferred, Keywords, defer, placeholder
from ._devices import why_no_kernels, why_sdpa
from ._guard import collected, has_own_hooks, is_dense, is_watched_globally
from ._implementations import Implementation
from ._masks import Mask, Visibility

Function = Callable[..., Any]

_EVERY_KEY, _CAUSAL = Visibility(), Visibility(causal_offset=0)


def wants_weights(module: Any, keywords: Keywords) -> bool:
    """transformers collects outputs by hooks, which stay when it no longer does."""
    if module._forward_hooks and (
        has_own_hooks(module) or any("attentions" in name for name in collected())
    ):
        return True
    config = getattr(module, "config", None)
    return bool(keywords.get("output_attentions") or getattr(config, "output_attentions", False))


def _takes(q: Tensor, operand: Tensor) -> bool:
    """Whether the kernel takes this beside q as a mask, a bias or sinks."""
    if not is_dense(operand) or operand.dim() > 4:
        return False
    is_as_wide = (operand.dtype is torch.float64) == (q.dtype is torch.float64)
    return operand.dtype is torch.bool or (operand.is_floating_point() and is_as_wide)


def _can_fuse(
    found: Implementation, module: Any, tensors: tuple[Any, ...], keywords: Keywords
) -> bool:
    q, k, v, mask, *others = tensors
    for operand in others if type(mask) is Mask else (mask, *others):
        if operand is not None and not _takes(q, operand):
            return False
    for name in found.unknown:
        if keywords.get(name) is not None:
            return False
    (batch, heads, _, size), key_shape, value_shape = q.shape, k.shape, v.shape
    if not (batch == key_shape[0] == value_shape[0] and key_shape[1] == value_shape[1]):
        return False
    if heads != key_shape[1] and heads != key_shape[1] * getattr(module, "num_key_value_groups", 1):
        return False
    if found.is_eager:
        is_additive = mask is None or mask.is_floating_point()
        has_scale = keywords.get("scaling") is not None or not hasattr(module, "head_dim")
        is_known = is_additive and has_scale and not why_no_kernels(q.device, q.dtype)
        return is_known and not wants_weights(module, keywords)
    is_refused = keywords.get("softcap") is not None or keywords.get("output_attentions")
    return not (is_refused or why_sdpa(q.device, q.dtype, max(size, value_shape[3])))


def _is_causal(found: Implementation, module: Any, q: Tensor, keywords: Keywords) -> bool:
    """Without a mask, SDPA goes by the module, and an eager function lets every key be seen."""
    given = keywords.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if given is None else given
    return bool(is_causal and not found.is_eager and q.shape[2] > 1)


def _stated_starts(module: Any, q: Tensor, k: Tensor, keywords: Keywords) -> Tensor | None:
    starts = _sequences.stated(keywords) if module._epifuse_attention.is_on_text else None
    if starts is None or q.shape[2] != k.shape[2] or getattr(module, "is_cross_attention", False):
        return None
    return starts


def _dense_mask(
    found: Implementation, module: Any, q: Tensor, k: Tensor, mask: Any, keywords: Keywords
) -> Any:
    """The stock mask, which also keeps any stated sequences apart."""
    mask = mask.dense() if type(mask) is Mask else mask
    starts = _stated_starts(module, q, k, keywords)
    if starts is None:
        return mask
    numbers = _sequences.numbers(starts, q.shape[0], q.shape[2], q.device)
    same = numbers[:, None, :, None] == numbers[:, None, None, :]
    if mask is None and _is_causal(found, module, q, keywords):
        same = same.tril()
    if mask is None and not found.is_eager:
        return same
    if mask is not None and mask.dtype is torch.bool:
        return same & mask
    additive = torch.zeros((), dtype=q.dtype, device=q.device) if mask is None else mask
    return torch.where(same, additive, torch.finfo(additive.dtype).min)


def _joined(x: Tensor) -> Tensor:
    """[B, H, S, D] as [1, H, B * S, D]: a view, unless it comes from a cache."""
    return x.transpose(1, 2).flatten(0, 1).transpose(0, 1)[None]


def _compact_form(
    found: Implementation, tensors: tuple[Any, ...], is_causal: bool, starts: Tensor | None
) -> Visibility | None:
    q, k, _, mask, bias, _ = tensors
    if mask is None:
        seen = _CAUSAL if is_causal else _EVERY_KEY
    elif type(mask) is Mask and mask.describes(q, k):
        seen = mask.visibility
    else:
        return None
    if starts is not None:
        if seen.key_lengths is not None or seen.key_mask is not None:
            return None
        merged = _sequences.merged(starts.to(q.device), seen.starts, q.shape[0], q.shape[2])
        seen = seen.but(starts=merged, longest=seen.longest or q.shape[2])
    # An additive mask is finite, so it gives a query with no key the mean of all the values.
    if seen.may_see_nothing and (found.is_eager or bias is not None):
        return None
    return None if bias is not None and seen.starts is not None else seen


def is_ours(stock: Function, module: Any) -> bool:
    """Whether the module is patched, and this is a function that it was patched for."""
    mark = getattr(module, "_epifuse_attention", None)
    if mark is None:
        return False
    return not _implementations.known[stock].is_eager or stock in mark.eager_functions


def kernel_keywords(
    stock: Function, module: Any, q: Any, k: Any, v: Any, mask: Any, keywords: Keywords
) -> Keywords | None:
    """Those with which `attention` computes this call.

    Only the shape, dtype and device of q, k and v are looked at. Any `query_starts` in the result
    count through the rows of the batch, laid end to end.
    """
    found = _implementations.known[stock]
    bias = keywords.get("position_bias") if found.has_position_bias else None
    sinks = module.sinks if found.has_sinks else None
    tensors = (q, k, v, mask, bias, sinks)
    if not (found.stock.is_intact() and _can_fuse(found, module, tensors, keywords)):
        return None

    formula: Keywords = {
        "scale": keywords.get("scaling"),
        "softcap": keywords.get("softcap") if found.has_softcap else None,
        "sinks": None if sinks is None else sinks.flatten(),
        "dropout_p": keywords.get("dropout", 0.0) if module.training or not found.is_eager else 0.0,
    }
    is_causal = _is_causal(found, module, q, keywords)
    seen = _compact_form(found, tensors, is_causal, _stated_starts(module, q, k, keywords))
    if seen is None:
        dense = _dense_mask(found, module, q, k, mask, keywords)
        if bias is not None:
            dense = sdpa_attention.create_position_bias_mask(bias, dense, is_causal, q, k)
        return {**formula, "mask" if dense.dtype is torch.bool else "bias": dense}
    offset, window, bottom_right, key_lengths, key_mask, starts, longest, _ = seen
    formula.update(bias=bias, mask=key_mask, key_lengths=key_lengths)
    formula.update(causal_offset=offset, bottom_right=bottom_right, window=window)
    if starts is not None:
        formula.update(
            query_starts=starts, key_starts=starts, max_queries=longest, max_keys=longest
        )
    return formula


def _by_stock(stock: Function, module: Any, tensors: tuple[Any, ...], keywords: Keywords) -> Any:
    q, k, v, mask = tensors
    mask = _dense_mask(_implementations.known[stock], module, q, k, mask, keywords)
    return stock(module, q, k, v, mask, **keywords)


def _weights(*arguments: Any) -> Any:
    return _by_stock(*arguments)[1]


def attend(stock: Function, /, module: Any, *arguments: Any, **keywords: Any) -> Any:
    """Takes q, k and v of [B, H, S, D] and a mask, and returns [B, S, H, D] and the weights."""
    is_patched = is_ours(stock, module)
    if is_patched and len(arguments) == 3 and "attention_mask" in keywords:
        arguments = (*arguments, keywords.pop("attention_mask"))
    if not is_patched or len(arguments) != 4:
        return stock(module, *arguments, **keywords)
    q, k, v, mask = arguments
    is_plain = is_dense(q) and is_dense(k) and is_dense(v) and q.dim() == k.dim() == v.dim() == 4
    is_plain = is_plain and not is_watched_globally()
    options = kernel_keywords(stock, module, q, k, v, mask, keywords) if is_plain else None
    if options is None:
        return _by_stock(stock, module, arguments, keywords)

    # The backward pass of a stock RoPE adds dq and dk to tensors that are [B, H, S, D] in memory.
    has_stock_rope = module._epifuse_attention.has_rope and _steps.step_of(module) is None
    options["_contiguous_dq_dk"] = has_stock_rope and not torch.compiler.is_compiling()
    if "query_starts" in options:
        y = attention(_joined(q), _joined(k), _joined(v), **options).transpose(1, 2)
        y = y.reshape(q.shape[0], q.shape[2], q.shape[1], v.shape[3])
    else:
        y = attention(q, k, v, **options).transpose(1, 2)
    if not _implementations.known[stock].is_eager:
        return y.contiguous(), None
    # Some layers use the weights, or hand them on, without saying so to the interface.
    like = placeholder((*q.shape[:3], k.shape[2]), y.dtype, y.device)
    tensors = (q.to(y.dtype), k.to(y.dtype), v.to(y.dtype), mask)
    return y.contiguous(), defer(Deferred, like, _weights, stock, module, tensors, keywords)
