"""A mixture of experts for PyTorch."""

from typing import Any

import torch
from torch import Tensor

from .._arguments import Activation, Joining
from .._execution import current
from .._ops.experts import Experts
from .._structs import DTYPES, ENTRIES, outline
from . import _results
from ._eager import new_bytes
from ._gradients import Differentiable
from ._operands import require_data
from ._saved import aligned, saving_kernel


def _saved_size(call: Any, tokens: int) -> int:
    """A query, which also checks the weights' shapes."""
    values = dict(vars(call))
    for name, value in values.items():
        if isinstance(value, Tensor):
            is_per_token = name in ("x", "indices", "weights", "y")
            shape = (tokens, *value.shape[1:]) if is_per_token else value.shape
            dtype = torch.int64 if value.dtype is torch.int32 else value.dtype
            values[name] = outline(DTYPES.get(dtype, 0), [int(each) for each in shape])
    return ENTRIES["experts"].saved_size(values)


def _fake(call: Any) -> None:
    """The saved size is linear in the tokens, so two queries leave their count a symbol."""
    call.allocate(_results)
    if call.save:
        one, two = _saved_size(call, 1), _saved_size(call, 2)
        call.saved = new_bytes(call.x, one + (two - one) * (call.x.shape[0] - 1))


def _backward_kernel(call: Any) -> None:
    call.saved = aligned(call.entry, call.saved)
    ENTRIES[call.entry].call(current(), vars(call))


operator = Differentiable(Experts, saving_kernel, _fake, backward_kernel=_backward_kernel)


def experts(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_weight: Tensor,
    value_weight: Tensor | None,
    down_weight: Tensor,
    *,
    activation: Activation | None = "silu",
    gate_bias: Tensor | None = None,
    value_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    joining: Joining | None = None,
    limit: float | None = None,
    gate_scale: float = 1.0,
    value_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns for each token the sum over c of weights[c] * gated_mlp(x) of expert indices[c].

    The arguments are those of `epifuse.experts`, and `out_dtype` is by default that of x. Gradients
    reach x, `weights` and the experts' tensors, and a frozen weight costs no product. Beside its
    inputs it saves only the gates and the values.
    """
    layers = (gate_weight, value_weight, down_weight, gate_bias, value_bias, down_bias)
    gating = (activation, joining, limit, gate_scale, value_offset)
    call = Experts(x, indices, weights, *layers, *gating)
    operator.prepare(call)
    call.dtype = out_dtype or call.x.dtype
    is_flat = x.dim() == 2
    if not is_flat:
        for name, tensor in ("x", x), ("indices", indices), ("weights", weights):
            require_data("experts", name, tensor)
        call.flatten_tokens(x.shape, indices.shape, weights.shape)
    y: Tensor = operator.run(call)[0]
    return y if is_flat else y.view(x.shape)
