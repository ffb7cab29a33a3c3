"""A whole layer as two blocks, wherever a trace of its code proves that form.

A call is checked against what the trace read. If that has changed, the layer is traced again; and
if it no longer has the form, its own forward runs, with the other parts' steps inside it.
"""

import copy
import itertools
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from transformers import DynamicCache

from ..torch._eager import is_any_autocast, is_compiling
from . import _caches, _halves, _passes, _steps
from ._blocks import NOT_DENSE, Blocks, NoProduct
from ._caches import Place
from ._deferred import Keywords, placeholder
from ._devices import computing_dtype, home
from ._guard import LeftAlone, collects_from_blocks, has_own_hooks, is_dense, is_sharded
from ._halves import Call, Mixture, Signature
from ._passes import Leader, Pass
from ._report import summary
from ._snapshot import Snapshot
from ._steps import Forward

_CALLS = [Call(*flags) for flags in itertools.product((False, True), repeat=3)]
# A snapshot takes as long as several checks without one, and DPO switches adapters at every call.
_CALLS_PER_SNAPSHOT = 8
_NOT_TRACED = "a layer is called in a way that was not traced"
_NO_FORM = "a layer's code is not that of two blocks"


def _may_write(cache: Any) -> bool:
    """Whether a block may write into the cache itself, which it does without gradients."""
    is_plain = not (torch.is_grad_enabled() or torch.compiler.is_compiling())
    return is_plain and _caches.is_known(cache)


@dataclass(slots=True)
class _Kept:
    """The blocks of a kind of call, which hold while the snapshot does."""

    kind: Any
    snapshot: Snapshot
    blocks: Blocks
    likeness: Any = None


class Layer:
    """Has a trace for each kind of call, as torch.compile can check one but not make one."""

    def __init__(self, parameters: Signature, traces: list[Any] | None = None) -> None:
        self.parameters = parameters
        self.traces = traces or [None] * len(_CALLS)
        # For two kinds of call, such as a prompt and a new token. The latest comes first.
        self._kept: list[_Kept] = []
        self._calls = _CALLS_PER_SNAPSHOT  # since the last one
        self._without_products: Any = None  # a kind of call that need not ask the guard again

    @property
    def is_all_fused(self) -> bool:
        """When it runs, which leaves a compiler nothing to do. It does leave it a router."""
        traces = filter(None, self.traces)
        return not any(halves and isinstance(halves.mlp, Mixture) for _, halves in traces)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process may have other code."""
        return Layer, (self.parameters,)

    def __deepcopy__(self, _: Any) -> "Layer":
        return Layer(self.parameters, copy.copy(self.traces))

    def _gather(self, layer: Any, place: int, x: Tensor) -> tuple[Blocks, list[Any]]:
        """Asks the whole guard. Also returns the objects that the trace's numbers stand for."""
        reads, halves = self.traces[place] or (None, None)
        found = None if reads is None else reads.find(layer)
        if found is None and not torch.compiler.is_compiling():
            reads, halves = self.traces[place] = _halves.read(layer, self.parameters, _CALLS[place])
            found = reads.find(layer)
        if reads is None or found is None or halves is None:
            raise LeftAlone(_NO_FORM)
        if not reads.are_unwatched(found):
            raise LeftAlone("a module in a layer has hooks, or a forward of its own")
        return Blocks(halves, found, x), found

    def _blocks(self, layer: Any, place: int, x: Tensor) -> Blocks:
        """Those of an earlier call, if neither the layer nor the kind of call has changed."""
        if torch.compiler.is_compiling():
            return self._gather(layer, place, x)[0]
        dtype, device, kept = x.dtype, x.device, self._kept
        autocast = is_any_autocast() and (computing_dtype(dtype, device),)
        # On the CPU, it may depend on the number of rows whose products are faster.
        shape = x.shape if x.is_cpu and (autocast or dtype is torch.bfloat16) else x.shape[2]
        kind = place, dtype, device, autocast, shape, collects_from_blocks()
        if kind == self._without_products:
            raise LeftAlone("the products stay PyTorch's")
        self._calls += 1
        for each in kept:
            if each.kind == kind and each.snapshot.is_true_of(layer):
                if each is not kept[0]:
                    self._kept = kept[::-1]
                return each.blocks
        try:
            blocks, found = self._gather(layer, place, x)
        except NoProduct:
            self._without_products = kind
            raise
        if self._calls >= _CALLS_PER_SNAPSHOT:
            snapshot, self._calls = Snapshot(layer, self.traces[place][0], found), 0
            earlier = [each for each in kept[:1] if each.snapshot.is_true_of(layer)]
            self._kept = [_Kept(kind, snapshot, blocks), *earlier] if snapshot.may_be_kept else []
            _holding.add(self)
        return blocks

    def release(self) -> None:
        """An earlier call's blocks must not keep weights alive that the model has replaced."""
        self._kept, self._without_products = [], None

    def prepare(self, layer: Any, given: Keywords) -> tuple[Blocks, Keywords, Place | None]:
        """The blocks for a call with these arguments, their keywords, and any place in a cache."""
        names, cache_name, needed, unused = self.parameters
        x: Any = given.get(names[0])
        mask, cache = given.get("attention_mask"), given.get(cache_name)
        place = 4 * layer.training + 2 * (mask is not None) + (cache is not None)
        if not (is_dense(x) and x.dim() == 3 and x.numel()):
            raise LeftAlone(_NOT_TRACED)
        may_write = cache is not None and _may_write(cache)
        if not (cache is None or may_write or (x.shape[1] > 1 and type(cache) is DynamicCache)):
            raise LeftAlone("this is decoding, which need not wait for the rest of the guard")
        blocks, in_cache = self._blocks(layer, place, x), None
        if cache is not None and not _caches.is_empty(cache, blocks.cache_index):
            in_cache = blocks.place_in(cache, x) if may_write else None
            if in_cache is None:
                raise LeftAlone("the blocks cannot write into this cache")
        for name in needed:
            if given.get(name) is None:
                raise LeftAlone(_NOT_TRACED)
        for name, default in unused:
            if given.get(name, default) is not default:
                raise LeftAlone(_NOT_TRACED)
        rest = {name: value for name, value in given.items() if name not in names}
        for name in rest:
            if name in blocks.halves.reserved:
                raise LeftAlone(_NOT_TRACED)
        return blocks, blocks.keywords_for(x, given, rest, in_cache), in_cache

    def _likeness(self, layer: Any, blocks: Blocks, shared: Pass) -> Any:
        """One object for all layers of which the guard asks the same, outside their own state.

        A hook may change any of that between two layers, so a hooked one is like no other.
        """
        kept = self._kept[0] if self._kept else None
        is_hooked = layer._forward_pre_hooks or has_own_hooks(layer) or "forward" in vars(layer)
        if kept is None or kept.blocks is not blocks or is_hooked:
            return None
        if kept.likeness is None:
            beyond = kept.snapshot.beyond_state(layer)
            kept.likeness = self.parameters, kept.kind, blocks.likeness(), beyond
        if shared.leader and shared.leader.likeness == kept.likeness:
            kept.likeness = shared.leader.likeness
        return kept.likeness

    def _follow(self, layer: Any, x: Tensor, leader: Leader, shared: Pass) -> Tensor | None:
        """Runs with what the guard found for an earlier layer, if this one is like it."""
        kept = self._kept[0]
        if kept.likeness is not leader.likeness or not kept.snapshot.state.is_true_of(layer):
            return None
        place = _caches.place_among(leader.cache.layers, kept.blocks.cache_index, leader.place.new)
        if place is None or place.keys != leader.place.keys:
            return None
        self._calls += 1
        return kept.blocks.run_in_cache(x, leader.fields, place, shared)

    def run(self, forward: Forward, layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
        shared = None if is_compiling() else _passes.current()
        if shared and self._kept and (leader := shared.leader_for(arguments, keywords)):
            result = self._follow(layer, arguments[0], leader, shared)
            if result is not None:
                return result

        names, cache_name, _, _ = self.parameters
        given = {**dict(zip(names, arguments, strict=False)), **keywords}
        try:
            if len(given) != len(arguments) + len(keywords):
                raise LeftAlone("its forward will refuse these arguments")
            blocks, options, in_cache = self.prepare(layer, given)
        except LeftAlone:
            blocks = None
        if blocks is None:
            return forward(layer, *arguments, **keywords)
        x, cache = given[names[0]], given.get(cache_name)
        if in_cache is None:
            return blocks.run(x, options, cache)

        shared, fields = shared or Pass(), blocks.fields_in_cache(options)
        likeness, mask = self._likeness(layer, blocks, shared), given.get("attention_mask")
        leader = Leader(likeness, mask, cache, in_cache, fields) if likeness else None
        shared.lead(leader, arguments, keywords)
        return blocks.run_in_cache(x, fields, in_cache, shared)


_holding: weakref.WeakSet[Layer] = weakref.WeakSet()


def _release_all(owner: nn.Module, name: str, _: object) -> None:
    """Only for a replacement: a model that slices its layers registers them in each call."""
    if not is_compiling() and (name in owner._modules or name in owner._parameters):
        while _holding:
            _holding.pop().release()


register_module_module_registration_hook(_release_all)
register_module_parameter_registration_hook(_release_all)


def _why_not_fused(layer: Any, step: Layer) -> str | None:
    """For a plain batch, of which only the shape is looked at."""
    reads, halves = step.traces[_CALLS.index(Call(layer.training, False, False))]
    if halves is None:
        return _NO_FORM
    first = reads.find(layer)[halves.attention.inputs.modules[0]]
    width = first.in_features if hasattr(first, "in_features") else first.nx
    weights = (each for name, each in layer.named_parameters() if "lora_" not in name)
    dtype = next((each.dtype for each in weights if each.is_floating_point()), torch.float32)
    size, rotation = halves.attention.head_dimension, halves.attention.rotation
    columns = size // 2 if rotation and rotation.has_half_tables else size
    table = placeholder((1, 64, columns), dtype, home(layer))
    given: Keywords = dict.fromkeys(step.parameters.needed, (table, table))
    given[step.parameters.names[0]] = placeholder((1, 64, width), dtype, home(layer))
    try:
        copy.deepcopy(step).prepare(layer, given)  # which leaves no snapshot behind
    except LeftAlone as reason:
        is_gathered_later = str(reason) == NOT_DENSE and is_sharded(layer)
        return None if is_gathered_later else str(reason)
    return None


def _recognise(layer: nn.Module) -> Layer | None:
    parameters = _halves.signature(layer) if _steps.step_of(layer) is None else None
    if parameters is None:
        return None
    return Layer(parameters, [_halves.read(layer, parameters, call) for call in _CALLS])


def install(model: nn.Module) -> str:
    reasons: list[str | None] = []
    mixtures = 0
    for stack in model.modules():
        layers = [
            layer
            for layer in (stack.children() if isinstance(stack, nn.ModuleList) else ())
            if any("_epifuse_attention" in vars(module) for module in layer.modules())
        ]
        steps = list(map(_recognise, layers))
        # FSDP finds layers by the class of the first, so all of them get our subclass, or none.
        has_form = any(halves for step in steps if step for _, halves in step.traces)
        for layer, step in zip(layers, steps, strict=True):
            if step is None or not has_form:
                reasons.append(_NO_FORM)
            elif _steps.is_bypassed(layer):
                reasons.append("a layer's forward was replaced on the instance")
            else:
                _steps.align_parameters(layer)
                _steps.install(layer, step)
                reasons.append(_why_not_fused(layer, step))
                mixtures += reasons[-1] is None and not step.is_all_fused
    what = summary(reasons, "no layer goes through transformers' attention interface")
    return f"{what}; only the attention half in the {mixtures} with experts" if mixtures else what
