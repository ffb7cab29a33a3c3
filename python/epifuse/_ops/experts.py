"""A mixture of experts, from the indices and weights that a router has chosen."""

import math
from dataclasses import dataclass
from typing import Any

from .._arguments import Activation, Joining
from .._arrays import Array, run, shape_of
from .._streams import Stream
from .description import Allocator, Description, Names, ScalarType, Shape, Tensor
from .gemm import count_present


def _gemm_flops(call: Any, weight: Tensor | None) -> int:
    """The host cannot tell which experts are another rank's, so those count too."""
    return 0 if weight is None else 2 * math.prod([*call.indices.shape, *weight.shape[1:]])


@dataclass
class Experts(Description):
    x: Tensor
    indices: Tensor
    weights: Tensor
    gate_weight: Tensor
    value_weight: Tensor | None
    down_weight: Tensor
    gate_bias: Tensor | None
    value_bias: Tensor | None
    down_bias: Tensor | None
    activation: str | None
    joining: str | None = None
    limit: float | None = None
    gate_scale: float = 1.0
    value_offset: float = 0.0
    dtype: ScalarType = None
    save: bool = False

    name = "experts"
    results = ("y", "saved")
    constants = ("saved",)
    factors = ("x", "gate_weight", "value_weight", "down_weight")
    contracted = ("x", "gate_weight")
    row_major = ("x", "weights")

    def allocate(self, new: Allocator) -> None:
        self.y = new.dense(self.x, self.x.shape, self.dtype)

    def flatten_tokens(self, x: Shape, indices: Shape, weights: Shape) -> None:
        """Given those three shapes. Afterwards the C library could only compare counts."""
        if not x or not indices or indices[:-1] != x[:-1] or weights != indices:
            raise ValueError(
                "experts: x must be [..., K], and indices and weights [..., C] with its leading "
                f"axes, not {list(x)}, {list(indices)} and {list(weights)}"
            )
        tokens = math.prod([*x[:-1]])
        self.x = self.x.reshape((tokens, x[-1]))
        self.indices = self.indices.reshape((tokens, indices[-1]))
        self.weights = self.weights.reshape((tokens, indices[-1]))

    def expect_backward(self) -> None:
        self.save = True

    def lacks(self) -> Names:
        return () if self.save else ("save", "saved")

    def flops(self) -> int:
        weights = self.gate_weight, self.value_weight, self.down_weight
        return sum(_gemm_flops(self, weight) for weight in weights)

    @classmethod
    def backward_flops(cls, call: Any) -> int:
        before = (call.dx, call.dgate_weight, call.dvalue_weight, call.dgate_bias, call.dvalue_bias)
        gemms = (
            (count_present(call.dx, call.dgate_weight), call.gate_weight),
            (count_present(call.dx, call.dvalue_weight), call.value_weight),
            (bool(count_present(*before)) + count_present(call.ddown_weight), call.down_weight),
        )
        return sum(count * _gemm_flops(call, weight) for count, weight in gemms)


def experts(
    x: Array,
    indices: Array,
    weights: Array,
    gate_weight: Array,
    value_weight: Array | None,
    down_weight: Array,
    *,
    activation: Activation | None = "silu",
    gate_bias: Array | None = None,
    value_bias: Array | None = None,
    down_bias: Array | None = None,
    joining: Joining | None = None,
    limit: float | None = None,
    gate_scale: float = 1.0,
    value_offset: float = 0.0,
    out: Array | None = None,
    bad_data_out: Array | None = None,
    stream: Stream | None = None,
) -> Any:
    """Returns for each token the sum over c of weights[c] * gated_mlp(x) of expert indices[c].

    Args:
        x: [..., K].
        indices: [..., C], in int32 or int64. One of E or more is another rank's expert, and adds
            nothing. A negative one is bad data.
        weights: [..., C].
        gate_weight: [E, N, K], with any strides, as the other two.
        value_weight: [E, N, K]. If it is None and there is no `joining`, the experts are plain
            MLPs.
        down_weight: [E, K, N].
        gate_bias: [E, N], as is `value_bias`.
        down_bias: [E, K].
        joining: The gate's weight and bias have 2 * N rows, and hold the value's too: as their
            second half ("halves") or in their odd rows ("interleaved").
        limit: The gate is clamped to at most this, and the value to at most this magnitude.
        gate_scale: With s here, the activation is activation(s * gate) / s.
        value_offset: Is added to the value, after its limit.
        out: Receives the result of an x of [T, K]. Default: a new array of x's dtype.
    """
    layers = (gate_weight, value_weight, down_weight, gate_bias, value_bias, down_bias)
    gating = (activation, joining, limit, gate_scale, value_offset)
    call, shape = Experts(x, indices, weights, *layers, *gating), shape_of("experts", "x", x)
    if len(shape) == 2:
        return run(call, stream, bad_data_out, y=out)[0]
    if out is not None:
        raise ValueError(f"experts: with out=, x must be [T, K], not {list(shape)}")
    call.flatten_tokens(
        shape, shape_of("experts", "indices", indices), shape_of("experts", "weights", weights)
    )
    return run(call, stream, bad_data_out)[0].reshape(shape)
