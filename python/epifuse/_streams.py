"""Which CUDA stream a call on arrays takes, and how their libraries' streams are ordered with it.

DLPack orders one way only: it has the call wait for an array. The other way is done here, with the
driver's events, so that a library neither reads a result early nor reuses an input's memory.
"""

import ctypes
import functools
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Protocol

from . import _native

DLPACK_CUDA = (2, 13)  # the device types of plain and of managed memory
_LEGACY, _LEGACY_ALIAS, _PER_THREAD = 0, 1, 2  # the handles of the default streams
_EVENT_DISABLE_TIMING = 2


class StreamObject(Protocol):
    def __cuda_stream__(self) -> tuple[int, int]: ...


Stream = int | StreamObject


def _handle(name: str, stream: object) -> int:
    """Older streams of PyTorch and CuPy lack the protocol, and have an attribute instead."""
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if type(handle) is not int:
        raise TypeError(f"{name}: stream must be a CUDA stream or its handle, not {stream!r}")
    if not 0 <= handle < 2**64:
        raise ValueError(f"{name}: stream must be the handle of a CUDA stream, not {handle}")
    return _LEGACY if handle == _LEGACY_ALIAS else handle


def place(array: Any) -> tuple[int, int | None] | None:
    """A CUDA array's device, and its library's current stream there if that can be asked for."""
    cupy = sys.modules.get("cupy")
    if cupy is not None and isinstance(array, cupy.ndarray):
        with array.device as device:
            return device.id, cupy.cuda.get_current_stream().ptr
    exchanged: Any = _native.exchange_place(array)
    kind, ordinal, stream = exchanged or (*array.__dlpack_device__(), None)
    return (ordinal, stream) if kind in DLPACK_CUDA else None


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: object) -> None:
    if result := getattr(_driver(), function)(*arguments):
        raise RuntimeError(f"{function} failed with CUDA error {result}")


@contextmanager
def _context_of(ordinal: int, stream: int | None) -> Iterator[None]:
    """By the library's rule: the stream's own, or the current one, or the device's primary one."""
    device, context_device, context = ctypes.c_int(), ctypes.c_int(-1), ctypes.c_void_p()
    _call("cuDeviceGet", ctypes.byref(device), ordinal)
    with ExitStack() as stack:
        if stream not in (_LEGACY, _PER_THREAD):
            _call("cuStreamGetCtx", ctypes.c_void_p(stream), ctypes.byref(context))
        else:
            _driver().cuCtxGetDevice(ctypes.byref(context_device))  # fails if there is no context
            if context_device.value != device.value:
                _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
                stack.callback(_call, "cuDevicePrimaryCtxRelease_v2", device)
        if context:
            _call("cuCtxPushCurrent_v2", context)
            stack.callback(_call, "cuCtxPopCurrent_v2", ctypes.byref(context))
        yield


class Order(NamedTuple):
    """The stream of a call, and what has to follow it."""

    stream: int | None = None  # None on the CPU
    device: int = 0
    followers: frozenset[int | None] = frozenset()  # other streams; None is one we cannot name

    def hand_back(self) -> None:
        """Orders the followers' later work after the call. For an unnamed one the host waits."""
        if not self.followers:
            return
        stream, event = ctypes.c_void_p(self.stream), ctypes.c_void_p()
        with ExitStack() as stack:
            with _context_of(self.device, self.stream):
                if None in self.followers:
                    _call("cuStreamSynchronize", stream)
                    return
                _call("cuEventCreate", ctypes.byref(event), _EVENT_DISABLE_TIMING)
                stack.callback(_call, "cuEventDestroy_v2", event)
                _call("cuEventRecord", event, stream)
            for follower in self.followers:
                with _context_of(self.device, follower):
                    _call("cuStreamWaitEvent", ctypes.c_void_p(follower), event, 0)


ON_HOST = Order()


def order_of(name: str, arrays: Iterable[object], stream: Stream | None) -> Order:
    """For one array of each library. A given stream is also that of those that name none."""
    given = None if stream is None else _handle(name, stream)
    places = [each for each in map(place, arrays) if each]
    if not places:
        return ON_HOST
    streams = [given if each is None else _handle(name, each) for _, each in places]
    chosen = next(each for each in (given, *streams, _LEGACY) if each is not None)
    return Order(chosen, places[0][0], frozenset(streams) - {chosen})
