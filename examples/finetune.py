"""Fine-tunes a pretrained language model on a text, stock and patched, and plots both runs.

    python examples/finetune.py [--model NAME_OR_FOLDER] [--text FILE] [--save FOLDER]

The runs differ by one line, `patch(model)`. They see the same batches, and dropout is off so that
their losses can be compared step by step. Each has a process, and so a peak of memory, of its own.
"""

import argparse
import json
import multiprocessing
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

from epifuse.transformers import patch


class Run(NamedTuple):
    losses: list[float]
    tokens_per_second: float
    peak_bytes: int

    def __str__(self) -> str:
        return f"{self.tokens_per_second:,.0f} tokens/s, {self.peak_bytes / 2**30:.2f} GiB at most"


def draw_batches(arguments: argparse.Namespace) -> torch.Tensor:
    """[steps, batch, tokens], from random places in the text."""
    files = arguments.text or sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    text = "\n\n".join(file.read_text(encoding="utf-8") for file in files)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < arguments.tokens:
        raise SystemExit(f"the text has {len(tokens)} tokens, fewer than --tokens")
    windows = tokens.unfold(0, arguments.tokens, 1)
    seeded = torch.Generator().manual_seed(0)
    return windows[
        torch.randint(len(windows), (arguments.steps, arguments.batch), generator=seeded)
    ]


def train(name: str, arguments: argparse.Namespace) -> Run:
    """The weights are f32. On a GPU the model computes in bf16, under autocast."""
    logging.disable_progress_bar()
    device, batches = torch.device(arguments.device), draw_batches(arguments)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    model.to(device).train()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    if name == "patched":
        print(patch(model), flush=True)

    optimizer = torch.optim.AdamW(model.parameters(), arguments.learning_rate, fused=True)
    losses, seconds = [], []
    for step in (progress := trange(arguments.steps, desc=f"{name:7}", unit="step")):
        start, tokens = time.perf_counter(), batches[step].to(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)

    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated(device)
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if name == "patched" and arguments.save:
        model.save_pretrained(arguments.save)
        AutoTokenizer.from_pretrained(arguments.model).save_pretrained(arguments.save)
    return Run(losses, batches[0].numel() / statistics.median(seconds), peak)


def plot(runs: dict[str, Run], title: str, file: Path) -> None:
    from matplotlib import figure, rc_context

    canvas = figure.Figure(figsize=(7, 3.2), layout="constrained")
    axes = canvas.subplots()
    styles = {"stock": ("0.75", 4.0), "patched": ("C0", 1.5)}
    for name, run in runs.items():
        steps, (color, width) = range(1, len(run.losses) + 1), styles[name]
        axes.plot(steps, run.losses, color=color, linewidth=width, label=f"{name}: {run}")
    axes.set(title=title, xlabel="step", ylabel="loss")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        canvas.savefig(file)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tunes a model, stock and patched.")
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a hub name or a folder")
    add("--text", type=Path, nargs="+", metavar="FILE", help="default: epifuse's documentation")
    add("--steps", type=positive, default=50)
    add("--batch", type=positive, help="default: 8, or 2 on the CPU")
    add("--tokens", type=positive, help="in each sequence; default: 1024, or 128 on the CPU")
    add("--learning-rate", type=float, default=1e-4)
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--plot", type=Path, default="finetune.svg", metavar="FILE", help="default: %(default)s")
    add("--json", type=Path, metavar="FILE", help="also write the losses and figures here")
    add("--save", type=Path, metavar="FOLDER", help="write the model of the patched run here")
    arguments = parser.parse_args()
    arguments.batch = arguments.batch or (2 if arguments.device == "cpu" else 8)
    arguments.tokens = arguments.tokens or (128 if arguments.device == "cpu" else 1024)
    for file in arguments.text or ():
        if not file.is_file():
            parser.error(f"{file} is no file")

    runs = {}
    for name in "stock", "patched":
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            runs[name] = process.submit(train, name, arguments).result()
    for name, run in runs.items():
        print(f"{name:7}: loss from {run.losses[0]:.4f} to {run.losses[-1]:.4f}, {run}")
    gaps = (abs(a - b) for a, b in zip(runs["stock"].losses, runs["patched"].losses, strict=True))
    print(f"The losses differ by {max(gaps):.1e} at most.")
    if arguments.json:
        arguments.json.write_text(json.dumps({name: run._asdict() for name, run in runs.items()}))
    shape = f"{arguments.batch} x {arguments.tokens} tokens"
    plot(runs, f"{arguments.model}, {shape}, {arguments.device}", arguments.plot)
    print(f"Wrote {arguments.plot}")


if __name__ == "__main__":
    main()
