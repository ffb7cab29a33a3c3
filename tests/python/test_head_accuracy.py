"""The head on inputs that magnify its roundings, under every plan. Its gradients must be within
twice the error of the layer and the loss as PyTorch composes them."""

import pytest
import torch
from torch.nn import functional

import epifuse
import epifuse.torch as ef

CLASSES, DEPTH = 32003, 256

PLANS = {
    "saved": {},
    "recomputed": {"max_workspace": 12 << 20},
    "general": {"force_general": True},
    "at once": None,
}
each_plan = pytest.mark.parametrize("plan", PLANS)


def draw(device, tokens=512):
    x = torch.randn(tokens, DEPTH, device=device)
    weight = torch.randn(CLASSES, DEPTH, device=device) / DEPTH**0.5
    return x, weight, torch.randint(CLASSES, (tokens,), device=device)


def composed(x, weight, labels, upstream, softcap=None, widen=False, **options):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    logits = x @ weight.T
    logits = logits.float() if widen else logits
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    loss = functional.cross_entropy(logits, labels, **options)
    return torch.autograd.grad(loss, (x, weight), upstream.to(loss.dtype))


def fused(plan, x, weight, labels, upstream, **options):
    if PLANS[plan] is None:
        if upstream.dim() > 0 or upstream != 1:
            pytest.skip("the arrays' gradients are for an upstream of 1")
        gradients, loss = (torch.empty_like(x), torch.empty_like(weight)), x.new_empty(()).float()
        epifuse.linear_cross_entropy(
            x, weight, labels, out=loss, gradients_out=(*gradients, None), **options
        )
        return gradients
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    with epifuse.options(**PLANS[plan]):
        loss = ef.linear_cross_entropy(x, weight, labels, out_dtype=torch.float32, **options)
        return torch.autograd.grad(loss, (x, weight), upstream)


def errors(gradients, exact):
    """Of all dx, and of the worst row of dweight."""
    dx, dweight = (got.double() - want for got, want in zip(gradients, exact, strict=True))
    return dx.norm() / exact[0].norm(), (dweight.norm(dim=1) / exact[1].norm(dim=1)).max()


def assert_as_good_as_eager(plan, dtype, x, weight, labels, upstream=None, widen=False, **options):
    upstream = x.new_ones(()) if upstream is None else upstream
    inputs = x.to(dtype), weight.to(dtype), labels, upstream
    ours = fused(plan, *inputs, **options)
    exact = composed(inputs[0].double(), inputs[1].double(), labels, upstream, **options)
    eager = errors(composed(*inputs, widen=widen, **options), exact)
    for error, bound in zip(errors(ours, exact), eager, strict=True):
        assert error <= 2 * bound


@each_plan
@pytest.mark.parametrize("logit", [70, 200, -200])
def test_a_logit_far_beyond_the_softcap(cuda, plan, logit):
    x, weight, labels = draw(cuda)
    x[0] = logit * weight[7] / weight[7].square().sum()
    options = {"softcap": 30.0, "label_smoothing": 0.1}
    assert_as_good_as_eager(plan, torch.bfloat16, x, weight, labels, widen=True, **options)


@each_plan
@pytest.mark.parametrize("logit", [20000, -20000])
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_logits_with_no_slope_have_no_gradient(device, plan, logit, smoothing):
    x, weight, labels = draw(device, tokens=130)
    x[:, 0], weight[:, 0] = logit / 100, 100
    inputs = x.bfloat16(), weight.bfloat16(), labels, x.new_ones(())
    for gradient in fused(plan, *inputs, softcap=30.0, label_smoothing=smoothing):
        assert not gradient.any()


@each_plan
@pytest.mark.parametrize("tokens", [512, 397])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_what_the_weights_rows_share_cancels_in_dx(cuda, plan, tokens, dtype):
    x, weight, labels = draw(cuda, tokens)
    weight += 10 * torch.randn(DEPTH, device=cuda) / DEPTH**0.5
    x += 2 * torch.randn(DEPTH, device=cuda)
    assert_as_good_as_eager(plan, dtype, x, weight, labels)


@each_plan
@pytest.mark.parametrize("scale", [1e-3, 1, 100])
def test_f16_with_upstream_gradients_of_every_size(cuda, plan, scale):
    x, weight, labels = draw(cuda)
    upstream = torch.logspace(-4, 2.107, len(x), device=cuda) / max(scale, 1)
    inputs = x * scale, weight / (10 * scale), labels, upstream
    assert_as_good_as_eager(plan, torch.float16, *inputs, reduction="none")


@pytest.mark.parametrize("plan", ["saved", "recomputed", "general"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("tiny", ["upstream", "upstreams", "divisor", "x"])
def test_a_tiny_gradient_survives_a_large_loss(device, plan, dtype, tiny):
    """The stored exponentials are relative to the label's, so here their scale is near 1e-13."""
    size = 2.0**-110
    x = torch.full((2, 1), size if tiny == "x" else 1, device=device, dtype=dtype)
    weight = x.new_zeros(1000, 1)
    weight[1] = 29 / x[0]
    labels = torch.zeros(2, dtype=torch.long, device=device)
    options, upstream = {"reduction": "sum"}, torch.tensor(1.0, device=device)
    if tiny == "divisor":
        options = {"divisor": upstream / size}
    elif tiny == "upstreams":
        options, upstream = {"reduction": "none"}, upstream.repeat(2) * size
    elif tiny == "upstream":
        upstream *= size
    dx, dweight = fused(plan, x, weight, labels, upstream, **options)
    assert dx[0].item() == pytest.approx(29 / size if tiny == "x" else 29 * size, rel=0.01, abs=0)
    assert dweight[:2, 0].tolist() == pytest.approx([-2 * size, 2 * size], rel=0.01, abs=0)
