"""The two front ends agree with each other, and use one word for one thing."""

import inspect

import numpy
import pytest
import torch

import epifuse
import epifuse.torch as ef

SHARED = sorted(set(epifuse.__all__) & set(ef.__all__))
DROP_INS = ("softmax", "log_softmax", "logsumexp", "glu", "cross_entropy", "linear_cross_entropy")
DROP_INS += ("rms_norm", "layer_norm")
ONLY_FOR_TENSORS = {
    "out_dtype",
    "return_remainder",
    "return_prediction",
    "return_mean_logit",
    "return_kv",
    "recompute",
    "shard",
    "_contiguous_dq_dk",
}


def parameters(module, name):
    return inspect.signature(getattr(module, name)).parameters


def is_common(name):
    return (
        name not in ONLY_FOR_TENSORS and name not in ("out", "stream") and not name.endswith("_out")
    )


@pytest.mark.parametrize("name", SHARED)
def test_same_parameters(name):
    arrays, tensors = (
        [(each.name, each.kind, each.default) for each in found.values() if is_common(each.name)]
        for found in (parameters(epifuse, name), parameters(ef, name))
    )
    if name not in DROP_INS:
        assert arrays == tensors
        return
    renamed = {"x": "input", "logits": "input", "axis": "dim"}
    assert {renamed.get(each[0], each[0]) for each in arrays} <= {each[0] for each in tensors}


@pytest.mark.parametrize("name", SHARED)
def test_remainder_in_both_or_neither(name):
    has_keyword = "return_remainder" in parameters(ef, name)
    assert has_keyword == ("remainder_out" in parameters(epifuse, name))


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "linear_softmax"])
def test_remainder_of_a_softmax(name):
    x = torch.full((4,), 1e8)
    arguments = (torch.ones(1), x[:, None]) if name == "linear_softmax" else (x, 0)
    _, lse, remainder = getattr(ef, name)(*arguments, return_remainder=True)
    assert (lse.item(), remainder.item()) == (1e8, pytest.approx(numpy.log(4)))


def test_remainder_of_merged_arrays():
    lses, remainder = numpy.full((4, 1), 1e8, "float32"), numpy.empty(1, "float32")
    epifuse.merge_attention(lses[..., None], lses, lse_remainders=lses * 0, remainder_out=remainder)
    assert remainder == pytest.approx(numpy.log(4))


@pytest.mark.parametrize("divisor", [8, 8.0, numpy.float32(8), numpy.array(8)], ids=repr)
def test_divisor_of_arrays(divisor):
    x, target = numpy.zeros((2, 4), "float32"), numpy.arange(2)
    expected = pytest.approx(numpy.log(4) / 4)
    assert epifuse.cross_entropy(x, target, divisor=divisor) == expected
    assert epifuse.linear_cross_entropy(x, x.T @ x, target, divisor=divisor) == expected
