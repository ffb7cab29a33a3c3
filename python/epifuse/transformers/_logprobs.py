"""Per-token log-probabilities and entropies, for trainers that build their own loss."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import GenerationMixin

from ..torch import linear_logprobs
from ..torch._results import Results
from . import _head, _sequences, _steps
from ._guard import LeftAlone
from ._logits import Logits
from ._patch import inner_model

_SKIPPED = -100


def _targets(input_ids: Tensor, mask: Tensor | None, inputs: dict[str, Any]) -> Tensor:
    """[B, S - 1]: each position's next token, if both are real and of one sequence."""
    targets = input_ids[:, 1:]
    real, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    if isinstance(real, Tensor) and real.ndim == 2:
        real = real[:, -input_ids.shape[1] :].bool()  # it also covers a cache
        targets = targets.where(real[:, 1:] & real[:, :-1], _SKIPPED)
    elif positions is not None and positions.ndim == 2:
        targets = targets.where(positions.diff() == 1, _SKIPPED)
    if (starts := _sequences.stated(inputs)) is not None:
        numbers = _sequences.numbers(starts, len(input_ids), input_ids.shape[1], input_ids.device)
        targets = targets.where(numbers.diff() == 0, _SKIPPED)
    return targets if mask is None else targets.where(mask[:, 1:].bool(), _SKIPPED)


def _from_logits(
    logits: Tensor, targets: Tensor, temperature: float, entropy: bool
) -> list[Tensor]:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    every = (logits / temperature).log_softmax(-1)
    targets = targets.to(logits.device)
    results = [every.gather(-1, targets.clamp(min=0)[..., None])[..., 0]]
    if entropy:
        results.append(-(every.exp() * every.clamp(min=torch.finfo(every.dtype).min)).sum(-1))
    return [each.where(targets != _SKIPPED, 0) for each in results]


def _from_head(logits: Logits, targets: Tensor, temperature: float, entropy: bool) -> list[Tensor]:
    hidden, weight, bias, scaling = logits.kernel_arguments()
    results = linear_logprobs(
        hidden[:, -targets.shape[1] :],
        weight,
        targets.to(hidden.device),
        bias,
        temperature=temperature,
        return_entropy=entropy,
        ignore_index=_SKIPPED,
        **scaling,
    )
    return [logits.followed(each) for each in (results if entropy else [results])]


@contextlib.contextmanager
def _deferring(model: Any) -> Iterator[dict[str, Any]]:
    """Gives the keyword that defers the logits, if the model takes it.

    A model that was not patched, such as a frozen reference, is for the length of the call.
    """
    is_borrowed = False
    if _steps.step_of(model) is None:
        with contextlib.suppress(LeftAlone):
            _head.attach(model)
            is_borrowed = True
    try:
        takes_it = isinstance(_steps.step_of(model), _head.FusedHead)
        yield {"skip_logits": _head.DEFER} if takes_it else {}
    finally:
        if is_borrowed:
            _steps.remove(model)


def logprobs(
    model: nn.Module,
    input_ids: Tensor,
    *,
    mask: Tensor | None = None,
    last: int | None = None,
    temperature: float = 1.0,
    return_entropy: bool = False,
    **inputs: Any,
) -> Results:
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
    if inner.get_output_embeddings() is None or not isinstance(inner, GenerationMixin):
        raise TypeError(f"logprobs: {type(inner).__name__} is no causal language model")

    # The final position predicts nothing. Skipping it is cheaper than slicing the hidden states.
    targets = functional.pad(_targets(input_ids, mask, inputs)[:, -count:], (0, 1), value=_SKIPPED)
    inputs = {"use_cache": False, **inputs, "logits_to_keep": count + 1, "return_dict": True}
    with _deferring(inner) as keyword:
        logits = model(input_ids=input_ids, **inputs, **keyword).logits
    if isinstance(logits, Logits) and logits.is_deferred:
        results = _from_head(logits, targets, temperature, return_entropy)
    else:
        results = _from_logits(logits[:, -count - 1 :], targets, temperature, return_entropy)
    picked, *entropy = (each[:, :-1] for each in results)
    return (picked, *entropy) if return_entropy else picked
