"""Gated, joined and plain MLPs, in a module of their own or inside a layer's forward.

The module's own forward runs, with a stand-in for `self` whose projections and activation only note
what is asked of them, until the last step of the form launches one kernel.
"""

import collections
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._arguments import Activation
from ..torch import gated, gated_mlp, linear, linear_gated
from . import _activations, _steps, _structure
from ._devices import home, is_same_in_product, why_no_kernels, why_no_product
from ._guard import LeftAlone, is_dense, is_sharded
from ._projections import is_projection, weight_and_bias
from ._steps import Forward

Projection = tuple[Tensor, Tensor | None]  # a weight of [N, K], and a bias


def _projections(x: Tensor, *layers: Any) -> list[Projection] | None:
    """None unless our products with the layers' parameters are as good as calling the layers."""
    if not is_dense(x):
        return None
    found, dtype, device = [], x.dtype, x.device
    for layer in layers:
        projection = weight_and_bias(layer)
        if projection is None or not is_dense(projection[0]):
            return None
        if not is_same_in_product(dtype, projection[0].dtype, device):
            return None
        found.append(projection)
    return None if why_no_product(found[0][0], x) else found


def _projection(layer: Any, x: Tensor) -> Projection | None:
    found = _projections(x, layer)
    return found[0] if found else None


def _gated_mlp(x: Tensor, projections: list[Projection], activation: Activation) -> Tensor:
    (gate, gate_bias), (value, value_bias), (down, down_bias) = projections
    return gated_mlp(
        x,
        gate,
        value,
        down,
        activation=activation,
        gate_bias=gate_bias,
        value_bias=value_bias,
        down_bias=down_bias,
    )


class _Factor:
    """One side of a gate: `x` as it is, or with a projection that is still to be applied."""

    def __init__(self, call: "_Call", x: Tensor, projection: Projection | None) -> None:
        self.call, self.x, self.projection, self.is_gate = call, x, projection, False

    def chunk(self, chunks: int, dim: int) -> list["_Factor"]:
        if self.projection is None:
            return [_Factor(self.call, half, None) for half in self.x.chunk(chunks, dim)]
        weight, bias = self.projection
        halves = zip(weight.chunk(2), (None, None) if bias is None else bias.chunk(2), strict=True)
        return [_Factor(self.call, self.x, half) for half in halves]

    def computed(self) -> Tensor:
        return self.x if self.projection is None else functional.linear(self.x, *self.projection)

    def __mul__(self, other: "_Factor") -> Any:
        gate, value = (self, other) if self.is_gate else (other, self)
        return (gate, value) if self.call.form.down else self.call.gate(gate, value)


class _Call:
    """The stand-ins for one call of a module's projections and activation."""

    def __init__(self, form: "Form", module: Any, activation: Activation) -> None:
        self.form, self.module, self.activation = form, module, activation

    def activated(self, x: Tensor) -> Tensor:
        layer = getattr(self.module, self.form.first)
        projection = _projection(layer, x)
        if projection is None:
            y: Tensor = getattr(self.module, self.form.activation)(layer(x))
            return y
        return linear(x, *projection, activation=self.activation)

    def factor(self, name: str, x: Tensor) -> _Factor:
        layer = getattr(self.module, name)
        projection = _projection(layer, x)
        return _Factor(self, x if projection else layer(x), projection)

    def first(self, x: Tensor) -> _Factor:
        return self.factor(self.form.first, x)

    def second(self, x: Tensor) -> _Factor:
        return self.factor(self.form.second, x)

    def gate(self, gate: _Factor, value: _Factor) -> Any:
        if gate.projection and value.projection:
            weights = gate.projection[0], value.projection[0]
            biases = gate.projection[1], value.projection[1]
            return linear_gated(gate.x, *weights, *biases, activation=self.activation)
        a, b = gate.computed(), value.computed()
        is_alike = is_dense(a) and is_dense(b) and a.dtype is b.dtype and a.shape == b.shape
        if is_alike and not why_no_kernels(a.device, a.dtype):
            return gated(a, b, self.activation)
        return getattr(self.module, self.form.activation)(a) * b

    def down(self, factors: tuple[_Factor, _Factor]) -> Any:
        (gate, value), layer = factors, getattr(self.module, self.form.down)
        down = _projection(layer, gate.x) if gate.projection and value.projection else None
        if not (down and gate.projection and value.projection):
            return layer(self.gate(gate, value))
        return _gated_mlp(gate.x, [gate.projection, value.projection, down], self.activation)


def _unchanged(x: Tensor) -> Tensor:
    return x


def _as_gate(factor: _Factor) -> _Factor:
    factor.is_gate = True
    return factor


class Form(NamedTuple):
    """The names of a module's children. A joined projection has no `second`."""

    is_gated: bool
    activation: str
    first: str
    second: str = ""
    down: str = ""
    is_all: bool = False  # the forward is three projections and a gate, and nothing else

    def run(self, forward: Forward, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        children = module._modules
        activation = _activations.name_of(children.get(self.activation))
        if activation is None:
            return forward(module, *arguments, **keywords)
        if self.is_all and len(arguments) == 1 and not keywords:  # then no stand-in is needed
            layers = children.get(self.first), children.get(self.second), children.get(self.down)
            if projections := _projections(arguments[0], *layers):
                return _gated_mlp(arguments[0], projections, activation)
        call = _Call(self, module, activation)
        replaced: dict[str, Any] = {self.first: call.activated, self.activation: _unchanged}
        if self.is_gated:
            replaced = {self.first: call.first, self.activation: _as_gate}
        if self.second:
            replaced[self.second] = call.second
        if self.down:
            replaced[self.down] = call.down
        return forward(_steps.stand_in(module, replaced), *arguments, **keywords)


def _gates() -> list[str]:
    halves = [f"self.FIRST(ONLY).chunk(2, dim=-1)[{half}]" for half in (0, 1)]
    pairs = [("self.FIRST(ONLY)", "self.SECOND(ONLY)"), halves, halves[::-1]]
    sides = [(f"self.ACTIVATION({gate})", value) for gate, value in pairs]
    return [f"{a} * {b}" for side in sides for a, b in (side, side[::-1])]


# The largest first.
_GATED = (*(f"self.DOWN({gate})" for gate in _gates()), *_gates())
_PLAIN = "self.ACTIVATION(self.FIRST(X))"


@functools.cache
def _forms(forward: Forward) -> list[Form]:
    method = _structure.read(forward)
    if method is None or not method.takes_a_stand_in():
        return []
    return [
        Form(
            pattern != _PLAIN,
            is_all=len(found) == 4 and method.returns(pattern) is not None,
            **{key.lower(): name for key, name in found.items()},
        )
        for pattern in (*_GATED, _PLAIN)
        for found in method.find(pattern)
    ]


def _recognise(module: nn.Module) -> Form | None:
    children = module._modules
    for form in _forms(_steps.stock_forward(module)) if len(children) > 1 else ():
        activation = children.get(form.activation)
        is_activation = activation is not None and not list(activation.parameters())
        if isinstance(activation, (nn.Dropout, nn.Identity)) or not is_activation:
            continue
        if all(
            is_projection(children.get(name))
            for name in (form.first, form.second, form.down)
            if name
        ):
            return form
    return None


def _what_runs(module: Any, form: Form) -> tuple[bool, str]:
    """Whether a kernel of ours does, and if that is not the whole form's, why."""
    activation, layers = getattr(module, form.activation), [form.first, form.second]
    if _steps.is_bypassed(module):
        return False, f"the forward of {type(module).__name__} was replaced on the instance"
    if _activations.name_of(activation) is None:
        return False, f"{type(activation).__name__} has no kernel, or has hooks"
    if reason := why_no_kernels(home(module), torch.float32):
        return False, reason
    for layer in (getattr(module, name) for name in layers if name):
        if not (weight_and_bias(layer) and (is_sharded(layer) or is_dense(layer.weight))):
            return form.is_gated, "projections are adapted, quantised, sharded or hooked"
        if reason := why_no_product(layer.weight):
            return form.is_gated, reason
    return True, ""


def install(model: nn.Module) -> str:
    outcomes: collections.Counter[tuple[bool, str]] = collections.Counter()
    for module in model.modules():
        form = _recognise(module)
        if form is not None and isinstance(_steps.step_of(module), (Form, type(None))):
            outcomes[_what_runs(module, form)] += 1
            if not _steps.is_bypassed(module):
                _steps.align_parameters(module)
                _steps.install(module, form)
    if not any(runs for runs, _ in outcomes):
        reasons = [reason for _, reason in outcomes]
        raise LeftAlone("; ".join(reasons) or "no module has the form of an MLP that we know")
    notes = [
        f"{'only the gate' if runs else 'nothing'} in {count}, as {reason}"
        for (runs, reason), count in outcomes.items()
        if reason
    ]
    return "; ".join([f"fused in {outcomes[True, '']} of {outcomes.total()} layers", *notes])
