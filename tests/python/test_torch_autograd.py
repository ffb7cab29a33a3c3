"""epifuse.torch: which gradients are computed, from what, and in which form."""

import itertools

import pytest
import torch
from torch.autograd import forward_ad

import epifuse
import epifuse.torch as ef
from cases import BY_NAME, OPERATORS, as_tuple, assert_near, check, each_case, each_operator


@each_case()
def test_gradcheck(device, case):
    inputs = case.inputs(device, torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(case.ours, inputs, fast_mode=True)


@each_case()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_subset_of_gradients(device, case, dtype):
    inputs = case.inputs(device, dtype, m=9, n=20, k=16)
    for wanted in itertools.product([False, True], repeat=len(inputs)):
        check(case, [t.detach().requires_grad_(w) for t, w in zip(inputs, wanted, strict=True)])


@pytest.mark.parametrize(
    ("name", "wanted", "saved_inputs", "saved_others"),
    [
        ("linear", [0], [1], 0),
        ("linear", [1], [0], 0),
        ("linear", [2], [], 0),
        ("linear-residual", [3], [], 0),
        ("linear-residual", [0], [1], 1),  # z
        ("linear-multiply-add", [0, 3], [1, 2], 0),
        ("softmax", [0], [1], 1),  # y
        ("logsumexp", [0], [0, 1, 2], 2),
        ("exp-rows", [2], [], 1),  # y
        ("rows", [0], [], 1),  # y
        ("glu", [0], [0], 0),
        ("mlp", [0, 1, 2, 3], [0, 1, 2, 3], 2),  # the two pre-activations
    ],
)
def test_saves_only_what_is_needed(name, wanted, saved_inputs, saved_others):
    inputs = BY_NAME[name].inputs("cpu", torch.float32)
    for index in wanted:
        inputs[index].requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        BY_NAME[name].ours(*inputs)
    assert [i for i, t in enumerate(inputs) if any(t is each for each in saved)] == saved_inputs
    assert len(saved) == len(saved_inputs) + saved_others


def test_a_residual_alone_needs_no_kernel():
    x, weight, residual = torch.randn(3, 4), torch.randn(5, 4), torch.randn(3, 5)
    y = ef.linear(x, weight, activation="relu", residual=residual.requires_grad_())
    with epifuse.trace() as calls:
        y.sum().backward()
    assert calls == []
    assert torch.equal(residual.grad, torch.ones(3, 5))


@each_operator
def test_weight_gradient_has_the_weights_layout(device, case):
    inputs = case.inputs(device, torch.float32)
    index = int(len(inputs) > 1 and inputs[1].dim() > 1)  # without a matrix, the first input
    weight = inputs[index] = inputs[index].mT.contiguous().mT.requires_grad_()
    (gradient,) = torch.autograd.grad(as_tuple(case.ours(*inputs))[0].sum(), weight)
    assert gradient.stride() == weight.stride()


@each_operator
@pytest.mark.parametrize(
    "form",
    [
        lambda y: y.new_ones(()).expand(y.shape),
        lambda y: torch._neg_view(torch.randn_like(y)),
        lambda y: torch._efficientzerotensor(y.shape, device=y.device),
    ],
    ids=["zero-strides", "lazily-negated", "no-data"],
)
def test_unusual_upstream_gradient_and_a_second_pass(device, case, form):
    inputs = case.inputs(device, torch.float32, requires_grad=True)
    y = as_tuple(case.ours(*inputs))[0]
    dy = form(y.detach())
    unusual = torch.autograd.grad(y, inputs, dy, retain_graph=True)
    dense = torch.autograd.grad(y, inputs, torch.empty_like(y).copy_(dy))
    torch.testing.assert_close(unusual, dense)


@each_operator
def test_second_derivative_is_refused(case):
    x, *others = case.inputs("cpu", torch.float32)
    y = as_tuple(case.ours(x.requires_grad_(), *others))[0]
    (dx,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        (dx.square().sum() + x.sum()).backward()


@each_operator
def test_forward_mode_is_refused(case):
    x, *others = case.inputs("cpu", torch.float32)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        case.ours(forward_ad.make_dual(x, x.clone()), *others)


@each_case("linear", "linear-residual", "softmax", "rows-log", "mlp")
def test_gradients_pass_through_vmap(case):
    """Under vmap the forward call cannot tell that a backward one will follow."""

    def mapped(x, *others):
        return torch.vmap(lambda each: case.ours(each, *others))(x[None])[0]

    x, *others = case.inputs("cpu", torch.float32)
    check(case, [x.requires_grad_(), *others], mapped)


def test_operator_called_without_its_lse_still_has_a_gradient(device):
    case = BY_NAME["softmax-log-lse"]

    def without_lse(*inputs):
        y = torch.ops.epifuse.linear_softmax(*inputs, 1.0, True, False, torch.bfloat16, False)[0]
        return y, ef.linear_logsumexp(*inputs)

    check(case, case.inputs(device, torch.bfloat16, requires_grad=True), without_lse)


WITHOUT_WEIGHTS = ("rows", "rows-scored", "rows-only-lse", "glu", "gated", "loss-options", "merge")
# How many of a case's first inputs autocast casts, if not two.
CAST = {"linear-gated": 3, "attention": 3, "mlp": 4, **dict.fromkeys(WITHOUT_WEIGHTS, 0)}
CAST |= {"norm-sum": 0, "rope-norm": 0, "experts": 4}


# Blocks round inside; see test_torch_layer.py.
@each_case(*(name for name in OPERATORS if "block" not in name), "linear", "softmax")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(device, case, dtype):
    inputs, count = case.inputs(device, torch.float32, requires_grad=True), CAST.get(case.name, 2)
    with torch.autocast(device, dtype):
        y = as_tuple(case.ours(*inputs))[0]
        stays_wide = not count or case.name in ("linear-residual", "logsumexp", "head-options")
        assert y.dtype == (torch.float32 if stays_wide else dtype)
        dy = torch.randn(y.shape, device=device).to(dtype)
        gradients = torch.autograd.grad(y, inputs, dy)
    cast = as_tuple(case.ours(*(each.to(dtype) for each in inputs[:count]), *inputs[count:]))[0]
    assert torch.equal(y.to(cast.dtype), cast)
    torch.testing.assert_close(gradients, torch.autograd.grad(cast, inputs, dy), rtol=0, atol=0)


def test_autocast_spares_f64_and_an_f32_residual(device):
    x, weight, residual = (torch.randn(4, 4, device=device) for _ in range(3))
    with torch.autocast(device, torch.bfloat16):
        assert ef.linear(x.double(), weight.double()).dtype == torch.float64
        y = ef.linear(x, weight, residual=residual)
    assert_near(y, x.bfloat16().double() @ weight.bfloat16().double().T + residual, torch.float32)
