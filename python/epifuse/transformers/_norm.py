"""nn.LayerNorm, and the norms that transformers composes of many steps in f32."""

from typing import Any, Literal, NamedTuple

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
_BY_POWER = "X * torch.pow(X.pow(2).mean(-1, keepdim=True) + self.EPSILON, -0.5)"
_WIDE = _NORMED.format("X.to(torch.float32)")
_CENTERED = _NORMED.format("(X.to(torch.float32) - X.to(torch.float32).mean(-1, keepdim=True))")
_T5 = """
    variance = {X}.to(torch.float32).pow(2).mean(-1, keepdim=True)
    {X} = {X} * torch.rsqrt(variance + self.EPSILON)
    if self.weight.dtype in [torch.float16, torch.bfloat16]:
        {X} = {X}.to(self.weight.dtype)
    return self.weight * {X}
"""
_GEMMA4 = """
    normed_output = self._norm({X}.float())
    if self.SWITCH:
        normed_output = normed_output * self.weight.float()
    return normed_output.type_as({X})
"""
# Llama's, OLMo 2's, Nemotron-H's, Cohere's, Gemma's and Moshi's, and then those with branches.
# Where there is no EPSILON, it is in `_norm`.
_FORMS: dict[str, dict[str, Any]] = {
    f"self.weight * ({_WIDE}).to(X.dtype)": {"result": "promoted"},
    f"(self.weight * ({_WIDE})).to(X.dtype)": {},
    f"(self.weight.to(torch.float32) * ({_WIDE})).to(X.dtype)": {},
    f"(self.weight.to(torch.float32) * ({_CENTERED})).to(X.dtype)": {"centered": True},
    "(self._norm(X.float()) * (1.0 + self.weight.float())).type_as(X)": {"unit_offset": True},
    "(self._norm(X.float()) * self.weight.float()).type_as(X)": {},
    _T5: {"result": "weight"},
    _GEMMA4: {},
}
_LARGE_INPUT = 2**20  # elements; nn.LayerNorm is one kernel too, and starts sooner than ours
_RMS_NORM = Stock((torch, "rsqrt"), (torch, "pow"))
_LAYER_NORM = Stock((nn.LayerNorm, "forward"), (functional, "layer_norm"))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _epsilon_in(helper: Any) -> str | None:
    method = _structure.read(helper)
    found = method and (method.returns(_NORMED.format("X")) or method.returns(_BY_POWER))
    return found["EPSILON"] if found else None


def _epsilon_of_helper(module: Any) -> str | None:
    """Gemma's forward leaves the norm itself to a second method, which may be replaced as well."""
    return None if "_norm" in module.__dict__ else _epsilon_in(type(module)._norm)


class Composed(NamedTuple):
    epsilon: str  # the attribute's name
    has_helper: bool
    switch: str | None  # the attribute without which the weight is not applied
    centered: bool = False
    unit_offset: bool = False
    result: Literal["input", "promoted", "weight"] = "input"  # whose dtype it has

    def of(self, module: Any) -> Norm | None:
        weight, epsilon = module._parameters.get("weight"), getattr(module, self.epsilon)
        if weight is None or type(epsilon) is not float or not _RMS_NORM.is_intact():
            return None
        if self.has_helper and _epsilon_of_helper(module) != self.epsilon:
            return None
        if self.switch and not getattr(module, self.switch):
            return None
        return Norm(weight, None, epsilon, self.centered, self.unit_offset)

    def run(self, forward: Forward, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        norm: Any = self.of(module)
        if not _takes(norm, arguments, keywords):
            return forward(module, *arguments, **keywords)
        # Autocast does not know these steps as a norm, and so leaves their dtype.
        x, weight = arguments[0], norm.weight
        dtype = weight.dtype if self.result == "weight" else x.dtype
        if self.result == "promoted" and dtype is not weight.dtype:
            dtype = torch.promote_types(dtype, weight.dtype)
        if self.centered:
            return layer_norm(x, weight.shape, weight, None, norm.epsilon, out_dtype=dtype)
        return rms_norm(
            x, weight.shape, weight, norm.epsilon, unit_offset=self.unit_offset, out_dtype=dtype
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
    return isinstance(module, nn.LayerNorm) or isinstance(_steps.step_of(module), Composed)


def norm_of(module: Any) -> Norm | None:
    """None unless that is all that calling the module would compute."""
    is_bare = type(module) is nn.LayerNorm and is_unwatched(module)
    step = LayerNorm() if is_bare else _steps.step_that_runs(module)
    is_for_blocks = isinstance(step, LayerNorm) or (
        isinstance(step, Composed) and step.result != "weight"
    )
    return step.of(module) if is_for_blocks else None


def _recognise(module: nn.Module) -> Composed | LayerNorm | None:
    if type(module) is nn.LayerNorm and module.elementwise_affine and "forward" not in vars(module):
        return LayerNorm() if len(module.normalized_shape) == 1 else None
    is_candidate = "weight" in module._parameters and not module._modules
    method = _structure.read(_steps.stock_forward(module)) if is_candidate else None
    if method is None or _steps.is_bypassed(module):
        return None
    for form, facts in _FORMS.items():
        found = method.consists_of(form) if "\n" in form else method.returns(form)
        if found is not None and (epsilon := found.get("EPSILON") or _epsilon_of_helper(module)):
            return Composed(epsilon, "EPSILON" not in found, found.get("SWITCH"), **facts)
    return None


def install(model: nn.Module) -> str:
    reasons = []
    for module in model.modules():
        if step := _recognise(module):
            _steps.align_parameters(module)
            _steps.install(module, step)
            reasons.append(why_no_kernels(home(module), torch.float32))
    return summary(reasons, "no norm has a form that we know")
