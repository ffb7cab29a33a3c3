"""What the attention functions that we stand in for compute: SDPA's, and each model's eager one."""

import ast
import functools
import inspect
import types
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from transformers.integrations import sdpa_attention

from ..torch import attention
from . import _structure
from ._guard import Stock, is_defined_in

_KNOWN = {"dropout", "scaling", "is_causal", "position_bias", "softcap", "output_attentions"}


class Implementation(NamedTuple):
    is_eager: bool
    has_position_bias: bool
    has_softcap: bool  # or else it ignores or refuses one
    has_sinks: bool  # the module's
    unknown: tuple[str, ...]  # keywords that it reads and we do not
    stock: Stock


known: dict[Any, Implementation] = {}


def _keywords_read(function: Any) -> set[str] | None:
    """Those after the mask. None if it hands the rest on, so that any of them may matter."""
    method = _structure.read(function)
    if method is None:
        return None
    read = set(method.parameters[5:]) - {"kwargs"}
    lookups = [
        node.args[0].value
        for node in ast.walk(method.tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "kwargs.get"
        if isinstance(node.args[0], ast.Constant)
    ]
    return (
        read | set(map(str, lookups)) if len(lookups) == len(list(method.uses("kwargs"))) else None
    )


def _agrees(function: Any, found: Implementation) -> bool:
    """Tries an eager function on a small problem, with everything that we would take from it."""
    seeded = torch.Generator().manual_seed(0)
    draw = functools.partial(torch.randn, generator=seeded, dtype=torch.float32, device="cpu")
    q, k, v, mask, bias = draw(2, 2, 3, 8), *draw(2, 2, 2, 5, 8), draw(2, 1, 3, 5), draw(1, 2, 3, 5)
    sinks, softcap = draw(2) if found.has_sinks else None, 1.5 if found.has_softcap else None
    module = types.SimpleNamespace(training=False, num_key_value_groups=1, head_dim=8, sinks=sinks)
    keywords: dict[str, Any] = {"scaling": 0.6, "dropout": 0.5, "softcap": softcap}
    if found.has_position_bias:
        keywords["position_bias"] = bias
    try:
        y = function(module, q, k, v, mask, **keywords)[0]
    except (AttributeError, TypeError, RuntimeError):  # it needs more than the interface gives
        return False
    bias = mask + bias if found.has_position_bias else mask
    expected = attention(q, k, v, bias=bias, scale=0.6, softcap=softcap, sinks=sinks).transpose(
        1, 2
    )
    return y.shape == expected.shape and torch.allclose(y, expected, atol=1e-4)


def learn(function: Any) -> bool:
    """Enters a function of transformers in `known`, if it computes what our kernel does."""
    if function in known:
        return True
    is_stock = is_defined_in(function, "transformers") and not hasattr(function, "__wrapped__")
    read = _keywords_read(function) if is_stock else None
    if read is None:
        return False
    home, names = inspect.getmodule(function), function.__code__.co_names
    is_eager = home is not sdpa_attention
    helpers = [(home, name) for name in names if inspect.isfunction(vars(home).get(name))]
    steps = [(torch, "matmul"), (functional, "softmax"), (functional, "dropout")]
    found = Implementation(
        is_eager,
        has_position_bias="position_bias" in read,
        has_softcap=is_eager and "softcap" in read,
        has_sinks="sinks" in names,
        unknown=tuple(sorted(read - _KNOWN)),
        stock=Stock(
            *helpers, *(steps if is_eager else [(functional, "scaled_dot_product_attention")])
        ),
    )
    with torch.autocast("cpu", enabled=False):
        if not is_eager or _agrees(function, found):
            known[function] = found
    return function in known
