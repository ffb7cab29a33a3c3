"""The activation modules of PyTorch and transformers that our kernels have."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import activations

from .._arguments import Activation
from ._guard import Stock, is_unwatched


def _activation(kind: type, name: Activation, *calls: tuple[Any, str]) -> tuple[type, Any]:
    return kind, (name, Stock((kind, "forward"), *calls))


_ACTIVATIONS: dict[type, tuple[Activation, Stock]] = dict(
    [
        _activation(activations.SiLUActivation, "silu", (functional, "silu")),
        _activation(activations.GELUActivation, "gelu"),
        _activation(activations.GELUTanh, "gelu_tanh"),
        _activation(activations.NewGELUActivation, "gelu_tanh", (torch, "tanh")),
        _activation(activations.FastGELUActivation, "gelu_tanh", (torch, "tanh")),
        _activation(activations.ReLUSquaredActivation, "relu_squared", (functional, "relu")),
        _activation(nn.GELU, "gelu", (functional, "gelu")),
        _activation(nn.SiLU, "silu", (functional, "silu")),
        _activation(nn.ReLU, "relu", (functional, "relu")),
        _activation(nn.Sigmoid, "sigmoid", (torch, "sigmoid")),
        _activation(nn.Tanh, "tanh", (torch, "tanh")),
        _activation(nn.Hardswish, "hardswish", (functional, "hardswish")),
    ]
)
_GELU = torch._C._nn.gelu


def is_known(module: nn.Module) -> bool:
    return type(module) in _ACTIVATIONS


def name_of(module: Any) -> Activation | None:
    """None unless calling the module computes one of our activations, and nothing else."""
    kind = type(module)
    if kind not in _ACTIVATIONS:
        return None
    name, stock = _ACTIVATIONS[kind]
    if not (stock.is_intact() and is_unwatched(module)):
        return None
    # These three keep their formula on the instance.
    if kind is nn.GELU:
        return "gelu_tanh" if module.approximate == "tanh" else name
    if kind is activations.GELUActivation:
        return name if module.act is _GELU else None
    if kind is activations.GELUTanh:
        is_gelu = getattr(module.act, "func", None) is _GELU
        return name if is_gelu and module.act.keywords.get("approximate") == "tanh" else None
    return name
