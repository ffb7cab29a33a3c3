"""The attention function and its mask function, which transformers finds by name."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ..torch import attention
from . import _masks
from ._devices import path
from ._masks import OneSequenceEach, Visibility
from ._modules import FAMILIES, Methods

NAME = "epifuse"
_WIDEST_HOPPER_HEAD = 256


def has_softcap(config: Any) -> bool:
    return getattr(config, "attn_logit_softcapping", None) is not None


def _beats_sdpa(config: Any, device: torch.device, dtype: torch.dtype) -> bool:
    """The general path is slower than SDPA and no smaller, but SDPA has no softcap."""
    if config.model_type not in FAMILIES:
        raise ValueError(f"epifuse's attention does not know the family {config.model_type}")
    if device.type == "cpu" or has_softcap(config):
        return True
    if path(device) != "tuned":
        return False
    if torch.is_autocast_enabled("cuda") and dtype is not torch.float64:
        dtype = torch.get_autocast_dtype("cuda")
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return dtype in (torch.bfloat16, torch.float16) and size <= _WIDEST_HOPPER_HEAD


def _is_capturing(device: torch.device) -> bool:
    if device.type != "cuda" or torch.compiler.is_compiling():
        return False
    return torch.cuda.is_current_stream_capturing()


def _mask(
    *, attention_mask: Any, config: Any, dtype: torch.dtype, **arguments: Any
) -> Visibility | Tensor | None:
    """Takes the arguments of `sdpa_mask`, and leaves to it whatever has no compact form."""
    if isinstance(attention_mask, Visibility):
        return attention_mask
    real = None if isinstance(attention_mask, OneSequenceEach) else attention_mask
    batch, queries, keys = arguments["batch_size"], arguments["q_length"], arguments["kv_length"]
    if real is not None and real.shape[0] != batch:
        raise ValueError(f"attention_mask is {list(real.shape)}, but the batch has {batch} rows")
    device, window = arguments["device"], arguments.get("local_size")
    first_key = arguments["kv_offset"]
    filled = arguments["q_offset"] - first_key + queries
    is_square = not isinstance(filled, Tensor) and filled == keys and queries == keys
    may_be_packed = is_square and real is None and not arguments["allow_is_causal_skip"]

    if (
        not _beats_sdpa(config, device, dtype)
        or "allow_is_bidirectional_skip" in arguments
        or arguments["use_vmap"]  # the caller laid a pattern over the causal one
        or (may_be_packed and _is_capturing(device))
    ):
        dense: Tensor | None = sdpa_mask(attention_mask=real, **arguments)
        return dense
    if may_be_packed and queries > 1:
        return _masks.packed(arguments["mask_function"], batch, queries, window, device)
    if real is not None:
        real = real[:, first_key : first_key + keys]
        real = functional.pad(real, (0, keys - real.shape[1]))
    if not is_square:
        return _masks.cached(real, batch, keys, filled, window, device)
    return Visibility(window) if real is None else _masks.padded(real, window)


def _joined(x: Tensor) -> Tensor:
    """[B, H, S, D] as [1, H, B * S, D]: a view, unless it comes from a cache."""
    return x.transpose(1, 2).flatten(0, 1).transpose(0, 1)[None]


def _attend_compactly(
    attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, seen: Visibility
) -> Tensor:
    if seen.starts is not None:
        q, k, v = _joined(q), _joined(k), _joined(v)
    return attend(
        q,
        k,
        v,
        causal_offset=0,
        bottom_right=seen.bottom_right,
        window=seen.window,
        mask=seen.key_mask,
        key_lengths=seen.key_lengths,
        query_starts=seen.starts,
        key_starts=seen.starts,
        max_queries=seen.longest,
        max_keys=seen.longest,
    )


def _attention(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Visibility | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """q, k and v are [B, H, S, D], and the result [B, S, H, D]. The mask holds any window."""
    if not isinstance(mask, Visibility) and not _beats_sdpa(module.config, q.device, q.dtype):
        return sdpa_attention_forward(module, q, k, v, mask, dropout, scaling, **keywords)[0], None
    if keywords.get("position_bias") is not None:
        raise NotImplementedError("epifuse's attention for transformers takes no position_bias")
    if keywords.get("output_attentions"):
        warnings.warn("epifuse never stores attention weights; unpatch the model", stacklevel=2)

    # Eager RoPE's backward pass adds dq and dk to tensors that are [B, H, S, D] in memory.
    has_eager_rope = module.config.model_type != "gpt2" and not torch.compiler.is_compiling()
    attend = functools.partial(
        attention,
        scale=scaling,
        softcap=softcap,
        dropout_p=dropout,
        _contiguous_dq_dk=has_eager_rope,
    )
    if isinstance(mask, Visibility):
        if keywords.get("cu_seq_lens_q") is not None and mask.is_only_causal:
            mask = mask._replace(starts=keywords["cu_seq_lens_q"], longest=q.shape[2])
        y = _attend_compactly(attend, q, k, v, mask)
    elif mask is None:
        is_causal = keywords.get("is_causal")
        is_causal = (module.is_causal if is_causal is None else is_causal) and q.shape[2] > 1
        y = attend(q, k, v, causal_offset=0 if is_causal else None)
    else:
        y = attend(q, k, v, mask=mask) if mask.dtype is torch.bool else attend(q, k, v, bias=mask)
    return y.transpose(1, 2).reshape(q.shape[0], q.shape[2], q.shape[1], -1), None


def backbone_methods(stock: Any) -> Methods:
    """A batch without position_ids cannot be packed, which the mask function has no way to see.

    transformers would look at the positions that it made up itself: that waits for the device, and
    under torch.compile it concludes that every batch may be packed.
    """

    @functools.wraps(stock.forward)
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        tokens = arguments[0] if arguments else keywords.get("input_ids")
        tokens = keywords.get("inputs_embeds") if tokens is None else tokens
        if (
            self.config._attn_implementation == NAME
            and len(arguments) <= 1
            and tokens is not None
            and keywords.get("attention_mask") is None
            and keywords.get("position_ids") is None
        ):
            shape = tokens.shape[:-1] if tokens.is_floating_point() else tokens.shape
            keywords["attention_mask"] = OneSequenceEach(tuple(shape))
        return stock.forward(self, *arguments, **keywords)

    return {"forward": forward}


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
