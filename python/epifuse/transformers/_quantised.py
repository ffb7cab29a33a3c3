"""bitsandbytes' 4-bit layers, the base of QLoRA.

Their product is that of the unpacked weight. So a block takes that weight, for as long as its
forward runs, and its backward unpacks it again.
"""

import copy
import functools
import sys
from typing import Any

import torch
from torch import Tensor

from ._guard import LeftAlone, Stock, is_unwatched


class Packed:
    """Stands for a frozen weight of [N, K]."""

    def __init__(self, layer: Any) -> None:
        self._data, self._state = layer.weight, copy.copy(layer.weight.quant_state)
        self._compute_dtype = layer.compute_dtype
        self.shape, self.dtype = torch.Size(self._state.shape), self._state.dtype

    def numel(self) -> int:
        return self.shape.numel()

    def use_in(self, dtype: torch.dtype) -> None:
        """That of the block's products, which the layer's own must be, or else f32."""
        if dtype is torch.float64 or self._compute_dtype not in (None, dtype, torch.float32):
            raise LeftAlone("a quantised layer's compute dtype is not its input's or autocast's")
        self.dtype = self._state.dtype = dtype

    def unpack(self) -> Tensor:
        functional = sys.modules["bitsandbytes"].functional
        weight: Tensor = functional.dequantize_4bit(self._data.data.view(-1, 1), self._state)
        return weight


@functools.cache
def _stock(package: Any) -> Stock:
    return Stock((package.nn.Linear4bit, "forward"), (package, "matmul_4bit"))


def weight_and_bias(layer: Any) -> tuple[Packed, Tensor | None] | None:
    """None unless a call is just their product, and in a compiled graph, which would save it."""
    package = None if torch.compiler.is_compiling() else sys.modules.get("bitsandbytes")
    if package is None or type(layer) is not package.nn.Linear4bit:
        return None
    state = getattr(layer.weight, "quant_state", None)
    if state is None or getattr(state, "packing_format_for_cpu", False):
        return None
    is_stock = _stock(package).is_intact() and is_unwatched(layer)
    is_plain = tuple(state.shape) == (layer.out_features, layer.in_features)
    return (Packed(layer), layer.bias) if is_stock and is_plain else None
