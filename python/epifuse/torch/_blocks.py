"""The blocks for PyTorch: one C call and one autograd node for half a layer."""

from typing import Any

import torch
from torch import Tensor

from .._arguments import Activation, check_number
from .._execution import current
from .._native import find_route, new_dense
from .._ops.blocks import (
    AttentionBlock,
    CachedAttentionBlock,
    Fields,
    MlpBlock,
    Qkv,
    fields_of,
    heads_in_qkv,
)
from .._ops.parts import Norm, Projection
from .._structs import ENTRIES
from ._block_operator import BlockOperator, keys_and_values
from ._eager import is_compiling
from ._operands import is_autocast, needs_gradient, random_state, refuse_gradients, require_type
from ._operators import KERNEL, Operator
from ._results import Results
from ._saved import saving_kernel


def _cached_kernel(call: Any) -> None:
    saving_kernel(call)
    torch.autograd.graph.increment_version((call.key_cache, call.value_cache))


_mlp_block = BlockOperator(MlpBlock)
_attention_block = BlockOperator(AttentionBlock)
_cached_block = Operator(CachedAttentionBlock, _cached_kernel)
# The tensors of a block that belong to no norm or projection.
_OF_A_CALL = [
    name
    for name in _cached_block.tensors
    if not name.startswith(("norm_", "q_", "k_", "v_", "output_"))
]


def _call(kind: Any, fields: Fields) -> Any:
    """Fills in the defaults that depend on x, and uses `fields` up."""
    x: Any = fields.get("x")
    require_type(kind.entry, "x", x)
    if "dtype" not in fields:
        is_cast = is_autocast(x) and x.itemsize < 8
        device = "cuda" if x.is_cuda else "cpu"
        fields["dtype"] = torch.get_autocast_dtype(device) if is_cast else x.dtype
    fields.setdefault("out_dtype", x.dtype)
    if is_compiling():
        call = kind(**fields)
    else:
        call = object.__new__(kind)
        call.__dict__ = fields
    if call.dropout_state is None and call.has_dropout():
        call.dropout_state = random_state(x)
    return call


def run_mlp(fields: Fields) -> Tensor:
    """This and the next take what `fields_of` gives, of which a caller may keep most."""
    y: Tensor = _mlp_block.run(_call(MlpBlock, fields))[0]
    return y


def run_attention(fields: Fields, return_kv: bool) -> Any:
    call = _call(AttentionBlock, fields)
    if not return_kv:
        return _attention_block.run(call)[0]
    check_number(call.name, "head_dim", call.head_dim)
    call.keep_qkv, heads, head_dim = True, heads_in_qkv(call), call.head_dim
    y, projected, _ = _attention_block.run(call)
    return y, *keys_and_values(projected, heads, head_dim)


class Inference:
    """A block without gradients, for calls that differ in few fields, as those of decoding do.

    Such a call is short, so it does not visit the fields that are absent or stay the same. The
    tensors among those must be plain.
    """

    def __init__(self, name: str, fields: Fields) -> None:
        self._operator: Any = _mlp_block if name == "mlp_block" else _cached_block
        self._fields, self._entry = fields, ENTRIES[name].call
        self._is_random = any(map(fields.get, self._operator.description.dropouts))

    def run(self, own: Fields) -> Tensor:
        """`own` has x, `dtype` and the call's other fields. Attention's include a cache."""
        x, fields = own["x"], {**own, **self._fields}
        tensors = (x,) if self._operator is _mlp_block else tuple(map(own.get, _OF_A_CALL))
        if self._is_random or own.get("dropout") or find_route(tensors) != KERNEL:
            fields = {name: each for name, each in fields.items() if each is not None}
            result: Tensor = self._operator.run(_call(self._operator.description, fields))[0]
            return result
        y: Tensor = new_dense(x, x.shape, x.dtype)
        fields["y"] = y
        self._entry(current(), fields)
        if "positions" in own:
            torch.autograd.graph.increment_version((own["key_cache"], own["value_cache"]))
        return y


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
    arguments = {
        "x": x,
        "up": up,
        "down": down,
        "gate": gate,
        "joined": joined,
        "activation": activation,
        "norm_before": norm_before,
        "norm_branch": norm_branch,
        "norm_after": norm_after,
        "branch_scale": branch_scale,
        "branch_dropout": branch_dropout,
        "dropout_state": dropout_state,
        "dtype": dtype,
        "out_dtype": out_dtype,
    }
    return run_mlp(fields_of("mlp_block", arguments))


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
) -> Results:
    """Returns `mlp_block`'s formula around output(attention(rope(q(n)), rope(k(n)), v(n))).

    The other arguments are those of `epifuse.attention_block` and of `mlp_block`. Gradients also
    reach `bias` and `sinks`, but not the tables of RoPE. A call with a cache has none.

    Args:
        return_kv: Return (result, keys, values), the last two as attention took them:
            [B, Hk, S, D]. They cost no copy, and gradients flow through them.
    """
    name = "attention_block"
    refuse_gradients(name, cos=cos, sin=sin)
    arguments = {
        "x": x,
        "qkv": qkv,
        "output": output,
        "head_dim": head_dim,
        "q_norm": q_norm,
        "k_norm": k_norm,
        "cos": cos,
        "sin": sin,
        "interleaved": interleaved,
        "cache": cache,
        "bias": bias,
        "mask": mask,
        "scale": scale,
        "is_causal": is_causal,
        "causal_offset": causal_offset,
        "window": window,
        "softcap": softcap,
        "sinks": sinks,
        "dropout_p": dropout_p,
        "bottom_right": bottom_right,
        "query_starts": query_starts,
        "key_starts": key_starts,
        "key_lengths": key_lengths,
        "max_queries": max_queries,
        "max_keys": max_keys,
        "norm_before": norm_before,
        "norm_branch": norm_branch,
        "norm_after": norm_after,
        "branch_scale": branch_scale,
        "branch_dropout": branch_dropout,
        "dropout_state": dropout_state,
        "dtype": dtype,
        "out_dtype": out_dtype,
    }
    fields = fields_of(name, arguments)
    if cache is None:
        return run_attention(fields, return_kv)
    if return_kv:
        raise ValueError(f"{name}: with a cache there is no return_kv; read the cache")
    if needs_gradient([*fields.values()]):
        raise NotImplementedError(f"{name} has no gradient with a cache; use torch.no_grad()")
    return _cached_block.run(_call(CachedAttentionBlock, fields))[0]
