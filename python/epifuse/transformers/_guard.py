"""The guard: whether a step is still stock, and nobody is watching it.

Hooks, adapters and replaced functions may come at any time, so every part asks on every call, and
runs the model's own code if the answer is no. Each question is a few attribute lookups.
"""

import inspect
from collections.abc import Collection
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch._C import _are_functorch_transforms_active, _is_torch_function_mode_enabled, _is_tracing
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as _hooks
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from transformers.utils import output_capturing


class LeftAlone(Exception):
    """Raised, with the reason, by a part that has nothing to fuse in a model."""


def is_defined_in(function: Any, package: str) -> bool:
    """Goes by where the code was written, which `functools.wraps` does not disguise."""
    if inspect.isbuiltin(function):
        return package == "torch"
    home: str = getattr(function, "__globals__", {}).get("__name__", "")
    return f"{home}.".startswith(f"{package}.")


def _if_original(owner: Any, name: str) -> Any:
    function = getattr(owner, name)
    if inspect.ismodule(owner):
        home, is_namesake = owner.__name__, getattr(function, "__name__", None) == name
    else:  # a method may be taken from another class
        home = owner.__module__
        is_namesake = getattr(function, "__qualname__", None) == f"{owner.__name__}.{name}"
    return function if is_namesake and is_defined_in(function, home.partition(".")[0]) else None


class Stock:
    """Functions of PyTorch and transformers that a part skips, as (module or class, name)."""

    functions: ClassVar[set[tuple[Any, str]]] = set()  # every part's, but for the methods

    def __init__(self, *places: tuple[Any, str]) -> None:
        self._places = places
        self.functions.update(place for place in places if inspect.ismodule(place[0]))
        self._look()

    def _look(self) -> None:
        self._originals = [(*place, _if_original(*place)) for place in self._places]

    def is_intact(self) -> bool:
        for owner, name, original in self._originals:
            if getattr(owner, name) is not original:
                # It may have been a replacement when we last looked, and be back now.
                if torch.compiler.is_compiling() or _if_original(owner, name) is None:
                    return False
                self._look()
        return True


def is_watched_globally() -> bool:
    """Whether there are hooks on every module, or a mode or a tracer that sees every function."""
    if (
        _hooks._global_forward_hooks
        or _hooks._global_forward_pre_hooks
        or _hooks._global_backward_hooks
        or _hooks._global_backward_pre_hooks
    ):
        return True
    if is_dynamo_compiling():
        return False
    if _are_functorch_transforms_active() or _is_tracing() or forward_ad._current_level >= 0:
        return True
    if not _is_torch_function_mode_enabled():
        return False
    return any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack())


_CALL, _CALL_IMPL = nn.Module._wrapped_call_impl, nn.Module._call_impl


def has_stock_call(module: nn.Module) -> bool:
    kind = type(module)
    return kind.__call__ is _CALL and kind._call_impl is _CALL_IMPL


def _has_other_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def has_only_forward_hooks(module: nn.Module) -> bool:
    """Whether calling the module runs its class's forward, and at most hooks on the result."""
    return has_stock_call(module) and not _has_other_hooks(module)


def runs_only_forward(module: nn.Module) -> bool:
    """Like `is_unwatched`, from inside a `__call__` that its class may have."""
    is_stock = type(module)._call_impl is _CALL_IMPL
    return is_stock and not (module._forward_hooks or _has_other_hooks(module))


def is_unwatched(module: nn.Module) -> bool:
    """Whether calling the module runs its class's forward, and nothing else."""
    return not module._forward_hooks and has_only_forward_hooks(module)


def is_idle(module: nn.Module) -> bool:
    """Like `is_unwatched`, but for the hooks that transformers leaves after collecting outputs."""
    is_used = module._forward_hooks and (has_own_hooks(module) or collects_from_blocks())
    return not is_used and has_only_forward_hooks(module)


def has_own_hooks(module: nn.Module) -> bool:
    hooks = module._forward_hooks.values()
    return any(getattr(hook, "__module__", None) != output_capturing.__name__ for hook in hooks)


def collected() -> Collection[str]:
    """The kinds of output that transformers' hooks collect in this call."""
    return output_capturing._active_collector.get() or ()


def collects_from_blocks() -> bool:
    """A router is in no block, so an auxiliary loss may have its logits."""
    kinds = collected()
    return len(kinds) > ("router_logits" in kinds)


def is_dense(tensor: object) -> bool:
    """False for quantised and distributed tensors, which are subclasses."""
    return type(tensor) is Tensor or type(tensor) is nn.Parameter


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP gathers the module's parameters for a call, and frees them after it."""
    return "_is_fsdp_managed_module" in module.__dict__


LINEAR = Stock((nn.Linear, "forward"), (nn.functional, "linear"))
