"""The models, their batches, and the marks to reach on them."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Workload:
    title: str
    device: str
    model: str  # a class of transformers, with random weights; or a hub name or a folder
    config: dict[str, Any] | None = field(repr=False)  # None for a pretrained model
    batch: int
    tokens: int
    contenders: tuple[
        str, ...
    ]  # the first one's gradients or logits are the standard for the others
    mark: float | None = None  # the least speed over the best peer
    memory_of: str | None = None  # the peer whose peak ours may not pass
    dtype: str = "bf16"
    lora_rank: int = 0  # on all linear layers but the head, in f32, without autocast
    dropout: bool = False  # whether the configuration's own stays on
    labelled: float = 1.0  # the share of tokens that have a label
    in_trainer: bool = False  # a step is then one of TRL's SFTTrainer, with its optimiser
    new_tokens: int = 0  # a step then generates so many, after a prompt of `tokens`
    cache: str | None = None  # the `cache_implementation` of that
    first_seconds: float | None = None  # the longest that our first such step may take


def _decoder(
    layers: int, hidden: int, intermediate: int, heads: tuple[int, int, int], words: int, tied: bool
) -> dict[str, Any]:
    """`heads` is the count of query heads, that of key heads, and the head dimension."""
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        **dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)),
        "vocab_size": words,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 8192,
    }


def _experts(count: int, width: int, choices: int) -> dict[str, Any]:
    sizes = {"num_experts": count, "moe_intermediate_size": width, "num_experts_per_tok": choices}
    return {**sizes, "norm_topk_prob": True}


QWEN3_06B = _decoder(28, 1024, 3072, (16, 8, 128), 151936, tied=True)
LLAMA3_8B_IN_8_LAYERS = _decoder(8, 4096, 14336, (32, 8, 128), 128256, tied=False)
SMOLLM2_135M = _decoder(30, 576, 1536, (9, 3, 64), 49152, tied=True)
QWEN3_30B_IN_4_LAYERS = _decoder(4, 2048, 6144, (32, 4, 128), 151936, tied=False)
QWEN3_30B_IN_4_LAYERS |= _experts(128, 768, 8)
SMALL_MIXTURE = _decoder(8, 512, 1024, (8, 2, 64), 16384, tied=True) | _experts(32, 256, 4)

EAGER = ("stock", "epifuse")
BY_LAYER = (*EAGER, "stock:layers", "epifuse:layers")
AS_A_WHOLE = (*EAGER, "stock:whole", "epifuse:whole")

_qwen3 = Workload(
    "Qwen3-0.6B", "cuda", "Qwen3ForCausalLM", QWEN3_06B, 8, 2048, (*BY_LAYER, "liger")
)
_llama = replace(
    _qwen3,
    title="Llama-3-8B, 8 layers",
    model="LlamaForCausalLM",
    config=LLAMA3_8B_IN_8_LAYERS,
    batch=2,
    tokens=4096,
)
_lora = replace(_llama, title=f"{_llama.title}, LoRA", lora_rank=16)
_short = replace(_qwen3, batch=1, tokens=512)
_smollm2 = Workload(
    "SmolLM2-135M", "cpu", "LlamaForCausalLM", SMOLLM2_135M, 2, 128, EAGER, 1.2, dtype="f32"
)


def _in_trainer(workload: Workload) -> Workload:
    title = f"{workload.title}, in SFTTrainer"
    return replace(workload, title=title, contenders=EAGER, mark=1.3, in_trainer=True)


def _generating(workload: Workload, mark: float, cache: str | None = None) -> Workload:
    title = f"{workload.title}, generating{f' with a {cache} cache' if cache else ''}"
    sizes = replace(workload, batch=1, tokens=128, new_tokens=64, dtype="bf16")
    return replace(sizes, title=title, contenders=EAGER, mark=mark, cache=cache)


WORKLOADS = {
    "qwen3": replace(_qwen3, mark=1.17, memory_of="liger"),
    "llama": replace(_llama, mark=1.03),
    "llama-lora": replace(
        _lora, contenders=(*_lora.contenders, "unsloth"), mark=1.1, memory_of="unsloth"
    ),
    "qwen3-moe": replace(
        _llama,
        title="Qwen3-30B-A3B, 4 layers",
        model="Qwen3MoeForCausalLM",
        config=QWEN3_30B_IN_4_LAYERS,
        contenders=BY_LAYER,
        mark=1.2,
        memory_of="stock:layers",
    ),
    "gpt2": Workload("GPT-2", "cuda", "GPT2LMHeadModel", {}, 16, 1024, AS_A_WHOLE, 1.4),
    "bert": Workload(
        "BERT-base",
        "cuda",
        "BertForMaskedLM",
        {},
        32,
        512,
        BY_LAYER,
        1.6,
        dropout=True,
        labelled=0.15,
    ),
    # So few tokens that the host is the limit, and then the same without the host.
    "qwen3-short": replace(_short, mark=1.6),
    "qwen3-graph": replace(
        _short,
        title=f"{_short.title}, in a CUDA graph",
        contenders=("stock", "epifuse:graph", "stock:replayed"),
        mark=1.2,
    ),
    "qwen3-trl": _in_trainer(_qwen3),
    "llama-lora-trl": _in_trainer(_lora),
    "qwen3-generate": _generating(_qwen3, 4.0),
    # On a GPU, stock's `generate` compiles itself for this cache.
    "qwen3-generate-static": replace(_generating(_qwen3, 1.8, "static"), first_seconds=2.0),
    "smollm2": _smollm2,
    "smollm2-lora": replace(_smollm2, title=f"{_smollm2.title}, LoRA", lora_rank=16),
    "smollm2-generate": _generating(_smollm2, 2.5),
    "small-moe": replace(
        _smollm2, title="A small Qwen3-MoE", model="Qwen3MoeForCausalLM", config=SMALL_MIXTURE
    ),
}
