"""LayerNorm, and RMSNorm, which transformers composes of many steps in f32."""

from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from ..torch import Norm, layer_norm, rms_norm
from . import _steps, _structure
from ._deferred import Arguments, Keywords
from ._devices import home, why_no_kernels
from ._guard import Stock, is_dense, is_unwatched
from ._report import summary
from ._steps import Forward

_NORMED = "{0} * torch.rsqrt({0}.pow(2).mean(-1, keepdim=True) + self.EPSILON)"
_WIDE = _NORMED.format("X.to(torch.float32)")
_LLAMA = f"self.weight * ({_WIDE}).to(X.dtype)"
_OLMO = f"(self.weight * ({_WIDE})).to(X.dtype)"
_GEMMA = "(self._norm(X.float()) * (1.0 + self.weight.float())).type_as(X)"
_LARGE_INPUT = 2**20  # elements; nn.LayerNorm is one kernel too, and starts sooner than ours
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
        norm: Any = self.of(module)
        if not _takes(norm, arguments, keywords):
            return forward(module, *arguments, **keywords)
        x, weight = arguments[0], norm.weight
        if self.promotes and x.dtype is not weight.dtype:
            x = x.to(torch.promote_types(x.dtype, weight.dtype))
        # Autocast does not know these steps as a norm, and so leaves their dtype.
        return rms_norm(
            x, weight.shape, weight, norm.epsilon, unit_offset=self.unit_offset, out_dtype=x.dtype
        )


class LayerNorm:
    def of(self, module: Any) -> Norm | None:
        if not _LAYER_NORM.is_intact() or len(module.normalized_shape) != 1:
            return None
        return Norm(module.weight, module.bias, module.eps, True, False)

    def run(self, forward: Forward, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        is_eager = arguments and not torch.compiler.is_compiling()
        is_large = is_eager and arguments[0].numel() >= _LARGE_INPUT
        norm: Any = self.of(module) if is_large else None
        if not _takes(norm, arguments, keywords) or arguments[0].dtype is not norm.weight.dtype:
            return forward(module, *arguments, **keywords)
        return layer_norm(arguments[0], norm.weight.shape, norm.weight, norm.bias, norm.epsilon)


def _takes(norm: Norm | None, arguments: Arguments, keywords: Keywords) -> bool:
    """torch.compile does better with the stock steps, which it fuses with their neighbours."""
    if norm is None or len(arguments) != 1 or keywords or torch.compiler.is_compiling():
        return False
    x, weight = arguments[0], norm.weight
    if weight is None or not (is_dense(x) and is_dense(weight)) or weight.shape != x.shape[-1:]:
        return False
    is_as_wide = (x.dtype is torch.float64) == (weight.dtype is torch.float64)
    return is_as_wide and not why_no_kernels(x.device, x.dtype)


def is_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.LayerNorm) or isinstance(_steps.step_of(module), RmsNorm)


def norm_of(module: Any) -> Norm | None:
    """None unless that is all that calling the module would compute."""
    is_bare = type(module) is nn.LayerNorm and is_unwatched(module)
    step = LayerNorm() if is_bare else _steps.step_that_runs(module)
    return step.of(module) if isinstance(step, (RmsNorm, LayerNorm)) else None


def _recognise(module: nn.Module) -> RmsNorm | LayerNorm | None:
    if type(module) is nn.LayerNorm and module.elementwise_affine and "forward" not in vars(module):
        return LayerNorm() if len(module.normalized_shape) == 1 else None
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
    return summary(reasons, "no norm has a form that we know")
