"""epifuse::cross_entropy."""

import math
from typing import Any

import torch
from torch import Tensor

from .. import _execution, _native
from .._arguments import check_labels, check_number, checked_axis, without_axis
from ._eager import RUNTIME, is_compiling, new_dense, new_like
from ._gradients import Backward, matching_layout
from ._loss import (
    FORMULA_SCHEMA,
    FORMULA_TYPES,
    Formula,
    as_divisor,
    as_labels,
    loss_dtype,
    refuse_gradients,
    written_dtype,
)
from ._operators import (
    Operator,
    new_per_row,
    require_data,
    require_tensor,
    rounded,
    statistics_dtype,
)
from ._overwrite import Overwritten, has_alias, is_unread
from ._softmax import softmax

_INPUTS = ("logits", "target", "class_weights", "divisor")
_FIELDS = (*_INPUTS, "axis", "loss", "lse", "lse_remainder", *Formula._fields, "nan_if_empty")

Outputs = tuple[Tensor, Tensor | None, Tensor | None]


def _outputs(
    logits: Tensor, axis: int, keep_lse: bool, dtype: torch.dtype, reduction: str
) -> Outputs:
    loss = new_per_row(logits, axis, dtype) if reduction == "none" else new_dense(logits, (), dtype)
    if not keep_lse:
        return loss, None, None
    lse = new_per_row(logits, axis, statistics_dtype(logits.dtype))
    return loss, lse, new_like(lse, lse.dtype)


def _kernel(
    logits: Tensor,
    target: Tensor,
    class_weights: Tensor | None,
    divisor: Tensor | None,
    axis: int,
    overwrite_logits: bool,
    keep_lse: bool,
    dtype: torch.dtype,
    *formula: Any,
) -> Outputs:
    outputs = _outputs(logits, axis, keep_lse, dtype, reduction=formula[1])
    values = (logits, target, class_weights, divisor, axis, *outputs, *formula, divisor is None)
    _native.cross_entropy(_execution.current(), RUNTIME, _FIELDS, *values)
    return outputs


def _fake(logits: Tensor, *rest: Any) -> Outputs:
    _, _, _, axis, _, keep_lse, dtype, *formula = rest
    return _outputs(logits, axis, keep_lse, dtype, Formula(*formula).reduction)


_forward = Operator(
    "cross_entropy(Tensor logits, Tensor target, Tensor? class_weights, Tensor? divisor, int axis,"
    f" bool overwrite_logits, bool keep_lse, ScalarType dtype, {FORMULA_SCHEMA})"
    " -> (Tensor, Tensor, Tensor)",
    _kernel,
    _fake,
)

_backward = Backward(
    "cross_entropy",
    inputs=(*_INPUTS, "lse", "lse_remainder", "dloss", "dlse"),
    gradients=("dlogits",),
    settings={"axis": "int", **FORMULA_TYPES},
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
    ctx.save_for_backward(*inputs[:4], *output[1:])
    ctx.layout = matching_layout(inputs[0])
    ctx.overwrite_logits = inputs[5]
    ctx.settings = (inputs[4], *inputs[8:])
    if output[2] is not None:
        ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dloss: Tensor | None, dlse: Tensor | None, _: Any) -> tuple[Any, ...]:
    upstream = dlse if dloss is None else dloss
    if upstream is None:
        return (None,) * 14
    *tensors, lse, remainder = ctx.saved_tensors
    if lse is None:  # the forward call did not expect a backward one
        axis, *formula = ctx.settings
        settings = (axis, False, True, upstream.dtype, *formula)
        _, lse, remainder = _forward(tuple(tensors), settings)
    inputs: tuple[Any, ...] = (*tensors, lse, remainder, dloss, dlse)
    overwrites = ctx.layout and ctx.overwrite_logits and not has_alias(inputs[0])
    layout: Any = Overwritten(inputs[0]) if overwrites else ctx.layout
    return (*_backward(upstream, inputs, (layout,), ctx.settings), *(None,) * 13)


_forward.differentiate(_save, _differentiate)


_PLAIN = Formula(-100, "mean", 0.0, 0.0, None, 1.0)
_PLAIN_TYPES = tuple(map(type, _PLAIN))


def _check_composed(formula: Formula, divisor: Tensor | None) -> None:
    """What the extension and the C library would refuse."""
    for argument, value in formula._asdict().items():
        check_number("cross_entropy", argument, value)
    rules = {
        "reduction must be 'mean', 'sum' or 'none'": formula.reduction in ("mean", "sum", "none"),
        "label_smoothing must be in [0, 1]": 0 <= formula.label_smoothing <= 1,
        "softcap must be positive": formula.softcap is None or formula.softcap > 0,
        "temperature must be positive": formula.temperature > 0,
        "divisor needs the reduction 'mean'": divisor is None or formula.reduction == "mean",
        "z_loss must not be NaN": not math.isnan(formula.z_loss),
        "ignore_index needs labels, not probabilities": formula.ignore_index is None
        or formula.ignore_index < 0,
    }
    for rule, holds in rules.items():
        if not holds:
            raise ValueError(f"cross_entropy: {rule}")


def _of_probabilities(
    logits: Tensor,
    target: Tensor,
    class_weights: Tensor | None,
    divisor: Tensor | None,
    axis: int,
    formula: Formula,
    return_lse: bool,
) -> tuple[Tensor, Any]:
    """The loss and the lse for a target that is a distribution, composed around log_softmax."""
    if formula != _PLAIN or divisor is not None or tuple(map(type, formula)) != _PLAIN_TYPES:
        _check_composed(formula, divisor)
    check_labels("cross_entropy", target.shape, logits.shape)
    require_data("cross_entropy", "weight", class_weights)
    require_data("cross_entropy", "divisor", divisor)
    if not logits.is_floating_point():
        raise ValueError(f"cross_entropy: the logits must be floating, not {logits.dtype}")
    dtype = statistics_dtype(torch.promote_types(logits.dtype, target.dtype))
    classes = logits.shape[axis]
    if formula.softcap is not None:
        logits = formula.softcap * torch.tanh(logits.to(dtype) / formula.softcap)
    scale = 1 / formula.temperature
    wider = None if dtype is logits.dtype else dtype
    if return_lse or formula.z_loss:
        logprobs, lse = softmax(logits, axis, dtype=wider, scale=scale, log=True, return_lse=True)
    else:
        logprobs, lse = softmax(logits, axis, dtype=wider, scale=scale, log=True), None

    weights: Any = 1
    labelled = rounded(target, dtype)
    if class_weights is not None:
        if class_weights.shape != (classes,):
            raise ValueError(
                f"cross_entropy: weight must be [{classes}], not {list(class_weights.shape)}"
            )
        weights = class_weights.to(dtype).view(classes, *(1,) * (logits.dim() - 1 - axis))
        labelled = labelled * weights
    shares, smoothing = labelled, formula.label_smoothing
    if smoothing:
        shares = (1 - smoothing) * labelled + smoothing / max(classes, 1) * weights
    terms = shares * logprobs  # of minus the loss
    if formula.z_loss:
        terms = terms - formula.z_loss * labelled * lse.square().unsqueeze(axis)
    if formula.reduction != "mean":
        return -(terms.sum() if formula.reduction == "sum" else terms.sum(axis)), lse
    if divisor is None:
        return terms.sum() / -(terms.numel() // max(classes, 1)), lse
    return -terms.sum() / divisor, lse


_shortcut = _native.shortcut(
    "cross_entropy",
    "reduction",
    (*_INPUTS, "axis", *Formula._fields, "nan_if_empty"),
    result="loss",
)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    dim: int | None = None,
    z_loss: float = 0.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    divisor: Tensor | float | None = None,
    return_lse: bool = False,
    overwrite_logits: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """A drop-in for torch.nn.functional.cross_entropy.

    Args:
        dim: That of the classes. Default, as in PyTorch: 1, or 0 for a vector.
        z_loss: Adds this times the squared lse to each token's loss.
        softcap: Replaces the logits by softcap * tanh(input / softcap).
        temperature: Divides them after that.
        divisor: What "mean" divides the sum by, instead of the counted tokens' weights.
        return_lse: Return (loss, each token's lse). The lse is f32 (f64 for f64) and has a
            gradient. It is 0 for an ignored token.
        overwrite_logits: Let the backward pass write the gradient over `input`, to save its
            memory. It can then run only once. Ignored for a leaf or a view of one, wherever
            another node may have saved the logits, under checkpointing and other saved-tensor
            hooks, and by torch.compile, which plans memory itself.
        out_dtype: Default: that of the input, or f32 under autocast. The loss is computed in f32
            (f64 for f64).
    """
    if size_average is not None or reduce is not None:
        reduction = torch.nn._reduction.legacy_get_string(size_average, reduce)
    formula = (ignore_index, reduction, label_smoothing, z_loss, softcap, temperature)
    if not (is_compiling() or return_lse or out_dtype or reduction == "none"):
        axis = 1 if dim is None else dim
        direct = _shortcut(input, target, weight, divisor, axis, *formula, divisor is None)
        if direct is not None:
            return direct

    name = "cross_entropy"
    require_tensor(name, "input", input)
    require_tensor(name, "target", target)
    axis = checked_axis(name, int(input.dim() > 1) if dim is None else dim, input.shape)
    divisor = as_divisor(divisor, input)

    if target.is_floating_point():
        loss, lse = _of_probabilities(
            input, target, weight, divisor, axis, Formula(*formula), return_lse
        )
        dtype = out_dtype or loss_dtype(input, target, weight)
    else:
        if input.dim() == 1 and target.shape == (1,):
            target = target[0]
        check_labels(name, target.shape, without_axis(input.shape, axis))
        refuse_gradients(name, weight, divisor)
        tensors = (input, as_labels(target), weight, divisor)
        overwrite_logits = overwrite_logits and is_unread(input)
        dtype = out_dtype or loss_dtype(input)
        written = written_dtype(input, reduction, dtype)
        call, recorded = _forward.route(tensors)
        settings = (axis, overwrite_logits, return_lse or recorded, written, *formula)
        loss, lse, _ = call(*tensors, *settings)
    loss = rounded(loss, dtype)
    return (loss, lse) if return_lse else loss
