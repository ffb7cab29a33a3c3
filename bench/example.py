"""Times the decoding of examples/generate.c beside a copy, which bounds it."""

import argparse
import re
import statistics
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

import epifuse

from .ceilings import measure_copy
from .model.workloads import SMOLLM2_135M
from .report import format_outcome

MARK = 0.9  # of the copy's bytes per second
PROMPT, NEW_TOKENS, ROUNDS = 128, 64, 7


def save_random_model(folder: str) -> str:
    """SmolLM2's shape in bf16, with no token that would end the answer early."""
    config = transformers.AutoConfig.for_model("llama", **SMOLLM2_135M, eos_token_id=None)
    model = transformers.LlamaForCausalLM(config)
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


def decode(folder: str, device: str = "cpu") -> tuple[float, float]:
    """Tokens per second, and the bytes of weights that they read per second."""
    program = Path(epifuse.__file__).parents[2] / "examples" / "generate"
    if not program.exists():
        raise SystemExit(f"{program} is not built; it needs cJSON")
    command = [str(program), "--device", device, folder, str(NEW_TOKENS), *["1"] * PROMPT]
    said = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    rates = re.search(r"answer: (\S+) tokens/s, which is (\S+) GB/s", said)
    if not rates:
        raise SystemExit(f"no answer was timed: {said.strip()}")
    return float(rates[1]), float(rates[2]) * 1e9


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench example", description=__doc__)
    parser.add_argument("--model", metavar="FOLDER", help="in place of SmolLM2's shape; no mark")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda has no mark")
    arguments = parser.parse_args(words)
    torch.set_num_threads(epifuse.info().devices["cpu"].processors)
    device = arguments.device
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.model or save_random_model(scratch)
        rounds = [(*decode(folder, device), measure_copy(device, None)) for _ in range(ROUNDS)]
    tokens, rate, copy = map(statistics.median, zip(*rounds, strict=True))
    has_mark = device == "cpu" and not arguments.model
    verdict = f"; {MARK:.0%}: {format_outcome(rate >= MARK * copy)}"
    print(
        f"{tokens:.0f} tokens/s, {rate / 1e9:.1f} GB/s of weights, "
        f"{rate / copy:.0%} of a copy{verdict if has_mark else ''}"
    )
    return 0
