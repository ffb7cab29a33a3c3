"""The host time of a call on tiny tensors."""

import ctypes
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

import epifuse
import epifuse.torch

M, N, K = 4, 16, 16
CALLS = 100  # in a burst: too few to fill CUDA's launch queue
STEPS = 20  # likewise, with their backward passes
EF_F32, EF_BF16, EF_CPU, EF_CUDA_0 = 1, 2, 0, 0x10000


@dataclass(frozen=True)
class Overhead:
    device: str
    name: str
    seconds: float
    limit: float | None


def _drain(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def _seconds_per_call(device: str, burst: Callable[[], object], calls: int = CALLS) -> float:
    samples = []
    for _ in range(25):
        _drain(device)
        start = time.perf_counter()
        burst()
        samples.append((time.perf_counter() - start) / calls)
    _drain(device)
    return statistics.median(samples)


def _through_python(device: str, function: Callable[..., object], *arguments: object) -> float:
    def burst() -> None:
        for _ in range(CALLS):
            function(*arguments)

    return _seconds_per_call(device, burst)


def _of_a_step(device: str, function: Callable[..., torch.Tensor], *arguments: object) -> float:
    """Forward and backward. As in a model, many calls share the start of one backward pass."""
    arguments = tuple(
        each.detach().requires_grad_(each.is_floating_point())
        if isinstance(each, torch.Tensor)
        else each
        for each in arguments
    )
    inputs = [each for each in arguments if isinstance(each, torch.Tensor) and each.requires_grad]
    upstream = [torch.ones_like(function(*arguments))] * STEPS

    def burst() -> None:
        torch.autograd.grad([function(*arguments) for _ in range(STEPS)], inputs, upstream)

    return _seconds_per_call(device, burst, STEPS)


def _from_c(device: str, *tensors: torch.Tensor) -> Iterator[Overhead]:
    library = ctypes.CDLL(str(Path(epifuse.__file__).parents[1] / "epifuse_call_loop.so"))
    library.ef_last_error.restype = ctypes.c_char_p
    pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]
    kind = (EF_BF16, EF_CUDA_0) if device == "cuda" else (EF_F32, EF_CPU)

    def repeat(calls: int = CALLS) -> None:
        if library.repeat_linear(*pointers, *kind, M, N, K, calls) != 0:
            raise RuntimeError(library.ef_last_error().decode())

    if device == "cuda":
        _drain(device)
        start = time.perf_counter()
        repeat(1)
        _drain(device)
        yield Overhead(device, "first ef_linear, to its end", time.perf_counter() - start, 0.2)
    limit = 8e-6 if device == "cuda" else 1e-6
    yield Overhead(device, "ef_linear from C", _seconds_per_call(device, repeat), limit)


def measure_overheads(device: str) -> Iterator[Overhead]:
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    x, weight, bias, y = (
        torch.randn(shape, device=device, dtype=dtype) for shape in ((M, K), (N, K), (N,), (M, N))
    )
    lse, target = torch.zeros(M, device=device), torch.arange(M, device=device)
    heads = torch.randn(1, 1, M, 64, device=device, dtype=dtype)
    calls: list[tuple[Callable[..., object], tuple[object, ...]]] = [
        (epifuse.torch.linear, (x, weight, bias)),
        (epifuse.torch.linear_softmax, (x, weight, bias)),
        (epifuse.torch.linear_logsumexp, (x, weight, bias)),
        (epifuse.torch.linear_exp, (x, weight, lse, bias)),
        (epifuse.torch.softmax, (x, -1)),
        (epifuse.torch.gated, (x, x)),
        (epifuse.torch.glu, (x,)),
        (epifuse.torch.linear_gated, (x, weight, weight)),
        (epifuse.torch.attention, (heads, heads, heads)),
        (epifuse.torch.scaled_dot_product_attention, (heads, heads, heads)),
        (epifuse.torch.cross_entropy, (x, target)),
        (epifuse.torch.linear_cross_entropy, (x, weight, target)),
    ]
    for function, arguments in calls:
        seconds = _through_python(device, function, *arguments)
        yield Overhead(device, f"epifuse.torch.{function.__name__}", seconds, 15e-6)
    peers: dict[str, Callable[[], object]] = {
        "torch.nn.functional.linear": lambda: functional.linear(x, weight, bias),
        "torch.nn.functional.cross_entropy": lambda: functional.cross_entropy(x, target),
        "torch.add, one allocation and one launch": lambda: torch.add(x, x),
    }
    for name, peer in peers.items():
        yield Overhead(device, name, _through_python(device, peer), None)
    steps: dict[str, tuple[Any, ...]] = {
        "epifuse.torch.linear": (epifuse.torch.linear, x, weight, bias),
        "epifuse.torch.attention": (epifuse.torch.attention, heads, heads, heads),
        "epifuse.torch.cross_entropy": (epifuse.torch.cross_entropy, x, target),
        "epifuse.torch.linear_cross_entropy": (
            epifuse.torch.linear_cross_entropy,
            x,
            weight,
            target,
        ),
        "torch.nn.functional.linear": (functional.linear, x, weight, bias),
        "torch.nn.functional.cross_entropy": (functional.cross_entropy, x, target),
    }
    for name, step in steps.items():
        yield Overhead(device, f"{name}, with its backward", _of_a_step(device, *step), None)
    yield from _from_c(device, x, weight, bias, y)
