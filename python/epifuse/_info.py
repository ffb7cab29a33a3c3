"""The library's version and the devices it can use."""

from dataclasses import dataclass

from . import _native
from ._execution import Path

_MAX_GPUS = 64


@dataclass(frozen=True)
class Device:
    name: str
    isa: str
    processors: int  # usable CPUs, or multiprocessors
    path: Path  # that of a bf16 product
    detail: str

    def __str__(self) -> str:
        summary = f"{self.name}, {self.isa}, {self.processors} processors, {self.path} path"
        notes = [self.detail] if self.detail else []
        if self.path == "general":
            notes.insert(0, "our own plain products need sm_90")
        return f"{summary} ({'; '.join(notes)})" if notes else summary


@dataclass(frozen=True)
class Info:
    version: str
    devices: dict[str, Device]  # "cpu", "cuda:0", ...
    unavailable: dict[str, str]  # the reason for each GPU that is refused, or for "cuda" as a whole

    @property
    def why_no_cuda(self) -> str | None:
        """Why the first GPU cannot be used, or None if it can."""
        return self.unavailable.get("cuda") or self.unavailable.get("cuda:0")

    def __str__(self) -> str:
        lines = [f"epifuse {self.version}"]
        lines += [f"{key}: {device}" for key, device in self.devices.items()]
        lines += [f"{key}: unavailable ({why})" for key, why in self.unavailable.items()]
        return "\n".join(lines)


def info() -> Info:
    """Describes the library and each device. Starts the CUDA driver, if there is one."""
    devices = {"cpu": Device(*_native.describe_device(None))}
    unavailable = {}
    for ordinal in range(_MAX_GPUS):
        try:
            devices[f"cuda:{ordinal}"] = Device(*_native.describe_device(ordinal))
        except RuntimeError as error:
            message = str(error).removeprefix("ef_describe_device: ")
            why_none = message.partition(" is unavailable: ")[2]
            if why_none or message.startswith("there is no CUDA device"):
                if ordinal == 0:
                    unavailable["cuda"] = why_none or message
                break
            # This one is too old, or busy, and the next may do.
            unavailable[f"cuda:{ordinal}"] = message
    return Info(_native.version, devices, unavailable)
