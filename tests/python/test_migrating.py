"""The calls of docs/migrating.md, at the shapes that the originals' tests and benchmarks use."""

import itertools
import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

import epifuse
import epifuse.torch as ef
from cases import ACTIVATIONS, assert_near, z
from manual import run_python

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
TYPES = [F32, F16, BF16]

guide = SimpleNamespace(**run_python("migrating.md"))


def randn(device, dtype, *shapes, scale=1):
    return [(torch.randn(shape, device=device) * scale).to(dtype) for shape in shapes]


def layer(device, dtype, m, n, k):
    """m may have several axes."""
    x, bias = randn(device, dtype, (*torch.Size(m if isinstance(m, tuple) else (m,)), k), (n,))
    return x, *randn(device, dtype, (n, k), scale=max(k, 1) ** -0.5), bias


def large_on_cuda(device, shapes):
    return shapes if device == "cuda" else []


def assert_sums_near(actual, exact, dtype):
    """In f32 a long sum's own roundings show, and those go with its largest partial sums."""
    assert_near(actual, exact, dtype, exact.abs().max().item() if dtype is F32 else 0)


def compare(ours, plain, inputs, gradients=False, terms=1):
    """With f64 on the same device. `terms` is the size of those that cancel in a gradient."""
    inputs = [each.requires_grad_(gradients) for each in inputs]
    wide = [each.detach().double().requires_grad_(gradients) for each in inputs]
    y, exact = ours(*inputs), plain(*wide)
    assert_sums_near(y, exact, inputs[0].dtype)
    if gradients:
        dy = torch.randn_like(y)
        expected = torch.autograd.grad(exact, wide, dy.double())
        for gradient, exact in zip(torch.autograd.grad(y, inputs, dy), expected, strict=True):
            assert_near(
                gradient, exact, inputs[0].dtype, floor=max(terms, exact.abs().max().item())
            )


# ---- ApplyLogSumExp

ODD_LENGTHS = (2, 3, 15, 31, 32, 34, 68, 72, 90, 132, 136)
ATTENTION = [  # H, Sq, Sk, D, Dv
    *((1, *each, each[-1]) for each in itertools.product((32, 256), (32, 64, 256), (32, 128, 256))),
    (1, 16, 1024, 32, 32),
    (1, 1024, 16, 32, 32),
    *((1, length, 128, 32, 32) for length in ODD_LENGTHS),
    *((1, 256, length, 32, 32) for length in ODD_LENGTHS),
    *((1, 32, 128, size, size) for size in (1, 2, 3, 31, 34, 36, 38, 40, 64, 258, 264, 512)),
    *((1, 32, 128, *pair) for size in (36, 64, 264) for pair in ((32, size), (size, 32))),
    *((heads, 32, 128, 32, 32) for heads in (3, 5, 12)),
]
LARGE_ATTENTION = [(300, 128, 128, 128, 128), (384, 197, 197, 88, 88), (4, 2048, 2048, 128, 128)]


def attention_shapes(device, dtype):
    """On the CPU the dtypes take turns."""
    return ATTENTION + LARGE_ATTENTION if device == "cuda" else ATTENTION[TYPES.index(dtype) :: 3]


def scores_of(q, k, bias, causal=None, window=None):
    (queries, size), keys = q.shape[1::2], k.shape[1]
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * size**-0.5 + bias
    if causal is None:
        return scores
    i, j = torch.arange(queries, device=q.device)[:, None], torch.arange(keys, device=q.device)
    last = i + (keys - queries if causal == "bottom-right" else 0)
    return scores.masked_fill((j > last) | (j <= last - (window or 2**30)), -math.inf)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_efficient_attention(device, dtype):
    rules = [(), ("top-left",), ("bottom-right",), ("top-left", 20), ("bottom-right", 7)]
    shapes = attention_shapes(device, dtype)
    for (heads, queries, keys, size, value_size), rule in zip(shapes, itertools.cycle(rules)):

        def plain(q, k, v, bias, rule=rule):
            scores = scores_of(q, k, bias, *rule)
            blind = scores.isneginf().all(-1, keepdim=True)
            weights = scores.masked_fill(blind, 0).softmax(-1) * ~blind
            return torch.einsum("bhij,bjhd->bihd", weights, v)

        q, k = randn(device, dtype, (1, queries, heads, size), (1, keys, heads, size))
        v, bias = randn(device, dtype, (1, keys, heads, value_size), (1, 1, queries, keys))
        lse = guide.efficient_attention(q, k, v, bias, *rule)[1].double()
        exact_lse = scores_of(q.double(), k.double(), bias, *rule).logsumexp(-1)
        torch.testing.assert_close(lse, exact_lse, rtol=0, atol=2e-4)
        ours = lambda *t, rule=rule: guide.efficient_attention(*t, *rule)[0]  # noqa: E731
        compare(ours, plain, [q, k, v, bias], gradients=True, terms=value_size**0.5)  # dy . v


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_apply_log_sum_exp(device, dtype):
    for heads, queries, keys, size, _ in attention_shapes(device, dtype):
        q, k, bias = randn(device, dtype, *((heads, n, size) for n in (queries, keys)), (keys, 1))
        scores = z(k.double(), q.double(), bias, size**-0.5)
        lse = scores.logsumexp(-2).float()
        lse[:, -1] = math.inf
        y = guide.apply_log_sum_exp(k, q, lse, size**-0.5, bias)
        assert_near(y, (scores - lse[:, None]).exp(), dtype)


# ---- gemm_rcr_bias_softmax


def test_gemm_rcr_bias_softmax(device):
    problems = [(F32, 16, 24, 64), (F16, 16, 24, 64), (F16, 1024, 4096, 512)]
    for dtype, m, n, k in problems + large_on_cuda(device, [(F16, 2048, 4096, 1024)]):
        a, w, bias = layer(device, dtype, m, n, k)
        wider = a.new_full((m, n + 9), 7)
        y = epifuse.linear_softmax(a, w, bias, out=wider[:, 3:-6])
        exact = z(a.double(), w.double(), bias).softmax(-1)
        assert_near(y, exact, dtype)
        assert torch.equal(y.gather(1, exact.argmax(1, keepdim=True))[:, 0], y.amax(1))
        assert (wider[:, :3] == 7).all()
        assert (wider[:, -6:] == 7).all()


def test_bmm_rcr_softmax(device):
    compare(
        lambda a, w: epifuse.linear_softmax(a, w, out=a.new_empty(16, 16, 24)),
        lambda a, w: z(a, w).softmax(-1),
        randn(device, F16, (16, 16, 64), (16, 24, 64), scale=0.5),
    )


def test_gemm_rcr_bias(device):
    shapes = [(4096, 4, 4), (1000, 81, 1024), (67200, 3, 256), (4, 2, 11), (2, 64, 0), (2, 0, 4)]
    large = [(m, n, k) for m in (1, 2048) for n, k in ((8314, 3072), (6912, 8314))]
    for shape in *shapes, (0, 4, 4), *large_on_cuda(device, large):
        compare(lambda *t: guide.gemm_rcr_bias("", *t), z, layer(device, F16, *shape))


SUFFIXES = {
    **{name: ACTIVATIONS[name] for name in ("relu", "sigmoid", "tanh", "hardswish", "gelu")},
    "swish": ACTIVATIONS["silu"],
    "fast_gelu": ACTIVATIONS["gelu_tanh"],
    "add": lambda y, d0: y + d0,
    "add_relu": lambda y, d0: (y + d0).relu(),
    "add_add": lambda y, d0, d1: y + d0 + d1,
    "add_add_relu": lambda y, d0, d1: (y + d0 + d1).relu(),
    "mul": lambda y, d0: y * d0,
    "mul_add": lambda y, d0, d1: y * d0 + d1,
    "mul_tanh": lambda y, d0: (y * d0).tanh(),
    "sigmoid_mul": lambda y, d0: y.sigmoid() * d0,
    "sigmoid_mul_tanh": lambda y, d0: (y.sigmoid() * d0).tanh(),
}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_suffixes(device, suffix):
    count = suffix.count("add") + suffix.count("mul")
    shapes = [(8, 8, 8), ((2, 32), 128, 256), ((21, 5), 512, 1024)]
    if not count:
        shapes = [(128, 64, 1020), (128, 63, 1024), *((m, 64, 1024) for m in (1, 7, 64, 127, 128))]
    for shape in shapes:
        a, w, bias = layer(device, F16, *shape)
        compare(
            lambda *t: guide.gemm_rcr_bias(suffix, *t),
            lambda *t: SUFFIXES[suffix](z(*t[:3]), *t[3:]),
            [a, w, bias, *randn(device, F16, *[(*a.shape[:-1], len(w))] * count)],
        )


def test_permute(device):
    inputs = layer(device, F16, (2, 50), 3 * 4 * 16, 64)
    assert guide.gemm_rcr_bias_permute(*inputs, 4).is_contiguous()
    compare(
        lambda *t: guide.gemm_rcr_bias_permute(*t, 4),
        lambda *t: z(*t).view(2, 50, 3, 4, 16).permute(2, 0, 3, 1, 4),
        inputs,
    )


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_dual_gemm(device, activation):
    large = [(1024, 1024, 2048), (4096, 4096, 8192), *((m, 2048, 1024) for m in (1024, 2048, 4096))]
    for m, n, k in (128, 128, 256), *large_on_cuda(device, large):
        a, w0, _ = layer(device, F16, m, n, k)
        for w1 in w0.flip(0), w0[:1]:
            compare(
                lambda *t: guide.dual_gemm_rcr(*t, activation),
                lambda a, w0, w1: ACTIVATIONS[activation](z(a, w0)) * z(a, w1),
                [a, w0, w1],
            )


def test_dual_division(device):
    large = [(512, 256, 512, 512), (64, 1024, 1024, 2048)]
    for batch, m, n, k in (37, 63, 64, 128), *large_on_cuda(device, large):
        a, b0, b1 = randn(device, F16, (batch, m, k), (batch, k, n), (batch, k, n))
        inputs = [a.abs(), b0, b1.abs()]
        compare(guide.dual_bmm_rrr_div, lambda a, b0, b1: (a @ b0) / (a @ b1), inputs)


# ---- AttnMatMul


@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64], ids=str)
def test_attn_matmul(device, dtype):
    shapes = [(8, 1024, 1024), *large_on_cuda(device, [(1024, 3072, 1024), (1024, 1024, 1024)])]
    for shape, transpose_x, transpose_w in itertools.product(shapes, *[(False, True)] * 2):
        x, w, bias = layer(device, dtype, *shape)
        y, biased = x.new_empty(2, *shape[:2])
        stored = x.mT.contiguous() if transpose_x else x, w if transpose_w else w.mT.contiguous()
        guide.attn_matmul(*stored, bias, y, biased, transpose_x, transpose_w)
        assert_sums_near(y, z(x.double(), w.double()), dtype)
        assert_sums_near(biased, z(x.double(), w.double(), bias), dtype)


def around(branch, x, scale, bias, pre_layer_norm):
    norm = partial(functional.layer_norm, normalized_shape=scale.shape, weight=scale, bias=bias)
    return x + branch(norm(x)) if pre_layer_norm else norm(x + branch(x))


def layer_norm(device, dtype, width):
    scale, bias = randn(device, dtype, (width,), (width,), scale=0.1)
    return 1 + scale, bias


each_place = pytest.mark.parametrize("pre", [False, True], ids=["post-norm", "pre-norm"])


@each_place
@pytest.mark.parametrize(("length", "past"), [(128, 0), (1, 128)], ids=["training", "decoding"])
def test_fused_attention(device, length, past, pre):
    dtype, batch, heads, size, width = F16 if device == "cuda" else F32, 8, 16, 64, 1024
    mask = torch.rand(batch, 1, length, past + length, device=device).lt(0.2) * -1e9
    cache = randn(device, dtype, (2, batch, heads, past + 7, size))[0] if past else None

    def ours(*tensors):
        norm = ef.Norm(*tensors[5:], centered=True)
        return guide.fused_attention(*tensors[:5], norm, pre, mask, cache_kv=cache, past=past)

    def plain(x, qkv_weight, qkv_bias, out_weight, out_bias, *norm):
        def branch(n):
            q, k, v = torch.einsum("bse,thde->tbhsd", n, qkv_weight) + qkv_bias[:, None, :, None]
            if past:
                k, v = torch.cat([cache[:, :, :, :past].double(), torch.stack([k, v])], 3)
            y = (q @ k.mT * size**-0.5 + mask).softmax(-1) @ v
            return y.transpose(1, 2).flatten(2) @ out_weight + out_bias

        return around(branch, x, *norm, pre)

    x, *biases = randn(device, dtype, (batch, length, width), (3, heads, size), (width,))
    weights = randn(device, dtype, (3, heads, size, width), (width, width), scale=width**-0.5)
    inputs = [x, weights[0], biases[0], weights[1], biases[1], *layer_norm(device, dtype, width)]
    compare(ours, plain, inputs, gradients=not past)


@each_place
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_fused_feedforward(device, activation, pre):
    def ours(*tensors):
        return guide.fused_feedforward(
            *tensors[:5], ef.Norm(*tensors[5:], centered=True), pre, activation
        )

    def plain(x, w1, b1, w2, b2, *norm):
        return around(lambda n: ACTIVATIONS[activation](n @ w1 + b1) @ w2 + b2, x, *norm, pre)

    x, w1, b1 = layer(device, F32, (2, 13), 200, 96)
    _, w2, b2 = layer(device, F32, 1, 96, 200)
    inputs = [x, w1.T.contiguous(), b1, w2.T.contiguous(), b2, *layer_norm(device, F32, 96)]
    compare(ours, plain, inputs, gradients=True)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_fused_bias_dropout_residual_layer_norm(device, dtype):
    def ours(*tensors):
        norm = ef.Norm(*tensors[3:], centered=True)
        return guide.fused_bias_dropout_residual_layer_norm(*tensors[:3], norm)

    def plain(x, residual, bias, *norm):
        return around(lambda _: x + bias, residual, *norm, False)

    inputs = randn(device, dtype, (8, 128, 1024), (8, 128, 1024), (1024,))
    compare(ours, plain, [*inputs, *layer_norm(device, dtype, 1024)], gradients=True)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("keys", [5, 4])
def test_gate_attention(device, dtype, keys):
    keep = (torch.arange(3 * keys, device=device) % 3 > 0).view(3, 1, 1, keys)

    def plain(x, q, k, v, bias, gate_weight, gate_bias):
        y = (q @ k.mT / 2 + bias + ~keep * -1e9).softmax(-1) @ v
        gate = (torch.einsum("rsc,chd->rshd", x, gate_weight) + gate_bias).sigmoid()
        return (gate * y.transpose(1, 2)).flatten(2)

    shapes = (3, 5, 6), (3, 2, 5, 4), *[(3, 2, keys, 4)] * 2, (1, 2, 5, keys), (6, 2, 4), (2, 4)
    inputs = randn(device, dtype, *shapes)
    compare(lambda *t: guide.gate_attention(*t[:4], keep, *t[4:]), plain, inputs, gradients=True)


# ---- softmax and glu

WIDTHS = (6, 11, 18, 33, 66, 72, 124, 132, 264, 1154, 1409, 1924, 3848, 12500)
SOFTMAX = [
    *(((rows, width), -1) for width in WIDTHS for rows in (1, 13)),
    *(((4096, 6), -1), ((2, 100, 100), -1), ((2, 24, 2, 64), -1)),
    *(((batch, 6, width, 3, 3), 2) for batch in (1, 2) for width in (8, 32, 64)),
    *(((2, 1, 3), 1), ((2, 64, 32, 64), 1), ((64, 3, 3), 0), ((0, 3, 3), 0), ((2, 0, 3), 1)),
    *(((2, 3, 5, 2, 1), 2), ((2, 3, 5, 2, 1), -3), ((2, 6, 1, 1), 1)),
    *(((batch, 260, 4), axis) for batch in (1, 64) for axis in (-2, -1)),
]
LARGE_SOFTMAX = [((4096, 3848), -1), ((32768, 260, 4), -2), ((32768, 260, 4), -1)]


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_softmax(device, dtype):
    for shape, axis in SOFTMAX + large_on_cuda(device, LARGE_SOFTMAX if dtype is F16 else []):
        (x,) = randn(device, dtype, shape)
        assert_near(ef.softmax(x, axis), x.double().softmax(axis), dtype)


@pytest.mark.parametrize("types", [*itertools.product([*TYPES, F64], repeat=2)], ids=str)
def test_glu(device, types):
    counting = torch.arange(8.0, device=device).view(4, 2)
    deep = torch.randn((2,) * 4 + (1,) * 11 + (2,), device=device).permute(*range(15, -1, -1))
    for x, axis in (counting, 0), (counting, 1), (deep, -2):
        exact = functional.glu(x.to(types[0]).double(), axis)
        y = epifuse.glu(x.to(types[0]), axis, out=torch.empty_like(exact, dtype=types[1]))
        assert_near(y, exact, types[1])

    special = [[math.inf, 1], [-math.inf, 1], [math.inf, -math.inf], [math.nan, 1]]
    x = torch.tensor(special, dtype=types[0], device=device)
    y = epifuse.glu(x, -1, out=x.new_empty(4, 1, dtype=types[1]))
    assert str(y.flatten().tolist()) == "[inf, -inf, nan, nan]"


@pytest.mark.parametrize(
    ("shape", "axis", "message"),
    [((3, 2), 0, "odd"), ((2, 2), 3, "out of range"), ((4, 4, 4), 0, "y has shape")],
)
def test_glu_refuses(shape, axis, message):
    with pytest.raises(ValueError, match=message):
        epifuse.glu(torch.ones(shape), axis, out=torch.empty(4, 4, 4))
