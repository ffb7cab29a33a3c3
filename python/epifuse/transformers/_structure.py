"""Recognising what a method computes, from its source.

A method is read into one graph of expressions, with its local variables substituted, so their names
and the division into statements do not matter. A pattern is a Python expression in which a name in
capitals stands for anything: `self.ACT(self.FC(X))` finds an activation of a projection.
"""

import ast
import collections
import functools
import inspect
import textwrap
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ._guard import is_defined_in

Bindings = dict[str, Any]  # an attribute's name, or a node


class _Reader(ast.NodeTransformer):
    """Follows plain assignments. What a branch, a loop or a closure may touch becomes opaque."""

    def __init__(self, captured: tuple[str, ...]) -> None:
        self._captured = captured
        self._values: dict[str, ast.expr] = {}
        self.roots: list[ast.AST] = []

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._values.setdefault(node.id, node) if isinstance(node.ctx, ast.Load) else node

    def _forget(self, names: set[str]) -> None:
        self.roots += [ast.Expr(self._values.pop(name)) for name in names & self._values.keys()]

    def read(self, statement: ast.stmt) -> None:
        stored = {
            node.id
            for node in ast.walk(statement)
            if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)
        }
        if isinstance(statement, ast.Assign) and len(statement.targets) == 1:
            (target,) = statement.targets
            parts = target.elts if isinstance(target, ast.Tuple) else [target]
            names = [part.id for part in parts if isinstance(part, ast.Name)]
            if len(names) == len(parts) == len(stored) and stored.isdisjoint(self._captured):
                value = self.visit(statement.value)
                for place, name in enumerate(names):
                    item = ast.Subscript(value, ast.Constant(place), ast.Load())
                    self._values[name] = item if isinstance(target, ast.Tuple) else value
                    self.roots.append(self._values[name])
                return
        self._forget(stored)
        self.roots.append(self.visit(statement))
        self._forget(stored)


def _matches(pattern: Any, node: Any, bound: Bindings, inside: set[ast.AST]) -> bool:
    """Adds to `bound`, and notes the matched nodes in `inside`."""
    name = pattern.id if isinstance(pattern, ast.Name) else pattern
    if isinstance(name, str) and name.isupper():
        return bool(bound.setdefault(name, node) == node)
    if type(pattern) is not type(node):
        return False
    if isinstance(pattern, list):
        return len(pattern) == len(node) and all(
            _matches(*pair, bound, inside) for pair in zip(pattern, node, strict=True)
        )
    if not isinstance(pattern, ast.AST):
        return bool(pattern == node)
    if isinstance(node, (ast.Call, ast.BinOp, ast.Subscript, ast.Attribute)):
        inside.add(node)
    return all(
        _matches(value, getattr(node, field, None), bound, inside)
        for field, value in ast.iter_fields(pattern)
    )


def _attributes(bound: Bindings) -> dict[str, str]:
    return {key: name for key, name in bound.items() if isinstance(name, str)}


class Method:
    """The source of a method. `tree` is as it was written."""

    def __init__(self, function: Any) -> None:
        self.text = textwrap.dedent(inspect.getsource(function))
        self.tree, copy = (self._definition() for _ in range(2))
        reader = _Reader(function.__code__.co_cellvars)
        for statement in copy.body[ast.get_docstring(copy) is not None :]:
            reader.read(statement)
        self._roots = reader.roots
        self._users: dict[ast.AST, set[ast.AST]] = {root: set() for root in reader.roots}
        unvisited = list(self._users)
        while unvisited:
            node = unvisited.pop()
            for child in ast.iter_child_nodes(node):
                if child not in self._users:
                    unvisited.append(child)
                self._users.setdefault(child, set()).add(node)

        self.returns = functools.cache(self._returns)
        self.consists_of = functools.cache(self._consists_of)
        self.takes_a_stand_in = functools.cache(self._takes_a_stand_in)
        self.parameters = list(inspect.signature(function).parameters)
        self.names: set[str] = set(function.__code__.co_names)
        self.mentions = collections.Counter(
            node.attr
            for node in ast.walk(self.tree)
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"
        )

    def _definition(self) -> ast.FunctionDef:
        definition = ast.parse(self.text).body[0]
        if not isinstance(definition, ast.FunctionDef):
            raise TypeError("a lambda has no source of its own")
        return definition

    def uses(self, name: str) -> Iterator[tuple[ast.Name, ast.AST]]:
        """Each place that reads a variable, with the node around it."""
        for parent in ast.walk(self.tree):
            for node in ast.iter_child_nodes(parent):
                if isinstance(node, ast.Name) and node.id == name and type(node.ctx) is ast.Load:
                    yield node, parent

    def calls(self) -> Iterator[tuple[str, list[str]]]:
        """The text of each function that it calls, and of the arguments."""
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Call):
                yield ast.unparse(node.func), list(map(ast.unparse, (*node.args, *node.keywords)))

    def _takes_a_stand_in(self, child: str = "") -> bool:
        """Whether objects that only have their attributes will do for `self` and its child."""
        tested = {given[0] for name, given in self.calls() if name in ("isinstance", "type")}
        is_method = self.parameters[:1] == ["self"] and "super" not in self.names
        return is_method and tested.isdisjoint(("self", f"self.{child}"))

    def find(self, pattern: str) -> Iterator[dict[str, str]]:
        """The attributes of `self` in each expression of this form that can be computed as a whole.

        For that, no value inside it may be used elsewhere, nor any of the attributes. An operand
        named ONLY must have no other use either.
        """
        wanted = ast.parse(pattern, mode="eval").body
        for node in self._users:
            bound: Bindings = {}
            inside: set[ast.AST] = set()
            if not _matches(wanted, node, bound, inside):
                continue
            private = [*(inside - {node}), *filter(None, [bound.get("ONLY")])]
            attributes = _attributes(bound)
            if all(self._users[each] <= inside for each in private) and all(
                self.mentions[name] == 1 for name in attributes.values()
            ):
                yield attributes

    def _consists_of(self, statements: str) -> dict[str, str] | None:
        """As `returns`, for code with branches. Variables' names count, and {X} is the input's."""
        bound: Bindings = {}
        body = self.tree.body[ast.get_docstring(self.tree) is not None :]
        text = textwrap.dedent(statements).format(X=self.parameters[-1])
        is_same = _matches(ast.parse(text).body, body, bound, set()) and len(self.parameters) == 2
        return _attributes(bound) if is_same else None

    def _returns(self, pattern: str) -> dict[str, str] | None:
        """The attributes of `self`, if the method does nothing but return this of its input."""
        bound: Bindings = {}
        inside: set[ast.AST] = set()
        *steps, last = self._roots
        wanted = ast.parse(f"return {pattern}").body[0]
        if not _matches(wanted, last, bound, inside) or len(self.parameters) != 2:
            return None
        is_of_input = getattr(bound.get("X") or bound["ONLY"], "id", None) == self.parameters[1]
        has_more = not inside.issuperset(steps)
        return _attributes(bound) if is_of_input and not has_more else None


@functools.cache
def read(function: Any) -> Method | None:
    """None if there is no source, or a decorator that is not transformers' could do anything."""
    while hasattr(function, "__wrapped__"):
        if not is_defined_in(function, "transformers"):
            return None
        function = function.__wrapped__
    try:
        return Method(function) if inspect.isfunction(function) else None
    except (OSError, SyntaxError, TypeError):
        return None


@functools.cache
def only_hands_on(function: Any, names: tuple[str, ...]) -> bool:
    """Whether a function just passes these variables and `**kwargs` on, under the same names."""
    method, rest = read(function), inspect.getfullargspec(function).varkw or ""
    return method is not None and all(
        isinstance(parent, ast.keyword) and (name == rest or parent.arg == name)
        for name in (*names, rest)
        for _, parent in method.uses(name)
    )


class Bare(NamedTuple):
    function: Any
    parameters: tuple[str, ...]
    old_names: frozenset[str]  # of keywords, which a decorator would have renamed


# Their decorators rename keywords, checkpoint a layer, and route calls to kernels from the Hub.
_DECORATORS = ("transformers.utils.deprecation", "transformers.modeling_layers", "kernels")


@functools.cache
def undecorated(function: Any) -> Bare | None:
    """None unless it is a function of transformers, with only the decorators above."""
    old_names = set()
    while hasattr(function, "__wrapped__"):
        if not any(is_defined_in(function, home) for home in _DECORATORS):
            return None
        old_names.add(inspect.getclosurevars(function).nonlocals.get("old_name", ""))
        function = function.__wrapped__
    if not (inspect.isfunction(function) and is_defined_in(function, "transformers")):
        return None
    return Bare(function, tuple(inspect.getfullargspec(function).args), frozenset(old_names))


class _Globals(dict[str, Any]):
    look_up: Callable[[str], Any]

    def __missing__(self, name: str) -> Any:
        return self.look_up(name)


def with_globals(function: Any, look_up: Callable[[str], Any]) -> Any:
    """The same code, which asks `look_up` for each global. A KeyError leaves it to the builtins."""
    names = _Globals(__name__=function.__globals__["__name__"])
    names.look_up = look_up
    twin = types.FunctionType(
        function.__code__, names, None, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin
