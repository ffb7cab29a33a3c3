"""Times a training step, forward and backward, or a `generate` of whole transformers models."""

import argparse
import importlib.util
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import torch

import epifuse

from ..report import format_outcome
from .contenders import DTYPES, MODES, PACKAGES, PATCHES
from .turns import Result, measure
from .workloads import EAGER, WORKLOADS, Workload


def parse_arguments(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench model", description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--workload", nargs="+", choices=WORKLOADS, help="default: all that are for the device")
    add("--model", help="a hub name or a folder, in place of a workload")
    add(
        "--dtype",
        choices=DTYPES,
        help="this and the next five change a workload, and void its mark",
    )
    add("--layers", type=int)
    add("--batch", type=int)
    add("--tokens", type=int, help="in each sequence")
    add("--new-tokens", type=int, help="generate so many after those, in place of training")
    add("--lora-rank", type=int)
    patches = "; ".join(f"{name}: {text}" for name, text in PATCHES.items())
    modes = "; ".join(f"NAME:{name} {text}" for name, text in MODES.items())
    add("--contender", nargs="+", metavar="NAME", help=f"{patches}. {modes}")
    add("--rounds", type=int, default=3, help="turns of each contender")
    add("--seconds", type=float, default=1.0, help="the least length of a turn on a GPU")
    add("--compile-seconds", type=float, default=3600, help="after which a contender is dropped")
    add("--cpu-time", action="store_true", help="use one thread, and count its time on the CPU")
    add("--profile", action="store_true", help="list each contender's costliest kernels")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    arguments = parser.parse_args(words)

    if arguments.device == "cuda" and arguments.cpu_time:
        parser.error("--cpu-time needs --device cpu")
    if arguments.model and (arguments.workload or arguments.layers):
        parser.error("--model takes neither --workload nor --layers")
    for contender in arguments.contender or ():
        name, _, mode = contender.partition(":")
        if name not in PATCHES or mode not in ("", *MODES):
            parser.error(f"there is no contender {contender}")
    return arguments


def choose_workloads(arguments: argparse.Namespace) -> Iterator[tuple[str, Workload]]:
    usual = {name: each for name, each in WORKLOADS.items() if each.device == arguments.device}
    chosen = {name: WORKLOADS[name] for name in arguments.workload or usual}
    if arguments.model:
        first = next(iter(usual.values()))
        chosen = {
            arguments.model: replace(
                first,
                title=arguments.model,
                model=arguments.model,
                config=None,
                contenders=EAGER,
                mark=None,
            )
        }
    for name, workload in chosen.items():
        fields = ("device", "dtype", "batch", "tokens", "new_tokens", "lora_rank")
        changes = {key: vars(arguments)[key] for key in fields if vars(arguments)[key] is not None}
        if arguments.layers:
            changes["config"] = {**(workload.config or {}), "num_hidden_layers": arguments.layers}
        changed = replace(workload, **changes)
        yield name, changed if changed == workload else replace(changed, mark=None)


def is_installed(contender: str) -> bool:
    package = PACKAGES.get(contender.partition(":")[0])
    return package is None or importlib.util.find_spec(package) is not None


def is_ours(contender: str) -> bool:
    return contender.startswith("epifuse")


def compare(workload: Workload, results: dict[str, Result]) -> tuple[str | None, float | None]:
    """The best peer, and its time over ours."""
    ours = next(filter(is_ours, workload.contenders))
    peers = [name for name in results if not is_ours(name)]
    if ours not in results or not peers:
        return None, None
    best = min(peers, key=lambda name: results[name].seconds)
    return best, results[best].seconds / results[ours].seconds


def judge(workload: Workload, results: dict[str, Result]) -> Iterator[str]:
    """The first of our contenders has the mark. Compiled, it must lose to neither part."""
    ours, *compiled = filter(is_ours, workload.contenders)
    best, speed = compare(workload, results)
    if speed is None:
        return
    absent = [name for name in workload.contenders if name not in results and not is_ours(name)]
    without = f", without {' and '.join(absent)}" if absent else ""
    mark = f"; {workload.mark}: {format_outcome(speed >= workload.mark)}" if workload.mark else ""
    yield f"{ours}: {speed:.2f} over {best}{without}{mark}"
    if not workload.mark:
        return
    if workload.first_seconds and (first := results[ours].first_seconds):
        limit = workload.first_seconds
        yield f"{ours}: {first:.1f} s for the first call; {limit}: {format_outcome(first <= limit)}"
    if workload.memory_of in results:
        share = results[ours].peak / results[workload.memory_of].peak
        outcome = format_outcome(share <= 1)
        yield f"{ours}: {share:.0%} of {workload.memory_of}'s memory; 100%: {outcome}"
    elif workload.memory_of:
        yield f"{ours}: memory not judged without {workload.memory_of}"
    for name in compiled:
        parts = ours, name.replace("epifuse", "stock")
        if all(each in results for each in (name, *parts)):
            speed = min(results[each].seconds for each in parts) / results[name].seconds
            outcome = format_outcome(speed >= 1)
            yield f"{name}: {speed:.2f} over the faster of its parts; 1.0: {outcome}"


def report(workload: Workload, results: dict[str, Result]) -> None:
    differs = "logits differ" if workload.new_tokens else "gradient differs"
    print(f"{'':16}{'ms':>9}{'tokens/s':>10}{'peak GiB':>10}{'loss':>10}{differs:>18}")
    for name, result in results.items():
        rate = workload.batch * (workload.new_tokens or workload.tokens) / result.seconds
        print(
            f"{name:16}{result.seconds * 1e3:9.1f}{rate:10.0f}{result.peak / 2**30:10.2f}"
            f"{result.loss:10.4f}{result.difference:18.1e}"
        )


def main(words: Sequence[str]) -> int:
    """Returns the exit status: 1 if a contender failed or was wrong. A missed mark is 0."""
    arguments = parse_arguments(words)
    chosen = dict(choose_workloads(arguments))
    runs = [
        replace(each, contenders=(*(arguments.contender or filter(is_installed, each.contenders)),))
        for each in chosen.values()
    ]
    rows, status = [], 0
    for results, run, name in zip(measure(runs, arguments), runs, chosen, strict=True):
        workload = chosen[name]
        more = f" + {workload.new_tokens}" if workload.new_tokens else ""
        print(f"\n{name}: {workload.batch} x {workload.tokens}{more} tokens in {workload.dtype}")
        report(workload, results)
        # Stock's own roundings to bf16 add up to a few percent over the layers.
        bound = 0.1 if workload.dtype == "bf16" or workload.in_trainer else 1e-3
        right = {each: result for each, result in results.items() if result.difference < bound}
        for line in judge(workload, right):
            print(line)
        for each in run.contenders:
            if each not in right:
                print(f"{each} {'has wrong results' if each in results else 'failed'}")
                status = 1
        best, ratio = compare(workload, right)
        row = {"name": name, "device": workload.device, "best_peer": best, "ratio": ratio}
        row["title"] = (
            f"{workload.title}, {workload.batch} \N{MULTIPLICATION SIGN} {workload.tokens:,}{more}"
        )
        sys.stdout.flush()
        rows.append({**row, "contenders": {each: asdict(right[each]) for each in right}})
        if arguments.json:
            document = {"epifuse": asdict(epifuse.info()), "rows": rows}
            arguments.json.write_text(json.dumps(document, indent=1) + "\n")
    return status
