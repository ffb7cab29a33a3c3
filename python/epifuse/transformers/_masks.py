"""transformers' masks in the compact forms of `attention`: a causal rule, lengths and starts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers.utils.import_utils import is_tracing

from ..torch._operators import unknown_size


class Visibility(NamedTuple):
    """Which keys each query sees. It travels through the model in place of a [B, 1, Q, K] mask."""

    window: int | None = None
    bottom_right: bool = False  # or else the causal rule starts at the top left
    key_lengths: Tensor | None = None
    key_mask: Tensor | None = None  # [B, 1, 1, K]
    starts: Tensor | None = None  # of sequences, among the B * Q tokens of the batch
    longest: int | None = None

    @property
    def is_only_causal(self) -> bool:
        tensors = (self.key_lengths, self.key_mask, self.starts)
        return not self.bottom_right and all(tensor is None for tensor in tensors)

    @property
    def ndim(self) -> int:
        """Tells transformers that this is no padding mask, when `generate` hands it back."""
        return 4


class OneSequenceEach(NamedTuple):
    """Stands in for the padding mask of a batch that is neither padded nor packed."""

    shape: tuple[int, ...]

    @property
    def ndim(self) -> int:
        return 4


# An operator, because torch.compile would break the graph at a result of unknown size.
@torch.library.custom_op(
    "epifuse::sequence_starts", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _sequence_starts(is_first: Tensor) -> Tensor:
    return functional.pad(is_first.flatten(), (0, 1), value=True).nonzero().flatten()


@_sequence_starts.register_fake
def _(is_first: Tensor) -> Tensor:
    return is_first.new_empty(unknown_size(), dtype=torch.int64)


def packed(
    sees: Callable[..., Tensor], batch: int, length: int, window: int | None, device: torch.device
) -> Visibility:
    """A sequence starts at each token that does not see the one before it."""
    rows = torch.arange(batch, device=device)[:, None]
    tokens = torch.arange(1, length, device=device)[None]
    continues = sees(rows, rows.new_zeros(()), tokens, tokens - 1).expand(batch, -1)
    starts = _sequence_starts(functional.pad(~continues, (1, 0), value=True))
    longest = length if is_tracing(starts) else int(starts.diff().max())
    return Visibility(window, starts=starts, longest=longest)


def padded(real: Tensor, window: int | None) -> Visibility:
    """For as many keys as queries. `real` is [B, S], and false for padding."""
    general = Visibility(window, key_mask=real[:, None, None])
    if is_tracing(real):
        return general
    batch, length = real.shape
    counts, firsts = real.sum(1), real.byte().argmax(1)
    places = torch.arange(length, device=real.device) - firsts[:, None]
    spans = (places >= 0) & (places < counts[:, None])
    facts = torch.stack([real.all(), (spans != real).any(), firsts.any()])
    is_full, has_holes, is_left_padded = facts.tolist()
    if is_full:
        return Visibility(window)
    if has_holes:
        return general
    if not is_left_padded:
        return Visibility(window, key_lengths=counts)
    # Each row becomes two sequences: its left padding, which has no keys, and the rest.
    rows = torch.arange(batch, device=real.device) * length
    starts = torch.stack([rows, rows + firsts], 1).flatten()
    return Visibility(
        window,
        key_lengths=torch.stack([torch.zeros_like(counts), counts], 1).flatten(),
        starts=functional.pad(starts, (0, 1), value=batch * length),
        longest=length,
    )


def cached(
    real: Tensor | None,
    batch: int,
    keys: int,
    filled: Any,
    window: int | None,
    device: torch.device,
) -> Visibility:
    """For queries that are the last of the `filled` keys of a cache with room for `keys`.

    A static cache counts on the device, and `filled` is then a tensor.
    """
    lengths = None
    if isinstance(filled, Tensor) or filled != keys:
        lengths = torch.zeros(batch, dtype=torch.int64, device=device) + filled
    if real is not None and not is_tracing(real):
        spare = torch.arange(keys, device=device) >= filled
        real = None if (real | spare).all() else real
    key_mask = None if real is None else real[:, None, None]
    return Visibility(window, bottom_right=True, key_lengths=lengths, key_mask=key_mask)
