"""What `patch` changes and leaves alone, and how it lives with the tools around a model."""

import copy
import inspect
import io
import pickle

import peft
import pytest
import torch
import transformers
from torch import nn

import epifuse
from epifuse.transformers import logprobs, patch, unpatch
from tiny_models import (
    FAMILIES,
    assert_as_exact,
    batch,
    check,
    in_f64,
    patched,
    step,
    step_operators,
    tiny,
)

# The older names work in every supported version.
pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated:FutureWarning")

PARTS = {"attention", "mlp", "loss", "norm"}
LOSS = {"linear_cross_entropy", "linear_cross_entropy_backward"}
MLP = {"gated_mlp", "gated_mlp_backward"}
GATE = {"glu", "glu_backward"}
ALL = step_operators("llama", "cpu")


def operators(model, **keywords):
    with epifuse.trace() as calls:
        model(**batch("plain"), **keywords).loss.backward()
    return {call.operator for call in calls}


@pytest.mark.parametrize("family", FAMILIES)
def test_patch_and_undo(family):
    model = tiny(family)
    classes, attention = list(map(type, model.modules())), model.config._attn_implementation
    parameters, signature = dict(model.named_parameters()), inspect.signature(model.forward)
    before = step(batch("left"))(model)

    for _ in range(2):
        report = patch(model)
        assert report.left_alone.keys() == ({"norm"} if family == "gpt2" else set())
        assert report.patched.keys() == PARTS - report.left_alone.keys()
    assert operators(model) == step_operators(family, "cpu")
    assert inspect.signature(model.forward) == signature
    assert [(name, id(each)) for name, each in model.named_parameters()] == [
        (name, id(each)) for name, each in parameters.items()
    ]

    for _ in range(2):
        unpatch(model)
    assert list(map(type, model.modules())) == classes
    assert model.config._attn_implementation == attention
    model.zero_grad()
    torch.testing.assert_close(step(batch("left"))(model), before, rtol=0, atol=0)


def test_other_models_stay_stock():
    other = tiny("llama")
    patch(tiny("llama"))
    assert not operators(other)


@pytest.mark.parametrize(
    ("part", "gone"),
    [("attention", {"attention", "attention_backward"}), ("mlp", MLP), ("loss", LOSS)],
)
def test_parts_are_optional(part, gone):
    model = tiny("llama")
    assert patch(model, **{part: False}).left_alone == {part: "it was not asked for"}
    assert operators(model) == ALL - gone


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))],
    ids=["copy", "pickle"],
)
def test_copies_are_patched_and_independent(duplicate):
    stock = tiny("qwen3")
    original = patched(stock)
    twin = duplicate(original)
    with torch.no_grad():
        for parameter in original.parameters():
            parameter.zero_()
    assert check(step(batch("right")), stock, twin) == ALL
    unpatch(twin)
    assert not operators(twin)
    assert operators(original) == ALL


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_checkpoints_are_those_of_stock(family, tmp_path):
    stock = tiny(family)
    ours = patched(stock)
    assert ours.lm_head.weight is ours.get_input_embeddings().weight
    for name, model in ("stock", stock), ("ours", ours):
        model.save_pretrained(tmp_path / name)
    for file in (tmp_path / "stock").iterdir():
        assert (tmp_path / "ours" / file.name).read_bytes() == file.read_bytes(), file.name
    assert not operators(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours"))

    torch.save(ours.state_dict(), saved := io.BytesIO())
    saved.seek(0)
    fresh = patched(tiny(family, initializer_range=0.5))
    fresh.load_state_dict(torch.load(saved))
    check(step(batch("plain")), stock, fresh)


def test_weights_at_odd_addresses():
    """As from_pretrained maps them from a file whose header has an odd length."""
    stock, ours = tiny("gpt2"), tiny("gpt2")
    for parameter in ours.parameters():
        data = bytearray(b"\0" + parameter.detach().numpy().tobytes())
        parameter.data = torch.frombuffer(data, dtype=torch.float32, offset=1).view_as(parameter)
    with torch.inference_mode():
        logprobs(ours, batch("plain")["input_ids"])
    patch(ours)
    assert check(step(batch("plain")), stock, ours) == step_operators("gpt2", "cpu")


@pytest.mark.parametrize(
    ("training", "keywords", "has_logits"),
    [
        (True, {}, False),
        (True, {"skip_logits": False}, True),
        (True, {"labels": None}, True),
        (False, {}, True),
        (False, {"skip_logits": True}, False),
    ],
)
def test_when_there_are_logits(training, keywords, has_logits):
    stock, inputs = tiny("gemma2").train(training), {**batch("plain"), "use_cache": True}
    expected = stock(**inputs, output_hidden_states=True)
    output = patched(stock)(**{**inputs, **keywords}, output_hidden_states=True)
    assert type(output) is type(expected)
    torch.testing.assert_close(output.logits, expected.logits if has_logits else None)
    torch.testing.assert_close(output.loss, None if "labels" in keywords else expected.loss)
    torch.testing.assert_close(output.hidden_states, expected.hidden_states)
    assert output.past_key_values.get_seq_length() == 19


def test_tuples_keep_their_places():
    stock, inputs = tiny("gpt2"), {"return_dict": False, "output_hidden_states": True}
    loss, _, hidden_states = stock(**batch("plain"), **inputs)
    output = patched(stock)(**batch("plain"), **inputs)
    torch.testing.assert_close(output, (loss, None, hidden_states))


def test_logits_are_never_stored():
    def largest(model):
        with torch.profiler.profile(record_shapes=True) as profile:
            step(batch("plain"))(model)
        return any([3, 19, 97] in event.input_shapes for event in profile.events())

    assert largest(tiny("gemma2"))
    assert not largest(patched(tiny("gemma2")))


def _halve(module, inputs, output):
    return output / 2


def _own_loss(logits, **_):
    return logits.square().mean()


def _replace_forward(module):
    forward = module.forward
    module.forward = lambda *arguments, **keywords: forward(*arguments, **keywords)


def _subclass(module):
    class Halved(type(module)):
        def forward(self, x):
            return super().forward(x) / 2

    module.__class__ = Halved


@pytest.mark.parametrize(
    ("change", "part", "reason"),
    [
        (lambda model: model.lm_head.register_forward_hook(_halve), "loss", "has hooks"),
        (lambda model: _subclass(model.lm_head), "loss", "adapted"),
        (lambda model: setattr(model, "loss_function", _own_loss), "loss", "of its own"),
        (_replace_forward, "loss", "replaced on the instance"),
        (lambda model: _replace_forward(model.model.layers[1].mlp), "mlp", "on the instance"),
        (lambda model: _subclass(model.model.layers[1].mlp), "mlp", f"comes from {__name__}"),
        (lambda model: setattr(model.model.layers[1].mlp, "act_fn", nn.Mish()), "mlp", "Mish"),
        (lambda model: _subclass(model.model.norm), "norm", "comes from"),
        (lambda model: _subclass(model.model.layers[1].self_attn), "attention", "comes from"),
        (lambda model: model.set_attn_implementation("flex_attention"), "attention", "chosen"),
        (lambda model: vars(model.config).update(_output_attentions=True), "attention", "weights"),
    ],
)
def test_report_gives_reasons(change, part, reason):
    model = tiny("llama")
    change(model)
    report = patch(model)
    assert report.patched.keys() == PARTS - {part}
    assert reason in report.left_alone[part]
    assert f"{part}: left alone, as {report.left_alone[part]}" in str(report)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.lm_head.register_forward_hook(_halve),
        lambda model: model.lm_head.register_forward_pre_hook(lambda _, x: x[0] / 2),
        lambda model: _subclass(model.lm_head),
        lambda model: setattr(model, "loss_function", _own_loss),
        lambda model: model.model.layers[1].mlp.up_proj.register_forward_hook(_halve),
        lambda model: model.model.layers[1].mlp.act_fn.register_forward_hook(_halve),
        lambda model: _subclass(model.model.layers[1].mlp.down_proj),
        lambda model: nn.utils.parametrizations.weight_norm(model.model.layers[1].mlp.gate_proj),
        lambda model: nn.utils.parametrizations.weight_norm(model.lm_head),
        lambda model: model.set_attn_implementation("eager"),
    ],
)
def test_later_changes_take_effect(change):
    stock = tiny("llama")
    ours = patched(stock)
    change(stock)
    change(ours)
    check(step(batch("plain")), stock, ours)


def test_other_families_are_left_alone():
    model = tiny("gpt_neox", intermediate_size=32)
    report = patch(model)
    assert not report.patched
    assert all("gpt_neox is not among" in report.left_alone[part] for part in PARTS)
    assert not operators(model)
    model.set_attn_implementation("epifuse")
    with pytest.raises(ValueError, match="does not know the family gpt_neox"):
        operators(model)
    with pytest.raises(TypeError, match="Linear is no transformers model"):
        patch(nn.Linear(1, 1))


def test_attention_weights_are_not_dropped_in_silence():
    with pytest.warns(UserWarning, match="never stores attention weights"):
        patched(tiny("gemma2"))(**batch("plain"), output_attentions=True)


def test_patched_before_it_moves(device):
    stock = tiny("qwen2", "cpu", torch.bfloat16)
    ours = patched(stock).to(device)
    used = check(step(batch("left", device)), stock.to(device), ours)
    assert used == step_operators("qwen2", device)


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_norms_are_fused_on_a_gpu(family, device):
    def fused_calls(**parts):
        patch(model := tiny(family, device), **parts)
        with torch.profiler.profile() as profile:
            model(**batch("plain", device))
        return sum(event.name == "aten::_fused_rms_norm" for event in profile.events())

    assert fused_calls() == (2 * 4 + 1 if device == "cuda" else 0)
    assert fused_calls(norm=False) == 0


def test_gpus_without_tuned_attention(cuda, monkeypatch):
    monkeypatch.setattr(epifuse.transformers._devices, "_gpu_path", lambda index: "general")
    assert "only Hopper" in patch(tiny("llama", cuda)).left_alone["attention"]
    assert patch(tiny("gemma2", cuda)).patched.keys() == PARTS
    stock = tiny("qwen2", "cpu", torch.bfloat16)
    ours = patched(stock).to(cuda)
    with epifuse.options(force_general=True):
        assert check(step(batch("packed", cuda)), stock.to(cuda), ours) == MLP | LOSS


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
def test_gradient_checkpointing(family, reentrant, device):
    stock, run = tiny(family, device), step(batch("packed", device))
    ours = patched(stock)
    for model in stock, ours:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    exact = in_f64(run, tiny(family, device))
    with epifuse.trace() as calls:
        assert_as_exact(run(ours), run(stock), exact, stock.dtype)
    forward = "linear" if family == "gpt2" else "gated_mlp"
    assert sum(call.operator == forward for call in calls) == 2 * 2


def test_checkpointing_repeats_dropout(device):
    model, results = patched(tiny("gpt2", device, attn_pdrop=0.3, resid_pdrop=0.3)), []
    for _ in range(2):
        torch.manual_seed(3)
        with epifuse.options(deterministic=True):
            results.append(step(batch("left", device))(model))
        model.gradient_checkpointing_enable()
    torch.testing.assert_close(*results)


def with_lora(model, **settings):
    torch.manual_seed(1)
    is_gpt2 = model.config.model_type == "gpt2"
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=4, init_lora_weights=False, fan_in_fan_out=is_gpt2, **settings
    )
    return peft.get_peft_model(model, config).train()


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|tied)")
@pytest.mark.parametrize("lora_first", [True, False])
@pytest.mark.parametrize(
    ("family", "settings", "gone", "added"),
    [
        ("qwen3", {"target_modules": ["q_proj", "v_proj"]}, set(), set()),
        ("gemma2", {"target_modules": "all-linear"}, MLP, GATE),
        ("gpt2", {"target_modules": "all-linear"}, {"linear", "linear_backward"}, set()),
        ("llama", {"target_modules": ["q_proj", "lm_head"]}, LOSS, set()),
        ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, LOSS, set()),
    ],
    ids=["attention", "all", "conv1d", "head", "saved head"],
)
def test_lora(family, settings, gone, added, lora_first, device):
    stock = with_lora(tiny(family, device), **settings)
    if lora_first:
        report = patch(ours := copy.deepcopy(stock))
        assert ("loss" in report.left_alone) == (gone == LOSS)
        assert ("0 of 2" in report.patched["mlp"]) == (settings["target_modules"] == "all-linear")
    else:
        ours = with_lora(patched(tiny(family, device)), **settings)
    used = check(step(batch("left", device)), stock, ours)
    assert used == step_operators(family, device) - gone | added


def test_merged_lora_is_fused_whole():
    stock = with_lora(tiny("llama"), target_modules="all-linear")
    stock, ours = (each.merge_and_unload().requires_grad_() for each in (stock, patched(stock)))
    assert check(step(batch("plain")), stock, ours) == ALL


@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_virtual_tokens(kind):
    stock = peft.get_peft_model(tiny("llama"), kind(task_type="CAUSAL_LM", num_virtual_tokens=3))
    assert check(step(batch("right")), stock.train()) == ALL


def trainer(model, folder, device, **settings):
    inputs = batch("both")
    rows = [{name: inputs[name][row] for name in inputs if name != "use_cache"} for row in range(3)]
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=device == "cpu",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=3,
        max_steps=1,
        optim="sgd",
        learning_rate=1.0,
        max_grad_norm=0,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **settings,
    )
    return transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)


@pytest.mark.parametrize("bf16", [False, True])
def test_trainer_accumulates_over_uneven_batches(bf16, device, tmp_path):
    """Three batches of a row each, with different counts of labels, against one batch in f64."""

    def run(model):
        if model.dtype is torch.float64:
            return step(batch("both", device))(model)
        before = nn.utils.parameters_to_vector(model.parameters()).detach()
        loss = trainer(model, tmp_path, device, bf16=bf16).train().training_loss
        after = nn.utils.parameters_to_vector(model.parameters()).detach()
        return {"loss": torch.tensor(loss), "gradients": before - after}

    stock = tiny("gemma2", device, torch.float32)
    ours = patched(stock)
    used = check(run, stock, ours, torch.bfloat16 if bf16 else torch.float32)
    assert used == step_operators("gemma2", device)

    unpatch(ours)  # with bf16, Trainer has left a wrapper around our forward
    with epifuse.trace() as calls:
        assert ours(**batch("plain", device)).logits is not None
    assert not calls


def test_trainer_evaluates_with_logits(tmp_path):
    stock = tiny("llama")
    ours, theirs = (trainer(model, tmp_path, "cpu") for model in (patched(stock), stock))
    ours, theirs = (each.predict(each.eval_dataset) for each in (ours, theirs))
    torch.testing.assert_close(ours.predictions, theirs.predictions)
    assert ours.metrics["test_loss"] == pytest.approx(theirs.metrics["test_loss"])


@pytest.fixture
def graphs():
    """Makes room for each test's own graphs, and gives a count of them."""
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    return lambda: torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.parametrize(
    ("family", "form"), [("gemma2", "packed"), ("gpt2", "left"), ("qwen3", "plain")]
)
def test_compiles_to_one_graph(family, form, device, graphs):
    """Without fullgraph, which would also turn on the capture of sizes that depend on data."""
    stock = tiny(family, device, num_hidden_layers=1)
    ours = patched(stock)
    ours.compile(backend="inductor" if device == "cuda" else "aot_eager")
    assert check(step(batch(form, device)), stock, ours) == step_operators(family, device)
    assert graphs() == 1
    assert not torch._dynamo.utils.counters["graph_break"]


def test_compiled_layers_share_a_graph_for_any_padding(device, graphs):
    stock = tiny("llama", device)
    ours = patched(stock)
    for layer in ours.model.layers:
        layer.compile(backend="eager", fullgraph=True, dynamic=True)
    for length in 19, 23:
        check(step(batch("left", device, length)), stock, ours)
    assert graphs() == 1


def test_compiled_decoding(device, graphs):
    stock, inputs = tiny("llama", device, num_hidden_layers=1).eval(), batch("left", device)
    settings = {"backend": "inductor"} if device == "cuda" else {"backend": "eager", "mode": None}
    config = transformers.CompileConfig(fullgraph=True, **settings)
    config._compile_all_devices = True
    tokens, ours = inputs["input_ids"], patched(stock)

    def run(model):
        output = model.generate(
            tokens[:, :9],
            attention_mask=inputs["attention_mask"][:, :9],
            max_new_tokens=6,
            prefix_allowed_tokens_fn=lambda row, so_far: [int(tokens[row, len(so_far)])],
            cache_implementation="static",
            **({"compile_config": config} if model is ours else {"disable_compile": True}),
            output_logits=True,
            return_dict_in_generate=True,
        )
        return {"logits": torch.stack(output.logits)}

    check(run, stock, ours)
    assert graphs() == 1
