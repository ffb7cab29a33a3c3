"""The drop-ins on PyTorch's own samples, dense and not, forward and backward."""

import pytest
import torch

import epifuse.torch as ef
from opinfo import check_sample, find

DROP_INS = [
    ("softmax", ""),
    ("softmax", "with_dtype"),
    ("log_softmax", ""),
    ("log_softmax", "with_dtype"),
    ("logsumexp", ""),
    ("nn.functional.glu", ""),
    ("nn.functional.cross_entropy", ""),
    ("nn.functional.linear_cross_entropy", ""),
    ("nn.functional.linear_cross_entropy", "chunked"),
    ("nn.functional.linear_cross_entropy", "chunked_none"),
]


def drop_in(name):
    return getattr(ef, name.rpartition(".")[2])


def shifted_logsumexp(x, dim, keepdim):
    """For large inputs, the gradient of PyTorch's own is too coarse to check f64 against."""
    return (x - x.detach().amax(dim, True)).logsumexp(dim, keepdim) + x.detach().amax(dim, keepdim)


@pytest.mark.filterwarnings("ignore:.*``options`` ignored")
@pytest.mark.parametrize(("name", "variant"), DROP_INS)
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str
)
def test_samples(device, name, variant, dtype):
    info = find(name, variant)
    theirs = shifted_logsumexp if name == "logsumexp" else info.op
    count = 0
    for sample in info.sample_inputs(device, dtype, requires_grad=True):
        for form in sample, sample.noncontiguous():
            check_sample(drop_in(name), theirs, form, dtype, ignored=["options"])
        count += 1
    assert count > 4


@pytest.mark.parametrize(("name", "variant"), [("logsumexp", ""), ("softmax", "with_dtype")])
@pytest.mark.parametrize("dtype", [torch.int64, torch.bool], ids=str)
def test_samples_of_integers(device, name, variant, dtype):
    info = find(name, variant)
    for sample in info.sample_inputs(device, dtype):
        args = (sample.input, *sample.args)
        y, stock = (f(*args, **sample.kwargs) for f in (drop_in(name), info.op))
        torch.testing.assert_close(y, stock)


def test_what_pytorch_refuses(device):
    info = find("nn.functional.linear_cross_entropy")
    for error in info.error_inputs(device):
        sample = error.sample_input
        with pytest.raises(ValueError, match=r"linear|cross_entropy"):
            ef.linear_cross_entropy(sample.input, *sample.args, **sample.kwargs)
