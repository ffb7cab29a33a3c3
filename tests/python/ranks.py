"""Two processes that form a gloo group over loopback, and run the functions they are sent."""

import concurrent.futures
import datetime
import faulthandler
import multiprocessing
import os
import tempfile

import torch
from torch import distributed

RANKS = 2
PATIENCE = 300  # seconds


def _join(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    faulthandler.enable()
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=PATIENCE)
    distributed.init_process_group("gloo", f"file://{store}", timeout, world_size=RANKS, rank=rank)


def _run(function, arguments):
    torch.manual_seed(0)  # so both make the same inputs
    return function(*arguments)


class Ranks:
    """Starts the processes when they are first needed, and again after a failure."""

    def __init__(self):
        self._workers, self._processes = [], []

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        context, others = multiprocessing.get_context("spawn"), multiprocessing.active_children()
        self._workers = [concurrent.futures.ProcessPoolExecutor(1, context) for _ in range(RANKS)]
        joins = [
            worker.submit(_join, rank, f"{self._folder.name}/store")
            for rank, worker in enumerate(self._workers)
        ]
        self._processes = [each for each in multiprocessing.active_children() if each not in others]
        self._results(joins)

    def _results(self, futures):
        """A rank that fails may leave the other waiting in a collective."""
        try:
            for future in concurrent.futures.as_completed(futures, PATIENCE):
                future.result()
        except BaseException:
            self.stop()
            raise
        return [future.result() for future in futures]

    def __call__(self, function, *arguments):
        """Returns each rank's result."""
        if not self._workers:
            self._start()
        return self._results([each.submit(_run, function, arguments) for each in self._workers])

    def stop(self):
        for process in self._processes:
            process.kill()
        for worker in self._workers:
            worker.shutdown()
        if self._workers:
            self._folder.cleanup()
        self._workers, self._processes = [], []
