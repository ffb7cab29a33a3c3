"""RMSNorm by PyTorch's own fused kernel. epifuse has none.

transformers composes it of many steps in f32, which on a GPU can take a third of a training step.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ._modules import Methods, is_dense


def _has_kernel(x: Tensor, weight: Tensor) -> bool:
    """torch.compile does better with the steps, which it fuses with their neighbours."""
    return x.is_cuda and is_dense(x) and is_dense(weight) and not torch.compiler.is_compiling()


def _rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    dtype = torch.promote_types(x.dtype, weight.dtype)  # the kernel takes only one
    with torch.autocast("cuda", enabled=False):
        return functional.rms_norm(x.to(dtype), weight.shape, weight.to(dtype), epsilon)


def norm_methods(stock: Any) -> Methods:
    def forward(self: Any, hidden_states: Tensor) -> Any:
        if not _has_kernel(hidden_states, self.weight):
            return stock.forward(self, hidden_states)
        return _rms_norm(hidden_states, self.weight, self.variance_epsilon)

    return {"forward": forward}


def gemma_norm_methods(stock: Any) -> Methods:
    """Gemma 2 scales by 1 + weight, which 16 bits would not hold."""

    def forward(self: Any, x: Tensor) -> Any:
        if not _has_kernel(x, self.weight):
            return stock.forward(self, x)
        return _rms_norm(x, 1 + self.weight.float(), self.eps).to(x.dtype)

    return {"forward": forward}
