"""The blocks as operators: their kernels, and an autograd node that spares the host's time.

A block has about a hundred fields, most of them None, and a small model's step waits for the host.
So a plain call does not go through Differentiable's node, which visits every field. Its own takes
only the tensors that are present, saves them all, and makes their gradients in one allocation.
It also runs under the profiler, where the dispatcher would take ten times as long.

A plain call may have `makers`: for some frozen weights, by name, a function that makes the weight
again. Those are not saved.
"""

import math
from collections.abc import Callable
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from .._execution import current, resume
from .._native import find_unprofiled_route, new_adjacent
from .._ops.blocks import Block, Fields, heads_in_qkv, joinable, part_gradients
from .._structs import DTYPES, ENTRIES, outline
from . import _results
from ._eager import is_compiling, new_bytes
from ._gradients import Differentiable, Layout, apply_of
from ._operands import needs_gradient
from ._operators import AUTOGRAD, KERNEL
from ._options import keep_for_recomputation, saved_tensor_hooks
from ._saved import aligned, saving_kernel

# The size of the saved buffer does not depend on these, whose shapes would not fit one token.
_BY_SEQUENCE = {"bias", "mask", "query_starts", "key_starts", "key_lengths"}
_BY_SEQUENCE |= {"max_queries", "max_keys", "causal_offset", "window"}


def _fake(call: Any) -> None:
    """The library says what one token saves, and so it also checks the weights' shapes."""
    call.allocate(_results)
    if not call.save:
        return
    values = {name: value for name, value in vars(call).items() if name not in _BY_SEQUENCE}
    for name, value in values.items():
        if isinstance(value, Tensor):
            is_per_token = name in ("x", "y", "qkv", "cos", "sin") and value.dim()
            shape = (*[1] * (value.dim() - 1), value.shape[-1]) if is_per_token else value.shape
            values[name] = outline(DTYPES.get(value.dtype, 0), [int(each) for each in shape])
    bytes_per_token = ENTRIES[call.entry].saved_size(values)
    call.saved = new_bytes(call.x, math.prod([*call.x.shape[:-1], bytes_per_token]))


def keys_and_values(qkv: Tensor, heads: tuple[int, ...], head_dim: int) -> tuple[Tensor, Tensor]:
    count, key_heads, first_key, first_value = heads
    by_head = qkv.unflatten(-1, (count, head_dim)).transpose(1, 2)
    return by_head.narrow(1, first_key, key_heads), by_head.narrow(1, first_value, key_heads)


def _backward_kernel(call: Any) -> None:
    part_gradients(call)
    call.saved = aligned(call.entry, call.saved)
    if getattr(call, "dqkv", None) is not None:  # of which only the keys and values were handed out
        call.dkeys, call.dvalues = keys_and_values(call.dqkv, heads_in_qkv(call), call.head_dim)
        if call.dy is None:
            call.dy = call.x.new_zeros(()).expand_as(call.x)
    ENTRIES[call.entry].call(current(), vars(call))


def _place(name: str) -> int:
    """In the buffer of gradients. So those of q, k and v are adjacent, and matrices aligned."""
    member = "vector" if "norm" in name else name.partition("_")[2]
    return {"weight": 1, "lora_a": 2, "lora_b": 3, "bias": 4, "vector": 5}.get(member, 0)


class BlockOperator(Differentiable[Block]):
    def __init__(self, description: type[Block]) -> None:
        self._entry = ENTRIES[f"{description.entry}_backward"]
        super().__init__(
            description,
            saving_kernel,
            _fake,
            differentiate=self._join_and_fill,
            backward_kernel=_backward_kernel,
            backward_fields={*self._entry.fields, "dqkv"},
        )
        self._ordered = sorted(self.tensors, key=_place)
        self._inputs = {f"d{name}" for name in self.tensors if not _place(name)}
        self._gradient_of = dict(zip(self._learnt, self._gradients, strict=True))
        self._apply_plain = apply_of(self.name, self._plain_forward, self._make_plain_backward())

    def run(self, call: Block) -> tuple[Any, ...]:
        if is_compiling():
            return super().run(call)
        values = vars(call)
        names = [*filter(values.__contains__, self._ordered)]
        tensors = (*map(values.get, names),)
        route = find_unprofiled_route(tensors)
        if "makers" in values and needs_gradient(tensors):
            names = [name for name in names if name not in values["makers"]]
            tensors, values["is_watched"] = (*map(values.get, names),), route != AUTOGRAD
        elif route != AUTOGRAD:
            return super().run(call)
        call.save = True
        return (*self._apply_plain(call, names, *tensors), None)

    def _plain_forward(self, ctx: Any, call: Any, names: list[str], *tensors: Tensor) -> Any:
        if saved_tensor_hooks(True):
            keep_for_recomputation()
        values = vars(call)
        if values.get("is_watched"):
            values.update(zip(self.results, self.dispatch(call), strict=True))
        else:
            saving_kernel(call)
        carriers = self._carriers_of(call)
        for name in "y", *names, *values.get("makers", ()):  # a hook must be able to free them
            del values[name]
        ctx.save_for_backward(*tensors, values.pop("qkv", None), values.pop("saved"))
        ctx.set_materialize_grads(False)
        ctx.kept = (current(), names, ctx.needs_input_grad[2:], values)
        return carriers

    def _make_plain_backward(self) -> Callable[..., Any]:
        """Compiled autograd takes a function, but no method."""

        def backward(ctx: Any, dy: Tensor | None, dqkv: Tensor | None = None) -> Any:
            options, names, needs, settings = ctx.kept
            tensors, gradients = ctx.saved_tensors, [*map(self._gradient_of.get, names)]
            values = {"dy": dy, **settings, "qkv": tensors[-2], "saved": tensors[-1]}
            values.update(zip(names, tensors, strict=False))
            if "makers" in values:
                values.update({name: make() for name, make in values["makers"].items()})
            is_usual = (
                dy is not None and dqkv is None and not (is_compiling() or torch.is_grad_enabled())
            )
            if (
                is_usual
                and options is current()
                and find_unprofiled_route((dy, *tensors)) == KERNEL
            ):
                self._allocate_gradients(
                    values, [*compress(gradients, needs)], [*compress(tensors, needs)]
                )
                values["saved"] = aligned(self.name, tensors[-1])
                self._entry.call(options, values)
            elif dy is not None or dqkv is not None:
                values["dqkv"] = dqkv
                wanted = [name for name, need in zip(names, needs, strict=True) if need]
                values = resume(options, self._differentiate_values, values, wanted)
            return None, None, *map(values.get, gradients)

        return backward

    def _allocate_gradients(self, values: Fields, names: list[Any], tensors: list[Tensor]) -> None:
        """Those of the inputs come first, and have memory of their own."""
        count = len(self._inputs.intersection(names))
        for name, tensor in zip(names[:count], tensors, strict=False):
            values[name] = _results.dense(tensor, tensor.shape, tensor.dtype)
        values.update(zip(names[count:], new_adjacent(tensors[count:]), strict=True))

    def _differentiate_values(self, values: dict[str, Any], wanted: list[str]) -> dict[str, Any]:
        """As any other operator does."""
        for name in wanted:
            values[self._gradient_of[name]] = Layout(values[name], name in Block.row_major)
        defaults = self.description
        arguments: Any = [values.get(n, getattr(defaults, n, None)) for n in self._operator.fields]
        call = self._operator.description(*arguments)
        self._join_and_fill(call, call.x)
        return {name: getattr(call, name) for name in self._gradients}

    def _join_and_fill(self, call: Any, like: Tensor) -> None:
        """A compiler would copy adjacent views that an operator writes to, so they go as one."""
        for names in joinable(call):
            layouts = [getattr(call, f"d{name}") for name in names]
            first = layouts[0]
            if all(each and each.strides is None and each.dtype is first.dtype for each in layouts):
                for name in names:
                    setattr(call, f"d{name}", None)
                rows = sum(each.shape[0] for each in layouts)
                setattr(call, f"d{names[0]}", first.with_rows(rows))
        self.fill(call, like)
        part_gradients(call)
