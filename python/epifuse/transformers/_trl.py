"""TRL's trainers, which go around the model's forward.

They set a forward of their own on the model, which calls the backbone and gives the head's weight
to a chunked function for log-probabilities. TRL has no hook there, so that function is replaced by
one that runs our kernel for a patched model, and TRL's own for any other model or request. Neither
it nor the model is told who is calling, so both look up the stack.
"""

import inspect
import sys
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..torch import linear_logprobs
from ._devices import computing_dtype, why_no_product
from ._guard import LeftAlone, is_defined_in, is_dense, is_watched_globally

_MODULE, _FUNCTION = "trl.trainer.utils", "_ChunkedLogProbFunction"
_PARAMETERS = (
    *("ctx", "hidden", "weight", "bias", "targets", "temperature", "chunk_size"),
    *("final_logit_softcapping", "logit_scale", "outputs"),
)
# The function's count of results, by its parameters: in TRL 1.15, which Unsloth pins, and in 1.21.
_RESULTS = {_PARAMETERS: 5, (*_PARAMETERS, "support_ids", "score_ids", "vocab_size"): 6}
_UNKNOWN = "this version of TRL computes the loss in a way that we do not know"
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
        reference = getattr(trainer, "ref_model", None)
        if reference is not None and inner_model(trainer.model) is policy:
            patch_like(reference, policy)
            return


_seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class _LogProbabilities:
    def __init__(self, stock: Any) -> None:
        self.stock, self._signature = stock, inspect.signature(stock.forward)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def apply(self, *arguments: Any) -> Any:
        model: Any = next(_callers(), None)
        parts = getattr(model, "_epifuse_parts", None)
        if parts is not None and model not in _seen:  # it may be patched after its trainer is made
            _seen.add(model)
            _patch_reference(model)
        bound = self._signature.bind(None, *arguments)
        bound.apply_defaults()
        is_stock = is_defined_in(self.stock.forward, "trl") and not is_watched_globally()
        results = _fused(*bound.args[1:]) if parts and "loss" in parts and is_stock else None
        if results is None:
            return self.stock.apply(*arguments)
        return results[: _RESULTS[(*self._signature.parameters,)]]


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
    support_ids: Tensor | None = None,
    score_ids: Tensor | None = None,
    classes: int | None = None,
) -> tuple[Tensor | None, ...] | None:
    """None for a request that our kernel does not serve, or a weight that DeepSpeed shards."""
    if support_ids is not None or score_ids is not None or not _OUTPUTS.issuperset(outputs):
        return None
    if not (is_dense(hidden) and is_dense(weight)) or hasattr(weight, "ds_id") or not scale > 0:
        return None
    if why_no_product(weight, hidden, is_loss=True):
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


def _take_over() -> bool:
    """False for a version of TRL whose function we do not know."""
    utilities = sys.modules.get(_MODULE)
    function = getattr(utilities, _FUNCTION, None)
    if isinstance(function, _LogProbabilities):
        return True
    forward: Any = getattr(function, "forward", None)
    if (
        not is_defined_in(forward, "trl")
        or (*inspect.signature(forward).parameters,) not in _RESULTS
    ):
        return False
    setattr(utilities, _FUNCTION, _LogProbabilities(function))
    return True


def describe(model: PreTrainedModel) -> str:
    if not _take_over():
        raise LeftAlone(_UNKNOWN)
    if reason := why_no_product(model.get_output_embeddings().weight, is_loss=True):
        raise LeftAlone(reason)
    return "fused inside TRL's head"


def adopt(model: nn.Module) -> None:
    """Called when a model is patched, and when a forward is set on it afterwards."""
    if "_epifuse_parts" in vars(model) and has_head(model):
        if not _take_over():
            warnings.warn(f"epifuse leaves the loss to TRL, as {_UNKNOWN}", stacklevel=3)
        _patch_reference(model)
