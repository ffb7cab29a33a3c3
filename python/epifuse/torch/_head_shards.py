"""linear_cross_entropy with the classes divided among the ranks of a process group.

epifuse::shard_statistics gives a few numbers for each token, one collective shares them, and
epifuse::merge_shards makes the results of them. Its backward pass is that of the whole head, given
the merged lse, and one more collective for dx. The collectives are PyTorch's functional ones and
stay outside the operators, where torch.compile sees them. Each pass starts with the check of
_agreement.py.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor, distributed

from .. import _execution
from .._arguments import check_number
from .._ops.description import Allocator, Description
from .._ops.description import Tensor as Operand
from .._ops.loss import LinearCrossEntropy
from .._structs import ENTRIES
from . import _results
from ._agreement import gather_over, node_that_sums, once_agreed, sum_over
from ._attention import merge_attention
from ._gradients import Differentiable
from ._head import NAME, backward_kernel
from ._operands import is_dtensor, statistics_dtype
from ._operators import Operator
from ._schemas import getter


class VocabularyShard:
    """The classes that this rank holds: those from `start` up to `stop`, out of `classes`.

    Args:
        classes: How many there are in all, to be divided as torch.chunk and DTensor do; or how many
            each rank holds, in the order of the ranks. A rank may hold none.
        group: The ranks that share the classes. Default: all.
        sum_input_gradient: Sum the input's gradient over the ranks. Turn this off if something else
            does, such as the backward pass of the all-gather in sequence parallelism. A call
            is refused if its input comes straight from one of PyTorch's or Megatron's that does.
    """

    def __init__(
        self,
        classes: int | Sequence[int],
        group: distributed.ProcessGroup | None = None,
        *,
        sum_input_gradient: bool = True,
    ) -> None:
        rank, ranks = distributed.get_rank(group), distributed.get_world_size(group)
        if rank < 0:
            raise ValueError("VocabularyShard: this process is not in the group")
        counts = [*classes] if isinstance(classes, Sequence) else [classes]
        for count in counts:
            check_number("VocabularyShard", "classes", count)
        counts = [*map(operator.index, counts)]
        if any(count < 0 for count in counts):
            raise ValueError(f"VocabularyShard: classes must not be negative, but is {classes}")
        self.classes = sum(counts)
        if not isinstance(classes, Sequence):
            most = -(-self.classes // ranks)
            counts = [min(most, max(self.classes - each * most, 0)) for each in range(ranks)]
        if len(counts) != ranks:
            raise ValueError(f"VocabularyShard: {len(counts)} counts of classes for {ranks} ranks")
        self.start, self.stop = sum(counts[:rank]), sum(counts[: rank + 1])
        self._other_ranks = (rank, ranks - 1 - rank)  # before and after this one
        self._group: str = (group or distributed.group.WORLD).group_name  # type: ignore[union-attr]
        self._sum_input_gradient = sum_input_gradient
        self._description = f"{counts} {bool(sum_input_gradient)}"  # the same on every rank
        from torch.distributed import _functional_collectives  # noqa: F401  (their fake kernels)

    def __repr__(self) -> str:
        return f"<VocabularyShard: classes {self.start} up to {self.stop} of {self.classes}>"


@dataclass
class _Shard(LinearCrossEntropy):
    class_offset: int = 0
    class_count: int = 0

    def row_names(self) -> list[str]:
        """The C outputs that a shard must share, which are the rows of its statistics."""
        return [
            *("lse", "lse_remainder", "target_score"),
            *("score_sum",) * (self.keep_score_sum or self.label_smoothing > 0),
            *("entropy",) * self.keep_entropy,
            *("top_score", "prediction") * self.keep_prediction,
        ]


@dataclass
class _Statistics(_Shard):
    name = "shard_statistics"
    results = ("statistics",)

    def allocate(self, new: Allocator) -> None:
        """Integers, so that the predictions and the bits of all the rest can travel together."""
        dtype = torch.int64 if self.x.dtype is torch.float64 else torch.int32
        self.statistics = new.dense(self.x, (len(self.row_names()), self.x.shape[0]), dtype)


@dataclass
class _Merge(_Shard):
    """The head's tensors are here for the backward pass."""

    statistics: Operand = None  # [ranks, rows, M]
    group: str = ""
    ranks_before: int = 0
    ranks_after: int = 0
    sums_dx: bool = False

    name = "merge_shards"
    flops = Description.flops


_head_arguments = getter(each.name for each in fields(LinearCrossEntropy))


def _rows(statistics: Tensor, names: list[str]) -> dict[str, Tensor]:
    """Views [..., M] of [..., rows, M], each in its true dtype."""
    reals = statistics.view(torch.float64 if statistics.dtype is torch.int64 else torch.float32)
    rows = dict(zip(names, reals.unbind(-2), strict=True))
    if "prediction" in rows:
        rows["prediction"] = rows["prediction"].view(statistics.dtype)
    return rows


def _statistics_kernel(call: _Statistics) -> None:
    call.allocate(_results)
    options = _execution.with_workspace_limit(NAME, call.max_workspace)
    rows = _rows(call.statistics, call.row_names())
    ENTRIES[NAME].call(options, vars(call) | rows)


_statistics = Operator(_Statistics, _statistics_kernel)


def _merged_loss(call: _Merge, ignored: Tensor, rows: dict[str, Tensor]) -> Any:
    """The formula of the C library, with its rules for labels and scores that are out of range."""
    target, class_weights, divisor = call.target, call.class_weights, call.divisor
    classes, lse, remainder = call.class_count, call.lse, call.lse_remainder
    has_class = ~ignored & (target >= 0) & (target < classes)
    weights = has_class.to(lse.dtype)
    weight_sum: Tensor | int = classes
    if class_weights is not None and classes:
        class_weights = class_weights.to(lse.dtype)
        weights = class_weights[target * has_class].where(has_class, 0)
        weight_sum = class_weights.sum() if call.label_smoothing else 0

    # The target's score is NaN for a label that is out of range.
    lse = lse.masked_fill(lse.isposinf(), math.nan)
    loss = weights * ((lse - rows["target_score"].sum(0)) + remainder)
    if call.label_smoothing:
        uniform = (weight_sum * lse - rows["score_sum"].sum(0)) / classes
        loss = (1 - call.label_smoothing) * loss + call.label_smoothing * uniform
    if call.z_loss:
        loss += call.z_loss * weights * lse * lse
    loss.masked_fill_(ignored, 0)

    if call.reduction != "mean":
        return loss.sum() if call.reduction == "sum" else loss
    loss, total = loss.sum(), weights.sum() if divisor is None else divisor.to(lse.dtype)
    return (loss / total).where(total != 0, math.nan if divisor is None else loss * 0)


def _merge_kernel(call: _Merge) -> None:
    target, rows = call.target, _rows(call.statistics, call.row_names())
    lses, remainders = rows["lse"], rows["lse_remainder"]
    if call.ignore_index is None:
        ignored = torch.zeros_like(target, dtype=torch.bool)
    else:
        ignored = target == call.ignore_index

    # Shards merge as the parts of an attention do, with their entropies for values.
    values = rows.get("entropy", lses)[..., None]
    mean, lse, remainder = merge_attention(
        values, lses, lse_remainders=remainders, return_remainder=True
    )
    call.lse, call.lse_remainder = lse, remainder
    if call.keep_entropy:
        shares = ((lses - lse) + (remainders - remainder)).exp().masked_fill_(lses.isneginf(), 0)
        call.entropy = (mean[:, 0] + torch.special.entr(shares).sum(0)).masked_fill_(ignored, 0)
    if call.keep_prediction:
        best = rows["top_score"].argmax(0, keepdim=True)
        call.prediction = rows["prediction"].gather(0, best)[0].long()
    if call.keep_score_sum:
        call.score_sum = rows["score_sum"].sum(0)
    call.loss = _merged_loss(call, ignored, rows)
    lse.masked_fill_(ignored, 0)


_UNEQUAL_FORWARD = (
    "epifuse: the ranks of a VocabularyShard differ in their labels, class weights, divisor,"
    " shapes or options",
    "epifuse: the ranks of a VocabularyShard differ in their inputs; each needs all the tokens",
)
_UNEQUAL_BACKWARD = (
    "epifuse: the ranks of a VocabularyShard differ in what they differentiate",
    "epifuse: the ranks of a VocabularyShard differ in their upstream gradients; each must compute"
    " the same loss of the results",
)


def _differentiate(call: Any, like: Tensor) -> None:
    place = (call.group, (call.ranks_before, call.ranks_after))
    upstream, wanted = (call.dloss, call.dlse, call.dentropy), f"dx {call.dx is not None}"
    call.lse_remainder = once_agreed(
        call.lse_remainder, place, (), upstream, (wanted, []), _UNEQUAL_BACKWARD
    )
    sums_dx = call.dx is not None and call.sums_dx
    if sums_dx:  # its terms are summed before they are rounded
        call.dx.dtype = statistics_dtype(call.x.dtype)
    _merge.fill(call, call.x)
    if sums_dx:
        call.dx = sum_over(call.group, call.dx)


_merge = Differentiable(
    _Merge, _merge_kernel, differentiate=_differentiate, backward_kernel=backward_kernel
)


def _agreed_labels(call: LinearCrossEntropy, shard: VocabularyShard) -> Any:
    wanted = f"{call.keep_entropy} {call.keep_prediction} {call.keep_score_sum}"
    ignored = math.inf if call.ignore_index is None else call.ignore_index
    numbers = [ignored, call.label_smoothing, call.z_loss, call.softcap or 0, call.temperature]
    options = (f"{shard._description} {call.reduction} {wanted}", numbers)
    place, equal = (
        (shard._group, shard._other_ranks),
        (call.target, call.class_weights, call.divisor),
    )
    return once_agreed(call.target, place, equal, (call.x,), options, _UNEQUAL_FORWARD)


def sharded_head(name: str, call: LinearCrossEntropy, shard: VocabularyShard) -> tuple[Any, ...]:
    """What the whole head's operator gives, but for the saved buffer."""
    if not isinstance(shard, VocabularyShard):
        raise TypeError(f"{name}: shard must be a VocabularyShard, not {type(shard)}")
    if any(map(is_dtensor, _statistics.tensors_of(call))):
        raise ValueError(f"{name}: DTensors take no shard, since their placements say it all")
    if call.weight.shape[0] != shard.stop - shard.start:
        raise ValueError(
            f"{name}: the weight has {call.weight.shape[0]} classes, but this rank's shard has"
            f" {shard.stop - shard.start} of the {shard.classes}"
        )
    looks_back = shard._sum_input_gradient and not torch.compiler.is_compiling()
    if looks_back and (node := node_that_sums(call.x, shard._group)):
        raise ValueError(
            f"{name}: the input's gradient would be summed over the ranks twice, here and by"
            f" {node}; make the VocabularyShard with sum_input_gradient=False"
        )
    call.keep_lse, call.dtype = True, statistics_dtype(call.x.dtype)
    arguments: Any = (*_head_arguments(call), shard.start, shard.classes)
    own = _Statistics(*arguments)
    for field, tensor in zip(_statistics.tensors, _statistics.tensors_of(own), strict=True):
        setattr(own, field, None if tensor is None else tensor.detach())
    own.target = _agreed_labels(call, shard)
    statistics = gather_over(shard._group, shard._other_ranks, *_statistics.run(own))
    merge = _Merge(*arguments)
    merge.statistics, merge.sums_dx = statistics, shard._sum_input_gradient
    merge.group, (merge.ranks_before, merge.ranks_after) = shard._group, shard._other_ranks
    return _merge.run(merge)
