"""One row: set up the contenders, check them, time them, and judge the marks."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

import epifuse

from .accuracy import Expected, largest_error
from .ceilings import Ceilings
from .peers import BARE, PEERS
from .problems import PROBLEMS, Contender, Problem
from .rows import Mark, Row
from .timing import median_seconds

OURS = "epifuse"


@dataclass(frozen=True)
class Verdict:
    mark: float
    over: str
    ratio: float | None  # None if the peer did not run
    met: bool | None
    without: list[str]  # peers that might have been the best, but did not run


@dataclass
class Result:
    device: str
    name: str
    seconds: dict[str, float] = field(default_factory=dict)  # by contender, like the next two
    errors: dict[str, float] = field(default_factory=dict)  # in the units of accuracy.py
    failures: dict[str, str] = field(default_factory=dict)
    best_peer: str | None = None
    ratio: float | None = None  # the best peer's time over ours
    verdicts: list[Verdict] = field(default_factory=list)
    ceiling: str | None = None
    share_of_ceiling: float | None = None
    path: str = ""
    kernels: list[str] = field(default_factory=list)
    workspace_size: int = 0


def describe_failure(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


@functools.cache
def _is_avx2_epyc() -> bool:
    processor = Path("/proc/cpuinfo").read_text()
    return "AMD EPYC" in processor and "avx512f" not in processor


def _judge(mark: Mark, result: Result, absent: list[str]) -> Verdict:
    if mark.only_on_avx2_epyc and not _is_avx2_epyc():
        mark = Mark(1.0)
    peer = result.best_peer if mark.over == "best" else mark.over
    if peer is None or peer not in result.seconds:
        return Verdict(mark.ratio, mark.over, None, None, [])
    ratio = result.seconds[peer] / result.seconds[OURS]
    without = absent if mark.over == "best" else []
    return Verdict(mark.ratio, mark.over, ratio, ratio >= mark.ratio, without)


def _prepare_peers(
    problem: Problem, expected: list[Expected], peers: Sequence[str], result: Result
) -> tuple[dict[str, Contender], set[str]]:
    """The peers that work, and those that have no way to run the problem."""
    ready, inapplicable = {}, set()
    for name in peers:
        try:
            contender = PEERS[name](problem)
            if contender is None:
                inapplicable.add(name)
                continue
            outputs = contender()
            if name != BARE:  # peers get slack: they round logits to 16 bits
                result.errors[name] = largest_error(outputs, expected, slack=8)
            ready[name] = contender
        except Exception as error:
            result.failures[name] = describe_failure(error)
    return ready, inapplicable


def _measure(
    row: Row, peers: Sequence[str], ceilings: Ceilings | None, seconds: float | None, result: Result
) -> None:
    torch.manual_seed(0)
    problem = PROBLEMS[row.operator](row)
    ours = problem.ours(*problem.inputs)
    with epifuse.trace() as calls:
        outputs = ours()
    result.path = "general" if any(call.path == "general" for call in calls) else "tuned"
    result.kernels = list(dict.fromkeys(name for call in calls for name in call.kernels))
    result.workspace_size = max(call.workspace_size for call in calls)
    moved_bytes = sum(tensor.nbytes for tensor in (*problem.inputs, *outputs))
    expected = problem.expected()
    result.errors[OURS] = largest_error(outputs, expected, slack=1)

    ready, inapplicable = _prepare_peers(problem, expected, peers, result)
    result.seconds = median_seconds(row.device, {OURS: ours, **ready}, seconds)

    if ranked := [name for name in ready if name != BARE]:
        result.best_peer = min(ranked, key=result.seconds.__getitem__)
        result.ratio = result.seconds[result.best_peer] / result.seconds[OURS]
    absent = [name for name in row.peers if name not in {BARE, *ready, *inapplicable}]
    result.verdicts = [_judge(mark, result, absent) for mark in row.marks]
    if ceilings:
        least, result.ceiling = ceilings.least_seconds(problem.flops, moved_bytes)
        result.share_of_ceiling = least / result.seconds[OURS]


def measure(
    row: Row, peers: Sequence[str], ceilings: Ceilings | None, seconds: float | None
) -> Result:
    """Never raises: a failure is part of the result, and later rows still run."""
    result = Result(row.device, row.name)
    try:
        _measure(row, peers, ceilings, seconds, result)
    except Exception as error:
        result.failures[OURS] = describe_failure(error)
    return result
