"""epifuse::linear_cross_entropy, for a weight that has all the classes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import _execution, _native
from .._descriptions.base import Allocator, SymInt
from .._descriptions.loss import LinearCrossEntropy
from . import _results
from ._eager import RUNTIME, new_bytes
from ._gradients import Differentiable
from ._guarded_options import guarded_options
from ._operands import statistics_dtype
from ._operators import unknown_size

NAME = "linear_cross_entropy"

_CPU_BOUND, _CUDA_BOUND, _ROW_PADDING = _native.head_memory
_LEAST_SCRATCH = 2**27
_SAVED_ALIGNMENT = 16
_NO_ROOM = 2  # a size that might be 0 or 1 would have the compiler guard on it


def _room_to_save(x: Tensor, weight: Tensor, max_workspace: int | None) -> int | None:
    """Bytes enough for what the forward saves, or _NO_ROOM; None leaves it to a query.

    A compiled graph needs the size as a formula of the shapes. With one that is known only at run
    time, Inductor could not put the operator in a CUDA graph.
    """
    if not torch.compiler.is_compiling():
        return None
    if guarded_options.force_general:
        return _NO_ROOM
    limit = guarded_options.max_workspace if max_workspace is None else max_workspace
    if limit:
        limit = max(limit - max(limit // 8, _LEAST_SCRATCH), 0)
    else:
        limit = _CUDA_BOUND if x.is_cuda else _CPU_BOUND
    (tokens, depth), wide = x.shape, statistics_dtype(x.dtype).itemsize
    size = x.itemsize if x.is_cuda and x.dtype is weight.dtype else wide
    room = tokens * (weight.shape[0] * size + _ROW_PADDING) + 2 * _ROW_PADDING
    fits = min(limit // (room + tokens * (depth + 2) * wide), 1)  # beside dx's total
    return _NO_ROOM + fits * room


def _if_usable(saved: Tensor | None) -> Tensor | None:
    return saved if saved is not None and saved.numel() > _NO_ROOM else None


@dataclass
class WholeHead(LinearCrossEntropy):
    """With a buffer in which the forward saves what spares the backward a GEMM."""

    room: SymInt | None = None
    keep_saved: bool = False

    results = (*LinearCrossEntropy.results, "saved")

    def allocate(self, new: Allocator) -> None:
        """For the fake kernel. Without `room`, the real one has the library choose the size."""
        super().allocate(new)
        self.saved: Any = None
        if self.keep_saved and self.room is not None:
            self.saved = new_bytes(self.x, self.room)
        elif self.keep_saved:
            self.saved = new_bytes(self.x, 0 if self.x.is_meta else unknown_size())

    def expect_backward(self) -> None:
        self.keep_lse = self.keep_saved = True
        self.room = _room_to_save(self.x, self.weight, self.max_workspace)

    def drop_unneeded(self) -> None:
        self.room = None if self.room is None else 0


def _kernel(call: Any) -> None:
    LinearCrossEntropy.allocate(call, _results)
    options = _execution.with_workspace_limit(NAME, call.max_workspace)
    saved = new_bytes(call.x, call.room) if call.keep_saved and call.room is not None else None
    # True has the call make the buffer.
    call.saved = True if call.keep_saved and saved is None else _if_usable(saved)
    call.save = call.saved is not None
    made = _native.operators[NAME](options, RUNTIME, call.__dict__)
    if call.keep_saved and saved is None:
        saved = new_bytes(call.x, 0) if made is None else made
    call.saved = saved


def _backward_kernel(call: Any) -> None:
    options = _execution.with_workspace_limit(NAME, call.max_workspace)
    # Only its exact size tells the general path that the tuned one filled a buffer.
    saved = None if call.room is not None and options.force_general else _if_usable(call.saved)
    if saved is not None and (saved.data_ptr() % _SAVED_ALIGNMENT or not saved.is_contiguous()):
        _native.check_storage(NAME, "saved", saved)
        saved = saved.clone(memory_format=torch.contiguous_format)  # a hook has moved it
    call.saved = saved
    _native.operators[f"{NAME}_backward"](options, RUNTIME, call.__dict__)


whole_head = Differentiable(WholeHead, _kernel, backward_kernel=_backward_kernel)
