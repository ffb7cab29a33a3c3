"""A patched model against f64, beside stock: families, masks, caches and the loss's keywords."""

import copy

import pytest
import torch
import transformers
from transformers import masking_utils

import epifuse
from epifuse.transformers import _attention, _blocks, _masks, _steps
from tiny_models import (
    FAMILIES,
    LOSS,
    VOCABULARY,
    WINDOW,
    attention_is_ours,
    batch,
    check,
    forced,
    forward_operators,
    gradients,
    in_f64,
    patched,
    step,
    step_operators,
    tiny,
)


@pytest.fixture
def attention_calls(monkeypatch):
    """The keywords of each call of `attention` or its block that are not None."""
    calls = []

    def note(keywords):
        given = {name: value for name, value in keywords.items() if value is not None}
        calls.append({name: given[name] for name in given.keys() - {"cos", "sin"}})

    def attend(*tensors, stock=_attention.attention, **keywords):
        note(keywords)
        return stock(*tensors, **keywords)

    def run(blocks, x, keywords, cache, stock=_blocks.Blocks.run):
        note(keywords)
        return stock(blocks, x, keywords, cache)

    monkeypatch.setattr(_attention, "attention", attend)
    monkeypatch.setattr(_blocks.Blocks, "run", run)
    return calls


@pytest.mark.parametrize("form", ["plain", "full", "right", "left", "both", "holes", "packed"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("layer", [True, False])
def test_step(layer, family, form, device):
    stock = tiny(family, device)
    used = check(step(batch(form, device)), stock, patched(stock, layer=layer))
    assert used == step_operators(family, device, layer=layer)


@pytest.mark.parametrize("family", FAMILIES)
def test_f64_step_is_exact(family, device, monkeypatch):
    run, stock = step(batch("both", device)), tiny(family, device)
    # Our kernels stand back from a function mode, which is how `in_f64` widens the rest.
    for part in _attention, _masks, _steps:
        monkeypatch.setattr(part, "is_watched_globally", lambda: False)
    with epifuse.trace() as calls:
        ours = in_f64(run, patched(stock))
    assert {call.operator for call in calls} >= LOSS
    torch.testing.assert_close(ours, in_f64(run, stock), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("family", ["qwen2", "gemma2", "gpt2"])
@pytest.mark.parametrize("layer", [True, False])
def test_dtypes(layer, family, dtype, device):
    stock = tiny(family, device, dtype)
    used = check(step(batch("left", device)), stock, patched(stock, layer=layer))
    sdpa_is_faster = device == "cuda" and dtype is torch.float32
    assert used == step_operators(family, device, layer=layer, sdpa=sdpa_is_faster)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
@pytest.mark.parametrize("layer", [True, False])
def test_autocast(layer, family, dtype, device):
    def run(model):
        with torch.autocast(device, dtype, enabled=model.dtype is torch.float32):
            loss = model(**batch("right", device)).loss
        assert loss.dtype is model.dtype
        (loss * 256).backward()
        return {"loss": loss.detach(), "gradients": gradients(model)}

    stock = tiny(family, device, torch.float32)
    used = check(run, stock, patched(stock, layer=layer), dtype)
    assert used == step_operators(family, device, layer=layer)


@pytest.mark.parametrize(
    ("form", "tensors"),
    [
        ("plain", set()),
        ("full", set()),
        ("right", {"key_lengths"}),
        ("left", {"query_starts", "key_starts", "key_lengths"}),
        ("both", {"query_starts", "key_starts", "key_lengths"}),
        ("packed", {"query_starts", "key_starts"}),
        ("holes", {"mask"}),
    ],
)
def test_masks_are_compact(form, tensors, attention_calls, device):
    if not attention_is_ours(device):
        pytest.skip("needs a Hopper GPU")
    patched(tiny("qwen2", device))(**batch(form, device))
    assert [call.get("window") for call in attention_calls] == [None, WINDOW]
    for call in attention_calls:
        given = {name: value for name, value in call.items() if torch.is_tensor(value)}
        assert given.keys() == tensors
        assert all(tensor.numel() <= 3 * 19 for tensor in given.values())


@pytest.mark.parametrize(
    ("family", "rope", "has_rope"),
    [("llama", False, True), ("llama", True, False), ("gpt2", False, False)],
)
def test_gradients_are_laid_out_for_a_stock_rope(family, rope, has_rope, attention_calls):
    patched(tiny(family), rope=rope, layer=False)(**batch("plain"))
    assert [call["_contiguous_dq_dk"] for call in attention_calls] == [has_rope] * 2


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("form", ["right", "both", "holes"])
def test_outputs_at_padding_are_stock(form, implementation):
    """A query with no key gets zeros from SDPA, and the mean of the values from eager."""
    stock, inputs = tiny("qwen2"), batch(form)
    stock.set_attn_implementation(implementation)
    ours, inputs["labels"] = patched(stock), inputs["input_ids"]
    torch.testing.assert_close(ours(**inputs).logits, stock(**inputs).logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(step(inputs)(ours), step(inputs)(stock))


@pytest.mark.parametrize("form", ["plain", "packed", "left"])
@pytest.mark.parametrize("family", ["mistral", "gpt2"])
def test_no_dense_mask_is_made(family, form):
    model = patched(tiny(family))
    with torch.profiler.profile(record_shapes=True) as profile:
        step(batch(form))(model)
    views = ("aten::alias", "aten::empty_strided")
    shapes = [
        each for event in profile.events() if event.name not in views for each in event.input_shapes
    ]
    assert [3, 19, 64] in shapes
    assert not any(shape[-2:] == [19, 19] for shape in shapes)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_plain_batch_never_waits_for_the_device(family, device):
    def reads_a_value(model):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            model(**inputs).loss.backward()
        return any(event.name in ("aten::item", "aten::nonzero") for event in profile.events())

    stock, inputs = tiny(family, device), batch("plain", device)
    assert reads_a_value(stock)
    assert not reads_a_value(patched(stock))


@pytest.mark.parametrize("path", ["ours", "eager", "sdpa stands in", "weights are wanted"])
@pytest.mark.parametrize("beside", ["nothing", "padding", "positions", "own mask"])
def test_stated_sequences_never_see_each_other(beside, path, monkeypatch):
    stock, tokens = tiny("qwen2"), batch("plain")["input_ids"][:1, :12]
    if path in ("eager", "weights are wanted"):
        stock.set_attn_implementation("eager")
    if path == "sdpa stands in":
        monkeypatch.setattr(_attention, "why_sdpa", lambda *_: "it is faster")
    starts = torch.tensor([0, 5, 12], dtype=torch.int32)
    inputs = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "use_cache": False}
    inputs["output_attentions"] = path == "weights are wanted"
    lengths, kept = [5, 7], 12
    if beside == "padding":
        inputs["attention_mask"], kept = torch.arange(12)[None] < 11, 11
    elif beside == "positions":  # which add a boundary of their own
        lengths = [5, 4, 3]
        inputs["position_ids"] = torch.cat([torch.arange(9), torch.arange(3)])[None]
    elif beside == "own mask":  # which replaces the window too
        inputs["attention_mask"] = torch.full((1, 1, 12, 12), -1e9).triu(1)
        kept = 5 + WINDOW
    expected = torch.cat([stock(part).logits for part in tokens.split(lengths, 1)], 1)
    found = patched(stock)(tokens, **inputs).logits
    torch.testing.assert_close(found[:, :kept], expected[:, :kept], atol=1e-4, rtol=0)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("form", ["plain", "packed", "left"])
@pytest.mark.parametrize("overlay", ["blocks", "or", "and", "chunks"])
def test_a_mask_with_an_overlay(overlay, form, compiled):
    """A two-way prefix, as vision-language models make, and other patterns over the causal one."""
    stock, inputs = tiny("llama", num_hidden_layers=1, attention_chunk_size=4), batch(form)
    create = masking_utils.create_causal_mask
    keywords = {
        "blocks": {"block_sequence_ids": torch.where(torch.arange(19) < 6, 0, -1).expand(3, -1)},
        "or": {"or_mask_function": lambda row, head, query, key: key < 6},
        "and": {"and_mask_function": lambda row, head, query, key: (key != 8) | (query == 8)},
    }.get(overlay, {})
    if overlay == "chunks":
        create = masking_utils.create_chunked_causal_mask

    def loss(model):
        given = [inputs.get("attention_mask"), None, inputs.get("position_ids")]
        mask = create(model.config, torch.empty(3, 19, 64), *given, **keywords)
        return model(**{**inputs, "attention_mask": mask}).loss

    torch.compiler.reset()
    ours = torch.compile(loss, backend="eager") if compiled else loss
    torch.testing.assert_close(ours(patched(stock)), loss(stock))


@pytest.mark.parametrize("how", ["positions", "cumulative lengths"])
def test_packed_sequences_are_as_if_alone(how):
    stock, lengths = tiny("mistral"), [7, 1, 11]
    parts = batch("plain")["input_ids"][:1].split(lengths, 1)
    inputs = {"position_ids": torch.cat([torch.arange(n) for n in lengths])[None]}
    if how == "positions":
        inputs["use_cache"] = False
    else:  # with a cache, transformers does not look at the positions
        starts = torch.tensor([0, 7, 8, 19], dtype=torch.int32)
        inputs |= {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "use_cache": True}
    torch.testing.assert_close(
        patched(stock)(torch.cat(parts, 1), **inputs).logits,
        torch.cat([stock(part).logits for part in parts], 1),
    )


@pytest.mark.parametrize("form", ["plain", "left", "packed"])
def test_step_that_fills_a_cache(form, device):
    inputs = {**batch(form, device), "use_cache": True}
    assert check(step(inputs), tiny("qwen2", device)) == step_operators("qwen2", device)


@pytest.mark.parametrize("additive", [False, True])
def test_callers_own_mask(additive, device):
    seen = (torch.rand(3, 1, 19, 19) < 0.5).logical_or(torch.eye(19)).to(device)

    def run(model):
        mask = torch.where(seen, 0, -torch.inf).to(model.dtype) if additive else seen
        return step({**batch("plain", device), "attention_mask": mask})(model)

    assert check(run, tiny("llama", device)) == step_operators("llama", device)


@pytest.mark.parametrize("form", ["plain", "right"])
def test_bidirectional_call(form, device):
    inputs = {**batch(form, device), "is_causal": False}
    assert check(step(inputs), tiny("qwen2", device)) == step_operators("qwen2", device)


def test_cross_attention(device):
    encoded, real = (
        torch.randn(3, 7, 64).bfloat16(),
        torch.arange(7) < torch.tensor([[7], [3], [5]]),
    )

    def run(model):
        states = {"encoder_hidden_states": encoded.to(device, model.dtype)}
        mask = {"encoder_attention_mask": real.to(device)}
        return step({**batch("left", device), **states, **mask})(model)

    stock = tiny("gpt2", device, add_cross_attention=True)
    assert check(run, stock) == step_operators("gpt2", device, layer=False)


def test_attention_dropout_applies_only_in_training(device):
    model, inputs = patched(tiny("llama", device, attention_dropout=0.5)), batch("left", device)
    assert model(**inputs).loss != model(**inputs).loss
    assert model.eval()(**inputs).loss == model(**inputs).loss


@pytest.mark.parametrize("form", ["full", "left"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("length", [3, 9], ids=["within the window", "beyond the window"])
@pytest.mark.parametrize("family", FAMILIES)
def test_generate(family, length, cache, form, device, attention_calls):
    run = forced(form, cache, device, slice(6, 6 + length), new_tokens=4)
    has_window, has_only_windows = family in ("qwen2", "gemma2", "mistral"), family == "mistral"
    has_blocks = cache == "dynamic" or not has_only_windows  # for the prompt at least
    expected = forward_operators(family, device, layer=not has_window) | {"linear"}  # the head
    expected |= forward_operators(family, device, layer=has_blocks)
    assert check(run, tiny(family, device)) == expected
    masks = [call["mask"] for call in attention_calls if "mask" in call]
    assert all(mask.shape[1:3] == (1, 1) for mask in masks)
    assert form == "left" or not masks


@pytest.mark.parametrize("search", [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_generate_gives_the_same_tokens(search):
    stock, prompt = tiny("mistral").eval(), batch("plain")["input_ids"][:1, :4].repeat(1, 3)
    ours, theirs = (
        model.generate(prompt, max_new_tokens=8, **search) for model in (patched(stock), stock)
    )
    assert ours.tolist() == theirs.tolist()


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("static", [False, True])
def test_several_tokens_after_a_cache(static, device):
    inputs = batch("holes", device)

    def run(model):
        cache = transformers.StaticCache(model.config, 24) if static else None
        logits = []
        for start, end in (0, 2), (2, 4), (4, 11), (11, 16):
            output = model.eval()(
                inputs["input_ids"][:, start:end],
                attention_mask=inputs["attention_mask"][:, :end],
                past_key_values=cache,
            )
            cache = output.past_key_values
            logits.append(output.logits)
        return {"logits": torch.cat(logits, 1)}

    with torch.no_grad():
        used = check(run, tiny("qwen2", device))
    assert used >= forward_operators("qwen2", device, layer=False)


@pytest.mark.parametrize(
    "keywords",
    [
        {"num_items_in_batch": 100},
        {"num_items_in_batch": torch.tensor(100)},
        {"shift_labels": torch.arange(3 * 19).view(3, 19)},
        {"ignore_index": 5, "labels": torch.arange(3 * 19).view(3, 19) % 7},
        {"logits_to_keep": 4, "labels": torch.arange(12).view(3, 4)},
    ],
    ids=lambda keywords: next(iter(keywords)),
)
def test_keywords_of_the_loss(keywords, device):
    inputs = {**batch("plain", device), **keywords}
    assert check(step(inputs), tiny("gemma2", device)) == step_operators("gemma2", device)


def test_no_label_counts(device):
    inputs, stock = batch("plain", device), tiny("llama", device)
    inputs["labels"].fill_(-100)
    assert stock(**inputs).loss.isnan()
    assert patched(stock)(**inputs).loss.isnan()


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_embeddings_as_input(family, device):
    inputs = batch("plain", device)
    tokens = inputs.pop("input_ids")

    def run(model):
        return step({**inputs, "inputs_embeds": model.get_input_embeddings()(tokens)})(model)

    assert check(run, tiny(family, device)) == step_operators(family, device)


@pytest.mark.parametrize("name", ["gelu", "gelu_new", "swish", "relu", "relu2", "tanh", "sigmoid"])
def test_activations(name):
    for family, key in ("llama", "hidden_act"), ("gpt2", "activation_function"):
        stock = tiny(family, num_hidden_layers=1, **{key: name})
        assert check(step(batch("plain")), stock) == step_operators(family, "cpu")


def test_resized_vocabulary(device):
    stock = tiny("llama", device)
    ours = patched(stock)
    for model in stock, ours:
        torch.manual_seed(0)
        model.resize_token_embeddings(VOCABULARY + 3, mean_resizing=False)
    assert check(step(batch("plain", device)), stock, ours) == step_operators("llama", device)


def test_classifier(device):
    stock = tiny("qwen3", device, kind=transformers.AutoModelForSequenceClassification)
    inputs = {**batch("right", device), "labels": torch.tensor([0, 1, 1], device=device)}
    used = check(lambda model: {"gradients": step(inputs)(model)["gradients"]}, stock)
    assert used == {name for name in step_operators("qwen3", device) if "entropy" not in name}


def test_cuda_graph(cuda):
    if not attention_is_ours(cuda):
        pytest.skip("needs a Hopper GPU")
    stock, inputs = tiny("qwen2", cuda), batch("right", cuda)
    ours, static = patched(stock), copy.deepcopy(batch("full", cuda))
    with torch.cuda.stream(torch.cuda.Stream()):
        step(static)(ours)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step(static)(ours)
    for name in "attention_mask", "labels":
        static[name].copy_(inputs[name])
    graph.replay()
    check(lambda model: results if model is ours else step(inputs)(model), stock, ours)
