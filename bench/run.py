"""A whole run: the chosen rows on each device, printed as they end."""

import json
import re
from argparse import Namespace
from dataclasses import asdict
from typing import Any

import torch

import epifuse

from . import report
from .ceilings import Ceilings, measure_ceilings
from .drawn import draw_rows
from .marks import Row
from .measure import OURS, Result, describe_failure, measure
from .overheads import Overhead, measure_overheads
from .peers import COMPILING, PEERS
from .rows import CARDS, EXTRA, MARKED, SWEEP, TENFOLD
from .warm import warm_caches


class Run:
    def __init__(self, arguments: Namespace) -> None:
        self.arguments = arguments
        self.info = epifuse.info()
        self.ceilings: dict[str, Ceilings] = {}
        self.results: list[Result] = []
        self.overheads: list[Overhead] = []

    def is_chosen(self, name: str) -> bool:
        if any(re.search(pattern, name) for pattern in self.arguments.skip_row):
            return False
        patterns = self.arguments.row
        return not patterns or any(re.search(pattern, name) for pattern in patterns)

    def peers_of(self, row: Row) -> list[str]:
        peers = self.arguments.peer or row.peers
        return [name for name in peers if name not in self.arguments.skip_peer]

    def save(self) -> None:
        if not self.arguments.json:
            return
        document: dict[str, Any] = {
            "epifuse": asdict(self.info),
            "torch": torch.__version__,
            "threads": torch.get_num_threads(),
            "ceilings": {device: asdict(each) for device, each in self.ceilings.items()},
            "rows": [asdict(result) for result in self.results],
            "overheads": [asdict(overhead) for overhead in self.overheads],
        }
        self.arguments.json.write_text(json.dumps(document, indent=1) + "\n")

    def record(self, result: Result) -> None:
        self.results.append(result)
        print(report.format_result(result), flush=True)
        self.save()  # after each row, so that a run that is cut short leaves its figures

    def run_rows(self, device: str) -> None:
        sets = {"marked": MARKED, "extra": EXTRA, "all": MARKED + EXTRA, "sweep": SWEEP}
        sets |= {"drawn": draw_rows(self.arguments.seed), "tenfold": TENFOLD, "cards": CARDS}
        rows = [row for row in sets[self.arguments.set] if row.device == device]
        rows = [row for row in rows if self.is_chosen(row.name)]
        if not rows:
            return
        slow = [(row, peer) for row in rows for peer in self.peers_of(row) if peer in COMPILING]
        if min(self.arguments.jobs, len(slow)) > 1:
            warm_caches(slow, self.arguments.jobs)
        seconds = self.arguments.seconds or (0.01 if self.arguments.set == "sweep" else None)
        if not self.arguments.no_ceilings:
            self.ceilings[device] = measure_ceilings(device, seconds)
            print(report.format_ceilings(self.ceilings[device]))
        print(report.HEADER, flush=True)
        for before, row in zip([None, *rows], rows, strict=False):
            self.record(measure(row, self.peers_of(row), self.ceilings.get(device), seconds))
            if row.growth and before and before.operator == row.operator and not before.growth:
                print(report.format_growth(self.results[-2], self.results[-1], row.growth))

    def run_overheads(self, device: str) -> None:
        if self.arguments.set not in ("marked", "all") or not self.is_chosen("overheads"):
            return
        try:
            for overhead in measure_overheads(device):
                self.overheads.append(overhead)
                print(report.format_overhead(overhead), flush=True)
        except Exception as error:
            self.record(Result(device, "overheads", failures={OURS: describe_failure(error)}))
        self.save()


def run(arguments: Namespace) -> int:
    """Returns the exit status: 1 if one of our calls failed or was wrong. A missed mark is 0."""
    if unknown := {*arguments.peer, *arguments.skip_peer} - PEERS.keys():
        raise SystemExit(f"no peer {', '.join(unknown)}; there are {', '.join(PEERS)}")
    torch.set_num_threads(arguments.threads)
    state = Run(arguments)
    print(f"{state.info}\nPyTorch {torch.__version__}, {arguments.threads} threads")
    has_cuda = "cuda:0" in state.info.devices and torch.cuda.is_available()
    if arguments.device == "cuda" and not has_cuda:
        raise SystemExit("no CUDA device that both epifuse and PyTorch can use")

    present = ["cuda", "cpu"] if has_cuda else ["cpu"]
    with epifuse.options(force_general=arguments.force_general):
        for device in [arguments.device] if arguments.device else present:
            print(f"\n== {device} ==", flush=True)
            state.run_rows(device)
            state.run_overheads(device)
    if not state.results and not state.overheads:
        raise SystemExit("no row matches")
    print(f"\n{report.format_summary(state.results, state.overheads)}")
    return int(any(OURS in result.failures for result in state.results))
