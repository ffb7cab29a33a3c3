"""Each contender of each workload has a process of its own, since some patch classes and each needs
its own peak of memory. All start and compile at once. Then those of one workload after another take
turns on the device, while the rest sleep."""

import contextlib
import gc
import multiprocessing
import os
import resource
import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Any

import torch

from .contenders import build, import_packages, make_step, trained_parameters
from .generation import sample_of_generation
from .workloads import Workload

_CONTEXT = multiprocessing.get_context("spawn")
_CAPTURED = (":graph", ":replayed")
_REHEARSALS_AT_ONCE = 6  # each takes up to 16 GiB of a GPU


@dataclass
class Result:
    seconds: float
    peak: int  # bytes
    loss: float
    difference: float  # of its gradients or logits from the first contender's, over their norm
    first_seconds: float | None = None  # of its first `generate`


def _sample(model: Any, step: Callable[[], float], has_dropout: bool) -> tuple[float, Any]:
    """The loss, and some elements of every gradient. Contenders draw different masks, so a model
    with dropout is compared without it, and is not compiled a second time for that."""
    model.train(not has_dropout)
    with torch.compiler.set_stance("force_eager" if has_dropout else "default"):
        loss = step()
    model.train()
    gradients = [each.grad for each in trained_parameters(model) if each.grad is not None]
    parts = [each.flatten()[:: 1 + each.numel() // 1009].float() for each in gradients]
    return loss, torch.cat(parts).cpu().numpy()


def _print_profile(contender: str, step: Callable[[], float], on_gpu: bool) -> None:
    activity = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[activity.CUDA if on_gpu else activity.CPU]) as profile:
        step()
    column = "self_device_time_total" if on_gpu else "self_cpu_time_total"
    print(f"{contender}, one step: ms, calls, name")
    for event in sorted(profile.key_averages(), key=lambda each: -getattr(each, column))[:30]:
        print(f"{getattr(event, column) / 1e3:9.3f}{event.count:6} {event.key[:100]}", flush=True)


def _compiles_generation(workload: Workload, contender: str) -> bool:
    return workload.cache == "static" and contender == "stock"


def _ready(workload: Workload, contender: str) -> tuple[Any, Callable[[], float]]:
    model = build(workload, contender)
    gc.collect()  # Unsloth's comes from another model, which must not count in its peak
    step = make_step(model, workload, contender)
    if _compiles_generation(workload, contender):
        step()
    if workload.new_tokens:  # otherwise the first step is timed too, in its turn
        return model, step
    # A GPU has no room for all the eager steps at once.
    if ":" in contender or contender == "unsloth" or workload.device == "cpu":
        for _ in range(3 if contender.endswith(_CAPTURED) else 1):
            step()
        _release(model, contender)
    return model, step


def _release(model: Any, contender: str) -> None:
    if not contender.endswith(_CAPTURED):  # a graph keeps its memory
        model.zero_grad()
        torch.cuda.empty_cache()


def _rehearse(workload: Workload, contender: str) -> None:
    """Compiles what does not depend on the count of layers, in little memory, and keeps none."""
    shallow = replace(workload, config={**(workload.config or {}), "num_hidden_layers": 2})
    make_step(build(shallow, contender), shallow, contender)()
    gc.collect()
    torch.cuda.empty_cache()


def _time(step: Callable[[], float], clock: Callable[[], float]) -> float:
    start = clock()
    step()
    return clock() - start


def _work(
    workload: Workload, contender: str, arguments: Namespace, pipe: Connection, room: Any
) -> None:
    on_gpu, is_captured = workload.device == "cuda", contender.endswith(_CAPTURED)
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    if arguments.cpu_time:
        torch.set_num_threads(1)
    early = None
    compiles_whole = contender.endswith((":whole", ":replayed", "unsloth"))
    if compiles_whole or _compiles_generation(workload, contender):
        early = _ready(workload, contender)
    elif contender.endswith((":layers", "liger")) and workload.config is not None:
        with room:
            _rehearse(workload, contender)
    else:
        import_packages(workload)
    pipe.send(None)

    pipe.recv()
    model, step = early or _ready(workload, contender)
    pipe.send(None)
    first = None
    while True:
        is_last = pipe.recv()
        if workload.new_tokens and first is None and not early:
            first = _time(step, clock)
        if workload.new_tokens:
            loss, sample = sample_of_generation(model, workload)
        else:
            loss, sample = _sample(model, step, workload.dropout)
        if on_gpu and not is_captured:
            torch.cuda.reset_peak_memory_stats()
        # A GPU slows down at its power limit, so a turn must last long enough to get there.
        seconds: list[float] = []
        while not seconds or (on_gpu and sum(seconds) < arguments.seconds):
            seconds.append(_time(step, clock))
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        peak = torch.cuda.max_memory_allocated() if on_gpu else resident
        if is_last and arguments.profile:
            _print_profile(contender, step, on_gpu)
        _release(model, contender)
        pipe.send(
            {"seconds": seconds, "peak": peak, "loss": loss, "sample": sample, "first": first}
        )


def _summarise(turns: list[dict[str, Any]], first: dict[str, Any]) -> Result:
    sample, standard = (torch.from_numpy(each["sample"]) for each in (turns[0], first))
    return Result(
        statistics.median(each for turn in turns for each in turn["seconds"]),
        turns[-1]["peak"],
        turns[0]["loss"],
        float((sample - standard).norm() / standard.norm()),
        turns[0]["first"],
    )


class _Contenders:
    """The processes of one workload. One that fails prints why, and has no result."""

    def __init__(self, workload: Workload, arguments: Namespace, room: Any) -> None:
        self._pipes: dict[str, Connection] = {}
        self._processes = {}
        for name in workload.contenders:
            self._pipes[name], theirs = _CONTEXT.Pipe()
            given = (workload, name, arguments, theirs, room)
            self._processes[name] = _CONTEXT.Process(target=_work, args=given)
            self._processes[name].start()
            theirs.close()

    def _send(self, name: str, message: object) -> None:
        with contextlib.suppress(BrokenPipeError):  # which the answer will show
            self._pipes[name].send(message)

    def _receive(self, name: str) -> Any:
        try:
            return self._pipes[name].recv()
        except (EOFError, ConnectionResetError):
            del self._pipes[name]

    def wait(self, deadline: float) -> None:
        for name in list(self._pipes):
            if not self._pipes[name].poll(max(deadline - time.monotonic(), 0)):
                print(f"{name} has not compiled in time", flush=True)
                self._processes[name].terminate()
            self._receive(name)

    def take_turns(self, rounds: int) -> dict[str, Result]:
        turns: dict[str, list[dict[str, Any]]] = {name: [] for name in self._pipes}
        for name in turns:
            self._send(name, None)
        for name in turns:
            self._receive(name)
        for index in range(rounds):
            for name in list(self._pipes)[:: -1 if index % 2 else 1]:
                self._send(name, index + 1 == rounds)
                turns[name].append(self._receive(name))
        finished = [turns[name] for name in self._pipes]
        return {name: _summarise(turns[name], finished[0][0]) for name in self._pipes}

    def end(self) -> None:
        for process in self._processes.values():
            process.terminate()
        for process in self._processes.values():
            process.join()  # so that the next workload finds its memory free


def measure(workloads: list[Workload], arguments: Namespace) -> Iterator[dict[str, Result]]:
    """The results of each workload in turn."""
    # As in the other rows, freed memory stays in the heap so that page faults are not timed.
    os.environ.update(MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(2**40))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the processes fill the cores
    start, room = time.monotonic(), _CONTEXT.Semaphore(_REHEARSALS_AT_ONCE)
    with contextlib.ExitStack() as stack:
        groups = []
        for workload in workloads:
            groups.append(_Contenders(workload, arguments, room))
            stack.callback(groups[-1].end)
        for group in groups:
            group.wait(start + arguments.compile_seconds)
        print(f"started and compiled in {time.monotonic() - start:.0f} s", flush=True)
        for group in groups:
            results = group.take_turns(arguments.rounds)
            group.end()
            yield results
