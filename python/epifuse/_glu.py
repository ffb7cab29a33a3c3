"""Gates for arrays."""

from typing import Any

from . import _native
from ._arguments import Activation, broadcast_shape, checked_axis, half_extent
from ._arrays import Array, new_elementwise_result, run, shape_of
from ._streams import Stream


def _gate(
    name: str,
    gate: Array,
    value: Array,
    activation: object,
    out: Array | None,
    stream: Stream | None,
) -> Any:
    shape = broadcast_shape(shape_of(name, "gate", gate), shape_of(name, "value", value))
    y = new_elementwise_result(name, value, shape, gate) if out is None else out
    run(_native.glu, stream, value=value, gate=gate, y=y, activation=activation)
    return y


def gated(
    gate: Array,
    value: Array,
    activation: Activation | None = "silu",
    *,
    out: Array | None = None,
    stream: Stream | None = None,
) -> Any:
    """Returns activation(gate) * value.

    Args:
        gate: Broadcasts against `value`. Each has its own floating dtype.
        value: Any view.
        activation: None multiplies the two as they are.
        out: Receives the result, in any floating dtype; may be either input. Default: a new array
            with the order of axes of `value`, and the two dtypes promoted.
    """
    return _gate("gated", gate, value, activation, out, stream)


def glu(
    x: Array,
    axis: int = -1,
    *,
    activation: Activation | None = "sigmoid",
    out: Array | None = None,
    stream: Stream | None = None,
) -> Any:
    """Returns the first half of x along `axis`, gated by the second as in `gated`."""
    shape = shape_of("glu", "x", x)
    axis = checked_axis("glu", axis, shape)
    half = half_extent(shape, axis)
    packed: Any = x
    value, gate = (packed[(slice(None),) * axis + (slice(i, i + half),)] for i in (0, half))
    return _gate("glu", gate, value, activation, out, stream)
