"""Whole layers as two blocks: which are, and everything that makes them stand back."""

import copy
import functools
import gc
import importlib
import pickle

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional
from transformers.models.cohere import modeling_cohere as cohere
from transformers.models.qwen3 import modeling_qwen3 as qwen3

import epifuse
from epifuse.transformers import _halves, _layer, _norm, patch
from test_transformers_changes import (
    WAYS,
    after_a_call,
    assert_same,
    compare_on_model,
    each_order,
    halving,
)
from tiny_models import attention_is_ours, batch, check, gradients, patched, step, tiny

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*backward hook", "ignore:.*is deprecated:FutureWarning", "ignore:fan_in_fan_out"
)

BLOCKS = ["attention_block", "mlp_block"]
WHOLE = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "granite", "gpt2")


@pytest.fixture
def tuned(device):
    if not attention_is_ours(device):
        pytest.skip("needs a Hopper GPU")
    return device


def whole_layers(model, inputs=None):
    with epifuse.trace() as calls:
        model(**inputs or batch("plain", model.device))
    return sum(call.operator == "attention_block" for call in calls)


@pytest.mark.parametrize("form", ["plain", "both", "packed"])
@pytest.mark.parametrize("family", [*WHOLE, "bert"])
def test_a_layer_is_two_calls(family, form, tuned):
    stock, inputs = tiny(family, tuned), batch(form, tuned)
    report = patch(ours := copy.deepcopy(stock))
    assert report.patched["layer"] == "fused"
    with epifuse.trace() as calls:
        ours(**inputs)
    assert [call.operator for call in calls if call.operator != "norm"][:4] == 2 * BLOCKS
    check(step(inputs), stock, ours)


def test_a_layer_is_two_nodes_of_the_graph():
    model = patched(tiny("qwen3"))
    start, _, _ = states = model(**batch("plain"), output_hidden_states=True).hidden_states
    assert whole_layers(model) == 2  # although the hooks that collected those are still there
    outputs = []
    model.model.layers[0].register_forward_hook(lambda _, x, y: outputs.extend([x[0], y]))
    model(**batch("plain"))
    x, y = outputs
    assert torch.equal(x, start)
    torch.testing.assert_close(y, states[1])
    before = [node for node, _ in y.grad_fn.next_functions if node is not None]
    (first,) = (node for node in before if not hasattr(node, "variable"))
    assert x.grad_fn in [node for node, _ in first.next_functions]


@pytest.mark.parametrize("family", ["phi", "gpt_neox", "cohere", "olmo2"])
def test_other_layers_get_their_parts(family, device):
    """In these, the halves run side by side, or a norm spans all the heads."""
    stock = tiny(family, device, intermediate_size=32, num_key_value_heads=4)
    report = patch(ours := copy.deepcopy(stock))
    assert "not that of two blocks" in report.left_alone["layer"]
    used = check(step(batch("left", device)), stock, ours)
    assert {"rope", "rope_backward"} <= used
    assert "norm" in used


NORMS = [
    *("llama.LlamaRMSNorm", "olmo2.Olmo2RMSNorm", "helium.HeliumRMSNorm", "cohere.CohereLayerNorm"),
    *("gemma.GemmaRMSNorm", "moshi.MoshiRMSNorm", "t5.T5LayerNorm", "gemma4.Gemma4RMSNorm"),
]


def with_norm(name, device="cpu", dtype=None):
    """A stock norm, and a patched one."""
    family, kind = name.split(".")
    code = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    stock = getattr(code, kind)(64, 0.01).to(device, dtype)
    nn.init.normal_(stock.weight)
    ours = copy.deepcopy(stock)
    assert _norm.install(ours) == "fused"
    return stock, ours


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", NORMS)
def test_each_form_of_a_norm(name, dtype, weights, device):
    stock, ours = with_norm(name, device, weights)
    values, upstream = (torch.randn(5, 64, device=device).to(dtype) + 1 for _ in range(2))

    def run(norm):
        x = values.to(torch.float64 if norm.weight.itemsize == 8 else dtype).requires_grad_()
        y = norm(x)
        dx, dweight = torch.autograd.grad(y, (x, norm.weight), upstream.to(y.dtype))
        return {"y": y.detach(), "dx": dx, "dweight": dweight}

    narrowest = min(dtype, weights, key=lambda each: each.itemsize)
    assert check(run, stock, ours, narrowest) == {"norm", "norm_backward"}
    assert ours(values).dtype is stock(values).dtype


def test_a_norms_weight_may_be_switched_off():
    stock, ours = with_norm("gemma4.Gemma4RMSNorm")
    stock.with_scale = ours.with_scale = False
    x = torch.randn(3, 64)
    torch.testing.assert_close(ours(x), stock(x))


def with_lora(model, **settings):
    torch.manual_seed(1)
    settings = {"target_modules": "all-linear", "init_lora_weights": False, **settings}
    return peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=2, **settings)).train()


@each_order
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "phi3", "gpt2"])
def test_adapters_ride_in_the_blocks(family, order, tuned):
    """In bf16, PEFT keeps them in f32."""
    stock = with_lora(tiny(family, tuned, torch.bfloat16))
    ours = patched(stock)
    if order == "after":
        ours = with_lora(patched(tiny(family, tuned, torch.bfloat16)))
    assert whole_layers(ours) == 2
    check(step(batch("left", tuned)), stock, ours)


def _two_adapters(model):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    model.add_adapter("second", config)
    model.base_model.set_adapter(["default", "second"])


def _rescale(model, scale=3.0):
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.set_scale("default", scale)


def _hook_an_adapter(model):
    WAYS["hook"](model.model.model.layers[0].self_attn.k_proj.lora_B["default"])


def _disable_merged(model):
    model.merge_adapter()
    model.base_model.disable_adapter_layers()


@pytest.mark.parametrize(
    ("settings", "change", "layers"),
    [
        ({"use_rslora": True}, None, 2),
        ({"use_dora": True}, None, 0),
        ({"lora_bias": True, "target_modules": ["up_proj"]}, None, 0),
        ({}, _rescale, 2),
        ({}, functools.partial(_rescale, scale=0.0), 2),
        ({"lora_dropout": 1.0}, None, 2),
        ({}, lambda model: model.base_model.disable_adapter_layers(), 2),
        ({}, lambda model: model.merge_adapter(), 2),
        ({}, _disable_merged, 0),
        ({}, _two_adapters, 0),
        ({}, _hook_an_adapter, 1),
    ],
)
def test_every_state_of_an_adapter(settings, change, layers):
    stock = with_lora(tiny("llama"), **settings)
    ours = after_a_call(patched(stock))
    for model in (stock, ours) if change else ():
        torch.manual_seed(2)
        change(model)
    assert whole_layers(ours) == layers
    torch.testing.assert_close(*(each(**batch("plain")).loss for each in (ours, stock)))


def test_a_batch_that_mixes_adapters():
    stock = with_lora(tiny("llama")).eval()
    inputs = {**batch("plain"), "adapter_names": ["default", "__base__", "default"]}
    torch.testing.assert_close(patched(stock)(**inputs).loss, stock(**inputs).loss)


@pytest.mark.parametrize(
    "build",
    [
        lambda: tiny("gpt2", resid_pdrop=0.2),
        lambda: tiny("bert", hidden_dropout_prob=0.2),
        lambda: tiny("phi3", resid_pdrop=0.2),
        lambda: with_lora(tiny("llama"), lora_dropout=0.5),
    ],
    ids=["gpt2", "bert", "phi3", "lora"],
)
def test_dropout_is_as_strong_as_stocks(build):
    """Over 256 copies of a row, the hidden states spread as far."""
    stock, tokens = build(), batch("plain")["input_ids"][:1, :4].expand(256, -1)
    ours, inputs = patched(stock), {"input_ids": tokens, "use_cache": False}
    assert whole_layers(ours, inputs) == 2
    found, expected = (each(**inputs).logits.var(0).mean() for each in (ours, stock))
    torch.testing.assert_close(found, expected, rtol=0.1, atol=0)
    found, expected = (each.eval()(**inputs).logits for each in (ours, stock))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("form", ["plain", "left"])
def test_gradients_flow_through_a_cache(form, tuned):
    inputs = batch(form, tuned)
    tokens, real = inputs["input_ids"], inputs.get("attention_mask")

    def run(model):
        first = model(tokens[:, :12], None if real is None else real[:, :12], use_cache=True)
        second = model(tokens[:, 12:], real, past_key_values=first.past_key_values)
        second.logits.sin().mean().backward()
        return {"logits": second.logits.detach(), "gradients": gradients(model)}

    assert "attention_block" in check(run, tiny("qwen3", tuned))


def test_a_cache_of_ones_own_is_obeyed():
    class Halving(transformers.DynamicCache):
        update = halving(transformers.DynamicCache.update)

    stock, inputs = tiny("llama"), {**batch("plain"), "use_cache": True}
    found = [each(**inputs, past_key_values=Halving()).loss for each in (patched(stock), stock)]
    torch.testing.assert_close(*found)


@each_order
@pytest.mark.parametrize("way", ["hook", "backward hook", "instance", "subclass"])
@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen3", "model.layers.0.input_layernorm"),
        ("qwen3", "model.layers.0.self_attn.k_norm"),
        ("qwen3", "model.layers.0.self_attn.o_proj"),
        ("gpt2", "transformer.h.1.ln_2"),
        ("gpt2", "transformer.h.1.attn.resid_dropout"),
        ("bert", "bert.encoder.layer.0.attention.self"),
        ("bert", "bert.encoder.layer.0.intermediate"),
    ],
)
def test_a_module_inside(family, name, way, order):
    ours = compare_on_model(family, lambda model: WAYS[way](model.get_submodule(name)), order)
    assert whole_layers(ours) == 1


def _set(name, value):
    path, _, attribute = name.rpartition(".")
    return lambda model: setattr(model.get_submodule(path), attribute, copy.deepcopy(value))


def _swap_norms(model):
    layer = model.model.layers[0]
    norms = layer.input_layernorm, layer.post_attention_layernorm
    layer.post_attention_layernorm, layer.input_layernorm = norms


def _share_a_projection(model):
    attention = model.model.layers[0].self_attn
    attention.k_proj = attention.v_proj


def _replace_a_method(model):
    layer = model.bert.encoder.layer[0]
    layer.feed_forward_chunk = halving(layer.feed_forward_chunk)


@each_order
@pytest.mark.parametrize(
    ("family", "change", "layers"),
    [
        ("qwen3", _set("model.layers.0.self_attn.scaling", 0.9), 2),
        ("qwen3", _set("model.layers.0.self_attn.q_norm.variance_epsilon", 1.0), 2),
        ("qwen3", _set("model.layers.0.self_attn.q_norm", nn.LayerNorm(24)), 2),
        ("qwen3", _set("model.layers.0.input_layernorm", nn.Identity()), 1),
        ("qwen3", _set("model.layers.0.mlp", nn.Tanh()), 1),
        ("qwen3", _swap_norms, 2),
        ("qwen3", _share_a_projection, 2),
        ("granite", _set("model.layers.0.residual_multiplier", 0.3), 2),
        ("granite", _set("model.layers.0.residual_multiplier", 0.0), 1),
        ("gpt2", _set("transformer.h.0.ln_1.eps", 1.0), 2),
        ("gpt2", _set("transformer.h.0.ln_1.bias", None), 2),
        ("gpt2", _set("transformer.h.0.mlp.dropout.p", 1.0), 2),
        ("bert", _replace_a_method, 1),
    ],
)
def test_a_change_inside(family, change, layers, order):
    assert whole_layers(compare_on_model(family, change, order)) == layers


@pytest.mark.parametrize("layer", [True, False])
def test_an_epsilon_of_zero_is_no_default(layer):
    stock = tiny("llama", rms_norm_eps=0.0)
    stock.model.embed_tokens.weight.data *= 0.01
    check(step(batch("plain")), stock, patched(stock, layer=layer))


@pytest.mark.parametrize("layer", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt2", "bert"])
def test_hidden_states_have_stocks_dtype_under_autocast(family, dtype, layer, device):
    stock, found = tiny(family, device, dtype), []
    for model in patched(stock, layer=layer), stock:
        with torch.autocast(device, torch.bfloat16), torch.inference_mode():
            found.append(model.base_model(batch("plain", device)["input_ids"])[0].dtype)
    assert found[0] is found[1]


def _on_class(owner, name):
    return lambda patcher: patcher.setattr(owner, name, halving(getattr(owner, name)))


def _interleaved(patcher):
    patcher.setattr(qwen3, "rotate_half", cohere.rotate_half)


@each_order
@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("qwen3", _on_class(qwen3, "apply_rotary_pos_emb")),
        ("qwen3", _on_class(qwen3, "rotate_half")),
        ("qwen3", _interleaved),
        ("qwen3", _on_class(qwen3.Qwen3RMSNorm, "forward")),
        ("qwen3", _on_class(qwen3.Qwen3DecoderLayer, "forward")),
        ("qwen3", _on_class(torch, "rsqrt")),
        ("gpt2", _on_class(nn.LayerNorm, "forward")),
        ("gpt2", _on_class(functional, "layer_norm")),
        ("gpt2", _on_class(functional, "dropout")),
    ],
)
def test_a_replaced_function(family, change, order):
    stock = tiny(family)
    unchanged = step(batch("plain"))(stock)
    ours = after_a_call(patched(stock)) if order == "after" else copy.deepcopy(stock)
    with pytest.MonkeyPatch.context() as patcher:
        change(patcher)
        if order == "before":
            patch(ours)
        assert_same(ours, stock, unchanged)
    if order == "before":
        patch(ours)
    assert whole_layers(ours) == 2


def test_a_kernel_from_the_hub_is_obeyed():
    if not transformers.utils.is_kernels_available():
        pytest.skip("needs the kernels package")

    def change(model):
        for function in model.model.layers[0].self_attn._kernel_funcs.values():
            function.forward = (lambda self, q, k, *_: (q, k)).__get__(function)

    assert whole_layers(compare_on_model("qwen3", change, "after")) == 1


def test_trained_tables_keep_their_gradient():
    def change(model):
        scale = model.model.rotary_emb.scale = nn.Parameter(torch.tensor(0.5))
        hook = lambda module, _, tables: (tables[0] * scale, tables[1])  # noqa: E731
        model.model.rotary_emb.register_forward_hook(hook)

    stock = tiny("llama")
    ours = patched(stock)
    change(stock), change(ours)
    torch.testing.assert_close(*(step(batch("plain"))(each) for each in (ours, stock)))


def test_only_a_change_is_traced_again(monkeypatch):
    model, traces, read = patched(tiny("gpt2", attn_pdrop=0.5)), [], _halves.read
    monkeypatch.setattr(_halves, "read", lambda *given: traces.append(given) or read(*given))
    for each in model, copy.deepcopy(model).eval():
        for inputs in batch("left"), {**batch("plain"), "use_cache": True}:
            assert whole_layers(each, inputs) == 2
    assert not traces
    model.transformer.h[0].attn.eval()
    assert whole_layers(model) == whole_layers(model) == 2
    assert len(traces) == 1
    assert whole_layers(pickle.loads(pickle.dumps(model))) == 2


def _new_data(model):
    for parameter in model.parameters():
        parameter.data = parameter.data * 0.9


def _new_parameters(model):
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None:
                module._parameters[name] = nn.Parameter(parameter.detach() * 0.9)


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
@pytest.mark.parametrize(
    "change",
    [
        _new_data,
        _new_parameters,
        lambda model: model.double(),
        lambda model: torch.optim.SGD(model.parameters(), 0.1).step(),
        lambda model: model.set_attn_implementation("eager"),
    ],
)
def test_weights_may_change_between_calls(family, change):
    stock, results = tiny(family), []
    for model in patched(stock), stock:
        model(**batch("left")).loss.backward()
        change(model)
        results.append(step(batch("left"))(model))
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-4)


def test_an_unchanged_layer_is_not_examined_again(monkeypatch):
    model = with_lora(patched(tiny("qwen3")))
    optimizer = torch.optim.SGD(model.parameters())
    model(**batch("left")).loss.backward()
    optimizer.step()
    monkeypatch.setattr(_layer, "Blocks", None)
    assert whole_layers(model.train(), batch("right", length=11)) == 2


@pytest.mark.parametrize(
    "drop",
    [
        lambda held: held.clear(),
        lambda held: held[0].to("meta"),
        lambda held: setattr(held[0].model.layers[0].mlp, "up_proj", nn.Linear(64, 88)),
        lambda held: held[0].load_state_dict(tiny("llama").state_dict(), assign=True),
    ],
)
def test_no_weight_outlives_its_place_in_the_model(drop):
    held = [patched(tiny("llama"))]
    assert whole_layers(held[0]) == 2
    storage = StorageWeakRef(held[0].model.layers[0].mlp.up_proj.weight.untyped_storage())
    gc.collect()  # the traces, which are done with
    gc.disable()
    try:
        drop(held)
        assert storage.expired()
    finally:
        gc.enable()


def test_layers_of_one_class_keep_one_class():
    """FSDP wraps those that are instances of the first one's."""
    model = tiny("llama")
    model.model.layers[1].mlp = torch.nn.Softsign()
    assert patch(model).patched["layer"].startswith("fused in 1 of 2 layers")
    assert len(set(map(type, model.model.layers))) == 1


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: WAYS["hook"](model.model.layers[0].self_attn), "has hooks"),
        (lambda model: WAYS["hook"](model.model.layers[0].input_layernorm), "norm is hooked"),
        (lambda model: WAYS["instance"](model.model.layers[0]), "on the instance"),
        (functools.partial(with_lora, use_dora=True), "no plain LoRA"),
        (lambda model: model.model.layers[0].input_layernorm.double(), "several dtypes"),
    ],
)
def test_the_report_says_why_not(change, reason):
    change(model := tiny("llama", num_hidden_layers=1))
    assert reason in patch(model).left_alone["layer"]
