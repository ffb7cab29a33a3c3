"""Where the kernels run. A model may move after it is patched, so each call asks."""

import functools

import torch

from .._info import info

_gpus = functools.cache(lambda: info().devices)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _gpu_path(index: int | None) -> str | None:
    gpu = _gpus().get(f"cuda:{torch.cuda.current_device() if index is None else index}")
    return gpu.path if gpu else None


def path(device: torch.device) -> str | None:
    """ "tuned", "general", or None if the library cannot use the device."""
    if device.type == "cuda":
        found: str | None = _gpu_path(device.index)
        return found
    return "tuned" if device.type == "cpu" else None
