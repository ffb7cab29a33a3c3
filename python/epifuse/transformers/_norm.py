"""RMSNorm by PyTorch's own fused kernel. epifuse has none.

transformers composes it of many steps in f32, which on a GPU can take a third of a training step.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import _steps, _structure
from ._guard import LeftAlone, Stock, is_dense
from ._steps import Forward

_WIDE = "X.to(torch.float32)"
_NORMED = "{0} * torch.rsqrt({0}.pow(2).mean(-1, keepdim=True) + self.EPSILON)"
_LLAMA = f"self.weight * ({_NORMED.format(_WIDE)}).to(X.dtype)"
_GEMMA = "(self._norm(X.float()) * (1.0 + self.weight.float())).type_as(X)"
_STOCK = Stock((torch, "rsqrt"), (functional, "rms_norm"))


def _rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    dtype = torch.promote_types(x.dtype, weight.dtype)  # the kernel takes only one
    with torch.autocast("cuda", enabled=False):
        return functional.rms_norm(x.to(dtype), weight.shape, weight.to(dtype), epsilon)


def _has_kernel(x: Tensor) -> bool:
    """torch.compile does better with the steps, which it fuses with their neighbours."""
    return x.is_cuda and not torch.compiler.is_compiling()


def _epsilon_of_helper(module: Any) -> str | None:
    """Gemma's forward leaves the norm itself to a second method, which may be replaced as well."""
    helper = None if "_norm" in vars(module) else _structure.read(type(module)._norm)
    found = helper.returns(_NORMED.format("X")) if helper else None
    return found["EPSILON"] if found else None


class Norm(NamedTuple):
    epsilon: str  # the attribute's name
    adds_one: bool  # to the weight, which 16 bits would not hold

    def run(self, forward: Forward, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) != 1 or keywords or not _has_kernel(arguments[0]):
            return forward(module, *arguments, **keywords)
        x, weight = arguments[0], module.weight
        if (
            not (is_dense(x) and is_dense(weight) and _STOCK.is_intact())
            or weight.shape != x.shape[-1:]
            or (self.adds_one and _epsilon_of_helper(module) != self.epsilon)
        ):
            return forward(module, x)
        epsilon = getattr(module, self.epsilon)
        if self.adds_one:
            return _rms_norm(x, 1 + weight.float(), epsilon).to(x.dtype)
        return _rms_norm(x, weight, epsilon)


def _recognise(module: nn.Module) -> Norm | None:
    is_candidate = "weight" in module._parameters and not module._modules
    method = _structure.read(_steps.stock_forward(module)) if is_candidate else None
    if method is None or _steps.is_bypassed(module):
        return None
    if found := method.returns(_LLAMA):
        return Norm(found["EPSILON"], adds_one=False)
    epsilon = None if method.returns(_GEMMA) is None else _epsilon_of_helper(module)
    return Norm(epsilon, adds_one=True) if epsilon else None


def install(model: nn.Module) -> str:
    norms = [(module, norm) for module in model.modules() if (norm := _recognise(module))]
    if not norms:
        raise LeftAlone("there is no RMSNorm of a form that we know; LayerNorm is fused already")
    for module, norm in norms:
        _steps.install(module, norm)
    return "PyTorch's fused rms_norm, on a GPU and unless compiled"
