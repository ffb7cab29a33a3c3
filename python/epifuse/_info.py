"""The library's version and the devices it can use."""

import itertools
from dataclasses import dataclass

from . import _native
from ._execution import Path


@dataclass(frozen=True)
class Device:
    name: str
    isa: str
    processors: int  # usable CPUs, or multiprocessors
    path: Path  # that of a bf16 product
    detail: str

    def __str__(self) -> str:
        summary = f"{self.name}, {self.isa}, {self.processors} processors, {self.path} path"
        return f"{summary} ({self.detail})" if self.detail else summary


@dataclass(frozen=True)
class Info:
    version: str
    devices: dict[str, Device]  # "cpu", "cuda:0", ...
    why_no_cuda: str | None

    def __str__(self) -> str:
        lines = [f"epifuse {self.version}"]
        lines += [f"{key}: {device}" for key, device in self.devices.items()]
        if self.why_no_cuda:
            lines.append(f"cuda: unavailable ({self.why_no_cuda})")
        return "\n".join(lines)


def info() -> Info:
    """Describes the library and each usable device. Starts the CUDA driver, if there is one."""
    devices = {"cpu": Device(*_native.describe_device(None))}
    why_no_cuda = None
    for ordinal in itertools.count():
        try:
            devices[f"cuda:{ordinal}"] = Device(*_native.describe_device(ordinal))
        except RuntimeError as error:
            why_no_cuda = str(error) if ordinal == 0 else None
            break
    return Info(_native.version, devices, why_no_cuda)
