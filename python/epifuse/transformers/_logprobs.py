"""Per-token log-probabilities and entropies, for trainers that build their own loss."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..torch import linear_logprobs
from . import _head
from ._modules import is_overridden, stock_class
from ._patch import inner_model, patch_head, why_no_head, why_unsupported

_SKIPPED = -100


def _targets(input_ids: Tensor, mask: Tensor | None, inputs: dict[str, Any]) -> Tensor:
    """[B, S - 1]: each position's next token, if both are real and of one sequence."""
    targets = input_ids[:, 1:]
    real, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    if real is not None and real.ndim == 2:
        real = real[:, -input_ids.shape[1] :].bool()  # it also covers a cache
        targets = targets.where(real[:, 1:] & real[:, :-1], _SKIPPED)
    elif positions is not None:
        targets = targets.where(positions.diff() == 1, _SKIPPED)
    return targets if mask is None else targets.where(mask[:, 1:].bool(), _SKIPPED)


def _from_logits(logits: Tensor, targets: Tensor, temperature: float, entropy: bool) -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    every = (logits / temperature).log_softmax(-1)
    targets = targets.to(logits.device)
    results = [every.gather(-1, targets.clamp(min=0)[..., None])[..., 0]]
    if entropy:
        results.append(-(every.exp() * every.clamp(min=torch.finfo(every.dtype).min)).sum(-1))
    return torch.stack(results, -1).where(targets[..., None] != _SKIPPED, 0)


@contextlib.contextmanager
def _patched_head(model: Any) -> Iterator[None]:
    """A model that was not patched, such as a frozen reference, is for the length of the call."""
    borrowed = []
    if not is_overridden(model) and not (why_unsupported(model) or why_no_head(model)):
        borrowed = [module for module in (model, model.lm_head) if not is_overridden(module)]
        patch_head(model)
    try:
        yield
    finally:
        for module in borrowed:
            module.__class__ = stock_class(module)


def logprobs(
    model: nn.Module,
    input_ids: Tensor,
    *,
    mask: Tensor | None = None,
    last: int | None = None,
    temperature: float = 1.0,
    return_entropy: bool = False,
    **inputs: Any,
) -> Any:
    """Returns the log-probability of each token after the first, given those before it.

    The result is [B, S - 1], in f32 (f64 for f64), and has gradients. It is 0 for padding and for
    the first token of each sequence. The logits are stored only if `patch` could not fuse the head.

    Args:
        model: A causal language model, patched or not, with its wrappers if it has any.
        input_ids: [B, S].
        mask: [B, S]. Tokens where it is false are skipped by the head, and get 0.
        last: Score only so many tokens at the end, and return [B, last].
        temperature: Divides the logits.
        return_entropy: Return (log-probabilities, entropies of the distributions they come from).
        inputs: For the model, such as `attention_mask` and `position_ids`.
    """
    if input_ids.dim() != 2 or input_ids.shape[1] < 2:
        raise ValueError(f"logprobs: input_ids must be [B, S > 1], not {list(input_ids.shape)}")
    if mask is not None and mask.shape != input_ids.shape:
        raise ValueError(f"logprobs: mask must be {list(input_ids.shape)}, not {list(mask.shape)}")
    count = input_ids.shape[1] - 1 if last is None else last
    if not 0 < count < input_ids.shape[1]:
        raise ValueError(f"logprobs: last must be from 1 to {input_ids.shape[1] - 1}, not {last}")
    if not temperature > 0:
        raise ValueError(f"logprobs: temperature must be above 0, not {temperature}")
    inner = inner_model(model)
    if inner.get_output_embeddings() is None:
        raise TypeError(f"logprobs: {type(inner).__name__} is no causal language model")

    # The final position predicts nothing. Skipping it is cheaper than slicing the hidden states.
    targets = functional.pad(_targets(input_ids, mask, inputs)[:, -count:], (0, 1), value=_SKIPPED)

    def score(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        results = linear_logprobs(
            hidden,
            weight,
            targets.to(hidden.device),
            bias,
            temperature=temperature,
            softcap=_head.softcap(inner.config),
            return_entropy=return_entropy,
            ignore_index=_SKIPPED,
        )
        return torch.stack(results if return_entropy else [results], -1)

    inputs = {"use_cache": False, **inputs, "logits_to_keep": count + 1, "return_dict": True}
    with _patched_head(inner):
        if is_overridden(inner) and _head.can_score(inner):
            # The results leave as the model's output, which is where DDP and FSDP look.
            results = model(input_ids=input_ids, epifuse_score=score, **inputs).loss
        else:
            logits = model(input_ids=input_ids, **inputs).logits[:, -count - 1 :]
            results = _from_logits(logits, targets, temperature, return_entropy)
    return results[:, :-1].unbind(-1) if return_entropy else results[:, :-1, 0]
