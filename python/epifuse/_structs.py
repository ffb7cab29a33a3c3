"""The argument structs of the C library, read from its header, which the package carries.

The header has `reserved` in place of padding, so each field starts where the last one ends.
"""

import array
import ctypes
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, get_args

from . import _native
from ._arguments import Activation, Combine, Reduction, check_number

_TEXT = Path(_native.__file__).with_name("epifuse.h").read_text("utf-8")
_HEADER = re.sub(r"(?s)/\*.*?\*/", "", _TEXT)
_BODIES = dict(re.findall(r"typedef struct (\w+) \{([^}]*)", _HEADER))
_CONSTANTS = dict(re.findall(r"EF_(\w+) = (\d+)", _HEADER))

# How the extension stores a value, as in native/invoke.h. OR_NAN is a flag that turns the mean into
# EF_REDUCE_MEAN_OR_NAN. SAVED is a pointer and the size after it, from an array of bytes; given
# True instead, the call makes that array as it does a workspace, and returns it.
TENSOR, DOUBLE, NUMBER, INT64, INTEGER, FLAG, CHOICE, OR_NAN, SAVED = range(9)

# The kind and the bytes of each type. A gradient is always overwritten.
_TYPES = {
    "ef_tensor": (TENSOR, 8),
    "ef_gradient": (TENSOR, 16),
    "double": (DOUBLE, 8),
    "ef_number": (NUMBER, 16),
    "size_t": (INT64, 8),
    "int64_t": (INT64, 8),
    "ef_integer": (INTEGER, 16),
    "int32_t": (FLAG, 4),
    "void": (SAVED, 8),
}
_CHOICES = {
    type_name: {name: int(_CONSTANTS[prefix + name.upper()]) for name in get_args(names)}
    for type_name, names, prefix in (
        ("ef_activation", Activation, ""),
        ("ef_combine", Combine, "COMBINE_"),
        ("ef_reduction", Reduction, "REDUCE_"),
    )
}


class Field(ctypes.Structure):
    """ef_py_field of native/invoke.h, which gets its address."""

    _fields_ = (
        ("kind", ctypes.c_int32),
        ("offset", ctypes.c_int32),
        ("label", ctypes.py_object),  # for messages: "linear: bias"
        ("convert", ctypes.py_object),  # takes a value that the extension does not take as it is
        ("codes", ctypes.py_object),  # of a choice, by name
    )


def _convert(entry: str, name: str, is_real: bool, value: Any) -> object:
    check_number(entry, name, value)
    try:
        return array.array("d" if is_real else "q", [value])[0]
    except (OverflowError, TypeError) as error:
        wanted = "a number" if is_real else "an integer of 64 bits"
        exception = TypeError if isinstance(error, TypeError) else ValueError
        raise exception(f"{entry}: {name} must be {wanted}, not {value!r}") from None


def _refuse(label: str, codes: dict[str, int], value: object) -> NoReturn:
    *others, last = map(repr, codes)
    raise ValueError(f"{label} must be {', '.join(others)} or {last}, not {value!r}")


def _fields(entry: str, size: int) -> Iterator[tuple[str, Field]]:
    offset = 0
    for type_name, name in re.findall(r"(\w+) \*?(\w+);", _BODIES[f"ef_{entry}_args"]):
        label, codes = f"{entry}: {name}", _CHOICES.get(type_name)
        kind, width = (CHOICE, 4) if codes else _TYPES[type_name]
        is_real = kind in (DOUBLE, NUMBER)
        convert = (
            partial(_refuse, label, codes) if codes else partial(_convert, entry, name, is_real)
        )
        if not name.endswith(("size", "reserved")):
            yield name, Field(kind, offset, label, convert, codes)
        offset += width
    if offset != size:
        raise ImportError(f"epifuse.h is not the header of the extension: see ef_{entry}_args")


class Entry:
    """A C function, without ef_. `call` takes the options and values by field name.

    None leaves a field at its default, and a name that the struct lacks is ignored. Unless a
    runtime follows, the tensors are PyTorch's, and so are the stream, threads and workspace.
    """

    def __init__(self, index: int, name: str, size: int) -> None:
        self.index, self.fields = index, dict(_fields(name, size))
        if "lse" in self.fields:  # other names for these two, for where they are not results
            self.fields["given_lse"] = self.fields["lse"]
            self.fields["given_remainder"] = self.fields["lse_remainder"]
        if "reduction" in self.fields:
            self.fields["nan_if_empty"] = Field(
                OR_NAN, self.fields["reduction"].offset, "reduction"
            )
        self.tensors = [name for name, field in self.fields.items() if field.kind == TENSOR]
        self.addresses = {name: ctypes.addressof(field) for name, field in self.fields.items()}
        self.call = partial(_native.invoke, index, self.addresses)


ENTRIES = {name: Entry(i, name, size) for i, (name, size) in enumerate(_native.list_entries())}
