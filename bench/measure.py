"""One row: set up the contenders, check them, time them, and judge the marks."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

import epifuse

from .accuracy import Expected, largest_error
from .ceilings import Ceilings
from .marks import AnyMark, Mark, MemoryMark, RateMark, Row
from .operators import PROBLEMS
from .peers import APPROXIMATE, PEERS, REFERENCES
from .problems import Contender, Problem
from .timing import median_seconds

OURS = "epifuse"


@dataclass(frozen=True)
class Verdict:
    mark: float
    over: str
    ratio: float | None  # None if the peer did not run
    met: bool | None
    without: list[str]  # peers that might have been the best, but did not run
    memory: bool = False  # then `mark` is an upper limit, and `over` may be "MiB"


@dataclass
class Result:
    device: str
    name: str
    operator: str = ""
    shape: tuple[int, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    flops: float = 0
    moved_bytes: int = 0
    seconds: dict[str, float] = field(default_factory=dict)  # by contender, like the next three
    peak_bytes: dict[str, int] = field(default_factory=dict)  # beyond inputs and outputs; CUDA only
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
    saved_size: int = 0


def describe_failure(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


@functools.cache
def _is_avx2_epyc() -> bool:
    processor = Path("/proc/cpuinfo").read_text()
    return "AMD EPYC" in processor and "avx512f" not in processor


def _judge_memory(mark: MemoryMark, result: Result) -> Verdict:
    ours = result.peak_bytes.get(OURS)
    unit = 2**20 if mark.over is None else result.peak_bytes.get(mark.over)
    ratio = ours / unit if ours is not None and unit else None
    met = None if ratio is None else ratio <= mark.limit
    return Verdict(mark.limit, mark.over or "MiB", ratio, met, [], memory=True)


def _judge_rate(mark: RateMark, result: Result) -> Verdict:
    rate = result.flops / result.seconds[OURS] / 1e12
    is_imitated = epifuse.info().devices["cuda:0"].detail.startswith("imitated")
    met = rate >= mark.teraflops if is_imitated else None
    return Verdict(mark.teraflops, "TFLOP/s", rate, met, [])


def _judge(mark: AnyMark, result: Result, absent: list[str]) -> Verdict:
    if isinstance(mark, RateMark):
        return _judge_rate(mark, result)
    if isinstance(mark, MemoryMark):
        return _judge_memory(mark, result)
    if mark.only_on_avx2_epyc and not _is_avx2_epyc():
        mark = Mark(1.0)
    peer = result.best_peer if mark.over == "best" else mark.over
    if peer is None or peer not in result.seconds:
        return Verdict(mark.ratio, mark.over, None, None, [])
    ratio = result.seconds[peer] / result.seconds[OURS]
    without = absent if mark.over == "best" else []
    return Verdict(mark.ratio, mark.over, ratio, ratio >= mark.ratio, without)


def _peak_bytes(contender: Contender) -> int:
    """What a call takes from PyTorch's CUDA allocator at most, beyond its outputs."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    outputs = sum(output.nbytes for output in contender())
    return max(0, torch.cuda.max_memory_allocated() - before - outputs)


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
            contender = as_called(problem.row, contender)
            outputs = contender()
            if name not in REFERENCES:  # peers get slack: they round logits to 16 bits
                slack = math.inf if name in APPROXIMATE else 8
                result.errors[name] = largest_error(outputs, expected, slack)
            ready[name] = contender
        except Exception as error:
            result.failures[name] = describe_failure(error)
    return ready, inapplicable


def _within(context: Callable[[], AbstractContextManager[Any]], contender: Contender) -> Contender:
    def run() -> Sequence[torch.Tensor]:
        with context():
            return contender()

    return run


def as_called(row: Row, contender: Contender) -> Contender:
    """Each call enters autocast anew, and so casts the weights, as a training step does."""
    if not row.options.get("autocast"):
        return contender
    return _within(lambda: torch.autocast(row.device, torch.bfloat16), contender)


def _measure(
    row: Row, peers: Sequence[str], ceilings: Ceilings | None, seconds: float | None, result: Result
) -> None:
    torch.manual_seed(0)
    problem = PROBLEMS[row.operator](row)
    ours = as_called(row, problem.ours(*problem.our_inputs()))
    if row.options.get("general"):
        ours = _within(lambda: epifuse.options(force_general=True), ours)
    with epifuse.trace() as calls:
        outputs = [torch.as_tensor(each) for each in ours()]
    result.path = "general" if any(call.path == "general" for call in calls) else "tuned"
    result.kernels = list(dict.fromkeys(name for call in calls for name in call.kernels))
    result.workspace_size = max(call.workspace_size for call in calls)
    result.saved_size = max(call.saved_size for call in calls)
    problem.moved_bytes = sum(tensor.nbytes for tensor in (*problem.inputs, *outputs))
    problem.moved_bytes -= problem.unread_bytes
    result.flops, result.moved_bytes = problem.flops, problem.moved_bytes
    expected = problem.expected()
    if row.options.get("autocast"):
        expected = [replace(each, rounded_to=torch.bfloat16) for each in expected]
    result.errors[OURS] = largest_error(outputs, expected, slack=1)

    ready, inapplicable = _prepare_peers(problem, expected, peers, result)
    result.seconds = median_seconds(row.device, {OURS: ours, **ready}, seconds)

    ranked = [name for name in ready if name not in REFERENCES]
    if row.device == "cuda":
        result.peak_bytes = {OURS: _peak_bytes(ours)}
        result.peak_bytes |= {name: _peak_bytes(ready[name]) for name in ranked}
    if ranked:
        result.best_peer = min(ranked, key=result.seconds.__getitem__)
        result.ratio = result.seconds[result.best_peer] / result.seconds[OURS]
    absent = [name for name in row.peers if name not in {*REFERENCES, *ready, *inapplicable}]
    result.verdicts = [_judge(mark, result, absent) for mark in row.marks]
    if ceilings:
        least, result.ceiling = ceilings.least_seconds(problem.flops, problem.moved_bytes)
        result.share_of_ceiling = least / result.seconds[OURS]


def measure(
    row: Row, peers: Sequence[str], ceilings: Ceilings | None, seconds: float | None
) -> Result:
    """Never raises: a failure is part of the result, and later rows still run."""
    result = Result(row.device, row.name, row.operator, row.shape, row.options)
    try:
        _measure(row, peers, ceilings, seconds, result)
    except Exception as error:
        result.failures[OURS] = describe_failure(error)
    return result
