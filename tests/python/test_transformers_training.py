"""A patched model under gradient checkpointing, PEFT and Trainer."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn

import epifuse
from epifuse.transformers import patch, unpatch
from tiny_models import (
    LOSS,
    MLP,
    assert_as_exact,
    batch,
    check,
    in_f64,
    patched,
    step,
    step_operators,
    tiny,
)

# The older names work in every supported version.
pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated:FutureWarning")

GATE = {"glu", "glu_backward"}
ALL = step_operators("llama", "cpu")


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
def test_gradient_checkpointing(family, reentrant, device):
    stock, run = tiny(family, device), step(batch("packed", device))
    ours = patched(stock)
    for model in stock, ours:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    exact = in_f64(run, tiny(family, device))
    with epifuse.trace() as calls:
        assert_as_exact(run(ours), run(stock), exact, stock.dtype)
    assert sum(call.operator in ("linear", "gated_mlp", "mlp_block") for call in calls) == 2 * 2


def test_checkpointing_repeats_dropout(device):
    model, results = patched(tiny("gpt2", device, attn_pdrop=0.3, resid_pdrop=0.3)), []
    for _ in range(2):
        torch.manual_seed(3)
        with epifuse.options(deterministic=True):
            results.append(step(batch("left", device))(model))
        model.gradient_checkpointing_enable()
    torch.testing.assert_close(*results)


def with_lora(model, **settings):
    torch.manual_seed(1)
    is_gpt2 = model.config.model_type == "gpt2"
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=4, init_lora_weights=False, fan_in_fan_out=is_gpt2, **settings
    )
    return peft.get_peft_model(model, config).train()


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|tied)")
@pytest.mark.parametrize("lora_first", [True, False])
@pytest.mark.parametrize(
    ("family", "settings", "gone", "added"),
    [
        ("qwen3", {"target_modules": ["q_proj", "v_proj"]}, set(), set()),
        ("gemma2", {"target_modules": "all-linear"}, MLP, GATE),
        ("gpt2", {"target_modules": "all-linear"}, {"linear", "linear_backward"}, set()),
        ("llama", {"target_modules": ["q_proj", "lm_head"]}, LOSS, set()),
        ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, LOSS, set()),
    ],
    ids=["attention", "all", "conv1d", "head", "saved head"],
)
def test_lora_beside_the_parts(family, settings, gone, added, lora_first, device):
    stock = with_lora(tiny(family, device), **settings)
    if lora_first:
        report = patch(ours := copy.deepcopy(stock), layer=False)
        assert ("loss" in report.left_alone) == (gone == LOSS)
        mlp = {**report.patched, **report.left_alone}["mlp"]
        assert ("adapted" in mlp) == (settings["target_modules"] == "all-linear")
    else:
        ours = with_lora(patched(tiny(family, device), layer=False), **settings)
    used = check(step(batch("left", device)), stock, ours)
    assert used == step_operators(family, device, layer=False) - gone | added


def test_merged_lora_is_fused_whole():
    stock = with_lora(tiny("llama"), target_modules="all-linear")
    stock, ours = (each.merge_and_unload().requires_grad_() for each in (stock, patched(stock)))
    assert check(step(batch("plain")), stock, ours) == ALL


@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_virtual_tokens(kind):
    stock = peft.get_peft_model(tiny("llama"), kind(task_type="CAUSAL_LM", num_virtual_tokens=3))
    is_in_cache = kind is peft.PrefixTuningConfig
    used = check(step(batch("right")), stock.train())
    assert used == step_operators("llama", "cpu", layer=not is_in_cache)


def trainer(model, folder, device, **settings):
    inputs = batch("both")
    rows = [{name: inputs[name][row] for name in inputs if name != "use_cache"} for row in range(3)]
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=device == "cpu",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=3,
        max_steps=1,
        optim="sgd",
        learning_rate=1.0,
        max_grad_norm=0,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **settings,
    )
    return transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)


@pytest.mark.parametrize("bf16", [False, True])
def test_trainer_accumulates_over_uneven_batches(bf16, device, tmp_path):
    """Three batches of a row each, with different counts of labels, against one batch in f64."""

    def run(model):
        if model.dtype is torch.float64:
            return step(batch("both", device))(model)
        before = nn.utils.parameters_to_vector(model.parameters()).detach()
        loss = trainer(model, tmp_path, device, bf16=bf16).train().training_loss
        after = nn.utils.parameters_to_vector(model.parameters()).detach()
        return {"loss": torch.tensor(loss), "gradients": before - after}

    stock = tiny("gemma2", device, torch.float32)
    ours = patched(stock)
    used = check(run, stock, ours, torch.bfloat16 if bf16 else torch.float32)
    assert used == step_operators("gemma2", device)

    unpatch(ours)  # with bf16, Trainer has left a wrapper around our forward
    with epifuse.trace() as calls:
        assert ours(**batch("plain", device)).logits is not None
    assert not calls


def test_trainer_evaluates_with_logits(tmp_path):
    stock = tiny("llama")
    ours, theirs = (trainer(model, tmp_path, "cpu") for model in (patched(stock), stock))
    ours, theirs = (each.predict(each.eval_dataset) for each in (ours, theirs))
    torch.testing.assert_close(ours.predictions, theirs.predictions)
    assert ours.metrics["test_loss"] == pytest.approx(theirs.metrics["test_loss"])
