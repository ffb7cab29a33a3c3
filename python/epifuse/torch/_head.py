"""epifuse::linear_cross_entropy, for a weight that has all the classes."""

from typing import Any

import torch
from torch import Tensor

from .. import _execution, _native
from ._eager import RUNTIME, new_bytes, new_dense
from ._gradients import Backward, matching_layout, row_major_layout
from ._guarded_options import guarded_options
from ._loss import FORMULA_SCHEMA, FORMULA_TYPES, Formula
from ._operators import Operator, check_inner_extents, statistics_dtype, unknown_size

NAME = "linear_cross_entropy"
INPUTS = ("x", "weight", "bias", "target", "class_weights", "divisor")
_OUTPUTS = ("loss", "lse", "lse_remainder", "entropy", "prediction", "score_sum")
_FIELDS = (*INPUTS, *Formula._fields, *_OUTPUTS, "save", "saved", "nan_if_empty")

_CPU_BOUND, _CUDA_BOUND, _ROW_PADDING = _native.head_memory
_LEAST_SCRATCH = 2**27
_SAVED_ALIGNMENT = 16
_NO_ROOM = 2  # a size that might be 0 or 1 would have the compiler guard on it


def new_outputs(
    x: Tensor,
    reduction: str,
    entropy: bool,
    prediction: bool,
    score_sum: bool,
    keep_lse: bool,
    loss_dtype: torch.dtype,
) -> tuple[Any, ...]:
    tokens, dtype = (x.shape[0],), statistics_dtype(x.dtype)
    return (
        new_dense(x, tokens if reduction == "none" else (), loss_dtype),
        new_dense(x, tokens, dtype) if keep_lse else None,
        new_dense(x, tokens, dtype) if keep_lse else None,
        new_dense(x, tokens, dtype) if entropy else None,
        new_dense(x, tokens, torch.int64) if prediction else None,
        new_dense(x, tokens, dtype) if score_sum else None,
    )


def room_to_save(x: Tensor, weight: Tensor, max_workspace: int | None) -> int | None:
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


def _kernel(*inputs: Any) -> tuple[Tensor | None, ...]:
    x, _, _, _, _, divisor, _, reduction = inputs[:8]
    max_workspace, *wanted, room, save = inputs[12:]
    outputs = new_outputs(x, reduction, *wanted)
    options = _execution.with_workspace_limit(NAME, max_workspace)
    saved = new_bytes(x, room) if save and room is not None else None
    buffer = True if save and room is None else _if_usable(saved)  # True has the call make one
    values = (*inputs[:12], *outputs, buffer is not None, buffer, divisor is None)
    made = _native.linear_cross_entropy(options, RUNTIME, _FIELDS, *values)
    if save and saved is None:
        saved = new_bytes(x, 0) if made is None else made
    return (*outputs, saved)


def _fake(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    check_inner_extents(NAME, x, weight)
    *wanted, room, save = rest[-7:]
    if save and room is None:
        room = 0 if x.is_meta else unknown_size()
    saved = new_bytes(x, room) if save else None
    return (*new_outputs(x, Formula(*rest[4:10]).reduction, *wanted), saved)


whole_head = Operator(
    f"{NAME}(Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weights,"
    f" Tensor? divisor, {FORMULA_SCHEMA}, int? max_workspace, bool entropy, bool prediction,"
    " bool score_sum, bool keep_lse, ScalarType dtype, SymInt? room, bool save)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _kernel,
    _fake,
)


def _run_backward(
    _: object, lent: Any, /, max_workspace: int | None, is_roomy: bool, **fields: Any
) -> None:
    options = _execution.with_workspace_limit(NAME, max_workspace)
    # Only its exact size tells the general path that the tuned one filled a buffer.
    saved = None if is_roomy and options.force_general else _if_usable(fields["saved"])
    if saved is not None and (saved.data_ptr() % _SAVED_ALIGNMENT or not saved.is_contiguous()):
        _native.check_storage(NAME, "saved", saved)
        saved = saved.clone(memory_format=torch.contiguous_format)  # a hook has moved it
    fields["saved"] = saved
    _native.linear_cross_entropy_backward(options, lent, **fields)


head_backward = Backward(
    NAME,
    inputs=(*INPUTS, "lse", "lse_remainder", "entropy", "saved", "dloss", "dlse", "dentropy"),
    gradients=("dx", "dweight", "dbias"),
    settings={
        **FORMULA_TYPES,
        "max_workspace": "int?",
        "class_offset": "int",
        "class_count": "int",
        "is_roomy": "bool",
    },
    adapter=_run_backward,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    x, weight, bias = inputs[:3]
    _, lse, remainder, entropy, _, score_sum, saved = output
    ctx.save_for_backward(*inputs[:6], lse, remainder, entropy, saved)
    ctx.layouts = (row_major_layout(x), matching_layout(weight), row_major_layout(bias))
    ctx.settings = (*inputs[6:13], 0, 0, inputs[-2] is not None)
    ctx.mark_non_differentiable(*(each for each in (remainder, score_sum) if each is not None))
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
    dloss, dlse, _, dentropy = upstream[:4]
    if dloss is None and dlse is None and dentropy is None:
        return (None,) * 20
    *tensors, lse, remainder, entropy, saved = ctx.saved_tensors
    if lse is None:  # the forward call did not expect a backward one
        wanted = (False, False, False, True, statistics_dtype(tensors[0].dtype))  # only the lse
        settings = (*ctx.settings[:7], *wanted, None, False)
        lse, remainder = whole_head(tuple(tensors), settings)[1:3]
    inputs: tuple[Any, ...] = (*tensors, lse, remainder, entropy, saved, dloss, dlse, dentropy)
    return (*head_backward(inputs[0], inputs, ctx.layouts, ctx.settings), *(None,) * 17)


whole_head.differentiate(_save, _differentiate)
