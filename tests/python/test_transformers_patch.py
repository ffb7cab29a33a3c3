"""What `patch` changes and leaves alone."""

import copy
import inspect
import io
import pickle

import pytest
import torch
import transformers
from torch import nn

import epifuse
from epifuse.transformers import logprobs, patch, unpatch
from tiny_models import (
    FAMILIES,
    LOSS,
    MLP,
    batch,
    check,
    patched,
    step,
    step_operators,
    tiny,
)

# The older names work in every supported version.
pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated:FutureWarning")

PARTS = {"attention", "mlp", "loss", "norm"}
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
@pytest.mark.parametrize("again", [False, True])
def test_parts_are_optional(part, gone, again):
    model = patched(tiny("llama")) if again else tiny("llama")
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


@pytest.mark.parametrize("form", ["left", "right", "holes"])
def test_a_mask_for_too_few_rows_is_refused(form):
    inputs = batch(form)
    with pytest.raises(ValueError, match=r"attention_mask is \[1, 19\], but the batch has 3 rows"):
        patched(tiny("llama"))(inputs["input_ids"], attention_mask=inputs["attention_mask"][:1])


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
