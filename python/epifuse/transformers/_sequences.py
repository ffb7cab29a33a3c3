"""Where the sequences of a packed batch start, for attention and for `logprobs` alike.

A batch of [B, S] tokens says so by positions that restart, by `cu_seq_lens_q`, or by both. Starts
count through the rows laid end to end, finish with B * S, and may repeat.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..torch._operators import unknown_size


# An operator, because torch.compile would break the graph at a result of unknown size.
@torch.library.custom_op(
    "epifuse::sequence_starts", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _sequence_starts(is_first: Tensor) -> Tensor:
    return functional.pad(is_first.flatten(), (0, 1), value=True).nonzero().flatten()


@_sequence_starts.register_fake
def _(is_first: Tensor) -> Tensor:
    return is_first.new_empty(unknown_size(), dtype=torch.int64)


def starts(continues: Tensor) -> Tensor:
    """`continues` is [B, S - 1]: whether the next token is of the same sequence."""
    found: Tensor = _sequence_starts(functional.pad(~continues, (1, 0), value=True))
    return found


def stated(keywords: Mapping[str, Any]) -> Tensor | None:
    """The starts that a call states. Continuous batching's are already in its mask."""
    given = keywords.get("cu_seq_lens_q")
    return given if isinstance(given, Tensor) and "read_index" not in keywords else None


def merged(given: Tensor, others: Tensor | None, batch: int, length: int) -> Tensor:
    """The stated starts with the others, or with those of the rows. It waits for no device."""
    if others is None:
        others = torch.arange(batch + 1, device=given.device) * length
    return torch.cat([given.to(others.device, torch.int64), others]).sort().values


def numbers(given: Tensor, batch: int, length: int, device: torch.device) -> Tensor:
    """[B, S]: the number of each token's sequence."""
    tokens = torch.arange(batch * length, device=device).view(batch, length)
    return torch.bucketize(tokens, given.to(device, torch.int64), right=True)
