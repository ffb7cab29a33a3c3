"""Answers a prompt with generate.c. This script only fetches the model and handles the words."""

import argparse
import json
import random
import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download
from jinja2.sandbox import SandboxedEnvironment
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


def find_folder(model: str) -> Path:
    if Path(model).expanduser().is_dir():
        return Path(model).expanduser()
    wanted = ["*config.json", "tokenizer.json", "chat_template.jinja", "model*.safetensors*"]
    return Path(snapshot_download(model, allow_patterns=wanted))


def as_chat(folder: Path, prompt: str) -> str | None:
    """The prompt as a user's turn, if the model has a template for that."""
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    own_file = folder / "chat_template.jinja"
    template = (
        own_file.read_text("utf-8-sig") if own_file.exists() else settings.get("chat_template")
    )
    if not template:
        return None
    special = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in settings.items()
        if name.endswith("_token")
    }
    messages = [{"role": "user", "content": prompt}]
    templates = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    return templates.from_string(template).render(
        special, messages=messages, add_generation_prompt=True
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the built generate.c")
    parser.add_argument("prompt")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder"
    )
    parser.add_argument("--tokens", type=int, default=256, help="the most in the answer")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--temperature", type=float, default=0, help="0 takes the likeliest tokens")
    parser.add_argument("--seed", type=int, default=random.getrandbits(30), help="of the draws")
    arguments = parser.parse_args()
    try:
        folder = find_folder(arguments.model)
        tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8-sig"))
        chat = as_chat(folder, arguments.prompt)
    except Exception as error:  # tokenizers raises nothing narrower
        raise SystemExit(f"generate: cannot load {arguments.model}: {error}") from None
    given = tokenizer.encode(chat or arguments.prompt, add_special_tokens=not chat).ids
    if not given:
        raise SystemExit("generate: the prompt is empty")

    options = [f"--{name}={vars(arguments)[name]}" for name in ("device", "temperature", "seed")]
    command = [arguments.program, *options, "--", *map(str, (folder, arguments.tokens, *given))]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        words = DecodeStream(skip_special_tokens=True)
        for line in run.stdout or ():
            print(words.step(tokenizer, int(line)) or "", end="", flush=True)
        print(flush=True)
        sys.stderr.writelines(run.stderr or ())
    return run.returncode


if __name__ == "__main__":
    sys.exit(main())
