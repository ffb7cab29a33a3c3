"""Experts, for every module that gets its function from transformers' experts interface.

As with attention, the configuration keeps its choice, and the interface's answer is wrapped. So
ours also runs inside whatever has replaced a module's forward, as expert parallelism does.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.integrations import moe

from .._ops.experts import Experts
from ..torch._experts import operator
from ..torch._operands import is_dtensor
from . import _steps, _structure
from ._devices import computing_dtype, is_same_in_product, why_no_experts
from ._gates import gate_of
from ._guard import Stock, is_defined_in, is_dense, is_sharded, is_watched_globally
from ._report import summary
from ._steps import Forward

_INTERFACE = moe.ALL_EXPERTS_FUNCTIONS
_FLAGS = frozenset(("has_gate", "has_bias", "is_transposed", "config"))  # which it gives a module
_GROUPED = ("auto_experts_forward", "grouped_mm_experts_forward")
_FUNCTIONS = (*_GROUPED, "batched_mm_experts_forward")
_HELPERS = ("_grouped_linear", "_grouped_mm", "_batched_linear", "_unsort", "_weighted_sum")
_STOCK = Stock(
    *((moe, name) for name in (*_FUNCTIONS, *_HELPERS) if hasattr(moe, name)),
    (functional, "grouped_mm"),
    (functional, "linear"),
    (torch, "bmm"),
)


def _is_experts(module: nn.Module) -> bool:
    return vars(module).keys() >= _FLAGS


def is_in(model: nn.Module) -> bool:
    return any(map(_is_experts, model.modules()))


def is_mixture(module: nn.Module) -> bool:
    """Whether it has experts, as a rule with their router, and no attention."""
    return is_in(module) and not any("_epifuse_attention" in vars(m) for m in module.modules())


@functools.cache
def _read(function: Any, gate: Any) -> str | None:
    if is_defined_in(function, moe.__name__) and not hasattr(function, "__wrapped__"):
        name = function.__name__
        return "grouped" if name in _GROUPED else "cast" if name in _FUNCTIONS else None
    # A model's own loop, which transformers holds to the same formula. Most have the usual gate
    # written out, and a few widen their operands.
    is_stock = is_defined_in(function, "transformers.models")
    method = _structure.read(function) if is_stock else None
    if method is None or "float" in method.names:
        return None
    return "cast" if "_apply_gate" in method.names or gate is moe._default_apply_gate else None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _kind_of(function: Any, gate: Any) -> str | None:
    """Autocast casts the products of a "cast" function, but not those of a "grouped" one."""
    return _read(function, gate)


def _product_dtype(function: Forward, module: Any, weight: Tensor) -> torch.dtype | None:
    """That in which the function multiplies. None if it may compute something else than we do."""
    kind = _kind_of(function, type(module)._apply_gate) if _STOCK.is_intact() else None
    if kind is None or getattr(module, "has_post_expert_norm", False):
        return None
    return weight.dtype if kind == "grouped" else computing_dtype(weight.dtype, weight.device)


def _parameters(module: Any) -> list[Any] | None:
    """The two weights, and any biases. One that an adapter computes is not in `_parameters`."""
    up = "gate_up_proj" if module.has_gate else "up_proj"
    names = (up, "down_proj", f"{up}_bias", "down_proj_bias")[: 4 if module.has_bias else 2]
    found = [module._parameters.get(name) for name in names]
    for name, parameter in zip(names, found, strict=True):
        if parameter is None or getattr(module, name) is not parameter:
            return None
    return found


def _takes(x: Tensor, indices: Tensor, weights: Tensor, parameters: list[Any]) -> bool:
    up = parameters[0]
    if not all(map(is_dense, (x, indices, weights, *parameters))):
        return False
    return (
        x.dim() == indices.dim() == 2
        and indices.shape == weights.shape
        and indices.dtype in (torch.int64, torch.int32)
        and weights.is_floating_point()
        and (weights.dtype is not torch.float64 or x.dtype is torch.float64)
        and is_same_in_product(x.dtype, up.dtype, x.device)
        and all(each.dtype is up.dtype for each in parameters)
    )


def _fused(
    function: Forward, module: Any, x: Tensor, indices: Tensor, weights: Tensor
) -> Tensor | None:
    parameters, gate = _parameters(module), gate_of(module)
    if parameters is None or gate is None or not _takes(x, indices, weights, parameters):
        return None
    up, down, *biases = parameters
    dtype = _product_dtype(function, module, up)
    if dtype is None or why_no_experts(up, dtype, indices.numel()):
        return None
    result = x.dtype
    if not (x.dtype is up.dtype is dtype):
        x, up, down = x.to(dtype), up.to(dtype), down.to(dtype)
    if dtype is torch.float64:  # a router may give f32 whatever the model's dtype
        weights = weights.double()
    if module.is_transposed:
        up, down = up.mT, down.mT
    up_bias, down_bias = biases or (None, None)
    call = Experts(x, indices, weights, up, None, down, up_bias, None, down_bias, *gate, result)
    y: Tensor = operator.run(call)[0]
    return y


def _run(function: Forward, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
    is_ours = "_epifuse_experts" in module.__dict__ and not is_watched_globally()
    y = None
    if is_ours and len(arguments) == 3 and not keywords:
        y = _fused(function, module, *arguments)
    return function(module, *arguments, **keywords) if y is None else y


def _get_interface(name: str, default: Forward) -> Forward:
    return functools.partial(_run, type(_INTERFACE).get_interface(_INTERFACE, name, default))


class _Mark:
    """Says that a module is patched. A copy of it prepares the process that it arrives in."""

    def __init__(self) -> None:
        vars(_INTERFACE).setdefault("get_interface", _get_interface)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Mark, ()


def _why_stock(module: Any) -> str | None:
    forward = type(module).forward
    if not is_defined_in(forward, moe.__name__):
        return f"{type(module).__name__} has a forward of its own"
    parameters = _parameters(module)
    # FSDP and expert parallelism put plain tensors in their place for a call.
    is_local_later = is_sharded(module) or "forward" in vars(module)
    if parameters is None or not all(
        is_dense(each) or (is_dtensor(each) and is_local_later) for each in parameters
    ):
        return "the experts' weights are adapted, quantised or distributed"
    if gate_of(module) is None:
        return "the experts' gate is hooked, or not of a form that we know"
    name = module.config._experts_implementation
    dtype = _product_dtype(_INTERFACE.get(name, forward.__wrapped__), module, parameters[0])
    if dtype is None:
        return f"the experts' {name} function was replaced, or does something that we do not know"
    return why_no_experts(parameters[0], dtype)


def install(model: nn.Module) -> str:
    reasons = []
    for module in filter(_is_experts, model.modules()):
        _steps.align_parameters(module)
        vars(module)["_epifuse_experts"] = _Mark()
        reasons.append(_why_stock(module))
    return summary(reasons, "no module goes through transformers' experts interface")
