"""Patching each part of a model, saying what runs, and undoing it.

A part is a module with `install(model)`, which returns what now runs or raises `LeftAlone`. What it
installs asks the guard on each call, so a part that is left alone for the model's present device or
hooks starts to run when those change.
"""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from .._execution import trace
from . import (
    _experts,
    _head,
    _interface,
    _layer,
    _mlp,
    _norm,
    _replay,
    _rope,
    _steps,
    _trl,
    _verify,
)
from ._devices import computing_dtype, home
from ._guard import LeftAlone, is_watched_globally
from ._report import Report

# Each part, and the library's operators that show it at work.
_PARTS: dict[str, tuple[Any, set[str]]] = {
    "attention": (_interface, {"attention", "attention_block"}),
    "mlp": (_mlp, {"gated_mlp", "linear_glu", "glu", "linear", "mlp_block"}),
    "experts": (_experts, {"experts"}),
    "loss": (_head, {"linear_cross_entropy"}),
    "norm": (_norm, {"norm", "mlp_block"}),
    "rope": (_rope, {"rope", "attention_block"}),
    "layer": (_layer, {"attention_block"}),
}


def inner_model(model: object) -> Any:
    """The transformers model inside any wrappers, such as PEFT's, DDP's and torch.compile's."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise TypeError(f"{type(model).__name__} is no transformers model and holds none")


def _stock_models(wrapper: nn.Module) -> list[str]:
    """The names of the transformers models in it that are no part of a patched one."""
    patched = (each for each in wrapper.modules() if "_epifuse_parts" in vars(each))
    modules = wrapper.named_modules(memo=set(patched))
    return [name for name, module in modules if isinstance(module, PreTrainedModel)]


def _install_replay(model: Any, report: Report) -> None:
    """It is reported only on a GPU, but a model may yet move to one."""
    try:
        what, said = _replay.install(model), report.patched
    except LeftAlone as reason:
        what, said = str(reason), report.left_alone
    if home(model).type == "cuda":
        said["generate"] = what


def _install(model: Any, wanted: tuple[str, ...]) -> Report:
    report = Report(type(model).__name__)
    unpatch(model)
    vars(model)["_epifuse_parts"] = wanted
    for name, (part, _) in _PARTS.items():
        if part is _experts and not _experts.is_in(model):
            continue
        try:
            if name not in wanted:
                raise LeftAlone("it was not asked for")
            what = part.install(model)
            if is_watched_globally():
                raise LeftAlone("hooks on every module, or a function mode, watch each step")
            report.patched[name] = what
        except LeftAlone as reason:
            report.left_alone[name] = str(reason)
    if wanted and not _steps.is_bypassed(model):
        _steps.prepare(model)
    if "layer" in wanted and model.can_generate():
        _install_replay(model, report)
    _trl.adopt(model)
    return report


def _install_verified(model: Any, wanted: tuple[str, ...], inputs: Mapping[str, Any]) -> Report:
    inner = inner_model(model)
    unpatch(inner)
    stock = _verify.results(inner, inputs)
    report = _install(inner, wanted)
    try:
        with trace() as calls:
            ours = _verify.results(inner, inputs)
        dtype = computing_dtype(inner.dtype, inner.device)
        report.verified.update(_verify.differences(ours, stock, dtype))
    except BaseException:
        unpatch(inner)
        raise
    for name, (_, operators) in _PARTS.items():
        has_run = any(call.operator in operators for call in calls)
        if name in report.patched and not has_run and (name != "loss" or "loss" in ours):
            del report.patched[name]
            report.left_alone[name] = "it did not run on the batch that verified the model"
    return report


def patch(
    model: nn.Module,
    *,
    attention: bool = True,
    mlp: bool = True,
    loss: bool = True,
    norm: bool = True,
    rope: bool = True,
    layer: bool = True,
    experts: bool = True,
    strict: bool = False,
    verify: bool | Mapping[str, Any] = False,
) -> Report:
    """Makes `model` use epifuse's kernels, in place, and reports which parts now do.

    The model computes what it did before, and its parameters, configuration and checkpoints stay as
    they are. A part that is switched off here is undone, if an earlier call patched it.

    Args:
        model: A transformers model, or a wrapper around one.
        attention: Whether to patch attention and its masks.
        mlp: Whether to patch the MLPs.
        loss: Whether to compute the loss in the head, without storing the logits.
        norm: Whether to patch the norms.
        rope: Whether to patch the rotary position embedding.
        layer: Whether to run whole layers as two blocks. That needs every part above but the loss.
        experts: Whether to patch mixtures of experts. Only a model that has them reports on it.
        strict: If nothing could be fused, raise RuntimeError instead of warning.
        verify: Run one small batch, or these inputs, stock and patched. If they differ by more
            than rounding, raise RuntimeError and leave the model stock.
    """
    inner = inner_model(model)
    chosen = {"attention": attention, "mlp": mlp, "loss": loss, "norm": norm, "rope": rope}
    chosen["layer"] = layer and attention and mlp and norm and rope
    chosen["experts"] = experts and _experts.is_in(inner)
    wanted = tuple(name for name, is_chosen in chosen.items() if is_chosen)
    if verify:
        inputs = verify if isinstance(verify, Mapping) else _verify.small_batch(inner)
        report = _install_verified(inner, wanted, inputs)
    else:
        report = _install(inner, wanted)

    if others := _stock_models(model):
        warnings.warn(f"only the first model was patched, not {others[0]}", stacklevel=2)

    if not report.patched and (attention or mlp or loss):
        if strict:
            unpatch(inner)
            raise RuntimeError(f"nothing could be fused: {report}")
        warnings.warn(f"nothing could be fused: {report}", stacklevel=2)
    return report


def patch_like(model: nn.Module, patched: nn.Module) -> None:
    inner, wanted = inner_model(model), vars(patched)["_epifuse_parts"]
    if vars(inner).get("_epifuse_parts") != wanted:
        _install(inner, wanted)


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`, also on a copy of the patched model."""
    for module in inner_model(model).modules():
        for name in "parts", "attention", "masks", "experts", "replay_of":
            vars(module).pop(f"_epifuse_{name}", None)
        if hasattr(type(module), "_epifuse_stock"):
            _steps.remove(module)
