"""epifuse::linear_cross_entropy, for a weight that has all the classes."""

from typing import Any

import torch
from torch import Tensor
from torch._library.fake_impl import allocate_size

from .. import _execution, _native
from ._gradients import Backward, matching_layout, row_major_layout
from ._loss import FORMULA_SCHEMA, FORMULA_TYPES, Formula, mark_empty_mean
from ._operators import Operator, check_inner_extents, runtime, statistics_dtype

NAME = "linear_cross_entropy"
INPUTS = ("x", "weight", "bias", "target", "class_weights", "divisor")
_OUTPUTS = ("loss", "lse", "lse_remainder", "entropy", "prediction")


def new_outputs(x: Tensor, reduction: str, entropy: bool, prediction: bool) -> tuple[Any, ...]:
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
    outputs = new_outputs(inputs[0], formula.reduction, entropy, prediction)
    saved = _native.linear_cross_entropy(
        _execution.with_workspace_limit(NAME, max_workspace),
        runtime(inputs[0]),
        **dict(zip(INPUTS + _OUTPUTS, tensors + outputs, strict=True)),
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
    check_inner_extents(NAME, x, weight)
    entropy, prediction, save = rest[-3:]
    saved = x.new_empty(0 if x.is_meta else _unknown_size(), dtype=torch.uint8) if save else None
    return (*new_outputs(x, Formula(*rest[4:10]).reduction, entropy, prediction), saved)


whole_head = Operator(
    f"{NAME}(Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weights,"
    f" Tensor? divisor, {FORMULA_SCHEMA}, int? max_workspace, bool entropy, bool prediction,"
    " bool save) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _kernel,
    _fake,
)


def _run_backward(
    _: object, lent: Any, /, max_workspace: int | None, saved: Tensor | None, **fields: Any
) -> None:
    options = _execution.with_workspace_limit(NAME, max_workspace)
    saved = saved if saved is not None and saved.numel() else None
    _native.linear_cross_entropy_backward(options, lent, saved=saved, **fields)


head_backward = Backward(
    NAME,
    inputs=(*INPUTS, "lse", "lse_remainder", "entropy", "saved", "dloss", "dlse", "dentropy"),
    gradients=("dx", "dweight", "dbias"),
    settings={
        **FORMULA_TYPES,
        "max_workspace": "int?",
        "class_offset": "int",
        "class_count": "int",
    },
    adapter=_run_backward,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    x, weight, bias = inputs[:3]
    _, lse, remainder, entropy, _, saved = output
    ctx.save_for_backward(*inputs[:6], lse, remainder, entropy, saved)
    ctx.layouts = (row_major_layout(x), matching_layout(weight), row_major_layout(bias))
    ctx.settings = (*inputs[6:13], 0, 0)
    ctx.mark_non_differentiable(remainder)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
    dloss, dlse, _, dentropy = upstream[:4]
    if dloss is None and dlse is None and dentropy is None:
        return (None,) * 16
    inputs: tuple[Any, ...] = (*ctx.saved_tensors, dloss, dlse, dentropy)
    return (*head_backward(inputs[0], inputs, ctx.layouts, ctx.settings), *(None,) * 13)


whole_head.differentiate(_save, _differentiate)
