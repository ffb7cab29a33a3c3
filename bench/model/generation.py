"""A step that is one call of `generate`, and the sample by which its contenders are compared."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .workloads import Workload


def _text(model: Any, workload: Workload) -> Tensor:
    """Random tokens: the prompt, and a continuation of it."""
    shape, seeded = (workload.batch, workload.tokens + workload.new_tokens), torch.Generator()
    text = torch.randint(model.config.vocab_size, shape, generator=seeded.manual_seed(0))
    return text.to(workload.device)


def _generate(model: Any, workload: Workload, text: Tensor, **keywords: Any) -> Any:
    """Greedy, and with no token that would end it early."""
    prompt = text[:, : workload.tokens]
    return model.generate(
        input_ids=prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=workload.new_tokens,
        do_sample=False,
        eos_token_id=None,
        cache_implementation=workload.cache,
        **keywords,
    )


def step_of_generation(model: Any, workload: Workload) -> Callable[[], float]:
    """A step gives its last token, and so waits for the device."""
    text = _text(model, workload)
    return lambda: float(_generate(model, workload, text)[-1, -1])


def sample_of_generation(model: Any, workload: Workload) -> tuple[float, Any]:
    """The loss of a given continuation, and some of the logits of each of its tokens.

    Every contender is led along the same tokens, since a near tie would part their own choices.
    """
    text = _text(model, workload)

    def lead(so_far: Tensor, scores: Tensor) -> Tensor:
        return torch.zeros_like(scores).scatter_(1, text[:, so_far.shape[1], None], 1.0)

    wanted = {"output_logits": True, "return_dict_in_generate": True}
    output = _generate(model, workload, text, logits_processor=[lead], **wanted)
    logits = torch.stack(output.logits, 1).flatten(0, 1).float()
    loss = functional.cross_entropy(logits, text[:, workload.tokens :].flatten())
    return float(loss), logits[:, :: 1 + logits.shape[1] // 1009].flatten().cpu().numpy()
