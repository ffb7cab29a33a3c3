"""Experts against f64, under every kind of routing. cases.py brings them to the shared tests."""

import math

import numpy
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import epifuse
import epifuse.torch as ef
import layers
from cases import assert_near

F32, BF16, F16, F64 = torch.float32, torch.bfloat16, torch.float16, torch.float64
COUNT, WIDTH, HIDDEN = 8, 72, 40
TILE_EDGES = (1, 63, 64, 65, 0, 127, 128, 129)


def uniform(tokens=150, choices=3):
    return torch.rand(tokens, COUNT).topk(choices).indices


def at_tile_edges():
    indices = torch.arange(COUNT).repeat_interleave(torch.tensor(TILE_EDGES))
    return indices[torch.randperm(len(indices)), None]


ROUTINGS = {
    "uniform": uniform,
    "one-token": lambda: uniform(1),
    "few-tokens": lambda: uniform(5, 2),
    "empty-experts": lambda: torch.randint(3, (100, 1)) * 3 + torch.tensor([0, 1]),
    "one-expert": lambda: torch.full((300, 1), 5),
    "tile-edges": at_tile_edges,
    "skewed": lambda: (0.3 ** torch.arange(COUNT)).expand(400, -1).multinomial(2),
    "twice": lambda: torch.randint(COUNT, (70, 1)).expand(-1, 2),
    "other-ranks": lambda: torch.randint(2 * COUNT, (150, 3)),
    "other-ranks-few": lambda: torch.tensor([[COUNT, 2], [COUNT + 1, COUNT], [2, 2**31 - 1]]),
    "i32": lambda: uniform().int(),
}
GPT_OSS = {"joining": "interleaved", "limit": 7.0, "gate_scale": 1.702, "value_offset": 1.0}
FORMS = {
    "separate": {},
    "separate-biases": {"has_biases": True, "activation": "gelu"},
    "halves": {"joining": "halves"},
    "halves-transposed": {"joining": "halves", "is_transposed": True},
    "interleaved": {"joining": "interleaved", "has_biases": True},
    "gpt-oss": {**GPT_OSS, "has_biases": True, "is_transposed": True},
    "plain": {"is_gated": False, "has_biases": True, "activation": "gelu"},
}


def arguments_for(
    indices, device, dtype, has_biases=False, is_transposed=False, is_gated=True, **keywords
):
    def random(*shape, deviation=1.0):
        return (deviation * torch.randn(shape)).to(device, dtype)

    def weight(rows, columns):
        values = random(COUNT, rows, columns, deviation=columns**-0.5)
        return values.mT.contiguous().mT if is_transposed else values

    rows = 2 * HIDDEN if "joining" in keywords else HIDDEN
    tensors = {
        "x": random(*indices.shape[:-1], WIDTH),
        "weights": (0.5 + torch.rand(indices.shape)).to(device, dtype),
        "gate_weight": weight(rows, WIDTH),
        "down_weight": weight(WIDTH, HIDDEN),
    }
    if is_gated and "joining" not in keywords:
        tensors["value_weight"] = weight(HIDDEN, WIDTH)
    for name in ("gate", "value", "down") if has_biases else ():
        if f"{name}_weight" in tensors:
            tensors[f"{name}_bias"] = random(*tensors[f"{name}_weight"].shape[:2], deviation=0.3)
    for tensor in tensors.values():
        tensor.requires_grad_()
    return {"indices": indices.to(device), "value_weight": None, **tensors, **keywords}


def step(arguments, dy=None, function=ef.experts):
    """The result and the gradients, by name."""
    learnt = {name: t for name, t in arguments.items() if getattr(t, "requires_grad", False)}
    y = function(**arguments)
    dy = torch.ones_like(y) if dy is None else dy.to(y)
    gradients = torch.autograd.grad(y, [*learnt.values()], dy)
    return {"y": y.detach(), **dict(zip(learnt, gradients, strict=True))}


def in_f64(value):
    if not torch.is_tensor(value):
        return value
    copy = value.detach().cpu()
    return copy.double().requires_grad_(value.requires_grad) if copy.is_floating_point() else copy


def check(arguments, function=ef.experts):
    """Experts differ in the size of their gradients, so each is held to its own."""
    dtype = arguments["x"].dtype
    dy = torch.randn(arguments["x"].shape).to(dtype)
    ours = step(arguments, dy, function)
    exact = step({name: in_f64(each) for name, each in arguments.items()}, dy, layers.experts)
    for name, value in exact.items():
        assert ours[name].dtype is arguments.get(name, arguments["x"]).dtype
        is_by_expert = name.endswith(("_weight", "_bias"))
        for pair in zip(ours[name], value, strict=True) if is_by_expert else [(ours[name], value)]:
            assert_near(*pair, dtype, floor=pair[1].abs().max().item() / 3 if is_by_expert else 0)
    with torch.no_grad():
        assert_near(function(**arguments), exact["y"], dtype)
    return ours


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("form", ["halves", "gpt-oss"])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_routing(device, routing, form, dtype):
    check(arguments_for(ROUTINGS[routing](), device, dtype, **FORMS[form]))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [F32, BF16, F16, F64], ids=str)
@pytest.mark.parametrize("general", [False, True], ids=["default", "general"])
def test_form(device, form, dtype, general):
    arguments = arguments_for(uniform(), device, dtype, **FORMS[form])
    with epifuse.options(force_general=general):
        gradients = check(arguments)
    for name in "gate_weight", "down_weight":
        assert gradients[name].stride() == arguments[name].stride()


@pytest.mark.parametrize("form", ["separate", "halves", "gpt-oss", "plain"])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("limit", [1.0, 1.25])
def test_a_limit_clamps_and_stops_gradients(device, form, dtype, limit):
    """Halves are exact in any dtype, so no rounding takes a gate across the limit. One that is
    just at the limit keeps its gradient, as in torch.clamp."""
    arguments = arguments_for(uniform(), device, dtype, **{**FORMS[form], "limit": limit})
    with torch.no_grad():
        arguments["x"].random_(-1, 2)
        for name in "gate_weight", "value_weight", "gate_bias":
            if (tensor := arguments.get(name)) is not None:
                tensor.random_(-1, 2).mul_(torch.rand_like(tensor) < 0.3).mul_(0.5)
    clamped = check(arguments)["y"].float()
    free = ef.experts(**{**arguments, "limit": None}).float()
    assert (free - clamped).norm() > 0.1 * clamped.norm()


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_other_ranks_and_empty_experts_get_zeros(device, dtype):
    indices = torch.randint(2, (90, 2)) * COUNT + torch.tensor([1, 4])
    arguments = arguments_for(indices, device, dtype, **FORMS["gpt-oss"])
    is_elsewhere = arguments["indices"] >= COUNT
    arguments["weights"].data[is_elsewhere] = math.nan
    found = step(arguments)
    assert all(each.isfinite().all() for each in found.values())
    assert torch.equal(found["weights"] == 0, is_elsewhere)
    for name in "y", "x":
        assert torch.equal(~found[name].any(1), is_elsewhere.all(1))
    for name in "gate_weight", "down_weight", "gate_bias", "down_bias":
        assert found[name].flatten(1).any(1).nonzero().flatten().tolist() == [1, 4]


@pytest.mark.parametrize("tokens", [4, 150])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_a_nan_stays_in_its_token(device, tokens, dtype):
    arguments = arguments_for(uniform(tokens), device, dtype, **FORMS["gpt-oss"])
    arguments["x"].data[2, 7] = math.nan
    found, is_it = step(arguments), torch.arange(tokens, device=device) == 2
    with torch.no_grad():
        found["unsaved"] = ef.experts(**arguments)
    for name in "y", "unsaved", "weights":
        assert torch.equal(found[name].isnan(), is_it[:, None].expand_as(found[name]))
    assert found["x"][~is_it].isfinite().all()
    spoilt = found["down_weight"].isnan().flatten(1).any(1).nonzero().flatten()
    assert spoilt.tolist() == sorted(arguments["indices"][2].tolist())


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_bits_repeat_for_any_thread_count(device, dtype):
    arguments = arguments_for(uniform(1500), device, dtype, **FORMS["gpt-oss"])
    first = step(arguments)
    for threads in 0, 1:
        with epifuse.options(threads=threads):
            torch.testing.assert_close(step(arguments), first, rtol=0, atol=0)


@pytest.mark.parametrize("tokens", [2, 300])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_a_graph_replays_with_another_routing(cuda, tokens, dtype):
    arguments = arguments_for(uniform(tokens, 2), cuda, dtype, joining="halves")
    step(arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(arguments)
    for indices in torch.full((tokens, 2), 3), torch.randint(2 * COUNT, (tokens, 2)):
        arguments["indices"].copy_(indices)
        graph.replay()
        torch.testing.assert_close(captured, step(arguments), rtol=0, atol=0)


@pytest.mark.parametrize("leading", [(), (2, 5), (2, 1, 3)], ids=str)
def test_leading_axes(device, leading):
    check(arguments_for(torch.randint(COUNT, (*leading, 2)), device, F32))


@pytest.mark.parametrize("shape", [(0, 2), (3, 0), (2, 0, 2)], ids=str)
def test_nothing_chosen_gives_zeros(device, shape):
    arguments = arguments_for(torch.zeros(shape, dtype=torch.int64), device, BF16, has_biases=True)
    found = step(arguments)
    assert found["y"].shape == arguments["x"].shape
    assert not any(each.any() for each in found.values())


def test_f32_weights_beside_16_bits(device):
    arguments = arguments_for(uniform(), device, BF16, joining="halves")
    check({**arguments, "weights": torch.rand(150, 3, device=device, requires_grad=True)})
    assert ef.experts(**arguments, out_dtype=F32).dtype is F32


def test_autocast_without_a_value(device):
    arguments = arguments_for(uniform(), device, F32, joining="halves")
    with torch.autocast(device, BF16):
        y = ef.experts(**arguments)
    factors = {name: arguments[name].to(BF16) for name in ("x", "gate_weight", "down_weight")}
    assert torch.equal(y, ef.experts(**{**arguments, **factors}))


class _Backwards(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.epifuse.experts_backward.default:
            pairs = zip(operator._schema.arguments, args, strict=False)
            self.written = {a.name for a, value in pairs if a.alias_info and value is not None}
        return operator(*args, **(kwargs or {}))


def test_frozen_experts_ask_for_no_gradients_of_their_own(device):
    arguments = arguments_for(uniform(), device, BF16, joining="halves")
    for name in "gate_weight", "down_weight":
        arguments[name].requires_grad_(False)
    with _Backwards() as mode:
        check(arguments)
    assert mode.written == {"dx", "dweights"}


def test_only_the_gates_and_values_are_saved(device):
    arguments, saved = arguments_for(uniform(2000), device, BF16, joining="halves"), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        ef.experts(**arguments)
    (own,) = (each for each in saved if all(each is not given for given in arguments.values()))
    assert 1 <= own.nbytes / (2000 * 3 * 2 * HIDDEN * BF16.itemsize) < 1.3
    with torch.no_grad(), epifuse.trace() as calls:
        ef.experts(**arguments)
    assert [call.saved_size for call in calls] == [0]


@pytest.mark.parametrize("form", ["gpt-oss", "plain"])
def test_one_graph_serves_any_number_of_tokens(device, form):
    torch.compiler.reset()
    compiled = torch.compile(ef.experts, fullgraph=True, backend="aot_eager")
    for place, tokens in enumerate([7, 9, 300]):  # the second makes their count dynamic
        arguments = arguments_for(torch.randint(COUNT, (2, tokens, 3)), device, BF16, **FORMS[form])
        with torch.compiler.set_stance("fail_on_recompile" if place == 2 else "default"):
            found = step(arguments, function=compiled)
        torch.testing.assert_close(found, step(arguments), rtol=0, atol=0)


@pytest.mark.parametrize("tokens", [0, 1, 3, 65, 1000])
@pytest.mark.parametrize("indices", [torch.int32, torch.int64], ids=str)
def test_the_fake_kernel_knows_the_saved_size(device, tokens, indices):
    def saved_bytes(place):
        sizes, routing = [], uniform(tokens).to(indices)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), id):
            ef.experts(**arguments_for(routing, place, BF16, **FORMS["gpt-oss"]))
        return sizes

    assert saved_bytes("meta") == saved_bytes(device)


def test_an_export_without_gradients_still_has_them():
    arguments = arguments_for(uniform(), "cpu", F32)

    class Layer(torch.nn.Module):
        def forward(self, **given):
            return ef.experts(**given)

    frozen = {name: tensor.detach() for name, tensor in arguments.items()}
    check(arguments, torch.export.export(Layer(), (), frozen).module())


@pytest.mark.parametrize(
    ("changes", "exception", "words"),
    [
        ({"indices": torch.tensor([[0, 1], [2, -1], [3, 4]])}, ValueError, r"\[1, 1\] is -1"),
        ({"indices": torch.zeros(3, 2)}, ValueError, "indices"),
        ({"indices": [[0, 1]] * 3}, TypeError, "indices must be a tensor"),
        ({"weights": torch.ones(3, 3)}, ValueError, "weights"),
        ({"x": torch.ones(1, 3, WIDTH)}, ValueError, "leading axes"),
        ({"gate_weight": torch.ones(HIDDEN, WIDTH)}, ValueError, "gate_weight"),
        ({"down_weight": torch.ones(COUNT, HIDDEN, WIDTH)}, ValueError, "down_weight"),
        ({"joining": "halves"}, ValueError, "value_weight"),
        ({"joining": "both"}, ValueError, "'halves' or 'interleaved'"),
        ({"limit": math.nan}, ValueError, "limit"),
        ({"gate_scale": 0}, ValueError, "gate_scale"),
    ],
)
def test_refusals(changes, exception, words):
    with pytest.raises(exception, match=words):
        ef.experts(**{**arguments_for(uniform(3, 2), "cpu", F32), **changes})


def test_arrays():
    arguments = arguments_for(torch.randint(COUNT, (2, 5, 3)), "cpu", F32, **FORMS["gpt-oss"])
    expected = ef.experts(**arguments).detach().numpy()
    arrays = {n: t.detach().numpy() if torch.is_tensor(t) else t for n, t in arguments.items()}
    numpy.testing.assert_array_equal(epifuse.experts(**arrays), expected)
    out = numpy.empty((WIDTH, 5), "float32").T
    with pytest.raises(ValueError, match=r"with out=, x must be \[T, K\]"):
        epifuse.experts(**arrays, out=out)
    arrays |= {name: arrays[name][1] for name in ("x", "indices", "weights")}
    assert epifuse.experts(**arrays, out=out) is out
    numpy.testing.assert_allclose(out, expected[1], atol=1e-5)


@pytest.mark.parametrize("tokens", [3, 150])
def test_a_negative_index_on_cuda_spoils_its_token_and_is_reported(cuda, tokens):
    arguments = arguments_for(uniform(tokens), cuda, BF16)
    arguments["indices"][1, 2] = -1
    out, word = torch.empty_like(arguments["x"]), torch.zeros(1, dtype=torch.int32, device=cuda)
    with torch.no_grad():
        epifuse.experts(**arguments, out=out, bad_data_out=word)
    assert word.item() == int(epifuse._structs._CONSTANTS["BAD_EXPERT"])
    assert out.isnan().any(1).nonzero().flatten().tolist() == [1]


@pytest.mark.parametrize("gated", [True, False])
def test_the_module(device, gated):
    module = ef.nn.Experts(
        COUNT, WIDTH, HIDDEN, gated=gated, bias=True, activation="gelu", device=device
    )
    x, indices = torch.randn(2, 5, WIDTH), torch.randint(COUNT, (2, 5, 3))
    weights = torch.rand(2, 5, 3)
    y = module(*(each.to(device) for each in (x, indices, weights)))
    up, up_bias, down, down_bias = map(in_f64, module.parameters())
    keywords = {"gate_bias": up_bias, "down_bias": down_bias, "activation": "gelu"}
    keywords["joining"] = "halves" if gated else None
    assert_near(y, layers.experts(x.double(), indices, weights, up, None, down, **keywords), F32)
    y.sum().backward()
    assert all(each.grad.any() for each in module.parameters())
    assert 0.9 < down.abs().max() * HIDDEN**0.5 <= 1.001
