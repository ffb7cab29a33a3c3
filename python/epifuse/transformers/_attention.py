"""Attention, for every module that gets its function from transformers' attention interface.

The configuration keeps saying "sdpa" or "eager", which trainers, continuous batching and context
parallelism go by. The interface's answer is wrapped instead: for a marked module, and a call whose
every argument we know, our kernel computes what that function would.
"""

import collections
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.integrations import sdpa_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils import output_capturing

from ..torch import attention
from . import _implementations, _masks, _sequences, _steps
from ._deferred import Deferred, Keywords, defer, placeholder, real
from ._devices import home, why_no_kernels, why_sdpa
from ._guard import LeftAlone, is_dense, is_watched_globally
from ._implementations import Implementation
from ._masks import Mask, Visibility

Function = Callable[..., Any]


def _eager_functions(kind: type) -> list[Function] | None:
    """The defaults that a class gives to the interface. None if it does not use the interface."""
    for owner in kind.__mro__:
        forward = inspect.unwrap(vars(owner).get("forward", kind))
        names = forward.__code__.co_names if inspect.isfunction(forward) else ()
        if "get_interface" in names and any(
            forward.__globals__.get(name) is ALL_ATTENTION_FUNCTIONS for name in names
        ):
            found = [forward.__globals__.get(name) for name in names if "eager_attention" in name]
            return list(filter(None, found))
    return None


class _Mark:
    """Says that a module is patched. A copy of it prepares the process that it arrives in."""

    def __init__(self, eager_functions: list[Function], has_rope: bool) -> None:
        self.has_rope = has_rope
        if "get_interface" not in vars(ALL_ATTENTION_FUNCTIONS):
            ALL_ATTENTION_FUNCTIONS.get_interface = _get_interface
        _implementations.learn(sdpa_attention.sdpa_attention_forward)
        self.eager_functions = list(filter(_implementations.learn, eager_functions))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Mark, (self.eager_functions, self.has_rope)


def _get_interface(name: str, default: Function) -> Function:
    function: Function = type(ALL_ATTENTION_FUNCTIONS).get_interface(
        ALL_ATTENTION_FUNCTIONS, name, default
    )
    return functools.partial(_attend, function) if function in _implementations.known else function


def _wants_weights(module: Any, keywords: Keywords) -> bool:
    """transformers collects outputs by hooks, which stay when it no longer does."""
    collected = output_capturing._active_collector.get() if module._forward_hooks else None
    return bool(
        keywords.get("output_attentions")
        or getattr(getattr(module, "config", None), "output_attentions", False)
        or any("attentions" in name for name in collected or ())
        or any(
            getattr(hook, "__module__", None) != output_capturing.__name__
            for hook in module._forward_hooks.values()
        )
    )


def _takes(q: Tensor, operand: Any) -> bool:
    """Whether the kernel takes this beside q as a mask, a bias or sinks."""
    if operand is None:
        return True
    if not (is_dense(operand) or isinstance(operand, Mask)) or operand.dim() > 4:
        return False
    is_as_wide = (operand.dtype is torch.float64) == (q.dtype is torch.float64)
    return operand.dtype is torch.bool or (operand.is_floating_point() and is_as_wide)


def _can_fuse(
    found: Implementation, module: Any, tensors: tuple[Any, ...], keywords: Keywords
) -> bool:
    q, k, v, mask, bias, sinks = tensors
    if not (is_dense(q) and is_dense(k) and is_dense(v)) or not q.dim() == k.dim() == v.dim() == 4:
        return False
    if not (_takes(q, mask) and _takes(q, bias) and _takes(q, sinks)):
        return False
    groups = getattr(module, "num_key_value_groups", 1)
    if not q.shape[0] == k.shape[0] == v.shape[0] or q.shape[1] not in (
        k.shape[1],
        k.shape[1] * groups,
    ):
        return False
    if k.shape[1] != v.shape[1] or any(keywords.get(name) is not None for name in found.unknown):
        return False
    if found.is_eager:
        is_additive = mask is None or mask.is_floating_point()
        has_scale = keywords.get("scaling") is not None or not hasattr(module, "head_dim")
        is_known = is_additive and has_scale and not why_no_kernels(q.device, q.dtype)
        return is_known and not _wants_weights(module, keywords)
    is_refused = keywords.get("softcap") is not None or keywords.get("output_attentions")
    return not (is_refused or why_sdpa(q.device, q.dtype, max(q.shape[3], v.shape[3])))


def _is_causal(found: Implementation, module: Any, q: Tensor, keywords: Keywords) -> bool:
    """Without a mask, SDPA goes by the module, and an eager function lets every key be seen."""
    given = keywords.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if given is None else given
    return bool(is_causal and not found.is_eager and q.shape[2] > 1)


def _within_sequences(
    mask: Any, starts: Tensor, q: Tensor, is_causal: bool, is_eager: bool
) -> Tensor:
    """A dense mask that also keeps the stated sequences apart."""
    numbers = _sequences.numbers(starts, q.shape[0], q.shape[2], q.device)
    same = numbers[:, None, :, None] == numbers[:, None, None, :]
    if mask is None and is_causal:
        same = same.tril()
    if mask is None and not is_eager:
        return same
    if mask is not None and mask.dtype is torch.bool:
        return same & mask  # type: ignore[no-any-return]
    additive = q.new_zeros(()) if mask is None else mask
    return torch.where(same, additive, torch.finfo(additive.dtype).min)


def _joined(x: Tensor) -> Tensor:
    """[B, H, S, D] as [1, H, B * S, D]: a view, unless it comes from a cache."""
    return x.transpose(1, 2).flatten(0, 1).transpose(0, 1)[None]


def _compact_form(
    found: Implementation, mask: Any, is_causal: bool, starts: Tensor | None, q: Tensor, bias: Any
) -> Visibility | None:
    if mask is None:
        seen = Visibility(causal_offset=0 if is_causal else None)
    elif isinstance(mask, Mask) and mask.is_as_made():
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


def _weights(stock: Function, /, *arguments: Any, **keywords: Any) -> Any:
    return stock(*real(arguments), **keywords)[1]


def _attend(stock: Function, /, module: Any, *arguments: Any, **keywords: Any) -> Any:
    """q, k and v are [B, H, S, D], and the result [B, S, H, D]."""
    mark, found = getattr(module, "_epifuse_attention", None), _implementations.known[stock]
    if mark is None or len(arguments) + ("attention_mask" in keywords) != 4 or len(arguments) < 3:
        return stock(module, *arguments, **keywords)
    q, k, v, mask = (
        arguments if len(arguments) == 4 else (*arguments, keywords.pop("attention_mask"))
    )
    is_stock = found.stock.is_intact()
    is_causal = _is_causal(found, module, q, keywords)
    is_own = q.shape[2] == k.shape[2] and not getattr(module, "is_cross_attention", False)
    starts = _sequences.stated(keywords) if is_own else None

    bias = keywords.get("position_bias") if found.has_position_bias else None
    sinks = module.sinks if found.has_sinks else None
    is_fused = (
        is_stock
        and not is_watched_globally()
        and _can_fuse(found, module, (q, k, v, mask, bias, sinks), keywords)
    )
    seen = _compact_form(found, mask, is_causal, starts, q, bias) if is_fused else None
    if seen is None:
        mask = mask.dense() if isinstance(mask, Mask) else mask
        if starts is not None:
            mask = _within_sequences(mask, starts, q, is_causal, found.is_eager)
    if not is_fused:
        return stock(module, q, k, v, mask, **keywords)

    dropout = keywords.get("dropout", 0.0) if module.training or not found.is_eager else 0.0
    attend = functools.partial(
        attention,
        scale=keywords.get("scaling"),
        softcap=keywords.get("softcap") if found.has_softcap else None,
        sinks=None if sinks is None else sinks.flatten(),
        dropout_p=dropout,
        # Eager RoPE's backward pass adds dq and dk to tensors that are [B, H, S, D] in memory.
        _contiguous_dq_dk=mark.has_rope and not torch.compiler.is_compiling(),
    )
    if seen is not None:
        y = attend(
            *((q, k, v) if seen.starts is None else map(_joined, (q, k, v))),
            bias=bias,
            mask=seen.key_mask,
            causal_offset=seen.causal_offset,
            bottom_right=seen.bottom_right,
            window=seen.window,
            key_lengths=seen.key_lengths,
            query_starts=seen.starts,
            key_starts=seen.starts,
            max_queries=seen.longest,
            max_keys=seen.longest,
        )
    else:
        added = (
            mask
            if bias is None
            else sdpa_attention.create_position_bias_mask(bias, mask, is_causal, q, k)
        )
        y = (
            attend(q, k, v, mask=added)
            if added.dtype is torch.bool
            else attend(q, k, v, bias=added)
        )
    y = y.transpose(1, 2).reshape(q.shape[0], q.shape[2], q.shape[1], v.shape[3]).contiguous()
    if not found.is_eager:
        return y, None
    # Older models hand the weights up through their layers, without saying so to the interface.
    like = placeholder((*q.shape[:3], k.shape[2]), y.dtype, y.device)
    operands = (each.to(y.dtype) for each in (q, k, v))
    return y, defer(Deferred, like, _weights, stock, module, *operands, mask, **keywords)


def _why_stock(module: Any, eager_functions: list[Function], dtype: torch.dtype) -> str | None:
    config = getattr(module, "config", None)
    name = getattr(config, "_attn_implementation", None) or "eager"
    if name not in ("sdpa", "eager"):
        return f"{name} was chosen, which has rules of its own; load with sdpa"
    functions = (
        [ALL_ATTENTION_FUNCTIONS[name]] if name in ALL_ATTENTION_FUNCTIONS else eager_functions
    )
    found = [_implementations.known.get(function) for function in functions]
    if not found or not all(each and each.stock.is_intact() for each in found):
        return f"its {name} function was replaced, or computes something else"
    device = home(module)
    if name == "eager":
        if _wants_weights(module, {}):
            return "config.output_attentions or a hook asks for the weights, which we never store"
        return why_no_kernels(device, dtype)
    if getattr(module, "attn_logit_softcapping", None) is not None:
        return "sdpa has no softcap; load with eager, for which ours stands in"
    sizes = [getattr(module, name, 0) for name in ("head_dim", "qk_head_dim", "v_head_dim")]
    return why_sdpa(device, dtype, max(size for size in sizes if isinstance(size, int)))


def install(model: PreTrainedModel) -> str:
    reasons: collections.Counter[str | None] = collections.Counter()
    has_rope = any("Rotary" in type(module).__name__ for module in model.modules())
    for module in model.modules():
        eager_functions = _eager_functions(type(module))
        if eager_functions is not None:
            vars(module)["_epifuse_attention"] = _Mark(eager_functions, has_rope)
            reasons[_why_stock(module, eager_functions, model.dtype)] += 1
    if not reasons:
        raise LeftAlone("no module goes through transformers' attention interface")
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            vars(module)["_epifuse_masks"] = _masks.claim(module.config)
            _masks.install(module)
    fused = reasons.pop(None, 0)
    why = "; ".join(map(str, reasons))
    if not fused:
        raise LeftAlone(why)
    return f"fused in {fused} of {fused + reasons.total()} layers; {why}" if reasons else "fused"


def remove(model: PreTrainedModel) -> None:
    for module in model.modules():
        vars(module).pop("_epifuse_attention", None)
        vars(module).pop("_epifuse_masks", None)
    _steps.remove(model, _masks.Unpacked)
