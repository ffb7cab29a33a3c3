"""The most used architectures, tiny, in the ways that they are trained and run."""

import copy
import functools

import peft
import pytest
import torch
import transformers

from epifuse.transformers import patch
from sweep import VOCABULARY, parts_that_ran, shrunk_config, trace_of_parts
from tiny_models import attention_is_ours, experts_are_ours

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")

DECODERS = (
    *(
        "llama",
        "qwen2",
        "qwen3",
        "mistral",
        "gemma",
        "gemma2",
        "gemma3_text",
        "gpt2",
        "phi",
        "phi3",
    ),
    *("gpt_neox", "opt", "granite", "cohere", "olmo2", "mixtral", "qwen3_moe", "gpt_oss"),
    "deepseek_v3",
)
WITH_IMAGES = ("llava", "qwen2_5_vl", "qwen3_vl", "gemma3")
OTHERS = {
    "bert": transformers.AutoModelForMaskedLM,
    "modernbert": transformers.AutoModelForMaskedLM,
    "t5": transformers.AutoModelForSeq2SeqLM,
    "whisper": transformers.AutoModelForSpeechSeq2Seq,
    "vit": transformers.AutoModelForImageClassification,
}
ALL = (*DECODERS, *WITH_IMAGES, *OTHERS)
ONLY_EXPERTS = ("mixtral", "qwen3_moe", "gpt_oss")
WHOLE = (*DECODERS[:8], "phi3", "granite", *ONLY_EXPERTS, *WITH_IMAGES, "bert", "vit")
IMAGE, LENGTH = 2, 19  # the token that stands for a piece of an image

_PICTURE = {"image_size": 8, "patch_size": 4}
_QWEN_PICTURE = {"patch_size": 4, "num_heads": 4, "out_hidden_size": 64}
_QWEN_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_CHANGES = {
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": {"final_logit_softcapping": 3.0},
    "granite": {"logits_scaling": 3.0},
    # Each token goes to every expert, so that no rounding can choose another.
    **{name: {"num_experts_per_tok": 4} for name in (*ONLY_EXPERTS, "deepseek_v3")},
    "bert": {"is_decoder": False},
    "modernbert": {"local_attention": 6},
    "t5": {"is_decoder": False, "decoder_start_token_id": 0, "num_decoder_layers": 2},
    "whisper": {
        "max_source_positions": 12,
        "num_mel_bins": 8,
        "begin_suppress_tokens": None,
        "max_target_positions": 32,
    },
    "vit": {**_PICTURE, "pooler_output_size": 64},
    "llava": {"image_token_index": IMAGE, "vision_config": _PICTURE},
    "gemma3": {"image_token_index": IMAGE, "mm_tokens_per_image": 4, "vision_config": _PICTURE},
    "qwen2_5_vl": {
        "image_token_id": IMAGE,
        "text_config": {"rope_parameters": _QWEN_ROPE},
        "vision_config": {**_QWEN_PICTURE, "window_size": 8, "fullatt_block_indexes": [1]},
    },
    "qwen3_vl": {
        "image_token_id": IMAGE,
        "text_config": {"rope_parameters": _QWEN_ROPE},
        "vision_config": {
            **_QWEN_PICTURE,
            "deepstack_visual_indexes": [0],
            "num_position_embeddings": 16,
        },
    },
}


@functools.cache
def _built(name):
    kind = OTHERS.get(name, transformers.AutoModelForCausalLM)
    kind = transformers.AutoModelForImageTextToText if name in WITH_IMAGES else kind
    torch.manual_seed(0)
    settings = {"attn_implementation": "eager"} if name == "gemma2" else {}
    config = shrunk_config(name, changes=_CHANGES.get(name, {}))
    model = kind.from_config(
        config, experts_implementation="eager", dtype=torch.float32, **settings
    )
    for parameter in model.parameters():
        if parameter.dim() == 1 or not parameter.any():
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.train()


def build(name, device):
    return copy.deepcopy(_built(name)).to(device)


def inputs_of(name, device, form="padded"):
    seeded = torch.Generator().manual_seed(1)
    tokens = torch.randint(3, VOCABULARY, (2, LENGTH), generator=seeded)
    real = torch.ones_like(tokens)
    real[0, -4:] = 0
    inputs = {"input_ids": tokens, "attention_mask": real, "labels": tokens.where(real > 0, -100)}
    if form == "packed":
        positions = torch.cat([torch.arange(n) for n in (7, 12, 10, 1, 8)]).view(2, LENGTH)
        inputs = {"input_ids": tokens, "position_ids": positions}
        inputs["labels"] = tokens.where(positions > 0, -100)
    elif name in WITH_IMAGES:
        tokens[:, 2:6] = IMAGE
        inputs["pixel_values"] = torch.randn(2, 3, 8, 8, generator=seeded)
        if name == "gemma3":
            inputs["token_type_ids"] = (tokens == IMAGE).long()
        elif name != "llava":
            inputs["pixel_values"] = torch.randn(32, 96, generator=seeded)
            inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]] * 2)
            inputs["mm_token_type_ids"] = (tokens == IMAGE).long()
    elif name == "whisper":
        inputs = {
            "input_features": torch.randn(2, 8, 24, generator=seeded),
            "labels": inputs["labels"],
        }
    elif name == "vit":
        inputs = {
            "pixel_values": torch.randn(2, 3, 8, 8, generator=seeded),
            "labels": torch.arange(2),
        }
    inputs = {key: each.to(device) for key, each in inputs.items()}
    return inputs if name in OTHERS else {**inputs, "use_cache": False}


def cast(inputs, model):
    is_float = lambda each: torch.is_tensor(each) and each.is_floating_point()  # noqa: E731
    return {key: each.to(model.dtype) if is_float(each) else each for key, each in inputs.items()}


def step(inputs):
    def run(model):
        output = model(**cast(inputs, model))
        output.loss.backward()
        found = [each.grad.flatten() for each in model.parameters() if each.grad is not None]
        return {"loss": output.loss, "logits": output.logits, "gradients": torch.cat(found)}

    return run


def compare(run, stock, dtype=None, prepare=lambda model: None):
    """Against stock in f32, beside stock in the dtype, which is bf16 by default on a GPU."""
    dtype = dtype or (torch.bfloat16 if stock.device.type == "cuda" else torch.float32)
    ours, rounded = (copy.deepcopy(stock).to(dtype) for _ in range(2))
    patch(ours)
    prepare(ours)
    with trace_of_parts() as calls:
        found = run(ours)
    exact = run(copy.deepcopy(rounded).float())
    theirs = exact if dtype is torch.float32 else run(rounded)
    for name, value in exact.items():
        error, stocks = ((each[name] - value).norm() / value.norm() for each in (found, theirs))
        slack = 2e-5 if dtype is torch.float32 else torch.finfo(dtype).eps
        assert error <= 2 * stocks + slack, f"{name}: {error:.1e}, stock {stocks:.1e}"
    return parts_that_ran(calls) - {"norm", "rope"}


def parts_of(name, device):
    parts = {"attention", "mlp", "loss"} - ({"mlp"} if name in ONLY_EXPERTS else set())
    is_eager = name in ("gemma2", "gpt_oss")
    parts -= set() if is_eager or attention_is_ours(device) else {"attention"}
    parts |= {"layer"} if name in WHOLE and "attention" in parts else set()
    if name in (*ONLY_EXPERTS, "deepseek_v3") and experts_are_ours(device):
        parts |= {"experts"}
    return parts - ({"loss"} if name == "vit" else set())


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=["default", "bf16"])
@pytest.mark.parametrize("name", ALL)
def test_step(name, dtype, device):
    if dtype and device == "cuda":
        dtype = torch.float16
    assert compare(step(inputs_of(name, device)), build(name, device), dtype) == parts_of(
        name, device
    )


@pytest.mark.parametrize("name", [*DECODERS, "llava", "gemma3", "modernbert"])
def test_packing(name, device):
    run = step(inputs_of(name, device, "packed"))
    assert compare(run, build(name, device)) == parts_of(name, device)


@pytest.mark.parametrize("name", ["llava", "whisper"])
def test_the_texts_starts_do_not_divide_images_or_sound(name):
    starts = torch.tensor([0, LENGTH, 2 * LENGTH], dtype=torch.int32)
    inputs = {**inputs_of(name, "cpu"), "cu_seq_lens_q": starts, "cu_seq_lens_k": starts}
    assert compare(step(inputs), build(name, "cpu")) == parts_of(name, "cpu")


@pytest.mark.parametrize("name", ALL)
def test_adapters(name, device):
    stock = build(name, device)
    head, kinds = (
        stock.get_output_embeddings(),
        (torch.nn.Linear, transformers.pytorch_utils.Conv1D),
    )
    targets = [
        key for key, each in stock.named_modules() if isinstance(each, kinds) and each is not head
    ]
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, lora_alpha=2)
    parts = compare(step(inputs_of(name, device)), peft.inject_adapter_in_model(config, stock))
    # Some versions of PEFT take the name of a shared expert's layer for the experts' weights too.
    wraps_experts = any(type(each).__name__ == "ParamWrapper" for each in stock.modules())
    assert parts >= parts_of(name, device) - {"mlp"} - ({"experts"} if wraps_experts else set())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ALL)
def test_checkpointing(name, reentrant, device):
    def run(model):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return step(inputs_of(name, device))(model)

    assert compare(run, build(name, device)) == parts_of(name, device)


@pytest.mark.parametrize("name", [*DECODERS, *WITH_IMAGES, "t5", "whisper"])
def test_generate(name, device):
    inputs = {
        key: each
        for key, each in inputs_of(name, device).items()
        if key not in ("labels", "use_cache")
    }
    if name in DECODERS:
        inputs["attention_mask"] = inputs["attention_mask"].flip(1)

    def run(model):
        model.config.output_router_logits = False
        output = transformers.GenerationMixin.generate(
            model.eval(),
            **cast(inputs, model),
            max_new_tokens=4,
            prefix_allowed_tokens_fn=lambda row, so_far: [len(so_far) + 3],
            output_logits=True,
            return_dict_in_generate=True,
        )
        return {"logits": torch.stack(output.logits)}

    assert compare(run, build(name, device)) == parts_of(name, device) - {"loss"}


@pytest.mark.parametrize("name", ALL)
def test_compile(name, device):
    """To one graph, unless the model's own code breaks it."""
    torch.compiler.reset()
    stock, run = build(name, device), step(inputs_of(name, device))
    has_breaks = name in (*ONLY_EXPERTS, *WITH_IMAGES, "deepseek_v3", "opt", "t5", "whisper")
    unfused = {"loss"} if name in ("bert", "t5", "whisper") else set()
    prepare = lambda model: model.compile(backend="eager", fullgraph=not has_breaks)  # noqa: E731
    assert compare(run, stock, prepare=prepare) == parts_of(name, device) - unfused
