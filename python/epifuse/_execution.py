"""How calls run: the user's options, the framework's runtime, and a record of what was done.

Each `with` of `options` or `trace` opens a block on its thread, and a call's options follow from
the blocks that are open there. Nothing here takes a lock, so a fork cannot find one held.
"""

import functools
import operator
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

from ._arguments import check_number

Path = Literal["tuned", "general"]

T = TypeVar("T")


@dataclass(frozen=True)
class Call:
    """One call of the C library, as `trace` records it."""

    operator: str
    path: Path
    kernels: tuple[str, ...]
    workspace_size: int
    saved_size: int  # of what the call keeps for its backward pass in a buffer of its own


# The extension reads the next two tuples by position.


class Options(NamedTuple):
    threads: int = 0
    max_workspace: int = 0
    force_general: bool = False
    deterministic: bool = False
    allow_tf32: bool = False
    observe: Callable[[str, Path, str, int, int], None] | None = None
    traces: frozenset[object] = frozenset()  # the keys of those that `observe` writes to
    text: str = ""  # the user's five, for a compiled graph to hold: "threads=2 deterministic=1"


class Runtime(NamedTuple):
    """What the libraries of arrays lend to a call."""

    stream: int | None = None  # None on the CPU
    allocate: Callable[[Any, int], object] | None = None  # (first array, bytes) -> a buffer
    asserts: bool = False  # bad device data fails a device-side assertion
    bad_data: object = None  # an array of one i32 that receives its kind


DEFAULTS = Options()
_USERS_FIELDS = Options._fields[: Options._fields.index("observe")]


@dataclass(frozen=True, eq=False)
class Block:
    changes: dict[str, Any]
    traces: frozenset[object] = frozenset()
    thread: int = field(default_factory=threading.get_ident)


Blocks = tuple[Block, ...]  # oldest first


class Carrier:
    """Takes a thread's blocks to other threads that work for it. PyTorch's is in torch/_options."""

    def get(self) -> Blocks:
        return ()

    def set(self, blocks: Blocks) -> None:
        pass

    def before_opening(self) -> None:
        pass


class _Thread(threading.local):
    blocks: Blocks = ()  # while it has one of its own open: those, after any that were carried here


_thread = _Thread()
_carrier = Carrier()
open_blocks: set[Block] = set()  # of all threads
_open_traces: dict[object, list[Call]] = {}


def use_carrier(carrier: Carrier) -> None:
    global _carrier
    _carrier = carrier
    carrier.set(_thread.blocks)


def _still_open(blocks: Blocks) -> Blocks:
    """Those of generators need not close in reverse order, nor on the thread that opened them."""
    return tuple(block for block in blocks if block in open_blocks)


def _record(traces: frozenset[object], name: str, path: Path, kernels: str, *sizes: int) -> None:
    for key in traces:
        _open_traces.get(key, []).append(Call(name, path, tuple(kernels.split()), *sizes))


@functools.lru_cache
def _options_of(blocks: Blocks) -> Options:
    blocks = _still_open(blocks)
    changes = {name: value for block in blocks for name, value in block.changes.items()}
    traces = frozenset(key for block in blocks for key in block.traces)
    return Options(
        **changes,
        observe=functools.partial(_record, traces) if traces else None,
        traces=traces,
        text=" ".join(f"{name}={changes[name]:d}" for name in _USERS_FIELDS if changes.get(name)),
    )


def current() -> Options:
    if not open_blocks:
        return DEFAULTS
    return _options_of(_thread.blocks or _carrier.get())


@contextmanager
def _opened(block: Block) -> Iterator[None]:
    _carrier.before_opening()
    open_blocks.add(block)
    _thread.blocks = (*(_thread.blocks or _carrier.get()), block)
    _carrier.set(_thread.blocks)
    try:
        yield
    finally:
        open_blocks.remove(block)
        _options_of.cache_clear()
        _carrier.set(_still_open(_carrier.get()))
        blocks = _still_open(_thread.blocks)
        _thread.blocks = (
            blocks if any(each.thread == threading.get_ident() for each in blocks) else ()
        )


@functools.lru_cache
def parse(text: str) -> Options:
    """The options that have this `text`."""
    pairs = (word.split("=") for word in text.split())
    changes: dict[str, Any] = {name: int(value) for name, value in pairs}
    return Options(**changes, text=text)


def resume(earlier: Options, function: Callable[..., T], *arguments: object) -> T:
    """Calls a function under the options of an earlier call, which it continues or repeats.

    The traces of both times record it, and a request for determinism at either is met.
    """
    present = current()
    if earlier is present or (earlier.text == present.text and earlier.traces <= present.traces):
        return function(*arguments)
    changes: dict[str, Any] = dict(zip(_USERS_FIELDS, earlier, strict=False))
    changes["deterministic"] |= present.deterministic
    with _opened(Block(changes, earlier.traces.intersection(_open_traces))):
        return function(*arguments)


def _checked_limit(caller: str, name: str, limit: int | None, bits: int) -> Any:
    if limit is None:
        return None
    check_number(caller, name, limit)
    if not 0 <= operator.index(limit) < 2**bits:
        raise ValueError(f"{caller}: {name} must be in [0, 2**{bits}), not {limit}")
    return operator.index(limit)


def with_workspace_limit(caller: str, max_workspace: int | None) -> Options:
    """The current options, for a call that has a limit of its own."""
    if max_workspace is None:
        return current()
    return current()._replace(
        max_workspace=_checked_limit(caller, "max_workspace", max_workspace, 63)
    )


def options(
    *,
    threads: int | None = None,
    max_workspace: int | None = None,
    force_general: bool | None = None,
    deterministic: bool | None = None,
    allow_tf32: bool | None = None,
) -> AbstractContextManager[None]:
    """Sets options for the calls that this thread makes during a `with` block.

    Their backward passes have the same options, whenever and wherever they run. An option left out
    keeps its value.

    Args:
        threads: Use at most this many CPU threads; 0 lifts the limit.
        max_workspace: Use at most this many bytes of scratch memory; 0 lifts the limit.
        force_general: Take the general path, as a device without tuned kernels would.
        deterministic: Repeat every bit. `epifuse.torch` also does if PyTorch's switch is on.
        allow_tf32: Let f32 products on CUDA use TF32. `epifuse.torch` also does if PyTorch's
            switch is on.
    """
    limits = {
        "threads": _checked_limit("options", "threads", threads, 31),
        "max_workspace": _checked_limit("options", "max_workspace", max_workspace, 63),
    }
    switches = {
        "force_general": force_general,
        "deterministic": deterministic,
        "allow_tf32": allow_tf32,
    }
    changes = {name: limit for name, limit in limits.items() if limit is not None}
    changes |= {name: bool(switch) for name, switch in switches.items() if switch is not None}
    return _opened(Block(changes))


@contextmanager
def trace() -> Iterator[list[Call]]:
    """Records the path, kernels and workspace of this thread's calls during a `with` block.

    Backward passes are included, on whichever thread autograd runs them.

    with epifuse.trace() as calls:
        epifuse.linear_softmax(x, weight)
    print(calls[0].path, calls[0].kernels)
    """
    key = object()
    _open_traces[key] = []
    try:
        with _opened(Block({}, frozenset([key]))):
            yield _open_traces[key]
    finally:
        del _open_traces[key]
