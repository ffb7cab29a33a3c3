"""Attention in both front ends. The C tests have the kernels' edge cases."""

import numpy
import pytest
import torch
from torch.nn import functional

import epifuse
import epifuse.torch as ef
from cases import Case, ahead, assert_near, check
from cases import attended as plain
from opinfo import check_sample, find


def integers(like, values):
    return torch.tensor(values, dtype=torch.int32, device=like.device)


def odd_keys(k):
    return torch.arange(k.shape[2], device=k.device) % 2 == 1


def packed(q, k, v):
    starts = {"query_starts": integers(q, [0, 1, 1, 3]), "key_starts": integers(q, [0, 2, 2, 5])}
    return ef.attention(q, k, v, **starts, max_queries=2, max_keys=3)


def halves(q, k, v):
    parts = [
        ef.attention(q, *pair, return_remainder=True)
        for pair in zip(k.split(3, 2), v.split(3, 2), strict=True)
    ]
    outputs, lses, remainders = zip(*parts, strict=True)
    return ef.merge_attention(outputs, lses, lse_remainders=remainders)


QKV = "BCMK BCNK BCNK"
CASES = [
    Case("plain", QKV, ef.attention, lambda *t: plain(*t)[0]),
    Case(
        "bias-sinks-lse",
        "BCMK B1NK B1NM CMN C",
        lambda q, k, v, bias, sinks: ef.attention(
            q, k, v, bias=bias, sinks=sinks, scale=0.7, softcap=2.0, return_lse=True
        ),
        lambda *t: plain(*t, scale=0.7, softcap=2.0),
    ),
    Case(
        "window-mask",
        QKV,
        lambda q, k, v: ef.attention(q, k, v, causal_offset=2, window=3, mask=odd_keys(k)),
        lambda q, k, v: plain(q, k, v, seen=(ahead(q, k) <= 2) & (ahead(q, k) > -1) & odd_keys(k))[
            0
        ],
    ),
    Case(
        "lengths",
        QKV,
        lambda q, k, v: ef.attention(q, k, v, key_lengths=integers(q, [3, 5]), bottom_right=True),
        lambda q, k, v: plain(q, k, v, seen=ahead(q, k) <= torch.tensor([0, 2]).view(2, 1, 1, 1))[
            0
        ],
    ),
    Case(
        "packed",
        "1CMK 1CNK 1CNK",
        packed,
        lambda *t: plain(*t, seen=torch.block_diag(torch.ones(1, 2), torch.ones(2, 3)).bool())[0],
    ),
    Case("merged", QKV, halves, plain),
]
BY_NAME = {case.name: case for case in CASES}


def each_case(*names):
    cases = [BY_NAME[name] for name in names] or CASES
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


@each_case()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_values_and_gradients(device, case, dtype):
    inputs = case.inputs(device, dtype, k=16)
    check(case, inputs)
    check(case, [tensor.requires_grad_() for tensor in inputs])


@each_case("bias-sinks-lse", "merged")
def test_gradcheck(device, case):
    inputs = case.inputs(device, torch.float64, k=2, requires_grad=True)
    assert torch.autograd.gradcheck(case.ours, inputs, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize("trained", range(5))
def test_each_gradient_alone(device, trained):
    case = BY_NAME["plain" if trained == 2 else "bias-sinks-lse"]  # the lse does not depend on v
    inputs = case.inputs(device, torch.float32)
    inputs[trained].requires_grad_()
    check(case, inputs)


@each_case("bias-sinks-lse", "packed", "merged")
def test_compiles_whole(device, case):
    torch.compiler.reset()
    function = torch.compile(
        lambda *t: case.ours(*t), fullgraph=True, backend="aot_eager", dynamic=case.name == "packed"
    )
    check(case, case.inputs(device, torch.float32, requires_grad=True), function)


def test_slices_of_one_projection_need_no_copy(device):
    projection = torch.randn(2, 7, 3, 4, 8, device=device, requires_grad=True)
    q, k, v = projection.permute(2, 0, 3, 1, 4)
    y = ef.attention(q, k, v, causal_offset=0)
    assert y.transpose(1, 2).is_contiguous()
    saved = [tensor.data_ptr() for tensor in y.grad_fn.saved_tensors[:3]]
    assert saved == [q.data_ptr(), k.data_ptr(), v.data_ptr()]
    exact = plain(*projection.cpu().double().permute(2, 0, 3, 1, 4), seen=ahead(q, k) <= 0)[0]
    assert_near(y, exact, torch.float32)


def test_contiguous_dq_dk(device):
    inputs = [
        torch.randn(2, 9, 3, 8, device=device).transpose(1, 2).requires_grad_() for _ in "qkv"
    ]
    matching, contiguous = (
        torch.autograd.grad(ef.attention(*inputs, _contiguous_dq_dk=each).square().sum(), inputs)
        for each in (False, True)
    )
    assert [each.is_contiguous() for each in matching] == [False, False, False]
    assert [each.is_contiguous() for each in contiguous] == [True, True, False]
    torch.testing.assert_close(contiguous, matching)


def test_dropout_follows_the_generator_and_is_replayed(device):
    q = torch.zeros(1, 2, 32, 8, device=device)
    v = torch.eye(32, device=device).repeat(1, 2, 1, 1).requires_grad_()

    def weights():
        return ef.attention(q, q, v, dropout_p=0.25)

    torch.manual_seed(1)
    first, second = weights(), weights()
    torch.manual_seed(1)
    assert torch.equal(weights(), first)
    assert not torch.equal(second, first)
    assert (first != 0).float().mean().item() == pytest.approx(0.75, abs=0.04)
    assert first.max().item() == pytest.approx(1 / 32 / 0.75)
    (dv,) = torch.autograd.grad(first, v, v.detach())
    torch.testing.assert_close(dv, first.mT)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"window": 3}, ValueError, "window"),
        ({"causal_offset": 0.5}, TypeError, "causal_offset"),
        ({"dropout_p": 1.5}, ValueError, "dropout"),
        ({"mask": torch.ones(3, 3)}, ValueError, "mask"),
        ({"key_lengths": torch.tensor([4])}, ValueError, "key_lengths"),
        ({"v": torch.ones(3, 4)}, ValueError, r"\[B, H, S, D\]"),
        ({"v": None}, TypeError, "v must be a tensor"),
    ],
)
def test_errors_name_the_cause(options, error, words):
    x = torch.ones(1, 1, 3, 4)
    with pytest.raises(error, match=words):
        ef.attention(**{"q": x, "k": x, "v": x, **options})


# ---- Arrays


def test_arrays_agree_with_torch():
    tensors = dict(
        zip(
            ("q", "k", "v", "bias", "sinks"),
            BY_NAME["bias-sinks-lse"].inputs("cpu", torch.float32),
            strict=True,
        ),
        mask=torch.rand(3, 5) < 0.8,
        key_lengths=torch.tensor([4, 5]),
        dropout_state=torch.tensor([7, 8]),
    )
    options = {"scale": 0.3, "softcap": 1.5, "causal_offset": -1, "bottom_right": True, "window": 2}
    options |= {"dropout_p": 0.3, "return_lse": True}
    results = epifuse.attention(**{name: t.numpy() for name, t in tensors.items()}, **options)
    for result, tensor in zip(results, ef.attention(**tensors, **options), strict=True):
        numpy.testing.assert_array_equal(result, tensor.numpy())


def test_arrays_packed_into_out():
    case = BY_NAME["packed"]
    inputs = case.inputs("cpu", torch.float64)
    out = numpy.empty((1, 3, 3, 4)).transpose(0, 2, 1, 3)
    starts = {"query_starts": numpy.array([0, 1, 3]), "key_starts": numpy.array([0, 2, 5])}
    assert epifuse.attention(*(t.numpy() for t in inputs), **starts, out=out) is out
    assert_near(torch.from_numpy(out), case.plain(*inputs), torch.float64)


def test_arrays_merge_large_scores_by_their_remainders():
    q, k = numpy.full((1, 1, 1, 1), 1e4, "f4"), numpy.full((1, 1, 4, 1), 1e4, "f4")
    v = numpy.arange(1, 5, dtype="f4").reshape(k.shape)
    remainders = numpy.empty((2, 1, 1, 1), "f4")
    parts = [
        epifuse.attention(q, k[:, :, keys], v[:, :, keys], return_lse=True, remainder_out=out)
        for keys, out in zip((slice(1), slice(1, 4)), remainders, strict=True)
    ]
    y, lse = epifuse.merge_attention(*zip(*parts, strict=True), lse_remainders=remainders)
    assert (y.item(), lse.item()) == pytest.approx((2.5, 1e8))


def test_arrays_draw_a_new_dropout_mask():
    x = numpy.ones((1, 1, 64, 1), "f4")
    first, second = (epifuse.attention(x, x, x, dropout_p=0.5) for _ in range(2))
    assert not numpy.array_equal(first, second)


def test_cupy_arrays(cuda):
    cupy = pytest.importorskip("cupy")
    inputs = BY_NAME["plain"].inputs("cpu", torch.float32)
    q, k, v = (cupy.asarray(each.numpy()) for each in inputs)
    parts = [
        epifuse.attention(q, k[:, :, keys], v[:, :, keys], return_lse=True)
        for keys in (slice(2), slice(2, None))
    ]
    y, _ = epifuse.merge_attention(*zip(*parts, strict=True))
    exact = plain(*(each.double() for each in inputs))[0]
    assert_near(torch.from_numpy(y.get()), exact, torch.float32)
    assert not epifuse.attention(q, k, v, dropout_p=1.0).get().any()


# ---- The drop-in


def compare_with_pytorch(inputs, **options):
    """`inputs` are query, key, value and perhaps a floating attn_mask."""

    def on_cpu(*tensors):
        moved = {name: x.cpu() if torch.is_tensor(x) else x for name, x in options.items()}
        return functional.scaled_dot_product_attention(*tensors, **moved)

    case = Case("", "", lambda *t: ef.scaled_dot_product_attention(*t, **options), on_cpu)
    assert case.ours(*inputs).dtype is inputs[0].dtype
    check(case, inputs)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        (((3, 8), (5, 8), (5, 4)), {"scale": 0.2}),
        (((2, 3, 8), (5, 8), (1, 5, 4), (2, 1, 5)), {}),
        (((2, 1, 3, 8), (2, 4, 5, 8), (1, 4, 5, 4)), {"is_causal": True}),
        (((2, 4, 3, 8), (2, 1, 5, 8), (2, 4, 5, 8)), {}),
        (((2, 4, 6, 8), (2, 2, 5, 8), (2, 2, 5, 8)), {"enable_gqa": True, "is_causal": True}),
        (((6, 3, 8), (2, 5, 8), (3, 5, 8)), {"enable_gqa": True}),
        (((2, 3, 2, 3, 8), (3, 2, 5, 8), (2, 1, 2, 5, 8), (2, 1, 1, 3, 5)), {}),
        (((2, 3, 2, 3, 8), (2, 3, 2, 5, 8), (2, 3, 2, 5, 8), (1, 1, 2, 3, 5)), {}),
        (((0, 2, 3, 8), (0, 2, 5, 8), (0, 2, 5, 8)), {}),
        (((1, 2, 3, 8), (1, 2, 0, 8), (1, 2, 0, 8)), {}),
    ],
    ids=str,
)
def test_drop_in_shapes(device, shapes, options):
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    compare_with_pytorch(inputs, **options)


def seeded(*args, **options):
    with torch.random.fork_rng([0] if args[0].is_cuda else []):
        torch.manual_seed(1)
        return ef.scaled_dot_product_attention(*args, **options)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str
)
def test_drop_in_on_pytorchs_samples(device, dtype):
    def pytorch_with_our_dropout(q, k, v, *, dropout_p, **options):
        """Values that are an identity matrix bring out the probabilities, and what is dropped."""
        if not dropout_p:
            return functional.scaled_dot_product_attention(q, k, v, **options)
        identity = torch.eye(k.shape[-2]).to(v).expand(*k.shape[:-1], -1)
        weights = functional.scaled_dot_product_attention(q, k, identity, **options)
        operands = (each.detach().to(device, torch.float32) for each in (0 * q, k, identity))
        kept = seeded(*operands, dropout_p=dropout_p).to(q.device) != 0
        return (weights * kept / (1 - dropout_p)) @ v

    info = find("nn.functional.scaled_dot_product_attention")
    samples = list(info.sample_inputs(device, dtype, requires_grad=True))
    assert len(samples) > 20
    for sample in samples:
        # Scores are about q * k, and that multiplies their rounding unless it is to a wider dtype.
        # So the weights are nearly one-hot, and dq and dk are small differences of about v * k.
        q, k, v = (each.detach().double().std().item() for each in (sample.input, *sample.args))
        growth = 1 if dtype.itemsize == 2 else q * k
        floors = (growth, growth * v * k)
        for form in sample, sample.noncontiguous():
            check_sample(seeded, pytorch_with_our_dropout, form, dtype, floors=floors)


def test_drop_in_masks(device):
    inputs = [torch.randn(2, 2, n, 8, device=device, requires_grad=True) for n in (3, 5, 5)]
    mask = torch.rand(2, 1, 3, 5, device=device) < 0.7
    mask[0, 0, 1] = False
    compare_with_pytorch(inputs, attn_mask=mask)
    bias = torch.randn(3, 5, device=device)
    wide = [each.double() for each in inputs]
    torch.testing.assert_close(
        ef.scaled_dot_product_attention(*wide, bias), ef.attention(*wide, bias=bias.double())
    )


def test_drop_in_takes_causal_bias(device):
    from torch.nn.attention.bias import causal_lower_right, causal_upper_left

    q, k, v = (torch.randn(1, 2, n, 8, device=device) for n in (3, 5, 5))
    for make, offset in (causal_upper_left, 0), (causal_lower_right, 2):
        y = ef.scaled_dot_product_attention(q, k, v, make(3, 5))
        assert torch.equal(y, ef.attention(q, k, v, causal_offset=offset))


def test_drop_in_refuses_heads_that_do_not_match():
    q, k = torch.ones(4, 3, 8), torch.ones(2, 3, 8)
    with pytest.raises(ValueError, match="enable_gqa"):
        ef.scaled_dot_product_attention(q, k, k)
    with pytest.raises(ValueError, match="divide"):
        ef.scaled_dot_product_attention(k, q, q, enable_gqa=True)
