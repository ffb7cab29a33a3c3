"""How calls run: the user's options, the framework's runtime, and a record of what was done.

Options and traces hold for the whole process, as PyTorch's backend switches do. Per thread they
would miss backward passes on CUDA, which run on threads of autograd's own.
"""

import operator
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Path = Literal["tuned", "general"]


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


class Runtime(NamedTuple):
    """What the arrays' framework lends to a call."""

    stream: int | None = None  # None: ask the first CUDA array
    allocate: Callable[[Any, int], object] | None = None  # (first array, bytes) -> a buffer
    is_torch: bool = False  # follow its threads and switches; none of its tensors is read-only


current = Options()

# The open blocks, oldest first. Blocks of different threads need not close in reverse order, so
# `current` is rebuilt from these instead of being restored.
_blocks: dict[object, tuple[dict[str, Any], list[Call] | None]] = {}
_lock = threading.Lock()


def _rebuild() -> None:
    global current
    changes = {name: value for block, _ in _blocks.values() for name, value in block.items()}
    traces = [calls for _, calls in _blocks.values() if calls is not None]

    def observe(name: str, path: Path, kernels: str, *sizes: int) -> None:
        for calls in traces:
            calls.append(Call(name, path, tuple(kernels.split()), *sizes))

    current = Options(**changes, observe=observe if traces else None)


@contextmanager
def _block(changes: dict[str, Any], calls: list[Call] | None) -> Iterator[None]:
    key = object()
    with _lock:
        _blocks[key] = (changes, calls)
        _rebuild()
    try:
        yield
    finally:
        with _lock:
            del _blocks[key]
            _rebuild()


def _checked_limit(caller: str, name: str, limit: int | None, bits: int) -> Any:
    if limit is None:
        return None
    if not 0 <= operator.index(limit) < 2**bits:
        raise ValueError(f"{caller}: {name} must be in [0, 2**{bits}), not {limit}")
    return operator.index(limit)


def with_workspace_limit(caller: str, max_workspace: int | None) -> Options:
    """The current options, for a call that has a limit of its own."""
    if max_workspace is None:
        return current
    return current._replace(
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
    """Sets options for every call made during a `with` block, backward passes included.

    They hold for all threads of the process. An option left out keeps its value.

    Args:
        threads: Use at most this many CPU threads; 0 lifts the limit.
        max_workspace: Use at most this many bytes of scratch memory; 0 lifts the limit.
        force_general: Take the general path, as a device without tuned kernels would.
        deterministic: Repeat every bit. `epifuse.torch` also does if PyTorch's switch is on.
        allow_tf32: Let f32 products on CUDA use TF32. `epifuse.torch` also does if PyTorch's
            switch is on.
    """
    given = {
        "threads": _checked_limit("options", "threads", threads, 31),
        "max_workspace": _checked_limit("options", "max_workspace", max_workspace, 63),
        "force_general": force_general,
        "deterministic": deterministic,
        "allow_tf32": allow_tf32,
    }
    return _block({name: value for name, value in given.items() if value is not None}, None)


@contextmanager
def trace() -> Iterator[list[Call]]:
    """Records the path, kernels and workspace of every call made during a `with` block.

    with epifuse.trace() as calls:
        epifuse.linear_softmax(x, weight)
    print(calls[0].path, calls[0].kernels)
    """
    calls: list[Call] = []
    with _block({}, calls):
        yield calls
