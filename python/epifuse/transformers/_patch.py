"""Deciding what to patch, saying so, and undoing it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from .._info import info
from . import _attention, _head, _mlp, _norm
from ._devices import path
from ._modules import (
    FAMILIES,
    align_parameters,
    is_overridden,
    is_overridden_from,
    override,
    stock_class,
    why_foreign,
    why_not_overridable,
)


@dataclass(frozen=True)
class Report:
    """Each of "attention", "mlp", "loss" and "norm" is a key of one of the two dictionaries."""

    model: str
    patched: dict[str, str] = field(default_factory=dict)  # with what was done
    left_alone: dict[str, str] = field(default_factory=dict)  # with the reason

    def __str__(self) -> str:
        lines = [f"epifuse in {self.model}"]
        lines += [f"  {part}: {what}" for part, what in self.patched.items()]
        lines += [f"  {part}: left alone, as {why}" for part, why in self.left_alone.items()]
        return "\n".join(lines)


class _LeftAlone(Exception):
    pass


def _leave_alone_if(reason: str | None) -> None:
    if reason:
        raise _LeftAlone(reason)


def inner_model(model: object) -> Any:
    """The transformers model inside any wrappers, such as PEFT's, DDP's and torch.compile's."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise TypeError(f"{type(model).__name__} is no transformers model and holds none")


def why_unsupported(model: Any) -> str | None:
    if model.config.model_type not in FAMILIES:
        return f"the family {model.config.model_type} is not among {', '.join(FAMILIES)}"
    if model.device.type != "meta" and path(model.device) is None:
        detail = info().why_no_cuda if model.device.type == "cuda" else None
        return f"epifuse does not run on {model.device}" + (f" ({detail})" if detail else "")
    return None


def why_no_head(model: Any) -> str | None:
    if not hasattr(model, "lm_head") or hasattr(model, "multiple_choice_head"):
        return f"{type(model).__name__} is no causal language model"
    return why_not_overridable(model) or _head.why_not_linear(model.lm_head)


def _of_each_layer(model: Any, name: str, name_in_gpt2: str) -> list[Any]:
    if model.config.model_type == "gpt2":
        return [getattr(layer, name_in_gpt2) for layer in model.base_model.h]
    return [getattr(layer, name) for layer in model.base_model.layers]


def _patch_attention(model: Any) -> str:
    config, backbone = model.config, model.base_model
    current = config._attn_implementation
    for module in backbone, *_of_each_layer(model, "self_attn", "attn"):
        _leave_alone_if(why_foreign(module))
    if config.output_attentions:
        raise _LeftAlone("config.output_attentions asks for the weights, which are never stored")
    if getattr(config, "use_bidirectional_attention", False):
        raise _LeftAlone("transformers' own implementations differ on use_bidirectional_attention")
    on_gpu = model.device.type == "cuda"
    if on_gpu and path(model.device) != "tuned" and not _attention.has_softcap(config):
        raise _LeftAlone(f"only Hopper GPUs have a tuned kernel, and {current} is faster here")
    if current not in ("sdpa", "eager", _attention.NAME):
        raise _LeftAlone(f"{current} was chosen, which has rules of its own; load with sdpa")

    if not is_overridden(backbone):
        backbone._epifuse_stock_attention = current
        override(backbone, _attention.backbone_methods)
    config._attn_implementation = _attention.NAME
    if on_gpu and model.dtype.itemsize > 2 and not _attention.has_softcap(config):
        return "fused under autocast; SDPA is faster in this dtype, and runs otherwise"
    return "fused"


def _patch_mlp(model: Any) -> str:
    is_gated = model.config.model_type != "gpt2"
    mlps = _of_each_layer(model, "mlp", "mlp")
    projections = ("gate_proj", "up_proj", "down_proj") if is_gated else ("c_fc",)
    for mlp in mlps:
        _leave_alone_if(why_not_overridable(mlp))
        activation = mlp.act_fn if is_gated else mlp.act
        if _mlp.activation_name(activation) is None:
            raise _LeftAlone(f"its {type(activation).__name__} has no kernel, or has hooks")
    whole = sum(all(_mlp.is_plain(getattr(mlp, name)) for name in projections) for mlp in mlps)

    for mlp in mlps:
        align_parameters(mlp)
        override(mlp, _mlp.gated_methods if is_gated else _mlp.ungated_methods)
    summary = f"fused in {whole} of {len(mlps)} layers"
    if whole == len(mlps):
        return summary
    others = "only the gate is" if is_gated else "nothing is"
    return f"{summary}; {others} while projections are adapted, quantised, sharded or hooked"


def patch_head(model: Any) -> None:
    align_parameters(model.lm_head)
    override(model, _head.model_methods)
    override(model.lm_head, _head.head_methods)


def _patch_loss(model: Any) -> str:
    _leave_alone_if(why_no_head(model))
    if not _head.has_stock_loss(model):
        raise _LeftAlone("the model has a loss_function of its own")
    patch_head(model)
    return "fused with lm_head; in training mode, a call with labels returns no logits"


def _patch_norm(model: Any) -> str:
    norms = [module for name, module in model.named_modules() if name.endswith("norm")]
    if not norms:
        raise _LeftAlone("PyTorch's LayerNorm is fused already")
    for norm in norms:
        _leave_alone_if(why_not_overridable(norm))
    is_gemma = model.config.model_type == "gemma2"
    for norm in norms:
        override(norm, _norm.gemma_norm_methods if is_gemma else _norm.norm_methods)
    return "PyTorch's fused rms_norm, on a GPU and unless compiled"


def _undo(model: Any, *sources: ModuleType) -> None:
    """Undoes the parts whose methods are in these modules, or raises having undone nothing."""
    modules = {
        name: module
        for name, module in model.named_modules()
        if any(is_overridden_from(module, source) for source in sources)
    }
    for name, module in modules.items():
        if stock_class(module) is None:
            raise RuntimeError(
                f"cannot unpatch {name or 'the model'}: it is now a {type(module).__name__}"
            )
    for module in modules.values():
        module.__class__ = stock_class(module)
    if _attention in sources:
        stock_attention = vars(model.base_model).pop("_epifuse_stock_attention", None)
        if stock_attention and model.config._attn_implementation == _attention.NAME:
            model.config._attn_implementation = stock_attention


def patch(
    model: nn.Module,
    *,
    attention: bool = True,
    mlp: bool = True,
    loss: bool = True,
    norm: bool = True,
) -> Report:
    """Makes `model` use epifuse's kernels, in place, and reports which parts now do.

    Parameters, their names and checkpoints stay as they are. A call with `labels` in training mode
    then returns None for the logits, unless it says `skip_logits=False`. A part that is switched
    off here is undone, if an earlier call patched it.

    Args:
        model: A transformers model, or a wrapper around one.
        attention: Whether to patch attention and its masks.
        mlp: Whether to patch the MLPs.
        loss: Whether to compute the loss in the head, without storing the logits.
        norm: Whether to compute RMSNorm with PyTorch's fused kernel on a GPU.
    """
    inner = inner_model(model)
    report = Report(type(inner).__name__)
    parts: dict[str, tuple[bool, Callable[[Any], str], ModuleType]] = {
        "attention": (attention, _patch_attention, _attention),
        "mlp": (mlp, _patch_mlp, _mlp),
        "loss": (loss, _patch_loss, _head),
        "norm": (norm, _patch_norm, _norm),
    }
    _undo(inner, *(source for wanted, _, source in parts.values() if not wanted))
    for part, (wanted, apply, _) in parts.items():
        try:
            _leave_alone_if(why_unsupported(inner) if wanted else "it was not asked for")
            report.patched[part] = apply(inner)
        except _LeftAlone as reason:
            report.left_alone[part] = str(reason)
    return report


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`, also on a copy of the patched model."""
    _undo(inner_model(model), _attention, _mlp, _head, _norm)
