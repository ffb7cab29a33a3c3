"""epifuse::linear_cross_entropy, for a weight that has all the classes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import _execution, _native
from .._ops.description import Allocator
from .._ops.loss import LinearCrossEntropy
from .._structs import DTYPES, ENTRIES
from . import _results
from ._eager import new_bytes
from ._gradients import Differentiable
from ._guarded_options import guarded_options
from ._operators import unknown_size
from ._saved import aligned

NAME = "linear_cross_entropy"

_NO_ROOM = 2  # a size that might be 0 or 1 would have the compiler guard on it


def _if_usable(saved: Tensor | None) -> Tensor | None:
    return saved if saved is not None and saved.numel() > _NO_ROOM else None


@dataclass
class WholeHead(LinearCrossEntropy):
    """With a buffer in which the forward saves what spares the backward a GEMM."""

    # A compiled graph needs the buffer's size as a formula of the shapes: with one that is known
    # only at run time, Inductor could not put the operator in a CUDA graph. This is the limit on
    # the workspace that the formula then assumes. With None, a query gives the size.
    assumed_limit: int | None = None
    keep_saved: bool = False

    results = (*LinearCrossEntropy.results, "saved")

    def room(self, max_workspace: int) -> Any:
        """Bytes enough for what the forward saves, or _NO_ROOM."""
        x, weight = self.x, self.weight
        x_dtype, weight_dtype = DTYPES.get(x.dtype, 1), DTYPES.get(weight.dtype, 1)
        bound = _native.bound_saved(x.is_cuda, x_dtype, weight_dtype, max_workspace)
        class_bytes, token_bytes, fixed_bytes, total_bytes, limit = bound
        tokens, k = x.shape
        room = tokens * (weight.shape[0] * class_bytes + token_bytes) + fixed_bytes
        fits = torch.sym_min(limit // (room + tokens * (k + 2) * total_bytes), 1)
        return _NO_ROOM + fits * room

    def allocate(self, new: Allocator) -> None:
        """For the fake kernel. The real one may leave the buffer to the extension."""
        super().allocate(new)
        if self.keep_saved and self.assumed_limit is not None:
            self.saved = new_bytes(self.x, self.room(self.assumed_limit))
        elif self.keep_saved:
            self.saved = new_bytes(self.x, 0 if self.x.is_meta else unknown_size())

    def expect_backward(self) -> None:
        self.keep_lse = self.keep_saved = True
        if torch.compiler.is_compiling():
            self.keep_saved = not guarded_options.force_general  # which would waste the room
            own = self.max_workspace
            self.assumed_limit = guarded_options.max_workspace if own is None else own


def _kernel(call: Any) -> None:
    LinearCrossEntropy.allocate(call, _results)
    options = _execution.with_workspace_limit(NAME, call.max_workspace)
    saved = None
    if call.keep_saved and call.assumed_limit is not None:
        saved = new_bytes(call.x, call.room(call.assumed_limit))
    # True has the call make the buffer.
    call.saved = True if call.keep_saved and saved is None else _if_usable(saved)
    call.save = call.saved is not None
    made = ENTRIES[NAME].call(options, call.__dict__)
    if call.keep_saved and saved is None:
        saved = new_bytes(call.x, 0) if made is None else made
    call.saved = saved


def backward_kernel(call: Any) -> None:
    options = _execution.with_workspace_limit(NAME, call.max_workspace)
    call.saved = aligned(NAME, _if_usable(getattr(call, "saved", None)))  # a shard has none
    ENTRIES[f"{NAME}_backward"].call(options, call.__dict__)


whole_head = Differentiable(WholeHead, _kernel, backward_kernel=backward_kernel)
