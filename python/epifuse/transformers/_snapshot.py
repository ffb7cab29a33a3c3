"""Noticing, at little cost, that nothing about a layer has changed since the guard last passed it.

The guard asks hundreds of small questions of a layer, and a short step feels that. Their answers
depend only on the modules' dictionaries, their classes, their parameters and some functions. So a
copy is kept of all those, which a few comparisons of whole lists check.
"""

import itertools
import operator
from collections.abc import Iterator
from typing import Any

from torch import nn

from ._guard import Stock
from ._projections import LORA_STATE
from ._trace import Reads

_OF_A_CLASS = ("forward", "__call__", "_call_impl", "_norm", *LORA_STATE)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_NO_PART_IN_A_CALL = vars(nn.Module()).keys() - {"_modules", *_HOOKS}
_describe = operator.attrgetter("__class__", "dtype", "shape")


def _containers(module: nn.Module) -> Iterator[Any]:
    """Its children, hooks, adapters' settings and the like."""
    for name, value in vars(module).items():
        if name not in _NO_PART_IN_A_CALL and isinstance(value, (dict, list)):
            yield value


def _own_state(layer: nn.Module) -> dict[str, Any]:
    """Without our step, which holds the snapshot: a cycle would keep a dropped model's memory."""
    return {**layer.__dict__, "_epifuse_step": None, "__class__": type(layer)}


class Snapshot:
    def __init__(self, layer: nn.Module, reads: Reads, found: list[Any]) -> None:
        modules = list(layer.modules())[1:]
        modules += [each for m in modules for each in vars(m).get("_kernel_funcs", {}).values()]
        self._own_state = _own_state(layer)
        self._modules, self._classes = modules, list(map(type, modules))
        self._states = list(map(dict, map(vars, modules)))
        self._containers = [each for module in (layer, *modules) for each in _containers(module)]
        self._contents = [
            dict(each) if isinstance(each, dict) else list(each) for each in self._containers
        ]

        self._tables = [module._parameters for module in modules if module._parameters]
        self._slots = self._in_tables()
        self._parameters = [each for each in self._slots if each is not None]
        self._descriptions = list(map(_describe, self._parameters))

        kinds = set(self._classes)
        kinds |= {getattr(kind, "_epifuse_stock", kind) for kind in kinds}
        places = {(kind, name) for kind in kinds for name in _OF_A_CLASS if hasattr(kind, name)}
        places |= {(type(found[owner]), name) for owner, name, _ in reads.methods}
        places |= {(home, name) for home, name, _ in reads.functions} | Stock.functions
        self._homes, self._names = zip(*places, strict=True)
        self._functions = list(map(getattr, self._homes, self._names))

        # Properties, and all of a configuration, are read again.
        self._found = found[1:]
        self._reads = Reads(
            attributes=tuple(
                (owner, name, value)
                for owner, name, value in reads.attributes
                if name not in vars(found[owner]) or not isinstance(found[owner], nn.Module)
            )
        )

    def _in_tables(self) -> list[Any]:
        return list(itertools.chain.from_iterable(map(dict.values, self._tables)))

    def may_be_kept(self) -> bool:
        """Not if the weights are the results of a computation, whose graph it would keep."""
        return all(type(each) is nn.Parameter for each in self._parameters)

    def is_true_of(self, layer: nn.Module) -> bool:
        slots = self._in_tables()
        try:
            return (
                _own_state(layer) == self._own_state
                and self._containers == self._contents
                and list(map(vars, self._modules)) == self._states
                and list(map(type, self._modules)) == self._classes
                and len(slots) == len(self._slots)
                and all(map(operator.is_, slots, self._slots))
                and list(map(_describe, self._parameters)) == self._descriptions
                and list(map(getattr, self._homes, self._names)) == self._functions
                and self._reads.have_attributes([layer, *self._found])
            )
        except (AttributeError, RuntimeError, ValueError):  # one is gone, or is now another array
            return False
