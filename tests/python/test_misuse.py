"""Arguments that pass for something else: bools, shrunken storages, and autograd's tensors."""

import contextlib
import inspect

import numpy
import pytest
import torch
from torch.nn import functional

import epifuse
import epifuse.torch as ef
from cases import as_tuple, each_case, each_operator

X, Q, LABELS = torch.eye(4), torch.eye(4)[None, None], torch.arange(4)
OPERANDS = {
    **dict.fromkeys(("softmax", "log_softmax", "logsumexp", "glu"), (X,)),
    **dict.fromkeys(("linear", "linear_softmax", "linear_logsumexp", "gated"), (X, X)),
    **dict.fromkeys(("linear_cross_entropy", "linear_logprobs"), (X, X, LABELS)),
    **dict.fromkeys(("attention", "scaled_dot_product_attention"), (Q, Q, Q)),
    "linear_exp": (X, X, X[0]),
    "linear_gated": (X, X, X),
    "gated_mlp": (X, X, X, X),
    "cross_entropy": (X, LABELS),
    "merge_attention": (X[None], X[:1]),
    "rope": (X, X, X),
    "experts": (X, LABELS[:, None], X[:, :1], X[None], X[None], X[None]),
}
ARRAY_FUNCTIONS = [name for name in OPERANDS if hasattr(epifuse, name)]


def parameters(function):
    return inspect.signature(function).parameters


# ---- A bool for a number


def numbers_of(function):
    """The parameters whose type is a number."""
    return [
        name
        for name, each in parameters(function).items()
        if {"int", "float"} & {*inspect.formatannotation(each.annotation).split(" | ")}
        and name not in ("_stacklevel", "stream")
    ]


def routes(name):
    """Each is (a function, its operands, a context)."""
    operands, function = OPERANDS[name], getattr(ef, name)
    learnt = (operands[0].clone().requires_grad_(), *operands[1:])
    yield function, operands, contextlib.nullcontext
    yield function, learnt, contextlib.nullcontext
    yield function, learnt, lambda: torch.device("cpu")  # a mode, so the dispatcher
    yield function, [each.to("meta") for each in operands], contextlib.nullcontext
    if name in ARRAY_FUNCTIONS:
        yield getattr(epifuse, name), [each.numpy() for each in operands], contextlib.nullcontext
    if name.endswith("cross_entropy"):
        yield function, (*operands[:-1], X), contextlib.nullcontext


@pytest.mark.parametrize("name", OPERANDS)
@pytest.mark.parametrize("value", [True, False, numpy.True_, torch.tensor(True)], ids=repr)
def test_a_bool_is_no_number(name, value):
    for function, operands, context in routes(name):
        needed = {"dim": 1} if "softmax" in name or name == "logsumexp" else {}
        needed = {key: needed[key] for key in needed if key in parameters(function)}
        for keyword in numbers_of(function):
            if keyword.startswith("lora"):
                needed |= dict.fromkeys(("lora_a", "lora_b"), operands[1])
            if keyword == "divisor" and not isinstance(value, bool):
                continue  # an array's dtype is the library's to check
            with (
                context(),
                pytest.raises((TypeError, ValueError), match=r"bool|ignore_index needs"),
            ):
                function(*operands, **{**needed, keyword: value})


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("keyword", ["bias", "residual", "lora_a"])
def test_a_number_is_no_tensor(keyword, learns):
    x = torch.ones(2, 2, requires_grad=learns)
    with pytest.raises(TypeError, match="must be a tensor"):
        ef.linear(x, x, **{keyword: 1.0})


def test_numbers_are_found():
    assert {"causal_offset", "window", "scale", "dropout_p"} <= {*numbers_of(ef.attention)}


def test_a_bool_is_no_number_when_compiled():
    with pytest.raises(TypeError, match="causal_offset must be a number, not the bool True"):
        torch.compile(lambda q: ef.attention(q, q, q, causal_offset=True), backend="eager")(Q)


@pytest.mark.parametrize("option", ["threads", "max_workspace"])
def test_a_bool_is_no_limit(option):
    with pytest.raises(TypeError, match=option):
        epifuse.options(**{option: True})


def test_is_causal(device):
    q, k = torch.randn(2, 2, 5, 8, device=device), torch.randn(2, 2, 7, 8, device=device)
    expected = functional.scaled_dot_product_attention(q, k, k, is_causal=True)
    torch.testing.assert_close(ef.attention(q, k, k, is_causal=True), expected)
    out = torch.empty_like(q)
    torch.testing.assert_close(epifuse.attention(q, k, k, is_causal=True, out=out), expected)
    for keywords in {"causal_offset": 1}, {"bottom_right": True}:
        alone, both = (ef.attention(q, k, k, is_causal=c, **keywords) for c in (False, True))
        assert torch.equal(alone, both)


# ---- Array functions on PyTorch's tensors


def outputs_of(name):
    """A tensor for each keyword that receives something."""
    function, operands = getattr(epifuse, name), [each.numpy() for each in OPERANDS[name]]
    shape = as_tuple(function(*operands))[0].shape
    rows = shape[:-1] if len(shape) > 1 else (4,)
    shapes = {
        "out": shape,
        "product_out": shape,
        "preactivation_out": shape,
        "gradient_out": X.shape,
    }
    found = {key for key in parameters(function) if key.split("_")[-1] == "out"} - {"bad_data_out"}
    outputs = {key: torch.zeros(shapes.get(key, rows)) for key in found}
    if "prediction_out" in found:
        outputs |= {"prediction_out": LABELS.clone(), "gradients_out": (X * 0, X * 0, None)}
    return outputs


def tensors_in(outputs):
    return [t for each in outputs.values() for t in as_tuple(each) if t is not None]


@pytest.mark.parametrize("name", ARRAY_FUNCTIONS)
def test_writing_moves_the_version_counter(name):
    operands, outputs = OPERANDS[name], outputs_of(name)
    weight = torch.ones((), requires_grad=True)
    losses = [(weight * each).sum() for each in tensors_in(outputs)]
    unharmed = sum((weight * each).sum() for each in operands)
    getattr(epifuse, name)(*operands, **outputs)
    unharmed.backward()
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("name", ARRAY_FUNCTIONS)
def test_a_tensor_that_needs_a_gradient_is_refused(name):
    function, (x, *others), outputs = getattr(epifuse, name), OPERANDS[name], outputs_of(name)
    x = x.clone()
    for tensor in filter(torch.is_floating_point, (x, *tensors_in(outputs))):
        tensor.requires_grad_()
        with pytest.raises(ValueError, match="needs a gradient"):
            function(x, *others, **outputs)
        with torch.no_grad():  # as PyTorch's own out= does
            function(x, *others, **outputs)
        tensor.requires_grad_(False)


@pytest.mark.parametrize("word", [torch.zeros(1), torch.zeros(2, dtype=torch.int32)])
def test_bad_data_out_is_one_word(word):
    with pytest.raises(ValueError, match="bad_data_out must be one i32"):
        epifuse.cross_entropy(X.numpy(), LABELS, bad_data_out=word)


# ---- A storage that has shrunk


def inside_a_buffer(tensor):
    buffer = tensor.new_empty(tensor.numel() + 16)
    return buffer[16:].view(tensor.shape).copy_(tensor).detach()


def shrink(tensor, keeps):
    storage = tensor.untyped_storage()
    storage.resize_(storage.nbytes() - tensor.itemsize if keeps == "nearly all" else 0)


each_size = pytest.mark.parametrize("keeps", ["nothing", "nearly all"])


def no_data():
    """The second is PyTorch's own error, for a view that is taken on the way."""
    return pytest.raises((ValueError, RuntimeError), match=r"no data|out of bounds for storage")


@each_case()
@each_size
def test_an_input_in_a_shrunken_storage(device, case, keeps):
    contexts = contextlib.nullcontext, lambda: torch.device("cpu"), lambda: torch.autocast(device)
    for index in range(len(case.shapes.split())):
        inputs = case.inputs(device, torch.float32)
        inputs[index] = inside_a_buffer(inputs[index])
        shrink(inputs[index], keeps)
        for is_learnt in False, True:
            inputs[0].requires_grad_(is_learnt)
            for context in contexts:
                with context(), no_data():
                    case.ours(*inputs)


@each_operator
@each_size
def test_a_saved_tensor_in_a_shrunken_storage(device, case, keeps):
    def run():
        saved = []
        hooks = (lambda each: saved.append(inside_a_buffer(each)) or saved[-1], lambda each: each)
        with torch.autograd.graph.saved_tensors_hooks(*hooks):
            y = as_tuple(case.ours(*case.inputs(device, torch.float32, requires_grad=True)))[0]
        return y, [each for each in saved if each.numel() > 2]

    y, saved = run()
    for tensor in saved:
        shrink(tensor, keeps)
    with no_data():
        y.sum().backward()


@pytest.mark.parametrize("name", ARRAY_FUNCTIONS)
@each_size
def test_an_array_in_a_shrunken_storage(name, keeps):
    for index in 0, 1:
        (x, *others), outputs = OPERANDS[name], outputs_of(name)
        x, outputs["out"] = pair = inside_a_buffer(x), inside_a_buffer(outputs["out"])
        shrink(pair[index], keeps)
        with no_data():
            getattr(epifuse, name)(x, *others, **outputs)


def test_parts_in_a_shrunken_storage():
    part = inside_a_buffer(X)
    shrink(part, "nothing")
    with no_data():
        ef.merge_attention([X, part], [X[0], X[0]])
