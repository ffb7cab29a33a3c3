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
ROUNDS = 25
EF_F32, EF_BF16, EF_CPU, EF_CUDA_0 = 1, 2, 0, 0x10000


@dataclass(frozen=True)
class Overhead:
    device: str
    name: str
    seconds: float
    limit: float | None


@dataclass(frozen=True)
class _Burst:
    name: str
    run: Callable[[], object]
    limit: float | None = None
    calls: int = CALLS


def _drain(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def _take_turns(device: str, bursts: list[_Burst]) -> Iterator[Overhead]:
    """A burst lasts about a millisecond, so turns keep a busy moment from hitting one alone."""
    samples: list[list[float]] = [[] for _ in bursts]
    for _ in range(ROUNDS):
        for burst, own in zip(bursts, samples, strict=True):
            _drain(device)
            start = time.perf_counter()
            burst.run()
            own.append((time.perf_counter() - start) / burst.calls)
    _drain(device)
    for burst, own in zip(bursts, samples, strict=True):
        yield Overhead(device, burst.name, statistics.median(own), burst.limit)


def _repeated(function: Callable[..., object], *arguments: object) -> Callable[[], None]:
    def burst() -> None:
        for _ in range(CALLS):
            function(*arguments)

    return burst


def _steps(function: Callable[..., torch.Tensor], *arguments: object) -> Callable[[], None]:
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

    return burst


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
    yield from _take_turns(device, [_Burst("ef_linear from C", repeat, limit)])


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
    bursts = [
        _Burst(f"epifuse.torch.{function.__name__}", _repeated(function, *arguments), 15e-6)
        for function, arguments in calls
    ]
    peers: dict[str, Callable[[], object]] = {
        "torch.nn.functional.linear": lambda: functional.linear(x, weight, bias),
        "torch.nn.functional.cross_entropy": lambda: functional.cross_entropy(x, target),
        "torch.add, one allocation and one launch": lambda: torch.add(x, x),
    }
    bursts += [_Burst(name, _repeated(peer)) for name, peer in peers.items()]
    yield from _take_turns(device, bursts)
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
    bursts = [
        _Burst(f"{name}, with its backward", _steps(*step), calls=STEPS)
        for name, step in steps.items()
    ]
    yield from _take_turns(device, bursts)
    yield from _from_c(device, x, weight, bias, y)
