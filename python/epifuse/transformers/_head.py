"""The loss, or any other score of the logits, computed by the head without storing them.

The model's own forward runs up to the head. Then the head is called, through its hooks so that
FSDP gathers its weight, with a function that it applies in place of its product.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn import functional
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from ..torch import linear_cross_entropy
from ._devices import path
from ._modules import Methods, is_dense, is_overridden, override

Score = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # of the hidden states, weight and bias


def softcap(config: Any) -> float | None:
    """Gemma 2's, which is the only step that any of the families takes after its head."""
    return config.final_logit_softcapping if config.model_type == "gemma2" else None


def _head_forward(self: nn.Linear, input: Tensor, score: Score | None = None) -> Tensor:
    return nn.Linear.forward(self, input) if score is None else score(input, self.weight, self.bias)


def head_methods(stock: Any) -> Methods:
    return {"forward": _head_forward}


def why_not_linear(head: Any) -> str | None:
    """Why the head may compute more than a product, or has someone waiting for its logits."""
    if type(head).forward not in (nn.Linear.forward, _head_forward) or head._modules:
        return "lm_head is adapted, wrapped or quantised"
    is_sharded = isinstance(head, FSDPModule)  # then one hook is FSDP's, and gathers the weight
    if (
        len(head._forward_hooks) > is_sharded
        or head._backward_hooks
        or head._backward_pre_hooks
        or "forward" in head.__dict__
    ):
        return "lm_head has hooks, which need the logits"
    if not is_sharded and not is_dense(head.weight) and not hasattr(head.weight, "device_mesh"):
        return "the weight of lm_head is quantised"
    return None


def has_stock_loss(model: Any) -> bool:
    default = LOSS_MAPPING.get(model.loss_type, ForCausalLMLoss)
    return getattr(model, "_loss_function", default) is ForCausalLMLoss


def can_score(model: Any) -> bool:
    head = model.lm_head
    return (
        is_overridden(head)
        and why_not_linear(head) is None
        and path(head.weight.device) is not None
    )


def _loss(labels: Tensor, cap: float | None, keywords: dict[str, Any]) -> Score:
    """transformers' ForCausalLMLoss, with the keywords that it takes from the model's call."""
    ignore_index = keywords.get("ignore_index", -100)
    targets, divisor = keywords.get("shift_labels"), keywords.get("num_items_in_batch")
    if targets is None:
        targets = functional.pad(labels[..., 1:], (0, 1), value=ignore_index)

    def score(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        dtype = torch.promote_types(hidden.dtype, torch.float32)
        count = divisor
        if isinstance(count, Tensor):
            count = count.to(hidden.device, dtype).reshape(())
        loss: Tensor = linear_cross_entropy(
            hidden.flatten(0, -2),
            weight,
            targets.flatten().to(hidden.device),
            linear_bias=bias,
            ignore_index=ignore_index,
            softcap=cap,
            divisor=count,
            out_dtype=dtype,
        )
        return loss

    return score


class _Headless:
    """Is `self` to a model's own forward, for one call, and keeps what that gives to the head."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.hidden: Tensor | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def lm_head(self, hidden: Tensor) -> Tensor:
        self.hidden = hidden
        return hidden.new_empty(0)


def model_methods(stock: Any) -> Methods:
    @functools.wraps(stock.forward)  # Trainer reads the signature
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        score, skip_logits = keywords.pop("epifuse_score", None), keywords.pop("skip_logits", None)
        labels = keywords.get("labels")
        if (
            score is None
            and labels is not None
            and (self.training if skip_logits is None else skip_logits)
            and has_stock_loss(self)
            and can_score(self)
        ):
            score = _loss(labels, softcap(self.config), keywords)
        if score is None:
            return stock.forward(self, *arguments, **keywords)

        headless = _Headless(self)
        rest = stock.forward(
            headless, *arguments, **{**keywords, "labels": None, "return_dict": True}
        )
        loss = self.lm_head(headless.hidden, score=score)
        fields = {name: value for name, value in rest.items() if name != "logits"}
        return_dict = keywords.get("return_dict")
        if self.config.return_dict if return_dict is None else return_dict:
            return type(rest)(loss=loss, **fields)
        return (loss, None, *fields.values())

    def set_output_embeddings(self: Any, head: nn.Module) -> None:
        """Resizing the vocabulary makes a new head."""
        stock.set_output_embeddings(self, head)
        if why_not_linear(head) is None:
            override(head, head_methods)

    return {"forward": forward, "set_output_embeddings": set_output_embeddings}
