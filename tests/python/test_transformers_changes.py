"""Whatever is hooked, subclassed, wrapped or replaced, before or after the patch, takes effect."""

import contextlib
import copy
import functools
import types

import pytest
import torch
import transformers
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import masking_utils
from transformers.loss import loss_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama as llama

import epifuse
from epifuse.transformers import patch
from tiny_models import batch, patched, step, step_operators, tiny

pytestmark = pytest.mark.filterwarnings("ignore:nothing could be fused", "ignore:.*backward hook")

each_order = pytest.mark.parametrize("order", ["before", "after"])


def halved(value):
    return (value[0] / 2, *value[1:]) if isinstance(value, tuple) else value / 2


def halving(function):
    @functools.wraps(function)
    def replacement(*arguments, **keywords):
        return halved(function(*arguments, **keywords))

    return replacement


def subclass(module, *, name="forward"):
    def method(self, *arguments, **keywords):
        return halved(getattr(super(derived, self), name)(*arguments, **keywords))

    module.__class__ = derived = type("Derived", (type(module),), {name: method})


def own_loss(logits, **_):
    return logits.square().mean()


def after_a_call(model, form="plain"):
    """By then, its layers have noted what they looked like."""
    model(**batch(form))
    return model


def assert_same(ours, stock, unchanged, form="plain"):
    expected = step(batch(form))(stock)
    before, after = unchanged["gradients"], expected["gradients"]
    assert before.shape != after.shape or not torch.allclose(before, after), "nothing was changed"
    torch.testing.assert_close(step(batch(form))(ours), expected, atol=2e-5, rtol=1e-4)


WAYS = {
    "hook": lambda module: module.register_forward_hook(lambda _, __, y: halved(y)),
    "pre-hook": lambda module: module.register_forward_pre_hook(lambda _, x: halved(x)),
    "backward hook": lambda module: module.register_full_backward_hook(
        lambda _, dx, __: halved(dx)
    ),
    "backward pre-hook": lambda module: module.register_full_backward_pre_hook(
        lambda _, dy: halved(dy)
    ),
    "instance": lambda module: setattr(module, "forward", halving(module.forward)),
    "subclass": subclass,
    "call": functools.partial(subclass, name="__call__"),
}
PLACES = [
    *(("llama", f"model.layers.1.mlp{each}") for each in ("", ".up_proj", ".act_fn", ".down_proj")),
    ("llama", "lm_head"),
    ("phi3", "model.layers.0.mlp.gate_up_proj"),
    ("gpt2", "transformer.h.0.mlp.c_fc"),
    ("opt", "model.decoder.layers.1.activation_fn"),
    ("bert", "cls.predictions"),
]
SETTINGS = {"opt": {"ffn_dim": 32, "word_embed_proj_dim": 64, "dropout": 0.0}}


def compare_on_model(family, change, order, form="plain", implementation="sdpa"):
    stock = tiny(family, **SETTINGS.get(family, {}))
    stock.set_attn_implementation(implementation)
    unchanged = step(batch(form))(stock)
    ours = after_a_call(patched(stock), form) if order == "after" else copy.deepcopy(stock)
    for model in stock, ours:
        torch.manual_seed(0)
        change(model)
    if order == "before":
        patch(ours)
    assert_same(ours, stock, unchanged, form)
    return ours


@each_order
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("family", "name"), PLACES)
def test_a_module(family, name, way, order):
    compare_on_model(family, lambda model: WAYS[way](model.get_submodule(name)), order)


def _loss_as_a_method(model):
    method = {"loss_function": lambda self, logits, **_: own_loss(logits)}
    model.__class__ = type("Derived", (type(model),), method)


def _doubled_loss(model):
    def forward(self, **inputs):
        output = super(derived, self).forward(**inputs)
        output.loss = 2 * output.loss + output.logits.mean()
        return output

    model.__class__ = derived = type("Derived", (type(model),), {"forward": forward})


def _masking_in_place(model):
    def hook(module, arguments, keywords):
        keywords["attention_mask"][..., 9] = False

    model.model.layers[0].register_forward_pre_hook(hook, with_kwargs=True)


def _two_way(model):
    for layer in model.model.layers:
        layer.self_attn.is_causal = False


def _loss_from_the_weights(model):
    def hook(module, inputs, output):
        return output[0] * output[1].square().mean(), output[1]

    model.model.layers[0].self_attn.register_forward_hook(hook)


def _layer_that_uses_the_weights(model):
    def forward(self, hidden_states, **keywords):
        y, weights = self.self_attn(self.input_layernorm(hidden_states), **keywords)
        return self.mlp(self.post_attention_layernorm(y)) * weights.square().mean()

    layer = model.model.layers[0]
    layer.forward = types.MethodType(forward, layer)


@each_order
@pytest.mark.parametrize(
    ("change", "form", "implementation"),
    [
        (_loss_as_a_method, "plain", "sdpa"),
        (lambda model: setattr(model, "loss_function", own_loss), "plain", "sdpa"),
        (lambda model: setattr(model, "loss_type", "ForMaskedLM"), "plain", "sdpa"),
        (_doubled_loss, "plain", "sdpa"),
        (lambda model: setattr(model, "lm_head", nn.Linear(64, 97, bias=False)), "plain", "sdpa"),
        (lambda model: setattr(model.model.layers[0].mlp, "act_fn", nn.Tanh()), "plain", "sdpa"),
        (lambda model: setattr(model.model.layers[0].mlp, "act_fn", nn.Mish()), "plain", "sdpa"),
        (lambda model: subclass(model.model.layers[0].self_attn), "left", "sdpa"),
        (_masking_in_place, "left", "sdpa"),
        (_two_way, "plain", "sdpa"),
        (_two_way, "full", "sdpa"),
        (lambda model: setattr(model.config, "is_causal", False), "right", "eager"),
        (_loss_from_the_weights, "right", "eager"),
        (_layer_that_uses_the_weights, "right", "eager"),
    ],
)
def test_the_model(change, form, implementation, order):
    compare_on_model("llama", change, order, form, implementation)


@each_order
def test_the_function_inside_an_activation(order):
    def change(model):
        model.bert.encoder.layer[0].intermediate.intermediate_act_fn.act = torch.sin

    compare_on_model("bert", change, order)


def test_a_loss_of_ones_own_is_not_reported_as_fused():
    _loss_as_a_method(model := tiny("llama"))
    assert "of its own" in patch(model).left_alone["loss"]


def replacing(owner, name):
    return lambda patcher: patcher.setattr(owner, name, halving(getattr(owner, name)))


def _every_linear(patcher):
    def hook(module, inputs, output):
        return output / 2 if isinstance(module, nn.Linear) else None

    return nn.modules.module.register_module_forward_hook(hook)


class _HalvingLinear(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        return result / 2 if function is functional.linear else result


def _registered_as_sdpa(patcher):
    mapping = transformers.AttentionInterface._global_mapping
    patcher.setitem(mapping, "sdpa", halving(ALL_ATTENTION_FUNCTIONS["sdpa"]))


def _mask_registered_as_sdpa(patcher):
    mapping = transformers.AttentionMaskInterface._global_mapping
    before = mapping["sdpa"]
    patcher.setitem(
        mapping, "sdpa", lambda **keywords: before(**keywords) | torch.eye(19).flip(0).bool()
    )


def _rule(function):
    return lambda patcher: patcher.setattr(masking_utils, "causal_mask_function", function)


EVERYWHERE = {
    "global hook": ("llama", "sdpa", _every_linear),
    "function mode": ("llama", "sdpa", lambda patcher: _HalvingLinear()),
    "MLP's class": ("llama", "sdpa", replacing(llama.LlamaMLP, "forward")),
    "attention's class": ("llama", "sdpa", replacing(llama.LlamaAttention, "forward")),
    "Linear": ("llama", "sdpa", replacing(nn.Linear, "forward")),
    "Linear's call": ("llama", "sdpa", replacing(nn.Linear, "__call__")),
    "another's method": (
        "llama",
        "sdpa",
        lambda patcher: patcher.setattr(
            transformers.activations.SiLUActivation,
            "forward",
            transformers.activations.ReLUSquaredActivation.forward,
        ),
    ),
    "linear": ("llama", "sdpa", replacing(functional, "linear")),
    "Conv1D": ("gpt2", "sdpa", replacing(transformers.pytorch_utils.Conv1D, "forward")),
    "activation's class": (
        "llama",
        "sdpa",
        replacing(transformers.activations.SiLUActivation, "forward"),
    ),
    "silu": ("llama", "sdpa", replacing(functional, "silu")),
    "cross_entropy": ("llama", "sdpa", replacing(functional, "cross_entropy")),
    "fixed_cross_entropy": ("llama", "sdpa", replacing(loss_utils, "fixed_cross_entropy")),
    "LOSS_MAPPING": (
        "gpt2",
        "sdpa",
        lambda patcher: patcher.setitem(
            loss_utils.LOSS_MAPPING, "ForCausalLM", lambda z, *_, **__: own_loss(z)
        ),
    ),
    "PyTorch's SDPA": ("llama", "sdpa", replacing(functional, "scaled_dot_product_attention")),
    "registered attention": ("llama", "sdpa", _registered_as_sdpa),
    "registered mask": ("llama", "sdpa", _mask_registered_as_sdpa),
    "shifted rule": ("llama", "sdpa", _rule(lambda row, head, query, key: key <= query - 1)),
    "other rule": ("llama", "sdpa", _rule(lambda row, head, query, key: key <= query + 2)),
    "eager function": ("llama", "eager", replacing(llama, "eager_attention_forward")),
    "repeat_kv": ("llama", "eager", replacing(llama, "repeat_kv")),
    "softmax": ("llama", "eager", replacing(functional, "softmax")),
}


@each_order
@pytest.mark.parametrize("name", EVERYWHERE)
def test_every_model(name, order):
    """Once the change is undone, the model is fused again."""
    family, implementation, change = EVERYWHERE[name]
    stock = tiny(family)
    stock.set_attn_implementation(implementation)
    unchanged = step(batch("right"))(stock)
    ours = after_a_call(patched(stock), "right") if order == "after" else copy.deepcopy(stock)
    with pytest.MonkeyPatch.context() as patcher, change(patcher) or contextlib.nullcontext():
        if order == "before":
            patch(ours)
        assert_same(ours, stock, unchanged, "right")
    if order == "before":
        patch(ours)
    with epifuse.trace() as calls:
        torch.testing.assert_close(step(batch("right"))(ours), unchanged)
    assert {call.operator for call in calls} == step_operators(family, "cpu")


@each_order
def test_the_models_class(order, monkeypatch):
    stock, forward = tiny("llama"), llama.LlamaForCausalLM.forward
    unchanged = step(batch("plain"))(stock)
    ours = after_a_call(patched(stock)) if order == "after" else copy.deepcopy(stock)

    def replacement(self, **inputs):
        output = forward(self, **inputs)
        output.loss = output.loss + own_loss(output.logits)
        return output

    monkeypatch.setattr(llama.LlamaForCausalLM, "forward", replacement)
    if order == "before":
        assert "loss" in patch(ours).left_alone
    assert_same(ours, stock, unchanged)


@pytest.mark.parametrize("family", ["gemma2", "opt"])
def test_attention_weights_are_those_of_eager(family):
    stock = tiny(family, **SETTINGS.get(family, {}))
    stock.set_attn_implementation("eager")
    ours, inputs = patched(stock), batch("right")
    found, expected = (
        model(**inputs, output_attentions=True).attentions for model in (ours, stock)
    )
    assert len(expected) == 2
    torch.testing.assert_close(found, expected)
    with epifuse.trace() as calls:  # the hooks that collected them stay
        ours(**inputs, output_hidden_states=True)
    assert sum(call.operator.startswith("attention") for call in calls) == 2


def test_a_layer_that_is_asked_for_its_weights_by_name_keeps_them_in_the_graph():
    stock, found = tiny("falcon"), []
    stock.set_attn_implementation("eager")
    for model in patched(stock), stock:
        output = model(**batch("right"), output_attentions=True)
        found.append(torch.autograd.grad(output.loss, output.attentions))
    torch.testing.assert_close(*found)


def test_a_hook_on_a_layer_sees_the_stock_mask():
    stock, masks = tiny("mistral"), []
    for model in patched(stock), stock:
        hook = lambda _, __, keywords: masks.append(keywords["attention_mask"].clone())  # noqa: E731
        model.model.layers[0].register_forward_pre_hook(hook, with_kwargs=True)
        model(**batch("both"))
    assert torch.equal(*masks)


def test_transforms_and_export_get_the_stock_model():
    stock, tokens = tiny("mistral").eval(), batch("plain")["input_ids"]

    def gradient(model):
        inputs = {"input_ids": tokens, "labels": tokens}
        loss = lambda values: torch.func.functional_call(model, values, (), inputs).loss  # noqa: E731
        return torch.func.grad(loss)(dict(model.named_parameters()))

    torch.testing.assert_close(gradient(patched(stock)), gradient(stock))
    exported = torch.export.export(patched(stock), (tokens,), {"use_cache": False}).module()
    torch.testing.assert_close(exported(tokens, use_cache=False).logits, stock(tokens).logits)


def test_forward_mode_gets_the_stock_model():
    stock, x, tangent, found = tiny("gemma2"), torch.randn(2, 5, 64), torch.randn(2, 5, 64), []
    for model in patched(stock), stock:
        with forward_ad.dual_level():
            logits = model(inputs_embeds=forward_ad.make_dual(x, tangent)).logits
            found.append(forward_ad.unpack_dual(logits).tangent)
    torch.testing.assert_close(*found)


class _Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.f = (
            nn.Linear(64, 8),
            nn.Linear(64, 8),
            nn.Linear(8, 64),
            nn.SiLU(),
        )


class _Renamed(_Block):
    def forward(self, tokens):
        value = self.b(tokens)
        gate = self.f(self.a(tokens))
        return self.c(value * gate)


class _ReusesItsGate(_Block):
    def forward(self, x):
        gate = self.a(x)
        return self.c(self.f(gate) * self.b(x)) + gate.mean()


class _ReusesItsActivation(_Block):
    def forward(self, x):
        return self.f(self.c(self.f(self.a(x)) * self.b(x)))


class _ChangesItsInput(_Block):
    def forward(self, x):
        x = x.detach().clone()
        gate = self.a(x.detach())
        x = x * 2
        return self.c(self.f(gate) * self.b(x))


class _Branches(_Block):
    def forward(self, x):
        inner = self.a(x)
        if self.training:
            inner = inner * 2
        return self.c(self.f(inner) + self.b(x))


@pytest.mark.parametrize(
    ("kind", "fused"),
    [
        (_Renamed, {"gated_mlp"}),
        (_ReusesItsGate, set()),
        (_ReusesItsActivation, set()),
        (_ChangesItsInput, {"linear"}),
        (_Branches, set()),
    ],
)
def test_an_mlp_is_known_by_its_structure(kind, fused):
    stock = tiny("llama", num_hidden_layers=1)
    stock.model.layers[0].mlp = kind()
    inputs = batch("plain")
    with epifuse.trace() as calls:
        loss = patched(stock)(**inputs).loss
    assert {call.operator for call in calls} & {"gated_mlp", "linear", "mlp_block"} == fused
    torch.testing.assert_close(loss, stock(**inputs).loss)
