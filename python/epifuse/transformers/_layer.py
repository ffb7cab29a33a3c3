"""A whole layer as two blocks, wherever a trace of its code proves that form.

A call is checked against what the trace read. If that has changed, the layer is traced again; and
if it no longer has the form, its own forward runs, with the other parts' steps inside it.
"""

import copy
import itertools
from typing import Any

import torch
from torch import nn
from transformers import cache_utils

from . import _blocks, _halves, _steps
from ._deferred import Keywords, placeholder
from ._devices import home
from ._guard import LeftAlone, Stock, is_dense, is_sharded
from ._halves import Call, Halves, Signature
from ._report import summary
from ._steps import Forward

_CALLS = [Call(*flags) for flags in itertools.product((False, True), repeat=3)]
_GROWING = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
_UPDATES = Stock(*((kind, "update") for kind in (cache_utils.Cache, *_GROWING)))
_NO_FORM = "a layer's code is not that of two blocks"


def _is_empty(cache: Any, index: int) -> bool:
    """Whether an update would give back just the keys and values that it is given."""
    kind = type(cache)
    if kind is not cache_utils.DynamicCache or kind.update is not cache_utils.Cache.update:
        return False
    if index < len(cache.layers):
        layer = cache.layers[index]
        if type(layer) not in _GROWING or layer.is_initialized or "update" in layer.__dict__:
            return False
    elif cache.layer_class_to_replicate is not cache_utils.DynamicLayer:
        return False
    return "update" not in cache.__dict__ and _UPDATES.is_intact()


class Layer:
    """Has a trace for each kind of call, as torch.compile can check one but not make one."""

    def __init__(self, parameters: Signature, traces: list[Any] | None = None) -> None:
        self.parameters = parameters
        self.traces = traces or [None] * len(_CALLS)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process may have other code."""
        return Layer, (self.parameters,)

    def __deepcopy__(self, _: Any) -> "Layer":
        return Layer(self.parameters, copy.copy(self.traces))

    def _traced(self, layer: Any, has_mask: bool, cache: Any) -> tuple[Halves, list[Any]]:
        """The halves, and the objects that their numbers stand for."""
        place = 4 * layer.training + 2 * has_mask + (cache is not None)
        reads, halves = self.traces[place] or (None, None)
        # Decoding ends here, before the larger part of the guard.
        if halves and cache is not None and not _is_empty(cache, halves.attention.cache_index):
            raise LeftAlone("the cache holds tokens")
        found = None if reads is None else reads.find(layer)
        if found is None and not torch.compiler.is_compiling():
            self.traces[place] = _halves.read(layer, self.parameters, _CALLS[place])
            if self.traces[place][0].find(layer) is not None:
                return self._traced(layer, has_mask, cache)
        if reads is None or found is None or halves is None:
            raise LeftAlone(_NO_FORM)
        if not reads.are_unwatched(found):
            raise LeftAlone("a module in a layer has hooks, or a forward of its own")
        return halves, found

    def gather(self, layer: Any, given: Keywords) -> _blocks.Blocks:
        """The blocks for a call with these arguments."""
        names, cache, needed, unused = self.parameters
        x: Any = given.get(names[0])
        halves, found = self._traced(
            layer, given.get("attention_mask") is not None, given.get(cache)
        )
        is_traced = (
            all(given.get(name) is not None for name in needed)
            and all(given.get(name, default) is default for name, default in unused)
            and not any(name in given for name in halves.reserved)
        )
        if not (is_traced and is_dense(x) and x.dim() == 3 and x.numel()):
            raise LeftAlone("it is called in a way that was not traced")
        rest = {name: value for name, value in given.items() if name not in names}
        return _blocks.gather(halves, found, x, given, rest, given.get(cache))

    def run(self, forward: Forward, layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
        names = self.parameters.names
        given = {**dict(zip(names, arguments, strict=False)), **keywords}
        try:
            if len(given) != len(arguments) + len(keywords):
                raise LeftAlone("its forward will refuse these arguments")
            blocks = self.gather(layer, given)
        except LeftAlone:
            blocks = None
        return forward(layer, *arguments, **keywords) if blocks is None else blocks.run()


def _why_not_fused(layer: Any, step: Layer) -> str | None:
    """For a plain batch, of which only the shape is looked at."""
    reads, halves = step.traces[_CALLS.index(Call(layer.training, False, False))]
    if halves is None:
        return _NO_FORM
    first = reads.find(layer)[halves.attention.inputs.modules[0]]
    width = first.in_features if hasattr(first, "in_features") else first.nx
    dtype = next(each.dtype for each in layer.parameters() if each.is_floating_point())
    table = placeholder((1, 64, halves.attention.head_dimension), dtype, home(layer))
    given: Keywords = dict.fromkeys(step.parameters.needed, (table, table))
    given[step.parameters.names[0]] = placeholder((1, 64, width), dtype, home(layer))
    try:
        step.gather(layer, given)
    except LeftAlone as reason:
        is_gathered_later = str(reason) == _blocks.NOT_DENSE and is_sharded(layer)
        return None if is_gathered_later else str(reason)
    return None


def _recognise(layer: nn.Module) -> Layer | None:
    parameters = _halves.signature(layer) if _steps.step_of(layer) is None else None
    if parameters is None:
        return None
    return Layer(parameters, [_halves.read(layer, parameters, call) for call in _CALLS])


def install(model: nn.Module) -> str:
    reasons: list[str | None] = []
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
    return summary(reasons, "no layer goes through transformers' attention interface")
