"""epifuse::linear_gated and epifuse::gated_mlp."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _execution, _native
from .._arguments import Activation, layer_shape, one_row
from ._eager import RUNTIME, is_compiling, new_dense, new_like
from ._gradients import Backward, matching_layout, row_major_layout
from ._operators import Operator, Tensors, check_inner_extents, product_operands


class _Layer:
    """epifuse::NAME(x, weights..., biases..., activation, dtype, keep) -> (y, gate, value).

    The two pre-activations are kept if `keep` is set. Otherwise the backward pass recomputes them.
    """

    def __init__(self, name: str, function: str, projections: Sequence[str]) -> None:
        weights = [f"{projection}_weight" for projection in projections]
        biases = [f"{projection}_bias" for projection in projections]
        self._name = name
        self._native: _native.Operator = getattr(_native, function)
        self._fields = ("x", *weights, *biases)
        self._names = (*self._fields, "activation", "y", "gate", "value")
        self._weights = slice(1, 1 + len(weights))
        self._needed = slice(3 + len(weights))  # by the backward pass: all but down_bias

        parameters = [f"Tensor {field}" for field in ("x", *weights)]
        parameters += [f"Tensor? {field}" for field in biases]
        self._forward = Operator(
            f"{name}({', '.join(parameters)}, str? activation, ScalarType dtype, bool keep)"
            " -> (Tensor, Tensor, Tensor)",
            self._kernel,
            self._fake,
        )
        self._backward = Backward(
            name,
            inputs=("dy", *self._fields[self._needed], "gate", "value"),
            gradients=[f"d{field}" for field in self._fields],
            settings={"activation": "str?"},
            function=function,
        )
        self._forward.differentiate(self._save, self._differentiate)

    def _outputs(self, inputs: tuple[Any, ...]) -> tuple[Tensor, Tensor | None, Tensor | None]:
        x, weights, (dtype, keep) = inputs[0], inputs[self._weights], inputs[-2:]
        y = new_dense(x, layer_shape(self._name, x.shape, weights[-1].shape), dtype)
        if not keep:
            return y, None, None
        gate = new_dense(x, layer_shape(self._name, x.shape, weights[0].shape), x.dtype)
        return y, gate, new_like(gate, x.dtype)

    def _kernel(self, *inputs: Any) -> tuple[Tensor | None, ...]:
        y, gate, value = self._outputs(inputs)
        self._native(_execution.current(), RUNTIME, self._names, *inputs[:-2], y, gate, value)
        return y, gate, value

    def _fake(self, *inputs: Any) -> tuple[Tensor | None, ...]:
        outputs = self._outputs(inputs)
        for weight in inputs[1:3]:
            check_inner_extents(self._name, inputs[0], weight)
        return outputs

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        ctx.save_for_backward(*inputs[self._needed], *output[1:])
        ctx.layouts = (row_major_layout(inputs[0]), *map(matching_layout, inputs[1:-3]))
        ctx.settings = (inputs[-3],)
        ctx.set_materialize_grads(False)

    def _differentiate(self, ctx: Any, dy: Tensor | None, *others: Tensor | None) -> Tensors:
        if any(gradient is not None for gradient in others):
            raise NotImplementedError(
                f"epifuse::{self._name} keeps gate and value for its own backward pass only"
            )
        if dy is None:
            return (None,) * (len(self._fields) + 3)
        gradients = self._backward(dy, (dy, *ctx.saved_tensors), ctx.layouts, ctx.settings)
        return (*gradients, None, None, None)

    def __call__(
        self,
        x: Tensor,
        weights: Sequence[Tensor],
        biases: Tensors,
        activation: str | None,
        recompute: bool,
        dtype: torch.dtype | None,
    ) -> Tensor:
        x, *operands = product_operands(self._name, x, *weights)
        vector = x.dim() == 1
        tensors = (one_row(x) if vector else x, *operands, *biases)
        call, recorded = self._forward.route(tensors)
        settings = (activation, dtype or x.dtype, recorded and not recompute)
        y: Tensor = call(*tensors, *settings)[0]
        return y.squeeze(0) if vector else y


_linear_gated = _Layer("linear_gated", "linear_glu", ("gate", "value"))
_gated_mlp = _Layer("gated_mlp", "gated_mlp", ("gate", "value", "down"))

_GATING = ("gate_weight", "value_weight", "gate_bias", "value_bias", "activation")
_linear_gated_shortcut = _native.shortcut("linear_glu", "layer", ("x", *_GATING))
_gated_mlp_shortcut = _native.shortcut(
    "gated_mlp", "layer", ("x", "down_weight", "down_bias", *_GATING)
)


def linear_gated(
    x: Tensor,
    gate_weight: Tensor,
    value_weight: Tensor,
    gate_bias: Tensor | None = None,
    value_bias: Tensor | None = None,
    *,
    activation: Activation | None = "silu",
    recompute: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns activation(x @ gate_weight.T + gate_bias) * (x @ value_weight.T + value_bias).

    Args:
        x: [..., K].
        gate_weight: [N, K]. It and `value_weight` may be the halves of one tensor.
        value_weight: [N, K].
        gate_bias: [N].
        value_bias: [N].
        activation: Applied to the gate.
        recompute: Save only the inputs, and repeat the two products in the backward pass.
        out_dtype: Default: that of x.
    """
    weights, biases = (gate_weight, value_weight), (gate_bias, value_bias)
    if not (is_compiling() or out_dtype):
        direct: Tensor | None = _linear_gated_shortcut(x, *weights, *biases, activation)
        if direct is not None:
            return direct
    return _linear_gated(x, weights, biases, activation, recompute, out_dtype)


def gated_mlp(
    x: Tensor,
    gate_weight: Tensor,
    value_weight: Tensor,
    down_weight: Tensor,
    *,
    activation: Activation | None = "silu",
    gate_bias: Tensor | None = None,
    value_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    recompute: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns linear_gated(...) @ down_weight.T + down_bias, with down_weight [P, N].

    Beside its inputs it saves only the two pre-activations, and with `recompute` not even those.
    """
    if not (is_compiling() or out_dtype):
        gating = (gate_weight, value_weight, gate_bias, value_bias, activation)
        direct: Tensor | None = _gated_mlp_shortcut(x, down_weight, down_bias, *gating)
        if direct is not None:
            return direct
    weights, biases = (gate_weight, value_weight, down_weight), (gate_bias, value_bias, down_bias)
    return _gated_mlp(x, weights, biases, activation, recompute, out_dtype)
