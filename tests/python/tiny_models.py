"""Tiny random transformers models, batches for them, and the comparison with f64 beside stock."""

import contextlib
import copy
import os
from unittest import mock

import torch
import transformers
from torch.overrides import TorchFunctionMode

import epifuse
from epifuse.transformers import patch

VOCABULARY, WINDOW = 97, 5
FAMILIES = ("llama", "qwen2", "qwen3", "mistral", "gemma2", "gpt2")
# Tests in bf16 expect our products, which a processor with AMX would leave to PyTorch.
epifuse.transformers._devices._HAS_AMX = False
epifuse.transformers._norm._LARGE_INPUT = 0  # and our LayerNorm, which is for larger batches

LOSS = {"linear_cross_entropy", "linear_cross_entropy_backward"}
MLP = {"gated_mlp", "gated_mlp_backward"}
_SHARED = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "initializer_range": 0.15,  # large enough for the softmaxes to be far from uniform
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_GATED = {"intermediate_size": 88, "num_key_value_heads": 2}
_ONE_WINDOW = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
_SETTINGS = {
    "llama": {**_GATED, "mlp_bias": True},
    "qwen2": {**_GATED, **_ONE_WINDOW},
    "qwen3": {**_GATED, "head_dim": 24, "tie_word_embeddings": True},
    "mistral": {**_GATED, "sliding_window": WINDOW},
    "gemma2": {
        **_GATED,
        "head_dim": 16,
        "sliding_window": WINDOW,
        "query_pre_attn_scalar": 9,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "gemma3_text": {**_GATED, "head_dim": 16, "sliding_window": WINDOW},
    "phi3": {**_GATED, "partial_rotary_factor": 0.5},
    "granite": {**_GATED, "residual_multiplier": 0.7, "attention_multiplier": 0.3},
    "bert": {
        "intermediate_size": 32,
        "is_decoder": True,
        **dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], 0.0),
    },
    "gpt2": {
        "scale_attn_by_inverse_layer_idx": True,
        **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
    },
}


def tiny(family, device="cpu", dtype=None, kind=transformers.AutoModelForCausalLM, **settings):
    """By default in a dtype in which the device runs all of our kernels."""
    config = transformers.AutoConfig.for_model(
        family, **{**_SHARED, **_SETTINGS.get(family, {}), **settings}
    )
    torch.manual_seed(0)
    attention = "eager" if family in ("gemma2", "gpt_oss") else "sdpa"
    model = kind.from_config(config, attn_implementation=attention)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # biases and norms start as 0 or 1
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.to(device, dtype or (torch.bfloat16 if device == "cuda" else None)).train()


def patched(model, **parts):
    model = copy.deepcopy(model)
    patch(model, **parts)
    return model


def batch(form, device="cpu", length=19):
    """Three rows. No label is predicted from padding, whose outputs are arbitrary in stock."""
    tokens = torch.randint(2, VOCABULARY, (3, length), generator=torch.Generator().manual_seed(1))
    inputs = {"input_ids": tokens, "labels": tokens.clone()}
    if form == "packed":
        rows = [(length - 9, 1, 8), (length,), (2, length - 2)]
        positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in rows])
        inputs["position_ids"] = positions
        inputs["labels"][positions == 0] = -100
    elif form != "plain":
        real = inputs["attention_mask"] = torch.ones_like(tokens)
        if form in ("right", "both"):
            real[0, -3:] = real[1, -8:] = 0
        if form in ("left", "both"):
            real[0, :7] = real[2, :1] = 0
        if form == "holes":
            real[0, 4:6] = real[1, -3:] = 0
        inputs["labels"][(real == 0) | (real.roll(1, 1) == 0)] = -100
    return {**{name: tensor.to(device) for name, tensor in inputs.items()}, "use_cache": False}


class _NothingInF32(TorchFunctionMode):
    """transformers computes norms, softmaxes and the loss in f32, whatever the model's dtype."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        def widened(value):
            return torch.float64 if value is torch.float32 else value

        function = torch.Tensor.double if function is torch.Tensor.float else function
        keywords = {name: widened(value) for name, value in (keywords or {}).items()}
        return function(*map(widened, arguments), **keywords)


def in_f64(run, model):
    with _NothingInF32():
        return run(copy.deepcopy(model).double())


def gradients(model):
    found = [each.grad.flatten() for each in model.parameters() if each.requires_grad]
    model.zero_grad()
    return torch.cat(found)


def step(inputs):
    def run(model):
        loss = model(**inputs).loss
        loss.backward()
        return {"loss": loss.detach(), "gradients": gradients(model)}

    return run


def forced(form, cache, device, prompt=slice(9), new_tokens=6, **settings):
    """Leads `generate` along the batch's own tokens, so that a near tie cannot part two models."""
    inputs = batch(form, device)
    tokens, real = inputs["input_ids"][:, prompt.start :], inputs.get("attention_mask")

    def run(model):
        output = model.eval().generate(
            input_ids=inputs["input_ids"][:, prompt],
            attention_mask=None if real is None else real[:, prompt],
            max_new_tokens=new_tokens,
            prefix_allowed_tokens_fn=lambda row, so_far: [int(tokens[row, len(so_far)])],
            cache_implementation=cache,
            output_logits=True,
            return_dict_in_generate=True,
            **{"disable_compile": True, **settings},
        )
        return {"logits": torch.stack(output.logits)}

    return run


def assert_as_exact(ours, stock, exact, dtype):
    """Both errors are sums of chance roundings, so ours gets some slack."""
    assert ours.keys() == exact.keys()
    for name, value in exact.items():
        assert ours[name].shape == value.shape, name
        error, stocks = ((each[name] - value).norm() / value.norm() for each in (ours, stock))
        rounding = torch.finfo(dtype).eps
        assert stocks < 100 * rounding, f"{name}: stock is no yardstick"
        assert error <= 1.5 * stocks + rounding, f"{name}: {error:.2e}, stock {stocks:.2e}"


def check(run, stock, ours=None, dtype=None):
    """Compares run(ours) and run(stock) with f64, and returns the operators that ours called."""
    ours = patched(stock) if ours is None else ours
    exact = in_f64(run, stock)
    with epifuse.trace() as calls:
        results = run(ours)
    assert_as_exact(results, run(stock), exact, dtype or stock.dtype)
    return {call.operator for call in calls}


def computes_logits(run):
    with torch.profiler.profile(record_shapes=True) as profile:
        run()
    products = [event for event in profile.events() if event.name in ("aten::mm", "aten::addmm")]
    return any([64, VOCABULARY] in event.input_shapes for event in products)


@contextlib.contextmanager
def fresh_accelerate():
    """Accelerate keeps the first precision that it is given for the whole process."""
    from accelerate.state import AcceleratorState

    with mock.patch.dict(os.environ):
        os.environ.pop("ACCELERATE_MIXED_PRECISION", None)
        AcceleratorState._reset_state(reset_partial_state=True)
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)


def attention_is_ours(device):
    return device == "cpu" or torch.cuda.get_device_capability()[0] in (8, 9, 12)


def experts_are_ours(device):
    weight = torch.empty(1, 1, 1, device=device)
    return epifuse.transformers._devices.why_no_experts(weight, torch.float16) is None


def forward_operators(family, device, layer=True, compiled=False, sdpa=False):
    """`sdpa` is for a call in which attention stays PyTorch's, as it does on a B200."""
    attention = family == "gemma2" or (attention_is_ours(device) and not sdpa)
    singles = set() if compiled else {"norm"} if family == "gpt2" else {"norm", "rope"}
    if layer and attention:  # the last norm is in no layer
        return {"attention_block", "mlp_block"} | singles - {"rope"}
    names = {"linear" if family == "gpt2" else "gated_mlp"} | singles
    return names | ({"attention"} if attention else set())


def step_operators(family, device, **how):
    names = forward_operators(family, device, **how) | {"linear_cross_entropy"}
    return names | {f"{name}_backward" for name in names}
