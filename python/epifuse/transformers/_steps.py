"""Putting a fused step in front of one module's forward.

The module gets a subclass of its class, with the same name. Unlike a method bound to the instance,
that follows the module into copies, pickles and DataParallel's replicas. The step itself is plain
data on the instance, and without it the subclass is inert.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import nn

from . import _structure, _trl
from ._guard import is_defined_in, is_dense, is_unwatched, is_watched_globally, runs_only_forward
from ._operands import before_weights_change

Forward = Callable[..., Any]


class Step(Protocol):
    def run(self, forward: Forward, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """Returns what `forward(module, ...)` would."""


class StandIn:
    """Is `self` to a module's own forward for one call, with some of its children replaced."""

    forward = None  # a checkpointed layer asks its class whether it is in the outermost forward

    def __init__(self, module: nn.Module, replaced: dict[str, Any]) -> None:
        object.__setattr__(self, "_epifuse_module", module)
        for name, value in replaced.items():
            object.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._epifuse_module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._epifuse_module, name, value)


def stand_in(module: Any, replaced: dict[str, Any]) -> StandIn:
    kind: type[StandIn] = getattr(type(module), "_epifuse_stand_in", StandIn)
    return kind(module, replaced)


def _release(module: nn.Module) -> None:
    """Tells a step that keeps parameters between calls that they may be about to be replaced."""
    if release := getattr(step_of(module), "release", None):
        release()


def _text(function: Any) -> str | None:
    method = _structure.read(function)
    return method.text if method else None


def _restore(stock: Any, text: str | None) -> Any:
    """A step is only right for the forward that it was made for."""
    return object.__new__(
        _subclass(stock, stock.forward) if _text(stock.forward) == text else stock
    )


@functools.cache
def _subclass(stock: Any, recognised: Forward) -> Any:
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        step, current = getattr(self, "_epifuse_step", None), stock.forward
        if step is None or current is not recognised or is_watched_globally():
            keywords.pop("skip_logits", None)
            return current(self, *arguments, **keywords)
        return step.run(current, self, *arguments, **keywords)

    def reduce(self: nn.Module, protocol: int) -> Any:
        if type(self) is not subclass:
            return stock.__reduce_ex__(self, protocol)
        return _restore, (stock, _text(recognised)), self.__getstate__()

    def set_attribute(self: nn.Module, name: str, value: Any) -> None:
        stock.__setattr__(self, name, value)
        if name == "forward":
            _trl.adopt(self)
        if name in ("forward", "__class__"):  # as Accelerate's offloading and FSDP do
            _release(self)

    def apply(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        _release(self)
        return stock._apply(self, *arguments, **keywords)

    def compile(self: Any, *arguments: Any, **keywords: Any) -> None:
        """Any other keyword may ask for more than fusion, such as a CUDA graph."""
        stock.compile(self, *arguments, **keywords)
        is_plain = not arguments and keywords.keys() <= {"fullgraph", "dynamic"}
        if is_plain and getattr(step_of(self), "is_all_fused", False):
            self._compiled_call_impl = functools.partial(
                _step_first, self, self._compiled_call_impl
            )

    def get_compiled_call(self: Any, compile_config: Any = None) -> Any:
        """`generate` asks for it. Whoever configures the compiler wants the compiler."""
        replay_of = vars(self).get("_epifuse_replay_of") if compile_config is None else None
        return (replay_of and replay_of(self)) or stock.get_compiled_call(self, compile_config)

    def load(self: nn.Module, *arguments: Any, **keywords: Any) -> None:
        before_weights_change()
        stock._load_from_state_dict(self, *arguments, **keywords)

    # torch.compile counts graphs and learns which sizes vary by the code object.
    forward.__code__ = forward.__code__.replace(co_name=f"{stock.__name__}_forward")
    # Trainer and `generate` read the signature. Accelerate would take a `__wrapped__` for the
    # model's real forward, and put it back in place of ours.
    functools.update_wrapper(forward, recognised, updated=())
    vars(forward).update(__signature__=inspect.signature(recognised))
    del vars(forward)["__wrapped__"]

    # transformers looks a model's class up by these names, and writes it into checkpoints.
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__}
    methods = {
        "forward": forward,
        "__reduce_ex__": reduce,
        "__setattr__": set_attribute,
        "_apply": apply,
        "compile": compile,
        "_load_from_state_dict": load,
    }
    if hasattr(stock, "get_compiled_call"):
        methods["get_compiled_call"] = get_compiled_call
    kin = {"_epifuse_stock": stock, "_epifuse_stand_in": type(stock.__name__, (StandIn,), names)}
    subclass: Any = type(stock.__name__, (stock,), {**names, **methods, **kin})
    subclass._epifuse_forwards = subclass.forward, recognised
    return subclass


def stock_forward(module: nn.Module) -> Any:
    """The forward of the module's class, were it not for ours."""
    kind: Any = type(module)
    is_ours = is_defined_in(inspect.unwrap(kind.forward), __name__)
    return kind._epifuse_stock.forward if is_ours else kind.forward


def step_of(module: nn.Module) -> Any:
    return getattr(module, "_epifuse_step", None)


def _has_our_forward(kind: Any) -> bool:
    ours, recognised = getattr(kind, "_epifuse_forwards", (None, None))
    return ours is not None and kind.forward is ours and kind._epifuse_stock.forward is recognised


def step_that_runs(module: Any) -> Any:
    """The module's step, if a call of the module would come to that and nothing else."""
    return step_of(module) if _has_our_forward(type(module)) and is_unwatched(module) else None


def _step_first(module: Any, compiled: Forward, /, *arguments: Any, **keywords: Any) -> Any:
    """Runs the compiled call only if the step declines.

    A graph of nothing but our operators would take twice the time on the host.
    """
    step = step_of(module)
    if (
        step is None
        or not _has_our_forward(type(module))
        or not runs_only_forward(module)
        or getattr(module, "gradient_checkpointing", False)  # which may be part of the forward
        or is_watched_globally()
    ):
        return compiled(*arguments, **keywords)
    return step.run(lambda _, /, *a, **k: compiled(*a, **k), module, *arguments, **keywords)


def is_bypassed(module: nn.Module) -> bool:
    """A forward that was set on the instance before the patch goes straight to the stock one."""
    return "forward" in vars(module) and not hasattr(module, "_epifuse_stock")


def prepare(module: nn.Module) -> None:
    """Gives the module our subclass, which also notices when a trainer sets its forward."""
    if not hasattr(module, "_epifuse_stock"):
        stock: Any = type(module)
        module.__class__ = _subclass(stock, stock.forward)


def install(module: nn.Module, step: Step) -> None:
    prepare(module)
    vars(module)["_epifuse_step"] = step


def remove(module: nn.Module) -> None:
    """Our class stays under a derived one, such as FSDP's, and under a wrapper of its forward."""
    vars(module).pop("_epifuse_step", None)
    if "forward" not in vars(module) and "_epifuse_parts" not in vars(module):
        module.__class__ = vars(type(module)).get("_epifuse_stock", type(module))


@torch.inference_mode(False)
def align_parameters(module: nn.Module) -> None:
    """Weights mapped from a file may start at any byte, as GPT-2's do. The kernels refuse that."""
    for parameter in module.parameters():
        if is_dense(parameter) and parameter.data_ptr() % parameter.itemsize:
            parameter.data = parameter.data.clone()
