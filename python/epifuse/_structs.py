"""The argument structs of the C library, read from its header, which the package carries.

The header has `reserved` in place of padding, so each field starts where the last one ends. A
struct that another points to is laid out after it, and its fields are named as in `up_weight` and
`dup_weight`. Giving any of them sets the pointer.
"""

import array
import ctypes
import math
import re
import struct
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, get_args

from . import _native
from ._arguments import Activation, Combine, Joining, Reduction, check_number

_TEXT = Path(_native.__file__).with_name("epifuse.h").read_text("utf-8")
_HEADER = re.sub(r"(?s)/\*.*?\*/", "", _TEXT)
_BODIES = dict(re.findall(r"typedef struct (\w+) \{([^}]*)", _HEADER))
_CONSTANTS = dict(re.findall(r"EF_(\w+) = (\d+)", _HEADER))
_MAX_RANK = 16

# How the extension stores a value, as in native/invoke.h. OR_NAN is a flag that turns the mean into
# EF_REDUCE_MEAN_OR_NAN. SAVED is a pointer and the size after it, from an array of bytes; given
# True instead, the call makes that array as it does a workspace, and returns it.
TENSOR, DOUBLE, NUMBER, INT64, INTEGER, FLAG, CHOICE, OR_NAN, SAVED, STRUCT = range(10)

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
_CHOICES: dict[str, dict[Any, int]] = {
    type_name: {name: int(_CONSTANTS[prefix + name.upper()]) for name in get_args(names)}
    for type_name, names, prefix in (
        ("ef_activation", Activation, ""),
        ("ef_combine", Combine, "COMBINE_"),
        ("ef_joining", Joining, ""),
        ("ef_reduction", Reduction, "REDUCE_"),
    )
}
# The front end for PyTorch adds its own names for these.
DTYPES: dict[object, int] = {
    name: int(_CONSTANTS[constant])
    for name, constant in {
        "float32": "F32",
        "bfloat16": "BF16",
        "float16": "F16",
        "float64": "F64",
        "int64": "I64",
    }.items()
}
_CHOICES["ef_dtype"] = DTYPES


class Field(ctypes.Structure):
    """ef_py_field of native/invoke.h, which gets its address."""

    _fields_ = (
        ("kind", ctypes.c_int32),
        ("offset", ctypes.c_int32),
        ("label", ctypes.py_object),  # for messages: "linear: bias"
        ("convert", ctypes.py_object),  # takes a value that the extension does not take as it is
        ("codes", ctypes.py_object),  # of a choice, by name
        ("owner", ctypes.c_void_p),  # the field that points to the struct that this one is in
        ("start", ctypes.c_int32),  # and for such a field, where that struct lies
        ("size", ctypes.c_int32),
    )


def _convert(entry: str, name: str, is_real: bool, value: Any) -> object:
    check_number(entry, name, value)
    try:
        return array.array("d" if is_real else "q", [value])[0]
    except (OverflowError, TypeError) as error:
        wanted = "a number" if is_real else "an integer of 64 bits"
        exception = TypeError if isinstance(error, TypeError) else ValueError
        raise exception(f"{entry}: {name} must be {wanted}, not {value!r}") from None


def _refuse(label: str, codes: dict[Any, int], value: object) -> NoReturn:
    *others, last = (repr(each) for each in codes if isinstance(each, str))
    raise ValueError(f"{label} must be {', '.join(others)} or {last}, not {value!r}")


def outline(dtype: int, shape: Sequence[int]) -> bytes:
    """A row-major ef_tensor without data, which a query takes in place of an array."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    padding = [0] * (_MAX_RANK - len(shape))
    return struct.pack(
        f"Piiq{2 * _MAX_RANK}q", 0, dtype, 0, len(shape), *shape, *padding, *strides, *padding
    )


class Entry:
    """A C function, without ef_. `call` takes the options and values by field name.

    None leaves a field at its default, and a name that the struct lacks is ignored. Unless a
    runtime follows, the tensors are PyTorch's, and so are the stream, threads and workspace.
    """

    def __init__(self, index: int, name: str, size: int) -> None:
        self.index, self.name, self.fields = index, name, dict[str, Field]()
        self._pointers: list[Field] = []
        self._end = 0
        if self._lay_out(f"ef_{name}_args", "", None) != size:
            raise ImportError(f"epifuse.h is not the header of the extension: see ef_{name}_args")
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
        self.saved_size = partial(_native.saved_size, index, self.addresses)

    def _lay_out(self, struct_name: str, prefix: str, owner: int | None) -> int:
        """Adds the fields of a struct that starts where the last one ends. Returns its size."""
        members = re.findall(r"(\w+) \*?(\w+);", _BODIES[struct_name])
        types = [
            (CHOICE, 4) if each in _CHOICES else _TYPES.get(each, (STRUCT, 8))
            for each, _ in members
        ]
        start = offset = self._end
        self._end = end = start + sum(width for _, width in types)
        for (type_name, member), (kind, width) in zip(members, types, strict=True):
            name = f"d{prefix}{member[1:]}" if type_name == "ef_gradient" else prefix + member
            label, codes = f"{self.name}: {name}", _CHOICES.get(type_name)
            convert = partial(_convert, self.name, name, kind in (DOUBLE, NUMBER))
            field = Field(
                kind,
                offset,
                label,
                partial(_refuse, label, codes) if codes else convert,
                codes,
                owner,
            )
            offset += width
            if kind == STRUCT:  # a backward's `block` is its forward's struct, with the same names
                self._pointers.append(field)
                field.start, inner = self._end, "" if name == "block" else f"{name}_"
                field.size = self._lay_out(type_name, inner, ctypes.addressof(field))
            elif not member.endswith(("size", "reserved")):
                self.fields[name] = field
        return end - start


ENTRIES = {name: Entry(i, name, size) for i, (name, size) in enumerate(_native.list_entries())}
