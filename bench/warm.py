"""Fills the caches of the peers that compile, in parallel processes, before anything is timed."""

import multiprocessing
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path

import torch

from .marks import Row
from .measure import as_called
from .operators import PROBLEMS
from .peers import PEERS


def _call_once(row: Row, peer: str, threads: int) -> None:
    torch.set_num_threads(threads)  # compiled CPU code depends on it
    torch.manual_seed(0)
    try:
        if contender := PEERS[peer](PROBLEMS[row.operator](row)):
            as_called(row, contender)()
    finally:
        contender = None
        torch.compiler.reset()
        torch.cuda.empty_cache()


def _forget_tunings(since: float) -> None:
    """Launch settings that were picked while the processes shared the device may be poor."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    for tuning in Path(cache_dir()).rglob("*.best_config"):
        if tuning.stat().st_mtime >= since:
            tuning.unlink()


def warm_caches(tasks: Sequence[tuple[Row, str]], jobs: int) -> None:
    """Failures are ignored: the run itself meets them again, and reports them."""
    start = time.time()
    context = multiprocessing.get_context("spawn")  # a forked child could not use CUDA
    with ProcessPoolExecutor(min(jobs, len(tasks)), context) as pool:
        futures = [pool.submit(_call_once, *task, torch.get_num_threads()) for task in tasks]
        if tasks[0][0].device == "cuda":  # this process has to load the compiler too
            torch.compile(lambda x: x + 1)(torch.ones(8, device="cuda"))
        wait(futures)
    _forget_tunings(start - 1)
    print(f"compiled {len(tasks)} peers in {time.time() - start:.0f} s", flush=True)
