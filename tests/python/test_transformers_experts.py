"""Patched mixtures of experts against stock, and whatever makes them run their own code."""

import copy
import dataclasses
import functools
import pickle
import tempfile
import types
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers.integrations import moe

import epifuse
from epifuse.transformers import _devices, patch, unpatch
from ranks import RANKS
from tiny_models import (
    assert_as_exact,
    attention_is_ours,
    batch,
    experts_are_ours,
    in_f64,
    patched,
    step,
    tiny,
)

EXPERTS = {"experts", "experts_backward"}
_SIZES = {"intermediate_size": 40, "num_key_value_heads": 2}
_SETTINGS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 24, "head_dim": 16},
    "olmoe": {"num_experts": 4},
    "granitemoe": {"num_local_experts": 4, "residual_multiplier": 0.7},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16, "sliding_window": 5, "swiglu_limit": 1.5},
    "deepseek_v3": {
        "n_routed_experts": 4,
        "moe_intermediate_size": 24,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
        "num_key_value_heads": 4,
        **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "v_head_dim"), 16),
        **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim"), 8),
    },
}
# OLMoE norms all its heads as one, and DeepSeek's attention is latent.
WITH_A_BLOCK = ("mixtral", "qwen3_moe", "granitemoe", "gpt_oss")


def mixture(family="qwen3_moe", device="cpu", dtype=None, **settings):
    """In 16 bits each token takes every expert, so that no rounding can choose another."""
    choices = 4 if device == "cuda" or dtype else 2
    settings = {**_SIZES, **_SETTINGS[family], "num_experts_per_tok": choices, **settings}
    return tiny(family, device, dtype, **settings)


@pytest.fixture
def fused(device):
    if not experts_are_ours(device):
        pytest.skip("experts stay PyTorch's on this GPU")
    return device


def experts_of(model):
    return model.model.layers[-1].mlp.experts


def traced(run, *arguments):
    with epifuse.trace() as calls:
        results = run(*arguments)
    return results, {call.operator for call in calls}


def check(run, stock, ours=None, dtype=None):
    """Returns the operators that ours called. Of stock's functions, only the loop takes f64."""
    exact = copy.deepcopy(stock)
    exact.set_experts_implementation("eager")
    results, operators = traced(run, ours or patched(stock))
    assert_as_exact(results, run(stock), in_f64(run, exact), dtype or stock.dtype)
    return operators


@pytest.mark.parametrize("family", _SETTINGS)
def test_a_step(family, fused):
    stock = mixture(family, fused)
    report = patch(ours := copy.deepcopy(stock))
    assert report.patched["experts"] == "fused"
    operators = check(step(batch("right", fused)), stock, ours)
    assert operators >= EXPERTS
    has_block = family in WITH_A_BLOCK and attention_is_ours(fused)
    assert ("attention_block_backward" in operators) == has_block
    assert ("only the attention half in the 2" in report.patched.get("layer", "")) == has_block


@pytest.mark.parametrize("form", ["left", "packed"])
def test_other_batches(form, fused):
    assert check(step(batch(form, fused)), mixture(device=fused)) >= EXPERTS


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bits(dtype, fused):
    assert check(step(batch("plain", fused)), mixture("mixtral", fused, dtype)) >= EXPERTS


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("name", ["eager", "grouped_mm", "batched_mm"])
def test_each_implementation_that_computes_the_same(family, name):
    stock = mixture(family)
    stock.set_experts_implementation(name)
    ours = patched(stock)
    assert check(step(batch("plain")), stock, ours) >= EXPERTS
    assert ours.config._experts_implementation == name


def test_the_auxiliary_loss_stays_the_models():
    stock = mixture(output_router_logits=True, router_aux_loss_coef=0.5)
    ours, inputs = patched(stock), batch("right")
    assert check(step(inputs), stock, ours) >= {*EXPERTS, "attention_block"}
    found, expected = ours(**inputs), stock(**inputs)
    torch.testing.assert_close(found.router_logits, expected.router_logits)
    torch.testing.assert_close(found.aux_loss, expected.aux_loss)


def test_generate(fused):
    def run(model):
        output = model.eval().generate(
            batch("plain", fused)["input_ids"],
            max_new_tokens=3,
            prefix_allowed_tokens_fn=lambda row, so_far: [len(so_far) + 3],
            output_logits=True,
            return_dict_in_generate=True,
        )
        return {"logits": torch.stack(output.logits)}

    assert "experts" in check(run, mixture(device=fused))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_compiles_to_one_graph(family, fused):
    torch.compiler.reset()
    stock = mixture(family, fused, num_hidden_layers=1)
    (ours := patched(stock)).compile(backend="aot_eager", fullgraph=True)
    assert check(step(batch("plain", fused)), stock, ours) >= EXPERTS


def test_a_compiled_layer_compiles_its_router():
    torch.compiler.reset()
    stock, graphs = mixture(num_hidden_layers=1), []
    ours = patched(stock)
    with mock.patch.object(
        torch,
        "compile",
        functools.partial(torch.compile, backend=lambda g, _: graphs.append(g) or g),
    ):
        ours.model.layers[0].compile()
    assert check(step(batch("plain")), stock, ours) >= {*EXPERTS, "attention_block"}
    (graph,) = graphs
    assert "topk" in graph.code


# ---- One module, with a routing of the test's own


def called(module, x=None):
    seeded = torch.Generator().manual_seed(0)
    x = torch.randn(9, 64, generator=seeded) if x is None else x
    return module(x, torch.randint(4, (9, 2), generator=seeded), torch.rand(9, 2, generator=seeded))


def alone(family, name, **attributes):
    """A family's experts, under the configuration of a tiny model that holds them."""
    model = mixture(num_hidden_layers=1)
    config = copy.copy(model.config)
    config.update({"num_local_experts": 4, "n_routed_experts": 4, **attributes})
    file = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    module = model.model.layers[0].mlp.experts = getattr(file, name)(config)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.2)
    return model


@pytest.mark.parametrize(
    ("family", "name", "attributes"),
    [
        ("deepseek_v4", "DeepseekV4Experts", {"swiglu_limit": 1.0}),
        ("glm5_next", "Glm5NextTextExperts", {"swiglu_limit": 1}),
        ("minimax_m3_vl", "MiniMaxM3VLExperts", {"swiglu_limit": 1.0, "swiglu_alpha": 1.4}),
        ("nemotron_h", "NemotronHExperts", {"mlp_hidden_act": "relu2", "moe_latent_size": None}),
    ],
)
def test_other_gates(family, name, attributes):
    stock = alone(family, name, **attributes)
    found, operators = traced(called, experts_of(patched(stock)))
    assert operators == {"experts"}
    torch.testing.assert_close(found, called(experts_of(stock)))


@pytest.mark.parametrize(("name", "dtype"), [("eager", torch.bfloat16), ("grouped_mm", None)])
def test_autocast_casts_the_products_only_if_it_casts_stocks(name, dtype):
    stock = mixture()
    stock.set_experts_implementation(name)
    exact = called(experts_of(stock))
    with torch.autocast("cpu", torch.bfloat16):
        found, operators = traced(called, experts_of(patched(stock)))
        expected = called(experts_of(stock))
    assert operators == {"experts"}
    assert found.dtype is expected.dtype
    for result in found, expected:
        assert (1e-4 < (result - exact).norm() / exact.norm() < 1e-2) == bool(dtype)


def doubled(function):
    return functools.wraps(function)(lambda *given, **named: 2 * function(*given, **named))


def _limit_after_the_activation(self, gate_up):
    gate, up = gate_up.chunk(2, dim=-1)
    return self.act_fn(gate).clamp(max=0.5) * up


def gate_on_the_instance(module, _):
    module._apply_gate = types.MethodType(_limit_after_the_activation, module)


def gate_in_a_subclass(module, _):
    module.__class__ = type("Own", (type(module),), {"_apply_gate": _limit_after_the_activation})


def wrapped_gate(module, monkeypatch):
    monkeypatch.setattr(type(module), "_apply_gate", doubled(moe._default_apply_gate))


def hooked_activation(module, _):
    module.act_fn.register_forward_hook(lambda _, x, y: 2 * y)


def unknown_activation(module, _):
    module.act_fn = nn.Softsign()


def parametrised_weight(module, _):
    nn.utils.parametrize.register_parametrization(module, "down_proj", nn.Tanh())


class _Packed(torch.Tensor):
    """As a quantised weight is a subclass."""


def weight_of_a_subclass(module, _):
    module.down_proj = nn.Parameter(module.down_proj.data.as_subclass(_Packed))


def replaced_helper(_, monkeypatch):
    monkeypatch.setattr(moe, "_grouped_linear", doubled(moe._grouped_linear))


def registered_function(module, monkeypatch):
    name = module.config._experts_implementation
    own = doubled(moe.grouped_mm_experts_forward)
    monkeypatch.setitem(moe.ALL_EXPERTS_FUNCTIONS._local_mapping, name, own)


def forward_of_its_own(module, _):
    module.__class__ = type("Own", (type(module),), {"forward": lambda self, x, *routing: x})


@pytest.mark.parametrize("is_after", [False, True], ids=["before", "after"])
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (gate_on_the_instance, "gate"),
        (gate_in_a_subclass, "gate"),
        (wrapped_gate, "gate"),
        (hooked_activation, "gate"),
        (unknown_activation, "gate"),
        (parametrised_weight, "adapted"),
        (weight_of_a_subclass, "quantised"),
        (replaced_helper, "replaced"),
        (registered_function, "replaced"),
        (forward_of_its_own, "forward of its own"),
    ],
)
def test_a_change_runs_the_models_own_code(change, reason, is_after, monkeypatch):
    model = mixture(num_hidden_layers=1)
    if is_after:
        patch(model)
        assert traced(called, experts_of(model))[1] == {"experts"}
    change(experts_of(model), monkeypatch)
    if not is_after:
        assert reason in patch(model).left_alone["experts"]
    found, operators = traced(called, experts_of(model))
    assert not operators
    unpatch(model)
    assert torch.equal(found, called(experts_of(model)))


def test_a_norm_after_each_expert_is_left_alone():
    model = mixture(num_hidden_layers=1)
    experts_of(model).has_post_expert_norm = True
    assert "do not know" in patch(model).left_alone["experts"]


def test_a_limit_that_changes_later_is_followed():
    stock = mixture("gpt_oss")
    ours = patched(stock)
    for limit in 0.25, 3:
        experts_of(ours).limit = experts_of(stock).limit = limit
        torch.testing.assert_close(called(experts_of(ours)), called(experts_of(stock)))


@pytest.mark.parametrize("name", ["mlp", "mlp.experts", "post_attention_layernorm"])
def test_hooks_around_the_experts_still_run(name):
    stock = mixture()
    ours = patched(stock)
    for model in stock, ours:
        model.model.layers[0].get_submodule(name).register_forward_hook(lambda _, x, y: 0.5 * y)
    assert check(step(batch("plain")), stock, ours) >= {*EXPERTS, "attention_block"}


def test_adapters_on_the_experts():
    peft = pytest.importorskip("peft")
    targets = {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}
    stock = peft.get_peft_model(mixture(), peft.LoraConfig(r=2, init_lora_weights=False, **targets))
    run = step(batch("plain"))
    found, operators = traced(run, patched(stock))
    assert not operators & EXPERTS
    torch.testing.assert_close(found, run(stock))


def test_only_the_patched_model_changes_and_only_in_its_kernels():
    stock = mixture()
    ours = patched(stock)
    assert ours.config.to_dict() == stock.config.to_dict()
    assert ours.state_dict().keys() == stock.state_dict().keys()
    assert not traced(called, experts_of(stock))[1]
    assert traced(called, experts_of(pickle.loads(pickle.dumps(ours))))[1] == {"experts"}
    assert patch(ours, experts=False).left_alone["experts"] == "it was not asked for"
    assert not traced(called, experts_of(ours))[1]
    assert "experts" in patch(ours, verify=True).patched
    unpatch(ours)
    assert pickle.dumps(experts_of(ours)).count(b"epifuse") == 0


def test_a_processor_with_amx_keeps_pytorchs_bf16_products(monkeypatch):
    monkeypatch.setattr(_devices, "_HAS_AMX", True)
    model = mixture(dtype=torch.bfloat16)
    assert "AMX" in patch(model).left_alone["experts"]
    assert not traced(step(batch("plain")), model)[1] & EXPERTS


def test_f32_on_a_gpu_stays_pytorchs(cuda):
    model = mixture(device=cuda, dtype=torch.float32)
    assert "experts" in patch(model).left_alone
    assert not traced(step(batch("plain", cuda)), model)[1] & EXPERTS


# ---- Two processes


def _with_divided_experts(stock):
    kind = transformers.distributed.DistributedConfig
    if "ep_size" in {field.name for field in dataclasses.fields(kind)}:
        config = kind(tp_size=RANKS, ep_size=RANKS, tp_plan={})
    else:
        config = kind(tp_size=RANKS, enable_expert_parallel=True)
    with tempfile.TemporaryDirectory() as folder:
        stock.config.save_pretrained(folder)
        torch.save(stock.state_dict(), f"{folder}/pytorch_model.bin")
        return type(stock).from_pretrained(folder, distributed_config=config).train()


def _with_fsdp(stock):
    mesh = torch.distributed.init_device_mesh("cpu", (RANKS,))
    ours = copy.deepcopy(stock)
    for module in *ours.model.layers, ours:
        fully_shard(module, mesh=mesh)
    return ours


def _across_ranks(family, divide):
    """transformers sends the tokens to their experts to train, and else masks those of others."""
    stock, inputs = mixture(family), batch("right")
    ours = divide(stock)
    assert isinstance(experts_of(ours).down_proj, DTensor)
    assert patch(ours).patched["experts"] == "fused"
    with epifuse.trace() as calls:
        loss = ours(**inputs).loss
        loss.backward()
    assert {call.operator for call in calls} >= EXPERTS
    found = [each.grad for each in ours.parameters()]
    found = [each.full_tensor() if isinstance(each, DTensor) else each for each in found]
    results = {"loss": loss.detach(), "gradients": torch.cat([each.flatten() for each in found])}
    torch.testing.assert_close(results, step(inputs)(stock))
    with torch.no_grad():
        evaluated, operators = traced(lambda: ours.eval()(**inputs).loss)
    assert "experts" in operators
    torch.testing.assert_close(evaluated, results["loss"])


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_expert_parallelism(ranks, family):
    if torch.cuda.is_available():
        pytest.skip("transformers would give each rank a GPU of its own")
    ranks(_across_ranks, family, _with_divided_experts)


def test_fsdp(ranks):
    ranks(_across_ranks, "qwen3_moe", _with_fsdp)
