"""TRL's trainers, which go around the model's forward.

They set a forward of their own on the model, which calls the backbone and gives the head's weight
to a chunked function for log-probabilities. TRL has no hook there, so that function is replaced by
one that runs our kernel for a patched model, and TRL's own for any other model or request. Neither
it nor the model is told who is calling, so both look up the stack.
"""

import inspect
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..torch import linear_logprobs
from ._devices import computing_dtype, home, why_no_product
from ._guard import LeftAlone, is_defined_in, is_dense

_MODULE, _FUNCTION = "trl.trainer.utils", "_ChunkedLogProbFunction"
_PARAMETERS = (
    *("ctx", "hidden", "weight", "bias", "targets", "temperature", "chunk_size"),
    *(
        "final_logit_softcapping",
        "logit_scale",
        "outputs",
        "support_ids",
        "score_ids",
        "vocab_size",
    ),
)
_OUTPUTS = {"log_probs", "entropy", "mean_logits", "is_top1"}


def _callers() -> Iterator[Any]:
    """`self` in each of TRL's methods on the stack, from the nearest."""
    frame: Any = inspect.currentframe()
    while frame := frame.f_back:
        if frame.f_globals.get("__name__", "").startswith("trl."):
            yield frame.f_locals.get("self")


def _patch_reference(policy: Any) -> None:
    """A reference that rounded otherwise than the policy would differ from it at the first step."""
    from ._patch import inner_model, patch_like

    for trainer in _callers():
        if hasattr(trainer, "ref_model") and inner_model(trainer.model) is policy:
            policy._epifuse_trl = "with its reference"
            if trainer.ref_model is not None:
                patch_like(trainer.ref_model, policy)
            return


class _LogProbabilities:
    def __init__(self, stock: Any) -> None:
        self.stock, self._signature = stock, inspect.signature(stock.forward)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def apply(self, *arguments: Any) -> Any:
        model = next(_callers(), None)
        state = getattr(model, "_epifuse_trl", None)
        if state == "alone":
            model._epifuse_trl = "looked"  # type: ignore[union-attr]
            _patch_reference(model)
        bound = self._signature.bind(None, *arguments)
        bound.apply_defaults()
        results = _fused(*bound.args[1:]) if state else None
        return self.stock.apply(*arguments) if results is None else results


def _fused(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    _: int,
    softcap: float | None,
    scale: float,
    outputs: tuple[str, ...],
    support_ids: Tensor | None,
    score_ids: Tensor | None,
    classes: int | None,
) -> tuple[Tensor | None, ...] | None:
    """None for a request that our kernel does not serve, or a weight that DeepSpeed shards."""
    if support_ids is not None or score_ids is not None or not _OUTPUTS.issuperset(outputs):
        return None
    if not (is_dense(hidden) and is_dense(weight)) or hasattr(weight, "ds_id") or not scale > 0:
        return None
    if why_no_product(weight, hidden.device, is_loss=True):
        return None
    if classes is not None:
        weight, bias = weight[:classes], None if bias is None else bias[:classes]
    wanted = [name in outputs for name in ("entropy", "is_top1", "mean_logits")]
    results = linear_logprobs(
        hidden,
        weight.to(computing_dtype(hidden.dtype, hidden.device)),
        targets,
        bias,
        temperature=temperature,
        softcap=softcap,
        logit_scale=scale,
        return_entropy=wanted[0],
        return_prediction=wanted[1],
        return_mean_logit=wanted[2],
    )
    picked, *rest = results if any(wanted) else [results]
    entropy, prediction, mean = (rest.pop(0) if is_wanted else None for is_wanted in wanted)
    return picked, entropy, None, mean, None if prediction is None else prediction == targets, None


def has_head(model: nn.Module) -> bool:
    """Whether TRL's forward is on the model, perhaps under Accelerate's."""
    forwards = (vars(model).get(name) for name in ("forward", "_original_forward"))
    return any(is_defined_in(getattr(each, "__func__", None), "trl") for each in forwards)


def install(model: PreTrainedModel) -> str:
    utilities = sys.modules.get(_MODULE)
    function = getattr(utilities, _FUNCTION, None)
    if not isinstance(function, _LogProbabilities):
        forward: Any = getattr(function, "forward", None)
        if (
            not is_defined_in(forward, "trl")
            or (*inspect.signature(forward).parameters,) != _PARAMETERS
        ):
            raise LeftAlone("this version of TRL computes the loss in a way that we do not know")
        setattr(utilities, _FUNCTION, _LogProbabilities(function))
    vars(model).setdefault("_epifuse_trl", "alone")
    head = model.get_output_embeddings()
    if reason := why_no_product(head.weight, home(head), is_loss=True):
        raise LeftAlone(reason)
    return "fused inside TRL's head"


def adopt(model: Any) -> None:
    """Called when a forward is set on a patched module."""
    if not (isinstance(model, PreTrainedModel) and has_head(model)) or "_epifuse_trl" in vars(
        model
    ):
        return
    try:
        install(model)
    except LeftAlone as reason:
        warnings.warn(f"epifuse leaves the loss to TRL, as {reason}", stacklevel=3)
    _patch_reference(model)


def remove(model: nn.Module) -> None:
    vars(model).pop("_epifuse_trl", None)
