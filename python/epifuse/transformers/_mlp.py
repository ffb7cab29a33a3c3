"""The MLPs. Adapters, hooks and quantisation may come after the patch, so each call looks."""

from typing import Any

from torch import Tensor, nn
from transformers import activations
from transformers.pytorch_utils import Conv1D

from .._arguments import Activation
from ..torch import gated, gated_mlp, linear
from ._devices import path
from ._modules import Methods, is_dense, is_unobserved

_ACTIVATIONS: dict[type, Activation] = {
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    nn.SiLU: "silu",
    nn.ReLU: "relu",
    nn.Sigmoid: "sigmoid",
    nn.Tanh: "tanh",
    nn.Hardswish: "hardswish",
}


def activation_name(module: nn.Module) -> Activation | None:
    return _ACTIVATIONS.get(type(module)) if is_unobserved(module) else None


def is_plain(layer: Any) -> bool:
    """Whether reading the layer's weight and bias is as good as calling it."""
    return type(layer) in (nn.Linear, Conv1D) and is_unobserved(layer) and is_dense(layer.weight)


def gated_methods(stock: Any) -> Methods:
    def forward(self: Any, x: Tensor) -> Any:
        gate, value, down = self.gate_proj, self.up_proj, self.down_proj
        activation = activation_name(self.act_fn)
        if activation is None or path(x.device) is None:
            return stock.forward(self, x)
        if not (is_plain(gate) and is_plain(value) and is_plain(down)):
            return down(gated(gate(x), value(x), activation))
        return gated_mlp(
            x,
            gate.weight,
            value.weight,
            down.weight,
            activation=activation,
            gate_bias=gate.bias,
            value_bias=value.bias,
            down_bias=down.bias,
        )

    return {"forward": forward}


def ungated_methods(stock: Any) -> Methods:
    """GPT-2's, whose Conv1D keeps its weight as [K, N]."""

    def forward(self: Any, hidden_states: Tensor) -> Any:
        activation = activation_name(self.act)
        if activation is None or path(hidden_states.device) is None or not is_plain(self.c_fc):
            return stock.forward(self, hidden_states)
        inner = linear(hidden_states, self.c_fc.weight.T, self.c_fc.bias, activation=activation)
        return self.dropout(self.c_proj(inner))

    return {"forward": forward}
