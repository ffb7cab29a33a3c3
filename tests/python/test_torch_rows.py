"""epifuse.torch: softmax and the gates, beyond what the table of cases covers."""

import itertools
import math

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import epifuse.torch as ef
from cases import ACTIVATIONS, Case, assert_near, check

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
DTYPE_PAIRS = list(itertools.product(DTYPES, DTYPES))

ALONG_AN_AXIS = {
    "softmax": ef.softmax,
    "log_softmax": ef.log_softmax,
    "glu": ef.glu,
    "gated": lambda x, axis: ef.gated(x, x.detach()),
}


class StockCalls(TorchDispatchMode):
    """The names of PyTorch's operators that compute or copy something."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.name()
        if operator.namespace != "epifuse" and not operator.is_view and "empty" not in name:
            self.names.append(name)
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ALONG_AN_AXIS)
@pytest.mark.parametrize("axis", [0, 1, 2, -1])
def test_channels_last_is_kept_and_never_copied(device, name, axis):
    x = torch.randn(4, 6, 8, 10, device=device).to(memory_format=torch.channels_last)
    dy = torch.randn_like(ALONG_AN_AXIS[name](x, axis))
    with StockCalls() as stock:
        y = ALONG_AN_AXIS[name](x.requires_grad_(), axis)
        (dx,) = torch.autograd.grad(y, x, dy)
    assert stock.names == []
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert dx.stride() == x.stride()


def test_lse_keeps_the_order_of_the_other_axes(device):
    x = torch.randn(4, 6, 8, 10, device=device).to(memory_format=torch.channels_last)
    assert ef.logsumexp(x, 2, keepdim=True).is_contiguous(memory_format=torch.channels_last)


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize("rank", range(5))
def test_implicit_axis(rank):
    x = torch.randn((3,) * rank)
    torch.testing.assert_close(ef.softmax(x), functional.softmax(x))


@pytest.mark.parametrize(("source", "dtype"), DTYPE_PAIRS, ids=str)
def test_dtype_is_what_the_input_is_cast_to(device, source, dtype):
    x = (30 + torch.randn(3, 20, device=device)).to(source)
    y = ef.softmax(x, 1, dtype)
    assert y.dtype == dtype
    assert_near(y, x.to(dtype).double().softmax(1), dtype)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_autocast_gives_pytorchs_dtype(device, name):
    x = torch.randn(3, 4, device=device).bfloat16()
    with torch.autocast(device, torch.bfloat16):
        assert getattr(ef, name)(x, 1).dtype == getattr(torch, name)(x, 1).dtype


def test_logsumexp_into_out(device):
    x, out = torch.randn(3, 4, device=device), torch.empty(0, device=device)
    assert ef.logsumexp(x, [1], out=out) is out
    torch.testing.assert_close(out, x.logsumexp(1))


def test_lse_of_nothing(device):
    assert ef.logsumexp(torch.empty(2, 0, device=device), 1).tolist() == [-math.inf] * 2


def test_large_offset(device):
    y = ef.log_softmax(torch.tensor([-1e7, -1e7, -1e7 + 1], device=device), 0)
    assert y.tolist() == pytest.approx([-1.5514, -1.5514, -0.5514], abs=1e-4)


def test_long_row_of_f16(device):
    x = torch.zeros(70_000, dtype=torch.float16, device=device, requires_grad=True)
    lse = ef.logsumexp(x, 0, out_dtype=torch.float32)
    lse.backward()
    assert lse.item() == pytest.approx(math.log(70_000))
    assert (x.grad == torch.tensor(1 / 70_000).half()).all()


def test_16_bit_log_softmax_rebuilds_its_probabilities(device):
    """exp of the rounded result, -10.375, would be 2% too large."""
    x = torch.zeros(32_768, dtype=torch.bfloat16, device=device, requires_grad=True)
    ef.log_softmax(x, 0)[0].backward()
    assert (x.grad[1:] == -(2**-15)).all()


def test_remainder_serves_a_given_lse_and_the_gradient(device):
    x = torch.full((2, 2), 1e8, device=device, requires_grad=True)
    lse, remainder = ef.logsumexp(x, 1, return_remainder=True)
    y = ef.softmax(x, 1, lse=lse, lse_remainder=remainder)
    torch.testing.assert_close(y, torch.full_like(x, 0.5))
    (dx,) = torch.autograd.grad(y[:, 0].sum(), x)
    torch.testing.assert_close(dx, x.new_tensor([[0.25, -0.25]] * 2))
    ef.logsumexp(x, (0, 1)).backward()
    torch.testing.assert_close(x.grad, torch.full_like(x, 0.25))


def test_masked_row(device):
    x = torch.tensor([[-math.inf] * 2, [0, 0]], device=device, requires_grad=True)
    assert ef.softmax(x, 1).isnan().tolist() == [[True, True], [False, False]]
    assert ef.softmax(x, 1, zero_masked_rows=True).tolist() == [[0, 0], [0.5, 0.5]]
    for lse in ef.logsumexp(x, 1), ef.softmax(x, 1, return_lse=True)[1]:
        assert lse[0] == -math.inf
        (dx,) = torch.autograd.grad(lse.sum(), x)
        assert dx.flatten().tolist() == pytest.approx([0, 0, 0.5, 0.5])


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_gates_activations(device, name):
    case = Case(
        name,
        "MD",
        lambda x: ef.glu(x, activation=name),
        lambda x: x.chunk(2, -1)[0] * ACTIVATIONS[name](x.chunk(2, -1)[1]),
    )
    check(case, case.inputs(device, torch.float32, m=9, n=33, requires_grad=True))


@pytest.mark.parametrize(("first", "second"), DTYPE_PAIRS, ids=str)
def test_gates_take_every_pair_of_dtypes(device, first, second):
    x = torch.randn(5, 18, device=device).to(first)
    coarser = max(first, second, key=lambda dtype: torch.finfo(dtype).eps)
    y = ef.glu(x, out_dtype=second)
    assert y.dtype == second
    assert_near(y, functional.glu(x.double()), coarser)
    for gate, value in itertools.permutations([x, x.to(second), x[0, 0].to(second)], 2):
        assert ef.gated(gate, value).dtype == (gate * value).dtype


BAD_CALLS = [
    (lambda x: ef.softmax(x, 2), ValueError, "axis 2 is out of range"),
    (lambda x: ef.log_softmax(x, -3), ValueError, "log_softmax: axis -3 is out of range"),
    (lambda x: ef.softmax(x, 1.0), TypeError, "axis must be an integer"),
    (lambda x: ef.softmax(x.tolist(), 1), TypeError, "input must be a tensor"),
    (lambda x: ef.softmax(x.long(), 1), ValueError, "x has dtype i64"),
    (lambda x: ef.softmax(x, 1, torch.int32), ValueError, "dtype i32"),
    (lambda x: ef.softmax(x, 1, bias=x.T), ValueError, "bias"),
    (lambda x: ef.softmax(x, 1, mask=x), ValueError, "mask has dtype"),
    (lambda x: ef.softmax(x, 1, lse=x[0]), ValueError, "lse"),
    (lambda x: ef.softmax(x, 1, lse=x[:, 0], return_lse=True), ValueError, "both given"),
    (lambda x: ef.logsumexp(x, (1, -1)), ValueError, "different axes"),
    (lambda x: ef.logsumexp(x, ()), ValueError, "different axes"),
    (lambda x: ef.logsumexp(x * 1j, 0), TypeError, "complex"),
    (lambda x: ef.logsumexp(x.requires_grad_(), 0, out=x[0].detach()), ValueError, "out="),
    (lambda x: ef.glu(x, 0), ValueError, "odd extent"),
    (lambda x: ef.glu(x[0, 0]), ValueError, "out of range"),
    (lambda x: ef.glu(x.long()), ValueError, "dtype i64"),
    (lambda x: ef.gated(x, x.T), ValueError, "gate|value"),
    (lambda x: ef.gated(x, 2.0), TypeError, "value must be a tensor"),
    (lambda x: ef.gated(x, x, "swish"), ValueError, "not 'swish'"),
]


@pytest.mark.parametrize(("call", "exception", "message"), BAD_CALLS)
def test_bad_input(device, call, exception, message):
    with pytest.raises(exception, match=message):
        call(torch.ones(3, 4, device=device))
