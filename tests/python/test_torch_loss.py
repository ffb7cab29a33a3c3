"""epifuse.torch: the losses, beyond what the table of cases covers."""

import math

import pytest
import torch
from torch.nn import functional

import epifuse
import epifuse.torch as ef
from cases import (
    BY_NAME,
    EVERY_OPTION,
    assert_near,
    check,
    class_weights,
    head_labels,
    logprobs_and_entropy,
    z,
)

each_loss = pytest.mark.parametrize(
    "loss_of",
    [
        lambda x, w, target, **keywords: ef.cross_entropy(z(x, w), target, **keywords),
        ef.linear_cross_entropy,
    ],
    ids=["logits", "fused"],
)


def head(device, dtype=torch.float32, **sizes):
    x, weight = BY_NAME["head"].inputs(device, dtype, requires_grad=True, **{"m": 8, **sizes})
    return x, weight, head_labels(x, weight)


@each_loss
@pytest.mark.parametrize("why", ["ignored", "weightless", "no-tokens"])
def test_mean_of_nothing_is_nan_with_no_gradient(device, loss_of, why):
    x, w, target = head(device, m=0 if why == "no-tokens" else 8)
    target.fill_(-100 if why == "ignored" else 0)
    weights = torch.arange(5.0, device=device) if why == "weightless" else None
    loss = loss_of(x, w, target, weight=weights)
    assert loss.isnan()
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss, (x, w)))
    assert loss_of(x, w, target, weight=weights, reduction="sum") == 0


@each_loss
@pytest.mark.parametrize("form", [float, torch.tensor], ids=["number", "tensor"])
def test_divisor(device, loss_of, form):
    x, w, target = head(device)
    divisor = 7.0 if form is float else torch.tensor(7, device=device)
    loss = loss_of(x, w, target, divisor=divisor)
    stock = functional.cross_entropy(z(x, w), target, reduction="sum") / 7
    torch.testing.assert_close(loss, stock)
    torch.testing.assert_close(*(torch.autograd.grad(each, w) for each in (loss, stock)))


@each_loss
@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_one_hot_probabilities_are_labels(device, loss_of, reduction):
    x, w, target = head(device)
    target = target.clamp(min=0)
    keywords = {"weight": class_weights(5, x), "reduction": reduction, **EVERY_OPTION}
    forms = (target, target.int(), target.byte(), functional.one_hot(target, 5).float())
    first, *others = (loss_of(x, w, form, return_lse=True, **keywords) for form in forms)
    for other in others:
        torch.testing.assert_close(other, first)


@each_loss
def test_dtype_of_the_loss(device, loss_of):
    x, w, target = head(device, torch.bfloat16)
    loss, lse = loss_of(x, w, target, return_lse=True)
    assert (loss.dtype, lse.dtype) == (torch.bfloat16, torch.float32)
    assert loss_of(x, w, target, out_dtype=torch.float32).dtype == torch.float32
    assert loss_of(x, w, torch.rand(8, 5, device=device)).dtype == torch.float32
    with torch.autocast(device, torch.bfloat16):
        stock = functional.cross_entropy(z(x.float(), w.float()), target)
        assert loss_of(x.float(), w.float(), target).dtype == stock.dtype


@each_loss
def test_label_out_of_range(loss_of):
    x, w, target = head("cpu")
    target[2] = len(w)
    with pytest.raises(ValueError, match="target"):
        loss_of(x, w, target)


@each_loss
def test_graph_counts_the_labels_anew(cuda, loss_of):
    x, w, target = (tensor.detach() for tensor in head(cuda))
    loss_of(x, w, target)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = loss_of(x, w, target)
    target[:4] = -100
    graph.replay()
    torch.testing.assert_close(loss, functional.cross_entropy(z(x, w), target))


@pytest.mark.filterwarnings("ignore:size_average and reduce")
@pytest.mark.parametrize("legacy", [{"size_average": False}, {"reduce": False}], ids=str)
def test_legacy_reductions(legacy):
    logits, target = torch.randn(3, 4), torch.tensor([0, 1, 2])
    losses = (f(logits, target, **legacy) for f in (ef.cross_entropy, functional.cross_entropy))
    torch.testing.assert_close(*losses)


def test_classes_on_the_last_axis(device):
    logits, target = torch.randn(2, 3, 5, device=device), torch.randint(5, (2, 3), device=device)
    stock = functional.cross_entropy(logits.mT, target, reduction="none")
    torch.testing.assert_close(ef.cross_entropy(logits, target, dim=-1, reduction="none"), stock)


def test_gradient_over_the_logits(device):
    x, w, target = head(device)
    stock = x @ w.T
    (exact,) = torch.autograd.grad(functional.cross_entropy(stock, target), stock)
    logits = x @ w.T
    loss = ef.cross_entropy(logits, target, overwrite_logits=True)
    (gradient,) = torch.autograd.grad(loss, logits, retain_graph=True)
    assert gradient.data_ptr() == logits.data_ptr()
    torch.testing.assert_close(gradient, exact)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_prediction(device):
    x, w, target = head(device)
    _, prediction = ef.linear_cross_entropy(x, w, target, return_prediction=True)
    assert torch.equal(prediction, z(x, w).argmax(-1).where(target >= 0, -1))


def test_loss_scale_keeps_small_f16_gradients(device):
    """Before the scale of 65,536, the gradient of a logit is 2**-26, which f16 rounds to 0."""
    x = torch.ones(2048, 8, dtype=torch.float16, device=device)
    w = x.new_zeros(32_768, 8).requires_grad_()
    target = torch.zeros(2048, dtype=torch.int64, device=device)
    (ef.linear_cross_entropy(x, w, target, out_dtype=torch.float32) * 65_536).backward()
    assert_near(w.grad[1:], torch.full((32_767, 8), 2.0).double(), torch.float16)


LOGITS = {"m": 1024, "n": 4099, "k": 16}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("limit", [None, 2**21], ids=["saved", "recomputed"])
def test_workspace_limit(device, dtype, limit):
    def ours(x, w):
        return ef.linear_cross_entropy(x, w, head_labels(x, w), max_workspace=limit)

    case = BY_NAME["head"]
    with epifuse.trace() as calls:
        check(case, case.inputs(device, dtype, requires_grad=True, **LOGITS), ours)
    forward, backward = calls
    if limit is None:
        assert forward.saved_size > 2**21
    else:
        assert forward.saved_size + max(forward.workspace_size, backward.workspace_size) <= limit


def test_nothing_is_saved_without_gradients(device):
    with epifuse.trace() as calls, torch.no_grad():
        ef.linear_cross_entropy(*head(device, **LOGITS))
    assert calls[0].saved_size == 0


@pytest.mark.parametrize("options", [{"force_general": True}, {"max_workspace": 2**22}], ids=str)
@pytest.mark.parametrize("changed", ["forward", "backward"])
def test_options_change_between_the_passes(device, options, changed):
    def ours(x, w):
        forward = {"force_general": False, "max_workspace": 0}
        with epifuse.options(**(options if changed == "forward" else forward)):
            return case.ours(x, w)

    case = BY_NAME["head"]
    with epifuse.options(**(options if changed == "backward" else {})):
        check(case, case.inputs(device, torch.bfloat16, requires_grad=True, **LOGITS), ours)


BAD_OPTIONS = [
    ({"reduction": "max"}, "reduction must be"),
    ({"label_smoothing": 1.5}, "label_smoothing"),
    ({"softcap": 0}, "softcap"),
    ({"temperature": -1}, "temperature"),
    ({"z_loss": math.nan}, "z_loss"),
    ({"weight": torch.ones(4)}, "weight"),
    ({"divisor": 2, "reduction": "sum"}, "divisor"),
]


@each_loss
@pytest.mark.parametrize("probabilities", [False, True], ids=["labels", "probabilities"])
@pytest.mark.parametrize(("keywords", "message"), BAD_OPTIONS)
def test_bad_options(loss_of, probabilities, keywords, message):
    x, w, target = head("cpu")
    with pytest.raises(ValueError, match=message):
        loss_of(x, w, torch.rand(8, 5) if probabilities else target, **keywords)


@each_loss
def test_bad_tensors(loss_of):
    x, w, target = head("cpu")
    with pytest.raises(ValueError, match=r"target must have the shape \[8\]"):
        loss_of(x, w, target.view(2, 4))
    with pytest.raises(ValueError, match=r"target must have the shape \[8, 5\]"):
        loss_of(x, w, target.float())
    with pytest.raises(ValueError, match="ignore_index needs labels"):
        loss_of(x, w, torch.rand(8, 5), ignore_index=0)
    with pytest.raises(NotImplementedError, match="no gradient for weight"):
        loss_of(x, w, target, weight=torch.ones(5, requires_grad=True))
    with pytest.raises(TypeError, match="target must be a tensor"):
        loss_of(x, w, target.tolist())


@pytest.mark.parametrize(
    ("dtype", "depth", "keywords"),
    [
        (torch.float16, 512, {}),
        (torch.bfloat16, 512, {"label_smoothing": 0.5}),
        (torch.bfloat16, 512, {"label_smoothing": 0.5, "softcap": 30.0}),
        (torch.bfloat16, 512, {"softcap": 8.0}),
        (torch.bfloat16, 512, {"max_workspace": 2**27}),
        (torch.bfloat16, 511, {"max_workspace": 2**27}),
    ],
)
def test_a_large_head_is_right_in_every_row_and_repeats(cuda, dtype, depth, keywords):
    """Only at this size are the largest tiles used, and chunks added up in memory."""
    x = torch.randn(9000, depth, device=cuda).to(dtype).requires_grad_()
    w = (torch.randn(20001, depth, device=cuda) / 16).to(dtype).requires_grad_()
    target = torch.randint(len(w), (len(x),), device=cuda)
    target[::7] = -100

    def step(losses):
        return losses, *torch.autograd.grad(losses.sum(), (x, w))

    def ours():
        options = {"reduction": "none", "out_dtype": torch.float32, **keywords}
        return step(ef.linear_cross_entropy(x, w, target, **options))

    scores = x.double() @ w.double().T
    if cap := keywords.get("softcap"):
        scores = cap * torch.tanh(scores / cap)
    smoothing = keywords.get("label_smoothing", 0.0)
    exact = step(
        functional.cross_entropy(scores, target, reduction="none", label_smoothing=smoothing)
    )
    first = ours()
    torch.testing.assert_close(first[0].double(), exact[0], rtol=1e-5, atol=0)
    for got, wanted in zip(first[1:], exact[1:], strict=True):
        error, size = (got.double() - wanted).norm(dim=1), wanted.double().norm(dim=1)
        assert (error <= 2 * torch.finfo(dtype).eps * size).all()
    for _ in range(3):
        assert all(map(torch.equal, first, ours()))


def test_a_sure_token_under_a_softcap_has_no_negative_loss(device):
    w = functional.normalize(torch.randn(400, 256, device=device)).bfloat16()
    target = torch.arange(384, device=device)
    x = w[target] * torch.linspace(24, 29, len(target), device=device).bfloat16()[:, None]
    options = {"reduction": "none", "out_dtype": torch.float32}
    loss = ef.linear_cross_entropy(x, w, target, softcap=30.0, **options)
    assert 0 <= loss.min() <= 1e-5


@pytest.mark.parametrize("classes", [569, 576, 505])
def test_a_compiled_head_has_room_to_save_with_smoothing(device, classes):
    x, w, target = head(device, torch.bfloat16, m=300, n=classes, k=16)

    def loss(x, w):
        return ef.linear_cross_entropy(x, w, target, label_smoothing=0.1)

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    got, wanted = (torch.autograd.grad(each(x, w), (x, w)) for each in (compiled, loss))
    assert all(map(torch.equal, got, wanted))


def test_a_backward_does_not_read_rows_that_a_compiled_forward_skipped(cuda):
    x, w, target = head(cuda, torch.bfloat16, m=1024, n=600, k=16)
    target[100:] = -100
    wanted = torch.autograd.grad(ef.linear_cross_entropy(x, w, target), (x, w))
    compiled = torch.compile(ef.linear_cross_entropy, fullgraph=True, backend="aot_eager")
    compiled(x, w, target)
    torch.cuda.empty_cache()
    torch.full((2**22,), math.nan, device=cuda)  # freed, for the saved buffer to reuse
    loss = compiled(x, w, target)
    with epifuse.options(force_general=True):
        got = torch.autograd.grad(loss, (x, w))
    for each, exact in zip(got, wanted, strict=True):
        assert (each - exact).norm() <= 0.02 * exact.norm()


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.view(6, 10)])
def test_a_leaf_is_not_overwritten(view):
    logits = torch.randn(6, 10, requires_grad=True)
    before = logits.detach().clone()
    ef.cross_entropy(view(logits), torch.arange(6), overwrite_logits=True).backward()
    assert torch.equal(logits, before)
    assert logits.grad.data_ptr() != logits.data_ptr()


EVERY_STATISTIC = {"return_entropy": True, "return_prediction": True, "return_mean_logit": True}


@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("tokens", [(24,), (2, 12)], ids=str)
def test_every_statistic_from_one_pass(device, dtype, softcap, tokens):
    x, w, target = head(device, dtype, m=24, n=300, k=64)
    wide = [each.detach().double().requires_grad_() for each in (x, w)]
    scores = 2.5 * z(*wide)
    scores = (softcap * (scores / softcap).tanh() if softcap else scores) / 0.8
    counted = target >= 0
    expected = (*logprobs_and_entropy(scores, target), scores.mean(-1) * counted)

    options = {"logit_scale": 2.5, "softcap": softcap, "temperature": 0.8, **EVERY_STATISTIC}
    with epifuse.trace() as calls:
        results = ef.linear_logprobs(x.view(*tokens, -1), w, target.view(tokens), **options)
    picked, entropy, prediction, mean = results
    assert len(calls) == 1
    assert [each.requires_grad for each in results] == [True, True, False, False]
    assert torch.equal(prediction.flatten(), scores.argmax(-1).where(counted, -1))
    for result, exact in zip((picked, entropy, mean), expected, strict=True):
        assert_near(result.flatten(), exact, torch.float32, floor=1)

    for result in results:  # each is the caller's own
        result *= 4
    gradients = torch.autograd.grad((picked + entropy).sum(), (x, w))
    exact_gradients = torch.autograd.grad(4 * (expected[0] + expected[1]).sum(), wide)
    for gradient, exact in zip(gradients, exact_gradients, strict=True):
        assert_near(gradient, exact, dtype)


@pytest.mark.parametrize("softcap", [None, 3.0])
def test_logit_scale_comes_before_the_softcap(device, softcap):
    x, w, target = head(device, torch.float64)
    bias = torch.randn_like(w[:, 0])
    options = {"softcap": softcap, "z_loss": 0.1, "temperature": 2.0}
    expected = ef.cross_entropy(z(x, w, bias) / 4, target, **options)
    options |= {"linear_bias": bias, "logit_scale": 0.25}
    torch.testing.assert_close(ef.linear_cross_entropy(x, w, target, **options), expected)
    out = torch.empty_like(expected)
    epifuse.linear_cross_entropy(x.detach(), w.detach(), target, out=out, **options)
    torch.testing.assert_close(out, expected)


@pytest.mark.parametrize("scale", [0, -1.0, math.inf, math.nan])
def test_bad_logit_scale(scale):
    for function in ef.linear_cross_entropy, ef.linear_logprobs:
        with pytest.raises(ValueError, match="logit_scale must be positive"):
            function(*head("cpu"), logit_scale=scale)
