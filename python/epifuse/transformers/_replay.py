"""`generate` with a static cache, by replaying a CUDA graph where transformers would compile.

`generate` asks the model for a compiled call, and gets a `Replay`. That captures the model's own
call for the first token, and replays it for the others. Each `generate` has a new cache, and so
makes a new graph, which costs about as much as three uncaptured tokens. Nothing of the model is
kept from one to the next.
"""

import functools
import inspect
import logging
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _pop_mode_temporarily
from transformers import PreTrainedModel
from transformers.cache_utils import StaticCache, StaticLayer

from .._execution import current
from . import _caches, _capture, _passes, _steps
from ._capture import Broken, DeviceOnly, NotCaptured
from ._deferred import Keywords, defer, placeholder
from ._devices import computing_dtype
from ._guard import LeftAlone, is_defined_in, is_dense, is_watched_globally
from ._halves import CACHES
from ._masks import Mask, Visibility
from ._snapshot import Functions, State
from ._trace import CONSTANTS

_KNOWN_PACKAGES = ("torch", "transformers", "peft")
_MOST_CAPTURES = 3  # in one `generate`; a model that changes at each token is faster without
_log = logging.getLogger("epifuse")
_broke_a_capture: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class _CapturedPass(_passes.Pass):
    """Counts for all layers at its end, so that no other kernel comes between two blocks."""

    is_captured = True

    def __init__(self) -> None:
        super().__init__()
        self.counters: list[Tensor] = []

    def count(self, counter: Tensor, tokens: int) -> None:
        self.counters += [counter] * tokens

    def run(self, block: Callable[[Keywords], Tensor], fields: Keywords) -> Tensor:
        """A block never needs the host, and `DeviceOnly` would send it through the dispatcher."""
        with _pop_mode_temporarily():
            return block(fields)


def _describe(value: Any, tensors: list[Tensor]) -> Any:
    """All of an input that a graph depends on. The tensors in it are appended to the list."""
    kind = type(value)
    if kind is Tensor:
        tensors.append(value)
        return value.shape, value.dtype, value.device
    if kind is dict:
        return [(name, _describe(each, tensors)) for name, each in value.items()]
    if kind is Mask and value.is_deferred:
        return [_describe(each, tensors) for each in value.visibility]
    if kind in CONSTANTS or kind is StaticCache:
        return kind, value
    raise NotCaptured(f"an input is a {kind.__name__}")


def _no_dense_mask() -> Tensor:
    raise NotCaptured("only the compact form of a mask is an input of the graph")


def _copy(value: Any) -> Any:
    """With tensors of its own, for the graph to read."""
    if type(value) is dict:
        return {name: _copy(each) for name, each in value.items()}
    if type(value) is Mask:
        mask = defer(Mask, placeholder(value.shape, value.dtype, value.device), _no_dense_mask)
        mask.visibility = Visibility(*map(_copy, value.visibility))
        return mask
    return value.clone(memory_format=torch.contiguous_format) if type(value) is Tensor else value


def _has_known_code(module: nn.Module) -> bool:
    functions = inspect.unwrap(_steps.stock_forward(module)), type(module).__call__
    return all(any(is_defined_in(each, name) for name in _KNOWN_PACKAGES) for each in functions)


def _is_only_mixed_precision(module: Any) -> bool:
    """Whether the forward on the instance is Accelerate's autocast around that of the class."""
    inner = getattr(vars(module).get("_original_forward"), "__func__", None)
    return inner is type(module).forward and is_defined_in(module.forward, "accelerate.utils")


def _is_watched(module: nn.Module) -> bool:
    """transformers' own hooks collect outputs, or make the embeddings require gradients."""
    state = vars(module)
    if state["_forward_pre_hooks"] or state.get("_compiled_call_impl"):
        return True
    if "forward" in state and not _is_only_mixed_precision(module):
        return True
    hooks = state["_forward_hooks"].values()
    return bool(hooks) and not all(is_defined_in(each, "transformers") for each in hooks)


def _why_uncaptured(modules: list[nn.Module]) -> str | None:
    """Other people's code may count its calls, or keep what it sees. A replay would not run it."""
    if any(map(_is_watched, modules)):
        return "a module is compiled, or has hooks or a forward of its own"
    if not all(map(_has_known_code, {type(each): each for each in modules}.values())):
        return "a module's code is not from PyTorch, transformers or PEFT"
    return None


class _Token:
    """The graph of the model's call for one new token in each row."""

    def __init__(self, model: Any, inputs: Keywords, cache: Any, device: torch.device) -> None:
        modules = list(model.modules())
        if reason := _why_uncaptured(modules):
            raise NotCaptured(reason)
        if not _caches.counts_on_device(cache):
            raise NotCaptured("the cache keeps some of its state on the host")
        configs = {id(each.config): each.config for each in modules if "config" in vars(each)}
        self._model, self._cache = model, cache
        self._of_model = State(model, [*modules[1:], *configs.values()], has_shapes=False)
        self._of_cache = State(cache, cache.layers, has_shapes=False)
        self._functions = Functions(modules)
        self._memory = self._of_model.memory(), self._of_cache.memory()
        self._written = [each for layer in cache.layers for each in (layer.keys, layer.values)]

        self._tensors: list[Tensor] = []
        own = _copy(inputs)
        _describe(own, self._tensors)
        self._graph = _capture.Graph(functools.partial(self._call, model, own, device), device)
        output = self._graph.result
        if not all(is_dense(each) or each is cache for each in output.values()):
            raise NotCaptured("the output has more than tensors and the cache")
        if not (self._is_safe() and self._is_current()):
            raise NotCaptured("the call changes the model")

    @staticmethod
    def _call(model: Any, inputs: Keywords, device: torch.device) -> Any:
        # Autocast would keep weights that only a replay converts.
        captured, keeps_casts = _CapturedPass(), torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            with _passes.opened(captured), DeviceOnly(device):
                output = model(**inputs)
        finally:
            torch.set_autocast_cache_enabled(keeps_casts)
        if captured.counters:
            torch._foreach_add_(captured.counters, 1)
        return output

    def _is_safe(self) -> bool:
        """Whether the graph would read live memory, and write only where the cache is now."""
        memory = self._of_model.memory(), self._of_cache.memory()
        return memory == self._memory and self._of_cache.is_true_of(self._cache)

    def _is_current(self) -> bool:
        return self._of_model.is_true_of(self._model) and self._functions.are_intact()

    def run(self, tensors: list[Tensor]) -> Any:
        """None if the model or the cache has changed.

        The device would be idle during the longer check, so that comes after the launch. A replay
        of an outdated graph is then taken back, and the next call overwrites its keys and values.
        """
        if not self._is_safe():
            return None
        torch._foreach_copy_(self._tensors, tensors)
        self._graph.replay()
        torch.autograd.graph.increment_version(self._written)
        if not self._is_current():
            torch._foreach_sub_([layer.cumulative_length for layer in self._cache.layers], 1)
            return None
        output = self._graph.result
        return type(output)(
            **{name: each.clone() if is_dense(each) else each for name, each in output.items()}
        )


class Replay:
    """Computes what a call of the model does. Whatever it cannot capture, it runs uncaptured."""

    def __init__(self, model: Any) -> None:
        self._model, self._captures_left = model, _MOST_CAPTURES
        self._kind: Any = None
        self._token: _Token | None = None

    def _new_token(self, inputs: Keywords, cache: Any, device: torch.device) -> _Token:
        model, left, self._captures_left = self._model, self._captures_left, 0
        if not left or model in _broke_a_capture:
            raise NotCaptured("an earlier capture was of no use")
        try:
            token = _Token(model, inputs, cache, device)
        except Exception as error:  # if the fault is the call's own, it comes again uncaptured
            _log.info("generate runs uncaptured: %s", error)
            if isinstance(error, Broken):
                _broke_a_capture.add(model)
            raise NotCaptured from None
        self._captures_left = left - 1
        return token

    def _replay(self, inputs: Keywords) -> Any:
        tokens = inputs.get("input_ids")
        cache = next((inputs[name] for name in CACHES if name in inputs), None)
        if type(tokens) is not Tensor or tokens.shape[1:] != (1,) or type(cache) is not StaticCache:
            raise NotCaptured("this is no decoding with a static cache")
        device = tokens.device
        stream = _capture.Graph.stream_for(device)
        if stream is None or torch.is_grad_enabled() or is_watched_globally():
            raise NotCaptured("something else records this call")

        tensors: list[Tensor] = []
        modes = computing_dtype(torch.float32, device), torch.is_inference_mode_enabled(), current()
        kind = _describe(inputs, tensors), stream, modes
        output = self._token.run(tensors) if self._token and kind == self._kind else None
        if output is not None:
            return output
        self._token = None  # which leaves its memory to the next
        self._token, self._kind = self._new_token(inputs, cache, device), kind
        return self._token.run(tensors)

    def __call__(self, *arguments: Any, **inputs: Any) -> Any:
        try:
            output = None if arguments else self._replay(inputs)
        except NotCaptured:
            output = None
        return self._model(*arguments, **inputs) if output is None else output


def _replay_of(model: PreTrainedModel) -> Replay | None:
    return Replay(model) if _capture.Graph.stream_for(model.device) else None


def _why_compiled(model: PreTrainedModel) -> str | None:
    """What no graph of ours could ever serve stays with transformers' torch.compile."""
    if _steps.is_bypassed(model):
        return "its forward was replaced on the instance"
    if model.config.is_encoder_decoder:
        return "it has an encoder"
    if getattr(model, "hf_quantizer", None) or not all(map(is_dense, model.parameters())):
        return "its weights are quantised or distributed"
    try:
        layers = StaticCache(model.config, max_cache_len=1).layers
    except (AttributeError, KeyError, TypeError, ValueError):
        return "it has no static cache"
    if any(type(layer) is not StaticLayer for layer in layers):
        return "its cache has a sliding window, or other state on the host"
    return None


def install(model: PreTrainedModel) -> str:
    if reason := _why_compiled(model):
        raise LeftAlone(f"{reason}, so a static cache still makes transformers compile it")
    vars(model)["_epifuse_replay_of"] = _replay_of
    if reason := _why_uncaptured(list(model.modules())):
        raise LeftAlone(f"{reason}, so it runs uncaptured")
    return "replays a CUDA graph with a static cache"
