"""epifuse.torch: outputs and gradients against f64, and bad input."""

import math
from functools import partial

import pytest
import torch

import epifuse
import epifuse.torch as ef
from cases import ACTIVATIONS, Case, as_tuple, assert_near, check, each_case, each_operator, z

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


@each_case()
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("general", [False, True], ids=["default", "general"])
def test_matches_f64(device, case, dtype, general):
    with epifuse.options(force_general=general):
        check(case, case.inputs(device, dtype, m=70, n=139, k=40, requires_grad=True))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(device, name):
    case = Case(
        name, "MK NK N", partial(ef.linear, activation=name), lambda *t: ACTIVATIONS[name](z(*t))
    )
    check(case, case.inputs(device, torch.float32, m=9, n=33, k=8, requires_grad=True))


def reversed_axes(tensor):
    axes = list(reversed(range(tensor.dim())))
    return tensor.permute(axes).contiguous().permute(axes)


def every_other_from_the_second(tensor):
    return torch.stack([torch.full_like(tensor, math.nan), tensor], -1)[..., 1]


def one_row_repeated(tensor):
    return tensor[:1].expand(tensor.shape)


def lazily_negated(tensor):
    return torch._neg_view(-tensor)


@each_operator
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "view", [reversed_axes, every_other_from_the_second, one_row_repeated, lazily_negated]
)
def test_views(device, case, dtype, view):
    inputs = case.inputs(device, dtype, m=24, n=40, k=16)
    views = [view(tensor) for tensor in inputs]
    if view is one_row_repeated and "softmax-log" in case.name:
        # With equal rows of the weight, dx cancels to far below its terms, whose size assert_near
        # takes from the result. The C tests, which know the terms, have that case.
        views[1] = inputs[1]
    if view is one_row_repeated and case.name == "attention-block":  # likewise
        views[1:] = inputs[1:]
    check(case, [tensor.detach().requires_grad_() for tensor in views])


@each_case("linear", "softmax-lse", "exp-rows", "rows", "glu", "mlp", "logprobs")
@pytest.mark.parametrize("empty", ["m", "k"])
def test_empty(device, case, empty):
    check(case, case.inputs(device, torch.float32, requires_grad=True, **{empty: 0}))


@each_case("softmax-lse", "softmax-log-lse")
def test_lse_is_f32_beside_16_bits(device, case):
    inputs = case.inputs(device, torch.bfloat16)
    y, lse = case.ours(*inputs)
    assert (y.dtype, lse.dtype) == (torch.bfloat16, torch.float32)
    assert_near(lse, case.plain(*(t.double() for t in inputs))[1], torch.float32)


@pytest.mark.parametrize("function", [ef.linear, ef.linear_softmax])
def test_f32_bias_and_output_beside_16_bits(device, function):
    x, weight = (torch.randn(rows, 16, device=device).bfloat16() / 2 for rows in (5, 24))
    bias = torch.randn(24, device=device, requires_grad=True)
    y = function(x, weight, bias, out_dtype=torch.float32)
    exact = z(x.double(), weight.double(), bias.double())
    assert_near(y, exact if function is ef.linear else exact.softmax(-1), torch.float32)
    assert torch.autograd.grad(y[0, 0], bias)[0].dtype == torch.float32


def huge_logits(device):
    """Four logits of 1e8, whose lse no f32 can hold."""
    return torch.full((1, 1), 1e4, device=device), torch.full((4, 1), 1e4, device=device)


def test_remainder_rebuilds_probabilities(device):
    x, weight = huge_logits(device)
    lse, remainder = ef.linear_logsumexp(x, weight, return_remainder=True)
    y = ef.linear_exp(x, weight, lse, lse_remainder=remainder)
    torch.testing.assert_close(y, torch.full_like(y, 0.25))


def test_autograd_saves_the_remainder(device):
    bias = torch.zeros(4, device=device, requires_grad=True)
    ef.linear_logsumexp(*huge_logits(device), bias).sum().backward()
    torch.testing.assert_close(bias.grad, torch.full_like(bias, 0.25))


def masked_first_row(device):
    x, weight = torch.randn(2, 4, device=device), torch.randn(5, 4, device=device)
    mask = torch.tensor([[-math.inf], [0]], device=device)
    return x.requires_grad_(), weight, mask


def test_masked_row(device):
    inputs = masked_first_row(device)
    assert ef.linear_softmax(*inputs).isnan().sum(-1).tolist() == [5, 0]
    y, lse = ef.linear_softmax(*inputs, zero_masked_rows=True, return_lse=True)
    assert y[0].tolist() == [0] * 5
    assert lse[0] == -math.inf


@pytest.mark.parametrize(
    "lse_of",
    [
        ef.linear_logsumexp,
        lambda *t: ef.linear_softmax(*t, return_lse=True)[1],
        lambda *t: ef.linear_softmax(*t, log=True, return_lse=True)[1],
    ],
)
def test_lse_of_a_masked_row_has_no_gradient(device, lse_of):
    x, weight, mask = masked_first_row(device)
    lse_of(x, weight, mask).sum().backward()
    assert x.grad[0].tolist() == [0] * 4


@each_operator
def test_same_bits_for_any_thread_count(case):
    inputs = case.inputs("cpu", torch.float32, m=200, n=300, k=100)
    with epifuse.options(threads=1):
        serial = as_tuple(case.ours(*inputs))
    assert all(map(torch.equal, as_tuple(case.ours(*inputs)), serial))


BAD_CALLS = [
    (lambda x, w: ef.linear(x, w[:, :3]), ValueError, "weight"),
    (lambda x, w: ef.linear(x, w[0]), ValueError, r"weight \[\.\.\., N, K\]"),
    (lambda x, w: ef.linear(x[0, 0], w), ValueError, "x must be"),
    (lambda x, w: ef.linear(x.expand(2, 3, 4), w.expand(3, 5, 4)), ValueError, "weight"),
    (lambda x, w: ef.linear(x, w, x[0]), ValueError, "bias"),
    (lambda x, w: ef.linear(x.tolist(), w), TypeError, "x must be a tensor"),
    (lambda x, w: ef.linear(x, w, 1.0), TypeError, "bias must be a tensor"),
    (lambda x, w: ef.linear(x, w, w[:, 0].to("meta")), ValueError, "are on .* and meta"),
    (lambda x, w: ef.linear(x, w.double()), ValueError, "f64"),
    (lambda x, w: ef.linear(x.long(), w), ValueError, "x has dtype"),
    (lambda x, w: ef.linear(x, w.to(torch.int8)), TypeError, "weight .*int, 8 bits"),
    (lambda x, w: ef.linear(x, w, activation="mish"), ValueError, "activation must be .*'mish'"),
    (lambda x, w: ef.linear(x, w, then=[("divide", w[:, 0])]), ValueError, "not 'divide'"),
    (lambda x, w: ef.linear(x, w, then=[("add", x)] * 2, residual=x), ValueError, "two operands"),
    (lambda x, w: ef.linear_softmax(x, w, scale=math.nan), ValueError, "scale is NaN"),
    (lambda x, w: ef.linear_exp(x, w, w[:, 0]), ValueError, "lse"),
    (lambda x, w: ef.linear_exp(x, w, x[:, 0].half()), ValueError, "lse"),
    (lambda x, w: ef.linear_exp(x[None], w, x[:, 0], axis=0), ValueError, "axis must be"),
    (lambda x, w: ef.linear_exp(x[0], w, w[:, 0], axis=-2), ValueError, "the last axis"),
]


@pytest.mark.parametrize(("call", "exception", "message"), BAD_CALLS)
def test_bad_input(device, call, exception, message):
    with pytest.raises(exception, match=message):
        call(torch.ones(3, 4, device=device), torch.ones(5, 4, device=device))
