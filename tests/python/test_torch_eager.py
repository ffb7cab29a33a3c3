"""The extension's shortcuts and allocations give what the dispatcher and PyTorch's own would."""

import contextlib
import inspect
import math
import re
import subprocess
import sys
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import epifuse
import epifuse.torch as ef
from epifuse.torch import _eager, _operands, _operators, _results


class Watching(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.seen.append(str(operator))
        return operator(*arguments, **(keywords or {}))


@pytest.fixture
def routed(monkeypatch):
    """Has an entry for each call that took no shortcut."""
    calls, run = [], _operators.Operator.run
    monkeypatch.setattr(
        _operators.Operator, "run", lambda *given: calls.append(None) or run(*given)
    )
    return calls


class Operands:
    def __init__(self, device, dtype):
        def random(*shape):
            return torch.randn(shape, device=device).to(dtype)

        self.x, self.y, self.cube = random(6, 16), random(6, 16), random(2, 6, 16)
        self.w, self.u, self.down = random(16, 16), random(16, 16), random(24, 16)
        self.b, self.c = random(16), random(16).abs()
        self.lse = random(6).to(_operands.statistics_dtype(dtype))
        self.q, self.k, self.v = random(2, 4, 6, 16), random(2, 4, 6, 16), random(2, 4, 6, 8)
        self.image = self.q.contiguous(memory_format=torch.channels_last)
        self.labels = torch.tensor([3, -100, 0, 15, 7, 7], device=device)
        self.other = self.y.to(torch.float16 if dtype is torch.bfloat16 else torch.bfloat16)


LOSS = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 5.0, "temperature": 0.7}
DIRECT = [
    lambda t: ef.linear(t.x, torch.nn.Parameter(t.down, requires_grad=False)),
    lambda t: ef.linear(t.cube, t.w.T, t.b, activation="gelu", residual=t.y, scale=0.5),
    lambda t: ef.linear(t.cube.transpose(0, 1), t.w, final_activation="tanh"),
    lambda t: ef.linear_softmax(t.cube, t.w, t.b, scale=0.5, log=True),
    lambda t: ef.linear_softmax(t.x, t.w, t.b - math.inf, zero_masked_rows=True),
    lambda t: ef.linear_logsumexp(t.cube, t.w, t.b, scale=0.5),
    lambda t: ef.linear_exp(t.x, t.w, t.lse, t.b, scale=0.1, lse_remainder=t.lse / 8),
    lambda t: ef.softmax(t.cube, 1, scale=2, bias=t.b, mask=t.y > 0, zero_masked_rows=True),
    lambda t: ef.log_softmax(t.cube[:, ::2, :5], -1),
    lambda t: ef.softmax(t.image[:, :, :1, :1].clone(memory_format=torch.channels_last), 1),
    lambda t: ef.gated(t.x, t.y, "relu"),
    lambda t: ef.gated(t.b, t.cube),
    lambda t: ef.glu(t.cube),
    lambda t: ef.glu(t.q, 1, activation="silu"),
    lambda t: ef.linear_gated(t.cube, t.w, t.u, t.b, t.c, activation="gelu"),
    lambda t: ef.gated_mlp(t.x, t.w, t.u, t.down, gate_bias=t.b, down_bias=t.down[:, 0]),
    lambda t: ef.attention(t.q, t.k, t.v, scale=0.3, softcap=4.0, causal_offset=1, window=3),
    lambda t: ef.attention(t.q, t.k, t.v, bias=t.y[:, :6], mask=t.x[:, :6] > 0, sinks=t.b[:4]),
    lambda t: ef.attention(t.q.transpose(1, 2), t.k.transpose(1, 2), t.v.transpose(1, 2)),
    lambda t: ef.cross_entropy(t.x, t.labels, t.c, **LOSS),
    lambda t: ef.cross_entropy(t.x.T, t.labels, dim=0, reduction="sum"),
    lambda t: ef.cross_entropy(t.x, t.labels * 0, ignore_index=0),
    lambda t: ef.cross_entropy(t.x, t.labels * 0, ignore_index=0, divisor=t.labels[2]),
    lambda t: ef.linear_cross_entropy(t.x, t.w, t.labels, linear_bias=t.b, weight=t.c, **LOSS),
    lambda t: ef.linear_cross_entropy(t.x, t.w, t.labels * 0, ignore_index=0),
]
DECLINED = [
    lambda t: ef.linear(t.b, t.w),
    lambda t: ef.linear(t.x, t.cube),
    lambda t: ef.linear(t.x[:0], t.w),
    lambda t: ef.linear(t.x, t.w, residual=t.other),
    lambda t: ef.linear(torch._neg_view(t.x), t.w),
    lambda t: ef.linear(
        t.x, t.w, torch._efficientzerotensor(16, dtype=t.x.dtype, device=t.x.device)
    ),
    lambda t: ef.softmax(t.x.T, 0),
    lambda t: ef.softmax(t.b.expand(3, 16), 1),
    lambda t: ef.softmax(t.b[0], 0),
    lambda t: ef.gated(t.cube, t.b),
    lambda t: ef.gated(t.other, t.x),
    lambda t: ef.glu(t.image, 1),
    lambda t: ef.cross_entropy(t.b, t.labels[0]),
    lambda t: ef.cross_entropy(t.x, t.labels.abs().remainder(16).byte()),
    lambda t: ef.cross_entropy(t.x, t.labels, divisor=3),
    lambda t: ef.linear_cross_entropy(t.cube, t.w, t.labels.expand(2, 6)),
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("index", range(len(DIRECT + DECLINED)))
def test_a_shortcut_gives_the_dispatchers_bits_or_declines(device, dtype, index, routed):
    function, operands = (DIRECT + DECLINED)[index], Operands(device, dtype)
    if dtype is torch.float64:
        operands.other = operands.y  # products mix f64 with nothing
    got = function(operands)
    if dtype is not torch.float64:
        assert bool(routed) == (index >= len(DIRECT))
    with Watching() as mode:
        expected = function(operands)
    assert any(name.startswith("epifuse.") for name in mode.seen)
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True, check_stride=True)


def test_gradients_and_autocast_take_no_shortcut(device, routed):
    x, weight = torch.randn(4, 8, device=device), torch.randn(8, 8, device=device)
    learnt = torch.nn.Parameter(weight)
    assert ef.linear(x, learnt).grad_fn is not None
    with torch.autocast(device, torch.bfloat16):
        assert ef.linear(x, weight).dtype is torch.bfloat16
    assert len(routed) == 2
    with torch.no_grad():
        assert not ef.linear(x, learnt).requires_grad
    with torch.inference_mode():
        assert ef.linear(x, learnt).is_inference()
    assert len(routed) == 2


def test_a_shortcut_obeys_options_and_is_traced_once(device, routed):
    x = torch.randn(4, 16, device=device, dtype=torch.bfloat16)
    with epifuse.options(force_general=True), epifuse.trace() as calls:
        ef.linear_softmax(x, x)
    assert not routed
    assert [(call.operator, call.path) for call in calls] == [("linear_softmax", "general")]


def test_a_result_is_an_ordinary_tensor(device):
    x = torch.randn(4, 8, device=device)
    y = ef.linear(x, x)
    assert y._base is None
    assert y.resize_(100).numel() == 100
    reference = weakref.ref(y)
    del y
    assert reference() is None


def test_no_reference_leaks(device):
    x = torch.randn(4, 8, device=device)
    watched = (x, x.dtype, epifuse._execution.current())
    before = [*map(sys.getrefcount, watched)]
    for _ in range(20):
        ef.linear(x, x), ef.glu(x), ef.softmax(x.T, 0), ef.gated(x, x[0])
        with contextlib.suppress(ValueError):
            ef.linear(x, x.T)
    assert [*map(sys.getrefcount, watched)] == before


@pytest.mark.parametrize("seed", range(4))
def test_new_like_has_the_strides_of_empty_like(device, seed):
    torch.manual_seed(seed)
    memory = torch.empty(8192, device=device)
    for _ in range(500):
        rank = int(torch.randint(5, ()))
        shape, steps = torch.randint(4, (2, rank)).tolist()
        order = range(rank) if torch.rand(()) < 0.7 else torch.randperm(rank).tolist()
        strides = [steps[i] * math.prod(shape[i + 1 :]) if steps[i] > 1 else 1 for i in order]
        for x in memory.as_strided(shape, strides), memory.new_empty(shape).permute([*order]):
            got, expected = _results.like(x, torch.half), torch.empty_like(x, dtype=torch.half)
            assert (got.shape, got.stride()) == (expected.shape, expected.stride()), x.stride()
            assert (got.dtype, got.device) == (expected.dtype, expected.device)


def test_a_learnt_option_is_refused():
    x, scale = torch.randn(4, 8), torch.tensor(0.5, requires_grad=True)
    for operand in x, x.clone().requires_grad_():
        with pytest.raises(TypeError, match="scale must be a number, not a tensor that needs"):
            ef.linear_softmax(operand, x, scale=scale)
    assert torch.equal(ef.softmax(x, 1, scale=scale.detach()), ef.softmax(x, 1, scale=0.5))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_mean_loss_needs_no_kernel_of_pytorchs(device, dtype):
    t = Operands(device, dtype)
    x = t.x.requires_grad_()
    for loss in (
        lambda: ef.cross_entropy(x, t.labels),
        lambda: ef.linear_cross_entropy(x, t.w, t.labels),
    ):
        upstream = t.b[0]
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            torch.autograd.grad(loss(), x, upstream)
        names = {event.name for event in profile.events() if event.name.startswith("aten::")}
        assert all("empty" in name or "detach" in name for name in names), names


def test_dtypes_that_pytorch_takes_or_promotes():
    x = torch.randn(4, 8, requires_grad=True)
    assert ef.log_softmax(x, -1, dtype=float).dtype is torch.float64
    arguments = (x, x.detach().softmax(1), torch.rand(8, dtype=torch.float64))
    torch.testing.assert_close(
        ef.cross_entropy(*arguments),
        torch.nn.functional.cross_entropy(*arguments),
        rtol=1e-5,
        atol=0,
    )


# PyTorch's own code needs these names, so they are missing only while epifuse looks for them.
WITHOUT_PRIVATE_NAMES = """
import operator, sys, pytest, torch
from torch.autograd import forward_ad
with pytest.MonkeyPatch.context() as patch:
    for path in sys.argv[2:]:
        owner, _, name = path.rpartition(".")
        patch.delattr(operator.attrgetter(owner)(torch), name, raising=False)
    import epifuse.torch as ef

x = torch.randn(4, 8, device=sys.argv[1])
for operand in x, x.clone().requires_grad_():
    torch.testing.assert_close(ef.linear(operand, x), operand @ x.T)
    torch.testing.assert_close(ef.softmax(operand, 1), operand.softmax(1))
ef.linear(operand, x).sum().backward()
torch.testing.assert_close(operand.grad[0], x.sum(0))
layer = ef.Projection(torch.eye(8, device=x.device, requires_grad=True))
ef.mlp_block(x, layer, layer, activation=None).sum().backward()
torch.testing.assert_close(layer.weight.grad[0], 2 * x.sum(0))
with torch.autocast(sys.argv[1], torch.bfloat16):
    assert ef.linear(x, x).dtype is torch.bfloat16
with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
    ef.linear(forward_ad.make_dual(x, x), x)
with torch.autograd.profiler.profile() as profile:
    ef.linear(x, x)
assert "epifuse::linear" in [event.name for event in profile.function_events]
"""


@pytest.mark.parametrize("dropped", ["precision|Device|strided|reinterpret", "level", "."])
def test_pytorch_may_drop_its_private_names(device, dropped):
    """Without the first few, eager calls still skip the dispatcher."""
    paths = re.findall(r'private\("([\w.]+)"', inspect.getsource(_eager))
    paths = [path for path in paths if re.search(dropped, path)]
    assert paths
    subprocess.run([sys.executable, "-c", WITHOUT_PRIVATE_NAMES, device, *paths], check=True)
