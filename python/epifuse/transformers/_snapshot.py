"""Noticing, at little cost, that some modules have not changed since the guard last passed them.

The guard asks hundreds of small questions of a layer, and a short step feels that. Their answers
depend only on the modules' dictionaries, their classes, their parameters and some functions. So a
digest is kept of the addresses of all those, which one call of the extension checks.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from .._native import digest
from ._guard import Stock
from ._projections import LORA_STATE
from ._trace import Reads

_OF_A_CLASS = ("forward", "__call__", "_call_impl", "_norm", *LORA_STATE)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_NO_PART_IN_A_CALL = vars(nn.Module()).keys() - {"_modules", "_parameters", "_buffers", *_HOOKS}
_TENSORS = {Tensor, nn.Parameter}


class State:
    """The attributes of an owner and of other objects, and what their containers and tensors hold.

    Of a tensor, that is the dtype and the shape, unless those are left to `memory`. The owner
    itself is not kept: a module's step may hold this, and a cycle would keep a dropped model.
    """

    def __init__(self, owner: Any, others: list[Any], *, has_shapes: bool = True) -> None:
        attributes = [{**vars(owner), "_epifuse_step": None}, *map(vars, others)]
        containers = [
            value
            for each in attributes
            for name, value in each.items()
            if name not in _NO_PART_IN_A_CALL and isinstance(value, (dict, list))
        ]
        # All that the digest has the address of, so that no other object can get one of those.
        self._kept: list[Any] = list(map(type, others))
        for each in *attributes, *containers:
            self._kept += each.values() if isinstance(each, dict) else each
        self._tensors = tuple([each for each in self._kept if type(each) in _TENSORS])
        self._objects = *others, *containers, *(self._tensors if has_shapes else ())
        self._digest = digest(owner, self._objects, False)

    def is_true_of(self, owner: Any) -> bool:
        return digest(owner, self._objects, False) == self._digest

    def memory(self) -> int:
        """A digest of its tensors' dtypes and shapes, and of where their elements lie now."""
        return digest({}, self._tensors, True)


class Functions:
    """The methods of some objects, the stock functions that we skip, and those in `places`."""

    def __init__(self, objects: list[Any], places: Iterable[tuple[Any, str]] = ()) -> None:
        kinds = set(map(type, objects))
        kinds |= {getattr(kind, "_epifuse_stock", kind) for kind in kinds}
        methods = {(kind, name) for kind in kinds for name in _OF_A_CLASS if hasattr(kind, name)}
        self.found = {place: getattr(*place) for place in methods.union(places, Stock.functions)}
        self._homes, self._names = zip(*self.found, strict=True)
        self._functions = list(self.found.values())

    def are_intact(self) -> bool:
        try:
            return list(map(getattr, self._homes, self._names)) == self._functions
        except AttributeError:
            return False


class Snapshot:
    """Of a layer, and of all else that its trace read."""

    def __init__(self, layer: nn.Module, reads: Reads, found: list[Any]) -> None:
        modules = list(layer.modules())[1:]
        modules += [each for m in modules for each in vars(m).get("_kernel_funcs", {}).values()]
        functions = {(type(found[owner]), name) for owner, name, _ in reads.methods}
        functions |= {(home, name) for home, name, _ in reads.functions}
        self.state, self._functions = State(layer, modules), Functions(modules, functions)

        # Not if the weights are the results of a computation, whose graph it would keep.
        weights = (each for module in modules for each in module._parameters.values())
        self.may_be_kept = all(each is None or type(each) is nn.Parameter for each in weights)

        # Properties, and all of a configuration, are read again.
        self._found = found[1:]
        self._reads = Reads(
            attributes=tuple(
                (owner, name, value)
                for owner, name, value in reads.attributes
                if name not in vars(found[owner]) or not isinstance(found[owner], nn.Module)
            )
        )

    def is_true_of(self, layer: nn.Module) -> bool:
        return (
            self.state.is_true_of(layer)
            and self._functions.are_intact()
            and self._reads.have_attributes([layer, *self._found])
        )

    def beyond_state(self, layer: nn.Module) -> Any:
        """The rest of what `is_true_of` checks. Layers that are alike have that in common."""
        found = layer, *self._found
        attributes = [(id(found[owner]), *rest) for owner, *rest in self._reads.attributes]
        return self._functions.found, attributes
