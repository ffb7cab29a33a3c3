"""The array functions, with NumPy."""

import numpy
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import epifuse

random = numpy.random.default_rng(0).standard_normal
X, WEIGHT, BIAS, SKIP = random((2, 7, 12)), random((19, 12)) / 4, random(19), random((2, 7, 19))
Z = X @ WEIGHT.T + BIAS
LABELS = numpy.arange(14).reshape(2, 7)

each_dtype = pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])


def lse_of(z, axis=-1):
    return numpy.log(numpy.exp(z).sum(axis))


def softmax_of(z):
    return numpy.exp(z - lse_of(z)[..., None])


def rounded(dtype, *arrays):
    if dtype == "bfloat16":
        dtype = pytest.importorskip("ml_dtypes").bfloat16
    return [array.astype(dtype) for array in arrays]


def assert_near(actual, exact, dtype):
    """One rounding to a 16-bit dtype, or a few in the sums."""
    summed = 1e-13 if dtype == "float64" else 4e-6
    stored = {"float16": 2**-10, "bfloat16": 2**-7}.get(dtype, 0)
    assert (actual.dtype.name, actual.shape) == (dtype, exact.shape)
    assert_allclose(actual.astype(float), exact, rtol=stored + summed, atol=summed)


@each_dtype
def test_linear_family(dtype):
    x, weight, bias = rounded(dtype, X, WEIGHT, BIAS)
    z = 0.5 * x.astype(float) @ weight.astype(float).T + bias.astype(float)
    wide = "float64" if dtype == "float64" else "float32"
    assert_near(epifuse.linear(x, weight, bias, scale=0.5), z, dtype)
    y, lse = epifuse.linear_softmax(x, weight, bias, scale=0.5, return_lse=True)
    assert_near(y, softmax_of(z), dtype)
    assert_near(lse, lse_of(z), wide)
    y = epifuse.linear_softmax(x, weight, bias, scale=0.5, log=True)
    assert_near(y, numpy.log(softmax_of(z)), dtype)
    assert_near(epifuse.linear_logsumexp(x, weight, bias, scale=0.5), lse_of(z), wide)
    assert_near(epifuse.linear_exp(x, weight, lse, bias, scale=0.5), softmax_of(z), dtype)


@each_dtype
def test_softmax_family(dtype):
    (x,) = rounded(dtype, X)
    z = x.astype(float)
    assert_near(epifuse.softmax(x), softmax_of(z), dtype)
    assert_near(epifuse.log_softmax(x, axis=2), numpy.log(softmax_of(z)), dtype)
    assert_near(epifuse.logsumexp(x), lse_of(z), "float64" if dtype == "float64" else "float32")


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_softmax_on_any_axis_keeps_the_order_of_axes(axis):
    x, mask = numpy.asfortranarray(Z), (SKIP > -1) | (SKIP.max(axis, keepdims=True) == SKIP)
    scoring = {"scale": 0.5, "bias": BIAS, "mask": mask}
    z = numpy.where(mask, 0.5 * Z + BIAS, -numpy.inf)
    y, lse = epifuse.softmax(x, axis, return_lse=True, **scoring)
    assert y.flags.f_contiguous
    assert_near(y, numpy.exp(z - numpy.expand_dims(lse_of(z, axis), axis)), "float64")
    assert_near(lse, lse_of(z, axis), "float64")
    assert_near(epifuse.logsumexp(x, axis, **scoring), lse, "float64")
    given = read_only(numpy.asarray(lse + numpy.log(2)))
    assert_near(epifuse.softmax(x, axis, lse=given, **scoring), y / 2, "float64")


def sigmoid(z):
    return 1 / (1 + numpy.exp(-z))


@each_dtype
def test_gates(dtype):
    (x,) = rounded(dtype, X)
    z = x.astype(float)
    assert_near(epifuse.glu(x), z[..., :6] * sigmoid(z[..., 6:]), dtype)
    assert_near(epifuse.glu(x, 0, activation="relu"), z[:1] * z[1:].clip(0), dtype)
    assert_near(epifuse.gated(x, x[0, 0]), z * sigmoid(z) * z[0, 0], dtype)


def test_glu_into_one_of_its_halves():
    x = X.copy()
    epifuse.glu(x, out=x[..., :6])
    assert_near(x, numpy.dstack([X[..., :6] * sigmoid(X[..., 6:]), X[..., 6:]]), "float64")


@pytest.mark.parametrize("index", [..., (0, 0)], ids=["batch", "vector"])
def test_gated_layers(index):
    x, value_weight = X[index], WEIGHT[::-1]
    hidden = Z[index] * sigmoid(Z[index]) * (x @ value_weight.T)
    assert_near(epifuse.linear_gated(x, WEIGHT, value_weight, BIAS), hidden, "float64")
    y = epifuse.gated_mlp(x, WEIGHT, value_weight, WEIGHT.T, gate_bias=BIAS, down_bias=X[1, 1])
    assert_near(y, hidden @ WEIGHT + X[1, 1], "float64")


def test_cross_entropy_with_its_gradient_over_the_logits():
    logits, one_hot, counted = Z.swapaxes(1, 2).copy(), numpy.eye(19)[LABELS], LABELS != 3
    loss, lse = epifuse.cross_entropy(
        logits, LABELS, axis=1, ignore_index=3, return_lse=True, gradient_out=logits
    )
    assert_near(loss, (lse_of(Z) - (Z * one_hot).sum(-1))[counted].mean(), "float64")
    assert_near(lse, lse_of(Z) * counted, "float64")
    gradient = (softmax_of(Z) - one_hot) * counted[..., None] / 13
    assert_near(logits.swapaxes(1, 2), gradient, "float64")
    assert epifuse.cross_entropy(Z, LABELS * 0, ignore_index=0) == 0


def test_head():
    x, z, labels = X[0], Z[0], LABELS[1]
    p, one_hot = softmax_of(z), numpy.eye(19)[labels]
    logprobs, entropy = epifuse.linear_logprobs(x, WEIGHT, labels, BIAS, return_entropy=True)
    assert_near(logprobs, numpy.log((p * one_hot).sum(-1)), "float64")
    assert_near(entropy, -(p * numpy.log(p)).sum(-1), "float64")

    gradients, prediction = tuple(map(numpy.empty_like, (x, WEIGHT, BIAS))), numpy.empty(7, "int32")
    outputs = {"gradients_out": gradients, "prediction_out": prediction}
    loss = epifuse.linear_cross_entropy(
        x, WEIGHT, labels, linear_bias=BIAS, reduction="sum", **outputs
    )
    assert_near(loss, -logprobs.sum(), "float64")
    assert_array_equal(prediction, z.argmax(-1))
    dz = p - one_hot
    for gradient, exact in zip(gradients, (dz @ WEIGHT, dz.T @ x, dz.sum(0)), strict=True):
        assert_near(gradient, exact, "float64")


def test_whole_epilogue():
    product, preactivation = numpy.empty_like(Z), numpy.empty_like(Z)
    y = epifuse.linear(
        X,
        WEIGHT,
        BIAS,
        activation="relu",
        then=[("multiply", BIAS)],
        residual=SKIP,
        final_activation="tanh",
        product_out=product,
        preactivation_out=preactivation,
    )
    assert_near(y, numpy.tanh(Z.clip(0) * BIAS + SKIP), "float64")
    assert_near(product, Z - BIAS, "float64")
    assert_near(preactivation, Z, "float64")


@pytest.mark.parametrize("axis", [-2, 1])
def test_exp_with_an_lse_per_column(axis):
    y = epifuse.linear_exp(X, WEIGHT, lse_of(Z, -2), BIAS, axis=axis)
    assert_near(y.sum(-2), numpy.ones((2, 19)), "float64")


def test_remainder():
    x, weight = numpy.full((1, 1), 1e4, "float32"), numpy.full((4, 1), 1e4, "float32")
    remainder = numpy.empty(1, "float32")
    lse = epifuse.linear_logsumexp(x, weight, remainder_out=remainder)
    assert_allclose(epifuse.linear_exp(x, weight, lse, lse_remainder=remainder), 0.25, rtol=1e-6)


def test_vector():
    x, z = X[0, 0], Z[0, 0]
    assert_near(epifuse.linear(x, WEIGHT, BIAS, residual=BIAS), z + BIAS, "float64")
    y, lse = epifuse.linear_softmax(x, WEIGHT, BIAS, return_lse=True)
    assert_near(lse, lse_of(z), "float64")
    assert_near(epifuse.linear_exp(x, WEIGHT, lse, BIAS), y, "float64")
    weights, biases = numpy.stack([WEIGHT, -WEIGHT]), numpy.stack([BIAS, -BIAS])
    assert_near(epifuse.linear(x, weights, biases), numpy.stack([z, -z]), "float64")


def test_negative_strides_and_read_only_inputs():
    bias = numpy.broadcast_to(BIAS[::-1], Z.shape)
    assert_near(epifuse.linear(X[..., ::-1], WEIGHT[::-1, ::-1], bias), Z[..., ::-1], "float64")


def test_out_is_filled_and_nothing_around_it():
    buffer = numpy.full((2, 7, 30), 5.0)
    out = buffer[..., 3:22]
    assert epifuse.linear(X, WEIGHT, BIAS, out=out) is out
    assert_near(out, Z, "float64")
    assert (numpy.delete(buffer, numpy.s_[3:22], -1) == 5).all()


def test_in_place():
    y = SKIP.copy()
    assert_near(epifuse.linear(X, WEIGHT, BIAS, residual=y, out=y), Z + SKIP, "float64")
    assert_near(epifuse.softmax(y, out=y), softmax_of(Z + SKIP), "float64")


def test_zero_masked_rows():
    x = numpy.full(3, -numpy.inf)
    assert numpy.isnan(epifuse.softmax(x)).all()
    assert_array_equal(epifuse.softmax(x, zero_masked_rows=True), 0)


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


BAD_CALLS = [
    (lambda y: epifuse.linear(X, WEIGHT, out=read_only(y)), ValueError, "y .*read-only"),
    (lambda y: epifuse.linear(X, WEIGHT, out=y[0]), ValueError, "y"),
    (lambda y: epifuse.linear(y[..., :12], WEIGHT, out=y), ValueError, "overlap"),
    (lambda y: epifuse.linear(X, WEIGHT.T, out=y), ValueError, "weight"),
    (lambda y: epifuse.linear(X.tolist(), WEIGHT, out=y), TypeError, "x must be a DLPack array"),
    (lambda y: epifuse.linear(X, WEIGHT, 1.0, out=y), TypeError, "bias must be a DLPack array"),
    (lambda y: epifuse.linear(X[0, 0], WEIGHT, 1.0, out=y[0, 0]), TypeError, "bias must be a"),
    (lambda y: epifuse.linear(X, WEIGHT, BIAS + 1j, out=y), TypeError, "bias .*complex"),
    (lambda y: epifuse.linear(X, WEIGHT, scale="2", out=y), TypeError, "scale must be a number"),
    (lambda y: epifuse.linear(X, WEIGHT, activation=abs, out=y), ValueError, "activation must be"),
    (lambda y: epifuse.softmax(Z.reshape((1,) * 16 + (-1,)), out=y), ValueError, "16 axes"),
    (lambda y: epifuse.softmax(Z, axis=3, out=y), ValueError, "axis 3 is out of range"),
    (lambda y: epifuse.softmax(Z, axis=None, out=y), TypeError, "axis must be an integer"),
    (lambda y: epifuse.softmax(Z.astype(int), out=y), ValueError, "x has dtype i64"),
    (lambda y: epifuse.softmax(Z, mask=Z, out=y), ValueError, "mask has dtype"),
    (lambda y: epifuse.softmax(Z, lse=Z[..., 0], return_lse=True, out=y), ValueError, "both given"),
    (lambda y: epifuse.glu(Z, out=y), ValueError, "odd extent"),
    (lambda y: epifuse.gated(Z, X, out=y), ValueError, "gate|value"),
    (lambda y: epifuse.linear_gated(X, WEIGHT, WEIGHT[1:], out=y), ValueError, "value_weight"),
    (lambda y: epifuse.cross_entropy(Z, LABELS + 19, gradient_out=y), ValueError, "target"),
    (lambda y: epifuse.cross_entropy(Z, LABELS, ignore_index=0.5), TypeError, "an integer"),
    (lambda y: epifuse.cross_entropy(Z, LABELS, ignore_index=2**70), ValueError, "of 64 bits"),
    (lambda y: epifuse.cross_entropy(Z, LABELS, reduction="max"), ValueError, "not 'max'"),
]


@pytest.mark.parametrize(("call", "exception", "message"), BAD_CALLS)
def test_bad_input_writes_nothing(call, exception, message):
    y = numpy.full(Z.shape, 5.0)
    with pytest.raises(exception, match=message):
        call(y)
    assert (y == 5).all()


@pytest.mark.parametrize(
    ("gate", "value", "expected"),
    [
        ((3, "f4"), (3, "f2"), "f4"),
        ((3, "f2"), (3, "f8"), "f8"),
        ((3, "f2"), (3, "f2"), "f2"),
        (((), "f4"), (3, "f2"), "f2"),
        ((3, "f2"), ((), "f4"), "f2"),
        (((), "f4"), ((), "f2"), "f4"),
    ],
)
def test_gated_promotes_as_pytorch_does(gate, value, expected):
    assert epifuse.gated(numpy.ones(*gate), numpy.ones(*value)).dtype == expected


def test_a_wide_residual_stream_stays_wide():
    x = numpy.ones((2, 2), "f2")
    assert epifuse.linear(x, x, residual=x.astype("f4")).dtype == "f4"
    assert epifuse.linear(x, x, x.astype("f4"), residual=numpy.ones((), "f4")).dtype == "f2"


def test_a_masked_array_is_refused():
    with pytest.raises(TypeError, match="x is a masked array"):
        epifuse.softmax(numpy.ma.masked_less(numpy.arange(4.0), 2))
