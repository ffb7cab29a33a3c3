"""Attention, and the merge of attentions over parts of the keys."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._arguments import offset_of
from .._arrays import Array, library_of, random_state, run
from .._streams import Stream
from .description import HEADS, Allocator, Description, Labels, ResultRule, SymInt, Tensor, numbered
from .gemm import count_present


def count_scores(call: Any, batch: int, queries: int, keys: int) -> Any:
    """Those of one head. As in PyTorch's own count, packed starts are read if they hold values."""
    starts = (call.query_starts, call.key_starts)
    if any(type(each).__name__ != "Tensor" or each.is_meta for each in starts):
        return batch * queries * keys
    lengths = zip(*(each.diff().tolist() for each in starts), strict=True)
    return sum(map(math.prod, lengths))


def _scores(call: Any) -> Any:
    batch, heads, queries, _ = call.q.shape
    return heads * count_scores(call, batch, queries, call.k.shape[2])


@dataclass
class Attention(Description):
    q: Tensor
    k: Tensor
    v: Tensor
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
    dropout_state: Tensor | None
    contiguous_dq_dk: bool = False
    keep_lse: bool = False

    name = "attention"
    results = ("y", "lse", "lse_remainder")
    operands = ("q", "v")
    factors = ("q", "k", "v")
    contracted = ("q", "k")
    shortcut_rule = ResultRule.ATTENTION

    @property
    def row_major(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("q", "k", "bias", "sinks") if self.contiguous_dq_dk else ("bias", "sinks")

    def allocate(self, new: Allocator) -> None:
        q, v = self.q.shape, self.v.shape
        if len(q) != 4 or len(v) != 4:
            raise ValueError(
                f"attention: q and v must be [B, H, S, D], not {list(q)} and {list(v)}"
            )
        rows = (q[0], q[1], q[2])
        self.y = new.heads(self.q, (*rows, v[3]))
        if self.keep_lse:
            self.allocate_lse(new, self.q, rows)

    def needs_lse(self) -> bool:
        return True

    def axes(self) -> dict[str, Labels]:
        is_packed = self.query_starts is not None
        is_causal = self.causal_offset is not None or self.bottom_right
        batch = None if is_packed else "batch"
        row = (batch, HEADS, None if is_packed or is_causal else "queries")
        return {
            **dict.fromkeys(("q", "bias", "mask", "y"), (*row, None)),
            **dict.fromkeys(("k", "v"), (batch, HEADS, None, None)),
            **dict.fromkeys(("lse", "lse_remainder"), row),
            "sinks": (HEADS,),
            "key_lengths": (batch,),
        }

    def flops(self) -> Any:
        return 2 * _scores(self) * (self.q.shape[-1] + self.v.shape[-1])

    @classmethod
    def backward_flops(cls, call: Any) -> Any:
        needs_dscores = bool(count_present(call.dq, call.dk, call.dbias, call.dsinks))
        with_dy = 0 if call.dy is None else needs_dscores + count_present(call.dv)
        k = count_present(call.dq, call.dk) * call.q.shape[-1] + with_dy * call.v.shape[-1]
        return 2 * _scores(call) * k


@dataclass
class MergeAttention(Description):
    part_y: Tensor
    part_lse: Tensor
    part_lse_remainder: Tensor | None

    name = "merge_attention"
    results = ("y", "lse", "lse_remainder")
    operands = ("part_y",)

    def allocate(self, new: Allocator) -> None:
        parts, shape = self.part_y, tuple(self.part_y.shape)[1:]
        self.y = new.dense(parts, shape, getattr(parts, "dtype", None))
        self.allocate_lse(new, parts, shape[:-1])

    def axes(self) -> dict[str, Labels]:
        row = numbered(self.part_y.dim() - 2)
        per_row = dict.fromkeys(("part_lse", "part_lse_remainder", "lse", "lse_remainder"), row)
        return {"part_y": (*row, None), "y": (*row, None), **per_row}


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    bias: Array | None = None,
    mask: Array | None = None,
    scale: float | None = None,
    is_causal: bool = False,
    causal_offset: int | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    bottom_right: bool = False,
    query_starts: Array | None = None,
    key_starts: Array | None = None,
    key_lengths: Array | None = None,
    max_queries: int | None = None,
    max_keys: int | None = None,
    dropout_state: Array | None = None,
    out: Array | None = None,
    lse_out: Array | None = None,
    remainder_out: Array | None = None,
    bad_data_out: Array | None = None,
    stream: Stream | None = None,
) -> Any:
    """Returns softmax(scale * q @ k.mT + bias) @ v, without storing the scores.

    Args:
        q: [B, H, Sq, D].
        k: [B, Hk, Sk, D]. Query head h uses key head h // (H // Hk).
        v: [B, Hk, Sk, Dv].
        bias: Broadcasts to [B, H, Sq, Sk].
        mask: Boolean, true to attend; broadcasts likewise.
        scale: Default: 1 / sqrt(D).
        is_causal: Query i sees key j only if j <= i. The same as a `causal_offset` of 0.
        causal_offset: Query i sees key j only if j <= i + causal_offset.
        window: And only the last `window` of those keys.
        softcap: Scores become softcap * tanh(score / softcap) before the bias is added.
        sinks: [H]: one more score in each row of a head, whose value is 0.
        dropout_p: The share of the probabilities that is dropped.
        return_lse: Return (result, lse). The log-sum-exp is [B, H, Sq] in f32 (f64 for f64).
        bottom_right: Be causal, and add each sequence's keys less its queries to the offset.
        query_starts: [sequences + 1] integers, for sequences that are packed into a B of 1.
        key_starts: The same for the keys. Give both or neither.
        key_lengths: [sequences] integers: how many of its keys each sequence uses.
        max_queries: A promise that no sequence has more, which spares the general path work.
        max_keys: Likewise.
        dropout_state: [2] in int64, a seed and an offset, which fix the mask. Default: random.
        out: Receives the result, [B, H, Sq, Dv]. Default: a new array of q's dtype.
        lse_out: Receives the lse.
        remainder_out: Receives what rounding took from it; see `merge_attention`.
    """
    if dropout_p and dropout_state is None:
        dropout_state = random_state("attention", q)
    causal_offset = offset_of(is_causal, causal_offset)
    optional = (bias, mask, sinks, query_starts, key_starts, key_lengths, dropout_state)
    settings = (scale, causal_offset, dropout_p, softcap, window, max_queries, max_keys)
    call = Attention(q, k, v, *settings, bottom_right, *optional, keep_lse=return_lse)
    y, lse, _ = run(call, stream, bad_data_out, y=out, lse=lse_out, lse_remainder=remainder_out)
    return (y, lse) if return_lse else y


def _stacked(argument: str, parts: Array | Sequence[Array] | None) -> Any:
    if not isinstance(parts, Sequence):
        return parts
    if not parts:
        raise ValueError(f"merge_attention: {argument} is empty")
    with library_of("merge_attention", f"{argument} as one array", parts[0]) as library:
        return library.stack(parts)


def merge_attention(
    outputs: Array | Sequence[Array],
    lses: Array | Sequence[Array],
    *,
    lse_remainders: Array | Sequence[Array] | None = None,
    out: Array | None = None,
    lse_out: Array | None = None,
    remainder_out: Array | None = None,
    bad_data_out: Array | None = None,
    stream: Stream | None = None,
) -> tuple[Any, Any]:
    """Returns (result, lse) of attention over all the keys, from those over P disjoint parts.

    Args:
        outputs: [P, ..., Dv], or a sequence of P arrays, which is stacked first.
        lses: [P, ...] likewise. A part is skipped in the rows where its lse is -inf.
        lse_remainders: Those of the lses, needed where the largest has a size of 4,096 or more.
        out: Receives the result. Default: a new array of the dtype of `outputs`.
        lse_out: Receives the lse.
        remainder_out: Receives what rounding took from it, for a further merge.
    """
    parts = _stacked("outputs", outputs), _stacked("lses", lses)
    call = MergeAttention(*parts, _stacked("lse_remainders", lse_remainders))
    y, lse, _ = run(call, stream, bad_data_out, y=out, lse=lse_out, lse_remainder=remainder_out)
    return y, lse
