"""What a projection computes: nn.Linear, GPT-2's Conv1D or a 4-bit layer, and PEFT's LoRA on it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from ..torch import Projection
from . import _quantised, _structure
from ._guard import LINEAR, Stock, is_defined_in, is_unwatched

_CONV1D = Stock((Conv1D, "forward"), (torch, "addmm"))
_DROPOUT = Stock((nn.Dropout, "forward"), (functional, "dropout"))
_IDENTITY = Stock((nn.Identity, "forward"))

# All that the forward of PEFT's layer may look at. With more, it has a feature that we do not know.
_LORA_METHODS = ("_check_forward_args", "_cast_input_dtype", "_mixed_batch_forward", "unmerge")
LORA_STATE = ("disable_adapters", "merged", "active_adapters", "lora_variant", "scaling")
_LORA_MODULES = ("base_layer", "lora_A", "lora_B", "lora_dropout")
_UPDATE = "lora_B(lora_A(dropout(x))) * scaling"
_LORA_SUMS = ([f"result = result + {_UPDATE}"], [f"output = {_UPDATE}", "result = result + output"])


def is_projection(module: Any) -> bool:
    """Adapters and quantised layers count, since they may be merged or converted back."""
    return isinstance(module, (nn.Linear, Conv1D)) or hasattr(module, "in_features")


def columns(module: Any) -> int:
    """Those of its result."""
    return int(module.nf if isinstance(module, Conv1D) else module.out_features)


def weight_and_bias(layer: Any) -> tuple[Tensor, Tensor | None] | None:
    """A weight of [N, K], and a bias. None unless calling the layer is just their product."""
    kind = type(layer)
    stock = LINEAR if kind is nn.Linear else _CONV1D if kind is Conv1D else None
    if stock is None or not (stock.is_intact() and is_unwatched(layer)):
        return None
    own = layer._parameters  # which is much quicker than the attributes, if it has both
    weight, bias = (own["weight"], own["bias"]) if len(own) == 2 else (layer.weight, layer.bias)
    return weight if kind is nn.Linear else weight.T, bias


def dropout_of(module: Any) -> float | None:
    """The probability with which a call would drop an element. None if it may do more."""
    kind = type(module)
    stock = _DROPOUT if kind is nn.Dropout else _IDENTITY if kind is nn.Identity else None
    if stock is None or not (stock.is_intact() and is_unwatched(module)):
        return None
    return float(module.p) if kind is nn.Dropout and module.training else 0.0


_lora_forwards: dict[Any, bool] = {}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_lora(forward: Any) -> bool:
    if forward not in _lora_forwards:
        method = _structure.read(forward) if is_defined_in(forward, "peft") else None
        _lora_forwards[forward] = (
            method is not None
            and any(all(f"{line}\n" in method.text for line in lines) for lines in _LORA_SUMS)
            and method.mentions.keys() <= {*_LORA_METHODS, *LORA_STATE, *_LORA_MODULES}
        )
    return _lora_forwards[forward]


def _base(layer: Any) -> tuple[Any, Tensor | None] | None:
    return weight_and_bias(layer) or _quantised.weight_and_bias(layer)


def _adapted(layer: Any) -> Projection | None:
    children = layer._modules
    base = _base(children["base_layer"])
    is_disabled, is_merged = layer.disable_adapters, layer.merged
    if base is None or (is_disabled and is_merged):  # then the call would take the adapter out
        return None
    adapters = children["lora_A"]._modules
    names = [name for name in layer.active_adapters if name in adapters]
    if is_disabled or is_merged or not names:
        return Projection(*base)
    name = names[0]
    if len(names) > 1 or name in layer.lora_variant:  # a variant is DoRA, for one
        return None
    a, b = weight_and_bias(adapters[name]), weight_and_bias(children["lora_B"]._modules[name])
    dropout, scale = dropout_of(children["lora_dropout"]._modules[name]), layer.scaling[name]
    if a is None or b is None or a[1] is not None or b[1] is not None or dropout is None:
        return None
    return Projection(*base, a[0], b[0], scale, dropout) if type(scale) in (int, float) else None


def projection_of(layer: Any) -> Projection | None:
    """None unless that is all that calling the layer would compute."""
    if found := _base(layer):
        return Projection(*found)
    return _adapted(layer) if _is_lora(type(layer).forward) and is_unwatched(layer) else None
