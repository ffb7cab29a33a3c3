"""Each operator on DTensors: which of its axes may be divided, in the terms of _division.py.

A rule takes the operator and its arguments, and returns its outputs. An input that is sharded along
any other axis, such as a softmax's own, is gathered first.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate

from ._division import CLASSES, HEADS, Division, Labels
from ._head_shards import VocabularyShard
from ._loss import Formula
from ._operators import Operator, statistics_dtype

Tensors = Sequence[Any]


def _numbered(rank: int, whole: int | None = None) -> Labels:
    return tuple(None if axis == whole else f"axis {rank - axis}" for axis in range(rank))


def _without(labels: Labels, axis: int) -> Labels:
    return (*labels[:axis], *labels[axis + 1 :])


def _divided(name: str, tensors: Tensors, labels: Sequence[Labels]) -> tuple[Division, list[Any]]:
    """The division and the local tensors."""
    inputs = list(zip(tensors, labels, strict=True))
    division = Division(name, inputs)
    return division, [division.local(*each) for each in inputs]


def _wholes(division: Division, results: Any, labels: Sequence[Labels | None]) -> Any:
    """An output whose labels are None is only for the operator's own backward pass."""
    if isinstance(results, Tensor):
        return division.whole(results, labels[0] or ())
    pairs = zip(results, labels, strict=True)
    return tuple(None if axes is None else division.whole(each, axes) for each, axes in pairs)


def _apply(
    operator: Operator,
    arguments: Sequence[Any],
    inputs: Sequence[Labels],
    outputs: Sequence[Labels | None],
) -> Any:
    division, tensors = _divided(operator.name, arguments[: len(inputs)], inputs)
    return _wholes(division, operator(tuple(tensors), arguments[len(inputs) :]), outputs)


# ---- Products


def _product(x: Tensor, weight: Tensor, n: str | None, k: str | None) -> tuple[Labels, ...]:
    """The labels of x, of the weight and of their product."""
    batch = _numbered(max(x.dim(), weight.dim()) - 2)
    return (*batch, "m", k), (*batch, n, k), (*batch, "m", n)


def _linear(operator: Operator, *arguments: Any) -> Any:
    scale, activation, d0_combine, d1_combine, final, dtype = arguments[5:11]
    x, weight, z = _product(arguments[0], arguments[1], "n", "k")
    division = Division("linear", list(zip(arguments[:5], (x, weight, z, z, z), strict=True)))
    factors = (division.local(arguments[0], x), division.local(arguments[1], weight))
    only_adds = not (activation or final) and d0_combine == d1_combine == "add"
    if only_adds or not division.dimensions("k"):
        terms = [division.once(division.local(each, z), "k") for each in arguments[2:5]]
        return _wholes(division, operator((*factors, *terms), arguments[5:]), (z, None))

    # The epilogue needs the whole sum. That is made in f32, and is the bias of an empty product.
    bias, wide = division.once(division.local(arguments[2], z), "k"), statistics_dtype(dtype)
    part, _ = operator((*factors, bias, None, None), (scale, None, "add", "add", None, wide, False))
    total = division.whole(part, z)
    placements = [Replicate() if each.is_partial() else each for each in total.placements]
    total = total.redistribute(placements=placements)
    division, (total, d0, d1) = _divided("linear", (total, *arguments[3:5]), (z, z, z))
    no_x, no_weight = total.new_empty((*total.shape[:-1], 0)), total.new_empty((total.shape[-1], 0))
    return _wholes(division, operator((no_x, no_weight, total, d0, d1), arguments[5:]), (z, None))


def _linear_softmax(operator: Operator, *arguments: Any) -> Any:
    x, weight, z = _product(arguments[0], arguments[1], None, None)
    statistics = (z[:-1], z[:-1])
    outputs = (z, *statistics) if operator.name == "linear_softmax" else statistics
    return _apply(operator, arguments, (x, weight, z), outputs)


def _linear_exp(operator: Operator, *arguments: Any) -> Any:
    x, weight, z = _product(arguments[0], arguments[1], "n", None)
    lse = _without(z, len(z) - 2) if arguments[6] else z[:-1]
    return _apply(operator, arguments, (x, weight, z, lse, lse), (z,))


def _linear_gated(operator: Operator, *arguments: Any) -> Any:
    rows, weight, bias = _numbered(arguments[0].dim() - 1), ("n", None), ("n",)
    inputs = ((*rows, None), weight, weight, bias, bias)
    return _apply(operator, arguments, inputs, ((*rows, "n"), None, None))


def _gated_mlp(operator: Operator, *arguments: Any) -> Any:
    x, weight, bias = (*_numbered(arguments[0].dim() - 1), None), ("n", None), ("n",)
    labels = (x, weight, weight, (None, "n"), bias, bias, ())
    division, tensors = _divided(operator.name, arguments[:7], labels)
    tensors[6] = division.once(tensors[6], "n")
    return _wholes(division, operator(tuple(tensors), arguments[7:]), (x, None, None))


# ---- Rows and elements


def _softmax(operator: Operator, *arguments: Any) -> Any:
    x = _numbered(arguments[0].dim(), arguments[5])
    row = _without(x, arguments[5])
    return _apply(operator, arguments, (x, x, x, row, row), (x, row, row))


def _logsumexp(operator: Operator, *arguments: Any) -> Any:
    x = _numbered(arguments[0].dim(), arguments[3])
    row = _without(x, arguments[3])
    return _apply(operator, arguments, (x, x, x), (row, row))


def _gated(operator: Operator, *arguments: Any) -> Any:
    y = _numbered(max(arguments[0].dim(), arguments[1].dim()))
    return _apply(operator, arguments, (y, y), (y,))


def _glu(operator: Operator, *arguments: Any) -> Any:
    x = _numbered(arguments[0].dim(), arguments[1])
    return _apply(operator, arguments, (x,), (x,))


# ---- Attention


def _dropout_state(division: Division, state: Tensor) -> Tensor:
    """Replicas must drop the same probabilities whatever each drew, and shards other ones."""
    mesh, shard = division.mesh, 0
    state = DTensor.from_local(state, mesh, [Partial("max")] * mesh.ndim).full_tensor()
    for dimension, label in enumerate(division.chosen):
        if label is not None:
            shard = shard * mesh.size(dimension) + mesh.get_local_rank(dimension)
    return state ^ (shard << 32)


def _attention(operator: Operator, *arguments: Any) -> Any:
    is_packed, settings = arguments[6] is not None, arguments[10:]
    is_causal = settings[2] is not None or settings[7]
    batch, queries = None if is_packed else "batch", None if is_packed or is_causal else "queries"
    row, k = (batch, HEADS, queries), (batch, HEADS, None, None)
    q = (*row, None)
    labels = (q, k, k, q, q, (HEADS,), (), (), (batch,), ())
    division, tensors = _divided("attention", arguments[:10], labels)
    if tensors[9] is not None:
        tensors[9] = _dropout_state(division, tensors[9])
    return _wholes(division, operator(tuple(tensors), settings), (q, row, row))


def _merge_attention(operator: Operator, *arguments: Any) -> Any:
    row = _numbered(arguments[0].dim() - 2)
    return _apply(operator, arguments, ((*row, None), row, row), ((*row, None), row, row))


# ---- Losses


def _loss(
    division: Division,
    tokens: Labels,
    formula: Formula,
    tensors: Tensors,
    run: Callable[[Tensor | None], Sequence[Any]],
) -> list[Any]:
    """The loss and the results per token of run(divisor). `tensors` are the local labels, class
    weights and divisor. A mean divides by the weights of all the ranks' tokens."""
    target, class_weights, divisor = tensors
    counts = formula.reduction == "mean" and divisor is None
    if counts:
        counted = (
            torch.ones_like(target)
            if formula.ignore_index is None
            else target != formula.ignore_index
        )
        if class_weights is not None and class_weights.numel():
            weights = class_weights[target.clamp(0, len(class_weights) - 1)]
            counted = weights.to(statistics_dtype(weights.dtype)).where(counted.bool(), 0)
        divisor = division.whole(counted.sum(), (), CLASSES).full_tensor()
    loss, *others = run(divisor)
    if counts:
        loss = loss + torch.zeros_like(loss).masked_fill(divisor == 0, math.nan)
    if formula.reduction == "none":
        loss = division.whole(loss, tokens, CLASSES)
    else:  # summed before it is rounded, and ready for item()
        loss = division.replicated(division.whole(loss, (), CLASSES).full_tensor())
    return [loss, *(division.whole(each, tokens, CLASSES) for each in others)]


def _cross_entropy(operator: Operator, *arguments: Any) -> Any:
    axis, _, keep_lse, _, *formula = arguments[4:]
    x = _numbered(arguments[0].dim(), axis)
    tokens = _without(x, axis)
    division, (logits, *rest) = _divided(operator.name, arguments[:4], (x, tokens, (), ()))
    settings = (axis, False, keep_lse, statistics_dtype(logits.dtype), *formula)

    def run(divisor: Tensor | None) -> Any:
        return operator((logits, *rest[:2], divisor), settings)

    return _loss(division, tokens, Formula(*formula), rest, run)


def head(name: str, tensors: Tensors, formula: Formula, run: Callable[..., Any]) -> list[Any]:
    """What run(local tensors, shard) gives, for x [..., K], which only run flattens."""
    tokens = _numbered(tensors[0].dim() - 1)
    labels = ((*tokens, None), (CLASSES, None), (CLASSES,), tokens, (), ())
    division, local = _divided(name, tensors, labels)
    shard, dimensions = None, division.dimensions(CLASSES)
    if dimensions:  # the division has made the input's gradient a partial sum
        group = division.mesh.get_group(dimensions[0])
        shard = VocabularyShard(tensors[1].shape[0], group, sum_input_gradient=False)
    return _loss(
        division, tokens, formula, local[3:], lambda divisor: run((*local[:5], divisor), shard)
    )


RULES: dict[str, Callable[..., Any]] = {
    "linear": _linear,
    "linear_softmax": _linear_softmax,
    "linear_logsumexp": _linear_softmax,
    "linear_exp": _linear_exp,
    "linear_gated": _linear_gated,
    "gated_mlp": _gated_mlp,
    "softmax": _softmax,
    "logsumexp": _logsumexp,
    "gated": _gated,
    "glu": _glu,
    "attention": _attention,
    "merge_attention": _merge_attention,
    "cross_entropy": _cross_entropy,
}
