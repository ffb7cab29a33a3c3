"""Running a layer's own code on symbols, to learn what it computes and what that depends on.

Only transformers' code is run, and it sees neither the real modules nor its real globals. Every
attribute and function that it reads is noted, so a later call need only find the same ones there.
Projections, norms, dropouts and activations are not entered: each call asks what they are then.
Nor is a mixture of experts, which is simply called.
"""

import functools
import inspect
import sys
import types
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import EncoderDecoderCache, PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from . import _activations, _experts, _norm, _projections, _rope, _structure
from ._guard import is_defined_in, is_idle
from ._symbols import HEADS, Mixed, Opaque, Unknown, Value, require

CONSTANTS = (type(None), bool, int, float, str)
HANDED_ON = ("position_ids", "use_cache")  # nobody may look at these, so any value will do
SINKS = Opaque()
_MISSING = "no such attribute"


class Reads(NamedTuple):
    """What a trace depends on. Objects are numbered from the layer, so copies share their reads."""

    objects: tuple[tuple[int, str, bool], ...] = ()  # owner, name, and whether it is a child module
    attributes: tuple[tuple[int, str, Any], ...] = ()
    methods: tuple[tuple[int, str, Any], ...] = ()
    functions: tuple[tuple[Any, str, Any], ...] = ()  # of a class or of a Python module
    entered: tuple[int, ...] = ()  # the modules whose forward ran

    def have_attributes(self, found: list[Any]) -> bool:
        for owner, name, before in self.attributes:
            now = getattr(found[owner], name, _MISSING)
            if type(now) is not type(before) or now != before:
                return False
        return True

    def find(self, layer: nn.Module) -> list[Any] | None:
        """The objects, if everything is as it was."""
        found: list[Any] = [layer]
        for owner, name, is_child in self.objects:
            each = (found[owner]._modules if is_child else found[owner].__dict__).get(name)
            if each is None:
                return None
            found.append(each)
        for owner, name, before in self.methods:
            if getattr(type(found[owner]), name, None) is not before:
                return None
        for home, name, before in self.functions:
            if getattr(home, name, None) is not before:
                return None
        return found if self.have_attributes(found) else None

    def are_unwatched(self, found: list[Any]) -> bool:
        for owner, name, _ in self.methods:
            if name in found[owner].__dict__:
                return False
        for owner in self.entered:
            if not (is_idle(found[owner]) and _rope.has_no_hub_kernel(found[owner])):
                return False
        return True


class _Spy:
    """Takes the place of a module or a configuration."""

    def __init__(self, trace: "Trace", number: int) -> None:
        vars(self).update(_trace=trace, _number=number)

    def __getattr__(self, name: str) -> Any:
        return self._trace.read(self._number, name)

    def __setattr__(self, name: str, value: Any) -> None:
        raise Unknown

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._trace.call(self._number, *arguments, **keywords)


class Attended(NamedTuple):
    """A call of the attention interface."""

    implementation: str
    default: Any
    module: int
    mask: Opaque | None
    keywords: dict[str, Any]


class _Interface:
    @staticmethod
    def get_interface(name: str, default: Any) -> Any:
        def attend(module: _Spy, q: Value, k: Value, v: Value, mask: Any, **keywords: Any) -> Any:
            attended = Attended(name, default.args[0], module._number, mask, keywords)
            return Value("attention", q, k, v, detail=attended, shape=HEADS), Opaque()

        return attend


def _leaf(module: nn.Module) -> str | None:
    if _projections.is_projection(module):
        return "projection"
    if _norm.is_norm(module):
        return "norm"
    if isinstance(module, (nn.Dropout, nn.Identity)):
        return "dropout"
    return "activation" if _activations.is_known(module) else None


class Trace:
    """One run. With `other_mode`, training and evaluation change places in every module."""

    def __init__(self, layer: nn.Module, other_mode: bool) -> None:
        self._other_mode = other_mode
        self._found: list[Any] = [layer]
        self._objects: dict[tuple[int, str, bool], int] = {}
        self._attributes: dict[tuple[int, str], Any] = {}
        self._methods: dict[tuple[int, str], Any] = {}
        self._functions: dict[tuple[Any, str], Any] = {}
        self._entered: list[int] = []
        self.names: set[str] = set()  # of keywords that some function takes for itself
        self.tables = Opaque(), Opaque()  # cos and sin
        self.layer = _Spy(self, 0)

    def reads(self) -> Reads:
        attributes, methods, functions = (
            tuple((*place, value) for place, value in noted.items())
            for noted in (self._attributes, self._methods, self._functions)
        )
        return Reads(tuple(self._objects), attributes, methods, functions, tuple(self._entered))

    def read(self, number: int, name: str) -> Any:
        owner = self._found[number]
        value = getattr(owner, name, _MISSING)
        if isinstance(value, (nn.Module, PreTrainedConfig)):
            key = number, name, isinstance(value, nn.Module)
            require(name in (owner._modules if key[2] else vars(owner)))
            if key not in self._objects:
                self._objects[key] = len(self._found)
                self._found.append(value)
            return _Spy(self, self._objects[key])
        if inspect.isfunction(method := getattr(type(owner), name, None)):
            self._methods[number, name] = method
            run = functools.wraps(method)(functools.partial(self.run, method))  # with its signature
            return types.MethodType(run, _Spy(self, number))
        if name == "sinks" and isinstance(value, Tensor):  # each call takes them from the module
            return SINKS
        require(type(value) in CONSTANTS)
        if name == "training" and self._other_mode:
            value = not value
        self._attributes[number, name] = value
        if value is _MISSING:
            raise AttributeError(name)
        return value

    def call(self, number: int, /, *arguments: Any, **keywords: Any) -> Any:
        module = self._found[number]
        if step := _leaf(module):
            require(len(arguments) == 1 and not keywords)
            columns = _projections.columns(module) if step == "projection" else 0
            return Value(step, *arguments, detail=number, columns=columns)
        if _experts.is_mixture(module):
            require(len(arguments) == 1 and not keywords)
            return Mixed("mixture", *arguments, detail=number)
        forward = type(module).forward
        self._entered.append(number)
        self._methods[number, "forward"] = forward
        if is_defined_in(forward, __package__):
            stock = module._epifuse_stock
            self._functions[stock, "forward"] = forward = stock.forward
        return self.run(forward, _Spy(self, number), *arguments, **keywords)

    def run(self, decorated: Any, /, *arguments: Any, **keywords: Any) -> Any:
        bare = _structure.undecorated(decorated)
        if bare is None or not bare.old_names.isdisjoint(keywords):
            raise Unknown
        require(_structure.only_hands_on(bare.function, HANDED_ON))
        self.names.update(bare.old_names, bare.parameters)
        home = sys.modules[bare.function.__globals__["__name__"]]
        function = _structure.with_globals(bare.function, functools.partial(self._global, home))
        return function(*arguments, **keywords)

    def _global(self, home: Any, name: str) -> Any:
        value = vars(home)[name]
        self._functions[home, name] = value
        if value is ALL_ATTENTION_FUNCTIONS:
            return _Interface
        if value is EncoderDecoderCache or value is inspect:
            return value
        self._functions |= {(file, name): each for file, name, each in _rope.helpers_of(value)}
        if rotation := _rope.recognise(value):
            return functools.partial(self._rotate, rotation)
        return functools.partial(self.run, value)

    def _rotate(self, rotation: Any, q: Value, k: Value, cos: Opaque, sin: Opaque) -> Any:
        require(cos is self.tables[0] and sin is self.tables[1])
        return Value("rope", q, detail=rotation), Value("rope", k, detail=rotation)
