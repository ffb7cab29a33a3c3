"""examples/generate.c against transformers, and on folders that are damaged or foreign."""

import json
import subprocess
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers

import epifuse
from bench.example import decode

PROGRAM = Path(epifuse.__file__).parents[2] / "examples/generate"
pytestmark = pytest.mark.skipif(not PROGRAM.exists(), reason="needs the C examples, and cJSON")

WORDS = 97
SIZES = {"vocab_size": WORDS, "hidden_size": 48, "intermediate_size": 56, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": None}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}


def make(kind="llama", spread=0.25, **settings):
    """Its weights are large enough for every part to decide tokens."""
    config = transformers.AutoConfig.for_model(kind, **(SIZES | settings))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, 1.0 * ("norm" in name), spread)
    return model.eval()


def run(folder, count, *prompt, **options):
    flags = (f"--{name}={value}" for name, value in options.items())
    words = map(str, (*flags, folder, count, *prompt))
    return subprocess.run([PROGRAM, *words], capture_output=True, text=True)


def answer(folder, count, *prompt, **options):
    result = run(folder, count, *prompt, **options)
    assert result.returncode == 0, result.stderr
    return [*map(int, result.stdout.split())]


def refusal(folder, *prompt, **options):
    result = run(folder, 4, *(prompt or (1, 2)), **options)
    assert (result.returncode, result.stdout) == (1, "")
    return result.stderr


def assert_greedy(model, prompt, tokens, tie):
    """Each token is the likeliest after those before it, or within `tie` of that."""
    with torch.no_grad():
        logits = model.float()(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    assert (logits.max(-1).values - logits[range(len(tokens)), tokens]).max() <= tie


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def folder(tmp_path):
    make().save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("length", [1, 7, 300])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True}),
        ("mistral", {"sliding_window": None, "rms_norm_eps": 0.1}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 16}),
    ],
)
def test_tokens_are_those_of_transformers(tmp_path, kind, settings, length, device):
    model, prompt = make(kind, **settings), torch.randint(WORDS, (length,)).tolist()
    model.save_pretrained(tmp_path)
    tokens = answer(tmp_path, 20, *prompt, device=device)
    assert len(tokens) == 20
    assert_greedy(model, prompt, tokens, 1e-4)


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_half_precision(tmp_path, kind, device):
    """In sizes that a GPU's tuned kernels take, and with a spread of the logits of about 1."""
    model = make(kind, 0.06, hidden_size=256, intermediate_size=320, head_dim=64).half()
    model.save_pretrained(tmp_path)
    prompt = torch.randint(WORDS, (300,)).tolist()
    tokens = answer(tmp_path, 40, *prompt, device=device)
    assert len(tokens) == 40
    assert_greedy(model, prompt, tokens, 0.02)


def test_sampling(tmp_path, device):
    """The layers add nothing and all tokens look alike, so the draws are of one distribution."""
    model = make(vocab_size=8, num_hidden_layers=1).requires_grad_(False)
    model.model.embed_tokens.weight[:] = model.model.embed_tokens.weight[0].clone()
    model.model.layers[0].self_attn.o_proj.weight.zero_()
    model.model.layers[0].mlp.down_proj.weight.zero_()
    model.save_pretrained(tmp_path)
    tokens = answer(tmp_path, 2000, 1, device=device, temperature=2, seed=5)
    expected = 2000 * (model(torch.tensor([[1]])).logits[0, 0] / 2).softmax(0)
    counts = torch.tensor(tokens).bincount(minlength=8)
    assert ((counts - expected) ** 2 / expected).sum() < 30  # chi-squared, of 7 degrees
    assert answer(tmp_path, 50, 1, temperature=2, seed=5) == tokens[:50]  # on the CPU
    assert answer(tmp_path, 50, 1, device=device, temperature=2, seed=6) != tokens[:50]


def test_logits_that_are_not_finite(tmp_path, device):
    model = make().requires_grad_(False)
    model.lm_head.weight[5, 5] = torch.nan
    model.save_pretrained(tmp_path)
    assert "not finite" in refusal(tmp_path, device=device)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is one")
def test_without_a_gpu(folder):
    assert "no GPU: " in refusal(folder, device="cuda")


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU machine need not reach the hub")
def test_pretrained():
    wanted = ["*config.json", "model*.safetensors*"]
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    folder = huggingface_hub.snapshot_download(name, allow_patterns=wanted)
    prompt = transformers.AutoTokenizer.from_pretrained(name)("Once upon a time").input_ids
    tokens = answer(folder, 40, *prompt)
    assert len(tokens) == 40
    # The weights are bf16, whose spacing is an eighth at the size of these logits.
    assert_greedy(transformers.AutoModelForCausalLM.from_pretrained(name), prompt, tokens, 0.125)


def test_other_ways_to_save(tmp_path):
    """In shards, and with the settings of transformers 4 as a Windows editor leaves them."""
    model = make(rope_parameters=LLAMA3)
    model.save_pretrained(tmp_path / "new")
    model.save_pretrained(tmp_path / "old", max_shard_size="30KB")
    assert len([*tmp_path.glob("old/*.safetensors")]) > 2
    config = json.loads((tmp_path / "old/config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    text = json.dumps(config, indent=1)
    (tmp_path / "old/config.json").write_text(text, "utf-8-sig", newline="\r\n")
    assert answer(tmp_path / "old", 30, 1, 2, 3) == answer(tmp_path / "new", 30, 1, 2, 3)


@pytest.mark.parametrize("as_list", [False, True])
def test_stops_at_the_end_of_the_text(folder, as_list):
    tokens = answer(folder, 12, 1, 2)
    edit(
        folder / "generation_config.json", eos_token_id=[WORDS, tokens[5]] if as_list else tokens[5]
    )
    assert answer(folder, 12, 1, 2) == tokens[: tokens.index(tokens[5]) + 1]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "is cut short"),
        (lambda data: data[:100], "is cut short"),
        (lambda data: b"", "not a safetensors file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "not a safetensors file"),
        (lambda data: data.replace(b'"shape":', b'"shape";', 1), "damaged header"),
        (lambda data: data.replace(b"[97,48]", b"[98,48]", 1), "does not fit its offsets"),
        (lambda data: data.replace(b'"F32"', b'"I32"'), "not f32, bf16 or f16"),
        (lambda data: data.replace(b"up_proj", b"UP_proj"), "no tensor model.layers.0.mlp.up_proj"),
        (lambda data: data.replace(b"[56,48]", b"[48,56]"), "has shape [48, 56]"),
    ],
)
def test_damaged_weights(folder, damage, message):
    path = folder / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    assert message in refusal(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma"}, "model_type is gemma"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type is yarn"),
        ({"model_type": "mistral", "sliding_window": 5}, "sliding window"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"num_hidden_layers": 10**9}, "no tensor model.layers.999999999"),
        ({"num_attention_heads": "four"}, "positive num_attention_heads"),
        ({"num_attention_heads": 5}, "head_dim"),
    ],
)
def test_foreign_settings(folder, changes, message):
    edit(folder / "config.json", **changes)
    assert message in refusal(folder)


def test_bad_arguments(folder):
    assert "config.json: No such file" in refusal(folder / "absent")
    assert f"token {WORDS} is not among" in refusal(folder, WORDS)
    assert "-1 is not a whole number" in refusal(folder, -1)
    assert "not cpu or cuda" in refusal(folder, device="tpu")
    assert "nan is not a temperature" in refusal(folder, temperature="nan")
    assert "usage: " in refusal(folder, heat=1)
    (folder / "config.json").write_text("{}", "utf-16")
    assert "not a JSON object in UTF-8" in refusal(folder)


def test_the_benchmark_reads_the_rates(folder):
    tokens, rate = decode(str(folder))
    read = [each for name, each in make().named_parameters() if "proj" in name or "head" in name]
    assert rate == pytest.approx(tokens * sum(each.nbytes for each in read), rel=0.01, abs=5e7)
    with pytest.raises(SystemExit, match=r"config\.json"):
        decode(str(folder / "missing"))
