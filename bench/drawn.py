"""Rows that nobody chose: layers of published models, drawn at random with their batch sizes, their
dtypes and the way in which they are called."""

import random
from dataclasses import dataclass, replace
from typing import Any

from .marks import EAGER, LIBRARIES, Mark, Row
from .operators.attention import SDPA_BACKENDS


@dataclass(frozen=True)
class Model:
    hidden: int
    intermediate: int
    heads: int
    key_heads: int
    head_dim: int
    vocabulary: int
    gated: bool = True  # the others also have LayerNorm
    causal: bool = True


# From each model's configuration.
MODELS = {
    "MiniLM-L6": Model(384, 1536, 12, 12, 32, 30522, gated=False, causal=False),
    "BERT-base": Model(768, 3072, 12, 12, 64, 30522, gated=False, causal=False),
    "BERT-large": Model(1024, 4096, 16, 16, 64, 30522, gated=False, causal=False),
    "ViT-H": Model(1280, 5120, 16, 16, 80, 1000, gated=False, causal=False),
    "GPT-2": Model(768, 3072, 12, 12, 64, 50257, gated=False),
    "GPT-2 XL": Model(1600, 6400, 25, 25, 64, 50257, gated=False),
    "SmolLM2-135M": Model(576, 1536, 9, 3, 64, 49152),
    "Qwen2.5-0.5B": Model(896, 4864, 14, 2, 64, 151936),
    "Qwen3-0.6B": Model(1024, 3072, 16, 8, 128, 151936),
    "Llama-3.2-1B": Model(2048, 8192, 32, 8, 64, 128256),
    "Gemma-2-2B": Model(2304, 9216, 8, 4, 256, 256000),
    "Phi-3-mini": Model(3072, 8192, 32, 32, 96, 32064),
    "Qwen2.5-7B": Model(3584, 18944, 28, 4, 128, 152064),
    "Llama-2-7B": Model(4096, 11008, 32, 32, 128, 32000),
    "Llama-3-8B": Model(4096, 14336, 32, 8, 128, 128256),
}

# The width, an expert's width, the experts, and the choices of a token.
MIXTURES = {
    "Granite-3.1-1B-A400M": (1024, 512, 32, 8),
    "OLMoE-1B-7B": (2048, 1024, 64, 8),
    "Qwen3-30B-A3B": (2048, 768, 128, 8),
    "DeepSeek-V2-Lite": (2048, 1408, 64, 6),
}

CLASSES = (2, 3, 5, 9, 21, 100, 1000)  # of the usual sets for classifying texts, tokens and images
FUSED = ("eager", "compile")

# Their operators have a form for arrays with the same arguments.
FOR_ARRAYS = {"linear", "linear_softmax", "rms_norm", "layer_norm", "rope", "attention", "gated"}
# Autocast would change the forward pass of the others, which is not timed, or leave them in f32.
FOR_AUTOCAST = {"linear", "gated_mlp_step", "mlp_block_step", "linear_cross_entropy_step"}


@dataclass(frozen=True)
class Device:
    name: str
    rows: int  # in a draw
    mark: float
    dtypes: tuple[str, ...]  # each is as likely as the others
    widest: int  # of the models that it runs
    longest: int  # this and the next two are powers of two, by their exponents
    most_tokens: int
    most_sequences: int  # that decode together


DEVICES = [
    Device("cuda", 88, 0.95, ("bf16", "bf16", "bf16", "f16", "f32"), 4096, 12, 14, 8),
    Device("cpu", 66, 0.9, ("f32", "f32", "f32", "bf16", "f16"), 1280, 9, 9, 5),
]


def _draw_model(device: Device, generator: random.Random) -> Model:
    """One in eight is pruned, which leaves odd sizes."""
    model = generator.choice([each for each in MODELS.values() if each.hidden <= device.widest])
    if generator.random() >= 1 / 8:
        return model
    hidden, intermediate = (
        generator.randint(n // 2, n) for n in (model.hidden, model.intermediate)
    )
    return replace(model, hidden=hidden, intermediate=intermediate)


def _draw_batch(device: Device, dtype: str, generator: random.Random) -> tuple[int, int]:
    """One in four is tiny. Half of the lengths are powers of two, as in pretraining."""
    is_tiny = generator.random() < 1 / 4
    exponent = generator.uniform(2, 7) if is_tiny else generator.uniform(7, device.longest)
    length = round(2 ** generator.choice([round(exponent), exponent]))
    # A GPU takes over ten times as long in f32.
    most = (
        2**7 if is_tiny else 2**device.most_tokens >> 2 * (dtype == "f32" and device.name != "cpu")
    )
    return round(2 ** generator.uniform(0, max(most // length, 1).bit_length() - 1)), length


def _draw_layers(device: Device, dtype: str, generator: random.Random) -> list[Row]:
    """One row of each kind, all of one model and one batch."""

    def row(operator: str, shape: tuple[int, ...], peers: tuple[str, ...], **options: Any) -> Row:
        chosen = {name: value for name, value in options.items() if value}
        return Row(device.name, operator, shape, dtype, peers, (Mark(device.mark),), chosen)

    def either(*choices: Any) -> Any:
        return generator.choice(choices)

    on_gpu, model = device.name == "cuda", _draw_model(device, generator)
    batch, length = _draw_batch(device, dtype, generator)
    tokens, sequences = batch * length, round(2 ** generator.uniform(0, device.most_sequences))
    hidden, heads, key_heads, head_dim = model.hidden, model.heads, model.key_heads, model.head_dim
    products, backends = (EAGER, (*SDPA_BACKENDS, "eager")) if on_gpu else (LIBRARIES, ("eager",))
    layer = either(
        ((heads + 2 * key_heads) * head_dim, hidden),
        (hidden, heads * head_dim),
        (model.intermediate, hidden),
        (hidden, model.intermediate),
    )
    mlp, classes = (tokens, model.intermediate, hidden), either(*CLASSES)
    queries = (batch, heads, length, head_dim)
    norm, direction = "rms_norm" if model.gated else "layer_norm", either("", "_backward")
    mixture = either(*[each for each in MIXTURES.values() if each[0] <= device.widest])
    block = (batch, length, hidden, heads, key_heads, head_dim)
    return [
        row("linear", (tokens, *layer), products),
        row("linear", (sequences, *layer), products),
        row("linear_backward", (tokens, *layer), products),
        row("gated_mlp_step", mlp, FUSED)
        if model.gated
        else row("linear", mlp, FUSED, activation="gelu"),
        row("linear_cross_entropy_step", (tokens, model.vocabulary, hidden), FUSED),
        row(f"linear_cross_entropy{either('', '_step')}", (tokens, classes, hidden), FUSED),
        row("linear_softmax", (sequences, either(model.vocabulary, classes), hidden), FUSED),
        row(f"softmax{direction}", (max(tokens // 4, 1), model.vocabulary), FUSED),
        row(f"cross_entropy{direction}", (max(tokens // 4, 1), model.vocabulary), FUSED),
        row(f"cross_entropy{direction}", (batch, classes, *either((length,), (64, 64))), FUSED),
        row("attention", queries, backends, key_heads=key_heads, causal=model.causal),
        row("attention", queries, backends, key_heads=key_heads, causal=model.causal, step=True),
        row(
            "attention", (sequences, heads, 1, head_dim), backends, key_heads=key_heads, keys=length
        ),
        row(norm, (tokens, hidden), FUSED, residual=either(False, True)),
        row(f"{norm}_backward", (tokens, hidden), FUSED, residual=either(False, True)),
        row(f"rope{direction}", queries, FUSED, norm=either(False, True)),
        row("gated", mlp[:2], FUSED, shared=either(None, "rows")),
        row("mlp_block_step", mlp, FUSED),
        row("mlp_block_step", mlp, FUSED, lora=either(4, 8, 16, 64)),
        row("attention_block_step", block, FUSED, lora=either(0, 16)),
        row("experts", (either(sequences, tokens), *mixture), FUSED),
        row("experts_step", (tokens, *mixture), FUSED),
    ]


def _draw_row(device: Device, index: int, generator: random.Random) -> Row:
    """Of the rows that can, a third are called through the arrays or under autocast."""
    rows = _draw_layers(device, generator.choice(device.dtypes), generator)
    row = rows[index % len(rows)]
    ways = ["arrays"] if row.operator in FOR_ARRAYS and not row.options.get("step") else []
    ways += ["autocast"] if row.operator in FOR_AUTOCAST else []
    if not ways or generator.random() >= 1 / 3:
        return row
    way = generator.choice(ways)
    if way == "autocast":
        row = replace(row, dtype="f32", peers=FUSED)
    elif row.dtype == "bf16":  # which NumPy lacks
        row = replace(row, dtype="f16")
    return replace(row, options={**row.options, way: True})


def draw_rows(seed: int) -> list[Row]:
    """Each kind of layer in turn, several times over."""
    generator = random.Random(seed)
    return [_draw_row(device, i, generator) for device in DEVICES for i in range(device.rows)]
