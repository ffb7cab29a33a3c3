"""What `patch` changes and leaves alone."""

import copy
import dataclasses
import inspect
import io
import pickle
import re
import subprocess
import sys
import warnings

import accelerate
import pytest
import torch
import transformers
from torch import nn

import epifuse
from epifuse.transformers import _blocks, logprobs, patch, unpatch
from tiny_models import (
    FAMILIES,
    LOSS,
    MLP,
    batch,
    check,
    fresh_accelerate,
    patched,
    step,
    step_operators,
    tiny,
)

# The older names work in every supported version.
pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated:FutureWarning")

PARTS = {"attention", "mlp", "loss", "norm", "rope", "layer"}
ALL = step_operators("llama", "cpu")
SINGLY = step_operators("llama", "cpu", layer=False)
AROUND_PRODUCTS = SINGLY - MLP - LOSS | {"glu", "glu_backward"}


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
        assert report.left_alone.keys() == ({"rope"} if family == "gpt2" else set())
        assert "left alone" not in str(report)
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
    ("part", "left"),
    [
        *((part, SINGLY - {part, f"{part}_backward"}) for part in ("attention", "norm", "rope")),
        ("mlp", SINGLY - MLP),
        ("layer", SINGLY),
        ("loss", ALL - LOSS),
    ],
)
@pytest.mark.parametrize("again", [False, True])
def test_parts_are_optional(part, left, again):
    model = patched(tiny("llama")) if again else tiny("llama")
    parts = {part} if part == "loss" else {part, "layer"}
    assert patch(model, **{part: False}).left_alone == dict.fromkeys(parts, "it was not asked for")
    assert operators(model) == left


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


def test_a_new_model_from_a_patched_one_is_stock():
    model = patched(tiny("llama"))
    assert model.config._attn_implementation == "sdpa"
    others = [type(model)(model.config), transformers.LlamaForCausalLM(copy.deepcopy(model.config))]
    assert not any(map(operators, others))
    unpatch(model)
    assert not any(map(operators, others))


def test_a_model_that_shares_the_config_computes_as_before():
    model = tiny("mistral")
    other, run = type(model)(model.config), step(batch("both"))
    before = run(other)
    patch(model)
    torch.testing.assert_close(run(other), before, rtol=0, atol=0)


def test_a_class_derived_from_a_patched_one_survives_a_copy():
    model = patched(tiny("llama"))
    model.__class__ = derived = type("Derived", (type(model),), {})
    twin = copy.deepcopy(model)
    assert type(twin) is derived
    assert operators(twin) == ALL
    unpatch(twin)
    assert type(twin) is derived
    assert not operators(twin)
    patch(twin)
    assert operators(twin) == ALL


def test_a_pickle_is_patched_in_another_process(tmp_path):
    torch.save((patched(tiny("gemma2")), batch("right")), tmp_path / "model.pt")
    program = f"""
import torch, epifuse
model, inputs = torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)
model(**inputs)  # which tries its functions against our kernels
with epifuse.trace() as calls:
    model(**inputs).loss.backward()
print(*{{call.operator for call in calls}})
"""
    assert set(subprocess.check_output([sys.executable, "-c", program], text=True).split()) == ALL


# What release 0.1 wrote for each class of module that it had patched.
METHODS_OF_0_1 = {
    "LlamaForCausalLM": "_head.model_methods",
    "LlamaModel": "_attention.backbone_methods",
    "LlamaMLP": "_mlp.gated_methods",
    "LlamaRMSNorm": "_norm.norm_methods",
    "Linear": "_head.head_methods",
}


def pickle_as_0_1_did(model):
    """Placeholders stand for its functions, and are then replaced by their names' opcodes."""

    class Pickler(pickle.Pickler):
        def reducer_override(self, module):
            methods = METHODS_OF_0_1.get(type(module).__name__)
            return (divmod, (type(module), methods), vars(module)) if methods else NotImplemented

        def persistent_id(self, value):
            return value if isinstance(value, str) and value in METHODS_OF_0_1.values() else None

    model.model._epifuse_stock_attention = model.config._attn_implementation
    model.config._attn_implementation = "epifuse"
    Pickler(file := io.BytesIO(), protocol=0, fix_imports=False).dump(model)
    data = file.getvalue().replace(b"cbuiltins\ndivmod", b"P_modules._restore")
    return re.sub(
        rb"P(_[a-z]+)\.(_restore|\w+_methods)\n", rb"cepifuse.transformers.\1\n\2\n", data
    )


def test_a_pickle_of_release_0_1_opens_as_the_stock_model():
    stock = tiny("llama")
    data = pickle_as_0_1_did(copy.deepcopy(stock))
    assert b"_modules\n_restore" in data
    model = pickle.loads(data)
    assert [type(module) for module in model.modules()] == [type(m) for m in stock.modules()]
    assert model.config._attn_implementation == stock.config._attn_implementation
    assert torch.equal(model(**batch("right")).loss, stock(**batch("right")).loss)
    patch(model)
    assert operators(model) == ALL


def test_every_projection_is_still_exactly_a_linear():
    def linear_layers(model):
        return [name for name, module in model.named_modules() if type(module) is nn.Linear]

    stock = tiny("llama")
    assert linear_layers(patched(stock)) == linear_layers(stock)


@fresh_accelerate()
@pytest.mark.parametrize("keep", [False, True])
def test_unwrapping_from_accelerate_keeps_the_patch(keep):
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    model = accelerator.unwrap_model(accelerator.prepare(patched(tiny("llama"))), keep)
    assert operators(model) == ALL
    with epifuse.trace() as calls:
        assert logprobs(model, batch("plain")["input_ids"]).shape == (3, 18)
    assert "linear_cross_entropy" in {call.operator for call in calls}
    patch(model, mlp=False)
    assert operators(model) == SINGLY - MLP
    unpatch(model)
    assert not operators(model)


def _mish_everywhere(model):
    for layer in model.model.layers:
        layer.mlp.act_fn = nn.Mish()


def _replace_forward(module):
    forward = module.forward
    module.forward = lambda *arguments, **keywords: forward(*arguments, **keywords)


@pytest.mark.parametrize(
    ("change", "part", "reason"),
    [
        (lambda model: model.lm_head.register_forward_hook(lambda *_: None), "loss", "has hooks"),
        (lambda model: nn.utils.parametrizations.weight_norm(model.lm_head), "loss", "adapted"),
        (lambda model: setattr(model, "loss_function", print), "loss", "of its own"),
        (_replace_forward, "loss", "replaced on the instance"),
        (
            lambda model: [_replace_forward(each.mlp) for each in model.model.layers],
            "mlp",
            "instance",
        ),
        (_mish_everywhere, "mlp", "Mish"),
        (lambda model: model.set_attn_implementation("flex_attention"), "attention", "chosen"),
        (lambda model: vars(model.config).update(_output_attentions=True), "attention", "weights"),
    ],
)
def test_report_gives_reasons(change, part, reason):
    model = tiny("llama")
    model.set_attn_implementation("eager")
    change(model)
    report = patch(model)
    assert report.patched.keys() == PARTS - ({part} if part == "loss" else {part, "layer"})
    assert reason in report.left_alone[part]
    assert f"{part}: left alone, as {report.left_alone[part]}" in str(report)


def test_report_counts_layers():
    model = tiny("llama", num_hidden_layers=3)
    model.model.layers[0].mlp.act_fn = nn.Mish()
    model.model.layers[1].mlp.up_proj.register_forward_hook(lambda *_: None)
    assert patch(model).patched["mlp"] == (
        "fused in 1 of 3 layers; nothing in 1, as Mish has no kernel, or has hooks;"
        " only the gate in 1, as projections are adapted, quantised, sharded or hooked"
    )


def test_nothing_to_fuse_is_said():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    model = transformers.ResNetModel(config)
    with pytest.warns(UserWarning, match="nothing could be fused"):
        assert not patch(model).patched
    with pytest.raises(RuntimeError, match=r"(?s)nothing could be fused.*attention interface"):
        patch(model, strict=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        patch(model, attention=False, mlp=False, loss=False)
        patch(tiny("llama"), strict=True)
    with pytest.raises(TypeError, match="Linear is no transformers model"):
        patch(nn.Linear(1, 1))


def test_a_second_model_in_a_wrapper_is_named():
    both = nn.ModuleDict({"policy": tiny("llama"), "critic": tiny("gpt2")})
    with pytest.warns(UserWarning, match="not critic"):
        patch(both)
    patch(both.critic)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        patch(both)


def test_a_report_is_not_taken_for_the_model():
    model = patch(tiny("llama"))
    with pytest.raises(AttributeError, match="in place"):
        model.train()
    with pytest.raises(TypeError, match="in place"):
        model(**batch("plain"))


def test_verify_leaves_no_trace(device):
    model = tiny("gpt2", device, resid_pdrop=0.5)
    state = torch.get_rng_state()
    report = patch(model, verify=True)
    assert report.verified.keys() == {"output", "loss", "gradients"}
    assert max(report.verified.values()) < (0.05 if device == "cuda" else 1e-5)
    assert {"mlp", "loss"} <= report.patched.keys()
    assert torch.equal(torch.get_rng_state(), state)
    assert all(module.training for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_verify_finds_a_wrong_kernel(monkeypatch):
    model, kernel = tiny("llama"), _blocks.run_mlp
    monkeypatch.setattr(_blocks, "run_mlp", lambda *a, **k: kernel(*a, **k) + 0.1)
    with pytest.raises(RuntimeError, match="differs from stock"):
        patch(model, verify=batch("left"))
    assert not operators(model)


def test_verify_reports_what_did_not_run():
    model = tiny("llama")
    model.set_attn_implementation("eager")
    report = patch(model, verify={**batch("plain"), "output_attentions": True})
    assert "did not run" in report.left_alone["attention"]


def test_bf16_products_stay_pytorchs_with_amx(monkeypatch):
    monkeypatch.setattr(epifuse.transformers._devices, "_HAS_AMX", True)
    stock = tiny("llama", dtype=torch.bfloat16)
    report = patch(ours := copy.deepcopy(stock))
    assert "AMX" in report.left_alone["loss"]
    assert "only the gate in 2, as PyTorch's bf16 products are faster" in report.patched["mlp"]
    used = check(step(batch("plain")), stock, ours)
    assert used == AROUND_PRODUCTS
    assert operators(ours.float()) == ALL


def test_only_large_bf16_products_stay_pytorchs_with_avx512_bf16(monkeypatch):
    monkeypatch.setattr(epifuse.transformers._devices, "_HAS_AVX512_BF16", True)
    model = tiny("llama", dtype=torch.bfloat16, hidden_size=704, num_hidden_layers=1)
    assert "AVX-512 BF16" in patch(model).left_alone["loss"]
    assert operators(model) == AROUND_PRODUCTS
    with epifuse.trace() as calls:
        model(torch.ones(2, 1, dtype=torch.int64), use_cache=False)
    assert [call.operator for call in calls] == ["attention_block", "mlp_block", "norm"]


def test_only_the_models_gpu_is_asked_about(monkeypatch):
    asked, devices = [], epifuse.transformers._devices
    described = epifuse._native.describe_device(None)
    monkeypatch.setattr(epifuse._native, "describe_device", lambda i: asked.append(i) or described)
    monkeypatch.setattr(devices, "_describe", devices._describe.__wrapped__)
    patch(tiny("llama"))
    assert devices.why_no_kernels(torch.device("cuda:3"), torch.bfloat16) is None
    assert asked == [3]


def test_patched_before_it_moves(device):
    stock = tiny("qwen2", "cpu", torch.bfloat16)
    ours = patched(stock).to(device)
    used = check(step(batch("left", device)), stock.to(device), ours)
    assert used == step_operators("qwen2", device)


def test_gemmas_norm_may_have_its_helper_replaced(monkeypatch):
    stock = tiny("gemma2")
    ours = patched(stock)
    monkeypatch.setattr(type(stock.model.norm), "_norm", lambda self, x: x.tanh())
    check(step(batch("plain")), stock, ours)


@pytest.mark.parametrize(
    ("isa", "is_ours"), [("sm_80", True), ("sm_89", True), ("sm_100", False), ("sm_121", True)]
)
def test_which_other_gpus_take_our_attention(monkeypatch, isa, is_ours):
    devices = epifuse.transformers._devices
    gpu = dataclasses.replace(epifuse.info().devices["cpu"], isa=isa, path="general")
    monkeypatch.setattr(devices, "_describe", lambda index: gpu)
    assert (devices.why_sdpa(torch.device("cuda:0"), torch.bfloat16, 512) is None) == is_ours


def test_gpus_without_tuned_attention(cuda, monkeypatch):
    monkeypatch.setattr(epifuse.transformers._devices, "_has_level_mma", lambda index: False)
    assert "sdpa is faster" in patch(tiny("llama", cuda)).left_alone["attention"]
    assert patch(tiny("gemma2", cuda)).patched.keys() == PARTS
    stock = tiny("qwen2", "cpu", torch.bfloat16)
    ours = patched(stock).to(cuda)
    expected = step_operators("qwen2", cuda, sdpa=True)
    with epifuse.options(force_general=True):
        assert check(step(batch("packed", cuda)), stock.to(cuda), ours) == expected
