"""A training step of a whole transformers model: stock, patched, and with Liger's patch.

Each contender has a process of its own, since Liger patches classes and each needs its own peak of
memory. They start and compile at once, and then take turns on the device.
"""

import argparse
import contextlib
import importlib.util
import json
import multiprocessing
import os
import resource
import statistics
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

QWEN3_06B = {
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
CONTENDERS = {
    "stock": "transformers with SDPA",
    "epifuse": "epifuse.transformers.patch",
    "kernels": "the same, but with stock norms",
    "norms": "only the patch's norms, which are PyTorch's",
    "liger": "Liger's patch, which also covers norms and RoPE",
    "epifuse+liger": "ours, with Liger's norms and RoPE",
}
COMPILATIONS = {"layers": "each layer, the last norm and the loss", "whole": "the whole model"}
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
# contender: (its peer, least speed over it, largest share of its memory)
CUDA_MARKS = {
    "epifuse": ("stock", 1.25, 0.6),
    "kernels": ("stock", 1.25, 0.6),
    "epifuse:layers": ("stock:layers", 1.0, None),
    "epifuse:whole": ("stock:whole", 1.0, None),
}
CPU_MARKS = {"epifuse": ("stock", 1.0, None)}


def parse_arguments(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench model", description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--model", help="a hub name or a folder; default: Qwen3-0.6B's shape, with random weights")
    add("--dtype", choices=DTYPES, help="default: bf16, or f32 on the CPU")
    add("--layers", type=int, help="of the default model; default: 28, or 2 on the CPU")
    add("--batch", type=int, help="default: 8, or 2 on the CPU")
    add("--tokens", type=int, help="in each sequence; default: 2048, or 128 on the CPU")
    names = "; ".join(f"{name}: {text}" for name, text in CONTENDERS.items())
    suffixes = " and ".join(f"NAME:{name} compiles {text}" for name, text in COMPILATIONS.items())
    add("--contender", nargs="+", metavar="NAME", help=f"{names}. {suffixes}")
    add("--rounds", type=int, default=3, help="turns of each contender")
    add("--cpu-time", action="store_true", help="use one thread, and count its time on the CPU")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    arguments = parser.parse_args(words)

    on_gpu = arguments.device == "cuda"
    arguments.dtype = arguments.dtype or ("bf16" if on_gpu else "f32")
    arguments.layers = arguments.layers or (28 if on_gpu else 2)
    arguments.batch = arguments.batch or (8 if on_gpu else 2)
    arguments.tokens = arguments.tokens or (2048 if on_gpu else 128)
    if on_gpu and arguments.cpu_time:
        parser.error("--cpu-time needs --device cpu")
    if not arguments.contender:
        has_liger = importlib.util.find_spec("liger_kernel")
        arguments.contender = [name for name in CONTENDERS if has_liger or "liger" not in name]
        arguments.contender += ["stock:layers", "epifuse:layers"]
        if not on_gpu:
            arguments.contender = ["stock", "epifuse"]
    for contender in arguments.contender:
        name, _, compilation = contender.partition(":")
        if name not in CONTENDERS or compilation not in ("", *COMPILATIONS):
            parser.error(f"there is no contender {contender}")
    return arguments


def load(arguments: argparse.Namespace) -> Any:
    """Without dropout, so that results can be compared."""
    import transformers
    from transformers import AutoConfig, AutoModelForCausalLM, Qwen3Config, logging

    logging.disable_progress_bar()
    torch.manual_seed(0)
    settings = {"dtype": DTYPES[arguments.dtype]}
    if arguments.model:
        config = AutoConfig.from_pretrained(arguments.model)
        config.update({name: 0.0 for name in vars(config) if "dropout" in name or "pdrop" in name})
        kind = getattr(transformers, config.architectures[0])
        model = kind.from_pretrained(arguments.model, config=config, **settings)
    else:
        config = Qwen3Config(**{**QWEN3_06B, "num_hidden_layers": arguments.layers})
        with torch.device(arguments.device):
            model = AutoModelForCausalLM.from_config(config, **settings)
    for parameter in model.parameters():  # off the file's mapping, which may be unaligned
        parameter.data = parameter.data.clone()
    return model.to(arguments.device).train()


def prepare(model: Any, contender: str) -> None:
    name, _, compilation = contender.partition(":")
    if "liger" in name:
        from liger_kernel.transformers.monkey_patch import _apply_liger_kernel_to_instance

        only_norms = {"swiglu": False, "geglu": False, "fused_linear_cross_entropy": False}
        _apply_liger_kernel_to_instance(model, **(only_norms if "epifuse" in name else {}))
    if name not in ("stock", "liger"):
        from epifuse.transformers import patch

        kernels = dict.fromkeys(["attention", "mlp", "loss"], name != "norms")
        report = patch(model, **kernels, norm=name in ("epifuse", "norms"))
        if any(wanted and part in report.left_alone for part, wanted in kernels.items()):
            print(report, flush=True)
    if compilation == "whole":
        model.compile()
    elif compilation == "layers":
        for child in model.base_model.children():
            if isinstance(child, torch.nn.ModuleList):
                for layer in child:
                    layer.compile()
            elif "Norm" in type(child).__name__:
                child.compile()
        if name == "stock":
            model.loss_function = torch.compile(model.loss_function)


def make_inputs(model: Any, arguments: argparse.Namespace) -> dict[str, Any]:
    """Random tokens with themselves as labels, and an image or a spectrogram if it takes one."""
    config, batch, seeded = model.config, arguments.batch, torch.Generator().manual_seed(0)
    if model.main_input_name == "pixel_values":
        given = torch.randn(batch, config.num_channels, *[config.image_size] * 2, generator=seeded)
        labels = torch.randint(config.num_labels, (batch,), generator=seeded)
    else:
        given = labels = torch.randint(
            config.vocab_size, (batch, arguments.tokens), generator=seeded
        )
    if model.main_input_name == "input_features":
        shape = (batch, config.num_mel_bins, 2 * config.max_source_positions)
        given = torch.randn(shape, generator=seeded)
    given = given.to(model.device, model.dtype if given.is_floating_point() else given.dtype)
    uncached = {"use_cache": False} if model.can_generate() else {}
    return {model.main_input_name: given, "labels": labels.to(model.device), **uncached}


def make_step(model: Any, arguments: argparse.Namespace) -> Callable[[], float]:
    inputs = make_inputs(model, arguments)

    def step() -> float:
        model.zero_grad()
        loss = model(**inputs).loss
        loss.backward()
        return float(loss.detach())  # which waits for the device

    return step


def work(contender: str, arguments: argparse.Namespace, pipe: Connection) -> None:
    on_gpu = arguments.device == "cuda"
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    if arguments.cpu_time:
        torch.set_num_threads(1)
    model = load(arguments)
    prepare(model, contender)
    step = make_step(model, arguments)

    def release() -> None:
        model.zero_grad()
        if on_gpu:
            torch.cuda.empty_cache()

    if ":" in contender or not on_gpu:  # a GPU has no room for all the eager steps at once
        step()
        release()
    pipe.send(None)
    while pipe.recv():
        loss = step()
        # A sample from every parameter's gradient.
        parts = [each.grad.flatten()[:: 1 + each.numel() // 1009] for each in model.parameters()]
        gradient = torch.cat(parts).float().cpu().numpy()
        del parts  # views, which would keep these gradients in the peak
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        seconds = []
        for _ in range(3 if on_gpu else 1):
            start = clock()
            step()
            seconds.append(clock() - start)
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        peak = torch.cuda.max_memory_allocated() if on_gpu else resident
        release()
        pipe.send({"seconds": seconds, "peak": peak, "loss": loss, "gradient": gradient})


def take_turns(arguments: argparse.Namespace) -> dict[str, list[dict[str, Any]]]:
    # As in the other rows, freed memory stays in the heap so that page faults are not timed.
    os.environ.update(MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(2**40))
    context, pipes = multiprocessing.get_context("spawn"), {}
    turns: dict[str, list[dict[str, Any]]] = {name: [] for name in arguments.contender}
    with contextlib.ExitStack() as stack:
        for name in turns:
            pipes[name], theirs = context.Pipe()
            process = context.Process(target=work, args=(name, arguments, theirs))
            process.start()
            theirs.close()
            stack.callback(process.terminate)
        try:
            for name in turns:
                pipes[name].recv()
            for index in range(arguments.rounds):
                for name in list(turns)[:: -1 if index % 2 else 1]:
                    pipes[name].send(True)
                    turns[name].append(pipes[name].recv())
        except EOFError:
            raise SystemExit(f"the process of {name} failed") from None
    return turns


def summarise(turns: dict[str, list[dict[str, Any]]]) -> dict[str, dict[str, float]]:
    """The gradient's difference is from that of the first contender, relative to its norm."""
    first = torch.from_numpy(next(iter(turns.values()))[0]["gradient"])
    return {
        name: {
            "seconds": statistics.median(each for turn in taken for each in turn["seconds"]),
            "peak": taken[-1]["peak"],
            "loss": taken[0]["loss"],
            "difference": float((torch.from_numpy(taken[0]["gradient"]) - first).norm())
            / float(first.norm()),
        }
        for name, taken in turns.items()
    }


def main(words: Sequence[str]) -> int:
    arguments = parse_arguments(words)
    on_gpu = arguments.device == "cuda"
    results = summarise(take_turns(arguments))
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))

    model = arguments.model or f"Qwen3-0.6B's shape with {arguments.layers} layers"
    print(f"{model}, {arguments.batch} x {arguments.tokens} tokens, forward and backward")
    print(f"{'':16}{'ms':>9}{'tokens/s':>10}{'peak GiB':>10}{'loss':>10}{'gradient differs':>18}")
    for name, result in results.items():
        rate = arguments.batch * arguments.tokens / result["seconds"]
        print(
            f"{name:16}{result['seconds'] * 1e3:9.1f}{rate:10.0f}{result['peak'] / 2**30:10.2f}"
            f"{result['loss']:10.4f}{result['difference']:18.1e}"
        )
    shape = (arguments.model, arguments.layers, arguments.batch, arguments.tokens)
    marks = CPU_MARKS if not on_gpu else CUDA_MARKS if shape == (None, 28, 8, 2048) else {}
    for name, (peer, least, most) in marks.items():
        if name in results and peer in results:
            speed = results[peer]["seconds"] / results[name]["seconds"]
            share = results[name]["peak"] / results[peer]["peak"]
            mark = f"{least}" + (f" in {most:.0%}" if most else "")
            verdict = "met" if speed >= least and (not most or share <= most) else "MISSED"
            print(
                f"{name}: {speed:.2f} over {peer} in {share:.0%} of its memory; {mark}, {verdict}"
            )

    # Stock's own roundings to bf16 add up to a few percent over the layers.
    bound = 0.1 if arguments.dtype == "bf16" else 1e-3
    wrong = [name for name in results if not results[name]["difference"] < bound]
    if wrong:
        print(f"the gradients of {', '.join(wrong)} differ by more than rounding")
    return 1 if wrong else 0
