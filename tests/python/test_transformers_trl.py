"""TRL's trainers with their default settings, on a patched model and on a stock one."""

import math
import runpy
import sys

import peft
import pytest
import torch
import transformers

import epifuse
from epifuse.transformers import patch, unpatch
from manual import ROOT
from tiny_models import LOSS, VOCABULARY, batch, forward_operators, fresh_accelerate, patched, tiny

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def trl():
    with fresh_accelerate():
        yield pytest.importorskip("trl")


def words(count, start):
    return " " + " ".join(f"w{3 + (start + 7 * each) % (VOCABULARY - 3)}" for each in range(count))


PROMPTS = [words(3 + row, row) for row in range(4)]
ROWS = {
    "text": {"text": [words(5 + 3 * row, row) for row in range(4)]},
    "completions": {"prompt": PROMPTS, "completion": [words(6 - row, 9 * row) for row in range(4)]},
    "pairs": {
        "prompt": PROMPTS,
        "chosen": [words(6 - row, 9 * row) for row in range(4)],
        "rejected": [words(2 + row, 5 * row) for row in range(4)],
    },
    "prompts": {"prompt": PROMPTS},
}


def save_tiny(folder, family="llama", **settings):
    """TRL loads a reference model and the tokenizer by the policy's name."""
    import tokenizers

    names = ["<pad>", "<s>", "</s>", *(f"w{each}" for each in range(3, VOCABULARY))]
    model = tokenizers.models.WordLevel({name: i for i, name in enumerate(names)}, "<pad>")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(
        folder
    )
    tiny(family, eos_token_id=2, **settings).save_pretrained(folder)
    return str(folder)


def dataset(name):
    import datasets

    return datasets.Dataset.from_dict(ROWS[name])


def train(trl, kind, folder, rows, order, *, loading=None, keywords=None, parts=None, **settings):
    """One step of SGD. Gives the trainer, its log, the change in the weights, and our calls."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **loading or {})
    if order == "before":
        patch(model, **parts or {})
    settings = {"per_device_train_batch_size": 4, "max_grad_norm": 0, **settings}
    arguments = getattr(trl, f"{kind}Config")(
        f"{folder}/out",
        use_cpu=True,
        max_steps=1,
        logging_steps=1,
        optim="sgd",
        learning_rate=1.0,
        save_strategy="no",
        disable_tqdm=True,
        **settings,
    )
    trainer = getattr(trl, f"{kind}Trainer")(
        model, args=arguments, train_dataset=dataset(rows), **keywords or {}
    )
    if order == "after":
        report = patch(trainer.model, **parts or {})
        assert parts or report.patched["loss"] == "fused inside TRL's head"
    trained = [each for each in trainer.model.parameters() if each.requires_grad]
    before = torch.cat([each.detach().flatten() for each in trained])
    with epifuse.trace() as calls:
        trainer.train()
    change = torch.cat([each.detach().flatten() for each in trained]) - before
    return trainer, trainer.state.log_history[0], change.float(), [call.operator for call in calls]


def compare(trl, kind, folder, rows, order, metrics, tolerance=1e-4, **settings):
    _, expected, stock_change, none = train(trl, kind, folder, rows, None, **settings)
    trainer, log, change, operators = train(trl, kind, folder, rows, order, **settings)
    assert not none
    assert (change - stock_change).norm() < tolerance * stock_change.norm()
    for name in "loss", *metrics:
        assert log[name] == pytest.approx(expected[name], rel=tolerance, abs=tolerance / 10), name
    return trainer, log, operators


def lora():
    return peft.LoraConfig(
        target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
    )


SFT_METRICS = ("entropy", "mean_token_accuracy")


@pytest.mark.parametrize(
    ("rows", "order", "settings"),
    [
        ("text", "before", {}),
        ("text", "after", {}),
        ("text", "before", {"packing": True, "max_length": 24}),
        ("text", "before", {"padding_free": True, "max_length": None}),
        ("completions", "before", {}),
        ("completions", "before", {"keywords": {"peft_config": lora()}}),
        ("completions", "after", {"keywords": {"peft_config": lora()}}),
    ],
    ids=["plain", "patched after", "packing", "padding-free", "completions", "LoRA", "LoRA after"],
)
def test_sft(trl, rows, order, settings, tmp_path):
    folder = save_tiny(tmp_path)
    *_, operators = compare(trl, "SFT", folder, rows, order, SFT_METRICS, bf16=False, **settings)
    assert set(operators) >= LOSS | {"attention_block_backward"}


@pytest.mark.parametrize(
    ("family", "settings"),
    [("granite", {"logits_scaling": 3.0, "intermediate_size": 32}), ("gemma2", {})],
)
def test_sft_of_scaled_logits(trl, family, settings, tmp_path):
    folder, loading = save_tiny(tmp_path, family, **settings), {"attn_implementation": "eager"}
    *_, operators = compare(
        trl, "SFT", folder, "text", "before", SFT_METRICS, bf16=False, loading=loading
    )
    assert set(operators) >= LOSS


@pytest.mark.parametrize("quantised", [False, True])
def test_sft_in_its_default_precision(trl, quantised, tmp_path):
    settings = {}
    if quantised:
        pytest.importorskip("bitsandbytes")
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        loading = {"quantization_config": config, "device_map": "cpu"}
        settings = {"loading": loading, "keywords": {"peft_config": lora()}}
    folder = save_tiny(tmp_path, intermediate_size=128)
    *_, operators = compare(trl, "SFT", folder, "text", "before", ["entropy"], 0.06, **settings)
    assert set(operators) >= LOSS | {"attention_block_backward", "mlp_block_backward"}


@pytest.mark.parametrize("order", ["before", "after"])
def test_dpo(trl, order, tmp_path):
    metrics = ("entropy", "logits/chosen", "logps/rejected", "mean_token_accuracy")
    *_, operators = compare(trl, "DPO", save_tiny(tmp_path), "pairs", order, metrics, bf16=False)
    assert operators.count("linear_cross_entropy") == 2  # the policy's and the reference's


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize(
    ("dtype", "parts"),
    [(torch.float32, {}), (torch.bfloat16, {}), (torch.bfloat16, {"loss": False})],
    ids=str,
)
def test_dpo_starts_level_with_its_reference(trl, order, dtype, parts, tmp_path):
    settings = {"loading": {"dtype": dtype}, "parts": parts}
    _, log, _, operators = train(trl, "DPO", save_tiny(tmp_path), "pairs", order, **settings)
    assert log["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert ("linear_cross_entropy" in operators) == (not parts)


def reward(completions, **_):
    return [float(len(each) % 5) for each in completions]


GRPO = {
    "num_generations": 2,
    "max_completion_length": 5,
    "beta": 0.1,
    "temperature": 0.8,
    "bf16": False,
}


@pytest.mark.parametrize("continuous", [False, True])
def test_grpo(trl, continuous, tmp_path):
    settings = {**GRPO, "keywords": {"reward_funcs": reward}}
    if continuous:
        settings["use_transformers_continuous_batching"] = True
        settings["transformers_continuous_batching_config"] = SMALL_CACHE
    trainer, log, operators = compare(
        trl, "GRPO", save_tiny(tmp_path), "prompts", "before", ["entropy"], **settings
    )
    assert log["kl"] == 0
    assert operators.count("linear_cross_entropy") == 2
    with epifuse.trace() as calls:
        trainer.ref_model(batch("plain")["input_ids"])
    assert {call.operator for call in calls} == forward_operators("llama", "cpu")


def test_a_request_that_we_do_not_serve_stays_trls(trl, tmp_path):
    settings = {"use_weighting": True, "bf16": False}
    *_, operators = compare(trl, "DPO", save_tiny(tmp_path), "pairs", "before", [], **settings)
    assert "linear_cross_entropy_backward" not in operators


def test_an_unknown_trl_keeps_its_own_head(trl, monkeypatch):
    utilities = trl.trainer.utils
    known = getattr(utilities._ChunkedLogProbFunction, "stock", utilities._ChunkedLogProbFunction)

    class Changed:
        def apply(*arguments):
            picked, *rest = known.apply(*arguments)
            return 2 * picked, *rest

    monkeypatch.setattr(utilities, "_ChunkedLogProbFunction", Changed)
    stock = tiny("llama")
    ours = patched(stock)
    utilities.add_fused_lm_head(stock)
    with pytest.warns(UserWarning, match="leaves the loss to TRL"):
        utilities.add_fused_lm_head(ours)
    assert "version of TRL" in patch(ours).left_alone["loss"]
    torch.testing.assert_close(
        *(each(**batch("plain"), fused_lm_head=True).loss for each in (ours, stock))
    )


@pytest.mark.parametrize(
    "undo",
    [
        unpatch,
        lambda model: patch(model, attention=False, mlp=False, loss=False, norm=False, rope=False),
    ],
)
def test_trls_head_can_be_given_back(trl, undo):
    model = patched(tiny("llama"))
    trl.trainer.utils.add_fused_lm_head(model)
    undo(model)
    with epifuse.trace() as calls:
        model(**batch("plain"), fused_lm_head=True)
    assert not calls


@pytest.mark.skipif(not (ROOT / "examples").exists(), reason="needs the examples")
@pytest.mark.parametrize("trainer", ["trainer", "sft", "dpo", "grpo"])
def test_example(trl, trainer, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        sys, "argv", ["trainers.py", trainer, "--model", save_tiny(tmp_path), "--steps", "1"]
    )
    runpy.run_path(str(ROOT / "examples/trainers.py"))["main"]()
    assert "linear_cross_entropy_backward: 1 calls" in capsys.readouterr().out


SMALL_CACHE = {"num_blocks": 16, "max_batch_tokens": 32}


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_continuous_batching(family):
    stock, prompts = tiny(family).eval(), [[5, 6, 7, 8, 9, 10, 11], [12, 13], [14, 15, 16]]
    generation = transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1)

    def run(model):
        config = transformers.ContinuousBatchingConfig(**SMALL_CACHE)
        results = model.generate_batch(prompts, generation, config, progress_bar=False)
        return [each.generated_tokens for each in results.values()]

    expected = run(stock)
    assert [len(each) for each in expected] == [5] * 3
    assert run(patched(stock)) == expected
