"""What FlopCounterMode counts for each operator: the products of the same thing in plain PyTorch.

So nothing is counted for a softmax or a gate, for what a backward pass recomputes, or against what
a causal mask saves. A formula takes the operator's arguments by name.
"""

import importlib.util
import math
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .._arguments import product_shape

Arguments = SimpleNamespace


def _count(*tensors: Tensor | None) -> int:
    return sum(tensor is not None for tensor in tensors)


def _first(*tensors: Tensor | None) -> Any:
    return next((tensor for tensor in tensors if tensor is not None), None)


def _product(x: Tensor, weight: Tensor) -> int:
    return 2 * math.prod(product_shape("flops", x.shape, weight.shape)) * x.shape[-1]


def _layer(call: Arguments) -> int:
    return _product(call.x, call.weight)


def _layer_backward(call: Arguments) -> int:
    """x and the weight are saved only where needed, but then their gradients have their shapes."""
    products = _count(call.dx, call.dweight)
    return products and products * _product(
        _first(call.x, call.dx), _first(call.weight, call.dweight)
    )


def _gated(call: Arguments) -> int:
    return 2 * _product(call.x, call.gate_weight)


def _gated_backward(call: Arguments) -> int:
    products = _count(call.dx, call.dx, call.dgate_weight, call.dvalue_weight)
    return products * _product(call.x, call.gate_weight)


def _down(call: Arguments) -> int:
    return 2 * math.prod([*call.x.shape[:-1], *call.down_weight.shape])


def _mlp_backward(call: Arguments) -> int:
    weights = (call.dgate_weight, call.dvalue_weight, call.dgate_bias, call.dvalue_bias)
    dhidden = _first(call.dx, *weights)
    return _gated_backward(call) + _count(dhidden, call.ddown_weight) * _down(call)


def _scores(call: Arguments) -> Any:
    """As for PyTorch's own packed attention, the starts are read if they hold values."""
    batch, heads, queries, _ = call.q.shape
    starts = (call.query_starts, call.key_starts)
    if any(type(each) is not Tensor or each.is_meta for each in starts):
        return batch * heads * queries * call.k.shape[2]
    lengths = zip(*(each.diff().tolist() for each in starts), strict=True)
    return heads * sum(map(math.prod, lengths))


def _attention(call: Arguments) -> Any:
    return 2 * _scores(call) * (call.q.shape[-1] + call.v.shape[-1])


def _attention_backward(call: Arguments) -> Any:
    dprobabilities = _first(call.dq, call.dk, call.dbias, call.dsinks)
    with_dy = 0 if call.dy is None else _count(dprobabilities, call.dv)
    depth = _count(call.dq, call.dk) * call.q.shape[-1] + with_dy * call.v.shape[-1]
    return 2 * _scores(call) * depth


_LAYERS = ("linear", "linear_softmax", "linear_exp", "linear_cross_entropy")
_FORMULAS: dict[str, Callable[[Arguments], int]] = {
    **dict.fromkeys((*_LAYERS, "linear_logsumexp", "shard_statistics"), _layer),
    **{f"{name}_backward": _layer_backward for name in _LAYERS},
    "linear_gated": _gated,
    "linear_gated_backward": _gated_backward,
    "gated_mlp": lambda call: _gated(call) + _down(call),
    "gated_mlp_backward": _mlp_backward,
    "attention": _attention,
    "attention_backward": _attention_backward,
}


def _apply(name: str, *values: object, out_val: object = None, **keywords: object) -> int:
    names = (each.name for each in getattr(torch.ops.epifuse, name).default._schema.arguments)
    return _FORMULAS[name](Arguments(**dict(zip(names, values, strict=False)), **keywords))


def _register(counter: ModuleType) -> None:
    for name in _FORMULAS:
        register = counter.register_flop_formula(getattr(torch.ops.epifuse, name), get_raw=True)
        register(partial(_apply, name))


_COUNTER = "torch.utils.flop_counter"


class _AfterImport:
    """A finder that only waits for the counter's module, which imports Triton and takes 0.1 s."""

    is_finding = False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != _COUNTER or self.is_finding:
            return None
        self.is_finding = True
        spec: Any = importlib.util.find_spec(name)
        self.is_finding = False
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            _register(module)

        spec.loader.exec_module = execute_and_register
        return spec  # type: ignore[no-any-return]


def register_formulas() -> None:
    if _COUNTER in sys.modules:
        _register(sys.modules[_COUNTER])
    else:
        sys.meta_path.insert(0, _AfterImport())
