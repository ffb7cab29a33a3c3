"""The operands of one call of a head, kept for logits that may be computed much later."""

import collections
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ._devices import computing_dtype


class _Diverted(torch.autograd.Function):
    """A value whose gradient goes to `receiver`. The backward pass also visits `other`'s node."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, receiver: Tensor, other: Tensor | None) -> Tensor:
        return value.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        return None, gradient, None


with_gradient_to: Callable[..., Tensor] = _Diverted.apply


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _fingerprint(weight: Tensor) -> Tensor:
    """The first row, and the sum of each. The dtype is stated, so that autocast leaves it."""
    return torch.cat([weight[0], weight.sum(1, dtype=weight.dtype)])


class Operands:
    """With `copy` the weight is copied now.

    Otherwise that is put off until an optimiser steps or a state is loaded, by when most logits
    are dropped or computed. If anything else changes the weight first, late logits raise an error.
    """

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, copy: bool) -> None:
        self.hidden = hidden.to(computing_dtype(hidden.dtype, hidden.device))
        self.weight, self.bias = weight, bias
        self.is_in_forward = True
        self.sharding_hooks: collections.OrderedDict[int, Any] = collections.OrderedDict()
        self.watched: list[Any] = []  # logits whose gradient somebody waits for
        self.history: list[tuple[Any, Any]] = []  # logits, and those that the forward made of them

        self._weight = weight.detach()
        self._bias = None if bias is None else bias.detach().clone()
        self._attached: tuple[Tensor, Tensor | None] | None = None
        self._weight_state: tuple[int, Tensor] | None = None
        self._hidden_version = None if torch.compiler.is_compiling() else _version(self.hidden)
        if copy:
            self._weight = self._weight.to(self.hidden.dtype, copy=True)
        else:
            self._weight_state = _version(weight), _fingerprint(self._weight)

    def _is_weight_changed(self) -> bool:
        """A write through `.data` leaves the version as it is, but hardly the fingerprint."""
        if self._weight_state is None:
            return False
        version, before = self._weight_state
        is_same = torch.allclose(_fingerprint(self._weight), before, rtol=0, atol=0, equal_nan=True)
        return _version(self._weight) != version or not is_same

    def parameters(self) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias as they were in the call, in nodes that only the logits use."""
        if torch.compiler.is_compiling() and self.is_in_forward:
            return self.weight, self.bias
        version = self._hidden_version
        if self._is_weight_changed() or (version is not None and version != _version(self.hidden)):
            raise RuntimeError(
                "these logits were not computed before the head's weight or input was changed in"
                " place, other than by an optimiser or load_state_dict: use them earlier, or call"
                " the model with skip_logits=False"
            )
        if self._attached is None:
            with torch.inference_mode(False), torch.enable_grad():
                bias = None if self._bias is None else with_gradient_to(self._bias, self.bias, None)
                self._attached = with_gradient_to(self._weight, self.weight, None), bias
        return self._attached

    def for_kernel(self) -> tuple[Tensor, Tensor | None]:
        """For one that runs right after the head. FSDP may have freed the parameters by then."""
        is_freed = not torch.compiler.is_compiling() and not self.weight.untyped_storage().size()
        weight, bias = self.parameters() if is_freed else (self.weight, self.bias)
        return weight.to(self.hidden.dtype), bias

    def hooked(self, result: Tensor) -> Tensor:
        """FSDP starts its backward pass from a hook on the logits, or so on what replaces them."""
        if self.sharding_hooks and result.requires_grad:
            for hook in self.sharding_hooks.values():
                result.register_hook(hook)
        return result

    def keep_for(self, logits: Any) -> None:
        if self._weight_state is not None:
            _waiting[id(logits)] = logits

    def copy_weight(self, copies: dict[object, Tensor]) -> None:
        """Calls that had the same weight share one copy of it."""
        if self._weight_state is None or self._is_weight_changed():
            return
        key = (self._weight.data_ptr(), self._weight.shape, self.hidden.dtype)
        if key not in copies:
            copies[key] = self._weight.to(self.hidden.dtype, copy=True)
        self._weight, self._weight_state, self._attached = copies[key], None, None


_waiting: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def before_weights_change(*, only_trained: bool = False) -> None:
    if not torch.compiler.is_compiling() and _waiting:
        copies: dict[object, Tensor] = {}
        for logits in list(_waiting.values()):
            if logits.is_deferred and (logits.operands.weight.requires_grad or not only_trained):
                logits.operands.copy_weight(copies)


register_optimizer_step_pre_hook(lambda *_: before_weights_change(only_trained=True))
