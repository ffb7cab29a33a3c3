"""Operators on DTensors.

Most need only the axes of their description, in the terms of _division.py: an input that is sharded
along any other axis, such as a softmax's own, is gathered first. The rest have a rule here.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate

from .._ops.description import Labels
from .._ops.linear import Linear
from .._ops.loss import CLASSES
from ._division import Division
from ._head_shards import VocabularyShard
from ._operands import is_dtensor, statistics_dtype
from ._operators import Operator

Axes = dict[str, Labels]


def _divide(name: str, call: Any, tensors: Sequence[str], axes: Axes) -> Division:
    """Replaces these tensors of the call by this rank's parts."""
    inputs = [(getattr(call, each), axes.get(each, ())) for each in tensors]
    division = Division(name, inputs)
    for each, (tensor, labels) in zip(tensors, inputs, strict=True):
        setattr(call, each, division.local(tensor, labels))
    return division


def _run(operator: Operator[Any], call: Any, division: Division, axes: Axes) -> tuple[Any, ...]:
    results = zip(operator.results, operator.run(call), strict=True)
    return tuple(
        division.whole(each, axes[name]) if name in axes else None for name, each in results
    )


def _linear(operator: Operator[Any], call: Any, axes: Axes) -> tuple[Any, ...]:
    division = Division("linear", [(getattr(call, each), axes[each]) for each in operator.tensors])
    z = axes["y"]
    call.x, call.weight = (
        division.local(call.x, axes["x"]),
        division.local(call.weight, axes["weight"]),
    )
    call.bias = division.once(division.local(call.bias, z), "k")
    only_adds = call.d0_combine == call.d1_combine == "add"
    if (only_adds and not (call.activation or call.final_activation)) or not division.dimensions(
        "k"
    ):
        call.d0, call.d1 = (division.once(division.local(d, z), "k") for d in (call.d0, call.d1))
        return _run(operator, call, division, axes)

    # The epilogue needs the whole sum. That is made in f32, and is the bias of an empty GEMM.
    part = Linear(call.x, call.weight, call.bias, call.scale, dtype=statistics_dtype(call.dtype))
    total, _ = _run(operator, part, division, axes)
    placements = [Replicate() if each.is_partial() else each for each in total.placements]
    call.bias = total.redistribute(placements=placements)
    division = _divide("linear", call, ("bias", "d0", "d1"), axes)
    *rows, columns = call.bias.shape
    call.x, call.weight = call.bias.new_empty((*rows, 0)), call.bias.new_empty((columns, 0))
    return _run(operator, call, division, axes)


def _dropout_state(division: Division, state: Tensor) -> Tensor:
    """Replicas must drop the same probabilities whatever each drew, and shards other ones."""
    mesh, shard = division.mesh, 0
    state = DTensor.from_local(state, mesh, [Partial("max")] * mesh.ndim).full_tensor()
    for dimension, label in enumerate(division.chosen):
        if label is not None:
            shard = shard * mesh.size(dimension) + mesh.get_local_rank(dimension)
    return state ^ (shard << 32)


def _loss(
    call: Any, division: Division, axes: Axes, run: Callable[[], Sequence[Any]]
) -> tuple[Any, ...]:
    """The loss and the results per token. Means divide by the weights of all the ranks' tokens."""
    target, class_weights, tokens = call.target, call.class_weights, axes["target"]
    counts = call.reduction == "mean" and call.divisor is None
    if counts:
        counted = (
            torch.ones_like(target) if call.ignore_index is None else target != call.ignore_index
        )
        if class_weights is not None and class_weights.numel():
            weights = class_weights[target.clamp(0, len(class_weights) - 1)]
            counted = weights.to(statistics_dtype(weights.dtype)).where(counted.bool(), 0)
        call.divisor = division.whole(counted.sum(), (), CLASSES).full_tensor()
        call.nan_if_empty = False
    divisor = call.divisor
    loss, *others = run()
    if counts:
        loss = loss + torch.zeros_like(loss).masked_fill(divisor == 0, math.nan)
    if call.reduction == "none":
        loss = division.whole(loss, tokens, CLASSES)
    else:  # summed before it is rounded, and ready for item()
        loss = division.replicated(division.whole(loss, (), CLASSES).full_tensor())
    return loss, *(division.whole(each, tokens, CLASSES) for each in others)


def head(name: str, operator: Operator[Any], call: Any, run: Callable[..., Any]) -> tuple[Any, ...]:
    """Divides the call, for x [..., K], and gives the whole of run(this rank's shard)."""
    axes, classes = call.axes(), call.weight.shape[0]
    division = _divide(name, call, operator.tensors, axes)
    call.dtype = statistics_dtype(call.x.dtype)
    shard, dimensions = None, division.dimensions(CLASSES)
    if dimensions:  # the division has made the input's gradient a partial sum
        group = division.mesh.get_group(dimensions[0])
        shard = VocabularyShard(classes, group, sum_input_gradient=False)
    return _loss(call, division, axes, lambda: run(shard))


def run_sharded(operator: Operator[Any], call: Any) -> tuple[Any, ...]:
    name = operator.name
    if not is_dtensor(operator.tensors_of(call)[0]):  # it may differ among the ranks, as under FSDP
        raise TypeError(f"{name}: beside a DTensor, the first operand must be one too")
    axes = call.axes()
    if name == "linear":
        return _linear(operator, call, axes)
    division = _divide(name, call, operator.tensors, axes)
    if name == "cross_entropy":
        call.overwrite_logits, call.dtype = False, statistics_dtype(call.logits.dtype)
        return _loss(call, division, axes, lambda: operator.run(call))
    if name == "gated_mlp":
        call.down_bias = division.once(call.down_bias, "n")
    if getattr(call, "dropout_state", None) is not None:
        call.dropout_state = _dropout_state(division, call.dropout_state)
    return _run(operator, call, division, axes)
