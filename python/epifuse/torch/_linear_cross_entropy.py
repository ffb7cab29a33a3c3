"""epifuse::linear_cross_entropy, which also gives log-probabilities."""

import math
from typing import Any

import torch
from torch import Tensor
from torch._library.fake_impl import allocate_size

from .. import _execution, _native
from .._arguments import check_labels, layer_shape
from ._cross_entropy import cross_entropy
from ._gradients import Backward, matching_layout, row_major_layout
from ._linear import linear
from ._loss import (
    FORMULA_SCHEMA,
    FORMULA_TYPES,
    Formula,
    as_divisor,
    as_labels,
    loss_dtype,
    mark_empty_mean,
    refuse_gradients,
)
from ._operators import (
    Operator,
    check_inner_extents,
    needs_gradient,
    product_operands,
    require_tensor,
    runtime,
    statistics_dtype,
)

_NAME = "linear_cross_entropy"
_INPUTS = ("x", "weight", "bias", "target", "class_weights", "divisor")
_OUTPUTS = ("loss", "lse", "lse_remainder", "entropy", "prediction")


def _outputs(x: Tensor, reduction: str, entropy: bool, prediction: bool) -> tuple[Any, ...]:
    lse = x.new_empty(x.shape[0], dtype=statistics_dtype(x.dtype))
    return (
        torch.empty_like(lse) if reduction == "none" else lse.new_empty(()),
        lse,
        torch.empty_like(lse),
        torch.empty_like(lse) if entropy else None,
        torch.empty_like(lse, dtype=torch.int64) if prediction else None,
    )


def _kernel(*inputs: Any) -> tuple[Tensor | None, ...]:
    tensors, formula = inputs[:6], Formula(*inputs[6:12])
    max_workspace, entropy, prediction, save = inputs[12:]
    outputs = _outputs(inputs[0], formula.reduction, entropy, prediction)
    saved = _native.linear_cross_entropy(
        _execution.with_workspace_limit(_NAME, max_workspace),
        runtime(inputs[0]),
        **dict(zip(_INPUTS + _OUTPUTS, tensors + outputs, strict=True)),
        **formula._asdict(),
        save=save,
        saved=save or None,
    )
    target, class_weights, divisor = tensors[3:]
    mark_empty_mean(outputs[0], target, class_weights, divisor, formula)
    if save and saved is None:
        saved = inputs[0].new_empty(0, dtype=torch.uint8)
    return (*outputs, saved)


def _unknown_size() -> Any:
    """Only the plan that is chosen at run time knows how much it saves.

    new_dynamic_size would break the graph by default, lest code branch on the size. None can here.
    """
    shapes = torch.library.get_ctx()._shape_env
    return 0 if shapes is None else allocate_size(shapes)


def _fake(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    check_inner_extents(_NAME, x, weight)
    entropy, prediction, save = rest[-3:]
    saved = x.new_empty(0 if x.is_meta else _unknown_size(), dtype=torch.uint8) if save else None
    return (*_outputs(x, Formula(*rest[4:10]).reduction, entropy, prediction), saved)


_forward = Operator(
    f"{_NAME}(Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weights,"
    f" Tensor? divisor, {FORMULA_SCHEMA}, int? max_workspace, bool entropy, bool prediction,"
    " bool save) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _kernel,
    _fake,
)


def _run_backward(
    _: object, lent: Any, /, max_workspace: int | None, saved: Tensor | None, **fields: Any
) -> None:
    options = _execution.with_workspace_limit(_NAME, max_workspace)
    saved = saved if saved is not None and saved.numel() else None
    _native.linear_cross_entropy_backward(options, lent, saved=saved, **fields)


_backward = Backward(
    _NAME,
    inputs=(*_INPUTS, "lse", "lse_remainder", "entropy", "saved", "dloss", "dlse", "dentropy"),
    gradients=("dx", "dweight", "dbias"),
    settings={**FORMULA_TYPES, "max_workspace": "int?"},
    adapter=_run_backward,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    x, weight, bias = inputs[:3]
    _, lse, remainder, entropy, _, saved = output
    ctx.save_for_backward(*inputs[:6], lse, remainder, entropy, saved)
    ctx.layouts = (row_major_layout(x), matching_layout(weight), row_major_layout(bias))
    ctx.settings = inputs[6:13]
    ctx.mark_non_differentiable(remainder)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
    dloss, dlse, _, dentropy = upstream[:4]
    if dloss is None and dlse is None and dentropy is None:
        return (None,) * 16
    inputs: tuple[Any, ...] = (*ctx.saved_tensors, dloss, dlse, dentropy)
    return (*_backward(inputs[0], inputs, ctx.layouts, ctx.settings), *(None,) * 13)


_forward.differentiate(_save, _differentiate)


def _fused(
    name: str,
    tensors: tuple[Any, ...],
    formula: Formula,
    max_workspace: int | None,
    entropy: bool,
    prediction: bool,
) -> list[Any]:
    """The loss, lse, entropy and prediction for x [..., K]. `tensors` are those of _INPUTS."""
    x, weight, bias, target, class_weights, divisor = tensors
    *tokens, _ = layer_shape(name, x.shape, weight.shape)
    check_labels(name, target.shape, tuple(tokens))
    refuse_gradients(name, class_weights, divisor)
    if len(tokens) != 1:
        x, target = x.reshape(target.numel(), x.shape[-1]), target.flatten()
    tensors = (x, weight, bias, as_labels(target), class_weights, divisor)
    recorded = needs_gradient(tensors)
    settings = (*formula, max_workspace, entropy, prediction, recorded)
    outputs = _forward(tensors, settings, recorded)
    results = [*outputs[:2], *outputs[3:5]]
    if len(tokens) == 1:
        return results
    return [each if each is None or not each.dim() else each.view(tokens) for each in results]


def _logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """[..., C, d...] from x [..., K] and weight [C, d..., K], never rounded to 16 bits."""
    if weight.dim() < 2 or not x.dim() or (weight.dim() > 2 and x.dim() != 2):
        raise ValueError(
            f"{_NAME}: input and linear_weight must be [..., K] and [C, K], or [M, K] and"
            f" [C, d..., K], not {list(x.shape)} and {list(weight.shape)}"
        )
    *classes, _ = weight.shape
    if bias is not None and list(bias.shape) != classes:
        raise ValueError(f"{_NAME}: linear_bias must be {classes}, not {list(bias.shape)}")
    weight = weight.reshape(math.prod(classes), weight.shape[-1])
    bias = None if bias is None else bias.flatten()
    logits = linear(x, weight, bias, out_dtype=statistics_dtype(x.dtype))
    return logits.view(*x.shape[:-1], *classes)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: object = None,
    z_loss: float = 0.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    divisor: Tensor | float | None = None,
    return_lse: bool = False,
    return_prediction: bool = False,
    max_workspace: int | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """A drop-in for torch.nn.functional.linear_cross_entropy that does not store the logits.

    Only probability targets and weights of a rank above 2 do store them. The keywords that are not
    PyTorch's and not listed here are those of `cross_entropy`.

    Args:
        input: [..., K], with labels [...].
        options: PyTorch's advice on chunks, which is ignored; see `max_workspace`.
        return_prediction: Also return each token's likeliest class, after the lse if that is
            returned too. It is -1 for an ignored token.
        max_workspace: At most this many bytes for scratch memory and for what is kept for the
            backward pass. Gradients stay exact, but may cost a fourth product.
    """
    x, linear_weight = product_operands(_NAME, input, linear_weight)
    require_tensor(_NAME, "target", target)
    if ignore_index is not None and target.is_floating_point():
        raise ValueError(f"{_NAME}: ignore_index needs labels, not probabilities")
    ignored = -100 if ignore_index is None else ignore_index
    formula = Formula(ignored, reduction, label_smoothing, z_loss, softcap, temperature)

    if linear_weight.dim() == 2 and not target.is_floating_point():
        if x.dim() == 1 and target.shape == (1,):
            target = target[0]
        tensors = (x, linear_weight, linear_bias, target, weight, as_divisor(divisor, x))
        loss, lse, _, prediction = _fused(
            _NAME, tensors, formula, max_workspace, False, return_prediction
        )
    else:
        logits, axis = _logits(x, linear_weight, linear_bias), x.dim() - 1
        keywords: dict[str, Any] = {"axis": axis, "divisor": divisor, **formula._asdict()}
        loss, lse = cross_entropy(logits, target, weight, return_lse=True, **keywords)
        prediction = logits.argmax(axis) if return_prediction else None
        if prediction is not None and not target.is_floating_point():
            prediction = prediction.masked_fill(target == ignored, -1)
    loss = loss.to(out_dtype or loss_dtype(x, target))
    results = (loss, *(lse,) * return_lse, *(prediction,) * return_prediction)
    return results if len(results) > 1 else loss


def linear_logprobs(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    return_entropy: bool = False,
    ignore_index: int | None = -100,
    max_workspace: int | None = None,
) -> Any:
    """Returns the log-probability of each token's label, without storing the logits.

    Args:
        x: [..., K].
        weight: [V, K].
        target: Labels [...]. The result has this shape, in f32 (f64 for f64).
        bias: [V].
        temperature: Divides the logits, after the softcap.
        softcap: Replaces the logits z by softcap * tanh(z / softcap).
        return_entropy: Return (log-probabilities, entropies). Both have gradients.
        ignore_index: Tokens with this label are skipped, and get 0 for both.
        max_workspace: As in `linear_cross_entropy`.
    """
    name = "linear_logprobs"
    x, weight = product_operands(name, x, weight)
    require_tensor(name, "target", target)
    formula = Formula(ignore_index, "none", 0.0, 0.0, softcap, temperature)
    tensors = (x, weight, bias, target, None, None)
    loss, _, entropy, _ = _fused(name, tensors, formula, max_workspace, return_entropy, False)
    return (-loss, entropy) if return_entropy else -loss
