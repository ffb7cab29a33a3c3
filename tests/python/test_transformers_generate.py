"""Generation: the blocks write into transformers' caches, which behave as they do in stock."""

import copy
import pickle

import peft
import pytest
import torch
from transformers import DynamicCache, StaticCache

import epifuse
from epifuse.transformers import _caches, _devices, _layer
from tiny_models import attention_is_ours, batch, check, forced, patched, tiny

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

BLOCKS = ["attention_block", "mlp_block"]
each_cache = pytest.mark.parametrize("kind", ["dynamic", "static"])


@pytest.fixture
def decoding(device):
    if not attention_is_ours(device):
        pytest.skip("the blocks do not decode on this device")
    return device


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def new_cache(kind, model):
    if kind == "static":
        return StaticCache(config=model.config, max_cache_len=24)
    return DynamicCache(config=model.config)


def feed(model, cache, start, stop, rows=slice(None)):
    """The logits of these tokens of the plain batch, given one at a time."""
    tokens = batch("plain", model.device)["input_ids"][rows]
    steps = (model(tokens[:, [i]], past_key_values=cache).logits for i in range(start, stop))
    return torch.cat(list(steps), 1)


def started(model, kind="dynamic"):
    """A cache of a prompt of five tokens, and two more."""
    cache = new_cache(kind, model)
    model(batch("plain", model.device)["input_ids"][:, :5], past_key_values=cache)
    feed(model, cache, 5, 7)
    return cache


def contents(cache):
    return torch.cat([each.flatten() for one in cache.layers for each in (one.keys, one.values)])


def operators(run):
    with epifuse.trace() as calls:
        run()
    return [call.operator for call in calls]


@each_cache
@pytest.mark.parametrize("form", ["plain", "left", "holes"])
@pytest.mark.parametrize("family", ["llama", "qwen3", "phi3", "granite", "gpt2"])
def test_generate_runs_on_the_blocks(family, form, kind, decoding):
    used = check(forced(form, kind, decoding), tiny(family, decoding))
    assert used == {*BLOCKS, "norm", "linear"}


@each_cache
def test_a_token_is_two_calls_for_each_layer(kind, decoding):
    model = patched(tiny("qwen3", decoding).eval())
    cache = started(model, kind)
    assert operators(lambda: feed(model, cache, 7, 8)) == [*BLOCKS, *BLOCKS, "norm", "linear"]


@each_cache
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_in_16_bits(dtype, kind, decoding):
    assert "rope" not in check(forced("left", kind, decoding), tiny("qwen3", decoding, dtype))


@each_cache
@pytest.mark.parametrize("form", ["plain", "left"])
def test_with_eager_attention(form, kind, decoding):
    stock = tiny("llama", decoding)
    stock.set_attn_implementation("eager")
    assert "rope" not in check(forced(form, kind, decoding), stock)


@each_cache
def test_with_adapters(kind, decoding):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    stock = peft.get_peft_model(tiny("llama", decoding), config)
    assert check(forced("left", kind, decoding), stock) == {*BLOCKS, "norm", "linear"}


@each_cache
def test_with_experts(kind, decoding):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    stock = tiny("qwen3_moe", decoding, num_key_value_heads=2, **sizes)
    stock.set_experts_implementation("eager")
    assert "rope" not in check(forced("left", kind, decoding), stock)


@pytest.mark.parametrize("dropout", ["attn_pdrop", "resid_pdrop"])
def test_dropout_stays_on_in_training_mode(dropout, decoding):
    model = patched(tiny("gpt2", decoding, **{dropout: 0.5}))
    cache = started(model)
    assert "attention_block" in operators(lambda: feed(model, copy.deepcopy(cache), 7, 8))
    assert not torch.equal(*(feed(model, copy.deepcopy(cache), 7, 8) for _ in range(2)))
    assert torch.equal(*(feed(model.eval(), copy.deepcopy(cache), 7, 8) for _ in range(2)))


def test_transposed_weights_that_move_are_seen(decoding):
    def run(model):
        return dict(enumerate(_change_weights(model, started(model))))

    check(run, tiny("gpt2", decoding).eval())


def test_under_autocast():
    run = torch.autocast("cpu", torch.bfloat16)(forced("left", "dynamic", "cpu"))
    assert "rope" not in check(run, tiny("qwen3"), dtype=torch.bfloat16)


class Streamer:
    def __init__(self):
        self.seen = []

    def put(self, tokens):
        self.seen += tokens.flatten().tolist()

    def end(self):
        self.seen.append(None)


def _ends_in_a_multiple_of_5(tokens, scores, **_):
    return tokens[:, -1] % 5 == 0


@each_cache
@pytest.mark.parametrize(
    "search",
    [
        {},
        {"do_sample": True, "top_k": 20, "num_return_sequences": 2},
        {"num_beams": 3},
        {"stopping_criteria": [_ends_in_a_multiple_of_5]},
    ],
    ids=["greedy", "sampling", "beams", "stopping"],
)
def test_the_tokens_are_stocks(search, kind):
    stock, inputs = tiny("qwen3").eval(), batch("left")
    del inputs["labels"], inputs["use_cache"]
    found = []
    for model in patched(stock), stock:
        torch.manual_seed(0)
        found.append(
            model.generate(**inputs, max_new_tokens=9, cache_implementation=kind, **search)
        )
    assert found[0].tolist() == found[1].tolist()


@pytest.mark.parametrize("search", [{}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_a_streamer_gets_stocks_tokens(search):
    stock, prompt = tiny("llama").eval(), batch("plain")["input_ids"][:1, :4].repeat(1, 3)
    ours, theirs = Streamer(), Streamer()
    patched(stock).generate(prompt, max_new_tokens=20, streamer=ours, **search)
    stock.generate(prompt, max_new_tokens=20, streamer=theirs, **search)
    assert ours.seen == theirs.seen


def test_the_cache_is_copied_only_when_its_buffer_is_full(decoding, monkeypatch):
    monkeypatch.setattr(_caches, "_SPARE_TOKENS", 4)
    stock, addresses = tiny("llama", decoding).eval(), []

    def run(model):
        cache, logits = started(model), []
        for i in range(7, 19):
            logits.append(feed(model, cache, i, i + 1))
            if model is ours:
                addresses.append(cache.layers[1].values.data_ptr())
        return {"logits": torch.cat(logits), "cache": contents(cache)}

    check(run, stock, ours := patched(stock))
    moves = [i for i in range(1, 12) if addresses[i] != addresses[i - 1]]
    assert [7 + i for i in moves] == [10, 16]


def _crop(model, cache):
    cache.crop(-3)
    return [feed(model, cache, 10, 14)]


def _crop_while_it_is_read(model, cache):
    earlier = [cache.layers[0].keys, cache.layers[1].values[:, :, -1]]
    return [*_crop(model, cache), *earlier]


def _write_to_it(model, cache):
    earlier = cache.layers[0].keys
    feed(model, cache, 7, 8)
    cache.layers[0].keys.mul_(0.5)
    return [feed(model, cache, 8, 10), earlier]


def _write_to_an_earlier_one(model, cache):
    earlier = cache.layers[0].keys.detach()
    feed(model, cache, 7, 8)
    earlier.zero_()
    return [feed(model, cache, 8, 10)]


def _reorder(model, cache):
    cache.reorder_cache(torch.tensor([2, 0, 0], device=model.device))
    return [feed(model, cache, 7, 10)]


def _slice(index, rows=slice(None)):
    def use(model, cache):
        for layer in cache.layers:
            layer.keys, layer.values = layer.keys[index], layer.values[index]
        return [feed(model, cache, 7, 10, rows)]

    return use


def _fork(duplicate):
    def use(model, cache):
        other = duplicate(cache)
        pairs = ((cache, 7), (other, 12), (cache, 9), (other, 14))
        return [*(feed(model, each, at, at + 2) for each, at in pairs), contents(other)]

    return use


def _share_tensors(cache):
    other = copy.copy(cache)
    other.layers = list(map(copy.copy, cache.layers))
    return other


def _several_tokens(model, cache):
    tokens = batch("plain", model.device)["input_ids"]
    return [model(tokens[:, 7:12], past_key_values=cache).logits, feed(model, cache, 12, 14)]


def _change_modes(model, cache):
    with torch.inference_mode():
        first = feed(model, cache, 7, 9)
    second = feed(model, cache, 9, 10)
    cache.layers[0].keys.mul_(0.5)  # which an inference tensor would refuse
    return [first, second]


def _differentiate(model, cache):
    with torch.enable_grad():
        logits = feed(model, cache, 7, 9)
    later = feed(model, cache, 9, 11)
    with torch.enable_grad():
        weight = model.model.layers[0].self_attn.k_proj.weight
        return [*torch.autograd.grad(logits.sin().sum(), weight), later]


def _change_weights(model, cache):
    for parameter in model.parameters():
        parameter.mul_(0.9)
    first = feed(model, cache, 7, 9)
    for parameter in model.parameters():
        parameter.data = parameter.data * 1.2
    return [first, feed(model, cache, 9, 11)]


def _hook(name):
    def use(model, cache):
        hook = model.get_submodule(name).register_forward_hook(lambda _, x, y: y * 0.5)
        first = feed(model, cache, 7, 9)
        hook.remove()
        return [first, feed(model, cache, 9, 11)]

    return use


def _profile(model, cache):
    with torch.profiler.profile():
        return [feed(model, cache, 7, 9)]


def _reset(model, cache):
    cache.reset()
    return [feed(model, cache, 0, 3)]


USES = {
    "reorder": _reorder,
    "deepcopy": _fork(copy.deepcopy),
    "pickle": _fork(lambda cache: pickle.loads(pickle.dumps(cache))),
    "several tokens": _several_tokens,
    "write": _write_to_it,
    "write to an earlier one": _write_to_an_earlier_one,
    "reset": _reset,
    "profiler": _profile,
    "weights": _change_weights,
    "hook in a layer": _hook("model.layers.1.self_attn.v_proj"),
    "hook on the head": _hook("lm_head"),
}
DYNAMIC_USES = {
    "crop": _crop,
    "crop while it is read": _crop_while_it_is_read,
    "shared tensors": _fork(_share_tensors),
    "first rows": _slice(slice(2), slice(2)),
    "last rows": _slice(slice(1, 3), slice(1, 3)),
    "last tokens": _slice((..., slice(2, None), slice(None))),
    "every other token": _slice((..., slice(None, None, 2), slice(None))),
    "inference mode": _change_modes,
    "gradients": _differentiate,
}


@pytest.mark.parametrize(
    ("kind", "name"),
    [*(("dynamic", name) for name in USES | DYNAMIC_USES), *(("static", name) for name in USES)],
)
def test_a_cache_behaves_as_in_stock(kind, name, decoding):
    def run(model):
        cache = started(model, kind)
        results = (USES | DYNAMIC_USES)[name](model, cache)
        return {**dict(enumerate(results)), "cache": contents(cache)}

    assert "attention_block" in check(run, tiny("qwen3", decoding).eval())


@each_cache
def test_a_cache_passes_between_stock_and_patched_models(kind):
    stock = tiny("qwen3").eval()
    ours, expected = patched(stock), feed(stock, started(stock, kind), 7, 13)
    cache = started(ours, kind)
    assert vars(cache.layers[0]).keys() == vars(started(stock, kind).layers[0]).keys()
    found = [feed(model, cache, at, at + 2) for model, at in ((stock, 7), (ours, 9), (stock, 11))]
    torch.testing.assert_close(torch.cat(found, 1), expected, rtol=0, atol=1e-4)


def test_a_static_cache_that_is_too_short_gives_stocks_error():
    model = patched(tiny("llama").eval())
    cache = StaticCache(config=model.config, max_cache_len=3)
    feed(model, cache, 0, 3)
    with pytest.raises(IndexError, match="out of bounds"):
        feed(model, cache, 3, 4)


def _halving(update):
    return lambda self, keys, *rest, **keywords: update(self, keys / 2, *rest, **keywords)


@each_cache
@pytest.mark.parametrize("way", ["class", "subclass", "instance"])
@pytest.mark.parametrize("level", ["cache", "layer"])
def test_a_changed_update_is_obeyed(level, way, kind, monkeypatch):
    def run(model):
        cache = started(model, kind)
        owner = cache if level == "cache" else cache.layers[1]
        update = _halving(type(owner).update)
        with monkeypatch.context() as changes:
            if way == "class":
                changes.setattr(type(owner), "update", update)
            elif way == "subclass":
                owner.__class__ = type("Halving", (type(owner),), {"update": update})
            else:
                owner.update = update.__get__(owner)
            return {"logits": feed(model, cache, 7, 10)}

    assert "rope" in check(run, tiny("llama").eval())


@each_cache
def test_only_the_layers_with_a_sliding_window_run_as_their_parts(kind, decoding):
    stock = tiny("qwen2", decoding).eval()
    check(forced("left", kind, decoding), stock, ours := patched(stock))
    cache = started(ours, kind)
    assert cache.is_sliding == [False, True]
    used = operators(lambda: feed(ours, cache, 7, 8))
    assert used.count("attention_block") == used.count("attention") == 1


def test_an_offloaded_cache_has_no_place_for_the_blocks():
    cache = started(patched(tiny("llama").eval()))
    new = _caches.Heads((3, 2, 1, 16), torch.float32, torch.device("cpu"))
    assert _caches.place_in(cache, 0, new).keys == 8
    cache.offloading = True
    assert _caches.place_in(cache, 0, new) is None


def _other_tables(layer, arguments, keywords):
    return arguments, {**keywords, "position_embeddings": keywords["position_embeddings"][::-1]}


def _write_to_the_mask(layer, arguments, keywords):
    keywords["attention_mask"][..., 7] = False


def _halve_its_last_keys(layer):
    """Until then the hooks do nothing, and the layer is whole."""

    def replace(layer, arguments, keywords):
        cache = keywords.get("cache") or keywords["past_key_values"]
        if cache.get_seq_length(1) == 17:
            cache.update = _halving(StaticCache.update).__get__(cache)

    def restore(layer, arguments, keywords, result):
        vars(keywords.get("cache") or keywords["past_key_values"]).pop("update", None)

    layer.register_forward_pre_hook(replace, with_kwargs=True)
    layer.register_forward_hook(restore, with_kwargs=True)


def _before(hook):
    return lambda layer: layer.register_forward_pre_hook(hook, with_kwargs=True)


UNLIKE = {
    "tables": _before(_other_tables),
    "mask": _before(_write_to_the_mask),
    "cache": _halve_its_last_keys,
    "scale": lambda layer: setattr(layer.self_attn, "scaling", 0.5),
    "hook inside": lambda layer: layer.mlp.up_proj.register_forward_hook(lambda _, x, y: -y),
}


@pytest.mark.parametrize("name", UNLIKE)
def test_a_layer_that_differs_does_not_follow_the_one_before(name, decoding):
    def run(model):
        def change(tokens, scores):
            if tokens.shape[1] == 11:
                UNLIKE[name](model.model.layers[1])
            return scores

        return forced("left", "static", decoding, slice(8), 11, logits_processor=[change])(model)

    check(run, tiny("llama", decoding, num_hidden_layers=3))


@each_cache
def test_only_the_first_layer_is_examined_in_full(kind, decoding, monkeypatch):
    model = patched(tiny("llama", decoding, num_hidden_layers=3).eval())
    cache, examined, prepare = started(model, kind), [], _layer.Layer.prepare
    feed(model, cache, 7, 16)
    monkeypatch.setattr(
        _layer.Layer, "prepare", lambda *given: examined.append(given[1]) or prepare(*given)
    )
    assert operators(lambda: feed(model, cache, 16, 17)).count("attention_block") == 3
    assert examined == [model.model.layers[0]]


@each_cache
def test_a_later_generate_asks_only_the_snapshots(kind, decoding, monkeypatch):
    model, prompt = patched(tiny("llama", decoding).eval()), batch("plain", decoding)["input_ids"]
    settings = {"max_new_tokens": 18, "cache_implementation": kind, "disable_compile": True}
    for _ in range(2):
        model.generate(prompt, **settings)
    monkeypatch.delattr(_layer.Layer, "_gather")
    assert model.generate(prompt, **settings).shape == (3, 19 + 18)


def test_where_pytorchs_products_are_faster_the_guard_is_asked_once(monkeypatch):
    model = patched(tiny("llama", dtype=torch.bfloat16).eval())
    with monkeypatch.context() as changes:
        changes.setattr(_devices, "_HAS_AMX", True)
        cache = started(model)
        changes.delattr(_layer.Layer, "_gather")
        assert {*BLOCKS, "linear"}.isdisjoint(operators(lambda: feed(model, cache, 7, 9)))
    assert "attention_block" in operators(lambda: started(model.float()))
