"""Rows that nobody chose: layers of published models, drawn at random with their batch sizes."""

import random
from dataclasses import dataclass

from .marks import EAGER, LIBRARIES, Row, cpu, gpu
from .operators.attention import SDPA_BACKENDS


@dataclass(frozen=True)
class Model:
    hidden: int
    intermediate: int
    heads: int
    key_heads: int
    head_size: int
    vocabulary: int
    gated: bool = True
    causal: bool = True


# From each model's configuration.
MODELS = {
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


def _draw_row(device: str, kind: int, generator: random.Random) -> Row:
    on_gpu = device == "cuda"
    models = [model for model in MODELS.values() if on_gpu or model.hidden <= 1280]
    model = generator.choice(models)
    make, products = (gpu, EAGER) if on_gpu else (cpu, LIBRARIES)
    fused = ("eager", "compile")

    # Lengths are powers of two half of the time, as in pretraining, and otherwise anything.
    longest, most = (12, 2**14) if on_gpu else (9, 2**9)
    exponent = generator.uniform(7, longest)
    length = round(2 ** generator.choice([round(exponent), exponent]))
    batch = round(2 ** generator.uniform(0, max(most // length, 1).bit_length() - 1))
    tokens = batch * length
    sequences = round(2 ** generator.uniform(0, 8 if on_gpu else 5))  # that decode together

    width = model.heads * model.head_size
    packed = width + 2 * model.key_heads * model.head_size
    layer = generator.choice(
        [
            (packed, model.hidden),
            (model.hidden, width),
            (model.intermediate, model.hidden),
            (model.hidden, model.intermediate),
        ]
    )
    mlp = (tokens, model.intermediate, model.hidden)
    head = (model.vocabulary, model.hidden)
    backends = SDPA_BACKENDS if on_gpu else ("eager",)
    attention = (batch, model.heads, length, model.head_size)
    options = {"key_heads": model.key_heads} | ({"causal": True} if model.causal else {})
    step = (sequences, model.heads, 1, model.head_size)
    rows = [
        make("linear", (tokens, *layer), products),
        make("linear", (sequences, *layer), products),
        make("linear_backward", (tokens, *layer), products),
        make("gated_mlp_step", mlp, fused)
        if model.gated
        else make("linear", mlp, fused, activation="gelu"),
        make("linear_cross_entropy_step", (tokens, *head), fused),
        make("linear_softmax", (sequences, *head), fused),
        make("softmax", (tokens // 4, model.vocabulary), fused),
        make("attention", attention, backends, **options),
        make("attention", attention, backends, **options, step=True),
        make("attention", step, backends, key_heads=model.key_heads, keys=length),
    ]
    return rows[kind % len(rows)]


def draw_rows(seed: int) -> list[Row]:
    """About as many as have marks, with each kind of layer in turn."""
    generator = random.Random(seed)
    counts = {"cuda": 70, "cpu": 30}
    return [_draw_row(device, i, generator) for device, n in counts.items() for i in range(n)]
