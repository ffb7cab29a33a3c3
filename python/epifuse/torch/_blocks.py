"""The blocks for PyTorch: one C call and one autograd node for half a layer."""

from typing import Any

import torch
from torch import Tensor

from .._arguments import Activation, check_number
from .._ops.blocks import (
    AttentionBlock,
    CachedAttentionBlock,
    MlpBlock,
    Qkv,
    cache_fields,
    frame,
    heads_in_qkv,
    projections_of,
)
from .._ops.parts import Norm, Projection, members
from ._block_operator import BlockOperator, kernel, keys_and_values
from ._operands import is_autocast, needs_gradient, random_state, refuse_gradients, require_type
from ._operators import Operator


def _cached_kernel(call: Any) -> None:
    kernel(call)
    torch.autograd.graph.increment_version((call.key_cache, call.value_cache))


_mlp_block = BlockOperator(MlpBlock)
_attention_block = BlockOperator(AttentionBlock)
_cached_block = Operator(CachedAttentionBlock, _cached_kernel)


def _dtypes(name: str, x: Tensor, inside: Any, out: Any) -> tuple[torch.dtype, torch.dtype]:
    require_type(name, "x", x)
    if inside is None and x.itemsize < 8 and is_autocast(x):
        inside = torch.get_autocast_dtype("cuda" if x.is_cuda else "cpu")
    return inside or x.dtype, out or x.dtype


def _run(operator: Operator[Any], call: Any) -> tuple[Any, ...]:
    if call.dropout_state is None and call.has_dropout():
        call.dropout_state = random_state(call.x)
    return operator.run(call)


def mlp_block(
    x: Tensor,
    up: Projection,
    down: Projection,
    *,
    gate: Projection | None = None,
    joined: bool = False,
    activation: Activation | None = "silu",
    norm_before: Norm | None = None,
    norm_branch: Norm | None = None,
    norm_after: Norm | None = None,
    branch_scale: float = 1.0,
    branch_dropout: float = 0.0,
    dropout_state: Tensor | None = None,
    dtype: torch.dtype | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns norm_after(x + branch_scale * norm_branch(dropout(mlp(norm_before(x))))).

    The other arguments are those of `epifuse.mlp_block`. Gradients reach x and every tensor of the
    norms and projections, each in its own dtype. A frozen weight costs no product.

    Args:
        dropout_state: Default: drawn from PyTorch's generator for x's device.
        dtype: That of the activations inside, to which the weights are rounded. Default:
            autocast's, or else that of x.
        out_dtype: Default: that of x. So an f32 residual stream stays f32 under autocast.
    """
    norms, options = (
        (norm_before, norm_branch, norm_after),
        (branch_scale, branch_dropout, dropout_state),
    )
    fields = frame("mlp_block", x, _dtypes("mlp_block", x, dtype, out_dtype), norms, *options)
    fields += (*members("mlp_block", Projection, gate, up, down), activation, joined)
    y: Tensor = _run(_mlp_block, MlpBlock(*fields))[0]
    return y


def attention_block(
    x: Tensor,
    qkv: Qkv,
    output: Projection,
    *,
    head_dim: int,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    interleaved: bool = False,
    cache: tuple[Tensor, Tensor, Tensor] | None = None,
    norm_before: Norm | None = None,
    norm_branch: Norm | None = None,
    norm_after: Norm | None = None,
    branch_scale: float = 1.0,
    branch_dropout: float = 0.0,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    scale: float | None = None,
    is_causal: bool = False,
    causal_offset: int | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    bottom_right: bool = False,
    query_starts: Tensor | None = None,
    key_starts: Tensor | None = None,
    key_lengths: Tensor | None = None,
    max_queries: int | None = None,
    max_keys: int | None = None,
    dropout_state: Tensor | None = None,
    dtype: torch.dtype | None = None,
    return_kv: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """Returns `mlp_block`'s formula around output(attention(rope(q(n)), rope(k(n)), v(n))).

    The other arguments are those of `epifuse.attention_block` and of `mlp_block`. Gradients also
    reach `bias` and `sinks`, but not the tables of RoPE. A call with a cache has none.

    Args:
        return_kv: Return (result, keys, values), the last two as attention took them:
            [B, Hk, S, D]. They cost no copy, and gradients flow through them.
    """
    name = "attention_block"
    if is_causal and causal_offset is None:
        causal_offset = 0
    refuse_gradients(name, cos=cos, sin=sin)
    norms, options = (
        (norm_before, norm_branch, norm_after),
        (branch_scale, branch_dropout, dropout_state),
    )
    fields = frame(name, x, _dtypes(name, x, dtype, out_dtype), norms, *options)
    fields += (*projections_of(qkv, output), head_dim)
    fields += (*members(name, Norm, q_norm, k_norm), cos, sin, interleaved)
    fields += (
        scale,
        causal_offset,
        dropout_p,
        softcap,
        window,
        max_queries,
        max_keys,
        bottom_right,
    )
    fields += (bias, mask, sinks, query_starts, key_starts, key_lengths, return_kv)
    if cache is not None:
        fields += cache_fields(cache)
        if return_kv:
            raise ValueError(f"{name}: with a cache there is no return_kv; read the cache")
        if needs_gradient(fields):
            raise NotImplementedError(f"{name} has no gradient with a cache; use torch.no_grad()")
        return _run(_cached_block, CachedAttentionBlock(*fields))[0]
    call = AttentionBlock(*fields)
    if not return_kv:
        return _run(_attention_block, call)[0]
    check_number(name, "head_dim", head_dim)
    heads = heads_in_qkv(call)
    y, projected, _ = _run(_attention_block, call)
    return y, *keys_and_values(projected, heads, head_dim)
