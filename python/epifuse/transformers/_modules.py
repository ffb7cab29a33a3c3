"""Replacing methods of one module, and telling whether anyone else has.

The module gets a subclass of its class, with the same name. Unlike a method bound to the instance,
that follows the module into copies, pickles and DataParallel's replicas.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

Methods = dict[str, Callable[..., Any]]
Overrides = Callable[[Any], Methods]  # given the stock class

FAMILIES = ("llama", "qwen2", "qwen3", "mistral", "gemma2", "gpt2")
_SOURCES = {f"transformers.models.{family}.modeling_{family}" for family in FAMILIES}


def _restore(stock: type, overrides: Overrides) -> Any:
    return object.__new__(_subclass(stock, overrides))


@functools.cache
def _subclass(stock: Any, overrides: Overrides) -> type:
    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _restore, (stock, overrides), self.__getstate__()

    # transformers looks a model's class up by these names, and writes it into checkpoints.
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__}
    origin = {"_epifuse_stock": stock, "_epifuse_source": overrides.__module__}
    members = {**overrides(stock), **names, **origin, "__reduce_ex__": reduce}
    return type(stock.__name__, (stock,), members)


def is_overridden(module: object) -> bool:
    return hasattr(type(module), "_epifuse_stock")


def is_overridden_from(module: object, source: ModuleType) -> bool:
    return getattr(type(module), "_epifuse_source", None) == source.__name__


def override(module: nn.Module, overrides: Overrides) -> None:
    if not is_overridden(module):
        stock: Any = type(module)
        module.__class__ = _subclass(stock, overrides)


def stock_class(module: nn.Module) -> Any:
    """The class from before `override`, or None if another has since been derived from ours."""
    return vars(type(module)).get("_epifuse_stock")


def why_foreign(module: nn.Module) -> str | None:
    """We know what a module computes only if its forward is a supported family's, or ours."""
    source = type(module).forward.__module__
    if source in _SOURCES or source.startswith(f"{__package__}."):
        return None
    return f"the forward of {type(module).__name__} comes from {source}"


def why_not_overridable(module: nn.Module) -> str | None:
    if "forward" in vars(module) and not is_overridden(module):
        return f"the forward of {type(module).__name__} was replaced on the instance; patch first"
    return why_foreign(module)


def is_unobserved(module: nn.Module) -> bool:
    """Whether nobody would notice if the module were not called."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def is_dense(weight: object) -> bool:
    """False for quantised and distributed tensors, which are subclasses."""
    return type(weight) in (nn.Parameter, Tensor)


@torch.inference_mode(False)
def align_parameters(module: nn.Module) -> None:
    """Weights mapped from a file may start at any byte, as GPT-2's do. The kernels refuse that."""
    for parameter in module.parameters():
        if is_dense(parameter) and parameter.data_ptr() % parameter.itemsize:
            parameter.data = parameter.data.clone()
