"""Hands arrays to the extension. Their libraries differ in streams, bf16 and what DLPack loses."""

import sys
from collections.abc import Container
from functools import cache, partial
from typing import Any

from . import _native, _streams
from ._execution import Options, Runtime
from ._structs import ENTRIES

_ON_HOST = Runtime()


def require_array(name: str, argument: str, array: object) -> None:
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"{name}: {argument} must be a DLPack array, not {type(array)}")


def _capsule(array: Any, stream: int | None) -> object:
    """A CUDA stream is made to wait for the array. DLPack calls the legacy default one 1."""
    if stream is not None:
        stream = (stream or 1) if array.__dlpack_device__()[0] in _streams.DLPACK_CUDA else None
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 3), copy=False)
    except TypeError:  # a producer from before DLPack 1.0
        return array.__dlpack__(stream=stream)


def _check_tensor(torch: Any, name: str, field: str, tensor: Any) -> None:
    if tensor.is_neg():
        raise ValueError(
            f"{name}: {field} is lazily negated, which DLPack would lose; call resolve_neg()"
        )
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name}: {field} needs a gradient; use epifuse.torch, or detach it")


@cache
def takes_tensors(torch: Any) -> bool:
    """Whether the extension does, as they are. That is several times as fast as a capsule."""
    sample = torch.empty(0, device="meta")
    return _native.use_tensors(torch.Tensor, sample, sample._cdata)


def _cupy_workspace(cupy: Any, device: Any, stream: Any, first: object, size: int) -> object:
    with device:
        return _capsule(cupy.empty(size, "uint8"), stream)


def launch(
    name: str,
    fields: dict[str, Any],
    written: Container[str],
    stream: _streams.Stream | None,
    options: Options,
) -> None:
    """Calls an entry point, and uses `fields` up. CuPy lends the workspace if it has the first."""
    entry, torch, cupy = ENTRIES[name], sys.modules.get("torch"), sys.modules.get("cupy")
    numpy_array = getattr(sys.modules.get("numpy"), "ndarray", ())
    arrays, libraries = {}, {}  # of the latter, an array of each that may be on a device
    for field in *entry.tensors, "bad_data_out":
        if (array := fields.get(field)) is not None:
            arrays[field] = array
            if not (isinstance(array, numpy_array) or type(array) in libraries):
                require_array(name, field, array)
                libraries[type(array)] = array
    is_simple = not libraries and stream is None
    order = _streams.ON_HOST if is_simple else _streams.order_of(name, libraries.values(), stream)

    tensors = []  # PyTorch's
    for field, array in arrays.items():
        if torch is not None and isinstance(array, torch.Tensor):
            tensors.append(field)
            _check_tensor(torch, name, field, array)
            if not takes_tensors(torch):
                fields[field] = _capsule(array.detach(), order.stream)
            elif order.followers and _streams.place(array) != (order.device, order.stream):
                _capsule(array.detach(), order.stream)  # only this orders the two streams
            continue
        if not isinstance(array, numpy_array):
            fields[field] = exported = _capsule(array, order.stream)
        elif hasattr(array, "mask"):
            raise TypeError(f"{name}: {field} is a masked array, whose mask DLPack would lose")
        elif array.dtype.type.__name__ == "bfloat16":  # of ml_dtypes, which NumPy cannot export
            fields[field] = (exported := _capsule(array.view("uint16"), None),)
        else:
            fields[field] = exported = _capsule(array, None)
        if field in written and _native.is_read_only(exported):
            raise ValueError(f"{name}: {field} is an output, but is read-only")

    runtime, bad_data, first = _ON_HOST, fields["bad_data_out"], next(iter(arrays.values()))
    if libraries or bad_data is not None:
        lends = cupy is not None and isinstance(first, cupy.ndarray)
        allocate = partial(_cupy_workspace, cupy, first.device, order.stream) if lends else None
        asserts = bool(tensors) and bad_data is None
        runtime = Runtime(order.stream, allocate, asserts, bad_data)
    entry.call(options, fields, runtime)
    order.hand_back()
    if torch is not None and tensors:  # a backward pass that saved what was overwritten must fail
        torch.autograd.graph.increment_version(
            [arrays[each] for each in tensors if each in written]
        )
