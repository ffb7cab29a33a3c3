"""A pretrained model is fine-tuned twice, stock and patched, and the two loss curves must agree."""

from pathlib import Path

import peft
import pytest
import torch
import transformers

import epifuse
from epifuse.transformers import patch

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).resolve().parents[2] / "LICENSE"
EPOCHS, BATCHES, BATCH, TOKENS = 2, 25, 2, 16


def load(tuning):
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    if tuning == "lora":
        torch.manual_seed(0)
        config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
        model = peft.get_peft_model(model, config)
    return model.train()


def loss_curve(model, batches, learning_rate):
    learnt = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(learnt, learning_rate, fused=True)
    losses = []
    for batch in [*batches] * EPOCHS:
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


@pytest.mark.slow
@pytest.mark.parametrize(("tuning", "learning_rate"), [("full", 5e-5), ("lora", 5e-4)])
def test_the_loss_curve_is_stocks(tuning, learning_rate):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    words = tokenizer(" ".join(TEXT.read_text().split()), return_tensors="pt").input_ids[0]
    batches = words[: BATCHES * BATCH * TOKENS].view(BATCHES, BATCH, TOKENS)
    stock = loss_curve(load(tuning), batches, learning_rate)

    model = load(tuning)
    patch(model)
    with epifuse.trace() as calls:
        ours = loss_curve(model, batches, learning_rate)

    for block in "attention_block_backward", "mlp_block_backward":
        count = sum(call.operator.endswith(block) for call in calls)
        assert count == len(ours) * model.config.num_hidden_layers
    first, last = stock.view(EPOCHS, BATCHES).mean(1)[[0, -1]]
    difference = (ours - stock).abs().max()
    print(f"{tuning}: the loss falls from {first:.2f} to {last:.2f}, within {difference:.1e}")
    assert last < first - 0.5
    assert difference < 1e-3
