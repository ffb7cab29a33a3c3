"""linear_cross_entropy and linear_logprobs."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._arguments import check_labels, check_number, fold_logit_scale
from .._ops.gemm import layer_shape
from .._ops.loss import CrossEntropy
from ._cross_entropy import of_logits
from ._eager import is_compiling
from ._head import NAME, WholeHead, whole_head
from ._head_shards import VocabularyShard, sharded_head
from ._linear import linear
from ._loss import as_divisor, as_labels, loss_dtype, written_dtype
from ._operands import is_dtensor, refuse_gradients, require_data, rounded, statistics_dtype
from ._results import Results


def _fused(name: str, call: WholeHead, shard: VocabularyShard | None) -> Sequence[Any]:
    """The loss, lse, entropy, prediction and sum of the scores for x [..., K].

    The loss has the call's dtype, or is still to be rounded to it.
    """
    x, target = call.x, call.target
    tokens = layer_shape(name, x.shape, call.weight.shape)[:-1]
    check_labels(name, target.shape, tokens)
    refuse_gradients(name, weight=call.class_weights, divisor=call.divisor)
    if shard is None and is_dtensor(x):
        from ._sharding_rules import head

        return head(name, whole_head, call, lambda own: _fused(name, call, own))
    if len(tokens) != 1:
        require_data(name, "x", x)
        require_data(name, "target", target)
        call.x, target = x.reshape(target.numel(), x.shape[-1]), target.flatten()
    call.target, call.dtype = as_labels(target), written_dtype(x, call.reduction, call.dtype)
    if shard is None:
        loss, lse, _, entropy, prediction, score_sum, _ = whole_head.run(call)
    else:
        loss, lse, _, entropy, prediction, score_sum = sharded_head(name, call, shard)
    results = (loss, lse, entropy, prediction, score_sum)
    if len(tokens) == 1:
        return results
    return [each if each is None or not each.dim() else each.view(tokens) for each in results]


def _logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """[..., C, d...] from x [..., K] and weight [C, d..., K], never rounded to 16 bits."""
    if weight.dim() < 2 or not x.dim() or (weight.dim() > 2 and x.dim() != 2):
        raise ValueError(
            f"{NAME}: input and linear_weight must be [..., K] and [C, K], or [M, K] and"
            f" [C, d..., K], not {list(x.shape)} and {list(weight.shape)}"
        )
    *classes, _ = weight.shape
    if bias is not None and list(bias.shape) != classes:
        raise ValueError(f"{NAME}: linear_bias must be {classes}, not {list(bias.shape)}")
    require_data(NAME, "linear_weight", weight)
    require_data(NAME, "linear_bias", bias)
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
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    divisor: Tensor | float | None = None,
    return_lse: bool = False,
    return_prediction: bool = False,
    max_workspace: int | None = None,
    shard: VocabularyShard | None = None,
    out_dtype: torch.dtype | None = None,
) -> Results:
    """A drop-in for torch.nn.functional.linear_cross_entropy that does not store the logits.

    Only probability targets and weights of a rank above 2 do store them. The keywords that are not
    PyTorch's and not listed here are those of `cross_entropy`.

    Args:
        input: [..., K], with labels [...].
        options: PyTorch's advice on chunks, which is ignored; see `max_workspace`.
        logit_scale: A positive number that multiplies the logits, bias included, before the
            softcap.
        return_prediction: Also return each token's likeliest class, after the lse if that is
            returned too. It is -1 for an ignored token.
        max_workspace: At most this many bytes for scratch memory and for what is kept for the
            backward pass. Gradients stay exact, but may cost a fourth product.
        shard: `linear_weight` and `linear_bias` have only this rank's classes. Every rank of its
            group makes the call, with the same other arguments, and gets the same results.
    """
    ignored = -100 if ignore_index is None else ignore_index
    softcap, temperature = fold_logit_scale(NAME, logit_scale, softcap, temperature)
    formula = (ignored, reduction, label_smoothing, z_loss, softcap, temperature)
    is_simple = max_workspace is None and shard is None and reduction != "none"
    arguments: Any = (
        input,
        linear_weight,
        linear_bias,
        target,
        weight,
        divisor,
        *formula,
        divisor is None,
    )
    if is_simple and not (is_compiling() or return_lse or return_prediction or out_dtype):
        direct = whole_head.shortcut(arguments)
        if direct is not None:
            return direct

    call = WholeHead(*arguments)
    whole_head.prepare(call)
    x, call.divisor = call.x, as_divisor(divisor, call.x)
    dtype = out_dtype or loss_dtype(x, target, weight)
    if ignore_index is not None and target.is_floating_point():
        raise ValueError(f"{NAME}: ignore_index needs labels, not probabilities")
    if linear_weight.dim() == 2 and not target.is_floating_point():
        if x.dim() == 1 and target.shape == (1,):
            call.target = target[0]
        call.max_workspace, call.dtype = max_workspace, dtype
        call.keep_lse, call.keep_prediction = return_lse, return_prediction
        loss, lse, _, prediction, _ = _fused(NAME, call, shard)
    elif shard is not None:
        raise ValueError(f"{NAME}: a shard needs labels and a linear_weight of rank 2")
    else:
        check_number(NAME, "max_workspace", max_workspace)
        logits, axis = _logits(x, call.weight, linear_bias), x.dim() - 1
        composed = CrossEntropy(
            logits, target, weight, call.divisor, *formula, divisor is None, axis
        )
        composed.keep_lse = return_lse
        loss, lse = of_logits(composed, dtype)
        prediction = logits.argmax(axis) if return_prediction else None
        if prediction is not None and not target.is_floating_point():
            prediction = prediction.masked_fill(target == ignored, -1)
    loss = rounded(loss, dtype)
    if return_prediction:
        return (loss, lse, prediction) if return_lse else (loss, prediction)
    return (loss, lse) if return_lse else loss


def linear_logprobs(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    return_entropy: bool = False,
    return_prediction: bool = False,
    return_mean_logit: bool = False,
    ignore_index: int | None = -100,
    max_workspace: int | None = None,
    shard: VocabularyShard | None = None,
) -> Results:
    """Returns the log-probability of each token's label, without storing the logits.

    Given any `return_*`, the result is a tuple: the log-probabilities and then what was asked for,
    in the order below. All come from one pass over the classes, and may be changed in place.

    Args:
        x: [..., K].
        weight: [V, K].
        target: Labels [...]. The result has this shape, in f32 (f64 for f64).
        bias: [V].
        temperature: Divides the logits, after the softcap.
        softcap: Replaces the logits z by softcap * tanh(z / softcap).
        logit_scale: A positive number that multiplies the logits, before the softcap.
        return_entropy: Also return each token's entropy, which has a gradient.
        return_prediction: Also return each token's likeliest class.
        return_mean_logit: Also return the mean of each token's logits, after the scale, the
            softcap and the temperature. It has no gradient.
        ignore_index: Tokens with this label are skipped. Their prediction is -1, and the rest 0.
        max_workspace: As in `linear_cross_entropy`.
        shard: Likewise.
    """
    name = "linear_logprobs"
    softcap, temperature = fold_logit_scale(name, logit_scale, softcap, temperature)
    formula = (ignore_index, "none", 0.0, 0.0, softcap, temperature)
    call = WholeHead(x, weight, bias, target, None, None, *formula, True, max_workspace)
    whole_head.prepare(call)
    call.keep_entropy, call.keep_prediction = return_entropy, return_prediction
    call.keep_score_sum, call.dtype = return_mean_logit, call.x.dtype
    loss, _, entropy, prediction, score_sum = _fused(name, call, shard)
    further = []
    if return_entropy:  # the backward pass reads the operator's own
        further.append(entropy.clone() if entropy.requires_grad else entropy)
    if return_prediction:
        further.append(prediction)
    if return_mean_logit:
        further.append(score_sum / (weight.shape[0] if shard is None else shard.classes))
    return (-loss, *further) if further else -loss
