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
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from .. import _execution, _native
from .._arguments import check_number
from ._agreement import gather_over, node_that_sums, once_agreed, sum_over
from ._attention import merge_attention
from ._eager import RUNTIME
from ._gradients import matching_layout, row_major_layout
from ._head import INPUTS, NAME, head_backward, new_outputs
from ._loss import FORMULA_SCHEMA, Formula
from ._operators import Operator, check_inner_extents, is_dtensor, statistics_dtype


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
        group: "distributed.ProcessGroup | None" = None,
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


# Both operators start with the arguments of the whole head's, up to `score_sum`.
_TENSORS = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weights, Tensor? divisor"
)
_SETTINGS = (
    f"{FORMULA_SCHEMA}, int? max_workspace, bool entropy, bool prediction, bool score_sum,"
    " int class_offset, int class_count"
)


class _Settings(NamedTuple):
    formula: Formula
    max_workspace: int | None
    entropy: bool
    prediction: bool
    score_sum: bool
    class_offset: int
    class_count: int
    group: str = ""
    ranks_before: int = 0
    ranks_after: int = 0
    sums_dx: bool = False

    @classmethod
    def of(cls, values: Sequence[Any]) -> "_Settings":
        count = len(Formula._fields)
        return cls(Formula(*values[:count]), *values[count:])

    def row_names(self) -> list[str]:
        """The C outputs that a shard must share, which are the rows of its statistics."""
        return [
            *("lse", "lse_remainder", "target_score"),
            *("score_sum",) * (self.score_sum or self.formula.label_smoothing > 0),
            *("entropy",) * self.entropy,
            *("top_score", "prediction") * self.prediction,
        ]


def _new_statistics(x: Tensor, names: list[str]) -> Tensor:
    """Integers, so that the predictions and the bits of all the rest can travel together."""
    dtype = torch.int64 if x.dtype is torch.float64 else torch.int32
    return x.new_empty((len(names), x.shape[0]), dtype=dtype)


def _rows(statistics: Tensor, names: list[str]) -> dict[str, Tensor]:
    """Views [..., M] of [..., rows, M], each in its true dtype."""
    reals = statistics.view(torch.float64 if statistics.dtype is torch.int64 else torch.float32)
    rows = dict(zip(names, reals.unbind(-2), strict=True))
    if "prediction" in rows:
        rows["prediction"] = rows["prediction"].view(statistics.dtype)
    return rows


def _statistics_kernel(*inputs: Any) -> Tensor:
    settings = _Settings.of(inputs[6:])
    names = settings.row_names()
    statistics = _new_statistics(inputs[0], names)
    _native.linear_cross_entropy(
        _execution.with_workspace_limit(NAME, settings.max_workspace),
        RUNTIME,
        **dict(zip(INPUTS, inputs, strict=False)),
        **_rows(statistics, names),
        **settings.formula._asdict(),
        class_offset=settings.class_offset,
        class_count=settings.class_count,
    )
    return statistics


def _statistics_fake(*inputs: Any) -> Tensor:
    check_inner_extents(NAME, *inputs[:2])
    return _new_statistics(inputs[0], _Settings.of(inputs[6:]).row_names())


_statistics = Operator(
    f"shard_statistics({_TENSORS}, {_SETTINGS}) -> Tensor", _statistics_kernel, _statistics_fake
)


def _merged_loss(
    target: Tensor,
    class_weights: Tensor | None,
    divisor: Tensor | None,
    ignored: Tensor,
    rows: dict[str, Tensor],
    normalizer: tuple[Tensor, Tensor],
    settings: _Settings,
) -> Tensor:
    """The formula of the C library, with its rules for labels and scores that are out of range."""
    formula, classes, (lse, remainder) = settings.formula, settings.class_count, normalizer
    has_class = ~ignored & (target >= 0) & (target < classes)
    weights = has_class.to(lse.dtype)
    weight_sum: Tensor | int = classes
    if class_weights is not None and classes:
        class_weights = class_weights.to(lse.dtype)
        weights = class_weights[target * has_class].where(has_class, 0)
        weight_sum = class_weights.sum() if formula.label_smoothing else 0

    # The target's score is NaN for a label that is out of range.
    lse = lse.masked_fill(lse.isposinf(), math.nan)
    loss = weights * ((lse - rows["target_score"].sum(0)) + remainder)
    if formula.label_smoothing:
        uniform = (weight_sum * lse - rows["score_sum"].sum(0)) / classes
        loss = (1 - formula.label_smoothing) * loss + formula.label_smoothing * uniform
    if formula.z_loss:
        loss += formula.z_loss * weights * lse * lse
    loss.masked_fill_(ignored, 0)

    if formula.reduction != "mean":
        return loss.sum() if formula.reduction == "sum" else loss
    loss, total = loss.sum(), weights.sum() if divisor is None else divisor.to(lse.dtype)
    return (loss / total).where(total != 0, math.nan if divisor is None else loss * 0)


def _merge_kernel(*inputs: Any) -> tuple[Tensor | None, ...]:
    """`statistics` is [ranks, rows, M]. The head's tensors are here for the backward pass."""
    target, class_weights, divisor, statistics = inputs[3:7]
    settings = _Settings.of(inputs[7:])
    rows = _rows(statistics, settings.row_names())
    lses, remainders = rows["lse"], rows["lse_remainder"]
    if settings.formula.ignore_index is None:
        ignored = torch.zeros_like(target, dtype=torch.bool)
    else:
        ignored = target == settings.formula.ignore_index

    # Shards merge as the parts of an attention do, with their entropies for values.
    values = rows.get("entropy", lses)[..., None]
    mean, lse, remainder = merge_attention(
        values, lses, lse_remainders=remainders, return_remainder=True
    )
    entropy = prediction = None
    if settings.entropy:
        shares = ((lses - lse) + (remainders - remainder)).exp().masked_fill_(lses.isneginf(), 0)
        entropy = (mean[:, 0] + torch.special.entr(shares).sum(0)).masked_fill_(ignored, 0)
    if settings.prediction:
        best = rows["top_score"].argmax(0, keepdim=True)
        prediction = rows["prediction"].gather(0, best)[0].long()
    loss = _merged_loss(target, class_weights, divisor, ignored, rows, (lse, remainder), settings)
    lse.masked_fill_(ignored, 0)
    score_sum = rows["score_sum"].sum(0) if settings.score_sum else None
    return loss, lse, remainder, entropy, prediction, score_sum


def _merge_fake(*inputs: Any) -> tuple[Tensor | None, ...]:
    settings = _Settings.of(inputs[7:])
    wanted = (settings.entropy, settings.prediction, settings.score_sum, True)
    dtype = statistics_dtype(inputs[0].dtype)
    return new_outputs(inputs[0], settings.formula.reduction, *wanted, dtype)


_merge = Operator(
    f"merge_shards({_TENSORS}, Tensor statistics, {_SETTINGS}, str group, int ranks_before,"
    " int ranks_after, bool sums_dx) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _merge_kernel,
    _merge_fake,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    x, weight, bias = inputs[:3]
    ctx.save_for_backward(*inputs[:6], *output[1:4])
    settings = _Settings.of(inputs[7:])
    ctx.place = (settings.group, (settings.ranks_before, settings.ranks_after))
    ctx.sums_dx = settings.sums_dx
    dx = row_major_layout(x)
    if dx and ctx.sums_dx:  # its terms are summed before they are rounded
        dx = dx._replace(dtype=statistics_dtype(x.dtype))
    ctx.layouts = (dx, matching_layout(weight), row_major_layout(bias))
    ctx.settings = (
        *settings.formula,
        settings.max_workspace,
        settings.class_offset,
        settings.class_count,
        False,
    )
    ctx.mark_non_differentiable(*(each for each in (output[2], output[5]) if each is not None))
    ctx.set_materialize_grads(False)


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


def _differentiate(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
    dloss, dlse, _, dentropy = upstream[:4]
    if dloss is None and dlse is None and dentropy is None:
        return (None,) * len(ctx.needs_input_grad)
    *tensors, lse, remainder, entropy = ctx.saved_tensors
    wanted = f"dx {ctx.layouts[0] is not None}"
    upstream = (dloss, dlse, dentropy)
    remainder = once_agreed(remainder, ctx.place, (), upstream, (wanted, []), _UNEQUAL_BACKWARD)
    inputs: tuple[Any, ...] = (*tensors, lse, remainder, entropy, None, *upstream)
    dx, dweight, dbias = head_backward(inputs[0], inputs, ctx.layouts, ctx.settings)
    if dx is not None and ctx.sums_dx:
        dx = sum_over(ctx.place[0], dx)
    return (dx, dweight, dbias, *(None,) * (len(ctx.needs_input_grad) - 3))


_merge.differentiate(_save, _differentiate)


def _agreed_labels(tensors: tuple[Any, ...], settings: _Settings, shard: VocabularyShard) -> Any:
    x, _, _, target, class_weights, divisor = tensors
    formula = settings.formula
    wanted = f"{settings.entropy} {settings.prediction} {settings.score_sum}"
    ignored = math.inf if formula.ignore_index is None else formula.ignore_index
    numbers = [
        ignored,
        formula.label_smoothing,
        formula.z_loss,
        formula.softcap or 0,
        formula.temperature,
    ]
    options = (f"{shard._description} {formula.reduction} {wanted}", numbers)
    place, equal = (shard._group, shard._other_ranks), (target, class_weights, divisor)
    return once_agreed(target, place, equal, (x,), options, _UNEQUAL_FORWARD)


def sharded_head(
    name: str,
    tensors: tuple[Any, ...],
    settings: tuple[object, ...],
    shard: VocabularyShard,
) -> Any:
    """What the whole head's operator gives, but for the saved buffer."""
    if not isinstance(shard, VocabularyShard):
        raise TypeError(f"{name}: shard must be a VocabularyShard, not {type(shard)}")
    if any(map(is_dtensor, tensors)):
        raise ValueError(f"{name}: DTensors take no shard, since their placements say it all")
    if tensors[1].shape[0] != shard.stop - shard.start:
        raise ValueError(
            f"{name}: the weight has {tensors[1].shape[0]} classes, but this rank's shard has"
            f" {shard.stop - shard.start} of the {shard.classes}"
        )
    looks_back = shard._sum_input_gradient and not torch.compiler.is_compiling()
    if looks_back and (node := node_that_sums(tensors[0], shard._group)):
        raise ValueError(
            f"{name}: the input's gradient would be summed over the ranks twice, here and by"
            f" {node}; make the VocabularyShard with sum_input_gradient=False"
        )
    settings = (*settings, shard.start, shard.classes)
    detached = [None if tensor is None else tensor.detach() for tensor in tensors]
    detached[3] = _agreed_labels(tensors, _Settings.of(settings), shard)
    own = _statistics(tuple(detached), settings)
    statistics = gather_over(shard._group, shard._other_ranks, own)
    place = (shard._group, *shard._other_ranks, shard._sum_input_gradient)
    return _merge((*tensors, statistics), (*settings, *place))
