"""The drop-ins on PyTorch's own samples, dense and not, forward and backward."""

import pytest
import torch

import epifuse.torch as ef
from layers import normed
from opinfo import check_sample, find

DROP_INS = [
    ("softmax", ""),
    ("softmax", "with_dtype"),
    ("log_softmax", ""),
    ("log_softmax", "with_dtype"),
    ("logsumexp", ""),
    ("nn.functional.glu", ""),
    ("nn.functional.rms_norm", ""),
    ("nn.functional.layer_norm", ""),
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


def centred_layer_norm(x, shape, weight=None, bias=None, eps=1e-5):
    """PyTorch's own scales before it centres, which is too coarse as well."""
    y = normed(x.flatten(-len(shape)), ef.Norm(epsilon=eps, centered=True)).view(x.shape)
    return y if weight is None else y * weight + bias


FINER = {"logsumexp": shifted_logsumexp, "nn.functional.layer_norm": centred_layer_norm}


@pytest.mark.filterwarnings("ignore:.*``options`` ignored")
@pytest.mark.parametrize(("name", "variant"), DROP_INS)
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str
)
def test_samples(device, name, variant, dtype):
    info = find(name, variant)
    theirs = FINER.get(name, info.op)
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


@pytest.mark.parametrize("name", ["linear_cross_entropy", "rms_norm"])
def test_what_pytorch_refuses(device, name):
    for error in find(f"nn.functional.{name}").error_inputs(device):
        sample = error.sample_input
        with pytest.raises(ValueError, match=r"linear|cross_entropy|rms_norm"):
            drop_in(name)(sample.input, *sample.args, **sample.kwargs)
