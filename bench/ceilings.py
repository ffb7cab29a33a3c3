"""What the machine can do at best, measured in the same run as the rows."""

from contextlib import suppress
from dataclasses import dataclass

import torch

from .marks import cpu, gpu
from .operators.linear import Linear
from .peers import PEERS
from .timing import median_seconds


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float  # of a large copy, reads and writes together
    flops_per_second: float  # of the fastest contender on a large square product

    def least_seconds(self, flops: float, moved_bytes: int) -> tuple[float, str]:
        """The time of a row at the ceiling that bounds it, and that ceiling's name."""
        return max(
            (flops / self.flops_per_second, "flops"), (moved_bytes / self.bytes_per_second, "copy")
        )


def measure_copy(device: str, seconds: float | None) -> float:
    source = torch.rand(2**28 if device == "cuda" else 2**26, device=device)
    target = torch.empty_like(source)
    copy = median_seconds(device, {"copy": lambda: target.copy_(source)}, seconds)["copy"]
    return 2 * source.nbytes / copy


def measure_ceilings(device: str, seconds: float | None) -> Ceilings:
    copy = measure_copy(device, seconds)
    row = gpu("linear", (8192,) * 3, ("bare",)) if device == "cuda" else cpu("linear", (2048,) * 3)
    problem = Linear(row)
    contenders = {"epifuse": problem.ours(*problem.inputs)}
    for name in row.peers:
        with suppress(ImportError):
            if contender := PEERS[name](problem):
                contenders[name] = contender
    fastest = min(median_seconds(device, contenders, seconds).values())
    return Ceilings(copy, problem.flops / fastest)
