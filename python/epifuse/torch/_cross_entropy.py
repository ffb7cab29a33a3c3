"""cross_entropy for PyTorch."""

import math
from typing import Any

import torch
from torch import Tensor

from .._arguments import check_labels, check_number, checked_axis, without_axis
from .._ops.loss import CrossEntropy
from ._eager import is_compiling
from ._gradients import Differentiable
from ._loss import as_divisor, as_labels, loss_dtype, written_dtype
from ._operands import refuse_gradients, require_data, require_type, rounded, statistics_dtype
from ._overwrite import Overwritten, has_alias, is_unread
from ._results import Results
from ._schemas import getter
from ._softmax import softmax


def _differentiate(call: Any, upstream: Tensor) -> None:
    if call.dlogits and call.overwrite_logits and not has_alias(call.logits):
        call.dlogits = Overwritten(call.logits)
    _cross_entropy.fill(call, upstream)


_cross_entropy = Differentiable(CrossEntropy, differentiate=_differentiate)


_formula_of = getter(
    ("ignore_index", "reduction", "label_smoothing", "z_loss", "softcap", "temperature")
)
_PLAIN = (-100, "mean", 0.0, 0.0, None, 1.0)
_PLAIN_TYPES = tuple(map(type, _PLAIN))


def _check_composed(call: CrossEntropy) -> None:
    """What the extension and the C library would refuse."""
    for argument in "ignore_index", "label_smoothing", "z_loss", "softcap", "temperature":
        check_number("cross_entropy", argument, getattr(call, argument))
    rules = {
        "reduction must be 'mean', 'sum' or 'none'": call.reduction in ("mean", "sum", "none"),
        "label_smoothing must be in [0, 1]": 0 <= call.label_smoothing <= 1,
        "softcap must be positive": call.softcap is None or call.softcap > 0,
        "temperature must be positive": call.temperature > 0,
        "divisor needs the reduction 'mean'": call.divisor is None or call.reduction == "mean",
        "z_loss must not be NaN": not math.isnan(call.z_loss),
        "ignore_index needs labels, not probabilities": call.ignore_index is None
        or call.ignore_index < 0,
    }
    for rule, holds in rules.items():
        if not holds:
            raise ValueError(f"cross_entropy: {rule}")


def _of_probabilities(call: CrossEntropy) -> tuple[Tensor, Any]:
    """The loss and the lse for a target that is a distribution, composed around log_softmax."""
    formula = _formula_of(call)
    if formula != _PLAIN or call.divisor is not None or tuple(map(type, formula)) != _PLAIN_TYPES:
        _check_composed(call)
    logits, target, axis = call.logits, call.target, call.axis
    class_weights, divisor = call.class_weights, call.divisor
    check_labels("cross_entropy", target.shape, logits.shape)
    for argument in _cross_entropy.tensors:
        require_data("cross_entropy", argument, getattr(call, argument))
    if not logits.is_floating_point():
        raise ValueError(f"cross_entropy: the logits must be floating, not {logits.dtype}")
    dtype = statistics_dtype(torch.promote_types(logits.dtype, target.dtype))
    classes = logits.shape[axis]
    if call.softcap is not None:
        logits = call.softcap * torch.tanh(logits.to(dtype) / call.softcap)
    scale = 1 / call.temperature
    wider = None if dtype is logits.dtype else dtype
    if call.keep_lse or call.z_loss:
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
    shares, smoothing = labelled, call.label_smoothing
    if smoothing:
        shares = (1 - smoothing) * labelled + smoothing / max(classes, 1) * weights
    terms = shares * logprobs  # of minus the loss
    if call.z_loss:
        terms = terms - call.z_loss * labelled * lse.square().unsqueeze(axis)
    if call.reduction != "mean":
        return -(terms.sum() if call.reduction == "sum" else terms.sum(axis)), lse
    if divisor is None:
        return terms.sum() / -(terms.numel() // max(classes, 1)), lse
    return -terms.sum() / divisor, lse


def of_logits(call: CrossEntropy, dtype: torch.dtype) -> tuple[Tensor, Any]:
    """The loss, which may still have to be rounded to `dtype`, and the lse."""
    logits, target = call.logits, call.target
    if target.is_floating_point():
        return _of_probabilities(call)
    if logits.dim() == 1 and target.shape == (1,):
        target = target[0]
    check_labels(call.name, target.shape, without_axis(logits.shape, call.axis))
    refuse_gradients(call.name, weight=call.class_weights, divisor=call.divisor)
    call.target, call.dtype = as_labels(target), written_dtype(logits, call.reduction, dtype)
    loss, lse, _ = _cross_entropy.run(call)
    return loss, lse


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
) -> Results:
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
        direct = _cross_entropy.shortcut(
            (input, target, weight, divisor, *formula, divisor is None, axis)
        )
        if direct is not None:
            return direct

    name = "cross_entropy"
    require_type(name, "input", input)
    require_type(name, "target", target)
    axis = checked_axis(name, int(input.dim() > 1) if dim is None else dim, input.shape)
    divisor = as_divisor(divisor, input)
    call = CrossEntropy(input, target, weight, divisor, *formula, divisor is None, axis)
    call.keep_lse, call.overwrite_logits = return_lse, overwrite_logits and is_unread(input)
    dtype = out_dtype or loss_dtype(input, target, weight)
    loss, lse = of_logits(call, dtype)
    loss = rounded(loss, dtype)
    return (loss, lse) if return_lse else loss
