"""Every example's usage, and those that load a pretrained model on tiny random ones."""

import json
import re
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

import epifuse
from manual import ROOT
from tiny_models import VOCABULARY, tiny

pytestmark = pytest.mark.skipif(not (ROOT / "examples").exists(), reason="needs the examples")


def save(model, folder):
    """With a tokenizer that makes a token of each printable character."""
    characters = ["[UNK]", "[MASK]", *map(chr, range(32, 32 + VOCABULARY - 2))]
    vocabulary = {character: index for index, character in enumerate(characters)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="[UNK]"))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, mask_token="[MASK]"
    ).save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


def main_of(example, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [example, *map(str, arguments)])
    return runpy.run_path(str(ROOT / "examples" / example))["main"]


@pytest.mark.parametrize("example", sorted(path.name for path in ROOT.glob("examples/*.py")))
def test_help(example, monkeypatch, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main_of(example, monkeypatch, "--help")()
    assert capsys.readouterr().out.startswith("usage: ")


@pytest.mark.parametrize("example", ["byte_model", "cuda_loss", "generate"])
def test_help_in_c(example):
    program = Path(epifuse.__file__).parents[2] / "examples" / example
    if not program.exists():
        pytest.skip("needs the C examples")
    assert subprocess.check_output([program, "--help"], text=True).startswith(f"usage: {example}")


def test_fill_mask(device, tmp_path, monkeypatch, capsys):
    model = tiny("bert", kind=transformers.AutoModelForMaskedLM, intermediate_size=32)
    options = ["--model", save(model, tmp_path), "--device", device, "--dtype", "f32"]
    main_of("fill_mask.py", monkeypatch, "The capital of France is [MASK].", *options)()
    report = capsys.readouterr().out
    assert "The top word is PyTorch's at 27 of 27 tokens." in report
    assert float(re.search(r"against f64: epifuse (\S+),", report)[1]) < 1e-5


def test_training_head(device, tmp_path, monkeypatch, capsys):
    options = ["--model", save(tiny("qwen2"), tmp_path), "--device", device, "--tokens", 40]
    assert main_of("training_head.py", monkeypatch, *options)() == 0
    assert "The last gated MLP" in capsys.readouterr().out


def test_finetune(device, tmp_path, monkeypatch):
    """In this process and without the plot, which saves starting PyTorch twice more."""
    options = ["--model", save(tiny("llama"), tmp_path), "--device", device, "--tokens", 32]
    options += ["--steps", 12, "--learning-rate", 3e-3, "--json", tmp_path / "runs.json"]
    options += ["--text", ROOT / "LICENSE"]  # which, unlike the docs, never changes
    main = main_of("finetune.py", monkeypatch, *options)
    main.__globals__["ProcessPoolExecutor"] = lambda count, _: ThreadPoolExecutor(count)
    main.__globals__["plot"] = lambda *_: None
    main()
    runs = json.loads((tmp_path / "runs.json").read_text())
    stock, patched = (torch.tensor(runs[name]["losses"]) for name in ("stock", "patched"))
    assert patched[-1] < 0.8 * patched[0]
    torch.testing.assert_close(patched, stock, rtol=0.02 if device == "cuda" else 1e-4, atol=0)
