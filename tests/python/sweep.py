"""Builds every causal language model of transformers at a tiny size, and compares it patched.

    python tests/python/sweep.py [MODEL_TYPE ...]

prints what runs in each, and the totals. Types that one recipe cannot shrink are counted apart.
"""

import collections
import contextlib
import copy
import sys
import warnings
from typing import NamedTuple
from unittest import mock

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import epifuse
from epifuse.transformers import _head, _norm, patch

VOCABULARY = 128
_MOST_PARAMETERS = 4_000_000
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab",
    64: "hidden_size n_embd d_model dim embedding_size word_embed_proj_dim emb_dim embed_dim"
    " input_embedding_size output_embedding_size lru_width attention_hidden_size mamba_d_ssm"
    " max_position_embeddings n_positions max_seq_len",
    48: "intermediate_size ffn_dim n_inner d_ff dff d_inner decoder_ffn_dim encoder_ffn_dim"
    " ffn_hidden_size intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size",
    16: "head_dim d_head d_kv kv_channels v_head_dim global_head_dim swa_head_dim kv_lora_rank"
    " q_lora_rank o_lora_rank moe_intermediate_size shared_expert_intermediate_size"
    " moe_shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size"
    " hidden_size_per_layer_input linear_key_head_dim linear_value_head_dim linear_head_dim"
    " index_head_dim mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim index_topk",
    5: "sliding_window attention_chunk_size",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads"
    " encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts"
    " zero_expert_num linear_num_value_heads linear_num_heads",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk top_k_experts linear_num_key_heads"
    " index_n_heads",
    1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups",
    0: "pad_token_id num_kv_shared_layers",
}
_SHRUNK = {name: size for size, names in _SIZES.items() for name in names.split()}
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth")
_DEPTHS += ("decoder_layers", "encoder_layers")


def _settings(config, depth, leave):
    """Keywords that make a config like this one small. Lists by layer keep one of each kind."""
    stock, settings = config.to_dict(), {}
    layers = next((stock[name] for name in _DEPTHS if stock.get(name)), None)
    for name, value in stock.items():
        part = getattr(config, name, None) if name in config.sub_configs else None
        if isinstance(part, transformers.PreTrainedConfig):
            settings[name] = {"model_type": part.model_type, **_settings(part, depth, leave)}
        elif name in _DEPTHS and isinstance(value, int):
            settings[name] = depth
        elif name in _SHRUNK and name not in leave and type(value) is int:
            settings[name] = _SHRUNK[name]
        elif name in ("layer_types", "layers_block_type") and value and len(value) == layers:
            settings[name] = (list(dict.fromkeys(value)) * depth)[:depth]
        elif name.endswith("token_id") and isinstance(value, int) and value >= VOCABULARY:
            settings[name] = 1
        elif isinstance(value, float) and any(word in name for word in ("drop", "jitter")):
            settings[name] = 0.0
        elif name in ("is_decoder", "output_router_logits"):
            settings[name] = True
        elif name in ("initializer_range", "init_std"):
            settings[name] = 0.15  # large enough for the softmaxes to be far from uniform
    if "kv_lora_rank" in settings:  # latent attention has a key for each head
        settings.pop("head_dim", None)
        settings["num_key_value_heads"] = 4
    return settings


def batches():
    """Without padding, with padding on both sides, and the same after a cache."""
    tokens = torch.randint(3, VOCABULARY, (2, 14), generator=torch.Generator().manual_seed(1))
    real = torch.ones_like(tokens)
    real[0, :3] = real[1, -4:] = 0
    padded = {"input_ids": tokens, "attention_mask": real, "labels": tokens.where(real > 0, -100)}
    return {"plain": {"input_ids": tokens, "labels": tokens}, "padded": padded}


def _step(model, inputs):
    torch.manual_seed(0)
    output = model.train()(**inputs, use_cache=False)
    trained = [each for each in model.parameters() if each.requires_grad]
    gradients = torch.autograd.grad(output.loss, trained, materialize_grads=True)
    return {
        "loss": output.loss.detach(),
        "logits": output.logits.detach(),
        "gradients": torch.cat([each.flatten() for each in gradients]),
    }


@torch.no_grad()
def _with_cache(model, inputs):
    """`generate` makes each model's own kind of cache, for a prompt and then single tokens."""
    config = model.config.get_text_config()  # the auxiliary loss takes no cache
    with mock.patch.object(config, "output_router_logits", False, create=True):
        output = model.eval().generate(
            inputs["input_ids"][:, :8],
            attention_mask=inputs["attention_mask"][:, :8],
            max_new_tokens=3,
            prefix_allowed_tokens_fn=lambda row, so_far: [len(so_far) + 3],
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
    return {"logits": torch.stack(output.logits)}


def shrunk_config(model_type, depth=2, leave=(), changes=None):
    stock = transformers.AutoConfig.for_model(model_type)
    settings = _settings(stock, depth, leave)
    for name, value in (changes or {}).items():
        settings[name] = {**settings[name], **value} if name in stock.sub_configs else value
    return type(stock)(**settings)


def shrunk(model_type):
    """A tiny model that can take a step, or None."""
    kind = transformers.AutoModelForCausalLM
    for depth, leave in (2, ()), (4, ()), (2, ("head_dim",)), (2, ("num_key_value_heads",)):
        try:
            config = shrunk_config(model_type, depth, leave)
            with torch.device("meta"):
                if kind.from_config(copy.deepcopy(config)).num_parameters() > _MOST_PARAMETERS:
                    continue
            torch.manual_seed(0)
            model = kind.from_config(config, dtype=torch.float32).train()
            for parameter in model.parameters():
                if parameter.dim() == 1:  # biases and norms start as 0 or 1
                    parameter.data += 0.1 * torch.randn_like(parameter)
            if _step(model, batches()["plain"])["gradients"].isfinite().all():
                return model
        except Exception:  # the recipe does not suit this type
            continue
    return None


class Outcome(NamedTuple):
    reported: set[str]
    ran: set[str]
    compared: set[str]  # the kinds of batch that the stock model can run
    wrong: list[str]


_OPERATORS = {
    "attention": {"attention", "attention_block"},
    "mlp": {"gated_mlp", "linear_glu", "glu", "linear", "mlp_block"},
    "experts": {"experts"},
    "loss": {"linear_cross_entropy"},
    "norm": {"norm"},
    "rope": {"rope"},
    "layer": {"attention_block"},
}


@contextlib.contextmanager
def trace_of_parts():
    """Leaves out the head's product in decoding, which would pass for a plain MLP."""

    def unrecorded(*operands, linear=_head.linear):
        logits = linear(*operands)
        calls.pop()
        return logits

    with epifuse.trace() as calls, mock.patch.object(_head, "linear", unrecorded):
        yield calls


def parts_that_ran(calls):
    operators = {call.operator for call in calls}
    return {part for part, names in _OPERATORS.items() if names & operators}


def compare(model):
    inputs = batches()
    runs = {
        "plain": lambda model: _step(model, inputs["plain"]),
        "padded": lambda model: _step(model, inputs["padded"]),
        "cache": lambda model: _with_cache(model, inputs["padded"]),
    }
    expected = {}
    for name, run in runs.items():
        try:
            expected[name] = run(model)
        except Exception:  # not every stock model takes every batch
            continue
    report = patch(model)
    with trace_of_parts() as calls, mock.patch.object(_norm, "_LARGE_INPUT", 0):
        found = {name: runs[name](model) for name in expected}
    wrong = []
    for name, results in expected.items():
        for key, value in results.items():
            gap = (found[name][key] - value).nan_to_num().norm() / value.nan_to_num(0, 0, 0).norm()
            if not (gap < 1e-4 and found[name][key].isnan().equal(value.isnan())):
                wrong.append(f"{name} {key} by {gap:.1e}")
    ran = parts_that_ran(calls)
    if "layer" in ran:  # whose blocks may hold every norm and rotation
        ran |= report.patched.keys() & {"norm", "rope"}
    return Outcome(set(report.patched), ran, set(expected), wrong)


def sweep(model_types=MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
    """Yields each type and its outcome, which is None if it does not shrink."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for model_type in model_types:
                model = shrunk(model_type)
                yield model_type, None if model is None else compare(model)
    finally:
        transformers.logging.set_verbosity(verbosity)


def totals(outcomes):
    built = [outcome for outcome in outcomes if outcome]
    counts = collections.Counter(part for outcome in built for part in outcome.ran)
    return {
        "types": len(outcomes),
        "built": len(built),
        "fused": sum(bool(outcome.ran) for outcome in built),
        **{part: counts[part] for part in _OPERATORS},
        "wrong": sum(bool(outcome.wrong) for outcome in built),
    }


def main():
    outcomes = []
    for model_type, outcome in sweep(sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        outcomes.append(outcome)
        words = [*sorted(outcome.ran), *outcome.wrong] if outcome else ["(does not shrink)"]
        if outcome and outcome.reported != outcome.ran:
            words.append(f"(reported: {' '.join(sorted(outcome.reported))})")
        print(f"{model_type:28}{' '.join(words)}", flush=True)
    counts = totals(outcomes)
    print(", ".join(f"{name} {count}" for name, count in counts.items()))
    return 1 if counts["wrong"] else 0


if __name__ == "__main__":
    sys.exit(main())
