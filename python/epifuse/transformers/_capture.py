"""Capturing a function's work in a CUDA graph, in such a way that a failure does no harm."""

import collections
import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..torch._eager import private

_aten = torch.ops.aten
_DEPENDS_ON_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_)  # which do so only with a mask
_end_allocating = private("_C._cuda_endAllocateToPool")


class NotCaptured(Exception):
    """Nothing has run on the device."""


class Broken(NotCaptured):
    """CUDA ended the capture itself. That costs a little memory for good, so do not try again."""


class DeviceOnly(TorchDispatchMode):
    """Stops an operator that would need the host, before it can break a capture."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = device

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        with self:  # in inference mode a composite operator comes whole, and would hide its steps
            result = operator.decompose(*arguments, **keywords)
        if result is not NotImplemented:
            return result
        tensors = [each for each in tree_leaves((arguments, keywords)) if isinstance(each, Tensor)]
        if operator.overloadpacket in _INDEXING:
            waits = any(each is not None and each.itemsize == 1 for each in arguments[1])
        else:
            waits = not _DEPENDS_ON_DATA.isdisjoint(operator.tags)
        target = keywords.get("device") or self._device
        is_elsewhere = any(each.device != self._device for each in tensors)
        if waits or is_elsewhere or target.type != self._device.type:
            raise NotCaptured(f"{operator} needs the host")
        return operator(*arguments, **keywords)


class _Pool:
    """The memory of one graph at a time, and the stream on which it is captured.

    PyTorch never reuses the pool of a graph that is gone, and frees it only when memory runs out.
    So each graph stays here until the next has taken its pool over.
    """

    def __init__(self, device: torch.device) -> None:
        self.stream, self.handle = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self.graph: torch.cuda.CUDAGraph | None = None

    def begin(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with torch.inference_mode(False):  # the generator makes tensors that later graphs write to
            graph.capture_begin(self.handle, capture_error_mode="thread_local")
        return graph


# The pools that are not in use, by the stream on which their last graph may still be running.
_idle: dict[torch.cuda.Stream, list[_Pool]] = collections.defaultdict(list)
_broken: list[torch.cuda.CUDAGraph] = []  # to which the allocator of pinned memory may still point
_one_at_a_time = threading.Lock()


def _recover(graph: torch.cuda.CUDAGraph, pool: _Pool) -> None:
    """PyTorch's allocator and its generator both still believe that the capture goes on."""
    _broken.append(graph)
    with contextlib.suppress(RuntimeError):  # a later version has told the allocator
        _end_allocating(pool.stream.device.index, pool.handle)
    trivial = _Pool(pool.stream.device).begin()
    torch.zeros(1, device=pool.stream.device)
    trivial.capture_end()


class Graph:
    """The work of `function`, which runs only in `replay`. Each replay overwrites `result`."""

    def __init__(self, function: Callable[[], Any], device: torch.device) -> None:
        stream = torch.cuda.current_stream(device)
        with _one_at_a_time:
            pool = _idle[stream].pop() if _idle[stream] else _Pool(device)
            pool.stream.wait_stream(stream)
            with torch.cuda.stream(pool.stream):
                torch.cuda.current_blas_handle()  # which cannot be made during a capture
                graph = pool.begin()
                try:
                    self.result = function()
                finally:
                    self._end(graph, pool)
                    weakref.finalize(self, _idle[stream].append, pool)
            stream.wait_stream(pool.stream)
        self._graph = graph

    def replay(self) -> None:
        self._graph.replay()

    @staticmethod
    def _end(graph: torch.cuda.CUDAGraph, pool: _Pool) -> None:
        try:
            graph.capture_end()
        except RuntimeError as error:
            _recover(graph, pool)
            raise Broken(str(error)) from error
        pool.graph = graph

    @staticmethod
    def stream_for(device: torch.device) -> object:
        """That on which a graph that is made now must be replayed. None if none can be made."""
        if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
            return None
        return torch.cuda.current_stream(device)
