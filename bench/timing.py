"""Median times of contenders that take turns, so that drift in clocks and load hits all alike."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

Contenders = Mapping[str, Callable[[], object]]


def _turns(contenders: Contenders, round_index: int) -> Iterator[tuple[str, Callable[[], object]]]:
    """Each round starts one further on, and every other one runs backwards."""
    items = list(contenders.items())
    start = round_index // 2 % len(items)
    items = items[start:] + items[:start]
    return reversed(items) if round_index % 2 else iter(items)


def _wait_until_idle() -> None:
    """Lets the workers of the last contender stop spinning: they would take cores from the next."""
    pause = 0.005
    for _ in range(400):
        used = time.process_time()
        time.sleep(pause)
        if time.process_time() - used < pause / 10:
            return
    raise RuntimeError("some threads never stop spinning; unset OMP_WAIT_POLICY")


def _time_cpu(contenders: Contenders, seconds: float) -> dict[str, list[float]]:
    """A turn is one call that wakes the contender's threads, then timed calls back to back."""
    rounds = max(5, round(10 * seconds))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for round_index in range(rounds):
        for name, run in _turns(contenders, round_index):
            _wait_until_idle()
            run()
            end = time.perf_counter() + seconds / rounds
            while True:
                start = time.perf_counter()
                run()
                stop = time.perf_counter()
                samples[name].append(stop - start)
                if stop > end:
                    break
    return samples


class _DeviceTimer:
    """Times calls by events, from a cold L2, with all their launches enqueued before they start.

    That cannot be done for a call that reads a value back or fills the launch queue. If it is long,
    or no head start helps, its waits are taken to be part of its cost.
    """

    AMPLE_START = 3_000_000  # device cycles
    LONGEST_START = 50_000_000
    LONG_CALL = 5.0  # milliseconds

    def __init__(self) -> None:
        cache_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
        self.flush = torch.empty(4 * cache_bytes, dtype=torch.uint8, device="cuda")
        self.head_start = 200_000  # device cycles
        self.waiting: set[str] = set()

    def enqueue(self, name: str, run: Callable[[], object]) -> tuple[Any, Any]:
        event: Any = torch.cuda.Event
        while True:
            start, stop = event(enable_timing=True), event(enable_timing=True)
            torch.cuda._sleep(self.AMPLE_START if name in self.waiting else self.head_start)
            self.flush.zero_()
            start.record()
            run()
            stop.record()
            if name in self.waiting or not start.query():
                return start, stop
            # The device caught up, and may have waited for a launch.
            stop.synchronize()
            is_long = start.elapsed_time(stop) > self.LONG_CALL
            if self.head_start >= (self.AMPLE_START if is_long else self.LONGEST_START):
                self.waiting.add(name)
                self.head_start = self.AMPLE_START
            else:
                self.head_start *= 4

    def relax(self) -> None:
        """Keeps one stall of the host from slowing all later rounds."""
        self.head_start = max(200_000, self.head_start * 3 // 4)


def _time_cuda(contenders: Contenders, seconds: float) -> dict[str, list[float]]:
    timer = _DeviceTimer()
    events: dict[str, list[tuple[Any, Any]]] = {name: [] for name in contenders}
    start_time, budget = time.perf_counter(), seconds * len(contenders)
    warm_up, most = 2, 1000
    for round_index in range(warm_up + most):
        spent = time.perf_counter() - start_time
        fewest = 8 if spent < budget + 1 else 3  # very long calls vary little
        if round_index >= warm_up + fewest and spent > budget:
            break
        for name, run in _turns(contenders, round_index):
            events[name].append(timer.enqueue(name, run))
        # Stay within a round of the device, so that the host's clock can end the loop.
        next(iter(events.values()))[-1][0].synchronize()
        timer.relax()
    torch.cuda.synchronize()
    return {
        name: [start.elapsed_time(stop) / 1e3 for start, stop in pairs[warm_up:]]
        for name, pairs in events.items()
    }


def median_seconds(device: str, contenders: Contenders, seconds: float | None) -> dict[str, float]:
    """Spends about `seconds` on each contender, or longer to get enough samples."""
    if device == "cuda":
        samples = _time_cuda(contenders, seconds or 0.08)
    else:
        samples = _time_cpu(contenders, seconds or 0.25)
    return {name: statistics.median(times) for name, times in samples.items()}
