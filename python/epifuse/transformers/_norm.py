"""RMSNorm, which transformers composes of many steps in f32, and the norms of a whole layer.

On its own, nn.LayerNorm stays as it is: it is one kernel already.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..torch import Norm, rms_norm
from . import _steps, _structure
from ._devices import home, why_no_kernels
from ._guard import Stock, is_dense, is_unwatched
from ._report import summary
from ._steps import Forward

_NORMED = "{0} * torch.rsqrt({0}.pow(2).mean(-1, keepdim=True) + self.EPSILON)"
_WIDE = _NORMED.format("X.to(torch.float32)")
_LLAMA = f"self.weight * ({_WIDE}).to(X.dtype)"
_OLMO = f"(self.weight * ({_WIDE})).to(X.dtype)"
_GEMMA = "(self._norm(X.float()) * (1.0 + self.weight.float())).type_as(X)"
_RMS_NORM = Stock((torch, "rsqrt"))
_LAYER_NORM = Stock((nn.LayerNorm, "forward"), (functional, "layer_norm"))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _epsilon_in(helper: Any) -> str | None:
    method = _structure.read(helper)
    found = method.returns(_NORMED.format("X")) if method else None
    return found["EPSILON"] if found else None


def _epsilon_of_helper(module: Any) -> str | None:
    """Gemma's forward leaves the norm itself to a second method, which may be replaced as well."""
    return None if "_norm" in module.__dict__ else _epsilon_in(type(module)._norm)


class RmsNorm(NamedTuple):
    epsilon: str  # the attribute's name
    unit_offset: bool = False
    promotes: bool = False  # a weight that is wider than the input widens the result

    def of(self, module: Any) -> Norm | None:
        weight, epsilon = module._parameters.get("weight"), getattr(module, self.epsilon)
        if weight is None or type(epsilon) is not float or not _RMS_NORM.is_intact():
            return None
        if self.unit_offset and _epsilon_of_helper(module) != self.epsilon:
            return None
        return Norm(weight, None, epsilon, False, self.unit_offset)

    def run(self, forward: Forward, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        # torch.compile does better with the steps, which it fuses with their neighbours.
        is_plain = len(arguments) == 1 and not (keywords or torch.compiler.is_compiling())
        norm = self.of(module) if is_plain else None
        if norm is None or norm.weight is None or not _takes(arguments[0], norm.weight):
            return forward(module, *arguments, **keywords)
        x, weight = arguments[0], norm.weight
        if self.promotes and x.dtype is not weight.dtype:
            x = x.to(torch.promote_types(x.dtype, weight.dtype))
        return rms_norm(x, weight.shape, weight, norm.epsilon, unit_offset=self.unit_offset)


def _takes(x: Tensor, weight: Tensor) -> bool:
    if not (is_dense(x) and is_dense(weight)) or weight.shape != x.shape[-1:]:
        return False
    is_as_wide = (x.dtype is torch.float64) == (weight.dtype is torch.float64)
    return is_as_wide and not why_no_kernels(x.device, x.dtype)


def is_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.LayerNorm) or isinstance(_steps.step_of(module), RmsNorm)


def norm_of(module: Any) -> Norm | None:
    """None unless that is all that calling the module would compute."""
    if type(module) is not nn.LayerNorm:
        step = _steps.step_that_runs(module)
        return step.of(module) if isinstance(step, RmsNorm) else None
    if not (_LAYER_NORM.is_intact() and is_unwatched(module)) or len(module.normalized_shape) != 1:
        return None
    return Norm(module.weight, module.bias, module.eps, True, False)


def _recognise(module: nn.Module) -> RmsNorm | None:
    is_candidate = "weight" in module._parameters and not module._modules
    method = _structure.read(_steps.stock_forward(module)) if is_candidate else None
    if method is None or _steps.is_bypassed(module):
        return None
    for form in _LLAMA, _OLMO:
        if found := method.returns(form):
            return RmsNorm(found["EPSILON"], promotes=form is _LLAMA)
    epsilon = None if method.returns(_GEMMA) is None else _epsilon_of_helper(module)
    return RmsNorm(epsilon, unit_offset=True) if epsilon else None


def install(model: nn.Module) -> str:
    reasons = []
    for module in model.modules():
        if step := _recognise(module):
            _steps.align_parameters(module)
            _steps.install(module, step)
            reasons.append(why_no_kernels(home(module), torch.float32))
    return summary(reasons, "there is no RMSNorm of a form that we know")
