"""transformers' masks in the compact forms of `attention`: a band, lengths and starts.

For a patched model, the mask functions of "sdpa" and "eager" return a deferred mask. Our attention
reads its compact form, and everybody else gets the stock mask.
"""

import ast
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionMaskInterface, masking_utils
from transformers.utils.import_utils import is_tracing

from . import _rules, _sequences, _steps, _structure
from ._deferred import Arguments, Deferred, Keywords, conversion, defer, placeholder
from ._devices import why_no_kernels, why_sdpa
from ._guard import Stock, is_defined_in, is_dense, is_watched_globally
from ._steps import Forward

_BUILDERS = {"sdpa": "sdpa_mask", "eager": "eager_mask"}
_EXTENTS = ("batch_size", "q_length", "kv_length")
_STOCK = Stock(*((masking_utils, name) for name in ("sdpa_mask", "padding_mask_function")))


class Visibility(NamedTuple):
    """Which keys each query sees."""

    causal_offset: int | None = None
    window: int | None = None
    bottom_right: bool = False
    key_lengths: Tensor | None = None
    key_mask: Tensor | None = None  # [B, 1, 1, K]
    starts: Tensor | None = None  # of sequences, among the B * Q tokens of the batch
    longest: int | None = None
    may_see_nothing: bool = False  # a query in the padding may have no key at all

    def but(self, **changes: Any) -> "Visibility":
        """PyTorch 2.11 cannot return what `_replace` makes from a compiled graph."""
        return Visibility(**{**dict(zip(Visibility._fields, self, strict=True)), **changes})


class _Unchanged(Deferred):
    """Stays deferred through the steps that leave a tensor as it is."""

    def absorb(self, function: Any, arguments: Arguments, keywords: Keywords) -> Any:
        if function == Tensor.requires_grad.__get__:  # type: ignore[attr-defined]
            return False
        is_same = (
            function is Tensor.detach
            or conversion(self, function, arguments, keywords) is self.dtype
            or (function is Tensor.view and self.dim() == 2 and arguments == (self.shape[0], -1))
        )
        return self if is_same else NotImplemented


class Mask(_Unchanged):
    """[B, 1, Q, K]."""

    visibility: Visibility

    def describes(self, q: Tensor, k: Tensor) -> bool:
        """False if it is to be broadcast, or once somebody has written to it."""
        if self.shape != (q.shape[0], 1, q.shape[2], k.shape[2]):
            return False
        if self._value is None:
            return True
        return not torch.compiler.is_compiling() and self._value._version == 0

    def dense(self) -> Tensor:
        """A compiled layer must not keep it, since checkpointing allows no such side effect."""
        is_local = self._value is None and torch.compiler.is_compiling()
        return self.compute() if is_local else self.materialize()


class _NoPadding(_Unchanged):
    """[B, S] of ones."""


def _packed(band: Visibility, rule: _rules.Rule, batch: int, length: int) -> Visibility | None:
    numbers: Any = rule.sequences
    if numbers.shape != (batch, length):
        return None
    is_traced = is_tracing(numbers)
    if is_traced and not torch.compiler.is_compiling():  # a captured graph cannot count them
        return None
    steps = numbers.diff()
    starts = _sequences.starts(steps == 0)
    if is_traced:
        return band.but(starts=starts, longest=length)
    is_irregular = steps < 0
    if rule.positions is not None:
        is_irregular |= (steps == 0) & (rule.positions.diff() != 1)
    longest, irregular = torch.stack([starts.diff().max(), is_irregular.sum()]).tolist()
    return None if irregular else band.but(starts=starts, longest=longest)


def _padded(band: Visibility, real: Tensor, is_square: bool) -> Visibility:
    """`real` is [B, K], and false for padding."""
    general = band.but(key_mask=real[:, None, None], may_see_nothing=True)
    if is_tracing(real):
        return general
    batch, length = real.shape
    counts, firsts = real.sum(1), real.byte().argmax(1)
    places = torch.arange(length, device=real.device) - firsts[:, None]
    spans = (places >= 0) & (places < counts[:, None])
    facts = torch.stack([counts.min(), (spans != real).sum(), firsts.max(), real[:, 0].sum()])
    fewest, holes, left_padding, real_at_start = facts.tolist()
    if fewest == length:
        return band
    is_causal = band.causal_offset is not None
    reach = length if band.window is None else band.window - (band.causal_offset or 0)
    blind = length - fewest >= min(reach, length) or (is_causal and real_at_start < batch)
    if not (holes or left_padding):
        return band.but(key_lengths=counts, may_see_nothing=blind)
    if holes or not is_square or band.causal_offset != 0:
        return general.but(may_see_nothing=blind)
    # Each row becomes two sequences: its left padding, which has no keys, and the rest.
    rows = torch.arange(batch, device=real.device) * length
    starts = torch.stack([rows, rows + firsts], 1).flatten()
    return band.but(
        key_lengths=torch.stack([torch.zeros_like(counts), counts], 1).flatten(),
        starts=functional.pad(starts, (0, 1), value=batch * length),
        longest=length,
        may_see_nothing=True,
    )


def _of_length(real: Tensor, keys: int) -> Tensor:
    """A copy, in which the keys that it does not reach are padding."""
    return functional.pad(real, (0, keys - real.shape[1]))


def _cached(
    band: Visibility, real: Tensor | None, shape: tuple[int, int, int], filled: Any, device: Any
) -> Visibility:
    """For queries that are the last of the `filled` keys of a cache.

    A static cache has room for more, and counts on the device: `filled` is then a tensor.
    """
    batch, queries, keys = shape
    lengths = None
    if isinstance(filled, Tensor):
        lengths = filled.expand(batch)
    elif filled != keys:
        lengths = torch.full((batch,), filled, device=device)
    band = band.but(bottom_right=True, key_lengths=lengths)
    if real is None:
        return band
    blind = True
    if not is_tracing(real):
        filled = int(filled)
        if filled <= real.shape[1] and real[:, :filled].all():
            return band
        blind = filled > real.shape[1] or not real[:, filled - queries : filled].all()
    return band.but(key_mask=_of_length(real, keys)[:, None, None], may_see_nothing=blind)


def _visibility(rule: _rules.Rule, real: Tensor | None, arguments: Keywords) -> Visibility | None:
    """A window on both sides is a causal rule that is shifted past the diagonal."""
    shape = batch, queries, keys = [arguments[name] for name in _EXTENTS]
    window = None if rule.before is None else rule.before + (rule.after or 0) + 1
    band, first_key = Visibility(rule.after, window), arguments.get("kv_offset", 0)
    filled = arguments.get("q_offset", 0) + (queries - first_key)
    is_square = not isinstance(filled, Tensor) and filled == keys and queries == keys
    if rule.sequences is not None:
        is_alone = is_square and real is None and first_key == 0
        return _packed(band, rule, batch, keys) if is_alone else None
    if real is not None:
        real = real[:, first_key : first_key + keys]
    if is_square or rule.after is None:
        return band if real is None else _padded(band, _of_length(real, keys), is_square)
    if rule.after != 0 or (not isinstance(filled, Tensor) and filled > keys):
        return None
    return _cached(band, real, tuple(shape), filled, arguments["device"])


def _is_skipped(name: str, real: Tensor | None, arguments: Keywords) -> bool:
    """Whether the stock function gives None, which leaves the rule to the module's `is_causal`."""
    queries, keys, window = (
        arguments["q_length"],
        arguments["kv_length"],
        arguments.get("local_size"),
    )
    offsets = arguments.get("q_offset", 0), arguments.get("kv_offset", 0)
    may_skip = name == "sdpa" and arguments.get("allow_is_causal_skip", True)
    may_skip_both_ways = arguments.get("allow_is_bidirectional_skip")
    if may_skip or may_skip_both_ways:
        real = masking_utils.prepare_padding_mask(real, keys, offsets[1])
    if may_skip and masking_utils._ignore_causal_mask_sdpa(real, queries, keys, *offsets, window):
        return True
    if may_skip_both_ways:
        return bool(masking_utils._ignore_bidirectional_mask_sdpa(real, keys, window))
    return False


def _mask(name: str, stock: Callable[..., Any], /, *positional: Any, **arguments: Any) -> Any:
    real = arguments.get("attention_mask")
    if isinstance(real, _NoPadding) and real._value is None:
        real = arguments["attention_mask"] = None
    if (
        id(arguments.get("config")) not in _configs
        or positional
        or not all(each in arguments for each in (*_EXTENTS, "mask_function", "dtype", "device"))
        or (
            real is not None
            and not (is_dense(real) and real.ndim == 2 and real.dtype is torch.bool)
        )
        or not _STOCK.is_intact()
        or is_watched_globally()
    ):
        return stock(*positional, **arguments)
    batch, queries, keys = (arguments[each] for each in _EXTENTS)
    device, dtype = torch.device(arguments["device"]), arguments["dtype"]
    is_slower = why_sdpa(device, dtype) if name == "sdpa" else why_no_kernels(device, dtype)
    rule = None if is_slower else _rules.read(arguments)
    if rule is None or not (queries and keys) or (real is not None and real.shape[0] != batch):
        return stock(**arguments)
    if _is_skipped(name, real, arguments):
        return None
    visibility = _visibility(rule, real, arguments)
    if visibility is None:
        return stock(**arguments)

    # A static cache counts on in place, and a caller may refill their padding mask.
    now = {
        key: each.clone() if isinstance(each, Tensor) else each for key, each in arguments.items()
    }
    like = placeholder((batch, 1, queries, keys), torch.bool if name == "sdpa" else dtype, device)
    if not is_dense(like):  # under a mode that makes fake tensors
        return stock(**arguments)
    mask = defer(Mask, like, stock, **now)
    mask.visibility = visibility
    return mask


# The configurations of the patched models, by id. A mask function is told nothing else of a model.
_configs: dict[int, "weakref.ref[Claim]"] = {}


class Claim:
    """While it lives, masks that are made for this configuration are deferred."""

    def __init__(self, config: object) -> None:
        self._config, key = config, id(config)
        _configs[key] = weakref.ref(self, lambda _, configs=_configs: configs.pop(key, None))  # type: ignore[misc]

    def __reduce__(self) -> tuple[Any, ...]:
        return claim, (self._config,)


def claim(config: object) -> Claim:
    for name, builder in _BUILDERS.items():
        current = AttentionMaskInterface._global_mapping[name]
        if is_defined_in(current, "transformers") and current.__name__ == builder:
            AttentionMaskInterface.register(name, functools.partial(_mask, name, current))
    known = _configs.get(id(config))
    return (known and known()) or Claim(config)


class Unpacked(NamedTuple):
    """A batch without position_ids cannot be packed, which a mask function has no way to see.

    transformers would look at the positions that it made up itself: that waits for the device, and
    under torch.compile it concludes that every batch may be packed. A padding mask stops it.
    """

    def run(self, forward: Forward, backbone: Any, /, *arguments: Any, **keywords: Any) -> Any:
        tokens: Any = arguments[0] if arguments else keywords.get("input_ids")
        tokens = keywords.get("inputs_embeds") if tokens is None else tokens
        given = ("attention_mask", "position_ids", "cache", "past_key_values")
        builders = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
        name = backbone.config._attn_implementation
        if (
            name in _BUILDERS
            and getattr(builders[name], "func", None) is _mask
            and len(arguments) <= 1
            and is_dense(tokens)
            and tokens.dim() == 2 + tokens.is_floating_point()
            and all(keywords.get(each) is None for each in given)
        ):
            shape, settings = tokens.shape[:2], {"dtype": torch.bool, "device": tokens.device}
            like = placeholder(shape, **settings)
            keywords["attention_mask"] = defer(_NoPadding, like, torch.ones, shape, **settings)
        return forward(backbone, *arguments, **keywords)


@functools.cache
def _only_makes_masks(forward: Forward) -> bool:
    """Whether a forward counts its own positions, and only makes masks of its padding mask."""
    method = _structure.read(forward)
    if method is None or "arange" not in method.names or "position_ids" not in method.parameters:
        return False
    builders = {"create_causal_mask", "create_sliding_window_causal_mask"}
    if method.parameters[1:2] != ["input_ids"] or builders.isdisjoint(method.names):
        return False
    given_to_builder = {
        keyword
        for call in ast.walk(method.tree)
        if isinstance(call, ast.Call)
        and {"config", "inputs_embeds"} <= {each.arg for each in call.keywords}
        for keyword in call.keywords
    }
    return "attention_mask" in method.parameters and all(
        parent in given_to_builder
        or isinstance(parent, (ast.Dict, ast.NamedExpr))
        or (isinstance(parent, ast.Attribute) and parent.attr in ("ndim", "view"))
        or ast.unparse(parent).startswith(("attention_mask is not None", "self.warn_if_padding"))
        for _, parent in method.uses("attention_mask")
    )


def install(backbone: nn.Module) -> None:
    is_free = _steps.step_of(backbone) is None and not _steps.is_bypassed(backbone)
    if is_free and _only_makes_masks(_steps.stock_forward(backbone)):
        _steps.install(backbone, Unpacked())
