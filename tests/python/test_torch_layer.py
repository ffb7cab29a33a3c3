"""Norms, RoPE, adapters, the blocks and their modules, beyond what the table of cases covers."""

import copy
import math
import weakref
from functools import partial

import numpy
import pytest
import torch
from torch.nn import functional
from torch.nn.utils import prune
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import epifuse
import epifuse.torch as ef
from cases import BY_NAME, as_tuple, assert_near, check, each_case
from epifuse import Norm, Projection
from layers import attention_block, mlp_block, normed, rotated

BF16, F32, F64 = torch.bfloat16, torch.float32, torch.float64
B, S, WIDTH, HIDDEN, HEADS, KEY_HEADS, D = 2, 9, 24, 40, 4, 2, 8


class Maker:
    def __init__(self, device, dtype, learns=True):
        self.device, self.dtype, self.learns = device, dtype, learns

    def __call__(self, *shape, scale=1):
        return (torch.randn(shape) * scale).to(self.device, self.dtype).requires_grad_(self.learns)

    def projection(self, rows, columns, bias=False, rank=0):
        adapter = (self(rank, columns, scale=0.2), self(rows, rank, scale=0.5), 0.7) if rank else ()
        weight = self(rows, columns, scale=columns**-0.5)
        return Projection(weight, self(rows) if bias else None, *adapter)

    def rms(self, width=WIDTH, **options):
        return Norm(self(width), epsilon=1e-6, **options)

    def layer_norm(self):
        return Norm(self(WIDTH), self(WIDTH), 1e-3, True)

    def tables(self, *shape):
        angles = torch.randn(shape, device=self.device, dtype=torch.promote_types(self.dtype, F32))
        return {"cos": angles.cos(), "sin": angles.sin()}

    def separate(self, **options):
        counts = (HEADS, KEY_HEADS, KEY_HEADS)
        return {
            "qkv": tuple(self.projection(count * D, WIDTH, **options) for count in counts),
            "output": self.projection(WIDTH, HEADS * D, **options),
            "head_dim": D,
        }

    def joined(self, **options):
        qkv = self.projection((HEADS + 2 * KEY_HEADS) * D, WIDTH, **options)
        return self.separate(**options) | {"qkv": qkv}

    def mlp(self, *names, **options):
        parts = {name: self.projection(HIDDEN, WIDTH, **options) for name in names}
        return parts | {"down": self.projection(WIDTH, HIDDEN, **options)}


LAYERS = {
    "llama-mlp": lambda m: m.mlp("gate", "up") | {"norm_before": m.rms()},
    "lora-mlp": lambda m: m.mlp("gate", "up", rank=3) | {"norm_before": m.rms()},
    "bert-mlp": lambda m: (
        m.mlp("up", bias=True) | {"norm_after": m.layer_norm(), "activation": "gelu"}
    ),
    "phi-mlp": lambda m: (
        m.mlp(rank=2) | {"up": m.projection(2 * HIDDEN, WIDTH, rank=2), "joined": True}
    ),
    "gemma-mlp": lambda m: (
        m.mlp("gate", "up")
        | {"norm_before": m.rms(unit_offset=True), "norm_branch": m.rms(), "branch_scale": 0.5}
    ),
    "qwen-attention": lambda m: (
        m.separate()
        | m.tables(1, S, D)
        | {"norm_before": m.rms(), "q_norm": m.rms(D), "k_norm": m.rms(D), "is_causal": True}
    ),
    "lora-attention": lambda m: (
        m.separate(bias=True, rank=3) | m.tables(S, D // 2) | {"interleaved": True}
    ),
    "gpt2-attention": lambda m: (
        m.joined(bias=True) | {"norm_before": m.layer_norm(), "is_causal": True}
    ),
    "phi-attention": lambda m: m.joined(rank=2) | m.tables(B, S, D),
    "scored-attention": lambda m: (
        m.separate()
        | {"bias": m(HEADS, S, S), "sinks": m(HEADS), "softcap": 3.0, "scale": 0.2}
        | {"norm_after": m.layer_norm()}
    ),
}
each_layer = pytest.mark.parametrize("name", LAYERS)


def layer(name, maker):
    """Our function, the plain one, and their keywords."""
    functions = (
        (ef.mlp_block, mlp_block) if "mlp" in name else (ef.attention_block, attention_block)
    )
    return *functions, {"x": maker(B, S, WIDTH), **LAYERS[name](maker)}


def learnt(keywords):
    return [each for each in tree_leaves(keywords) if torch.is_tensor(each) and each.requires_grad]


def converted(keywords, convert):
    return tree_map_only(
        torch.Tensor, lambda t: convert(t.detach()).requires_grad_(t.requires_grad), keywords
    )


def step(function, keywords):
    """The results, and then the gradients for a fixed upstream one."""
    results = as_tuple(function(**keywords))
    upstream = [
        torch.arange(y.numel()).mul(5 + i).remainder(7).sub(3).view(y.shape).to(y)
        for i, y in enumerate(results)
    ]
    return [*results, *torch.autograd.grad(results, learnt(keywords), upstream)]


def exact_step(plain, keywords):
    return step(plain, converted(keywords, lambda t: t.cpu().double()))


def assert_steps_near(got, exact, dtype):
    """A block's gradient of a key's bias is 0, since softmax cancels it, so the floor is 1."""
    for ours, wanted in zip(got, exact, strict=True):
        assert_near(ours, wanted, dtype, floor=max(1, wanted.abs().max().item()))


@each_layer
@pytest.mark.parametrize("dtype", [F32, BF16, F64], ids=str)
def test_blocks_match_f64_in_one_call_each_way(device, name, dtype):
    ours, plain, keywords = layer(name, Maker(device, dtype))
    with epifuse.trace() as calls:
        got = step(ours, keywords)
    assert [call.operator for call in calls] == [ours.__name__, f"{ours.__name__}_backward"]
    assert_steps_near(got, exact_step(plain, keywords), dtype)


@each_layer
def test_blocks_are_as_near_to_f64_as_pytorch_is(device, name):
    ours, plain, keywords = layer(name, Maker(device, BF16))
    exact = exact_step(plain, keywords)

    def error(got):
        pairs = zip(got, exact, strict=True)
        return sum((a.cpu() - b).square().sum() / b.square().sum().clamp(1) for a, b in pairs)

    stock = step(plain, converted(keywords, lambda t: t.to("cpu", BF16)))
    assert error(step(ours, keywords)) <= error(stock)


@each_layer
def test_each_gradient_alone(device, name):
    ours, plain, keywords = layer(name, Maker(device, F32))
    tensors, (_, *gradients) = learnt(keywords), exact_step(plain, keywords)
    for tensor, exact in zip(tensors, gradients, strict=True):
        for each in tensors:
            each.requires_grad_(each is tensor)
        assert_steps_near(step(ours, keywords)[1:], [exact], F32)


@each_layer
def test_autocast_keeps_f32_streams_and_gradients(device, name):
    ours, plain, keywords = layer(name, Maker(device, F32))
    with torch.autocast(device, BF16):
        got = step(ours, keywords)
    assert {each.dtype for each in got} == {F32}
    assert_steps_near(got, exact_step(plain, keywords), BF16)
    torch.testing.assert_close(got, step(partial(ours, dtype=BF16), keywords))
    assert not torch.allclose(got[0], ours(**keywords), atol=1e-4)


@each_layer
def test_compiled_and_checkpointed(device, name):
    ours, _, keywords = layer(name, Maker(device, F32))
    torch.compiler.reset()
    expected = step(ours, keywords)
    compiled = torch.compile(lambda **k: ours(**k), fullgraph=True, backend="aot_eager")
    for function in compiled, partial(checkpoint, ours, use_reentrant=False):
        torch.testing.assert_close(step(function, keywords), expected, rtol=0, atol=0)


@each_layer
def test_arrays_give_the_same_bits(name):
    ours, _, keywords = layer(name, Maker("cpu", F32, learns=False))
    arrays = tree_map_only(torch.Tensor, torch.Tensor.numpy, keywords)
    assert numpy.array_equal(getattr(epifuse, ours.__name__)(**arrays), ours(**keywords))


@each_layer
def test_flops_are_those_of_the_composed_form(name):
    ours, plain, keywords = layer(name, Maker("cpu", F32))
    counts = []
    for function in ours, plain:
        with FlopCounterMode(display=False) as counter:
            step(function, keywords)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]


@pytest.mark.parametrize("backend", [None, "inductor"])
def test_gradients_of_joined_products_are_adjacent(device, backend):
    ours, _, keywords = layer("qwen-attention", Maker(device, F32))
    function = torch.compile(lambda **k: ours(**k), fullgraph=True) if backend else ours
    torch.compiler.reset()
    q, k, v = torch.autograd.grad(
        function(**keywords).sum(), [each.weight for each in keywords["qkv"]]
    )
    assert (k.data_ptr(), v.data_ptr()) == (q.data_ptr() + q.nbytes, k.data_ptr() + k.nbytes)


def test_autograd_takes_the_one_buffer_without_a_copy(device):
    ours, _, keywords = layer("qwen-attention", Maker(device, F32))
    ours(**keywords).sum().backward()
    gradients = [each.grad for each in learnt(keywords) if each is not keywords["x"]]
    assert len({each.untyped_storage().data_ptr() for each in gradients}) == 1
    assert gradients[0].untyped_storage().nbytes() == sum(each.nbytes for each in gradients)


def test_repeated_calls_save_what_a_query_says(device):
    """The extension remembers sizes. A norm without a gain changes them, but adds no tensor."""
    ours, _, keywords = layer("llama-mlp", Maker(device, F32))
    changes = [{}, {"norm_branch": Norm()}, {"dtype": BF16}, {"x": keywords["x"][:, :5]}]
    with epifuse.trace() as calls:
        expected = [ours(**keywords | change) for change in changes]
    assert len({call.saved_size for call in calls}) == len(changes)
    for change, call, wanted in 3 * [*zip(changes, calls, expected, strict=True)]:
        y = ours(**keywords | change)
        assert y.grad_fn.saved_tensors[-1].numel() == call.saved_size
        assert torch.equal(y, wanted)


def test_gradients_of_several_dtypes_and_orders(device):
    maker = Maker(device, BF16)
    ours, plain, keywords = layer("lora-mlp", maker)
    up = keywords["up"]
    a, b = (each.detach().float().requires_grad_() for each in (up.lora_a, up.lora_b))
    keywords["up"] = Projection(maker(WIDTH, HIDDEN, scale=0.2).T, None, a, b)
    got = step(ours, keywords)
    for gradient, tensor in zip(got[1:], learnt(keywords), strict=True):
        assert (gradient.dtype, gradient.stride()) == (tensor.dtype, tensor.stride())
    assert_steps_near(got, exact_step(plain, keywords), BF16)


def test_a_profile_shows_the_route_that_runs_without_it():
    ours, _, keywords = layer("llama-mlp", Maker("cpu", F32))
    with torch.autograd.profiler.profile() as profile:
        step(ours, keywords)
    names = {event.name for event in profile.function_events if event.name.startswith("epifuse")}
    assert names == {"epifuse_mlp_block", "epifuse_mlp_blockBackward"}


def test_a_node_holds_no_tensor_that_a_hook_has_taken():
    ours, _, keywords = layer("qwen-attention", Maker("cpu", F32))
    keywords["x"], saved = 2 * keywords["x"], []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(weakref.ref(t)), print):
        results = ours(**keywords, return_kv=True)
    node = results[0].grad_fn
    del keywords, results
    assert node is not None
    assert all(each() is None or each().is_leaf for each in saved)
    assert saved[-1]() is None  # the buffer


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_compiled_autograd_and_a_mode_after_an_eager_forward():
    ours, _, keywords = layer("qwen-attention", Maker("cpu", F32))
    tensors, loss = learnt(keywords), ours(**keywords).sum()
    expected = torch.autograd.grad(loss, tensors, retain_graph=True)
    with FlopCounterMode(display=False) as counter:
        counted = torch.autograd.grad(loss, tensors, retain_graph=True)
    assert counter.get_total_flops() > 0
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    for got in counted, tuple(each.grad for each in tensors):
        torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["qwen-attention", "phi-attention"])
@pytest.mark.parametrize("used", [slice(None), slice(1, 2), slice(2, 3)], ids=["all", "k", "v"])
def test_gradients_flow_through_keys_and_values(device, name, used):
    ours, plain, keywords = layer(name, Maker(device, F32))

    def using(function):
        def run(**keywords):
            results = function(**keywords, return_kv=True)[used]
            return (*results, 0 * sum(each.sum() for each in learnt(keywords)))

        return run

    assert_steps_near(step(using(ours), keywords), exact_step(using(plain), keywords), F32)


@pytest.mark.parametrize("form", ["eager", "compiled", "arrays"])
def test_decoding_with_a_cache(device, form):
    ours, plain, keywords = layer("qwen-attention", Maker(device, F32, learns=False))
    exact = plain(**converted(keywords, lambda t: t.cpu().double()), return_kv=True)
    keys, values = (torch.full((B, KEY_HEADS, S + 3, D), math.nan, device=device) for _ in "kv")
    forms = {
        "eager": ours,
        "compiled": torch.compile(lambda **k: ours(**k), fullgraph=True, backend="aot_eager"),
        "arrays": lambda **k: epifuse.attention_block(**k, out=torch.empty_like(k["x"])),
    }
    torch.compiler.reset()
    for start, stop in (0, S - 2), (S - 2, S - 1), (S - 1, S):
        part = {name: keywords[name][:, start:stop] for name in ("x", "cos", "sin")}
        part["cache"] = (keys, values, torch.arange(start, stop, device=device))
        part["key_lengths"], version = torch.full((B,), stop, device=device), keys._version
        y = forms[form](**keywords | part, bottom_right=True)
        assert_steps_near([y], [exact[0][:, start:stop]], F32)
        assert keys._version > version
    assert_steps_near([keys[:, :, :S], values[:, :, :S]], exact[1:], F32)
    assert keys[:, :, S:].isnan().all()


def test_packed_sequences_are_apart(device):
    ours, plain, keywords = layer("gpt2-attention", Maker(device, F32))
    keywords["x"] = keywords["x"][:1].detach().requires_grad_()
    starts, sequence = torch.tensor([0, 4, S], device=device), torch.arange(S) >= 4
    packed = partial(ours, query_starts=starts, key_starts=starts)
    masked = partial(plain, mask=sequence[:, None] == sequence)
    assert_steps_near(step(packed, keywords), exact_step(masked, keywords), F32)


def with_dropouts(name, maker):
    ours, _, keywords = layer(name, maker)
    for key in keywords.keys() & {"up", "down", "output"}:
        keywords[key] = keywords[key]._replace(lora_dropout=0.25)
    return partial(ours, branch_dropout=0.25), keywords


@pytest.mark.parametrize("name", ["lora-mlp", "lora-attention"])
def test_dropout_follows_the_generator_and_the_backward_has_its_masks(device, name):
    ours, keywords = with_dropouts(name, Maker(device, F64))
    assert not torch.equal(ours(**keywords), ours(**keywords))

    def seeded(*_):
        torch.manual_seed(1)
        return ours(**keywords)

    assert torch.equal(seeded(), seeded())
    assert torch.autograd.gradcheck(seeded, learnt(keywords), fast_mode=True)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda k: {"output": k["output"].weight}, TypeError, "epifuse.Projection"),
        (lambda k: {"qkv": k["qkv"][:2]}, TypeError, "three of them"),
        (lambda k: {"norm_before": k["output"]}, TypeError, "epifuse.Norm"),
        (lambda k: {"x": k["x"][0]}, ValueError, "x"),
        (lambda k: {"head_dim": 0}, ValueError, "head_dim"),
        (lambda k: {"head_dim": 5}, ValueError, "head_dim"),
        (lambda k: {"dtype": torch.int8}, ValueError, "dtype must be"),
        (lambda k: {"output": k["output"]._replace(lora_b=None)}, ValueError, "lora_b"),
        (
            lambda k: {"output": k["output"]._replace(lora_a=k["output"].lora_a[:2])},
            ValueError,
            "lora",
        ),
        (lambda k: {"output": k["output"]._replace(lora_scale=True)}, TypeError, "bool"),
        (lambda k: {"cos": k["cos"].requires_grad_()}, NotImplementedError, "for cos"),
        (lambda k: {"cache": (k["x"],) * 3}, NotImplementedError, "with a cache"),
        (lambda k: {"cache": (k["x"],) * 2}, TypeError, r"\(keys, values, positions\)"),
        (lambda k: {"output": k["output"]._replace(bias=False)}, TypeError, "output_bias must be"),
    ],
)
@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_bad_arguments(change, error, message, where):
    ours, _, keywords = layer("lora-attention", Maker(where, F32))
    with pytest.raises(error, match=message):
        ours(**keywords | change(keywords))


@each_case("norm-residual", "mlp-block", "attention-block")
def test_exported_without_gradients_and_run_with_them(case):
    class Layer(torch.nn.Module):
        def forward(self, *inputs):
            return case.ours(*inputs)

    program = torch.export.export(Layer(), tuple(case.inputs("cpu", F32)))
    check(case, case.inputs("cpu", F32, requires_grad=True), program.module())


# ---- Norms and RoPE


def test_an_f32_stream_beside_16_bits(device):
    x, weight = Maker(device, BF16)(5, 32), Maker(device, BF16)(32)
    stream = Maker(device, F32)(5, 32)
    y, total = ef.norm(x, Norm(weight), residual=stream, return_sum=True)
    assert (y.dtype, total.dtype) == (BF16, F32)
    assert torch.equal(total, stream + x)
    assert_near(y, normed(total.double(), Norm(weight.double())), BF16)
    assert ef.norm(x, Norm(weight), residual=stream, residual_after=True).dtype is F32
    assert ef.rms_norm(x, [32], weight.float()).dtype is BF16


def test_dropout_and_a_residual_without_a_norm(device):
    x, residual = (Maker(device, F32)(64, 64) for _ in range(2))
    y = ef.norm(x, None, residual=residual, dropout_p=0.5)
    dx, dresidual = torch.autograd.grad(y.sum(), (x, residual))
    assert set(dx.unique().tolist()) == {0, 2}
    assert dx.mean().item() == pytest.approx(1, abs=0.1)
    torch.testing.assert_close((y, dresidual), (residual + dx * x, torch.ones_like(x)))


@pytest.mark.parametrize("module", [ef, epifuse])
def test_no_residual_comes_after_an_absent_norm(module):
    x = torch.ones(2, 4) if module is ef else numpy.ones((2, 4), "float32")
    with pytest.raises(ValueError, match="residual_after needs a layer"):
        module.norm(x, None, residual=x, residual_after=True)


def test_a_sum_alone_has_one_output():
    x, out, sum_out = numpy.ones((3, 2, 4), "float32")
    with pytest.raises(ValueError, match="give out or sum_out"):
        epifuse.norm(x, None, out=out, sum_out=sum_out)


def test_a_norm_saves_its_input_and_rope_only_its_tables():
    maker, saved = Maker("cpu", F32), []
    x, weight, tables = maker(3, 8), maker(8), maker.tables(3, 8)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        ef.rms_norm(x, (8,), weight), ef.rope(x, **tables)
    assert {*map(id, saved)} == {*map(id, (x, weight, *tables.values()))}
    assert len(saved) == 4


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
def test_drop_ins_follow_autocast_and_give_row_major_results(device, name):
    x, weight = Maker(device, BF16, False)(6, 8).T, Maker(device, BF16, False)(6)
    with torch.autocast(device, BF16):
        y, stock = (getattr(module, name)(x, [6], weight) for module in (ef, functional))
    assert y.dtype is stock.dtype
    assert y.is_contiguous()
    assert getattr(ef, name)(x, [6], weight).is_contiguous()


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
@pytest.mark.parametrize("module", [ef, epifuse])
@pytest.mark.parametrize(
    ("shape", "weight"), [((), None), ((3,), None), ((4,), (1,)), ((3, 4), (12,))]
)
def test_shapes_that_pytorch_refuses(name, module, shape, weight):
    ones = torch.ones if module is ef else numpy.ones
    with pytest.raises(ValueError, match="must"):
        getattr(module, name)(ones((3, 4)), shape, weight and ones(weight))


def test_arrays_of_norms_and_rope():
    maker = Maker("cpu", F64, learns=False)
    x, weight, bias, tables = maker(2, 3, 8), maker(3, 8), maker(3, 8), maker.tables(3, 4)
    a, w, b, cos, sin = (each.numpy().copy() for each in (x, weight, bias, *tables.values()))
    pairs = [
        (epifuse.layer_norm(a, (3, 8), w, b), functional.layer_norm(x, (3, 8), weight, bias)),
        (
            epifuse.rms_norm(a, 8, w[0], unit_offset=True),
            functional.rms_norm(x, [8], 1 + weight[0]),
        ),
        (epifuse.norm(a, Norm(w[0]), residual=a, scale=2), normed(3 * x, Norm(weight[0]))),
        (epifuse.norm(a, None, x_bias=b[0]), x + bias[0]),
        (epifuse.linear(a, w, lora_a=b, lora_b=w[:, :3]), x @ (weight + weight[:, :3] @ bias).T),
        (
            epifuse.rope(a, cos, sin, interleaved=True, out=a),
            rotated(x, **tables, interleaved=True),
        ),
    ]
    for got, exact in pairs:
        assert_near(torch.from_numpy(got), exact, F64)
    assert pairs[-1][0] is a


def test_rope_is_that_of_transformers(device):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    maker = Maker(device, F32)
    q, (cos, sin) = maker(B, S, HEADS, D).transpose(1, 2), maker.tables(B, S, D).values()
    y = ef.rope(q, cos[:, None], sin[:, None])
    torch.testing.assert_close(y, llama.apply_rotary_pos_emb(q, q, cos, sin)[0])
    assert y.stride() == q.stride()
    with pytest.raises(NotImplementedError, match="no gradient for sin"):
        ef.rope(q, cos[:, None], sin[:, None].requires_grad_())


def test_an_adapter_before_an_activation_learns_alone(device):
    case = BY_NAME["linear-lora"]
    x, weight, bias, a, b = case.inputs(device, F32)
    check(case, [x, weight, bias, a.requires_grad_(), b.requires_grad_()])


# ---- Modules


@pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm", "Linear"])
def test_modules_take_pytorchs_state(device, name):
    arguments = (8, 5) if name == "Linear" else (8,)
    ours, stock = (getattr(each, name)(*arguments, device=device) for each in (ef.nn, torch.nn))
    for parameter in stock.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(stock.state_dict())
    x = torch.randn(3, 8, device=device)
    torch.testing.assert_close(ours(x), stock(x))


def test_blocks_are_pytorchs_encoder_layer(device):
    stock = torch.nn.TransformerEncoderLayer(WIDTH, HEADS, HIDDEN, 0.5, batch_first=True).eval()
    shared = {"bias": True, "dropout": 0.5}
    attention = ef.nn.AttentionBlock(
        WIDTH, HEADS, attention_dropout=0.5, norm_after=stock.norm1, **shared
    )
    mlp = ef.nn.MlpBlock(
        WIDTH, HIDDEN, gated=False, activation="relu", norm_after=stock.norm2, **shared
    )
    joined = stock.self_attn.in_proj_weight.chunk(3), stock.self_attn.in_proj_bias.chunk(3)
    for part, weight, bias in zip((attention.q, attention.k, attention.v), *joined, strict=True):
        part.load_state_dict({"weight": weight, "bias": bias})
    attention.output.load_state_dict(stock.self_attn.out_proj.state_dict())
    mlp.up.load_state_dict(stock.linear1.state_dict())
    mlp.down.load_state_dict(stock.linear2.state_dict())
    x = torch.randn(B, S, WIDTH)
    exact = copy.deepcopy(stock).double()(x.double())
    ours = torch.nn.Sequential(attention, mlp).to(device)
    assert_near(ours.eval()(x.to(device)), exact, F32)
    assert not torch.allclose(ours.train()(x.to(device)).cpu(), exact.float(), atol=0.1)


def test_a_model_of_modules_learns_with_lora(device):
    model = torch.nn.Sequential(
        ef.nn.AttentionBlock(WIDTH, HEADS, key_heads=2, norm_before=ef.nn.RMSNorm(WIDTH)),
        ef.nn.MlpBlock(WIDTH, HIDDEN, norm_before=ef.nn.RMSNorm(WIDTH)),
    ).to(device)
    head = ef.nn.LinearCrossEntropy(WIDTH, 11, device=device, label_smoothing=0.1)
    x, target = torch.randn(B, S, WIDTH, device=device), torch.randint(11, (B, S), device=device)
    logits = head.logits(model(x)).flatten(0, 1)
    before = functional.cross_entropy(logits, target.flatten(), label_smoothing=0.1)
    for module in model.requires_grad_(False).modules():
        if isinstance(module, ef.nn.Linear):
            module.add_lora(4, scale=2.0)
    torch.testing.assert_close(head(model(x), target), before)
    adapters = [each for each in model.parameters() if each.requires_grad]
    assert len(adapters) == 14
    optimizer = torch.optim.Adam(adapters, 0.02)
    for _ in range(20):
        optimizer.zero_grad()
        head(model(x), target).backward()
        optimizer.step()
    assert head(model(x), target) < 0.7 * before


def test_a_block_refuses_modules_that_it_would_not_call():
    class Doubled(torch.nn.RMSNorm):
        def forward(self, x):
            return 2 * super().forward(x)

    with pytest.raises(TypeError, match="must be an RMSNorm or a LayerNorm"):
        ef.nn.MlpBlock(8, 8, norm_before=Doubled(8))
    block = ef.nn.MlpBlock(8, 8)
    block.up = torch.nn.Linear(8, 8)
    with pytest.raises(TypeError, match=r"must be an epifuse\.torch\.nn\.Linear"):
        block(torch.ones(1, 8))


@pytest.mark.parametrize("name", ["up", "norm_before"])
@pytest.mark.parametrize("hook", ["pruning", "forward"])
def test_a_block_refuses_hooks_that_would_not_run(name, hook):
    block = ef.nn.MlpBlock(8, 8, norm_before=ef.nn.RMSNorm(8))
    if hook == "pruning":
        prune.l1_unstructured(getattr(block, name), "weight", 0.5)
    else:
        getattr(block, name).register_forward_hook(lambda module, inputs, output: 2 * output)
    with pytest.raises(ValueError, match="hooks would not run"):
        block(torch.ones(1, 8))


def test_a_layer_norm_of_one_element_has_no_gradient():
    x = torch.randn(64, 1, requires_grad=True)
    ef.layer_norm(x, [1], torch.tensor([1.7])).backward(torch.randn(64, 1))
    assert not x.grad.any()
