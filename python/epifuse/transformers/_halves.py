"""Reading a layer's trace as an attention block followed by an MLP block or a mixture of experts.

The trace is read backwards from the result. Modules are given by their numbers in its reads.
"""

import contextlib
import inspect
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch import nn

from . import _steps, _structure
from ._rope import Rotation
from ._symbols import TOKENS, Cache, Opaque, Unknown, Value, require
from ._trace import CONSTANTS, HANDED_ON, SINKS, Reads, Trace

CACHES = ("cache", "past_key_values")  # the parameter's name, now and in earlier versions
_REST = "any other keyword"

Core = TypeVar("Core")


class Frame(NamedTuple):
    """after(x + scale * branch(dropout(output(core(before(x))))))."""

    before: int | None
    output: int
    dropout: int | None
    branch: int | None
    scale: float
    after: int | None


class Inputs(NamedTuple):
    """The projections of a core's input: one for each part, or one with the parts in order."""

    modules: tuple[int, ...]
    sizes: tuple[int, ...] = ()  # of the parts of a joined one


class Attention(NamedTuple):
    inputs: Inputs  # q, k and v
    head_dimension: int
    q_norm: int | None
    k_norm: int | None
    rotation: Rotation | None
    cache_index: int | None
    module: int
    implementation: str
    default: Any  # the model's eager function
    keywords: tuple[tuple[str, Any], ...]  # for that function
    takes_rest: bool  # it also gets the keywords that the layer has no name for


class Mlp(NamedTuple):
    inputs: Inputs  # gate and up, or up alone
    activation: int


class Mixture(NamedTuple):
    """It is its frame's `output`, and has no core."""

    returns_pair: bool


class Halves(NamedTuple):
    first: Frame
    attention: Attention
    second: Frame
    mlp: Mlp | Mixture
    reserved: tuple[str, ...]  # keywords that would change the course of the code


class _Chain:
    """Takes steps off a value, from the last."""

    def __init__(self, value: Value) -> None:
        self.value = value

    def optional(self, step: str) -> Any:
        """The step's detail, or None if it is not the last one."""
        if self.value.name != step:
            return None
        detail, self.value = self.value.detail, self.value.inputs[0]
        return detail

    def required(self, step: str) -> Any:
        require(self.value.name == step)
        return self.optional(step)

    def fork(self, step: str) -> list["_Chain"]:
        require(self.value.name == step)
        return [_Chain(each) for each in self.value.inputs]


def _inputs(parts: list[_Chain]) -> tuple[Inputs, Value]:
    slices = [part.optional("slice") for part in parts]
    results = [part.value for part in parts]
    modules = tuple(part.required("projection") for part in parts)
    x = parts[0].value
    require(all(part.value is x for part in parts))
    if not any(slices):
        require(len(set(modules)) == len(parts))
        return Inputs(modules), x
    require(all(slices) and all(each is results[0] for each in results))
    ends = [0, *(stop for _, stop in slices)]
    require(slices == list(itertools.pairwise(ends)) and ends[-1] == results[0].columns)
    return Inputs(modules[:1], tuple(stop - start for start, stop in slices)), x


def _mlp(hidden: _Chain) -> tuple[int, Mlp | Mixture, Value]:
    returns_pair = hidden.optional("first of two") is not None
    if (mixture := hidden.optional("mixture")) is not None:
        return mixture, Mixture(returns_pair), hidden.value
    down = hidden.required("projection")
    parts = hidden.fork("multiply") if hidden.value.name == "multiply" else [hidden]
    parts.sort(key=lambda part: part.value.name != "activation")
    activation = parts[0].required("activation")
    inputs, x = _inputs(parts)
    require(len(set(inputs.sizes)) <= 1)
    return down, Mlp(inputs, activation), x


def _head_norm(heads: _Chain) -> Any:
    """It acts on the last axis, so it may come on either side of the transposition."""
    norm = heads.optional("norm")
    heads.required("transpose")
    return heads.optional("norm") if norm is None else norm


def _attention(joined: _Chain, given: dict[str, Any]) -> tuple[int, Attention, Value]:
    output = joined.required("projection")
    joined.required("join heads")
    q, k, v = parts = joined.fork("attention")
    implementation, default, module, mask, keywords = joined.value.detail
    index, rotation = k.optional("cache k"), q.optional("rope")
    require(v.optional("cache v") == index and k.optional("rope") is rotation)
    q_norm, k_norm = _head_norm(q), _head_norm(k)
    v.required("transpose")
    size, *other_sizes = {part.required("split heads") for part in parts}
    require(not other_sizes and mask is given["attention_mask"])
    inputs, x = _inputs(parts)

    takes_rest = keywords.pop(_REST, None) is not None
    for name in HANDED_ON:  # it is enough to know that they are there
        if name in keywords and keywords[name] is given.get(name):
            keywords[name] = True
    if keywords.get("s_aux") is SINKS:  # for functions other than the model's own
        keywords["s_aux"] = True
    require(all(type(each) in CONSTANTS for each in keywords.values()))
    call = module, implementation, default, tuple(keywords.items()), takes_rest
    return output, Attention(inputs, size, q_norm, k_norm, rotation, index, *call), x


def _half(y: Value, core: Callable[[_Chain], tuple[int, Core, Value]]) -> tuple[Frame, Core, Value]:
    """`core` gives the frame's `output`, the core and its input. Also returns the half's input."""
    total = _Chain(y)
    after = total.optional("norm")
    terms = [term.value for term in total.fork("add")]
    for x, other in terms, terms[::-1]:
        with contextlib.suppress(Unknown):
            branch = _Chain(other)
            scale, norm, dropout = map(branch.optional, ("scale", "norm", "dropout"))
            output, found, normed = core(branch)
            start = _Chain(normed)
            before = None if normed is x else start.required("norm")
            require(start.value is x and (scale is None or scale > 0))
            return Frame(before, output, dropout, norm, scale or 1.0, after), found, x
    raise Unknown


class Call(NamedTuple):
    """What a trace holds for, beside its reads."""

    is_training: bool
    has_mask: bool
    has_cache: bool


class Signature(NamedTuple):
    """That of a layer's forward, without `self`. The first parameter takes the hidden states."""

    names: tuple[str, ...]
    cache: str
    needed: tuple[str, ...]  # a call must give these, and not as None
    unused: tuple[tuple[str, Any], ...]  # and leave these at their defaults


def signature(layer: nn.Module) -> Signature | None:
    bare = _structure.undecorated(_steps.stock_forward(layer))
    if bare is None or "attention_mask" not in bare.parameters:
        return None
    names, parameters = bare.parameters[1:], inspect.signature(bare.function).parameters
    cache = next((name for name in CACHES if name in names), "")
    needed = tuple(name for name in (names[0], "position_embeddings") if name in names)
    others = [name for name in names if name not in (*needed, *HANDED_ON, cache, "attention_mask")]
    return Signature(names, cache, needed, tuple((n, parameters[n].default) for n in others))


def _read(trace: Trace, forward: Any, parameters: Signature, call: Call) -> Halves:
    x, cache = Value("input", shape=TOKENS), Cache()
    given: dict[str, Any] = {name: Opaque() for name in HANDED_ON if name in parameters.names}
    given[_REST] = Opaque()
    given["attention_mask"] = Opaque() if call.has_mask else None
    if "position_embeddings" in parameters.names:
        given["position_embeddings"] = trace.tables
    if call.has_cache:
        given[parameters.cache] = cache
    y = trace.run(forward, trace.layer, x, **given)
    require(isinstance(y, Value))
    second, mlp, middle = _half(y, _mlp)
    first, attention, start = _half(middle, lambda joined: _attention(joined, given))
    require(start is x and cache.updates == call.has_cache == (attention.cache_index is not None))
    reserved = {*trace.names, *CACHES, *dict(attention.keywords)}
    reserved -= {*parameters.names, *HANDED_ON}
    return Halves(first, attention, second, mlp, tuple(sorted(reserved)))


def read(layer: nn.Module, parameters: Signature, call: Call) -> tuple[Reads, Halves | None]:
    """The halves of a layer in such a call, or None. Either holds for as long as the reads do."""
    trace = Trace(layer, other_mode=call.is_training != layer.training)
    try:
        halves = _read(trace, _steps.stock_forward(layer), parameters, call)
    except Exception:  # the code may fail in any way at a symbol
        halves = None
    return trace.reads(), halves
