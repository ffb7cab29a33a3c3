"""The loss, computed by the head without storing the logits.

The model's own forward runs whole, with a stand-in for `self` whose head returns deferred logits.
Beside a cache there is no loss, and that head gives the logits at once, from our product.
"""

import ast
import contextlib
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel
from transformers.loss import loss_utils

from ..torch import linear
from . import _passes, _steps, _structure, _trl
from ._devices import is_same_in_product, why_no_product
from ._guard import LINEAR, LeftAlone, Stock, has_stock_call, is_dense, is_sharded, is_unwatched
from ._halves import CACHES
from ._logits import Logits, deferred_logits
from ._operands import Operands
from ._steps import Forward

DEFER = "deferred"  # as `skip_logits`, from `logprobs`: defer them although there are no labels

_LOSSES = ("ForCausalLMLoss", "ForMaskedLMLoss")
_STOCK = Stock(
    *((loss_utils, name) for name in (*_LOSSES, "fixed_cross_entropy")),
    (nn.CrossEntropyLoss, "forward"),
    (nn.functional, "cross_entropy"),
)
_LOSS_PROPERTY = PreTrainedModel.loss_function
_SMALL_COPY = 2**22  # bytes


def _why_not_linear(head: Any) -> str | None:
    """Why the head may compute more than a product, or has someone waiting for its logits."""
    is_group = isinstance(head, FSDPModule)  # then one hook is FSDP's, and gathers the weight
    kind = type(head).__mro__[2] if is_group else type(head)
    if kind is not nn.Linear or not (LINEAR.is_intact() and has_stock_call(head)):
        return "the head is adapted, wrapped or quantised"
    if (
        len(head._forward_hooks) > is_group
        or head._backward_hooks
        or head._backward_pre_hooks
        or "forward" in head.__dict__
    ):
        return "the head has hooks, which need the logits"
    if not (is_sharded(head) or is_dense(head.weight)):
        return "the weight of the head is quantised or distributed"
    return None


def _loss_function(model: Any) -> Any:
    """transformers logs that it falls back on its default, which breaks a compiled graph."""
    is_default = (
        type(model).loss_function is _LOSS_PROPERTY
        and not hasattr(model, "_loss_function")
        and getattr(model, "loss_type", None) is None
    )
    return loss_utils.LOSS_MAPPING["ForCausalLM"] if is_default else model.loss_function


def _has_stock_loss(model: Any, uses_loss_function: bool) -> bool:
    """Deferred logits serve any loss, but only these are known to leave them uncomputed."""
    if not uses_loss_function:
        return _STOCK.is_intact()
    function = _loss_function(model)
    is_known = function is loss_utils.ForCausalLMLoss or function is loss_utils.ForMaskedLMLoss
    return is_known and _STOCK.is_intact()


class _Call:
    """One call of the model."""

    def __init__(self, is_training: bool, may_be_read: bool) -> None:
        self.is_training, self.may_be_read = is_training, may_be_read
        self.products: list[Operands] = []

    def _is_copy_cheap(self, hidden: Tensor, weight: Tensor) -> bool:
        """A training step is short of memory. An evaluation may spend what f32 logits would."""
        logits = 0 if self.is_training else hidden.numel() // hidden.shape[-1] * len(weight) * 4
        return weight.numel() * weight.itemsize <= max(logits, _SMALL_COPY)

    def product(self, head: Any, hidden: Tensor) -> Tensor:
        weight, device = head.weight, hidden.device
        if (
            not (is_dense(hidden) and is_dense(weight))
            or not is_same_in_product(hidden.dtype, weight.dtype, device)
            or why_no_product(weight, hidden, is_loss=True)
        ):
            return nn.Linear.forward(head, hidden)
        is_compiled = torch.compiler.is_compiling()  # which leaves no way to copy later
        copy = (
            is_compiled
            or is_sharded(head)
            or (self.may_be_read and self._is_copy_cheap(hidden, weight))
        )
        self.products.append(Operands(hidden, weight, head.bias, copy))
        return deferred_logits(self.products[-1])

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def through_hooks(self, head: Any, hidden: Tensor) -> Any:
        """The hooks may change the input, or gather the weight."""
        head.forward = lambda input: self.product(head, input)
        try:
            return head(hidden)
        finally:
            vars(head).pop("forward", None)


class _Decoding(_Call):
    """For a few rows, our product reads the weight faster than PyTorch's."""

    def product(self, head: Any, hidden: Tensor) -> Tensor:
        weight, bias = head.weight, head.bias
        if (
            is_dense(hidden)
            and is_dense(weight)
            and hidden.dtype is weight.dtype
            and (bias is None or (is_dense(bias) and bias.dtype is weight.dtype))
            and not why_no_product(weight, hidden)
        ):
            return linear(hidden, weight, bias)
        return nn.Linear.forward(head, hidden)


def _is_decoding(keywords: dict[str, Any]) -> bool:
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    return any(keywords.get(name) is not None for name in CACHES)


class _OnPath:
    """Takes the place of the head, or of a module between the model and the head."""

    def __init__(self, module: Any, path: tuple[str, ...], call: _Call) -> None:
        self._module, self._path, self._call = module, path, call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        module, call = self._module, self._call
        if self._path:
            stand_in = _steps.stand_in(module, _first_on(self._path, module, call))
            return type(module).forward(stand_in, *arguments, **keywords)
        if len(arguments) != 1 or keywords:
            return module(*arguments, **keywords)
        if is_unwatched(module):
            return call.product(module, *arguments)
        return call.through_hooks(module, *arguments)


def _first_on(path: tuple[str, ...], module: Any, call: _Call) -> dict[str, Any]:
    return {path[0]: _OnPath(getattr(module, path[0]), path[1:], call)}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _can_stand_in(forward: Forward, child: str) -> bool:
    method = _structure.read(forward)
    return bool(method and method.takes_a_stand_in(child)) and not hasattr(forward, "__wrapped__")


def _why_unreachable(model: Any, path: tuple[str, ...]) -> str | None:
    module = model
    for name, child in itertools.pairwise(path):
        module = getattr(module, name)
        if not (is_unwatched(module) and _can_stand_in(type(module).forward, child)):
            return f"{name}, which holds the head, has hooks or a forward that cannot be read"
    return _why_not_linear(getattr(module, path[-1], None))


def _without_logits(output: Any) -> Any:
    if isinstance(output, tuple):
        return tuple(None if isinstance(each, Logits) else each for each in output)
    kept = {name: value for name, value in output.items() if not isinstance(value, Logits)}
    return type(output)(**kept)


class FusedHead(NamedTuple):
    path: tuple[str, ...]
    labels_place: int | None  # among the positional arguments
    uses_loss_function: bool
    makes_criterion: bool  # torch.compile puts a new CrossEntropyLoss into its graph unasked

    def _decode(self, forward: Forward, model: Any, arguments: Any, keywords: Any) -> Any:
        if not _why_unreachable(model, self.path):
            call = _Decoding(model.training, may_be_read=True)
            model = _steps.stand_in(model, _first_on(self.path, model, call))
        with _passes.opened(_passes.Pass()):
            return forward(model, *arguments, **keywords)

    def run(self, forward: Forward, model: Any, /, *arguments: Any, **keywords: Any) -> Any:
        skip, place = keywords.pop("skip_logits", None), self.labels_place
        labels = keywords.get("labels")
        if place is not None and place < len(arguments):
            labels = arguments[place]
        is_wanted = skip == DEFER or (
            labels is not None
            and (skip is None or skip)
            and _has_stock_loss(model, self.uses_loss_function)
            and not (self.makes_criterion and torch.compiler.is_compiling())
        )
        if labels is None and not is_wanted and _is_decoding(keywords):
            return self._decode(forward, model, arguments, keywords)
        if not is_wanted or _why_unreachable(model, self.path):
            return forward(model, *arguments, **keywords)

        call = _Call(model.training, may_be_read=not skip)
        replaced = _first_on(self.path, model, call)
        if self.uses_loss_function:
            replaced["loss_function"] = _loss_function(model)
        output = forward(_steps.stand_in(model, replaced), *arguments, **keywords)
        for operands in call.products:
            operands.is_in_forward = False
            operands.history.clear()
        return _without_logits(output) if skip and skip != DEFER else output


def _path(model: Any) -> tuple[str, ...]:
    head = model.get_output_embeddings()
    for name, module in model.named_modules():
        if module is head and name:
            return tuple(name.split("."))
    raise LeftAlone(f"{type(model).__name__} has no language-model head")


def _names(model: Any, path: tuple[str, ...]) -> set[str]:
    """Those that are mentioned on the way to the head."""
    holders = (model.get_submodule(".".join(path[:end])) for end in range(len(path)))
    methods = (_structure.read(_steps.stock_forward(holder)) for holder in holders)
    return {name for method in methods if method for name in method.names}


def attach(model: PreTrainedModel) -> FusedHead:
    path, name = _path(model), type(model).__name__
    forward = _steps.stock_forward(model)
    method = _structure.read(forward)
    if method is None or not method.takes_a_stand_in(path[0]):
        raise LeftAlone(f"the forward of {name} was replaced, hands the call on, or tests classes")
    if _steps.is_bypassed(model):
        raise LeftAlone(f"the forward of {name} was replaced on the instance; patch first")
    if not any(getattr(node, "attr", None) == path[0] for node in ast.walk(method.tree)):
        raise LeftAlone(f"the forward of {name} does not call its head")
    place = method.parameters.index("labels") - 1 if "labels" in method.parameters else None
    step = FusedHead(
        path, place, "loss_function" in method.names, "CrossEntropyLoss" in _names(model, path)
    )
    _steps.align_parameters(model.get_output_embeddings())
    _steps.install(model, step)
    return step


def _why_not_fused(model: Any, step: FusedHead) -> str | None:
    names = _names(model, step.path)
    if step.labels_place is None or names.isdisjoint(
        ("loss_function", "CrossEntropyLoss", "cross_entropy")
    ):
        return f"{type(model).__name__} computes no cross-entropy in its forward"
    if not _has_stock_loss(model, step.uses_loss_function):
        return "the model has a loss_function of its own"
    head = model.get_output_embeddings()
    return _why_unreachable(model, step.path) or why_no_product(head.weight, is_loss=True)


def install(model: PreTrainedModel) -> str:
    if _trl.has_head(model):
        with contextlib.suppress(LeftAlone):  # for the calls that TRL hands on
            attach(model)
        return _trl.describe(model)
    step = attach(model)
    if reason := _why_not_fused(model, step):
        raise LeftAlone(reason)
    unless = ", unless compiled" if step.makes_criterion else ""
    return (
        f"fused with {'.'.join(step.path)}{unless}; the logits are computed only if they are used"
    )
