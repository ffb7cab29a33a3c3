"""FlopCounterMode counts for each operator what it counts for the same thing in plain PyTorch."""

import itertools
import subprocess
import sys

import torch
from torch.utils.flop_counter import FlopCounterMode

import epifuse.torch as ef
from cases import BY_NAME, as_tuple, each_case


def flops(function, inputs, output=0):
    """Of the forward pass, and of the backward pass from one output."""
    with FlopCounterMode(display=False) as forward:
        y = as_tuple(function(*inputs))[output]
    with FlopCounterMode(display=False) as backward:
        if y.requires_grad:
            y.sum().backward()
    return forward.get_total_flops(), backward.get_total_flops()


# PyTorch counts nothing for its products with a vector.
@each_case(*(name for name, case in BY_NAME.items() if not case.shapes.startswith("K ")))
def test_as_the_composed_form(case):
    inputs = case.inputs("cpu", torch.float32)
    for wanted in itertools.product([False, True], repeat=len(inputs)):
        inputs = [t.detach().requires_grad_(w) for t, w in zip(inputs, wanted, strict=True)]
        assert flops(case.ours, inputs) == flops(case.plain, inputs), wanted


def test_attention_from_its_lse_alone():
    q, k, v = (torch.randn(2, 3, 5, 8, requires_grad=True) for _ in range(3))
    one_product = 2 * 2 * 3 * 5 * 5 * 8
    counts = flops(lambda *t: ef.attention(*t, return_lse=True), (q, k, v), output=1)
    assert counts == (2 * one_product, 2 * one_product)


def test_packed_sequences_count_one_by_one():
    q, starts = torch.randn(1, 2, 12, 8, requires_grad=True), torch.tensor([0, 5, 12])
    packed = flops(lambda q: ef.attention(q, q, q, query_starts=starts, key_starts=starts), [q])
    apart = [flops(lambda q: ef.attention(q, q, q), [part]) for part in q.split([5, 7], 2)]
    assert packed == tuple(map(sum, zip(*apart, strict=True)))


LATE_IMPORT = """
import sys, torch, epifuse.torch as ef
assert not {"torch.utils.flop_counter", "torch.distributed.tensor"} & {*sys.modules}
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    ef.linear(torch.ones(3, 4), torch.ones(5, 4))
assert counter.get_total_flops() == 120
"""


def test_the_counter_may_be_imported_after_us():
    subprocess.run([sys.executable, "-c", LATE_IMPORT], check=True)
