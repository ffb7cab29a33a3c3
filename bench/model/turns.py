"""Each contender has a process of its own, since some patch classes and each needs its own peak of
memory. They start and compile at once, and then take turns on the device."""

import contextlib
import multiprocessing
import os
import resource
import statistics
import time
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch

from .contenders import build, make_step, trained_parameters
from .workloads import Workload


@dataclass
class Result:
    seconds: float
    peak: int  # bytes
    loss: float
    difference: float  # of its gradients from the first contender's, relative to their norm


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


def _work(workload: Workload, contender: str, arguments: Namespace, pipe: Connection) -> None:
    on_gpu, is_captured = workload.device == "cuda", contender.endswith((":graph", ":replayed"))
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    if arguments.cpu_time:
        torch.set_num_threads(1)
    model = build(workload, contender)
    step = make_step(model, workload, contender)

    def release() -> None:
        if not is_captured:  # a graph keeps its memory
            model.zero_grad()
            torch.cuda.empty_cache()

    if ":" in contender or not on_gpu:  # a GPU has no room for all the eager steps at once
        for _ in range(3 if is_captured else 1):
            step()
        release()
    pipe.send(None)
    while True:
        is_last = pipe.recv()
        loss, gradient = _sample(model, step, workload.dropout)
        if on_gpu and not is_captured:
            torch.cuda.reset_peak_memory_stats()
        # A GPU slows down at its power limit, so a turn must last long enough to get there.
        seconds: list[float] = []
        while not seconds or (on_gpu and sum(seconds) < arguments.seconds):
            start = clock()
            step()
            seconds.append(clock() - start)
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        peak = torch.cuda.max_memory_allocated() if on_gpu else resident
        if is_last and arguments.profile:
            _print_profile(contender, step, on_gpu)
        release()
        pipe.send({"seconds": seconds, "peak": peak, "loss": loss, "gradient": gradient})


def _summarise(turns: list[dict[str, Any]], first: dict[str, Any]) -> Result:
    gradient, standard = (torch.from_numpy(each["gradient"]) for each in (turns[0], first))
    return Result(
        statistics.median(each for turn in turns for each in turn["seconds"]),
        turns[-1]["peak"],
        turns[0]["loss"],
        float((gradient - standard).norm() / standard.norm()),
    )


def take_turns(workload: Workload, arguments: Namespace) -> dict[str, Result]:
    """A contender whose process fails prints why, and has no result."""
    # As in the other rows, freed memory stays in the heap so that page faults are not timed.
    os.environ.update(MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(2**40))
    context = multiprocessing.get_context("spawn")
    pipes: dict[str, Connection] = {}
    turns: dict[str, list[dict[str, Any]]] = {name: [] for name in workload.contenders}

    def receive(name: str) -> Any:
        try:
            return pipes[name].recv()
        except EOFError:
            del pipes[name]

    with contextlib.ExitStack() as stack:
        for name in turns:
            pipes[name], theirs = context.Pipe()
            process = context.Process(target=_work, args=(workload, name, arguments, theirs))
            process.start()
            theirs.close()
            stack.callback(process.join)  # so that the next workload finds its memory free
            stack.callback(process.terminate)
        for name in turns:
            receive(name)
        for index in range(arguments.rounds):
            for name in list(pipes)[:: -1 if index % 2 else 1]:
                pipes[name].send(index + 1 == arguments.rounds)
                turns[name].append(receive(name))
    return {name: _summarise(turns[name], turns[next(iter(pipes))][0]) for name in pipes}
