"""Half a transformer layer in one call: norms and a residual around an MLP or around attention."""

import inspect
import math
import sys
from dataclasses import dataclass
from typing import Any, ClassVar

from .._arguments import Activation, offset_of
from .._arrays import Array, random_state, run
from .._streams import Stream
from .attention import count_scores
from .description import Allocator, Description, Names, ScalarType, SymInt, Tensor, Written
from .gemm import count_present, projection_flops
from .parts import Norm, Projection, members

Qkv = Projection | tuple[Projection, Projection, Projection]
Fields = dict[str, Any]


# One GEMM makes the gradients of such a group if they are adjacent. So a backward's call may have
# the rows of them all in the first, and None for the others.
_JOINABLE = {
    entry: [[f"{name}_{member}" for name in names] for member in ("weight", "bias", "lora_a")]
    for entry, names in (
        ("mlp_block_backward", ("gate", "up")),
        ("attention_block_backward", "qkv"),
    )
}


def joinable(call: Any) -> list[list[str]]:
    return _JOINABLE[call.entry]


def part_gradients(call: Any) -> None:
    """Gives each of a joined group its own rows."""
    for names in joinable(call):
        whole = getattr(call, f"d{names[0]}")
        if whole is not None and whole.shape[0] != getattr(call, names[0]).shape[0]:
            rows = [getattr(call, name).shape[0] for name in names]
            for name, part in zip(names, whole.unsafe_split_with_sizes(rows), strict=True):
                setattr(call, f"d{name}", part)


def _wants(call: Any, *prefixes: str) -> bool:
    """Whether a backward's call computes the gradient of a tensor of one of these parts."""
    names = (f"d{prefix}_{each}" for prefix in prefixes for each in Projection._fields[:4])
    return any(getattr(call, name, None) is not None for name in names)


# Those of the fields that cannot be None.
_DEFAULTS: Fields = {"branch_scale": 1.0, "branch_dropout": 0.0, "dropout": 0.0}
_DEFAULTS |= dict.fromkeys(("save", "joined", "interleaved", "bottom_right", "keep_qkv"), False)


@dataclass(init=False)
class Block(Description):
    """It has about a hundred fields, so an instance holds only those that were given."""

    x: Tensor
    dtype: ScalarType  # inside
    out_dtype: ScalarType
    norm_before: Norm
    norm_branch: Norm
    norm_after: Norm
    branch_scale: float
    branch_dropout: float
    dropout_state: Tensor | None
    save: bool

    constants = ("saved",)
    row_major = ("x", "bias", "sinks")
    projections: ClassVar[Names]  # all but the last take the block's input
    dropouts: ClassVar[Names]  # the fields

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in (*inspect.get_annotations(Block), *inspect.get_annotations(cls)):
            setattr(cls, name, getattr(cls, name, _DEFAULTS.get(name)))

    def __init__(self, *values: Any, **fields: Any) -> None:
        for name, value in (*zip(self.__match_args__, values, strict=False), *fields.items()):
            if value is not None:
                setattr(self, name, value)

    def allocate(self, new: Allocator) -> None:
        self.y = new.dense(self.x, self.x.shape, self.out_dtype)

    def has_dropout(self) -> bool:
        return any(getattr(self, name) for name in self.dropouts)

    def expect_backward(self) -> None:
        self.save = True

    def lacks(self) -> Names:
        return () if self.save else ("save", "saved")

    def drop_unneeded(self) -> None:
        self.y = None

    def flops(self) -> int:
        tokens = math.prod(self.x.shape[:-1])
        return sum(projection_flops(self, f"{name}_", tokens) for name in self.projections)

    @classmethod
    def backward_flops(cls, call: Any) -> Any:
        part_gradients(call)
        tokens, (*firsts, last) = math.prod(call.x.shape[:-1]), cls.projections
        needs_dx = call.dx is not None or _wants(call, "norm_before")
        flops = sum(projection_flops(call, f"{name}_", tokens, needs_dx) for name in firsts)
        return flops + projection_flops(call, f"{last}_", tokens, cls.reaches_inside(call))

    @classmethod
    def reaches_inside(cls, call: Any) -> bool:
        """Whether a backward's call needs the gradient of the last projection's input."""
        parts = ("norm_before", "q_norm", "k_norm", *cls.projections[:-1])
        scoring = count_present(getattr(call, "dbias", None), getattr(call, "dsinks", None))
        return call.dx is not None or _wants(call, *parts) or scoring > 0


@dataclass(init=False)
class MlpBlock(Block):
    gate: Projection
    up: Projection
    down: Projection
    activation: str | None
    joined: bool

    name = "mlp_block"
    results = ("y", "saved")
    projections = ("gate", "up", "down")
    dropouts = ("branch_dropout", *(f"{name}_lora_dropout" for name in projections))


def _attention_flops(call: Any) -> Any:
    """Those of one of its GEMMs."""
    batch, queries, _ = call.x.shape
    keys = call.key_cache.shape[2] if hasattr(call, "key_cache") else queries
    return 2 * count_scores(call, batch, queries, keys) * call.output_weight.shape[1]


@dataclass(init=False)
class AttentionBlock(Block):
    q: Projection
    k: Projection
    v: Projection
    output: Projection
    head_dim: int
    q_norm: Norm
    k_norm: Norm
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    scale: float | None
    causal_offset: SymInt | None
    dropout: float
    softcap: float | None
    window: SymInt | None
    max_queries: SymInt | None
    max_keys: SymInt | None
    bottom_right: bool
    bias: Tensor | None
    mask: Tensor | None
    sinks: Tensor | None
    query_starts: Tensor | None
    key_starts: Tensor | None
    key_lengths: Tensor | None
    keep_qkv: bool

    name = "attention_block"
    results: ClassVar[Names] = ("y", "qkv", "saved")
    projections = ("q", "k", "v", "output")
    dropouts = ("dropout", "branch_dropout", *(f"{name}_lora_dropout" for name in projections))

    def allocate(self, new: Allocator) -> None:
        super().allocate(new)
        if self.keep_qkv:
            count, _, _, _ = heads_in_qkv(self)
            self.qkv = new.dense(self.x, (*self.x.shape[:-1], count * self.head_dim), self.dtype)

    def flops(self) -> Any:
        return super().flops() + 2 * _attention_flops(self)

    @classmethod
    def backward_flops(cls, call: Any) -> Any:
        around = super().backward_flops(call)
        of_all = call.dx is not None or _wants(call, "norm_before")
        of_all = of_all or (call.k_weight is None and _wants(call, "q"))
        dq, dk, dv = (of_all or _wants(call, name, f"{name}_norm") for name in "qkv")
        dscores = dq or dk or count_present(call.dbias, call.dsinks) > 0
        return around + (dscores + dq + dk + dv) * _attention_flops(call)


@dataclass(init=False)
class CachedAttentionBlock(AttentionBlock):
    key_cache: Written
    value_cache: Written
    positions: Tensor

    name = "cached_attention_block"
    results = ("y",)


def heads_in_qkv(call: Any) -> tuple[int, int, int, int]:
    """Of the result `qkv`: its heads, Hk, and where attention's keys and its values start."""
    ranks = [len(getattr(each, "shape", ())) for each in (call.q_weight, call.output_weight)]
    if ranks != [2, 2] or len(call.x.shape) != 3 or not call.head_dim > 0:
        raise ValueError("attention_block: x must be [B, S, K], weights [N, K], head_dim positive")
    heads = call.output_weight.shape[1] // call.head_dim
    if call.k_weight is None:
        key_heads = max(call.q_weight.shape[0] // call.head_dim - heads, 0) // 2
    else:
        key_heads = len(call.k_weight) // call.head_dim
    count = heads + 2 * key_heads
    if not call.has("q_norm"):
        return count, key_heads, heads, heads + key_heads
    return count + heads + key_heads, key_heads, count + heads, heads + key_heads


_NORMS = ("norm_before", "norm_branch", "norm_after", "q_norm", "k_norm")
_KINDS: dict[str, Any] = dict.fromkeys(_NORMS, Norm)
_KINDS |= dict.fromkeys((*MlpBlock.projections, *AttentionBlock.projections), Projection)
_MEMBERS = {
    part: [sys.intern(f"{part}_{each}") for each in kind._fields] for part, kind in _KINDS.items()
}


def _three(names: Names, given: object, wanted: str) -> Fields:
    if not isinstance(given, tuple | list) or len(given) != 3:
        raise TypeError(f"attention_block: {wanted}")
    return dict(zip(names, given, strict=True))


def fields_of(name: str, arguments: Fields) -> Fields:
    """A block's fields that are not None, from any of its function's arguments, by name."""
    fields = {}
    for key, value in arguments.items():
        if value is None:
            continue
        if key in _KINDS:
            for member, each in zip(_MEMBERS[key], members(name, _KINDS[key], value), strict=True):
                if each is not None:
                    fields[member] = each
        elif key == "qkv":
            parts = (value, None, None) if isinstance(value, Projection) else value
            wanted = "qkv must be an epifuse.Projection, or three of them"
            fields.update(fields_of(name, _three(("q", "k", "v"), parts, wanted)))
        elif key == "cache":
            wanted = "cache must be (keys, values, positions)"
            fields.update(_three(("key_cache", "value_cache", "positions"), value, wanted))
        elif key == "is_causal":
            if (offset := offset_of(value, arguments.get("causal_offset"))) is not None:
                fields["causal_offset"] = offset
        else:
            fields["dropout" if key == "dropout_p" else key] = value
    return fields


def _run(kind: type[Block], arguments: Fields) -> Any:
    """`arguments` are all those of a function below."""
    out, stream, bad_data = (arguments.pop(n, None) for n in ("out", "stream", "bad_data_out"))
    call = kind(**fields_of(kind.entry, arguments))
    if call.dropout_state is None and call.has_dropout():
        call.dropout_state = random_state(call.entry, call.x)
    caches = {name: getattr(call, name, None) for name in ("key_cache", "value_cache")}
    return run(call, stream, bad_data, y=out, **caches)[0]


def mlp_block(
    x: Array,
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
    dropout_state: Array | None = None,
    dtype: str | None = None,
    out: Array | None = None,
    stream: Stream | None = None,
) -> Any:
    """Returns norm_after(x + branch_scale * norm_branch(dropout(mlp(norm_before(x))))).

    The MLP is down(activation(gate(n)) * up(n)), or without a gate down(activation(up(n))).

    Args:
        x: [..., K].
        up: [N, K].
        down: [K, N].
        gate: [N, K].
        joined: There is no `gate`, and `up` is [2 * N, K], with the gate's rows first.
        norm_before: As in Llama and GPT-2. Each of the three norms is optional.
        norm_branch: As in Gemma 2 and OLMo 2.
        norm_after: As in BERT.
        branch_dropout: The share of the branch's result that is dropped.
        dropout_state: [2] in int64, a seed and an offset, which fix the masks of all the call's
            dropouts. Default: random.
        dtype: That of the activations inside, such as "bfloat16", to which the weights are rounded.
            Default: x's.
        out: Receives the result, and may be x. Default: a new array of x's dtype.
    """
    return _run(MlpBlock, locals())


def attention_block(
    x: Array,
    qkv: Qkv,
    output: Projection,
    *,
    head_dim: int,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
    cos: Array | None = None,
    sin: Array | None = None,
    interleaved: bool = False,
    cache: tuple[Array, Array, Array] | None = None,
    norm_before: Norm | None = None,
    norm_branch: Norm | None = None,
    norm_after: Norm | None = None,
    branch_scale: float = 1.0,
    branch_dropout: float = 0.0,
    bias: Array | None = None,
    mask: Array | None = None,
    scale: float | None = None,
    is_causal: bool = False,
    causal_offset: int | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    dropout_p: float = 0.0,
    bottom_right: bool = False,
    query_starts: Array | None = None,
    key_starts: Array | None = None,
    key_lengths: Array | None = None,
    max_queries: int | None = None,
    max_keys: int | None = None,
    dropout_state: Array | None = None,
    dtype: str | None = None,
    out: Array | None = None,
    bad_data_out: Array | None = None,
    stream: Stream | None = None,
) -> Any:
    """Returns `mlp_block`'s formula around output(attention(rope(q(n)), rope(k(n)), v(n))).

    The keywords that are not listed are those of `mlp_block` and of `attention`.

    Args:
        x: [B, S, K].
        qkv: The projections [H * D, K], [Hk * D, K] and [Hk * D, K], or one with all their rows.
        output: [K, H * D].
        head_dim: D.
        q_norm: Norms each head of the queries before RoPE. Give both this and `k_norm`, or neither.
        cos: As for `rope`. It and `sin` broadcast to [B, S, R].
        cache: Keys and values [B, Hk, capacity, D], and each token's position in them, which
            broadcasts to [B, S]. The new ones are written there, and attention runs over the whole
            cache; so say which of it is in use, with `key_lengths` and `bottom_right` or a mask.
    """
    return _run(AttentionBlock if cache is None else CachedAttentionBlock, locals())
