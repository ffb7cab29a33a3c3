"""Gated layers for arrays."""

from typing import Any

from . import _native
from ._arguments import Activation, layer_shape, one_row
from ._arrays import Array, new_result, run, shape_of
from ._streams import Stream


def _run(
    operator: "_native.Operator", stream: Stream | None, x: Array, y: Array, **fields: Any
) -> None:
    if len(x.shape) == 1:
        x, y = one_row(x), one_row(y)
    run(operator, stream, x=x, y=y, **fields)


def linear_gated(
    x: Array,
    gate_weight: Array,
    value_weight: Array,
    gate_bias: Array | None = None,
    value_bias: Array | None = None,
    *,
    activation: Activation | None = "silu",
    out: Array | None = None,
    stream: Stream | None = None,
) -> Any:
    """Returns activation(x @ gate_weight.T + gate_bias) * (x @ value_weight.T + value_bias).

    Args:
        x: [..., K].
        gate_weight: [N, K]. It and `value_weight` may be the halves of one array.
        value_weight: [N, K].
        gate_bias: [N].
        value_bias: [N].
        activation: Applied to the gate.
        out: Receives the result, [..., N]. Default: a new array of x's dtype.
    """
    name = "linear_gated"
    shape = layer_shape(name, shape_of(name, "x", x), shape_of(name, "gate_weight", gate_weight))
    y = new_result(name, x, shape) if out is None else out
    _run(
        _native.linear_glu,
        stream,
        x,
        y,
        gate_weight=gate_weight,
        value_weight=value_weight,
        gate_bias=gate_bias,
        value_bias=value_bias,
        activation=activation,
    )
    return y


def gated_mlp(
    x: Array,
    gate_weight: Array,
    value_weight: Array,
    down_weight: Array,
    *,
    activation: Activation | None = "silu",
    gate_bias: Array | None = None,
    value_bias: Array | None = None,
    down_bias: Array | None = None,
    out: Array | None = None,
    stream: Stream | None = None,
) -> Any:
    """Returns linear_gated(...) @ down_weight.T + down_bias, with down_weight [P, N]."""
    name = "gated_mlp"
    shape = layer_shape(name, shape_of(name, "x", x), shape_of(name, "down_weight", down_weight))
    y = new_result(name, x, shape) if out is None else out
    _run(
        _native.gated_mlp,
        stream,
        x,
        y,
        gate_weight=gate_weight,
        value_weight=value_weight,
        down_weight=down_weight,
        gate_bias=gate_bias,
        value_bias=value_bias,
        down_bias=down_bias,
        activation=activation,
    )
    return y
