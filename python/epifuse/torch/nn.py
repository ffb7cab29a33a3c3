"""Modules for people who write their own models.

A block reads the parameters of its norms and layers and never calls them, so it refuses those with
hooks, which belong on the block. Each module takes `device` and `dtype` as PyTorch's do.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .._arguments import Activation
from .._ops.norm import default_epsilon
from .._ops.parts import Norm, Projection
from ._blocks import attention_block, mlp_block
from ._experts import experts
from ._linear import linear
from ._linear_cross_entropy import linear_cross_entropy
from ._norm import layer_norm, rms_norm

__all__ = [
    "AttentionBlock",
    "Experts",
    "LayerNorm",
    "Linear",
    "LinearCrossEntropy",
    "MlpBlock",
    "RMSNorm",
]


class RMSNorm(nn.RMSNorm):
    """A drop-in for torch.nn.RMSNorm."""

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)


class LayerNorm(nn.LayerNorm):
    """A drop-in for torch.nn.LayerNorm."""

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class Linear(nn.Module):
    """The parameters of torch.nn.Linear, with their names and initial values, and room for LoRA.

    It is no subclass of that, since a library that wraps one would not be seen by a block.
    """

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, **factory: Any
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(out_features, in_features, **factory))
        self.bias = nn.Parameter(torch.empty(out_features, **factory)) if bias else None
        self.lora_a: nn.Parameter | None = None
        self.lora_b: nn.Parameter | None = None
        self.lora_scale, self.lora_dropout = 1.0, 0.0
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(max(self.weight.shape[1], 1))
        for parameter in self.weight, self.bias, self.lora_a:
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)
        if self.lora_b is not None:
            nn.init.zeros_(self.lora_b)

    def add_lora(self, rank: int, *, scale: float = 1.0, dropout: float = 0.0) -> None:
        """Freezes the layer, and adds an adapter in f32 (f64 for f64) that starts by adding 0."""
        if self.lora_a is not None:
            raise ValueError("add_lora: the layer has an adapter already")
        if rank < 1:
            raise ValueError(f"add_lora: rank must be positive, not {rank}")
        (rows, columns), dtype = (
            self.weight.shape,
            torch.promote_types(self.weight.dtype, torch.float32),
        )
        bound = 1 / math.sqrt(max(columns, 1))
        lora_a = self.weight.new_empty(rank, columns, dtype=dtype).uniform_(-bound, bound)
        self.requires_grad_(False)
        self.lora_a = nn.Parameter(lora_a)
        self.lora_b = nn.Parameter(lora_a.new_zeros(rows, rank))
        self.lora_scale, self.lora_dropout = scale, dropout

    def projection(self) -> Projection:
        dropout = self.lora_dropout if self.training else 0.0
        return Projection(
            self.weight, self.bias, self.lora_a, self.lora_b, self.lora_scale, dropout
        )

    def forward(self, x: Tensor) -> Tensor:
        weight, bias, a, b, scale, dropout = self.projection()
        return linear(x, weight, bias, lora_a=a, lora_b=b, lora_scale=scale, lora_dropout=dropout)

    def extra_repr(self) -> str:
        lora = "" if self.lora_a is None else f", lora_rank={len(self.lora_a)}"
        return f"{self.weight.shape[1]}, {len(self.weight)}, bias={self.bias is not None}{lora}"


def _refuse_hooks(layer: nn.Module) -> None:
    """Pruning, for one, computes the weight in a hook. Without it that would go stale."""
    if layer._forward_pre_hooks or layer._forward_hooks:
        raise ValueError(f"a block never calls its {layer}, so that module's hooks would not run")


def _norm(module: nn.Module | None, is_f64: bool = False) -> Norm | None:
    """A subclass with another forward may compute something else."""
    layer: Any = module
    if layer is None:
        return None
    _refuse_hooks(layer)
    forward = type(layer).forward
    if forward in (LayerNorm.forward, nn.LayerNorm.forward) and len(layer.normalized_shape) == 1:
        return Norm(layer.weight, layer.bias, layer.eps, True)
    if forward in (RMSNorm.forward, nn.RMSNorm.forward) and len(layer.normalized_shape) == 1:
        return Norm(layer.weight, None, default_epsilon(is_f64) if layer.eps is None else layer.eps)
    raise TypeError(f"a block's norm must be an RMSNorm or a LayerNorm over one axis, not {layer}")


def _projection(layer: nn.Module) -> Projection:
    if not (isinstance(layer, Linear) and type(layer).forward is Linear.forward):
        raise TypeError(f"a block's layer must be an epifuse.torch.nn.Linear, not {type(layer)}")
    _refuse_hooks(layer)
    return layer.projection()


class _Block(nn.Module):
    def __init__(self, dropout: float, **norms: nn.Module | None) -> None:
        super().__init__()
        self.dropout, self._norms = dropout, tuple(norms)
        for name, module in norms.items():
            _norm(module)
            setattr(self, name, module)

    def _keywords(self, x: Tensor) -> dict[str, Any]:
        is_f64 = x.dtype is torch.float64
        keywords = {name: _norm(getattr(self, name), is_f64) for name in self._norms}
        return {**keywords, "branch_dropout": self.dropout if self.training else 0.0}


class MlpBlock(_Block):
    """`mlp_block`, with the layers `gate` (if `gated`), `up` and `down`.

    Args:
        dropout: That of the branch, while training.
        norm_before: An RMSNorm or a LayerNorm, ours or PyTorch's; so are the other two.
    """

    def __init__(
        self,
        width: int,
        hidden_width: int,
        *,
        gated: bool = True,
        activation: Activation = "silu",
        bias: bool = False,
        dropout: float = 0.0,
        norm_before: nn.Module | None = None,
        norm_branch: nn.Module | None = None,
        norm_after: nn.Module | None = None,
        **factory: Any,
    ) -> None:
        super().__init__(
            dropout, norm_before=norm_before, norm_branch=norm_branch, norm_after=norm_after
        )
        self.activation = activation
        self.gate = Linear(width, hidden_width, bias, **factory) if gated else None
        self.up = Linear(width, hidden_width, bias, **factory)
        self.down = Linear(hidden_width, width, bias, **factory)

    def forward(self, x: Tensor) -> Tensor:
        gate = None if self.gate is None else _projection(self.gate)
        up, down = _projection(self.up), _projection(self.down)
        return mlp_block(x, up, down, gate=gate, activation=self.activation, **self._keywords(x))


class AttentionBlock(_Block):
    """`attention_block`, with the layers `q`, `k`, `v` and `output`; see `MlpBlock`.

    A call takes that function's further keywords, such as `cos`, `sin`, `is_causal` and `cache`.

    Args:
        key_heads: Default: `heads`.
        head_dim: Default: width // heads.
        attention_dropout: That of the probabilities, while training.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        key_heads: int | None = None,
        head_dim: int | None = None,
        bias: bool = False,
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        q_norm: nn.Module | None = None,
        k_norm: nn.Module | None = None,
        norm_before: nn.Module | None = None,
        norm_branch: nn.Module | None = None,
        norm_after: nn.Module | None = None,
        **factory: Any,
    ) -> None:
        around = {"norm_before": norm_before, "norm_branch": norm_branch, "norm_after": norm_after}
        super().__init__(dropout, q_norm=q_norm, k_norm=k_norm, **around)
        self.head_dim, self.attention_dropout = head_dim or width // heads, attention_dropout
        self.q = Linear(width, heads * self.head_dim, bias, **factory)
        self.k = Linear(width, (key_heads or heads) * self.head_dim, bias, **factory)
        self.v = Linear(width, (key_heads or heads) * self.head_dim, bias, **factory)
        self.output = Linear(heads * self.head_dim, width, bias, **factory)

    def forward(self, x: Tensor, **keywords: Any) -> Any:
        return attention_block(
            x,
            (_projection(self.q), _projection(self.k), _projection(self.v)),
            _projection(self.output),
            head_dim=self.head_dim,
            dropout_p=self.attention_dropout if self.training else 0.0,
            **self._keywords(x),
            **keywords,
        )


class Experts(nn.Module):
    """`experts`, for any router. A call takes x, the indices and the weights.

    `up_weight` is [count, hidden_width, width], or if `gated` has twice the rows, the gate's first.
    `down_weight` is [count, width, hidden_width]. Each expert starts as torch.nn.Linear does.

    The further keywords are those of `experts`, such as `activation` and `limit`.
    """

    def __init__(
        self,
        count: int,
        width: int,
        hidden_width: int,
        *,
        gated: bool = True,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **keywords: Any,
    ) -> None:
        super().__init__()

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(count, *shape, device=device, dtype=dtype))

        rows = 2 * hidden_width if gated else hidden_width
        self.up_weight = parameter(rows, width)
        self.up_bias = parameter(rows) if bias else None
        self.down_weight = parameter(width, hidden_width)
        self.down_bias = parameter(width) if bias else None
        self.keywords: dict[str, Any] = {"joining": "halves" if gated else None, **keywords}
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight, bias in (self.up_weight, self.up_bias), (self.down_weight, self.down_bias):
            bound = 1 / math.sqrt(max(weight.shape[2], 1))
            nn.init.uniform_(weight, -bound, bound)
            if bias is not None:
                nn.init.uniform_(bias, -bound, bound)

    def forward(self, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        keywords = {"gate_bias": self.up_bias, "down_bias": self.down_bias, **self.keywords}
        return experts(x, indices, weights, self.up_weight, None, self.down_weight, **keywords)

    def extra_repr(self) -> str:
        return f"{', '.join(map(str, self.down_weight.shape))}, bias={self.up_bias is not None}"


class LinearCrossEntropy(nn.Module):
    """A model's head with its loss. Its `weight` is [classes, in_features], and may be tied.

    The further keywords, here or in a call, are those of `linear_cross_entropy`.
    """

    def __init__(
        self,
        in_features: int,
        classes: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **keywords: Any,
    ) -> None:
        super().__init__()
        layer = Linear(in_features, classes, bias, device=device, dtype=dtype)
        self.weight, self.bias, self.keywords = layer.weight, layer.bias, keywords

    reset_parameters = nn.Linear.reset_parameters

    def forward(self, x: Tensor, target: Tensor, **keywords: Any) -> Any:
        keywords = {**self.keywords, **keywords}
        return linear_cross_entropy(x, self.weight, target, linear_bias=self.bias, **keywords)

    def logits(self, x: Tensor) -> Tensor:
        """For generation: x @ weight.T + bias, before any scale, softcap or temperature."""
        return linear(x, self.weight, self.bias)
