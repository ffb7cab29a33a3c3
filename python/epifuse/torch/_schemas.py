"""How a call crosses the dispatcher: a description's fields as the parameters of a schema."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any

from .._ops import description
from .._ops.description import ScalarType, SymInt, Written

Gradient = Annotated[Any, "Gradient"]  # the annotation of a tensor that a backward fills in

# The annotations of a description's fields, in the language of PyTorch's schemas.
TYPES: dict[Any, str] = {description.Tensor: "Tensor", ScalarType: "ScalarType", SymInt: "SymInt"}
TYPES |= {each: each.__name__ for each in (int, float, bool, str)}
TYPES |= {each | None: f"{name}?" for each, name in TYPES.items()}
TYPES |= {Gradient: "Tensor({}!)?", Written: "Tensor({}!)"}

_MOST_PARAMETERS = 63  # the dispatcher takes 64, and the options are one


def getter(names: Iterable[str]) -> Callable[[Any], tuple[Any, ...]]:
    """As attrgetter, but it gives a tuple of any length, and torch.compile traces it."""
    return eval(f"lambda call: ({''.join(f'call.{name}, ' for name in names)})")  # type: ignore[no-any-return]


class Schema:
    """One parameter for each field."""

    def __init__(self, make: Callable[..., Any], fields: dict[str, Any]) -> None:
        self.parameters = [f"{TYPES[kind].format(name)} {name}" for name, kind in fields.items()]
        self.pack: Callable[[Any], tuple[Any, ...]] = getter(fields)
        self.unpack = make
        self._fields = [*fields]

    def learnable(self, arguments: Sequence[Any]) -> list[Any]:
        """For each argument the name of its field, or a list of them for a list of tensors."""
        return self._fields


class PackedSchema(Schema):
    """For a block's many fields. The tensors that are present go in a list, or in a second one if
    they are written, and a string has a + for each of them and a - for each of the others.
    """

    def __init__(self, make: Callable[..., Any], fields: dict[str, Any]) -> None:
        tensors = [name for name, kind in fields.items() if TYPES[kind].startswith("Tensor")]
        self._written = [name for name in tensors if fields[name] in (Gradient, Written)]
        self._read = [name for name in tensors if name not in self._written]
        super().__init__(make, {name: kind for name, kind in fields.items() if name not in tensors})
        lists = ["Tensor[] tensors", *["Tensor(a!)[] written"] * bool(self._written)]
        self.parameters = ["str present", *lists, *self.parameters]
        self._make, self._all, self._settings_of = make, [*fields], self.pack
        self._lists_of = [getter(names) for names in (self._read, self._written) if names]
        self.pack, self.unpack = self._pack, self._unpack

    def _pack(self, call: Any) -> tuple[Any, ...]:
        lists = [list_of(call) for list_of in self._lists_of]
        present = "".join(["-" if each is None else "+" for tensors in lists for each in tensors])
        dense = [[each for each in tensors if each is not None] for tensors in lists]
        return (present, *dense, *self._settings_of(call))

    def _unpack(self, present: str, *arguments: Any) -> Any:
        count = len(self._lists_of)
        names = itertools.compress((*self._read, *self._written), map("+".__eq__, present))
        values = dict(zip(names, itertools.chain(*arguments[:count]), strict=True))
        values.update(zip(self._fields, arguments[count:], strict=True))
        return self._make(*map(values.get, self._all))

    def learnable(self, arguments: Sequence[Any]) -> list[Any]:
        read = [name for name, sign in zip(self._read, arguments[0], strict=False) if sign == "+"]
        return ["", read, *self._fields]


def schema_of(make: Callable[..., Any], fields: dict[str, Any]) -> Schema:
    return (Schema if len(fields) <= _MOST_PARAMETERS else PackedSchema)(make, fields)
