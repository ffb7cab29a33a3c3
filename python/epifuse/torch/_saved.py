"""The opaque buffers in which the library keeps things for a backward pass."""

from typing import Any

import torch
from torch import Tensor

from .._execution import current
from .._structs import ENTRIES
from . import _results
from ._eager import new_bytes
from ._operands import require_data

_ALIGNMENT = 16


def saving_kernel(call: Any) -> None:
    """That of an operator with the field `save` and the result `saved`."""
    call.allocate(_results)
    call.saved = call.save or None  # True has the call make the buffer
    saved = ENTRIES[call.entry].call(current(), vars(call))
    call.saved = new_bytes(call.x, 0) if call.save and saved is None else saved


def aligned(name: str, saved: Tensor | None) -> Tensor | None:
    """As the library takes it, although a saved-tensor hook may have restored it anywhere."""
    if saved is None or not saved.numel():
        return None
    if saved.data_ptr() % _ALIGNMENT == 0 and saved.is_contiguous():
        return saved
    require_data(name, "saved", saved)
    return saved.clone(memory_format=torch.contiguous_format)
