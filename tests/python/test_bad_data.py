"""What only a kernel can find wrong stops a PyTorch program, as PyTorch's own operators do."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import epifuse.torch as ef

PRELUDE = """
import torch
import epifuse.torch as ef
x, weight = torch.randn(64, 32).cuda().bfloat16(), torch.randn(1000, 32).cuda().bfloat16()
labels, q = torch.arange(937, 1001).cuda(), x[None, None]
starts = torch.tensor([0, 40, 20, 64]).cuda()
lse = torch.full((64,), 1e8).cuda()
"""

# Each with words of its assertion.
PROGRAMS = {
    "ef.linear_cross_entropy(x, weight.requires_grad_(), labels).backward()": "every label",
    "ef.linear_logprobs(x.float(), weight.float(), labels)": "every label",
    "ef.cross_entropy(x @ weight.T, labels)": "every label",
    "ef.cross_entropy(x, labels - 968)": "every label",
    "ef.cross_entropy(x.double(), labels)": "every label",
    "torch.compile(ef.cross_entropy, backend='aot_eager')(x, labels)": "every label",
    "ef.attention(q, q, q, query_starts=starts, key_starts=starts)": "starts do not decrease",
    "ef.attention(q[:, :, :1], q, q, key_lengths=labels[:1])": "key_lengths",
    "ef.linear_exp(x, weight, lse)": "remainder",
    "ef.merge_attention([x, x], [lse, lse])": "remainder",
    "ef.experts(x, labels[:, None] - 938, x[:, :1], *[x.view(2, 32, 32)] * 3)": "of an expert",
}


def test_the_program_stops_with_the_cause(cuda):
    """An assertion ends its context, so each has a process of its own."""

    def run(program):
        source = f"{PRELUDE}{program}\ntorch.cuda.synchronize()"
        command = [sys.executable, "-c", source]
        return subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)

    with ThreadPoolExecutor(5) as pool:
        for (program, words), ended in zip(PROGRAMS.items(), pool.map(run, PROGRAMS), strict=True):
            assert "device-side assert" in ended.stderr, program
            assert words in ended.stderr + ended.stdout, program


def attend_in_two_parts(device, **options):
    q, k, v = (torch.randn(1, 1, length, 16, device=device) for length in (1, 100, 100))
    bias = torch.full((100,), -1e9, device=device)
    parts = [
        ef.attention(q, k[:, :, part], v[:, :, part], bias=bias[part], return_lse=True, **options)
        for part in (slice(0, 90), slice(90, 100))
    ]
    return ef.attention(q, k, v, bias=bias), *zip(*parts, strict=True)


def test_parts_under_a_huge_bias_merge_with_their_remainders(device):
    whole, ys, lses, remainders = attend_in_two_parts(device, return_remainder=True)
    torch.testing.assert_close(ef.merge_attention(ys, lses, lse_remainders=remainders)[0], whole)


def test_parts_under_a_huge_bias_are_refused_without_them():
    _, ys, lses = attend_in_two_parts("cpu")
    with pytest.raises(ValueError, match="remainder"):
        ef.merge_attention(ys, lses)
