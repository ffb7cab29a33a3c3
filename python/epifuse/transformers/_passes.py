"""What the layers share during one pass of a model beside a cache.

Decoding is bound by the host, and the guard would find the same things for most layers. So one
layer leads: its call is examined in full. A layer that is like it, and is given its result and its
other arguments, follows. It checks only its own modules and its own part of the cache.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..torch._eager import is_any_autocast
from ._caches import Place
from ._deferred import Arguments, Keywords
from ._masks import Mask


class Leader(NamedTuple):
    likeness: Any
    mask: Any
    cache: Any
    place: Place
    fields: Keywords  # of the attention block


def _circumstances(arguments: Arguments, keywords: Keywords) -> tuple[Any, ...]:
    """Of a layer's call, but for its input."""
    ids = map(id, (*arguments[1:], *keywords.values()))
    return torch.is_grad_enabled(), is_any_autocast(), *keywords, *ids


class Pass:
    is_captured = False

    def __init__(self) -> None:
        self.leader: Leader | None = None
        self.result: Tensor | None = None  # of the last layer that led or followed
        self._circumstances: Any = None
        self._kept: Any = None  # the leader's arguments, so that nothing else can get their ids
        self._ranges: dict[tuple[int, int, torch.device], Tensor] = {}

    def lead(self, leader: Leader | None, arguments: Arguments, keywords: Keywords) -> None:
        self.leader, self._circumstances = leader, _circumstances(arguments, keywords)
        self._kept = arguments, keywords

    def leader_for(self, arguments: Arguments, keywords: Keywords) -> Leader | None:
        """None beside a mask with values, to which somebody may have written."""
        leader = self.leader
        if leader is None or not arguments or arguments[0] is not self.result:
            return None
        if not (leader.mask is None or (type(leader.mask) is Mask and leader.mask.is_deferred)):
            return None
        return leader if _circumstances(arguments, keywords) == self._circumstances else None

    def arange(self, start: int, stop: int, device: torch.device) -> Tensor:
        found = self._ranges.get((start, stop, device))
        if found is None:
            found = self._ranges[start, stop, device] = torch.arange(start, stop, device=device)
        return found

    def count(self, counter: Tensor, tokens: int) -> None:
        """Tells one layer of a static cache of the tokens that a block has written into it."""
        counter.add_(tokens)

    def run(self, block: Callable[[Keywords], Tensor], fields: Keywords) -> Tensor:
        return block(fields)


_current: ContextVar[Pass | None] = ContextVar("epifuse_pass", default=None)
current = _current.get


@contextlib.contextmanager
def opened(new: Pass) -> Iterator[None]:
    """A pass that is being captured has been opened already, outside the model."""
    outer = _current.get()
    token = _current.set(outer if outer and outer.is_captured else new)
    try:
        yield
    finally:
        _current.reset(token)
