"""Trains a patched model for a few steps with transformers' Trainer, or with one of TRL's.

    python examples/trainers.py {trainer,sft,dpo,grpo} [--model NAME_OR_FOLDER]

The task is to add two digits. It ends by counting the calls of each of epifuse's operators.
"""

import argparse
import collections
import tempfile
from typing import Any

import torch
import transformers
import trl
from datasets import Dataset

import epifuse
from epifuse.transformers import patch

PAIRS = [(a, b) for a in range(10) for b in range(10)]
PROMPTS = [f"{a} + {b} =" for a, b in PAIRS]
RIGHT, WRONG = ([f" {a + b + error}" for a, b in PAIRS] for error in (0, 1))


def with_trainer(model: Any, tokenizer: Any, settings: dict[str, Any]) -> Any:
    rows = [tokenizer(prompt + answer) for prompt, answer in zip(PROMPTS, RIGHT, strict=True)]
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    patch(model)
    arguments = transformers.TrainingArguments(**settings)
    return transformers.Trainer(model, arguments, collator, train_dataset=rows)


def with_sft(model: Any, tokenizer: Any, settings: dict[str, Any]) -> Any:
    rows = Dataset.from_dict({"prompt": PROMPTS, "completion": RIGHT})
    patch(model)
    return trl.SFTTrainer(model, trl.SFTConfig(**settings), train_dataset=rows)


def with_dpo(model: Any, tokenizer: Any, settings: dict[str, Any]) -> Any:
    rows = Dataset.from_dict({"prompt": PROMPTS, "chosen": RIGHT, "rejected": WRONG})
    patch(model)
    return trl.DPOTrainer(model, args=trl.DPOConfig(**settings), train_dataset=rows)


def is_right(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    return [float(text.startswith(right)) for text, right in zip(completions, answer, strict=True)]


def with_grpo(model: Any, tokenizer: Any, settings: dict[str, Any]) -> Any:
    rows = Dataset.from_dict({"prompt": PROMPTS, "answer": RIGHT})
    patch(model)
    config = trl.GRPOConfig(**settings, max_completion_length=4)
    return trl.GRPOTrainer(model, is_right, config, train_dataset=rows)


TRAINERS = {"trainer": with_trainer, "sft": with_sft, "dpo": with_dpo, "grpo": with_grpo}


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a patched model for a few steps.")
    parser.add_argument("trainer", choices=TRAINERS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=5)
    arguments = parser.parse_args()

    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    with tempfile.TemporaryDirectory() as folder, epifuse.trace() as calls:
        settings = {"output_dir": folder, "max_steps": arguments.steps, "logging_steps": 1}
        settings |= {"save_strategy": "no", "use_cpu": not torch.cuda.is_available()}
        TRAINERS[arguments.trainer](model, tokenizer, settings).train()
    for operator, count in collections.Counter(call.operator for call in calls).items():
        print(f"{operator}: {count} calls")


if __name__ == "__main__":
    main()
