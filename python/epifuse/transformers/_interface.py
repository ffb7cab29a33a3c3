"""Attention, for every module that gets its function from transformers' attention interface.

The configuration keeps saying "sdpa" or "eager", which trainers, continuous batching and context
parallelism go by. The interface's answer is wrapped instead, and stays stock for a module that has
no mark.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.integrations import sdpa_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from . import _implementations, _masks, _rope
from ._attention import attend, wants_weights
from ._devices import home, why_no_kernels, why_sdpa
from ._report import summary

Function = Callable[..., Any]


def _eager_functions(kind: type, is_collected: bool) -> list[Function] | None:
    """The defaults that a class gives to the interface. None if it does not use the interface."""
    for owner in kind.__mro__:
        forward = inspect.unwrap(vars(owner).get("forward", kind))
        names = forward.__code__.co_names if inspect.isfunction(forward) else ()
        if "get_interface" in names and any(
            forward.__globals__.get(name) is ALL_ATTENTION_FUNCTIONS for name in names
        ):
            if not is_collected and "output_attentions" in inspect.signature(forward).parameters:
                return []  # it returns eager's weights, and may not tell the interface when
            found = [forward.__globals__.get(name) for name in names if "eager_attention" in name]
            return list(filter(None, found))
    return None


class _Mark:
    """Says that a module is patched. A copy of it prepares the process that it arrives in."""

    def __init__(self, eager_functions: list[Function], has_rope: bool, is_on_text: bool) -> None:
        self.has_rope = has_rope
        self.is_on_text = is_on_text  # an image tower or an encoder is also told the text's starts
        if "get_interface" not in vars(ALL_ATTENTION_FUNCTIONS):
            ALL_ATTENTION_FUNCTIONS.get_interface = _get_interface
        _implementations.learn(sdpa_attention.sdpa_attention_forward)
        self.eager_functions = list(filter(_implementations.learn, eager_functions))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Mark, (self.eager_functions, self.has_rope, self.is_on_text)


def _get_interface(name: str, default: Function) -> Function:
    function: Function = type(ALL_ATTENTION_FUNCTIONS).get_interface(
        ALL_ATTENTION_FUNCTIONS, name, default
    )
    return functools.partial(attend, function) if function in _implementations.known else function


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
        return f"its {name} function was replaced, or is not used in a way that we know"
    device = home(module)
    if name == "eager":
        if wants_weights(module, {}):
            return "config.output_attentions or a hook asks for the weights, which we never store"
        return why_no_kernels(device, dtype)
    if getattr(module, "attn_logit_softcapping", None) is not None:
        return "sdpa has no softcap; load with eager, for which ours stands in"
    sizes = [getattr(module, name, 0) for name in ("head_dim", "qk_head_dim", "v_head_dim")]
    return why_sdpa(device, dtype, max(size for size in sizes if isinstance(size, int)))


def install(model: PreTrainedModel) -> str:
    reasons = []
    is_collected = any(
        "attentions" in (getattr(module, "_can_record_outputs", None) or ())
        for module in model.modules()
    )
    has_rope = _rope.is_in(model)
    text_kind = None if model.config.is_encoder_decoder else type(model.config.get_text_config())
    for module in model.modules():
        eager_functions = _eager_functions(type(module), is_collected)
        if eager_functions is not None:
            is_on_text = type(getattr(module, "config", model.config)) is text_kind
            vars(module)["_epifuse_attention"] = _Mark(eager_functions, has_rope, is_on_text)
            reasons.append(_why_stock(module, eager_functions, model.dtype))
    for module in model.modules() if reasons else ():
        if isinstance(module, PreTrainedModel):
            vars(module)["_epifuse_masks"] = _masks.claim(module.config)
            _masks.install(module)
    return summary(reasons, "no module goes through transformers' attention interface")
