"""The opaque buffers in which the library keeps things for a backward pass."""

import torch
from torch import Tensor

from ._operands import require_data

_ALIGNMENT = 16


def aligned(name: str, saved: Tensor | None) -> Tensor | None:
    """As the library takes it, although a saved-tensor hook may have restored it anywhere."""
    if saved is None or not saved.numel():
        return None
    if saved.data_ptr() % _ALIGNMENT == 0 and saved.is_contiguous():
        return saved
    require_data(name, "saved", saved)
    return saved.clone(memory_format=torch.contiguous_format)
