"""Gates and gated layers for arrays."""

from typing import Any

from ._arguments import Activation, checked_axis, half_extent
from ._arrays import Array, run, shape_of
from ._descriptions.gated import Gated, GatedMlp, LinearGated
from ._streams import Stream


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
    return run(Gated(gate, value, activation), stream, y=out)[0]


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
    call = Gated(gate, value, activation)
    call.name = "glu"
    return run(call, stream, y=out)[0]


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
    call = LinearGated(x, gate_weight, value_weight, gate_bias, value_bias, activation)
    return run(call, stream, y=out)[0]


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
    gating = (gate_weight, value_weight, gate_bias, value_bias, activation)
    return run(GatedMlp(x, *gating, down_weight, down_bias), stream, y=out)[0]
