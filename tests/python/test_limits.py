"""Inputs that take no memory, so that nothing else bounds the time of a call."""

import numpy
import pytest
import torch

import epifuse
import epifuse.torch as ef

HUGE = 2**40


def repeated(*shape):
    return torch.ones(()).expand(shape)


LABELS = torch.zeros(1, dtype=torch.long)
ONE = repeated(1, 1, 1, 1)

REFUSED = {
    "linear": lambda: ef.linear(repeated(1, HUGE), repeated(1, HUGE)),
    "linear_gated": lambda: ef.linear_gated(*[repeated(1, HUGE)] * 3),
    "linear_logsumexp": lambda: ef.linear_logsumexp(repeated(1, 1), repeated(HUGE, 1)),
    "logsumexp": lambda: ef.logsumexp(repeated(1, HUGE), -1),
    "cross_entropy": lambda: ef.cross_entropy(repeated(1, HUGE), LABELS),
    "tokens": lambda: ef.cross_entropy(repeated(HUGE, 2), LABELS.expand(HUGE)),
    "keys": lambda: ef.attention(ONE, *[repeated(1, 1, HUGE, 1)] * 2),
    "two axes": lambda: ef.attention(repeated(1, 1, 1, 2**20), *[repeated(1, 1, 2**20, 2**20)] * 2),
    "empty keys": lambda: ef.attention(ONE[..., :0], *[torch.empty(1, 1, HUGE, 0)] * 2),
    "parts": lambda: ef.merge_attention(repeated(HUGE, 1, 1), repeated(HUGE, 1)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_endless_repeats_are_refused(name):
    with pytest.raises(ValueError, match=r"2\^38"):
        REFUSED[name]()


def test_a_huge_batch_of_nothing_is_empty():
    empty = numpy.empty((HUGE, 1, 1, 0), numpy.float32)
    assert epifuse.attention(empty, empty, empty).shape == empty.shape
